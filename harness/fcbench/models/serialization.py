"""Converting a fitted model to and from a document that uses saved names only.

A document is JSON data whose leaves may also be arrays, or the bytes of a plug-in's skops archive.
`TYPE_NAMES` and `FIELD_NAMES` are the only link between saved names and the code. skops takes
seconds to import, so it is imported only for a model that has a plug-in.
"""

import dataclasses
import json
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from io import BytesIO
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from sklearn.exceptions import InconsistentVersionWarning

from fcbench.errors import InputError
from fcbench.models.training import FittedModel, FittedView, build_catalogue
from fcbench.splits.folds import CrossValidation
from fcbench.study.model_spec import ModelSpec, ViewSpec
from fcbench.tasks.binary import BinaryTask
from fcbench.tasks.multiclass import MulticlassRule, MulticlassTask
from fcbench.tasks.predictions import BinaryRule, Threshold
from fcbench.tasks.regression import RegressionRule, RegressionTask
from fcbench.tasks.task import Task
from fcbench_services.classification.linear import WeightedSum
from fcbench_services.classification.networks.estimators import Network, NetworkRegressor
from fcbench_services.classification.trees import Trees
from fcbench_services.classification.views import FeatureBlock, Views
from fcbench_services.domain.stages import StageSpec
from fcbench_services.features.fourier import SavedAxes, TemporalAxes
from fcbench_services.features.fuzzy import Rules
from fcbench_services.features.tangent import Tangent
from fcbench_services.plugins.adapters import PluginAdapter, PredictorAdapter
from fcbench_services.registry import StageRegistry, find_builtin_stages
from fcbench_services.stage import Stage

NOT_SAVED = ""
# Users' files contain the strings on the right of both tables, so those never change.
TYPE_NAMES: dict[type, str] = {
    ModelSpec: "model",
    ViewSpec: "view",
    Threshold: "threshold",
    BinaryTask: "binary-task",
    MulticlassTask: "multiclass-task",
    RegressionTask: "regression-task",
    FittedModel: "fitted-model",
    FittedView: "fitted-view",
    BinaryRule: "binary-rule",
    MulticlassRule: "multiclass-rule",
    RegressionRule: "regression-rule",
    Trees: "trees",
    Rules: "fuzzy-rules",
    SavedAxes: "spatial-axes",
    TemporalAxes: "temporal-axes",
}
# By default, a record's field is saved under its name, and a stage's attribute `mean_` as `mean`.
# Private and renamed attributes are listed here. An entry also applies to subclasses.
FIELD_NAMES: dict[type, dict[str, str]] = {
    Task: {"pairing": NOT_SAVED},
    Stage: {"n_features_in_": "n_features_in", "n_train_": "n_train"},
    WeightedSum: {"_weights": "coefficients", "_train": "training_features"},
    Network: {"_n_outputs": "n_outputs"},
    NetworkRegressor: {"_mean": "target_mean", "_spread": "target_std"},
    Tangent: {"_single": "single_precision"},
    SavedAxes: {"_fraction": "variance_fraction", "_vectors": "eigenvectors"},
    TemporalAxes: {
        "values": "eigenvalues",
        "_variances": "variances",
        "_vectors": "eigenvectors",
        "_finished": "n_eigenvectors",
    },
    PredictorAdapter: {"_n_classes": "n_classes", "_n_columns": "n_columns"},
}
_TYPES = {name: cls for cls, name in TYPE_NAMES.items()}


def is_builtin(value: object) -> bool:
    """Check whether `value` is an instance of exactly one of fcbench's stage classes."""
    return type(value) in find_builtin_stages()


def encode_document(value: Any) -> Any:
    """Convert `value` to a document. Raise a `TypeError` for a part that has no saved name."""
    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str() | np.ndarray():
            return value
        case StageSpec():
            return {"type": "stage", "name": value.name, "parameters": dict(value.values)}
        case CrossValidation():  # Its other settings concern outer folds, and may hold a path.
            keys = {"inner_folds", "seed", *["scheme"] * (value.scheme == "leave-site-out")}
            return {"type": "inner-folds"} | value.model_dump(include=keys)
        case Stage():
            return _encode_stage(value)
        case Views():
            return {"type": "feature-tables", "tables": [block.features for block in value]}
        case _ if type(value) in TYPE_NAMES:
            return {"type": TYPE_NAMES[type(value)]} | _encode_fields(value)
        case list() | tuple():
            return [encode_document(item) for item in value]
    raise TypeError(f"{type(value).__name__} has no saved name")


