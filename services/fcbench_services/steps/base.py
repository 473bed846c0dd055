"""The base class of stages that transform a feature table."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted, validate_data

from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.people import Kind
from fcbench_services.domain.stages import Role, Trait
from fcbench_services.domain.targets import Target, encode_target
from fcbench_services.stage import Transformer


class PrevalidatedArray(np.ndarray[Any, Any]):
    """A table built by a service. It skips scikit-learn's validation, which slows small fits."""


class Step(Transformer):
    """Transforms a subjects × features table, without modifying its input.

    Attributes
    ----------
    n_features_in_ : int
        Number of features seen in `fit`.
    """

    role = Role.STEP
    takes = Kind.FEATURES
    gives = Kind.FEATURES
    allows_nan: ClassVar[bool] = False

    def _fit(self, features: FloatArray, labels: Target | None) -> None:
        """Fit to the training rows, without reading Transform-phase parameters."""

    def _transform(self, features: FloatArray) -> FloatArray:
        raise NotImplementedError

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Fit the step to the training subjects.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features)
        y : array-like of shape (n_subjects,), optional
            Classes of any type, or a continuous target. Only selection reads it.

        Returns
        -------
        self
        """
        self.check_parameters()
        features = self._validate_input(X, fitting=True)
        reads_labels = Trait.READS_LABELS in self.info.traits
        labels = encode_target(y, len(features), self.info.targets) if reads_labels else None
        self._fit(features, labels)
        return self

    def transform(self, X: ArrayLike) -> FloatArray:
        """Apply the step to each subject independently.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_features)

        Returns
        -------
        ndarray of shape (n_subjects, n_features_out)
        """
        return self._transform(self._validate_input(X, fitting=False))

    def kept(self) -> IntArray | None:
        """Return each output column's index in the input, or None if the step mixes columns."""
        return np.arange(self.n_features_in_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.allows_nan
        return tags

    def _validate_input(self, X: ArrayLike, *, fitting: bool) -> FloatArray:
        if isinstance(X, PrevalidatedArray):
            if fitting:
                self.n_features_in_: int = X.shape[1]
            return np.asarray(X, dtype=np.float64)
        if not fitting:
            check_is_fitted(self)
        min_row_count = 2 if fitting else 1
        checks = {"ensure_all_finite": not self.allows_nan, "ensure_min_samples": min_row_count}
        return np.asarray(validate_data(self, X, reset=fitting, dtype=np.float64, **checks))
