"""The section that sets published figures beside the study's own."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fcbench.report.blocks import Block, FigureBlock, NoteBlock, TableBlock
from fcbench.report.columns import Columns, NumberColumn, TextColumn, make_metric_column
from fcbench.report.dataset import MAX_FOREST_ROWS, DatasetReport
from fcbench.report.layout import add_legend
from fcbench.report.plots import create_forest_axes, draw_estimates
from fcbench.report.style import PALETTE
from fcbench.results.published import CAUTION, compare_with_published

ACTUAL_STYLE: dict[str, Any] = {"color": PALETTE[0], "marker": "o"}
PUBLISHED_STYLE: dict[str, Any] = {"color": PALETTE[1], "marker": "D", "linestyle": "none"}


def build_published_section(report: DatasetReport) -> Iterator[Block]:
    for publication, rows, protocol in compare_with_published(report.results, report.dataset.name):
        citation, metric = publication.citation.rstrip("."), rows["metric"].iloc[0]
        if len(plotted := rows[rows["metric"] == metric].dropna(subset="estimate")):
            title = report.task.metrics[metric].title
            caption = (
                f"{title} in this study, with 95% CIs, and as published for {publication.subjects}."
            )
            yield FigureBlock("published", caption, _plot_scores(plotted[:MAX_FOREST_ROWS], title))
        columns: Columns = ["configuration", make_metric_column([report.task])]
        columns += [NumberColumn("Published", "published"), NumberColumn("This study", "estimate")]
        columns += ["basis"] * bool(rows["basis"].any())
        caption = f"The results of {citation}, and this study’s with 95% CIs. {CAUTION}"
        yield TableBlock("published", caption, rows, columns)
        headers = {"aspect": "Protocol", "published": "Published", "actual": "This study"}
        columns = [TextColumn(header, name) for name, header in headers.items()]
        frame = pd.DataFrame(protocol)
        yield TableBlock("published-protocol", "The two protocols.", frame, columns)
        if publication.notes:
            yield NoteBlock(" ".join(publication.notes))


def _plot_scores(rows: pd.DataFrame, title: str) -> Figure:
    figure, (axes,) = create_forest_axes(rows["configuration"], 1)
    draw_estimates(axes, rows, "estimate", [ACTUAL_STYLE] * len(rows))
    (markers,) = axes.plot(rows["published"], range(len(rows)), **PUBLISHED_STYLE)
    axes.set_xlabel(title)
    add_legend(figure, [Line2D([], [], **ACTUAL_STYLE), markers], ["this study", "published"])
    return figure
