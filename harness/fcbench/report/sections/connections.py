"""Sections on connections: a model's weights, and the edge-wise tests against the target."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from fcbench.formatting import format_atlas_suffix, join_words
from fcbench.report.blocks import Block, DownloadBlock, FigureBlock, NoteBlock, TableBlock
from fcbench.report.brain import REGION_COLUMNS, has_coordinates, label_signs, plot_brain
from fcbench.report.columns import COUNT, Columns, NumberColumn, TextColumn, format_number
from fcbench.report.dataset import DatasetReport
from fcbench.report.layout import create_panels
from fcbench.report.networks import compute_network_means, expand_network_names, get_memberships
from fcbench.report.plots import ROTATED_LABEL_STYLE, annotate_cell, draw_heat_map
from fcbench.report.style import wrap_distinct_labels
from fcbench.results.connections import (
    ConnectionRanking,
    format_band_suffix,
    get_band_names,
    is_directed_edge,
)
from fcbench.results.results import filter_rows
from fcbench.tasks.estimates import ALPHA
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.layout import ConnectivityLayout

MAX_BRAIN_FIGURES = 12
MAX_FREQUENT_COUNT = 5
MAX_DRAWN_EDGES, MAX_LISTED_EDGES = 50, 20
MAX_PLOTTED_NETWORKS, MAX_ANNOTATED_NETWORKS = 40, 10
# The CSV file's names for the fields of `EdgeTestSummary`.
EDGE_SUMMARY_COLUMNS = ["atlas", "n", "tested", "found", "rising", "falling", "component", "p_nbs"]
VIEWS_TEXT = "in sagittal, coronal and axial view"
DESCRIPTIVE_TEXT = "This describes the whole cohort, and is not cross-validated."
ARROW_TEXT = " An arrow points from the source region to the target region."
ROW_TO_COLUMN_TEXT = ", from the row to the column"


class MatrixWeights(NamedTuple):
    """The weight of every edge of one matrix, or of every region."""

    values: FloatArray
    directed: bool
    band: str


def get_weights(report: DatasetReport, ranking: ConnectionRanking) -> list[MatrixWeights]:
    """Return the weights of each matrix, signed if possible. Format 1 has none."""
    rows = filter_rows(report.results["weights"], **ranking.key._asdict(), atlas=ranking.atlas)
    cells = rows["weight"], rows["sign"], is_directed_edge(rows), get_band_names(rows)
    return [
        MatrixWeights(np.copysign(weights, signs if ranking.directions else 1), directed, band)
        for weights, signs, directed, band in zip(*cells, strict=True)
    ]


def build_connections_section(report: DatasetReport) -> Iterator[Block]:
    rankings = report.conclusions.connections
    for index, ranking in enumerate(rankings):
        section = _RankingSection(report, ranking)
        if index < report.get_figure_limit(MAX_BRAIN_FIGURES):
            yield from section.build_brain_figures()
            yield from section.build_network_figures()
        if len(ranking.top_rows):
            yield section.build_table()
        yield from map(section.build_download, section.matrices)
    if at_chance := report.conclusions.connections_at_chance:
        yield NoteBlock(
            f"No connections are shown for {join_words(at_chance)}: the weights of a model that "
            "is not significantly better than chance may be noise."
        )
    for atlas in dict.fromkeys(ranking.atlas for ranking in rankings):
        if len(names := report.get_regions(atlas)["name"]) and names.str.isdigit().all():
            yield NoteBlock(
                f"The regions{format_atlas_suffix(atlas)} have only numbers. With a table of their "
                "names, coordinates and networks as `atlas`, the report names and draws them."
            )


class _RankingSection:
    """Builds the blocks of one configuration's weights on one atlas."""

    def __init__(self, report: DatasetReport, ranking: ConnectionRanking) -> None:
        self.report, self.ranking, self.directions = report, ranking, ranking.directions
        self.regions = report.get_regions(ranking.atlas)
        self.matrices = get_weights(report, ranking)
        self.name = f"{ranking.key.method}-{ranking.atlas}"
        self.unit = "connection" if ranking.has_edges else "region"
        self.title = f"The top {len(ranking.top_rows)} {self.unit}s of {ranking.label}"
        # Avoid the word "direction" for the sign where an edge has a direction of its own.
        self.sign_word = "sign" if is_directed_edge(ranking.rows).any() else "direction"
        self.sign_text = f"These weights have no {self.sign_word}."
        if self.directions:
            self.sign_text = (
                f"The {self.sign_word} is that of the method’s own measure of the {self.unit} in "
                "most training sets, before any adjustment of the features."
            )

    def _format_name(self, kind: str, band: str, directed: bool = False) -> str:
        return "-".join(filter(None, [kind, self.name, "directed" * directed, band]))

    def build_brain_figures(self) -> Iterator[FigureBlock]:
        """Plot the top rows, in one figure per band."""
        top_rows = self.ranking.top_rows
        for band, rows in top_rows.groupby(get_band_names(top_rows), sort=False):
            if not has_coordinates(self.regions, rows):
                continue
            figure = plot_brain(self.regions, rows, self.directions, top_rows["weight"].max())
            subset = f": the {len(rows)}{format_band_suffix(band)}" if band else ""
            key = "Marker size shows the weight."
            if self.ranking.has_edges:
                arrows = ARROW_TEXT * bool(is_directed_edge(rows).any())
                key = f"Line width shows the weight.{arrows} {self.sign_text}"
            caption = f"{self.title}{subset}, {VIEWS_TEXT}. {key}"
            yield FigureBlock(self._format_name("connections", band), caption, figure)

    def build_network_figures(self) -> Iterator[FigureBlock]:
        if not (self.ranking.has_edges and self.matrices and _has_networks(self.regions)):
            return
        scale = np.abs(np.concatenate([matrix.values for matrix in self.matrices])).mean()
        for values, directed, band in self.matrices:
            caption = (
                f"The mean weight within and between networks{_describe_matrix(directed, band)}, "
                f"for {self.ranking.label}, scaled to a mean absolute weight of 1"
                f"{' over all matrices' * (len(self.matrices) > 1)}."
                f"{_describe_colors(self.directions)}"
            )
            means = compute_network_means(self.regions, values / scale, directed=directed)
            figure = plot_network_matrix(means, "Mean weight", self.directions, directed)
            yield FigureBlock(self._format_name("networks", band, directed), caption, figure)

    def build_table(self) -> TableBlock:
        report, title, rows = self.report, self.title, self.ranking.top_rows
        all_rows = self.ranking.rows
        columns: Columns = ["rank", *_make_edge_columns(all_rows), NumberColumn("Weight", "weight")]
        sentences = [
            "A weight measures how strongly the features derived from there vary with the target, "
            "or is the predictor’s own importance if it reports one. Weights are scaled to a "
            "maximum of 1, and are not significance tests.",
            self.sign_text,
        ]
        if labels := label_signs(self.directions):
            columns.append(TextColumn(self.sign_word.title(), "sign", labels.__getitem__))
        if all_rows["sign_stability"].notna().all():
            columns.append(NumberColumn(f"Same {self.sign_word}", "sign_stability", ".0%"))
            sentences += ["Training sets overlap, so agreement between folds is not a replication."]
        # Without feature selection, format 1 gave every connection a frequency of 1.
        is_unselected = report.results.manifest.format == 1 and all_rows["in_every_fold"].all()
        if all_rows["frequency"].notna().all() and not is_unselected:
            remaining = all_rows.drop(rows.index)
            frequent = remaining[remaining["frequency"] > rows["frequency"].median()]
            rows = pd.concat([rows, frequent.nlargest(MAX_FREQUENT_COUNT, "frequency")])
            title += ", then others that were often selected" if len(frequent) else ""
            columns.append(NumberColumn("Frequency", "frequency", ".0%"))
            columns.append(TextColumn("In every fold", "in_every_fold", lambda v: "yes" * bool(v)))
            sentences += ["Frequency is the fraction of folds that selected a feature from there."]
        tests = report.edge_tests.get(self.ranking.atlas)
        if self.ranking.has_edges and tests is not None:
            rows = _merge_edge_tests(rows, tests)
            columns += [*_make_effect_columns(report), "p_fdr"]
            sentences += describe_effect(report)
            measure = "the matrices’ entries" if report.dataset.is_raw else "Pearson’s correlation"
            sentences += [f"The p-value is from the edge-wise test of {measure}."]
        caption = " ".join([f"{title}.", *sentences])
        return TableBlock(f"connections-{self.name}", caption, rows, columns)

    def build_download(self, weights: MatrixWeights) -> DownloadBlock:
        (values, directed, band), names = weights, self.regions["name"].tolist()
        caption = f"Every {self.unit}’s weight for {self.ranking.label} is in a CSV file"
        frame = pd.DataFrame({"weight": values})
        if self.ranking.has_edges:
            matrix = ConnectivityLayout(len(names), directed).build_matrices(values)
            frame = pd.DataFrame(matrix, columns=names)
            caption += f", as a region × region matrix{_describe_matrix(directed, band)}"
        if self.directions:
            caption += f", negative where it is {self.directions[1]}"
        frame.insert(0, "", names, allow_duplicates=True)
        return DownloadBlock(self._format_name("weights", band, directed), f"{caption}:", frame)


