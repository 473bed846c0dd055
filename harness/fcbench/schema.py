"""The base class and value types of a study file's sections, and their validation messages."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from fcbench.formatting import format_value, join_words, suggest_closest_name

# Maps the description of a type to the prefixes of pydantic's error types.
_EXPECTED_TYPES = {
    "an integer": ("int_",),
    "a number": ("float_", "finite_"),
    "true or false": ("bool_",),
    "text": ("string_type", "string_unicode"),
    "a path": ("path_", "is_instance_of"),
    "a list": ("list_", "tuple_", "set_", "iterable_"),
    "keys with values, as in {key: value}": ("dict_", "model_", "mapping_"),
}
_LIMIT_FORMATS = {
    "gt": "more than {:,}",
    "ge": "at least {:,}",
    "lt": "less than {:,}",
    "le": "at most {:,}",
}


class Section(BaseModel):
    """A mapping with case-insensitive keys. An unknown key is rejected with a suggestion."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        folded = {str(key).casefold(): value for key, value in data.items()}
        if len(folded) < len(data):
            raise ValueError("two keys differ only in letter case; keep one")
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in folded:
            if key not in valid_keys:
                raise ValueError(f"unknown key {key!r}. {suggest_closest_name(key, valid_keys)}")
        return folded


def resolve_study_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` relative to the study file's directory."""
    directory: Path = (info.context or {}).get("directory", Path.cwd())
    try:
        return directory / path.expanduser()
    except RuntimeError:  # `~name` is no user of this machine, so it is a file's name.
        return directory / path


# A path that is relative to the study file.
StudyPath = Annotated[Path, AfterValidator(resolve_study_path)]


def require_pattern(pattern: str, expected: str) -> AfterValidator:
    """Return a validator for `pattern`. `expected` describes it, as in `a size such as 16GB`."""

    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}; got {format_value(text)}")
        return text

    return AfterValidator(validate_text)


def format_validation_errors(error: ValidationError, content: Mapping[str, Any]) -> list[str]:
    """Return one message per invalid location in `content`, without pydantic's terms."""
    errors_by_location: dict[str, list[Mapping[str, Any]]] = {}
    for detail in error.errors():
        errors_by_location.setdefault(_format_location(detail, content), []).append(detail)
    lines = []
    for location, details in errors_by_location.items():
        # A union fails once per member. Report the member whose validation got furthest.
        specific_details = [detail for detail in details if not _get_expected_type(detail)]
        if not specific_details and any(
            other.startswith((f"{location}.", f"{location}[")) for other in errors_by_location
        ):
            continue
        lines += [
            f"{location}: {line}".removeprefix(": ")
            for line in _describe_errors(specific_details, details)
        ]
    return list(dict.fromkeys(lines))


def _format_location(detail: Mapping[str, Any], content: Any) -> str:
    """Format an error's location as `datasets[0].tr`, omitting pydantic's union member names."""
    location = ""
    for key in detail["loc"]:
        keys = {str(name).casefold(): name for name in content} if isinstance(content, dict) else {}
        if (folded := str(key).casefold()) in keys:
            location, content = f"{location}.{keys[folded]}", content[keys[folded]]
        elif isinstance(key, int) and isinstance(content, list | tuple) and key < len(content):
            location, content = f"{location}[{key}]", content[key]
    if detail["type"] == "missing" and isinstance(detail["loc"][-1], str):
        location += f".{detail['loc'][-1]}"
    return location.removeprefix(".")


def _describe_errors(
    specific_details: Sequence[Mapping[str, Any]], details: Sequence[Mapping[str, Any]]
) -> list[str]:
    if messages := [p["ctx"]["error"] for p in specific_details if p["type"] == "value_error"]:
        return list(map(str, messages))
    first = (specific_details or details)[0]
    if first["type"] == "missing" and isinstance(first["loc"][-1], str):
        return ["this key is required; add it"]
    # A string that matches no literal may have been meant as another member of the union.
    relevant_details = [p for p in specific_details if p["type"] != "literal_error"] or details
    expected = join_words(dict.fromkeys(map(_describe_expectation, relevant_details)), "or")
    if first["loc"][-1:] == ("[key]",):
        return ["put this key in quotes"]
    line = f"expected {expected}; got {format_value(first['input'])}"
    choices = re.findall(r"'([^']+)'", first.get("ctx", {}).get("expected", ""))
    hint = suggest_closest_name(first["input"], choices) if isinstance(first["input"], str) else ""
    if "?" in hint:
        line += f". {hint}"
    return [line]


def _get_expected_type(detail: Mapping[str, Any]) -> str:
    kinds = (k for k, prefixes in _EXPECTED_TYPES.items() if detail["type"].startswith(prefixes))
    return next(kinds, "")


def _describe_expectation(detail: Mapping[str, Any]) -> str:
    limits = detail.get("ctx", {})
    if kind := _get_expected_type(detail):
        return kind
    if detail["type"] == "literal_error":
        return str(limits["expected"]).replace("'", "")
    if detail["type"] == "missing":
        return "a longer list"
    for key, template in _LIMIT_FORMATS.items():
        if key in limits:
            return template.format(limits[key]).removesuffix(".0")
    for key, bound in {"min_length": "at least", "max_length": "at most"}.items():
        if key in limits:
            singular, plural = (
                ("character", "characters") if "string" in detail["type"] else ("entry", "entries")
            )
            return f"{bound} {limits[key]} {singular if limits[key] == 1 else plural}"
    return "another form of value"


def _validate_path_or_data(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str | os.PathLike):
        return resolve_study_path(Path(os.fspath(value).replace("\\", "/")), info)
    if value is None or isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return value
    if isinstance(value, dict) and not any(item is None for item in value.values()):
        return {str(name): item for name, item in value.items()}
    raise ValueError("must be a path; put it in quotes if it starts with a brace")


def _serialize_path_or_data(value: Any) -> str | None:
    if value is None:
        return None
    return str(value) if isinstance(value, Path) else f"{len(value)} entries, in memory"


def _convert_to_strings(value: Any) -> Any:
    """Convert a scalar or an iterable to a list of strings, as in a table's cells."""
    if isinstance(value, dict | Section):
        return value
    is_iterable = np.iterable(value) and not isinstance(value, str)
    items = ("" if item is None else item for item in (value if is_iterable else [value]))
    return [item if isinstance(item, dict | list | tuple) else str(item) for item in items]


def _convert_to_column(value: Any) -> Any:
    return _convert_to_strings(value.ravel() if isinstance(value, np.ndarray) else value)


def normalize_choice(choice: Any) -> Any:
    """Normalize the case and separators of `choice`: `Time by region` is `time-by-region`."""
    return re.sub("[ _]", "-", choice.casefold()) if isinstance(choice, str) else choice


PathOrData = Annotated[
    Any,
    AfterValidator(_validate_path_or_data),
    PlainSerializer(_serialize_path_or_data, when_used="json"),
]
Strings = Annotated[tuple[str, ...], BeforeValidator(_convert_to_strings)]
Column = Annotated[
    tuple[str, ...],
    BeforeValidator(_convert_to_column),
    PlainSerializer(_serialize_path_or_data, when_used="json"),
]
