"""Reading and writing a model's directory, which is also an MLflow model. Nothing is pickled."""

import json
import math
import warnings
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import yaml
from pydantic import BaseModel, Field

from fcbench.errors import InputError, convert_errors, prefix_errors
from fcbench.models.format_1 import read_format_1, upgrade_model, upgrade_schema
from fcbench.models.schema import Schema
from fcbench.models.serialization import (
    decode_document,
    dump_plugin_state,
    encode_document,
    load_plugin_state,
)
from fcbench.models.training import FittedModel, select_used_plugins
from fcbench.results.files import FileSet, read_checksums
from fcbench.splits.folds import CrossValidation
from fcbench.study.generated_plugins import contains_pickle
from fcbench.study.model_spec import ModelSpec
from fcbench.tasks.task import Task
from fcbench_services.domain.diagnostics import STAGE_ERRORS, format_error
from fcbench_services.domain.snapshots import PluginSnapshot
from fcbench_services.domain.stages import Role
from fcbench_services.plugins.adapters import PluginAdapter
from fcbench_services.registry import StageRegistry

FORMAT_VERSION = 2


class Validation(BaseModel):
    """The cross-validated result of the method, from the run of its study."""

    dataset: str
    cv: dict[str, Any]
    n_people: int
    metrics: dict[str, float | None]
    """With the bounds of their 95% CIs, named as in `summary.csv`."""


class Provenance(BaseModel):
    """The study, dataset and configuration that a model was trained from."""

    study: str
    dataset: str
    method: str
    params: dict[str, Any]
    """The values that were set or swept."""
    chosen: dict[str, Any]
    """The values that tuning chose."""
    n_excluded: int
    validation: list[Validation] = []
    device: str = "cpu"
    """The device that it was fitted on."""


class ModelRecord(BaseModel):
    """The content of `model.json`."""

    format: int = FORMAT_VERSION
    provenance: Provenance | None
    task: str
    class_names: tuple[str, ...]
    threshold: str
    keeps_training_people: list[str]
    """The names of the stages that retain training data."""
    plugins: list[Annotated[str, Field(pattern="^[0-9a-f]+$")]]
    """The digests of their files."""
    versions: dict[str, str]
    stage_versions: dict[str, str]
    inputs: Schema


class ModelState(NamedTuple):
    """The content of `pipeline.json` and `arrays.npz`. The fields are the keys of the former."""

    spec: ModelSpec
    task: Task
    cv: CrossValidation | None
    classes: Sequence[Any]
    fitted: FittedModel


RECORD_FILE = "model.json"
PIPELINE_FILE = "pipeline.json"
ARRAYS_FILE = "arrays.npz"
PLUGIN_DIRECTORY = "plugins"
PLUGIN_STATE_FILE = PLUGIN_DIRECTORY + "/state-{:d}.skops"
FORMAT_1_STATE_FILE = "model.skops"
FILE_MANIFEST = ".model-files.json"

_READ_ERRORS = (
    *(OSError, EOFError, BadZipFile, zlib.error, RecursionError),
    *(AttributeError, LookupError, TypeError, ValueError),
)


class _FormatHeader(BaseModel):
    format: int


