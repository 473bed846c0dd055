"""Dynamic connectivity, in sliding windows or in single frames.

Each window's matrix is FᵀF for some factor F of shape (n_rows, n_regions).
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fcbench_services.connectivity.base import DynamicEstimator
from fcbench_services.domain.arrays import BoolArray, FloatArray
from fcbench_services.domain.citations import ALLEN_2014
from fcbench_services.domain.costs import SECONDS_PER_FLOP, SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.domain.parameters import Duration, convert_to_frames
from fcbench_services.domain.people import Run
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.windows import MIN_VALID_FRAMES, find_valid_windows
from fcbench_services.kernels.jit import jit_compile
from fcbench_services.kernels.statistics import (
    compute_correlation,
    invert_scales,
    normalize_columns,
    normalize_valid_frames,
)
from fcbench_services.stage import parameter, stage

scipy_signal = LazyModule("scipy.signal")

# Windows are processed in blocks of about this many values, which fit in the CPU cache.
BLOCK_VALUE_COUNT = 2**16
# Cost estimates are made without a subject's repetition time.
COST_ESTIMATE_TR = 2.0
# Derivatives whose standard deviation is below this fraction of their mean count as constant.
CONSTANT_SLOPE_TOLERANCE = 1e-9
# If a smaller fraction of a region's variance remains without a frame, downdating loses precision.
MIN_REMAINING_VARIANCE = 1e-3


def _compute_edge_products(
    get_factors: Callable[[slice], FloatArray], valid: BoolArray, row_count: int, region_count: int
) -> Run:
    """Compute the edges of FᵀF for each window, and zeros where it is not `valid`.

    `get_factors` maps a slice of windows to F, of shape (n_windows, row_count, region_count).
    """
    layout = ConnectivityLayout(region_count)
    edges = np.empty((len(valid), layout.edge_count))
    block_size = max(1, BLOCK_VALUE_COUNT // (region_count * max(row_count, region_count)))
    for start in range(0, len(valid), block_size):
        block = slice(start, start + block_size)
        factors = get_factors(block)
        edges[block] = layout.extract_edges(factors.mT @ factors)
    edges[~valid] = 0
    return Run(edges, valid)


def compute_outer_products(vectors: FloatArray, valid: BoolArray) -> Run:
    """Compute the edges of each row's outer product, without building the matrices."""
    edges = np.empty((len(valid), ConnectivityLayout(vectors.shape[1]).edge_count))
    _multiply_pairs(np.ascontiguousarray(vectors), edges)
    edges[~valid] = 0
    return Run(edges, valid)


@jit_compile
def _multiply_pairs(vectors: FloatArray, edges: FloatArray) -> None:
    """Fill `edges` in the order of an undirected `ConnectivityLayout`."""
    for frame in range(len(vectors)):
        start = 0
        for region in range(vectors.shape[1] - 1):
            value, following = vectors[frame, region], vectors[frame, region + 1 :]
            products = edges[frame, start : start + len(following)]
            for index in range(len(following)):
                products[index] = value * following[index]
            start += len(following)


def _estimate_products_cost(shape: Shape, *, row_count: int, pass_count: float = 0.7) -> Cost:
    """Estimate the cost, given the number of NumPy passes over each window's matrix."""
    product_seconds = row_count * shape.regions**2 * SECONDS_PER_FLOP
    pass_seconds = (pass_count * shape.regions + 2 * row_count) * shape.regions * SECONDS_PER_VALUE
    return Cost(
        prepare_seconds=shape.people * shape.windows * (product_seconds + pass_seconds),
        memory_bytes=8 * shape.windows * shape.edges,
    )


@stage(prose="Windows were {window} long, with a step of {step}.")
class WindowedEstimator(DynamicEstimator):
    """Base class for one matrix per window of `window` frames, every `step` frames."""

    window: Duration = parameter("Length of a window", default=50, at_least=3)
    step: Duration = parameter("Distance between the starts of windows", default=8, at_least=1)

    def _compute_signal(self, run: Run) -> Run:
        """Return the series that the windows slide over, with zeros in invalid rows."""
        return Run(np.where(run.valid[:, None], run.values, 0), run.valid)

    def _compute_factors(self, signal: FloatArray, valid: BoolArray) -> FloatArray:
        """Compute F for a block of shape (n_windows, n_rows, n_regions)."""
        raise NotImplementedError

    def _get_step(self, tr: float | None) -> int:
        return convert_to_frames(self.step, tr)

    def _validate_window(self, run: Run, tr: float | None) -> int:
        window = convert_to_frames(self.window, tr)
        if window > (length := len(run.valid)):
            raise ValueError(f"window must be at most the run's {length} frames; got {window}")
        # A window in seconds becomes frames only here, so its minimum cannot be checked earlier.
        next(p for p in self.info.parameters if p.name == "window").validate(window)
        return window

    def _estimate_sequence(self, run: Run, tr: float | None) -> Run:
        window, step = self._validate_window(run, tr), self._get_step(tr)
        signal = self._compute_signal(run)
        row_count = window - (len(run.valid) - len(signal.valid))
        retained = slice(self.n_windows)
        values = sliding_window_view(signal.values, row_count, axis=0)[::step][retained].mT
        valid_rows = sliding_window_view(signal.valid, row_count)[::step][retained]
        valid = find_valid_windows(run.valid, window, step)[retained] & valid_rows.any(axis=1)
        # A masked window is computed as if all its rows were valid, and then zeroed.
        valid_rows = valid_rows | ~valid[:, None]

        def get_factors(block: slice) -> FloatArray:
            return self._compute_factors(values[block], valid_rows[block])

        return _compute_edge_products(get_factors, valid, row_count, run.values.shape[1])

    def estimate_cost(self, shape: Shape) -> Cost:
        row_count = convert_to_frames(self.window, COST_ESTIMATE_TR)
        return _estimate_products_cost(shape, row_count=row_count)


