"""Grouping pending work into batches of configurations that share their connectivity."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fcbench.clients.registry import ServiceRegistry
from fcbench.cohorts.cohort import ScanSet
from fcbench.evaluation.connectivity import ConnectivityCache, estimate_connectivity
from fcbench.evaluation.costs import build_connectivity_work, estimate_cost
from fcbench.evaluation.evaluation import Evaluation, compute_digest
from fcbench.evaluation.fold_results import Failure, FoldResult, FoldStore
from fcbench.evaluation.scoring import BatchInputs, SplitRequest, score_splits
from fcbench.evaluation.shards import (
    ConnectivityKey,
    InvariantTable,
    Shard,
    TableBuilder,
    extract_shards,
    split_into_shards,
)
from fcbench.evaluation.view_plans import (
    TableSource,
    can_retain_tables,
    group_by_predictors,
    route_views,
)
from fcbench.executors.executor import Job, JobResult
from fcbench.progress import Work
from fcbench.study.configurations import Configuration
from fcbench.study.model_spec import COVARIATES
from fcbench_services.domain.arrays import IntArray
from fcbench_services.domain.diagnostics import WorkOutcome
from fcbench_services.domain.people import Kind
from fcbench_services.domain.splits import Split
from fcbench_services.domain.stages import StageSpec


class Experiment(NamedTuple):
    """One configuration of one evaluation."""

    evaluation: Evaluation
    configuration: Configuration


type PendingSplits = dict[Experiment, set[int]]
"""Indices into the evaluation's `splits`."""


