"""Running jobs on a Dask cluster, which assigns them and repeats those of a lost worker."""

import asyncio
import logging
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from itertools import accumulate, count
from threading import Timer, get_ident
from typing import Any, NamedTuple
from uuid import uuid4
from weakref import WeakKeyDictionary, WeakValueDictionary

import dask.config
import numpy as np
from distributed import Client, Future, KilledWorker, Security, Status, get_worker
from distributed.comm.core import CommClosedError

from fcbench.clients.calls import ServiceError
from fcbench.clients.local import STARTUP_TIMEOUT_SECONDS
from fcbench.clients.registry import ServiceConfig, ServiceRegistry
from fcbench.errors import InputError
from fcbench.executors.executor import POLL_INTERVAL_SECONDS, Job, JobResult, Worker
from fcbench.study.settings import HEARTBEAT_TIMEOUT_SECONDS, ClusterSettings, TlsFiles
from fcbench_services.domain.devices import Gpu
from fcbench_services.rpc.channel import RPC_TIMEOUT_SECONDS

CONNECT_TIMEOUT_SECONDS = 15
CLOSE_TIMEOUT_SECONDS = 3
IDLE_TIMEOUT_SECONDS = 10
"""An idle worker then stops its services, so none outlives a driver that was killed."""
WORKER_POLL_INTERVAL_SECONDS = 10
"""While there is no worker, the interval between checks that one can still start."""
LARGE_ARRAY_BYTES = 2**20
WORKERS_LOST_MESSAGE = (
    "one Dask worker after another was lost on the same work. Do they have enough memory and time?"
)


