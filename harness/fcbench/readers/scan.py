"""`Scan`, the result of every scan reader: one file's array and metadata, before validation."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from fcbench.errors import InputError
from fcbench.formatting import format_value
from fcbench_services.domain.arrays import BoolArray, FloatArray
from fcbench_services.domain.limits import MAX_FRAMES, MAX_REGIONS

MAX_TR_SECONDS = 30

Names = tuple[str, ...]
Layout = Literal["time-by-region", "region-by-time"]
EdgeOrder = Literal[
    "upper-by-row",
    "lower-by-row",
    "upper-by-column",
    "lower-by-column",
    "all-by-row",
    "all-by-column",
]


@dataclass(frozen=True, eq=False)
class Scan:
    """One subject's time series or connectivity matrix, in the orientation of its file."""

    source: str
    """The file, or the location in it, for messages."""
    values: FloatArray
    columns: Names | None = None
    rows: Names | None = None
    layout: Layout | None = None
    """The layout, if the file format determines it."""
    outlier_mask: BoolArray | None = None
    """True for each frame that the outliers file censors."""
    confounds: Any = None
    """The path or the data of the run's table in `confounds_files`."""
    mean_displacement: float | None = None
    """The mean framewise displacement in that table."""
    run_starts: tuple[int, ...] = ()
    """The index of the first frame of each run after the first."""
    dropped_frame_count: int = 0
    """The number of initial frames that were already removed from `values`."""
    deleted_frame_count: int = 0
    """The number of frames that scrubbing deleted, according to the sidecar."""
    tr: float | None = None
    """The TR that the study specifies, in seconds."""
    stored_tr: float | None = None
    """The TR in the file or its sidecar, in seconds."""
    tr_note: str = ""
    """A note on the source of `stored_tr`."""
    scale: str | None = None
    """The scale of a matrix, if the file format determines it."""
    strategy: str | None = None
    """The denoising strategy that was applied."""
    lacks_csf: bool = False
    """Whether that strategy had to do without the CSF signal."""
    notes: tuple[str, ...] = ()

    @classmethod
    def from_array(cls, source: str, data: Any, **metadata: Any) -> Self:
        """Wrap an array or a data frame, without copying or modifying it."""
        if isinstance(data, cls):
            return replace(data, source=source, **metadata)
        values = to_numeric_array(data)
        if values is None or values.ndim != 2:
            actual = "non-numeric values or ragged rows" if values is None else format_value(values)
            raise InputError(f"{source}: expected a 2-D array of real numbers; got {actual}.")
        check_shape(source, *values.shape)
        if hasattr(data, "columns"):
            metadata["columns"] = tuple(map(str, data.columns))
        return cls(source, np.asarray(values, dtype=np.float64), **metadata)

    def add_note(self, note: str) -> Self:
        return replace(self, notes=(*self.notes, note)) if note else self

    def transpose(self) -> Self:
        return replace(self, values=self.values.T, columns=self.rows, rows=self.columns)


def to_numeric_array(data: Any) -> FloatArray | None:
    """Convert `data` to an array of real numbers, or return None if it is not one."""
    try:
        values = np.asarray(data.toarray() if hasattr(data, "toarray") else data)  # SciPy's sparse
    except ValueError:
        return None
    if values.dtype == bool:  # A binary connectome.
        return values.astype(np.float64)
    return values if values.dtype.kind in "fiu" else None


def check_shape(source: str, row_count: int, column_count: int) -> None:
    """Reject a shape that is empty, or too large in both layouts.

    The region limit is checked later, on the selected regions.
    """
    if max(row_count, column_count) > MAX_FRAMES:
        raise InputError(
            f"{source}: {row_count:,} × {column_count:,} exceeds the limits of {MAX_FRAMES:,} "
            f"frames and {MAX_REGIONS:,} regions."
        )
    if not row_count * column_count:
        raise InputError(f"{source}: contains no values.")
