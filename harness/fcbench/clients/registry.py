"""Discovering the replicas behind a study's addresses, and selecting the server for each stage."""

import logging
import socket
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from threading import Lock
from typing import NamedTuple, Self

import grpc

from fcbench.clients.calls import Server, ServiceError, translate_contract_errors
from fcbench.clients.local import STARTUP_TIMEOUT_SECONDS, LocalServer
from fcbench.errors import InputError
from fcbench_protos.v1.catalogue_pb2 import (
    EstimateRequest,
    EstimateResponse,
    ListGpusRequest,
    ListStagesRequest,
)
from fcbench_protos.v1.catalogue_pb2_grpc import CatalogueServiceStub
from fcbench_services.domain.costs import Shape
from fcbench_services.domain.devices import Device, Gpu
from fcbench_services.domain.snapshots import PluginSnapshot
from fcbench_services.domain.stages import Role, StageInfo, Stages, StageSpec
from fcbench_services.rpc.channel import (
    RPC_TIMEOUT_SECONDS,
    Endpoint,
    get_socket_path,
    join_host_port,
    split_host_port,
)
from fcbench_services.rpc.codecs import decode_stage_info, encode_stage

_SERVICE_ROLES = {Role.CONNECTIVITY, Role.FEATURES, Role.CLASSIFIER}
_DEPLOYMENT_HINT = "Check the addresses, FCBENCH_TOKEN and TLS, and deploy one release."


class ReplicaDiscovery(NamedTuple):
    catalogues: dict[Server, Stages]
    """For the replicas that responded, in an order that is the same for all workers."""
    unreachable_reasons: list[str]
    """One for each address at which no replica responded."""
    rejection_reasons: list[str]
    """One for each replica that has another token, release or contract."""

    def close(self) -> None:
        for server in self.catalogues:
            server.close()


