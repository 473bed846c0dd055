import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex

from fcbench import simulate_cohort
from fcbench.cohorts.scans.atlas import read_atlas
from fcbench.report.blocks import NoteBlock
from fcbench.report.brain import SIGN_COLORS, plot_brain
from fcbench.report.dataset import build_dataset_reports
from fcbench.report.networks import NETWORK_NAMES, compute_network_means
from fcbench.report.paper.methods import MethodsText
from fcbench.report.paper.results import format_results
from fcbench.report.sections.connections import (
    build_connections_section,
    build_edge_tests_section,
    plot_network_matrix,
)
from fcbench.report.sections.regions import build_regions_section
from fcbench.report.style import use_report_style

COHORT = simulate_cohort(n_people=40, n_regions=10, n_frames=80, static_effect=-0.7)
COARSE = [series[:, 1:] for series in COHORT.series]
NOISE = list(np.random.default_rng(0).standard_normal((40, 50, 6)))


@pytest.fixture(scope="module")
def results(evaluate_study, tmp_path_factory):
    atlases, rng = {}, np.random.default_rng(1)
    for name, series in {"noise": NOISE, "fine": COHORT.series}.items():
        size, file = series[0].shape[1], tmp_path_factory.mktemp(name) / "atlas.csv"
        table = pd.DataFrame(rng.uniform(-40, 40, (size, 3)), columns=list("xyz"))
        table["name"] = [f"{name}{region}" for region in range(size)]
        table.assign(network=[f"{name} A", f"{name} B"] * (size // 2)).to_csv(file, index=False)
        atlases[name] = {"series": series, "atlas": str(file), "drop_frames": 2 * (size == 6)}
    methods = [
        {"method": "pearson", "name": name, "set": {"atlas": atlas, "C": 1}}
        for name, atlas in {"joined": "all", "blind": "noise"}.items()
    ]
    dataset = {"atlases": atlases, "labels": COHORT.labels, "layout": "time-by-region"}
    return evaluate_study(methods, dataset, edge_test={"permutations": 99})


def build_blocks(section, results):
    with use_report_style():
        blocks = list(section(build_dataset_reports(results)[0]))
    return {(type(block).__name__, getattr(block, "name", "")): block for block in blocks}


@pytest.fixture(scope="module")
def blocks(results):
    return build_blocks(build_connections_section, results)


@pytest.mark.parametrize("atlas", ["noise", "fine"])
def test_region_lookup_agrees_with_top_connections_of_each_atlas(results, blocks, atlas):
    top = blocks["TableBlock", f"connections-joined-{atlas}"].frame
    lookup = build_blocks(build_regions_section, results)["LookupBlock", f"regions-{atlas}"].frame
    rows = top[["name_a", "name_b"]].merge(lookup, "left")
    weights = np.copysign(top["weight"].to_numpy(), top["sign"].to_numpy(float))
    np.testing.assert_allclose(rows.filter(like="Weight in joined").squeeze(), weights, rtol=1e-6)
    np.testing.assert_allclose(rows[["effect", "p_fdr"]], top[["effect", "p_fdr"]])


@pytest.mark.parametrize("atlas", ["noise", "fine"])
def test_connections_section_has_blocks_for_each_atlas(results, blocks, atlas):
    rows = blocks["TableBlock", f"connections-joined-{atlas}"].frame
    assert rows["name_a"].str.startswith(atlas).all()
    tests = results["edge_tests"].set_index(["name_a", "name_b"])
    edges = list(zip(rows["name_a"], rows["name_b"], strict=True))
    assert rows["effect"].tolist() == tests.loc[edges, "effect"].tolist()

    matrix = blocks["DownloadBlock", f"weights-joined-{atlas}"].frame.set_index("")
    weights = np.copysign(rows["weight"].to_numpy(), rows["sign"].to_numpy(float))
    np.testing.assert_allclose([matrix.loc[b, a] for a, b in edges], weights, rtol=1e-6)

    brain = blocks["FigureBlock", f"connections-joined-{atlas}"].figure
    legend = [text.get_text() for text in brain.axes[0].get_legend().texts]
    signs = ["higher in patients", "lower in patients", *["either"] * (0 in set(rows["sign"]))]
    assert legend == [*signs, f"{atlas} A", f"{atlas} B"]
    axes = blocks["FigureBlock", f"networks-joined-{atlas}"].figure.axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == legend[-2:]


def test_negative_edge_is_labelled_lower_and_drawn_blue(blocks):
    table = blocks["TableBlock", "connections-joined-fine"]
    headers = [column.header for column in table.columns]
    assert table.rows[0][headers.index("Direction")].text == "lower in patients"
    assert {"Frequency", "In every fold"}.isdisjoint(headers)
    collections = blocks["FigureBlock", "connections-joined-fine"].figure.axes[0].collections
    lines = next(collection for collection in collections if isinstance(collection, LineCollection))
    assert to_hex(lines.get_colors()[np.argmax(lines.get_linewidths())]) == SIGN_COLORS[-1]


@pytest.mark.parametrize(
    ("region_b", "expected"), [([2, 3], ["higher", "lower", "either"]), (None, [])]
)
def test_plot_brain_legend_has_only_signs_of_edges(region_b, expected):
    regions = pd.DataFrame(30 * np.eye(3), [1, 2, 3], list("xyz")).assign(network="")
    rows = pd.DataFrame({"region_a": [1, 2], "region_b": region_b, "weight": [1, 0.5]})
    rows = rows.assign(sign=[0, 1], directed=False)
    [axes] = plot_brain(regions, rows, ["higher", "lower"], 1).axes
    assert [text.get_text() for text in getattr(axes.get_legend(), "texts", [])] == expected
    if expected:
        assert to_hex(axes.collections[1].get_colors()[-1]) == SIGN_COLORS[0]


def test_connections_section_omits_model_at_chance(results, blocks):
    assert "blind" in set(results["connections"]["method"])
    assert not any("blind" in name for _, name in blocks)
    [note] = [block for block in blocks.values() if isinstance(block, NoteBlock)]
    assert note.caption.startswith("No connections are shown for blind")


def test_edge_tests_section_counts_and_lists_by_atlas(results):
    blocks = build_blocks(build_edge_tests_section, results)
    counts = blocks["TableBlock", "edge-tests"].frame.set_index("atlas")
    assert counts["tested"].to_dict() == {"noise": 15, "fine": 45}
    assert counts.loc["fine", "falling"] >= len(COHORT.static_edges) > counts.loc["noise", "found"]
    top_edges = blocks["TableBlock", "leading-edge-tests-fine"].frame.head(len(COHORT.static_edges))
    edges = zip(top_edges["region_a"] - 1, top_edges["region_b"] - 1, strict=True)
    assert set(edges) == set(COHORT.static_edges)
    assert "not cross-validated" in blocks["TableBlock", "edge-tests"].caption


def test_format_1_omits_frequency_without_selection(results):
    rows = results["connections"].query("atlas == 'fine'").assign(frequency=1.0, in_every_fold=True)
    rows[["sign", "sign_stability", "atlas"]] = np.nan
    tables = {"summary": results.summary, "connections": rows}
    format_1 = replace(
        results, manifest=results.manifest.model_copy(update={"format": 1}), tables=tables
    )
    [table] = build_blocks(build_connections_section, format_1).values()
    assert [column.header for column in table.columns] == ["#", "Region", "Region", "Weight"]


def test_network_means_average_over_edges():
    regions = pd.DataFrame({"network": ["A", "A+B", "B", "", "A", "B"]})
    edges = np.random.default_rng(0).normal(size=15)
    edges[3] = np.nan
    means = compute_network_means(regions, edges)
    values = dict(zip(itertools.combinations(range(6), 2), edges, strict=True))
    assert means.loc["A", "A"] == pytest.approx(np.mean([values[0, 1], values[1, 4]]))
    assert means.loc["no network", "B"] == pytest.approx(
        np.mean([values[1, 3], values[2, 3], values[3, 5]])
    )
    assert np.isnan(means.loc["no network", "no network"])


def test_swept_atlases_each_have_findings(evaluate_study):
    atlases = {"fine": {"series": COHORT.series}, "coarse": {"series": COARSE}}
    dataset = {"atlases": atlases, "labels": COHORT.labels, "layout": "time-by-region"}
    results = evaluate_study([{"method": "pearson", "tune": {}}], dataset, cv={"repeats": 1})
    blocks = build_blocks(build_connections_section, results)
    text = format_results(build_dataset_reports(results)[0].conclusions)
    for atlas in atlases:
        assert set(blocks["TableBlock", f"connections-pearson-{atlas}"].frame["atlas"]) == {atlas}
        assert f"In pearson (atlas {atlas}), the largest weights were those of region " in text
    assert "The best on atlas" in text
    assert "have only numbers" in blocks["NoteBlock", ""].caption


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["DMN", "SomMotB", "mine"], ["default mode", "somatomotor B", "mine"]),
        (["SEN", "SMN"], ["SEN", "SMN"]),
    ],
)
def test_network_matrix_spells_out_abbreviations_that_stay_distinct(names, expected):
    means = pd.DataFrame(1.0, names, names)
    [axes] = plot_network_matrix(means, "Mean", (), False).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == expected


def test_network_names_cover_bundled_atlas():
    networks = {name for names in read_atlas("aal116").networks for name in names}
    assert networks - NETWORK_NAMES.keys() == {"whole"}


def test_methods_describe_each_atlas(results):
    text = dict(MethodsText(results).paragraphs)
    assert "6 regions of the noise atlas and 10 regions of the fine atlas" in text["Data"]
    assert "The first 2 frames of each run were dropped (on noise only)." in text["Data"]
    assert text["joined"].endswith("ran on the noise and fine atlases together.")
    assert text["blind"].endswith("ran on the noise atlas.")
