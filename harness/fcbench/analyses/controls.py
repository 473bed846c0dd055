"""Control analyses: learning curves, permutations, surrogate series and the leakage audit.

The audit measures how much invalid protocols would inflate each method. It enters no ranking.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fcbench.analyses.performance import make_table, pool_predictions
from fcbench.evaluation.evaluation import Evaluation
from fcbench.evaluation.fold_results import FoldResult
from fcbench.evaluation.plan import resolve_outer_folds
from fcbench.results.results import Results
from fcbench.splits.folds import subsample_fold
from fcbench.splits.nulls import build_surrogate_cohort, permute_targets, shuffle_targets
from fcbench.statistics.samples import (
    KEY_COLUMNS,
    ConfigurationKey,
    ValidationProtocol,
    summarise_sample,
)
from fcbench.statistics.selection import run_null_test
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.people import Kind
from fcbench_services.domain.stages import Stages

PERMUTATIONS_PER_EVALUATION = 1_000
AUDIT_SHUFFLE_COUNT = 10
AUDIT_PROTOCOLS = ["honest", "leaky", "leaky-shuffled", "best-of-grid"]

MetricValues = dict[str, FloatArray]


def build_learning_evaluations(main: Evaluation) -> dict[Evaluation, float]:
    def subsample_folds(fraction: float) -> Evaluation:
        folds = [subsample_fold(main.cohort, fold, fraction, main.cv.seed) for fold in main.folds]
        # A fraction of 1 equals the main evaluation, and reuses its stored results.
        return replace(main, folds=folds, with_attributions=fraction == 1)

    return {subsample_folds(fraction): fraction for fraction in main.cv.learning_curve}


def build_learning_curve_row(
    evaluation: Evaluation,
    key: ConfigurationKey,
    fold_results: Sequence[FoldResult],
    protocol: ValidationProtocol,
) -> dict[str, object]:
    sample = pool_predictions(evaluation, key, [r.predictions.take(0) for r in fold_results])
    train_size = round(np.mean([len(fold.train) for fold in evaluation.folds]))
    return summarise_sample(sample, protocol) | {"n_train": train_size}


def _select_first_repeat(main: Evaluation) -> Evaluation:
    folds = [fold for fold in main.folds if fold.repeat == main.folds[0].repeat]
    return replace(main, folds=folds, with_attributions=False)


def build_permutation_evaluations(main: Evaluation, count: int) -> list[Evaluation]:
    """Split `count` permutations of the target into evaluations of the first repeat."""
    if not count:
        return []
    first_repeat = _select_first_repeat(main)
    targets = permute_targets(main.cohort, first_repeat.folds, count, main.cv.seed)
    return [
        replace(first_repeat, permuted_targets=targets[start : start + PERMUTATIONS_PER_EVALUATION])
        for start in range(0, count, PERMUTATIONS_PER_EVALUATION)
    ]


def generate_surrogate_evaluations(
    main: Evaluation, count: int, stages: Stages
) -> Iterator[Evaluation]:
    """Yield `count` evaluations of the dynamic methods, lazily, since each contains a cohort.

    Surrogate series would not change a static method's input.
    """
    dynamic = [
        configuration
        for configuration in main.configurations
        if any(
            stages[view.stages[0].name].gives in (Kind.SEQUENCE, Kind.SERIES)
            for view in configuration.views
        )
    ]
    for seed in np.random.SeedSequence(main.cv.seed).generate_state(count if dynamic else 0):
        cohort = build_surrogate_cohort(main.cohort, int(seed))
        yield replace(_select_first_repeat(main), cohort=cohort, configurations=dynamic)


def build_null_table(
    key: ConfigurationKey, observed: MetricValues, draws: Sequence[MetricValues], name: str
) -> pd.DataFrame:
    rows = []
    for metric in observed:
        null, value = np.concatenate([draw[metric] for draw in draws]), float(observed[metric][0])
        rows.append((metric, len(null), value, *run_null_test(value, null), null))
    # `null` is the input of the correction for multiple comparisons, and is not saved.
    table = pd.DataFrame(rows, columns=["metric", name, "observed", "null_mean", "p_value", "null"])
    return make_table(key, table)


def build_leaky_evaluations(main: Evaluation) -> dict[Evaluation, str]:
    """Map each evaluation of the audit to the name of its protocol."""
    seeds = np.random.SeedSequence(main.cv.seed).generate_state(AUDIT_SHUFFLE_COUNT)
    shuffles = {_build_shuffled_evaluation(main, int(seed)): "leaky-shuffled" for seed in seeds}
    return {replace(main, leaky=True, with_attributions=False): "leaky", **shuffles}


def build_audit_table(results: Results, leaky_rows: Iterable[pd.DataFrame]) -> pd.DataFrame:
    rows, columns = list(leaky_rows), results.get_columns("audit")
    for dataset in results.manifest.tasks:
        rows.append(results.ranked(dataset).assign(protocol="honest"))
        rows.append(_select_best_of_grid(results, dataset).assign(protocol="best-of-grid"))
    table = pd.concat([part for part in rows if len(part)] or rows).reindex(columns=columns)
    means = table.groupby([*KEY_COLUMNS, "protocol"], as_index=False).mean()
    order = means["protocol"].map(AUDIT_PROTOCOLS.index)
    return means.loc[means.assign(protocol=order).sort_values([*KEY_COLUMNS, "protocol"]).index]


def _build_shuffled_evaluation(main: Evaluation, seed: int) -> Evaluation:
    """Shuffle the labels, and stratify new folds on them, as a study of those labels would."""
    cohort = shuffle_targets(main.cohort, seed)
    return _select_first_repeat(
        replace(main, cohort=cohort, folds=resolve_outer_folds(cohort, main.cv), leaky=True)
    )


def _select_best_of_grid(results: Results, dataset: str) -> pd.DataFrame:
    """Return, for each method with a grid, the best test metrics of any cell or candidate."""
    metrics, summary = results.manifest.tasks[dataset].tested_metrics, results.ranked(dataset)
    candidates = results["candidates"][results["candidates"]["dataset"] == dataset]
    tuned_keys = candidates.set_index(KEY_COLUMNS).index
    untuned = summary[~summary.set_index(KEY_COLUMNS).index.isin(tuned_keys)]
    parts = [part[[*KEY_COLUMNS, *metrics]] for part in (untuned, candidates) if len(part)]
    cells = pd.concat(parts or [summary], ignore_index=True)
    grids = cells[cells.duplicated(KEY_COLUMNS[:2], keep=False)]
    best = grids.sort_values(metrics[0], ascending=False).groupby(KEY_COLUMNS[:2], as_index=False)
    return best.agg({"params": "first", **dict.fromkeys(metrics, "max")})
