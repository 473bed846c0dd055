"""Reading subjects for a model.

A study infers a dataset's format from all of its files and rows. Here, the format of each file and
cell follows from its content and the training set, so no subject's input depends on the others.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from fcbench.cohorts.cohort import Cohort, Finding, Quality, ScanSet
from fcbench.cohorts.loading import DatasetParser, join_atlases, load_atlases
from fcbench.cohorts.participants.selection import ID_COLUMN, Participants, select_participants
from fcbench.cohorts.scans.alignment import Alignment, normalize_region_name
from fcbench.cohorts.scans.atlas import load_atlas
from fcbench.cohorts.scans.layout import infer_layout, infer_layout_from_labels
from fcbench.cohorts.scans.loading import LoadedScans, RunKey, StoredScan, load_scans
from fcbench.cohorts.scans.runs import align_matrix, detect_scale, infer_cohort_scale, is_asymmetric
from fcbench.cohorts.screening.checks import drop_counters
from fcbench.cohorts.screening.quality import check_quality
from fcbench.cohorts.spec import DatasetSpec
from fcbench.errors import InputError
from fcbench.formatting import format_truncated_list
from fcbench.models.schema import (
    BOUNDED,
    UNBOUNDED,
    AtlasSchema,
    Preprocessing,
    Schema,
    has_default_names,
    match_atlases,
    select_atlases,
)
from fcbench.readers.scan import Layout, Scan, to_numeric_array
from fcbench.readers.tables import get_column
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.people import Person

type Subjects = Cohort[Any] | pd.DataFrame | Sequence[Any] | np.ndarray[Any, Any]
SCAN_COLUMN = re.compile(r"(series|matrices)(?:_(.+))?")
"""With several atlases, the column name ends in the atlas name."""
CONFOUNDS_FILES_COLUMN = "confounds_files"
RESERVED_COLUMNS = ("id", "site", "group", "tr", CONFOUNDS_FILES_COLUMN)
"""Every other column of a table of subjects is a confound."""


def build_cohort(
    subjects: Subjects,
    preprocessing: Mapping[str, Preprocessing],
    key: str = "series",
    parsers: Mapping[str, DatasetParser] | None = None,
) -> Cohort[Any]:
    """Read all `subjects`, in order, on the atlases of `preprocessing`.

    Arrays are read as the dataset key `key`, which is `series` or `matrices`.
    """
    if isinstance(subjects, Cohort):
        return select_atlases(subjects, preprocessing)
    table = _to_table(subjects, key)
    matches = [match for name in table if (match := SCAN_COLUMN.fullmatch(str(name)))]
    if baselines := {f"baseline_{m[0]}": m[0] for m in matches if f"baseline_{m[0]}" in table}:
        baseline = table.drop(columns=list(baselines.values())).rename(columns=baselines)
        tables = baseline, table.drop(columns=list(baselines))
        return _join_sessions(*(build_cohort(t, preprocessing, key, parsers) for t in tables))
    # Next to a column `series`, one such as `series_number` is a confound.
    matches = [match for match in matches if not match[2]] or matches
    columns = {(match[2] or "").casefold(): match for match in matches}
    if not matches or len(columns) < len(matches) or table.empty:
        raise InputError(
            "expected a row per subject, with the scan in the column `series` or `matrices`; "
            f"got {len(table)} rows with the columns {format_truncated_list(table.columns)}."
        )
    datasets = {}
    try:
        trs = table.reindex(columns=["tr"])["tr"].to_numpy(float, na_value=np.nan)
        for atlas, provided in match_atlases(preprocessing, columns).items():
            by_position = preprocessing[atlas].model_copy(update={"atlas": None, "regions": ()})
            column, key = columns[provided].group(0, 1)
            dataset = _build_dataset_spec(table, column, key)
            if by_position.denoise and key == "series":
                dataset = _add_denoising_inputs(dataset, table, trs)
            datasets[atlas], _ = by_position.apply_to(dataset)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"expected a table of numbers for each subject's scan; {error}") from None
    cohort = load_atlases(datasets, labelled=False, parsers=parsers)
    reject_exclusions(cohort)
    confounds = table.drop(columns=[*(m[0] for m in matches), *RESERVED_COLUMNS], errors="ignore")
    trs = np.where(trs > 0, trs, np.nan)
    measures = cohort.quality.measures
    measures = measures.assign(**{name: trs for name in measures if name.startswith("TR")})
    cohort = replace(cohort, confounds=confounds.reset_index(drop=True), quality=Quality(measures))
    return cohort.map_subjects(
        lambda row, subject: replace(subject, tr=trs[row] if trs[row] > 0 else None)
    )


def _join_sessions(baseline: Cohort[Any], follow_up: Cohort[Any]) -> Cohort[Any]:
    """Return the cohort of the changes from `baseline` to `follow_up`, row by row."""
    scans = {}
    for name, later in follow_up.scans.items():
        if (earlier := baseline.scans[name]).regions.names != later.regions.names:
            raise InputError("the baseline and the follow-up scans must have the same regions.")
        pairs = zip(earlier.subjects, later.subjects, strict=True)
        scans[name] = replace(later, subjects=tuple(map(Person.from_sessions, pairs)))
    cohort = replace(follow_up, scans=scans, session=("baseline", "follow-up"))
    if "" in scans:
        return check_quality(cohort)
    return join_atlases({name: check_quality(cohort.select_atlas(name)) for name in scans})


def infer_raw_preprocessing(subjects: Subjects) -> Preprocessing:
    """Return the keys that take arrays as they are. They are directed if any is asymmetric."""
    if isinstance(subjects, Cohort):
        return Preprocessing()
    cells = _to_table(subjects, "matrices").filter(regex="^matrices").to_numpy().ravel()
    arrays = (values for values in map(to_numeric_array, cells) if values is not None)
    directed = any(values.ndim == 2 and is_asymmetric(values) for values in arrays)
    return Preprocessing(is_raw=True, directed=directed)


def _build_dataset_spec(table: pd.DataFrame, column: str, key: str) -> DatasetSpec:
    # A data frame keeps its regions' names. MLflow's server gives arrays of arrays.
    scans = [s if isinstance(s, pd.DataFrame) else np.array(list(s), float) for s in table[column]]
    return DatasetSpec.model_validate(
        {"name": "in memory", key: scans, "layout": "time-by-region"}
        | {f"{name}s": table[name].fillna("") for name in ("site", "group") if name in table}
    )


def _add_denoising_inputs(spec: DatasetSpec, table: pd.DataFrame, trs: FloatArray) -> DatasetSpec:
    """Give each series its TR, and its confounds table if `table` has them."""
    series = [
        replace(Scan.from_array(f"subject {number}", values), tr=tr if tr > 0 else None)
        for number, (values, tr) in enumerate(zip(spec.series, trs, strict=True), 1)
    ]
    tables = list(table[CONFOUNDS_FILES_COLUMN]) if CONFOUNDS_FILES_COLUMN in table else None
    return spec.model_copy(update={"series": series, CONFOUNDS_FILES_COLUMN: tables})


def reject_exclusions(cohort: Cohort[Any], previous_count: int = 0) -> None:
    """Raise `InputError` for new exclusions, since results are matched to subjects by position."""
    if excluded := cohort.excluded[previous_count:]:
        raise InputError(
            format_truncated_list((f"subject {e.id}: {e.reason}" for e in excluded), 3) + "."
        )


def _to_table(scans: Any, key: str) -> pd.DataFrame:
    if isinstance(scans, pd.DataFrame):
        return scans
    is_one_scan = isinstance(scans, np.ndarray) and scans.ndim == 2
    return pd.DataFrame({key: pd.Series([scans] if is_one_scan else list(scans), dtype=object)})


def build_parsers(schema: Schema) -> dict[str, PredictionParser]:
    return {name: PredictionParser(schema, atlas) for name, atlas in schema.atlases.items()}


def record_file_format(atlas: AtlasSchema, dataset: DatasetSpec, scans: ScanSet) -> None:
    """Record in `atlas` how the files of the training `dataset` were read."""
    if isinstance(dataset.series, Path):
        atlas.layout = cast(Layout, scans.layout)
    if dataset.values and not dataset.is_raw:
        [location, *_], *_ = select_participants(dataset, labelled=True).locations.values()
        appearances = [BOUNDED, UNBOUNDED, _classify_matrix(location.read())]
        atlas.scales = dict.fromkeys(appearances, dataset.values)


class PredictionParser(DatasetParser):
    """Parses the confounds and scans of one atlas against a model's training schema.

    It keeps the `spec` and the selected `rows`, whose targets are still text, for validation.
    """

    def __init__(self, schema: Schema, atlas: AtlasSchema) -> None:
        self._schema = schema
        self._atlas = atlas

    def parse_confounds(self, spec: DatasetSpec, participants: Participants) -> pd.DataFrame:
        """Parse the columns in `spec.categories`, whose cells the table's reader leaves as text."""
        columns, rows = {}, participants.rows
        for confound in self._schema.confounds:
            if confound.name in spec.categories:
                cells = get_column(rows, confound.name, "confounds")
                values = confound.parse_column(cells, spec.missing)
                if confound.levels is None:
                    columns[confound.name] = values.groupby(rows[ID_COLUMN]).mean()
                else:
                    columns[confound.name] = values.astype("str").groupby(rows[ID_COLUMN]).min()
        return pd.DataFrame(columns, index=list(participants.locations))

    def read_scans(
        self, spec: DatasetSpec, participants: Participants, trs: pd.Series
    ) -> LoadedScans:
        self.spec, self.rows = spec, participants.rows
        region_count = None if spec.regions else len(self._atlas.regions)
        if region_count is None and (atlas := load_atlas(spec)):
            region_count = len(atlas.names)
        formats: dict[str, tuple[Layout | None, tuple[str, ...]]] = {}

        def read_scan(read: Callable[[], Scan]) -> Scan:
            scan = read()
            if spec.matrices is not None:
                scan = replace(scan, scale=spec.values or self._resolve_scale(scan))
            elif not (spec.layout or spec.images):
                scan = self._resolve_layout(scan, spec, region_count)
            layout = spec.layout or scan.layout
            is_transposed = layout == "region-by-time" and spec.matrices is None
            if spec.match_regions == "name" and not (spec.regions or spec.images):
                aligned = self._align_regions(scan.transpose() if is_transposed else scan, spec)
                scan = aligned.transpose() if is_transposed else aligned
            formats[scan.source] = layout, (scan.rows if is_transposed else scan.columns) or ()
            return scan

        def screen_columns(scans: dict[RunKey, StoredScan], _: int | None) -> list[Finding]:
            if region_count is None:  # Only the other files can identify a run number.
                return drop_counters(scans, None)
            findings = []
            for key, scan in scans.items():
                findings += drop_counters(single := {key: scan}, region_count)
                scans[key] = single[key]
            return list({finding.text: finding for finding in findings}.values())

        locations = {
            subject: [replace(run, read=partial(read_scan, run.read)) for run in runs]
            for subject, runs in participants.locations.items()
        }
        scans = load_scans(spec, replace(participants, locations=locations), trs, screen_columns)
        self._reject_mixed_formats(spec, formats)
        return scans

    def _resolve_scale(self, scan: Scan) -> str:
        appearance = _classify_matrix(scan)
        if appearance in (BOUNDED, UNBOUNDED) and appearance not in self._atlas.scales:
            return infer_cohort_scale([scan])  # This raises an error that explains the ambiguity.
        return self._atlas.scales.get(appearance, appearance)

    def _resolve_layout(self, scan: Scan, spec: DatasetSpec, region_count: int | None) -> Scan:
        if layout := infer_layout_from_labels([scan]):
            return replace(scan, layout=layout)
        row_count, column_count = scan.values.shape
        if row_count != column_count and region_count in (row_count, column_count):
            is_by_column = column_count == region_count
            return replace(scan, layout="time-by-region" if is_by_column else "region-by-time")
        if self._atlas.layout and isinstance(spec.data, Path):
            note = f"Read as {self._atlas.layout}, as in training"
            return replace(scan, layout=self._atlas.layout, notes=(*scan.notes, note))
        return replace(scan, layout=infer_layout([scan], spec, None)[0])

    def _align_regions(self, scan: Scan, spec: DatasetSpec) -> Scan:
        """Put columns that have the model's region names in its order, with NaN for absent ones."""
        names = tuple(self._atlas.regions)
        if not scan.columns or scan.columns == names or has_default_names(self._atlas.regions):
            return scan
        template = Scan("the model", np.empty((0, len(names))), names)
        try:
            indices = Alignment([template], (), None, by_name=True).find_columns(scan)
        except InputError:  # An atlas may yet translate the names.
            return scan
        is_matrix = spec.matrices is not None
        if indices is None or (is_matrix and len(scan.values) != len(scan.columns)):
            return scan
        if is_matrix:
            values = align_matrix(scan, indices, is_raw=spec.is_raw, directed=spec.directed)
        else:
            values = np.where(indices < 0, np.nan, scan.values[:, indices])
        return replace(scan, values=values, columns=names, rows=names if is_matrix else scan.rows)

    def _reject_mixed_formats(
        self, spec: DatasetSpec, formats: dict[str, tuple[Layout | None, tuple[str, ...]]]
    ) -> None:
        """Reject files that the majority of the others would transpose or reorder."""
        layouts = {layout: source for source, (layout, _) in sorted(formats.items()) if layout}
        if len(layouts) > 1 and spec.matrices is None:
            examples = format_truncated_list(
                f"{source} is {layout}" for layout, source in layouts.items()
            )
            raise InputError(f"the files differ in layout: {examples}. Set or correct `layout`.")
        is_by_position = has_default_names(self._atlas.regions) and not (spec.atlas or spec.regions)
        if not (is_by_position and spec.match_regions == "name"):
            return
        sources: dict[str, dict[int, str]] = defaultdict(dict)
        for header, source in {header: s for s, (_, header) in sorted(formats.items())}.items():
            for index, name in enumerate(header):
                sources[normalize_region_name(name)][index] = source
        if moved := next((name for name in sources if len(sources[name]) > 1), None):
            examples = format_truncated_list(sources[moved].values(), 2)
            raise InputError(
                f"{examples} have the region {moved!r} in different columns, and the model matches "
                "regions by position only. Reorder the columns, or add `match_regions: position`."
            )


def _classify_matrix(scan: Scan) -> str:
    """Return the scale that `scan` shows, or else whether its edges are within ±1."""
    is_edge = np.eye(len(scan.values), scan.values.shape[1]) == 0
    return detect_scale(scan) or (
        UNBOUNDED if (np.abs(scan.values[is_edge]) > 1).any() else BOUNDED
    )
