"""`read_scan`, which selects the reader for a file of one subject's series or matrix."""

import re
from dataclasses import replace
from pathlib import Path

from fcbench.errors import InputError
from fcbench.readers.arrays import (
    ARRAY_SUFFIXES,
    extract_conn_matrices,
    extract_conn_series,
    is_conn_result,
    is_conn_series,
    is_numeric_matrix,
    read_variables,
    select_variable,
)
from fcbench.readers.bids import Timing, read_timing
from fcbench.readers.files import IMAGE_SUFFIXES, PARCELLATED_SUFFIXES
from fcbench.readers.scan import Layout, Scan
from fcbench.readers.text import read_netcc, read_text_scan

_DPABI_SIGNALS = "ROISignals"
_LAYOUT_BY_NAME: dict[str, Layout] = {
    rf"{_DPABI_SIGNALS}.*": "time-by-region",
    r".*_feature-.*_atlas-.*_timeseries\.tsv": "time-by-region",  # HALFpipe
    r".*_seg-.*_desc-denoise.*_timeseries\.tsv": "time-by-region",  # giga_connectome
    r".*_atlas-.*_desc-Mean.*_timeseries\.1D": "time-by-region",  # C-PAC
    r"dr_stage1_subject\d+\.txt": "time-by-region",  # FSL's dual regression
    r".*\.netts": "region-by-time",  # AFNI's 3dNetCorr
}


def read_scan(path: Path, variable: str | None = None, condition: str | None = None) -> Scan:
    """Read one subject's series or matrix.

    `variable` selects an array of a MATLAB or NumPy file, and `condition` one of CONN's conditions.
    """
    is_array_file = path.suffix.casefold() in ARRAY_SUFFIXES
    variables = read_variables(path) if is_array_file else {}
    if is_conn_series(variables) and variable in (None, "data"):
        return extract_conn_series(path, variables, condition)
    if condition is not None:
        raise InputError(f"{path}: `condition` applies to CONN's series only. Remove it.")
    if is_conn_result(variables) and variable in (None, "Z"):
        scan, *other_scans = extract_conn_matrices(path, variables)
        if other_scans:
            raise InputError(
                f"{path}: contains several subjects. Specify only this file, with `match: order`."
            )
        return scan
    if not is_array_file:
        return _read_single_array(path)
    candidates = [name for name, value in variables.items() if is_numeric_matrix(value)]
    if _DPABI_SIGNALS in candidates:
        candidates = [_DPABI_SIGNALS]
    name = select_variable(path, variables, variable, candidates)
    return Scan.from_array(str(path), variables[name], layout=_get_layout_by_name(name))


def _read_single_array(path: Path) -> Scan:
    name = path.name.casefold()
    if name.endswith(PARCELLATED_SUFFIXES):
        from fcbench.readers.nifti import read_parcellated

        return read_parcellated(path)
    if name.endswith(IMAGE_SUFFIXES):
        raise InputError(f"{path}: this is an image. Specify it under `images`, with an `atlas`.")
    if name.endswith(".netcc"):
        return read_netcc(path)
    timing = read_timing(path) if path.stem.endswith("_timeseries") else Timing()
    return replace(
        read_text_scan(path),
        layout=_get_layout_by_name(path.name),
        stored_tr=timing.tr,
        deleted_frame_count=timing.deleted_frame_count,
    )


def _get_layout_by_name(name: str) -> Layout | None:
    layouts = (layout for regex, layout in _LAYOUT_BY_NAME.items() if re.fullmatch(regex, name))
    return next(layouts, None)
