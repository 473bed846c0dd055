"""What a model records of its training data, and therefore requires of new subjects."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from fcbench.cohorts.array_store import LazyRun
from fcbench.cohorts.cohort import MOTION_MEASURE, Cohort, ScanSet
from fcbench.cohorts.participants.codes import find_nines_codes, is_binary_code
from fcbench.cohorts.participants.selection import UNKNOWN_SITE
from fcbench.cohorts.scans.runs import MIN_FRAME_COUNT, RAW_SCALE
from fcbench.cohorts.spec import DatasetSpec, Denoising
from fcbench.errors import InputError, convert_errors, prefix_errors
from fcbench.formatting import format_truncated_list, format_value, join_words, parse_scans_key
from fcbench.models.training import ModelInputs
from fcbench.readers.named_atlases import AAL116, ATLAS_NAMES
from fcbench.readers.scan import Layout
from fcbench.readers.tables import canonicalize_cell, clean_cell, parse_measurements, parse_number
from fcbench.study.adaptation import get_timing_mismatch_reason
from fcbench.study.model_spec import ViewSpec
from fcbench.study.scan_lengths import (
    LengthViolation,
    count_windows,
    cut_runs,
    find_length_violation,
    list_static_cuts,
    needs_equal_lengths,
)
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.stages import Stages, StageSpec, Trait
from fcbench_services.domain.windows import compute_window_mask, get_length_in_frames

BOUNDED, UNBOUNDED = "bounded", "unbounded"
"""The classes of a matrix of ambiguous scale: all edges are within ±1, or not."""
# Distances from the training range, in multiples of its width.
FLAGGED_DISTANCE, REJECTED_DISTANCE = 0.5, 2

_AMBIGUOUS_SEPARATOR = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


class Confound(BaseModel):
    """The coding of one confound in training, against which new cells are parsed one at a time."""

    name: str
    levels: list[str] | None = None
    """The levels of a categorical column. Each but the first has an indicator column."""
    codes: list[int] | None = None
    """The values of a column with only two integers, which another table may code differently."""
    range: tuple[float, float] | None = None
    """The minimum and maximum of any other numeric column that varied."""

    @classmethod
    def from_column(cls, column: pd.Series) -> Self:
        values, name = column.dropna().sort_values().unique(), str(column.name)
        if not pd.api.types.is_numeric_dtype(column):
            return cls(name=name, levels=list(map(str, values)))
        if is_binary_code(column):
            return cls(name=name, codes=list(map(int, values)))
        return cls(name=name, range=(values[0], values[-1]) if len(values) > 1 else None)

    def parse_column(self, column: pd.Series, missing_codes: Collection[str]) -> pd.Series:
        """Convert cells to the training levels, or to numbers, with NaN for missing.

        The index of `column` names the rows in error messages.
        """
        cells = column.astype(object).map(
            lambda value: "" if pd.isna(value) else clean_cell(str(value))
        )
        cells = cells.mask(cells.isin(self._find_missing_codes(set(cells), missing_codes)), "")
        if self.levels is not None:
            levels = {canonicalize_cell(level): level for level in self.levels}
            dtype = pd.CategoricalDtype(self.levels)
            parsed = cells.map(canonicalize_cell).map(levels).astype(dtype)
        elif pd.api.types.is_numeric_dtype(column):
            parsed = column.astype(float).mask(cells == "")
        else:
            parsed = parse_measurements(cells.map(self._resolve_separator).rename(self.name))
        is_valid = parsed.isin(self.codes) if self.codes else parsed.notna()
        if len(unknown := cells[(cells != "") & ~is_valid].unique()):
            expected = format_truncated_list(self.levels or self.codes or ["numbers"])
            raise InputError(
                f"the confound {self.name} contains {format_truncated_list(unknown, 4)}, but "
                f"contained {expected} in training. Convert it to that coding with `recode`."
            )
        return parsed

    def compute_distance(self, values: pd.Series) -> pd.Series:
        """Compute how far each value is outside `range`, in multiples of its width."""
        if self.range is None:
            return pd.Series(0.0, values.index)
        low, high = self.range
        return (values - values.clip(low, high)).abs() / (high - low)

    def _find_missing_codes(self, cells: set[str], missing_codes: Collection[str]) -> set[str]:
        """Compare each cell with the training values, never with the other `cells`."""
        valid = list(map(str, self.levels or self.codes or ()))
        reference = valid or list(map(str, np.linspace(*self.range, 10) if self.range else ()))
        listed_codes = set(map(canonicalize_cell, missing_codes))
        valid_values = set(map(canonicalize_cell, valid))
        return {
            cell
            for cell in cells
            if (value := canonicalize_cell(cell)) not in valid_values
            and (value in listed_codes or cell in find_nines_codes([cell, *reference]))
        }

    def _resolve_separator(self, cell: str) -> str:
        """Read `1,250` as 1.25 or as 1250, whichever is nearer to the training range."""
        if not (self.range and _AMBIGUOUS_SEPARATOR.fullmatch(cell)):
            return cell
        candidates = pd.Series([parse_number(cell), float(re.sub("[.,]", "", cell))])
        return f"{candidates[self.compute_distance(candidates).argmin()]:e}"

    def reject_outliers(self, values: pd.Series) -> None:
        """Raise an `InputError` for values that suggest another unit or a missing code."""
        if self.range is None:
            return
        (low, high), distance = self.range, self.compute_distance(values)
        is_outlier = distance > REJECTED_DISTANCE
        if low >= 0:
            # A larger unit, such as years for months, or a missing code, lands near 0 or below.
            is_outlier |= (values < low / 3) & (distance > 0.2)
            is_outlier |= (values < 0) & (values % 1 == 0)
        if len(outliers := values[is_outlier]):
            examples = format_truncated_list(
                (f"{value:g} ({row})" for row, value in outliers.items()), 3
            )
            raise InputError(
                f"the confound {self.name} is {examples}, far outside the training range of "
                f"{low:g} to {high:g}. Convert it to the training unit, list a code under "
                "`missing`, or exclude such subjects with `where`."
            )


class Preprocessing(BaseModel):
    """The keys of the training dataset that also apply to new subjects' scans."""

    drop_frames: int = 0
    frames: int | None = None
    max_dead_regions: float = DatasetSpec.model_fields["max_dead_regions"].default
    denoise: Denoising | None = None
    """None if the scans were series that were read as they are, or matrices."""
    denoises_series: bool = False
    """Whether `denoise` was applied to series, instead of images."""
    had_outlier_files: bool = False
    atlas: str | None = None
    """Only a named atlas, since a model stores no path."""
    regions: tuple[str, ...] = ()
    is_raw: bool = False
    directed: bool = False

    @classmethod
    def from_dataset(cls, dataset: DatasetSpec) -> Self:
        return cls(
            drop_frames=dataset.drop_frames,
            frames=dataset.frames,
            max_dead_regions=dataset.max_dead_regions,
            denoise=dataset.denoise if dataset.is_denoised else None,
            denoises_series=dataset.is_denoised and not dataset.images,
            had_outlier_files=dataset.outliers is not None,
            atlas=dataset.atlas if dataset.atlas in ATLAS_NAMES else None,
            regions=dataset.regions,
            is_raw=dataset.is_raw,
            directed=dataset.directed,
        )

    def with_denoising(self, scans_key: str) -> Self:
        """Return a copy that denoises series as a key of `Cohort.scans` says, if it does."""
        if not (label := parse_scans_key(scans_key)[1]):
            return self
        keys = {"denoise": Denoising.model_validate(label), "denoises_series": True}
        return self.model_copy(update=keys)

    def apply_to(self, dataset: DatasetSpec) -> tuple[DatasetSpec, list[str]]:
        """Return `dataset` with these keys as defaults, and notes on any differences."""
        defaults: dict[str, Any] = {"max_dead_regions": self.max_dead_regions}
        if dataset.matrices is None:
            defaults |= {"drop_frames": self.drop_frames, "frames": self.frames}
        elif self.is_raw:
            defaults |= {"values": RAW_SCALE, "directed": self.directed}
        if self._denoises(dataset):
            defaults |= {"denoise": self.denoise}
        # Any atlas but AAL would be downloaded, which region series do not need.
        needs_atlas = self.atlas in (None, AAL116) or self.regions or dataset.images
        if needs_atlas and not (dataset.atlas or dataset.atlas_image):
            defaults |= {"atlas": self.atlas, "regions": self.regions}
        explicit = {
            key: getattr(dataset, key) for key in defaults.keys() & dataset.model_fields_set
        }
        for key in ("frames", "denoise", "values", "directed"):
            if explicit.get(key, defaults.get(key)) != defaults.get(key):
                training_values = defaults | self.model_dump(exclude_defaults=True)
                training_value = format_value(training_values.get(key))
                raise InputError(
                    f"`{key}` differs from the model's, which was trained with {training_value}. "
                    f"Remove `{key}`, so that the model's value applies."
                )
        merged = dataset.model_copy(update=defaults | explicit)
        return merged, list(self._describe_differences(merged))

    def _denoises(self, dataset: DatasetSpec) -> bool:
        """Check whether `denoise` applies. A model of images takes other series as denoised."""
        if self.denoise is None or dataset.matrices is not None:
            return False
        is_raw_series = dataset.confounds_files is not None and self.denoise.strategy
        return bool(dataset.images or self.denoises_series or is_raw_series)

    def _describe_differences(self, dataset: DatasetSpec) -> Iterator[str]:
        if dataset.drop_frames != self.drop_frames:
            yield f"`drop_frames` is {dataset.drop_frames}, and was {self.drop_frames} in training."
        # The default strategy differs between images and series.
        is_default = not dataset.denoise.strategy and bool(dataset.images) == self.denoises_series
        if (self.denoise or dataset.is_denoised) and (is_default or not self._denoises(dataset)):
            yield (
                "Either the training scans or these scans were denoised elsewhere, so fcbench "
                "cannot check that their denoising is the same."
            )
        if self.had_outlier_files and dataset.outliers is None:
            yield "The training scans were censored by `outliers` files, and these are not."


