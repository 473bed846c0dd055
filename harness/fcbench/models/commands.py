"""`fit` and `predict`: training a method on a study's dataset, and scoring new datasets."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from fcbench.atomic import write_atomically
from fcbench.cohorts.cohort import Cohort, Exclusion
from fcbench.cohorts.loading import load_atlases, load_cohort, load_cohorts
from fcbench.cohorts.participants.sessions import canonicalize_session
from fcbench.cohorts.spec import DatasetSpec, SessionChange
from fcbench.console import PlainConsole
from fcbench.errors import InputError, prefix_errors
from fcbench.evaluation.evaluation import compute_key
from fcbench.evaluation.plan import DatasetPlan, plan_dataset, plan_datasets
from fcbench.formatting import (
    DENOISE,
    format_scans_key,
    format_transfer_name,
    format_truncated_list,
    join_words,
    list_atlas_names,
    parse_scans_key,
    suggest_closest_name,
)
from fcbench.models.flags import FLAGS_COLUMN
from fcbench.models.model import Model
from fcbench.models.schema import Preprocessing, Schema, match_atlases
from fcbench.models.storage import Provenance, Validation, check_model_directory, check_saveable
from fcbench.models.subjects import PredictionParser, build_parsers, record_file_format
from fcbench.models.tracking import ModelLogger, select_configuration
from fcbench.models.training import build_catalogue, load_stages
from fcbench.models.validation import get_metric_columns, validate_predictions
from fcbench.readers.bids import parse_session
from fcbench.readers.files import match_files
from fcbench.readers.tables import find_column
from fcbench.results.directory import MANIFEST_FILE, load
from fcbench.results.files import to_csv
from fcbench.results.recompute import apply_tokens, read_tokens
from fcbench.results.results import Results
from fcbench.splits.folds import CrossValidation
from fcbench.statistics.samples import get_interval_columns
from fcbench.study.atlas_matching import match_atlas_names, resolve_atlas_aliases
from fcbench.study.configurations import Configuration, build_configurations
from fcbench.study.labels import format_label, format_parameter_value, format_parameters
from fcbench.study.study import Study, StudySource, load_study
from fcbench.tasks.binary import BinaryTask
from fcbench_services.domain.stages import Stages

DEFAULT_RESULTS_DIRECTORY = Path("results")
_KEY_COLUMNS = ["dataset", "id"]


def fit(
    study: StudySource,
    method: str,
    out: str | os.PathLike[str] | None = None,
    *,
    dataset: str | None = None,
    outcome: str | None = None,
    cell: Mapping[str, Any] | None = None,
    results: str | os.PathLike[str] | None = None,
    upload: bool = False,
) -> Model:
    """Tune and train one of a study's methods on all subjects of a dataset.

    Parameters
    ----------
    study : path, mapping or Study
    method : str
        Its name in the study.
    out : path, optional
        The directory to save the model in.
    dataset : str, optional
        Needed where the study has several, unless `cv.train` names one.
    outcome : str, optional
        The column to predict. Needed where the dataset's `target` lists several.
    cell : mapping, optional
        For a swept method, the values to use, such as `{"window": 40}`.
    results : path, optional
        The study's result directory; by default `results`, if that exists. The model records the
        method's cross-validated result, if it came from the same data, settings and splits.
        With `out`, the model is also logged to that directory's MLflow store.
    upload : bool
        Log it to the store of `tracking.uri` too. A model that contains subjects' data needs
        `share_subjects`.
    """
    study = load_study(study)
    if out is not None:
        check_model_directory(Path(out))
    results_directory = Path(results or DEFAULT_RESULTS_DIRECTORY)
    has_results = results or (results_directory / MANIFEST_FILE).is_file()
    study_results = load(results_directory) if has_results else None
    with prefix_errors(study.origin):
        plugins = study.read_plugins()
        registry = load_stages(plugins)
        stages = build_catalogue(registry)
        study = _drop_external_methods(study, method, stages)
        source, outcome_index = _find_dataset(study, dataset, outcome)
        # Methods have the same names and cells for every task, so this needs no data yet.
        configurations = build_configurations(
            study, stages, BinaryTask(), list(source.specs_by_atlas)
        )
        requested = _find_configuration(configurations, method, cell or {})
        # All methods are planned, so that the subjects and scan lengths are those of the study.
        is_cross_dataset = study.cv.scheme == "cross-dataset"
        cv = CrossValidation(folds=2, repeats=1) if is_cross_dataset else study.cv
        cohort = load_cohorts(source, study.denoising_labels)[outcome_index]
        configurations = build_configurations(study, stages, cohort.task, list(cohort.atlases))
        if not cohort.scans.keys() >= set(list_atlas_names(requested.spec.list_atlases())):
            # It may be another dataset's name for one of this cohort's atlases.
            all_names = match_atlas_names([load_cohorts(spec)[0] for spec in study.datasets])
            names = all_names[[spec.name for spec in study.datasets].index(source.name)]
            configurations = resolve_atlas_aliases(configurations, names, all_names)
        [plan] = plans = [plan_dataset(cohort, configurations, cv, stages)]
        for skipped in _find_planned(plan.skipped, requested):
            raise InputError(f"{method} cannot be fitted: {plan.skipped[skipped]}.")
        if is_cross_dataset and study_results:
            plans = list(_plan_transfers(study, cohort, stages))
        cohort = plan.evaluation.cohort
        [configuration] = _find_planned(plan.evaluation.configurations, requested)
        if out is not None:
            check_saveable(configuration.spec, registry, plugins)
        plans = [apply_tokens(plan, read_tokens(results_directory), stages) for plan in plans]
        validations = dict(_find_validations(study_results, plans, requested))
        manifest = study_results.manifest if study_results else None
        logger = ModelLogger(study, results_directory, manifest, [*validations.values()], upload)
        logger.check_upload(is_saved=out is not None)
        task = replace(cohort.task, pairing="fold")
        model = Model(configuration.spec, task, cv=study.cv, plugins=plugins, device=study.device)
        model.fit(cohort)
    model.schema_.merge_sites = source.merge_sites
    model.schema_.missing_codes = source.missing
    scan_specs = source.build_scan_specs(study.denoising_labels)
    for name, atlas in model.schema_.atlases.items():
        atlas.preprocessing = Preprocessing.from_dataset(scan_specs[name])
        record_file_format(atlas, scan_specs[name], cohort.scans[name])
    model.provenance_ = Provenance(
        study=study.name,
        dataset=cohort.name,
        method=configuration.method,
        params=json.loads(configuration.params),
        chosen=configuration.choices[model.fitted_.chosen],
        n_excluded=len(cohort.excluded),
        validation=[_summarize_validation(*item) for item in validations.items()],
        device=configuration.device,
    )
    if out is not None:
        model.save(out)
        model.links_ = logger.log_model(Path(out), cohort)
    return model


def _drop_external_methods(study: Study, method: str, stages: Stages) -> Study:
    """Drop the methods that need an external service, whose stages a model cannot contain."""
    if not study.services.resolve_endpoints():
        return study
    local = []
    for entry in study.methods:
        try:
            build_configurations(study.override(methods=[entry]), stages, BinaryTask())
            local.append(entry)
        except InputError as error:
            if entry.label.casefold() == method.casefold():
                raise InputError(
                    f"{error} A model cannot contain the stages of an external service."
                ) from None
    return study.override(methods=local or study.methods)


def _find_configuration(
    configurations: Sequence[Configuration], method: str, cell: Mapping[str, Any]
) -> Configuration:
    named = [c for c in configurations if c.method.casefold() == method.casefold()]
    if not named:
        valid_names = (configuration.method for configuration in configurations)
        raise InputError(
            f"`methods` has no {method!r}. {suggest_closest_name(method, valid_names)}"
        )
    values = {configuration: json.loads(configuration.params) for configuration in named}
    matching = [
        c for c in named if all(_matches_value(values[c].get(k, ...), cell[k]) for k in cell)
    ]
    matching = [c for c in matching if all(values[c][k] == cell[k] for k in cell)] or matching
    matching = [c for c in matching if values[c].keys() == cell.keys()] or matching
    if len(matching) == 1:
        return matching[0]
    labels = (format_label(c.method, values[c]) for c in matching or named)
    options = f"It has {format_truncated_list(labels)}."
    if not matching:
        raise InputError(f"{method} has no cell with {format_parameters(cell)}. {options}")
    raise InputError(f"{method} has several cells; name one with `--cell NAME=VALUE`. {options}")


def _matches_value(value: Any, requested: Any) -> bool:
    """Compare two values or their labels. A stage's name matches it with any parameters."""
    names = list(value) if isinstance(value, dict) else []
    labels = [] if value is ... else [format_parameter_value(value), *names]
    return bool(value == requested or str(requested).casefold() in map(str.casefold, labels))


