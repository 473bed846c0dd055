"""Descriptive sections on patients against controls: named features, and their dynamics."""

from collections.abc import Iterator
from itertools import compress, islice
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from fcbench.report.blocks import Block, FigureBlock, TableBlock
from fcbench.report.columns import (
    COUNT,
    Cell,
    Columns,
    CustomColumn,
    NumberColumn,
    choose_number_format,
    format_number,
)
from fcbench.report.dataset import DatasetReport
from fcbench.report.layout import add_colorbar, add_legend, create_panels
from fcbench.report.networks import describe_networks
from fcbench.report.plots import set_tick_labels
from fcbench.report.style import PALETTE, TEXT_COLOR, wrap_label
from fcbench.results.results import Row, filter_rows
from fcbench.study.configurations import ATLAS
from fcbench.study.labels import format_label, format_parameter_value
from fcbench_services.domain.arrays import FloatArray

MAX_METHOD_COUNT = MAX_FEATURE_COUNT = MAX_NETWORK_COUNT = 12
MAX_DYNAMICS_METHODS = 4
SIGNIFICANCE_LEVELS = {
    "p < 0.05": ("p_value", 0.05),
    "p < 0.01": ("p_value", 0.01),
    "p (FDR) < 0.05": ("p_fdr", 0.05),
}
# One mark per significance level.
SIGNIFICANCE_MARKS = "**†"
GROUP_NAMES = ("Controls", "Patients")
GROUP_SUFFIXES = ("negative", "positive")
GROUP_STYLES: list[dict[str, Any]] = [
    {"color": PALETTE[0], "marker": "o"},
    {"color": PALETTE[1], "marker": "s"},
]

ClassMeans = dict[str, list[FloatArray]]
"""By network and atlas, the mean of the controls and that of the patients."""


def build_groups_section(report: DatasetReport) -> Iterator[Block]:
    for index, (method, title, networks) in enumerate(_group_by_network(report, "groups")):
        rows = pd.concat(table.assign(network=name) for name, table in networks.items())
        indicators = _test_significance(rows).assign(features=1, network=rows["network"])
        by_network = indicators.groupby("network", sort=False, as_index=False)
        counts = by_network[["features", *SIGNIFICANCE_LEVELS]].sum()
        networks_text = describe_networks(networks)
        if index < report.get_figure_limit(MAX_METHOD_COUNT):
            caption = (
                f"Group means and standard deviations of the features of {title}. "
                "In Welch’s t-test, * marks p < 0.05, ** p < 0.01, and † p < 0.05 after FDR "
                "correction."
            )
            if rows["feature"].nunique() > MAX_FEATURE_COUNT:
                caption += f" The first {MAX_FEATURE_COUNT} are shown."
            figure = _plot_features(rows, list(networks))
            yield FigureBlock(f"groups-{method}", caption + networks_text, figure)
            if len(networks) > 1:
                caption = f"Features of {title} that differ between the groups, by network."
                figure = _plot_significant_counts(counts)
                yield FigureBlock(f"significant-{method}", caption + networks_text, figure)

        network_columns: Columns = ["network"] if len(networks) > 1 else []
        caption = (
            f"The features of {title} by group, as mean ± SD, with Welch’s t-tests. "
            "These describe the whole cohort, ignore sites, and are not cross-validated."
        )
        means = map(_make_mean_sd_column, GROUP_NAMES, GROUP_SUFFIXES, strict=True)
        columns: Columns = [*network_columns, "feature", *means, "p_value", "p_fdr"]
        yield TableBlock(f"groups-{method}", caption, rows, columns)

        caption = (
            f"The number of features of {title} that differ between the groups. Those with "
            "p < 0.01 are among those with p < 0.05. Only the last column is corrected for "
            "multiple comparisons."
        )
        columns = [*network_columns, NumberColumn("Features", "features", COUNT)]
        columns += [NumberColumn(level, level, COUNT) for level in SIGNIFICANCE_LEVELS]
        yield TableBlock(f"significant-{method}", caption, counts, columns)


