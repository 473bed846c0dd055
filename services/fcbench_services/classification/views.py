"""A predictor's input: one or more feature tables, called views, of the same subjects."""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.extmath import randomized_svd

from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.costs import LARGE_ARRAY_BYTES
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.kernels.backend import NUMPY, Array, Backend
from fcbench_services.kernels.linalg import compute_gram
from fcbench_services.kernels.ridge_path import RidgePath

MAX_AXES = 128


class FeatureBlock:
    """A subjects × features table that caches its Gram matrices, so a grid over `C` shares them."""

    def __init__(self, features: ArrayLike) -> None:
        self._features = np.asarray(features, dtype=np.float64)
        if not np.isfinite(self._features).all():
            raise ValueError("expected finite features; got NaN or infinity")
        self.shape: tuple[int, ...] = self._features.shape
        self._grams: dict[FeatureBlock | None, FloatArray] = {}

    @property
    def features(self) -> FloatArray:
        return self._features

    def take_rows(self, rows: IntArray) -> "FeatureBlock":
        """Select distinct `rows`. Their features are copied only when `features` is read."""
        return _RowSubset(self, rows)

    def get_gram(self, train: "FeatureBlock") -> FloatArray:
        """Return the inner products with the rows of `train`, of shape (n_subjects, n_train)."""
        key = None if train is self else train  # A reference cycle would delay freeing the memory.
        if key not in self._grams:
            self._grams[key] = self._compute_gram(train)
        return self._grams[key]

    def _compute_gram(self, train: "FeatureBlock") -> FloatArray:
        return compute_gram(self.features, train.features)

    def combine_features(self, weights: FloatArray, backend: Backend = NUMPY) -> FloatArray:
        """Compute `features @ weights`."""
        return backend.to_host(self._upload_features(backend) @ backend.to_device(weights))

    def combine_subjects(self, weights: FloatArray, backend: Backend = NUMPY) -> FloatArray:
        """Compute `weights @ features`."""
        return backend.to_host(backend.to_device(weights) @ self._upload_features(backend))

    def _upload_features(self, backend: Backend) -> Array:
        if backend is NUMPY:
            return self.features
        if backend not in self._device_copies:
            self._device_copies[backend] = backend.to_device(self.features)
        return self._device_copies[backend]

    @cached_property
    def _device_copies(self) -> dict[Backend, Array]:
        return {}

    @cached_property
    def principal_axes(self) -> tuple[FloatArray, FloatArray]:
        """The approximate leading axes, as rows, and the mean square along each."""
        n_axes = min(MAX_AXES, *self.shape)
        _, singular_values, axes = randomized_svd(self.features, n_axes, n_iter=1, random_state=0)
        return axes, singular_values**2 / self.shape[0]

    @cached_property
    def squared_norms(self) -> FloatArray:
        norms: FloatArray = np.einsum("pf,pf->p", self.features, self.features)
        return norms

    @cached_property
    def variance(self) -> float:
        return float(self.features.var())


class _RowSubset(FeatureBlock):
    """Rows of a parent block, so that all inner folds index their outer split's Gram matrix."""

    def __init__(self, parent: FeatureBlock, rows: IntArray) -> None:
        self._parent = parent
        self._rows = rows
        self.shape = len(rows), parent.shape[1]
        self._grams = {}

    @cached_property
    def features(self) -> FloatArray:
        return self._parent.features[self._rows]

    def _compute_gram(self, train: FeatureBlock) -> FloatArray:
        has_same_parent = isinstance(train, _RowSubset) and train._parent is self._parent
        if not (has_same_parent and 8 * self._parent.shape[0] ** 2 < LARGE_ARRAY_BYTES):
            return super()._compute_gram(train)
        parent_gram = self._parent.get_gram(self._parent)
        return parent_gram[self._rows].take(cast(_RowSubset, train)._rows, axis=1)

    def combine_features(self, weights: FloatArray, backend: Backend = NUMPY) -> FloatArray:
        return self._parent.combine_features(weights, backend)[self._rows]

    def combine_subjects(self, weights: FloatArray, backend: Backend = NUMPY) -> FloatArray:
        parent_weights = np.zeros(self._parent.shape[0])
        parent_weights[self._rows] = weights
        return self._parent.combine_subjects(parent_weights, backend)

    @cached_property
    def principal_axes(self) -> tuple[FloatArray, FloatArray]:
        return self._parent.principal_axes


