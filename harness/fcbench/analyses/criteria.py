"""The criteria besides prediction: the reliability of a method's features, and their QC-FC.

Both describe the feature method's output, before any step. A stage that needs a fit sees neither
the target nor which scans share a subject. No score depends on the criteria, and a failure only
leaves a row without values.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fcbench.analyses.performance import ResultTables, get_row_key, list_test_rows, make_table
from fcbench.clients.registry import ServiceRegistry
from fcbench.cohorts.cohort import Cohort, ScanSet
from fcbench.cohorts.repeats import SubjectScans, pair_sessions, split_halves
from fcbench.evaluation.costs import estimate_extraction_cost
from fcbench.evaluation.evaluation import Evaluation, compute_digest, compute_key
from fcbench.evaluation.evaluator import Evaluator, get_available_memory
from fcbench.evaluation.features import Extraction, extract_features
from fcbench.evaluation.shards import InvariantTable
from fcbench.executors.executor import Job, run_jobs
from fcbench.session import Session
from fcbench.statistics.criteria import (
    MIN_SAMPLE_SIZE,
    ScanFeatures,
    compute_qc_fc,
    estimate_icc,
    estimate_identification,
)
from fcbench.statistics.descriptive import select_independent_rows
from fcbench.statistics.samples import ConfigurationKey, get_interval_columns
from fcbench.study.adaptation import get_timing_mismatch_reason
from fcbench.study.configurations import Configuration
from fcbench.study.model_spec import ModelSpec, ViewSpec
from fcbench.study.pipeline import MEMBER_SCORES, get_numerical_versions, select_device
from fcbench.study.scan_lengths import (
    equalize_window_counts,
    find_length_violation,
    needs_equal_lengths,
)
from fcbench.study.settings import ReliabilitySettings
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.attributions import Level
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.stages import Stages, StageSpec, Trait, list_required_libraries
from fcbench_services.domain.targets import TargetType
from fcbench_services.domain.windows import get_length_in_frames

CRITERIA_VERSION = 2
"""Part of every key. Increment it when equal features would give other values."""
MAX_MOTION_CORRELATION = 0.99
"""A confound that is more correlated with `motion` is motion itself, and so is no covariate."""
FAILURE_PREFIX = "it failed: "
SUPERVISED_REASON = "its features are fitted to the target"

type Cells = dict[str, Any]
"""Part of a table's row, by column."""


class Reliability:
    """The ICC and identification accuracy between two scans of each subject."""

    table_name = "reliability"
    title = "reliability"
    scans_per_subject = 2

    def __init__(self, cohort: Cohort, settings: ReliabilitySettings) -> None:
        self.cells: Cells = {"between": settings.between}
        self.requirement = "two sessions" if settings.between == "sessions" else "time series"
        self.arguments: Sequence[FloatArray] = ()
        self._cohort, self._settings = cohort, settings
        self._halves: dict[tuple[str, object], SubjectScans] = {}

    @cached_property
    def _sessions(self) -> Mapping[str, SubjectScans]:
        return pair_sessions(self._cohort, self._settings.sessions)

    def select_scans(self, view: ViewSpec) -> tuple[ViewSpec, SubjectScans]:
        if self._settings.between == "sessions":
            return view, self._sessions[view.atlas]
        estimator = view.stages[0]
        if (key := (view.atlas, estimator.get("frames"))) not in self._halves:
            self._halves[key] = {
                row: split_halves(subject, get_length_in_frames(estimator, "frames", subject.tr))
                for row, subject in enumerate(self._cohort.scans[view.atlas].subjects)
                if subject.kind is Kind.SERIES
            }
        if estimator.get("frames") is not None:
            view = view._replace(connectivity=estimator.with_values(frames=None))
        return view, self._halves[key]

    @staticmethod
    def summarise_features(views: Sequence[ScanFeatures]) -> Cells:
        icc, accuracy = estimate_icc(views), estimate_identification(views)
        if np.isnan(icc[0]):
            return {"reason": "no feature varies between the scans"}
        names = get_interval_columns("icc", "identification_accuracy")
        cells: Cells = dict(zip(names, (*icc, *accuracy), strict=True))
        if np.isnan(accuracy[0]):
            cells["reason"] = f"identification needs at least {MIN_SAMPLE_SIZE} features"
        return cells


