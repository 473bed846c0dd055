"""Building outer and inner folds. No group is on both sides of a split.

Small test folds get rebalanced training sets. Holding out a patient leaves more controls to train
on, which lowers that patient's score; under a strong penalty, the AUC then falls toward 0. So every
training set gets the same number of subjects from each stratum, as in Austin, Pe'er and Korem's
rebalanced leave-one-out.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from fcbench.cohorts.cohort import Cohort, Finding
from fcbench.cohorts.participants.selection import UNKNOWN_SITE
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list
from fcbench.schema import Section, StudyPath
from fcbench.splits.fold_table import read_folds
from fcbench.tasks.task import Pairing, Target
from fcbench_services.domain.arrays import IntArray

Scheme = Literal["kfold", "leave-one-out", "leave-site-out", "cross-dataset", "file"]

# Training sets are rebalanced if test folds average fewer groups than this.
SMALL_FOLD_SIZE = 4


class CrossValidation(Section):
    """The `cv` section of a study."""

    scheme: Scheme = "kfold"
    folds: int = Field(default=10, ge=2)
    repeats: int = Field(default=10, ge=1, le=1000)
    inner_folds: int = Field(default=5, ge=2)
    seed: int = Field(default=0, ge=0)
    file: StudyPath | None = None
    """A table of `id`, `fold` and optionally `repeat`."""
    train: str | None = None
    test: str | None = None
    """Dataset names for cross-dataset. An unset side iterates over all datasets."""
    shared_ids: bool = True
    """Whether equal IDs or group names in two datasets refer to the same subjects."""
    learning_curve: list[Annotated[float, Field(gt=0, le=1)]] = Field(default=[])
    """Fractions of the training rows."""

    @model_validator(mode="before")
    @classmethod
    def _infer_file_scheme(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        set_keys = {str(key).casefold() for key, value in data.items() if value is not None}
        return {**data, "scheme": "file"} if set_keys & {"file", "scheme"} == {"file"} else data

    @model_validator(mode="after")
    def _validate_scheme_keys(self) -> Self:
        if (self.scheme == "file") != (self.file is not None):
            raise ValueError("`scheme: file` and `file` go together; give both or neither")
        if (self.train or self.test) and self.scheme != "cross-dataset":
            raise ValueError("`train` and `test` need `scheme: cross-dataset`")
        if self.train and self.train == self.test:
            raise ValueError("`train` and `test` must name different datasets")
        if len(set(self.learning_curve)) < len(self.learning_curve):
            raise ValueError("`learning_curve` lists a fraction twice")
        return self


@dataclass(frozen=True, eq=False)
class Fold:
    """One split. `repeat` and `fold` are zero-based; `train` and `test` are sorted row indices."""

    repeat: int
    fold: int
    train: IntArray
    test: IntArray
    is_rebalanced: bool = False


class RandomStream(IntEnum):
    """The independent random streams derived from a study's seed."""

    OUTER, INNER, SUBSAMPLE, PERMUTATIONS, SHUFFLE, SURROGATES, REBALANCE = range(7)

    def create_generator(self, seed: int, *indices: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self, *indices)))


def build_outer_folds(cohort: Cohort, cv: CrossValidation) -> list[Fold]:
    """Return the folds of all repeats, in order. Each repeat tests each subject once."""
    rows = np.arange(len(cohort))
    repeats = [
        _build_folds(cohort, rows, assignment, repeat)
        for repeat, assignment in enumerate(_assign_outer_folds(cohort, cv))
    ]
    for fold in chain(*repeats):
        if missing_targets := cohort.task.describe_missing_targets(cohort.target[fold.train]):
            first = fold.test[0]
            held_out = f"site {cohort.sites[first]!r}"
            if cv.scheme != "leave-site-out":
                held_out = f"the fold of {cohort.ids[first]!r}"
            raise InputError(
                f"dataset {cohort.name!r}: without {held_out}, no {missing_targets} are left to "
                "train on. Add such subjects, or choose other splits under `cv`."
            )
    return [fold for folds in repeats for fold in _rebalance_folds(cohort, folds, cv)]


