"""The base classes of classifiers and regressors."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, logsumexp
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from fcbench_services.classification.views import FeatureBlock, Views
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.people import Kind
from fcbench_services.domain.stages import Role, Trait
from fcbench_services.domain.targets import Target, validate_subject_values
from fcbench_services.stage import Stage, parameter, stage

PREDICTOR_TRAITS = (Trait.LEARNS, Trait.READS_LABELS)
LINEAR_TRAITS = (*PREDICTOR_TRAITS, Trait.MASKS_CONSTANT_REGIONS)
GRAM_TRAITS = (*LINEAR_TRAITS, Trait.USES_DEVICE)


class Predictor(Stage):
    """Scores subjects, from an array or from `Views`.

    It solves one problem for regression or two classes, and otherwise one for each class.

    Attributes
    ----------
    n_features_in_ : int
        Number of features seen in `fit`, over all views.
    """

    role = Role.CLASSIFIER
    takes = Kind.FEATURES
    gives = Kind.SCORES

    def _encode_targets(self, y: Target) -> tuple[FloatArray, FloatArray]:
        """Return the targets and the sample weights, each of shape (n_problems, n_subjects)."""
        raise NotImplementedError

    def _fit(self, train: Views, targets: FloatArray, weights: FloatArray) -> None:
        raise NotImplementedError

    def _score(self, views: Views) -> FloatArray:
        """Return scores of shape (n_problems, n_subjects)."""
        raise NotImplementedError

    def _detach_training_data(self) -> None:
        """Drop all references to the training arrays, which the caller may modify."""

    def fit(self, X: Views | ArrayLike, y: ArrayLike) -> Self:
        """Fit the predictor to the training subjects.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features), or the output of a `ViewUnion`
        y : array-like of shape (n_subjects,)
            For a classifier, strings, booleans or integers. For a regressor, numbers.

        Returns
        -------
        self
        """
        self.check_parameters()
        train = self._validate_input(X, fitting=True)
        target = y if isinstance(X, Views) else column_or_1d(y, warn=True)
        target = validate_subject_values(target, "y", train.n_subjects)
        self._fit(train, *self._encode_targets(target))
        if not isinstance(X, Views):
            self._detach_training_data()
        return self

    def compute_scores(self, X: Views | ArrayLike) -> FloatArray:
        """Score each subject, as the classification service does.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features), or the output of a `ViewUnion`

        Returns
        -------
        ndarray of shape (n_subjects,), or (n_classes, n_subjects) for three classes or more
            A classifier's decision function, or a regressor's prediction.
        """
        scores = self._score(self._validate_input(X, fitting=False))
        return scores[0] if len(scores) == 1 else scores

    def get_importances(self) -> FloatArray | None:
        """Return the importance of each feature, for a predictor with `Trait.TRACES`.

        Returns
        -------
        ndarray of shape (n_features,), or None if the predictor has none
            The views are concatenated. A predictor that takes series gives a value for each edge.
        """
        return getattr(self, "feature_importances_", None)

    def _validate_input(self, X: Views | ArrayLike, *, fitting: bool) -> Views:
        """Convert `X` to `Views`. Those skip scikit-learn's checks, which slow small fits."""
        if not fitting and not hasattr(self, "n_features_in_"):
            check_is_fitted(self)
        if not isinstance(X, Views):
            return Views([FeatureBlock(validate_data(self, X, reset=fitting, dtype=np.float64))])
        if fitting:
            self.info.check_layout(X.directed, X.bands)
            self.n_features_in_ = X.n_features
        elif X.n_features != self.n_features_in_ and self.takes is not Kind.SERIES:
            raise ValueError(f"expected {self.n_features_in_} features; got {X.n_features}")
        return X


