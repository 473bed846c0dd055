"""MATLAB and NumPy files, including CONN's series and results. No reader executes code."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list, join_words, suggest_closest_name
from fcbench.readers.files import guard_reading
from fcbench.readers.scan import Scan, check_shape, to_numeric_array
from fcbench_services.domain.arrays import BoolArray
from fcbench_services.domain.limits import MAX_ARRAY_BYTES

ARRAY_SUFFIXES = (".mat", ".npy", ".npz")

_CONN_NUISANCE_NAME = re.compile(
    r"Gr[ea]y Matter|White Matter|CSF|Effect of .*|QC_.*|realignment|scrubbing"
)


def read_variables(path: Path, *, allow_wide: bool = False) -> dict[str, Any]:
    """Read a file's variables by name. The fields of a struct are named `struct.field`.

    `allow_wide` skips the size limits of a scan, which a table of subjects × edges may exceed.
    """
    with guard_reading(path):
        if (suffix := path.suffix.casefold()) == ".mat":
            return dict(_flatten_structs(_read_mat(path)))
        try:
            return _read_npy(path, allow_wide) if suffix == ".npy" else _read_npz(path)
        except ValueError as error:
            if not re.search("pickle|Python objects", str(error)):
                raise
            raise ValueError("it is not a numeric array, and pickles are never loaded") from error


def select_variable(
    path: Path, variables: Mapping[str, Any], requested: str | None, candidates: list[str]
) -> str:
    """Return the `requested` variable's name or, if that is None, the only one of `candidates`."""
    if requested is None and len(candidates) == 1:
        return candidates[0]
    if requested is None:
        raise InputError(
            f"{path}: {len(candidates) or 'none'} of its variables "
            f"({format_truncated_list(variables)}) could be the data. Name one with `variable`."
        )
    if requested not in variables:
        raise InputError(
            f"{path}: has no variable {requested!r}. {suggest_closest_name(requested, variables)}"
        )
    return requested


def is_numeric_matrix(variable: Any) -> bool:
    values = to_numeric_array(variable)
    return values is not None and values.ndim == 2 and min(values.shape) > 1


def is_stack(variable: Any) -> bool:
    """Check for a 3-D array or a list of 2-D arrays."""
    if isinstance(variable, list):
        return bool(variable) and np.ndim(variable[0]) == 2
    return np.ndim(variable) == 3


def _read_mat(path: Path) -> dict[str, Any]:
    from scipy.io import loadmat

    try:
        variables = loadmat(path, squeeze_me=True)
    except NotImplementedError:  # SciPy does not support v7.3.
        return _read_mat_hdf5(path)
    return {name: _convert_matlab(value) for name, value in variables.items()}


def _convert_matlab(value: Any) -> Any:
    """Convert cell arrays to lists and structs to dicts, as pymatreader does for v7.3."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.names:
        return {name: _convert_matlab(value[name][()]) for name in value.dtype.names}
    return list(map(_convert_matlab, np.atleast_1d(value))) if value.dtype == object else value


def _flatten_structs(variables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _flatten_structs(value, f"{prefix}{name}.")
        elif not name.startswith("__"):
            yield prefix + name, value


def _read_mat_hdf5(path: Path) -> dict[str, Any]:
    try:
        import h5py
        from pymatreader import read_mat
    except ModuleNotFoundError:
        raise InputError(
            f"{path}: reading a MATLAB v7.3 file needs h5py, which is not installed because it has "
            "no build for this Python. Use Python 3.14, or save the file with MATLAB's `-v7`."
        ) from None
    sizes = []
    with h5py.File(path) as file:
        file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
    _check_uncompressed_size(path, sum(sizes))
    return dict(read_mat(path))


def _read_npy(path: Path, allow_wide: bool) -> dict[str, Any]:
    # Memory mapping detects an oversized or truncated array without reading it.
    mapped = np.load(path, mmap_mode="r", allow_pickle=False)
    if mapped.ndim == 2 and not allow_wide:
        check_shape(str(path), *mapped.shape)
    return {path.stem: np.array(mapped)}


def _read_npz(path: Path) -> dict[str, Any]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        _check_uncompressed_size(path, sum(member.file_size for member in archive.zip.infolist()))
        return dict(archive)


def _check_uncompressed_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_ARRAY_BYTES:
        raise InputError(
            f"{path}: its uncompressed size exceeds the limit of {MAX_ARRAY_BYTES >> 30} GiB."
        )


def is_conn_series(variables: Mapping[str, Any]) -> bool:
    """Check for the variables of CONN's `ROI_Subject*_Condition*.mat`."""
    return all(isinstance(variables.get(name), list) for name in ("data", "names"))