def _find_dataset(study: Study, name: str | None, outcome: str | None) -> tuple[DatasetSpec, int]:
    """Return the dataset and the index of its outcome. `name` may include it, as in the results."""
    name = name or study.cv.train
    if not name and len(study.datasets) > 1:
        names = format_truncated_list(dataset.name for dataset in study.datasets)
        raise InputError(f"name the dataset to train on with `--dataset`: {names}.")
    spec = next((d for d in study.datasets if not name or name in d.cohort_names), None)
    spec = spec or study.get_dataset(str(name))
    if outcome is None and (name in spec.cohort_names or not spec.outcomes):
        return spec, spec.cohort_names.index(name or spec.name)
    if outcome is None:
        names = format_truncated_list(spec.outcomes)
        raise InputError(f"name the outcome to predict with `--outcome`: {names}.")
    if not (column := find_column(spec.target_columns, outcome)):
        hint = suggest_closest_name(outcome, spec.target_columns)
        raise InputError(f"--outcome: dataset {spec.name} does not predict {outcome!r}. {hint}")
    return spec, spec.target_columns.index(column)


def _plan_transfers(study: Study, train: Cohort, stages: Stages) -> Iterator[DatasetPlan]:
    """Yield the cross-dataset plans that train on `train`, with its target."""
    cohorts = [c for spec in study.datasets for c in load_cohorts(spec, study.denoising_labels)]
    names = {format_transfer_name(train.dataset_name, spec.name) for spec in study.datasets}
    for plan in plan_datasets(cohorts, study, stages):
        merged = plan.evaluation.cohort
        has_target = find_column([merged.task.target_name], train.task.target_name)
        if merged.dataset_name in names and (has_target or not merged.outcome_of):
            yield plan