@stage(
    "sliding-window",
    Trait.MASKS_CONSTANT_REGIONS,
    citation=ALLEN_2014,
    prose="Dynamic connectivity was measured by Pearson’s correlation in sliding rectangular "
    "windows.",
)
class SlidingWindow(WindowedEstimator):
    """Pearson's correlation in rectangular windows."""

    def _compute_factors(self, signal: FloatArray, valid: BoolArray) -> FloatArray:
        return normalize_columns(signal, None if valid.all() else valid.astype(np.float64))


@stage(
    "tapered-window",
    Trait.MASKS_CONSTANT_REGIONS,
    citation=ALLEN_2014,
    prose="Dynamic connectivity was measured by weighted Pearson correlation in sliding windows "
    "with a {taper} taper.",
)
class TaperedWindow(WindowedEstimator):
    """Weighted Pearson correlation in windows whose central frames have the largest weights."""

    taper: str = parameter(
        "Shape of the weights", default="gaussian", choices=("gaussian", "hamming")
    )
    spread: float = parameter(
        "Standard deviation of the Gaussian taper, as a fraction of the window",
        default=0.25,
        at_least=0.05,
    )

    def _compute_weights(self, frame_count: int) -> FloatArray:
        if self.taper == "hamming":
            return np.asarray(np.hamming(frame_count), dtype=np.float64)
        offsets = np.arange(frame_count) - (frame_count - 1) / 2
        weights: FloatArray = np.exp(-0.5 * (offsets / (self.spread * frame_count)) ** 2)
        return weights

    def _compute_factors(self, signal: FloatArray, valid: BoolArray) -> FloatArray:
        return normalize_columns(signal, valid * self._compute_weights(valid.shape[1]))


@stage(
    "temporal-derivatives",
    Trait.MASKS_CONSTANT_REGIONS,
    citation="Shine JM, Koyejo O, Bell PT, Gorgolewski KJ, Gilat M, Poldrack RA (2015). Estimation "
    "of dynamic functional connectivity using Multiplication of Temporal Derivatives. NeuroImage. "
    "doi:10.1016/j.neuroimage.2015.07.064",
    prose="Dynamic connectivity was measured by the product of two regions’ scaled temporal "
    "derivatives, averaged in sliding windows.",
)
class TemporalDerivatives(WindowedEstimator):
    """Products of two regions' scaled frame-to-frame changes, averaged in short windows."""

    window: Duration = parameter(
        "Length of a window, which holds one derivative fewer", default=8, at_least=2
    )
    step: Duration = parameter("Distance between the starts of windows", default=1, at_least=1)

    def _compute_signal(self, run: Run) -> Run:
        valid = run.valid[1:] & run.valid[:-1]
        derivatives = np.diff(super()._compute_signal(run).values, axis=0) * valid[:, None]
        if valid.any():
            std, slope = derivatives[valid].std(axis=0), derivatives[valid].mean(axis=0)
            derivatives *= invert_scales(std * (std > CONSTANT_SLOPE_TOLERANCE * np.abs(slope)))
        return Run(derivatives, valid)

    def _compute_factors(self, signal: FloatArray, valid: BoolArray) -> FloatArray:
        factors: FloatArray = signal / np.sqrt(valid.sum(axis=1))[:, None, None]
        return factors


class FramewiseEstimator(DynamicEstimator):
    """Base class for one matrix per frame. A run with too few valid frames is masked entirely."""

    def _estimate_frames(self, run: Run) -> Run:
        raise NotImplementedError

    def _estimate_sequence(self, run: Run, tr: float | None) -> Run:
        if np.count_nonzero(run.valid) < MIN_VALID_FRAMES:
            return compute_outer_products(np.zeros_like(run.values), np.zeros_like(run.valid))
        return self._estimate_frames(run)

    def estimate_cost(self, shape: Shape) -> Cost:
        return _estimate_products_cost(shape, row_count=1, pass_count=0.55)