def decode_document(node: Any, registry: StageRegistry, sequence_type: type = tuple) -> Any:
    """Rebuild what `encode_document` converted. Only registered stages and types are created."""
    if isinstance(node, list):
        return sequence_type(decode_document(item, registry, sequence_type) for item in node)
    if not isinstance(node, dict):
        return node
    match node["type"]:
        case "stage":
            return _decode_spec(node, registry)
        case "fitted-stage":
            return _decode_stage(node, registry)
        case "inner-folds":
            return CrossValidation(**{name: node[name] for name in node.keys() - {"type"}})
        case "feature-tables":
            return Views(map(FeatureBlock, node["tables"]))
    cls = _TYPES[node["type"]]
    attributes = {name: attribute for attribute, name in _list_fields(cls).items()}
    values = {
        attributes[name]: decode_document(child, registry)
        for name, child in node.items()
        if name != "type"
    }
    if issubclass(cls, tuple) or dataclasses.is_dataclass(cls):
        return cls(**values)
    instance = object.__new__(cls)
    vars(instance).update(values)
    return instance


def _list_fields(cls: type) -> dict[str, str]:
    """Map each declared attribute of `cls` to its saved name."""
    declared = getattr(cls, "_fields", ())
    if dataclasses.is_dataclass(cls) and not issubclass(cls, Stage):
        declared = [field.name for field in dataclasses.fields(cls)]
    names = {attribute: attribute for attribute in declared}
    for base in reversed(cls.__mro__):
        names |= FIELD_NAMES.get(base, {})
    return {attribute: name for attribute, name in names.items() if name != NOT_SAVED}


def _encode_fields(value: Any) -> dict[str, Any]:
    if isinstance(value, TemporalAxes):
        value.compute_leading_vectors(len(value.values))  # Eigenvectors are computed on demand.
    fields = _list_fields(type(value)).items()
    return {name: encode_document(getattr(value, attribute)) for attribute, name in fields}


def _encode_stage(stage: Any) -> dict[str, Any]:
    parameters = stage.get_params(deep=False)
    node = {"type": "fitted-stage", "name": stage.info.name, "parameters": parameters}
    attributes, saved_names = dict(stage.__getstate__()), _list_fields(type(stage))
    if isinstance(stage, Network) and "weights_" in attributes:
        # The keys are the attribute names of PyTorch modules, so only the order is saved.
        attributes["weights_"] = list(attributes["weights_"].values())
    if isinstance(stage, PluginAdapter):
        node |= _encode_plugin_state(attributes.pop("fitted_"))
        attributes = {a: v for a, v in attributes.items() if a in saved_names or a.endswith("_")}
    elif not is_builtin(stage):
        node |= _encode_plugin_state({a: v for a, v in attributes.items() if a not in saved_names})
        attributes = {a: v for a, v in attributes.items() if a in saved_names}
    state = {}
    for attribute in sorted(attributes.keys() - parameters.keys()):
        if attribute not in saved_names and (attribute[0] == "_" or attribute[-1] != "_"):
            raise TypeError(f"the attribute {attribute} of {stage.info.name} has no saved name")
        state[saved_names.get(attribute, attribute[:-1])] = encode_document(attributes[attribute])
    return node | {"state": state}


def _encode_plugin_state(state: object) -> dict[str, Any]:
    archive, nested_stages = dump_plugin_state(state)
    return {"plugin_state": archive, "nested_stages": encode_document(nested_stages)}


def _decode_spec(node: Mapping[str, Any], registry: StageRegistry) -> StageSpec:
    """Validate the parameters, and take the version and any new defaults from `registry`."""
    catalogue = build_catalogue(registry)
    # The study may have had another version of a plug-in, which the model does not contain.
    versioned = {info.versioned_name: info for info in catalogue.values() if info.plugin_file}
    if (info := {**versioned, **catalogue}.get(node["name"])) is None:
        raise InputError(
            f"the model needs the stage {node['name']!r}, which is not installed. A network needs "
            "fcbench's `deep` extra; for any other stage, upgrade fcbench."
        )
    if not issubclass(registry.stages.get(info.name, object), PluginAdapter):
        return info.build_spec(node["parameters"])
    # A plug-in's parameters and their types follow the installed version of its libraries.
    values = {p.name: node["parameters"].get(p.name, p.default) for p in info.parameters}
    return StageSpec.from_values(
        info.name, {name: decode_document(v, registry) for name, v in values.items()}, info.version
    )