def _find_planned(
    planned: Iterable[Configuration], requested: Configuration
) -> list[Configuration]:
    """Find `requested` among the configurations that were adapted to a dataset."""
    return [c for c in planned if (c.method, c.params) == (requested.method, requested.params)]


def _find_validations(
    results: Results | None, plans: Iterable[DatasetPlan], requested: Configuration
) -> Iterator[tuple[str, Results]]:
    """Yield each plan's dataset and result of `requested`, if `results` has one with equal keys."""
    if results is None:
        return
    for evaluation in (plan.evaluation for plan in plans):
        keys = {
            compute_key(evaluation.compute_result_keys(c))
            for c in _find_planned(evaluation.configurations, requested)
        }
        records = [record for record in results.manifest.configurations if record.key in keys]
        # Methods with equal stages have equal keys, and the model belongs to its own run.
        for record in sorted(records, key=lambda record: record.method != requested.method):
            selected = select_configuration(results, record)
            if selected.summary[evaluation.cohort.task.ranking_metric].notna().any():
                yield evaluation.cohort.name, selected
                break


def _summarize_validation(dataset: str, results: Results) -> Validation:
    [row] = results.summary.to_dict("records")
    metrics = get_interval_columns(*results.manifest.tasks[row["dataset"]].metrics)
    return Validation(
        dataset=dataset,
        cv=results.manifest.protocol.model_dump(exclude={"equivalence_margin"}),
        n_people=row["n"],
        metrics={name: None if pd.isna(row[name]) else row[name] for name in metrics},
    )