class AtlasSchema(BaseModel):
    """The regions, scan lengths and file format of the training scans on one atlas."""

    regions: list[str]
    dropped: list[int] = []
    """Indices of the `regions` that were dropped in training, which only release 0.2.0 did."""
    networks: dict[str, list[int]]
    """Indices into the regions that were not dropped."""
    shortest_scan: int
    """In valid frames that the model reads, over all runs of a subject."""
    longest_scan: int | None = None
    longest_run: int | None = None
    """In frames, censored or not. Format 1 has neither this nor `longest_scan`."""
    layout: Layout | None = None
    """The layout of the training files, for a new file whose layout is ambiguous."""
    scales: dict[str, str] = {}
    """The scale on which training matrices were read, by their apparent scale."""
    preprocessing: Preprocessing = Preprocessing()

    @classmethod
    def from_scans(cls, scans: ScanSet, key: str = "") -> Self:
        # Correlations are detected from a unit diagonal, which says nothing of other matrices.
        ambiguous = {"fisher-z": [BOUNDED], "covariance": [BOUNDED, UNBOUNDED]}
        frame_counts, scale = list(map(count_valid_frames, scans.subjects)), scans.scale or ""
        return cls(
            regions=list(scans.regions.names),
            networks={name: indices.tolist() for name, indices in scans.regions.networks.items()},
            shortest_scan=min(frame_counts),
            longest_scan=max(frame_counts),
            longest_run=max(len(run.valid) for subject in scans.subjects for run in subject.runs),
            scales=dict.fromkeys(ambiguous.get(scale, []), scale),
            preprocessing=Preprocessing(
                is_raw=scans.kind is Kind.RAW_MATRIX, directed=scans.subjects[0].directed
            ).with_denoising(key),
        )

    def filter_scorable_subjects(
        self, cohort: Cohort[Any], views: Sequence[ViewSpec], stages: Stages
    ) -> Cohort[Any]:
        """Exclude unusable scans from `cohort`, which has only this atlas, as read by `views`."""
        self._check_regions(cohort.first_scans)
        if (directed := self.preprocessing.directed) != cohort.subjects[0].directed:
            raise InputError(f"the model needs matrices with `directed: {str(directed).lower()}`.")
        min_frames = self.shortest_scan // 2 if views else 0
        with convert_errors("{}. Give the dataset a `tr`."):
            if (
                self.longest_run
                and cohort.kind is Kind.SERIES
                and _depends_on_length(views, stages)
            ):
                cohort = _truncate_runs(cohort, views, stages, self.longest_run)
            return _exclude_unusable_scans(cohort, views, stages, min_frames)

    def _check_regions(self, scans: ScanSet) -> None:
        expected, actual = self.regions, list(scans.regions.names)
        if len(actual) != len(expected):
            raise InputError(
                f"the scans have {len(actual)} regions, and the model needs {len(expected)}. "
                "Use the atlas that it was trained on."
            )
        if actual != expected and not (has_default_names(expected) or has_default_names(actual)):
            index = next(i for i, name in enumerate(expected) if name != actual[i])
            raise InputError(
                f"region {index + 1} is {actual[index]!r} in the scans, and {expected[index]!r} "
                "in the model. Give the dataset the `atlas` that the model was trained with."
            )

    def select_regions(self, scans: ScanSet) -> list[Person]:
        """Return the subjects of `scans`, with the regions and networks of the training scans."""
        networks = {name: np.array(members) for name, members in self.networks.items()}
        indices = np.delete(np.arange(len(self.regions)), self.dropped)

        def drop_regions(run: Run) -> Run:
            if not self.dropped:
                return run
            if scans.kind is Kind.SERIES:
                return LazyRun(lambda: run.values.take(indices, axis=1), run.valid)
            return LazyRun(lambda: run.values[np.ix_(indices, indices)], run.valid[indices])

        return [
            replace(subject, runs=tuple(map(drop_regions, subject.runs)), networks=networks)
            for subject in scans.subjects
        ]