def is_conn_result(variables: Mapping[str, Any]) -> bool:
    """Check for the variables of CONN's `resultsROI_*.mat`."""
    return variables.keys() >= {"Z", "names", "names2"}


def extract_conn_matrices(path: Path, variables: Mapping[str, Any]) -> list[Scan]:
    """Extract each subject's square matrix from `Z`, which is sources × targets (× subjects).

    The targets may be a superset of the sources, in another order.
    """
    sources, targets = (np.atleast_1d(variables[key]).tolist() for key in ("names", "names2"))
    matrices = np.atleast_3d(variables["Z"])
    rows = [row for row, name in enumerate(sources) if not _CONN_NUISANCE_NAME.fullmatch(str(name))]
    names = tuple(str(sources[row]) for row in rows)
    if matrices.shape[:2] != (len(sources), len(targets)) or not set(names) <= set(targets):
        raise InputError(
            f"{path}: Z does not connect each of `names` with all the others. In CONN, run an "
            "ROI-to-ROI analysis with the same regions as sources and targets."
        )
    columns = rows if sources == targets[: len(sources)] else list(map(targets.index, names))
    return [
        Scan.from_array(str(path), matrix[np.ix_(rows, columns)], columns=names, scale="fisher-z")
        for matrix in np.moveaxis(matrices, 2, 0)
    ]


def get_conn_conditions(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the frame weights by condition. File 000 has all conditions, and the others one."""
    names = variables.get("conditionsnames", variables.get("conditionname", []))
    weights = variables.get("conditionsweights", variables.get("conditionweights"))
    if isinstance(names, str):  # A cell array of one element is squeezed to that element.
        return {names: weights}
    weights = [None] * len(names) if weights is None else weights
    return {str(name): weight for name, weight in zip(names, weights, strict=False) if len(name)}


def extract_conn_series(path: Path, variables: Mapping[str, Any], condition: str | None) -> Scan:
    """Extract the region means, each the first component of a cell, for one `condition`.

    Sessions without the condition are dropped. In the others, its unweighted frames are NaN.
    """
    signals = [
        (str(name), np.reshape(cell, (len(cell), -1))[:, 0])
        for name, cell in zip(variables["names"], variables["data"], strict=False)
        if np.ndim(cell) and np.size(cell) and not _CONN_NUISANCE_NAME.fullmatch(str(name))
    ]
    values = Scan.from_array(str(path), [signal for _, signal in signals]).values.T
    conditions = get_conn_conditions(variables)
    in_condition = _select_condition_frames(path, conditions, condition, len(values))
    sessions = np.atleast_1d(variables.get("data_sessions", 1))
    if len(sessions) != len(values):
        sessions = np.ones(len(values))
    is_retained = np.isin(sessions, sessions[in_condition]) | ~in_condition.any()
    return Scan.from_array(
        str(path),
        np.where(in_condition[:, None], values, np.nan)[is_retained],
        columns=tuple(name for name, _ in signals),
        layout="time-by-region",
        run_starts=tuple((np.flatnonzero(np.diff(sessions[is_retained])) + 1).tolist()),
    )


def _select_condition_frames(
    path: Path, conditions: Mapping[str, Any], requested: str | None, frame_count: int
) -> BoolArray:
    """Return the mask of the frames that have a positive weight in the `requested` condition."""
    if requested is None and len(conditions) > 1:
        raise InputError(
            f"{path}: contains the conditions {join_words(conditions)}. Choose one, as in "
            f"`condition: {next(iter(conditions))}`."
        )
    names = [name for name in conditions if name.casefold() == (requested or name).casefold()]
    if requested and not names:
        raise InputError(
            f"{path}: has no condition {requested!r}. {suggest_closest_name(requested, conditions)}"
        )
    if not names or (weights := conditions[names[0]]) is None:
        return np.ones(frame_count, dtype=bool)
    # CONN may store several weight vectors, of which the first defines the condition.
    is_nested = np.iterable(weights) and any(map(np.ndim, weights))
    weights = np.ravel(next(iter(weights)) if is_nested else weights)
    if len(weights) != frame_count:
        raise InputError(
            f"{path}: {frame_count} frames, but {len(weights)} weights for {names[0]}."
        )
    return np.asarray(weights > 0)
