"""Confound regression, filtering and censoring of signals, with fMRIPrep's confounds.

The strategies are those of nilearn's `load_confounds_strategy`.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fcbench.cohorts.scans.runs import MIN_FRAME_COUNT, restore_censored_frames
from fcbench.cohorts.spec import DatasetSpec, Denoising
from fcbench.errors import InputError
from fcbench.readers.bids import needs_denoising, parse_entities
from fcbench.readers.confounds import (
    DISPLACEMENT,
    DVARS,
    GLOBAL_SIGNAL,
    MOTION_COLUMNS,
    TISSUE_COLUMNS,
    ConfoundsTable,
    find_confounds_file,
)
from fcbench.readers.scan import Scan
from fcbench_services.domain.arrays import BoolArray, FloatArray

# The limits of `scrubbing`: millimetres, standardized DVARS and frames.
SCRUBBING_FD_THRESHOLD, SCRUBBING_DVARS_THRESHOLD, MIN_SEGMENT_LENGTH = 0.5, 1.5, 5

_AROMA_DESCRIPTION = "smoothAROMAnonaggr"


def reject_shared_confounds(scans: Iterable[Scan]) -> None:
    """Reject a table that `confounds_files` matches for two runs."""
    sources: dict[Path, str] = {}
    for scan in (scan for scan in scans if isinstance(scan.confounds, Path)):
        if (first := sources.setdefault(scan.confounds, scan.source)) != scan.source:
            raise InputError(
                f"`confounds_files`: {scan.confounds} matches both {first} and {scan.source}. Use "
                "the same placeholders, such as {id} and {run}, in both paths."
            )


def denoise_scan(scan: Scan, spec: DatasetSpec) -> Scan:
    """Apply `spec.denoise` to a scan of frames × regions, and record its mean displacement."""
    is_preprocessed = spec.images and needs_denoising(Path(scan.source))
    strategy = spec.denoise.strategy or ("simple" if is_preprocessed else "none")
    options = spec.denoise.model_copy(update={"strategy": strategy})
    table = _read_table(scan, spec, is_required=options.needs_confounds)
    if table and DISPLACEMENT in table.columns:
        displacement = table.columns[DISPLACEMENT]
        scan = replace(scan, mean_displacement=displacement[np.isfinite(displacement)].mean())
    if not spec.is_denoised:
        return scan.add_note("Without `denoise`, the confounds files are not regressed out")
    if scan.run_starts:
        raise InputError(f"{scan.source}: `denoise` needs a file per run, and this has several.")
    if spec.denoise.strategy is None:  # The study does not show which default applies.
        scan = scan.add_note(f"Confound strategy: {strategy}")
    if table and table.lacks_csf and strategy not in ("none", "compcor"):
        scan = replace(scan, lacks_csf=True)
        scan = scan.add_note("The confounds lack CSF, so the only tissue regressor is white matter")
    scan = replace(scan, strategy=strategy, dropped_frame_count=spec.drop_frames)
    return _clean_scan(scan, table if options.needs_confounds else None, options)


def _read_table(scan: Scan, spec: DatasetSpec, is_required: bool) -> ConfoundsTable | None:
    if isinstance(scan.confounds, Path):
        return ConfoundsTable.from_file(scan.confounds)
    if scan.confounds is not None:
        return ConfoundsTable.from_data(f"the confounds of {scan.source}", scan.confounds)
    try:
        if spec.confounds_files is not None:
            raise InputError(
                f"{scan.source}: `confounds_files` has no table for it. Add one, or exclude the "
                "subject with `where`."
            )
        if isinstance(spec.data, Path) and (path := find_confounds_file(Path(scan.source))):
            return ConfoundsTable.from_file(path)
        raise InputError(
            f"{scan.source}: its confounds cannot be found. Give fMRIPrep's tables as "
            "`confounds_files`, or put each run's desc-confounds_timeseries.tsv in its directory."
        )
    except InputError:
        if is_required:
            raise
        return None  # The table would give only `motion`.


def _clean_scan(scan: Scan, table: ConfoundsTable | None, options: Denoising) -> Scan:
    """Filter and regress, so that dropped, censored and blank frames do not affect the others."""
    signals, is_inlier = restore_censored_frames(scan, scan.values)
    if len(signals) > len(scan.values):  # The outliers file has restored the deleted frames.
        scan = replace(scan, deleted_frame_count=0)
    confounds = np.empty((len(signals), 0))
    if table:
        if len(table.columns) != len(signals):
            raise InputError(
                f"{scan.source}: {len(signals)} frames, but {len(table.columns)} rows of confounds "
                f"in {table.source}. If frames were removed from one, remove them from the other."
            )
        confounds, is_retained = _build_regressors(scan, table, options)
        is_inlier = is_inlier & is_retained
    frames = slice(scan.dropped_frame_count, None)
    signals, confounds, is_inlier = signals[frames], confounds[frames], is_inlier[frames]
    valid = is_inlier & np.nan_to_num(signals).any(axis=1)
    if table and not np.isfinite(confounds[valid]).all():
        raise InputError(f"{table.source}: the confounds that `denoise` uses have missing values.")
    # Missing values remain, for `split_into_runs` to report.
    is_finite = np.isfinite(signals[valid]).all(axis=0)
    cleaned = np.where(is_finite, 0.0, signals)
    regressor_count = confounds.shape[1] + options.detrend
    passband_fraction = _compute_passband_fraction(scan, options)
    min_degrees_of_freedom = regressor_count + MIN_FRAME_COUNT
    if passband_fraction * len(valid) < min_degrees_of_freedom <= len(valid):
        raise InputError(
            f"{scan.source}: denoising would leave no signal. The filter leaves "
            f"{passband_fraction * len(valid):.0f} of {len(valid)} degrees of freedom (2 × "
            f"bandwidth × duration), the regressors take {regressor_count}, and {MIN_FRAME_COUNT} "
            "must remain. In `denoise`, widen the band, omit `low_pass`, or use fewer regressors."
        )
    if passband_fraction * valid.sum() < min_degrees_of_freedom:
        scan = scan.add_note("Too few valid frames remain to regress the confounds out")
        is_inlier[:] = False
    elif (is_varying := is_finite & (np.ptp(signals[valid], axis=0) > 0)).any():
        # Filter the confounds too, or the regression would reintroduce the removed frequencies.
        columns = np.hstack([signals[:, is_varying], confounds])
        filtered = _filter_columns(scan, columns, valid, options)
        signals, confounds = np.hsplit(filtered[valid], [is_varying.sum()])
        if options.detrend:  # The trend uses the original frame indices, which have gaps.
            confounds = np.column_stack([confounds, np.flatnonzero(valid)])
        residuals = _clean_signals(signals, confounds=confounds) if confounds.size else signals
        cleaned[np.ix_(valid, is_varying)] = residuals
    return replace(scan, values=cleaned, outlier_mask=~is_inlier)


def _compute_passband_fraction(scan: Scan, options: Denoising) -> float:
    """Compute the fraction of the degrees of freedom that the filter leaves: 2 × bandwidth × TR."""
    if not (options.high_pass or options.low_pass):
        return 1
    if scan.tr is None:
        raise InputError(f"{scan.source}: filtering needs the TR. Set `tr`.")
    nyquist = 0.5 / scan.tr
    if max(options.high_pass or 0, options.low_pass or 0) >= nyquist:
        raise InputError(
            f"`denoise`: at a TR of {scan.tr:g} s, `high_pass` and `low_pass` must be below "
            f"{nyquist:g} Hz."
        )
    return 2 * ((options.low_pass or nyquist) - (options.high_pass or 0)) * scan.tr


def _filter_columns(
    scan: Scan, columns: FloatArray, valid: BoolArray, options: Denoising
) -> FloatArray:
    if not (options.high_pass or options.low_pass):
        return columns
    # Interpolate the censored frames, so that the filter cannot spread their values.
    frames = np.arange(len(columns))
    interpolated = [np.interp(frames, frames[valid], column[valid]) for column in columns.T]
    try:
        band = options.model_dump(include={"high_pass", "low_pass"})
        return _clean_signals(np.column_stack(interpolated), t_r=scan.tr, **band)
    except ValueError as error:
        raise InputError(f"{scan.source}: {len(columns)} frames are too few to filter.") from error


def _clean_signals(signals: FloatArray, **arguments: Any) -> FloatArray:
    from nilearn.signal import clean  # Slow to import.

    return np.asarray(clean(signals, detrend=False, standardize=None, **arguments))


def _build_regressors(
    scan: Scan, table: ConfoundsTable, options: Denoising
) -> tuple[FloatArray, BoolArray]:
    """Return the regressors (frames × regressors) and the mask of the frames to retain."""
    is_steady = is_retained = table.steady_state_mask
    if options.strategy == "scrubbing":
        from scipy.ndimage import binary_opening  # Slow to import.

        limits = [options.fd_threshold or SCRUBBING_FD_THRESHOLD, SCRUBBING_DVARS_THRESHOLD]
        is_outlier = (table.select_columns([DISPLACEMENT, DVARS]) > limits).any(axis=1)
        is_retained = is_steady & binary_opening(~is_outlier, np.ones(MIN_SEGMENT_LENGTH))
    regressors = []
    if options.strategy != "none":
        columns = pd.concat(_select_strategy_columns(scan, table, options), axis=1)
        regressors.append(_center_columns(columns.sort_index(axis=1), is_retained))
    if options.global_signal:
        regressors.append(_center_columns(table.select_columns([GLOBAL_SIGNAL]), is_steady))
    if options.fd_threshold:
        displacement = table.select_columns([DISPLACEMENT]).to_numpy()[:, 0]
        is_retained = is_retained & ~(displacement > options.fd_threshold)
    return np.hstack([np.empty((len(is_steady), 0)), *regressors]), is_retained


def _center_columns(columns: pd.DataFrame, valid: BoolArray) -> FloatArray:
    """Subtract the mean of the `valid` frames. A derivative starts with its second value."""
    values = columns.to_numpy(float, copy=True)
    values[:1] = np.where(np.isnan(values[:1]), values[:2][-1:], values[:1])
    return np.asarray(values - pd.DataFrame(values)[valid].mean().to_numpy())


def _select_strategy_columns(
    scan: Scan, table: ConfoundsTable, options: Denoising
) -> list[pd.DataFrame]:
    strategy, cosines = options.strategy, table.select_cosines(scan.tr)
    is_aroma_cleaned = parse_entities(Path(scan.source)).get("desc") == _AROMA_DESCRIPTION
    if is_aroma_cleaned and strategy != "ica_aroma":
        raise InputError(
            f"{scan.source}: ICA-AROMA has cleaned this image, and `{strategy}` would reintroduce "
            "motion. Set `strategy: ica_aroma`, or specify the desc-preproc_bold images."
        )
    if strategy == "compcor":
        components = table.select_compcor(None if options.n_compcor == "all" else options.n_compcor)
        return [cosines, table.expand_columns(MOTION_COLUMNS), components]
    select_tissues = table.expand_columns if strategy == "scrubbing" else table.select_columns
    tissues = ["white_matter"] if table.lacks_csf else TISSUE_COLUMNS
    if strategy != "ica_aroma":
        return [cosines, table.expand_columns(MOTION_COLUMNS), select_tissues(tissues)]
    if is_aroma_cleaned:
        return [cosines, select_tissues(tissues)]
    if (components := table.select_prefix("aroma")).empty:
        raise InputError(
            f"{table.source}: the confounds have no aroma_motion columns, which fMRIPrep writes "
            "only with --use-aroma. Choose another `strategy`, such as `simple`."
        )
    return [cosines, select_tissues(tissues), components]
