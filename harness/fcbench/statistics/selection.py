"""Inference that is corrected for selecting among configurations.

This covers tests against chance, the best set, the bias of a sweep's maximum, and sample sizes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from fcbench.statistics.comparisons import run_paired_test
from fcbench.statistics.ranking import (
    Contrast,
    JointEstimate,
    Ranking,
    adjust_p_values,
    compute_two_sided_p_values,
    draw_max_differences,
)
from fcbench.statistics.samples import (
    KEY_COLUMNS,
    MAX_OVERLAP_FACTOR,
    ConfigurationKey,
    Sample,
    ValidationProtocol,
    get_interval_columns,
)
from fcbench.tasks.estimates import ALPHA, Estimate
from fcbench_services.domain.arrays import FloatArray

SWEEP_CORRECTION_CITATION = (
    "Tsamardinos I, Greasidou E, Borboudakis G (2018). Bootstrapping the out-of-sample predictions "
    "for efficient and accurate cross-validation. Machine Learning 107, 1895-1922."
)
SWEEP_COLUMNS = [
    *(*KEY_COLUMNS, "metric", "cells", "mean", "maximum"),
    *get_interval_columns("corrected"),
]
POWER = 0.8
HALF_WIDTHS = (2, 1, 0.5)
"""The CI half-widths to plan for, as multiples of the equivalence margin."""
PLANNING_COLUMNS = [
    *("dataset", "question", "method_a", "params_a", "method_b", "params_b", "metric", "n"),
    *("half_width", "difference", "people_needed", "observed", "people_needed_if_observed"),
]


def build_chance_table(ranking: Ranking, permuted: pd.DataFrame | None = None) -> pd.DataFrame:
    """Test each configuration against chance, by a t-test or by its row in `permuted`.

    A permutation test replaces the t-test where it is conclusive: it has enough permutations to
    reach significance, or one of them scored at least as high as the observed value.
    """
    p_values, adjusted = compute_chance_p_values(ranking)
    table = ranking.build_table(
        permutations=0, observed=ranking.joint.values, p_value=p_values, p_adjusted=adjusted
    ).set_index([*KEY_COLUMNS, "metric"])
    if permuted is not None:
        min_p_values = 1 / (permuted["permutations"] + 1)
        conclusive = permuted[(min_p_values <= ALPHA) | (permuted["p_adjusted"] > min_p_values)]
        table.update(conclusive.set_index([*KEY_COLUMNS, "metric"]))
    return table.assign(beats_chance=table["p_adjusted"] <= ALPHA).reset_index()


def compute_chance_p_values(
    ranking: Ranking, covariate_count: int = 0
) -> tuple[FloatArray, FloatArray]:
    """Return two-sided p-values, raw and corrected for all configurations and outcomes.

    `covariate_count` is subtracted from the degrees of freedom.
    """
    joint, chance = ranking.joint, ranking.task.chance
    effective_count = joint.group_count - covariate_count
    statistics = np.array([estimate.compute_t_statistic(chance) for estimate in joint.estimates])
    statistics = statistics.clip(0) * np.sqrt(effective_count / joint.group_count)
    p_values = compute_two_sided_p_values(statistics, effective_count)
    errors = np.sqrt(joint.covariance.diagonal())[:, None]
    max_statistics = np.abs(joint.draw_errors() / np.where(errors > 0, errors, np.inf)).max(axis=0)
    adjusted = adjust_p_values(p_values, max_statistics, len(ranking))
    return p_values, np.minimum(adjusted * ranking.outcome_count, 1)


def find_best_set(ranking: Ranking) -> pd.DataFrame:
    """Test whether each configuration could be the best: multiple comparisons with the best.

    Only the true best's test can wrongly exclude it, so each test is corrected for its competitors
    and not for all pairs. No test is more liberal than a two-sided test of one pair. The column
    `critical` is the deficit, in standard errors, that would exclude a configuration.
    """
    joint, competitor_count = ranking.joint, len(ranking) - 1
    values, null_deficits = joint.values.clip(ranking.task.chance), draw_max_differences(joint)
    deficits = ((values - values[:, None]) / joint.difference_errors).max(axis=1)
    pairs = zip(compute_two_sided_p_values(deficits, joint.group_count), null_deficits, strict=True)
    p_values = np.array([adjust_p_values(*pair, competitor_count / 2) for pair in pairs])
    limits = -ndtri([ALPHA / 2, ALPHA / max(competitor_count, 2)])
    critical = np.quantile(null_deficits, 1 - ALPHA, axis=1).clip(*limits)
    value_pairs = np.array(np.broadcast_arrays(joint.values[0], joint.values))
    errors, levels = joint.difference_errors[0], 2 * ndtr(-critical)
    differences = run_paired_test(joint, value_pairs, errors, ranking.task.chance, levels)[:, :3]
    differences[0, 1:] = np.nan
    return ranking.build_table(
        **dict(zip(get_interval_columns("behind"), differences.T, strict=True)),
        p_value=p_values,
        could_be_best=~(p_values <= ALPHA),
        critical=critical,
    )


def build_sweep_table(
    samples: Iterable[Sample],
    sweep_by_key: Mapping[ConfigurationKey, Hashable],
    protocol: ValidationProtocol,
) -> pd.DataFrame:
    """Estimate each sweep's best value without selection bias, in a row per sweep and metric."""
    grids = defaultdict(list)
    for sample in samples:
        if sample.key in sweep_by_key:
            grids[sweep_by_key[sample.key]].append(sample)
    factor = MAX_OVERLAP_FACTOR if protocol.has_overlap else 1
    rows = []
    for grid in grids.values():
        grid.sort(key=lambda sample: sample.key)
        for metric in reversed(grid[0].task.tested_metrics):
            # The conservative terms of the CIs would overcorrect.
            cells = JointEstimate(
                [sample.uncorrected_metrics[metric].inflate_variance(factor) for sample in grid]
            )
            if np.isnan(cells.values).all():
                continue
            best = grid[cells.values.argmax()]
            raw = cells.values.mean(), cells.values.max()
            corrected = _correct_selection_bias(cells, best.estimate_metrics(protocol)[metric])
            rows.append((*best.key, metric, len(grid), *raw, *corrected))
    return pd.DataFrame(rows, columns=SWEEP_COLUMNS)


