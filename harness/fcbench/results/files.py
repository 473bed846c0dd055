"""Output files in a directory that may also contain the user's files, or their edits of ours."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Self

import pandas as pd
from pydantic import TypeAdapter

from fcbench.atomic import StagedFile, write_atomically
from fcbench.errors import InputError

FORMULA_PATTERN = re.compile(r"\s*[=+\-@]|[\t\r]")
# An underscore within a word is no markup, and a full stop is only after `www`.
MARKUP_PATTERN = re.compile(
    r"[\\`*\[\]<>|&~#!:@$\x00-\x1f]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE
)

Notify = Callable[[str], None]
Checksums = Mapping[str, str]
"""The SHA-256 of each file that fcbench wrote, by its path relative to the directory.

During a commit, an entry has the new and the previous checksum, separated by a space.
"""


class FileSet:
    """Files that replace the previous set together, at `commit`.

    A file without an entry in `previous_checksums` is the user's, and is never modified. A listed
    file that was edited is never deleted: it is renamed if a new file needs its name.
    """

    def __init__(self, checksums_path: Path, previous_checksums: Checksums, notify: Notify) -> None:
        self._checksums_path = checksums_path
        self._directory = checksums_path.parent
        self._previous_checksums = previous_checksums
        self._notify = notify
        self._new_checksums: dict[str, str] = {}
        self._staged_files: list[StagedFile] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._staged_files:
            file.discard()

    def add(self, name: str, content: bytes) -> None:
        """Stage a file. Raise `InputError` if the user has a different one of that `name`."""
        if self._would_overwrite_user_file(name, content):
            raise create_overwrite_error(self._directory, name)
        path = self._directory / name
        self._new_checksums[name] = compute_checksum(content)
        self._staged_files.append(file := StagedFile(path, path.name))
        file.write(content)

    def add_with_unique_stem(self, stem: str, contents: Mapping[str, bytes]) -> str:
        """Stage one file per suffix, and return their stem: `stem`, numbered if it is in use."""
        for unique_stem in _generate_stems(stem):
            files = {f"{unique_stem}.{suffix}": content for suffix, content in contents.items()}
            if not any(
                name in self._new_checksums or self._would_overwrite_user_file(name, content)
                for name, content in files.items()
            ):
                break
        for suffix, content in contents.items():
            if self._would_overwrite_user_file(name := f"{stem}.{suffix}", content):
                self._notify(
                    f"{self._directory / name} is not from fcbench, and stays as it is. "
                    f"fcbench's own is {unique_stem}.{suffix}."
                )
            self.add(f"{unique_stem}.{suffix}", content)
        return unique_stem

    def commit(self) -> list[str]:
        """Replace the previous files, and return the names of the obsolete ones that were deleted.

        The file that was added last is deleted first and written last, so its presence shows that
        the set is complete.
        """
        new = self._new_checksums
        edited, intact = self._classify_previous_files()
        pending = {name: f"{checksum} {intact.get(name, '')}" for name, checksum in new.items()}
        self._write_checksums(intact | edited | pending)
        for name in sorted(edited.keys() & new.keys()):
            self._back_up(self._directory / name)
        obsolete_names = sorted(intact.keys() - new.keys())
        for name in [*list(new)[-1:], *obsolete_names]:
            (self._directory / name).unlink(missing_ok=True)
        for file in self._staged_files:
            file.commit()
        self._write_checksums(edited | new)
        return obsolete_names

    def _classify_previous_files(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the recorded checksums of the edited files, and those of the intact ones."""
        edited, intact = {}, {}
        for name, recorded in self._previous_checksums.items():
            if not os.path.lexists(path := self._directory / name):
                continue
            actual = compute_file_checksum(path)
            if actual in [*recorded.split(), self._new_checksums.get(name)]:
                intact[name] = actual
            else:
                edited[name] = recorded
        return edited, intact

    def _would_overwrite_user_file(self, name: str, content: bytes) -> bool:
        path = self._directory / name
        return (
            name not in self._previous_checksums
            and os.path.lexists(path)
            and compute_file_checksum(path) != compute_checksum(content)
        )

    def _back_up(self, path: Path) -> None:
        backup = path.rename(find_unused_path(path.with_stem(f"{path.stem}.changed")))
        self._notify(
            f"{path} was changed since fcbench wrote it. That version is now {backup.name}."
        )

    def _write_checksums(self, checksums: Checksums) -> None:
        content = TypeAdapter(Checksums).dump_json(checksums, indent=1)
        write_atomically(self._checksums_path, content)


def read_checksums(path: Path) -> dict[str, str]:
    """Read the entries that lie within the directory. A missing or damaged file has none."""
    try:
        checksums = TypeAdapter(dict[str, str]).validate_json(path.read_bytes())
    except OSError, ValueError:
        return {}
    return {name: checksums[name] for name in checksums if {"..", "/"}.isdisjoint(Path(name).parts)}


def create_overwrite_error(directory: Path, name: str) -> InputError:
    return InputError(
        f"{directory}: {name} is not from fcbench, and would be overwritten. "
        "Move it, or choose another `--out`."
    )


def find_unused_path(path: Path) -> Path:
    """Return `path`, with a number appended to its stem if it exists."""
    candidates = (path.with_stem(stem) for stem in _generate_stems(path.stem))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _generate_stems(stem: str) -> Iterator[str]:
    yield stem
    yield from (f"{stem}-{number}" for number in count(2))


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def compute_file_checksum(path: Path) -> str:
    """Return the checksum, or an empty string if `path` is not a file."""
    return compute_checksum(path.read_bytes()) if path.is_file() else ""


def to_csv(frame: pd.DataFrame) -> bytes:
    """Encode `frame`, with an apostrophe before text that a spreadsheet would run as a formula."""
    escaped_columns = {
        name: list(map(_escape_formula, frame[name].tolist()))
        for name, dtype in frame.dtypes.items()
        if not pd.api.types.is_numeric_dtype(dtype)
        # Most text columns have few distinct values, and none to escape.
        if dtype != "str" or any(map(_is_formula, frame[name].unique().tolist()))
    }
    escaped = frame.assign(**escaped_columns) if escaped_columns else frame
    header = list(map(_escape_formula, frame.columns.tolist()))
    return str(escaped.to_csv(index=False, header=header)).encode()


def escape_markdown(text: str) -> str:
    """Encode the characters that could start markup, a link or a new line as entities."""
    return MARKUP_PATTERN.sub(lambda match: f"&#{ord(match[0])};", text)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if _is_formula(cell) else cell


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and FORMULA_PATTERN.match(cell) is not None
