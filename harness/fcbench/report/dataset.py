"""One dataset's part of the results, as the sections and the Methods read it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from fcbench.formatting import format_atlas_suffix, format_truncated_list, join_words
from fcbench.report.colours import GREY, get_method_colour
from fcbench.report.style import MARKERS
from fcbench.results.columns import BASELINE_METHOD
from fcbench.results.conclusions import Conclusions, derive_conclusions
from fcbench.results.connections import group_by_atlas
from fcbench.results.manifest import ConfigurationRecord, DatasetRecord
from fcbench.results.results import Results, Row, compute_ranks, filter_rows
from fcbench.tasks.task import Metric

# Later datasets get only the leaderboard and the main tables, which bounds the page's size.
MAX_DETAILED_DATASETS = 8
# A dataset's later outcomes are detailed only if they beat chance, since figures are slow to draw.
MIN_DETAILED_OUTCOMES = 3
MAX_FOREST_ROWS = 20

ConfigurationRows = Sequence[tuple[Row, pd.DataFrame]]
"""For each configuration, its summary row and its rows of another table."""
Spec = Mapping[str, Any]


class DatasetReport:
    """One dataset's tables, records and styles. `report["sites"]` gives its rows of that table."""

    def __init__(self, results: Results, dataset: DatasetRecord) -> None:
        self.results = results
        self.dataset = dataset
        self.task = dataset.task
        self.ranking_metric = self.task.metrics[self.task.ranking_metric]
        self.title = results.manifest.get_dataset_title(dataset.name)
        self.specs = results.manifest.get_dataset_specs(dataset.name)
        self._records = [r for r in results.manifest.configurations if r.dataset == dataset.name]
        methods = dict.fromkeys(record.method for record in results.manifest.configurations)
        self._styled_methods = [method for method in methods if method != BASELINE_METHOD]
        # Most tables are read by several sections, and pandas takes milliseconds to filter one.
        self._select = cache(lambda name: results.select_dataset(name, dataset.name))
        self.list_best_per_method = cache(self._list_best_per_method)
        self.get_regions = cache(self._get_regions)

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self._select(name)

    @cached_property
    def conclusions(self) -> Conclusions:
        return derive_conclusions(self.results, self.dataset.name)

    @property
    def is_detailed(self) -> bool:
        """Whether the dataset gets all sections."""
        return self.dataset.name in self._detailed_datasets

    @property
    def subjects_text(self) -> str:
        samples = self.conclusions.samples.items()
        return "; ".join(f"{name}: {text}" if name else text for name, text in samples)

    @property
    def parcellation_text(self) -> str:
        sizes = self.dataset.region_counts.items()
        return join_words(f"{size} regions{format_atlas_suffix(atlas)}" for atlas, size in sizes)

    @cached_property
    def sites(self) -> list[str]:
        return sorted(filter(None, self["subjects"]["site"].dropna().unique()))

    @cached_property
    def network_names(self) -> list[str]:
        """The values of `network` in any stage of its configurations."""
        names = (
            name
            for record in self._records
            for stage in record.stages
            for name in stage.tuned.get("network", [stage.values.get("network")])
        )
        return list(dict.fromkeys(name for name in names if isinstance(name, str)))

    @property
    def adjustment_text(self) -> str:
        """The clause that names the covariates of the edge-wise tests, if they have any."""
        names = [*self.dataset.confounds, *["site"] * (len(self.sites) > 1)]
        return f", adjusted for {join_words(names)}" if names else ""

    @property
    def atlas_specs(self) -> Mapping[str, Spec]:
        """The study's keys for each atlas's scans. Under cross-dataset, those of the test set."""
        return get_atlas_specs(self.specs[-1] if self.specs else {})

    @property
    def has_matrices(self) -> bool:
        return any(scans.get("matrices") for scans in self.atlas_specs.values())

    @cached_property
    def has_groups(self) -> bool:
        """Whether any rows are relatives, or scans of one subject."""
        return bool(self["subjects"]["group"].dropna().duplicated().any())

    @cached_property
    def ranked(self) -> pd.DataFrame:
        """The summary rows of the cross-validated configurations, best first, with `rank`."""
        rows = self.results.add_labels(self.results.ranked(self.dataset.name))
        return rows.assign(rank=compute_ranks(rows[self.task.ranking_metric]))

    @cached_property
    def displayed(self) -> pd.DataFrame:
        """At most `MAX_FOREST_ROWS` of `ranked`, taken from the methods in turn."""
        by_priority = self.ranked.assign(
            rank_in_method=self.ranked.groupby("method").cumcount(),
            uses_imaging=self.results.uses_imaging(self.ranked),
        ).sort_values(["rank_in_method", "uses_imaging", "rank"])
        return self.ranked.loc[by_priority.index[:MAX_FOREST_ROWS].sort_values()]

    @cached_property
    def failures(self) -> pd.DataFrame:
        """The summary rows of the configurations that failed or were skipped."""
        summary = self["summary"]
        return summary[summary["status"] != "ok"]

    @cached_property
    def events(self) -> pd.DataFrame:
        events = self["events"]
        return events[events["count"] > 0]

    @cached_property
    def edge_tests(self) -> dict[str, pd.DataFrame]:
        """By atlas."""
        return dict(group_by_atlas(self["edge_tests"]))

    @cached_property
    def exclusions(self) -> pd.DataFrame:
        """The count of `people` and their `ids` for each `reason`, the most frequent first."""
        excluded = self["subjects"][~self["subjects"]["included"].astype(bool)]
        if len(kinds := self.dataset.exclusion_kinds) != len(excluded):
            kinds = list(map(_infer_exclusion_kind, excluded["reason"]))
        reasons = pd.Series(kinds, excluded.index, "str", "reason")
        # A subject with several rows counts once, under the first row's reason.
        by_reason = excluded["id"].drop_duplicates().groupby(reasons, sort=False, dropna=False)
        rows = by_reason.agg(people="size", ids=format_truncated_list).reset_index()
        return rows.sort_values("people", ascending=False, kind="stable")

    def _list_best_per_method(self, name: str) -> ConfigurationRows:
        return list(self.results.iter_best_per_method(self.dataset.name, name))

    def filter_imaging(self, configurations: ConfigurationRows) -> ConfigurationRows:
        """Drop the configurations that use only the confounds."""
        name, keys = self.dataset.name, self.results.imaging_keys
        return [(c, rows) for c, rows in configurations if (name, c["method"], c["params"]) in keys]

    def sort_in_study_order(self, rows: pd.DataFrame) -> pd.DataFrame:
        indices = {(r.method, r.params): index for index, r in enumerate(self._records)}
        order = [indices[key] for key in zip(rows["method"], rows["params"], strict=True)]
        return rows.iloc[np.argsort(order, kind="stable")]

    def _get_regions(self, atlas: str) -> pd.DataFrame:
        """Return the regions, indexed by number. Format 1 has no atlas names or networks."""
        regions = self["regions"].astype({"atlas": "str", "network": "str"})
        regions = regions.fillna({"atlas": "", "network": ""})
        return filter_rows(regions, atlas=atlas).set_index("region")

    def get_record(self, row: Row) -> ConfigurationRecord:
        return self.results.get_configuration(self.dataset.name, row["method"], row["params"])

    def split_parameters(self, row: Row) -> tuple[Row, Row]:
        """Return a configuration's swept parameters, and its fixed ones."""
        values = json.loads(row["params"])
        swept = [name for name in self.get_record(row).swept if name in values]
        return {name: values.pop(name) for name in swept}, values

    def get_style(self, method: str) -> dict[str, Any]:
        """Return a method's colour, and its marker, which distinguishes it within the study."""
        if method == BASELINE_METHOD:
            return {"color": GREY, "marker": "x"}
        index = self._styled_methods.index(method)
        return {"color": get_method_colour(method), "marker": MARKERS[index % len(MARKERS)]}

    def select_plotted_metrics(self, rows: pd.DataFrame) -> dict[str, Metric]:
        """Select the two headline metrics. Some tables of format 1 need another first one."""
        task = self.task
        first = next((name for name in task.tested_metrics if rows[name].notna().any()), None)
        if first is None or first == task.ranking_metric:
            first = task.headline_metrics[0]
        return {name: task.metrics[name] for name in (first, task.ranking_metric)}

    def get_figure_limit(self, page_limit: int) -> int:
        """Return this dataset's part of `page_limit`, the figure count for all datasets."""
        return max(1, page_limit // len(self._detailed_datasets))

    @cached_property
    def _detailed_datasets(self) -> list[str]:
        above_chance = set(filter_rows(self.results["chance"], beats_chance=True)["dataset"])
        outcome_counts: Counter[str] = Counter()
        names = []
        for record in self.results.manifest.datasets:
            outcome_counts[record.outcome_of] += bool(record.outcome_of)
            is_early = outcome_counts[record.outcome_of] <= MIN_DETAILED_OUTCOMES
            if is_early or record.name in above_chance:
                names.append(record.name)
        return names[:MAX_DETAILED_DATASETS]


def get_atlas_specs(spec: Spec) -> Mapping[str, Spec]:
    return spec.get("atlases") or {"": spec}


def _infer_exclusion_kind(reason: str) -> str:
    """Strip the value from a `where` reason of format 1, which stored no `exclusion_kinds`."""
    return reason.partition(" is ")[0] if reason.startswith("outside `where`") else reason


def build_dataset_reports(results: Results) -> list[DatasetReport]:
    return [DatasetReport(results, dataset) for dataset in results.manifest.datasets]
