"""The result tables of one configuration: metrics, predictions, tuning, timings and connections."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from fcbench.cohorts.cohort import Cohort
from fcbench.evaluation.evaluation import Evaluation
from fcbench.evaluation.fold_results import FoldResult, Timings
from fcbench.results.columns import get_table_columns
from fcbench.statistics.samples import (
    ConfigurationKey,
    Sample,
    ValidationProtocol,
    compute_fold_columns,
    summarise_sample,
)
from fcbench.study.configurations import Configuration
from fcbench.tasks.predictions import Predictions
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.attributions import Attribution, Level, align_attributions
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.domain.stages import Stages, Trait

ResultTables = dict[str, pd.DataFrame]
NamedTable = tuple[str, pd.DataFrame]
MAX_LISTED_CONNECTIONS = 50
_TEXT_DTYPE = pd.StringDtype(na_value=np.nan)


def get_row_key(evaluation: Evaluation, configuration: Configuration) -> ConfigurationKey:
    return ConfigurationKey(evaluation.cohort.name, configuration.method, configuration.params)


def make_table(key: ConfigurationKey, columns: Mapping[str, object]) -> pd.DataFrame:
    """Build a table of `key` and `columns` in one call, since a sweep builds thousands."""
    cells: dict[str, Any] = {**key._asdict(), **columns}
    row_count = next(len(c) for c in cells.values() if is_list_like(c))
    # pandas takes twice as long to broadcast text as to build the rest of the table.
    text = {n: pd.array([c] * row_count, _TEXT_DTYPE) for n, c in cells.items() if type(c) is str}
    return pd.DataFrame(cells | text)


def concat_by_name(tables: Iterable[NamedTable]) -> ResultTables:
    by_name = defaultdict(list)
    for name, table in tables:
        by_name[name].append(table)
    return {name: pd.concat(parts, ignore_index=True) for name, parts in by_name.items()}


def _build_prediction_columns(evaluation: Evaluation, by_fold: list[Predictions]) -> dict[str, Any]:
    cohort, (rows, repeats, folds) = evaluation.cohort, _concatenate_test_indices(evaluation)
    columns = {"repeat": repeats, "fold": folds, "id": pd.array(cohort.ids).take(rows)}
    columns |= {cohort.task.target_column: cohort.target[rows]}
    return columns | cohort.task.to_columns(Predictions.concatenate(by_fold))


def pool_predictions(
    evaluation: Evaluation, key: ConfigurationKey, by_fold: list[Predictions]
) -> Sample:
    cohort, (rows, repeats, folds) = evaluation.cohort, _concatenate_test_indices(evaluation)
    order = np.lexsort((rows, repeats)).reshape(len(np.unique(repeats)), -1)
    subjects = pd.DataFrame({"group": cohort.groups[rows[order[0]]]})
    arrays = repeats[order[:, 0]], folds[order], cohort.target[rows[order]]
    return Sample(
        key, cohort.task, subjects, *arrays, Predictions.concatenate(by_fold).take_rows(order)
    )


def list_test_rows(evaluation: Evaluation) -> IntArray:
    """List the subjects that any fold tests: all of them, except under cross-dataset."""
    return np.unique(np.concatenate([fold.test for fold in evaluation.folds]))


def _concatenate_test_indices(evaluation: Evaluation) -> tuple[IntArray, IntArray, IntArray]:
    """Return the concatenated test indices of all folds, and the repeat and fold of each."""
    sizes = [len(fold.test) for fold in evaluation.folds]
    repeats, folds = np.repeat([(f.repeat, f.fold) for f in evaluation.folds], sizes, axis=0).T
    return np.concatenate([fold.test for fold in evaluation.folds]), repeats, folds


def compute_mean_metrics(
    evaluation: Evaluation, by_fold: Sequence[Predictions], max_repeats: int | None = None
) -> dict[str, FloatArray]:
    """Average the tested metrics over the first `max_repeats`, for each row of the predictions."""
    task, by_repeat = evaluation.cohort.task, []
    pairs = list(zip(evaluation.folds, by_fold, strict=True))
    for repeat in list(dict.fromkeys(fold.repeat for fold in evaluation.folds))[:max_repeats]:
        repeat_pairs = [(fold, part) for fold, part in pairs if fold.repeat == repeat]
        rows = np.concatenate([fold.test for fold, _ in repeat_pairs])
        folds = np.concatenate([np.full(len(fold.test), fold.fold) for fold, _ in repeat_pairs])
        pooled = Predictions.concatenate([part for _, part in repeat_pairs])
        by_repeat.append(task.compute_metrics(evaluation.targets[:, rows], pooled, folds))
    return {
        name: np.mean([metrics[name] for metrics in by_repeat], axis=0)
        for name in task.tested_metrics
    }


def build_performance_tables(
    evaluation: Evaluation,
    configuration: Configuration,
    fold_results: Sequence[FoldResult],
    protocol: ValidationProtocol,
    stages: Stages,
) -> ResultTables:
    key, task = get_row_key(evaluation, configuration), evaluation.cohort.task
    by_fold = [result.predictions.take(0) for result in fold_results]
    sample = pool_predictions(evaluation, key, by_fold)
    choices = [json.dumps(choice, sort_keys=True) for choice in configuration.choices]
    chosen = [result.chosen_index for result in fold_results]
    timings = Timings.from_parts(
        [fold_results[0].preparation_timings, *(result.split_timings for result in fold_results)]
    )
    stage_names, events = sorted(timings.seconds), sorted(timings.events)
    columns: dict[str, dict[str, Any]] = {
        "summary": {"status": ["ok"], **summarise_sample(sample, protocol)}
        | {"seconds": sum(timings.seconds.values()), "reason": ""},
        "folds": compute_fold_columns(sample) | {"chosen": [choices[index] for index in chosen]},
        "predictions": _build_prediction_columns(evaluation, by_fold),
        "timings": {"stage": stage_names, "seconds": [timings.seconds[n] for n in stage_names]},
    }
    if events:
        columns["events"] = {"event": events, "count": [timings.events[name] for name in events]}
    if len(choices) > 1:
        tuning_scores = np.mean([result.tuning_scores for result in fold_results], axis=0)
        predictions = [result.candidate_predictions for result in fold_results]
        columns["candidates"] = {
            "candidate": choices,
            f"inner_{task.tuning_metric}": tuning_scores,
            **compute_mean_metrics(evaluation, predictions),
            "times_chosen": np.bincount(chosen, minlength=len(choices)),
        }
    tables = {name: make_table(key, values) for name, values in columns.items()}
    tables |= _build_connection_tables(key, evaluation.cohort, configuration, fold_results, stages)
    return {name: table for name, table in tables.items() if len(table)}


def build_status_tables(
    evaluation: Evaluation, configuration: Configuration, status: str, reason: str
) -> ResultTables:
    """Build the summary row of a configuration that was skipped or failed."""
    cells = {"status": [status], "n": len(list_test_rows(evaluation)), "reason": reason}
    row = make_table(get_row_key(evaluation, configuration), cells)
    return {"summary": row.reindex(columns=get_table_columns("summary", [evaluation.cohort.task]))}


def _has_feature_selection(configuration: Configuration, stages: Stages) -> bool:
    """Return whether every view with attributions selects among its features or edges."""
    return all(
        Trait.READS_LABELS in stages[view.features.name].traits
        or any(Trait.SELECTS in stages[step.name].traits for step in view.steps)
        for view in configuration.views
        if Trait.TRACES in stages[view.features.name].traits
    )


def _build_connection_tables(
    key: ConfigurationKey,
    cohort: Cohort,
    configuration: Configuration,
    fold_results: Sequence[FoldResult],
    stages: Stages,
) -> ResultTables:
    """Sum the folds' attributions. A tuned atlas gets those of the folds that selected it."""
    parts, is_selection = [], _has_feature_selection(configuration, stages)
    for atlas, scans in cohort.scans.items():
        if folds := [r.attributions[atlas] for r in fold_results if atlas in r.attributions]:
            if configuration.variants:  # The weights of different stages have different units.
                folds = [
                    replace(fold, weights=fold.weights / (np.abs(fold.weights).max(initial=0) or 1))
                    for fold in folds
                ]
            summary = _AttributionSummary(folds, scans.regions.names, is_selection)
            tables = {
                "connections": summary.build_connection_columns(),
                "weights": summary.build_weight_columns(),
            }
            parts += [(n, make_table(key, {"atlas": atlas, **c})) for n, c in tables.items()]
    return concat_by_name(parts)


