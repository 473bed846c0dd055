"""Conversion of an aligned scan to runs.

A series gets a mask of valid frames. A matrix is converted to correlations with a unit diagonal,
unless it is raw.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fcbench.errors import InputError
from fcbench.formatting import format_shape
from fcbench.readers.edges import EDGE_ORDER_HINT
from fcbench.readers.scan import Names, Scan
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray
from fcbench_services.domain.people import Run

RAW_SCALE = "raw"
MIN_FRAME_COUNT = 5
DELETED_FRAMES_REASON = (
    "scrubbing deleted frames without recording their times, so windows or lags would span the gaps"
)

_ROUNDING_TOLERANCE = 1e-3
_EIGENVALUE_TOLERANCE = 0.1
"""How far rounding can push an eigenvalue of a correlation matrix below 0."""
_MAX_FISHER_Z = 5
"""Fisher's z of r = 0.9999. A smaller value on the diagonal need not be a variance."""
_MAX_RAW_VALUE = 1e15
"""Sums of the squares of larger values can overflow single precision."""
_AMBIGUOUS_SCALE = "values of an unclear kind"
_VALUES_HINT = (
    "Add `values: correlation`, `values: fisher-z` or `values: covariance` only if that is what "
    "the files contain. For any other scale, such as z statistics, mutual information, distances, "
    "streamline counts or differences between scans, add `values: raw`."
)


class CheckedRun(NamedTuple):
    run: Run
    constant_regions: BoolArray
    blank_frame_count: int = 0
    """The number of frames that were censored because they are 0 or NaN in every region."""
    has_deleted_frames: bool = False
    """Whether scrubbing deleted frames, and no outliers file gives their times."""
    is_baseline: bool = False
    """Whether it is of the first session of a change."""
    mean_displacement: float | None = None


class _ScaleEvidence(NamedTuple):
    scale: str | None
    """The scale that the diagonal and the range of values suggest."""
    is_semidefinite: bool = True
    """Whether conversion from `scale` gives a positive semidefinite matrix."""
    is_signed: bool = True
    """Whether an edge is negative, which excludes distances and mutual information."""


def split_into_runs(
    scan: Scan, columns: IntArray | None, names: Names, drop_frames: int, frames: int | None
) -> list[CheckedRun]:
    """Split frames × columns into runs, in which invalid frames and constant regions are zero.

    `columns` is from `Alignment.find_columns`. Each run loses `drop_frames`, then keeps `frames`.
    """
    values = scan.values
    if is_symmetric(values):
        raise InputError(
            f"{scan.source}: this is a connectivity matrix. Specify it under `matrices`."
        )
    if columns is not None:
        values = values.take(columns, axis=1)
        values[:, columns < 0] = np.nan
    values, valid = restore_censored_frames(scan, values)
    has_deleted_frames = scan.deleted_frame_count > 0 and len(values) == len(scan.values)
    runs = []
    for start, stop in zip((0, *scan.run_starts), (*scan.run_starts, len(values)), strict=True):
        start += drop_frames - scan.dropped_frame_count
        span = slice(start, min(stop, start + frames) if frames else stop)
        run = _check_run(scan.source, values[span], valid[span], names, start)
        runs.append(run._replace(has_deleted_frames=has_deleted_frames))
    return runs


def restore_censored_frames(scan: Scan, values: FloatArray) -> tuple[FloatArray, BoolArray]:
    """Return `values` with zeros for any outlier frames that the file omits, and the valid mask."""
    if scan.outlier_mask is None:
        return values, np.ones(len(values), dtype=bool)
    valid = ~scan.outlier_mask
    if len(valid) == len(values):
        return values, valid
    if valid.sum() != len(values):
        raise InputError(
            f"{scan.source}: {len(values)} frames, but its outliers file lists {len(valid)}, "
            f"of which {valid.sum()} are kept."
        )
    restored = np.zeros((len(valid), values.shape[1]))
    restored[valid] = values
    return restored, valid


