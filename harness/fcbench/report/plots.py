"""Plots that several sections use: curves, forest plots and heat maps."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, to_rgba
from matplotlib.lines import Line2D
from matplotlib.text import Text
from numpy.typing import ArrayLike

from fcbench.report.dataset import DatasetReport
from fcbench.report.layout import GAP_INCHES, PanelFigure, add_colorbar, create_panels
from fcbench.report.style import REFERENCE_LINE_STYLE, TEXT_COLOR, wrap_distinct_labels
from fcbench.statistics.samples import get_interval_columns
from fcbench.study.labels import format_parameter_value
from fcbench_services.domain.arrays import FloatArray

MAX_TICK_COUNT = 10
MAX_FOREST_ROW_INCHES = 7.5
ROTATED_LABEL_STYLE: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}

Style = Mapping[str, Any]


def is_numeric(values: Sequence[object]) -> bool:
    return all(type(value) in (int, float) for value in values)


def list_distinct_values(values: Iterable[Any]) -> list[Any]:
    """List the distinct values: sorted if all are numbers, or else in order of appearance."""
    distinct = list({format_parameter_value(value): value for value in values}.values())
    return sorted(distinct) if is_numeric(distinct) else distinct


def set_parameter_axis(axes: Axes, values: Sequence[Any]) -> list[float]:
    """Set up the x axis for a parameter, and return the coordinates of its `values`."""
    levels = list_distinct_values(values)
    labels = [format_parameter_value(level) for level in levels]
    if is_numeric(levels):
        ticks = levels
        if levels[0] > 0 and levels[-1] >= 100 * levels[0]:
            axes.set_xscale("log")
            axes.minorticks_off()
    else:
        ticks = list(range(len(levels)))
        axes.set_xlim(-0.5, len(levels) - 0.5)
    if is_numeric(levels) and axes.get_xscale() == "linear" and _has_overlapping_ticks(levels):
        axes.locator_params(axis="x", nbins=6, integer=all(type(tick) is int for tick in ticks))
    else:
        set_tick_labels(axes, "x", ticks, labels)
    return [ticks[labels.index(format_parameter_value(value))] for value in values]


def _has_overlapping_ticks(ticks: Sequence[float]) -> bool:
    return len(ticks) > 1 and bool(np.diff(ticks).min() < np.ptp(ticks) / MAX_TICK_COUNT)


def set_tick_labels(
    axes: Axes,
    axis: str,
    ticks: Sequence[float],
    labels: Sequence[str],
    max_count: int = MAX_TICK_COUNT,
) -> None:
    """Label at most `max_count` ticks of `axis`, rotating the labels if they would overlap."""
    step = math.ceil(len(ticks) / max_count)
    labels = wrap_distinct_labels(labels[::step], 30)
    if axis == "y":
        axes.set_yticks(ticks[::step], labels)
        return
    required_inches = len(labels) * (max(map(len, labels)) + 0.5) * 0.065
    is_rotated = required_inches > axes.bbox.width / axes.figure.dpi
    axes.set_xticks(ticks[::step], labels, **(ROTATED_LABEL_STYLE if is_rotated else {}))


def create_curve_panels(
    report: DatasetReport, rows: pd.DataFrame, size: tuple[float, float], xlabel: str
) -> tuple[PanelFigure, dict[str, Axes]]:
    """Create a panel for each plotted metric of `rows`, with the line of chance in the second."""
    figure, grid = create_panels(2, size)
    panels = dict(zip(report.select_plotted_metrics(rows), grid, strict=True))
    for metric, axes in panels.items():
        axes.set(xlabel=xlabel, ylabel=report.task.metrics[metric].title)
    grid[1].axhline(report.task.chance, **REFERENCE_LINE_STYLE)
    return figure, panels


def draw_curve(
    axes: Axes, x: ArrayLike, rows: pd.DataFrame, metric: str, style: Style, *, show_ci: bool
) -> Line2D:
    """Draw the column `metric` against `x`, with a band for its CI if `show_ci`."""
    order = np.argsort(x)
    x_sorted, rows = np.asarray(x)[order], rows.iloc[order]
    if show_ci:
        low, high = rows[f"{metric}_low"].astype(float), rows[f"{metric}_high"].astype(float)
        axes.fill_between(x_sorted, low, high, color=style["color"], alpha=0.1, linewidth=0)
    axes.grid(axis="y", visible=True)
    axes.locator_params(axis="y", nbins=5)
    return axes.plot(x_sorted, rows[metric].astype(float), **style)[0]


def create_forest_axes(
    labels: Iterable[str], panel_count: int, *, columns: int = 3
) -> tuple[PanelFigure, list[Axes]]:
    """Create panels that share one row per label, with the first at the top."""
    labels = wrap_distinct_labels(list(labels))
    row_height = 0.23 + 0.11 * max((label.count("\n") for label in labels), default=0)
    width = min(2.2, MAX_FOREST_ROW_INCHES / columns - GAP_INCHES) if panel_count > 1 else 3.6
    size = (width, row_height * (len(labels) + 0.4))
    figure, grid = create_panels(panel_count, size, columns=columns)
    for axes in grid:
        axes.set(ylim=(len(labels) - 0.3, -0.7), yticks=[])
        axes.spines["left"].set_visible(False)
        axes.locator_params(axis="x", nbins=6)
        axes.grid(axis="x")
    for axes in grid[::columns]:
        transform = axes.get_yaxis_transform()
        for y, label in enumerate(labels):
            axes.text(-0.03, y, label, transform=transform, ha="right", va="center")
    return figure, grid


def create_metric_forest(
    report: DatasetReport, rows: pd.DataFrame, labels: Sequence[str]
) -> tuple[PanelFigure, dict[str, Axes]]:
    """Create forest axes for each plotted metric of `rows`."""
    figure, grid = create_forest_axes(labels, 2)
    panels = dict(zip(report.select_plotted_metrics(rows), grid, strict=True))
    for metric, axes in panels.items():
        axes.set_xlabel(report.task.metrics[metric].title)
    return figure, panels


def draw_estimates(axes: Axes, rows: pd.DataFrame, column: str, styles: Sequence[Style]) -> None:
    """Draw each row's value of `column` with its CI, on forest axes."""
    values, lows, highs = (rows[name].astype(float) for name in get_interval_columns(column))
    axes.hlines(range(len(rows)), lows, highs, colors=[style["color"] for style in styles])
    for y, (value, style) in enumerate(zip(values, styles, strict=True)):
        axes.plot(value, y, **style)


