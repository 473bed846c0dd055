"""The manifest, and the tables of subjects, regions and demographics."""

import json
import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import pandas as pd

from fcbench.cohorts.cohort import Cohort, Regions
from fcbench.cohorts.participants.sessions import describe_sessions
from fcbench.evaluation.evaluation import Evaluation, compute_key
from fcbench.evaluation.view_plans import plan_view
from fcbench.formatting import list_atlas_names
from fcbench.results.manifest import (
    ConfigurationRecord,
    DatasetRecord,
    Manifest,
    SplitRecord,
    StageRecord,
)
from fcbench.session import Session
from fcbench.statistics.descriptive import summarise_demographics
from fcbench.statistics.samples import ValidationProtocol
from fcbench.study.adaptation import masks_constant_regions
from fcbench.study.atlas_matching import SharedNames, match_atlas_names
from fcbench.study.configurations import Configuration
from fcbench.study.labels import format_label, is_frames_parameter, select_view_stages
from fcbench.study.model_spec import ParameterSlot
from fcbench.study.scan_lengths import cut_runs
from fcbench_services.domain.parameters import ValueType
from fcbench_services.domain.people import WHOLE_BRAIN, Kind
from fcbench_services.domain.stages import Stages, Trait

LIBRARIES = (
    *("fcbench", "grpcio", "igraph", "mlflow", "nilearn", "numba"),
    *("numpy", "pandas", "scikit-learn", "scipy"),
)


def get_installed_versions(*optional_libraries: str) -> dict[str, str]:
    """Return the versions of Python, `LIBRARIES` and the `optional_libraries` that are installed.

    An optional library may be installed only in a remote service.
    """
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    for name in dict.fromkeys(optional_libraries):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def build_manifest(session: Session) -> Manifest:
    study, folds = session.study, session.plans[0].evaluation.folds
    repeats = len({fold.repeat for fold in folds})
    evaluations = [plan.evaluation for plan in session.plans]
    libraries = [name for e in evaluations for c in e.configurations for name in c.libraries]
    shared_atlases = match_atlas_names([evaluation.cohort for evaluation in evaluations])
    return Manifest(
        name=study.name,
        study=study.model_dump(mode="json"),
        protocol=ValidationProtocol(
            scheme=study.cv.scheme,
            folds=len(folds) // repeats,
            repeats=repeats,
            inner_folds=study.cv.inner_folds,
            seed=study.cv.seed,
            equivalence_margin=study.equivalence_margin,
        ),
        versions=get_installed_versions(*libraries, *["torch"] * (study.device != "cpu")),
        device=study.device,
        gpus=session.list_gpu_names(),
        datasets=list(map(_record_dataset, evaluations, shared_atlases, strict=True)),
        configurations=[
            _record_configuration(plan.evaluation, configuration, session.stages)
            for plan in session.plans
            for configuration in (*plan.evaluation.configurations, *plan.skipped)
        ],
    )


def build_subject_table(cohort: Cohort) -> pd.DataFrame:
    task = cohort.task
    columns = {"id": cohort.ids, task.target_column: cohort.target, "site": cohort.sites}
    included = pd.DataFrame(columns | {"group": cohort.groups})
    included = included.astype({task.target_column: task.target_dtype, "group": "Int64"})
    excluded = pd.DataFrame(map(tuple, cohort.excluded), columns=["id", "reason"], dtype="str")
    tables = [included.assign(included=True, reason=""), excluded.assign(included=False)]
    return pd.concat(tables, ignore_index=True).assign(dataset=cohort.name)


def build_region_table(cohort: Cohort) -> pd.DataFrame:
    tables = []
    for atlas, scans in cohort.atlases.items():
        names, coordinates = scans.regions.names, scans.regions.coordinates
        table = pd.DataFrame(
            np.nan if coordinates is None else coordinates, range(len(names)), list("xyz")
        )
        table = table.assign(atlas=atlas, region=table.index + 1, name=names)
        tables.append(table.assign(network=_format_region_networks(scans.regions)))
    return pd.concat(tables, ignore_index=True).assign(dataset=cohort.name)


def build_demographics_table(evaluation: Evaluation) -> pd.DataFrame:
    cohort, fold = evaluation.cohort, evaluation.folds[0]
    samples = {"": np.arange(len(cohort))}
    if evaluation.cv.scheme == "cross-dataset":
        samples = {"training": fold.train, "test": fold.test}
    tables = [
        summarise_demographics(cohort, rows).assign(sample=name) for name, rows in samples.items()
    ]
    return pd.concat(tables, ignore_index=True).assign(dataset=cohort.name)


def _format_region_networks(regions: Regions) -> list[str]:
    """Return each region's network names, joined with + as in an atlas table."""
    region_networks: list[list[str]] = [[] for _ in regions.names]
    for name, members in regions.networks.items():
        for region in members if name != WHOLE_BRAIN else ():
            region_networks[region].append(name)
    return list(map("+".join, region_networks))