def build_dynamics_section(report: DatasetReport) -> Iterator[Block]:
    max_count = report.get_figure_limit(MAX_DYNAMICS_METHODS)
    for method, title, networks in islice(_group_by_network(report, "descriptives"), max_count):
        if matrices := _get_class_means(networks, "window_correlation"):
            caption = f"Each group’s mean correlation between windows, from {title}."
            caption += describe_networks(networks)
            figure = _plot_window_correlations(matrices)
            yield FigureBlock(f"window-correlation-{method}", caption, figure)
        if curves := _get_class_means(networks, "transition_time"):
            caption = (
                f"Each group’s mean transition time by window, from {title}. A run of linked "
                "windows that reaches the end of the scan counts as 0."
            ) + describe_networks(networks)
            yield FigureBlock(f"transition-time-{method}", caption, _plot_transition_times(curves))


def _group_by_network(
    report: DatasetReport, name: str
) -> Iterator[tuple[str, str, dict[str, pd.DataFrame]]]:
    """For each method and atlas, yield a name, a label, and its rows of `name` by swept `network`.

    All other parameters are those of the method's best configuration. Without a sweep of
    `network`, there is one entry, with an empty name.
    """
    for best, _ in report.results.iter_best_per_method(report.dataset.name, name, per_atlas=True):
        method, (_, best_settings) = best["method"], _split_network_parameter(report, best)
        method_rows = report.sort_in_study_order(filter_rows(report[name], method=method))
        networks = {}
        for params, rows in method_rows.groupby("params", sort=False):
            network, settings = _split_network_parameter(report, best | {"params": params})
            if settings == best_settings:
                networks[network] = rows
        title = format_label(method, best_settings) if len(networks) > 1 else best["configuration"]
        record = report.get_record(best)
        yield "-".join([method, *record.atlases * (ATLAS in record.varied)]), title, networks


def _split_network_parameter(report: DatasetReport, row: Row) -> tuple[str, Row]:
    swept, fixed = report.split_parameters(row)
    name = next((name for name in swept if name.rpartition(".")[2] == "network"), None)
    network = format_parameter_value(swept.pop(name)) if name else ""
    return network, swept | fixed


