"""The table of methods by datasets, with mean ranks and pooled differences.

It is derived from the summary and the pooled pairs, so results of every format have it.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from fcbench.results.columns import TIE_DIGITS
from fcbench.results.manifest import Manifest
from fcbench.statistics.comparisons import (
    DIFFERENCE_COLUMNS,
    compute_mean_ranks,
    select_best_pairs,
    use_adjusted_intervals,
)
from fcbench.statistics.samples import KEY_COLUMNS, ConfigurationKey, get_interval_columns
from fcbench.tasks.task import Metric

METHODS_BY_DATASETS = "methods_by_datasets"
ROW_COLUMNS = ["method", "params"]
AGGREGATE_COLUMNS = ["mean", "mean_rank", *DIFFERENCE_COLUMNS, "pooled_datasets", "reference"]
NOT_RUN = "not run"


def match_configurations(manifest: Manifest) -> dict[ConfigurationKey, ConfigurationKey]:
    """Map each configuration to a key whose `method` and `params` are the same on all datasets.

    A method is swept over `atlas` only on a dataset with several atlases, and under that dataset's
    names for them. The matched key always has `atlas`, under its name across the study.
    """
    from fcbench.study.configurations import ATLAS  # Slow to import, and `compare` needs none.

    def dump_params(values: dict[str, Any]) -> str:
        return json.dumps(values, sort_keys=True, ensure_ascii=False)

    values_by_key = {c.row_key: json.loads(c.params) for c in manifest.configurations}
    dataset_counts = Counter(key[1:] for key in values_by_key)
    with_atlas = {
        (key.method, dump_params({n: value for n, value in values.items() if n != ATLAS}))
        for key, values in values_by_key.items()
        if ATLAS in values
    }
    shared_names = {dataset.name: dataset.shared_atlases for dataset in manifest.datasets}
    matched_keys = {}
    for key, values in values_by_key.items():
        names, matched_keys[key] = shared_names[key.dataset], key
        atlas = None
        if ATLAS in values:
            atlas = names.get(values[ATLAS])
        elif key[1:] in with_atlas and len(names) == 1:
            (atlas,) = names.values()
        if atlas and dataset_counts[key[1:]] < len(shared_names):
            matched_key = key._replace(params=dump_params(values | {ATLAS: atlas}))
            matched_keys[key] = key if matched_key in values_by_key else matched_key
    return matched_keys


def group_outcomes(manifest: Manifest) -> list[list[str]]:
    """List the names of each dataset's outcomes, if several have the same ranking metric."""
    groups = defaultdict(list)
    for record in manifest.datasets:
        groups[record.outcome_of or record.name, record.task.ranking_metric].append(record.name)
    return [names for names in groups.values() if len(names) > 1]