def _check_run(
    source: str, values: FloatArray, valid: BoolArray, names: Names, start: int
) -> CheckedRun:
    is_finite = np.isfinite(values).all()
    is_blank = valid & ~(values if is_finite else np.nan_to_num(values)).any(axis=1)
    valid = valid & ~is_blank
    valid_values = values if valid.all() else values[valid]
    is_constant = (valid_values == valid_values[:1]).all(axis=0)
    if not is_finite:
        is_constant |= np.isnan(valid_values).all(axis=0)
        if len(missing := np.argwhere(~np.isfinite(values) & valid[:, None] & ~is_constant)):
            frame, region = missing[0]
            raise InputError(
                f"{source}: frame {start + frame + 1}, region {names[region]} (number {region + 1})"
                f" is {values[frame, region]}; values missing in non-constant regions: "
                f"{len(missing)}."
            )
    if not valid.all() or values[:, is_constant].any():
        values = np.where(valid[:, None] & ~is_constant, values, 0)
    return CheckedRun(Run(np.ascontiguousarray(values), valid), is_constant, int(is_blank.sum()))


def build_matrix_run(scan: Scan, columns: IntArray | None, names: Names, scale: str) -> CheckedRun:
    """Convert a matrix from `scale` to correlations. A region without edges counts as constant."""
    matrix = align_matrix(scan, columns, is_raw=False, directed=False)
    if scale == "covariance" and (variance := np.nan_to_num(np.diag(matrix)).min()) < 0:
        raise InputError(
            f"{scan.source}: the diagonal has the negative value {variance:g}, so this is not a "
            f"covariance matrix. {_VALUES_HINT}"
        )
    matrix = _convert_to_correlation(matrix, scale)
    np.fill_diagonal(matrix, 0)
    is_constant = np.count_nonzero(np.nan_to_num(matrix), axis=0) == 0
    matrix[is_constant] = matrix[:, is_constant] = 0
    if len(invalid_edges := np.argwhere(~(np.abs(matrix) <= 1 + _ROUNDING_TOLERANCE))):
        row, column = invalid_edges[0]
        raise InputError(
            f"{scan.source}: read as {scale}, the edge from {names[row]} to {names[column]} is "
            f"{matrix[row, column]:g}, which is not a correlation. {_VALUES_HINT}"
        )
    matrix = np.clip((matrix + matrix.T) / 2, -1, 1)
    np.fill_diagonal(matrix, 1)
    return CheckedRun(Run.from_array(matrix), is_constant)


def build_raw_run(scan: Scan, columns: IntArray | None, names: Names, directed: bool) -> CheckedRun:
    """Keep a matrix's values. Zeros are measurements; a region whose edges are all NaN is missing.

    A missing region counts as constant. A non-finite diagonal entry, which is no edge, becomes 0.
    """
    matrix = align_matrix(scan, columns, is_raw=True, directed=directed)
    is_diagonal = np.eye(len(matrix), dtype=bool)
    is_unset = np.isnan(matrix) | is_diagonal
    is_missing = is_unset.all(axis=0) & is_unset.all(axis=1)
    matrix[is_missing] = matrix[:, is_missing] = 0
    matrix[is_diagonal & ~np.isfinite(matrix)] = 0
    if len(invalid_edges := np.argwhere(~(np.abs(matrix) < _MAX_RAW_VALUE))):
        row, column = invalid_edges[0]
        raise InputError(
            f"{scan.source}: the edge from {names[row]} to {names[column]} is "
            f"{matrix[row, column]:g}. Expected a number within ±{_MAX_RAW_VALUE:g}: write 0 for "
            "an absent connection, and NaN only for all edges of a missing region."
        )
    if not directed:  # The triangles may differ by rounding, and only the upper one is read.
        matrix = np.triu(matrix) + np.triu(matrix, 1).T
    # This placeholder keeps a positive definite matrix so, without changing its condition number.
    matrix[is_missing, is_missing] = matrix.trace() / max(np.count_nonzero(~is_missing), 1)
    run = Run.from_array(matrix, tuple(np.flatnonzero(is_missing).tolist()))
    return CheckedRun(run, is_missing)


