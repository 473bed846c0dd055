"""Fork servers, which import a program's libraries once for all of its subprocesses.

Each study gets new subprocesses, so no plug-in or other state outlives it. `multiprocessing` has a
fork server too, but only one, and its children run the user's script again. This module imports
no library, so that a command can start a fork server before its own imports.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module, invalidate_caches
from pathlib import Path
from threading import Lock

from fcbench_services.threads import SINGLE_THREAD_ENVIRONMENT

EXIT_TIMEOUT_SECONDS = 10

PRELOADED_LIBRARIES = frozenset(["matplotlib", "mlflow", "numba", "scipy", "sklearn", "sqlalchemy"])
"""Once a child has imported a module of these, its fork server imports it for later children."""

IMPORT_TIME_VARIABLES = (
    *("GRPC_", "LD_", "MLFLOW_", "MPL", "NPY_", "NUMBA_", "PYTHON", "SCIPY_", "SKLEARN_"),
    *("HOME", "TMPDIR", "TZ"),
)
"""Prefixes of the variables that are read on import. A change to one restarts a fork server."""

# On macOS, system frameworks that an import has initialized crash in a forked process.
_CAN_PRELOAD = sys.platform != "darwin"

# A child that is suspended, or whose GIL is held, cannot detect that the driver has exited.
_WATCHDOG_SCRIPT = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$@"; kill -s KILL 0'


class ForkedProcess:
    """A child of a fork server, in a process group with its own subprocesses and a watchdog shell.

    The watchdog kills the group when `connection` closes, and so whenever this process exits.
    Ctrl-C does not reach the group: the driver handles it.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lock = Lock()

    def close(self) -> None:
        """Kill the process group, and wait for its exit. Any thread may call this."""
        with self._lock, self._connection as connection, suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
            # A child that has not sent its one byte yet will exit without running its module.
            connection.recv(1, socket.MSG_DONTWAIT)
            connection.settimeout(EXIT_TIMEOUT_SECONDS)
            connection.recv(1)


class ForkServer:
    """A subprocess that imports `preload`, and runs `module` in each fork. It exits with this one.

    `variables` override the environment, and `defaults` complete it.
    """

    _running: tuple[subprocess.Popen[bytes], socket.socket, dict[str, str]] | None

    def __init__(
        self,
        module: str,
        preload: str,
        variables: Mapping[str, str],
        defaults: Mapping[str, str] | None = None,
    ) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, module, preload]
        self._variables = {**variables, **SINGLE_THREAD_ENVIRONMENT}
        self._defaults = defaults or {}
        self._reset()
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._reset)

    def start(self) -> None:
        """Start the imports in the background, unless they have been started."""
        with self._lock:
            self._connect()

    def fork(
        self,
        arguments: Sequence[str],
        stdio: tuple[int | None, int | None, int | None],
        temporary_paths: Sequence[Path] = (),
    ) -> ForkedProcess:
        """Run the module with the current directory and environment, without waiting for it.

        `stdio` has its first three file descriptors, with None for the null device.
        `temporary_paths` are deleted when it is killed.
        """
        request = [list(arguments), self._build_environment(), list(map(str, temporary_paths))]
        content = json.dumps(request).encode()
        connection, child_connection = socket.socketpair()
        with self._lock, child_connection, ExitStack() as stack:
            null = os.open(os.devnull, os.O_RDWR)
            # O_PATH needs no read permission, but macOS lacks it.
            directory = os.open(os.curdir, getattr(os, "O_PATH", os.O_RDONLY))
            stack.callback(os.close, null)
            stack.callback(os.close, directory)
            descriptors = [child_connection.fileno(), directory]
            descriptors += [null if descriptor is None else descriptor for descriptor in stdio]
            control = self._connect()
            # If the fork server has just died, the caller sees a child that exited at once.
            with suppress(ConnectionError):
                socket.send_fds(control, [len(content).to_bytes(8)], descriptors)
                control.sendall(content)
        return ForkedProcess(connection)

    def close(self) -> None:
        """Stop the fork server, but not its children. The next `fork` starts another."""
        if self._running:
            process, control, _ = self._running
            self._running = None
            control.close()
            process.kill()
            process.wait()

    def _reset(self) -> None:
        self._lock = Lock()
        self._running = None

    def _build_environment(self) -> dict[str, str]:
        return {**self._defaults, **os.environ, **self._variables}

    def _connect(self) -> socket.socket:
        environment = self._build_environment()
        settings = {k: v for k, v in environment.items() if k.startswith(IMPORT_TIME_VARIABLES)}
        if self._running:
            process, control, previous_settings = self._running
            if process.poll() is None and settings == previous_settings:
                return control
            self.close()
        control, server_control = socket.socketpair()
        with server_control:
            process = subprocess.Popen(
                self._command,
                stdin=server_control.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment,
                process_group=0,
            )
        self._running = process, control, settings
        return control


