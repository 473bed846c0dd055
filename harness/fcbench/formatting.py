"""Formatting of names, lists and values for messages."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

MAX_VALUE_LENGTH = 40
MAX_ITEM_COUNT = 4

# The key of a dataset, which a method can set, sweep and tune too.
DENOISE = "denoise"


def join_words(words: Iterable[str], conjunction: str = "and") -> str:
    """Join `words` as in `a, b and c`."""
    words = list(words)
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def format_truncated_list(names: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` names and append the omitted count."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def format_value(value: object, depth: int = 2) -> str:
    """Format `value` in the syntax of a study file, truncated to `depth` levels of nesting."""
    if value is None:
        return "nothing"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        is_short = len(value) <= MAX_VALUE_LENGTH
        return repr(value if is_short else value[: MAX_VALUE_LENGTH - 3] + "...")
    if isinstance(value, Mapping):
        items = (f"{key}: {format_value(item, depth - 1)}" for key, item in value.items())
        return "{" + (format_truncated_list(items, MAX_ITEM_COUNT) if depth else "...") + "}"
    if isinstance(value, list | tuple | set):
        items = (format_value(item, depth - 1) for item in value)
        return "[" + (format_truncated_list(items, MAX_ITEM_COUNT) if depth else "...") + "]"
    if shape := getattr(value, "shape", ()):
        return f"an array of {format_shape(shape)}"
    return " ".join(str(value).split())[:MAX_VALUE_LENGTH]


def replace_control_characters(text: str) -> str:
    """Replace those that a terminal would obey by spaces, except for line feeds and tabs."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", " ", text)


def format_shape(shape: Iterable[int]) -> str:
    return " × ".join(map(str, shape))


def format_transfer_name(train: str, test: str) -> str:
    """Return the dataset name under which cross-dataset results are stored."""
    return f"{train} → {test}"


def format_outcome_name(dataset: str, outcome: str) -> str:
    """Return the dataset name under which the results of one of several outcomes are stored."""
    return f"{dataset}: {outcome}"


def suggest_closest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest valid name, or else lists all of them."""
    names = {valid_name.casefold(): valid_name for valid_name in valid_names}
    if matches := get_close_matches(name.casefold(), names, n=1):
        return f"Did you mean {names[matches[0]]!r}?"
    return f"Choose from: {', '.join(names.values())}." if names else "There are none."


def format_scans_key(atlas: str, denoising: str) -> str:
    """Return the key in `Cohort.scans` for an atlas and the `Denoising.label` of a method."""
    return f"{atlas} {DENOISE} {denoising}".lstrip() if denoising else atlas


def parse_scans_key(key: str) -> tuple[str, str]:
    """Return the atlas and the `Denoising.label`, which is empty for the dataset's own."""
    atlas, separator, denoising = f" {key}".rpartition(f" {DENOISE} ")
    return (atlas.lstrip(), denoising) if separator else (key, "")


def describe_scans_key(key: str) -> str:
    """Return a suffix such as ` on atlas aal with denoise simple`, which may be empty."""
    atlas, denoising = parse_scans_key(key)
    return format_atlas_suffix(atlas) + f" with {DENOISE} {denoising}" * bool(denoising)


def format_atlas_suffix(atlas: str) -> str:
    """Return ` on atlas NAME`, or nothing for a dataset's single, unnamed atlas."""
    return f" on atlas {atlas}" if atlas else ""


def list_atlas_names(scans_keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(parse_scans_key(key)[0] for key in scans_keys))