class Schema(BaseModel):
    """A summary of the training cohort that identifies no subject."""

    kind: Kind
    atlases: dict[str, AtlasSchema]
    """The atlases on which new subjects need scans."""
    repetition_times: list[float]
    sites: dict[str, int]
    """The number of training subjects of each site, in the order of the site codes."""
    merge_sites: dict[str, tuple[str, ...]] = {}
    missing_codes: tuple[str, ...] = ()
    """The training dataset's `missing`."""
    reads_covariates: bool
    confounds: list[Confound]
    quality_measures: list[str]
    """The data quality measures that `confounds-only` uses as features."""
    session: tuple[str, ...] = ()
    """The training cohort's session, or the two of its change."""

    @classmethod
    def from_cohort(cls, cohort: Cohort, views: Sequence[ViewSpec], stages: Stages) -> Self:
        is_nonimaging = any(view.is_nonimaging for view in views)
        # Besides an adjustment, a plug-in's feature method may read them.
        traits = {trait for v in views for stage in v.stages for trait in stages[stage.name].traits}
        reads_covariates = is_nonimaging or Trait.READS_COVARIATES in traits
        confound_columns = cohort.confounds.items() if reads_covariates else ()
        return cls(
            kind=cohort.kind,
            atlases={
                key: AtlasSchema.from_scans(scans, key) for key, scans in cohort.scans.items()
            },
            repetition_times=sorted({subject.tr for subject in cohort.subjects if subject.tr}),
            sites=dict(sorted(Counter(cohort.sites).items())),
            session=cohort.session,
            reads_covariates=reads_covariates,
            confounds=[Confound.from_column(column) for _, column in confound_columns],
            quality_measures=list(cohort.quality.varying_measures if is_nonimaging else ()),
        )

    @property
    def preprocessing(self) -> dict[str, Preprocessing]:
        return {name: atlas.preprocessing for name, atlas in self.atlases.items()}

    @property
    def is_change(self) -> bool:
        return len(self.session) == 2

    def restrict_to_views(self, cohort: Cohort, views: Sequence[ViewSpec]) -> None:
        """Require only the atlases and the frames that the chosen candidate's `views` read."""
        shortest_scans: dict[str, int] = {}
        for name, estimator in {(v.atlas, v.connectivity) for v in views if v.connectivity}:
            cuts = (cut_runs(subject, estimator) for subject in cohort.scans[name].subjects)
            frame_count = min(sum(int(run.valid.sum()) for run in runs) for runs in cuts)
            shortest_scans[name] = max(frame_count, shortest_scans.get(name, 0))
            self.atlases[name].shortest_scan = shortest_scans[name]
        if shortest_scans and not self.quality_measures:
            self.atlases = {name: a for name, a in self.atlases.items() if name in shortest_scans}

    def filter_scorable_subjects(
        self, cohort: Cohort[Any], views: Sequence[ViewSpec], stages: Stages
    ) -> Cohort[Any]:
        """Exclude the subjects that a model with these `views` cannot score."""
        if cohort.kind is not self.kind:
            raise InputError(f"the model takes a {self.kind} of each subject; got a {cohort.kind}.")
        if self.is_change and not cohort.change:
            raise InputError(
                "the model takes the change between two sessions. Give the dataset `session: "
                "{change: [BASELINE, FOLLOW_UP]}`, or a data frame a column such as "
                "`baseline_series`."
            )
        if cohort.change and not self.is_change:
            raise InputError("the model was not trained on a change. Select one `session`.")
        cohort = select_atlases(cohort, self.atlases)
        for name, atlas in self.atlases.items():
            atlas_views = [view for view in views if view.connectivity and view.atlas == name]
            with prefix_errors(name and f"atlas {name}"):
                cohort = cohort.merge_atlas(
                    atlas.filter_scorable_subjects(cohort.select_atlas(name), atlas_views, stages)
                )
        return cohort

    @contextmanager
    def explain_transposed(self, read_raw_cohort: Callable[[], Cohort[Any]]) -> Iterator[None]:
        """Replace the misleading error that preprocessing raises for a transposed scan.

        `read_raw_cohort` reads the same scans without preprocessing.
        """
        try:
            yield
        except InputError as error:
            try:
                frame_count, region_count = read_raw_cohort().subjects[0].runs[0].values.shape
            except InputError:
                raise error from None
            expected_counts = [len(atlas.regions) for atlas in self.atlases.values()]
            if region_count != frame_count and frame_count in expected_counts:
                raise InputError(
                    f"the scans seem to be transposed: they have {frame_count} frames of "
                    f"{region_count} regions, and the model needs {frame_count} regions. Correct "
                    "the dataset's `layout`, or give arrays as frames × regions."
                ) from None
            raise

    def encode_cohort(self, cohort: Cohort[Any]) -> ModelInputs:
        """Convert `cohort` to the stages' inputs, with sites and confounds coded as in training."""
        confounds = self.parse_confounds(cohort).reset_index(drop=True)
        covariates = replace(cohort, confounds=confounds).covariates
        covariates = replace(covariates, sites=self.encode_sites(cohort))
        columns = [covariates.confounds]
        if self.confounds or len(self.sites) > 1:
            columns.append(1.0 * (covariates.sites[:, None] == np.arange(len(self.sites))))
        # The measures are those of the scans as read, before any were truncated.
        max_frames = max(atlas.longest_scan or np.inf for atlas in self.atlases.values())
        measures = cohort.quality.measures.assign(**{MOTION_MEASURE: get_motion(cohort)})
        for name in self.quality_measures:
            limit = max_frames if name.startswith("valid frames") else None
            columns.append(measures[name].clip(upper=limit))
        scans = {
            name: atlas.select_regions(cohort.scans[name]) for name, atlas in self.atlases.items()
        }
        return ModelInputs(scans, covariates, np.column_stack(columns))

    def parse_confounds(self, cohort: Cohort[Any]) -> pd.DataFrame:
        """Return the model's confounds for each subject of `cohort`, coded as in training."""
        index = pd.Index([f"subject {name}" for name in cohort.ids])
        columns = {str(name).casefold(): column for name, column in cohort.confounds.items()}
        table = {}
        for confound in self.confounds:
            if (column := columns.get(confound.name.casefold())) is None:
                raise InputError(
                    f"the model needs the confound {confound.name}. Add that column to the table "
                    "of participants."
                )
            table[confound.name] = confound.parse_column(column.set_axis(index), self.missing_codes)
            confound.reject_outliers(table[confound.name])
        return pd.DataFrame(table, index=index)

    def encode_sites(self, cohort: Cohort[Any]) -> IntArray:
        """Return each subject's site code. All unseen sites get the code after the last."""
        codes = {canonicalize_cell(site): code for code, site in enumerate(self.sites)}
        for site, parts in self.merge_sites.items():
            if (code := codes.get(canonicalize_cell(site))) is not None:
                codes = dict.fromkeys(map(canonicalize_cell, parts), code) | codes
        # A blank site is read as `UNKNOWN_SITE` only if another subject has a site.
        if (blank_code := codes.get("", codes.get(UNKNOWN_SITE))) is not None:
            codes = dict.fromkeys(["", UNKNOWN_SITE], blank_code) | codes
        sites = map(canonicalize_cell, cohort.sites)
        return np.array([codes.get(site, len(self.sites)) for site in sites], int)


