"""Building the stage registry and the servicers of one server."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import grpc

from fcbench_protos.v1.catalogue_pb2_grpc import add_CatalogueServiceServicer_to_server
from fcbench_protos.v1.classification_pb2_grpc import add_ClassificationServiceServicer_to_server
from fcbench_protos.v1.connectivity_pb2_grpc import add_ConnectivityServiceServicer_to_server
from fcbench_protos.v1.features_pb2_grpc import add_FeaturesServiceServicer_to_server
from fcbench_services.domain.snapshots import PluginSnapshot
from fcbench_services.domain.stages import Role
from fcbench_services.plugins.loading import load_plugins
from fcbench_services.registry import StageRegistry, list_families, list_installed_stages
from fcbench_services.servicers import Servicer

_ADD_SERVICER: dict[str, Callable[..., None]] = {
    "catalogue": add_CatalogueServiceServicer_to_server,
    "connectivity": add_ConnectivityServiceServicer_to_server,
    "features": add_FeaturesServiceServicer_to_server,
    "classification": add_ClassificationServiceServicer_to_server,
}
_PLUGIN_SERVICES = {Role.CONNECTIVITY: "connectivity", Role.CLASSIFIER: "classification"}
SERVICE_NAMES = ("connectivity", "features", "classification")
FAMILY_NAMES = (*list_families(), "none")


def build_registry(
    services: Collection[str],
    families: Sequence[str] = (),
    plugins: Sequence[PluginSnapshot | Path] = (),
) -> StageRegistry:
    """Register the stages of `services`. A non-empty `families` limits the built-in methods."""
    methods = list_installed_stages(Role.FEATURES)
    if families:
        methods = [stage for stage in methods if set(stage.families) & set(families)]
    stages_by_service = {
        "connectivity": list_installed_stages(Role.CONNECTIVITY),
        "features": [*methods, *list_installed_stages(Role.STEP)],
        "classification": list_installed_stages(Role.STEP, Role.CLASSIFIER),
    }
    for stage in load_plugins(plugins):
        stages_by_service[_PLUGIN_SERVICES.get(stage.role, "features")].append(stage)
    return StageRegistry(stage for service in services for stage in stages_by_service[service])


def create_servicers(
    services: Collection[str],
    families: Sequence[str] = (),
    plugins: Sequence[PluginSnapshot | Path] = (),
) -> dict[str, Callable[[grpc.Server], None]]:
    """Map each service's full name to the function that adds its servicer to a server."""
    servicer = Servicer(build_registry(services, families, plugins))
    return {
        f"fcbench_protos.v1.{name.title()}Service": partial(_ADD_SERVICER[name], servicer)
        for name in ("catalogue", *services)
    }
