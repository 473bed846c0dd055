"""Sections on performance: the leaderboard, failures, sites, learning curves and audit."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fcbench.report import plots
from fcbench.report.blocks import Block, FigureBlock, TableBlock
from fcbench.report.columns import COUNT, Columns, NumberColumn, TextColumn, make_score_columns
from fcbench.report.dataset import MAX_FOREST_ROWS, DatasetReport
from fcbench.report.layout import add_legend
from fcbench.report.networks import describe_networks
from fcbench.report.style import GREY, PALETTE, REFERENCE_LINE_STYLE, TEXT_COLOR, wrap_label
from fcbench.results.results import filter_rows
from fcbench.statistics.samples import KEY_COLUMNS
from fcbench.tasks.task import Task

MAX_CURVE_COUNT = 6
MAX_SITE_COUNT = 40
SIZE_TITLE = "Training subjects"

VALID_PROTOCOL = "honest"
PROTOCOL_STYLES: dict[str, dict[str, Any]] = {
    VALID_PROTOCOL: {"color": TEXT_COLOR, "marker": "o"},
    "leaky": {"color": PALETTE[1], "marker": "s", "fillstyle": "none"},
    "leaky-shuffled": {"color": PALETTE[3], "marker": "D", "fillstyle": "none"},
    "best-of-grid": {"color": PALETTE[0], "marker": "^", "fillstyle": "none"},
}
AUDIT_WARNING = (
    "Only the honest protocol (nested cross-validation) gives a valid estimate. The others are "
    "invalid estimates: never rank by them or quote them as performance."
)


def build_leaderboard_section(report: DatasetReport) -> Iterator[Block]:
    if (ranked := report.ranked).empty:
        return
    displayed = report.displayed
    order = f"ranked by {report.ranking_metric.inline_title}, with 95% CIs"
    caption = f"Cross-validated performance, {order}."
    if len(displayed) < len(ranked):
        caption += f" {len(displayed)} of {len(ranked)} are shown: the best of each method."
    caption += describe_networks(report.network_names)
    yield FigureBlock("leaderboard", caption, _plot_leaderboard(report, displayed))
    if 1 < len(best_per_method := ranked.drop_duplicates("method")) < len(ranked):
        caption = (
            "Each method at its best configuration, with 95% CIs. The best of several is "
            "optimistic: the table of sweeps corrects for the selection."
        )
        yield _build_metric_table(report.task, "methods", caption, best_per_method)
    caption = f"Every configuration that ran, {order}.{describe_networks(report.network_names)}"
    yield _build_metric_table(report.task, "leaderboard", caption, ranked)


def _build_metric_table(task: Task, name: str, caption: str, rows: pd.DataFrame) -> TableBlock:
    metrics = dict.fromkeys([*task.headline_metrics, *task.detail_metrics, *task.metrics])
    columns: Columns = ["rank", "configuration", *["n"] * (rows["n"].nunique() > 1)]
    columns += make_score_columns(task, (key for key in metrics if rows[key].notna().any()))
    return TableBlock(name, caption, rows.drop(columns=["status", "reason"]), columns)


def _plot_leaderboard(report: DatasetReport, rows: pd.DataFrame) -> Figure:
    figure, grid = plots.create_forest_axes(rows["configuration"], 2)
    styles = [report.get_style(method) for method in rows["method"]]
    baselines = rows[~report.results.uses_imaging(rows)]
    for axes, name in zip(grid, report.task.headline_metrics, strict=True):
        plots.draw_estimates(axes, rows, name, styles)
        metric = report.task.metrics[name]
        chance = metric.chance or 0
        axes.axvline(chance, **REFERENCE_LINE_STYLE)
        if baselines.empty:
            plots.label_vertical_line(axes, chance, "chance")
        else:
            baseline = baselines[name].iloc[0]
            axes.axvline(baseline, color=GREY, linewidth=0.8, zorder=1)
            alignments = ("right", "left") if baseline >= chance else ("left", "right")
            plots.label_vertical_line(axes, chance, "chance", alignments[0])
            plots.label_vertical_line(axes, baseline, "confounds", alignments[1])
        axes.set(xlabel=metric.title, xlim=(min(chance - 0.12, axes.get_xlim()[0]), 1.02))
    return figure


def build_failures_section(report: DatasetReport) -> Iterator[Block]:
    if not (rows := report.failures).empty:
        rows = rows[[*KEY_COLUMNS, "status", "reason", "configuration"]]
        caption = "Configurations that failed or were skipped."
        yield TableBlock("not-run", caption, rows, ["configuration", "status", "reason"])
    if not (rows := report.events).empty:
        caption = "Events that the stages counted while they ran. They may affect the results."
        event = TextColumn("Event", "event", lambda name: name.replace("_", " "))
        columns: Columns = ["configuration", event, NumberColumn("Count", "count", COUNT)]
        yield TableBlock("events", caption, rows, columns)


def build_sites_section(report: DatasetReport) -> Iterator[Block]:
    configurations, task = report.list_best_per_method("sites"), report.task
    if not configurations:
        return
    best, all_sites = (report.filter_imaging(configurations) or configurations)[0]
    if len(all_sites) < 2:
        return
    rows = all_sites.sort_values("n", ascending=False, kind="stable").head(MAX_SITE_COUNT)
    labels = [f"{row.site} (n = {row.n})" for row in rows.itertuples()]
    figure, panels = plots.create_metric_forest(report, rows, labels)
    for metric, axes in panels.items():
        plots.draw_estimates(axes, rows, metric, [report.get_style(best["method"])] * len(rows))
        axes.axvline(best[metric], **REFERENCE_LINE_STYLE)
    scope = "each site" if len(rows) == len(all_sites) else f"the {len(rows)} largest sites"
    caption = (
        f"Results of {best['configuration']} at {scope}, with 95% CIs. The dashed line is its "
        "estimate over all sites."
    )
    yield FigureBlock("sites", caption, figure)
    caption = "Each method’s best configuration by site. A dash marks an undefined value."
    columns: Columns = ["configuration", "site", "n"]
    columns += [NumberColumn("Patients", n, COUNT) for n in task.count_site_classes(np.empty(0))]
    columns += make_score_columns(task, task.tested_metrics)
    yield TableBlock("sites", caption, pd.concat(rows for _, rows in configurations), columns)


def build_learning_curves_section(report: DatasetReport) -> Iterator[Block]:
    if not (curves := report.list_best_per_method("learning_curves")[:MAX_CURVE_COUNT]):
        return
    figure, panels = plots.create_curve_panels(report, curves[0][1], (2.3, 1.9), SIZE_TITLE)
    for metric, axes in panels.items():
        lines = []
        for index, (row, rows) in enumerate(curves):
            sizes, style = rows["n_train"], report.get_style(row["method"])
            lines.append(plots.draw_curve(axes, sizes, rows, metric, style, show_ci=index == 0))
        axes.locator_params(axis="x", integer=True)
    add_legend(figure, lines, [wrap_label(row["configuration"], 30) for row, _ in curves])
    caption = (
        "Learning curves of the best methods, with the first one’s 95% CI. A curve that still "
        "rises suggests that more subjects would help."
    )
    yield FigureBlock("learning-curves", caption, figure)
    caption = "The points of the learning curves, with 95% CIs."
    columns: Columns = ["configuration", NumberColumn(SIZE_TITLE, "n_train", COUNT)]
    columns += make_score_columns(report.task, report.task.tested_metrics)
    yield TableBlock("learning-curves", caption, pd.concat(rows for _, rows in curves), columns)


def build_audit_section(report: DatasetReport) -> Iterator[Block]:
    if (rows := report.sort_in_study_order(report["audit"])).empty:
        return
    caption = (
        f"{AUDIT_WARNING} Leaky fits and selects features on all subjects before cross-validation. "
        "Leaky-shuffled does that on permuted labels, which have no signal. Best-of-grid selects "
        "the parameters on the test folds."
    )
    if rows["configuration"].nunique() > MAX_FOREST_ROWS:
        caption += f" {MAX_FOREST_ROWS} configurations are shown: the first of each method."
    yield FigureBlock("audit-invalid-estimates", caption, _plot_audit(report, rows))
    rows = rows.assign(estimate=np.where(rows["protocol"] == VALID_PROTOCOL, "valid", "invalid"))
    caption = f"The audit, in the study’s order. {AUDIT_WARNING}"
    columns: Columns = ["configuration", "protocol", "estimate"]
    columns += make_score_columns(report.task, report.task.tested_metrics)
    yield TableBlock("audit-invalid-estimates", caption, rows, columns)


def _plot_audit(report: DatasetReport, rows: pd.DataFrame) -> Figure:
    configurations = rows.drop_duplicates("configuration")
    by_priority = configurations.groupby("method").cumcount().sort_values(kind="stable")
    is_displayed = configurations.index.isin(by_priority.index[:MAX_FOREST_ROWS])
    positions = {name: y for y, name in enumerate(configurations["configuration"][is_displayed])}
    rows = rows.assign(y=rows["configuration"].map(positions)).dropna(subset="y")
    protocols = [protocol for protocol in PROTOCOL_STYLES if protocol in set(rows["protocol"])]
    labels = [name if name == VALID_PROTOCOL else f"{name} (invalid)" for name in protocols]
    figure, panels = plots.create_metric_forest(report, rows, list(positions))
    for metric, axes in panels.items():
        ranges = rows.groupby("y")[metric].agg(["min", "max"])
        axes.hlines(ranges.index, ranges["min"], ranges["max"], color=GREY, linewidth=0.6)
        handles = []
        for protocol in protocols:
            points, style = filter_rows(rows, protocol=protocol), PROTOCOL_STYLES[protocol]
            handles += axes.plot(points[metric], points["y"], ls="", markersize=5, **style)
    figure.axes[1].axvline(report.task.chance, **REFERENCE_LINE_STYLE)
    add_legend(figure, handles, labels)
    return figure