def check_model_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` is new, empty or an earlier model."""
    # A save that was killed leaves temporary files.
    other_paths = (
        path
        for path in directory.rglob("*")
        if not path.match(".*.partial")
        and not (path.is_dir() and path.is_relative_to(directory / PLUGIN_DIRECTORY))
    )
    is_empty = not directory.exists() or (directory.is_dir() and not any(other_paths))
    if not (is_empty or RECORD_FILE in read_checksums(directory / FILE_MANIFEST)):
        raise InputError(f"{directory} exists, and is not a saved model. Choose another `--out`.")


def check_saveable(
    spec: ModelSpec, registry: StageRegistry, plugins: Iterable[PluginSnapshot]
) -> None:
    """Reject, before training, a plug-in that is already known to need pickling."""
    _reject_pickles(select_used_plugins(plugins, spec))
    for stage in dict.fromkeys(spec.list_all_stages()):
        stage_class = registry.stages.get(stage.name, object)
        # A connectivity estimator has no fitted state, so only its code is saved.
        if issubclass(stage_class, PluginAdapter) and stage_class.role is not Role.CONNECTIVITY:
            with _explain_unsaveable():
                load_plugin_state(*dump_plugin_state(registry.build(stage).create_estimator()))


def _reject_pickles(plugins: Iterable[PluginSnapshot]) -> None:
    if any(contains_pickle(plugin.source) for plugin in plugins):
        raise InputError(
            "the model cannot be saved without pickling: part of its estimator, such as a class "
            "from a notebook, cannot be written as code. Put the estimator in a Python file, and "
            "name that file in its place."
        )


@contextmanager
def _explain_unsaveable() -> Iterator[None]:
    try:
        yield
    except STAGE_ERRORS as error:  # A plug-in's state can raise any error.
        raise InputError(
            f"the model cannot be saved without pickling ({error}). Let a plug-in keep only "
            "arrays, numbers and scikit-learn estimators, and no lambda."
        ) from error


def write_model(
    directory: Path,
    record: ModelRecord,
    state: ModelState,
    plugins: Collection[PluginSnapshot],
    registry: StageRegistry,
) -> None:
    """Write all files of a model. A failure leaves any earlier model in `directory` intact."""
    check_model_directory(directory)
    _reject_pickles(plugins)
    with _explain_unsaveable():
        document = {name: encode_document(value) for name, value in state._asdict().items()}
        _decode_state(document, registry)  # Reject now what could not be loaded later.
        contents = _split_document(document)
    for plugin in plugins:
        contents |= {f"{PLUGIN_DIRECTORY}/{name}": code for name, code in plugin.to_files().items()}
    contents |= _build_mlflow_files(record)
    contents[RECORD_FILE] = record.model_dump_json(indent=1).encode()  # Last, as the commit marker.
    manifest_path = directory / FILE_MANIFEST
    with FileSet(manifest_path, read_checksums(manifest_path), warnings.warn) as files:
        for name, content in contents.items():
            files.add(name, content)
        files.commit()


def _split_document(document: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the files of `document`. Each array is named by its path in the JSON."""
    arrays: dict[str, Any] = {}
    archives: list[bytes] = []

    def extract_leaves(node: Any, path: tuple[object, ...]) -> Any:
        if isinstance(node, dict):
            return {key: extract_leaves(child, (*path, key)) for key, child in node.items()}
        if isinstance(node, list):
            return [extract_leaves(child, (*path, index)) for index, child in enumerate(node)]
        if isinstance(node, bytes):
            archives.append(node)
            return {"$skops": len(archives) - 1}
        # JSON has no NaN.
        if isinstance(node, np.ndarray) or (isinstance(node, float) and not math.isfinite(node)):
            arrays[name := ".".join(map(str, path))] = node
            return {"$array": name}
        return node

    pipeline = json.dumps(extract_leaves(document, ()), indent=1, allow_nan=False)
    np.savez_compressed(buffer := BytesIO(), allow_pickle=False, **arrays)
    contents = {PLUGIN_STATE_FILE.format(index): content for index, content in enumerate(archives)}
    return contents | {PIPELINE_FILE: pipeline.encode(), ARRAYS_FILE: buffer.getvalue()}


def read_record(directory: Path) -> ModelRecord:
    if not (path := directory / RECORD_FILE).is_file():
        raise InputError(f"{directory}: no model here. `fcbench fit` saves one.")
    with prefix_errors(str(path)), convert_errors("the file is damaged; fit the model again. {}"):
        content = path.read_bytes()
        if (version := _FormatHeader.model_validate_json(content).format) <= FORMAT_VERSION:
            return ModelRecord.model_validate_json(content)
    raise InputError(f"{directory} has format {version}, from a newer fcbench. Upgrade to open it.")


def read_saved_plugins(
    directory: Path, record: ModelRecord, is_trusted: bool
) -> tuple[PluginSnapshot, ...]:
    """Read the code of a model's plug-ins, without running it."""
    path = directory / PLUGIN_DIRECTORY
    if record.plugins and not is_trusted:
        raise InputError(
            f"{directory}: loading this model runs the code in {path}. If you trust that code, "
            "pass `--trust-plugins`, or `trust_plugins=True` in Python; for MLflow, set "
            "FCBENCH_TRUST_PLUGINS=1."
        )
    try:
        plugins = tuple(PluginSnapshot.load(path / f"{digest}.py") for digest in record.plugins)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged; restore it. {error}") from None
    if [plugin.digest for plugin in plugins] != record.plugins:
        raise InputError(f"{path} was edited after training. Restore it, or fit the model again.")
    return plugins


def read_state(directory: Path, record: ModelRecord, registry: StageRegistry) -> ModelState:
    """Read the state, and complete a `record` of format 1. `registry` must have any plug-in."""
    try:
        if record.format != 1:
            return _decode_state(_read_document(directory), registry)
        state = _decode_state(read_format_1(directory / FORMAT_1_STATE_FILE), registry)
        state = state._replace(fitted=upgrade_model(state.fitted, registry))
        upgrade_schema(record.inputs, state.fitted)
    except InputError as error:
        raise InputError(f"{directory}: {error}") from None
    except _READ_ERRORS as error:
        raise InputError(
            f"{directory} is damaged; restore it, or fit the model again. {format_error(error)}"
        ) from None
    return state


def _read_document(directory: Path) -> dict[str, Any]:
    def resolve_leaf(node: dict[str, Any]) -> Any:
        if "$array" in node:
            return arrays[node["$array"]]
        if "$skops" in node:
            return (directory / PLUGIN_STATE_FILE.format(node["$skops"])).read_bytes()
        return node

    with (directory / ARRAYS_FILE).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
        return dict(json.loads((directory / PIPELINE_FILE).read_bytes(), object_hook=resolve_leaf))


def _decode_state(document: Mapping[str, Any], registry: StageRegistry) -> ModelState:
    return ModelState._make(decode_document(document[key], registry) for key in ModelState._fields)


def _build_mlflow_files(record: ModelRecord) -> dict[str, bytes]:
    """Build MLflow's files without importing it, which would start its telemetry."""
    python = record.versions["python"]
    flavor = {
        "loader_module": "fcbench.models.pyfunc",
        "python_version": python,
        "env": {"virtualenv": "python_env.yaml"},
    }
    metadata = {"keeps_training_people": bool(record.keeps_training_people)}
    texts = {
        "MLmodel": yaml.safe_dump({"flavors": {"python_function": flavor}, "metadata": metadata}),
        "python_env.yaml": yaml.safe_dump(
            {"python": python, "build_dependencies": [], "dependencies": ["-r requirements.txt"]}
        ),
        "requirements.txt": "# Install fcbench itself from its source: it is on no package index.\n"
        + "".join(
            f"{name}=={version.partition('+')[0]}\n"
            for name, version in record.versions.items()
            if name.casefold() not in ("python", "fcbench")
        ),
    }
    return {name: text.encode() for name, text in texts.items()}
