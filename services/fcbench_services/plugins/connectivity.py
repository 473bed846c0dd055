"""The adapter for a user's connectivity estimator, and the validation of its matrices."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from fcbench_services.connectivity.base import StaticEstimator
from fcbench_services.connectivity.static import Series
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.costs import Cost, Shape, estimate_eigh_seconds
from fcbench_services.domain.diagnostics import STAGE_ERRORS, format_error
from fcbench_services.domain.layout import is_directed
from fcbench_services.domain.parameters import Duration, Parameter
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.kernels.seeding import seed_global_generators
from fcbench_services.plugins.adapters import PluginAdapter, get_flag, normalize_default

MIN_EIGENVALUE_RATIO = 1e-12
"""Relative to the largest eigenvalue. A smaller one cannot be distinguished from rounding error."""


class ConnectivityAdapter(PluginAdapter, StaticEstimator):
    """Wraps an estimator that has `estimate_connectivity(series, tr)`.

    Each run gets a fresh estimator, a copy of its valid frames and the same seed, so that its
    matrix does not depend on the scans before it.
    """

    input_kinds = (Kind.SERIES,)
    role_traits = frozenset()
    role_parameters = Series.info.parameters

    @classmethod
    def declare_parameter(cls, name: str, default: Any) -> Parameter | None:
        """Exclude the declarations of the output, since a study is validated against them."""
        if name in ("directed", "positive_definite", "bands"):
            return None
        return super().declare_parameter(name, normalize_default(name, default))

    @classmethod
    def declare_output(cls, estimator: Any, location: str) -> dict[str, Any]:
        try:  # The constructor may set the declarations.
            estimator = estimator() if isinstance(estimator, type) else estimator
        except Exception as error:
            raise ValueError(f"{location}() failed: {format_error(error)}") from error
        _check_signature(estimator.estimate_connectivity, location)
        directed = get_flag(estimator, "directed", location)
        is_definite = get_flag(estimator, "positive_definite", location)
        if directed and is_definite:
            raise ValueError(
                f"{location} cannot be both `directed` and `positive_definite`, which implies "
                "symmetry; remove one"
            )
        gives = Kind.COVARIANCE if is_definite else Kind.MATRIX
        return {"gives": gives, "directed": directed, "bands": _get_band_names(estimator, location)}

    def _get_frames(self) -> Duration | None:
        frames: Duration | None = self._values.get("frames")
        return frames

    def _estimate_run(self, run: Run, subject: Person) -> Run:
        return self._embed_in_identity(run, partial(self._estimate_regions, run, subject.tr))

    def _estimate_regions(self, run: Run, tr: float | None, varying: IntArray) -> FloatArray:
        """Estimate and validate the edges between the `varying` regions."""
        with seed_global_generators(0):
            estimator = self.create_estimator()
            needs_all_regions = getattr(estimator, "needs_all_regions", False)
            columns = np.arange(run.values.shape[1]) if needs_all_regions else varying
            output = self._call_estimator(estimator.estimate_connectivity, run, columns, tr)
        output = self._convert_output(output, len(columns))
        if needs_all_regions:
            output = output[..., varying[:, None], varying]
        return self._validate_matrices(output)

    def _call_estimator(self, estimate: Any, run: Run, columns: IntArray, tr: float | None) -> Any:
        frame_indices, region_count = np.flatnonzero(run.valid), run.values.shape[1]
        series = run.values[np.ix_(frame_indices, columns)]
        try:
            return estimate(series, tr, **_select_keywords(estimate, frame_indices))
        except MemoryError:
            raise
        except STAGE_ERRORS as error:
            arguments = f"`series` of shape {series.shape}"
            if tr is None and "None" in str(error):
                arguments = "tr=None; give the dataset a `tr`"
            elif len(columns) < region_count:
                arguments = (
                    f"the {len(columns)} of {region_count} regions that are not constant; to get "
                    "all, set `needs_all_regions = True`"
                )
            raise ValueError(f"{format_error(error)} ({self.info.name} got {arguments})") from error

    def _convert_output(self, output: Any, region_count: int) -> FloatArray:
        array, expected_shape = np.asarray(output), self._get_shape(region_count)
        if array.dtype.kind not in "biuf":
            actual = array.dtype if isinstance(output, np.ndarray) else type(output).__name__
            raise ValueError(f"{self.info.name} must return an array of real numbers; got {actual}")
        if array.shape != expected_shape:
            has_other_bands = array.shape[-2:] == expected_shape[-2:]
            hint = (
                "Let `bands` name each matrix, with the bands on the first axis"
                if has_other_bands or array.ndim == 3
                else "`series` is frames × regions"
            )
            raise ValueError(
                f"{self.info.name} must return shape {expected_shape}; got {array.shape}. {hint}"
            )
        return array.astype(np.float64)

    def _validate_matrices(self, matrices: FloatArray) -> FloatArray:
        """Check `matrices` against the declarations, and remove any asymmetry from rounding."""
        name, is_diagonal = self.info.name, np.eye(matrices.shape[-1], dtype=bool)
        # The diagonal holds no edge, and Fisher's z makes it infinite.
        matrices[is_diagonal & ~np.isfinite(matrices)] = 0
        if invalid_count := np.count_nonzero(~np.isfinite(matrices)):
            raise ValueError(
                f"{name} must return finite values; got NaN or infinity in {invalid_count} of "
                f"{matrices.size} entries. Guard its divisions and logarithms, or regularize it"
            )
        if self.info.directed:
            return matrices
        if is_directed(matrices):
            asymmetry = np.abs(matrices - matrices.mT).max()
            raise ValueError(
                f"{name} must return a symmetric matrix; (i, j) and (j, i) differ by up to "
                f"{asymmetry:.2g}. Set `directed = True`, or average it with its transpose"
            )
        symmetric: FloatArray = (matrices + matrices.mT) / 2
        if self.gives is Kind.COVARIANCE:
            eigenvalues = np.linalg.eigvalsh(symmetric)
            if (eigenvalues[..., 0] <= MIN_EIGENVALUE_RATIO * eigenvalues[..., -1]).any():
                raise ValueError(
                    f"{name} declares `positive_definite`, but returned a matrix with eigenvalues "
                    f"from {eigenvalues.min():.2g} to {eigenvalues.max():.2g}. Shrink it toward "
                    "the identity: filtered or short scans give singular matrices"
                )
        return symmetric

    def estimate_cost(self, shape: Shape) -> Cost:
        """Assume a few matrix products and one eigendecomposition per band."""
        seconds = 5 * super().estimate_cost(shape).prepare_seconds
        seconds += shape.people * estimate_eigh_seconds(shape.regions)
        return Cost(prepare_seconds=seconds * (len(self.info.bands) or 1))


def is_connectivity_estimator(estimator: Any) -> bool:
    return callable(getattr(estimator, "estimate_connectivity", None))


def _select_keywords(estimate: Any, frame_indices: IntArray | None) -> dict[str, Any]:
    """Return the optional argument of `estimate_connectivity`, if `estimate` declares it."""
    is_declared = "frame_indices" in inspect.signature(estimate).parameters
    return {"frame_indices": frame_indices} if is_declared else {}


def _check_signature(estimate: Any, location: str) -> None:
    signature = inspect.signature(estimate)
    try:
        signature.bind("series", "tr", **_select_keywords(estimate, None))
    except TypeError:
        raise ValueError(
            f"{location}.estimate_connectivity must take (series, tr) after `self`; got {signature}"
        ) from None


def _get_band_names(estimator: Any, location: str) -> tuple[str, ...]:
    """Read `bands`: names, a mapping by name, or frequency ranges such as (0.01, 0.1)."""
    bands = getattr(estimator, "bands", None)
    if bands is None:
        return ()
    if isinstance(bands, Iterable) and not isinstance(bands, str):
        names = tuple("-".join(map(str, np.atleast_1d(band))) for band in bands)
        if all(names) and len(set(names)) == len(names):
            return names
    raise ValueError(
        f'{location}.bands must list distinct names, such as ("slow", "fast"); got {bands!r}'
    )
