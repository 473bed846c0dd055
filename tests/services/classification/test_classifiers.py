import numpy as np
import pytest
from sklearn import ensemble, linear_model
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

from fcbench_services.classification import linear, newton, svm
from fcbench_services.classification.base import Classifier
from fcbench_services.classification.linear import ElasticNet, Lasso, Logistic, Ridge
from fcbench_services.classification.svm import SVM, MultiViewSVM
from fcbench_services.classification.trees import RandomForest
from fcbench_services.classification.views import FeatureBlock, Views
from fcbench_services.domain.diagnostics import collect_events
from fcbench_services.registry import find_builtin_stages

CLASSIFIERS = [
    cls for cls in find_builtin_stages() if issubclass(cls, Classifier) and not cls.info.libraries
]
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.permutation(np.repeat([0, 1], [40, 20]))
WIDE = RANDOM.normal(size=(60, 150)) + 2 * np.outer(LABELS, np.arange(150) < 4) + 0.5
TRAIN, TEST = slice(0, 45), slice(45, None)


def build_exact_logistic(C, **parameters):
    return linear_model.LogisticRegression(
        alpha=1 / C, solver="newton-cholesky", tol=1e-12, **parameters
    )


def compute_test_scores(classifier, features=WIDE):
    return classifier.fit(features[TRAIN], LABELS[TRAIN]).decision_function(features[TEST])


def build_views(blocks, rows):
    return Views(FeatureBlock(block[rows]) for block in blocks)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("features", [WIDE, WIDE[:, 2:7]], ids=["wide", "narrow"])
@pytest.mark.parametrize("C", [0.001, 1, 100])
class TestAgainstScikitLearn:
    @pytest.mark.parametrize("kernel", ["linear", "rbf"])
    def test_svm(self, C, features, class_weight, kernel):
        values = {"C": C, "kernel": kernel, "class_weight": class_weight}
        actual, expected = (compute_test_scores(cls(**values), features) for cls in (SVM, SVC))
        np.testing.assert_allclose(actual, expected, atol=1e-3)  # libsvm's tolerance.

    def test_logistic(self, C, features, class_weight):
        reference = build_exact_logistic(C, class_weight=class_weight)
        actual = compute_test_scores(Logistic(C=C, class_weight=class_weight), features)
        np.testing.assert_allclose(actual, compute_test_scores(reference, features), atol=1e-6)

    def test_ridge(self, C, features, class_weight):
        reference = linear_model.RidgeClassifier(alpha=1 / C, class_weight=class_weight)
        actual = compute_test_scores(Ridge(C=C, class_weight=class_weight), features)
        np.testing.assert_allclose(actual, compute_test_scores(reference, features), atol=1e-8)


@pytest.mark.parametrize("classifier", [Logistic, Ridge])
def test_primal_solver_matches_dual_solver(classifier, monkeypatch):
    exact = compute_test_scores(classifier(C=0.1, class_weight="balanced"))
    monkeypatch.setattr(linear, "MAX_GRAM_ROWS", 10)
    np.testing.assert_allclose(
        compute_test_scores(classifier(C=0.1, class_weight="balanced")), exact, atol=1e-3
    )


def simulate_correlated_cohort(n_features, rank):
    random = np.random.default_rng(1)
    features = random.normal(size=(400, rank)) @ random.normal(size=(rank, n_features)) / rank**0.5
    return features + 3, features[:, 0] + random.normal(size=400) > 0.7