def get_motion(cohort: Cohort[Any]) -> FloatArray:
    """Return each subject's head motion, or NaN where it is unknown."""
    return np.full(len(cohort), np.nan) if cohort.motion is None else cohort.motion


def has_default_names(regions: list[str]) -> bool:
    """Check whether the region names are only the numbers from 1."""
    return regions == [str(number + 1) for number in range(len(regions))]


def match_atlases(required: Collection[str], provided: Collection[str]) -> dict[str, str]:
    """Map each required key of `Cohort.scans` to an equal key, or else to that of its atlas."""
    if set(required) <= set(provided):
        return {key: key for key in required}
    atlases = {key: parse_scans_key(key)[0] for key in required}
    names = list(dict.fromkeys(atlases.values()))
    provided = [key for key in provided if not parse_scans_key(key)[1]]
    if len(names) == len(provided) == 1 and "" in (*names, *provided):
        return dict.fromkeys(required, provided[0])  # A single atlas needs no name.
    if "" in names:
        raise InputError(
            f"the model takes one atlas; got {join_words(provided)}. Keep the training atlas."
        )
    if missing := [name for name in names if name not in provided]:
        raise InputError(
            f"the model needs scans on {join_words(names)}, and {join_words(missing)} is not "
            "given. Name each under `atlases`; in a data frame, name its column as "
            f"`series_{missing[0]}`."
        )
    return atlases


