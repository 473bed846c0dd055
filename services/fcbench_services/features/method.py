"""The base class of feature methods, which prepare each subject once and fit once per split."""

from collections.abc import Callable, Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from fcbench_services.domain.arrays import FloatArray, IntArray, compute_observed_mean, fill_missing
from fcbench_services.domain.attributions import Attribution, FeatureSources
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.stages import Role, Trait
from fcbench_services.domain.targets import Target, encode_target
from fcbench_services.features.prepared import Prepared as Prepared
from fcbench_services.features.prepared import PreparedChanges, SessionPair
from fcbench_services.stage import Transformer

Subjects = Iterable[Person | ArrayLike]


class FeatureMethod[T](Transformer):
    """Base class of methods that turn each subject's connectivity into a row of features.

    `fit` and `transform` take subjects as a connectivity estimator returns them, or plain arrays.
    A service calls `reduce` as each subject arrives, and then passes them `Prepared` rows.

    If the subjects are changes between two sessions, `reduce`, `_fit` and `_transform` get each
    session as a subject of its own. The features are the follow-up's minus the baseline's.

    Attributes
    ----------
    n_train_ : int
        Number of training subjects.
    fill_values_ : ndarray of shape (n_features,)
        For a method that masks constant regions: the training means, which replace their features.
    """

    role = Role.FEATURES
    gives = Kind.FEATURES
    implied_traits = frozenset([Trait.TAKES_CHANGES])

    def reduce(self, subject: Person) -> T:
        """Compute one subject's input to `_fit` and `_transform`, from Prepare-phase parameters."""
        raise NotImplementedError

    def _fit(self, train: Prepared[T], labels: Target | None) -> None:
        """Learn from the training rows. It must not read Transform-phase parameters."""

    def _transform(self, subjects: Prepared[T]) -> FloatArray:
        """Return subjects × features. By default, `reduce` has returned each subject's row."""
        return np.array(list(subjects))

    def _compute_features(self, subjects: Prepared[T]) -> FloatArray:
        return subjects.subtract_baselines(self._transform(subjects.sessions))

    def prepare_subject(self, subject: Person | ArrayLike) -> T | SessionPair[T]:
        """Apply `reduce`, or raise a `ValueError` if the method does not take this layout."""
        subject = Person.of(subject, self.takes)
        self.info.check_layout(subject.directed, subject.bands)
        if not subject.baseline_run_count:
            return self.reduce(subject)
        if Trait.TAKES_CHANGES not in self.info.traits:
            raise ValueError(f"{self.info.name} does not take the change between two sessions")
        return SessionPair(*map(self.reduce, subject.split_sessions()))

    def prepare(self, X: Subjects | Prepared[T]) -> Prepared[T]:
        """Reduce each subject once, for any number of fits. `Prepared.take` selects a split."""
        if isinstance(X, Prepared):
            return X
        return Prepared.from_subjects([self.prepare_subject(subject) for subject in X])

    def fit(
        self, X: Subjects | Prepared[T], y: ArrayLike | None = None, *, impute: bool = True
    ) -> Self:
        """Learn from the training subjects.

        Parameters
        ----------
        X : iterable of Person or of arrays, or Prepared
            Each subject's connectivity.
        y : array-like of shape (n_subjects,), optional
            The target, for a method that reads labels.
        impute : bool
            Whether features that involve a constant region take the training mean. Otherwise
            they are NaN, as they are before `fit`.

        Returns
        -------
        self
        """
        self.check_parameters()
        train = self.prepare(X)
        self.n_train_ = len(train)
        reads_labels = Trait.READS_LABELS in self.info.traits and y is not None
        labels = encode_target(y, len(train), self.info.targets) if reads_labels else None
        if labels is not None and isinstance(train, PreparedChanges):
            labels = labels.repeat(2)
        self._fit(train.sessions, labels)
        self.__dict__.pop("fill_values_", None)
        if impute and Trait.MASKS_CONSTANT_REGIONS in self.info.traits:
            self.fill_values_ = compute_observed_mean(self._compute_features(train), default=0)
        return self

    def transform(self, X: Subjects | Prepared[T]) -> FloatArray:
        """Compute each subject's features, independently of the others in `X`.

        Parameters
        ----------
        X : iterable of Person or of arrays, or Prepared
            Each subject's connectivity.

        Returns
        -------
        ndarray of shape (n_subjects, n_features)
        """
        if not hasattr(self, "n_train_"):
            check_is_fitted(self)
        features = self._compute_features(self.prepare(X))
        if not hasattr(self, "fill_values_"):
            return features
        return fill_missing(features, self.fill_values_)

    def fit_transform(self, X: Subjects | Prepared[T], y: ArrayLike | None = None) -> FloatArray:
        """Fit, and compute the training subjects' features.

        Parameters
        ----------
        X : iterable of Person or of arrays, or Prepared
            Each subject's connectivity.
        y : array-like of shape (n_subjects,), optional
            The target, for a method that reads labels.

        Returns
        -------
        ndarray of shape (n_subjects, n_features)
        """
        self.check_parameters()
        train = self.prepare(X)
        if Trait.MASKS_CONSTANT_REGIONS not in self.info.traits:
            return self.fit(train, y).transform(train)
        features = self.fit(train, y, impute=False).transform(train)
        self.fill_values_ = compute_observed_mean(features, default=0)
        return fill_missing(features, self.fill_values_)

    def get_feature_sources(self, subjects: Prepared[T]) -> FeatureSources | None:
        """Return the one edge or region behind each feature, or None if there is no single one."""
        return None

    def attribute_features(
        self, train: Prepared[T], selected: IntArray, difference: FloatArray
    ) -> Attribution | None:
        """Attribute the `selected` columns to edges or regions, or return None if unsupported.

        `difference` has each one's difference between two training classes, or its slope on a
        continuous target.
        """
        sources = self.get_feature_sources(train)
        return None if sources is None else sources.attribute_features(selected, difference)

    def feature_names(self) -> tuple[str, ...]:
        """Return the features' names, for a method that declares `Trait.DESCRIBES`."""
        return ()

    def describe(self, subjects: Prepared[T]) -> dict[str, FloatArray]:
        """Compute named means over `subjects`, for figures. They are never scored."""
        return {}


def average_over_runs(subject: Person, compute_features: Callable[[Run], FloatArray]) -> FloatArray:
    """Average each feature over the runs in which it is not NaN."""
    by_run = map(compute_features, subject.runs)
    return compute_observed_mean(by_run) if len(subject.runs) > 1 else next(by_run)


def average_run_features[R](
    subjects: Iterable[Iterable[R]], compute_features: Callable[[R], FloatArray]
) -> FloatArray:
    """Return subjects × features, where each subject is a list of reduced runs."""
    return np.array([np.mean(list(map(compute_features, runs)), axis=0) for runs in subjects])


def fill_masked_windows(sequence: Run) -> FloatArray:
    """Replace each masked window by the edges' means, and count it as an event."""
    if sequence.valid.all():
        return sequence.values
    count_event("filled_windows", np.count_nonzero(~sequence.valid))
    means = sequence.values[sequence.valid].mean(axis=0)
    return np.where(sequence.valid[:, None], sequence.values, means)