def _test_significance(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a rows × `SIGNIFICANCE_LEVELS` mask."""
    levels = SIGNIFICANCE_LEVELS.items()
    return pd.DataFrame({name: rows[column] < level for name, (column, level) in levels})


def _make_mean_sd_column(header: str, suffix: str) -> CustomColumn:
    def format_cell(row: Row) -> Cell:
        spec = choose_number_format(max(row["sd_negative"], row["sd_positive"]))
        mean, sd = row[f"mean_{suffix}"], row[f"sd_{suffix}"]
        return Cell(f"{format_number(mean, spec)} ± {format_number(sd, spec)}")

    return CustomColumn(header, format_cell)


def _plot_features(rows: pd.DataFrame, networks: list[str]) -> Figure:
    features = list(rows.groupby("feature", sort=False))[:MAX_FEATURE_COUNT]
    is_by_network = len(networks) > 1
    size, column_count = ((1.75, 1.15), 3) if is_by_network else ((0.95, 1.1), 4)
    figure, grid = create_panels(len(features), size, columns=column_count)
    for axes, (feature, feature_rows) in zip(grid, features, strict=True):
        positions = np.array([networks.index(network) for network in feature_rows["network"]])
        handles = []
        for suffix, offset, style in zip(GROUP_SUFFIXES, (-0.17, 0.17), GROUP_STYLES, strict=True):
            means, sds = feature_rows[f"mean_{suffix}"], feature_rows[f"sd_{suffix}"]
            handles.append(axes.errorbar(positions + offset, means, sds, ls="", lw=1, **style)[0])
        transform = axes.get_xaxis_transform()
        for x, mask in zip(positions, _test_significance(feature_rows).to_numpy(), strict=True):
            marks = "".join(compress(SIGNIFICANCE_MARKS, mask))
            axes.text(x, 1, marks, transform=transform, ha="center", va="top", fontsize=9)
        axes.margins(y=0.18)
        axes.locator_params(axis="y", nbins=3)
        axes.set(xlim=(-0.6, len(networks) - 0.4), xticks=[])
        axes.set_title(wrap_label(str(feature).replace("_", " "), 26 if is_by_network else 18))
        if is_by_network:
            set_tick_labels(axes, "x", range(len(networks)), networks)
    add_legend(figure, handles, GROUP_NAMES)
    return figure


def _plot_significant_counts(counts: pd.DataFrame) -> Figure:
    labels, colors = list(SIGNIFICANCE_LEVELS), (PALETTE[5], PALETTE[0], TEXT_COLOR)
    figure, (axes,) = create_panels(1, (3.9, 1.5))
    x = np.arange(len(counts))
    handles = []
    for name, offset, color in zip(labels, (-0.27, 0, 0.27), colors, strict=True):
        bars = axes.bar(x + offset, counts[name], 0.25, color=color)
        axes.bar_label(bars, fontsize=7, padding=1)
        handles.append(bars[0])
    set_tick_labels(axes, "x", x.tolist(), counts["network"].tolist(), max_count=20)
    total = counts["features"].max()
    axes.set(ylim=(0, 1.1 * total), ylabel=f"Features, of {total}")
    axes.locator_params(axis="y", nbins=5, integer=True)
    add_legend(figure, handles, labels)
    return figure


def _get_class_means(networks: dict[str, pd.DataFrame], array_name: str) -> ClassMeans:
    means = {}
    for network, rows in islice(networks.items(), MAX_NETWORK_COUNT):
        for full_name, pair in rows.sort_values("label").groupby("name"):
            name, _, atlas = full_name.partition(" on ")
            if name == array_name and len(pair) == len(GROUP_NAMES):
                title = " on ".join(filter(None, [network, atlas]))
                means[title] = list(map(np.reshape, pair["values"], pair["shape"], strict=True))
    return means


def _plot_window_correlations(means: ClassMeans) -> Figure:
    panels = [
        (f"{network}: {group.lower()}" if network else group, matrix)
        for network, matrices in means.items()
        for group, matrix in zip(GROUP_NAMES, matrices, strict=True)
    ]
    size = (1.3, 1.3) if len(means) > 1 else (2.2, 2.2)
    figure, grid = create_panels(len(panels), size, columns=4)
    minimum = min(np.nanmin(matrix) for _, matrix in panels)
    for index, (axes, (title, matrix)) in enumerate(zip(grid, panels, strict=True)):
        extent, ticks = (0.5, len(matrix) + 0.5, len(matrix) + 0.5, 0.5), [1, len(matrix)]
        image = axes.imshow(matrix, vmin=minimum, vmax=1, extent=extent, interpolation="none")
        axes.set(xticks=ticks, yticks=ticks, frame_on=False)
        axes.set_title(wrap_label(title, 24))
        axes.set_xlabel("Window", labelpad=-6)
        axes.set_ylabel("" if index % 4 else "Window", labelpad=-8)
    add_colorbar(figure.top_right_panel, image, "Correlation")
    return figure


def _plot_transition_times(means: ClassMeans) -> Figure:
    size = (1.75, 1.15) if len(means) > 1 else (3.6, 1.9)
    figure, grid = create_panels(len(means), size)
    for index, (axes, (network, curves)) in enumerate(zip(grid, means.items(), strict=True)):
        lines = [
            axes.plot(np.arange(1, len(curve) + 1), curve, line_style, color=style["color"])[0]
            for curve, style, line_style in zip(curves, GROUP_STYLES, ("-", "--"), strict=True)
        ]
        axes.set(title=wrap_label(network, 28), xlabel="Window", ylim=(0, None))
        axes.set_ylabel("" if index % 3 else "Transition time (frames)")
        axes.locator_params(axis="x", nbins=4, integer=True)
        axes.locator_params(axis="y", nbins=4)
    add_legend(figure, lines, GROUP_NAMES)
    return figure
