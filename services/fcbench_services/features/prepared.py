"""A subset of a cohort's subjects, backed by a cache that all splits share."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, Self

import numpy as np

from fcbench_services.domain.arrays import FloatArray, IntArray, fill_missing
from fcbench_services.kernels.edge_distances import (
    Windows,
    compute_squared_distances,
    has_exact_sums,
)
from fcbench_services.kernels.linalg import compute_gram

# The number of results of `Prepared.each` that a cohort caches, beyond one per subject.
EXTRA_CACHE_SIZE = 2**14


class _CohortCache[T]:
    """All subjects, and the results that are computed once for all splits."""

    def __init__(self, subjects: Sequence[T]) -> None:
        self.subjects = subjects
        self.grams: dict[str, FloatArray | None] = {}
        self._zero_filled_grams: dict[str, FloatArray | None] = {}
        self.batch_results: dict[Hashable, dict[int, Any]] = {}
        self.apply: Callable[..., Any] = lru_cache(len(subjects) + EXTRA_CACHE_SIZE)(
            lambda function, row, *arguments: function(subjects[row], *arguments)
        )
        self.find_incomplete_rows = cache(
            lambda field: [
                row for row, item in enumerate(subjects) if np.isnan(getattr(item, field)).any()
            ]
        )

    def get_gram(self, field: str) -> FloatArray | None:
        """Return the inner products of all subjects' rows, or None if their shapes differ."""
        if field not in self.grams:
            matrices = [getattr(subject, field) for subject in self.subjects]
            has_one_shape = len({matrix.shape for matrix in matrices}) == 1
            self.grams[field] = compute_gram(np.stack(matrices)) if has_one_shape else None
        return self.grams[field]

    def get_zero_filled_gram(self, field: str) -> FloatArray | None:
        if field not in self._zero_filled_grams:
            cohort = _CohortCache(self.fill_subjects(field, 0))
            self._zero_filled_grams[field] = cohort.get_gram(field)
        return self._zero_filled_grams[field]

    def fill_subjects(self, field: str, fill_values: FloatArray | float) -> list[Any]:
        subjects: list[Any] = list(self.subjects)
        for row in self.find_incomplete_rows(field):
            matrix = fill_missing(getattr(subjects[row], field), fill_values)
            subjects[row] = subjects[row]._replace(**{field: matrix})
        return subjects

    @cached_property
    def edge_distances(self: "_CohortCache[Windows]") -> FloatArray | None:
        return compute_squared_distances(self.subjects) if has_exact_sums(self.subjects) else None


class _ImputedCohortCache(_CohortCache[Any]):
    """A cohort with NaN replaced in one field. It reuses all work on the observed values."""

    def __init__(
        self, source: _CohortCache[Any], field: str, fill_values: FloatArray | float
    ) -> None:
        super().__init__(source.fill_subjects(field, fill_values))
        self.source = source
        imputed = dict.fromkeys(source.find_incomplete_rows(field), self.apply)
        self.apply = lambda call, row, *args: imputed.get(row, source.apply)(call, row, *args)

    def get_gram(self, field: str) -> FloatArray | None:
        """Correct the products of the zero-filled rows Z, which takes only the missing columns.

        With the filled values F, (Z + F)(Z + F)ᵀ = ZZᵀ + C + Cᵀ, where C = F (Z + F / 2)ᵀ.
        """
        if field in self.grams:
            return self.grams[field]
        if (gram := self.source.get_zero_filled_gram(field)) is not None:
            self.grams[field] = gram = gram.copy()
            rows = self.source.find_incomplete_rows(field)
            masks = [np.isnan(getattr(self.source.subjects[row], field)) for row in rows]
            matrices = [getattr(subject, field) for subject in self.subjects]
            filled_values = [matrices[row] * mask for row, mask in zip(rows, masks, strict=True)]
            for row, filled in zip(rows, filled_values, strict=True):
                matrices[row] = matrices[row] - filled / 2
            for row, mask, filled in zip(rows, masks, filled_values, strict=True):
                columns = np.flatnonzero(mask.any(axis=0))
                others = np.stack([matrix.take(columns, axis=1) for matrix in matrices])
                correction = compute_gram(filled[:, columns], others)
                gram[row] += correction
                gram[:, :, row] += correction.transpose(1, 2, 0)
        return gram


@dataclass(frozen=True, eq=False)
class SessionPair[T]:
    """The two reduced sessions of a subject who is a change."""

    baseline: T
    follow_up: T


