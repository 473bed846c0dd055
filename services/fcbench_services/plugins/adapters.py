"""The adapters that wrap a user's estimator as a stage, one for each role.

An adapter declares what its role accepts and calls the estimator. `loading.py` chooses it, and
subclasses it for each estimator. The adapter for connectivity is in `connectivity.py`.
"""

import dis
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import base
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from fcbench_services.classification.base import Predictor
from fcbench_services.classification.views import Views
from fcbench_services.domain.arrays import FloatArray, compute_observed_mean, fill_missing
from fcbench_services.domain.costs import SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.layout import ConnectivityLayout, mask_regions
from fcbench_services.domain.parameters import Parameter, ValueType
from fcbench_services.domain.people import Kind, Person, SubjectSeries, unpack_series
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import (
    ALL_TARGETS,
    CLASSIFICATION_TARGETS,
    REGRESSION_TARGETS,
    Target,
    TargetKind,
)
from fcbench_services.features.method import FeatureMethod, Prepared, fill_masked_windows
from fcbench_services.kernels.linalg import clip_eigenvalues, complete_covariance
from fcbench_services.kernels.seeding import seed_global_generators
from fcbench_services.stage import Stage

BATCH_INVARIANCE_TOLERANCE = 1e-4
"""Relative to the largest output. It allows for float32 rounding that depends on the batch size."""

_VALUE_TYPES = {
    bool: ValueType.BOOLEAN,
    int: ValueType.INTEGER,
    float: ValueType.NUMBER,
    str: ValueType.TEXT,
    type(None): ValueType.NUMBER,
}
_SCORING_METHODS = ("decision_function", "predict_proba")


class PluginAdapter(Stage):
    """The base of all adapters. Each run is a sample, and a subject's output is the runs' mean."""

    input_kinds: ClassVar[tuple[Kind, ...]]
    """The valid values of the estimator's `takes`. The first is the default."""
    role_traits: ClassVar[frozenset[Trait]]
    role_parameters: ClassVar[tuple[Parameter, ...]] = ()
    """The parameters that the adapter applies itself. The estimator cannot have these names."""
    estimator_template: ClassVar[Any]
    """The user's class, or an object to clone."""
    estimator_defaults: ClassVar[dict[str, Any]]

    @classmethod
    def declare_parameter(cls, name: str, default: Any) -> Parameter | None:
        """Infer a parameter's type from `default`. Return None if a study cannot set it."""
        value_type = _VALUE_TYPES.get(type(default))
        if value_type is None or (isinstance(default, float) and not math.isfinite(default)):
            return None
        return Parameter(name=name, type=value_type, default=default)

    @classmethod
    def infer_target_kinds(cls, estimator: Any) -> frozenset[TargetKind]:
        """Return the target kinds of an estimator that does not declare `targets`."""
        return ALL_TARGETS

    @classmethod
    def declare_output(cls, estimator: Any, location: str) -> dict[str, Any]:
        """Return the fields of `StageInfo` that describe the output. `location` prefixes errors."""
        return {"gives": cls.gives}

    def __init__(self, **values: Any) -> None:
        self._values = values

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {p.name: p.default for p in self.info.parameters} | self._values

    def set_params(self, **values: Any) -> Self:
        self._values = self._values | values
        return self

    def check_parameters(self) -> None:
        self.info.validate_values(self._values)

    def create_estimator(self) -> Any:
        """Create an unfitted estimator, passing only the parameters that are not its defaults."""
        template = type(self).estimator_template
        values = {
            name: value
            for name, value in self.get_params().items()
            if repr(value) != repr(self.estimator_defaults.get(name, value))
        }
        if isinstance(template, type):
            return template(**values)
        estimator = base.clone(template, safe=False)
        if values and hasattr(estimator, "set_params"):
            estimator.set_params(**values)
        elif values:  # The constructor may derive other attributes from its arguments.
            estimator.__init__(**base.clone(self.estimator_defaults, safe=False) | values)
        return estimator

    def _copy_samples(self, subjects: Sequence[SubjectSeries]) -> FloatArray | SubjectSeries:
        """Copy the runs, so that an estimator that mutates its input affects no other split."""
        runs = [run for subject in subjects for run in subject]
        return [run.copy() for run in runs] if self.takes is Kind.SERIES else np.stack(runs)

    def _compute_subject_outputs(
        self, compute: Callable[[Any], FloatArray], subjects: Sequence[SubjectSeries], noun: str
    ) -> FloatArray:
        """Apply `compute` to the runs, and return each subject's mean, as subjects × outputs."""

        def compute_means(batch: Sequence[SubjectSeries]) -> FloatArray:
            rows, counts = compute(self._copy_samples(batch)), np.array(list(map(len, batch)))
            if not np.isfinite(rows).all():
                raise ValueError(f"{self.info.name} must return finite {noun}; got NaN or infinity")
            return np.asarray(np.add.reduceat(rows, counts.cumsum() - counts) / counts[:, None])

        outputs = compute_means(subjects)
        # Test subjects are passed as one batch, so any dependence on the batch would be leakage.
        max_difference = np.abs(compute_means(subjects[-2:]) - outputs[-2:]).max()
        if max_difference > BATCH_INVARIANCE_TOLERANCE * np.abs(outputs).max():
            raise ValueError(
                f"{self.info.name} leaks: a subject's {noun} depend on the other subjects "
                "in the batch, or vary between calls. Learn all shared state in `fit`, and seed it"
            )
        return outputs


