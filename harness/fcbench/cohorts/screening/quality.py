"""Acquisition and coverage that are associated with the target, and so could predict it.

The tests read every subject's target, so they only report. They change no input of any model.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fcbench.cohorts.cohort import MOTION_MEASURE, Cohort, Finding, Quality
from fcbench.formatting import format_truncated_list, join_words
from fcbench.tasks.task import Target
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray
from fcbench_services.domain.people import Kind, Person, find_constant_regions

ALPHA = 0.05
PERMUTATIONS_PER_BATCH = 100
# A large cohort has ample power, and uses fewer batches.
LARGE_COHORT_SIZE = 5_000

Subgroups = Mapping[str, BoolArray]


class Association(NamedTuple):
    """P-values of the association between a table's columns and the target."""

    column_p_values: FloatArray
    """Corrected for multiple comparisons across the columns."""
    joint_p_value: float
    """For all columns jointly, which detects many weak associations."""


def check_quality[T: Target | None](cohort: Cohort[T]) -> Cohort[T]:
    """Return the cohort with its quality measures, and the findings about them."""
    is_constant = np.array([compute_constant_region_mask(subject) for subject in cohort.subjects])
    measures = pd.DataFrame(
        {
            "dead regions": is_constant.sum(axis=1),
            "valid frames": [_count_valid_frames(subject) for subject in cohort.subjects],
            "runs": [len(subject.runs) for subject in cohort.subjects],
            "TR": [subject.tr or np.nan for subject in cohort.subjects],
        }
    )
    if cohort.motion is not None and not _is_confound(cohort.motion, cohort.confounds):
        measures[MOTION_MEASURE] = cohort.motion
    cohort = replace(cohort, quality=Quality(measures))
    if cohort.target is None:
        return cohort
    design = cohort.task.compute_contrasts(cohort.target), cohort.covariates.sites, cohort.groups
    subgroups, target_name = cohort.task.get_subgroup_masks(cohort.target), cohort.task.target_name

    # Ranks limit the influence of one very long scan. An unknown value gets the mean rank.
    ranks = measures.rank()
    association = compute_association(ranks.fillna(ranks.mean()).fillna(0).to_numpy(), *design)
    if (is_associated := association.column_p_values <= ALPHA).any():
        text = _describe_measures(measures.loc[:, is_associated], target_name, subgroups)
        cohort = cohort.with_findings(Finding(kind="quality", text=text, in_verdict=True))

    p_values, joint_p_value = compute_association(is_constant, *design)
    if min(p_values.min(), joint_p_value) <= ALPHA / 2:
        order = np.lexsort((-is_constant.sum(axis=0), p_values))
        regions = {cohort.regions.names[i]: is_constant[:, i] for i in order}
        text = _describe_regions(regions, target_name, subgroups)
        cohort = cohort.with_findings(Finding(kind="constant-regions", text=text, in_verdict=True))
    return cohort


def _is_confound(values: FloatArray, confounds: pd.DataFrame) -> bool:
    columns = confounds.select_dtypes("number").to_numpy(float).T
    return any(np.array_equal(column, values, equal_nan=True) for column in columns)


def compute_constant_region_mask(subject: Person) -> BoolArray:
    """Return the mask of the regions that are constant in any run."""
    is_constant = np.zeros(subject.n_regions, bool)
    for run in subject.runs:
        is_constant[list(find_constant_regions(run, subject.kind))] = True
    return is_constant


def _count_valid_frames(subject: Person) -> int:
    return sum(int(run.valid.sum()) for run in subject.runs) if subject.kind is Kind.SERIES else 0


