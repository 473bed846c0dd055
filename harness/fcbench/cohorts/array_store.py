"""Storing arrays in memory up to a limit, and on disk beyond it.

The files are unlinked, so the system deletes them however the process ends. They are created in the
dataset's cache directory, because the temporary directory is often in memory.
"""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike

from fcbench_services.domain.arrays import BoolArray, FloatArray
from fcbench_services.domain.people import Run

# The memory limit of one `ArrayStore` or one table.
MAX_MEMORY_BYTES = 200e6

ArrayReader = Callable[[], FloatArray]


class ArrayStore:
    """A thread-safe store. Its file is closed when its last array is garbage-collected."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._available_bytes = MAX_MEMORY_BYTES
        self._lock = Lock()

    def put(self, values: FloatArray) -> ArrayReader:
        """Store `values` losslessly, and return their reader. Pickling the reader copies them."""
        values = np.ascontiguousarray(values)
        with self._lock:
            if values.nbytes <= self._available_bytes:
                self._available_bytes -= values.nbytes
                weakref.finalize(reader := MemoryArray(values), self._release_bytes, values.nbytes)
                return reader
        with np.errstate(over="ignore"):
            single = values.astype(np.float32)
        written = single if np.array_equal(single, values) else values
        with self._lock, _explain_disk_errors(self._directory):
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(written.data)
            self._file.flush()
        return _DiskArray(self, offset, written.shape, written.dtype)

    def read(self, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> FloatArray:
        values = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(values.data)
        return values.astype(np.float64, copy=False)

    def _release_bytes(self, byte_count: int) -> None:
        self._available_bytes += byte_count

    @cached_property
    def _file(self) -> Any:
        file = _open_temporary_file(self._directory)
        weakref.finalize(self, file.close)
        return file


@dataclass(frozen=True, eq=False)
class MemoryArray:
    values: FloatArray

    def __call__(self) -> FloatArray:
        return self.values


@dataclass(frozen=True, eq=False)
class _DiskArray:
    store: ArrayStore
    offset: int
    shape: tuple[int, ...]
    dtype: DTypeLike

    def __call__(self) -> FloatArray:
        return self.store.read(self.offset, self.shape, self.dtype)

    def __reduce__(self) -> tuple[type[MemoryArray], tuple[FloatArray]]:
        return MemoryArray, (self(),)


class LazyRun(Run):
    """A run that reads its `values` on each access. Its length is that of `valid`."""

    _read: ArrayReader

    def __init__(
        self, read: ArrayReader, valid: BoolArray, constant_regions: tuple[int, ...] = ()
    ) -> None:
        vars(self).update(_read=read, valid=valid, constant_regions=constant_regions)

    @property
    def values(self) -> FloatArray:
        return self._read()

    @cached_property
    def checksum(self) -> bytes:
        return _hash_array(self.values)

    def truncate(self, length: int | None) -> LazyRun:
        return LazyRun(lambda: self.values[:length], self.valid[:length])

    def __reduce__(self) -> tuple[type[Run], tuple[FloatArray, BoolArray, tuple[int, ...]]]:
        return Run, (self.values, self.valid, self.constant_regions)


def compute_run_checksum(run: Run) -> bytes:
    return run.checksum if isinstance(run, LazyRun) else _hash_array(run.values)


def allocate_table(row_count: int, column_count: int, directory: Path | None) -> FloatArray:
    """Allocate an uninitialized table. One over `MAX_MEMORY_BYTES` is memory-mapped."""
    if 8 * row_count * column_count <= MAX_MEMORY_BYTES:
        return np.empty((row_count, column_count))
    with _explain_disk_errors(directory), _open_temporary_file(directory) as file:
        # Write every block now: on a full disk, writing to a sparse mapping kills the process.
        file.writelines([bytes(8 * column_count)] * row_count)
        file.flush()
        return np.asarray(np.memmap(file, np.float64, "r+", shape=(row_count, column_count)))


def _hash_array(values: FloatArray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()


def _open_temporary_file(directory: Path | None) -> IO[bytes]:
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    return TemporaryFile(dir=directory)


@contextmanager
def _explain_disk_errors(directory: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"cannot write to {directory} ({error.strerror}), where large datasets are stored "
            "during a run. Set the dataset's `cache` to another directory."
        ) from error
