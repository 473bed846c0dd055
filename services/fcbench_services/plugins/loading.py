"""Loading a plug-in: running its file, finding its estimators and declaring them as stages."""

import inspect
import re
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from sklearn.base import BaseEstimator

from fcbench_services.domain.diagnostics import format_error
from fcbench_services.domain.people import Kind
from fcbench_services.domain.snapshots import PluginSnapshot, list_paths_by_version
from fcbench_services.domain.stages import StageInfo, Trait, derive_stage_name
from fcbench_services.domain.targets import TargetKind
from fcbench_services.plugins.adapters import (
    FeatureMethodAdapter,
    PluginAdapter,
    PredictorAdapter,
    get_declaration,
    get_flag,
    is_pipeline,
    is_predictor,
)
from fcbench_services.plugins.connectivity import ConnectivityAdapter, is_connectivity_estimator
from fcbench_services.plugins.importing import SnapshotImporter
from fcbench_services.stage import Phase, Stage


def load_plugins(plugins: Iterable[PluginSnapshot | Path]) -> list[type[Stage]]:
    """Load each distinct plug-in once. Stages of the same name get their `versioned_name`."""
    snapshots = list(map(_read_snapshot, plugins))
    paths = list_paths_by_version(snapshots)
    distinct = {snapshot.version: snapshot for snapshot in snapshots}.values()
    stages = [stage for snapshot in distinct for stage in load_plugin(snapshot)]
    name_counts = Counter(name for name, _ in {(s.info.name, s.info.version) for s in stages})
    for stage in dict.fromkeys(stages):
        info = stage.info
        name = info.versioned_name if name_counts[info.name] > 1 else info.name
        stage.info = replace(info, name=name, plugin_files=paths[info.version])
    return stages


def _read_snapshot(plugin: PluginSnapshot | Path) -> PluginSnapshot:
    return PluginSnapshot.read(plugin) if isinstance(plugin, Path) else plugin


