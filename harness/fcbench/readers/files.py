"""File access: path patterns, size limits, text decoding and cache files.

A path pattern has placeholders and wildcards, as in `{label}/sub-{id}/*_timeseries.tsv`.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fcbench.atomic import write_atomically
from fcbench.errors import InputError
from fcbench_services.domain.limits import MAX_FILE_BYTES

IMAGE_SUFFIXES = (".nii", ".nii.gz")
PARCELLATED_SUFFIXES = (".ptseries.nii", ".pconn.nii")
DENSE_SUFFIX = ".dtseries.nii"
MAX_TEXT_BYTES = 2**30

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_TOKEN = re.compile(r"(\{[A-Za-z_]\w*\}|\*+)")
# Unicode, Windows' ANSI code pages, and the encoding of Excel's "Macintosh CSV".
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-32", "mac-roman"),
    *("gb18030", "big5hkscs", "cp932", "cp949", "cp874"),
    *(f"cp{code_page}" for code_page in range(1250, 1259)),
)


class PathMatch(NamedTuple):
    path: Path
    fields: dict[str, str]
    """The value of each placeholder."""


def get_placeholders(pattern: Path) -> set[str]:
    return {name.casefold() for name in _PLACEHOLDER.findall(str(pattern))}


def is_id_pattern(value: object) -> bool:
    return isinstance(value, Path) and "id" in get_placeholders(value)


def find_files(pattern: Path, key: str) -> list[PathMatch]:
    """Return the files that match `pattern`. If none do, the error names the study `key`."""
    if matches := match_files(pattern):
        return matches
    directory = next(parent for parent in pattern.absolute().parents if parent.is_dir())
    names = sorted(entry.name for entry in _list_visible_entries(directory))
    raise InputError(
        f"`{key}`: no file matches {pattern}. Paths are relative to the study file's directory; "
        f"{directory} contains {', '.join(names[:4]) or 'nothing'}."
    )


def match_files(pattern: Path) -> list[PathMatch]:
    """Return the files that match `pattern` case-insensitively, sorted by path."""
    parts = pattern.parts
    start = next((index for index, part in enumerate(parts) if _TOKEN.search(part)), None)
    if start is None:
        return [PathMatch(pattern, {})] if pattern.is_file() else []
    matches = {file.path: file for file in _walk_pattern(Path(*parts[:start]), parts[start:], {})}
    return [matches[path] for path in sorted(matches, key=str)]


def _walk_pattern(
    directory: Path, parts: tuple[str, ...], fields: dict[str, str]
) -> Iterator[PathMatch]:
    part, remaining_parts = parts[0], parts[1:]
    if part == "**" and remaining_parts:
        yield from _walk_pattern(directory, remaining_parts, fields)
        for entry in _list_visible_entries(directory):
            if entry.is_dir(follow_symlinks=False):
                yield from _walk_pattern(directory / entry.name, parts, fields)
        return
    regex = _compile_pattern_part(part, fields)
    for entry in _list_visible_entries(directory):
        if match := regex.fullmatch(entry.name):
            path, bound_fields = directory / entry.name, fields | match.groupdict()
            if remaining_parts and entry.is_dir():
                yield from _walk_pattern(path, remaining_parts, bound_fields)
            elif not remaining_parts and not entry.is_dir():
                # Includes broken symlinks, so that they are reported instead of skipped.
                yield PathMatch(path, bound_fields)


def _compile_pattern_part(part: str, fields: dict[str, str]) -> re.Pattern[str]:
    """Compile one path component. `fields` has the placeholders bound by its parents."""
    pieces, group_names = [], set()
    for index, token in enumerate(_TOKEN.split(part)):
        name = token[1:-1].casefold()
        if index % 2 == 0:
            pieces.append(re.escape(token))
        elif token.startswith("*"):
            pieces.append(".*")
        elif name in fields:
            # In the directory of subject 1, `sub-1*` must not match `sub-10`.
            pieces.append(re.escape(fields[name]) + r"(?!(?<=\d)\d)")
        else:
            # A placeholder matches non-digits before another placeholder, and a word before `*`.
            body = r"\D+" if token + "{" in part else ".+?"
            pieces.append(f"(?P={name})" if name in group_names else f"(?P<{name}>{body})")
            pieces.append("(?![a-z0-9])" if f"{token}*" in part else "")
            group_names.add(name)
    return re.compile("".join(pieces), re.IGNORECASE)


def _list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    """List a directory, without hidden files and Excel's lock files."""
    try:
        with os.scandir(directory) as entries:
            return [entry for entry in entries if not entry.name.startswith((".", "~$"))]
    except FileNotFoundError, NotADirectoryError:
        return []
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}.") from error


@contextmanager
def guard_reading(
    path: Path, max_bytes: int = MAX_FILE_BYTES, failure: str = "cannot be read"
) -> Iterator[None]:
    """Check the size of `path`, and convert any error in the block to an `InputError`."""
    try:
        if (size := path.stat().st_size) == 0:
            raise InputError(f"{path}: the file is empty.")
        if size > max_bytes:
            raise InputError(f"{path}: larger than the limit of {max_bytes / 2**30:g} GiB.")
        yield
    except InputError:
        raise
    except Exception as error:  # A corrupt file can raise any exception type.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror}.") from error
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: {failure} ({cause}). It may be truncated or corrupt.") from error


def read_bytes(path: Path) -> bytes:
    with guard_reading(path, MAX_TEXT_BYTES):
        return path.read_bytes()


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def decode_text(content: bytes, path: Path) -> str:
    """Decode text in the encoding that chardet detects."""
    import chardet  # Rarely needed.

    # ASCII lines are equal in all candidates, and their digits mislead chardet's language models.
    sample = b"".join(line for line in content.splitlines(keepends=True) if not line.isascii())
    detection = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS)
    try:
        if detection["encoding"] and "\0" not in (text := content.decode(detection["encoding"])):
            return text
    except UnicodeDecodeError:
        pass
    raise InputError(f"{path}: this is not a text file. Save it as UTF-8 text.")


def write_cache_file(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise InputError(
            f"cannot write to {path.parent} ({error.strerror}). Set `cache` to another directory."
        ) from error
