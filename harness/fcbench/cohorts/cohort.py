"""`Cohort`, the validated data from which the rest of the harness works."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Self, cast

import numpy as np
import pandas as pd
from pydantic import BaseModel

from fcbench.cohorts.array_store import compute_run_checksum
from fcbench.formatting import parse_scans_key
from fcbench.tasks.binary import BinaryTask
from fcbench.tasks.task import Target, Task
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.people import Kind, Person
from fcbench_services.domain.splits import Covariates

MOTION_MEASURE = "head motion"

SessionReader = Callable[[Sequence[str]], Mapping[str, Person]]
"""Returns one session's usable scans for those IDs that have one. Its first call reads them."""


class Finding(BaseModel):
    """The result of a data check."""

    kind: str
    """Such as `copies` or `quality`; docs/checks.md lists them."""
    text: str
    """One or more complete sentences."""
    in_verdict: bool = False
    """Whether it affects the validity of the results, and so precedes the verdict."""


class Preparation(BaseModel):
    """The steps of reading one dataset's scans that depend on its files, for the Methods."""

    strategies: list[str] = []
    """The denoising strategies that were applied to any run."""
    lacks_csf: bool = False
    """Whether white matter was the only tissue regressor in any run."""
    non_regions: list[str] = []
    """The atlas's labels that were excluded, since they are not grey matter."""


@dataclass(frozen=True)
class Exclusion:
    """An excluded subject. It unpacks as `(id, reason)`."""

    id: str
    kind: str
    """The category of the reason, such as `too many dead regions`."""
    detail: str = ""
    """The subject-specific suffix of the reason, such as `: 14 of 116, over 10%`."""

    @property
    def reason(self) -> str:
        return self.kind + self.detail

    def __iter__(self) -> Iterator[str]:
        return iter((self.id, self.reason))


@dataclass(frozen=True, eq=False)
class Regions:
    names: tuple[str, ...]
    coordinates: FloatArray | None = None
    """Regions × 3, in MNI millimetres."""
    networks: Mapping[str, IntArray] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ScanSet:
    """All subjects' scans on one atlas. A run's `values` may be read from disk on each access."""

    subjects: Sequence[Person]
    """Finite series or matrices, with zeros in constant regions and invalid frames."""
    regions: Regions
    cache_directory: Path | None = None
    """The directory for large arrays derived from the scans."""
    layout: str | None = None
    """The orientation in which series were read."""
    scale: str | None = None
    """The scale on which matrices were read."""
    sessions: Mapping[str, SessionReader] = field(default_factory=dict)
    """A reader for each session in the files, including those that are not selected."""
    preparations: tuple[Preparation, ...] = ()
    """Under cross-dataset validation, the training set's precedes the test set's."""

    def __getstate__(self) -> dict[str, object]:
        """Omit `sessions`, which only the driver reads."""
        return vars(self) | {"sessions": {}}

    @property
    def kind(self) -> Kind:
        return self.subjects[0].kind

    @property
    def nbytes(self) -> int:
        """The size of all values if they were in memory at once."""
        row_count = sum(len(run.valid) for subject in self.subjects for run in subject.runs)
        return 8 * row_count * len(self.regions.names)

    def select_subjects(self, rows: Iterable[int]) -> Self:
        return replace(self, subjects=tuple(self.subjects[row] for row in rows))

    @cached_property
    def digest(self) -> str:
        """A hash of all content that can affect a score. Region names and paths are omitted."""
        content = hashlib.sha256()
        for subject in self.subjects:
            lengths = [len(run.valid) for run in subject.runs]
            content.update(repr((subject.kind.value, subject.tr, lengths)).encode())
            if subject.baseline_run_count:
                content.update(f"baseline {subject.baseline_run_count}".encode())
            if subject.kind is Kind.RAW_MATRIX:
                missing_regions = [run.constant_regions for run in subject.runs]
                content.update(repr((subject.directed, missing_regions)).encode())
            for run in subject.runs:
                content.update(compute_run_checksum(run) + run.valid.tobytes())
        networks = {name: regions.tolist() for name, regions in self.regions.networks.items()}
        content.update(repr(sorted(networks.items())).encode())
        return content.hexdigest()


