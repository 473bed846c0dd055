"""Paired comparisons of configurations: within a dataset, and pooled over independent datasets."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from fcbench.statistics.ranking import (
    Contrast,
    JointEstimate,
    Ranking,
    adjust_p_values,
    compute_two_sided_p_values,
    draw_max_differences,
    estimate_jointly,
)
from fcbench.statistics.samples import (
    KEY_COLUMNS,
    ConfigurationKey,
    Sample,
    ValidationProtocol,
    get_interval_columns,
)
from fcbench.tasks.estimates import ALPHA
from fcbench_services.domain.arrays import FloatArray, IntArray

MAX_ALL_PAIRS_COUNT = 30
"""With more configurations on the same subjects, each is listed only against the best."""

DIFFERENCE_COLUMNS = get_interval_columns("difference")
COMPARISON_COLUMNS = [
    *(f"{name}_{side}" for side in "ab" for name in KEY_COLUMNS),
    *("metric", "n", *DIFFERENCE_COLUMNS),
    *("p_value", "p_adjusted", "outcome", "primary"),
]
PAIR_COLUMNS = ["method_a", "params_a", "method_b", "params_b", "metric", "primary"]
POOLED_COLUMNS = [
    *(*PAIR_COLUMNS, "datasets", "n", *DIFFERENCE_COLUMNS, "tau"),
    *("p_value", "p_adjusted", "outcome", "ruled_out", "adjusted_low", "adjusted_high"),
]
POOLED_DATASETS_COLUMNS = [*PAIR_COLUMNS, "dataset", "n", *DIFFERENCE_COLUMNS, "weight"]
_PooledPair = list[tuple[Ranking, Contrast]]
"""One comparison on each dataset that has both configurations."""


def compare_configurations(samples: Iterable[Sample], protocol: ValidationProtocol) -> pd.DataFrame:
    """Run paired tests of each compared metric. Side `a` is the one that ranks higher.

    `p_adjusted`, the CI and the outcome hold simultaneously for all pairs of configurations on the
    same subjects, listed or not. They therefore stay valid for a pair that is selected post hoc.
    """
    rows = []
    for paired_samples in _group_paired_samples(samples):
        task, joints = paired_samples[0].task, estimate_jointly(paired_samples, protocol)
        order = np.argsort(-joints[task.ranking_metric].values, kind="stable")
        keys = [paired_samples[row].key for row in order]
        pairs, subject_count = _list_pairs(keys), len(paired_samples[0].subjects)
        for metric in reversed(task.compared_metrics):
            if np.isnan(joints[metric].values).all():
                continue
            floor = task.metrics[metric].chance or 0
            tests = _run_simultaneous_tests(joints[metric], order[np.array(pairs)], floor)
            for (a, b), test in zip(pairs, tests, strict=True):
                result = classify_difference(test[1], test[2], protocol.equivalence_margin)
                rows.append((*keys[a], *keys[b], metric, subject_count, *test, result, False))
    return pd.DataFrame(rows, columns=COMPARISON_COLUMNS)


def insert_primary_comparison(
    comparisons: pd.DataFrame, ranking: Ranking, primary: Contrast, margin: float
) -> pd.DataFrame:
    """Return `comparisons` with `primary` first, corrected only for the dataset's outcomes."""
    a, b, values, error = primary
    if primary.difference < 0:
        a, b, values = b, a, values[::-1]
    level = ALPHA / ranking.outcome_count
    (test,) = run_paired_test(ranking.joint, values, error, ranking.task.chance, level)
    test[-1] = min(test[-1] * ranking.outcome_count, 1)
    metric, result = ranking.task.ranking_metric, classify_difference(test[1], test[2], margin)
    row = (*a, *b, metric, ranking.subject_count, *test, result, True)
    names = comparisons[COMPARISON_COLUMNS[: 2 * len(KEY_COLUMNS) + 1]].apply(tuple, axis=1)
    others = comparisons[~names.isin([(*a, *b, metric), (*b, *a, metric)])]
    return pd.concat([pd.DataFrame([row], columns=COMPARISON_COLUMNS), others], ignore_index=True)