def _make_edge_columns(rows: pd.DataFrame) -> Columns:
    """Return the columns that name each region or edge, with any direction and band."""
    if rows["region_b"].isna().any():
        return [TextColumn("Region", "name_a")]
    is_directed = is_directed_edge(rows)
    first, second = ("From", "To") if is_directed.all() else ("Region", "Region")
    columns: Columns = [TextColumn(first, "name_a"), TextColumn(second, "name_b")]
    if is_directed.any() and not is_directed.all():
        columns.insert(1, TextColumn("", "directed", lambda directed: "→" if directed else "–"))
    return [*columns, "band"] if rows["band"].notna().any() else columns


def _merge_edge_tests(rows: pd.DataFrame, tests: pd.DataFrame) -> pd.DataFrame:
    """Add each edge's test. The test of a symmetric matrix serves both directions of a pair."""
    tests, is_directed = tests[[*REGION_COLUMNS, "effect", "p_fdr"]], is_directed_edge(tests)
    swap = {"region_a": "region_b", "region_b": "region_a"}
    both_directions = pd.concat([tests, tests[~is_directed].rename(columns=swap)])
    return rows.merge(both_directions, "left", REGION_COLUMNS)


def _describe_matrix(directed: bool, band: str) -> str:
    return format_band_suffix(band) + ROW_TO_COLUMN_TEXT * directed