def label_vertical_line(axes: Axes, x: float, label: str, align: str = "center") -> None:
    """Write `label` above the axes, at `x`."""
    offset = {"left": 4, "center": 0, "right": -4}[align]
    coords: dict[str, Any] = {"xycoords": axes.get_xaxis_transform(), "textcoords": "offset points"}
    axes.annotate(label, (x, 1), (offset, 0), **coords, ha=align, va="bottom", size=7, alpha=0.75)


def draw_heat_map(
    axes: Axes, values: FloatArray, norm: Normalize, label: str = "", **style: Any
) -> np.ndarray:
    """Draw `values` with their first row at the top, and return the cells' RGBA colours."""
    y_bounds, x_bounds = (np.arange(count + 1) - 0.5 for count in values.shape)
    mesh = axes.pcolormesh(x_bounds, y_bounds, values, norm=norm, **style)
    axes.set(ylim=(y_bounds[-1], y_bounds[0]), frame_on=False)
    axes.tick_params(length=0)
    add_colorbar(axes, mesh, label)
    return np.asarray(mesh.to_rgba(values))


def annotate_cell(axes: Axes, x: float, y: float, text: str, background: Any, size: int) -> Text:
    """Write `text` in a cell of a heat map, in white if its `background` colour is dark."""
    red, green, blue, alpha = to_rgba(background)
    is_dark = alpha and 0.299 * red + 0.587 * green + 0.114 * blue < 0.5  # ITU-R BT.601 luma.
    color = "white" if is_dark else TEXT_COLOR
    return axes.text(x, y, text, ha="center", va="center", color=color, size=size, in_layout=False)