def exclude_unknown_sites(cohort: Cohort, cv: CrossValidation) -> Cohort:
    """Exclude the subjects without a site under leave-site-out, since any site could be theirs."""
    indices = [index for index, site in enumerate(cohort.sites) if site == UNKNOWN_SITE]
    if cv.scheme != "leave-site-out" or not indices:
        return cohort
    return cohort.exclude_subjects(
        dict.fromkeys(indices, "has no site, which leave-site-out needs")
    )


def set_pairing(cohort: Cohort, folds: Sequence[Fold], cv: CrossValidation) -> Cohort:
    """Return `cohort` with the pairing for these folds, and a finding if subjects have no pairs."""
    first_folds = [fold for fold in folds if fold.repeat == folds[0].repeat]
    pairing: Pairing = "site" if cv.scheme == "leave-site-out" else "fold"
    if cv.scheme == "leave-one-out" or (cv.scheme == "file" and _are_small(cohort, first_folds)):
        pairing = "pooled"
    task = replace(cohort.task, pairing=pairing)
    cohort = replace(cohort, task=task)
    test_indices = np.concatenate([fold.test for fold in folds])
    fold_codes = np.repeat(np.arange(len(folds)), [len(fold.test) for fold in folds])
    is_paired = task.find_paired_subjects(cohort.target[test_indices], fold_codes)
    metric = task.metrics[task.ranking_metric].title
    if not is_paired.any():
        text = (
            f"Every test {pairing} has {task.unpaired_text}, so {metric} is undefined and nothing "
            f"is tested or ranked: it compares subjects within a {pairing}."
        )
        return cohort.with_findings(Finding(kind="no-pairs", text=text, in_verdict=True))
    if task.is_within_site and len(unpaired_indices := test_indices[~is_paired]):
        sites = sorted({cohort.sites[index] for index in unpaired_indices})
        text = (
            f"{metric} compares subjects within a site, so it leaves out {len(unpaired_indices):,} "
            f"of {len(cohort):,}, whose site has {task.unpaired_text} "
            f"({format_truncated_list(sites)})."
        )
        return cohort.with_findings(Finding(kind="unpaired-sites", text=text, in_verdict=True))
    return cohort


def select_training_targets(
    cohort: Cohort, fold: Fold, permuted_targets: Target, seed: int
) -> Target:
    """Return permutations × training rows of `permuted_targets`, rebalanced if `fold` is."""
    if not fold.is_rebalanced:
        return permuted_targets[:, fold.train]
    random = RandomStream.REBALANCE.create_generator(seed, fold.repeat, fold.fold)
    strata = cohort.task.compute_strata(cohort.target)
    return _match_strata(permuted_targets, fold.train, cohort.target, strata, random)


def build_inner_folds(cohort: Cohort, fold: Fold, cv: CrossValidation) -> list[Fold]:
    """Split `fold.train` for tuning, into fewer than `cv.inner_folds` if a class is too small."""
    rows = fold.train
    if cv.scheme == "leave-site-out":
        site_folds = _pack_sites(_encode_sites(cohort, rows), cv.inner_folds)
        by_site = _build_folds(cohort, rows, site_folds)
        targets = (cohort.target[inner.train] for inner in by_site)
        if not any(map(cohort.task.describe_missing_targets, targets)):
            return by_site
    count, name = cohort.task.count_smallest_class(cohort.target[rows], cohort.groups[rows])
    if count < 2:
        raise InputError(
            f"dataset {cohort.name!r}: a training set has {count} unrelated {name}, and tuning "
            "needs 2. Add subjects, or turn tuning off with `tune: {}`."
        )
    random = RandomStream.INNER.create_generator(cv.seed)
    assignment = _assign_stratified_folds(cohort, rows, min(cv.inner_folds, count), random)
    return _build_folds(cohort, rows, assignment)