class FeatureMethodAdapter(PluginAdapter, FeatureMethod[SubjectSeries]):
    """Wraps a scikit-learn transformer as a feature method."""

    input_kinds = (Kind.MATRIX, Kind.COVARIANCE, Kind.SEQUENCE, Kind.SERIES)
    role_traits = frozenset([Trait.LEARNS, Trait.READS_LABELS])

    @classmethod
    def infer_target_kinds(cls, estimator: Any) -> frozenset[TargetKind]:
        """Restrict a transformer that reads labels to binary targets, which it may assume."""
        reads_labels = _may_read_labels(getattr(estimator, "fit", None))
        return frozenset([TargetKind.BINARY]) if reads_labels else ALL_TARGETS

    def reduce(self, subject: Person) -> SubjectSeries:
        if self.takes is Kind.SEQUENCE:
            return [fill_masked_windows(run) for run in subject.runs]
        if self.takes is Kind.SERIES:
            return [run.values[run.valid] for run in subject.runs]
        return [mask_regions(run.values, run.constant_regions) for run in subject.runs]

    def _fit(self, train: Prepared[SubjectSeries], labels: Target | None) -> None:
        run_labels = None if labels is None else np.repeat(labels, [len(runs) for runs in train])
        if self.takes.is_usable_as(Kind.MATRIX):
            mean = compute_observed_mean(run for runs in train for run in runs)
            mean = fill_missing(mean, np.eye(mean.shape[-1]))
            self.mean_ = clip_eigenvalues(mean) if self.takes is Kind.COVARIANCE else mean
        self.fitted_ = self.create_estimator()
        self.fitted_.fit(self._copy_samples(self._impute_matrices(train)), run_labels)

    def _transform(self, subjects: Prepared[SubjectSeries]) -> FloatArray:
        imputed = self._impute_matrices(subjects)
        return self._compute_subject_outputs(self._transform_samples, imputed, "features")

    def _impute_matrices(self, subjects: Prepared[SubjectSeries]) -> list[SubjectSeries]:
        """Fill the rows of constant regions from the training mean; the plug-in sees no NaN."""
        if not self.takes.is_usable_as(Kind.MATRIX):
            return list(subjects)
        return [list(map(self._complete_matrix, runs)) for runs in subjects]

    def _complete_matrix(self, matrix: FloatArray) -> FloatArray:
        diagonals = np.atleast_2d(matrix.diagonal(axis1=-2, axis2=-1))
        constant_regions = tuple(np.flatnonzero(np.isnan(diagonals[0])).tolist())
        if not constant_regions:
            return matrix
        mean = getattr(self, "mean_", np.eye(len(matrix)))  # A model of format 1 has none.
        if self.takes is Kind.COVARIANCE:
            return complete_covariance(matrix, constant_regions, mean)
        return fill_missing(matrix, mean)

    def _transform_samples(self, samples: FloatArray | SubjectSeries) -> FloatArray:
        features = np.asarray(self.fitted_.transform(samples), dtype=np.float64)
        if features.ndim != 2 or len(features) != len(samples) or not features.size:
            raise ValueError(
                f"{self.info.name} must return one row of features for each of {len(samples)} "
                f"samples; got shape {features.shape}"
            )
        return features

    def estimate_cost(self, shape: Shape) -> Cost:
        """Assume a few passes over the input."""
        sizes = {
            Kind.SERIES: shape.frames * shape.regions,
            Kind.SEQUENCE: shape.windows * shape.edges,
        }
        value_count = shape.people * sizes.get(self.takes, (shape.bands or 1) * shape.regions**2)
        return Cost(
            fit_seconds=10 * value_count * SECONDS_PER_VALUE,
            memory_bytes=16 * value_count,
            features=shape.edges,
        )