def build_region_columns(
    indices: IntArray,
    level: Level,
    names: Sequence[str],
    layouts: Sequence[ConnectivityLayout] = (),
) -> dict[str, object]:
    """Name the regions at `indices`, or the edges with their direction and band.

    Edges index the concatenated single-band `layouts`, by default one symmetric matrix.
    """
    layouts = layouts or [ConnectivityLayout(len(names))]
    columns: dict[str, object] = {"region_b": pd.array([None] * len(indices), "Int64")}
    columns |= {"name_b": pd.array([None] * len(indices), "str")}
    ends, matrix_indices = [indices], np.zeros_like(indices)
    if level is Level.EDGES:
        ends = list(np.hstack([layout.edge_regions for layout in layouts])[:, indices])
        matrix_ends = np.cumsum([layout.edge_count for layout in layouts])
        matrix_indices = np.searchsorted(matrix_ends, indices, side="right")
    for side, regions in zip("ab", ends, strict=False):
        columns[f"region_{side}"] = pd.array(regions + 1, "Int64")
        columns[f"name_{side}"] = pd.array(names, "str").take(regions)
    return columns | {
        name: values.take(matrix_indices) for name, values in _build_layout_columns(layouts).items()
    }


def _build_layout_columns(layouts: Sequence[ConnectivityLayout]) -> dict[str, Any]:
    return {
        "directed": np.array([layout.directed for layout in layouts]),
        "band": pd.array([next(iter(layout.bands), None) for layout in layouts], "str"),
    }