SERVICE_FORK_SERVER = ForkServer(
    "fcbench_services",
    preload="fcbench_services.server_factory",
    variables={
        "GRPC_VERBOSITY": "ERROR",
        # The mode of the socket's directory excludes other users.
        "FCBENCH_TOKEN": "",
        # Otherwise glibc keeps one heap per thread, and returns each message's pages to the OS.
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
        # PyTorch's larger tensors are mapped again at each step, which huge pages make cheap.
        "THP_MEM_ALLOC_ENABLE": "1",
    },
)


class _ImportRecorder:
    """A finder that finds nothing, and tells a fork server what its children import."""

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.set_blocking(self._writer, False)

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name.partition(".")[0] in PRELOADED_LIBRARIES:
            with suppress(OSError):  # The pipe is full.
                os.write(self._writer, f"{name}\n".encode())

    def read_names(self) -> list[str]:
        try:
            return os.read(self._reader, 2**20).decode().split()
        except BlockingIOError:
            return []


def _preload_modules(names: Sequence[str]) -> None:
    gc.disable()  # Imports allocate many objects and no garbage.
    for name in names if _CAN_PRELOAD else ():
        with suppress(Exception):  # A child that needs the module reports the error.
            import_module(name)
    gc.freeze()
    gc.enable()


def _reap_children(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _serve_requests(preload: str) -> list[str]:
    """Fork for each request, until the driver exits. Return only in a child, with its arguments."""
    control, recorder = socket.socket(fileno=os.dup(0)), _ImportRecorder()
    _preload_modules([preload])
    signal.signal(signal.SIGCHLD, _reap_children)
    while True:
        header, descriptors, _, _ = socket.recv_fds(control, 8, maxfds=5)
        if not header:
            os._exit(0)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        content = b""
        while missing_count := int.from_bytes(header) - len(content):
            content += control.recv(missing_count) or os._exit(0)
        arguments, environment, temporary_paths = json.loads(content)
        group = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", _WATCHDOG_SCRIPT, "watchdog", *temporary_paths],
            environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, descriptors[0], 0)],
            setpgroup=0,
        )
        _preload_modules(recorder.read_names())
        if not os.fork():
            control.close()
            _initialize_child(group, descriptors, environment)
            sys.meta_path.insert(0, recorder)
            return list(arguments)
        for descriptor in descriptors:
            os.close(descriptor)


def _initialize_child(
    group: int, descriptors: Sequence[int], environment: Mapping[str, str]
) -> None:
    """Join the watchdog's process `group`, and take on the state of a newly started process."""
    connection, directory, *stdio = descriptors
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, group)
    # The descriptor stays open, so that the driver detects this process's exit.
    with socket.socket(fileno=os.dup(connection)) as driver, suppress(BlockingIOError):
        driver.send(b"\0")
        driver.recv(1, socket.MSG_DONTWAIT)
        os._exit(0)  # The driver has closed the connection already.
    os.fchdir(directory)
    for number, descriptor in enumerate(stdio):
        os.dup2(descriptor, number)
    for descriptor in (directory, *stdio):
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    invalidate_caches()  # A plug-in's library may have been installed since the preload.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


if __name__ == "__main__":
    _, main_module, preloaded_module = sys.argv
    sys.argv[1:] = _serve_requests(preloaded_module)
    runpy.run_module(main_module, run_name="__main__", alter_sys=True)