class PredictorAdapter(PluginAdapter, Predictor):
    """Wraps a scikit-learn classifier or regressor. A target of floats is continuous."""

    input_kinds = (Kind.FEATURES, Kind.MATRIX, Kind.COVARIANCE, Kind.SERIES)
    role_traits = frozenset([Trait.LEARNS, Trait.READS_LABELS, Trait.TRACES])
    directed_: bool = False
    """With `bands_`, the layout of the training matrices."""
    bands_: Sequence[str] = ()

    @classmethod
    def declare_parameter(cls, name: str, default: Any) -> Parameter | None:
        """Accept several types where possible: `max_features` takes "sqrt", 5, 0.3 and None."""
        default = normalize_default(name, default)
        if isinstance(default, bool | float):
            return super().declare_parameter(name, default)
        parameter = Parameter(name=name, type=ValueType.ANY, default=default)
        try:
            return parameter if parameter.validate(default) == default else None
        except ValueError:
            return None

    @classmethod
    def infer_target_kinds(cls, estimator: Any) -> frozenset[TargetKind]:
        """Use scikit-learn's mixins and tags. With only `predict`, allow every target kind."""
        estimator_class = estimator if isinstance(estimator, type) else type(estimator)
        is_instance = isinstance(estimator, base.BaseEstimator)
        tag = get_tags(estimator).estimator_type if is_instance else None
        if tag == "regressor" or issubclass(estimator_class, base.RegressorMixin):
            return REGRESSION_TARGETS
        if tag == "classifier" or issubclass(estimator_class, base.ClassifierMixin):
            return CLASSIFICATION_TARGETS
        has_scores = any(hasattr(estimator, name) for name in _SCORING_METHODS)
        return CLASSIFICATION_TARGETS if has_scores else ALL_TARGETS

    def _encode_targets(self, y: Target) -> tuple[Target, FloatArray]:
        return y[None], np.ones((1, len(y)))

    def _fit(self, train: Views, targets: Target, weights: FloatArray) -> None:
        if self.takes.is_usable_as(Kind.MATRIX):
            self.directed_, self.bands_ = train.directed, train.bands
        subjects, [target] = self._get_subject_runs(train), targets
        counts = [len(runs) for runs in subjects]
        self._n_classes = 0 if target.dtype.kind == "f" else len(np.unique(target))
        if self._n_classes == 1:
            raise ValueError("expected two classes among the training rows; got 1 class")
        self._n_columns: int = subjects[0][0].shape[-1]
        groups = np.arange(len(subjects)) if train.groups is None else train.groups
        with seed_global_generators(0):
            self.fitted_ = self.create_estimator()
            accepts_groups = has_fit_parameter(self.fitted_, "groups")
            fit_parameters = {"groups": groups.repeat(counts)} if accepts_groups else {}
            self.fitted_.fit(self._copy_samples(subjects), target.repeat(counts), **fit_parameters)

    def _score(self, views: Views) -> FloatArray:
        subjects = self._get_subject_runs(views)
        with seed_global_generators(0):
            return self._compute_subject_outputs(self._score_samples, subjects, "scores").T

    def _get_subject_runs(self, views: Views) -> list[SubjectSeries]:
        if self.takes is Kind.FEATURES:
            return [[row] for row in views.concatenate_features()]
        if self.takes is Kind.SERIES:
            return list(map(unpack_series, views.get_single_view()))
        layout = self.directed_, tuple(self.bands_)
        table = views.get_edge_table(*layout)
        edge_indices = ConnectivityLayout.from_edge_count(table.shape[1], *layout).edge_indices
        matrices = (np.append(edges, 1)[edge_indices] for edges in table)
        # Imputing or adjusting edges can make a covariance indefinite.
        return [[clip_eigenvalues(m) if self.takes is Kind.COVARIANCE else m] for m in matrices]

    def _score_samples(self, samples: FloatArray | SubjectSeries) -> FloatArray:
        """Return samples × scores, from the estimator's most precise prediction method."""
        n_samples, n_classes = len(samples), self._n_classes
        if not n_classes:
            return self._call_estimator("predict", samples, 1)
        # Margins do not saturate as probabilities do, but multiclass margins may be one-vs-one.
        has_probabilities = hasattr(self.fitted_, "predict_proba")
        if hasattr(self.fitted_, "decision_function") and (n_classes == 2 or not has_probabilities):
            width = 1 if n_classes == 2 else n_classes
            return self._call_estimator("decision_function", samples, width)
        if has_probabilities:
            probabilities = self._call_estimator("predict_proba", samples, n_classes)
        else:
            predicted = self._call_estimator("predict", samples, 1)
            probabilities = (predicted == np.arange(n_classes)).astype(float)
            if probabilities.sum() < n_samples:
                raise ValueError(
                    f"{self.info.name} must predict a class from 0 to {n_classes - 1}; got another "
                    "value. Return scores from `decision_function` instead"
                )
        return (probabilities[:, 1:] if n_classes == 2 else probabilities) - 0.5

    def _call_estimator(
        self, method: str, samples: FloatArray | SubjectSeries, width: int
    ) -> FloatArray:
        output = np.asarray(getattr(self.fitted_, method)(samples), dtype=np.float64)
        rows = output[:, None] if output.ndim == 1 else output
        if rows.shape != (len(samples), width):
            expected_shape = (len(samples), width) if width > 1 else (len(samples),)
            raise ValueError(
                f"{self.info.name} must return shape {expected_shape} from `{method}`; "
                f"got {output.shape}"
            )
        return rows

    def get_importances(self) -> FloatArray | None:
        estimator = getattr(self.fitted_, "best_estimator_", self.fitted_)
        if self.takes is Kind.FEATURES:
            return _get_feature_weights(estimator, self._n_columns)
        last_step = estimator[-1] if is_pipeline(estimator) else estimator
        if not hasattr(last_step, "edge_weights_"):
            return None
        weights = np.abs(np.asarray(last_step.edge_weights_, dtype=np.float64))
        layout = ConnectivityLayout(self._n_columns, self.directed_, tuple(self.bands_))
        if weights.shape != (shape := layout.matrix_shape):
            raise ValueError(
                f"{self.info.name} must have `edge_weights_` of shape {shape}; got {weights.shape}"
            )
        return layout.extract_edges(weights if layout.directed else (weights + weights.mT) / 2)

    def estimate_cost(self, shape: Shape) -> Cost:
        """Assume a few dozen passes over the input."""
        value_count = shape.people * shape.features
        seconds = 0.01 + 50 * value_count * SECONDS_PER_VALUE
        return Cost(apply_seconds=seconds, memory_bytes=24 * value_count)