class QcFc:
    """The features' partial correlations with motion, across subjects."""

    table_name = "qc_fc"
    title = "QC-FC"
    scans_per_subject = 1

    def __init__(self, cohort: Cohort, motion: FloatArray) -> None:
        self.cells: Cells = {}
        self.requirement = "`motion` and every confound"
        self._cohort = cohort
        confounds, sites = cohort.covariates.confounds, cohort.covariates.sites
        correlations = pd.DataFrame(np.column_stack([motion, confounds])).corr().to_numpy()[0, 1:]
        is_motion = np.abs(correlations) > MAX_MOTION_CORRELATION
        covariates = np.hstack([confounds[:, ~is_motion], sites[:, None] == np.unique(sites)])
        self.arguments = motion, covariates
        self._rows = np.flatnonzero(np.isfinite(motion + covariates.sum(axis=1))).tolist()

    def select_scans(self, view: ViewSpec) -> tuple[ViewSpec, SubjectScans]:
        subjects = self._cohort.scans[view.atlas].subjects
        return view, {row: [subjects[row]] for row in self._rows}

    @staticmethod
    def summarise_features(views: Sequence[ScanFeatures], *arguments: FloatArray) -> Cells:
        effect = compute_qc_fc(views, *arguments)
        if np.isnan(effect.median_abs_qc_fc):
            return {"reason": "given the confounds and site, motion or every feature is constant"}
        cells = effect._asdict()
        if np.isnan(effect.distance_dependence):
            cells["reason"] = "distance dependence needs edges, and an atlas with coordinates"
        return cells


type Criterion = Reliability | QcFc
"""A criterion on one cohort.

`select_scans` returns the view to apply and the scans of each subject that meets the `requirement`.
A worker then calls `summarise_features` with the features and those subjects' rows of `arguments`.
Every row of the table also gets the `cells`.
"""


def list_criteria(cohort: Cohort, settings: ReliabilitySettings | None) -> list[Criterion]:
    criteria: list[Criterion] = [Reliability(cohort, settings)] if settings else []
    return criteria if cohort.motion is None else [*criteria, QcFc(cohort, cohort.motion)]


class FeatureGroup(NamedTuple):
    """Configurations that differ only after their features."""

    views: Sequence[ViewSpec]
    """Those of the first configuration that read scans."""
    configurations: list[Configuration]
    reason: str
    """Why the criteria do not apply, or an empty string."""


def group_by_features(
    candidates: Mapping[Configuration, ModelSpec], stages: Stages
) -> list[FeatureGroup]:
    """Group configurations by the features of the given candidate of each."""
    groups: dict[object, FeatureGroup] = {}
    for configuration, spec in candidates.items():
        views = {v._replace(steps=()): v for _, v in spec.views if v.connectivity}
        reason = _get_exemption_reason(spec, stages)
        group = FeatureGroup(list(views.values()), [], reason)
        groups.setdefault(reason or tuple(views), group).configurations.append(configuration)
    return list(groups.values())


def _get_exemption_reason(spec: ModelSpec, stages: Stages) -> str:
    for info in (stages[view.features.name] for _, view in spec.views):
        if info.gives is not Kind.FEATURES:
            return "its predictor takes series, so it has no features"
        # `extract_features` tests whether a plug-in uses the target that it is passed.
        if info.name == MEMBER_SCORES or (
            Trait.READS_LABELS in info.traits and not info.plugin_file
        ):
            return SUPERVISED_REASON
    return "" if spec.reads_scans else "it reads no scan"


class _Request(NamedTuple):
    """The input of the job that computes one criterion of one `FeatureGroup`."""

    extractions: Sequence[Extraction]
    target_type: TargetType
    summarise_features: Callable[..., Cells]
    arguments: Sequence[FloatArray]
    subject_count: int
    scans_per_subject: int


class _Task(NamedTuple):
    key: str
    request: _Request
    inputs: Sequence[tuple[StageSpec, ScanSet]]
    """The connectivity estimator and the scans of each of the request's `extractions`."""
    seconds: float
    memory_bytes: float


