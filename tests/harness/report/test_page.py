import base64
import re
import xml.etree.ElementTree as ET
from html.parser import HTMLParser

import pandas as pd
import pytest

from fcbench.report.dataset import MAX_DETAILED_DATASETS, build_dataset_reports
from fcbench.report.page import SECTIONS, preload, write_report
from fcbench.report.sections.parameters import build_sweeps_section
from fcbench.report.sections.performance import build_sites_section
from fcbench.report.sections.scorecard import build_cost_section
from fcbench.report.sections.significance import build_best_set_section
from fcbench.results.results import Results
from fcbench.statistics.samples import get_interval_columns
from tests.harness.report.synthetic import SPECIAL_NAMES, SWEEPS, build_results
from tests.harness.statistics.factories import METRICS

SMALL = {"tangent": {}}


class Page(HTMLParser):
    """A page's tags, its visible text, each section's text and each table's rows."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.text, self.sections, self.tables = [], "", {}, []
        self._section, self._in_cell = None, False
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "section":
            self._section = dict(attrs)["id"]
            self.sections[self._section] = ""
        elif tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._section = None if tag == "section" else self._section
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._section:
            self.sections[self._section] += data
        if self._in_cell:
            self.tables[-1][-1][-1] += data


def read_page(directory):
    return Page((directory / "report.html").read_text(encoding="utf-8"))


def read_svg_texts(svg):
    return [node.text for node in ET.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.glob("*/*")}


@pytest.fixture(scope="module")
def full_report(tmp_path_factory):
    results, directory = build_results(), tmp_path_factory.mktemp("report")
    preload()
    assert write_report(results, directory) == directory / "report.html"
    return results, directory, read_page(directory)


def test_report_has_every_section_and_paper_figure(full_report):
    _, directory, page = full_report
    assert len(page.sections) == len(SECTIONS.keys() - {"Published results", "Largest errors"})
    figures = ["sweep-fourier-2d2pca", "connections-fourier-2d2pca", "tuning"]
    graph = ["sweep", "groups", "significant", "window-correlation", "transition-time"]
    figures += [f"{name}-high-order-graph" for name in graph]
    assert {f"figures/cohort-{name}.svg" for name in figures} <= list_files(directory)
    assert "makes no diagnosis" in page.text


def test_page_embeds_figures_and_has_no_external_links(full_report):
    _, directory, page = full_report
    sources = [attrs["src"] for _, attrs in page.tags if "src" in attrs]
    embedded = {base64.b64decode(s.removeprefix("data:image/svg+xml;base64,")) for s in sources}
    assert embedded == {path.read_bytes() for path in directory.glob("figures/*")}
    anchors = {f"#{attrs['id']}" for _, attrs in page.tags if "id" in attrs}
    assert {attrs["href"] for tag, attrs in page.tags if tag == "a"} <= anchors


def test_leaderboard_matches_summary_in_html_csv_and_latex(full_report):
    results, directory, page = full_report
    summary = results.summary.query("status == 'ok'")
    exported = pd.read_csv(directory / "tables/cohort-leaderboard.csv")
    pd.testing.assert_frame_equal(
        exported[get_interval_columns(*METRICS)], summary[get_interval_columns(*METRICS)]
    )
    header, *rows = page.tables[1]
    latex = (directory / "tables/cohort-leaderboard.tex").read_text()
    for cells, row in zip(rows, summary.itertuples(), strict=True):
        interval = f"[{row.auc_low:.3f}, {row.auc_high:.3f}]"
        assert cells[1].startswith(row.method)
        assert cells[header.index("AUC")] == f"{row.auc:.3f} {interval}"
        assert rf"{row.auc:.3f}\\\scriptsize {{[}}{interval[1:]}" in latex


def test_heat_map_orders_rows_and_columns_numerically(full_report):
    results, directory, _ = full_report
    accuracy = results.summary.set_index("params")["accuracy"]
    cells = [f'{{"step": {step}, "window": {w}}}' for w in (30, 50, 100) for step in (4, 8)]
    labels = read_svg_texts(directory / "figures/cohort-sweep-fourier-2d2pca.svg")
    assert labels[:7] == ["4", "8", "step", "30", "50", "100", "window"]
    assert labels[7:13] == [f"{accuracy[cell]:.3f}" for cell in cells]


def test_heat_maps_have_a_colour_scale_for_each_metric():
    results = build_results({"m": {"window": [30, 50], "step": [4, 8]}}, only=["summary"])
    results.summary["auc"] += 0.2
    [block] = build_sweeps_section(build_dataset_reports(results)[0])
    limits = [axes.collections[0].get_clim() for axes in block.figure.axes]
    assert limits == [(0.5, results.summary[name].max()) for name in ("balanced_accuracy", "auc")]


def test_heat_map_keeps_long_row_labels_distinct():
    names = [f"{'a long name of a stage ' * 4}{number}" for number in (1, 2)]
    results = build_results({"m": {"stage": names, "step": [4, 8]}}, only=["summary"])
    [block] = build_sweeps_section(build_dataset_reports(results)[0])
    assert len({label.get_text() for label in block.figure.axes[0].get_yticklabels()}) == 2


@pytest.mark.parametrize("is_planned", [False, True])
def test_best_set_figure_excepts_planned_comparison_from_correction(is_planned):
    results = build_results({"tangent": {}, "pearson": {}})
    results["comparisons"]["primary"] = is_planned
    figure, _ = build_best_set_section(build_dataset_reports(results)[0])
    assert ("except in the planned comparison" in figure.caption) == is_planned


def test_sites_figure_shows_imaging_method_if_baseline_ranks_first():
    results = build_results({"tangent": {}, "confounds-only": {}}, only=["summary", "sites"])
    results.summary.loc[results.summary["method"] == "confounds-only", "auc"] = 0.99
    figure, _ = build_sites_section(build_dataset_reports(results)[0])
    assert figure.caption.startswith("Results of tangent at each site")


@pytest.mark.parametrize("seconds", [(1, 1.1), (0.2, 5), (0.2, 30)])
def test_seconds_axis_has_at_least_two_ticks(seconds):
    results = build_results({"tangent": {}, "pearson": {}}, only=["summary"])
    results.summary.loc[:1, "seconds"] = seconds
    [block] = build_cost_section(build_dataset_reports(results)[0])
    [axes] = block.figure.axes
    low, high = axes.get_xlim()
    assert sum(low <= tick <= high for tick in axes.get_xticks()) >= 2


def test_groups_section_counts_significant_features_by_network(full_report):
    labels = read_svg_texts(full_report[1] / "figures/cohort-significant-high-order-graph.svg")
    assert labels[:3] == ["whole", "DMN", "SEN"]
    assert labels[-12:-3] == ["3"] * 3 + ["2"] * 3 + ["1"] * 3
    counts = pd.read_csv(
        full_report[1] / "tables/cohort-significant-high-order-graph.csv", index_col=0
    )
    assert counts.loc["DMN"].to_dict() == {
        "features": 4,
        "p < 0.05": 3,
        "p < 0.01": 2,
        "p (FDR) < 0.05": 1,
    }


def test_leaky_estimates_appear_only_in_audit(full_report):
    results, directory, page = full_report
    audit = results["audit"]
    leak = f"{audit.loc[audit['protocol'] == 'leaky', 'auc'].max():.3f}"
    assert [name for name, text in page.sections.items() if leak in text] == [
        "part-1-audit-invalid-estimates"
    ]
    table = pd.read_csv(directory / "tables/cohort-audit-invalid-estimates.csv")
    assert ((table["estimate"] == "valid") == (table["protocol"] == "honest")).all()
    assert "leaky (invalid)" in read_svg_texts(
        directory / "figures/cohort-audit-invalid-estimates.svg"
    )


def test_report_shows_failures_events_and_exclusions(full_report):
    page = full_report[2]
    rows = [row for table in page.tables for row in table]
    assert ["broken", "failed", "site"] in rows
    assert ["high-order-graph (network DMN)", "unconverged solves", "17"] in rows
    assert ["site", "3", "site0, site1, site2"] in rows
    assert "Counted events: unconverged solves" in page.text.partition("Figure 1")[0]


def test_report_omits_empty_sections(tmp_path):
    write_report(build_results(SMALL, only=["summary"]), tmp_path)
    assert list(read_page(tmp_path).sections) == [
        "part-1-leaderboard",
        "part-1-scorecard",
        "part-1-failures-and-counted-events",
    ]


def test_report_gives_reasons_when_all_configurations_fail(tmp_path):
    results = build_results(SMALL, name="the service died")
    failed = results.summary.query("status == 'failed'")
    write_report(Results(results.manifest, {"summary": failed}), tmp_path)
    assert read_page(tmp_path).tables[0][1:] == [["broken", "failed", "the service died"]]
    assert "Failed or skipped configurations: 1." in read_page(tmp_path).text
    assert not (tmp_path / "figures").exists()


def test_undefined_values_render_as_dashes(tmp_path):
    results = build_results(SMALL, only=["summary", "sites"])
    results["sites"].loc[0, get_interval_columns("auc")] = None
    write_report(results, tmp_path)
    assert read_page(tmp_path).tables[-1][1][-1] == "–"


def test_special_characters_in_names_are_escaped(tmp_path):
    name = " ".join(SPECIAL_NAMES)
    results = build_results({"$x$": {}, "_自闭症": {}}, datasets=[f"../{name}"], name=name)
    write_report(results, tmp_path / "out")
    page = read_page(tmp_path / "out")
    assert name in page.text
    for markup in ((tmp_path / "out/report.html").read_text("utf-8"), results._repr_html_()):
        assert "&lt;script&gt;alert" in markup
        assert "<script>alert" not in markup
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert all(re.fullmatch(r"\w+/[\w-]+\.\w+", path) for path in list_files(tmp_path / "out"))
    assert {"$x$", "_自闭症"} <= set(read_svg_texts(next(tmp_path.glob("out/figures/*-cost.svg"))))
    sites = pd.read_csv(next(tmp_path.glob("out/tables/*-sites.csv")))
    assert sites["site"][0] == f"'{name}"


def test_backticks_in_method_name_are_preserved(tmp_path):
    write_report(build_results({"my `best` method": {}}, only=["summary"]), tmp_path)
    leaderboard = read_page(tmp_path).tables[0]
    assert any("my `best` method" in cell for cell in leaderboard[1])


def test_dataset_names_differing_in_case_get_separate_files(tmp_path):
    sweeps = {"tangent": {}, "pearson": {}}
    write_report(
        build_results(sweeps, datasets=["NYU", "nyu"], only=["summary", "ranks"]), tmp_path
    )
    exported = [pd.read_csv(path) for path in tmp_path.glob("tables/nyu-leaderboard*.csv")]
    assert sorted(table["dataset"][0] for table in exported) == ["NYU", "nyu"]
    assert "part-0-methods-by-datasets" in read_page(tmp_path).sections


def test_write_report_deletes_only_its_obsolete_files(tmp_path):
    write_report(build_results(SMALL, datasets=["old"], only=["summary"]), tmp_path, ("svg", "pdf"))
    assert (tmp_path / "figures/old-leaderboard.pdf").read_bytes().startswith(b"%PDF")
    user_files = {"figures/mine.svg", "tables/old-leaderboard.tex"}
    for name in user_files:
        (tmp_path / name).write_text("the user's work")
    write_report(build_results(SMALL, datasets=["new"], only=["summary"]), tmp_path)
    assert {name for name in list_files(tmp_path) if "/new-" not in name} == user_files


def test_write_report_is_deterministic(tmp_path):
    results = build_results(SMALL, only=["summary", "predictions"])
    first, second = (write_report(results, tmp_path / name).read_bytes() for name in "ab")
    assert first == second


def test_pooled_figure_uses_report_style(tmp_path):
    results = build_results({"tangent": {}, "pearson": {}}, datasets=["abide", "cobre"])
    pairs = results["comparisons"][:1].assign(primary=False, weight=0.5)
    by_dataset = pd.concat([pairs.assign(dataset=name) for name in ("abide", "cobre")])
    tables = {"pooled": pairs, "pooled_datasets": by_dataset}
    tables = {
        name: rows.reindex(columns=results.get_columns(name)) for name, rows in tables.items()
    }
    write_report(Results(results.manifest, tables), tmp_path)
    figure = tmp_path / "figures/across-datasets-pooled-auc.svg"
    assert "abide, n = 60" in read_svg_texts(figure)
    assert "font-size: 8px" in figure.read_text("utf-8")


def test_brain_figure_supports_regions_and_requires_coordinates(tmp_path):
    results = build_results({"fourier-2d2pca": {}}, only=["summary", "connections", "regions"])
    results["connections"][["region_b", "name_b"]] = None
    brain = "figures/cohort-connections-fourier-2d2pca.svg"
    write_report(results, tmp_path)
    assert brain in list_files(tmp_path)
    results["regions"]["x"] = None
    write_report(results, tmp_path)
    assert brain not in list_files(tmp_path)
    assert "top 10 regions" in read_page(tmp_path).text


def test_connections_table_drops_ties_and_adds_frequent_rows(tmp_path):
    results = build_results({"fourier-2d2pca": {}}, only=["summary", "connections"])
    ranks = range(1, 51)
    connections = pd.concat([results["connections"]] * 5, ignore_index=True).assign(
        rank=ranks, weight=[1, 0.9] + [0.5] * 48, frequency=[float(rank == 40) for rank in ranks]
    )
    write_report(
        Results(results.manifest, {**results.tables, "connections": connections}), tmp_path
    )
    exported = pd.read_csv(tmp_path / "tables/cohort-connections-fourier-2d2pca.csv")
    assert exported["rank"].tolist() == [1, 2, 40]


def test_exclusions_group_filter_reasons(tmp_path):
    results = build_results(SMALL, only=["subjects"])
    results["subjects"].loc[:2, "reason"] = [f"outside `where`: age is {age}" for age in (5, 6, 70)]
    write_report(results, tmp_path)
    assert read_page(tmp_path).tables[0][1:] == [["outside where: age", "3", "site0, site1, site2"]]


def test_exclusions_count_each_subject_once(tmp_path):
    results = build_results(SMALL, only=["subjects"])
    results["subjects"].loc[1, "id"] = "site0"
    write_report(results, tmp_path)
    assert read_page(tmp_path).tables[0][1:] == [["site", "2", "site0, site2"]]
    assert "Of 62 subjects listed, 2 were excluded" in read_page(tmp_path).text


def test_large_sweep_keeps_page_small_and_shows_every_method(tmp_path):
    grid = {"window": list(range(20, 45)), "step": list(range(1, 21))}
    results = build_results(SWEEPS | {"fourier-2d2pca": grid})
    assert write_report(results, tmp_path).stat().st_size < 3_000_000
    labels = read_svg_texts(tmp_path / "figures/cohort-leaderboard.svg")
    methods = [text.partition(" ")[0] for text in labels if text.partition(" ")[0] in SWEEPS]
    assert (len(methods), set(methods)) == (20, set(SWEEPS))
    assert len(pd.read_csv(tmp_path / "tables/cohort-leaderboard.csv")) == 505


def test_caption_states_how_many_rows_can_be_sorted(tmp_path, monkeypatch):
    monkeypatch.setattr("fcbench.report.page.MAX_DISPLAYED_ROWS", 1)
    monkeypatch.setattr("fcbench.report.page.MAX_EMBEDDED_ROWS", 2)
    results = build_results(SMALL, only=["subjects"])
    results["subjects"].loc[:2, "reason"] = list("abc")
    write_report(results, tmp_path)
    assert "sorting and filters cover only the first 2." in read_page(tmp_path).text


def test_later_datasets_show_only_main_sections(tmp_path):
    names = [f"site {number}" for number in range(MAX_DETAILED_DATASETS + 1)]
    results = build_results(SMALL, datasets=names, only=["summary", "sites"])
    is_first_or_last = results.summary["dataset"].isin([names[0], names[-1]])
    write_report(
        Results(results.manifest, {**results.tables, "summary": results.summary[is_first_or_last]}),
        tmp_path,
    )
    page, last = read_page(tmp_path), len(names)
    assert {"part-1-sites", f"part-{last}-leaderboard"} <= set(page.sections)
    assert f"part-{last}-sites" not in page.sections
    assert page.text.count("main sections only") == 1


def test_results_repr_shows_verdict_and_leaderboard(full_report):
    results = full_report[0]
    markup, best = results._repr_html_(), results.summary.iloc[0]
    assert results.verdicts[best["dataset"]] in markup
    assert f"<td>{best['auc']:.3f}</td>" in markup.partition("<tbody>")[2].partition("</tr>")[0]
    assert f"{len(results.summary)} configurations on {best['dataset']}" in repr(results)
    assert len(repr(results)) < 200