def _correct_selection_bias(joint: JointEstimate, best: Estimate) -> tuple[float, float, float]:
    """Select the best cell in each bootstrap draw, and score it out of bag.

    The estimates plus a draw of their error are independent of the estimates minus that draw, so
    the two represent the in-bag and the out-of-bag subjects. Resampling the subjects would miss the
    error that overlapping folds add, and leave part of the bias.
    """
    draws = joint.draw_errors()
    errors = np.hstack([draws, -draws])
    selected = (joint.values[:, None] + errors).argmax(axis=0)
    out_of_bag = joint.values[selected] - errors[selected, np.arange(len(selected))]
    corrected = float(np.clip(out_of_bag.mean(), best.limits[0], joint.values.max()))
    return corrected, *best.compute_interval(corrected, max(out_of_bag.var(), best.variance))


def plan_sample_sizes(
    ranking: Ranking, best_set: pd.DataFrame, primary: Contrast | None, margin: float
) -> pd.DataFrame:
    """Plan sample sizes for the best configuration's CI, `primary`, and the rest of `best_set`.

    Standard errors are assumed to shrink with the square root of the subject count. A comparison is
    sized for a true difference of `margin`. The observed difference is too uncertain for planning,
    so its size is only supplementary.
    """
    count, best = ranking.subject_count, ranking.keys[0]
    _, low, high = ranking.joint.estimates[0].get_value_and_interval()
    rows = [
        {"question": "interval", "method_a": best.method, "params_a": best.params}
        | {"half_width": half_width, "observed": (high - low) / 2}
        | {"people_needed": compute_sample_size(count, (high - low) / 2, half_width)}
        for half_width in margin * np.array(HALF_WIDTHS)
    ]
    pairs = [("primary", primary, -ndtri(ALPHA / ranking.outcome_count / 2))] if primary else []
    for row in np.flatnonzero(best_set["could_be_best"])[1:]:
        pairs.append(("rival", ranking.get_contrast(0, row), best_set["critical"][row]))
    for question, pair, critical in pairs:
        detectable = (critical + ndtri(POWER)) * pair.standard_error
        rows.append(
            {"question": question, "difference": margin, "observed": pair.difference}
            | {"method_a": pair.a.method, "params_a": pair.a.params}
            | {"method_b": pair.b.method, "params_b": pair.b.params}
            | {"people_needed": compute_sample_size(count, detectable, margin)}
            | {"people_needed_if_observed": compute_sample_size(count, detectable, pair.difference)}
        )
    table = pd.DataFrame(rows, columns=PLANNING_COLUMNS)
    table = table.assign(dataset=ranking.dataset, metric=ranking.task.ranking_metric, n=count)
    return table.astype(dict.fromkeys(table.filter(like="people_needed"), "Int64"))


def compute_sample_size(subject_count: int, current_width: float, target_width: float) -> float:
    """Return the subject count that shrinks `current_width` to `target_width`, or NaN."""
    if not current_width < 1000 * abs(target_width):
        return np.nan
    return float(np.ceil(subject_count * (current_width / target_width) ** 2))


def run_null_test(observed: float, null: ArrayLike) -> tuple[float, float]:
    """Return the mean of `null` and the one-sided p-value. Ties and NaN count as exceedances."""
    draws = np.asarray(null, dtype=float)
    defined = draws[~np.isnan(draws)]
    if np.isnan(observed) or not defined.size:
        return np.nan, np.nan
    lower_count = np.count_nonzero(defined < observed - 1e-9)
    return float(defined.mean()), float((1 + draws.size - lower_count) / (1 + draws.size))


def run_max_statistic_test(observed: FloatArray, nulls: FloatArray) -> FloatArray:
    """Return one-sided p-values, corrected for all rows of `nulls` (configurations × draws).

    Each configuration is standardised by its own null, and compared with each draw's maximum. The
    observed value enters the standardisation, so that under the null it is exchangeable with the
    draws.
    """
    table = pd.DataFrame(np.column_stack([observed, nulls]).T)
    scores = (table - table.mean()) / table.std().clip(lower=1e-6)
    max_scores = scores.iloc[1:].max(axis=1)
    adjusted_p_values = [run_null_test(score, max_scores)[1] for score in scores.iloc[0]]
    raw_p_values = [run_null_test(*pair)[1] for pair in zip(observed, nulls, strict=True)]
    return np.asarray(np.maximum(adjusted_p_values, raw_p_values))