class CriteriaRunner:
    """Computes the criteria of one dataset, once for all outcomes that have the same subjects."""

    def __init__(self, session: Session, evaluator: Evaluator) -> None:
        self._session, self._evaluator = session, evaluator
        # Equal scans are one object, so that their cached connectivity shares one memory limit.
        self._scan_sets: dict[tuple[str, str], ScanSet] = {}

    def build_tables(
        self, groups: Mapping[Evaluation, Sequence[FeatureGroup]]
    ) -> Iterator[tuple[ConfigurationKey, ResultTables]]:
        """Yield the row of each configuration and criterion."""
        plans = [
            (main, criterion, group, group.reason or self._plan_task(main, criterion, group))
            for main in groups
            for criterion in list_criteria(main.cohort, self._session.study.reliability)
            for group in groups[main]
        ]
        store = self._evaluator.store
        tasks = {task.key: task for *_, task in plans if isinstance(task, _Task)}
        errors = self._run_tasks([t for t in tasks.values() if t.key not in store])
        for main, criterion, group, task in plans:
            cells: Cells = {"reason": task if isinstance(task, str) else errors.get(task.key, "")}
            if isinstance(task, _Task) and task.key not in errors:
                cells |= {name: value.item() for name, value in store.get_arrays(task.key).items()}
            counts = {name: pd.array([cells.get(name)], "Int64") for name in ("n", "n_features")}
            for key in (get_row_key(main, c) for c in group.configurations):
                yield key, {criterion.table_name: make_table(key, cells | criterion.cells | counts)}

    def _plan_task(
        self, main: Evaluation, criterion: Criterion, group: FeatureGroup
    ) -> _Task | str:
        """Select the subjects and their scans, or return why there are too few."""
        cohort, stages = main.cohort, self._session.stages
        selections = list(map(criterion.select_scans, group.views))
        if len(_select_rows(main, selections)) < MIN_SAMPLE_SIZE:
            return f"fewer than {MIN_SAMPLE_SIZE} unrelated subjects have {criterion.requirement}"
        selections = [_adapt_to_lengths(view, scans, stages) for view, scans in selections]
        if len(rows := _select_rows(main, selections)) < MIN_SAMPLE_SIZE:
            return "the compared scans are too short for its `window` or `frames`"
        scan_sets, extractions = [], []
        for view, by_row in selections:
            subjects = chain(*zip(*(by_row[row] for row in rows.tolist()), strict=True))
            scans = replace(cohort.scans[view.atlas], subjects=tuple(subjects))
            scan_sets.append(self._scan_sets.setdefault((view.atlas, scans.digest), scans))
            extractions.append(Extraction.from_view(view, scans, stages))
        arguments = [values[rows] for values in criterion.arguments]
        target_type = cohort.task.target_type
        coordinates = [scans.regions.coordinates for scans in scan_sets]
        specs = [spec for view in group.views for spec in view.stages[:2]]
        device = select_device(specs, stages, self._session.study.device)
        key = compute_key(
            (criterion.table_name, CRITERIA_VERSION, target_type),
            [extraction.source for extraction in extractions],
            [scans.digest for scans in scan_sets],
            compute_digest([*arguments, *(np.empty(0) if c is None else c for c in coordinates)]),
            get_numerical_versions(list_required_libraries(specs, stages), device),
            sorted({token for c in group.configurations for token in c.tokens}),
        )
        _, extraction_work, memory_bytes = estimate_extraction_cost(
            cohort, group.views, self._services, criterion.scans_per_subject * len(rows)
        )
        summarise, counts = criterion.summarise_features, (len(rows), criterion.scans_per_subject)
        request = _Request(extractions, target_type, summarise, arguments, *counts)
        estimators = [e.source.connectivity for e in extractions if e.source.connectivity]
        inputs = list(zip(estimators, scan_sets, strict=True))
        return _Task(key, request, inputs, extraction_work.seconds, memory_bytes)

    @cached_property
    def _services(self) -> ServiceRegistry:
        return self._session.driver.get_services()

    def _run_tasks(self, tasks: Sequence[_Task]) -> dict[str, str]:
        """Store the result of each task, and return the reasons why the others failed, by key."""
        available_bytes = get_available_memory() if self._session.is_local else math.inf
        errors = {
            task.key: f"it would need about {task.memory_bytes / 1e9:.1f} GB of memory"
            for task in tasks
            if task.memory_bytes > available_bytes
        }
        tasks = sorted((t for t in tasks if t.key not in errors), key=lambda t: -t.seconds)
        if not tasks:
            return errors
        executor, cache = self._evaluator.executor, self._evaluator.connectivity
        max_job_count = min(
            self._session.study.workers or math.inf,
            available_bytes / max(task.memory_bytes for task in tasks),
        )
        static = (
            (estimator, scans)
            for task in tasks
            for estimator, scans in task.inputs
            if self._session.stages[estimator.name].gives not in (Kind.SERIES, Kind.SEQUENCE)
        )
        cache.estimate_missing(static, executor, max_job_count)

        def generate_jobs() -> Iterator[tuple[_Task, Job]]:
            for task in tasks:
                if error := next(filter(None, starmap(cache.get_error, task.inputs)), ""):
                    errors[task.key] = FAILURE_PREFIX + error
                    continue
                shared = [cache.attach_matrices(scans, [e]) for e, scans in task.inputs]
                yield task, Job(_compute_criteria, [task.request], shared)

        for task, _, result in run_jobs(executor, generate_jobs(), max_job_count):
            if result.error:
                errors[task.key] = FAILURE_PREFIX + result.error
            else:
                arrays = {name: np.array(value) for name, value in result.outputs[0].items()}
                self._evaluator.store.put_arrays(task.key, arrays)
        return errors