class Prepared[T]:
    """An iterable of subjects, each as `FeatureMethod.reduce` returned it.

    No result depends on any other subject of the cohort, so a fit cannot read test rows.
    """

    def __init__(self, cohort: _CohortCache[T], rows: IntArray) -> None:
        self._cohort = cohort
        self._rows = rows

    @classmethod
    def from_subjects(cls, subjects: Sequence[T | SessionPair[T]]) -> "Prepared[T]":
        pairs = [subject for subject in subjects if isinstance(subject, SessionPair)]
        singles = [subject for subject in subjects if not isinstance(subject, SessionPair)]
        if pairs and singles:
            raise ValueError("expected two sessions of every subject, or of none; got a mixture")
        if not pairs:
            return Prepared(_CohortCache(singles), np.arange(len(singles)))
        scans = [scan for pair in pairs for scan in (pair.baseline, pair.follow_up)]
        return PreparedChanges(_CohortCache(scans), np.arange(len(pairs)))

    @property
    def sessions(self) -> "Prepared[T]":
        """The rows that a feature method fits and transforms: two for each change."""
        return self

    def subtract_baselines(self, features: FloatArray) -> FloatArray:
        """Convert the features of `sessions` to one row per subject."""
        return features

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[T]:
        return (self._cohort.subjects[row] for row in self._rows)

    def take(self, positions: IntArray) -> Self:
        """Select the subjects at `positions`."""
        return type(self)(self._cohort, self._rows[positions])

    def impute(
        self, field: str, fill_values: FloatArray | float, train: "Prepared[T] | None" = None
    ) -> Self:
        """Replace NaN in the matrix that each subject, a named tuple, holds as `field`.

        `train` is an earlier result for the same `fill_values`, whose cache is reused.
        """
        if not self._cohort.find_incomplete_rows(field):
            return self
        cohort = train._cohort if train else None
        if not (isinstance(cohort, _ImputedCohortCache) and cohort.source is self._cohort):
            cohort = _ImputedCohortCache(self._cohort, field, fill_values)
        return type(self)(cohort, self._rows)

    def positions_in(self, others: "Prepared[T]") -> list[int | None]:
        """Return each subject's index in `others`, or None if it is absent."""
        other_rows = others._rows.tolist() if self._cohort is others._cohort else []
        indices = {row: index for index, row in enumerate(other_rows)}
        return [indices.get(row) for row in self._rows.tolist()]

    def each[Result](self, function: Callable[..., Result], *arguments: Hashable) -> list[Result]:
        """Compute `function(subject, *arguments)` for each subject, cached across splits.

        `function` must be pure, and its results must not be modified.
        """
        return [self._cohort.apply(function, row, *arguments) for row in self._rows.tolist()]

    def map_batch[Result](
        self, function: Callable[..., Iterable[Result]], *arguments: Hashable
    ) -> list[Result]:
        """Like `each`, but call `function` once, with all the subjects that are not yet cached."""
        results = self._cohort.batch_results.setdefault((function, arguments), {})
        if rows := sorted(set(self._rows.tolist()) - results.keys()):
            pending = type(self)(self._cohort, np.array(rows))
            results.update(zip(rows, function(pending, *arguments), strict=True))
        return [results[row] for row in self._rows.tolist()]

    def inner_products(self, others: "Prepared[T]", field: str) -> FloatArray:
        """Compute the products between the rows of the matrices that subjects hold as `field`.

        The result has shape (len(self), n_rows, len(others), n_rows).
        """
        gram = self._cohort.get_gram(field) if self._cohort is others._cohort else None
        if gram is None:
            left, right = ([getattr(subject, field) for subject in side] for side in (self, others))
            return compute_gram(np.stack(left), np.stack(right))
        return gram.take(self._rows, axis=0).take(others._rows, axis=2)

    def compute_edge_distances(self: "Prepared[Windows]") -> FloatArray:
        """Return `compute_squared_distances(self)` exactly, from the cohort's if that is faster."""
        all_subjects = self._cohort.subjects
        omitted_rows = np.setdiff1d(np.arange(len(all_subjects)), self._rows)
        has_unique_rows = len(omitted_rows) + len(self) == len(all_subjects)
        can_subtract = has_unique_rows and 0 < len(omitted_rows) < len(self)
        if not can_subtract or self._cohort.edge_distances is None:
            return compute_squared_distances(self)
        omitted = compute_squared_distances(all_subjects[row] for row in omitted_rows.tolist())
        return np.subtract(self._cohort.edge_distances, omitted, out=omitted)


class PreparedChanges[T](Prepared[T]):
    """Subjects who are changes. Subject i has the rows 2i and 2i + 1 of the cohort's cache.

    `take` selects both of a subject's sessions, so they are on the same side of any split.
    """

    @property
    def sessions(self) -> Prepared[T]:
        return Prepared(self._cohort, (2 * self._rows[:, None] + np.arange(2)).ravel())

    def subtract_baselines(self, features: FloatArray) -> FloatArray:
        return features[1::2] - features[::2]

    def __iter__(self) -> Iterator[T]:
        raise TypeError("a change has two reduced sessions; iterate over `sessions`")
