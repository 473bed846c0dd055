"""The `services`, `cluster`, `tracking`, `edge_test` and `reliability` sections of a study."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, unquote

from pydantic import Field, ValidationInfo, field_serializer, field_validator, model_validator

from fcbench.errors import InputError, convert_errors
from fcbench.schema import Section, StudyPath, require_pattern, resolve_study_path
from fcbench_services.rpc.channel import (
    Endpoint,
    get_socket_path,
    read_environment_token,
    split_host_port,
)

# A scheduler, or a worker that fcbench started, is lost after this long without a response.
HEARTBEAT_TIMEOUT_SECONDS = 60

# These values are written to a job script, where a line break would inject a command.
SlurmName = Annotated[str, require_pattern(r"[\w.,:@+-]+", "a name without spaces")]
Directive = Annotated[str, require_pattern(r"-[^\r\n]+", "one option, such as --qos=long")]
Duration = Annotated[str, require_pattern(r"(\d+-)?\d+(:\d\d){0,2}", "a time such as 04:00:00")]

SQLITE_PREFIX = "sqlite:///"
DEFAULT_DATABASE = Path("mlflow.db")


class ServiceSettings(Section):
    """The addresses of running services. Their catalogues list the stages that each hosts."""

    addresses: list[str] = Field(default=[])
    """By default the comma-separated FCBENCH_SERVICES."""
    tls_ca: StudyPath | None = None
    """The authority that signed the servers' certificates; by default FCBENCH_TLS_CA."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, data: Any) -> Any:
        data = _split_addresses(data) if isinstance(data, str) else data
        return {"addresses": data} if isinstance(data, list) else data

    def resolve_endpoints(self) -> tuple[Endpoint, ...]:
        addresses = self.addresses or _split_addresses(os.environ.get("FCBENCH_SERVICES", ""))
        if not addresses:
            return ()
        with convert_errors("services: {}"):
            token = read_environment_token()
            for address in addresses:
                if not get_socket_path(address):
                    split_host_port(address)
        authority = self.tls_ca or os.environ.get("FCBENCH_TLS_CA")
        try:
            certificate = Path(authority).read_bytes() if authority else None
        except OSError as error:
            message = f"services.tls_ca: cannot read {authority}: {error.strerror}"
            raise InputError(message) from error
        return tuple(Endpoint(address, token, certificate) for address in addresses)


def _split_addresses(addresses: str) -> list[str]:
    return addresses.replace(",", " ").split()


class TlsFiles(Section):
    """PEM files for a scheduler that requires TLS."""

    ca: StudyPath
    certificate: StudyPath
    key: StudyPath


class SlurmSettings(Section):
    jobs: int = Field(default=1, ge=1, le=1000)
    cores: int = Field(ge=1, le=1024)
    """Per job, like `memory`."""
    memory: Annotated[
        str, require_pattern(r"\d+(\.\d+)? ?[MGTmgt](i?[Bb])?", "a size such as 16GB")
    ]
    walltime: Duration = "04:00:00"
    partition: SlurmName | None = None
    account: SlurmName | None = None
    directives: list[Directive] = Field(default=[])
    """Further options of `sbatch`."""
    setup: list[str] = Field(default=[])
    """Shell lines that each job runs first."""
    python: str | None = None
    """The interpreter on the nodes; by default, the driver's."""
    host: SlurmName | None = None
    """The driver's address as seen from the nodes; by default, its host name."""


class ClusterSettings(Section):
    scheduler: str | None = Field(default=None, min_length=1)
    """The address of a running Dask scheduler."""
    tls: TlsFiles | None = None
    slurm: SlurmSettings | None = None

    @model_validator(mode="after")
    def _validate_single_cluster(self) -> Self:
        if self.slurm and (self.scheduler or self.tls):
            raise ValueError("`slurm` starts its own scheduler; remove `scheduler` and `tls`")
        return self

    def check_installed(self) -> None:
        slurm_modules = ["dask_jobqueue", "cryptography"] if self.slurm else []
        if missing := [name for name in ("distributed", *slurm_modules) if not find_spec(name)]:
            raise InputError(
                f"cluster: {missing[0]} is not installed. In fcbench's source directory, run "
                '`pip install ".[cluster]"`.'
            )


class TrackingSettings(Section):
    uri: str | None = Field(default=None, repr=False)
    """By default MLFLOW_TRACKING_URI, or else `mlflow.db` in the result directory."""
    experiment: str | None = Field(default=None, min_length=1, max_length=400)
    """By default the study's name."""
    share_subjects: bool = False
    """Whether data about single subjects may go to a store outside the result directory."""

    @field_validator("uri")
    @classmethod
    def _validate_uri(cls, uri: str | None, info: ValidationInfo) -> str | None:
        if uri is None:
            return None
        if database := parse_sqlite_path(uri):
            return SQLITE_PREFIX + quote(str(resolve_study_path(database, info)))
        if uri.startswith("file:") or not ("://" in uri or uri == "databricks"):
            raise ValueError(
                "give a server, as in https://mlflow.example.org, or a database, as in "
                "sqlite:///runs.db"
            )
        return uri

    @field_serializer("uri")
    def _serialize_uri(self, uri: str | None) -> str | None:
        return uri and strip_credentials(uri)

    def resolve_store_uri(self, result_directory: Path) -> str:
        """Return the MLflow store's URI. It can contain credentials, so do not display it."""
        uri = self.uri or os.environ.get("MLFLOW_TRACKING_URI")
        database = parse_sqlite_path(uri) if uri else result_directory / DEFAULT_DATABASE
        return SQLITE_PREFIX + quote(str(database.resolve())) if database else str(uri)


def parse_sqlite_path(uri: str) -> Path | None:
    if not uri.startswith(SQLITE_PREFIX):
        return None
    return Path(unquote(uri.removeprefix(SQLITE_PREFIX).partition("?")[0]))


def strip_credentials(uri: str) -> str:
    """Remove the user, the password and the query string, which can also contain a password."""
    if uri.startswith(SQLITE_PREFIX):
        return uri
    scheme = uri[: match.end()] if (match := re.match(r"[\w+]+://", uri)) else ""
    user, _, address = uri.removeprefix(scheme).rpartition("@")
    # With a ? before the @, either side can contain a password.
    return scheme + ("…" if "?" in user else address.partition("?")[0])


class EdgeTestSettings(Section):
    """The descriptive edge-wise test, which docs/connections.md describes."""

    permutations: int = Field(default=1000, ge=0, le=100_000)
    """For the network-based statistic. 0 disables the whole test."""
    threshold: float = Field(default=0.001, gt=0, lt=1)
    """The p-value below which an edge can be part of a component."""


class ReliabilitySettings(Section):
    """The two scans of each subject that are compared, which docs/criteria.md describes."""

    between: Literal["sessions", "halves"]
    sessions: tuple[str, str] | None = None
    """By default those of the dataset's `change`, or else each subject's first two."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, data: Any) -> Any:
        return {"between": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _validate_sessions(self) -> Self:
        if self.sessions and self.between != "sessions":
            raise ValueError(f"`sessions` needs `between: sessions`; got {self.between}")
        if self.sessions and len(set(self.sessions)) < 2:
            raise ValueError(f"`sessions` lists {self.sessions[0]} twice; name two sessions")
        return self
