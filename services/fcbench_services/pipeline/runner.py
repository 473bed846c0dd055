"""Fitting and applying chains of stages on one split."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.diagnostics import StageTiming
from fcbench_services.domain.splits import Covariates, Split
from fcbench_services.domain.stages import Chain, StageSpec, Trait, count_shared_stages
from fcbench_services.domain.targets import Target
from fcbench_services.features.prepared import Prepared
from fcbench_services.pipeline.cache import CacheKey, SplitCache
from fcbench_services.registry import StageRegistry
from fcbench_services.stage import Phase
from fcbench_services.steps.base import PrevalidatedArray
from fcbench_services.steps.cpm import NetworkStrengths


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """The features of one split, with their provenance."""

    values: FloatArray
    """The training rows, then the test rows."""
    key: CacheKey
    stages: tuple[Any, ...] = ()
    """The fitted stages that produced it, first to last."""

    def get_source_columns(self, columns: IntArray | None = None) -> IntArray:
        """Map `columns` (by default all) to columns of the first step's input.

        The output of a step that mixes columns maps to all of that step's input columns.
        """
        for step in reversed(self.stages):
            if isinstance(step, NetworkStrengths):
                columns = step.summed()
                continue
            selected = step.kept()
            columns = selected if selected is None or columns is None else selected[columns]
        n_columns = self.stages[0].n_features_in_ if self.stages else self.values.shape[1]
        return np.arange(n_columns) if columns is None else columns

    def get_source_signs(self) -> IntArray:
        """Return the sign of each source column's CPM network, or an empty array without one."""
        for step in self.stages:
            if isinstance(step, NetworkStrengths):
                return np.asarray(step.signs_[step.summed()], dtype=np.int64)
            if step.kept() is None:
                break
        return np.arange(0)


