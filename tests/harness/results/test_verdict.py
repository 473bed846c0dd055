import numpy as np
import pandas as pd
import pytest

from fcbench.analyses.collection import collect_results
from fcbench.cohorts.cohort import Finding
from fcbench.report.paper.results import format_results
from fcbench.results.conclusions import derive_conclusions
from fcbench.results.outcomes import Outcome, reconcile_outcomes
from fcbench.results.results import Results, compute_ranks
from fcbench.results.verdict import add_verdicts, format_p_value
from fcbench.statistics.samples import summarise_sample
from fcbench.statistics.selection import run_null_test
from tests.harness.statistics.factories import (
    PROTOCOL,
    draw_scores,
    make_manifest,
    make_prediction_table,
    make_samples,
    make_subject_table,
)

LABELS = np.arange(200) % 2
KEY = {"dataset": "d", "method": "a", "params": "{}", "metric": "auc"}
BORDERLINE = {"a": 2, "b": 1} | dict.fromkeys("cdefgh", 0)
"""The lead of a over b is significant for the best set, and not among all 28 pairs."""


def build_results(separations, sites="", swept=None, failed=(), shift=0, study=None, **nulls):
    """Build results. Each of `nulls` gives, by method, the observed AUC and then its draws."""
    predictions = pd.concat(
        make_prediction_table(
            LABELS, draw_scores(LABELS, separation, seed) + shift, **{swept or "method": name}
        )
        for seed, (name, separation) in enumerate(separations.items())
    )
    subjects = make_subject_table(LABELS, sites)
    manifest = make_manifest(predictions, [swept] if swept else [])
    manifest.study, manifest.protocol = study or {}, PROTOCOL.model_copy(update={"repeats": 2})
    manifest.datasets[0].atlases = dict.fromkeys(separations if swept == "atlas" else [], 100)
    summary = pd.DataFrame(
        summarise_sample(s, PROTOCOL) for s in make_samples(predictions, subjects)
    )
    summary["status"] = np.where(summary["method"].isin(failed), "failed", "ok")
    tables = {"summary": summary, "predictions": predictions}
    for name, by_method in nulls.items():
        tables[name] = pd.DataFrame(
            KEY
            | {"method": method, name: len(null), "observed": observed, "null": np.array(null)}
            | dict(zip(["null_mean", "p_value"], run_null_test(observed, null), strict=True))
            for method, (observed, *null) in by_method.items()
        )
    return collect_results(manifest, [tables], subjects, pd.DataFrame(), [])


def build_verdict(*args, **keys):
    return build_results(*args, **keys).verdicts["d"]


def make_draws(count, above_count, observed=0.8):
    return [observed, *np.linspace(0.4, 0.6, count - above_count), *[0.85] * above_count]


def test_verdict_names_significant_best():
    results = build_results({"a": 2.2, "b": 1.8, "c": 0, "confounds-only": 0})
    text = results.verdicts["d"]
    assert text.startswith("Of 3 imaging configurations, a has the best AUC. It has balanced acc")
    assert "and AUC 0.9" in text
    assert "Nearly all subjects" not in text
    assert "It beats chance" in text
    assert "It is significantly better than c. It is not significantly different from b." in text
    assert "alone are not shown to predict" in text
    assert [results.beats_chance("d", name) for name in "abc"] == [True, True, False]


def test_undecided_verdict_quotes_sample_size():
    results = build_results({"a": 1.3, "b": 1.2})
    needed = results["planning"].query("question == 'rival'")["people_needed"].item()
    quoted = (
        results.verdicts["d"].split("would take about ")[1].split(" subjects, for 80% power")[0]
    )
    assert int(quoted.replace(",", "")) == pytest.approx(needed, rel=0.05)
    assert "would take" not in build_verdict({"a": 2, "b": 0})


def test_verdict_omits_negligible_sample_size_increase():
    results = build_results({"a": 1.3, "b": 1.2})
    plan = results["planning"]
    plan[["people_needed", "people_needed_if_observed"]] = plan["n"].iloc[0] + 1
    assert "would take" not in add_verdicts(results).verdicts["d"]


def test_planning_omits_negligible_differences():
    results = build_results({"a": 1.3, "b": 1.29, "c": 1.0})
    plans = results["planning"]
    plans.loc[plans["question"] == "rival", "observed"] = [0.001, 0.08]
    plans[["people_needed", "people_needed_if_observed"]] = 150, 500_000
    conclusions = derive_conclusions(results, "d")
    assert conclusions.sample_size is None
    assert conclusions.open_comparisons["people_needed_if_observed"].isna().tolist() == [1, 0]
    results["comparisons"]["outcome"] = "equivalent"
    assert derive_conclusions(results, "d").open_comparisons.empty


def test_verdict_reports_ties():
    text = build_verdict({"a": 30, "b": 30, "c": 0})
    assert text.startswith("Of 3 configurations, a and b tie for the best AUC. a has ")
    assert build_verdict({"a": 30, "b": 30}).startswith("All 2 configurations tie in AUC.")
    assert compute_ranks(pd.Series([0.9001, 0.9, 0.8])).tolist() == [1, 1, 3]