def align_matrix(
    scan: Scan, columns: IntArray | None, *, is_raw: bool, directed: bool
) -> FloatArray:
    """Return a copy of the full matrix of `columns`, with NaN for a region whose column is -1."""
    values, shape = scan.values, scan.values.shape
    if shape[0] != shape[1]:
        hint = EDGE_ORDER_HINT if min(shape) == 1 else "Time series belong under `series`."
        raise InputError(f"{scan.source}: {format_shape(shape)}, and not a square matrix. {hint}")
    rows, names = scan.rows or (), scan.columns or ()
    if rows != names and len(set(rows)) == len(rows) and sorted(rows) == sorted(names):
        values = values[list(map(rows.index, names))]
    if (matrix := values.copy() if directed else _symmetrize_matrix(values, is_raw)) is None:
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        row, column = np.unravel_index(np.abs(finite - finite.T).argmax(), shape)
        raise InputError(
            f"{scan.source}: not a symmetric matrix: row {row + 1}, column {column + 1} is "
            f"{values[row, column]:g}, and its mirror image is {values[column, row]:g}. If the "
            "edges have a direction, add `values: raw` and `directed: true`. Time series belong "
            "under `series`."
        )
    if columns is not None:
        matrix = matrix[np.ix_(columns, columns)]
        matrix[columns < 0] = matrix[:, columns < 0] = np.nan
    return matrix


def is_square(values: FloatArray) -> bool:
    return bool(values.shape[0] == values.shape[1])


def _has_lower_triangle(values: FloatArray) -> bool:
    return bool(np.nan_to_num(np.tril(values, -1)).any())


def is_triangular(values: FloatArray) -> bool:
    """Check for a square array in which exactly one triangle has only zeros and NaN."""
    return is_square(values) and _has_lower_triangle(values) != _has_lower_triangle(values.T)


def is_asymmetric(values: FloatArray) -> bool:
    """Check for a square array that is neither symmetric nor triangular."""
    return is_square(values) and _symmetrize_matrix(values, is_raw=True) is None


def is_symmetric(values: FloatArray) -> bool:
    """Check for a non-constant square array that is symmetric up to rounding."""
    if not is_square(values):
        return False
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    return bool(np.abs(finite - finite.T).max() < _ROUNDING_TOLERANCE * np.ptp(finite))


def detect_scale(scan: Scan) -> str | None:
    """Return the scale of one matrix, or None if that matrix alone does not determine it."""
    evidence = _collect_evidence(scan)
    return evidence.scale if all(evidence) and evidence.scale != _AMBIGUOUS_SCALE else None


def infer_cohort_scale(scans: Iterable[Scan]) -> str:
    """Detect whether all the matrices contain correlations, Fisher's z or covariances."""
    sources: dict[str | None, str] = {}  # One example for each suggested scale.
    is_signed = False
    for scan in scans:
        if _symmetrize_matrix(scan.values) is None:  # `build_matrix_run` rejects it.
            continue
        evidence = _collect_evidence(scan)
        if not evidence.is_semidefinite:
            raise InputError(
                f"{scan.source}: the values are not correlations, and converting them from "
                f"{evidence.scale} gives a matrix that no time series can have (it is not positive "
                f"semidefinite). {_VALUES_HINT}"
            )
        sources[evidence.scale] = scan.source
        is_signed |= evidence.is_signed
    if "covariance" in sources:
        sources.pop(_AMBIGUOUS_SCALE, None)
    if len(sources.keys() - {None}) > 1:
        examples = "; ".join(f"{source} has {scale}" for scale, source in sources.items() if scale)
        raise InputError(f"the matrices differ in kind: {examples}. Convert them, or set `values`.")
    if not sources:
        return "correlation"
    scale = next(filter(None, sources), None)
    if scale == _AMBIGUOUS_SCALE:
        cause = "the diagonal is not 1, and need not contain variances"
    elif scale is None:
        cause = "the diagonal is empty and the values are within ±1, which fits several scales"
    elif not is_signed:
        cause = "the values are not correlations, and no matrix has a negative edge"
    else:
        return scale
    raise InputError(f"{sources[scale]}: {cause}. {_VALUES_HINT}")