@pytest.mark.parametrize("C", [0.001, 1, 100])
@pytest.mark.parametrize(
    ("n_features", "rank"), [(600, 2000), (250, 5), (150, 2000), (4, 4)], ids=str
)
def test_conjugate_gradients_match_scikit_learn(n_features, rank, C):
    features, labels = simulate_correlated_cohort(n_features, rank)
    assert len(labels) > newton.MAX_FACTORED_ROWS
    for model, reference in [
        (Logistic(C=C), build_exact_logistic(C)),
        (Ridge(C=C), linear_model.RidgeClassifier(alpha=1 / C)),
    ]:
        actual, expected = (
            estimator.set_params(class_weight="balanced")
            .fit(features, labels)
            .decision_function(features)
            for estimator in (model, reference)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_logistic_converges_on_badly_scaled_features():
    features, labels = simulate_correlated_cohort(4, 4)
    features *= [1e-2, 1, 1e3, 1e6]
    residuals = labels - Logistic().fit(features, labels).predict_proba(features)[:, 1]
    scaled = (features - features.mean(axis=0)) / features.std(axis=0)
    gradient = Logistic().fit(features, labels).coef_[0] / features.std(axis=0)
    np.testing.assert_allclose(residuals @ scaled, gradient, atol=1e-3)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize("max_gram_rows", [10, 100])
def test_row_subset_scores_match_copied_rows(classifier, max_gram_rows, monkeypatch):
    monkeypatch.setattr(linear, "MAX_GRAM_ROWS", max_gram_rows)
    block, (train, test) = FeatureBlock(WIDE), np.split(np.arange(60)[::-1], [45])
    fitted = classifier().fit(Views([block.take_rows(train)]), LABELS[train])
    expected = classifier().fit(WIDE[train], LABELS[train]).decision_function(WIDE[test])
    np.testing.assert_allclose(
        fitted.decision_function(Views([block.take_rows(test)])), expected, atol=1e-5
    )


@pytest.mark.parametrize("classifier", [SVM, MultiViewSVM])
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_blockwise_kernel_matches_full_kernel(classifier, kernel, monkeypatch):
    def fit_and_score():
        blocks = WIDE[:, :3], WIDE[:, 3:7]
        fitted = classifier(kernel=kernel).fit(build_views(blocks, TRAIN), LABELS[TRAIN])
        return fitted.decision_function(build_views(blocks, TEST))

    expected = fit_and_score()
    monkeypatch.setattr(svm, "LARGE_ARRAY_BYTES", 0)
    monkeypatch.setattr(svm, "BLOCK_ROWS", 7)
    np.testing.assert_allclose(fit_and_score(), expected, atol=1e-6)


@pytest.mark.parametrize(("model", "l1_ratio"), [(Lasso(), 1), (ElasticNet(l1_ratio=0.3), 0.3)])
def test_sparse_weights_satisfy_optimality_conditions(model, l1_ratio):
    residuals = 2 * LABELS - 1 - model.fit(WIDE, LABELS).decision_function(WIDE)
    [weights] = model.coef_
    gradient = WIDE.T @ residuals / 60 - model.alpha * (1 - l1_ratio) * weights
    active, bound = weights != 0, model.alpha * l1_ratio
    np.testing.assert_allclose(gradient[active], bound * np.sign(weights[active]), atol=1e-3)
    assert np.abs(gradient[~active]).max() <= bound + 1e-3


def test_random_forest_matches_scikit_learn():
    reference = ensemble.RandomForestClassifier(20, random_state=3).fit(WIDE[TRAIN], LABELS[TRAIN])
    expected = reference.predict_proba(WIDE[TEST])[:, 1] - 0.5
    np.testing.assert_allclose(compute_test_scores(RandomForest(n_trees=20, seed=3)), expected)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize(("view_weight", "view_weights"), [(None, [1, 1, 1]), (0.6, [3, 1, 1])])
def test_multi_view_kernel_is_weighted_sum(kernel, view_weight, view_weights):
    blocks = [WIDE[:, :10], 100 * WIDE[:, 10:50], WIDE[:, 50:]]
    combined = 0
    for weight, block in zip(view_weights, blocks, strict=True):
        gamma = 1 / (block.shape[1] * block[TRAIN].var())
        view_kernel = pairwise_kernels(block, block[TRAIN], kernel, filter_params=True, gamma=gamma)
        combined = (
            combined
            + weight / sum(view_weights) * view_kernel / view_kernel[TRAIN].diagonal().mean()
        )
    model = MultiViewSVM(kernel=kernel, view_weight=view_weight)
    model.fit(build_views(blocks, TRAIN), LABELS[TRAIN])
    expected = compute_test_scores(SVC(kernel="precomputed"), combined)
    np.testing.assert_allclose(
        model.decision_function(build_views(blocks, TEST)), expected, atol=1e-6
    )


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_classifier_accepts_string_labels_and_rejects_one_class(classifier):
    names = np.array(["control", "patient"])[LABELS]
    assert cross_val_score(classifier(), WIDE[:, :10], names, cv=2).mean() > 0.85
    with pytest.raises(ValueError, match="two classes"):
        classifier().fit(WIDE, np.ones(60))


@pytest.mark.parametrize("C", [1e4, 1e9, 1e15])
def test_logistic_with_large_c_matches_unpenalized_fit(C):
    random = np.random.default_rng(0)
    X = 300 + 80 * random.normal(size=(150, 2))
    y = (X[:, 0] - X[:, 1] + 150 * random.normal(size=150) > 0).astype(int)
    expected = build_exact_logistic(1e15).fit(X, y)
    actual = Logistic(C=C).fit(X, y).decision_function(X)
    np.testing.assert_allclose(actual, expected.decision_function(X), atol=1e-5)


@pytest.mark.parametrize("machine", [svm.SVM, svm.SVR])
def test_support_vector_machine_stops_and_counts_unconverged_fit(machine, monkeypatch):
    monkeypatch.setattr(svm, "MAX_ITERATIONS", 1000)
    with collect_events() as events:
        machine(C=2.0**62).fit(np.arange(6.0)[:, None], [0, 1, 0, 1, 1, 0])
    assert events == {"unconverged_classifiers": 1}
