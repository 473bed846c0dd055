"""Sections on performance over the swept and the tuned parameters."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from fcbench.report import plots
from fcbench.report.blocks import Block, FigureBlock, TableBlock
from fcbench.report.columns import (
    COUNT,
    Columns,
    ConfigurationColumn,
    NumberColumn,
    format_number,
    make_metric_column,
)
from fcbench.report.dataset import DatasetReport
from fcbench.report.layout import add_legend, create_panels
from fcbench.report.networks import describe_networks
from fcbench.report.style import (
    MARKERS,
    PALETTE,
    REFERENCE_LINE_STYLE,
    wrap_distinct_labels,
    wrap_label,
)
from fcbench.results.results import Row
from fcbench.study.configurations import ATLAS
from fcbench.study.labels import (
    CLASSIFIER,
    CONNECTIVITY,
    format_label,
    format_parameter_value,
    format_parameters,
    is_frames_parameter,
    is_stage_parameter,
)

# The level of a swept parameter in the cells whose stages lack it.
ABSENT = "–"
MAX_SWEEP_FIGURES = 24
MAX_TUNING_PANELS = 24
MAX_SCAN_LENGTH_CURVES = len(PALETTE)
# The rows and columns of the largest heat map whose cells can hold their values.
MAX_ANNOTATED_SHAPE = (20, 7)


def build_sweeps_section(report: DatasetReport) -> Iterator[Block]:
    if not (rows := report["sweeps"]).empty:
        # A mean shows how a method depends on its settings, but other stages are other methods.
        swept = (report.get_record(row).swept for row in rows.to_dict("records"))
        has_mean = [not any(map(is_stage_parameter, names)) for names in swept]
        rows = rows.assign(mean=rows["mean"].where(has_mean))
        caption = (
            f"Each sweep’s {'mean and ' * any(has_mean)}maximum. The maximum is optimistic, "
            "because the cell was selected on the test folds: report the corrected estimate, with "
            "its 95% CI."
        )
        columns: Columns = [
            ConfigurationColumn("Best cell", "configuration"),
            make_metric_column([report.task]),
            NumberColumn("Cells", "cells", COUNT),
            *[NumberColumn("Mean", "mean")] * any(has_mean),
            NumberColumn("Maximum", "maximum"),
            NumberColumn("Corrected", "corrected"),
        ]
        yield TableBlock("sweeps", caption, rows, columns)
    if curves := _build_scan_length_curves(report):
        yield _build_scan_length_figure(report, curves)
    for title, cells in islice(_group_by_sweep(report), report.get_figure_limit(MAX_SWEEP_FIGURES)):
        names, method = list(cells["swept"].iloc[0]), cells["method"].iloc[0]
        if title in curves and len(names) == 1:
            continue
        first, second = report.select_plotted_metrics(cells).values()
        caption = f"{first.title} and {second.inline_title} of {title} over {' × '.join(names)}"
        if len(names) > 1:
            caption += ". Each metric has its own colour scale, common to the dataset’s sweeps."
            figure = _plot_heat_maps(report, cells, names)
        else:
            caption += ", with 95% CIs. The dashed line is chance."
            figure = _plot_profile(report, cells, names[0])
        if any(name.rpartition(".")[2] == "network" for name in names):
            caption += describe_networks(report.network_names)
        yield FigureBlock(f"sweep-{method}", caption, figure)


def _build_scan_length_curves(report: DatasetReport) -> dict[str, pd.DataFrame]:
    """Return the cells that differ only in scan length, by label, for the best such sweeps."""
    curves: dict[str, list[Row]] = defaultdict(list)
    for row in report.ranked.to_dict("records"):
        if (record := report.get_record(row)).scan_frames:
            values = json.loads(row["params"])
            others = {n: v for n, v in values.items() if not is_frames_parameter(n)}
            lengths = {"scan_frames": record.scan_frames, "scan_minutes": record.scan_minutes}
            curves[format_label(row["method"], others)].append(row | lengths)
    tables = ((label, pd.DataFrame(cells)) for label, cells in curves.items())
    varying = ((label, cells) for label, cells in tables if cells["scan_frames"].nunique() > 1)
    return dict(islice(varying, MAX_SCAN_LENGTH_CURVES))


def _build_scan_length_figure(
    report: DatasetReport, curves: dict[str, pd.DataFrame]
) -> FigureBlock:
    all_cells = pd.concat(curves.values())
    unit = "minutes" if all_cells["scan_minutes"].notna().all() else "frames"
    styles = [report.get_style(cells["method"].iloc[0]) for cells in curves.values()]
    if all_cells["method"].nunique() < len(curves):  # One method has several curves.
        styles = [{"color": c, "marker": m} for c, m in zip(PALETTE, MARKERS, strict=False)]
    xlabel = f"{unit.capitalize()} of scan"
    figure, panels = plots.create_curve_panels(report, all_cells, (2.5, 2.1), xlabel)
    for metric, axes in panels.items():
        lines = [
            plots.draw_curve(axes, cells[f"scan_{unit}"], cells, metric, style, show_ci=True)
            for cells, style in zip(curves.values(), styles, strict=False)
        ]
        axes.set_xlim(left=0)
    add_legend(figure, lines, wrap_distinct_labels(list(curves)))
    first, second = (report.task.metrics[name] for name in panels)
    caption = (
        f"{first.title} and {second.inline_title} against the mean {unit} of scan, with 95% CIs. "
        "A length includes censored frames, and is summed over a subject’s runs; for a change, "
        "over one session’s. All points have the same subjects and folds. The dashed line is "
        "chance."
    )
    if len(curves) == MAX_SCAN_LENGTH_CURVES:
        caption += f" At most {len(curves)} curves are drawn, the best first."
    return FigureBlock("scan-length", caption, figure)


def _group_by_sweep(report: DatasetReport) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each sweep's label and its cells, whose varying parameters are in `swept`."""
    sweeps: dict[tuple[str, ...], list[Row]] = defaultdict(list)
    for row in report.sort_in_study_order(report.ranked).to_dict("records"):
        swept, fixed = report.split_parameters(row)
        swept = dict.fromkeys(report.get_record(row).swept, ABSENT) | swept
        sweeps[format_label(row["method"], fixed), *swept].append(row | {"swept": swept})
    for (title, *names), cells in sweeps.items():
        levels = _list_levels([cell["swept"] for cell in cells], names)
        if varied := [name for name in names if len(levels[name]) > 1]:
            settings = [{name: cell["swept"][name] for name in varied} for cell in cells]
            yield title, pd.DataFrame(cells).assign(swept=settings)


