"""The manifest: the record of a run, stored with the tables as `fcbench.json`."""

import json
import re
from collections import defaultdict
from dataclasses import asdict
from itertools import permutations
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, PlainSerializer, PlainValidator, model_validator

from fcbench.cohorts.cohort import Finding, Preparation
from fcbench.formatting import format_scans_key, format_transfer_name
from fcbench.statistics.samples import ConfigurationKey, ValidationProtocol
from fcbench.study.labels import format_label
from fcbench.tasks.binary import BinaryTask
from fcbench.tasks.multiclass import MulticlassTask
from fcbench.tasks.regression import RegressionTask
from fcbench.tasks.task import Metric, Task
from fcbench_services.domain.stages import Role

FORMAT_VERSION = 3


class StageRecord(BaseModel):
    view: str
    """Empty for the classifier."""
    name: str
    version: str
    summary: str
    citation: str
    values: dict[str, Any]
    """All parameters except the tuned ones."""
    member: str = ""
    """In a stack, the member that it belongs to. Format 1 lacks this and the later fields."""
    role: Role | None = None
    prose: list[str] = []
    tuned: dict[str, list[Any]] = {}
    variant: dict[str, Any] = {}
    """The tuned value of `connectivity` or `classifier` that selects it."""
    shares_outer_fit: bool = False
    """Whether the inner folds reuse its fit on the outer training set."""
    defaults: list[str] = []
    """The parameters that were left at their defaults."""
    durations: list[str] = []
    """The parameters that are in frames, or in seconds."""
    directed: bool = False
    """With `bands`, the layout of a connectivity estimator's matrices. Not in formats 1 and 2."""
    bands: list[str] = []


class ConfigurationRecord(BaseModel):
    dataset: str
    method: str
    params: str
    key: str
    """Changes with the data, the pipeline, the splits or a stage's version, and nothing else."""
    stages: list[StageRecord]
    atlases: list[str] = []
    """Those of the dataset's `atlases` that any candidate or member reads."""
    swept: list[str]
    """The names in `params` that were swept rather than set."""
    varied: list[str] = []
    """The names in `params` that distinguish it from its method's other configurations."""
    tuned: dict[str, list[Any]]
    threshold: str = "native"
    """`native`, `balanced`, or a target such as `specificity 0.9`."""
    masks_constant_regions: bool | None = None
    """Whether it cannot learn which regions are constant. Not in formats 1 and 2."""
    scan_frames: float | None = None
    """If `frames` is swept, the mean number of frames that it reads of a subject's session."""
    scan_minutes: float | None = None
    """The same in minutes, if every subject's TR is known."""

    @property
    def row_key(self) -> ConfigurationKey:
        return ConfigurationKey(self.dataset, self.method, self.params)

    @property
    def label(self) -> str:
        """A label such as `fourier-2d2pca (step 8)`, without the values that never vary."""
        values = json.loads(self.params)
        return format_label(self.method, {name: values[name] for name in self.varied or values})

    @property
    def sweep(self) -> tuple[str, ...]:
        """A key that is equal for the cells of one sweep."""
        values = json.loads(self.params)
        fixed = {name: value for name, value in values.items() if name not in self.swept}
        return self.dataset, self.method, json.dumps(fixed), *sorted(self.swept)


def dump_task(task: Task) -> dict[str, Any]:
    return {"kind": task.kind, **asdict(task)}


def load_task(data: Task | dict[str, Any]) -> Task:
    if isinstance(data, Task):
        return data
    task_types = {t.kind: t for t in (BinaryTask, MulticlassTask, RegressionTask)}
    fields: dict[str, Any] = {"pairing": None} | data | {"class_names": tuple(data["class_names"])}
    return task_types[fields.pop("kind")](**fields)


class SplitRecord(BaseModel):
    """The actual splits of one dataset, which can differ from those that the study requested."""

    repeat_count: int
    is_rebalanced: bool
    inner_fold_counts: list[int]
    """The distinct numbers of inner folds. Empty if no configuration has any."""
    inner_by_site_count: int
    """The number of outer splits whose inner folds each hold out whole sites."""
    split_count: int


