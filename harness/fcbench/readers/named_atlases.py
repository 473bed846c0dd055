"""Named atlases. nilearn downloads each once, and the cache stores it as an image and a table."""

import gzip
import logging
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fcbench.errors import InputError
from fcbench.readers.files import write_cache_file

AAL116 = "aal116"


def _list_sizes(
    template: str, function: str, parameter: str, sizes: Iterable[int], **arguments: Any
) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return the entries of `ATLAS_NAMES` for an atlas whose size `parameter` selects."""
    return {template.format(size): (function, {parameter: size, **arguments}) for size in sizes}


_SCHAEFER = "fetch_atlas_schaefer_2018", "n_rois", range(100, 1001, 100)
_CRADDOCK = "fetch_atlas_craddock_2012", {"homogeneity": "temporal", "grp_mean": False}
_BASC_SIZES = 7, 12, 20, 36, 64, 122, 197, 325, 444
_DIFUMO_SIZES = 64, 128, 256, 512, 1024
_HARVARD_OXFORD = "fetch_atlas_harvard_oxford"

ATLAS_NAMES: dict[str, tuple[str, dict[str, Any]]] = {
    AAL116: ("fetch_atlas_aal", {"version": "SPM12"}),
    "aal3": ("fetch_atlas_aal", {"version": "3v2"}),
    **_list_sizes("schaefer{}", *_SCHAEFER, yeo_networks=7, resolution_mm=2),
    **_list_sizes("schaefer{}-17", *_SCHAEFER, yeo_networks=17, resolution_mm=2),
    "harvard-oxford": (_HARVARD_OXFORD, {"atlas_name": "cort-maxprob-thr25-2mm"}),
    "harvard-oxford-lateral": (_HARVARD_OXFORD, {"atlas_name": "cortl-maxprob-thr25-2mm"}),
    "harvard-oxford-subcortical": (_HARVARD_OXFORD, {"atlas_name": "sub-maxprob-thr25-2mm"}),
    **{f"craddock{size}": _CRADDOCK for size in (50, *range(100, 901, 100))},
    **_list_sizes("basc{}", "fetch_atlas_basc_multiscale_2015", "resolution", _BASC_SIZES),
    **_list_sizes("yeo{}", "fetch_atlas_yeo_2011", "n_networks", (7, 17)),
    "destrieux": ("fetch_atlas_destrieux_2009", {}),
    "juelich": ("fetch_atlas_juelich", {"atlas_name": "maxprob-thr25-2mm"}),
    "pauli": ("fetch_atlas_pauli_2017", {"atlas_type": "deterministic"}),
    "talairach-gyrus": ("fetch_atlas_talairach", {"level_name": "gyrus"}),
    "talairach-ba": ("fetch_atlas_talairach", {"level_name": "ba"}),
    **_list_sizes("difumo{}", "fetch_atlas_difumo", "dimension", _DIFUMO_SIZES, resolution_mm=3),
    **_list_sizes("smith{}", "fetch_atlas_smith_2009", "dimension", (10, 20, 70)),
    "msdl": ("fetch_atlas_msdl", {}),
    "allen28": ("fetch_atlas_allen_2011", {}),
    "power264": ("fetch_coords_power_2011", {}),
    "dosenbach160": ("fetch_coords_dosenbach_2010", {"ordered_regions": False}),
    "seitzman300": ("fetch_coords_seitzman_2018", {"ordered_regions": False}),
}
"""The function of `nilearn.datasets` and its arguments, by atlas name."""

NON_REGION_LABELS = {
    "harvard-oxford-subcortical": r".* (Cerebral White Matter|Cerebral Cortex|Lateral Ventric).*",
    "juelich": r"WM .*",
}
"""Patterns of the labels that are not grey matter, and are omitted by default."""

_SPHERE_RADIUS_MM = 5
_MNI_CORNER_MM, _MNI_SHAPE, _VOXEL_MM = (-90, -126, -72), (91, 109, 91), 2

logger = logging.getLogger(__name__)


def find_atlas_name(text: str) -> str | None:
    """Return the atlas name that `text` denotes, such as `schaefer400` for `Schaefer_400`."""
    key = _normalize_atlas_name(text)
    return next((name for name in ATLAS_NAMES if _normalize_atlas_name(name) == key), None)


def _normalize_atlas_name(text: str) -> str:
    return re.sub("[-_ ]", "", text.casefold())


def fetch_atlas(name: str, cache_directory: Path) -> tuple[Path, Path]:
    """Return the paths of an atlas's image and region table, downloading them if necessary."""
    directory = cache_directory / "atlases"
    image, table = directory / f"{name}.nii.gz", directory / f"{name}.tsv"
    if not (image.is_file() and table.is_file()):
        try:
            with warnings.catch_warnings(action="ignore"):
                content, regions = _fetch_from_nilearn(name, directory / "nilearn")
        except Exception as error:  # Includes parse errors, if a proxy returned an HTML page.
            raise InputError(
                f"`atlas`: cannot download {name} ({_describe_root_cause(error)}). Check the "
                "connection, and run again. If this computer is offline, run `fcbench check` on "
                f"one that is not, and copy {image.name} and {table.name} from its cache to "
                f"{directory}."
            ) from error
        write_cache_file(image, content)
        write_cache_file(table, regions.to_csv(sep="\t", index=False).encode())
    return image, table