def _describe_colors(directions: Sequence[str]) -> str:
    return " Red is {}, and blue {}.".format(*directions) if directions else ""


def _has_networks(regions: pd.DataFrame) -> bool:
    return 1 < len(get_memberships(regions).columns) <= MAX_PLOTTED_NETWORKS


def plot_network_matrix(
    means: pd.DataFrame, title: str, directions: Sequence[str], directed: bool
) -> Figure:
    """Plot all of `means` if it is `directed`, and otherwise its lower triangle and diagonal."""
    size, is_annotated = len(means), len(means) <= MAX_ANNOTATED_NETWORKS
    labels = wrap_distinct_labels(list(expand_network_names(means.index).values()), 28)
    values = np.where(np.tri(size, dtype=bool) | directed, means, np.nan)
    side = size * (0.4 if is_annotated else 0.17)
    figure, (axes,) = create_panels(1, (side, side))
    limit = float(np.abs(np.nan_to_num(values)).max()) or 1
    minimum, colormap = (-limit, "RdBu_r") if directions else (0, "Purples")
    colors = draw_heat_map(axes, values, Normalize(minimum, limit), title, cmap=colormap)
    for y, x in np.argwhere(~np.isnan(values) & is_annotated):
        annotate_cell(axes, x, y, format_number(values[y, x], "z.2f"), colors[y, x], 7)
    axes.set_xticks(range(size), labels, **ROTATED_LABEL_STYLE)
    axes.set_yticks(range(size), labels)
    if directed:
        axes.set(ylabel="From", xlabel="To")
    return figure


