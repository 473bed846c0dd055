"""Discovery of the built-in stages, and the registry of those that one service hosts."""

import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from fcbench_services.domain.stages import Role, StageInfo, StageSpec
from fcbench_services.rpc.statuses import VersionMismatchError
from fcbench_services.stage import Phase, Stage

_STAGE_PACKAGES = ("connectivity", "features", "steps", "classification")


@cache
def find_builtin_stages() -> tuple[type[Stage], ...]:
    """Import every class that the services declare with a named `@stage`, installed or not."""
    packages = (import_module(f"fcbench_services.{name}") for name in _STAGE_PACKAGES)
    # A subpackage declares its stages in `estimators`. Its other modules may import optional
    # libraries, such as PyTorch.
    module_names = (
        f"{child.name}.estimators" if child.ispkg else child.name
        for package in packages
        for child in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    )
    return tuple(
        value
        for module in map(import_module, module_names)
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Stage)
        if "info" in vars(value) and value.__module__ == module.__name__
    )


def list_installed_stages(*roles: Role) -> list[type[Stage]]:
    """List the built-in stages whose libraries are installed, for `roles` or else for all."""
    return [
        stage
        for role in roles or Role
        for stage in find_builtin_stages()
        if stage.role is role and all(map(find_spec, stage.info.libraries))
    ]


def list_families() -> list[str]:
    """List the families of feature methods. A container usually hosts one."""
    return sorted({family for stage in find_builtin_stages() for family in stage.families})


class StageRegistry:
    """The stage classes that one service hosts, by name."""

    def __init__(self, stages: Iterable[type[Stage]]) -> None:
        self.stages: dict[str, type[Any]] = {}
        for stage in stages:
            if self.stages.setdefault(stage.info.name, stage) is not stage:
                raise ValueError(f"two stages are named {stage.info.name!r}; rename one")

    def validate_spec(self, spec: StageSpec, base: type[Stage] = Stage) -> StageSpec:
        """Check that `spec` names a subclass of `base`, and return it with all its values."""
        if spec.name not in self.stages or not issubclass(self.stages[spec.name], base):
            valid_names = [name for name, stage in self.stages.items() if issubclass(stage, base)]
            raise ValueError(f"expected one of {', '.join(valid_names)}; got {spec.name!r}")
        stage: type[Stage] = self.stages[spec.name]
        if spec.version not in ("", stage.info.version):
            raise VersionMismatchError(
                f"expected version {spec.version} of {spec.name}; this has {stage.info.version}"
            )
        return stage.info.build_spec(dict(spec.values))

    def get_info(self, spec: StageSpec) -> StageInfo:
        info: StageInfo = self.stages[spec.name].info
        return info

    def build(self, spec: StageSpec) -> Any:
        return self.stages[spec.name](**dict(spec.values))

    def restrict_to_phase(self, phase: Phase, spec: StageSpec) -> StageSpec:
        """Drop the values that are first read after `phase`, which gives that phase's cache key."""
        phases = self.stages[spec.name].phases
        return spec._replace(values=tuple(item for item in spec.values if phases[item[0]] <= phase))
