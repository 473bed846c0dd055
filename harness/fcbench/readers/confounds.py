"""fMRIPrep's confounds tables of any version, and the regressors and valid frames that they give.

nilearn's loader is not used: it takes only the path of an image, and rejects early versions.
"""

import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list, format_value
from fcbench.readers.bids import parse_entities
from fcbench.readers.files import guard_reading, read_text
from fcbench.readers.tables import clean_cell, detect_delimiters, parse_numbers
from fcbench_services.domain.arrays import BoolArray

MOTION_COLUMNS = tuple(f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz")
TISSUE_COLUMNS = ("csf", "white_matter")
GLOBAL_SIGNAL, DISPLACEMENT, DVARS = "global_signal", "framewise_displacement", "std_dvars"

_EXPANSIONS = ("", "_derivative1", "_power2", "_derivative1_power2")
_FIXED_COLUMNS = (
    *(name + suffix for name in (*MOTION_COLUMNS, *TISSUE_COLUMNS) for suffix in _EXPANSIONS),
    *(GLOBAL_SIGNAL, DISPLACEMENT, DVARS),
)
# By a name's letters and digits in lower case, which match `white_matter` and `WhiteMatter`.
_STANDARD_NAMES = {
    **{name.replace("_", ""): name for name in _FIXED_COLUMNS},
    **{axis: f"trans_{axis}" for axis in "xyz"},
}
_STANDARD_PREFIXES = {
    "cosine": "cosine",
    "acompcor": "a_comp_cor_",
    "nonsteadystateoutlier": "non_steady_state_outlier",
    **dict.fromkeys(["aromamotion", "aromaaggrcomp"], "aroma_motion_"),
}
_FILE_NAME = re.compile(
    r"([a-z]+-[a-zA-Z0-9+]+_)*(desc-confounds_(timeseries|regressors)|bold_confounds)\.tsv"
)
_HEADER_SEARCH_LINE_COUNT = 30
_COSINE_CUTOFF_SECONDS = 128


def find_confounds_file(scan: Path) -> Path | None:
    """Find the table in the directory of `scan` whose BIDS entities are among those of `scan`."""
    entities = parse_entities(scan).items() | {("desc", "confounds")}
    paths = sorted(p for p in scan.parent.glob("*confounds*.tsv") if _FILE_NAME.fullmatch(p.name))
    matches = [path for path in paths if parse_entities(path).items() <= entities]
    if len(matches) > 1:
        raise InputError(
            f"{scan}: several confounds tables match it ({format_truncated_list(matches, 2)}). "
            "Name one with `confounds_files`."
        )
    return matches[0] if matches else None


@dataclass(frozen=True, eq=False)
class ConfoundsTable:
    """One run's confounds, with a row per frame and the current fMRIPrep's column names."""

    source: str
    columns: pd.DataFrame
    sidecar: Path | None = None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        lines = read_text(path).splitlines()
        header_index = max(
            range(min(len(lines), _HEADER_SEARCH_LINE_COUNT)),
            key=lambda index: _count_standard_names(lines[index]),
            default=0,
        )
        text = "\n".join(lines[header_index:])
        delimiter = next(iter(detect_delimiters(text.partition("\n")[0])), r"\s+")
        try:
            frame = pd.read_csv(
                io.StringIO(text),
                sep=delimiter,
                decimal="," if delimiter != "," and "," in text else ".",
                skipinitialspace=True,
                index_col=False,
                usecols=lambda name: bool(_standardize_name(name)),
            )
        except ValueError as error:
            raise InputError(f"{path}: cannot be read as a table ({error}).") from error
        return cls(str(path), _parse_columns(str(path), frame), path.with_suffix(".json"))

    @classmethod
    def from_data(cls, source: str, data: Any) -> Self:
        """Wrap a data frame, or a mapping of column names to values."""
        try:
            frame = pd.DataFrame(data)
        except (TypeError, ValueError) as error:
            raise InputError(f"{source}: expected a table; got {format_value(data)}.") from error
        return cls(source, _parse_columns(source, frame))

    @property
    def is_unexpanded(self) -> bool:
        """Whether it lacks the derivatives of motion, as early versions' tables do."""
        return "trans_x_derivative1" not in self.columns

    @property
    def lacks_cosines(self) -> bool:
        """Whether it predates the cosine columns. A later table has none if its run is short."""
        return self.is_unexpanded and self.select_prefix("cosine").empty

    @property
    def lacks_csf(self) -> bool:
        """Whether it predates the CSF signal, as that of fMRIPrep 0.4 does."""
        return self.is_unexpanded and "csf" not in self.columns

    @property
    def steady_state_mask(self) -> BoolArray:
        return np.asarray(self.select_prefix("non_steady_state").sum(axis=1) == 0)

    def select_columns(self, names: Sequence[str]) -> pd.DataFrame:
        if missing_names := [name for name in names if name not in self.columns]:
            raise InputError(
                f"{self.source}: the confounds lack {format_truncated_list(missing_names, 4)}. Use "
                "the table as fMRIPrep wrote it, or `denoise` settings that do not need them."
            )
        return self.columns[list(names)]

    def select_prefix(self, prefix: str) -> pd.DataFrame:
        return self.columns.filter(regex=f"^{prefix}")

    def expand_columns(self, names: Sequence[str]) -> pd.DataFrame:
        """Return the columns, their backward differences, and the squares of both."""
        values = self.select_columns(names)
        differences = values.diff()
        terms = zip((values, differences, values**2, differences**2), _EXPANSIONS, strict=True)
        expanded = pd.concat([term.add_suffix(suffix) for term, suffix in terms], axis=1)
        provided = self.columns.filter(expanded.columns)
        return pd.concat([provided, expanded.drop(columns=provided.columns)], axis=1)

    def select_cosines(self, tr: float | None) -> pd.DataFrame:
        """Return the cosine drift terms. An early table gets those of a later fMRIPrep."""
        if not self.lacks_cosines:
            return self.select_prefix("cosine")
        if tr is None:
            raise InputError(
                "`denoise`: the confounds have no cosine columns, and computing them needs the TR. "
                "Set `tr`."
            )
        frame_count = len(self.columns)
        orders = np.arange(1, int(2 * frame_count * tr / _COSINE_CUTOFF_SECONDS))
        phases = np.pi * np.outer(np.arange(frame_count) + 0.5, orders) / frame_count
        return pd.DataFrame(np.cos(phases)).add_prefix("cosine")

    def select_compcor(self, max_count: int | None) -> pd.DataFrame:
        """Return the first anatomical CompCor components of the combined mask."""
        names = sorted(self.select_prefix("a_comp_cor"), key=lambda name: (len(name), name))
        if self.sidecar and self.sidecar.is_file():
            with guard_reading(self.sidecar, failure="cannot be read as fMRIPrep's JSON file"):
                metadata = json.loads(self.sidecar.read_bytes())
                names = [name for name in names if metadata.get(name, {}).get("Mask") == "combined"]
        elif not self.is_unexpanded:  # Early versions have only the combined mask.
            raise InputError(
                f"{self.source}: `compcor` needs fMRIPrep's desc-confounds_timeseries.json in the "
                "same directory."
            )
        if not names:
            raise InputError(
                f"{self.source}: the confounds have no a_comp_cor columns of the combined mask. "
                "Choose another `strategy`, such as `simple`."
            )
        return self.columns[names[:max_count]]


def _standardize_name(name: object) -> str:
    """Return the current fMRIPrep's name for a column, or "" if no strategy uses the column."""
    key = re.sub(r"[\W_]", "", str(name).casefold())
    prefix = key.rstrip("0123456789")
    if prefix in _STANDARD_PREFIXES:
        return _STANDARD_PREFIXES[prefix] + key.removeprefix(prefix)
    return _STANDARD_NAMES.get(key, "")


def _count_standard_names(line: str) -> int:
    return sum(map(bool, map(_standardize_name, re.findall(r"\b[A-Za-z][\w-]*", line))))


def _parse_columns(source: str, frame: pd.DataFrame) -> pd.DataFrame:
    """Return the recognized columns of `frame` as numbers, under their standard names."""
    frame = frame.rename(columns=_standardize_name).drop(columns="", errors="ignore")
    if frame.columns.empty:
        raise InputError(
            f"{source}: expected a header with fMRIPrep's names of confounds, such as trans_x, "
            f"white_matter and {DISPLACEMENT}."
        )
    if len(repeated := frame.columns[frame.columns.duplicated()]):
        raise InputError(f"{source}: several columns are {repeated[0]}. Keep one.")
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        cells = frame[name].map(lambda cell: clean_cell(str(cell)))
        locations = [f"{source}, frame {index + 1}" for index in range(len(cells))]
        frame[name] = parse_numbers(cells.set_axis(locations)).to_numpy()
    frame = frame.astype(float).reset_index(drop=True)
    # Spreadsheets append empty rows.
    return frame.loc[: frame.last_valid_index()]