def build_edge_tests_section(report: DatasetReport) -> Iterator[Block]:
    if not (summaries := report.conclusions.edge_tests):
        return
    caption = (
        f"Every {'Pearson ' * (not report.dataset.is_raw)}connection, tested against "
        f"{report.task.target_name}{report.adjustment_text}. The network-based statistic (NBS) "
        f"tests connected components, and not their individual connections. {DESCRIPTIVE_TEXT} "
        "edge_tests.csv has every connection."
    )
    directions = zip(("rising", "falling"), report.task.directions, strict=False)
    headers = {"tested": "Connections", "found": f"p (FDR) < {ALPHA}"}
    headers |= {name: f"Of these, {direction}" for name, direction in directions}
    headers["component"] = "Largest NBS component"
    counts = (NumberColumn(header, name, COUNT) for name, header in headers.items())
    columns: Columns = [*["atlas"] * bool(report.dataset.atlases), "n", *counts, "p_nbs"]
    frame = pd.DataFrame(summaries, columns=EDGE_SUMMARY_COLUMNS)
    yield TableBlock("edge-tests", caption, frame, columns)
    for atlas, rows in report.edge_tests.items():
        yield from _build_significant_edges(report, atlas, rows)


def _build_significant_edges(
    report: DatasetReport, atlas: str, rows: pd.DataFrame
) -> Iterator[Block]:
    edges, criterion = rows[rows["p_fdr"] < ALPHA], f"with p (FDR) < {ALPHA}"
    if edges.empty:
        edges, criterion = rows[rows["p_nbs"] <= ALPHA], f"in components with p (NBS) ≤ {ALPHA}"
    if edges.empty:
        return
    edges = edges.sort_values("p_value", kind="stable")
    regions, directions = report.get_regions(atlas), report.task.directions
    statistic, suffix = "t" if directions else "F", format_atlas_suffix(atlas)

    def format_title(max_count: int) -> str:
        subset = f"top {max_count} of the " if len(edges) > max_count else ""
        return f"The {subset}{len(edges):,} connection{'s' * (len(edges) > 1)} {criterion}{suffix}"

    drawn, directed = edges.head(MAX_DRAWN_EDGES), bool(is_directed_edge(rows).all())
    if has_coordinates(regions, drawn):
        drawn = drawn.assign(weight=drawn["statistic"].abs(), sign=np.sign(drawn["statistic"]))
        figure = plot_brain(regions, drawn, directions, drawn["weight"].max())
        caption = f"{format_title(MAX_DRAWN_EDGES)}, {VIEWS_TEXT}.{ARROW_TEXT * directed}"
        yield FigureBlock(f"edge-tests-{atlas}", f"{caption} {DESCRIPTIVE_TEXT}", figure)
    if _has_networks(regions):
        means = compute_network_means(regions, rows["statistic"].to_numpy(float), directed=directed)
        caption = f"The mean {statistic} within and between networks{suffix}"
        caption += f"{ROW_TO_COLUMN_TEXT * directed}.{_describe_colors(directions)}"
        figure = plot_network_matrix(means, f"Mean {statistic}", directions, directed)
        yield FigureBlock(f"edge-tests-networks-{atlas}", caption, figure)
    columns = [*_make_edge_columns(rows), *make_test_columns(report)]
    columns += [NumberColumn("NBS component", "component", COUNT), "p_nbs"]
    caption = " ".join([f"{format_title(MAX_LISTED_EDGES)}.", *describe_effect(report)])
    yield TableBlock(f"leading-edge-tests-{atlas}", caption, edges.head(MAX_LISTED_EDGES), columns)


def make_test_columns(report: DatasetReport) -> Columns:
    statistic = NumberColumn("t" if report.task.directions else "F", "statistic", ".2f")
    return [*_make_effect_columns(report), statistic, "p_fdr"]


def _make_effect_columns(report: DatasetReport) -> Columns:
    """Return no column for three or more classes, which have no single effect."""
    header, spec = ("Effect", "+.3g") if report.dataset.is_raw else ("Pearson effect", "+.3f")
    return [NumberColumn(header, "effect", spec)] if report.task.directions else []


def describe_effect(report: DatasetReport) -> Iterator[str]:
    name, unit = "Pearson effect", "Fisher’s z of Pearson’s correlation"
    if report.dataset.is_raw:
        name, unit = "effect", "the units of the matrices"
    if report.task.directions:
        yield f"The {name} is {report.task.effect_text}, in {unit}{report.adjustment_text}."