class Views(list[FeatureBlock]):
    """One block for each view."""

    groups: IntArray | None = None
    """A code that related subjects share, for a predictor that splits its training rows."""
    directed: bool = False
    """With `bands`, the layout of the connectivity from which the first view was computed."""
    bands: tuple[str, ...] = ()
    cholesky_factors: dict[float, FloatArray] | None = None
    """Where several targets are fitted: a cache of the factors of K + I / C, by C."""
    _last_scaled: "ScaledViews | None" = None

    @property
    def n_features(self) -> int:
        return sum(view.shape[1] for view in self)

    @property
    def n_subjects(self) -> int:
        return self[0].shape[0]

    def compute_gram(self, train: Sequence[FeatureBlock]) -> FloatArray:
        """Sum the views' inner products with `train`, giving shape (n_subjects, n_train)."""
        pairs = zip(self, train, strict=True)
        first, *others = (view.get_gram(train_view) for view, train_view in pairs)
        return sum(others, first)

    def scale_kernels(self, scales: list[float]) -> "ScaledViews":
        """Weight each view's kernel. The last result is cached, for a grid over `C`."""
        if self._last_scaled is None or self._last_scaled.scales != scales:
            self._last_scaled = ScaledViews(self, scales)
        return self._last_scaled

    def concatenate_blocks(self) -> FeatureBlock:
        if len(self) == 1:
            return self[0]
        return FeatureBlock(np.hstack([view.features for view in self]))

    def concatenate_features(self) -> FloatArray:
        return self.concatenate_blocks().features

    def get_single_view(self) -> FloatArray:
        """Return the table of a predictor that takes matrices or series."""
        if len(self) != 1:
            raise ValueError(f"expected one view, of one atlas; got {len(self)}")
        return self[0].features

    def get_edge_table(self, directed: bool = False, bands: tuple[str, ...] = ()) -> FloatArray:
        """Return the single view, which must have a column for every edge of this layout."""
        table = self.get_single_view()
        layout = ConnectivityLayout.from_edge_count(table.shape[1], directed, bands)
        if layout.edge_count != table.shape[1]:
            raise ValueError(f"expected all edges of a matrix; got {table.shape[1]} features")
        return table


class ScaledViews(Views):
    """Views whose kernels are multiplied by `scales`. They share the blocks' Gram matrices."""

    def __init__(self, views: Views, scales: list[float]) -> None:
        super().__init__(views)
        self.scales = scales
        self._grams: dict[tuple[FeatureBlock, ...], FloatArray] = {}
        self._paths: dict[bytes, list[RidgePath]] = {}

    def compute_gram(self, train: Sequence[FeatureBlock]) -> FloatArray:
        if (gram := self._grams.get(tuple(train))) is None:
            gram = self._grams[tuple(train)] = np.zeros((self.n_subjects, train[0].shape[0]))
            for scale, view, train_view in zip(self.scales, self, train, strict=True):
                if scale:
                    gram += scale * view.get_gram(train_view)
        return gram

    def get_ridge_paths(self, targets: FloatArray, weights: FloatArray) -> list[RidgePath]:
        """Return a path for each problem. Those of the last `targets` are cached."""
        if (key := targets.tobytes() + weights.tobytes()) not in self._paths:
            problems = zip(targets, weights, strict=True)
            self._paths = {key: [RidgePath(self.compute_gram(self), *pair) for pair in problems]}
        return self._paths[key]

    def compute_feature_scales(self) -> FloatArray:
        return np.sqrt(self.scales).repeat([view.shape[1] for view in self])

    def concatenate_blocks(self) -> FeatureBlock:
        features = np.hstack([view.features for view in self])
        features *= self.compute_feature_scales()
        return FeatureBlock(features)
