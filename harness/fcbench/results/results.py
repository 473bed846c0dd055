"""A study's results in memory: the manifest and the tables."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any

import pandas as pd

from fcbench.formatting import format_truncated_list
from fcbench.results.columns import BASELINE_METHOD, TIE_DIGITS, get_table_columns
from fcbench.results.manifest import ConfigurationRecord, Manifest
from fcbench.results.methods_by_datasets import METHODS_BY_DATASETS, MethodsByDatasets, join_metrics
from fcbench.results.scorecard import CRITERION_COLUMNS, SCORECARD, build_scorecard
from fcbench.statistics.samples import KEY_COLUMNS, ConfigurationKey, get_interval_columns
from fcbench.study.labels import format_label
from fcbench.study.model_spec import COVARIATES

MAX_NOTEBOOK_ROWS = 20

Row = dict[str, Any]


def compute_ranks(values: pd.Series) -> pd.Series:
    """Rank from 1 for the highest value. Tied values get the better rank."""
    return values.astype(float).round(TIE_DIGITS).rank(method="min", ascending=False).astype(int)


def filter_rows(table: pd.DataFrame, /, **values: Any) -> pd.DataFrame:
    """Select the rows that have these values in these columns."""
    for column, value in values.items():
        table = table[table[column] == value]
    return table


def _uses_imaging(record: ConfigurationRecord) -> bool:
    """Check the first stage of each view too, since the baseline may run under another name."""
    first_stages = {stage.view: stage.name for stage in reversed(record.stages) if stage.view}
    return record.method != BASELINE_METHOD and set(first_stages.values()) != {COVARIATES}


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The return value of `run`, `audit` and `load`.

    `results["folds"]` gives the table of that name. A table without rows still has its columns.

    Attributes
    ----------
    manifest
        The record of the run: the study, its datasets and configurations, and the versions.
    tables
        Data frames by name, one for each table of the result directory.
    """

    manifest: Manifest
    tables: Mapping[str, pd.DataFrame]

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name in self.tables:
            return self.tables[name]
        if name == METHODS_BY_DATASETS:
            return self.methods_by_datasets
        if name == SCORECARD:
            return self.scorecard
        return pd.DataFrame(columns=self.get_columns(name))

    @property
    def summary(self) -> pd.DataFrame:
        """A row per configuration, best first within each dataset."""
        return self["summary"]

    @property
    def predictions(self) -> pd.DataFrame:
        """A row per configuration, repeat and subject."""
        return self["predictions"]

    @property
    def methods_by_datasets(self) -> pd.DataFrame:
        """A row per configuration: its score on each dataset, mean rank and pooled difference."""
        return join_metrics(self.tables_by_metric)

    @cached_property
    def scorecard(self) -> pd.DataFrame:
        """A row per ranked configuration: its `score`, reliability, QC-FC and CPU `seconds`."""
        criteria = {name: self[name] for name in CRITERION_COLUMNS}
        scorecards = [
            build_scorecard(self.ranked(dataset), task.ranking_metric, criteria)
            for dataset, task in self.manifest.tasks.items()
        ]
        return pd.concat(scorecards, ignore_index=True)

    @property
    def derived_tables(self) -> dict[str, pd.DataFrame]:
        """The tables that are exported as CSV files but not stored, by name."""
        names = [SCORECARD] * (len(self.scorecard) > 0)
        names += [METHODS_BY_DATASETS] * (len(self.manifest.datasets) > 1)
        return {name: self[name] for name in names}

    @cached_property
    def tables_by_metric(self) -> list[MethodsByDatasets]:
        """The parts of `methods_by_datasets`: one for each ranking metric."""
        sources = self.manifest, self.summary, self["pooled"]
        return [MethodsByDatasets.from_tables(n, *sources) for n in self.manifest.ranking_metrics]

    @property
    def verdicts(self) -> dict[str, str]:
        """By dataset, the conclusions as a paragraph."""
        return {name: " ".join(sentences) for name, sentences in self.manifest.verdicts.items()}

    @property
    def primary(self) -> tuple[str, str] | None:
        """The two methods whose comparison was planned in advance."""
        names = self.manifest.study.get("primary")
        return (names[0], names[1]) if names else None

    @cached_property
    def imaging_keys(self) -> frozenset[ConfigurationKey]:
        """The configurations that read the scans."""
        return frozenset(key for key, record in self._records.items() if _uses_imaging(record))

    def ranked(self, dataset: str) -> pd.DataFrame:
        """Return the summary rows of a dataset's configurations that have scores, best first.

        They include any configuration that failed in a later analysis.

        Parameters
        ----------
        dataset
            Its name in the study.
        """
        metric = self.manifest.tasks[dataset].ranking_metric
        rows = filter_rows(self.summary, dataset=dataset).dropna(subset=metric)
        return rows.sort_values(metric, ascending=False, kind="stable", ignore_index=True)

    def rank_imaging(self, dataset: str) -> pd.DataFrame:
        """Return `ranked` without the configurations that use only the confounds."""
        rows = self.ranked(dataset)
        return rows[self.uses_imaging(rows)].reset_index(drop=True)

    def iter_best_per_method(
        self, dataset: str, name: str, *, per_atlas: bool = False
    ) -> Iterator[tuple[Row, pd.DataFrame]]:
        """Yield each method's best configuration in the table `name`: its summary and its rows.

        With `per_atlas`, yield its best for each choice of atlases.
        """
        if self[name].empty:
            return
        groups = filter_rows(self[name], dataset=dataset).groupby(["method", "params"])
        visited = set()
        for row in self.add_labels(self.ranked(dataset)).to_dict("records"):
            key = row["method"], row["params"]
            scope = row["method"], *self.get_configuration(dataset, *key).atlases * per_atlas
            if key in groups.indices and scope not in visited:
                visited.add(scope)
                yield row, groups.get_group(key).assign(configuration=row["configuration"])

    def select_dataset(self, name: str, dataset: str) -> pd.DataFrame:
        """Select a dataset's rows of the table `name`, with their configurations' labels."""
        rows = filter_rows(self[name], dataset=dataset).reset_index(drop=True)
        return self.add_labels(rows) if "params" in rows or "params_a" in rows else rows

    def add_labels(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Add each row's label as `configuration`, or for pairs each side's as `a` and `b`."""
        suffixes = {"a": "_a", "b": "_b"} if "method_a" in rows else {"configuration": ""}
        labels = {}
        for column, suffix in suffixes.items():
            keys = zip(rows[f"method{suffix}"], rows[f"params{suffix}"], strict=True)
            labels[column] = [self._get_label(*key) for key in keys]
        return rows.assign(**labels)

    def get_columns(self, name: str) -> list[str]:
        """Return the columns of the table `name` for this study's tasks."""
        return get_table_columns(name, self.manifest.tasks.values())

    def get_configuration(self, dataset: str, method: str, params: str) -> ConfigurationRecord:
        return self._records[ConfigurationKey(dataset, method, params)]

    def uses_imaging(self, rows: pd.DataFrame) -> pd.Series:
        """Return a mask of the rows whose configuration reads the scans."""
        keys = rows[KEY_COLUMNS].itertuples(index=False, name=None)
        return pd.Series([key in self.imaging_keys for key in keys], rows.index, bool)

    def beats_chance(self, dataset: str, method: str, params: str = "{}") -> bool:
        """Return the result in the `chance` table. Format 1 lacks it, so there the CI decides."""
        return (dataset, method, params) in self._keys_above_chance

    def has_sites(self, dataset: str) -> bool:
        """Return whether the cohort, or under cross-dataset either set, has several sites."""
        from fcbench.splits.transfer import TRAINING_ID_PREFIX  # Slow to import.

        subjects = filter_rows(self["subjects"], dataset=dataset, included=True)
        samples = subjects.groupby(subjects["id"].astype(str).str.startswith(TRAINING_ID_PREFIX))
        return bool(samples["site"].nunique().gt(1).any())

    def list_covariates(self, dataset: str) -> list[str]:
        """List the inputs of the non-imaging baseline, which the added-value test adjusts for."""
        record = self.manifest.get_dataset(dataset)
        measures = (
            name
            if name.startswith(("TR", "head motion"))
            else f"number of {name.replace('dead', 'constant', 1)}"
            for name in record.quality_measures
        )
        return [*record.confounds, *["site"] * self.has_sites(dataset), *measures]

    def _get_label(self, method: str, params: str) -> str:
        """Look up a label. The side of a pair may be empty, or a mean of configurations."""
        if pd.isna(method):
            return ""
        return self._labels.get((method, params)) or format_label(method, json.loads(params))

    @cached_property
    def _labels(self) -> dict[tuple[str, str], str]:
        return {(c.method, c.params): c.label for c in self.manifest.configurations}

    @cached_property
    def _records(self) -> dict[ConfigurationKey, ConfigurationRecord]:
        return {record.row_key: record for record in self.manifest.configurations}

    @cached_property
    def _keys_above_chance(self) -> set[tuple[str, ...]]:
        if len(tests := self["chance"]):
            parts = [tests[tests["beats_chance"]]]
        else:
            parts = [
                rows[rows[f"{task.ranking_metric}_low"] > task.chance]
                for dataset, task in self.manifest.tasks.items()
                if len(rows := filter_rows(self.summary, dataset=dataset))
            ]
        return {tuple(key) for rows in parts for key in rows[KEY_COLUMNS].to_numpy()}

    def __repr__(self) -> str:
        name, datasets = self.manifest.name, format_truncated_list(self.manifest.tasks, 3)
        return f"<Results of {name!r}: {len(self.summary):,} configurations on {datasets}>"

    def _repr_html_(self) -> str:
        return "".join(map(self._format_dataset_html, self.manifest.tasks))

    def _format_dataset_html(self, dataset: str) -> str:
        task, ranked = self.manifest.tasks[dataset], self.ranked(dataset)
        rows = ranked.head(MAX_NOTEBOOK_ROWS)
        labels = self.add_labels(rows)["configuration"].tolist()
        columns = [*get_interval_columns(*task.headline_metrics), *task.detail_metrics]
        table = rows[columns].set_axis(labels)
        return (
            f"<h4>{escape(self.manifest.name)}: {escape(dataset)}</h4>"
            f"<p>{escape(self.verdicts.get(dataset, ''))}</p>"
            f"{table.to_html(float_format='{:.3f}'.format, na_rep='–')}"
            f"<p><small>The best {len(rows)} of {len(ranked)}, with 95% CIs. "
            "<code>results.summary</code> has them all, and why any did not run.</small></p>"
        )
