"""Features of each region's own time series."""

import numpy as np
from numpy.typing import NDArray
from scipy.fft import rfft

from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.attributions import FeatureSources, Level
from fcbench_services.domain.costs import SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.frequencies import find_band_bins, validate_bands
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.windows import find_contiguous_blocks
from fcbench_services.features.method import FeatureMethod, Prepared, average_over_runs
from fcbench_services.kernels.jit import jit_compile
from fcbench_services.stage import Phase, parameter, stage

STATISTIC_COUNT = 3
# Regions whose standard deviations agree to this relative precision were standardized.
STANDARDIZED_TOLERANCE = 1e-3
# Less power than this in the top fifth of the spectrum, relative to the mean, shows a low-pass.
MIN_HIGH_FREQUENCY_POWER = 0.02
# Keeps the ratios finite for a region that is exactly linear.
TINY = np.finfo(np.float64).tiny


@stage(
    "regional-features",
    Trait.TRACES,
    Trait.READS_FRAME_ORDER,
    Trait.READS_FREQUENCIES,
    Trait.MASKS_CONSTANT_REGIONS,
    citation="Bryant AG et al. (2024). Extracting interpretable signatures of whole-brain dynamics "
    "through systematic comparison. PLOS Computational Biology. doi:10.1371/journal.pcbi.1012692",
    families=("static",),
    prose="The features were each region’s standard deviation, fractional amplitude of "
    "low-frequency fluctuations (fALFF, {min_frequency} to {max_frequency} Hz) and autocorrelation "
    "at a lag of one frame. No spectrum or lag spanned a censored frame.",
)
class RegionalFeatures(FeatureMethod[FloatArray]):
    """Each region's standard deviation, fALFF and autocorrelation at a lag of one frame.

    A row holds each statistic for all regions in turn. fALFF (Zou et al. 2008) is the band's
    fraction of the amplitude spectrum of the linearly detrended series. With censored frames, the
    power spectrum is the sum of those of the zero-padded blocks of valid frames.
    """

    takes = Kind.SERIES

    min_frequency: float = parameter(
        "Start of fALFF's band, in hertz", default=0.01, above=0, phase=Phase.PREPARE
    )
    max_frequency: float = parameter(
        "End of fALFF's band, in hertz", default=0.08, above=0, phase=Phase.PREPARE
    )

    def reduce(self, subject: Person) -> FloatArray:
        tr = validate_bands(self.info.name, vars(self), subject.tr)
        return average_over_runs(subject, lambda run: self._compute_statistics(run, tr)).ravel()

    def _compute_statistics(self, run: Run, tr: float) -> FloatArray:
        """Return statistics × regions, with NaN for a constant region."""
        blocks = find_contiguous_blocks(run.valid)
        if all(end - start < 2 for start, end in blocks):
            raise ValueError("regional-features needs two consecutive valid frames in every run")
        series = np.ascontiguousarray(run.values)
        std, autocorrelation, residuals = _compute_moments(series, np.flatnonzero(run.valid))
        power = np.zeros((len(series) // 2 + 1, series.shape[1]))
        for start, end in blocks:
            _accumulate_power(rfft(residuals[start:end], len(series), axis=0), power)
        [bins] = find_band_bins(vars(self), len(series) * tr)
        count_event("bands_without_signal", not bins)
        falff, high_power = _summarize_spectrum(power, bins.start, bins.stop)
        statistics, is_varying = np.array([std, falff, autocorrelation]), std > 0
        if is_varying.any() and high_power[is_varying].mean() < MIN_HIGH_FREQUENCY_POWER:
            count_event("low_pass_filtered_runs")
        if _is_standardized(std[is_varying]):
            count_event("standardized_runs")
            statistics[0] = 1  # Otherwise z-scoring would amplify rounding errors into features.
        return np.where(is_varying, statistics, np.nan)

    def get_feature_sources(self, subjects: Prepared[FloatArray]) -> FeatureSources:
        regions = np.arange(len(next(iter(subjects))) // STATISTIC_COUNT)
        return FeatureSources(Level.REGIONS, np.tile(regions, STATISTIC_COUNT))

    def estimate_cost(self, shape: Shape) -> Cost:
        seconds = 1e-4 + 6 * shape.frames * shape.regions * SECONDS_PER_VALUE
        features = STATISTIC_COUNT * shape.regions
        return Cost(prepare_seconds=shape.people * seconds, features=features)


def _is_standardized(std: FloatArray) -> bool:
    return len(std) > 2 and bool(np.ptp(std) <= STANDARDIZED_TOLERANCE * std.max())


@jit_compile
def _compute_moments(
    series: FloatArray, times: IntArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the standard deviation, autocorrelation and detrended values of the frames `times`.

    Pairs across a gap take the mean product of the others, so that censoring adds no bias.
    """
    count, region_count = len(times), series.shape[1]
    offsets = times - times.mean()
    means, slopes = np.zeros(region_count), np.zeros(region_count)
    squares, products = np.zeros(region_count), np.zeros(region_count)
    # Subtracting a sample first makes a constant region exactly zero.
    first = series[times[0]]
    for index in range(count):
        frame, weight = series[times[index]], offsets[index]
        for region in range(region_count):
            means[region] += frame[region] - first[region]
            slopes[region] += weight * (frame[region] - first[region])
    means, slopes = first + means / count, slopes / (offsets**2).sum()
    residuals, pair_count = np.zeros_like(series), 0
    for index in range(count):
        frame, residual, offset = series[times[index]], residuals[times[index]], offsets[index]
        for region in range(region_count):
            squares[region] += (frame[region] - means[region]) ** 2
            residual[region] = frame[region] - means[region] - offset * slopes[region]
        if index and times[index - 1] == times[index] - 1:
            previous, pair_count = series[times[index - 1]], pair_count + 1
            for region in range(region_count):
                deviation = frame[region] - means[region]
                products[region] += deviation * (previous[region] - means[region])
    return np.sqrt(squares / count), products / squares * ((count - 1) / pair_count), residuals


@jit_compile
def _accumulate_power(spectrum: NDArray[np.complex128], power: FloatArray) -> None:
    for frequency in range(len(power)):
        for region in range(power.shape[1]):
            value = spectrum[frequency, region]
            power[frequency, region] += value.real**2 + value.imag**2


@jit_compile
def _summarize_spectrum(power: FloatArray, start: int, stop: int) -> tuple[FloatArray, FloatArray]:
    """Return the amplitude fraction of bins `start:stop`, and the top fifth's relative power."""
    frequency_count, region_count = power.shape
    high_count = frequency_count // 5 + 1
    amplitudes, band_amplitudes = np.full(region_count, TINY), np.zeros(region_count)
    total_power, high_power = np.full(region_count, TINY), np.zeros(region_count)
    for frequency in range(1, frequency_count):
        in_band, is_high = start <= frequency < stop, frequency >= frequency_count - high_count
        for region in range(region_count):
            value = power[frequency, region]
            amplitudes[region] += np.sqrt(value)
            band_amplitudes[region] += in_band * np.sqrt(value)
            total_power[region] += value
            high_power[region] += is_high * value
    return band_amplitudes / amplitudes, high_power / total_power * (frequency_count / high_count)
