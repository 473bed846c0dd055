"""Atomic file replacement: a crash or a full disk leaves the previous version intact."""

import os
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path


class StagedFile:
    """The next content of `path`, held in a hidden sibling file until `commit`.

    The temporary file is named after `temporary_stem`. A fixed stem lets a retry replace what a
    killed process left behind; concurrent writers need unique stems.
    """

    def __init__(self, path: Path, temporary_stem: str) -> None:
        self.path = path
        self._temporary_path = path.with_name(f".{temporary_stem}.partial")

    def write(self, content: bytes, *, sync: bool = False) -> None:
        """Write the temporary file with the permissions of `path`, creating its directory.

        With `sync`, wait for the disk. That takes milliseconds, too long for each of many files.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._report_target_path():
            self.discard()
            with self._temporary_path.open("xb") as file:
                if self.path.is_file():
                    os.fchmod(file.fileno(), self.path.stat().st_mode)
                file.write(content)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())

    def commit(self) -> None:
        with self._report_target_path():
            self._temporary_path.replace(self.path)

    def discard(self) -> None:
        """Delete the temporary file, if it exists."""
        if os.path.lexists(self._temporary_path):
            self._temporary_path.unlink()

    @contextmanager
    def _report_target_path(self) -> Generator[None]:
        """Make an `OSError` name `path` instead of the temporary file."""
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path`, or the target of the symbolic link there, with `content`."""
    file = StagedFile(path.resolve(), uuid.uuid4().hex)
    try:
        file.write(content, sync=True)
        file.commit()
    finally:
        file.discard()