def compute_mean_ranks(scores: pd.DataFrame) -> tuple[pd.Series, list[str]]:
    """Compute mean ranks from `scores`, configurations × datasets, and list the datasets used.

    Ranks among different competitors are not comparable. So, as in Friedman's test, only the rows
    with a score on every dataset are ranked, and ties get the mean of their ranks. If that leaves
    under two rows, the largest set of datasets that two rows have in common is used.
    """
    masks, counts = np.unique(scores.notna().to_numpy(), axis=0, return_counts=True)
    common_counts = masks.astype(int) @ masks.T
    common_counts[np.diag((counts == 1) & (len(scores) > 1))] = 0
    if common_counts.max(initial=0) < min(2, scores.shape[1]):
        return pd.Series(np.nan, scores.index), []
    first, second = np.unravel_index(common_counts.argmax(), common_counts.shape)
    complete = scores.loc[:, masks[first] & masks[second]].dropna()
    return complete.rank(ascending=False).mean(axis=1).reindex(scores.index), list(complete)


def _group_paired_samples(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """Yield the samples with the same IDs and targets, all with the coarsest of their groupings."""
    samples_by_subjects = defaultdict(list)
    for sample in samples:
        ids = tuple(sample.subjects.index.tolist())
        samples_by_subjects[ids, sample.task.kind, sample.target[0].tobytes()].append(sample)
    for paired_samples in samples_by_subjects.values():
        if len(paired_samples) > 1:
            tables = {sample.key.dataset: sample.subjects for sample in paired_samples}
            coarsest = min(tables.values(), key=lambda table: table["group"].nunique())
            yield [
                s
                if s.subjects["group"].equals(coarsest["group"])
                else replace(s, subjects=coarsest)
                for s in paired_samples
            ]


def _list_pairs(ranked_keys: Sequence[ConfigurationKey]) -> list[tuple[int, int]]:
    """List all pairs, or each key against its dataset's best and itself on its best dataset."""
    if len(ranked_keys) <= MAX_ALL_PAIRS_COUNT:
        return list(combinations(range(len(ranked_keys)), 2))
    best_indices: dict[object, int] = {}
    pairs = {
        (best_indices.setdefault(peer_key, row), row)
        for row, key in enumerate(ranked_keys)
        for peer_key in (key.dataset, (key.method, key.params))
    }
    return sorted((a, b) for a, b in pairs if a != b)


def _run_simultaneous_tests(joint: JointEstimate, pairs: IntArray, floor: float) -> FloatArray:
    """Return a row per pair: the difference, its simultaneous CI, and the raw and adjusted p."""
    max_statistics = draw_max_differences(joint).max(axis=0)
    test_count = comb(len(joint.values), 2)
    critical = np.quantile(max_statistics, 1 - ALPHA, method="higher")
    level = np.clip(2 * ndtr(-critical), ALPHA / test_count, ALPHA)
    tests = run_paired_test(
        joint, joint.values[pairs.T], joint.difference_errors[*pairs.T], floor, level
    )
    tests[:, -1] = adjust_p_values(tests[:, -1], max_statistics, test_count)
    return tests


def run_paired_test(
    joint: JointEstimate,
    values: FloatArray,
    errors: FloatArray | float,
    floor: float,
    level: FloatArray | float = ALPHA,
) -> FloatArray:
    """Test the differences `values[0] - values[1]`, whose standard errors are `errors`.

    Return a row per pair: the difference, its CI at the significance `level`, its p-value, and the
    p-value after raising both values to at least `floor`. The CI covers both differences. The floor
    is needed because on noise, cross-validated metrics have a long tail below chance that a normal
    approximation misses.
    """
    differences = np.array([np.subtract(*values), np.subtract(*values.clip(floor))])
    half_width = stdtrit(joint.group_count - 1, 1 - level / 2) * errors
    low, high = differences.min(axis=0) - half_width, differences.max(axis=0) + half_width
    bounds = np.clip([low, high], -joint.metric_range, joint.metric_range)
    p_values = compute_two_sided_p_values(differences / errors, joint.group_count)
    return np.column_stack([differences[0], *bounds, *p_values])


def classify_difference(low: float, high: float, margin: float) -> str:
    if low > 0 or high < 0:
        return "better" if low > 0 else "worse"
    return "equivalent" if -margin < low and high < margin else "undecided"


class RandomEffects(NamedTuple):
    """DerSimonian and Laird's estimate, with the wider of their CI and Hartung and Knapp's.

    The first is too narrow where a few datasets disagree, and the second where they agree by
    chance.
    """

    value: float
    tau: float
    """The standard deviation of the true difference between datasets."""
    weights: FloatArray
    standard_error: float
    hartung_knapp_error: float
    """The standard error from the datasets' scatter around `value`."""

    @classmethod
    def from_estimates(cls, values: FloatArray, errors: FloatArray) -> RandomEffects:
        """Pool the datasets' `values`, whose standard errors are `errors`."""
        degrees_of_freedom = len(values) - 1
        precisions = errors**-2.0
        cochran_q = precisions @ (values - np.average(values, weights=precisions)) ** 2
        scale = precisions.sum() - precisions @ precisions / precisions.sum()
        tau_squared = max(float(cochran_q - degrees_of_freedom), 0) / scale

        precisions = 1 / (errors**2 + tau_squared)
        weights = precisions / precisions.sum()
        value = float(weights @ values)
        scatter = float(np.sqrt(weights @ (values - value) ** 2 / degrees_of_freedom))
        return cls(value, float(np.sqrt(tau_squared)), weights, precisions.sum() ** -0.5, scatter)

    @property
    def p_value(self) -> float:
        size, scatter = abs(self.value), max(self.hartung_knapp_error, 1e-12)
        tails = ndtr(-size / self.standard_error), stdtr(len(self.weights) - 1, -size / scatter)
        return float(2 * max(tails))

    def compute_interval(self, alpha: float = ALPHA) -> tuple[float, float]:
        quantiles = ndtri(1 - alpha / 2), stdtrit(len(self.weights) - 1, 1 - alpha / 2)
        half_width = max(
            quantiles[0] * self.standard_error, quantiles[1] * self.hartung_knapp_error
        )
        return self.value - half_width, self.value + half_width


def pool_comparisons(
    rankings: Sequence[Ranking],
    imaging: Container[ConfigurationKey],
    primary: tuple[str, str] | None,
    margin: float,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Pool paired differences by a random-effects meta-analysis.

    The `rankings` have the same metric and no common subjects. Return a table with a row per pair,
    and one with a row per pair and dataset. The first rows compare the best imaging configuration
    with each other one.
    """
    pairs, configuration_count = _list_pooled_pairs(rankings, imaging)
    primary_pair = [
        (ranking, contrast)
        for ranking in rankings
        if primary and (contrast := ranking.compute_method_contrast(*primary))
    ]
    primary_keys = _get_pair_keys(primary_pair)
    if len(primary_pair) > 1 and primary_keys not in map(_get_pair_keys, pairs):
        pairs.append(primary_pair)
    pooled_rows, dataset_rows = [], []
    for pair in pairs:
        is_primary = _get_pair_keys(pair) == primary_keys
        differences, errors = np.array([(c.difference, c.standard_error) for _, c in pair]).T
        effect = RandomEffects.from_estimates(differences, errors)
        first_ranking, first = pair[0]
        names = (*first.a[1:], *first.b[1:], first_ranking.task.ranking_metric, is_primary)
        sizes = len(pair), sum(ranking.subject_count for ranking, _ in pair)
        estimate = effect.value, *effect.compute_interval(), effect.tau

        test_count = 1 if is_primary else comb(configuration_count, 2)
        p_values = effect.p_value, min(1, effect.p_value * test_count)
        outcome = classify_difference(*effect.compute_interval(ALPHA / test_count), margin)
        # As in the best set, this is a one-sided test against the configuration's competitors.
        competitor_factor = 1 if is_primary else max(1, (configuration_count - 1) / 2)
        trailing_side = "b" if effect.value > 0 else "a" if first.b in imaging else ""
        excluded_side = trailing_side * (effect.p_value * competitor_factor <= ALPHA)
        level = ALPHA / (competitor_factor if trailing_side else test_count)
        limit = first_ranking.joint.metric_range
        adjusted = np.clip(effect.compute_interval(level), -limit, limit)
        tests = *p_values, outcome, excluded_side, *adjusted
        pooled_rows.append((*names, *sizes, *estimate, *tests))

        for (ranking, contrast), weight in zip(pair, effect.weights, strict=True):
            quantile = stdtrit(ranking.joint.group_count - 1, 1 - ALPHA / 2)
            cells = contrast.difference + quantile * contrast.standard_error * np.array([0, -1, 1])
            dataset_rows.append((*names, contrast.a.dataset, ranking.subject_count, *cells, weight))
    return (
        pd.DataFrame(pooled_rows, columns=POOLED_COLUMNS),
        pd.DataFrame(dataset_rows, columns=POOLED_DATASETS_COLUMNS),
    )


def use_adjusted_intervals(pairs: pd.DataFrame) -> pd.DataFrame:
    """Give the pooled `pairs` the CIs that exclude 0 only if a side is worse or ruled out.

    Formats 1 and 2 have only uncorrected CIs. Those that contradict the outcome become missing.
    """
    low, high = (pairs[f"difference_{side}"].astype(float) for side in ("low", "high"))
    is_decided = pairs["outcome"].isin(["better", "worse"]) | pairs["ruled_out"].isin(["a", "b"])
    is_consistent = is_decided | (low * high <= 0)
    return pairs.assign(
        difference_low=pairs["adjusted_low"].astype(float).fillna(low.where(is_consistent)),
        difference_high=pairs["adjusted_high"].astype(float).fillna(high.where(is_consistent)),
    )


def select_best_pairs(pairs: pd.DataFrame) -> pd.DataFrame:
    """Select, of one metric's pooled pairs, those of the best configuration."""
    side_a = pairs[["method_a", "params_a"]].to_numpy()
    return pairs[(side_a == side_a[:1]).all(axis=1)]


def _list_pooled_pairs(
    rankings: Sequence[Ranking], imaging: Container[ConfigurationKey]
) -> tuple[list[_PooledPair], int]:
    """List the pairs that ran on two or more datasets, and count their configurations."""
    indices_by_key: dict[tuple[str, str], dict[Ranking, int]] = defaultdict(dict)
    for ranking in rankings:
        for row, key in enumerate(ranking.keys):
            indices_by_key[key.method, key.params][ranking] = row

    def get_sort_key(rows: dict[Ranking, int]) -> tuple[bool, int, float]:
        values = [ranking.joint.values[row] for ranking, row in rows.items()]
        sizes = [ranking.subject_count for ranking in rows]
        uses_imaging = all(ranking.keys[row] in imaging for ranking, row in rows.items())
        return not uses_imaging, -len(rows), -np.average(values, weights=sizes)

    ordered = sorted((rows for rows in indices_by_key.values() if len(rows) > 1), key=get_sort_key)
    lists_all_pairs = len(ordered) <= MAX_ALL_PAIRS_COUNT
    listed = combinations(ordered, 2) if lists_all_pairs else ((ordered[0], b) for b in ordered[1:])
    pairs = [[(r, r.get_contrast(a[r], b[r])) for r in a if r in b] for a, b in listed]
    return [pair for pair in pairs if len(pair) > 1], len(ordered)


def _get_pair_keys(pair: _PooledPair) -> set[frozenset[ConfigurationKey]]:
    return {frozenset((contrast.a, contrast.b)) for _, contrast in pair}