class Regressor(RegressorMixin, Predictor):
    """Predicts a continuous target. Its score is the prediction."""

    def _encode_targets(self, y: Target) -> tuple[FloatArray, FloatArray]:
        if y.dtype.kind not in "biuf":
            raise ValueError(f"{self.info.name} is a regressor, so y must not be text")
        return y.astype(np.float64)[None], np.ones((1, len(y)))

    def predict(self, X: Views | ArrayLike) -> FloatArray:
        """Predict each subject's target.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features), or the output of a `ViewUnion`

        Returns
        -------
        ndarray of shape (n_subjects,)
            In the target's units.
        """
        return self.compute_scores(X)


@stage(prose="{class_weight}Classes were weighted inversely to their sizes.")
class Classifier(ClassifierMixin, Predictor):
    """Fits labels of ±1: one problem for two classes, and one-vs-rest problems for more.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. Of two, a score above 0 means the second.
    """

    class_weight: str | None = parameter(
        "`balanced` gives a class the same total weight as the rest",
        default=None,
        choices=("balanced",),
    )

    def _convert_to_probabilities(self, scores: FloatArray) -> FloatArray:
        probabilities: FloatArray = expit(scores)
        return probabilities

    def _encode_targets(self, y: Target) -> tuple[FloatArray, FloatArray]:
        if y.dtype.kind == "f":
            check_classification_targets(y)
        self.classes_ = classes = np.unique(y)
        if len(classes) < 2:
            raise ValueError("expected two classes among the training rows; got 1 class")
        class_masks = y == (classes if len(classes) > 2 else classes[1:])[:, None]
        weights = np.ones(class_masks.shape)
        if self.class_weight:
            class_sizes = class_masks.sum(axis=1, keepdims=True)
            weights = len(y) / (2 * np.where(class_masks, class_sizes, len(y) - class_sizes))
        return 2.0 * class_masks - 1, weights

    def decision_function(self, X: Views | ArrayLike) -> FloatArray:
        """Score each subject.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features), or the output of a `ViewUnion`

        Returns
        -------
        ndarray of shape (n_subjects,), or (n_subjects, n_classes) for three classes or more
            Of two classes, above 0 means `classes_[1]`. Of more, each is scored against the rest.
        """
        return self.compute_scores(X).T

    def predict(self, X: Views | ArrayLike) -> Any:
        """Predict each subject's class from their scores.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features), or the output of a `ViewUnion`

        Returns
        -------
        ndarray of shape (n_subjects,)
        """
        scores = self.compute_scores(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(0)]

    def predict_proba(self, X: Views | ArrayLike) -> FloatArray:
        """Convert the scores to values from 0 to 1, which sum to 1 over the classes.

        `Logistic` gives its model's probabilities, and `RandomForest` its trees' mean vote. The
        others give the logistic function of the score, which is **not calibrated**: it only ranks
        subjects. A study calibrates from its inner folds; elsewhere, use `CalibratedClassifierCV`.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features), or the output of a `ViewUnion`

        Returns
        -------
        ndarray of shape (n_subjects, n_classes)
            A column for each of `classes_`.
        """
        probabilities = self._convert_to_probabilities(self.decision_function(X))
        if probabilities.ndim == 1:
            return np.column_stack([1 - probabilities, probabilities])
        probabilities[~probabilities.any(axis=1)] = 1  # All zeros become uniform.
        normalized: FloatArray = probabilities / probabilities.sum(axis=1, keepdims=True)
        return normalized


def decode_class_targets(targets: FloatArray, weights: FloatArray) -> tuple[IntArray, FloatArray]:
    """Convert one-vs-rest targets and weights to a class code and a weight for each subject."""
    if len(targets) == 1:
        return (targets[0] > 0).astype(np.int64), weights[0]
    codes = targets.argmax(axis=0)
    sample_weights = weights[codes, np.arange(len(codes))]
    return codes, sample_weights / sample_weights.mean()


def compute_one_vs_rest_scores(logits: FloatArray) -> FloatArray:
    """Convert softmax `logits`, of shape (n_classes, n_subjects), to each class's log-odds."""
    if len(logits) == 1:
        return logits
    other_logits = [np.delete(logits, code, axis=0) for code in range(len(logits))]
    scores: FloatArray = logits - logsumexp(other_logits, axis=1)
    return scores[1:] if len(scores) == 2 else scores