def subsample_fold(cohort: Cohort, fold: Fold, fraction: float, seed: int) -> Fold:
    """Return `fold` with a `fraction` of its training groups, and at least two per stratum.

    The sample for a smaller fraction is a subset of that for a larger one.
    """
    random = RandomStream.SUBSAMPLE.create_generator(seed, fold.repeat, fold.fold)
    groups, strata = _tabulate_groups(cohort, fold.train, random)
    # Spacing each stratum evenly over 0 to 1 makes every prefix of the order a stratified sample.
    stratum = strata.groupby(["stratum", "site"])
    offsets, sizes = stratum["random"].transform("first"), stratum["random"].transform("size")
    spacing = (stratum.cumcount() + offsets) / sizes
    by_class = spacing.groupby(strata["stratum"])
    quota = (fraction * by_class.transform("size")).round().clip(lower=2)
    selected_groups = strata.index[by_class.rank(method="first") <= quota]
    return replace(fold, train=fold.train[np.isin(groups, selected_groups)])


def _assign_outer_folds(cohort: Cohort, cv: CrossValidation) -> Iterable[IntArray]:
    """Return each subject's test fold, per repeat."""
    rows = np.arange(len(cohort))
    if cv.file:
        return read_folds(cv.file, cohort)
    if cv.scheme == "leave-one-out":
        return [pd.factorize(cohort.groups)[0]]
    if cv.scheme == "leave-site-out":
        if len(set(cohort.sites)) < 2:
            raise InputError(
                f"dataset {cohort.name!r}: leave-site-out needs two sites or more. Name their "
                "column with `site`, or use `scheme: kfold`."
            )
        return [_encode_sites(cohort, rows)]
    count, name = cohort.task.count_smallest_class(cohort.target, cohort.groups)
    if count < cv.folds:
        hint = f"Set `cv.folds` to {count} or fewer." if count > 1 else "Add subjects."
        raise InputError(
            f"dataset {cohort.name!r}: {cv.folds} folds need at least {cv.folds} unrelated {name}, "
            f"but there are {count}. {hint}"
        )
    generators = (RandomStream.OUTER.create_generator(cv.seed, i) for i in range(cv.repeats))
    return (_assign_stratified_folds(cohort, rows, cv.folds, random) for random in generators)


def _build_folds(
    cohort: Cohort, rows: IntArray, assignment: IntArray, repeat: int = 0
) -> list[Fold]:
    """Build a fold per value of `assignment`. Training omits every group with a test subject."""
    groups = cohort.groups[rows]
    test_masks = (assignment == index for index in np.unique(assignment))
    return [
        Fold(repeat, index, rows[~np.isin(groups, groups[is_test])], rows[is_test])
        for index, is_test in enumerate(test_masks)
    ]


def _are_small(cohort: Cohort, folds: Sequence[Fold]) -> bool:
    """Return whether one repeat's `folds` test fewer than `SMALL_FOLD_SIZE` groups on average."""
    return len(np.unique(cohort.groups)) < SMALL_FOLD_SIZE * len(folds)


def _rebalance_folds(cohort: Cohort, folds: list[Fold], cv: CrossValidation) -> list[Fold]:
    """Equalize the stratum sizes of one repeat's training sets, if its test folds are small."""
    # A site's class proportions are part of what leave-site-out measures.
    if cv.scheme == "leave-site-out" or not _are_small(cohort, folds):
        return folds
    strata = cohort.task.compute_strata(cohort.target)
    counts = [np.bincount(strata[f.train], minlength=strata.max() + 1) for f in folds]
    sizes: IntArray = np.minimum.reduce(counts)
    if 2 * sizes.sum() < len(cohort):  # Too few training subjects would remain.
        return folds
    random = RandomStream.REBALANCE.create_generator(cv.seed, folds[0].repeat)
    return [
        replace(f, train=_trim_strata(f.train, strata, sizes, random), is_rebalanced=True)
        for f in folds
    ]