def _describe_root_cause(error: BaseException) -> str:
    """Describe the innermost exception of a chain, which has the most readable message."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or " ".join(str(error).split())


def _fetch_from_nilearn(name: str, directory: Path) -> tuple[bytes, pd.DataFrame]:
    from nilearn import datasets

    function, arguments = ATLAS_NAMES[name]
    fetch = getattr(datasets, function)
    if function.startswith("fetch_coords"):  # These are bundled with nilearn.
        return _build_sphere_atlas(fetch(**arguments))
    logger.warning("Fetching the atlas %s into %s.", name, directory.parent)
    atlas = fetch(**arguments, data_dir=directory, verbose=0)
    if name.startswith("craddock"):
        return _select_parcellation(atlas.maps, int(re.sub(r"\D", "", name)))
    if "lut" in atlas:
        lut = atlas.lut[atlas.lut["index"] != 0]
        table = pd.DataFrame({"code": lut["index"], "name": lut["name"]})
        return _compress_image(atlas.maps), table
    return _convert_map_atlas(atlas)


def _convert_map_atlas(atlas: Any) -> tuple[bytes, pd.DataFrame]:
    import nibabel

    maps = atlas.get("rsn28", atlas.maps)
    codes = np.arange(nibabel.load(maps).shape[3]) + 1  # type: ignore[attr-defined]
    labels = atlas.get("labels", codes)
    if isinstance(labels, pd.DataFrame):  # DiFuMo's
        networks = labels["yeo_networks7"].replace("No network found", "")
        columns = {"name": labels["difumo_names"], "network": networks}
    elif "region_coords" in atlas:
        columns = {"name": labels, "network": atlas.networks}
    else:
        columns = {"name": labels}
    return _compress_image(maps), pd.DataFrame({"code": codes, **columns})


def _select_parcellation(path: str, region_count: int) -> tuple[bytes, pd.DataFrame]:
    """Select the volume of Craddock's 4-D image whose size is closest to `region_count`."""
    from nilearn.image import get_data, iter_img

    def list_codes(image: Any) -> Any:
        return np.setdiff1d(get_data(image), 0).astype(int)

    image = min(iter_img(path), key=lambda volume: abs(len(list_codes(volume)) - region_count))
    codes = list_codes(image)
    return _compress_image(image), pd.DataFrame({"code": codes, "name": codes})


def _build_sphere_atlas(atlas: Any) -> tuple[bytes, pd.DataFrame]:
    """Build a label image of spheres. Where they overlap, the nearest center takes the voxel."""
    import nibabel
    from scipy.spatial import KDTree

    centers = atlas.rois[["x", "y", "z"]]
    codes = np.arange(len(centers)) + 1
    affine = nibabel.affines.from_matvec(_VOXEL_MM * np.eye(3), _MNI_CORNER_MM)
    voxels = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(_MNI_SHAPE), 0, -1))
    radii = np.broadcast_to(atlas.get("radius", _SPHERE_RADIUS_MM), len(codes))
    distances, indices = KDTree(centers).query(voxels, distance_upper_bound=radii.max() + 1)
    labels = np.where(distances <= radii.take(indices, mode="clip"), indices + 1, 0)
    image = nibabel.Nifti1Image(labels.astype(np.int16), affine)
    table = centers.assign(code=codes, name=atlas.get("labels", codes))
    return _compress_image(image), table.assign(network=atlas.get("networks", ""))


def _compress_image(image: Any) -> bytes:
    """Return the `.nii.gz` content of an image or of the file at a path."""
    content = Path(image).read_bytes() if isinstance(image, str | Path) else image.to_bytes()
    return content if str(image).endswith(".gz") else gzip.compress(content, 1, mtime=0)
