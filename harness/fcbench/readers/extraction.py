"""Extraction of region signals from 4-D images and `.dtseries.nii` files, cached by content."""

import hashlib
import io
import threading
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.cifti2.cifti2 import Cifti2Image
from nibabel.cifti2.cifti2_axes import BrainModelAxis, SeriesAxis
from nilearn.image import get_data, resample_img
from nilearn.maskers import NiftiMapsMasker
from scipy.linalg import lstsq

from fcbench.errors import InputError
from fcbench.formatting import format_shape
from fcbench.readers.bids import find_brain_mask, resolve_tr
from fcbench.readers.files import write_cache_file
from fcbench.readers.nifti import (
    get_cifti_axes,
    get_cifti_tr,
    is_probabilistic_atlas,
    map_dense_labels,
    open_image,
    read_atlas_image,
)
from fcbench.readers.scan import Scan, check_shape
from fcbench_services.domain.arrays import FloatArray, IntArray

_SECONDS_PER_UNIT = {"msec": 1e-3, "usec": 1e-6}
_FULL_IMAGE_LOCK = threading.Lock()
"""Allows one thread at a time to have all frames of an image in memory."""


class SignalExtractor:
    """Reads images as one signal per region of an atlas image."""

    def __init__(self, atlas: Path, cache_directory: Path) -> None:
        self._atlas = atlas
        self._codes = read_atlas_image(atlas).codes
        with open_image(atlas) as image:
            extraction_version = 3 if is_probabilistic_atlas(image) else 2
        self._cache_key_prefix = f"{extraction_version} {version('nilearn')} {_hash_file(atlas)}"
        self._cache_directory = cache_directory / "signals"

    def read(self, path: Path) -> Scan:
        """Read the signals before denoising, so that all strategies share one cache entry."""
        with open_image(path, "no signals could be extracted") as image:
            frame_count, header_tr = _read_header_timing(path, image)
            check_shape(str(path), frame_count, len(self._codes))
            mask = find_brain_mask(path)
            key = " ".join([self._cache_key_prefix, *map(_hash_file, filter(None, (path, mask)))])
            digest = hashlib.sha256(key.encode()).hexdigest()
            cache_path = self._cache_directory / f"{digest[:32]}.npy"
            try:
                signals = np.load(cache_path)
            except OSError, ValueError, EOFError:
                signals = self._extract_signals(path, image, mask)
                np.save(buffer := io.BytesIO(), signals)
                write_cache_file(cache_path, buffer.getvalue())
        tr, note = resolve_tr(path, header_tr)
        names = tuple(map(str, self._codes))
        return Scan(str(path), signals, names, layout="time-by-region", stored_tr=tr, tr_note=note)

    def _extract_signals(self, path: Path, image: Any, mask: Path | None) -> FloatArray:
        with open_image(self._atlas) as atlas:
            if isinstance(image, Cifti2Image) or isinstance(atlas, Cifti2Image):
                _, brain_models = get_cifti_axes(path, image, SeriesAxis, BrainModelAxis)
                labels = map_dense_labels(path, brain_models, self._atlas)
            elif is_probabilistic_atlas(atlas):
                labels = None
            else:
                labels = _resample_labels(atlas, image)
        if labels is None:
            return _fit_maps(image, self._atlas, mask)
        if mask:
            with open_image(mask) as mask_image:
                labels *= _resample_labels(mask_image, image) != 0
        if not labels.any():
            raise InputError(
                f"{path}: covers no region of {self._atlas}. Check that both are in the same space."
            )
        if isinstance(image, Cifti2Image):
            with _FULL_IMAGE_LOCK:  # CIFTI interleaves the frames, so they cannot be streamed.
                return _average_regions(iter(np.asarray(image.dataobj)), labels, self._codes)
        frames = (image.dataobj[..., index].ravel("F") for index in range(image.shape[3]))
        return _average_regions(frames, labels, self._codes)


def _average_regions(frames: Iterator[FloatArray], labels: IntArray, codes: IntArray) -> FloatArray:
    """Average each frame within each region. A region without coverage gets a NaN column."""
    voxels = np.flatnonzero(labels)
    regions = np.searchsorted(codes, labels[voxels])
    sums = [
        np.bincount(regions, np.nan_to_num(frame[voxels], posinf=0, neginf=0), len(codes))
        for frame in frames
    ]
    sizes = np.bincount(regions, minlength=len(codes))
    return np.array(sums) / np.where(sizes, sizes, np.nan)


def _fit_maps(image: Any, atlas: Path, mask: Path | None) -> FloatArray:
    """Fit the maps to each frame by least squares. A map without coverage gets a NaN column."""
    masker = NiftiMapsMasker(atlas, mask_img=mask, standardize=None, reports=False)
    with _FULL_IMAGE_LOCK:
        voxels = np.asarray(image.dataobj, np.float32)
        masker.fit(nibabel.Nifti1Image(voxels, image.affine))  # Resamples the maps and the mask.
        maps = np.nan_to_num(get_data(masker.maps_img_))
        in_maps = maps.any(axis=3) & (get_data(masker.mask_img_) != 0 if mask else True)
        voxels = np.nan_to_num(voxels[in_maps], copy=False, posinf=0, neginf=0)
        peaks, maps = np.abs(maps).max(axis=(0, 1, 2)), maps[in_maps]
        # Interpolation leaves rounding errors outside a map's support.
        is_covered = (np.abs(maps[np.ptp(voxels, axis=1) > 0]) > 1e-6 * peaks).any(axis=0)
        signals = np.full((voxels.shape[1], len(is_covered)), np.nan)
        if is_covered.any():
            signals[:, is_covered] = lstsq(maps[:, is_covered], voxels)[0].T
        return signals


def _resample_labels(label_image: Any, target_image: Any) -> IntArray:
    """Return the nearest label for each voxel of `target_image`, in Fortran order."""
    values = np.nan_to_num(np.asarray(label_image.dataobj)).reshape(label_image.shape[:3])
    integer_image = nibabel.Nifti1Image(np.ceil(values).astype(np.int32), label_image.affine)
    resampled = resample_img(
        integer_image, target_image.affine, target_image.shape[:3], interpolation="nearest"
    )
    return np.asarray(resampled.dataobj, np.int64).ravel("F")


def _read_header_timing(path: Path, image: Any) -> tuple[int, float]:
    """Return the frame count and the header's TR in seconds."""
    if isinstance(image, Cifti2Image):
        series_axis, _ = get_cifti_axes(path, image, SeriesAxis, BrainModelAxis)
        return series_axis.size, get_cifti_tr(series_axis)
    if image.ndim != 4:
        raise InputError(f"{path}: expected a 4-D image; got {format_shape(image.shape)}.")
    unit = _SECONDS_PER_UNIT.get(image.header.get_xyzt_units()[1], 1)
    return image.shape[3], round(float(image.header.get_zooms()[3]) * unit, 6)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