def select_atlases(cohort: Cohort[Any], atlas_names: Collection[str]) -> Cohort[Any]:
    """Return `cohort` with exactly the atlases `atlas_names`."""
    matches = match_atlases(atlas_names, cohort.scans)
    return replace(cohort, scans={name: cohort.scans[match] for name, match in matches.items()})


def pin_scan_length(
    view: ViewSpec, scans: Mapping[str, Sequence[Person]], stages: Stages
) -> ViewSpec:
    """Record the training scans' length in a view that needs equal lengths."""
    if not ((estimator := view.connectivity) and needs_equal_lengths(view, stages)):
        return view
    subjects = scans[view.atlas]
    if estimator.get("frames") is None:
        estimator = estimator.with_values(
            frames=min(len(r.valid) for s in subjects for r in s.runs)
        )
    window_count = min(count_windows(subjects, estimator))
    return view._replace(connectivity=estimator.with_values(n_windows=window_count or None))


def _find_length_requirements(views: Sequence[ViewSpec], stages: Stages) -> list[StageSpec]:
    """Find the estimators that have windows or `frames`."""
    first_stages = dict.fromkeys(view.stages[0] for view in views)
    windowed = [stage for stage in first_stages if stages[stage.name].gives is Kind.SEQUENCE]
    return windowed + list_static_cuts(views, stages)