def _record_dataset(evaluation: Evaluation, shared_atlases: SharedNames) -> DatasetRecord:
    cohort = evaluation.cohort
    subjects = [subject for scans in cohort.scans.values() for subject in scans.subjects]
    frames = [len(run.valid) for s in subjects for run in s.runs if s.kind is Kind.SERIES]
    masks = [run.valid for s in cohort.subjects for run in s.runs if s.kind is Kind.SERIES]
    is_valid = np.concatenate([np.empty(0, bool), *masks])
    in_verdict = {finding.text for finding in cohort.findings if finding.in_verdict}
    return DatasetRecord(
        name=cohort.name,
        outcome_of=cohort.outcome_of,
        digest=cohort.digest,
        task=cohort.task,
        n_people=len(cohort),
        people=cohort.task.describe_subjects(cohort.target),
        n_regions=len(cohort.regions.names),
        atlases={name: len(scans.regions.names) for name, scans in cohort.atlases.items() if name},
        denoising_labels=cohort.denoising_labels,
        shared_atlases=shared_atlases,
        frames=(min(frames), max(frames)) if frames else None,
        is_raw=cohort.kind is Kind.RAW_MATRIX,
        repetition_times=sorted({subject.tr for subject in subjects if subject.tr}),
        confounds=list(cohort.confounds),
        session_count=len(cohort.session_names),
        notes=[*describe_sessions(cohort), *(n for n in cohort.notes if n not in in_verdict)],
        findings=list(cohort.findings),
        exclusion_kinds=[exclusion.kind for exclusion in cohort.excluded],
        quality_measures=list(cohort.quality.varying_measures),
        censored_frames=(int((~is_valid).sum()), len(is_valid)),
        splits=_record_splits(evaluation),
        preparations={key: list(scans.preparations) for key, scans in cohort.scans.items()},
        network_sizes={
            atlas: {name: len(members) for name, members in scans.regions.networks.items()}
            for atlas, scans in cohort.atlases.items()
        },
    )


def _record_splits(evaluation: Evaluation) -> SplitRecord:
    sites = evaluation.cohort.covariates.sites
    inner = [split.inner_folds for split in evaluation.splits if split.inner_folds]
    return SplitRecord(
        repeat_count=len({fold.repeat for fold in evaluation.folds}),
        split_count=len(evaluation.folds),
        is_rebalanced=any(fold.is_rebalanced for fold in evaluation.folds),
        inner_fold_counts=sorted({len(folds) for folds in inner}),
        inner_by_site_count=sum(
            not any(np.isin(sites[fold.test], sites[fold.train]).any() for fold in folds)
            for folds in inner
        ),
    )


def _record_configuration(
    evaluation: Evaluation, configuration: Configuration, stages: Stages
) -> ConfigurationRecord:
    frames, minutes = _measure_scan_length(evaluation, configuration)
    return ConfigurationRecord(
        dataset=evaluation.cohort.name,
        method=configuration.method,
        params=configuration.params,
        key=compute_key(evaluation.compute_result_keys(configuration)),
        stages=list(_record_stages(configuration, stages)),
        atlases=[name for name in list_atlas_names(configuration.spec.list_atlases()) if name],
        swept=list(configuration.swept),
        tuned=dict(configuration.tuned),
        threshold=str(configuration.spec.effective_threshold),
        masks_constant_regions=masks_constant_regions(configuration.spec, stages),
        scan_frames=frames,
        scan_minutes=minutes,
    )


def _measure_scan_length(
    evaluation: Evaluation, configuration: Configuration
) -> tuple[float | None, float | None]:
    """Return the mean frames and minutes of a session, in the view that reads the most."""
    cohort = evaluation.cohort
    is_swept = any(map(is_frames_parameter, configuration.swept))
    estimators = {(v.atlas, v.connectivity) for v in configuration.views if v.connectivity}
    if not (is_swept and estimators and configuration in evaluation.configurations):
        return None, None
    by_estimator = [
        [sum(len(run.valid) for run in cut_runs(s, stage)) for s in cohort.scans[atlas].subjects]
        for atlas, stage in estimators
    ]
    frame_counts = np.max(by_estimator, axis=0) / (len(cohort.change) or 1)
    minutes = np.mean(frame_counts * [s.tr or np.nan for s in cohort.subjects]) / 60
    return float(frame_counts.mean()), None if np.isnan(minutes) else float(minutes)


def _record_stages(configuration: Configuration, stages: Stages) -> Iterator[StageRecord]:
    for member in configuration.members:
        name = format_label(member.method, json.loads(member.params))
        for record in _record_stages(member, stages):
            yield record.model_copy(update={"view": member.method, "member": name})
    records: list[StageRecord] = []
    for variant in configuration.variants or [configuration]:
        values = json.loads(variant.params) if configuration.variants else {}
        for record in _record_pipeline(variant, stages, is_stack=bool(configuration.members)):
            record.variant = select_view_stages(values, record.view)
            if record not in records:
                records.append(record)
    views = list(dict.fromkeys(record.view for record in records))
    yield from sorted(records, key=lambda record: views.index(record.view))


def _record_pipeline(
    configuration: Configuration, stages: Stages, *, is_stack: bool
) -> Iterator[StageRecord]:
    shared = {
        (name, spec.name)
        for name, view in configuration.spec.views
        if not is_stack
        for spec in plan_view(view, stages).shared
        if Trait.LEARNS in stages[spec.name].traits
    }
    tuned_by_slot = configuration.tuned_by_slot
    for view, spec in dict.fromkeys(configuration.spec.iterate_stages()):
        info = stages[spec.name]
        slots = (ParameterSlot(view, spec.name, name) for name, _ in spec.values)
        tuned = {slot.parameter: tuned_by_slot[slot] for slot in slots if slot in tuned_by_slot}
        yield StageRecord(
            view=view,
            name=spec.name,
            version=spec.version,
            summary=info.summary,
            citation=info.citation,
            values={name: value for name, value in spec.values if name not in tuned},
            role=info.role,
            prose=list(info.prose),
            tuned=tuned,
            shares_outer_fit=(view, spec.name) in shared,
            defaults=[p.name for p in info.parameters if spec.get(p.name) == p.default],
            durations=[p.name for p in info.parameters if p.type is ValueType.DURATION],
            directed=info.directed,
            bands=list(info.bands),
        )