class Batch:
    """Experiments that are scored together. Their evaluations differ only in their targets.

    The first jobs estimate the static connectivity that `cache` lacks. The next compute the tables
    that are the same in every split, by shard. The others score the splits.
    """

    def __init__(
        self, pending_splits: PendingSplits, services: ServiceRegistry, cache: ConnectivityCache
    ) -> None:
        self.experiments = list(pending_splits)
        self.evaluations = list(dict.fromkeys(e.evaluation for e in self.experiments))
        self.configurations = list(dict.fromkeys(e.configuration for e in self.experiments))
        self.pending_splits = pending_splits
        """An experiment is removed when it has finished or failed."""
        self.finished: dict[Experiment, Failure | None] = {}
        """The experiments that are no longer pending, until the queue takes them."""
        self.error = ""
        self._cache = cache
        evaluation = max(self.evaluations, key=lambda e: len(e.splits[0].inner_folds))
        self._evaluation = evaluation
        self._routes = route_views(self.configurations, evaluation.mode, services)
        target_count = sum(len(e.targets) for e in self.evaluations)
        self.cost = estimate_cost(
            evaluation, self.configurations, self._routes, services, target_count
        )
        self._sources = list(dict.fromkeys(route.source for route in self._routes.values()))
        self._invariant_sources = [s for s in self._sources if s.is_split_invariant]
        self._cohort = cohort = evaluation.cohort
        self._pending_connectivities = {
            ConnectivityKey(source.atlas, estimator): cohort.scans[source.atlas]
            for source in self._sources
            if (estimator := source.connectivity)
            if services.stages[estimator.name].gives not in (Kind.SERIES, Kind.SEQUENCE)
        }
        self._layouts = {
            source: services.stages[source.connectivity.name].get_output_layout(
                cohort.scans[source.atlas].subjects[0]
            )
            for source in self._sources
            if source.connectivity
        }
        self._tables = TableBuilder(len(cohort), cohort.first_scans.cache_directory)
        shards = [np.arange(len(cohort))] if evaluation.leaky else split_into_shards(cohort)
        self._shard_work, self._first_split_work, self._split_work = self._build_work(len(shards))
        self._queued_shards = shards if self._invariant_sources else []
        self._pending_shard_count = len(self._queued_shards)
        self._queued_splits = sorted(set().union(*pending_splits.values()))

    @property
    def queued_split_count(self) -> int:
        """The number of pending outer splits that are in no job."""
        return len(self._queued_splits)

    @property
    def queued_seconds(self) -> float:
        """The estimated duration of the pending work that is in no job."""
        seconds = sum(self.cost.connectivity_seconds[key] for key in self._pending_connectivities)
        seconds += len(self._queued_shards) * self._shard_work.seconds
        return seconds + self.queued_split_count * self.cost.split_seconds

    def list_queued_work(self, job_count: int, visited: set[Hashable]) -> list[Work]:
        """Return the work that is in no job, if the splits are divided into `job_count` jobs.

        Batches share connectivity, so this omits that in `visited`, to which it adds its own.
        """
        work = []
        for key, scans in self._pending_connectivities.items():
            if (key.estimator, scans) not in visited:
                visited.add((key.estimator, scans))
                scan_count = self._cache.count_unassigned(key.estimator, scans)
                work.append(self._build_connectivity_work(key, 1)._replace(quantity=scan_count))
        job_count = min(job_count, self.queued_split_count)
        work += [
            self._shard_work._replace(quantity=len(self._queued_shards)),
            self._first_split_work._replace(quantity=job_count),
            self._split_work._replace(quantity=self.queued_split_count - job_count),
        ]
        return [item for item in work if item.quantity]

    def find_connectivity_failures(self) -> dict[Experiment, Failure]:
        """Return the pending experiments that use an estimator that failed on their scans."""
        return {
            experiment: Failure(error)
            for key, scans in self._pending_connectivities.items()
            if (error := self._cache.get_error(key.estimator, scans))
            for experiment in self.pending_splits
            if any((v.atlas, v.connectivity) == key for v in experiment.configuration.views)
        }

    def create_job(self, split_count: int, min_job_count: int) -> tuple[Job, list[Work]] | None:
        """Return the next job of the first unfinished phase, if any, with the work of each input.

        A job has up to `split_count` splits. An estimator's scans are divided among at least
        `min_job_count` jobs.
        """
        if self.error or not self.pending_splits or self.find_connectivity_failures():
            return None
        for key, scans in list(self._pending_connectivities.items()):
            if job := self._cache.create_job(key.estimator, scans, min_job_count):
                [(_, subset)] = job.inputs
                return job, [self._build_connectivity_work(key, len(subset.subjects))]
            if self._cache.is_complete(key.estimator, scans):
                del self._pending_connectivities[key]
        if self._pending_connectivities:  # The jobs that it awaits may be another batch's.
            return None
        if self._queued_shards:
            shard = self._build_shard(self._queued_shards.pop(0))
            return Job(extract_shards, [shard]), [self._shard_work]
        if self._pending_shard_count or not self._queued_splits:
            return None
        inputs = list(map(self._build_request, self._queued_splits[:split_count]))
        del self._queued_splits[:split_count]
        job = Job(score_splits, inputs, [self._inputs, *self._fitted_scans])
        return job, [self._first_split_work, *[self._split_work] * (len(inputs) - 1)]

    def receive_result(self, job: Job, result: JobResult) -> dict[str, FoldResult]:
        """Return the fold results of `job` by key, and queue the inputs that it did not reach."""
        if job.function is estimate_connectivity:
            self._cache.receive_result(job, result)
            return {}
        self.error = self.error or result.error
        completed = list(zip(job.inputs, result.outputs, strict=False))
        remaining_inputs = job.inputs[len(completed) :]
        if job.function is extract_shards:
            self._queued_shards += [shard.rows for shard in remaining_inputs]
            self._pending_shard_count -= len(completed)
            for shard, tables in completed:
                self._tables.add_shard(shard.rows, tables)
            return {}
        self._queued_splits[:0] = [request.split_index for request in remaining_inputs]
        fold_results = {}
        for (split_index, _), outcomes in completed:
            for index, outcome in outcomes.items():
                evaluation, configuration = experiment = self.experiments[index]
                if isinstance(outcome, FoldResult):
                    outer = evaluation.splits[split_index]
                    fold_results[evaluation.compute_result_key(configuration, outer)] = outcome
                self._finish_split(experiment, split_index, outcome)
        return fold_results

    def _finish_split(
        self, experiment: Experiment, split_index: int, outcome: FoldResult | Failure
    ) -> None:
        failure = outcome if isinstance(outcome, Failure) else None
        if splits := self.pending_splits.get(experiment):
            splits.remove(split_index)
            if failure or not splits:
                del self.pending_splits[experiment]
                self.finished[experiment] = failure

    def _build_connectivity_work(self, key: ConnectivityKey, scan_count: int) -> Work:
        seconds = self.cost.connectivity_seconds[key] * scan_count / len(self._cohort)
        return build_connectivity_work(key.estimator, seconds, 1)

    def _build_work(self, shard_count: int) -> tuple[Work, Work, Work]:
        """Return the work of a shard, of a job's first split with its set-up, and of another."""
        static_names = {key.estimator.name for key in self._pending_connectivities}
        specs = (spec for s in self._invariant_sources for spec in (s.connectivity, *s.chain))
        shard_names = frozenset(spec.name for spec in specs if spec) - static_names
        all_names = frozenset(s.name for c in self.configurations for s in c.spec.list_all_stages())
        split_names, cost = all_names - static_names - shard_names, self.cost
        return (
            Work("shard", shard_names, cost.invariant_seconds / shard_count),
            Work("first split", split_names, cost.prepare_seconds + cost.split_seconds),
            Work("split", split_names, cost.split_seconds),
        )

    def _build_request(self, split_index: int) -> SplitRequest:
        indices = defaultdict(list)
        for index, experiment in enumerate(self.experiments):
            if split_index in self.pending_splits.get(experiment, ()):
                indices[experiment.evaluation].append(index)
        targets = [(e.splits[split_index], e.cohort.task, indices[e]) for e in indices]
        return SplitRequest(split_index, targets)

    def _build_shard(self, rows: IntArray) -> Shard:
        cohort, split = self._cohort, Split.make_test_only(len(rows))
        if self._evaluation.leaky:  # All subjects are training rows.
            split = Split(
                split.test, split.train, cohort.target[None, rows], None, cohort.task.target_type
            )
        scans = {name: scans.select_subjects(rows) for name, scans in self._invariant_scans.items()}
        return Shard(rows, scans, cohort.covariates.take(rows), split, self._invariant_sources)

    def _collect_scans(self, sources: Iterable[TableSource]) -> dict[str, ScanSet]:
        """Return the input of `sources`, by atlas."""
        estimators: dict[str, set[StageSpec]] = defaultdict(set)
        for source in sources:
            if source.connectivity:
                estimators[source.atlas].add(source.connectivity)
        return {
            atlas: self._cache.attach_matrices(self._cohort.scans[atlas], estimators[atlas])
            for atlas in estimators
        }

    @cached_property
    def _invariant_scans(self) -> dict[str, ScanSet]:
        return self._collect_scans(self._invariant_sources)

    @cached_property
    def _fitted_scans(self) -> list[ScanSet]:
        scans = self._collect_scans(self._inputs.fitted_sources)
        return [scans[atlas] for atlas in self._inputs.atlases]

    @cached_property
    def _inputs(self) -> BatchInputs:
        specs = [experiment.configuration.spec for experiment in self.experiments]
        tables = self._tables.build_tables() | {
            source: InvariantTable(self._cohort.nonimaging_features, WorkOutcome())
            for source in self._sources
            if source.chain[0].name == COVARIATES
        }
        with_attributions = self._evaluation.with_attributions
        return BatchInputs(
            specs, self._routes, tables, self._cohort.covariates, with_attributions, self._layouts
        )