def predict(
    model: Model | str | os.PathLike[str],
    study: StudySource,
    out: str | os.PathLike[str] | None = None,
    *,
    dataset: str | None = None,
    trust_plugins: bool = False,
    quiet: bool = False,
) -> pd.DataFrame:
    """Score the subjects of a study's datasets, and validate the model on any that have targets.

    Parameters
    ----------
    model : Model or path
        A fitted model, or its directory.
    study : path, mapping or Study
        Only its `datasets` are needed.
    out : path, optional
        The CSV file to write. It replaces only an earlier file of predictions. Any metrics go
        beside it, as `predictions-metrics.csv` for `predictions.csv`.
    dataset : str, optional
        The one dataset to score; by default, all.
    trust_plugins : bool
        Whether the plug-ins of a saved model may run.
    quiet : bool
        Do not print the metrics, the excluded subjects or the notes on flags.

    Returns
    -------
    DataFrame
        A row per subject, with `dataset`, `id`, `predicted`, `score`, `probability` and `flags`.
        Its `attrs["metrics"]` lists a dict for each dataset with targets: `dataset`, `n`, and every
        metric with its 95% CI, named as in a study's summary.
    """
    if not isinstance(model, Model):
        model = Model.load(model, trust_plugins=trust_plugins)
    if out is not None:
        _check_prediction_file(Path(out), [*_KEY_COLUMNS, *model.columns])
    study, tables, metrics = load_study(study, needs_methods=False), [], []
    console = PlainConsole(stderr=True, quiet=quiet)
    with prefix_errors(study.origin):
        for spec in [study.get_dataset(dataset)] if dataset else study.datasets:
            with model.schema_.explain_transposed(partial(load_cohort, spec, labelled=False)):
                cohort, source = _load_scorable_cohort(spec, model)
            with prefix_errors(f"dataset {spec.name}"):
                table = model.predict_table(cohort)
            console.print(f"{spec.name}: scored {len(cohort)}.", soft_wrap=True)
            row, sentences = validate_predictions(model, cohort, table, source)
            metrics += [row] if row else []
            # The user asked to leave out those outside `where`.
            excluded = [e for e in cohort.excluded if not e.kind.startswith("outside `where`")]
            for sentence in (*cohort.notes, *_describe_exclusions(excluded), *sentences):
                console.print(f"  {sentence}", soft_wrap=True)
            tables.append(
                table.assign(dataset=spec.name, id=cohort.ids)[[*_KEY_COLUMNS, *table.columns]]
            )
    predictions = pd.concat(tables, ignore_index=True)
    predictions.attrs["metrics"] = metrics
    if out is not None:
        metric_table = pd.DataFrame(metrics, columns=get_metric_columns(model.task))
        _write_prediction_files(Path(out), predictions, metric_table)
    return predictions


def get_metrics_path(prediction_path: Path) -> Path:
    return prediction_path.with_name(f"{prediction_path.stem}-metrics.csv")


def _write_prediction_files(path: Path, predictions: pd.DataFrame, metrics: pd.DataFrame) -> None:
    """Delete any earlier metrics first, so that they never lie beside other predictions."""
    metrics_path = get_metrics_path(path)
    if _has_header(metrics_path, metrics.columns):
        metrics_path.unlink()
    elif len(metrics) and os.path.lexists(metrics_path):
        raise InputError(
            f"{metrics_path} exists, and is not a file of metrics. Choose another `--out`."
        )
    write_atomically(path, to_csv(predictions))
    if len(metrics):
        write_atomically(metrics_path, to_csv(metrics))