def compute_association(
    values: FloatArray | BoolArray, contrasts: FloatArray, sites: IntArray, groups: IntArray
) -> Association:
    """Test subjects × columns of `values` against the target's `contrasts`.

    The test runs over the whole cohort and within sites, since each can hide the other, and is
    corrected for both. A p-value above `ALPHA` may be returned as 1.
    """
    p_values = np.ones(values.shape[1] + 1)
    is_varying = (values != values[0]).any(axis=0)
    if is_varying.any():
        # A group's rows with one target are not independent, so they are averaged.
        keys = np.column_stack([groups, sites, np.atleast_2d(contrasts).T])
        keys, units = np.unique(keys, axis=0, return_inverse=True)
        table = pd.DataFrame(values[:, is_varying], dtype=float).groupby(units).mean()
        stratifications = [np.zeros(len(keys)), keys[:, 1]][: 1 + bool(sites.any())]
        results = [_permute_target(table, keys[:, 2:].T, strata) for strata in stratifications]
        p_values[np.append(is_varying, True)] = np.min(results, axis=0) * len(results)
    return Association(np.minimum(p_values[:-1], 1), min(p_values[-1], 1))


def _permute_target(table: pd.DataFrame, contrasts: FloatArray, strata: FloatArray) -> FloatArray:
    """Return each column's max-T p-value (Westfall and Young), then that of the sum of squares.

    Unlike a normal approximation, permutation holds for a region that is constant in few subjects.
    """
    centered = (table - table.groupby(strata).transform("mean")).to_numpy()
    variances = pd.DataFrame(contrasts.T).groupby(strata).transform("var", ddof=0).to_numpy()
    deviations = np.sqrt(variances.T @ centered**2)
    deviations[deviations <= 1e-9] = np.inf

    def compute_statistics(orders: IntArray) -> tuple[FloatArray, FloatArray]:
        squares = (contrasts[:, orders] @ centered / deviations[:, None]) ** 2
        return squares.max(axis=0), squares.sum(axis=(0, 2))

    orders = np.tile(np.arange(len(strata)), (PERMUTATIONS_PER_BATCH, 1))
    observed, observed_sum = (value * (1 - 1e-9) for value in compute_statistics(orders[:1]))
    stratum_rows = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    random = np.random.default_rng(0)
    batch_count = 2 if len(strata) > LARGE_COHORT_SIZE else 5
    counts, total = np.ones(table.shape[1] + 1), batch_count * PERMUTATIONS_PER_BATCH + 1
    for _ in range(batch_count):
        for rows in stratum_rows:
            orders[:, rows] = random.permuted(orders[:, rows], axis=1)
        statistics, sums = compute_statistics(orders)
        counts[:-1] += (statistics.max(axis=1, keepdims=True) >= observed).sum(axis=0)
        counts[-1] += (sums >= observed_sum).sum()
        if counts.min() > ALPHA * total:
            return np.ones(len(counts))  # No further permutation can make one significant.
    return counts / total


def _describe_measures(measures: pd.DataFrame, target_name: str, subgroups: Subgroups) -> str:
    def format_means(values: pd.Series) -> str:
        means = {name: round(values[mask].mean(), 2) for name, mask in subgroups.items()}
        return "; ".join(f"{name}: {mean:g}" for name, mean in means.items())

    differences = join_words(
        f"{'' if name in ('TR', MOTION_MEASURE) else 'number of '}{name} ({format_means(values)})"
        for name, values in measures.items()
    )
    return (
        f"Data quality differs with {target_name}, in the mean {differences}. "
        f"A method can predict {target_name} from that alone."
    )


def _describe_regions(
    regions: Mapping[str, BoolArray], target_name: str, subgroups: Subgroups
) -> str:
    def format_counts(is_constant: BoolArray) -> str:
        return "; ".join(
            f"{name}: {is_constant[mask].sum()} of {mask.sum()}" for name, mask in subgroups.items()
        )

    examples = (f"{name} ({format_counts(mask)})" for name, mask in regions.items() if mask.any())
    return (
        f"Which regions are constant is associated with {target_name}: "
        f"{format_truncated_list(examples, 3)}. Linear models of correlations or tangent features "
        f"treat their edges as missing. Other methods can predict {target_name} from that alone: "
        "partial correlations, graphs, nonlinear predictors and plug-ins."
    )
