from copy import deepcopy

import numpy as np
import pytest
from himalaya.kernel_ridge import KernelRidge
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import RidgeClassifier

from fcbench_services.classification import linear
from fcbench_services.classification.multi_kernel import (
    MultiKernelRidge,
    MultiKernelRidgeRegression,
)
from fcbench_services.classification.views import FeatureBlock, Views

RANDOM = np.random.default_rng(0)
# Two views of two atlases.
TABLES = [RANDOM.normal(size=(40, count)) for count in (10, 30, 10, 30)]
TARGET = 50 + 9 * (TABLES[0][:, 0] + TABLES[3][:, 0] + RANDOM.normal(size=40))
TRAIN, TEST = slice(30), slice(30, None)
WEIGHTS = {"view_weight": 0.25, "atlas_weights": (3, 1), "first_views": 2, "C": 0.05}
# The view's weight × the atlas's × 40 / the number of features.
SCALES = [0.25 * 0.75 * 4, 0.25 * 0.25 * 4 / 3, 0.75 * 0.75 * 4, 0.75 * 0.25 * 4 / 3]


def build_views(rows):
    return Views(FeatureBlock(table[rows]) for table in TABLES)


@pytest.fixture(params=["dual", "primal"])
def solver(request, monkeypatch):
    if request.param == "primal":
        monkeypatch.setattr(linear, "MAX_GRAM_ROWS", 0)


@pytest.mark.usefixtures("solver")
def test_regression_matches_himalaya():
    kernel = sum(scale * table @ table.T for scale, table in zip(SCALES, TABLES, strict=True))
    reference = KernelRidge(alpha=20, kernel="precomputed", fit_intercept=True)
    expected = reference.fit(kernel[TRAIN, TRAIN], TARGET[TRAIN]).predict(kernel[TEST, TRAIN])
    model = MultiKernelRidgeRegression(**WEIGHTS).fit(build_views(TRAIN), TARGET[TRAIN])
    assert_allclose(model.predict(build_views(TEST)), expected)
    assert_allclose(deepcopy(model).predict(build_views(TEST)), expected)
    assert_allclose(np.hstack(TABLES)[TEST] @ model.coef_ + model.intercept_, expected)


@pytest.mark.usefixtures("solver")
@pytest.mark.parametrize(("cutoffs", "class_weight"), [([55], "balanced"), ([45, 55], None)])
def test_classifier_matches_ridge_on_scaled_features(cutoffs, class_weight):
    labels = np.digitize(TARGET, cutoffs)
    scaled = np.hstack([scale**0.5 * table for scale, table in zip(SCALES, TABLES, strict=True)])
    reference = RidgeClassifier(20, class_weight=class_weight).fit(scaled[TRAIN], labels[TRAIN])
    model = MultiKernelRidge(**WEIGHTS, class_weight=class_weight)
    actual = model.fit(build_views(TRAIN), labels[TRAIN]).decision_function(build_views(TEST))
    assert_allclose(actual, reference.decision_function(scaled[TEST]), atol=1e-7)


@pytest.mark.parametrize("decay", [0, 1, 8], ids=["flat", "decaying", "nearly singular"])
def test_large_cohort_matches_ridge_for_any_order_of_the_grid(decay):
    random = np.random.default_rng(0)
    table = 0.1 + random.normal(size=(320, 2000)) / np.arange(1, 2001) ** (decay / 2)
    train, test = (Views([FeatureBlock(rows)]) for rows in np.split(table, [300]))
    for labels in (table[:300, 0] > 0.5, np.digitize(table[:300, 1], [0.1, 0.15])):
        for C in (1e-3, 100, 1e-9, 1):
            model = MultiKernelRidge(C=C, class_weight="balanced")
            actual = model.fit(train, labels).decision_function(test)
            assert_array_equal(actual, model.fit(Views(train), labels).decision_function(test))
            reference = linear.Ridge(C=C, class_weight="balanced").fit(train, labels)
            assert_allclose(actual, reference.decision_function(test), atol=1e-8)


def test_score_permutations_matches_separate_fits():
    model, train, test = MultiKernelRidgeRegression(**WEIGHTS), *map(build_views, (TRAIN, TEST))
    targets = np.array([TARGET[TRAIN], TARGET[TRAIN][::-1]])
    expected = [model.fit(train, target).predict(test) for target in targets]
    assert_allclose(model.score_permutations(train, targets, test), expected)


def test_fit_on_shared_views_does_not_depend_on_earlier_weights():
    train, test = build_views(TRAIN), build_views(TEST)
    train.cholesky_factors = {}
    for view_weight in (1, 0.25, 0, 0.25):
        model = MultiKernelRidgeRegression(**WEIGHTS | {"view_weight": view_weight})
        expected = model.fit(build_views(TRAIN), TARGET[TRAIN]).predict(build_views(TEST))
        assert_allclose(model.fit(train, TARGET[TRAIN]).predict(test), expected)


@pytest.mark.parametrize("atlas_weights", [(0, 0), (1, 2, 3)])
def test_fit_rejects_invalid_atlas_weights(atlas_weights):
    model = MultiKernelRidgeRegression(atlas_weights=atlas_weights)
    with pytest.raises(ValueError, match="one weight per atlas"):
        model.fit(build_views(TRAIN), TARGET[TRAIN])
