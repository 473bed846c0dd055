"""Static connectivity that depends on the order of frames: autoregression and coherence."""

from functools import lru_cache

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from fcbench_services.connectivity.base import StaticEstimator
from fcbench_services.domain.arrays import BoolArray, FloatArray
from fcbench_services.domain.costs import SECONDS_PER_FLOP, SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.frequencies import find_band_bins, validate_bands
from fcbench_services.domain.limits import check_array_size
from fcbench_services.domain.parameters import Duration, convert_to_frames, convert_to_seconds
from fcbench_services.domain.people import Person, Run
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.windows import find_contiguous_blocks
from fcbench_services.kernels.jit import jit_compile
from fcbench_services.kernels.statistics import normalize_valid_frames
from fcbench_services.stage import parameter, stage

# A band with less power than this, relative to white noise of equal variance, was filtered out.
MIN_BAND_POWER = 0.01


@stage(
    "autoregression",
    Trait.READS_FRAME_ORDER,
    directed=True,
    citation="Liégeois R, Li J, Kong R, Orban C, Van De Ville D, Ge T, Sabuncu MR, Yeo BTT (2019). "
    "Resting brain dynamics at different timescales capture distinct aspects of human behavior. "
    "Nature Communications 10, 2317.",
    prose="Directed connectivity was measured by the coefficients of a first-order vector "
    "autoregression of the z-scored time series, over pairs of consecutive valid frames. They were "
    "estimated by ridge regression, with a penalty of {penalty} per pair.",
)
class Autoregression(StaticEstimator):
    """The ridge coefficients that predict each frame from the previous one; directed.

    Entry (i, j) is the weight of region i in the prediction of region j, so the matrix is the
    transpose of A in x(t) = A x(t − 1) + e. It minimizes the mean over pairs of frames of ‖e‖²,
    plus `penalty` × ‖A‖².
    """

    penalty: float = parameter(
        "Weight of the L2 penalty, relative to a region's variance", default=1.0, at_least=1e-9
    )

    def _estimate_varying(self, run: Run, subject: Person) -> FloatArray:
        series = normalize_valid_frames(run.values, run.valid)
        starts = np.flatnonzero(run.valid[:-1] & run.valid[1:])
        if not len(starts):
            raise ValueError("autoregression needs two consecutive valid frames in every run")
        previous, current = series[starts], series[starts + 1]
        scatter = previous.T @ previous
        # The columns have unit norm, which is a variance of 1 / the number of valid frames.
        scatter.flat[:: len(scatter) + 1] += self.penalty * len(starts) / run.valid.sum()
        factor = cho_factor(scatter.T, overwrite_a=True, check_finite=False)
        coefficients: FloatArray = cho_solve(factor, previous.T @ current, check_finite=False)
        return coefficients

    def estimate_cost(self, shape: Shape) -> Cost:
        seconds = (2 * shape.frames + 6 * shape.regions) * shape.regions**2 * SECONDS_PER_FLOP
        static_seconds = super().estimate_cost(shape).prepare_seconds
        return Cost(prepare_seconds=static_seconds + shape.people * seconds)


@stage(
    "coherence",
    Trait.READS_FRAME_ORDER,
    Trait.READS_FREQUENCIES,
    Trait.MASKS_CONSTANT_REGIONS,
    bands=("low", "high"),
    citation="Sun FT, Miller LM, D'Esposito M (2004). Measuring interregional functional "
    "connectivity using coherence and partial coherence analyses of fMRI data. NeuroImage 21, "
    "647-658.",
    prose="Connectivity was measured by magnitude-squared coherence, averaged from {min_frequency} "
    "to {split_frequency} Hz and from there to {max_frequency} Hz. Spectra were estimated by "
    "Welch’s method, with half-overlapping Hann segments of up to {segment} that spanned no "
    "censored frame.",
)
class Coherence(StaticEstimator):
    """Magnitude-squared coherence by Welch's method, averaged in a low and a high band.

    The default bands are slow-5 and slow-4 (Zuo et al. 2010). The frequencies are the multiples of
    1 / `segment`, whatever the TR. A shorter block of valid frames is one zero-padded segment.
    """

    min_frequency: float = parameter("Start of the low band, in hertz", default=0.01, above=0)
    split_frequency: float = parameter("Start of the high band, in hertz", default=0.027, above=0)
    max_frequency: float = parameter("End of the high band, in hertz", default=0.073, above=0)
    segment: Duration = parameter(
        "Length of a segment; at most half of a run's valid frames are used",
        default="100s",
        at_least=4,
    )

    def _estimate_varying(self, run: Run, subject: Person) -> FloatArray:
        values = vars(self)
        tr = validate_bands(self.info.name, values, subject.tr)
        seconds = convert_to_seconds(self.segment, tr)
        segments = _list_segments(run.valid, convert_to_frames(self.segment, tr))
        series = normalize_valid_frames(run.values, run.valid)
        # The power of white noise: a Hann taper's mean square is 3/8.
        flat_power = 0.375 * sum(end - start for start, end in segments) / run.valid.sum()
        bands, region_count = find_band_bins(values, seconds), series.shape[1]
        all_bins = range(bands[0].start, bands[-1].stop)
        check_array_size(shape := (len(segments), 2 * len(all_bins), region_count))
        spectra = np.empty(shape)
        for (start, end), spectrum in zip(segments, spectra, strict=True):
            basis = _build_fourier_basis(end - start, all_bins, tr / seconds)
            np.dot(basis, series[start:end], out=spectrum)
        matrices = np.zeros((len(bands), region_count, region_count))
        for bins, matrix in zip(bands, matrices, strict=True):
            power = _average_coherence(spectra, bins.start - all_bins.start, len(bins), matrix)
            count_event("bands_without_signal", power < MIN_BAND_POWER * flat_power)
        return matrices

    def estimate_cost(self, shape: Shape) -> Cost:
        seconds = 25 * shape.regions * (shape.regions + shape.frames / 4) * SECONDS_PER_VALUE
        return Cost(prepare_seconds=shape.people * seconds)