class DaskExecutor:
    """An executor that connects to its cluster, or starts it, on first use.

    Each worker that joins must have the device for `device_stages`. Its GPUs are added to `gpus`.
    """

    def __init__(
        self,
        settings: ClusterSettings,
        config: ServiceConfig,
        max_workers: int | None,
        device_stages: Collection[str],
        gpus: list[Gpu],
    ) -> None:
        slurm = settings.slurm
        worker_count = slurm.jobs * slurm.cores if slurm else max_workers or 1
        self.planned_worker_count = min(worker_count, max_workers or worker_count)
        self._settings = settings
        self._config = config
        self._device_stages = device_stages
        self._gpus = gpus
        self._run_job = partial(run_dask_job, uuid4().hex, config)
        self._distributions = {n: v for p in config.plugins for n, v in p.distributions.items()}
        self._resources = ExitStack()
        self._shared_futures: WeakKeyDictionary[object, Future[Any]] = WeakKeyDictionary()
        self._first_indices: dict[str, int] = {}
        self._checked_addresses: set[str] = set()
        self._has_logged_wait = False

    def count_workers(self) -> int:
        """Return the cluster's thread count, after waiting for the scheduler and a worker."""
        last_response_time = last_worker_check_time = time.monotonic()
        while not (thread_count := self._request_thread_count()):
            now, is_closed = time.monotonic(), self._connection.client.status == "closed"
            last_response_time = last_response_time if thread_count is None else now
            if is_closed or now - last_response_time > HEARTBEAT_TIMEOUT_SECONDS:
                raise ConnectionError(
                    "the Dask scheduler closed the connection, or did not respond within "
                    f"{HEARTBEAT_TIMEOUT_SECONDS} s"
                )
            if now - last_worker_check_time > WORKER_POLL_INTERVAL_SECONDS:
                self._connection.check_workers_pending()
                if not self._has_logged_wait:
                    logging.getLogger(__name__).warning("Waiting for the cluster's workers.")
                last_worker_check_time, self._has_logged_wait = now, True
            time.sleep(0.2)
        return thread_count

    def submit(self, job: Job) -> Future[JobResult]:
        function = partial(self._run_job, self._first_indices, job._replace(shared=()))
        # Data in the graph, unlike scattered data, outlives the workers that held it.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
            while True:
                with suppress(CancelledError):  # The connection has just dropped.
                    shared = map(self._share_object, job.shared)
                    return self._connection.client.submit(function, *shared, pure=False)

    def get_result(self, future: Future[JobResult]) -> JobResult:
        self.count_workers()  # This checks the versions of the worker that ran the job.
        try:
            return future.result()
        except KilledWorker:
            return JobResult(error=WORKERS_LOST_MESSAGE)
        except CancelledError, OSError:
            if future.status == "error":
                raise
            return JobResult()  # Dask drops a client's tasks when it disconnects.

    def close(self) -> None:
        self._resources.close()

    @cached_property
    def _connection(self) -> ClusterConnection:
        connection = connect_to_cluster(self._settings, self._config.device)
        return self._resources.enter_context(connection)

    def _share_object(self, value: object) -> Future[Any]:
        if value not in self._shared_futures or self._shared_futures[value].cancelled():
            # The scheduler forwards bytes without unpickling them. Large arrays are sent as
            # out-of-band buffers, which neither end copies.
            arrays = []

            def is_small(buffer: pickle.PickleBuffer) -> bool:
                if buffer.raw().nbytes < LARGE_ARRAY_BYTES:
                    return True
                arrays.append(np.frombuffer(buffer.raw(), np.uint8))
                return False

            content = pickle.dumps(value, protocol=5, buffer_callback=is_small)
            submit = self._connection.client.submit
            self._shared_futures[value] = submit(pickle.loads, content, buffers=arrays, pure=False)
        return self._shared_futures[value]

    def _request_thread_count(self) -> int | None:
        """Return the thread count, or None if the scheduler does not respond."""
        client = self._connection.client
        if client.status == "running":
            with suppress(OSError):
                thread_counts: dict[str, int] = client.nthreads(
                    callback_timeout=CONNECT_TIMEOUT_SECONDS
                )
                unchecked = thread_counts.keys() - self._checked_addresses
                self._check_workers([a for a in unchecked if self._check_versions(a)])
                # A machine's threads get consecutive indices, which spreads them over its GPUs.
                addresses = sorted(thread_counts)
                indices = accumulate(map(thread_counts.__getitem__, addresses), initial=0)
                self._first_indices = dict(zip(addresses, indices, strict=False))
                return sum(thread_counts.values())
        return None

    def _check_workers(self, addresses: list[str]) -> None:
        """Reject a worker that lacks the device, and mark the others as checked."""
        if addresses and self._device_stages:
            call = _fetch_gpus, self._config, self._device_stages
            for response in self._call_workers(addresses, 2 * STARTUP_TIMEOUT_SECONDS, *call):
                if isinstance(response, str):
                    raise InputError(response)
                self._gpus += response
        self._checked_addresses.update(addresses)

    def _check_versions(self, address: str) -> bool:
        """Reject a worker whose libraries are not those that the results' keys cover.

        Return whether it responded.
        """
        for name, expected in {"fcbench": version("fcbench"), **self._distributions}.items():
            try:
                [actual] = self._call_workers([address], RPC_TIMEOUT_SECONDS, version, name)
            except PackageNotFoundError:
                actual = None
            except OSError:  # The worker has left, or is checked again next time.
                return False
            # A plug-in that needs a missing library fails by itself, with that reason.
            if actual != expected and (actual or name == "fcbench"):
                installed = f"{name} {actual}" if actual else f"no {name}"
                raise InputError(
                    f"cluster: the worker at {address} has {installed}, and this is {name} "
                    f"{expected}. Install the same release everywhere."
                )
        return True

    def _call_workers(self, addresses: list[str], timeout: float, *call: Any) -> list[Any]:
        """Return each worker's result of `call`, a function followed by its arguments."""
        client = self._connection.client
        run = partial(client.run, *call, workers=addresses)
        return list(client.sync(run, callback_timeout=timeout).values())


async def _fetch_gpus(config: ServiceConfig, stage_names: Collection[str]) -> list[Gpu] | str:
    """Return the GPUs of a Dask worker's services or the error, without blocking its heartbeat."""
    try:
        with closing(ServiceRegistry(config)) as services:
            return await asyncio.to_thread(services.fetch_gpus, stage_names)
    except (InputError, ServiceError) as error:  # Dask cannot pickle a chained gRPC error.
        return str(error)