def _decode_stage(node: Mapping[str, Any], registry: StageRegistry) -> Any:
    stage = registry.build(_decode_spec(node, registry))
    attributes = {name: attribute for attribute, name in _list_fields(type(stage)).items()}
    state = {}
    for name, child in node["state"].items():
        if name.startswith("_"):
            raise ValueError(f"{stage.info.name} has no field {name!r}")
        state[attributes.get(name, f"{name}_")] = decode_document(child, registry, list)
    if isinstance(stage, Network) and "weights_" in state:
        state["weights_"] = {str(index): array for index, array in enumerate(state["weights_"])}
    # skops runs only for a plug-in's stage, which is registered only if the user trusts its code.
    if not is_builtin(stage):
        nested_stages = decode_document(node["nested_stages"], registry)
        plugin_state = load_plugin_state(node["plugin_state"], nested_stages)
        state |= {"fitted_": plugin_state} if isinstance(stage, PluginAdapter) else plugin_state
    stage.__setstate__(state)
    return stage


SKOPS_SCHEMA_FILE = "schema.json"
STAGE_REFERENCE = "fcbench-nested-stage:{}"
"""Replaces a built-in stage inside a plug-in's estimator, which is saved as any other stage."""

_PICKLE = re.compile(rb"\x80[\x02-\x05].*\.", re.DOTALL)


def dump_plugin_state(state: object) -> tuple[bytes, list[Any]]:
    """Return the skops archive of `state`, and the built-in stages that it refers to."""
    from skops import io as skops

    nested_stages: dict[int, Any] = {}

    def replace_stage(value: object) -> str | None:
        if not is_builtin(value):
            return None
        nested_stages[id(value)] = value
        return STAGE_REFERENCE.format(list(nested_stages).index(id(value)))

    content = skops.dumps(state)
    type_names = skops.get_untrusted_types(data=content)
    if any(name.startswith("skorch.") for name in type_names):
        raise ValueError("skorch pickles its networks")
    if any(name.startswith("fcbench_services.") for name in type_names):
        content = skops.dumps(_copy_with_replacements(state, replace_stage))
    with ZipFile(BytesIO(content)) as archive:
        # skops stores bytes verbatim, and some objects return their state as a pickle.
        blobs = (archive.read(name) for name in archive.namelist() if name.endswith(".bin"))
        if any(map(_PICKLE.fullmatch, blobs)):
            raise ValueError("one of its parts pickles itself")
        content = build_archive(json.loads(archive.read(SKOPS_SCHEMA_FILE)), archive)
    return content, list(nested_stages.values())


def load_plugin_state(content: bytes, nested_stages: Sequence[Any]) -> Any:
    """Load a skops archive, trusting every type in it, as the plug-in's code has already run."""
    from skops import io as skops

    references = {STAGE_REFERENCE.format(i): stage for i, stage in enumerate(nested_stages)}
    # Otherwise every upgrade of scikit-learn would warn, whether or not the estimator changed.
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        state = skops.loads(content, trusted=skops.get_untrusted_types(data=content))
    if not references:
        return state
    return _copy_with_replacements(
        state, lambda value: references.get(value) if isinstance(value, str) else None
    )


def build_archive(schema: dict[str, Any], source: ZipFile) -> bytes:
    """Build a skops archive from `schema` and the members of `source` that it refers to.

    fcbench's public classes are renamed in `schema` to their public module.
    """
    buffer, member_names = BytesIO(), set()
    for node in iterate_nodes(schema):
        if is_public_class(node):
            node["__module__"] = "fcbench.estimators"
        if isinstance(node.get("file"), str):
            member_names.add(node["file"])
    with ZipFile(buffer, "w", ZIP_DEFLATED) as archive:
        archive.writestr(SKOPS_SCHEMA_FILE, json.dumps(schema))
        for name in sorted(member_names):
            archive.writestr(name, source.read(name))
    return buffer.getvalue()


def is_public_class(node: dict[str, Any]) -> bool:
    """Check whether a skops node is of a class that `fcbench.estimators` exports."""
    from fcbench import estimators  # Slow to import.

    is_fcbench = node["__module__"].startswith("fcbench_services.")
    return is_fcbench and node["__class__"] in estimators.__all__


def iterate_nodes(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the nodes of a skops schema, each before its children, so that it may be replaced."""
    if isinstance(value, dict):
        if isinstance(value.get("__loader__"), str):
            yield value
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        yield from iterate_nodes(child)


def _copy_with_replacements(root: object, replace: Callable[[Any], Any]) -> Any:
    """Deep-copy `root`, with `replace(part)` for each part where that is not None.

    The pickle is made from live objects and never leaves this function.
    """
    replacements = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if (replacement := replace(value)) is None:
                return None
            replacements.append(replacement)
            return len(replacements) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return replacements[index]

    Pickler(buffer := BytesIO()).dump(root)
    return Unpickler(BytesIO(buffer.getvalue())).load()
