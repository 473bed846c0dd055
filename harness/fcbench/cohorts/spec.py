"""The schema of an entry of a study's `datasets`. docs/data.md describes each key."""

import inspect
import json
import operator
import os
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from fcbench.cache import get_cache_directory
from fcbench.cohorts.simulation import simulate_cohort
from fcbench.errors import InputError
from fcbench.formatting import (
    DENOISE,
    format_outcome_name,
    format_scans_key,
    format_value,
    suggest_closest_name,
)
from fcbench.readers.files import get_placeholders, is_id_pattern
from fcbench.readers.named_atlases import find_atlas_name
from fcbench.readers.scan import MAX_TR_SECONDS, EdgeOrder, Layout
from fcbench.readers.tables import has_column
from fcbench.schema import (
    Column,
    PathOrData,
    Section,
    Strings,
    StudyPath,
    format_validation_errors,
    normalize_choice,
    require_pattern,
    resolve_study_path,
)
from fcbench_services.domain.limits import MAX_CLASSES, MAX_FRAMES

COMPARISONS = {"min": operator.ge, "above": operator.gt, "max": operator.le, "below": operator.lt}
_PATH_OR_DATA: TypeAdapter[Any] = TypeAdapter(PathOrData)

SOURCE_KEYS = ("series", "matrices", "images", "abide", "simulate")
# The value of a method's `atlas` that joins all atlases as views.
ALL_ATLASES = "all"


class Denoising(Section):
    """The denoising of region series, or of signals extracted from images."""

    strategy: Literal["none", "simple", "scrubbing", "compcor", "ica_aroma"] | None = None
    """One of nilearn's presets. By default `simple` for fMRIPrep's images, otherwise `none`."""
    n_compcor: Annotated[int, Field(ge=1)] | Literal["all"] = 5
    """The number of components that `compcor` removes. fMRIPrep lists up to hundreds."""
    global_signal: bool = False
    fd_threshold: float | None = Field(default=None, gt=0)
    """Frames with a larger framewise displacement, in millimetres, are censored."""
    high_pass: float | None = Field(default=None, gt=0)
    low_pass: float | None = Field(default=None, gt=0)
    detrend: bool = False

    @property
    def needs_confounds(self) -> bool:
        return bool(self.strategy not in (None, "none") or self.global_signal or self.fd_threshold)

    @property
    def label(self) -> str:
        """The keys that are set, as in `simple+global_signal+low_pass=0.1`. It parses as such."""
        values = self.model_dump(exclude_unset=True)
        strategy = values.pop("strategy", None)
        terms = (key if v is True else f"{key}={json.dumps(v)}" for key, v in values.items())
        return "+".join(filter(None, [strategy, *terms])).replace('"', "")

    def override(self, label: str) -> Self:
        """Return a copy with the keys that `label` sets."""
        update = Denoising.model_validate(label).model_dump(exclude_unset=True)
        return self.model_validate(self.model_dump(exclude_unset=True) | update)

    @model_validator(mode="before")
    @classmethod
    def _parse_label(cls, data: Any) -> Any:
        if isinstance(data, list) or (isinstance(data, dict) and list in map(type, data.values())):
            raise ValueError(
                "expected one strategy. To compare several, give a method "
                "`sweep: {denoise: [none, simple]}`"
            )
        if not isinstance(data, str):
            return data
        values: dict[str, Any] = {}
        for index, term in enumerate(data.casefold().replace(" ", "").split("+")):
            key, has_value, value = term.partition("=")
            if has_value:
                values[key] = None if value == "null" else value
            else:
                is_strategy = index == 0 and key not in cls.model_fields
                values |= {"strategy": key} if is_strategy else {key: True}
        return values

    @field_validator("n_compcor", "fd_threshold", "high_pass", "low_pass", mode="before")
    @classmethod
    def _reject_flag(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool):
            raise ValueError(f"expected a number for `{info.field_name}`; got {value}".casefold())
        return value

    @model_validator(mode="after")
    def _validate_band(self) -> Self:
        if self.high_pass and self.low_pass and self.high_pass >= self.low_pass:
            raise ValueError("high_pass must be below low_pass, such as 0.01 and 0.1 Hz")
        return self


