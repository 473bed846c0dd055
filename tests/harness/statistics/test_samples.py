import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from fcbench.statistics.ranking import estimate_jointly
from fcbench.statistics.samples import build_site_table, summarise_sample
from tests.harness.statistics.factories import (
    COLUMNS,
    HELD_OUT_PROTOCOL,
    METRICS,
    PROTOCOL,
    compute_metrics,
    draw_scores,
    make_prediction_table,
    make_samples,
    make_subject_table,
)

LABELS = np.arange(200) % 2


def summarise_scores(scores, labels=LABELS, groups=None, folds=None, protocol=PROTOCOL):
    predictions = make_prediction_table(labels, scores, folds=folds)
    [sample] = make_samples(predictions, make_subject_table(labels, groups=groups))
    return pd.Series(summarise_sample(sample, protocol))


def get_interval_width(row, metric):
    return row[f"{metric}_high"] - row[f"{metric}_low"]


def test_summary_averages_over_repeats():
    scores = draw_scores(LABELS, 1, 0, repeats=3)
    row = summarise_scores(scores)
    for metric, values in compute_metrics(LABELS, scores, np.arange(200) % 5).items():
        assert row[f"{metric}_low"] < row[metric] < row[f"{metric}_high"]
        assert row[metric] == pytest.approx(values.mean())


def test_test_set_intervals_match_wilson_and_delong():
    scores = draw_scores(LABELS, 0.5, 0)[0]
    row = summarise_scores(scores, folds=0, protocol=HELD_OUT_PROTOCOL)
    wilson = binomtest(np.sum((scores > 0) == LABELS), 200).proportion_ci(method="wilson")
    assert (row["accuracy_low"], row["accuracy_high"]) == pytest.approx(wilson, abs=1e-3)
    wins = scores[LABELS == 1, None] > scores[LABELS == 0]
    delong = np.sqrt((wins.mean(axis=0).var(ddof=1) + wins.mean(axis=1).var(ddof=1)) / 100)
    assert get_interval_width(row, "auc") == pytest.approx(2 * 1.96 * delong, rel=0.05)


def test_cross_validation_widens_interval():
    scores = draw_scores(LABELS, 1, 0)
    test_set = summarise_scores(scores, protocol=HELD_OUT_PROTOCOL)
    assert get_interval_width(summarise_scores(scores), "auc") > 1.4 * get_interval_width(
        test_set, "auc"
    )


def test_interval_ignores_repeats_and_duplicates():
    scores = draw_scores(LABELS, 1, 0)
    once, repeated = summarise_scores(scores), summarise_scores(np.tile(scores, (10, 1)))
    twice = summarise_scores(np.tile(scores, 2), np.tile(LABELS, 2), groups=np.arange(400) % 200)
    for metric in METRICS:
        assert get_interval_width(repeated, metric) == pytest.approx(
            get_interval_width(once, metric)
        )
        assert get_interval_width(twice, metric) == pytest.approx(get_interval_width(once, metric))


def test_interval_is_nonempty_for_perfect_score():
    row = summarise_scores(LABELS - 0.5)
    for metric in METRICS:
        assert 0.9 < row[f"{metric}_low"] < 0.995 < row[metric] == row[f"{metric}_high"] == 1


def test_ppv_is_averaged_over_the_repeats_that_define_it():
    assert summarise_scores([LABELS - 0.5, -np.ones(200)])["ppv"] == 1
    assert summarise_scores(-np.ones(200))[["ppv", "ppv_low", "ppv_high"]].isna().all()


def test_summary_is_independent_of_other_configurations_and_row_order():
    first, second = (
        make_prediction_table(LABELS, draw_scores(LABELS, 1, k, 2), method=str(k)) for k in (0, 1)
    )
    mixed = pd.concat([second, first]).sample(frac=1, random_state=0).astype({"method": "category"})
    samples = make_samples(mixed, make_subject_table(LABELS)[::-1])
    combined = pd.DataFrame(summarise_sample(sample, PROTOCOL) for sample in samples).set_index(
        "method"
    )
    single = pd.DataFrame(
        [summarise_sample(*make_samples(first, make_subject_table(LABELS)), PROTOCOL)]
    ).set_index("method")
    assert combined.loc["0"].equals(single.loc["0"])


def test_site_table_scores_sites_separately():
    sites, scores = np.array(["a"] * 120 + ["b"] * 79 + ["c"]), draw_scores(LABELS, 1, 0)[0]
    predictions = make_prediction_table(
        LABELS, scores, folds=np.unique(sites, return_inverse=True)[1]
    )
    table = build_site_table(
        make_samples(predictions, make_subject_table(LABELS, sites)), PROTOCOL
    ).set_index("site")
    assert table[["n", "n_positive"]].to_numpy().tolist() == [[120, 60], [79, 39], [1, 1]]
    assert table.loc["a", "auc"] == pytest.approx(roc_auc_score(LABELS[:120], scores[:120]))
    assert table.loc["c", ["auc", "accuracy_low"]].isna().all()
    assert {"site", *table} == set(COLUMNS["sites"])
    assert build_site_table(make_samples(predictions, make_subject_table(LABELS)), PROTOCOL).empty


def draw_repeated_sample(repeat_std, separation=1):
    """Draw ten repeats on one partition, whose scores differ by noise of `repeat_std`."""
    scores = draw_scores(LABELS, separation, 0) + repeat_std * draw_scores(LABELS, 0, 1, repeats=10)
    [sample] = make_samples(make_prediction_table(LABELS, scores), make_subject_table(LABELS))
    return sample


def compute_variance_factor(sample, protocol=PROTOCOL):
    return (
        sample.estimate_metrics(protocol)["auc"].variance
        / sample.uncorrected_metrics["auc"].variance
    )


def test_overlap_factor_grows_with_repeat_variance():
    assert (
        1
        < compute_variance_factor(draw_repeated_sample(0.05))
        < 1.3
        < compute_variance_factor(draw_repeated_sample(0.25))
        < 2
        < compute_variance_factor(draw_repeated_sample(2))
    )


def test_overlap_factor_is_fixed_without_random_repeats():
    assert compute_variance_factor(draw_repeated_sample(0)) == pytest.approx(2 * 5 / 4)
    for scheme, expected in {"file": 2.5, "leave-site-out": 2, "cross-dataset": 1}.items():
        protocol = PROTOCOL.model_copy(update={"scheme": scheme})
        assert compute_variance_factor(draw_repeated_sample(0.05), protocol) == pytest.approx(
            expected, abs=0.01
        )


def test_cross_validated_interval_below_chance_includes_chance():
    scores = draw_scores(LABELS, -0.7, 0)
    assert summarise_scores(scores, protocol=HELD_OUT_PROTOCOL)["auc_high"] < 0.45
    assert summarise_scores(scores)["auc_high"] > 0.5


def test_difference_error_excludes_shared_variance():
    first, second = draw_repeated_sample(0.5), draw_repeated_sample(0.5, separation=1.1)
    joint = estimate_jointly([first, first, second], PROTOCOL)["auc"]
    assert joint.covariance[0, 0] == pytest.approx(first.estimate_metrics(PROTOCOL)["auc"].variance)
    assert joint.difference_errors[0, 1] == pytest.approx(np.sqrt(2) / 200)
    assert joint.difference_errors[0, 2] < np.sqrt(joint.covariance[0, 0]) / 3
    np.testing.assert_allclose(np.cov(joint.draw_errors()), joint.covariance, rtol=0.1)
