"""NIfTI and CIFTI files: parcellated series and matrices, and atlas images."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
from nibabel.affines import apply_affine
from nibabel.cifti2.cifti2 import Cifti2Image
from nibabel.cifti2.cifti2_axes import BrainModelAxis, LabelAxis, ParcelsAxis, SeriesAxis
from scipy import ndimage

from fcbench.errors import InputError
from fcbench.formatting import format_shape
from fcbench.readers.bids import resolve_tr
from fcbench.readers.files import guard_reading
from fcbench.readers.region_tables import parse_xml_labels
from fcbench.readers.scan import Scan, check_shape
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.limits import MAX_ARRAY_BYTES

_MIN_HEMISPHERE_FRACTION = 0.15
_MIDLINE_MM = 3
"""Voxels within this distance of x = 0 belong to neither hemisphere."""

# The published Schaefer, Glasser and Gordon CIFTI files have a pixdim of 0, which CIFTI never uses.
nibabel.imageglobals.logger.addFilter(lambda record: "setting 0 dims" not in record.getMessage())


class AtlasImage(NamedTuple):
    codes: IntArray
    """The labels that occur, in ascending order. Probabilistic maps are numbered from 1."""
    names: dict[int, str]
    """The region names by code, if the image has a label table."""
    coordinates: FloatArray | None
    """Each region's centroid, or each map's peak, in millimeters. None for a surface atlas."""


@contextmanager
def open_image(path: Path, failure: str = "cannot be read as an image") -> Iterator[Any]:
    """Open an image lazily, and convert errors inside the block to `InputError`."""
    with guard_reading(path, failure=failure):
        image: Any = nibabel.load(path, mmap=False, keep_file_open=True)
        if math.prod(image.shape) * image.get_data_dtype().itemsize > MAX_ARRAY_BYTES:
            shape = format_shape(image.shape)
            raise InputError(f"{path}: {shape} exceeds the limit of {MAX_ARRAY_BYTES >> 30} GiB.")
        yield image


def read_parcellated(path: Path) -> Scan:
    """Read a `.ptseries.nii` or `.pconn.nii` file."""
    with open_image(path) as image:
        row_axis, parcels = get_cifti_axes(path, image, (SeriesAxis, ParcelsAxis), ParcelsAxis)
        check_shape(str(path), *image.shape)
        names = tuple(map(str, parcels.name))
        scan = Scan.from_array(str(path), np.asarray(image.dataobj), columns=names)
    if isinstance(row_axis, ParcelsAxis):
        return scan
    tr, note = resolve_tr(path, get_cifti_tr(row_axis))
    return replace(scan, layout="time-by-region", stored_tr=tr, tr_note=note)


def get_cifti_axes(path: Path, image: Any, row_type: Any, column_type: Any) -> tuple[Any, Any]:
    """Return the two axes of a CIFTI image, which must have these types."""
    if isinstance(image, Cifti2Image) and image.ndim == 2:
        row_axis, column_axis = map(image.header.get_axis, (0, 1))
        if isinstance(row_axis, row_type) and isinstance(column_axis, column_type):
            return row_axis, column_axis
    raise InputError(
        f"{path}: unexpected type of CIFTI file. Series are .ptseries.nii and matrices .pconn.nii. "
        "A .dtseries.nii and a .dlabel.nii atlas must be used together."
    )


def get_cifti_tr(series_axis: SeriesAxis) -> float:
    """Return the TR in seconds, or 0 if the axis has another unit."""
    return round(float(series_axis.step), 6) if series_axis.unit == "SECOND" else 0


def map_dense_labels(path: Path, brain_models: BrainModelAxis, atlas: Path) -> IntArray:
    """Return the atlas's code at each grayordinate of a scan, or 0 where the atlas has none.

    Either file may omit grayordinates, such as the medial wall.
    """
    labels, _, atlas_models = _read_dense_labels(atlas)
    surfaces = brain_models.nvertices.keys() & atlas_models.nvertices.keys()
    affines = [axis.affine for axis in (brain_models, atlas_models) if axis.affine is not None]
    if any(brain_models.nvertices[name] != atlas_models.nvertices[name] for name in surfaces) or (
        len(affines) == 2 and not np.allclose(affines[0], affines[1], atol=1e-3)
    ):
        raise InputError(
            f"{path}: its surfaces or voxels are not those of {atlas}. Use an atlas of the same "
            "density, such as fsLR 32k for 91k grayordinates."
        )
    codes = dict(zip(_list_grayordinates(atlas_models), labels.tolist(), strict=True))
    return np.array([codes.get(key, 0) for key in _list_grayordinates(brain_models)])


def _read_dense_labels(path: Path) -> tuple[IntArray, dict[int, str], BrainModelAxis]:
    """Read the first map of a `.dlabel.nii`: its codes, their names, and its grayordinates."""
    with open_image(path) as image:
        label_axis, brain_models = get_cifti_axes(path, image, LabelAxis, BrainModelAxis)
        names = {int(code): str(name) for code, (name, _) in label_axis.label[0].items()}
        return np.asarray(image.dataobj[0]).astype(np.int64), names, brain_models


def _list_grayordinates(axis: BrainModelAxis) -> list[tuple[Any, ...]]:
    """Identify each vertex by its surface and index, and each voxel by its position alone."""
    surfaces = np.where(axis.surface_mask, axis.name, "").tolist()
    return list(zip(surfaces, axis.vertex.tolist(), *axis.voxel.T.tolist(), strict=True))


def read_atlas_image(path: Path) -> AtlasImage:
    """Read a 3-D label image, a 4-D image with one map per region, or a `.dlabel.nii`."""
    with open_image(path) as image:
        if isinstance(image, Cifti2Image):
            labels, names, _ = _read_dense_labels(path)
            return AtlasImage(np.unique(labels[labels != 0]), names, None)
        locate_regions = _locate_peaks if is_probabilistic_atlas(image) else _compute_centroids
        codes, voxels = locate_regions(path, image)
        return AtlasImage(codes, _read_header_labels(image), apply_affine(image.affine, voxels))


def is_probabilistic_atlas(image: Any) -> bool:
    return math.prod(image.shape[3:]) > 1


def _compute_centroids(path: Path, image: Any) -> tuple[IntArray, FloatArray]:
    """Compute the centroids in voxels. If a bilateral region's is outside it, use its left part."""
    labels = np.nan_to_num(np.asarray(image.dataobj)).reshape(image.shape[:3])
    voxels = np.nonzero(labels)
    codes, regions, sizes = np.unique(labels[voxels], return_inverse=True, return_counts=True)
    if (codes % 1).any() or not len(codes):
        raise InputError(f"{path}: a 3-D atlas must contain integer labels, with 0 for background.")
    sums = np.column_stack([np.bincount(regions, axis) for axis in voxels])
    centroids, indices = sums / sizes[:, None], np.column_stack(voxels)
    x = apply_affine(image.affine, indices)[:, 0]
    is_left, is_right = x < -_MIDLINE_MM, x > _MIDLINE_MM
    smaller_side = np.minimum(np.bincount(regions, is_left), np.bincount(regions, is_right))
    is_bilateral = smaller_side >= _MIN_HEMISPHERE_FRACTION * sizes
    is_outside = labels[tuple(centroids.round().astype(int).T)] != codes
    for region in np.flatnonzero(is_bilateral & is_outside):
        centroids[region] = _locate_largest_component(indices[is_left & (regions == region)])
    return codes.astype(np.int64), centroids