def count_valid_frames(subject: Person) -> int:
    return sum(int(run.valid.sum()) for run in subject.runs)


def _depends_on_length(views: Iterable[ViewSpec], stages: Stages) -> bool:
    """Check whether the features of any view shift with the scan length.

    Shrinkage, matrix logarithms, thresholds and window statistics do. Plain correlations do not.
    """
    specs = (spec for view in views for spec in (view.stages[0], view.features))
    return any(Trait.LENGTH_INVARIANT not in stages[spec.name].traits for spec in specs)


def _truncate_runs(
    cohort: Cohort[Any], views: Sequence[ViewSpec], stages: Stages, max_frames: int
) -> Cohort[Any]:
    """Keep the first `max_frames` frames of each run, unless `views` need more at its TR."""
    estimators, truncated_rows = _find_length_requirements(views, stages), set()

    def truncate_run(row: int, run: Run, tr: float | None) -> Run:
        if len(run.valid) <= max_frames:
            return run
        head = run.truncate(max_frames)
        if head.valid.sum() < MIN_FRAME_COUNT or _describe_violation(head, tr, estimators, stages):
            return run
        truncated_rows.add(row)
        return head

    cohort = cohort.map_subjects(
        lambda row, s: replace(s, runs=tuple(truncate_run(row, run, s.tr) for run in s.runs))
    )
    note = f"Cut to the longest training run, {max_frames} frames: {len(truncated_rows)}."
    return replace(cohort, notes=(*cohort.notes, note)) if truncated_rows else cohort


