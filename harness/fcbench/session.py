"""A validated and planned study, with its services started."""

import sqlite3
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from joblib import cpu_count

from fcbench.clients.calls import ServiceError
from fcbench.clients.registry import ServiceConfig
from fcbench.cohorts.cohort import Cohort
from fcbench.cohorts.loading import load_cohorts
from fcbench.errors import InputError, convert_errors, prefix_errors
from fcbench.evaluation.costs import guess_study_seconds
from fcbench.evaluation.evaluator import Evaluator
from fcbench.evaluation.fold_results import FoldStore
from fcbench.evaluation.plan import DatasetPlan, plan_datasets
from fcbench.executors.executor import Executor, LocalExecutor, Worker
from fcbench.progress import Progress
from fcbench.study.pipeline import HARNESS_STAGES
from fcbench.study.settings import ServiceSettings
from fcbench.study.study import Study, read_plugins
from fcbench_services.domain.devices import Gpu
from fcbench_services.domain.snapshots import attach_plugin_files
from fcbench_services.domain.stages import Stages, Trait

GPU_BYTES_PER_WORKER = 4e9
"""By default, the GPUs' memory limits the number of local workers."""


@dataclass(frozen=True)
class Session:
    """The plans of a study, and the executor that runs them."""

    study: Study
    stages: Stages
    plans: list[DatasetPlan]
    executor: Executor
    driver: Worker
    """The driver's worker, whose services give the catalogue and the cost estimates."""
    is_local: bool
    gpus: list[Gpu]
    """Those of the services. A cluster's workers add theirs as they join."""
    progress: Progress

    def list_gpu_names(self) -> list[str]:
        return sorted({gpu.name for gpu in self.gpus})

    @contextmanager
    def open_evaluator(self, store_file: Path | str) -> Generator[Evaluator]:
        """Open the fold store in `store_file`, which may be `:memory:`."""
        with _explain_store_errors(store_file), closing(FoldStore(store_file)) as store:
            workers, get_services = self.study.workers, self.driver.get_services
            yield Evaluator(
                self.executor, get_services, store, self.progress, workers, self.is_local
            )


@contextmanager
def open_session(study: Study, progress: Progress | None = None) -> Generator[Session]:
    """Start the services, load the datasets and plan `study`."""
    with ExitStack() as resources:
        with prefix_errors(study.origin), convert_errors("services: {}", ServiceError):
            session = _start_session(study, progress or Progress(), resources)
        try:
            yield session
        except ServiceError as error:  # No single configuration caused it.
            raise ConnectionError(str(error)) from error


def _start_session(study: Study, progress: Progress, resources: ExitStack) -> Session:
    config = ServiceConfig(study.services.resolve_endpoints(), study.read_plugins(), study.device)
    driver = resources.enter_context(closing(Worker(config, index=0)))
    is_on_cluster = bool(study.cluster.scheduler or study.cluster.slurm)
    is_local = not (config.replica_count or is_on_cluster)
    cohorts = _load_datasets(study, progress)
    stages = _fetch_stages(driver, config)
    progress.model.plugin_names = frozenset(n for n, info in stages.items() if info.plugin_file)
    plans = plan_datasets(cohorts, study, stages)
    device_stages = _list_device_stages(plans, stages) if study.device != "cpu" else []
    executor: Executor
    gpus: list[Gpu] = []
    if is_on_cluster:
        study.cluster.check_installed()
        from fcbench.executors.cluster import DaskExecutor

        executor = DaskExecutor(study.cluster, config, study.workers, device_stages, gpus)
    else:
        gpus += driver.get_services().fetch_gpus(device_stages) if device_stages else []
        worker_count = study.workers or config.replica_count or _count_local_workers(gpus)
        executor = LocalExecutor(driver, config, worker_count)
    resources.callback(executor.close)
    return Session(study, stages, plans, executor, driver, is_local, gpus, progress)


def fetch_catalogue(plugins: Sequence[Path], addresses: Sequence[str]) -> Stages:
    """Return the built-in stages, and those of `plugins` and of the services at `addresses`."""
    config = ServiceConfig(
        ServiceSettings(addresses=list(addresses)).resolve_endpoints(), read_plugins(plugins)
    )
    with convert_errors("services: {}", ServiceError), closing(Worker(config, index=0)) as worker:
        return _fetch_stages(worker, config)


def _load_datasets(study: Study, progress: Progress) -> list[Cohort]:
    labels, scan_set_count = study.denoising_labels, 0
    for spec in study.datasets:
        with prefix_errors(f"dataset {spec.name}"):
            scan_set_count += len(spec.build_scan_specs(labels))
    guess_seconds = partial(guess_study_seconds, study, study.workers or int(cpu_count()))
    with progress.track_loading(scan_set_count, guess_seconds):
        return [cohort for spec in study.datasets for cohort in load_cohorts(spec, labels)]


def _list_device_stages(plans: Sequence[DatasetPlan], stages: Stages) -> list[str]:
    """List the stages whose servers must have the device.

    If no stage would use it, these are the predictors, so that a missing GPU is always an error.
    """
    specs = [c.spec for plan in plans for c in plan.evaluation.configurations]
    names = {stage.name for spec in specs for stage in spec.list_all_stages()}
    device_names = {name for name in names if Trait.USES_DEVICE in stages[name].traits}
    return sorted(device_names or {spec.predictor.name for spec in specs})


def _count_local_workers(gpus: Sequence[Gpu]) -> int:
    gpu_limit = sum(max(1, int(gpu.memory_bytes // GPU_BYTES_PER_WORKER)) for gpu in gpus)
    return min(int(cpu_count()), gpu_limit) if gpus else int(cpu_count())


def _fetch_stages(worker: Worker, config: ServiceConfig) -> Stages:
    return {**attach_plugin_files(worker.get_services().stages, config.plugins), **HARNESS_STAGES}


@contextmanager
def _explain_store_errors(store_file: Path | str) -> Generator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot write {store_file} ({error}); is its disk full?") from error
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"{store_file} is damaged ({error}). Restore it from a backup, or delete it and run "
            "again, which recomputes its fold results."
        ) from error