def _select_rows(main: Evaluation, selections: Iterable[tuple[ViewSpec, SubjectScans]]) -> IntArray:
    """Return the test subjects who have scans in every view, and only one of each group."""
    rows = np.arange(len(main.cohort))
    is_eligible = np.isin(rows, list_test_rows(main))
    for _, scans in selections:
        is_eligible &= np.isin(rows, list(scans))
    return np.sort(select_independent_rows([is_eligible], main.cohort.groups)[0])


def _adapt_to_lengths(
    view: ViewSpec, scans: SubjectScans, stages: Stages
) -> tuple[ViewSpec, SubjectScans]:
    """Drop the runs that are too short, and equalise the window counts if a stage needs that."""
    estimator = view.stages[0]

    def is_usable(subject: Person, run: Run) -> bool:
        if subject.kind is not Kind.SERIES:
            return True
        if subject.has_deleted_frames and get_timing_mismatch_reason(subject, view, stages):
            return False
        return not find_length_violation(run, subject.tr, estimator, stages)

    def filter_runs(by_row: SubjectScans) -> SubjectScans:
        filtered = {
            row: [subject.filter_runs(partial(is_usable, subject)) for subject in subjects]
            for row, subjects in by_row.items()
        }
        return {
            row: subjects for row, subjects in filtered.items() if all(s.runs for s in subjects)
        }

    scans = filter_runs(scans)
    if stages[estimator.name].gives is Kind.SEQUENCE and needs_equal_lengths(view, stages):
        estimator = equalize_window_counts(chain(*scans.values()), estimator)
        if estimator != view.connectivity:  # A run's only valid windows may have been cut off.
            scans = filter_runs(scans)
    return view._replace(connectivity=estimator), scans


def _compute_criteria(
    services: ServiceRegistry, requests: Iterable[_Request], *scan_sets: ScanSet
) -> Iterator[Cells]:
    """Yield the cells of each request. `scan_sets` has the input of each of its extractions."""
    return (_compute_cells(services, request, scan_sets) for request in requests)


def _compute_cells(
    services: ServiceRegistry, request: _Request, scan_sets: Sequence[ScanSet]
) -> Cells:
    is_held_out = np.arange(request.subject_count) % 2 == 1
    is_train = np.tile(~is_held_out, request.scans_per_subject)
    views, uses_held_out = [], False
    for extraction, scans in zip(request.extractions, scan_sets, strict=True):
        result = extract_features(services, extraction, scans, request.target_type, is_train)
        if result is None:
            return {"reason": SUPERVISED_REASON}
        table, is_fitted = result
        views.append(_locate_edges(table, extraction.layout, scans.regions.coordinates))
        uses_held_out |= is_fitted
    subject_count, arguments = request.subject_count, request.arguments
    if uses_held_out:
        views = [view._replace(values=view.values[~is_train]) for view in views]
        subject_count, arguments = int(is_held_out.sum()), [a[is_held_out] for a in arguments]
    if subject_count < MIN_SAMPLE_SIZE:
        return {"reason": f"fewer than {MIN_SAMPLE_SIZE} subjects are held out from its fit"}
    return request.summarise_features(views, *arguments) | {
        "n": subject_count,
        "n_features": sum(view.values.shape[1] for view in views),
        "level": "edges" if all(view.has_edges for view in views) else "features",
    }


def _locate_edges(
    table: InvariantTable, layout: ConnectivityLayout, coordinates: FloatArray | None
) -> ScanFeatures:
    values, _, sources = table
    if sources is None:  # A transformer plug-in may return the edges, but in any order.
        return ScanFeatures(values, has_edges=values.shape[1] == layout.edge_count)
    has_edges = sources.level is Level.EDGES and bool((sources.indices >= 0).all())
    if not has_edges or coordinates is None:
        return ScanFeatures(values, has_edges)
    first, second = (coordinates[regions[sources.indices]] for regions in layout.edge_regions)
    return ScanFeatures(values, distances=np.linalg.norm(first - second, axis=1))