def _list_levels(settings: Sequence[Row], names: Iterable[str]) -> dict[str, list[Any]]:
    return {name: plots.list_distinct_values(cell[name] for cell in settings) for name in names}


def _plot_profile(report: DatasetReport, cells: pd.DataFrame, name: str) -> Figure:
    values = [swept[name] for swept in cells["swept"]]
    style = report.get_style(cells["method"].iloc[0])
    if plots.is_numeric(values):
        figure, panels = plots.create_curve_panels(report, cells, (2.7, 1.9), name)
        for metric, axes in panels.items():
            x = plots.set_parameter_axis(axes, values)
            plots.draw_curve(axes, x, cells, metric, style, show_ci=True)
        return figure
    labels = [format_parameters({name: value}) for value in values]
    figure, panels = plots.create_metric_forest(report, cells, labels)
    for metric, axes in panels.items():
        plots.draw_estimates(axes, cells, metric, [style] * len(cells))
    figure.axes[1].axvline(report.task.chance, **REFERENCE_LINE_STYLE)
    return figure


def _plot_heat_maps(report: DatasetReport, cells: pd.DataFrame, names: list[str]) -> Figure:
    """Plot a column per value of the last parameter, and a row per combination of the others."""
    *row_names, column_name = names
    settings = cells["swept"].tolist()
    levels = _list_levels(settings, names)
    row_keys = [tuple(levels[name].index(cell[name]) for name in row_names) for cell in settings]
    sorted_keys = sorted(set(row_keys))
    row_indices = [sorted_keys.index(key) for key in row_keys]
    column_indices = [levels[column_name].index(cell[column_name]) for cell in settings]
    cells_by_row = (settings[row_keys.index(key)] for key in sorted_keys)
    row_labels = [", ".join(format_parameter_value(c[n]) for n in row_names) for c in cells_by_row]
    column_labels = [format_parameter_value(value) for value in levels[column_name]]

    shape = len(row_labels), len(column_labels)
    size = (min(max(0.46 * shape[1], 1.3), 2.9), min(max(0.26 * shape[0], 1.2), 4.6))
    figure, grid = create_panels(2, size)
    metrics = report.select_plotted_metrics(cells)
    for axes, (name, metric) in zip(grid, metrics.items(), strict=True):
        values = np.full(shape, np.nan)
        values[row_indices, column_indices] = cells[name]
        limits = pd.Series([*report.ranked[name], metric.chance], dtype=float)
        colors = plots.draw_heat_map(axes, values, Normalize(limits.min(), limits.max()))
        if all(np.less_equal(shape, MAX_ANNOTATED_SHAPE)):
            for y, x in np.ndindex(shape):
                plots.annotate_cell(axes, x, y, format_number(values[y, x]), colors[y, x], 7)
        plots.set_tick_labels(axes, "x", range(shape[1]), column_labels)
        axes.set(title=metric.title, xlabel=column_name, yticks=[])
    plots.set_tick_labels(grid[0], "y", range(shape[0]), row_labels, max_count=30)
    grid[0].set_ylabel(", ".join(row_names))
    return figure