def _assign_stratified_folds(
    cohort: Cohort, rows: IntArray, fold_count: int, random: np.random.Generator
) -> IntArray:
    """Assign groups to folds round-robin, one stratum after another.

    Sites are not stratified. Otherwise a site's chance excess of patients would appear in both the
    training and the test set of every fold, and a model could score by recognizing the site.
    """
    groups, strata = _tabulate_groups(cohort, rows, random)
    order = strata.index[np.lexsort([strata[key] for key in ("random", "size", "stratum")])]
    assignment: IntArray = np.argsort(order.to_numpy())[groups] % fold_count
    return assignment


def _tabulate_groups(
    cohort: Cohort, rows: IntArray, random: np.random.Generator
) -> tuple[IntArray, pd.DataFrame]:
    """Return each row's group, and the groups sorted by stratum, size, site and a random key.

    Groups with mixed strata sort between the pure ones, so that each stratum is contiguous.
    """
    groups = pd.factorize(cohort.groups[rows])[0]
    sizes, strata = np.bincount(groups), cohort.task.compute_strata(cohort.target[rows])
    if cohort.outcome_of:  # Unstratified, so that outcomes with the same subjects share all folds.
        strata = np.zeros_like(strata)
    means = np.bincount(groups, strata) / sizes
    sites = _encode_sites(cohort, rows)
    keys = {
        "random": random.random(len(sizes)),
        "site": random.permutation(sites.max() + 1)[sites[np.unique(groups, return_index=True)[1]]],
        "size": -sizes,
        "stratum": np.ceil(means) + np.floor(means),
    }
    order = np.lexsort(list(keys.values()))
    return groups, pd.DataFrame({name: key[order] for name, key in keys.items()}, index=order)


def _pack_sites(sites: IntArray, fold_count: int) -> IntArray:
    """Assign whole sites to folds of similar size, greedily from the largest site."""
    sizes = np.bincount(sites)
    site_folds, loads = np.empty_like(sizes), np.zeros(min(fold_count, len(sizes)))
    for site in np.argsort(-sizes, kind="stable"):
        site_folds[site] = loads.argmin()
        loads[site_folds[site]] += sizes[site]
    return site_folds[sites]


def _encode_sites(cohort: Cohort, rows: IntArray) -> IntArray:
    return np.unique(cohort.covariates.sites[rows], return_inverse=True)[1]


def _trim_strata(
    rows: IntArray, strata: IntArray, sizes: IntArray, random: np.random.Generator
) -> IntArray:
    """Sample `sizes[stratum]` of `rows` from each stratum."""
    rows = random.permutation(rows)
    return np.sort(rows[_rank_within_strata(strata[rows]) < sizes[strata[rows]]])


def _match_strata(
    permuted_targets: Target,
    rows: IntArray,
    target: Target,
    strata: IntArray,
    random: np.random.Generator,
) -> Target:
    """Return `permuted_targets[:, rows]`, adjusted to the stratum sizes of `target[rows]`.

    The rows were trimmed for the true target, so a permutation would reintroduce the bias and give
    a null distribution that is too low. Surplus labels are replaced by the missing ones.
    """
    order = random.permutation(len(rows))
    labels, true_strata = permuted_targets[:, rows[order]], strata[rows[order]]
    values, first = np.unique(target, return_index=True)
    permuted_strata = strata[first][values.searchsorted(labels)]
    stratum_count = strata.max() + 1
    sizes = (permuted_strata[..., None] == np.arange(stratum_count)).sum(axis=1)
    true_sizes = np.bincount(true_strata, minlength=stratum_count)
    surplus = _rank_within_strata(permuted_strata) >= true_sizes[permuted_strata]
    missing = _rank_within_strata(true_strata) >= sizes[:, true_strata]
    labels[surplus] = target[rows[order]][missing.nonzero()[1]]
    return labels[:, order.argsort()]


def _rank_within_strata(strata: IntArray) -> IntArray:
    """Return the number of preceding entries with the same stratum, along the last axis."""
    ranks = np.empty_like(strata)
    for code in range(strata.max() + 1):
        np.copyto(ranks, (strata == code).cumsum(axis=-1) - 1, where=strata == code)
    return ranks
