import numpy as np
import pandas as pd
import pytest

from fcbench import InputError, simulate_cohort
from fcbench.report.paper.methods import MethodsText
from fcbench.report.paper.results import format_pooled_results
from fcbench.report.sections.significance import build_pooled_section
from fcbench.results.across_datasets import format_pooled_verdict

COHORT = simulate_cohort(n_people=80, n_regions=10, n_frames=100, static_effect=0.3)
METHODS = ["cpm", {"method": "pearson", "tune": {}}]


def make_dataset(name, rows, prefix=None, digits=12):
    return {
        "name": name,
        "series": [np.round(COHORT.series[row], digits) for row in rows],
        "labels": COHORT.labels[list(rows)],
        "ids": [f"{prefix or name}{number}" for number in range(len(rows))],
        "positive": 1,
    }


def test_pooling_excludes_duplicates_with_different_ids(evaluate_study):
    duplicates = make_dataset("copies", range(10, 30), digits=2)
    datasets = [duplicates, make_dataset("first", range(40)), make_dataset("second", range(40, 80))]
    results = evaluate_study(METHODS, datasets=datasets, primary=["cpm", "pearson"])
    assert results["overlaps"].to_numpy().tolist() == [["copies", "first", 20, False]]
    assert results["pooled"][["datasets", "n", "primary"]].to_numpy().tolist() == [[2, 80, True]]
    verdict = " ".join(format_pooled_verdict(results))
    assert verdict.startswith("Over 2 independent datasets with 80 subjects")
    assert verdict.endswith("copies is not pooled, because of subjects shared with first.")
    assert "with 80 subjects" in format_pooled_results(results)
    methods = MethodsText(results)
    [number] = [n for n, text in enumerate(methods.references, 1) if text.startswith("Hartung")]
    assert f"Hartung-Knapp CI [{number}]" in dict(methods.paragraphs)["Statistics"]
    forest, table = build_pooled_section(results)
    labels = [text.get_text() for text in forest.figure.axes[0].texts]
    assert labels == ["first, n = 40", "second, n = 40", "Pooled"]
    # Each dataset has the CI of its own table, and the pooled row that of the pooled table.
    planned = (
        results["comparisons"].query("primary").set_index("dataset_a").loc[["first", "second"]]
    )
    widths = [*planned.eval("difference_high - difference_low")]
    widths += [*table.frame.eval("adjusted_high - adjusted_low")]
    segments = forest.figure.axes[0].collections[0].get_segments()
    assert [np.ptp(segment[:, 0]) for segment in segments] == pytest.approx(widths)


def test_pooling_matches_ids_unless_shared_ids_is_false(evaluate_study):
    datasets = [make_dataset("a", range(20), "sub-"), make_dataset("b", range(20, 44), "sub-")]
    results = evaluate_study(METHODS, datasets=datasets)
    assert results["pooled"].empty
    assert "shared_ids: false" in format_pooled_verdict(results)[-1]
    cv = {"folds": 3, "repeats": 1, "shared_ids": False}
    assert evaluate_study(METHODS, datasets=datasets, cv=cv)["pooled"]["n"].item() == 44


def test_cross_dataset_pools_only_disjoint_test_sets(evaluate_study):
    datasets = [
        make_dataset(name, range(start, start + 20))
        for name, start in {"a": 0, "b": 20, "c": 40}.items()
    ]
    results = evaluate_study(METHODS, datasets=datasets, cv={"scheme": "cross-dataset"})
    assert results["pooled_datasets"]["dataset"].tolist() == ["a → b", "a → c"]


@pytest.mark.parametrize(
    ("primary", "message"),
    [
        (["cpm", "perason"], "none named 'perason'. Did you mean 'pearson'"),
        (["cpm", "cpm"], "both sides include cpm"),
        (["cpm", "confounds-only"], "confounds-only is skipped, since the dataset has no"),
    ],
)
def test_session_rejects_invalid_primary(open_study_session, primary, message):
    with (
        pytest.raises(InputError, match=message),
        open_study_session([*METHODS, "confounds-only"], primary=primary),
    ):
        pass


def test_pooling_matches_atlas_of_dataset_without_atlases(evaluate_study):
    plain, declared = make_dataset("plain", range(20)), make_dataset("declared", range(20, 44))
    declared["atlases"] = {"fine": {}, "coarse": {"series": [s[:, :6] for s in declared["series"]]}}
    methods = [METHODS[1], {"method": "partial", "tune": {}, "set": {"atlas": "fine"}}]
    results = evaluate_study(methods, datasets=[plain, declared], cv={"folds": 3, "repeats": 1})
    table = results.methods_by_datasets.sort_values("reference", ascending=False)
    reference, other = table[table["params"] == '{"atlas": "fine"}'].to_dict("records")
    weights = results["pooled_datasets"].set_index("dataset")["weight"]
    expected = sum(
        weights[name] * (other[name] - reference[name]) for name in ("plain", "declared")
    )
    assert other["difference_low"] < other["difference"] == pytest.approx(expected)
    assert other["difference"] != 0
    assert results["ranks"]["datasets"].tolist() == [2, 2, 1]


def test_pooling_never_joins_outcomes_of_one_dataset(evaluate_study):
    # No subject has both outcomes, so only their common dataset connects them.
    values, ids = np.random.default_rng(0).normal(size=48), [f"s{n}" for n in range(48)]
    has_first = np.arange(48) < 24
    outcomes = {"a": np.where(has_first, values, np.nan), "b": np.where(has_first, np.nan, values)}
    dataset = {"series": list(COHORT.series[:48]), "ids": ids, "target": ["a", "b"]}
    dataset["participants"] = pd.DataFrame({"id": ids, **outcomes})
    results = evaluate_study(METHODS, dataset, cv={"folds": 3, "repeats": 1})
    assert results["pooled"].empty
    assert results["overlaps"].empty
    verdict = " ".join(format_pooled_verdict(results))
    assert "only descriptive" in verdict
    assert "simulated: b is not pooled, because a dataset’s outcomes share its subjects" in verdict
