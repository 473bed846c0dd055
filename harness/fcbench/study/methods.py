"""The schema of an entry of a study's `methods`. Presets use the same schema."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import yaml
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FieldSerializationInfo,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from fcbench.cohorts.spec import Denoising
from fcbench.errors import InputError
from fcbench.formatting import DENOISE, format_value
from fcbench.schema import Section, format_validation_errors, resolve_study_path
from fcbench.study.generated_plugins import is_generated_plugin, write_plugin_file
from fcbench.study.labels import CLASSIFIER, CONNECTIVITY, is_stage_parameter
from fcbench.tasks.predictions import NATIVE, Threshold


def parse_threshold(value: Any) -> Threshold | None:
    """Parse the `threshold` key. None means `balanced` with inner folds, and `native` without."""
    if value is None:
        return None
    if isinstance(value, str) and value.casefold() in ("balanced", "native"):
        return NATIVE if value.casefold() == "native" else Threshold()
    if isinstance(value, dict) and len(value) == 1:
        [(key, level)] = value.items()
        if isinstance(level, float) and 0 < level < 1:
            for rule in ("sensitivity", "specificity"):
                if str(key).casefold() == rule:
                    return Threshold(rule, level)
    raise ValueError(
        "expected balanced, native, or a fraction between 0 and 1 such as {specificity: 0.9} or "
        f"{{sensitivity: 0.9}}; got {format_value(value)}"
    )


def _validate_threshold(value: Any) -> Any:
    parse_threshold(value)
    return value


ThresholdEntry = Annotated[Any, AfterValidator(_validate_threshold)]
Adjustment = Literal["none", "regress", "combat"]


def _convert_to_builtin(value: Any) -> Any:
    """Convert NumPy values to built-in types, so that a study can be serialized as JSON."""
    if isinstance(value, list | tuple | range | np.ndarray):
        return [_convert_to_builtin(item) for item in value]
    if isinstance(value, dict):
        return {key: _convert_to_builtin(item) for key, item in value.items()}
    return value.item() if isinstance(value, np.generic) else value


def _convert_to_list(value: Any) -> Any:
    converted = _convert_to_builtin(value)
    return converted if isinstance(converted, list) else [converted]


def number_duplicates(names: Iterable[str]) -> Iterator[str]:
    """Yield `names`, with a suffix `-2`, `-3` and so on for each repeat."""
    counts = Counter[str]()
    for name in names:
        counts[name] += 1
        yield name if counts[name] == 1 else f"{name}-{counts[name]}"


def _expand_view_names(views: Any) -> Any:
    """Expand a list of method names to views that are named after them."""
    if not (isinstance(views, list) and all(isinstance(view, str) for view in views)):
        return views
    distinct = dict.fromkeys(views)
    names = number_duplicates(Path(v).stem if is_plugin_file(v) else v for v in distinct)
    return dict(zip(names, distinct, strict=True))


ParameterValues = dict[str, Annotated[Any, BeforeValidator(_convert_to_builtin)]]
Grid = dict[str, Annotated[list[Any], BeforeValidator(_convert_to_list), Field(min_length=1)]]
# A stage's name, or `{name: {parameter: value}}`.
StageEntry = str | Annotated[dict[str, ParameterValues | None], Field(min_length=1, max_length=1)]


def split_stage_entry(entry: StageEntry) -> tuple[str, ParameterValues]:
    [(name, values)] = [(entry, None)] if isinstance(entry, str) else entry.items()
    return name, values or {}


def is_plugin_file(name: str | None) -> bool:
    return str(name).endswith(".py")


def _is_estimator(entry: Any) -> bool:
    return hasattr(entry, "fit") or hasattr(entry, "estimate_connectivity")


def _map_stage_names(field: str | None, value: Any, transform: Callable[[Any], Any]) -> Any:
    """Apply `transform` to each stage or method that `value`, an entry's `field`, names."""

    def map_entry(entry: Any) -> Any:
        if isinstance(entry, list | tuple):
            return list(map(map_entry, entry))
        if isinstance(entry, dict):
            return {transform(name): values for name, values in entry.items()}
        return transform(entry)

    if field in ("set", "sweep", "tune", "views") and isinstance(value, dict):
        return {
            key: map_entry(item) if field == "views" or is_stage_parameter(key) else item
            for key, item in value.items()
        }
    return map_entry(value)