def plan_batches(
    evaluations: Iterable[Evaluation],
    store: FoldStore,
    services: ServiceRegistry,
    cache: ConnectivityCache,
) -> Iterator[Batch]:
    """Yield the batches that compute all fold results that `store` lacks."""
    # By the evaluations' inputs other than the target, and then by configuration.
    pending: dict[Hashable, dict[Configuration, PendingSplits]] = defaultdict(dict)
    for evaluation in evaluations:
        by_configuration = pending[_compute_sharing_key(evaluation)]
        for configuration in evaluation.configurations:
            keys = evaluation.compute_result_keys(configuration)
            if splits := {index for index, key in enumerate(keys) if key not in store}:
                experiment = Experiment(evaluation, configuration)
                by_configuration.setdefault(configuration, {})[experiment] = splits
    for by_configuration in pending.values():
        for connectivity_group in group_by_connectivity(by_configuration):
            for group in group_by_predictors(connectivity_group, services):
                is_shared = can_retain_tables(group, services)
                parts: dict[Evaluation | None, PendingSplits] = defaultdict(dict)
                for configuration in group:
                    for experiment, splits in by_configuration[configuration].items():
                        parts[None if is_shared else experiment.evaluation][experiment] = splits
                yield from (Batch(part, services, cache) for part in parts.values())


def _compute_sharing_key(evaluation: Evaluation) -> Hashable:
    """Return a key that is equal for evaluations whose work is equal until it reads a target."""
    if evaluation.leaky:  # Its tables depend on the target.
        return evaluation
    cohort, covariates = evaluation.cohort, evaluation.cohort.covariates
    arrays = [covariates.confounds, covariates.sites, covariates.groups, cohort.nonimaging_features]
    arrays += [rows for fold in evaluation.folds for rows in (fold.train, fold.test)]
    return (
        tuple((atlas, scans.digest) for atlas, scans in cohort.scans.items()),
        compute_digest(array for array in arrays if array is not None),
        evaluation.mode,
        evaluation.with_attributions,
    )


def group_by_connectivity(configurations: Collection[Configuration]) -> list[list[Configuration]]:
    """Group each configuration with the largest one whose estimators include all of its own."""
    required = {c: frozenset((v.atlas, v.stages[0]) for v in c.views) for c in configurations}
    supersets = defaultdict(list)
    for estimators in sorted(dict.fromkeys(required.values()), key=len, reverse=True):
        for estimator in estimators:
            supersets[estimator].append(estimators)
    groups = defaultdict(list)
    for configuration, estimators in required.items():
        largest = next(s for s in supersets[min(estimators, key=repr)] if estimators <= s)
        groups[largest].append(configuration)
    return list(groups.values())