def _list_segments(valid: BoolArray, length: int) -> list[tuple[int, int]]:
    """List the start and end of half-overlapping segments within each block of valid frames."""
    # The coherence of a single segment is 1 for any two series.
    max_length = max(2, min(length, int(valid.sum()) // 2))
    segments = []
    for start, end in find_contiguous_blocks(valid):
        size = min(max_length, end - start)
        starts = range(start, end - size + 1, size - size // 2) if size > 1 else ()
        segments += [(first, first + size) for first in starts]
    if len(segments) < 2:
        raise ValueError("coherence needs two segments of consecutive valid frames in every run")
    count_event("short_segments", sum(end - start < length for start, end in segments))
    return segments


@lru_cache(maxsize=256)
def _build_fourier_basis(length: int, bins: range, cycles_per_frame: float) -> FloatArray:
    """Build the matrix that centers, tapers and transforms a segment of `length` frames.

    Its rows give the real and the imaginary part at each of `bins` × `cycles_per_frame` in turn.
    """
    frames = np.arange(length)
    angles = 2 * np.pi * cycles_per_frame * np.outer(bins, frames)
    taper = np.sin(np.pi * frames / length) ** 2
    basis = np.stack([np.cos(angles), -np.sin(angles)], axis=1).reshape(-1, length) * taper
    centered: FloatArray = basis - basis.mean(axis=1, keepdims=True)
    return centered


@jit_compile
def _average_coherence(
    spectra: FloatArray, start: int, frequency_count: int, coherence: FloatArray
) -> float:
    """Write the mean of a band's frequencies to the zeroed `coherence`, and return its mean power.

    `spectra` has shape (n_segments, 2 × n_frequencies, n_regions). The band begins at `start`.
    """
    segment_count, _, region_count = spectra.shape
    left = np.empty((2 * segment_count, region_count))
    right = np.empty_like(left)
    product, total_power = np.empty_like(coherence), 0.0
    for real_row in range(2 * start, 2 * (start + frequency_count), 2):
        power = np.zeros(region_count)
        for segment in range(segment_count):
            power += spectra[segment, real_row] ** 2 + spectra[segment, real_row + 1] ** 2
        total_power += power.sum()
        scales = np.where(power > 0, 1 / np.sqrt(power), 0)
        # For z = x + iy, entries (i, j) and (j, i) of [x; y]ᵀ[x + y; y − x] are Re ± Im of z̄ᵢzⱼ.
        # So their mean square is its squared magnitude, at half the cost of a complex product.
        for segment in range(segment_count):
            for region in range(region_count):
                x = spectra[segment, real_row, region] * scales[region]
                y = spectra[segment, real_row + 1, region] * scales[region]
                left[2 * segment, region], right[2 * segment, region] = x, x + y
                left[2 * segment + 1, region], right[2 * segment + 1, region] = y, y - x
        np.dot(left.T, right, product)
        for row in range(region_count):
            for column in range(region_count):
                coherence[row, column] += product[row, column] ** 2
    weight = 0.5 / frequency_count
    for row in range(region_count):
        for column in range(row + 1):
            mean = weight * (coherence[row, column] + coherence[column, row])
            coherence[row, column] = coherence[column, row] = mean
    return float(total_power / (frequency_count * region_count))