class AbideSpec(Section):
    """ABIDE I, as the Preprocessed Connectomes Project publishes it."""

    sites: Strings = ()
    pipeline: Literal["cpac", "ccs", "dparsf", "niak"] = "cpac"
    strategy: Literal["filt_noglobal", "filt_global", "nofilt_noglobal", "nofilt_global"] = (
        "filt_noglobal"
    )
    atlas: Literal["aal", "cc200", "cc400", "dosenbach160", "ez", "ho", "tt"] = "aal"
    url: Annotated[str, require_pattern("https?://.+", "an address that starts with https://")] = (
        "https://s3.amazonaws.com/fcp-indi/data/Projects/ABIDE_Initiative"
    )


class ScansSpec(Section):
    """The keys that locate the scans on one atlas and describe their format."""

    series: PathOrData = None
    matrices: PathOrData = None
    images: StudyPath | None = None
    abide: AbideSpec | None = None

    layout: Layout | None = None
    variable: str | None = None
    condition: str | None = None
    """The condition to read from CONN's files."""
    people_axis: Literal["first", "last"] | None = None
    values: Literal["correlation", "fisher-z", "covariance", "raw"] | None = None
    directed: bool = False
    """Whether a matrix's two triangles are different edges. It implies `values: raw`."""
    edge_order: EdgeOrder | None = None
    """The triangle and traversal order of a vector of edges."""
    edge_diagonal: bool | None = None
    """Whether a vector of edges includes the diagonal. Unset, only a constant one is expected."""
    atlas: str | None = None
    """One of `ATLAS_NAMES`, or the path of a table or an image."""
    atlas_image: StudyPath | None = None
    regions: Strings = ()
    match_regions: Literal["name", "position"] = "name"
    max_dead_regions: float = Field(default=0.1, ge=0, lt=1)

    drop_frames: int = Field(default=0, ge=0, le=MAX_FRAMES)
    frames: int | None = Field(default=None, ge=1, le=MAX_FRAMES)
    outliers: PathOrData = None
    one_means: Literal["censor", "keep"] | None = None
    """The meaning of 1 in `outliers` files. By default `censor`, unless most frames are 1."""
    denoise: Denoising = Denoising()
    confounds_files: PathOrData = None
    """fMRIPrep's table for each run. By default, it is found by the run's BIDS name."""

    @property
    def is_denoised(self) -> bool:
        """Whether `denoise` applies. Images have a default strategy."""
        return self.images is not None or self.denoise != Denoising()

    @property
    def has_confounds_files(self) -> bool:
        return bool(self.images or self.confounds_files is not None or self.denoise.needs_confounds)

    @property
    def data(self) -> Any:
        """The value of `series`, `matrices` or `images`: a path or arrays."""
        sources = (self.series, self.matrices, self.images)
        return next((data for data in sources if data is not None), None)

    @property
    def is_raw(self) -> bool:
        """Whether the matrices are taken as they are, instead of as correlations."""
        return self.values == "raw" or self.directed

    _normalize_scan_choices = field_validator(
        "layout", "people_axis", "values", "edge_order", "match_regions", "one_means", mode="before"
    )(normalize_choice)

    @field_validator("atlas", mode="before")
    @classmethod
    def _resolve_atlas(cls, atlas: Any, info: ValidationInfo) -> str | None:
        if atlas is None:
            return None
        return find_atlas_name(str(atlas)) or str(resolve_study_path(Path(str(atlas)), info))


class Condition(Section):
    """A numeric range, a set of excluded values, or both."""

    model_config = ConfigDict(serialize_by_alias=True)

    min: FiniteFloat | None = None
    above: FiniteFloat | None = None
    max: FiniteFloat | None = None
    below: FiniteFloat | None = None
    excluded: Strings = Field(default=(), alias="not")

    @property
    def limits(self) -> dict[str, float]:
        return {key: limit for key in COMPARISONS if (limit := getattr(self, key)) is not None}

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if None not in (self.min, self.above) or None not in (self.max, self.below):
            raise ValueError("give only one of `min` and `above`, and one of `max` and `below`")
        if len(self.limits) == 2 and operator.gt(*self.limits.values()):
            raise ValueError("the range is empty; swap its bounds")
        return self


