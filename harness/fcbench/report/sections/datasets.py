"""The leading sections of a study with several datasets: key points, and methods by datasets."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from fcbench.report.blocks import Block, FigureBlock, TableBlock
from fcbench.report.columns import (
    Cell,
    Columns,
    CustomColumn,
    NumberColumn,
    TextColumn,
    format_interval,
    format_number,
)
from fcbench.report.layout import create_panels
from fcbench.report.plots import ROTATED_LABEL_STYLE, annotate_cell, draw_heat_map
from fcbench.report.style import estimate_text_width, wrap_distinct_labels
from fcbench.results.across_datasets import describe_pooled_intervals
from fcbench.results.key_points import tabulate_key_points
from fcbench.results.methods_by_datasets import MethodsByDatasets
from fcbench.results.results import Results, Row
from fcbench.results.verdict import format_names

MAX_PLOTTED_ROWS = 30
CELL_WIDTH, CELL_HEIGHT = 0.62, 0.3
"""In inches."""
# Up to this many columns, a cell can be as wide as its dataset's name.
MAX_WIDE_COLUMNS = 6
MISSING_COLOR = "#eceff2"


def build_key_points_section(results: Results) -> Iterator[Block]:
    if len(results.manifest.datasets) > 1:
        frame = tabulate_key_points(results)
        caption = "Each dataset’s best imaging configuration. Its own part has the details."
        yield TableBlock("key-points", caption, frame, [TextColumn(name, name) for name in frame])


def build_methods_by_datasets_section(results: Results) -> Iterator[Block]:
    if len(results.manifest.datasets) < 2:
        return
    for table in results.tables_by_metric:
        if table.values.isna().all(axis=None):
            continue
        name, title = f"methods-by-datasets-{table.metric_name}", table.metric.title
        frame = results.add_labels(table.to_frame())
        caption = f"{title} of each configuration on each dataset. A dataset’s best is bold."
        limit = f" These are the first {MAX_PLOTTED_ROWS} of {len(frame):,} rows."
        caption += limit * (len(frame) > MAX_PLOTTED_ROWS)
        labels = list(frame["configuration"][:MAX_PLOTTED_ROWS])
        yield FigureBlock(name, caption, _plot_heat_map(results, table, labels))
        yield _build_table(results, table, frame, name)


def _build_table(
    results: Results, table: MethodsByDatasets, frame: pd.DataFrame, name: str
) -> TableBlock:
    keys = zip(frame["method"], frame["params"], strict=True)
    indices = {key: index for index, key in enumerate(keys)}

    def make_dataset_column(dataset: str) -> CustomColumn:
        def format_cell(row: Row) -> Cell:
            cell = indices[row["method"], row["params"]], dataset
            interval = format_interval(table.lows.at[cell], table.highs.at[cell])
            return Cell(table.format_score(*cell), interval, bool(table.is_best.at[cell]))

        return CustomColumn(results.manifest.get_dataset_title(dataset), format_cell)

    def format_difference(row: Row) -> Cell:
        if row["reference"]:
            return Cell("reference")
        interval = format_interval(row["difference_low"], row["difference_high"], spec="+.3f")
        if interval and row["pooled_datasets"] < len(pooled_datasets):
            interval += f", {row['pooled_datasets']} datasets"
        return Cell(format_number(row["difference"], "+.3f"), interval)

    columns: Columns = ["configuration", *map(make_dataset_column, table.datasets)]
    caption = f"{table.metric.title} with 95% CIs, and each dataset’s best in bold."
    if table.has_ranks:
        columns += [NumberColumn("Mean", "mean"), NumberColumn("Mean rank", "mean_rank", ".2f")]
        caption += (
            f" Means and ranks are over {_format_scope(table, table.ranked_datasets)}, among the "
            "configurations with a score on each. Ties get the mean of their ranks."
        )
    pooled = set(results["pooled_datasets"]["dataset"])
    if pooled_datasets := [dataset for dataset in table.datasets if dataset in pooled]:
        columns.append(CustomColumn("Pooled difference", format_difference))
        caption += (
            " The difference from the reference is a random-effects mean over "
            f"{_format_scope(table, pooled_datasets)}. {describe_pooled_intervals(results)}"
        )
    return TableBlock(name, caption, frame, columns)


def _format_scope(table: MethodsByDatasets, datasets: list[str]) -> str:
    return "all datasets" if datasets == table.datasets else format_names(datasets)


def _plot_heat_map(results: Results, table: MethodsByDatasets, labels: list[str]) -> Figure:
    values = table.values.to_numpy()[: len(labels)]
    titles = list(map(results.manifest.get_dataset_title, table.datasets))
    labels, headers = wrap_distinct_labels(labels), wrap_distinct_labels(titles, 18)
    header_width, column_count = estimate_text_width(headers) + 0.1, len(headers) + table.has_ranks
    is_rotated = header_width > CELL_WIDTH and len(headers) > MAX_WIDE_COLUMNS
    cell_width = CELL_WIDTH if is_rotated else max(CELL_WIDTH, header_width)
    size = (cell_width * column_count, max(CELL_HEIGHT * len(labels), 0.8))
    figure, (axes,) = create_panels(1, size)
    chance = table.metric.chance or 0
    norm = Normalize(min(np.nanmin(values), chance), max(np.nanmax(values), chance + 0.1))
    mesh_style = {"cmap": colormaps["viridis"].with_extremes(bad=MISSING_COLOR), "linewidth": 1}
    colors = draw_heat_map(axes, values, norm, table.metric.title, edgecolors="white", **mesh_style)
    for y, x in np.ndindex(values.shape):
        text = annotate_cell(axes, x, y, table.format_score(y, table.datasets[x]), colors[y, x], 8)
        text.set_fontweight("bold" if table.is_best.iat[y, x] else "normal")
    if table.has_ranks:
        for y, rank in enumerate(table.rows["mean_rank"][: len(labels)]):
            annotate_cell(axes, len(headers), y, format_number(rank, ".2f"), "white", 8)
        headers.append("Mean rank")
    style: dict[str, Any] = ROTATED_LABEL_STYLE | {"ha": "left"} if is_rotated else {}
    axes.xaxis.tick_top()
    axes.set_xticks(range(column_count), headers, **style)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_xlim(-0.5, column_count - 0.5)
    return figure
