import io

import numpy as np
import pytest
from rich.console import Console

from fcbench.cli.run import _print_results
from fcbench.results.key_points import list_key_points, list_overall_key_points, tabulate_key_points
from fcbench.results.results import Results
from tests.harness.report import synthetic
from tests.harness.results.test_verdict import build_results


def get_points(results, dataset="d"):
    return {
        label: (summary, detail) for label, summary, detail in list_key_points(results, dataset)
    }


def replace_tables(results, **tables):
    return Results(results.manifest, {**results.tables, **tables})


@pytest.fixture(scope="module")
def results():
    return build_results({"a": 2, "b": 2, "c": 0}, failed=["c"], study={"primary": ["a", "c"]})


def test_key_points_give_best_score_and_tests(results):
    best, second, _ = results.ranked("d").itertuples()
    points = get_points(results)
    assert points["Best method"] == (
        best.method,
        f"It is not significantly better than {second.method}.",
    )
    estimate = f"AUC {best.auc:.2f} ({best.auc_low:.2f} to {best.auc_high:.2f})"
    assert points["Score (95% CI)"] == (estimate, "On 200 subjects.")
    assert points["Beats chance"] == ("Yes", "p < 0.001, corrected for 3 comparisons.")
    assert points["Adds to confounds"] == ("Not tested", "The dataset lists no `confounds`.")
    assert points["Planned comparison"][1] == "a is significantly better than c (p < 0.001)."


def test_cautions_are_derived_if_not_stored(results):
    expected = "For c, cross-validation finished but a later analysis failed."
    assert results.manifest.cautions == {"d": [expected]}
    older = Results(results.manifest.model_copy(update={"cautions": {}}), results.tables)
    assert get_points(older)["Caution"] == get_points(results)["Caution"] == ("", expected)


def test_key_points_claim_nothing_on_noise_and_correct_sweep():
    results = build_results({"a": 0, "b": 0, "c": 0}, swept="window")
    points = get_points(results)
    assert points["Beats chance"][0] == "Not shown"
    assert "order means little" in points["Best method"][1]
    assert points["Corrected score"][0].startswith(f"{results['sweeps']['corrected'][0]:.2f} (")


def test_key_points_without_scores_name_no_method(results):
    unscored = replace_tables(results, summary=results.summary.assign(auc=np.nan))
    assert list(get_points(unscored)) == ["Best method", "Caution"]
    assert get_points(unscored)["Best method"][0] == "None"


@pytest.mark.parametrize(
    ("adds", "p_value", "expected"),
    [
        ([True, True], 0.01, "Yes"),
        ([False, False], 0.4, "Not shown"),
        ([False, True], 0.01, "Not shown, but {} does"),
        ([False, False], np.nan, "Not tested"),
    ],
)
def test_confounds_answer_is_about_best_method(adds, p_value, expected):
    results = synthetic.build_results({"a": {}, "b": {}}, only=["summary", "added_value"])
    tests = results["added_value"].assign(adds=adds, p_adjusted=p_value)
    summary, detail = get_points(replace_tables(results, added_value=tests), "cohort")[
        "Adds to confounds"
    ]
    assert summary == expected.format(tests["method"][1])
    assert "Alone, the confounds give AUC 0.60" in detail


@pytest.fixture(scope="module")
def several():
    results = synthetic.build_results({"a": {}, "b": {}}, ("x", "y"), only=["summary"])
    results.manifest.cautions["y"].append("Motion differs.")
    return results


def test_overall_key_points_state_each_caution_once(several):
    best, *cautions = (point.detail for point in list_overall_key_points(several))
    assert "best mean rank" in best
    assert cautions == [
        "Every dataset: This leaves out broken, which failed.",
        "y: Motion differs.",
    ]


def test_answers_table_omits_untested_columns(several):
    table = tabulate_key_points(several)
    assert list(table) == ["Dataset", "Best method", "Score (95% CI)", "Beats chance"]
    assert list(table["Best method"]) == [several.ranked(name)["method"][0] for name in "xy"]


def test_terminal_prints_key_points_instead_of_verdict(results, several):
    console = Console(file=io.StringIO(), width=200)
    _print_results(console, results)
    _print_results(console, several)
    single, _, multiple = " ".join(console.file.getvalue().split()).partition("Methods by datasets")
    assert "Beats chance Yes. p < 0.001" in single
    assert "Caution For c, cross-validation finished" in single
    assert "It has balanced accuracy" not in single
    assert "Caution y: Motion differs." in multiple
    assert "sens." not in multiple