@dataclass(frozen=True, eq=False)
class MethodsByDatasets:
    """The table of the datasets that are ranked by one metric, best mean rank first."""

    metric_name: str
    metric: Metric
    ranked_datasets: list[str]
    """The datasets that `mean` and `mean_rank` average over."""
    rows: pd.DataFrame
    """`ROW_COLUMNS` and `AGGREGATE_COLUMNS`. `difference` is the row less the `reference` row."""
    values: pd.DataFrame
    """The rows' scores, with a column per dataset. The next three have the same shape."""
    lows: pd.DataFrame
    highs: pd.DataFrame
    statuses: pd.DataFrame
    """Why there is no score: `failed`, `skipped`, `undefined` or `not run`. Else empty."""
    is_best: pd.DataFrame
    """Whether a score is the highest of its dataset, or tied with it."""

    @classmethod
    def from_tables(
        cls, metric_name: str, manifest: Manifest, summary: pd.DataFrame, pooled: pd.DataFrame
    ) -> Self:
        datasets = [name for name, t in manifest.tasks.items() if t.ranking_metric == metric_name]
        summary, matched_keys = summary[summary["dataset"].isin(datasets)], {}
        if len(manifest.datasets) > 1:
            matched_keys = match_configurations(manifest)
        keys = [matched_keys.get(key, key) for key in summary[KEY_COLUMNS].itertuples(index=False)]
        cells = summary.assign(params=[key.params for key in keys])

        def pivot(column: str) -> pd.DataFrame:
            table = cells.pivot(index=ROW_COLUMNS, columns="dataset", values=column)
            return table.reindex(columns=datasets).rename_axis(columns=None)

        values, lows, highs = (pivot(n).astype(float) for n in get_interval_columns(metric_name))
        statuses = pivot("status").astype(object).replace("ok", "undefined").fillna(NOT_RUN)
        rounded = values.round(TIE_DIGITS)
        mean_ranks, ranked_datasets = compute_mean_ranks(rounded)
        rows = _select_differences(pooled[pooled["metric"] == metric_name], values.index).assign(
            mean=values[ranked_datasets].mean(axis=1).where(mean_ranks.notna()),
            mean_rank=mean_ranks,
        )
        sort_keys = pd.concat([mean_ranks, -values.count(axis=1), -values.mean(axis=1)], axis=1)
        order = sort_keys.sort_values(list(sort_keys), kind="stable").index
        frames = values, lows, highs, statuses.where(values.isna(), ""), rounded == rounded.max()
        ordered = [frame.loc[order].reset_index(drop=True) for frame in frames]
        rows = rows.loc[order, AGGREGATE_COLUMNS].reset_index()
        metric = manifest.ranking_metrics[metric_name]
        return cls(metric_name, metric, ranked_datasets, rows, *ordered)

    @property
    def datasets(self) -> list[str]:
        return list(self.values.columns)

    @property
    def has_ranks(self) -> bool:
        """Whether several configurations are ranked on several datasets."""
        return len(self.ranked_datasets) > 1 and self.rows["mean_rank"].count() > 1

    def format_score(self, index: int, dataset: str) -> str:
        """Format the score in row `index`, or else the reason why there is none."""
        status = str(self.statuses.at[index, dataset])
        return status or self.metric.format(self.values.at[index, dataset], 3)

    def to_frame(self) -> pd.DataFrame:
        """Flatten the table. `missing` names the datasets without a score, each with the reason."""
        reserved = {*ROW_COLUMNS, *AGGREGATE_COLUMNS, "metric", "missing", "configuration"}
        scores = self.values.rename(columns=lambda name: name + " (dataset)" * (name in reserved))
        missing = [
            "; ".join(f"{dataset}: {status}" for dataset, status in row.items() if status)
            for row in self.statuses.to_dict("records")
        ]
        parts = [self.rows[ROW_COLUMNS].assign(metric=self.metric_name), scores]
        return pd.concat([*parts, self.rows[AGGREGATE_COLUMNS].assign(missing=missing)], axis=1)

    def to_ranks(self) -> pd.DataFrame:
        """Return this metric's rows of the table `ranks`."""
        ranks = self.rows.rename(columns={"mean": f"mean_{self.metric_name}"})
        ranks = ranks.assign(datasets=self.values.count(axis=1), metric=self.metric_name)
        return ranks[ranks["datasets"] > 0]


def join_metrics(tables: Sequence[MethodsByDatasets]) -> pd.DataFrame:
    """Stack the flattened `tables`, with the columns of all datasets before the aggregates."""
    frame = pd.concat([table.to_frame() for table in tables], ignore_index=True)
    last_columns = [*AGGREGATE_COLUMNS, "missing"]
    return frame[[*frame.columns.drop(last_columns), *last_columns]]


def _select_differences(pairs: pd.DataFrame, index: pd.Index) -> pd.DataFrame:
    """Return each row's pooled difference from the best configuration of one metric's `pairs`."""
    pairs = use_adjusted_intervals(select_best_pairs(pairs)).set_index(["method_b", "params_b"])
    value, low, high = (-pairs[name].astype(float) for name in DIFFERENCE_COLUMNS)
    differences = pd.DataFrame(dict(zip(DIFFERENCE_COLUMNS, (value, high, low), strict=True)))
    differences["pooled_datasets"] = pairs["datasets"].astype("Int64")
    # A planned pair can repeat another, over other datasets.
    differences = differences[~differences.index.duplicated()].reindex(index)
    reference_keys = set(zip(pairs["method_a"], pairs["params_a"], strict=True))
    return differences.assign(reference=[key in reference_keys for key in index])
