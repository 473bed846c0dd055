from math import comb

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from fcbench import InputError
from fcbench.results.manifest import dump_task, load_task
from fcbench.statistics.samples import get_interval_columns
from fcbench.tasks.multiclass import MulticlassTask
from fcbench.tasks.predictions import NATIVE, Threshold

TASK = MulticlassTask(("Control", "ADHD", "ASD"))


def draw_data(seed, subject_count):
    target = np.searchsorted([0.6, 0.85], np.arange(subject_count) / subject_count, side="right")
    return np.random.default_rng(seed).normal(size=(subject_count, 20)) + 1.5 * np.eye(20)[
        target
    ], target


FEATURES, TARGET = draw_data(0, 200)
FOLDS = np.arange(200) % 5
MODEL = RidgeClassifier(alpha=1e4).fit(FEATURES, TARGET)
SCORES = RidgeClassifier().fit(FEATURES, TARGET).decision_function(FEATURES).T


def compute_sklearn_metrics(target, scores):
    predicted, names = scores.argmax(axis=0), TASK.class_names
    recalls = sk.recall_score(target, predicted, average=None)

    def compute_pairwise_auc(a, b):
        is_included = np.isin(target, [a, b])
        return sk.roc_auc_score(target[is_included] == a, (scores[a] - scores[b])[is_included])

    return {
        "accuracy": sk.accuracy_score(target, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(target, predicted),
        "auc": sk.roc_auc_score(np.eye(3)[target], scores.T),
        **{f"recall_{name}": recall for name, recall in zip(names, recalls, strict=True)},
        **{
            f"auc_{names[a]}_vs_{names[b]}": compute_pairwise_auc(a, b)
            for a, b in [(0, 1), (0, 2), (1, 2)]
        },
    }


def test_metrics_equal_scikit_learns_overall_and_in_each_fold():
    predictions = TASK.fit_rule(TARGET).apply(SCORES)
    overall = TASK.compute_metrics(TARGET, predictions, 0)
    assert np.isnan(overall.pop("brier"))
    assert overall == pytest.approx(compute_sklearn_metrics(TARGET, SCORES))
    expected = pd.DataFrame(
        compute_sklearn_metrics(TARGET[k == FOLDS], SCORES[:, k == FOLDS]) for k in range(5)
    )
    arrays = TARGET[None], predictions.take(None), FOLDS[None]
    pd.testing.assert_frame_equal(
        pd.DataFrame(TASK.compute_fold_metrics(*arrays))[expected.columns], expected
    )
    actual = TASK.estimate_metrics(*arrays, np.arange(200))
    for name in expected.filter(like="auc"):
        assert actual[name].value == pytest.approx(expected[name].mean())
    assert TASK.compute_tuning_score(TARGET, SCORES, FOLDS) == pytest.approx(expected["auc"].mean())


def test_probabilities_equal_scikit_learns_sigmoid_calibration():
    scores = MODEL.decision_function(FEATURES).T
    actual = TASK.fit_rule(TARGET, (scores, np.zeros(200))).apply(scores).probability
    reference = CalibratedClassifierCV(FrozenEstimator(MODEL)).fit(FEATURES, TARGET)
    np.testing.assert_allclose(actual.T, reference.predict_proba(FEATURES), atol=1e-3)


def test_balanced_threshold_recovers_small_classes_under_strong_penalty():
    split = PredefinedSplit(FOLDS)
    inner = cross_val_predict(MODEL, FEATURES, TARGET, cv=split, method="decision_function").T
    features, target = draw_data(1, 4000)

    def compute_recalls(threshold):
        rule = TASK.fit_rule(TARGET, (inner, FOLDS), threshold)
        predicted = rule.apply(MODEL.decision_function(features).T).predicted
        return sk.recall_score(target, predicted, average=None)

    assert compute_recalls(NATIVE).tolist() == [1, 0, 0]
    assert compute_recalls(None).min() > 0.6


def test_predictions_and_task_round_trip():
    predictions = TASK.fit_rule(TARGET, (SCORES, FOLDS)).apply(SCORES)
    table = pd.DataFrame(TASK.to_columns(predictions))
    np.testing.assert_equal(TASK.from_columns(table), predictions)
    np.testing.assert_array_equal(table["probability_ADHD"], predictions.probability[1])
    assert load_task(dump_task(TASK)) == TASK


def test_resolve_threshold_rejects_specificity():
    with pytest.raises(InputError, match=r"specificity 0\.9 needs two classes"):
        TASK.resolve_threshold(Threshold("specificity", 0.9))


@pytest.mark.parametrize(
    "names",
    [
        ("Control", "MDD_high", "MDD"),
        ("Control", "MDD", "MDD_low", "MDD_low_class2"),
        ("Control", "mdd", "MDD"),
        ("Control", "a_vs_b", "a", "b_vs_c", "c"),
    ],
)
def test_columns_are_distinct_for_distinct_classes(names):
    task, class_count = MulticlassTask(names), len(names)
    columns = [*get_interval_columns(*task.metrics), *task.prediction_columns]
    expected_count = 3 * (4 + class_count + comb(class_count, 2)) + 1 + 2 * class_count
    assert len({column.casefold() for column in columns}) == expected_count
    assert task.recall_metrics[0] == "recall_Control"
    target = np.arange(4 * class_count) % class_count
    predictions = task.fit_rule(target).apply(
        task.compute_ideal_scores(np.where(target == 1, 0, target))
    )
    metrics = task.compute_metrics(target, predictions, 0)
    assert [metrics[name] for name in task.recall_metrics] == [
        code != 1 for code in range(class_count)
    ]


def test_columns_are_renamed_only_on_collision_in_new_results():
    names = ("risk_high", "MDD_high", "MDD")
    released_columns = tuple(f"recall_{name}" for name in names)
    assert (
        load_task({"kind": "multiclass", "class_names": names}).recall_metrics == released_columns
    )
    assert MulticlassTask(names).recall_metrics == (
        "recall_risk_high",
        "recall_MDD_high_class1",
        "recall_MDD",
    )
