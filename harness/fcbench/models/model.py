"""The scikit-learn estimator that a `ModelSpec` and a `Task` describe."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fcbench.analyses.records import get_installed_versions
from fcbench.cohorts.cohort import Cohort
from fcbench.errors import InputError
from fcbench.evaluation.tuning import FoldIndices
from fcbench.formatting import format_value
from fcbench.models import flags, storage, subjects
from fcbench.models.schema import Preprocessing, Schema, pin_scan_length
from fcbench.models.storage import ModelRecord, Provenance
from fcbench.models.subjects import Subjects
from fcbench.models.training import (
    FittedModel,
    build_catalogue,
    load_device,
    load_stages,
    select_used_plugins,
    train_model,
)
from fcbench.splits.folds import CrossValidation, Fold, build_inner_folds
from fcbench.study.adaptation import PRECOMPUTED, add_imputation, get_scan_mismatch_reason
from fcbench.study.configurations import build_configurations
from fcbench.study.model_spec import ModelSpec
from fcbench.study.pipeline import get_task_mismatch_reason
from fcbench.study.study import load_study, read_plugins
from fcbench.tasks.binary import BinaryTask
from fcbench.tasks.predictions import Predictions
from fcbench.tasks.task import Task
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.devices import use_device
from fcbench_services.domain.diagnostics import STAGE_ERRORS, collect_events, format_error
from fcbench_services.domain.people import Kind
from fcbench_services.domain.snapshots import PluginSnapshot
from fcbench_services.domain.stages import Stages, StageSpec, list_required_libraries
from fcbench_services.registry import StageRegistry


class Model(BaseEstimator):
    """A complete method, from scans to predictions, run in this process by the services' stages.

    The subjects `X` are a list of frames × regions arrays, a `Cohort`, or a data frame with a row
    per subject. A data frame has each scan in `series` or `matrices`, and may have `id`, `site`,
    `group` and `tr`. Its other columns are confounds. A model of several atlases takes a column
    for each, such as `series_aal`. With the stage `precomputed`, arrays are raw matrices, which are
    directed if any training matrix is asymmetric. For the change between two sessions, each scan
    column has the follow-up, and another, such as `baseline_series`, has the baseline.

    Parameters
    ----------
    spec : ModelSpec
        The views and predictor, with the alternatives that tuning chooses among.
    task : Task
        What is predicted.
    cv : CrossValidation, optional
        A study's `cv`, whose `inner_folds`, `seed` and `scheme` make the inner folds.
    plugins : sequence of paths
        The Python files that define any plug-in stages. They are read once, when `fit` starts.
    device : {"cpu", "cuda"}
        Where `fit` computes. Predictions are made on the CPU, so a saved model needs no GPU.

    Attributes
    ----------
    fitted_ : FittedModel
        The fitted `views`, `predictor` and `members`, with each candidate's `tuning_scores` and
        the index of the one that was `chosen`.
    schema_ : Schema
        The regions, preprocessing, sites and confounds of the training subjects.
    provenance_ : Provenance or None
        From `fcbench.fit`: the study, what tuning chose, and the cross-validated result.
    links_ : dict
        From `fcbench.fit`: its pages in MLflow, by label. They are not saved.
    classes_ : ndarray
        The sorted names if `y` held names. Otherwise the codes, of which 1 means patient.
        Empty for regression.
    """

    def __init__(
        self,
        spec: ModelSpec,
        task: Task,
        *,
        cv: CrossValidation | None = None,
        plugins: Sequence[str | os.PathLike[str] | PluginSnapshot] = (),
        device: str = "cpu",
    ) -> None:
        self.spec = spec
        self.task = task
        self.cv = cv
        self.plugins = plugins
        self.device = device

    @classmethod
    def from_method(
        cls,
        method: str | Mapping[str, Any],
        task: Task | None = None,
        *,
        atlases: Sequence[str] = ("",),
        **keys: Any,
    ) -> Self:
        """Make the unfitted model of a method, as a study would name it.

        Parameters
        ----------
        method : str or mapping
            An entry of a study's `methods`, with no sweep.
        task : Task, optional
            By default, `controls` (0) against `patients` (1).
        atlases : sequence of str, optional
            The names of the atlases that `atlas: all` joins.
        **keys
            Other keys of a study, such as `adjust`, `threshold`, `plugins` and `cv`.
        """
        placeholder_datasets = [{"name": "none", "simulate": {}}]
        study = load_study(keys | {"datasets": placeholder_datasets, "methods": [method]})
        plugins = study.read_plugins()
        task, stages = task or BinaryTask(), build_catalogue(load_stages(plugins))
        first, *others = build_configurations(study, stages, task, [a.casefold() for a in atlases])
        if others:
            raise InputError("a model is one cell of a sweep. Use `set` or `tune` instead.")
        return cls(first.spec, task, cv=study.cv, plugins=plugins, device=study.device)

    def fit(
        self, X: Subjects, y: ArrayLike | None = None, *, inner: FoldIndices | None = None
    ) -> Self:
        """Tune on inner folds, set the threshold from them, and train on all subjects.

        Parameters
        ----------
        X : list of arrays, DataFrame or Cohort
        y : array-like of shape (n_subjects,), optional
            The task's class names, or its codes or values. By default, the target of a `Cohort`.
        inner : sequence of (train, test) indices, optional
            The inner folds. By default they are made as in a study.
        """
        device = load_device(self.device)
        plugins = [
            plugin if isinstance(plugin, PluginSnapshot) else read_plugins([Path(plugin)])[0]
            for plugin in self.plugins
        ]
        # A cohort keeps all its atlases, since their data quality may be among the confounds.
        provided = list(X.scans) if isinstance(X, Cohort) else []
        required = self.spec.list_atlases() or provided or [""]
        atlases = provided if set(required) <= set(provided) else required
        registry = load_stages(plugins)
        stages = build_catalogue(registry)
        _check_stage_versions(self.spec.list_all_stages(), stages)
        key, preprocessing = "series", Preprocessing()
        if any(stage.name == PRECOMPUTED for stage in self.spec.list_all_stages()):
            key, preprocessing = "matrices", subjects.infer_raw_preprocessing(X)
        cohort = subjects.build_cohort(
            X, {name: preprocessing.with_denoising(name) for name in atlases}, key
        )
        target = np.asarray(cohort.target if y is None else y)
        if target.shape != (len(cohort),):
            raise InputError(
                f"expected `y` for {len(cohort)} subjects; got {format_value(target)}."
            )
        cohort = replace(cohort, target=self.task.encode(target), task=self.task)
        reason = get_task_mismatch_reason(self.spec, self.task, stages)
        if reason := reason or get_scan_mismatch_reason(cohort, self.spec, stages):
            raise InputError(f"the model cannot be fitted: {reason}.")
        schema = Schema.from_cohort(cohort, self.spec.list_distinct_views(), stages)
        inputs = schema.encode_cohort(cohort)
        if not schema.reads_covariates:  # A selection step may still read them in training.
            inputs = inputs._replace(covariates=cohort.covariates)
        if inner is None and self.spec.has_inner_folds:
            full_fold = Fold(0, 0, np.arange(len(cohort)), np.arange(0))
            folds = build_inner_folds(cohort, full_fold, self.cv or CrossValidation())
            inner = [(fold.train, fold.test) for fold in folds]
        fold_indices = [(np.asarray(train), np.asarray(test)) for train, test in inner or ()]
        with _explain_stage_errors("the model cannot be fitted"):
            spec = self.spec.map_views(lambda view: pin_scan_length(view, inputs.scans, stages))
            # Always, since a new subject may have a constant region even if no training one had.
            spec = spec.map_views(lambda view: add_imputation(view, stages))
            is_within_site = self.cv and self.cv.scheme == "leave-site-out"
            task = replace(self.task, pairing="site" if is_within_site else "fold")
            with use_device(device):
                self.fitted_: FittedModel = train_model(
                    spec, task, inputs, cohort.target, fold_indices, registry
                )
        schema.restrict_to_views(cohort, list(self.fitted_.iterate_views()))
        self.schema_ = schema
        self.provenance_: Provenance | None = None
        self.links_: dict[str, str] = {}
        self.classes_ = self.task.get_classes(target)
        self._set_registry(registry, plugins)
        return self

    def predictions(self, X: Subjects) -> Predictions:
        """Predict each subject, independently of the others.

        Returns
        -------
        Predictions
            `predicted`, `score` and `probability`, as in a study's results.

        Raises
        ------
        InputError
            If a scan or confound is incompatible with the model. A flag is only a warning.
        """
        return self._predict_cohort(self._read_subjects(X))

    def predict_table(self, X: Subjects) -> pd.DataFrame:
        """Predict each subject, with classes by name.

        Returns
        -------
        DataFrame
            A row per subject, with `predicted`, `score`, `probability` and `flags`.
        """
        cohort = self._read_subjects(X)
        result = self._predict_cohort(cohort)
        columns: dict[str, Any] = self.task.to_columns(result) | {
            "predicted": self.task.decode(result.predicted),
            flags.FLAGS_COLUMN: flags.format_flags(self._find_flags(cohort), len(cohort)),
        }
        return pd.DataFrame(columns)[self.columns]

    def predict(self, X: Subjects) -> NDArray[Any]:
        """Predict each subject's class or value.

        Returns
        -------
        ndarray of shape (n_subjects,)
            Names if `y` held names, and otherwise codes or values.
        """
        predicted = self.predictions(X).predicted
        return self.task.decode(predicted) if self.classes_.dtype.kind in "OU" else predicted

    @available_if(is_classifier)
    def decision_function(self, X: Subjects) -> FloatArray:
        """Return each subject's score, relative to the threshold.

        Returns
        -------
        ndarray of shape (n_subjects,)
            Above 0 means `classes_[1]`. With three classes or more, a column for each.
        """
        score = self.predictions(X).score
        if score.ndim == 1:
            return self._order_by_class(-score, score)[:, 1]
        return self._order_by_class(*score)

    @available_if(is_classifier)
    def predict_proba(self, X: Subjects) -> FloatArray:
        """Return each class's probability, calibrated on the inner folds; NaN without them.

        Returns
        -------
        ndarray of shape (n_subjects, n_classes)
            A column for each of `classes_`.
        """
        probability = self.predictions(X).probability
        if probability.ndim == 1:
            return self._order_by_class(1 - probability, probability)
        return self._order_by_class(*probability)

    def score(self, X: Subjects, y: ArrayLike) -> float:
        """Return the AUC, or the R² relative to predicting the training mean."""
        target = self.task.encode(y)
        folds = np.zeros(len(target), dtype=np.int64)
        metrics = self.task.compute_metrics(target, self.predictions(X), folds)
        return float(metrics[self.task.tuning_metric])

    def admit(self, cohort: Cohort[Any]) -> Cohort[Any]:
        """Return the subjects that can be scored. `excluded` and `notes` describe the others."""
        check_is_fitted(self)
        views = list(self.fitted_.iterate_views())
        cohort = self.schema_.filter_scorable_subjects(cohort, views, self._stages)
        notes = flags.describe_flags(self._find_flags(cohort)) if len(cohort) else []
        return replace(cohort, notes=(*cohort.notes, *notes))

    @property
    def columns(self) -> list[str]:
        """The columns of `predict_table`."""
        return list(dict.fromkeys(["predicted", *self.task.prediction_columns, flags.FLAGS_COLUMN]))

    @property
    def keeps_training_people(self) -> list[str]:
        """The names of the stages that, once saved, still contain training subjects' data."""
        return sorted(
            {s.info.name for s in self.fitted_.iterate_stages() if s.keeps_training_people}
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model as an MLflow model, for `Model.load` to read.

        Parameters
        ----------
        folder : path
            New, empty, or that of an earlier model, which is replaced.
        """
        check_is_fitted(self)
        versions = {name: v for plugin in self._plugins for name, v in plugin.distributions.items()}
        specs = self.spec.list_all_stages()
        libraries = list_required_libraries(specs, self._stages)
        versions |= get_installed_versions(*["skops"] * bool(self._plugins), *libraries)
        specs += (stage for view in self.fitted_.iterate_views() for stage in view.stages)
        record = ModelRecord(
            provenance=self.provenance_,
            task=self.task.kind,
            class_names=self.task.class_names,
            threshold=str(self.spec.effective_threshold),
            keeps_training_people=self.keeps_training_people,
            plugins=[plugin.digest for plugin in self._plugins],
            versions=versions,
            stage_versions={stage.name: stage.version for stage in specs},
            inputs=self.schema_,
        )
        state = storage.ModelState(
            self.spec, self.task, self.cv, self.classes_.tolist(), self.fitted_
        )
        storage.write_model(Path(folder), record, state, self._plugins, self._registry)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, trust_plugins: bool = False) -> Self:
        """Read a saved model.

        Parameters
        ----------
        folder : path
        trust_plugins : bool
            Whether the Python files of a model's plug-ins may run. Without it, such a model is
            rejected. Loading any other model runs no stored code.
        """
        record = storage.read_record(directory := Path(folder))
        plugins = storage.read_saved_plugins(directory, record, trust_plugins)
        registry = load_stages(plugins)
        state = storage.read_state(directory, record, registry)
        model = cls(state.spec, state.task, cv=state.cv, plugins=plugins)
        model.fitted_, model.classes_ = state.fitted, np.array(state.classes)
        model.schema_, model.provenance_, model.links_ = record.inputs, record.provenance, {}
        model._set_registry(registry, plugins)
        return model

    def _read_subjects(self, X: Subjects) -> Cohort[Any]:
        check_is_fitted(self)
        key = "series" if self.schema_.kind is Kind.SERIES else "matrices"
        no_preprocessing = dict.fromkeys(self.schema_.atlases, Preprocessing())
        with self.schema_.explain_transposed(
            lambda: subjects.build_cohort(X, no_preprocessing, key)
        ):
            provided = subjects.build_cohort(
                X, self.schema_.preprocessing, key, subjects.build_parsers(self.schema_)
            )
            cohort = self.admit(provided)
        subjects.reject_exclusions(cohort, len(provided.excluded))
        for note in cohort.notes:
            if note not in provided.notes:
                warnings.warn(note, stacklevel=3)
        return cohort

    def _predict_cohort(self, cohort: Cohort[Any]) -> Predictions:
        inputs = self.schema_.encode_cohort(cohort)
        # The flags replace the stages' warnings.
        with _explain_stage_errors("the model cannot score these subjects"), collect_events():
            return self.fitted_.predict(inputs, self._registry)

    def _find_flags(self, cohort: Cohort[Any]) -> list[flags.Flag]:
        return flags.find_flags(
            self.schema_, cohort, list(self.fitted_.iterate_views()), self._stages
        )

    def _set_registry(self, registry: StageRegistry, plugins: Sequence[PluginSnapshot]) -> None:
        self._registry, self._stages = registry, build_catalogue(registry)
        self._plugins = select_used_plugins(plugins, self.spec)

    def _order_by_class(self, *by_code: FloatArray) -> FloatArray:
        return np.column_stack(by_code)[:, self.task.encode(self.classes_)]

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:  # noqa: N803 (scikit-learn's signature)
        spec = self.spec.candidates[self.fitted_.chosen if hasattr(self, "fitted_") else 0]
        views = " + ".join(", ".join(s.name for s in view.stages) for _, view in spec.views)
        return f"<Model: {views}, {spec.predictor.name}>"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        self.task.set_estimator_type(tags)
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags


@contextmanager
def _explain_stage_errors(failure: str) -> Iterator[None]:
    try:
        yield
    except STAGE_ERRORS as error:
        raise InputError(f"{failure}: {format_error(error)}") from error


def _check_stage_versions(specs: Iterable[StageSpec], stages: Stages) -> None:
    for name, _, version in specs:
        if name not in stages:
            raise InputError(
                f"the model needs the stage {name!r}, which none of `plugins` defines."
            )
        if version not in ("", stages[name].version):
            raise InputError(
                f"the model needs version {version} of {name}, and this is {stages[name].version}, "
                "whose output differs. Fit the model again, or use the fcbench that made it."
            )
