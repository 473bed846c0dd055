"""Duplicates and rescans of one subject, found from the scans alone. No target is read.

Each subject's scans become a fingerprint. Two subjects are paired if each is an outlier among the
other's similarities. docs/validation.md has the measured sensitivity.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import fft
from scipy.linalg import blas, lapack, pinvh
from scipy.special import ndtri

from fcbench.cohorts.array_store import compute_run_checksum
from fcbench.cohorts.participants.ids import compute_group_codes
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.layout import ConnectivityLayout, extract_upper_triangle
from fcbench_services.domain.people import Kind, Person, Run

type Directions = NDArray[np.int8]
type Float32Array = NDArray[np.float32]
type Evidence = Literal["identical", "strong", "weak"]

MIN_Z_SCORE = 5
MIN_RUNNER_UP_RATIO = 1.3
# Above about 400 subjects, this bound on the expected false pairs raises MIN_Z_SCORE.
FALSE_PAIRS_PER_COHORT = 0.025
# Pairs at a lower threshold count only if they cover far more subjects than chance would, and if
# many of those are not grouped otherwise. Without rescans, a site of ABIDE has at most 16% paired.
WEAK_FALSE_PAIRS_PER_SUBJECT = 0.1
MIN_PAIRED_FRACTION = 0.3
MIN_ADDED_FRACTION, MIN_ADDED_COUNT = 0.2, 12
# Without clipping, a few extreme edges pair subjects whose scans lack the same regions.
MAX_EDGE_Z_SCORE = 3
# A batch's mean is shrunk by this many subjects, so that a small batch keeps its fingerprints.
BATCH_PRIOR_COUNT = 5
# Below this, connectivity has too few edges to identify a duplicate that lacks most frames.
MIN_REGIONS_FOR_CUT_DUPLICATES = 32

# These bound time and memory.
MAX_REGIONS = 400
MAX_FINGERPRINT_VALUES = 50_000_000
MIN_REFERENCE_SIZE, MAX_REFERENCE_PAIRS = 256, 4_000_000

# The alignment in time of series with few regions.
LAG_FINGERPRINT_LENGTH = 256
MAX_LAG = 20
CANDIDATES_PER_RUN = 3
# A duplicate that keeps a fraction of the frames has a similarity near its square root.
MIN_CANDIDATE_SIMILARITY = 0.35
# The fraction of directions that agree, minus that of those that differ. It is 0.6 at r = 0.8.
MIN_AGREEMENT = 0.6
MIN_ALIGNMENT_Z_SCORE = 7

# The search for each fingerprint's nearest neighbors, in linear memory.
MAX_SEARCH_PRODUCTS = 10**11
MIN_SEARCH_LENGTH = 256
MAX_CANDIDATE_PAIRS = 200_000
MIN_CANDIDATES, MAX_CANDIDATES = 12, 64
BLOCK_SIZE = 512


class ScanPair(NamedTuple):
    first: int
    second: int
    evidence: Evidence


def find_repeated_scans(
    subjects: Sequence[Person], batches: Sequence[Hashable], groups: IntArray
) -> list[ScanPair]:
    """Find pairs of rows that contain one subject's scans, enough to connect all of them.

    Parameters
    ----------
    subjects
        Series or matrices of one kind, all with the same regions.
    batches
        Each subject's site or dataset. What a batch has in common does not count as similarity.
    groups
        Each subject's known group. A pair within one is returned only if it is identical.
    """
    fingerprints, rows, identical_pairs = _compute_fingerprints(subjects)
    _standardize_in_place(fingerprints, pd.factorize(pd.Series(batches))[0][rows])
    strong_pairs, weak_pairs = (rows[pairs] for pairs in _find_mutual_outliers(fingerprints))
    if subjects[0].kind is Kind.SERIES and subjects[0].n_regions < MIN_REGIONS_FOR_CUT_DUPLICATES:
        aligned_pairs = find_aligned_series([subjects[row] for row in rows])
        strong_pairs = np.concatenate([strong_pairs, rows[aligned_pairs]])
    strong_pairs = strong_pairs[np.not_equal(*groups[strong_pairs.T])]
    codes = compute_group_codes([[code] for code in groups], strong_pairs.tolist())
    added_pairs = weak_pairs[np.not_equal(*codes[weak_pairs.T])]
    evidence: dict[tuple[int, ...], Evidence] = {}
    adds_many = len(np.unique(added_pairs)) >= max(MIN_ADDED_FRACTION * len(rows), MIN_ADDED_COUNT)
    if adds_many and len(np.unique(weak_pairs)) >= MIN_PAIRED_FRACTION * len(rows):
        evidence |= dict.fromkeys(map(tuple, added_pairs.tolist()), "weak")
    evidence |= dict.fromkeys(map(tuple, strong_pairs.tolist()), "strong")
    evidence |= dict.fromkeys(identical_pairs, "identical")
    return sorted(ScanPair(first, second, level) for (first, second), level in evidence.items())


def _compute_fingerprints(
    subjects: Sequence[Person],
) -> tuple[Float32Array, IntArray, list[tuple[int, int]]]:
    """Return the fingerprints, their subjects' rows, and the pairs of rows with an identical run.

    A subject whose runs all occur in earlier rows gets no fingerprint.
    """
    kind, region_count = subjects[0].kind, subjects[0].n_regions
    directed = any(subject.directed for subject in subjects)
    max_region_count = math.isqrt((2 - directed) * MAX_FINGERPRINT_VALUES // len(subjects))
    sample_size = min(region_count, MAX_REGIONS, max_region_count)
    regions = np.arange(sample_size) * region_count // sample_size
    layout = ConnectivityLayout(sample_size, directed)
    fingerprints = np.empty((len(subjects), layout.edge_count), np.float32)
    rows: list[int] = []
    first_rows: dict[bytes, int] = {}
    identical_pairs = []
    for row, subject in enumerate(subjects):
        matrices, owners = [], set()
        for run in subject.runs:
            values = run.values if run.valid.all() else run.values[run.valid]
            matrices.append(_compute_correlations(values, kind, regions))
            if kind is Kind.SERIES:
                # These identify a series, without the cost of hashing all of its frames.
                key = matrices[-1].sum(axis=0).tobytes() + values[-1].tobytes()
            elif _can_match_by_chance(values):
                key = str(row).encode()
            else:
                key = compute_run_checksum(run)
            owners.add(first_rows.setdefault(key, row))
        identical_pairs += [(owner, row) for owner in owners - {row}]
        if row in owners:
            mean = np.add.reduce(matrices) / len(matrices)
            if kind is Kind.RAW_MATRIX:
                missing = [region for run in subject.runs for region in run.constant_regions]
                indices = tuple(np.flatnonzero(np.isin(regions, missing)).tolist())
                edges = layout.extract_edges(_flatten_spectrum(mean))
                fingerprints[len(rows)] = layout.mask_edges(edges, indices)
            else:
                fingerprints[len(rows)] = _approximate_logarithm(mean)
            rows.append(row)
    return fingerprints[: len(rows)], np.array(rows), identical_pairs


def _can_match_by_chance(matrix: FloatArray) -> bool:
    """Return whether `matrix` has at most three edges, and those are rounded."""
    return len(matrix) <= 3 and np.allclose(matrix, matrix.round(6), rtol=0, atol=1e-12)


def _compute_correlations(values: FloatArray, kind: Kind, regions: IntArray) -> Float32Array:
    if len(regions) < values.shape[1]:
        values = values.take(regions, axis=1)
        values = values if kind is Kind.SERIES else values[regions]
    if kind is not Kind.SERIES:
        return values.astype(np.float32)
    centered = values - values.mean(axis=0)
    norms = np.sqrt(np.einsum("ij,ij->j", centered, centered))
    centered *= 1 / np.where(norms > 0, norms, np.inf)
    scaled = centered.astype(np.float32)
    return scaled.T @ scaled


def _flatten_spectrum(matrix: Float32Array) -> FloatArray:
    """Rank a raw matrix's entries, take the logarithm of the singular values, and rank again.

    Ranks depend on neither the unit nor a few extreme counts. The logarithm shrinks the few
    dominant components, which vary between a subject's scans.
    """
    centered = _rank_entries(matrix)
    np.fill_diagonal(centered, 0)
    left, values, right = np.linalg.svd(centered)
    scale = max(np.median(values), 1e-3 * values[0]) or 1  # A sparse matrix can have a low rank.
    return _rank_entries(left * np.log1p(values / scale) @ right)


def _rank_entries(matrix: Float32Array | FloatArray) -> FloatArray:
    """Replace each entry by its centered quantile."""
    quantiles = pd.Series(matrix.ravel()).rank(pct=True).to_numpy().reshape(matrix.shape)
    return np.asarray(quantiles - quantiles.mean())


def _approximate_logarithm(correlations: Float32Array) -> Float32Array:
    """Return the edges of inv(C + I), with NaN for those of a constant region. C is overwritten.

    They are proportional to the edges of 2 (C - I) inv(C + I), the first Padé approximant of the
    matrix logarithm. That identifies subjects as well as the logarithm does, and is faster.
    """
    np.fill_diagonal(correlations, 0)
    is_constant = ~correlations.any(axis=0)
    np.fill_diagonal(correlations, 2)
    factor, status = lapack.spotrf(correlations.T, lower=True)
    if status:  # A thresholded matrix can be indefinite.
        inverse = pinvh(correlations)
    else:
        # At 100 regions, these two calls take half the time of LAPACK's potri.
        root = blas.strsm(1, factor, np.eye(len(factor), dtype=np.float32), lower=True)
        inverse = root.T @ root
    if is_constant.any():
        inverse[is_constant] = inverse[:, is_constant] = np.nan
    return extract_upper_triangle(inverse)


def _standardize_in_place(fingerprints: Float32Array, batches: IntArray) -> None:
    """Z-score the columns and scale the rows, so that inner products are correlations.

    A missing value becomes 0. Its row's squared norm is then the observed fraction, so that two
    rows with the same missing columns are no more similar by chance than any other two.
    """
    row_count, column_count = fingerprints.shape
    observed_counts = np.zeros(row_count)
    usable_count = 0
    batch_rows = [np.flatnonzero(batches == batch) for batch in np.unique(batches)]
    for start in range(0, column_count, BLOCK_SIZE):
        block = fingerprints[:, start : start + BLOCK_SIZE]
        is_observed = ~np.isnan(block)
        values = np.where(is_observed, block, 0)
        counts = np.maximum(is_observed.sum(axis=0, dtype=np.float32), 1)
        values -= values.sum(axis=0) / counts
        values *= is_observed
        for rows in batch_rows if len(batch_rows) > 1 else ():
            batch_values = values[rows]
            mean = batch_values.sum(axis=0) / (len(rows) + BATCH_PRIOR_COUNT)
            values[rows] = batch_values - mean * is_observed[rows]
        deviations = np.sqrt(np.einsum("ij,ij->j", values, values) / counts)
        is_usable = deviations > 1e-6
        values /= np.where(is_usable, deviations, np.inf)
        np.clip(values, -MAX_EDGE_Z_SCORE, MAX_EDGE_Z_SCORE, out=block)
        observed_counts += np.count_nonzero(is_observed & is_usable, axis=1)
        usable_count += int(is_usable.sum())
    for row, observed_count in zip(fingerprints, observed_counts, strict=True):
        if observed_count:
            is_observed = row != 0
            row -= is_observed * (row.sum() / np.float32(observed_count))
            row *= math.sqrt(observed_count / usable_count) / (np.linalg.norm(row) or 1)


def _find_mutual_outliers(fingerprints: Float32Array) -> tuple[IntArray, IntArray]:
    """Return the rows that are outliers among each other's neighbors, at both thresholds.

    Each result is pairs × 2, with the lower row first.
    """
    row_count = len(fingerprints)
    if row_count < 4:
        return np.empty((0, 2), np.int64), np.empty((0, 2), np.int64)
    rows, neighbors, similarities = find_neighbors(fingerprints)
    centers, scales = _estimate_background(fingerprints)
    z_scores = (_gaussianize(similarities) - centers[rows]) / scales[rows]
    # A larger cluster may be a class or a site.
    max_rescans = max(row_count // 4 - 1, 1)
    bounds = rows.searchsorted(np.arange(row_count + 1))

    def find_pairs(threshold: float) -> IntArray:
        outliers: set[tuple[int, int]] = set()
        for row in np.unique(rows[z_scores > threshold]).tolist():
            span = slice(bounds[row], bounds[row + 1])
            count = _count_outliers(z_scores[span][: max_rescans + 1], threshold)
            outliers.update((row, neighbor) for neighbor in neighbors[span][:count].tolist())
        pairs = [pair for pair in outliers if pair[0] < pair[1] and pair[::-1] in outliers]
        return np.array(pairs, np.int64).reshape(-1, 2)

    return (
        find_pairs(max(MIN_Z_SCORE, -ndtri(FALSE_PAIRS_PER_COHORT / math.comb(row_count, 2)))),
        find_pairs(-ndtri(WEAK_FALSE_PAIRS_PER_SUBJECT / row_count)),
    )


def _count_outliers(z_scores: Float32Array, threshold: float) -> int:
    """Count the descending `z_scores` that exceed `threshold` and precede a gap to a runner-up.

    The gap may follow a rescan that is slightly below `threshold`.
    """
    current, following = z_scores[:-1], z_scores[1:]
    is_gap = current > MIN_RUNNER_UP_RATIO * following
    is_gap &= current > threshold / MIN_RUNNER_UP_RATIO
    last_gap = np.flatnonzero(is_gap).max(initial=-1)
    return int(np.count_nonzero(current[: last_gap + 1] > threshold))


def _estimate_background(fingerprints: Float32Array) -> tuple[Float32Array, Float32Array]:
    """Return the median and the scaled MAD of each row's similarities to other rows."""
    row_count, column_count = fingerprints.shape
    size = min(max(MAX_REFERENCE_PAIRS // row_count, MIN_REFERENCE_SIZE), row_count)
    reference = np.arange(size) * row_count // size
    similarities = fingerprints @ (fingerprints[reference] if size < row_count else fingerprints).T
    # Each row omits one column: itself if it is in the reference, or else the last.
    similarities[reference, np.arange(size)] = similarities[reference, -1]
    values = _gaussianize(similarities[:, :-1])
    centers = np.median(values, axis=1)
    scales = 1.4826 * np.median(np.abs(values - centers[:, None]), axis=1)
    # The MAD of few values can be far too small. Independent columns would give the last bound.
    min_scale = max(float(np.median(scales)), 1 / math.sqrt(max(column_count - 3, 1)))
    return centers, np.maximum(scales, min_scale)


def _gaussianize(correlations: Float32Array) -> Float32Array:
    """Transform correlations so that their null distribution has Gaussian tails.

    Small values barely change. Without this, a duplicate of few edges could not be an outlier.
    """
    squares = np.minimum(correlations**2, np.float32(1 - 1e-5))
    return np.asarray(np.copysign(np.sqrt(-np.log1p(-squares)), correlations))


def find_aligned_series(subjects: Sequence[Person]) -> IntArray:
    """Return pairs × 2 of rows, the lower first, whose runs rise and fall together."""
    runs = [run for subject in subjects for run in subject.runs]
    owners = np.repeat(np.arange(len(subjects)), [len(subject.runs) for subject in subjects])
    fingerprints = np.array(list(map(_compute_lag_fingerprint, runs)))
    indices, neighbors, similarities = find_neighbors(fingerprints)
    ranks = np.arange(len(indices)) - indices.searchsorted(indices)
    is_candidate = (ranks < CANDIDATES_PER_RUN) & (similarities > MIN_CANDIDATE_SIMILARITY)
    candidates = np.unique(np.sort(np.c_[indices, neighbors][is_candidate]), axis=0)
    is_duplicate = [_is_duplicate(runs[first], runs[second]) for first, second in candidates]
    return np.asarray(owners[candidates[np.array(is_duplicate, bool)]])


def compute_directions(run: Run) -> Directions:
    """Return the sign of each region's change to the next frame, or 0 if either is censored.

    Neither rescaling nor rounding reverses a direction, and a drift or a spike has little weight.
    """
    values = run.values
    later, earlier = values[1:], values[:-1]
    directions = (later > earlier).view(np.int8) - (later < earlier).view(np.int8)
    directions[~(run.valid[1:] & run.valid[:-1])] = 0
    return directions


def _compute_lag_fingerprint(run: Run) -> Float32Array:
    """Return how far each region leads each other one at several lags, as a unit vector.

    This is mostly sampling noise, which a duplicate shares and a class or a site does not.
    """
    directions = compute_directions(run).astype(np.float32)
    edge_count = math.comb(directions.shape[1], 2)
    lags = range(1, min(math.ceil(LAG_FINGERPRINT_LENGTH / edge_count), MAX_LAG) + 1)
    products = np.array([directions[:-lag].T @ directions[lag:] for lag in lags])
    leads = extract_upper_triangle(products - products.mT).ravel()
    return np.asarray(leads / (np.linalg.norm(leads) or 1), np.float32)


def _is_duplicate(first_run: Run, second_run: Run) -> bool:
    """Return whether the first run, or a half of it, aligns with the second at some shift.

    The other shifts give the null distribution for signals as smooth and short as these. A deleted
    frame changes the shift in one half only.
    """
    first, second = compute_directions(first_run), compute_directions(second_run)
    size = fft.next_fast_len(len(first) + len(second), real=True)
    is_early = np.arange(len(first))[:, None] < len(first) // 2

    def transform(directions: Directions) -> NDArray[np.complex64]:
        signals = np.array([directions.T, np.abs(directions.T)], np.float32)
        return np.asarray(fft.rfft(signals, size))

    spectrum = transform(second).conj()
    early, late = (
        fft.irfft((transform(first * mask) * spectrum).sum(axis=1), size).round()
        for mask in (is_early, ~is_early)
    )
    return any(_has_peak(*counts) for counts in (early + late, early, late))


def _has_peak(surplus: Float32Array, compared: Float32Array) -> bool:
    """Test each shift's `surplus` of agreeing directions, out of those `compared`."""
    is_overlapping = compared >= max(float(compared.max()) / 4, 1)
    if not is_overlapping.any():
        return False
    surplus, compared = surplus[is_overlapping], compared[is_overlapping]
    z_scores = surplus / np.sqrt(compared)
    best = z_scores.argmax()
    min_z_score = MIN_ALIGNMENT_Z_SCORE * max(1, 1.4826 * float(np.median(np.abs(z_scores))))
    return bool(surplus[best] >= MIN_AGREEMENT * compared[best] and z_scores[best] >= min_z_score)


def find_neighbors(fingerprints: Float32Array) -> tuple[IntArray, IntArray, Float32Array]:
    """Return rows, neighbors and similarities, sorted by row and then by descending similarity.

    In a large cohort, a sample of the columns selects the candidates, and all columns rank them.
    """
    row_count, column_count = fingerprints.shape
    search_length = max(MAX_SEARCH_PRODUCTS // max(math.comb(row_count, 2), 1), MIN_SEARCH_LENGTH)
    stride = math.ceil(column_count / search_length)
    sample = np.ascontiguousarray(fingerprints[:, ::stride])
    candidate_count = min(max(MAX_CANDIDATE_PAIRS // row_count, MIN_CANDIDATES), MAX_CANDIDATES)
    rows, neighbors, similarities = [], [], []
    for row, candidates, values in _iterate_candidates(sample, candidate_count):
        rows.append(np.full(len(candidates), row))
        neighbors.append(candidates)
        similarities.append(values if stride == 1 else fingerprints[candidates] @ fingerprints[row])
    first, second = np.concatenate(rows + neighbors), np.concatenate(neighbors + rows)
    both_ways = np.concatenate(similarities * 2)
    order = np.lexsort((-both_ways, first))
    return first[order], second[order], both_ways[order]


def _iterate_candidates(
    fingerprints: Float32Array, count: int
) -> Iterator[tuple[int, IntArray, Float32Array]]:
    """Yield each row with its `count` most similar earlier rows, so that a pair is scored once."""
    for start in range(0, len(fingerprints), BLOCK_SIZE):
        stop = start + BLOCK_SIZE
        for row, products in enumerate(fingerprints[start:stop] @ fingerprints[:stop].T, start):
            earlier = products[:row]
            indices = (
                np.arange(row) if row <= count else earlier.argpartition(-count)[-count:].copy()
            )
            yield row, indices, earlier[indices]