def test_best_of_noise_sweep_is_not_significant():
    text = build_verdict(dict.fromkeys(range(20), 0), swept="window")
    assert "is not significantly better than chance" in text
    assert "best of 20 swept settings" in text
    assert "significantly different" not in text
    assert "A 95% CI of ±0.05 for its AUC would take about" in text


def test_verdict_corrects_sweep_whose_best_cells_tie():
    results = build_results({20: 30, 100: 30}, swept="window")
    assert set(results["sweeps"]["params"]) != {results.summary["params"][0]}
    assert "best of 2 swept settings" in results.verdicts["d"]


def test_verdict_corrects_for_atlas_selection():
    text = build_verdict({"aal": 1, "cc200": 1.1}, swept="atlas")
    assert text.startswith("Of 2 configurations on 2 atlases, m (atlas ")
    assert "best of 2 atlases for m; corrected for that selection, it has AUC" in text
    assert "corrected for 2 comparisons" in text


def test_verdict_names_best_imaging_method_when_confounds_lead():
    text = build_verdict({"a": 3, "b": 0, "confounds-only": 20}, sites=LABELS.astype(str))
    assert text.startswith("Of 2 imaging configurations, a has the best AUC.")
    assert "Site alone determines the label" in text
    assert "alone predict the label" in text
    assert "ahead of every imaging method" in text


def test_verdict_contrasts_confounds_with_imaging_at_chance():
    text = build_verdict({"a": 0, "confounds-only": 2})
    assert "It is not significantly better than chance" in text
    assert "alone do beat chance, with no imaging" in text
    assert "predict the label" not in text
    assert "chance" not in build_verdict({"confounds-only": 2})


