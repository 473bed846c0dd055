"""A Dask scheduler in this process, with its workers as SLURM jobs."""

import logging
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Generator
from contextlib import closing, contextmanager
from typing import Any

import dask.config
from dask_jobqueue.slurm import SLURMJob
from distributed import Scheduler, Security, SpecCluster

from fcbench.errors import InputError
from fcbench.study.settings import HEARTBEAT_TIMEOUT_SECONDS, SlurmSettings

# Dask always opens an HTTP port. It is bound to loopback and has no routes.
LOOPBACK_HTTP_ADDRESS = "127.0.0.1:0"

# SLURM kills all remaining processes when the script exits, so the script deletes the directory.
TEMPORARY_DIRECTORY_SCRIPT = (
    'TMPDIR=$(mktemp -d "${TMPDIR:-/tmp}/fcbench-XXXXXX") || exit',
    "export TMPDIR",
    "trap : TERM",
    "trap 'rm -rf -- \"$TMPDIR\"' EXIT",
)

# `id` or `id;cluster`, on a line of its own: a site's submit filter may print other lines.
_SUBMITTED_JOB = re.compile(r"^(\d+)(?:;(\S+))?[ \t]*$", re.MULTILINE)
_GPU_DIRECTIVE = re.compile(r"--gres[= ].*gpu|--gpus|-G")


def request_gpu(settings: SlurmSettings) -> SlurmSettings:
    """Add a directive for one GPU per job, unless the directives already request GPUs."""
    if any(map(_GPU_DIRECTIVE.match, settings.directives)):
        return settings
    # The last --gres replaces any earlier one, so the user's resources are repeated in it.
    resources = [d[len("--gres=") :] for d in settings.directives if re.match("--gres[= ]", d)]
    directive = "--gres=" + ",".join([*resources[-1:], "gpu:1"])
    return settings.model_copy(update={"directives": [*settings.directives, directive]})


@contextmanager
def start_scheduler(host: str | None) -> Generator[SpecCluster]:
    """Start a scheduler that accepts only TLS, with keys generated for this run."""
    security = Security.temporary()
    options = {
        "host": host or socket.gethostname(),
        "port": 0,
        "protocol": "tls://",
        "security": security,
        "dashboard": False,
        "dashboard_address": LOOPBACK_HTTP_ADDRESS,
        "worker_ttl": HEARTBEAT_TIMEOUT_SECONDS,
    }
    try:
        with dask.config.set({"distributed.scheduler.http.routes": []}):
            cluster = SpecCluster(
                scheduler={"cls": Scheduler, "options": options},
                security=security,
                silence_logs=logging.CRITICAL,
            )
    except RuntimeError as error:
        raise InputError(f"cluster.slurm.host: cannot use {options['host']}. {error}") from None
    with closing(cluster):
        yield cluster


class SlurmJobs:
    """The batch jobs that run the Dask workers of the scheduler at `address`."""

    def __init__(self, settings: SlurmSettings, address: str, security: Security) -> None:
        self._settings = settings
        self._address = address
        self._security = security
        self._ids_by_cluster: dict[str, list[str]] = {}
        """A job ID is unique only within its cluster. The default cluster's name is empty."""

    def submit(self) -> None:
        if not shutil.which("sbatch"):
            raise InputError("cluster.slurm: `sbatch` is not on PATH. Run this on a login node.")
        for index in range(self._settings.jobs):
            # Through a pipe, since dask-jobqueue would write it to a file that others can read.
            process = _run_command("sbatch", "--parsable", script=self._build_script(f"job{index}"))
            if process.returncode:
                raise InputError(f"cluster.slurm: the job was rejected. {process.stderr.strip()}")
            if not (matches := _SUBMITTED_JOB.findall(process.stdout)):
                raise InputError(
                    f"cluster.slurm: `sbatch --parsable` printed no job ID: {process.stdout!r}. "
                    "Check `directives`."
                )
            job_id, cluster = matches[-1]
            self._ids_by_cluster.setdefault(cluster, []).append(job_id)

    def close(self) -> None:
        for cluster, job_ids in self._ids_by_cluster.items():
            _run_command("scancel", *job_ids, cluster=cluster)

    def check_jobs_remain(self) -> None:
        """Raise a `ConnectionError` if no job is pending or running."""
        for cluster, job_ids in self._ids_by_cluster.items():
            options = "--me", "--all", "--noheader", "--format=%A"
            queue = _run_command("squeue", *options, cluster=cluster)
            if queue.returncode or not set(job_ids).isdisjoint(queue.stdout.split()):
                return
        first_id = next(iter(self._ids_by_cluster.values()))[0]
        raise ConnectionError(
            f"all SLURM jobs have ended; see slurm-{first_id}.out. They need enough "
            f"`walltime` and `memory`, and a `host` at which they reach {self._address}"
        )

    def _build_script(self, name: str) -> str:
        settings, tls = self._settings, self._security.get_tls_config_for_role("worker")
        # The keys are embedded in the script, which only its owner and SLURM's operators can read.
        environment = {
            "COMM__REQUIRE_ENCRYPTION": "True",
            "COMM__TLS__CA_FILE": tls["ca_file"],
            "COMM__TLS__WORKER__CERT": tls["cert"],
            "COMM__TLS__WORKER__KEY": tls["key"],
            "WORKER__HTTP__ROUTES": "[]",
        }
        exports = [f"export DASK_DISTRIBUTED__{k}={shlex.quote(v)}" for k, v in environment.items()]
        job: Any = SLURMJob(  # type: ignore[no-untyped-call]
            self._address,
            name=name,
            job_name="fcbench",
            cores=settings.cores,
            # To SLURM, 16G and 16GB are powers of two.
            memory=re.sub("i?[Bb]$", "", settings.memory) + "iB",
            walltime=settings.walltime,
            queue=settings.partition,
            account=settings.account,
            job_extra_directives=settings.directives,
            # Before the user's lines, of which `set -x` would copy the key to the job's log.
            job_script_prologue=[*exports, *settings.setup, *TEMPORARY_DIRECTORY_SCRIPT],
            python=shlex.quote(settings.python or sys.executable),
            protocol="tls://",
            death_timeout=HEARTBEAT_TIMEOUT_SECONDS,
            worker_extra_args=[
                *("--no-dashboard", "--dashboard-address", LOOPBACK_HTTP_ADDRESS),
                # Dask cannot measure the memory of the service subprocesses. SLURM limits it.
                *("--memory-limit", "0"),
            ],
        )
        return str(job.job_script())


def _run_command(
    program: str, *arguments: str, cluster: str = "", script: str = ""
) -> subprocess.CompletedProcess[str]:
    command = [program, *(["-M", cluster] if cluster else []), *arguments]
    return subprocess.run(command, input=script, capture_output=True, text=True)