def _exclude_unusable_scans(
    cohort: Cohort[Any], views: Sequence[ViewSpec], stages: Stages, min_frames: int
) -> Cohort[Any]:
    """Drop short runs, and exclude the subjects with too few frames left or unsuitable timing."""
    estimators = _find_length_requirements(views, stages)

    def drop_short_runs(_: int, subject: Person) -> Person:
        return subject.filter_runs(
            lambda run: not _describe_violation(run, subject.tr, estimators, stages)
        )

    filtered, reasons = cohort.map_subjects(drop_short_runs), {}
    for row, (before, after) in enumerate(zip(cohort.subjects, filtered.subjects, strict=True)):
        timing_reasons = (get_timing_mismatch_reason(before, view, stages) for view in views)
        if reason := next(filter(None, timing_reasons), None):
            reasons[row] = reason
        elif not after.runs:
            violations = (
                _describe_violation(run, before.tr, estimators, stages) for run in before.runs
            )
            reasons[row] = f"scan too short: {next(filter(None, violations))}"
        elif (frames := count_valid_frames(after)) < min_frames:
            reasons[row] = (
                f"scan too short: {frames} valid frames, and the model needs {min_frames}, "
                "half of its shortest training scan"
            )
    return filtered.exclude_subjects(reasons)


def _describe_violation(
    run: Run, tr: float | None, estimators: Sequence[StageSpec], stages: Stages
) -> str:
    """Explain why `run` is too short for `estimators`, or return an empty string."""
    for estimator in estimators:
        violation = find_length_violation(run, tr, estimator, stages)
        # A fitted stage may need as many windows as it was trained on.
        windows = compute_window_mask(estimator, run.valid, tr)
        window_count = get_length_in_frames(estimator, "n_windows", tr) or 0
        if not violation and len(windows) < window_count:
            violation = LengthViolation("usable windows", int(windows.sum()), window_count)
        if violation:
            return f"{violation.actual} {violation.unit}, and the model needs {violation.required}"
    return ""