class SplitRunner:
    """Fits stages on a split's training rows and applies them to all its rows, each only once.

    Attributes
    ----------
    outer : SplitRunner or None
        For an inner fold, the runner of its outer split.
    permutation_index : int
        The row of `split.train_labels` that stages are fitted to.
    input_tables : dict
        The tables that a client sent for this split.
    serves_several_targets : bool
        Whether results that read no target are reused after `replace_targets`.
    """

    def __init__(
        self,
        split: Split,
        covariates: Covariates,
        registry: StageRegistry,
        check_cancelled: Callable[[], None] = lambda: None,
        outer: "SplitRunner | None" = None,
    ) -> None:
        self.split = split
        self.outer = outer
        self.permutation_index = 0
        self.input_tables: dict[tuple[int, int | None], FloatArray] = {}
        self.serves_several_targets = False
        self.cache = SplitCache(check_cancelled)
        self._covariates = covariates
        self._registry = registry

    @property
    def train_target(self) -> Target:
        target: Target = self.split.train_labels[self.permutation_index]
        return target

    @property
    def train_groups(self) -> IntArray | None:
        groups = self._covariates.groups
        return None if groups is None else groups[self.split.train]

    def select_permutation(self, index: int) -> None:
        if index != self.permutation_index:
            self.permutation_index = index
            self.cache.clear_target_dependent()

    def replace_targets(self, split: Split) -> None:
        """Continue with `split`, which has the same rows as the current one."""
        self.split, self.permutation_index = split, 0
        self.cache.reset_target_dependent()

    def apply_feature_method(
        self, spec: StageSpec, subjects: Prepared[Any], timings: tuple[StageTiming, ...] = ()
    ) -> FeatureTable:
        """Extract the split's features from `subjects`, the whole cohort, prepared in `timings`."""
        train, all_rows = subjects.take(self.split.train), subjects.take(self.split.rows)
        return self._apply_stage(spec, CacheKey(subjects, timings), train, all_rows)

    def apply_steps(self, steps: Chain, table: FeatureTable) -> FeatureTable:
        index = self.permutation_index
        for spec in steps:
            # Permutation 0 is fitted separately, since attribution needs its fitted steps.
            if index and (batch := self.apply_batched_step(spec, table)):
                key = self.cache.derive_key(batch.key, spec.name, "permutation", reads_target=True)
                table = FeatureTable(batch.values[index], key)
            else:
                table = self._apply_step(spec, table, batched=False)
        return table

    def apply_batched_step(self, spec: StageSpec, table: FeatureTable) -> FeatureTable | None:
        """Apply a step for all permutations in one fit, or return None if that is not possible.

        The values have shape (n_permutations, n_rows, n_features).
        """
        can_batch = hasattr(self._registry.stages[spec.name], "fit_permutations")
        if not can_batch or table.key.depends_on_target:
            return None
        return self._apply_step(spec, table, batched=True)

    def partition_chain(self, chain: Chain) -> tuple[Chain, Chain]:
        """Return the leading stages whose outer fit an inner fold reuses, and the others."""
        n_shared = count_shared_stages(map(self._registry.get_info, chain))
        return chain[:n_shared], chain[n_shared:]

    def reuse_outer_table(
        self, name: Hashable, build_table: Callable[["SplitRunner"], FeatureTable]
    ) -> FeatureTable:
        """Return this inner fold's rows of `build_table(self.outer)`, which `name` identifies."""

        def take_rows() -> FeatureTable:
            assert self.outer is not None
            table = build_table(self.outer)
            values = table.values[self.outer.split.locate_rows(self.split.rows)]
            # The key has no timings, since the outer split's receipt reports them.
            return FeatureTable(values, CacheKey(table.key.identity), table.stages)

        return self.cache.memoize(("outer table", name), take_rows)

    def _apply_step(self, spec: StageSpec, table: FeatureTable, batched: bool) -> FeatureTable:
        all_rows = table.values.view(PrevalidatedArray)
        train = all_rows[: len(self.split.train)]
        return self._apply_stage(spec, table.key, train, all_rows, table.stages, batched=batched)

    def _apply_stage(
        self,
        spec: StageSpec,
        input_key: CacheKey,
        train: Any,
        all_rows: Any,
        previous_stages: tuple[Any, ...] = (),
        batched: bool = False,
    ) -> FeatureTable:
        """Fit a stage on `train` and transform `all_rows`; if `batched`, for all permutations."""
        traits = self._registry.get_info(spec).traits
        reads_target = Trait.READS_LABELS in traits
        fit_spec = self._registry.restrict_to_phase(Phase.FIT, spec)
        fit_key = self.cache.derive_key(
            input_key,
            spec.name,
            # A batched fit outlasts each permutation, but not `replace_targets`.
            ("fit", fit_spec, batched and self.split),
            reads_target=reads_target and not batched,
        )
        output_key = self.cache.derive_key(fit_key, spec.name, spec)

        def get_metadata(rows: IntArray) -> dict[str, Any]:
            reads_covariates = Trait.READS_COVARIATES in traits
            return {"covariates": self._covariates.take(rows)} if reads_covariates else {}

        def fit() -> Any:
            stage, metadata = self._registry.build(fit_spec), get_metadata(self.split.train)
            if getattr(stage, "fits_with_confounds", False):
                metadata["confounds"] = self._covariates.confounds[self.split.train]
            if Trait.MASKS_CONSTANT_REGIONS in traits:
                metadata["impute"] = False  # The step `fill-mean` imputes, after any adjustment.
            if batched:
                return stage.fit_permutations(all_rows, self.split.train_labels, **metadata)
            return stage.fit(train, self.train_target if reads_target else None, **metadata)

        def transform() -> FeatureTable:
            stage = copy(fitted_stage)
            vars(stage).update(spec.values)
            if batched:
                return FeatureTable(stage.transform_permutations(), output_key)
            values = stage.transform(all_rows, **get_metadata(self.split.rows))
            return FeatureTable(values, output_key, (*previous_stages, stage))

        fitted_stage = self.cache.get_or_compute(fit_key, fit)
        return self.cache.get_or_compute(output_key, transform)


@dataclass(eq=False)
class CohortProcessor:
    """Base class of one call's state. It shares an outer split's runner with its inner folds."""

    registry: StageRegistry
    covariates: Covariates
    check_cancelled: Callable[[], None] = lambda: None
    _last_runner: SplitRunner | None = None

    @property
    def n_subjects(self) -> int:
        return len(self.covariates.sites)

    def _check_target_supported(self, specs: Iterable[StageSpec], split: Split) -> None:
        for spec in specs:
            targets, kind = self.registry.get_info(spec).targets, split.target_type.kind
            if kind not in targets:
                supported = " or ".join(sorted(targets))
                raise ValueError(f"{spec.name} expected a {supported} target; got a {kind} one")

    def _start_split(self, split: Split) -> SplitRunner:
        """Return the runner for `split`, and release all results that it cannot reuse."""
        arguments = self.covariates, self.registry, self.check_cancelled
        outer_split, runner = split.outer or split, self._last_runner
        outer = runner and (runner.outer or runner)
        if not (outer and outer.split.has_same_rows(outer_split)):
            outer = SplitRunner(outer_split, *arguments)
        if not split.outer:
            runner = outer
        elif not (runner and runner.outer is outer and runner.split.has_same_rows(split)):
            runner = SplitRunner(split, *arguments, outer)
        runner.replace_targets(split)
        self._last_runner = runner
        return runner


def get_element[T](elements: Sequence[T], index: int, name: str) -> T:
    """Return the element that a client refers to by `index`, or raise a `ValueError`."""
    if index >= len(elements):
        raise ValueError(f"expected one of {len(elements)} {name}; got index {index}")
    return elements[index]