def build_tuning_section(report: DatasetReport) -> Iterator[Block]:
    candidates = report.list_best_per_method("candidates")
    if not (tuned := [(row, rows) for row, rows in candidates if len(rows) > 1]):
        return
    inner_column = f"inner_{report.task.tuning_metric}"
    title = report.task.metrics[report.task.tuning_metric].inline_title
    curves = [
        (row, *curve) for row, rows in tuned for curve in _build_tuning_curves(rows, inner_column)
    ]
    if curves := curves[: report.get_figure_limit(MAX_TUNING_PANELS)]:
        caption = (
            "Performance on the outer folds with a tuned parameter fixed at each value (and any "
            f"others at their best inner {title}). A curve’s maximum is optimistic. The dashed "
            "line is the leaderboard’s nested estimate."
        )
        yield FigureBlock("tuning", caption, _plot_tuning_curves(report, curves))
    chosen = pd.concat(
        rows[rows["times_chosen"] > 0].sort_values("times_chosen", ascending=False, kind="stable")
        for _, rows in tuned
    )
    chosen["values"] = [format_parameters(json.loads(values)) for values in chosen["candidate"]]
    caption = "The values that tuning chose for each method’s best configuration, and how often."
    columns: Columns = ["configuration", "values", NumberColumn("Folds", "times_chosen", COUNT)]
    columns.append(NumberColumn(f"Inner {title}", inner_column))
    yield TableBlock("tuning", caption, chosen, columns)


def _build_tuning_curves(
    candidates: pd.DataFrame, inner_column: str
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each tuned parameter, and the best candidate for each `value` of it."""
    settings = [json.loads(candidate) for candidate in candidates["candidate"]]
    curves: dict[str, dict[Hashable, Any]] = defaultdict(dict)
    for index, setting in zip(candidates.index, settings, strict=True):
        # The scale of a parameter such as `C` depends on the predictor, so each gets its own curve.
        predictor = format_parameter_value(setting.get(CLASSIFIER, ""))
        for name, value in setting.items():
            is_common = not predictor or name == ATLAS or is_stage_parameter(name)
            curves[name if is_common else f"{name}, with {predictor}"][index] = value
    for name, values in curves.items():
        if len(plots.list_distinct_values(values.values())) > 1:
            rows = candidates.loc[list(values)].assign(
                value=pd.Series(values, dtype=object),
                level=list(map(format_parameter_value, values.values())),
            )
            rows = rows.sort_values(inner_column, ascending=False, kind="stable")
            yield name, rows.drop_duplicates("level").sort_index()


def _plot_tuning_curves(
    report: DatasetReport, curves: list[tuple[Row, str, pd.DataFrame]]
) -> Figure:
    figure, grid = create_panels(len(curves), (1.9, 1.35))
    for axes, (row, name, candidates) in zip(grid, curves, strict=True):
        metric, _ = report.select_plotted_metrics(candidates)
        values, style = candidates["value"].tolist(), report.get_style(row["method"])
        x = plots.set_parameter_axis(axes, values)
        line = plots.draw_curve(axes, x, candidates, metric, style, show_ci=False)
        line.set_linestyle("-" if plots.is_numeric(values) else "none")
        axes.axhline(row[metric], **REFERENCE_LINE_STYLE)
        # With a range of less than 0.1, noise would look like a trend.
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, row[metric] - 0.05), max(high, row[metric] + 0.05))
        # A stage's name is clear without its parameter's, which would not fit.
        title = re.sub(rf"(?<=[( ])({CLASSIFIER}|{CONNECTIVITY}) ", "", row["configuration"])
        axes.set(title=wrap_label(title, 30), xlabel=name, ylabel=report.task.metrics[metric].title)
    return figure