def is_pipeline(estimator: object) -> bool:
    # The module is slow to import, and without it there can be no instance.
    return isinstance(estimator, getattr(sys.modules.get("sklearn.pipeline"), "Pipeline", ()))


def get_declaration(estimator: Any, name: str, default: Any) -> Any:
    """Return an attribute of `estimator`, or else of its first step if it is a pipeline."""
    first_step = estimator[0] if is_pipeline(estimator) else estimator
    return getattr(estimator, name, getattr(first_step, name, default))


def get_flag(estimator: Any, name: str, location: str) -> bool:
    if not isinstance(value := get_declaration(estimator, name, False), bool | np.bool):
        raise ValueError(f"{location}.{name} must be True or False; got {value!r}")
    return bool(value)


def is_predictor(estimator: Any) -> bool:
    """Check for `fit` and a prediction method. A class that has `transform` is no predictor."""
    if isinstance(estimator, type) and hasattr(estimator, "transform"):
        return False
    can_predict = any(hasattr(estimator, name) for name in ("predict", *_SCORING_METHODS))
    return hasattr(estimator, "fit") and can_predict


def normalize_default(name: str, default: Any) -> Any:
    """Convert a NumPy scalar, and replace a `random_state` of None by 0."""
    if default is None and name.rpartition("__")[2] == "random_state":
        return 0
    return default.item() if isinstance(default, np.generic) else default


def _may_read_labels(fit: object) -> bool:
    """Return False only for a Python function `fit(self, X, y)` whose body never uses `y`."""
    fit = getattr(fit, "__func__", fit)
    if not inspect.isfunction(fit) or fit.__code__.co_argcount < 3:
        return True
    label_name = fit.__code__.co_varnames[2]
    operands = (instruction.argval for instruction in dis.get_instructions(fit))
    return any(label_name in (names if isinstance(names, tuple) else [names]) for names in operands)


def _get_feature_weights(estimator: Any, n_features: int) -> FloatArray | None:
    """Return the magnitudes of `coef_` or `feature_importances_` for the original features."""
    if is_pipeline(estimator):
        indices = {f"x{index}": index for index in range(n_features)}
        try:
            columns = [indices[name] for name in estimator[:-1].get_feature_names_out([*indices])]
        except (AttributeError, KeyError):  # A step creates features.
            return None
        if (selected_weights := _get_feature_weights(estimator[-1], len(columns))) is None:
            return None
        return np.bincount(columns, selected_weights, minlength=n_features).astype(np.float64)
    for name in ("coef_", "feature_importances_"):
        weights = np.asarray(getattr(estimator, name, None))
        if weights.shape[-1:] == (n_features,):
            magnitudes: FloatArray = np.sqrt(np.mean(np.atleast_2d(weights) ** 2.0, axis=0))
            return magnitudes.astype(np.float64)
    return None