def test_verdict_mentions_sites_only_if_classes_differ():
    assert "correct for 80%" in build_verdict(
        {"a": 1}, np.where(np.arange(200) < 40, 1 - LABELS, LABELS)
    )
    assert "site" not in build_verdict({"a": 1}, np.arange(200) // 100)


def test_planned_comparison_is_uncorrected():
    separations = {"a": 1.5, "b": 0.7} | dict.fromkeys("cdefgh", 0.7)
    unplanned, planned = (
        build_results(separations, study={"primary": p}) for p in (None, ["b", "a"])
    )
    pair = "method_a == 'a' and method_b == 'b' and metric == 'auc'"
    among_all, planned_pair = (r["comparisons"].query(pair).squeeze() for r in (unplanned, planned))
    assert planned_pair["primary"]
    assert planned_pair["p_adjusted"] == pytest.approx(among_all["p_value"])
    assert planned_pair["p_adjusted"] < among_all["p_adjusted"] / 3
    assert len(planned["comparisons"]) == len(unplanned["comparisons"])
    assert (
        "In the planned comparison, a is significantly better than b: the diff"
        in planned.verdicts["d"]
    )
    assert "lack of results for z" in build_verdict({"a": 1}, study={"primary": ["a", "z"]})


@pytest.mark.parametrize(
    ("null", "expected"),
    [
        (
            make_draws(999, 39),
            "It beats chance (p = 0.040, corrected for 2 comparisons; 999 permutations of the "
            "first repeat, which has AUC 0.80).",
        ),
        (make_draws(999, 59), "not significantly better than chance (p = 0.060"),
        (make_draws(19, 0), "It beats chance (p = 0.050, corrected for 2 comparisons; 19 perm"),
        (make_draws(9, 0), "It beats chance (p < 0.001, corrected for 2 comparisons)."),
        (make_draws(9, 0), "The 9 permutations are too few to confirm a result"),
        (make_draws(9, 4), "than chance (p = 0.50, corrected for 2 comparisons; 9 permutations"),
    ],
)
def test_permutations_decide_if_sufficient_and_duplicates_add_no_correction(null, expected):
    assert expected in build_verdict({"a": 2, "b": 1.9}, permutations={"a": null, "b": null})


@pytest.mark.parametrize(
    ("null", "expected"),
    [
        (make_draws(19, 0), "dynamics add to a"),
        (make_draws(19, 1), "not shown to add"),
        (make_draws(5, 0), "`surrogates` to at least 19"),
    ],
)
def test_verdict_reports_surrogate_tests(null, expected):
    assert expected in build_verdict({"a": 2}, surrogates={"a": null})


def test_verdict_without_finished_configurations():
    summary = pd.DataFrame([KEY | {"status": "failed", "auc": np.nan}])
    results = Results(make_manifest(summary), {"summary": summary})
    assert "no verdict" in add_verdicts(results).verdicts["d"]


def test_later_failure_of_best_keeps_verdict():
    separations = {"a": 3, "b": 0}
    text = build_verdict(separations, failed=["a"])
    assert text.startswith(build_verdict(separations))
    assert "a has the best AUC" in text
    assert "For a, cross-validation finished but a later analysis failed." in text


@pytest.mark.parametrize(
    ("shift", "expected"),
    [(-1.6, "Controls"), (1.6, "Patients")],
)
def test_verdict_names_degenerate_predictions(shift, expected):
    assert f"Nearly all subjects are assigned to one class ({expected}) by a." in build_verdict(
        {"a": 1}, shift=shift
    )


def test_format_p_value_does_not_round_across_alpha():
    assert [format_p_value(p) for p in (0.05, 0.0503, 0.317)] == [
        "p = 0.050",
        "p > 0.05",
        "p = 0.32",
    ]


def test_beats_chance_falls_back_to_ci():
    results = build_results({"a": 2, "b": 0})
    format_1 = Results(results.manifest, {"summary": results.summary})
    assert [format_1.beats_chance("d", name) for name in "ab"] == [True, False]


def format_both(results):
    """Return the verdict and the paper's Results."""
    return add_verdicts(results).verdicts["d"], format_results(derive_conclusions(results, "d"))


def get_outcome(results, a, b):
    pairs = results["comparisons"].set_index(["method_a", "method_b", "metric"])
    return pairs["outcome"][a, b, "auc"]


def test_conclusions_keep_a_tie_in_the_results():
    results = build_results({"a": 30, "b": 30, "c": 0})
    assert derive_conclusions(results, "d").best.tied == ["a", "b"]
    assert "a and b tied for the highest AUC" in format_both(results)[1]


def test_pair_ruled_out_by_the_best_set_has_that_outcome_everywhere():
    results = build_results(BORDERLINE)
    pair = results["comparisons"].query("method_a == 'a' and method_b == 'b' and metric == 'auc'")
    assert pair["p_adjusted"].item() > 0.05
    assert not results["best_set"].set_index("method")["could_be_best"]["b"]
    assert get_outcome(results, "a", "b") == "b ruled out"
    assert derive_conclusions(results, "d").competitors["b"] is Outcome.B_RULED_OUT
    for text, verb in zip(format_both(results), ("is", "was"), strict=True):
        assert f"b {verb} ruled out as the best" in text
        assert "not significantly different" not in text
    reconciled = reconcile_outcomes(results)
    assert all(table.equals(reconciled[name]) for name, table in results.tables.items())


def test_planned_pair_has_the_outcome_of_its_own_test_everywhere():
    separations = BORDERLINE | {"b": 1.2}
    unplanned, planned = (build_results(separations, study={"primary": p}) for p in (None, "ab"))
    assert get_outcome(unplanned, "a", "b") == "undecided"
    assert get_outcome(planned, "a", "b") == "better"
    assert not planned["best_set"].set_index("method")["could_be_best"]["b"]
    assert "rival" in set(unplanned["planning"]["question"]) - set(planned["planning"]["question"])
    for text in format_both(planned):
        assert "not significantly different" not in text
        assert "would take" not in text


def test_pooled_pair_has_one_outcome():
    results = build_results({"a": 1})
    rows = {"outcome": ["undecided", "better"], "ruled_out": ["b", ""], "primary": [False, True]}
    results = Results(results.manifest, {"pooled": pd.DataFrame(rows)})
    pooled = reconcile_outcomes(results)["pooled"]
    assert pooled["outcome"].tolist() == ["b ruled out", "better"]
    assert pooled["ruled_out"].tolist() == ["b", "b"]


def test_added_value_names_the_same_configuration_in_both_texts():
    results = build_results({"a": 2, "b": 1})
    rows = [
        KEY | {"method": method, "partial_r": partial_r, "p_adjusted": p, "adds": p < 0.05}
        for method, partial_r, p in (("a", 0.1, 0.4), ("b", 0.3, 0.01))
    ]
    table = pd.DataFrame(rows, columns=results.get_columns("added_value"))
    results = Results(results.manifest, {**results.tables, "added_value": table})
    for text in format_both(results):
        assert "(partial r 0.30 for b, p = 0.010, corrected for 2 comparisons)" in text
        assert "confounds-only" not in text


def test_verdict_names_the_methods_that_constant_regions_can_inflate():
    results = build_results({"a": 2, "b": 1})
    for record in results.manifest.configurations:
        record.masks_constant_regions = record.method == "a"
    assert "constant regions" not in " ".join(format_both(results))
    finding = Finding(kind="constant-regions", text="They go with the label.", in_verdict=True)
    results.manifest.datasets[0].findings = [finding]
    for text in format_both(results):
        assert "the label. In this study, the constant regions can raise the score of b." in text


def test_verdict_without_a_defined_metric_makes_no_claim():
    results = build_results({"a": 2})
    tables = {name: results[name] for name in ("predictions", "subjects")}
    results = Results(results.manifest, tables | {"summary": results.summary.assign(auc=np.nan)})
    assert add_verdicts(results).verdicts == {"d": ""}