@dataclass(frozen=True, eq=False)
class Quality:
    """Measures of data quality, with one row per subject."""

    measures: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Each subject's `dead regions`, `valid frames`, `runs` and `TR`, as they were read.

    `head motion` follows if it is known and not already a confound. Saved models store these column
    names. An unknown value is NaN.
    """

    @property
    def varying_measures(self) -> tuple[str, ...]:
        """The measures that vary between subjects. They are model inputs, so no target is read."""
        return tuple(self.measures.columns[self.measures.nunique() > 1])

    def drop_rows(self, rows: Iterable[int]) -> Self:
        remaining_measures = self.measures.drop(list(rows), errors="ignore")
        return replace(self, measures=remaining_measures.reset_index(drop=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class Cohort[TargetT: Target | None = Target]:
    """A dataset with one row per subject, sorted by ID so that file order has no effect.

    `Cohort` has a target, and `Cohort[None]` has none.
    """

    name: str
    ids: tuple[str, ...]
    scans: Mapping[str, ScanSet]
    """By atlas name, which is empty for a dataset without `atlases`.

    They are followed by those that methods denoise differently, keyed by `format_scans_key`.
    """
    target: TargetT
    task: Task = field(default_factory=BinaryTask)
    sites: tuple[str, ...]
    """Empty strings if the dataset has no `site`."""
    groups: IntArray
    """Subjects with equal codes (relatives, duplicates) are on the same side of every split."""
    confounds: pd.DataFrame
    """Numeric or text columns, with NaN for missing values."""
    motion: FloatArray | None = None
    """Each subject's head motion, with NaN for missing values."""
    identities: tuple[tuple[str, ...], ...] = ()
    """Each subject's normalized ID and group, for matching subjects across datasets."""
    outcomes: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Several outcomes by ID, with NaN for missing values, until `load_cohorts` separates them.

    Meanwhile `target` is each subject's first value, and serves only the screening of the scans.
    """
    session: tuple[str, ...] = ()
    """The selected session, or the two of a change. It is empty if sessions are pooled as runs."""
    outcome_of: str = ""
    """The name of the dataset, if the target is one of its several outcomes."""
    quality: Quality = field(default_factory=Quality)
    excluded: tuple[Exclusion, ...] = ()
    notes: tuple[str, ...] = ()
    """Sentences for the user about how the cohort was read."""
    findings: tuple[Finding, ...] = ()
    """The results of the data checks. Their texts are also in `notes`."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def dataset_name(self) -> str:
        """The name of its entry in the study, which several outcomes share."""
        return self.outcome_of or self.name

    @property
    def atlases(self) -> dict[str, ScanSet]:
        """The scans with the dataset's own denoising, by atlas name."""
        return {key: scans for key, scans in self.scans.items() if not parse_scans_key(key)[1]}

    @property
    def denoising_labels(self) -> list[str]:
        """The values of `denoise` that methods can select."""
        return list(filter(None, dict.fromkeys(parse_scans_key(key)[1] for key in self.scans)))

    @property
    def first_scans(self) -> ScanSet:
        """The scan set to which `subjects`, `regions` and `kind` refer."""
        return next(iter(self.scans.values()))

    @property
    def subjects(self) -> Sequence[Person]:
        return self.first_scans.subjects

    @property
    def regions(self) -> Regions:
        return self.first_scans.regions

    @property
    def kind(self) -> Kind:
        return self.first_scans.kind

    @property
    def change(self) -> tuple[str, ...]:
        """The baseline and follow-up sessions of a change, and otherwise an empty tuple."""
        return self.session if len(self.session) == 2 else ()

    @property
    def session_names(self) -> tuple[str, ...]:
        """The sessions that every atlas has, including those that are not selected."""
        by_atlas = [scans.sessions for scans in self.scans.values()]
        return tuple(name for name in by_atlas[0] if all(name in names for names in by_atlas))

    def select_session(self, name: str) -> Self:
        """Return the subjects who have a usable scan of session `name`, with only its runs."""
        by_atlas = {atlas: scans.sessions[name](self.ids) for atlas, scans in self.scans.items()}
        rows = [r for r, i in enumerate(self.ids) if any(i not in s for s in by_atlas.values())]
        cohort = self.exclude_subjects(dict.fromkeys(rows, f"no usable scan of session {name}"))
        selected = {
            atlas: replace(scans, subjects=tuple(by_atlas[atlas][i] for i in cohort.ids))
            for atlas, scans in cohort.scans.items()
        }
        return replace(cohort, scans=selected, session=(name,))

    def map_scans(self, transform: Callable[[ScanSet], ScanSet]) -> Self:
        return replace(self, scans={name: transform(scans) for name, scans in self.scans.items()})

    def select_atlas(self, name: str) -> Self:
        """Return the cohort with only the scans of atlas `name`."""
        return replace(self, scans={name: self.scans[name]})

    def merge_atlas(self, modified: Self) -> Self:
        """Merge a modified result of `select_atlas`, applying its exclusions to all atlases."""
        retained_ids = set(modified.ids)
        rows = [row for row, name in enumerate(self.ids) if name not in retained_ids]
        remaining = self.exclude_subjects(dict.fromkeys(rows, ""))
        return replace(modified, scans={**remaining.scans, **modified.scans})

    def map_subjects(self, transform: Callable[[int, Person], Person]) -> Self:
        """Replace each subject by `transform(row, subject)`, on every atlas."""

        def map_scan_set(scans: ScanSet) -> ScanSet:
            return replace(scans, subjects=tuple(starmap(transform, enumerate(scans.subjects))))

        return self.map_scans(map_scan_set)

    def exclude_subjects(self, reasons: Mapping[int, str]) -> Self:
        """Remove the rows that are keys of `reasons`, and record each in `excluded`."""
        rows = [row for row in range(len(self)) if row not in reasons]
        return replace(
            self.map_scans(lambda scans: scans.select_subjects(rows)),
            ids=tuple(self.ids[row] for row in rows),
            target=cast(TargetT, None if self.target is None else self.target[rows]),
            sites=tuple(self.sites[row] for row in rows),
            groups=self.groups[rows],
            confounds=self.confounds.iloc[rows].reset_index(drop=True),
            motion=None if self.motion is None else self.motion[rows],
            identities=self.identities and tuple(self.identities[row] for row in rows),
            quality=self.quality.drop_rows(reasons),
            excluded=(*self.excluded, *(Exclusion(self.ids[row], reasons[row]) for row in reasons)),
        )

    def with_findings(self, *findings: Finding) -> Self:
        notes = (*self.notes, *(finding.text for finding in findings))
        return replace(self, findings=(*self.findings, *findings), notes=notes)

    @cached_property
    def covariates(self) -> Covariates:
        """The confounds, sites and groups, encoded as numbers for the services."""
        columns = [np.empty((len(self), 0))]
        for _, column in self.confounds.items():
            if pd.api.types.is_numeric_dtype(column):
                columns.append(column.to_numpy(float, na_value=np.nan)[:, None])
            else:
                indicators = pd.get_dummies(column, drop_first=True).to_numpy(float)
                columns.append(np.where(column.isna().to_numpy()[:, None], np.nan, indicators))
        _, first_rows, groups = np.unique(self.groups, return_index=True, return_inverse=True)
        related = first_rows[groups] if len(first_rows) < len(self) else None
        sites = np.unique(self.sites, return_inverse=True)[1]
        return Covariates(np.hstack(columns), sites, related)

    @cached_property
    def nonimaging_features(self) -> FloatArray:
        """The features of `confounds-only`: confounds, site indicators and quality measures."""
        sites, quality = self.covariates.sites, self._quality_features
        if self.confounds.empty and not sites.any():
            return quality
        indicators = sites[:, None] == np.arange(sites.max() + 1)
        return np.hstack([self.covariates.confounds, indicators, quality])

    @property
    def _quality_features(self) -> FloatArray:
        columns = [self.quality.measures[name] for name in self.quality.varying_measures]
        return np.column_stack([np.empty((len(self), 0)), *columns])

    @cached_property
    def digest(self) -> str:
        """A hash of all content that can affect a score. IDs and paths are omitted."""
        return self._compute_digest(self._quality_features)

    @cached_property
    def imaging_digest(self) -> str:
        """`digest` without the quality measures, which no view of the scans reads."""
        return self._compute_digest()

    def _compute_digest(self, *arrays: FloatArray) -> str:
        # Views select scans by atlas name, so the name is part of the content.
        scans = sorted(name + scans.digest for name, scans in self.scans.items())
        content = hashlib.sha256(repr(scans).encode())
        covariates = self.covariates
        columns = self.target, covariates.sites, covariates.confounds, covariates.groups
        for array in (*columns, *arrays):
            content.update(b"" if array is None else array.tobytes())
        return content.hexdigest()[:32]