def _collect_evidence(scan: Scan) -> _ScaleEvidence:
    """Test the suggested scale: z statistics and distances also have empty diagonals."""
    if scan.scale or not is_square(scan.values):
        return _ScaleEvidence(scan.scale)
    scale, is_signed = _suggest_scale(scan), bool((scan.values < 0).any())
    if scale not in ("fisher-z", "covariance"):
        return _ScaleEvidence(scale, is_signed=is_signed or scale == "correlation")
    if (matrix := _symmetrize_matrix(scan.values)) is None:  # `build_matrix_run` rejects it.
        return _ScaleEvidence(scale)
    matrix = np.nan_to_num(_convert_to_correlation(matrix, scale))
    np.fill_diagonal(matrix, 1)
    is_semidefinite = bool(np.linalg.eigvalsh(matrix)[0] > -_EIGENVALUE_TOLERANCE)
    return _ScaleEvidence(scale, is_semidefinite, is_signed)


def _suggest_scale(scan: Scan) -> str | None:
    diagonal = np.diag(scan.values)
    edges = np.abs(scan.values[~np.eye(len(scan.values), dtype=bool)])
    diagonal = diagonal[np.abs(diagonal) > 1e-6 * edges[np.isfinite(edges)].max(initial=0)]
    if not len(diagonal):
        return "fisher-z" if (edges > 1 + _ROUNDING_TOLERANCE).any() else None
    if np.allclose(diagonal, 1, atol=_ROUNDING_TOLERANCE):
        return "correlation"
    # atanh(1) is infinite, or about 18 where rounding left r just below 1; some tools cap it.
    is_capped = np.isfinite(diagonal).all() and np.ptp(diagonal) == 0 and diagonal[0] > 2
    is_rounded = ((diagonal > 17) & (diagonal < 19.1)).all()
    if (np.isinf(diagonal).any() and diagonal.min() > 2) or is_capped or is_rounded:
        return "fisher-z"
    is_covariance = diagonal.max() > _MAX_FISHER_Z and (edges > 1 + _ROUNDING_TOLERANCE).any()
    return "covariance" if is_covariance else _AMBIGUOUS_SCALE


def _convert_to_correlation(matrix: FloatArray, scale: str) -> FloatArray:
    if scale == "covariance":
        deviations = np.sqrt(np.where(np.diag(matrix) > 0, np.diag(matrix), np.nan))
        return np.asarray(matrix / np.outer(deviations, deviations))
    return np.tanh(matrix) if scale == "fisher-z" else matrix


def _symmetrize_matrix(values: FloatArray, is_raw: bool = False) -> FloatArray | None:
    """Return a symmetric copy of a symmetric or triangular matrix, and None for any other."""
    if not is_square(values):
        return None
    # Of two empty triangles, as in a matrix without connections, mirror zeros rather than NaN.
    for matrix in sorted((values, values.T), key=lambda m: np.isnan(np.triu(m, 1)).sum()):
        if not _has_lower_triangle(matrix):
            return np.triu(matrix) + np.triu(matrix, 1).T
    # A raw matrix's diagonal sets no scale for rounding, since it can far exceed every edge.
    compared = np.where(np.eye(len(values), dtype=bool), 0, values) if is_raw else values
    return values.copy() if is_symmetric(compared) else None