def _resolve_plugin_path(entry: Any, info: ValidationInfo) -> Any:
    if _is_estimator(entry):
        return str(write_plugin_file(entry))
    name = os.fspath(entry) if isinstance(entry, os.PathLike) else entry
    is_file = isinstance(name, str) and is_plugin_file(name)
    return str(resolve_study_path(Path(name), info)) if is_file else name


def _hide_temporary_path(name: Any) -> Any:
    return Path(name).stem if isinstance(name, str) and is_generated_plugin(Path(name)) else name


# The fields of an entry that can name stages, and so plug-ins.
_STAGE_FIELDS = ("method", "views", CONNECTIVITY, CLASSIFIER, "set", "sweep", "tune")


def parse_denoising(value: Any) -> str:
    """Return the `Denoising.label` of a method's value of `denoise`."""
    try:
        if label := Denoising.model_validate(value).label:
            return label
        messages = [f"expected a strategy, such as simple; got {format_value(value)}"]
    except ValidationError as error:
        messages = format_validation_errors(error, value if isinstance(value, dict) else {})
    raise InputError(f"{DENOISE}: {'; '.join(messages)}")


class MethodEntry(Section):
    """An entry of a study's `methods`."""

    method: str | None = None
    """A preset, or a feature method or predictor: by name, in a Python file, or as an object."""
    name: str | None = Field(default=None, min_length=1)
    """The name in the results; by default, `method`."""
    views: (
        Annotated[dict[str, str | list[StageEntry]], BeforeValidator(_expand_view_names)] | None
    ) = None
    """Each view is a list of stages, or the name of a method whose views are reused."""
    connectivity: StageEntry | list[StageEntry] | None = None
    """An estimator: by name, in a Python file, or as an object."""
    classifier: StageEntry | None = None
    """A predictor: by name, in a Python file, or as an object."""
    members: list[MethodEntry] = Field(default=[])
    """The methods that `stack` combines."""
    adjust: Adjustment | None = None
    threshold: ThresholdEntry = None
    set: ParameterValues = Field(default={})
    sweep: Grid = Field(default={})
    tune: Grid | None = None
    about: str = ""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, data: Any) -> Any:
        is_shorthand = isinstance(data, str | os.PathLike) or _is_estimator(data)
        return {"method": data} if is_shorthand else data

    @field_validator(*_STAGE_FIELDS, mode="before")
    @classmethod
    def _resolve_paths(cls, value: Any, info: ValidationInfo) -> Any:
        return _map_stage_names(info.field_name, value, partial(_resolve_plugin_path, info=info))

    @field_serializer(*_STAGE_FIELDS, when_used="json")
    def _hide_temporary_paths(self, value: Any, info: FieldSerializationInfo) -> Any:
        return _map_stage_names(info.field_name, value, _hide_temporary_path)

    @model_validator(mode="after")
    def _require_method_or_views(self) -> MethodEntry:
        if not self.method and not (self.name and self.views):
            raise ValueError("give a `method`, or a `name` and the `views` of your own pipeline")
        return self

    @property
    def label(self) -> str:
        return str(self.name or _hide_temporary_path(self.method))

    @property
    def plugin_classifier_params(self) -> dict[str, str]:
        """The parameter that distinguishes an unnamed entry with a plug-in predictor."""
        file, _ = split_stage_entry(self.classifier or "")
        return {"classifier": Path(file).stem} if is_plugin_file(file) and not self.name else {}

    @property
    def values_by_name(self) -> dict[str, list[Any]]:
        """The values that it sets, sweeps or tunes, by the parameter's case-folded name."""
        grids = {name: [value] for name, value in self.set.items()}, self.sweep, self.tune or {}
        return {name.casefold(): values for grid in grids for name, values in grid.items()}

    @property
    def denoising_labels(self) -> list[str]:
        """Its and its members' valid values of `denoise`. Others are a plug-in's, or rejected."""
        labels = [label for member in self.members for label in member.denoising_labels]
        for value in self.values_by_name.get(DENOISE, ()):
            with suppress(InputError):
                labels.append(parse_denoising(value))
        return labels

    @property
    def plugin_files(self) -> list[Path]:
        names: list[Any] = []
        for field in _STAGE_FIELDS:
            _map_stage_names(field, getattr(self, field), names.append)
        paths = [Path(name) for name in names if isinstance(name, str) and is_plugin_file(name)]
        return paths + [file for member in self.members for file in member.plugin_files]


@cache
def load_presets() -> dict[str, MethodEntry]:
    entries = yaml.safe_load(files(__package__).joinpath("presets.yaml").read_bytes())
    return {name: MethodEntry(name=name, **entry) for name, entry in entries.items()}