class DatasetRecord(BaseModel):
    name: str
    outcome_of: str = ""
    """The name of the study's dataset, if this is one of its several outcomes."""
    digest: str
    task: Annotated[Task, PlainValidator(load_task), PlainSerializer(dump_task)]
    n_people: int
    people: str
    """Such as `71 patients and 74 controls`."""
    n_regions: int
    """On the first atlas."""
    atlases: dict[str, int] = {}
    """The region count of each atlas, if the dataset has `atlases`."""
    denoising_labels: list[str] = []
    """The methods' values of `denoise` that apply to it."""
    shared_atlases: dict[str, str] = {}
    """Each atlas's name across the study, keyed as `region_counts`. Not in formats 1 and 2."""
    frames: tuple[int, int] | None = None
    """The frame counts of the shortest and the longest run, if there are time series."""
    is_raw: bool = False
    """Whether its matrices were taken as they are, with `values: raw`."""
    repetition_times: list[float] = []
    session_count: int = 0
    """The number of sessions that the files name, including those that are not selected."""
    confounds: list[str]
    notes: list[str]
    """The notes of the data checks, except those in the verdict."""
    findings: list[Finding] = []
    exclusion_kinds: list[str] = []
    """For each excluded row of `subjects`, in order, its reason without the details."""
    quality_measures: list[str] = []
    """The inputs of the non-imaging baseline, besides the confounds and the site."""
    censored_frames: tuple[int, int] | None = None
    """The censored and the total frame count, on the first atlas."""
    splits: SplitRecord | None = None
    """Formats 1 and 2 lack this and `censored_frames`."""
    preparations: dict[str, list[Preparation]] = {}
    """Keyed as `Cohort.scans`, with an item for each of `Manifest.get_dataset_specs`."""
    network_sizes: dict[str, dict[str, int]] = {}
    """Keyed as `region_counts`, the region count of each network. Not in formats 1 and 2."""

    @property
    def region_counts(self) -> dict[str, int]:
        """By atlas. A dataset's single atlas has an empty name."""
        return self.atlases or {"": self.n_regions}

    def get_preparation(self, atlas: str, denoising: str, spec_index: int) -> Preparation | None:
        """Return an item of `preparations`, or None if `denoising` does not apply to `atlas`."""
        items = self.preparations.get(format_scans_key(atlas, denoising))
        return items[min(spec_index, len(items) - 1)] if items else None  # Format 2 has one item.

    @model_validator(mode="after")
    def _infer_quality_measures(self) -> Self:
        """Infer `quality_measures` for format 2 from the text of its `quality` findings."""
        if "quality_measures" not in self.model_fields_set:
            text = " ".join(finding.text for finding in self.findings if finding.kind == "quality")
            names = re.findall(r"(dead regions|valid frames|runs) \(", text)
            self.quality_measures = list(dict.fromkeys(names))
        return self

    @model_validator(mode="after")
    def _infer_preparations(self) -> Self:
        """Infer `preparations` for format 2, which has the strategies only in its notes."""
        if "preparations" in self.model_fields_set:
            return self
        for atlas in self.region_counts:
            strategies = {
                match[2]
                for note in self.notes
                if (match := re.match(r"(?:On (.+?): )?Confound strategy: (\w+)", note))
                if not match[1] or atlas in re.split(", | and ", match[1])
            }
            self.preparations[atlas] = [Preparation(strategies=sorted(strategies))]
        return self

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_1(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "n_positive" not in data:
            return data
        task = BinaryTask(tuple(data["class_names"]), pairing=None)
        target = np.repeat([0, 1], [data["n_negative"], data["n_positive"]])
        subjects = {"n_people": len(target), "people": task.describe_subjects(target)}
        return data | subjects | {"task": task}


class Manifest(BaseModel):
    format: int = FORMAT_VERSION
    name: str
    study: dict[str, Any]
    """The resolved study, including all defaults."""
    protocol: ValidationProtocol
    versions: dict[str, str]
    device: str = "cpu"
    gpus: list[str] = []
    """The models of the GPUs that the last run had. Formats 1 and 2 lack this and `device`."""
    datasets: list[DatasetRecord]
    configurations: list[ConfigurationRecord]
    verdicts: dict[str, list[str]] = {}
    """By dataset, the verdict's sentences."""
    cautions: dict[str, list[str]] = {}
    """By dataset, those of them that are warnings. Not in formats 1 and 2."""

    @model_validator(mode="after")
    def _find_varied_parameters(self) -> Self:
        """Fill in `varied` where it is empty, as it is in format 1."""
        by_method = defaultdict(list)
        for record in self.configurations:
            by_method[record.method].append(record)
        for records in by_method.values():
            settings = [json.loads(record.params) for record in records]
            varied = {
                name
                for name in set().union(*settings)
                if len({repr(values.get(name)) for values in settings}) > 1
            }
            for record, values in zip(records, settings, strict=True):
                record.varied = record.varied or [name for name in values if name in varied]
        return self

    def get_dataset(self, name: str) -> DatasetRecord:
        return next(record for record in self.datasets if record.name == name)

    def count_outcomes(self, dataset: str) -> int:
        """Return the number of outcomes that `dataset` is one of, which is 1 for a plain target."""
        parent = self.get_dataset(dataset).outcome_of
        return sum(record.outcome_of == parent for record in self.datasets) if parent else 1

    def get_dataset_specs(self, dataset: str) -> list[dict[str, Any]]:
        """Return its entry in the study; under cross-dataset, the training and the test entry."""
        specs = self.study.get("datasets", [])
        dataset = next((d.outcome_of for d in self.datasets if d.name == dataset), "") or dataset
        if self.protocol.scheme != "cross-dataset":
            return [spec for spec in specs if spec["name"] == dataset]
        pairs = {
            format_transfer_name(a["name"], b["name"]): [a, b] for a, b in permutations(specs, 2)
        }
        return pairs.get(dataset, [])

    def is_simulated(self, dataset: str) -> bool:
        return any(spec.get("simulate") is not None for spec in self.get_dataset_specs(dataset))

    def get_dataset_title(self, dataset: str) -> str:
        """Return the name, with `(simulated)` if that applies and the name does not say so."""
        needs_suffix = self.is_simulated(dataset) and "simul" not in dataset.casefold()
        return f"{dataset} (simulated)" if needs_suffix else dataset

    @property
    def tasks(self) -> dict[str, Task]:
        """By dataset."""
        return {dataset.name: dataset.task for dataset in self.datasets}

    @property
    def ranking_metrics(self) -> dict[str, Metric]:
        """The distinct ranking metrics of the datasets, by name."""
        tasks = self.tasks.values()
        return {task.ranking_metric: task.metrics[task.ranking_metric] for task in tasks}