class CatalogueRequest:
    """An asynchronous `ListStages` call, so that the timeouts of many servers overlap."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._future = CatalogueServiceStub(server.channel).ListStages.future(
            ListStagesRequest(), timeout=RPC_TIMEOUT_SECONDS, metadata=server.endpoint.metadata
        )

    def receive_stages(self) -> Stages:
        with self.server.translate_errors():
            stages = self._future.result().stages
        with translate_contract_errors("its catalogue"):
            return {stage.name: decode_stage_info(stage) for stage in stages}


def discover_replicas(endpoints: Iterable[Endpoint]) -> ReplicaDiscovery:
    """Resolve `endpoints`, and request the catalogue of every replica."""
    discovery = ReplicaDiscovery({}, [], [])
    requests = {
        endpoint: [CatalogueRequest(Server(replica)) for replica in _resolve_endpoint(endpoint)]
        for endpoint in dict.fromkeys(endpoints)
    }
    for endpoint, replicas in requests.items():
        reason = f"the host name of {endpoint.address} cannot be resolved"
        by_ip_version: dict[bool, dict[Server, Stages]] = defaultdict(dict)
        for request in replicas:
            try:
                is_ipv6 = request.server.endpoint.address.startswith("[")
                by_ip_version[is_ipv6][request.server] = request.receive_stages()
            except ServiceError as error:
                if error.transient:
                    reason = str(error)
                else:
                    discovery.rejection_reasons.append(f"{request.server}: {error}")
        # A host with both an IPv4 and an IPv6 address is one replica.
        catalogues = max(by_ip_version.values(), key=len, default={})
        discovery.catalogues.update(catalogues)
        if not catalogues:
            discovery.unreachable_reasons.append(reason)
        for request in replicas:
            if request.server not in catalogues:
                request.server.close()
    return discovery


def _resolve_endpoint(endpoint: Endpoint) -> list[Endpoint]:
    """Return one endpoint for each DNS record, with those of IPv4 first.

    gRPC's load balancing does not suit a few long calls: each worker must stay with one replica.
    """
    if get_socket_path(endpoint.address):
        return [endpoint]
    host, port = split_host_port(endpoint.address)
    try:
        records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror, UnicodeError:
        return []
    return [
        replace(endpoint, address=join_host_port(ip, port), name=endpoint.address)
        for _, ip in sorted({(record[0], str(record[4][0])) for record in records})
    ]


@dataclass(frozen=True)
class Deployment:
    """The catalogues at the start of a run, which fix where each stage runs and its version."""

    remote_catalogues: tuple[Stages, ...]
    """A catalogue for each replica."""
    local_catalogue: Stages
    """Empty unless the study needs a local server too: for plug-ins, or for a whole service."""

    @classmethod
    def discover(cls, endpoints: Sequence[Endpoint], plugins: Sequence[PluginSnapshot]) -> Self:
        with closing(discover_replicas(endpoints)) as discovery:
            local_stages = _fetch_local_stages(plugins) if plugins else _fetch_builtin_stages()
        roles = {info.role for stages in discovery.catalogues.values() for info in stages.values()}
        _check_reachability(discovery, roles & _SERVICE_ROLES)
        remote = {str(server): stages for server, stages in discovery.catalogues.items()}
        _check_versions({"this fcbench": local_stages, **remote})
        needs_local = plugins or not roles >= _SERVICE_ROLES
        return cls(tuple(discovery.catalogues.values()), local_stages if needs_local else {})

    @property
    def stages(self) -> Stages:
        catalogues = (self.local_catalogue, *self.remote_catalogues)
        return {name: info for catalogue in catalogues for name, info in catalogue.items()}

    @property
    def replica_count(self) -> int:
        """The highest replica count of any stage. Steps are excluded, as two services host them."""
        hosted = (info for stages in self.remote_catalogues for info in stages.values())
        counts = Counter(info.name for info in hosted if info.role in _SERVICE_ROLES)
        return max(counts.values(), default=1)


def _fetch_local_stages(plugins: Sequence[PluginSnapshot]) -> Stages:
    """Fetch the catalogue from a temporary local server, since the harness imports no stages."""
    with closing(LocalServer(plugins)) as process, closing(Server(process.endpoint)) as server:
        return CatalogueRequest(server).receive_stages()


@cache
def _fetch_builtin_stages() -> Stages:
    """Fetch the built-in stages once, since they cannot change between studies."""
    return _fetch_local_stages(())


def _check_reachability(discovery: ReplicaDiscovery, roles: set[Role]) -> None:
    if discovery.rejection_reasons:
        raise InputError(f"services: {discovery.rejection_reasons[0]}. {_DEPLOYMENT_HINT}")
    # With any other roles, the unreachable address had a service that must not run locally.
    if discovery.unreachable_reasons and roles not in (_SERVICE_ROLES, {Role.FEATURES}):
        raise InputError(f"services: {discovery.unreachable_reasons[0]}. {_DEPLOYMENT_HINT}")
    for reason in discovery.unreachable_reasons:
        logging.getLogger(__name__).warning("Continuing with the other services: %s.", reason)


def _check_versions(catalogues: Mapping[str, Stages]) -> None:
    first_by_name: dict[str, tuple[str, StageInfo]] = {}
    for host, stages in catalogues.items():
        for name, info in stages.items():
            first_host, first = first_by_name.setdefault(name, (host, info))
            if (first.version, first.parameters) != (info.version, info.parameters):
                parameter_note = ", with other parameters" if first.version == info.version else ""
                is_plugin = "+" in first.version + info.version
                hint = ", and the same versions of the plug-in's libraries" if is_plugin else ""
                raise InputError(
                    f"services: {first_host} has version {first.version} of {name!r}, and {host} "
                    f"has version {info.version}{parameter_note}. Deploy one release{hint}."
                )


@dataclass(frozen=True)
class ServiceConfig:
    """The remote endpoints, and the plug-ins of the local server that hosts all other stages."""

    endpoints: tuple[Endpoint, ...] = ()
    plugins: tuple[PluginSnapshot, ...] = ()
    device: str = "cpu"

    @cached_property
    def deployment(self) -> Deployment | None:
        """The remote catalogues. They are cached and pickled, so all registries of a run agree."""
        return Deployment.discover(self.endpoints, self.plugins) if self.endpoints else None

    @property
    def replica_count(self) -> int | None:
        """The number of workers that the remote services can occupy; None if any stage is local."""
        deployment = self.deployment
        return deployment.replica_count if deployment and not deployment.local_catalogue else None


class ServiceRegistry:
    """One worker's connections. Workers with different indices use different replicas and GPUs.

    Replicas are discovered only once, so create a new registry after a failure.
    """

    def __init__(self, config: ServiceConfig, index: int = 0) -> None:
        self._config = config
        self._index = index
        self._resources = ExitStack()
        self._is_closed = False
        # Uploads select servers in gRPC's threads, and any thread may call `close`.
        self._discovery_lock, self._resource_lock = Lock(), Lock()
        self._discovery: ReplicaDiscovery | None = None
        self._local: Server | None = None
        self._estimates: dict[tuple[StageSpec, Shape], EstimateResponse] = {}
        self._process = (
            None if config.endpoints else self._register_resource(LocalServer(config.plugins))
        )

    @cached_property
    def stages(self) -> Stages:
        if deployment := self._config.deployment:
            return deployment.stages
        return CatalogueRequest(self._get_local_server()).receive_stages()

    def has_stages(self, names: Collection[str]) -> bool:
        """Check whether one server had all of `names` at the start of the run."""
        deployment = self._config.deployment
        local = deployment.local_catalogue if deployment else self.stages
        return self._is_remote(names) or all(name in local for name in names)

    def select_server(self, specs: Iterable[StageSpec]) -> Server:
        """Select a server that has all of `specs`: a remote one, if one had them at the start."""
        names = {spec.name for spec in specs}
        listed = ", ".join(sorted(names))
        if not self.has_stages(names):
            raise ServiceError(f"no single service has all of {listed}")
        if replicas := self._find_servers(names):
            return replicas[self._index % len(replicas)]
        raise ServiceError(f"no replica of the service with {listed} is reachable", transient=True)

    def estimate_cost(self, spec: StageSpec, shape: Shape) -> EstimateResponse:
        if (spec, shape) not in self._estimates:
            self._estimates[spec, shape] = self._fetch_estimate(spec, shape)
        return self._estimates[spec, shape]

    def fetch_gpus(self, stage_names: Iterable[str]) -> list[Gpu]:
        """List the GPUs of each server that hosts one of `stage_names`.

        Raise `InputError` if one of those servers lacks the device.
        """
        servers = dict.fromkeys(s for name in stage_names for s in self._find_servers([name]))
        futures = [
            CatalogueServiceStub(server.channel).ListGpus.future(
                ListGpusRequest(),
                timeout=STARTUP_TIMEOUT_SECONDS,  # The server imports PyTorch.
                metadata=server.endpoint.metadata,
            )
            for server in servers
        ]
        gpus = []
        for server, future in zip(servers, futures, strict=True):
            try:
                gpus += [Gpu(gpu.name, gpu.memory_bytes) for gpu in future.result().gpus]
            except grpc.RpcError as error:
                host = socket.gethostname() if server is self._local else f"the service at {server}"
                raise InputError(
                    f"device: {self._config.device} is not available on {host}: {error.details()}. "
                    "To run without a GPU, set `device: cpu`."
                ) from None
        return gpus

    def close(self) -> None:
        with self._resource_lock:
            self._is_closed = True
            self._resources.close()

    def _fetch_estimate(self, spec: StageSpec, shape: Shape) -> EstimateResponse:
        request = EstimateRequest(stage=encode_stage(spec), **asdict(shape))
        for server in self._find_servers([spec.name]):
            with suppress(ServiceError), server.translate_errors():
                return CatalogueServiceStub(server.channel).Estimate(
                    request, timeout=RPC_TIMEOUT_SECONDS, metadata=server.endpoint.metadata
                )
        # The contract makes `Estimate` optional.
        return EstimateResponse(prepare_key=repr(spec), fit_key=repr(spec))

    def _is_remote(self, names: Collection[str]) -> bool:
        deployment = self._config.deployment
        catalogues = deployment.remote_catalogues if deployment else ()
        return any(all(name in stages for name in names) for stages in catalogues)

    def _find_servers(self, names: Collection[str]) -> Sequence[Server]:
        if not self._is_remote(names):
            return [self._get_local_server()]
        with self._discovery_lock:
            if self._discovery is None:
                self._discovery = self._register_resource(self._discover_replicas())
        # A replica that started after the run did may have another version.
        return [
            server
            for server, catalogue in self._discovery.catalogues.items()
            if all(
                name in catalogue and catalogue[name].version == self.stages[name].version
                for name in names
            )
        ]

    def _discover_replicas(self) -> ReplicaDiscovery:
        assert self._config.deployment is not None
        # The GPU differs among the workers of one replica, and among replicas that share a machine.
        number = sum(divmod(self._index, self._config.deployment.replica_count))
        device = Device(self._config.device, number)
        return discover_replicas(replace(e, device=device) for e in self._config.endpoints)

    def _get_local_server(self) -> Server:
        with self._discovery_lock:
            if self._process is None:
                self._process = self._register_resource(LocalServer(self._config.plugins))
            if self._local is None:
                device = Device(self._config.device, self._index)
                endpoint = replace(self._process.endpoint, device=device)
                self._local = self._register_resource(Server(endpoint))
            return self._local

    def _register_resource[Closable: (LocalServer, ReplicaDiscovery, Server)](
        self, resource: Closable
    ) -> Closable:
        with self._resource_lock:
            if self._is_closed:
                resource.close()
                raise ServiceError("the services were closed")
            return self._resources.enter_context(closing(resource))
