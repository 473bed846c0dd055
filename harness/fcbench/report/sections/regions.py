"""The lookup of any region's connections: each one's edge-wise test, and its weights."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fcbench.formatting import format_atlas_suffix
from fcbench.report.blocks import LookupBlock, Selectors
from fcbench.report.brain import REGION_COLUMNS
from fcbench.report.columns import Columns, NumberColumn, TextColumn
from fcbench.report.dataset import DatasetReport
from fcbench.report.sections.connections import describe_effect, get_weights, make_test_columns
from fcbench.results.connections import format_band_suffix, is_directed_edge
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.layout import ConnectivityLayout

MAX_CELL_COUNT = 250_000
"""For all datasets and atlases together. A cell adds about 5 bytes to the page."""
MAX_WEIGHT_COLUMNS = 6
TEST_COLUMNS = ["effect", "statistic", "p_value", "p_fdr"]


def build_regions_section(report: DatasetReport) -> Iterator[LookupBlock]:
    for atlas in report.dataset.region_counts:
        if len(names := report.get_regions(atlas)["name"]):
            yield from _build_lookup(report, atlas, names)


def _build_lookup(report: DatasetReport, atlas: str, names: pd.Series) -> Iterator[LookupBlock]:
    weights, directed = _collect_weights(report, atlas, len(names))
    matrices = dict(weights)
    columns: Columns = []
    sentences = [f"The connections of one region{format_atlas_suffix(atlas)}."]
    if (tests := report.edge_tests.get(atlas)) is not None:
        matrices |= _build_test_matrices(tests, len(names))
        directed |= bool(is_directed_edge(tests).any())
        columns += make_test_columns(report)
        sentences += ["They are ordered by the edge-wise test above.", *describe_effect(report)]
    if weights:
        columns += [NumberColumn(header, header) for header in weights]
        sentences.append("Weights are as under Important connections, and are not tests.")
        sentences += [f"A negative one is {text}." for text in report.task.directions[1:]]
    if not matrices:
        return
    first, second = ("From", "To") if directed else ("Region", "Connected to")
    columns = [TextColumn(first, "name_a"), TextColumn(second, "name_b"), *columns]
    layout = ConnectivityLayout(len(names), directed)
    rows = pd.DataFrame({name: layout.extract_edges(matrix) for name, matrix in matrices.items()})
    for side, indices in zip("ab", layout.edge_regions, strict=True):
        rows[f"region_{side}"], rows[f"name_{side}"] = indices + 1, names.to_numpy()[indices]
    # Sort by each edge's best rank in the test and in any method's absolute weights.
    keys = pd.concat([rows.filter(["p_value"]), -rows[list(weights)].abs()], axis=1)
    rows = rows.iloc[np.argsort(keys.rank().min(axis=1).to_numpy(), kind="stable")]
    max_cell_count = report.get_figure_limit(MAX_CELL_COUNT) // len(report.dataset.region_counts)
    if len(rows) > (max_row_count := max_cell_count // (len(columns) + len(REGION_COLUMNS))):
        count = max(1, max_row_count // len(names))
        rows = _select_top_edges(rows, count)
        sentences.append(
            f"To limit the page’s size, it has only those among the top {count} of either region, "
            "in the test or in a weight. The CSV files have all."
        )
    if tests is not None:
        rows = rows.sort_values("p_value", kind="stable")
    selectors = Selectors(["Region"], REGION_COLUMNS, names.to_dict(), is_symmetric=not directed)
    yield LookupBlock(f"regions-{atlas}", " ".join(sentences), rows, columns, selectors)


def _collect_weights(
    report: DatasetReport, atlas: str, region_count: int
) -> tuple[dict[str, FloatArray], bool]:
    """Return the best methods' weight matrices by column header, and whether any is directed."""
    matrices: dict[str, FloatArray] = {}
    directed = False
    for ranking in report.conclusions.connections:
        if ranking.atlas != atlas or not ranking.has_edges:
            continue
        for weights in get_weights(report, ranking)[: MAX_WEIGHT_COLUMNS - len(matrices)]:
            kind = "unsigned " * (not ranking.directions) + "directed " * weights.directed
            header = f"{kind}weight".capitalize() + f" in {ranking.configuration}"
            layout = ConnectivityLayout(region_count, weights.directed)
            header += format_band_suffix(weights.band)
            matrices[header] = layout.build_matrices(weights.values)
            directed |= bool(weights.directed)
    return matrices, directed


def _build_test_matrices(tests: pd.DataFrame, region_count: int) -> dict[str, FloatArray]:
    """Return each of `TEST_COLUMNS` as a matrix. An undirected test serves both directions."""
    first, second = tests[REGION_COLUMNS].to_numpy(int).T - 1
    values, is_undirected = tests[TEST_COLUMNS].to_numpy(float), ~is_directed_edge(tests).to_numpy()
    matrices = np.full((region_count, region_count, len(TEST_COLUMNS)), np.nan)
    matrices[second[is_undirected], first[is_undirected]] = values[is_undirected]
    matrices[first, second] = values
    return {name: matrices[..., index] for index, name in enumerate(TEST_COLUMNS)}


def _select_top_edges(rows: pd.DataFrame, count: int) -> pd.DataFrame:
    """Select the sorted `rows` that are among the first `count` of either of their regions."""
    regions = pd.Series(rows[REGION_COLUMNS].to_numpy().ravel())
    ranks = regions.groupby(regions).cumcount().to_numpy().reshape(-1, 2)
    return rows[ranks.min(axis=1) < count]