def _parse_condition(rule: Any) -> Any:
    """Validate a mapping as a `Condition`, so that its error is not also reported for a list."""
    return Condition.model_validate(rule) if isinstance(rule, dict) else rule


def _stringify_recoding(values: Any) -> Any:
    if not isinstance(values, dict):
        return values

    def format_cell(value: Any) -> Any:
        return str(value) if isinstance(value, bool) else "" if value is None else value

    return {format_cell(old): format_cell(new) for old, new in values.items()}


Rule = Annotated[Condition | Strings, BeforeValidator(_parse_condition)]
Recoding = Annotated[dict[str, str], BeforeValidator(_stringify_recoding)]


def get_limits(rule: Rule) -> dict[str, float]:
    """Return the bounds of a range by key, such as `min`. A list of values has none."""
    return rule.limits if isinstance(rule, Condition) else {}


def _validate_tr_seconds(tr: float) -> float:
    if not 0 < tr < MAX_TR_SECONDS:
        raise ValueError(f"must be in seconds, above 0 and below {MAX_TR_SECONDS}; got {tr:g}")
    return tr


class SessionChange(Section):
    """The change from one session to another."""

    change: Strings
    """The baseline and the follow-up."""

    @field_validator("change")
    @classmethod
    def _validate_pair(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(names) != 2:
            raise ValueError(
                f"expected a baseline and a follow-up, such as [1, 2]; got a list of {len(names)}"
            )
        return names


class ParticipantsSpec(Section):
    """The keys that select the subjects and define their target and covariates."""

    participants: PathOrData = None
    """A table, a tuple of paths to tables that are joined by ID, or a table in memory."""
    sheet: Annotated[Strings, BeforeValidator(lambda sheet: () if sheet is None else sheet)] = ()
    rename: dict[str, str] = Field(default_factory=dict)
    """Maps old column names to new ones. All other keys use the new names."""
    recode: dict[str, Recoding] = Field(default_factory=dict)
    """For each column, maps old values to new ones."""
    match: Literal["id", "order"] = "id"
    id: str | None = None
    label: str | None = None
    positive: Rule = ()
    negative: Rule = ()
    classes: Strings = ()
    """Three or more labels, instead of `positive`."""
    target: str | tuple[str, ...] | None = None
    """A continuous column, instead of `label`. A tuple has two or more, the outcomes."""
    where: dict[str, Rule] = Field(default_factory=dict)
    session: SessionChange | str | None = None
    """One session, or the change between two. Without it, sessions are pooled as runs."""
    site: str | None = None
    merge_sites: dict[str, Strings] = Field(default_factory=dict)
    group: str | None = None
    confounds: Strings = ()
    categories: Strings = ()
    """The confounds that are categorical despite numeric values, such as scanner numbers."""
    motion: str | None = None
    """A column of head motion. By default, the confounds files' mean displacement."""
    missing: Strings = ()
    """Additional codes for missing values in the participants table."""
    signed: Strings = ()
    """The columns whose negative values are measurements, and not missing-value codes."""
    tr: float | str | dict[str, float] | None = None

    labels: Column | None = None
    targets: Column | None = None
    ids: Column | None = None
    sites: Column | None = None
    groups: Column | None = None

    @property
    def target_key(self) -> Literal["label", "target"]:
        """`label` for classification, or `target` for regression."""
        return "label" if self.target is None and self.targets is None else "target"

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The columns in `target` if there are several, and otherwise an empty tuple."""
        return self.target if isinstance(self.target, tuple) else ()

    @property
    def target_columns(self) -> tuple[str, ...]:
        if isinstance(self.target, tuple):
            return self.target
        return (self.target or self.label or self.target_key,)

    @property
    def has_cutoff(self) -> bool:
        """Whether the classes are ranges of a score."""
        return bool(get_limits(self.positive) or get_limits(self.negative))

    @property
    def used_columns(self) -> list[str]:
        """The table columns to which the keys refer."""
        targets = self.target_columns if self.target or self.label else ()
        names = (self.id, *targets, self.site, self.group, *self.confounds, *self.where, self.tr)
        return [name for name in (*names, *self.categories, self.motion) if isinstance(name, str)]

    @property
    def table_paths(self) -> tuple[Path, ...]:
        """The paths in `participants`; empty for a table in memory."""
        paths = self.participants if isinstance(self.participants, tuple) else [self.participants]
        return tuple(path for path in paths if isinstance(path, Path))

    @property
    def tr_by_pattern(self) -> dict[str, float]:
        """The entries of `tr` whose keys are file name patterns, such as `CMU_b_*`."""
        by_key = self.tr if isinstance(self.tr, dict) else {}
        return {key: seconds for key, seconds in by_key.items() if "*" in key}

    @property
    def change(self) -> tuple[str, ...]:
        """The baseline and follow-up sessions of a change, and otherwise an empty tuple."""
        return self.session.change if isinstance(self.session, SessionChange) else ()

    @property
    def session_names(self) -> tuple[str, ...]:
        """The sessions that `session` selects."""
        return (self.session,) if isinstance(self.session, str) else self.change

    def get_renamed_column(self, column: str) -> str:
        """Return the name of `column` after `rename` is applied."""
        names = {old.casefold(): new for old, new in self.rename.items()}
        return names.get(column.casefold(), column)

    _normalize_match = field_validator("match", mode="before")(normalize_choice)

    @field_validator("participants")
    @classmethod
    def _validate_participants(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, list | tuple):
            return value
        if value and all(isinstance(item, str | os.PathLike) for item in value):
            return tuple(_PATH_OR_DATA.validate_python(p, context=info.context) for p in value)
        if value and all(isinstance(item, dict) for item in value):
            return value
        raise ValueError("must be the path of a table, or a list of such paths")

    @field_serializer("participants", when_used="json")
    def _serialize_participants(self, value: Any) -> Any:
        if isinstance(value, tuple) and self.table_paths:
            return list(map(str, value))
        return _PATH_OR_DATA.dump_python(value, mode="json")

    @field_validator("target")
    @classmethod
    def _validate_outcomes(cls, target: Any) -> Any:
        if not isinstance(target, tuple):
            return target
        if not target or not all(name.strip() for name in target):
            raise ValueError("expected a column or a list of columns, such as [bprs, sofas]")
        for index, name in enumerate(target):
            if has_column(target[:index], name):
                raise ValueError(f"{name!r} is listed twice; keep one")
        return target if len(target) > 1 else target[0]

    @field_validator("positive", "negative")
    @classmethod
    def _reject_empty_condition(cls, rule: Rule) -> Rule:
        if rule == Condition():
            raise ValueError("give a label, a list of labels, or a cut-off such as {min: 20}")
        return rule

    @field_validator("session", mode="before")
    @classmethod
    def _parse_session(cls, session: Any) -> Any:
        if isinstance(session, dict):
            return SessionChange.model_validate(session)
        if isinstance(session, bool | list | tuple) or session == "":
            raise ValueError(
                f"expected one session, or {{change: [BASELINE, FOLLOW_UP]}}; got "
                f"{format_value(session)}. To pool some sessions as runs, list them under `where`"
            )
        return session

    @field_validator("tr")
    @classmethod
    def _validate_tr(cls, tr: Any) -> Any:
        if isinstance(tr, str) and (seconds := re.fullmatch(r"(\d+(?:[.,]\d+)?) ?s?", tr)):
            tr = float(seconds[1].replace(",", "."))
        if isinstance(tr, dict):
            return {site: _validate_tr_seconds(seconds) for site, seconds in tr.items()}
        return _validate_tr_seconds(tr) if isinstance(tr, float) else tr

    @field_validator("classes")
    @classmethod
    def _validate_class_count(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if len(classes) in (1, 2):
            raise ValueError(
                "needs a list of three or more labels. For two, name the patients' label as "
                "`positive` and the controls' as `negative`"
            )
        if len(classes) > MAX_CLASSES:
            raise ValueError(
                f"{len(classes)} classes exceed the limit of {MAX_CLASSES}. For regression, use "
                "`target`"
            )
        return classes

    @model_validator(mode="after")
    def _validate_columns(self) -> Self:
        for name in self.categories:
            if not has_column(self.confounds, name):
                raise ValueError(f"`categories`: {name} is not among the `confounds`; add it there")
        class_keys = [k for k in ("label", "labels", "positive", "negative") if getattr(self, k)]
        if self.target_key == "target" and (class_keys or self.classes):
            raise ValueError(
                f"`target` is for regression, and `{(class_keys or ['classes'])[0]}` is for "
                "classification. Remove one. To select the subjects of one class, use `where`"
            )
        if self.outcomes and self.targets is not None:
            raise ValueError(
                "`targets` holds one outcome, but `target` lists several. Remove `targets`, and "
                "give the outcomes as columns of `participants`"
            )
        if self.classes and (self.positive or self.negative):
            raise ValueError("`classes` replaces `positive` and `negative`. Remove those")
        return self


class DatasetSpec(ScansSpec, ParticipantsSpec):
    """An entry of a study's `datasets`."""

    name: str = Field(min_length=1)
    atlases: dict[str, ScansSpec] = Field(default_factory=dict)
    """Several parcellations of the same subjects. Each inherits the dataset's keys."""
    simulate: dict[str, Any] | None = None
    cache: StudyPath | None = None

    @property
    def used_columns(self) -> list[str]:
        """Also the columns that take precedence over `{site}` and `{group}` in the path."""
        placeholders = get_placeholders(self.data) if isinstance(self.data, Path) else set()
        implied = [key for key in ("site", "group") if getattr(self, key) is None]
        return [*super().used_columns, *(key for key in implied if key in placeholders)]

    @property
    def specs_by_atlas(self) -> dict[str, Self]:
        """A single-atlas spec per atlas name. Without `atlases`, the only name is empty."""
        specs = {name: self._override_scans(scans) for name, scans in self.atlases.items()}
        return specs or {"": self}

    @property
    def cohort_names(self) -> list[str]:
        """The dataset's names in the results: one per outcome, or else only `name`."""
        return [format_outcome_name(self.name, outcome) for outcome in self.outcomes] or [self.name]

    @property
    def cache_directory(self) -> Path:
        """The directory for downloads and for signals extracted from images."""
        return self.cache or get_cache_directory()

    def build_scan_specs(self, denoising_labels: Sequence[str]) -> dict[str, Self]:
        """Return `specs_by_atlas`, and a spec for each atlas and label that can apply to it."""
        specs = self.specs_by_atlas
        for label, (atlas, spec) in product(denoising_labels, list(specs.items())):
            try:
                denoise = spec.denoise.override(label)
            except ValidationError as error:
                message = "; ".join(format_validation_errors(error, {}))
                raise InputError(
                    f"`denoise`, combined with a method's {label}: {message}."
                ) from None
            if spec.matrices is None and (spec.has_confounds_files or not denoise.needs_confounds):
                specs[format_scans_key(atlas, label)] = spec.model_copy(update={DENOISE: denoise})
        return specs

    def _override_scans(self, scans: ScansSpec) -> Self:
        keys = {key: getattr(scans, key) for key in scans.model_fields_set}
        for key, value in keys.items():
            if isinstance(value, Section) and (inherited := getattr(self, key)):
                keys[key] = inherited.model_copy(update=value.model_dump(exclude_unset=True))
        return self.model_copy(update=keys | {"atlases": {}})

    @field_serializer("atlases", when_used="json")
    def _serialize_atlases(self, atlases: dict[str, ScansSpec]) -> dict[str, Any]:
        """Serialize each atlas with its inherited keys, which replace its defaults."""
        keys = set(ScansSpec.model_fields)
        specs = self.specs_by_atlas
        return {name: specs[name].model_dump(mode="json", include=keys) for name in atlases}

    @field_validator("atlases")
    @classmethod
    def _validate_atlas_names(cls, atlases: dict[str, ScansSpec]) -> dict[str, ScansSpec]:
        for name in atlases:
            if name.casefold() == ALL_ATLASES or not re.fullmatch(r"\w[\w.+-]*", name):
                raise ValueError(
                    f"{name!r} cannot name an atlas. Use one word other than `{ALL_ATLASES}`, "
                    "such as cc200"
                )
        folded = {name.casefold(): scans for name, scans in atlases.items()}
        if len(folded) < len(atlases):
            raise ValueError("two names differ only in letter case; rename one")
        return folded

    @field_validator("simulate")
    @classmethod
    def _fill_simulator_arguments(cls, overrides: dict[str, Any] | None) -> dict[str, Any] | None:
        if overrides is None:
            return None
        parameters = inspect.signature(simulate_cohort).parameters
        arguments = {name: parameter.default for name, parameter in parameters.items()}
        for key, value in overrides.items():
            if key.casefold() not in parameters:
                raise ValueError(f"unknown key {key!r}. {suggest_closest_name(key, parameters)}")
            arguments[key.casefold()] = np.asarray(value, dtype=object).tolist()
        return arguments

    @model_validator(mode="after")
    def _validate_atlases(self) -> Self:
        specs = self.specs_by_atlas
        if self.session and not all(isinstance(spec.data, Path) for spec in specs.values()):
            raise ValueError("`session` needs a file per scan, as in sub-{id}_ses-{session}.csv")
        if self.simulate is not None and self.atlases:
            raise ValueError("the simulator generates one atlas; remove `atlases`")
        for name, spec in specs.items():
            try:
                spec._check_keys()
            except ValueError as error:
                raise ValueError(f"atlases.{name}: {error}" if name else error) from None
        if len({spec.matrices is None for spec in specs.values()}) > 1:
            raise ValueError("`atlases`: give `matrices` for every atlas, or for none")
        if len({(spec.is_raw, spec.directed) for spec in specs.values()}) > 1:
            keys = "`values: raw` and `directed`"
            raise ValueError(f"`atlases`: give {keys} for every atlas, or for none")
        return self

    def _check_edge_keys(self) -> None:
        if self.edge_diagonal is not None and not self.edge_order:
            raise ValueError("`edge_diagonal` applies to vectors of edges; add `edge_order`")
        if self.edge_order and self.values == "covariance":
            raise ValueError("covariances need their variances: save full matrices, not edges")
        if self.directed and self.values not in (None, "raw"):
            raise ValueError(f"`directed` needs `values: raw`; got `values: {self.values}`")
        if self.directed and self.edge_order and not self.edge_order.startswith("all"):
            raise ValueError(
                f"`edge_order: {self.edge_order}` is one triangle, and `directed` needs both. "
                "Write `all-by-row` or `all-by-column`"
            )

    def _check_denoising_keys(self) -> None:
        files = self.confounds_files
        if self.matrices is not None and (self.is_denoised or files is not None):
            raise ValueError("`denoise` and `confounds_files` apply to `series` and `images` only")
        if paths := [name for name in self.confounds if "{id}" in name.casefold()]:
            raise ValueError(f"`confounds` lists columns; give {paths[0]} as `confounds_files`")
        pair = files, self.data
        are_patterns = all(map(is_id_pattern, pair))
        if files is not None and not are_patterns and any(isinstance(p, Path | None) for p in pair):
            raise ValueError(
                "`confounds_files` and the scans must both be paths with {id}, or both be in memory"
            )

    def _check_keys(self) -> None:
        if self.simulate is not None and (self.classes or self.target_key == "target"):
            raise ValueError(
                "the simulator generates the target: write `simulate: {target: regression}` or "
                "`simulate: {target: multiclass}`"
            )
        source_keys = [key for key in SOURCE_KEYS if getattr(self, key) is not None]
        if len(source_keys) != 1:
            description = " and ".join(source_keys) or "none"
            raise ValueError(f"give exactly one of {', '.join(SOURCE_KEYS)}; got {description}")
        self._check_denoising_keys()
        if self.matrices is None and (self.values or self.edge_order or self.directed):
            raise ValueError("`values`, `directed` and `edge_order` apply to `matrices` only")
        self._check_edge_keys()
        if self.matrices is not None and (self.drop_frames or self.frames or self.outliers):
            raise ValueError("matrices have no frames: remove drop_frames, frames and outliers")
        if self.outliers is not None and not isinstance(self.outliers, Path):
            raise ValueError("`outliers` must be a path; in arrays, fill censored frames with NaN")
        if self.one_means and self.outliers is None:
            raise ValueError("`one_means` applies to the files that `outliers` names")
        if self.tr_by_pattern and not (is_id_pattern(self.series) or self.abide):
            raise ValueError("`tr` takes a pattern with * only where `series` has {id}")
