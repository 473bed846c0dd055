"""The mapping between connectivity matrices and edge vectors."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fcbench_services.domain.arrays import FloatArray, IntArray

SYMMETRY_TOLERANCE = 1e-4
"""Relative to the largest entry. It allows for rounding, and for iterative solvers."""


@dataclass(frozen=True)
class ConnectivityLayout:
    """The matrix entries that are edges, and their order in an edge vector.

    Edges are ordered by band, then by row, then by column. The diagonal holds no edge.
    """

    region_count: int
    directed: bool = False
    """Whether (i, j), from region i to j, and (j, i) are two edges. Otherwise i < j is read."""
    bands: tuple[str, ...] = ()
    """The names of the bands, where matrices have shape (n_bands, n_regions, n_regions)."""

    @classmethod
    def from_edge_count(
        cls, edge_count: int, directed: bool = False, bands: tuple[str, ...] = ()
    ) -> Self:
        """Return the layout with the most regions that has at most `edge_count` edges."""
        pair_count = edge_count // (len(bands) or 1) // (2 if directed else 1)
        return cls((1 + math.isqrt(1 + 8 * pair_count)) // 2, directed, bands)

    @property
    def band_count(self) -> int:
        return len(self.bands) or 1

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        square = (self.region_count, self.region_count)
        return (self.band_count, *square) if self.bands else square

    @property
    def edge_count(self) -> int:
        return self.band_count * math.comb(self.region_count, 2) * (2 if self.directed else 1)

    @property
    def edge_regions(self) -> tuple[IntArray, IntArray]:
        """The row and the column of each edge."""
        return _list_edge_regions(self)

    @property
    def edge_indices(self) -> IntArray:
        """The edge of each matrix entry, with `edge_count` on the diagonal."""
        return np.minimum(self.packed_indices, self.edge_count)

    @property
    def packed_indices(self) -> IntArray:
        """The index of each matrix entry in the result of `pack_matrices`."""
        return _build_packed_indices(self)

    def split_bands(self) -> tuple[Self, ...]:
        """Return a layout for each matrix. Their edge vectors concatenate to this layout's."""
        return tuple(replace(self, bands=(band,)) for band in self.bands) or (self,)

    def extract_edges[T: np.generic](self, matrices: NDArray[T]) -> NDArray[T]:
        """Convert an array of shape (..., *matrix_shape) to (..., edge_count)."""
        return self._flatten(matrices).take(_list_flat_indices(self), axis=-1)

    def build_matrices(self, edges: FloatArray, diagonal: float = 0) -> FloatArray:
        """Convert an array of shape (..., edge_count) to (..., *matrix_shape)."""
        padding = np.full((*edges.shape[:-1], 1), diagonal, dtype=edges.dtype)
        return np.concatenate([edges, padding], axis=-1).take(self.edge_indices, axis=-1)

    def pack_matrices[T: np.generic](self, matrices: NDArray[T]) -> NDArray[T]:
        """Convert matrices to vectors without loss: the edges, followed by the diagonal."""
        edges = self.extract_edges(matrices)
        diagonal = matrices.diagonal(axis1=-2, axis2=-1).reshape(*edges.shape[:-1], -1)
        return np.concatenate([edges, diagonal], axis=-1)

    def unpack_matrices[T: np.generic](self, packed: NDArray[T]) -> NDArray[T]:
        """Invert `pack_matrices`."""
        return packed.take(self.packed_indices, axis=-1)

    def find_edges_within(self, regions: IntArray) -> IntArray:
        """Return the indices of the edges that have both ends among `regions`."""
        is_member = np.zeros(self.region_count, dtype=bool)
        is_member[regions] = True
        rows, columns = self.edge_regions
        return np.flatnonzero(is_member[rows] & is_member[columns])

    def mask_edges(self, edges: FloatArray, regions: tuple[int, ...]) -> FloatArray:
        """Set the edges of `regions` to NaN, in a copy of (..., edge_count) if there are any."""
        if not regions:
            return edges
        is_masked = np.isin(np.arange(self.region_count), regions)
        rows, columns = self.edge_regions
        return np.where(is_masked[rows] | is_masked[columns], np.nan, edges)

    def _flatten[T: np.generic](self, matrices: NDArray[T]) -> NDArray[T]:
        shape = self.matrix_shape
        if matrices.shape[-len(shape) :] != shape:
            raise ValueError(f"expected matrices of shape {shape}; got {matrices.shape}")
        return matrices.reshape(*matrices.shape[: -len(shape)], -1)


def extract_upper_triangle[T: np.generic](matrices: NDArray[T]) -> NDArray[T]:
    """Extract the edges of matrices that are symmetric by construction, such as correlations.

    For a subject's connectivity, use `Person.layout`.
    """
    return ConnectivityLayout(matrices.shape[-1]).extract_edges(matrices)


def is_directed(matrices: FloatArray) -> bool:
    """Check whether `matrices` are square, and differ from their transposes beyond rounding."""
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        return False
    if np.array_equal(matrices, matrices.mT):
        return False
    finite = np.nan_to_num(matrices, posinf=0, neginf=0)
    differences, magnitudes = (np.abs(m).max(axis=(-2, -1)) for m in (finite - finite.mT, finite))
    return bool((differences > SYMMETRY_TOLERANCE * magnitudes).any())


def mask_regions(matrices: FloatArray, regions: tuple[int, ...]) -> FloatArray:
    """Set the rows and columns of `regions` to NaN, in a copy if there are any."""
    if not regions:
        return matrices
    masked = matrices.copy()
    masked[..., regions, :] = masked[..., regions] = np.nan
    return masked


@cache
def _list_flat_indices(layout: ConnectivityLayout) -> IntArray:
    """Return the index of each edge in the flattened matrices."""
    is_edge = ~np.eye(layout.region_count, dtype=bool)
    is_edge = is_edge if layout.directed else np.triu(is_edge)
    return np.flatnonzero(np.broadcast_to(is_edge, layout.matrix_shape))


@cache
def _list_edge_regions(layout: ConnectivityLayout) -> tuple[IntArray, IntArray]:
    rows, columns = np.divmod(_list_flat_indices(layout), layout.region_count)
    return rows % layout.region_count, columns


@cache
def _build_packed_indices(layout: ConnectivityLayout) -> IntArray:
    indices = np.zeros(layout.matrix_shape, dtype=np.int64)
    indices.put(_list_flat_indices(layout), np.arange(layout.edge_count))
    if not layout.directed:
        indices = indices + indices.mT
    diagonal = np.einsum("...ii->...i", indices)  # A writable view.
    diagonal[:] = layout.edge_count + np.arange(diagonal.size).reshape(diagonal.shape)
    return indices