@stage(
    "jackknife",
    Trait.MASKS_CONSTANT_REGIONS,
    citation="Richter CG, Thompson WH, Bosman CA, Fries P (2015). A jackknife approach to "
    "quantifying single-trial correlation between covariance-based metrics undefined on a "
    "single-trial basis. NeuroImage. doi:10.1016/j.neuroimage.2015.04.040",
    prose="Dynamic connectivity was measured in each frame by the negated correlation over all "
    "other frames.",
)
class Jackknife(FramewiseEstimator):
    """Minus the correlation over all frames but one, which rises with that frame's coupling."""

    def _estimate_frames(self, run: Run) -> Run:
        layout = ConnectivityLayout(run.values.shape[1])
        normalized, valid_count = normalize_valid_frames(run.values, run.valid), run.valid.sum()
        correlations = layout.extract_edges(normalized.T @ normalized)
        # Omitting a frame subtracts the outer product of its row of `downdates` from the scatter.
        downdates = normalized * np.sqrt(valid_count / (valid_count - 1))
        remaining_variances = 1 - downdates**2
        scales = 1 / np.sqrt(np.maximum(remaining_variances, MIN_REMAINING_VARIANCE))
        sequence = compute_outer_products(downdates * scales, run.valid)
        for frame in np.flatnonzero(run.valid):
            if remaining_variances[frame].min() > MIN_REMAINING_VARIANCE:
                edge_scales = layout.extract_edges(np.outer(scales[frame], scales[frame]))
                sequence.values[frame] -= correlations * edge_scales
            else:
                other_frames = run.values[run.valid & (np.arange(len(run.valid)) != frame)]
                sequence.values[frame] = -layout.extract_edges(compute_correlation(other_frames))
        return sequence

    def estimate_cost(self, shape: Shape) -> Cost:
        return _estimate_products_cost(shape, row_count=1, pass_count=1.6)


@stage(
    "co-fluctuation",
    Trait.MASKS_CONSTANT_REGIONS,
    citation="Faskowitz J, Esfahlani FZ, Jo Y, Sporns O, Betzel RF (2020). Edge-centric functional "
    "network representations of human cerebral cortex reveal overlapping system-level "
    "architecture. Nature Neuroscience 23, 1644-1654.",
    prose="Dynamic connectivity was measured in each frame by the product of two regions’ "
    "z-scores.",
)
class CoFluctuation(FramewiseEstimator):
    """The product of two regions' z-scores in each frame, whose mean is their correlation."""

    def _estimate_frames(self, run: Run) -> Run:
        z_scores = np.sqrt(run.valid.sum()) * normalize_valid_frames(run.values, run.valid)
        return compute_outer_products(z_scores, run.valid)


@stage(
    "phase-synchrony",
    Trait.MASKS_CONSTANT_REGIONS,
    citation="Honari H, Choe AS, Lindquist MA (2021). Evaluating phase synchronization methods in "
    "fMRI: a comparison study and new approaches. NeuroImage 228, 117704.",
    prose="Dynamic connectivity was measured in each frame by the cosine of the difference "
    "between two regions’ Hilbert phases.",
)
class PhaseSynchrony(FramewiseEstimator):
    """The cosine of the difference between two regions' Hilbert phases, in each frame."""

    def _estimate_frames(self, run: Run) -> Run:
        phasors = _compute_phasors(run)
        # cos(a − b) = cos a cos b + sin a sin b
        factors = np.stack([phasors.real, phasors.imag], axis=1)
        return _compute_edge_products(factors.__getitem__, run.valid, 2, phasors.shape[1])


@stage(
    "leading-eigenvector",
    citation="Cabral J, Vidaurre D, Marques P, et al. (2017). Cognitive performance in healthy "
    "older adults relates to spontaneous switching between states of functional connectivity "
    "during rest. Scientific Reports 7, 5135.",
    prose="Dynamic connectivity was measured in each frame by the outer product of the leading "
    "eigenvector of phase synchrony.",
)
class LeadingEigenvector(FramewiseEstimator):
    """The outer product of the leading eigenvector of each frame's phase synchrony (LEiDA)."""

    def _estimate_frames(self, run: Run) -> Run:
        phasors = _compute_phasors(run)
        # At rank 2, the leading eigenvector is the phasors' projection on their principal axis.
        axis_angles = np.angle((phasors**2).sum(axis=1, keepdims=True)) / 2
        vectors = (phasors * np.exp(-1j * axis_angles)).real
        vectors *= invert_scales(np.linalg.norm(vectors, axis=1, keepdims=True))
        return compute_outer_products(vectors, run.valid)


def _compute_phasors(run: Run) -> NDArray[np.complex128]:
    """Compute exp(i × phase) for each frame and region, and 0 for a constant region."""
    series = normalize_columns(run.values[run.valid])
    if not run.valid.all():
        # The Hilbert transform needs evenly spaced frames, so masked ones are interpolated.
        frames = np.arange(len(run.valid))
        series = np.column_stack([np.interp(frames, frames[run.valid], r) for r in series.T])
    analytic = scipy_signal.hilbert(series, axis=0)
    phasors: NDArray[np.complex128] = analytic * invert_scales(np.abs(analytic))
    return phasors
