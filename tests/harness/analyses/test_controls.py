from dataclasses import replace

import numpy as np
import pytest

from fcbench import InputError, simulate_cohort
from fcbench.analyses.controls import build_permutation_evaluations
from fcbench.analyses.cost import estimate_cost

SHAPE = {"n_people": 40, "n_regions": 10, "n_frames": 200}


def make_dataset(name, cohort, **keys):
    return {"name": name, "series": cohort.series, "labels": cohort.labels, "positive": 1, **keys}


def test_permutations_distinguish_effect_from_null(evaluate_study):
    simulated = {"simulate": SHAPE | {"static_effect": 0}}
    results = evaluate_study(["fourier-2d2pca", "pearson"], simulated, permutations=99)
    table = results["permutations"].query("metric == 'auc'").set_index("method")
    assert table.loc["fourier-2d2pca", "p_value"] == 0.01
    assert table.loc["pearson", "p_value"] > 0.05
    assert table["null_mean"].between(0.45, 0.55).all()
    first_repeat = results["folds"].query("repeat == 0").groupby("method")["auc"].mean()
    assert table["observed"].to_dict() == pytest.approx(first_repeat.to_dict())


def test_permutation_scores_do_not_depend_on_batch(open_study_session):
    methods = ["fourier-2d2pca", "uffm-m2svc", {"method": "stack", "members": ["lofc", "tangent"]}]
    with open_study_session(methods) as session, session.open_evaluator(":memory:") as evaluator:
        [batch] = build_permutation_evaluations(session.plans[0].evaluation, 3)
        last = replace(batch, permuted_targets=batch.permuted_targets[-1:])
        fold_results = {(t, c): results for t, c, results in evaluator.evaluate([batch, last])}
    for configuration in batch.configurations:
        for batched, single in zip(
            fold_results[batch, configuration], fold_results[last, configuration], strict=True
        ):
            np.testing.assert_array_equal(
                batched.predictions.score[-1], single.predictions.score[0]
            )
            assert not np.allclose(batched.predictions.score[0], single.predictions.score[0])


def test_surrogates_rerun_dynamic_methods_only(evaluate_study):
    simulated = {"simulate": SHAPE | {"static_effect": 0}}
    table = evaluate_study(["central-moments", "pearson"], simulated, surrogates=9)["surrogates"]
    row = table.query("metric == 'auc'").squeeze()
    assert (row["method"], row["surrogates"], row["p_value"]) == ("central-moments", 9, 0.1)
    assert row["observed"] > 0.9 > 0.75 > row["null_mean"]


def test_learning_curve_ends_at_main_result(evaluate_study):
    cv = {"folds": 4, "repeats": 3, "learning_curve": [1, 0.2]}
    results = evaluate_study(["pearson"], {"simulate": SHAPE}, cv=cv)
    curve = results["learning_curves"]
    assert list(curve["n_train"]) == [6, 30]
    assert curve["auc"].iloc[0] < curve["auc"].iloc[1] == results.summary["auc"].item()


def test_groups_table_compares_named_features(evaluate_study):
    simulated = {"simulate": SHAPE | {"dwell": (20, 60)}}
    results = evaluate_study(["high-order-graph", "pearson"], simulated)
    groups = results["groups"].set_index("feature")
    assert (len(groups), set(groups["method"])) == (8, {"high-order-graph"})
    assert (
        groups.loc["transition_time", "mean_positive"]
        > groups.loc["transition_time", "mean_negative"]
    )
    assert (groups["p_fdr"] >= groups["p_value"]).all()
    assert [171, 171] in list(results["descriptives"]["shape"])


def test_leave_site_out_gives_row_per_site(evaluate_study):
    simulated = {"simulate": SHAPE | {"n_sites": 4, "static_effect": 0.3}}
    results = evaluate_study(
        ["pearson"], simulated, cv={"scheme": "leave-site-out"}, adjust="combat"
    )
    assert list(results["sites"]["n"]) == [10] * 4
    assert results["sites"]["auc"].min() > 0.8
    assert results["events"].query("event == 'people_from_unseen_sites'")["count"].item() > 0


def test_cross_dataset_trains_on_one_and_tests_on_the_other(evaluate_study):
    cohort = simulate_cohort(**SHAPE | {"n_people": 60, "static_effect": 0.3})
    big = make_dataset("big", cohort, series=cohort.series[:40], labels=cohort.labels[:40])
    opposite = make_dataset(
        "small", cohort, series=cohort.series[40:], labels=1 - cohort.labels[40:]
    )
    summary = evaluate_study(
        ["pearson"], datasets=[big, opposite], cv={"scheme": "cross-dataset"}
    ).summary
    assert summary.set_index("dataset")["n"].to_dict() == {"big → small": 20, "small → big": 40}
    assert summary["auc"].max() < 0.1


def test_cross_dataset_describes_only_test_subjects(evaluate_study):
    cohort = simulate_cohort(**SHAPE, target="regression")
    datasets = [
        {"name": "young", "series": cohort.series[:24], "targets": cohort.target[:24]},
        {"name": "old", "series": cohort.series[24:], "targets": cohort.target[24:] + 100},
    ]
    cv = {"scheme": "cross-dataset", "train": "young"}
    results = evaluate_study(["pearson", "high-order-graph"], datasets=datasets, cv=cv)
    assert results.summary.set_index("status")["n"].to_dict() == {"ok": 16, "skipped": 16}
    assert "recognising the site" not in results.verdicts["young → old"]


def test_cross_dataset_excludes_test_subjects_from_training(evaluate_study):
    cohort = simulate_cohort(**SHAPE)
    noise = np.random.default_rng(0).normal(scale=0.3, size=(20, 190, 10))
    rescans = [
        series[10:] + subject_noise
        for series, subject_noise in zip(cohort.series, noise, strict=False)
    ]
    ids = [f"p{number}" for number in range(40)]
    datasets = [
        make_dataset("all", cohort, ids=ids),
        make_dataset("again", cohort, series=rescans, labels=cohort.labels[:20], ids=ids[:20]),
    ]
    results = evaluate_study(
        ["pearson"], datasets=datasets, cv={"scheme": "cross-dataset", "train": "all"}
    )
    assert list(results["subjects"].query("not included")["reason"]) == ["is also in again"] * 20


def test_estimate_cost_counts_fits(open_study_session):
    with open_study_session(["pearson", "central-moments"], permutations=10) as session:
        fits = [line.fit_count for line in estimate_cost(session).analyses]
    per_fold = 4 * (3 + 1) + 1
    assert fits == [2 * 3 * per_fold, 10 * 3 * per_fold]


def test_estimate_cost_rejects_oversized_job_with_hint(open_study_session, monkeypatch):
    monkeypatch.setattr("fcbench.evaluation.evaluator.get_available_memory", lambda: 8e9)
    simulated = {"simulate": {"n_people": 20, "n_regions": 400}}
    with (
        open_study_session(["dynamic-hofc"], simulated, services=[]) as session,
        pytest.raises(InputError, match=r"dynamic-hofc would need about .* fewer"),
    ):
        estimate_cost(session)
