"""Matrices that were saved as vectors of edges: one triangle, or both."""

import math
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from fcbench.errors import InputError
from fcbench.readers.arrays import ARRAY_SUFFIXES, read_variables, select_variable
from fcbench.readers.scan import EdgeOrder, Names, Scan, to_numeric_array
from fcbench.readers.text import read_text_scan
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray
from fcbench_services.domain.layout import ConnectivityLayout

EDGE_ORDER_HINT = (
    "For vectors of edges, add `edge_order`: `upper-by-row` for NumPy's triu_indices and SciPy's "
    "squareform, `lower-by-row` for nilearn, or `upper-by-column` or `lower-by-column` for a "
    "triu or tril mask in MATLAB or R. For both triangles, `all-by-row` or `all-by-column`."
)
_AXIS_HINT = (
    "Each row must contain only one subject's edges; if each column does, add `people_axis: last`."
)
_SIGNIFICANCE_LEVEL = 1e-4


def read_edge_table(path: Path, variable: str | None) -> tuple[FloatArray, Names | None]:
    """Read a 2-D array of edge vectors, and its row labels."""
    if path.suffix.casefold() not in ARRAY_SUFFIXES:
        scan = read_text_scan(path)
        return scan.values, scan.rows
    variables = read_variables(path, allow_wide=True)
    arrays = {
        name: array
        for name, value in variables.items()
        if (array := to_numeric_array(value)) is not None
    }
    max_size = max((array.size for array in arrays.values()), default=0)
    candidates = [name for name, array in arrays.items() if array.size == max_size]
    name = select_variable(path, variables, variable, candidates)
    if name not in arrays or arrays[name].ndim > 2:
        raise InputError(f"{path}: {name} contains no vectors of edges. Remove `edge_order`.")
    return np.atleast_2d(arrays[name]), None


def unvectorize_edges(
    source: str, edges: FloatArray, order: EdgeOrder, has_diagonal: bool | None, is_raw: bool
) -> FloatArray:
    """Build the matrix. Its diagonal is NaN unless the vector has a constant or a raw one."""
    if order.startswith("all"):
        matrix = _reshape_edges(source, edges)
        return matrix if order == "all-by-row" else matrix.T
    size = math.isqrt(2 * len(edges))
    if size * (size + 1) != 2 * len(edges) or not size:
        raise InputError(
            f"{source}: {len(edges):,} values do not form a triangle of a matrix. {_AXIS_HINT}"
        )
    rows, columns = _get_triangle_indices(order, size, has_diagonal=True)
    is_constant = has_diagonal is not False and _has_constant_diagonal(edges, rows == columns)
    if not (is_constant or has_diagonal):
        size += 1
        rows, columns = _get_triangle_indices(order, size, has_diagonal=False)
    matrix = np.full((size, size), np.nan)
    matrix[rows, columns] = matrix[columns, rows] = edges
    if not (is_constant or is_raw):  # nilearn divides the diagonal by √2, so it has no variances.
        np.fill_diagonal(matrix, np.nan)
    return matrix


def _reshape_edges(source: str, edges: FloatArray) -> FloatArray:
    """Fill both triangles by row. The length is n² with the diagonal, and n² - n without."""
    size = math.isqrt(len(edges))
    if size * size == len(edges):
        return edges.reshape(size, size)
    if size * (size + 1) != len(edges):
        raise InputError(f"{source}: {len(edges):,} values do not form a matrix. {_AXIS_HINT}")
    return ConnectivityLayout(size + 1, directed=True).build_matrices(edges.astype(float), np.nan)


def reject_ambiguous_diagonal(scans: Iterable[Scan], order: EdgeOrder) -> None:
    """Reject vectors that were read without a diagonal, but seem to include one.

    Covariance and precision matrices have a dominant diagonal. Tangent coordinates are deviations
    from a cohort's mean, whereas correlations have a mean that all subjects share. A sparse
    matrix's diagonal of zeros stands out only across subjects.
    """
    if order.startswith("all"):
        return
    from scipy.stats import chi2

    scans = (scan for scan in scans if np.isnan(scan.values.diagonal()).all())
    if (example := next(scans, None)) is None or (size := len(example.values) - 1) < 3:
        return
    indices = _get_triangle_indices(order, size + 1, has_diagonal=False)
    rows, columns = _get_triangle_indices(order, size, has_diagonal=True)
    sums, square_sums = np.zeros((2, len(rows)))
    is_dominant, contrasts = True, []
    for scan in chain([example], scans):
        if scan.values.shape == example.values.shape:
            edges = np.nan_to_num(scan.values[indices], posinf=0, neginf=0)
            diagonal = edges[rows == columns]
            bounds = np.sqrt(2 * np.abs(diagonal[rows] * diagonal[columns]))
            is_dominant &= bool(diagonal.min() >= 0 and (np.abs(edges) <= bounds).all())
            contrasts.append(diagonal.mean() - edges.mean())
            sums += edges
            square_sums += edges**2
    count, is_centered = len(contrasts), False
    if count > 1 and (variance := (square_sums - sums**2 / count).mean() / (count - 1)) > 0:
        # Both statistics follow a chi-square distribution if the edges are independent noise.
        mean_statistic = (sums**2).sum() / count / variance
        diagonal_statistic = np.square(contrasts).sum() * size / variance
        has_zero_mean = mean_statistic < chi2.ppf(_SIGNIFICANCE_LEVEL, len(rows))
        has_distinct_diagonal = diagonal_statistic > chi2.isf(_SIGNIFICANCE_LEVEL, count)
        is_centered = bool(
            has_zero_mean or (mean_statistic < 2 * len(rows) and has_distinct_diagonal)
        )
    is_empty = square_sums == 0
    has_empty_diagonal = is_empty[rows == columns].all() and (
        is_empty[rows != columns].mean() ** size < 0.05  # Its probability by chance.
    )
    if is_dominant or is_centered or has_empty_diagonal:
        resemblance = "covariances" if is_dominant else "tangent coordinates"
        raise InputError(
            f"{example.source}: {len(rows):,} values fit both {size} regions with the diagonal and "
            f"{size + 1} without, and they resemble "
            f"{'matrices with a diagonal of 0' if has_empty_diagonal else resemblance}. Add "
            "`edge_diagonal: true` if the vectors include the diagonal, as nilearn's do without "
            "`discard_diagonal`, or else `edge_diagonal: false`."
        )


def _get_triangle_indices(
    order: EdgeOrder, size: int, *, has_diagonal: bool
) -> tuple[IntArray, IntArray]:
    offset = 0 if has_diagonal else 1
    if order in ("upper-by-row", "lower-by-column"):
        return np.triu_indices(size, offset)
    return np.tril_indices(size, -offset)


def _has_constant_diagonal(edges: FloatArray, is_diagonal: BoolArray) -> bool:
    """Check whether one value fills most of the `is_diagonal` entries and few of the others.

    The length cannot decide: a triangle with its diagonal is as long as the next larger one
    without. The entries of constant regions may differ from that value.
    """
    edges = np.nan_to_num(edges).round(6)
    distinct, counts = np.unique(edges[is_diagonal], return_counts=True)
    is_mode = edges == distinct[counts.argmax()]
    return len(edges) > 1 and is_mode[is_diagonal].mean() > 0.7 > 2 * is_mode[~is_diagonal].mean()
