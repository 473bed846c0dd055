"""The driver's side of tracking, which sends results to a writer and never imports MLflow."""

import os
import pickle
import shutil
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Self

from fcbench.errors import InputError
from fcbench.processes import ForkServer
from fcbench.results.manifest import Manifest
from fcbench.results.results import Results
from fcbench.study.settings import TrackingSettings
from fcbench.tracking.client import TrackedModel
from fcbench.tracking.database import supports_sqlite_client
from fcbench.tracking.messages import REPORT_WRITTEN, UPLOAD_DIRECTORY, Destination, TrackingStatus

# This must be set before MLflow is imported.
OFFLINE_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}

WRITER_FORK_SERVER = ForkServer(
    "fcbench.tracking",
    preload="fcbench.tracking.writer",
    variables={
        **OFFLINE_ENVIRONMENT,
        # A request that was sent twice could create a run twice.
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        # It would cost a request for each run.
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    },
    defaults={"MLFLOW_HTTP_REQUEST_TIMEOUT": "5"},
)

MAX_CONFIGURATIONS_IN_THREAD = 10
"""Logging this many runs with their plots takes about as long as a subprocess's imports."""
WRITER_TIMEOUT_SECONDS = 30
"""How long `finish_study` waits for a heartbeat. The HTTP request timeout is much shorter."""
MODEL_TIMEOUT_SECONDS = 600
"""The same for `log_model`, which has no heartbeat during an upload."""
THREAD_EXIT_TIMEOUT_SECONDS = 3
"""A thread that is waiting for a locked store exits later, after at most one more run."""


class Tracker:
    """Logs a study while it runs. No failure of MLflow raises an exception here.

    The writer is a thread if there is little to log and `SqliteClient` supports the store, and
    otherwise a subprocess.
    """

    def __init__(self, result_directory: Path, study_name: str, settings: TrackingSettings) -> None:
        self._destination = Destination(
            result_directory=result_directory.resolve(),
            study_name=study_name,
            uri=settings.resolve_store_uri(result_directory),
            experiment_name=settings.experiment or study_name,
            share_subjects=settings.share_subjects,
        )
        self._send_queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._receive_queue: SimpleQueue[TrackingStatus | None] = SimpleQueue()
        self._closed = Event()
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Every write can be resumed, so the writer needs no graceful shutdown.
        self._closed.set()
        self._send_queue.put(None)
        self._resources.close()

    def start_study(self, manifest: Manifest) -> None:
        """Supersede the runs that `manifest` no longer contains. Call this once, and first."""
        upload_directory = self._destination.result_directory / UPLOAD_DIRECTORY
        self._resources.callback(shutil.rmtree, upload_directory, ignore_errors=True)
        self._start_writer(manifest, len(manifest.configurations) <= MAX_CONFIGURATIONS_IN_THREAD)

    def add_results(self, results: Results) -> None:
        """Log newly finished configurations, without blocking."""
        self._send_message((results, False))

    def finish_study(
        self, results: Results, write_report: Callable[[], object] = lambda: None
    ) -> TrackingStatus:
        """Log the complete study, while `write_report` writes into the result directory."""
        self._send_message((results, True))
        write_report()
        self._send_message(REPORT_WRITTEN)
        return self._wait_for_status(WRITER_TIMEOUT_SECONDS)

    def log_model(self, model: TrackedModel, validations: Sequence[Results]) -> TrackingStatus:
        """Log a model, in place of a study. `validations` are its results on each dataset."""
        self._start_writer((model, validations), is_small=True)
        return self._wait_for_status(MODEL_TIMEOUT_SECONDS)

    def _start_writer(self, message: object, is_small: bool) -> None:
        in_thread = False
        # The subprocess waits for a locked store, and reports a damaged one.
        with suppress(OSError, InputError):
            in_thread = is_small and supports_sqlite_client(self._destination, timeout_seconds=0)
        self._send_message(replace(self._destination, may_import_mlflow=not in_thread))
        self._send_message(message)
        if in_thread:
            self._start_thread(self._run_writer, isinstance(message, Manifest))
            return
        pipe, child_pipe = Pipe()
        self._resources.enter_context(pipe)
        with child_pipe:
            # Its output is discarded, since MLflow prints URIs with their credentials.
            writer = WRITER_FORK_SERVER.fork([], stdio=(child_pipe.fileno(), None, None))
        self._start_thread(self._forward_messages, pipe)
        self._start_thread(self._receive_messages, pipe)
        self._resources.callback(writer.close)
        self._resources.callback(_shut_down_pipe, pipe)

    def _wait_for_status(self, timeout_seconds: float) -> TrackingStatus:
        with suppress(Empty):
            while True:
                if status := self._receive_queue.get(timeout=timeout_seconds):
                    return status
        return TrackingStatus(error=f"the store did not respond within {timeout_seconds} seconds")

    def _send_message(self, message: object) -> None:
        # A thread gets a copy too, since pandas is not thread-safe.
        self._send_queue.put(pickle.dumps(message))

    def _start_thread(self, target: Callable[..., None], *arguments: object) -> None:
        thread = Thread(target=target, args=arguments, daemon=True)
        thread.start()
        self._resources.callback(thread.join, THREAD_EXIT_TIMEOUT_SECONDS)

    def _run_writer(self, has_report: bool) -> None:
        def send_response(status: TrackingStatus | None) -> None:
            if self._closed.is_set():
                raise SystemExit  # Unlike a failed request, the writer does not catch it.
            self._receive_queue.put(status)

        try:
            # Two threads that enter Matplotlib's cyclic imports at different modules can fail, so
            # this one starts where the report's thread does.
            if has_report:
                import_module("fcbench.report.page")
            from fcbench.tracking.writer import process_messages

            with suppress(SystemExit):
                process_messages(iter(self._send_queue.get, None), send_response)
        finally:
            self._receive_queue.put(TrackingStatus(error="the writer thread has stopped"))

    def _forward_messages(self, pipe: Connection) -> None:
        with suppress(OSError):
            for message in iter(self._send_queue.get, None):
                pipe.send_bytes(message)

    def _receive_messages(self, pipe: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._receive_queue.put(pipe.recv())
        self._receive_queue.put(TrackingStatus(error="the writer process has stopped"))


def _shut_down_pipe(pipe: Connection) -> None:
    """Unblock the threads, even if the fork server is still importing and has the other end."""
    with suppress(OSError), socket.socket(fileno=os.dup(pipe.fileno())) as endpoint:
        endpoint.shutdown(socket.SHUT_RDWR)
