"""The scorecard, and the plot of performance against cost."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from fcbench.formatting import format_truncated_list
from fcbench.report.blocks import Block, FigureBlock, NoteBlock, TableBlock
from fcbench.report.columns import Cell, Column, Columns, CustomColumn, NumberColumn, format_number
from fcbench.report.dataset import DatasetReport
from fcbench.report.layout import add_legend, create_panels
from fcbench.report.plots import create_forest_axes, draw_estimates, label_vertical_line
from fcbench.report.style import GRID_COLOR, REFERENCE_LINE_STYLE, wrap_distinct_labels
from fcbench.results.results import Row
from fcbench.results.scorecard import CRITERIA, select_measured_criteria
from fcbench.statistics.samples import get_interval_columns
from fcbench.tasks.estimates import ALPHA

TABLE_TITLES = {"reliability": "Reliability", "qc_fc": "QC-FC"}
STUDY_KEYS = {"reliability": "the study’s `reliability`", "qc_fc": "the dataset’s `motion`"}
MIN_PLOTTED_SECONDS = 0.01


def _format_qc_fc_cell(row: Row) -> Cell:
    value, null = row["median_abs_qc_fc"], row["null_median_abs_qc_fc"]
    return Cell(format_number(value), f"null {format_number(null)}" if pd.notna(value) else "")


def _format_level_cell(row: Row) -> Cell:
    if pd.isna(row["level"]):
        return Cell("")
    counts = sorted(filter(pd.notna, {row[f"{name}_n"] for name in TABLE_TITLES}))
    return Cell(row["level"], f"n = {' to '.join(f'{count:,}' for count in counts)}")


CRITERION_TABLE_COLUMNS: dict[str, Column] = {
    **{name: NumberColumn(metric.title, name) for name, metric in CRITERIA.items()},
    "median_abs_qc_fc": CustomColumn(CRITERIA["median_abs_qc_fc"].title, _format_qc_fc_cell),
    "significant_fraction": NumberColumn("Fraction significant", "significant_fraction"),
    "distance_dependence": NumberColumn("Distance dependence", "distance_dependence"),
    "level": CustomColumn("Over", _format_level_cell),
}


def build_scorecard_section(report: DatasetReport) -> Iterator[Block]:
    if report.ranked.empty:
        return
    rows, metric = report["scorecard"].assign(rank=report.ranked["rank"]), report.ranking_metric
    if select_measured_criteria(rows):
        displayed = rows.loc[report.displayed.index]
        caption = f"The scorecard, in order of {metric.inline_title}. Bars are 95% CIs."
        if displayed["level"].eq("features").any():
            caption += " Open markers are measured over features that are not edges."
        if len(displayed) < len(rows):
            caption += f" {len(displayed)} of {len(rows)} are shown: the best of each method."
        yield FigureBlock("scorecard", caption, _plot_scorecard(report, displayed))
    columns: Columns = ["rank", "configuration", NumberColumn(metric.title, "score")]
    columns += (col for name, col in CRITERION_TABLE_COLUMNS.items() if rows[name].notna().any())
    columns.append(NumberColumn("CPU seconds", "seconds", ",.1f"))
    yield TableBlock("scorecard", " ".join(_explain_scorecard(report)), rows, columns)
    yield from _build_missing_blocks(report)


def _explain_scorecard(report: DatasetReport) -> Iterator[str]:
    title = report.ranking_metric.inline_title
    yield f"The scorecard, with 95% CIs. Only {title} decides the rank."
    if len(rows := report["reliability"].dropna(subset="icc")):
        yield (
            f"ICC and identification accuracy measure reliability between {rows['between'].iloc[0]}"
            "; higher is better."
        )
    if report["qc_fc"]["median_abs_qc_fc"].notna().any():
        yield (
            "QC-FC is the median absolute correlation with head motion, and its null is the value "
            f"if motion had no effect. The fraction is of correlations with p < {ALPHA}."
        )
    if report["scorecard"]["level"].eq("features").any():
        yield "Values over a method’s own features are not directly comparable to those over edges."
    yield "CPU seconds are those of cross-validating the configuration alone."


def _build_missing_blocks(report: DatasetReport) -> Iterator[Block]:
    """Give the reason for each missing value, and the keys of the criteria that are off."""
    tables = {title: report[name] for name, title in TABLE_TITLES.items()}
    if reasons := [
        (title, format_truncated_list(group["configuration"]), reason)
        for title, rows in tables.items()
        for reason, group in rows.groupby("reason", sort=False)
        if reason
    ]:
        names = ["criterion", "configurations", "reason"]
        frame = pd.DataFrame(reasons, columns=names)
        yield TableBlock("scorecard-missing", "Why a value is missing.", frame, names)
    if hints := [
        f"{title} is measured with {STUDY_KEYS[name]}."
        for name, title in TABLE_TITLES.items()
        if tables[title].empty
    ]:
        yield NoteBlock(" ".join(hints))


def _plot_scorecard(report: DatasetReport, rows: pd.DataFrame) -> Figure:
    titles = {"score": report.ranking_metric.title}
    titles |= {name: metric.title for name, metric in select_measured_criteria(rows).items()}
    titles["seconds"] = "CPU seconds"
    rows = rows.assign(seconds=rows["seconds"].clip(lower=MIN_PLOTTED_SECONDS))
    rows = rows.reindex(columns=rows.columns.union(get_interval_columns(*titles)))
    figure, grid = create_forest_axes(rows["configuration"], len(titles), columns=len(titles))
    panels = dict(zip(titles, grid, strict=True))
    styles = [report.get_style(method) for method in rows["method"]]
    criterion_styles = [
        style | ({"markerfacecolor": "white"} if level == "features" else {})
        for style, level in zip(styles, rows["level"], strict=True)
    ]
    for name, axes in panels.items():
        draw_estimates(axes, rows, name, criterion_styles if name in CRITERIA else styles)
        axes.set_xlabel(titles[name])
        # One collection is several times faster to draw than a tick with a grid line per row.
        lines = [[(0, y), (1, y)] for y in range(len(rows))]
        grid_style = {"color": GRID_COLOR, "lw": 0.6, "transform": axes.get_yaxis_transform()}
        axes.add_collection(LineCollection(lines, zorder=0.5, **grid_style), autolim=False)
        axes.locator_params(axis="x", nbins=4)
    references = {
        "score": (report.task.chance, "chance"),
        "icc": (0, ""),
        "identification_accuracy": (1 / rows["reliability_n"].astype(float), "chance"),
        "median_abs_qc_fc": (rows["null_median_abs_qc_fc"], "null"),
    }
    for name in references.keys() & panels.keys():
        reference, label = references[name]
        # A reference value depends on the row's subject count.
        values = pd.Series(reference, rows.index, float).ffill().bfill().to_numpy()
        y = np.arange(len(rows))[:, None] + [-0.5, 0.5]
        panels[name].plot(values.repeat(2), y.ravel(), **REFERENCE_LINE_STYLE)
        label_vertical_line(panels[name], values[0], label)
    _set_seconds_axis(panels["seconds"], rows["seconds"])
    return figure


def _set_seconds_axis(axes: Axes, seconds: pd.Series) -> None:
    """Set a log x axis, with two to five ticks where its range is narrow."""
    low, high = seconds.min() / 2.3, seconds.max() * 2.3
    axes.set(xscale="log", xlim=(low, high))
    axes.minorticks_off()
    multiples = (1, 2, 5) if high < 30 * low else (1, 3) if high < 100 * low else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=multiples))
    axes.xaxis.set_major_formatter("{x:g}")


def build_cost_section(report: DatasetReport) -> Iterator[Block]:
    timed = report.ranked[report.ranked["seconds"] > 0]
    if len(timed) < 2:
        return
    (name, metric), _ = report.select_plotted_metrics(timed).items()
    methods = dict(list(timed.groupby("method", sort=False)))
    figure, (axes,) = create_panels(1, (3.6, max(2.1, 0.17 * len(methods))))
    handles = [
        axes.plot(rows["seconds"], rows[name], ls="", **report.get_style(method))[0]
        for method, rows in methods.items()
    ]
    _set_seconds_axis(axes, timed["seconds"])
    axes.set(xlabel="CPU seconds", ylabel=metric.title)
    axes.locator_params(axis="y", nbins=6)
    axes.grid()
    add_legend(figure, handles, wrap_distinct_labels(list(methods)))
    caption = f"{metric.title} against the CPU time that each configuration would need alone."
    yield FigureBlock("cost", caption, figure)