def load_plugin(plugin: PluginSnapshot | Path) -> list[type[Stage]]:
    """Run a plug-in, and return its estimators as stages of its `version`."""
    snapshot = _read_snapshot(plugin)
    importer = SnapshotImporter(snapshot)
    module, path = importer.create_main_module(), snapshot.path
    try:
        tree = importer.parse(snapshot.source, str(path), module.__name__)
        exec(compile(tree, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ValueError(_format_import_error(error, snapshot)) from error
    stages: list[Any] = _collect_stages(module, snapshot)
    for stage in stages:
        stage.info = replace(stage.info, version=snapshot.version, plugin_files=(path,))
        if "keeps_training_people" not in vars(stage):  # It is unknown, so assume the worst.
            stage.keeps_training_people = True
    return stages


def _format_import_error(error: BaseException, snapshot: PluginSnapshot) -> str:
    """Prefix the error with the lines of the plug-in, and of its user modules, that led to it."""
    location = str(snapshot.path)
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename == str(snapshot.path):
            location += f", line {frame.lineno}"
        elif frame.filename in snapshot.origins.values():
            location += f": {frame.filename}, line {frame.lineno}"
    return f"{location}: {format_error(error)}"


def _collect_stages(module: ModuleType, snapshot: PluginSnapshot) -> list[type[Stage]]:
    estimators = _find_estimators(module)
    if not estimators:
        raise ValueError(
            f"{snapshot.path}: expected a class with `fit` and `transform`, or a class or an "
            "object with `estimate_connectivity` or with `fit` and `predict`; got none"
        )
    stages = []
    for variable, estimator in estimators.items():
        if isinstance(estimator, type) and issubclass(estimator, Stage):
            if "info" in vars(estimator):
                stages.append(estimator)
            elif not estimator.__subclasses__():
                raise ValueError(f'{snapshot.path}: declare {variable} with `@stage("its-name")`')
            continue
        name = derive_stage_name(estimator)
        if not isinstance(estimator, type):  # Many files name their only object `model`.
            name = variable if len(estimators) > 1 else f"{name}-{snapshot.digest[:6]}"
        stages.append(_create_stage_class(estimator, name, module, f"{snapshot.path}: {variable}"))
    return stages


def _find_estimators(module: ModuleType) -> dict[str, Any]:
    """Find the connectivity estimators, predictors and transformer classes of `module`.

    Without any, find the transformer objects. The components of an object are excluded, as is any
    predictor in a transformer's file.
    """
    variables = sorted(item for item in vars(module).items() if not isinstance(item[1], ModuleType))
    public = {name: value for name, value in variables if name[0] != "_"}
    objects = {name: value for name, value in public.items() if not isinstance(value, type)}
    candidates = {
        name: value
        for name, value in public.items()
        if name in objects or value.__module__ == module.__name__
        if is_connectivity_estimator(value)
        or is_predictor(value)
        or (name not in objects and hasattr(value, "transform"))
    }
    if not candidates:
        candidates = {name: value for name, value in objects.items() if _is_transformer(value)}
    component_ids = {
        id(component)
        for name in candidates.keys() & objects
        for component in _iterate_components(candidates[name])
    }
    top_level = {k: value for k, value in candidates.items() if id(value) not in component_ids}
    adapters = {name: _select_adapter(value) for name, value in top_level.items()}
    if FeatureMethodAdapter not in adapters.values():
        return top_level
    return {k: value for k, value in top_level.items() if adapters[k] is not PredictorAdapter}


def _select_adapter(estimator: Any) -> type[PluginAdapter]:
    """Return the adapter for the role of `estimator`, which is a class or an object."""
    if is_connectivity_estimator(estimator):
        return ConnectivityAdapter
    return PredictorAdapter if is_predictor(estimator) else FeatureMethodAdapter


def _is_transformer(value: Any) -> bool:
    return hasattr(value, "fit") and hasattr(value, "transform")


def _iterate_components(estimator: Any) -> Iterator[Any]:
    """Yield the nested estimators, then the classes and base classes of them and `estimator`."""
    nested = estimator.get_params().values() if hasattr(estimator, "get_params") else ()
    yield from nested
    yield from (cls for part in (estimator, *nested) for cls in type(part).__mro__)


def _create_stage_class(
    estimator: Any, default_name: str, module: ModuleType, location: str
) -> type[Stage]:
    """Subclass the adapter of `estimator`, a class or an object. `location` prefixes errors."""
    adapter = _select_adapter(estimator)
    if (takes := get_declaration(estimator, "takes", None)) not in (None, *adapter.input_kinds):
        valid_names = ", ".join(adapter.input_kinds)
        raise ValueError(f"{location}.takes must be one of {valid_names}; got {takes!r}")
    input_kind = Kind(takes or adapter.input_kinds[0])
    defaults = _get_defaults(estimator, location)
    for reserved in (p for p in adapter.role_parameters if p.name in defaults):
        raise ValueError(
            f"{location} has an argument `{reserved.name}`, which every {adapter.role} stage "
            "already has as a parameter; rename it"
        )
    parameters = (adapter.declare_parameter(name, default) for name, default in defaults.items())
    # Code for symmetric input may ignore a triangle, so other layouts must be declared.
    layout_traits = (Trait.TAKES_DIRECTED, Trait.TAKES_BANDS)
    input_traits = {trait for trait in layout_traits if get_flag(estimator, trait, location)}
    input_traits |= {Trait.EQUAL_LENGTH} if input_kind is Kind.SEQUENCE else set()
    info = StageInfo(
        name=getattr(estimator, "name", default_name),
        role=adapter.role,
        takes=input_kind,
        summary=_format_summary(estimator),
        citation=getattr(estimator, "citation", ""),
        parameters=(*filter(None, parameters), *adapter.role_parameters),
        traits=adapter.role_traits | adapter.implied_traits | input_traits,
        targets=_get_target_kinds(estimator, adapter, location),
        **adapter.declare_output(estimator, location),
    )
    attributes = {
        "estimator_template": estimator,
        "estimator_defaults": defaults,
        "takes": input_kind,
        "gives": info.gives,
        "info": info,
        "phases": {parameter.name: Phase.FIT for parameter in info.parameters},
        "__module__": module.__name__,
    }
    class_name = f"{getattr(estimator, '__name__', default_name)}_stage"
    stage_class = type(class_name, (adapter,), attributes)
    setattr(module, class_name, stage_class)  # A serialized stage refers to its class by name.
    return stage_class


def _format_summary(estimator: Any) -> str:
    """Return an object's `repr`, which shows its settings, or else the docstring's first line."""
    if not isinstance(estimator, BaseEstimator):
        return (estimator.__doc__ or "").strip().partition("\n")[0]
    steps = [step for _, step in estimator.steps] if is_pipeline(estimator) else [estimator]
    text = " ".join(", then ".join(map(repr, steps)).split())
    return re.sub(r" at 0x[0-9a-f]+", "", text) + "."


def _get_defaults(estimator: Any, location: str) -> dict[str, Any]:
    if not isinstance(estimator, type):
        if hasattr(estimator, "get_params"):
            return dict(estimator.get_params())
        if not is_connectivity_estimator(estimator):
            return {}
        # The constructor can be called again only if it stored every argument.
        names = list(inspect.signature(type(estimator)).parameters)
        is_stored = all(hasattr(estimator, name) for name in names)
        return {name: getattr(estimator, name) for name in names} if is_stored else {}
    defaults = {}
    for argument in inspect.signature(estimator).parameters.values():
        if argument.default is not argument.empty:
            defaults[argument.name] = argument.default
        elif argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            raise ValueError(f"{location} needs a default value for {argument.name!r}")
    return defaults


def _get_target_kinds(
    estimator: Any, adapter: type[PluginAdapter], location: str
) -> frozenset[TargetKind]:
    if not hasattr(estimator, "targets"):
        return adapter.infer_target_kinds(estimator)
    declared = estimator.targets
    names = declared if isinstance(declared, list | tuple | set | frozenset) else [declared]
    if not names or any(name not in list(TargetKind) for name in names):
        raise ValueError(
            f"{location}.targets must be a subset of {', '.join(TargetKind)}; got {declared!r}"
        )
    return frozenset(map(TargetKind, names))
