"""Scheduling the fold results that the store lacks, and storing them as they arrive."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import psutil

from fcbench.clients.registry import ServiceRegistry
from fcbench.errors import InputError
from fcbench.evaluation.batches import Batch, Experiment, PendingSplits, plan_batches
from fcbench.evaluation.connectivity import ConnectivityCache
from fcbench.evaluation.evaluation import Evaluation
from fcbench.evaluation.fold_results import Failure, FoldResult, FoldStore
from fcbench.executors.executor import POLL_INTERVAL_SECONDS, Executor, Job, RunningJobs
from fcbench.progress import JobProgress, Progress, Work
from fcbench.study.configurations import Configuration

# The queued work is divided into at least this many jobs per worker, to balance the load.
MIN_JOBS_PER_WORKER = 4
CGROUP_ROOT = Path("/sys/fs/cgroup")
PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")


@dataclass
class Evaluator:
    """Computes evaluations on an executor, reusing the fold results in `store`."""

    executor: Executor
    get_services: Callable[[], ServiceRegistry]
    store: FoldStore
    progress: Progress
    max_workers: int | None
    is_local: bool
    """Whether the services use this machine's memory."""
    connectivity: ConnectivityCache = field(default_factory=ConnectivityCache)
    computed_count: int = 0
    """The number of fold results that were not in the store."""

    def plan_batches(self, evaluations: Sequence[Evaluation]) -> list[Batch]:
        """Group the fold results that the store lacks into batches."""
        return list(plan_batches(evaluations, self.store, self.get_services(), self.connectivity))

    def create_batch(self, pending_splits: PendingSplits) -> Batch:
        return Batch(pending_splits, self.get_services(), self.connectivity)

    def compute_worker_limit(self, batches: Sequence[Batch]) -> int | None:
        """Return the maximum number of workers. Raise `InputError` if none fits in memory."""
        if not (self.is_local and batches):
            return self.max_workers
        largest = max(batches, key=lambda batch: batch.cost.estimate_memory_bytes(1))
        required, available = largest.cost.estimate_memory_bytes(1), get_available_memory()
        if required > available:
            methods = ", ".join(dict.fromkeys(c.method for c in largest.configurations))
            raise InputError(
                f"dataset {largest.evaluations[0].cohort.name!r}: {methods} would need about "
                f"{required / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is available. "
                "Use a larger `step`, fewer `frames`, regions or subjects, a smaller grid, or a "
                "larger machine."
            )
        return min(self.executor.planned_worker_count, int(available // required))

    def evaluate(
        self, evaluations: Sequence[Evaluation]
    ) -> Iterator[tuple[Evaluation, Configuration, list[FoldResult] | Failure]]:
        """Yield each configuration's results, in fold order, as soon as they are complete."""
        batches = self.plan_batches(evaluations)
        queue = JobQueue(batches, self)
        pending = {experiment for batch in batches for experiment in batch.experiments}
        del batches  # The queue frees each batch's tables when it is done.
        experiments = (Experiment(e, c) for e in evaluations for c in e.configurations)
        finished: dict[Experiment, Failure | None] = {
            experiment: None for experiment in experiments if experiment not in pending
        }
        while queue or finished:
            queue.submit_jobs()  # First, so that the workers are busy while the caller is.
            for (evaluation, configuration), failure in finished.items():
                keys = evaluation.compute_result_keys(configuration)
                results = failure or list(map(self.store.get_fold_result, keys))
                yield evaluation, configuration, results
            finished = queue.poll_finished()

    def store_results(self, fold_results: Mapping[str, FoldResult]) -> None:
        self.store.put_fold_results(fold_results)
        self.computed_count += len(fold_results)


class JobQueue:
    """Divides batches into jobs, and isolates the configurations that crash a service.

    When a batch of several experiments fails, each unfinished one is retried as a batch of its
    own after all other work. The queue is true while any batch remains.

    One batch of each plug-in, its pilot, has priority until the plug-in's cost has been measured.
    """

    def __init__(self, batches: Sequence[Batch], evaluator: Evaluator) -> None:
        self._batches = list(batches)
        self._evaluator = evaluator
        self._worker_limit = evaluator.compute_worker_limit(batches)
        self._running_jobs = RunningJobs(evaluator.executor)
        self._running_counts: Counter[Batch] = Counter()
        self._to_isolate: list[PendingSplits] = []
        self._progress = evaluator.progress
        self._prediction_time = -math.inf
        self._pilots = self._select_pilots()

    def __bool__(self) -> bool:
        return bool(self._batches or self._to_isolate)

    def submit_jobs(self) -> None:
        """Submit jobs until the workers are saturated."""
        if not self:
            return
        if not self._batches:
            self._batches = list(map(self._evaluator.create_batch, self._to_isolate))
            self._to_isolate = []
        available_count = self._evaluator.executor.count_workers()
        worker_count = min(available_count, self._worker_limit or available_count)
        # Spare jobs hide the driver's latency, but any idle worker would run them.
        max_jobs = 2 * worker_count if worker_count == available_count else worker_count
        queued_seconds = sum(batch.queued_seconds for batch in self._batches)
        target_seconds = queued_seconds / (MIN_JOBS_PER_WORKER * worker_count)
        # A plug-in may take seconds per scan, so even a small cohort is divided among all workers.
        min_job_count = MIN_JOBS_PER_WORKER * available_count
        is_unmeasured = self._progress.model.get_unmeasured_plugins
        pilots = [batch for batch, work in self._pilots.items() if any(map(is_unmeasured, work))]
        if pilots:  # A spare job would delay the next pilot.
            max_jobs = worker_count
        # An active batch holds its tables in memory, so at most one per worker is active.
        for batch in islice(dict.fromkeys([*pilots, *self._batches]), worker_count):
            batch_limit = math.ceil(max_jobs / max(1, len(pilots)))
            while len(self._running_jobs) < max_jobs and self._running_counts[batch] < batch_limit:
                split_count = self._choose_job_size(batch, worker_count, target_seconds)
                if not (job_and_work := batch.create_job(split_count, min_job_count)):
                    break
                self._submit_job(batch, *job_and_work)
        self._update_progress(worker_count)

    def poll_finished(self) -> dict[Experiment, Failure | None]:
        """Wait briefly for a job, store its results, and return the experiments that ended."""
        # A batch whose connectivity failed in another batch's job may have no job of its own.
        changed_batches = [*self._batches[:1], *self._pilots]
        finished_jobs = self._running_jobs.poll_finished() if self._running_jobs else ()
        for (batch, job_progress), job, result in finished_jobs:
            job_progress.durations = result.durations
            self._progress.record_durations(job_progress)
            self._running_counts[batch] -= 1
            self._evaluator.store_results(batch.receive_result(job, result))
            changed_batches.append(batch)
        finished: dict[Experiment, Failure | None] = {}
        for batch in dict.fromkeys(changed_batches):
            finished |= batch.finished
            batch.finished = {}
            if not self._running_counts[batch]:
                finished.update(self._retire_batch(batch))
        return finished

    def _submit_job(self, batch: Batch, job: Job, work: Sequence[Work]) -> None:
        durations: list[float] = []
        setup_seconds = self._progress.model.default_ratio * batch.cost.prepare_seconds
        job = job._replace(durations=durations, setup_seconds=setup_seconds)
        self._running_counts[batch] += 1
        self._running_jobs.submit((batch, JobProgress(work, durations)), job)

    def _select_pilots(self) -> dict[Batch, list[Work]]:
        """Return the first batch of each plug-in whose cost is unknown, with that work."""
        pilots, model = defaultdict(list), self._progress.model
        visited: set[Hashable] = set()
        piloted_names = {frozenset[str]()}
        for batch in self._batches if model.plugin_names else ():
            for work in batch.list_queued_work(1, visited):
                if (names := model.get_unmeasured_plugins(work)) not in piloted_names:
                    piloted_names.add(names)
                    pilots[batch].append(work)
        return pilots

    def _update_progress(self, worker_count: int) -> None:
        now, jobs = time.monotonic(), [job for (_, job), _ in self._running_jobs.values()]
        for job in jobs[:worker_count]:  # The later ones are waiting for a worker.
            job.start_time = job.start_time or now
        if now - self._prediction_time >= POLL_INTERVAL_SECONDS:
            queued = list_queued_work(self._batches, worker_count, set())
            self._progress.update_prediction(queued, jobs, worker_count)
            self._prediction_time = time.monotonic()

    def _retire_batch(self, batch: Batch) -> dict[Experiment, Failure]:
        """Remove an idle `batch` if it cannot continue, and return the experiments that failed."""
        failures, pending = batch.find_connectivity_failures(), batch.pending_splits
        if pending and not (failures or batch.error):
            return {}
        self._batches.remove(batch)
        self._pilots.pop(batch, None)
        del self._running_counts[batch]
        if failures:
            if remaining := {e: splits for e, splits in pending.items() if e not in failures}:
                self._batches.append(self._evaluator.create_batch(remaining))
            return failures
        if len(batch.experiments) == 1:
            return dict.fromkeys(pending, Failure(batch.error))
        self._to_isolate += [{experiment: splits} for experiment, splits in pending.items()]
        return {}

    def _choose_job_size(self, batch: Batch, worker_count: int, target_seconds: float) -> int:
        """Return the next job's split count, so that it outlasts its own preparation."""
        if not batch.queued_split_count:
            return 0
        job_count = math.ceil(
            batch.queued_seconds / max(target_seconds, batch.cost.prepare_seconds)
        )
        new_job_count = max(1, min(job_count, worker_count) - self._running_counts[batch])
        return math.ceil(batch.queued_split_count / new_job_count)


def list_queued_work(
    batches: Sequence[Batch], worker_count: int, visited: set[Hashable]
) -> list[Work]:
    """Return the work that is in no job, without the connectivity in `visited`."""
    job_count = min(
        worker_count, math.ceil(MIN_JOBS_PER_WORKER * worker_count / max(1, len(batches)))
    )
    return [work for batch in batches for work in batch.list_queued_work(job_count, visited)]


def get_available_memory() -> float:
    """Return the available bytes, within any limit of a container or batch job."""
    used_bytes = psutil.Process().memory_info().rss
    remaining_bytes = (limit - used_bytes for limit in _read_cgroup_limits())
    return min([psutil.virtual_memory().available, *remaining_bytes])


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's control group and its ancestors."""
    lines = PROCESS_CGROUP_FILE.read_text().splitlines() if PROCESS_CGROUP_FILE.exists() else ()
    for line in lines:
        _, controllers, group_path = line.split(":", 2)
        group = Path(group_path.lstrip("/"))
        for directory in (group, *group.parents):
            for name in ("memory.max", "memory.limit_in_bytes"):  # cgroup v2 and v1.
                file = CGROUP_ROOT / controllers / directory / name
                if file.is_file() and (limit := file.read_text().strip()).isdigit():
                    yield int(limit)