def _locate_largest_component(indices: IntArray) -> FloatArray:
    """Compute the centroid of the largest connected component of these voxels."""
    offsets = tuple((indices - indices.min(axis=0)).T)
    mask = np.zeros(np.ptp(indices, axis=0) + 1, dtype=bool)
    mask[offsets] = True
    components = ndimage.label(mask)[0][offsets]
    return np.asarray(indices[components == np.bincount(components).argmax()].mean(axis=0))


def _locate_peaks(path: Path, image: Any) -> tuple[IntArray, FloatArray]:
    """Locate each map's peak. The centroid of a bilateral map would be in neither hemisphere."""
    peaks = []
    for index in range(image.shape[3]):
        weights = np.nan_to_num(np.asarray(image.dataobj[..., index]))
        if index == 0 and weights.max() > 1 and not (weights % 1).any():
            raise InputError(
                f"{path}: a 4-D atlas must contain one map per region, but these volumes contain "
                "integers, like label images. Save one as a 3-D image; if they are percentages, "
                "divide them by 100."
            )
        peaks.append(np.argwhere(weights == weights.max()).mean(axis=0))
    return np.arange(len(peaks)) + 1, np.array(peaks)


def _read_header_labels(image: Any) -> dict[int, str]:
    """Read the label table that Connectome Workbench stores in a NIfTI extension."""
    for extension in getattr(image.header, "extensions", ()):
        if b"<CaretExtension" in extension.content:
            return dict(parse_xml_labels(extension.content.rstrip(b"\0 ")))
    return {}