class ClusterConnection(NamedTuple):
    client: Client
    check_workers_pending: Callable[[], None] = lambda: None
    """Raises a `ConnectionError` if no worker can start any more."""


@contextmanager
def connect_to_cluster(
    settings: ClusterSettings, device: str = "cpu"
) -> Generator[ClusterConnection]:
    """Connect to the user's scheduler, or start one with its SLURM jobs."""
    if settings.slurm:
        from fcbench.executors.slurm import SlurmJobs, request_gpu, start_scheduler

        slurm = request_gpu(settings.slurm) if device == "cuda" else settings.slurm
        with start_scheduler(slurm.host) as cluster:
            address, security = cluster.scheduler_address, cluster.security
            jobs = SlurmJobs(slurm, address, security)
            with closing(jobs), _open_client(address, security) as client:
                jobs.submit()
                yield ClusterConnection(client, jobs.check_jobs_remain)
    else:
        address, security = str(settings.scheduler), _create_security(settings.tls)
        if security.require_encryption and "://" not in address:
            address = f"tls://{address}"
        with _open_client(address, security) as client:
            yield ClusterConnection(client)


@contextmanager
def _open_client(address: str, security: Security) -> Generator[Client]:
    try:
        client = _create_client(address, security)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"cluster: cannot use the Dask scheduler at {address}. Check the address, and "
            f"`cluster.tls` if it demands TLS. {error}"
        ) from None
    try:
        yield client
    finally:
        with suppress(TimeoutError):
            client.close(CLOSE_TIMEOUT_SECONDS)


def _create_client(address: str, security: Security) -> Client:
    """Try twice, since Dask does not retry a connection that drops during registration."""
    connect = partial(
        Client, address, security=security, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False
    )
    with suppress(CommClosedError):
        return connect()
    return connect()


def _create_security(files: TlsFiles | None) -> Security:
    """Load the TLS `files`. Without them, Dask's configuration applies."""
    if files is None:
        return Security()
    security = Security(
        require_encryption=True,
        tls_ca_file=str(files.ca),
        tls_client_cert=str(files.certificate),
        tls_client_key=str(files.key),
    )
    try:
        security.get_connection_args("client")
    except OSError as error:
        raise InputError(f"cluster.tls: expected three readable PEM files. {error}") from None
    return security


class _ThreadServices:
    """One run's `Worker` on one Dask thread, which is reused between jobs."""

    def __init__(self, config: ServiceConfig, index: int) -> None:
        self.worker = Worker(config, index)
        self.timer = Timer(0, self.close)
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
        self.worker.close()


_idle_services: WeakValueDictionary[tuple[str, int], _ThreadServices] = WeakValueDictionary()
"""By run ID and thread ID. Each is referenced only by its timer, which closes it."""
_thread_numbers: dict[int, int] = defaultdict(count().__next__)
"""By thread ID, in order of first use."""


def run_dask_job(
    run_id: str, config: ServiceConfig, first_indices: Mapping[str, int], job: Job, *shared: object
) -> JobResult:
    """Run `job` in a Dask worker's process, and abort it if its task is cancelled.

    `first_indices` has the index of each Dask worker's first thread, by its address.
    """
    key, dask_worker = (run_id, get_ident()), get_worker()
    if services := _idle_services.pop(key, None):
        services.timer.cancel()
        services.timer.join()
    if not services or services.is_closed:
        index = first_indices.get(dask_worker.address, 0) + _thread_numbers[get_ident()]
        services = _ThreadServices(config, index)
    task_key = str(dask_worker.get_current_task())
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(services.worker.run_job, job._replace(shared=shared))
        # Dask does not interrupt a task whose client or scheduler has disconnected.
        while not wait([future], POLL_INTERVAL_SECONDS).done:
            is_cancelled = not dask_worker.stateof(task_key)["executing"]
            if is_cancelled or dask_worker.status in (Status.closing, Status.closed):
                services.close()
                return JobResult()
    services.timer = Timer(IDLE_TIMEOUT_SECONDS, services.close)
    services.timer.start()
    _idle_services[key] = services
    return future.result()