def _load_scorable_cohort(spec: DatasetSpec, model: Model) -> tuple[Cohort[Any], PredictionParser]:
    """Load the scorable subjects of `spec` with the model's preprocessing, and keep their rows."""
    schema = model.schema_
    confound_names = tuple(confound.name for confound in schema.confounds)
    # As `categories` only, so that the table's reader infers no missing code in these columns.
    keys = {
        "confounds": (),
        "categories": confound_names,
        "missing": spec.missing + schema.missing_codes,
    }
    spec = _apply_model_session(spec, schema)
    by_atlas = spec.model_copy(update=keys).specs_by_atlas
    datasets, notes, parsers = {}, [], build_parsers(schema)
    used, trained = (" to ".join(names) for names in (spec.session_names, schema.session))
    if used and canonicalize_session(used) != canonicalize_session(trained):
        notes.append(f"`session` is {used}, and was {trained or 'not set'} in training.")
    with prefix_errors(f"dataset {spec.name}"):
        for model_atlas, dataset_atlas in match_atlases(schema.atlases, by_atlas).items():
            dataset = _override_denoising(by_atlas[dataset_atlas], parse_scans_key(model_atlas)[1])
            datasets[model_atlas], atlas_notes = schema.preprocessing[model_atlas].apply_to(dataset)
            notes += atlas_notes
        try:
            cohort = load_atlases(datasets, labelled=False, parsers=parsers)
        except InputError as error:
            raise InputError(f"{error}\n{_describe_requirements(schema, spec)}") from None
        cohort = model.admit(replace(cohort, notes=(*cohort.notes, *dict.fromkeys(notes))))
        if not len(cohort):
            reasons = _describe_exclusions(cohort.excluded)
            raise InputError(" ".join(["no subject can be scored.", *reasons]))
    return cohort, parsers[next(iter(datasets))]  # The first atlas gives the cohort its IDs.


def _apply_model_session(spec: DatasetSpec, schema: Schema) -> DatasetSpec:
    """Default to the model's `session`, unless it is a single one and the files offer no choice."""
    is_selected = "session" in {*spec.model_fields_set, *map(str.casefold, spec.where)}
    paths = [d.data for d in spec.specs_by_atlas.values() if isinstance(d.data, Path)]
    if is_selected or not (schema.session and paths):
        return spec
    if schema.is_change:
        return spec.model_copy(update={"session": SessionChange(change=schema.session)})
    if len({parse_session(file) for file in match_files(paths[0])}) > 1:
        return spec.model_copy(update={"session": schema.session[0]})
    return spec


def _override_denoising(spec: DatasetSpec, label: str) -> DatasetSpec:
    """Apply the method's `denoise` to the dataset's, if it has one, as in a study."""
    if not (label and spec.matrices is None and DENOISE in spec.model_fields_set):
        return spec
    return spec.build_scan_specs([label]).get(format_scans_key("", label), spec)


def _describe_requirements(schema: Schema, spec: DatasetSpec) -> str:
    """Describe what the model needs, as a hint for a dataset `spec` that cannot be read."""
    regions = join_words(
        f"{len(atlas.regions)} regions"
        + (f" ({atlas_name})" if (atlas_name := name or atlas.preprocessing.atlas) else "")
        for name, atlas in schema.atlases.items()
    )
    hint = f"The model needs {regions}"
    if schema.confounds:
        confounds = format_truncated_list(confound.name for confound in schema.confounds)
        hint += f", and the confounds {confounds}. `rename` gives a column the model's name for it"
    if isinstance(spec.data, Path) and spec.data.is_file():
        hint += f". If the file is one subject's, write {spec.data.with_stem('{id}')}"
    return f"{hint}."


def _describe_exclusions(excluded: Iterable[Exclusion]) -> Iterator[str]:
    by_kind = defaultdict(list)
    for exclusion in excluded:
        by_kind[exclusion.kind].append(exclusion)
    for kind, exclusions in by_kind.items():
        reason = exclusions[0].reason if len(exclusions) == 1 else kind
        subject_ids = format_truncated_list((exclusion.id for exclusion in exclusions), 4)
        yield f"Not scored ({reason}): {subject_ids}."


def _check_prediction_file(file: Path, columns: list[str]) -> None:
    # Release 0.2.0 wrote no flags.
    headers = (columns, [name for name in columns if name != FLAGS_COLUMN])
    if os.path.lexists(file) and not any(_has_header(file, header) for header in headers):
        raise InputError(
            f"{file} exists, and is not a file of predictions. Choose another `--out`."
        )


def _has_header(file: Path, columns: Iterable[str]) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.readline(2**16) == to_csv(pd.DataFrame(columns=list(columns)))
