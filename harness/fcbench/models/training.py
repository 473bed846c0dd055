"""Training a model in this process, with the stages that the services run, and applying it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fcbench.errors import InputError, convert_errors, prefix_errors
from fcbench.evaluation.tuning import (
    CandidateScores,
    FoldIndices,
    InnerFolds,
    TunedModel,
    tune_model,
)
from fcbench.evaluation.view_plans import plan_view
from fcbench.study.model_spec import ModelSpec, ViewSpec
from fcbench.study.pipeline import HARNESS_STAGES, MEMBER_SCORES
from fcbench.tasks.predictions import Predictions
from fcbench.tasks.task import DecisionRule, Target, Task
from fcbench_services.classification.views import FeatureBlock, Views
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.devices import Device, use_device
from fcbench_services.domain.people import Person
from fcbench_services.domain.snapshots import PluginSnapshot
from fcbench_services.domain.splits import Covariates, Split
from fcbench_services.domain.stages import Candidate, Stages, StageSpec, Trait, View
from fcbench_services.features.prepared import Prepared
from fcbench_services.kernels.backend import get_backend
from fcbench_services.pipeline.cache import CacheKey
from fcbench_services.pipeline.runner import FeatureTable, SplitRunner
from fcbench_services.pipeline.scoring import CandidateScorer
from fcbench_services.registry import StageRegistry
from fcbench_services.server_factory import SERVICE_NAMES, build_registry
from fcbench_services.stage import Phase


def load_stages(plugins: Sequence[PluginSnapshot]) -> StageRegistry:
    """Build the registry of built-in stages and those of `plugins`, which runs their code."""
    try:
        return build_registry(SERVICE_NAMES, plugins=plugins)
    except (OSError, ValueError) as error:
        raise InputError(f"plug-in: {error}") from error


def load_device(name: str) -> Device:
    """Return the device `name`, or raise `InputError` if this machine lacks it."""
    with (
        prefix_errors(f"device: {name} is not available"),
        convert_errors("{}. To fit without a GPU, set `device: cpu`."),
        use_device(device := Device.parse(name)),
    ):
        get_backend()
    return device


def build_catalogue(registry: StageRegistry) -> Stages:
    """Describe the stages of `registry`, and those that the harness computes itself."""
    return {name: stage.info for name, stage in registry.stages.items()} | HARNESS_STAGES


def select_used_plugins(plugins: Iterable[PluginSnapshot], spec: ModelSpec) -> list[PluginSnapshot]:
    """Return the distinct `plugins` that define a stage of `spec`."""
    versions = {stage.version for stage in spec.list_all_stages()}
    return list({p.digest: p for p in plugins if p.version in versions}.values())


class ModelInputs(NamedTuple):
    """Subjects in the form that the stages take."""

    scans: Mapping[str, Sequence[Person]]
    """By atlas."""
    covariates: Covariates
    nonimaging_features: FloatArray


def _prepare_views(
    views: Iterable[ViewSpec], inputs: ModelInputs, registry: StageRegistry
) -> dict[ViewSpec, Prepared[Any]]:
    """Run the Prepare phase of each view. Views with equal preparation share one result.

    Each subject's connectivity is estimated once, and discarded as soon as it is reduced.
    """
    groups: dict[tuple[str, StageSpec], dict[StageSpec, list[ViewSpec]]] = defaultdict(dict)
    for view in views:
        if view.connectivity:
            method = registry.restrict_to_phase(Phase.PREPARE, view.features)
            groups[view.atlas, view.connectivity].setdefault(method, []).append(view)
    prepared: dict[ViewSpec, Prepared[Any]] = {}
    for (atlas, estimator), by_method in groups.items():
        methods = list(map(registry.build, by_method))
        connectivity = map(registry.build(estimator).estimate, inputs.scans[atlas])
        reduced = [
            [method.prepare_subject(subject) for method in methods] for subject in connectivity
        ]
        for group, subjects in zip(by_method.values(), zip(*reduced, strict=True), strict=True):
            prepared |= dict.fromkeys(group, Prepared.from_subjects(subjects))
    return prepared


class FittedView(NamedTuple):
    spec: ViewSpec
    stages: tuple[Any, ...]
    """The feature method, if the view reads scans, and then the steps."""


class FittedModel(NamedTuple):
    """The candidate that tuning chose, fitted on all training subjects."""

    views: tuple[FittedView, ...]
    predictor: Any
    rule: DecisionRule
    chosen: int
    """The index of the candidate."""
    tuning_scores: FloatArray
    members: tuple[FittedModel, ...] = ()

    def iterate_views(self) -> Iterator[ViewSpec]:
        """Yield the views of any members, and then those of this model."""
        return (view.spec for model in (*self.members, self) for view in model.views)

    def iterate_stages(self) -> Iterator[Any]:
        """Yield the fitted stages of any members, and then those of this model."""
        for model in (*self.members, self):
            yield from (stage for view in model.views for stage in view.stages)
            yield model.predictor

    def predict(self, inputs: ModelInputs, registry: StageRegistry) -> Predictions:
        prepared = _prepare_views(self.iterate_views(), inputs, registry)
        return self.rule.apply(self._compute_scores(inputs, prepared))

    def _compute_scores(
        self, inputs: ModelInputs, prepared: Mapping[ViewSpec, Prepared[Any]]
    ) -> FloatArray:
        nonimaging_table = inputs.nonimaging_features
        if self.members:
            member_scores = [member._compute_scores(inputs, prepared) for member in self.members]
            nonimaging_table = np.ascontiguousarray(np.vstack(member_scores).T)
        tables = Views()
        for spec, stages in self.views:
            values: Any = prepared[spec] if spec.connectivity else nonimaging_table
            for stage in stages:
                reads_covariates = Trait.READS_COVARIATES in stage.info.traits
                context = {"covariates": inputs.covariates} if reads_covariates else {}
                values = stage.transform(values, **context)
            tables.append(FeatureBlock(values))
        scores: FloatArray = self.predictor.compute_scores(tables)
        return scores


def train_model(
    spec: ModelSpec,
    task: Task,
    inputs: ModelInputs,
    target: Target,
    folds: FoldIndices,
    registry: StageRegistry,
) -> FittedModel:
    """Tune `spec` on the inner `folds`, and fit the chosen candidate on all of `inputs`."""
    full_split = Split(np.arange(len(target)), np.arange(0), target[None], None, task.target_type)
    scorer = LocalScorer(spec, inputs, full_split, registry)
    inner_folds = InnerFolds(full_split, folds, inputs.covariates.sites)
    return scorer.refit_model(tune_model(spec, task, inner_folds, scorer))


class LocalScorer:
    """A `Scorer` for `spec` and its members that runs the stages in this process.

    `full_split` has all subjects as its training set, and no test set.
    """

    def __init__(
        self, spec: ModelSpec, inputs: ModelInputs, full_split: Split, registry: StageRegistry
    ) -> None:
        self._inputs = inputs
        self._registry = registry
        self._catalogue = build_catalogue(registry)
        self._full_runner = SplitRunner(full_split, inputs.covariates, registry)
        sources = (view._replace(steps=()) for view in spec.list_distinct_views())
        self._prepared = _prepare_views(sources, inputs, registry)

    def score_candidates(
        self,
        specs: Sequence[ModelSpec],
        inner_folds: InnerFolds,
        *,
        nested: bool,
        member_scores: FloatArray | None = None,
    ) -> list[CandidateScores]:
        """Score the candidates on the inner folds. Raise `ValueError` if one fails."""
        # There is no outer test set.
        test_shape = 1, *inner_folds.outer_split.target_type.score_shape, 0
        tests = [np.empty((len(spec.candidates), *test_shape)) for spec in specs]
        if not nested:
            return list(map(CandidateScores, tests))
        candidates = list(dict.fromkeys(c for spec in specs for c in spec.candidates))
        scores = self._score_inner_folds(candidates, inner_folds, member_scores)
        rows = ([candidates.index(c) for c in spec.candidates] for spec in specs)
        return [CandidateScores(test, scores[r]) for test, r in zip(tests, rows, strict=True)]

    def refit_model(self, model: TunedModel) -> FittedModel:
        """Fit the chosen candidate of `model`, and of each of its members, on all subjects."""
        members = tuple(map(self.refit_model, model.members))
        chosen_index = int(model.chosen_indices[0])
        candidate, runner = model.spec.candidates[chosen_index], self._full_runner
        tables = [
            (v, self._compute_table(v, runner, model.member_scores)) for _, v in candidate.views
        ]
        features = Views(FeatureBlock(table.values) for _, table in tables)
        features.groups = self._inputs.covariates.groups
        features.directed, features.bands = self._get_layout(tables[0][0])
        predictor = self._registry.build(candidate.predictor)
        return FittedModel(
            views=tuple(FittedView(view, table.stages) for view, table in tables),
            predictor=predictor.fit(features, runner.split.train_labels[0]),
            rule=model.fit_rule(0),
            chosen=chosen_index,
            tuning_scores=model.tuning_scores[:, 0],
            members=members,
        )

    def _score_inner_folds(
        self,
        candidates: Sequence[ModelSpec],
        inner_folds: InnerFolds,
        member_scores: FloatArray | None,
    ) -> FloatArray:
        scorer = CandidateScorer(self._registry, self._inputs.covariates)
        source_indices: dict[ViewSpec, int] = {}
        for candidate in candidates:
            views = []
            for _, view in candidate.views:
                # A source is the view up to its last shared step, or else its feature method.
                step_count = len(plan_view(view, self._catalogue).shared[1:])
                source = view._replace(steps=view.steps[:step_count])
                index = source_indices.setdefault(source, len(source_indices))
                views.append(View(index, view.steps[step_count:], *self._get_layout(view)))
            scorer.add_candidate(Candidate(tuple(views), candidate.predictor))
        per_fold_sources = {}
        for source, index in source_indices.items():
            if plan_view(source, self._catalogue).per_inner_fold:
                per_fold_sources[source] = index
            else:
                table = self._compute_table(source, self._full_runner, member_scores)
                scorer.add_table(index, None, table.values, persistent=True)
        fold_scores = []
        for split in inner_folds.splits:
            runner = SplitRunner(split, self._inputs.covariates, self._registry)
            for source, index in per_fold_sources.items():
                table = self._compute_table(source, runner, member_scores)
                scorer.add_table(index, None, table.values, persistent=False)
            scores, outcomes = scorer.score_split(split, range(len(candidates)))
            if error := next((outcome.error for outcome in outcomes if outcome.error), ""):
                raise ValueError(error)
            fold_scores.append(scores)
        return np.concatenate(fold_scores, axis=-1)

    def _get_layout(self, view: ViewSpec) -> tuple[bool, tuple[str, ...]]:
        """Return whether the view's matrices are directed, and their bands."""
        if view.connectivity is None:
            return False, ()
        info = self._catalogue[view.connectivity.name]
        layout = info.get_output_layout(self._inputs.scans[view.atlas][0])
        return layout.directed, layout.bands

    def _compute_table(
        self, view: ViewSpec, runner: SplitRunner, member_scores: FloatArray | None
    ) -> FeatureTable:
        if view.connectivity:
            prepared = self._prepared[view._replace(steps=())]
            return runner.apply_steps(
                view.steps, runner.apply_feature_method(view.features, prepared)
            )
        values = self._inputs.nonimaging_features
        if member_scores is not None and view.features.name == MEMBER_SCORES:
            values = np.ascontiguousarray(member_scores[0])
        table = FeatureTable(values[runner.split.rows], CacheKey(view.features))
        return runner.apply_steps(view.steps, table)