class _AttributionSummary:
    """One atlas's attributions, summed over the folds, for every edge or region."""

    def __init__(
        self, folds: Sequence[Attribution], names: Sequence[str], is_selection: bool
    ) -> None:
        self._names, self._level = names, folds[0].level
        # Folds that tuned the connectivity may differ in layout.
        symmetric = (ConnectivityLayout(len(names)),)
        self._folds = folds = align_attributions(
            [fold if fold.layouts else replace(fold, layouts=symmetric) for fold in folds]
        )
        self._layouts, self._is_signed = folds[0].layouts, all(fold.signed for fold in folds)
        self._sizes = [
            layout.edge_count if self._level is Level.EDGES else len(names)
            for layout in self._layouts
        ]
        size = sum(self._sizes)
        self._weights = np.zeros(size)
        self._positive_counts, self._negative_counts, self._selection_counts = np.zeros((3, size))
        for fold in folds:
            weights, end = fold.weights[:size], min(len(fold.weights), size)
            self._weights[:end] += np.abs(weights)
            if self._is_signed:
                self._positive_counts[:end] += weights > 0
                self._negative_counts[:end] += weights < 0
            if is_selection:
                self._selection_counts[fold.sources[fold.sources < size]] += 1
        self._weights /= self._weights.max(initial=0) or 1
        self._signs = np.sign(self._positive_counts - self._negative_counts).astype(np.int8)
        self._has_frequency = (
            is_selection and len(folds) > 1 and self._selection_counts.min() < len(folds)
        )

    def build_weight_columns(self) -> dict[str, object]:
        """Build a row for each matrix."""
        starts = np.cumsum(self._sizes)[:-1]
        return {
            "level": self._level.value,
            "weight": np.split(self._weights.astype(np.float32), starts),
            "sign": np.split(self._signs, starts) if self._is_signed else None,
            **_build_layout_columns(self._layouts),
        }

    def build_connection_columns(self) -> dict[str, object]:
        """List the strongest and the most often selected connections, or complete networks."""
        weights, fold_count = self._weights, len(self._folds)
        by_weight = indices = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        if not any(fold.in_networks for fold in self._folds):
            strongest = np.arange(min(MAX_LISTED_CONNECTIONS, len(by_weight)))
            by_frequency = np.argsort(-self._selection_counts[by_weight], kind="stable")
            indices = by_weight[np.union1d(strongest, by_frequency[:MAX_LISTED_CONNECTIONS])]

        missing = stability = np.full(len(indices), np.nan)
        selection_counts = self._selection_counts[indices]
        frequency = pd.array(selection_counts / fold_count if self._has_frequency else missing)
        if self._is_signed and fold_count > 1:
            positive, negative = self._positive_counts[indices], self._negative_counts[indices]
            stability = np.maximum(positive, negative) / (positive + negative)
        return {
            # Equal weights share a rank.
            "rank": np.searchsorted(-weights[by_weight], -weights[indices]) + 1,
            **build_region_columns(indices, self._level, self._names, self._layouts),
            "weight": weights[indices],
            "frequency": frequency.to_numpy(float, na_value=np.nan),
            "in_every_fold": frequency == 1,
            "sign": pd.array(self._signs[indices] if self._is_signed else missing, "Int64"),
            "sign_stability": stability,
        }
