"""The content of one MLflow run, and its keys, parameters, sort key and colour."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import mode
from typing import Any

import pandas as pd

from fcbench.formatting import DENOISE
from fcbench.results.manifest import ConfigurationRecord, DatasetRecord
from fcbench.results.results import Row
from fcbench.statistics.samples import ValidationProtocol, get_interval_columns
from fcbench.study.labels import CONNECTIVITY, format_parameter_value
from fcbench.tasks.task import Task
from fcbench_services.domain.stages import Role

IDENTITY_TAG = "fcbench.identity"
PROGRESS_KIND = "progress"
"""The `kind` of the run that heads a study's views until the study ends."""
MAX_NAME_LENGTH = 230
"""MLflow allows 250 characters, and a superseded run gets a prefix."""

ORDER_TAG = "order"
"""The sort key. The first row of the summary has the highest."""
FIRST_SORT_KEY = "9" * 30
"""Greater than any other key, also in a collation that ignores hyphens."""
_MAX_INDEX = 99_999

# These are paler than any method's colour.
INVALID_COLOUR, SUPERSEDED_COLOUR = "#f7b6b6", "#dde1e6"


@dataclass(kw_only=True)
class TrackedRun:
    """The expected content of a run, independent of any store."""

    identity: str
    """The store holds one run per study and identity."""
    name: str
    tags: dict[str, str]
    colour: str | None = None
    description: str = ""
    """In Markdown."""
    rank_tags: dict[str, str] = field(default_factory=dict)
    """Tags that depend on the other runs, which are provisional until the study ends."""
    status: str = "FINISHED"
    params: dict[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    criteria: Mapping[str, float] = field(default_factory=dict)
    """Metrics that are known only when the study ends. NaN retracts a logged value."""
    compute_series: Callable[[], Mapping[str, Mapping[int, float]]] = dict
    """Returns values by metric and step. It is called only if the store lacks the run."""
    dataset: DatasetRecord | None = None
    write_artifacts: Callable[[Path], None] | None = None
    artifact_version: str = ""
    """Changes when the artifacts do."""
    write_plots: Callable[[Path], None] | None = None
    """Separate from `write_artifacts`, since a run may qualify for plots after it is logged."""

    @property
    def revision(self) -> str:
        """A digest that changes when the run needs to be logged again."""
        return compute_digest(
            self.status, self.tags.get("reason"), self.metrics, self.artifact_version
        )


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def format_parameters(record: ConfigurationRecord, protocol: ValidationProtocol) -> dict[str, str]:
    """Format a configuration's parameters, under keys that are the same for every method.

    A stage's parameter is named as in the study file, or `view.stage.name` if that is ambiguous.
    """
    # A view or predictor has several chains of stages if `connectivity` or `classifier` is tuned.
    chains: dict[str, list[list[str]]] = {}
    for stage in record.stages:
        starts_chain = not stage.member and stage.role in (Role.CONNECTIVITY, Role.CLASSIFIER)
        if starts_chain or stage.view not in chains:
            chains.setdefault(stage.view, []).append([])
        chains[stage.view][-1].append(stage.name)
    views = {name: " or ".join(dict.fromkeys(map(" → ".join, c))) for name, c in chains.items()}
    classifier, params = views.pop("", ""), json.loads(record.params)
    stage_parameters = [name for stage in record.stages for name in stage.values]
    values: dict[str, Any] = {
        "dataset": record.dataset,
        "method": record.method,
        "pipeline": " + ".join(views.values()),
        "classifier": classifier,
        **{name: params[name] for name in params if name.rpartition(".")[2] == CONNECTIVITY},
        **({DENOISE: params[DENOISE]} if DENOISE in params.keys() - stage_parameters else {}),
        "threshold": record.threshold,
        **{f"cv.{name}": value for name, value in protocol if name != "equivalence_margin"},
        **{f"tuned.{name}": grid for name, grid in record.tuned.items()},
    }
    if record.atlases and "atlas" not in record.tuned:
        values["atlas"] = " + ".join(record.atlases)
    name_counts = Counter([*values, *stage_parameters])
    for stage in record.stages:
        for name, value in stage.values.items():
            path = [name] if name_counts[name] == 1 else [stage.view, stage.name, name]
            values[".".join(filter(None, path))] = value
    return {sanitize_key(name): format_parameter_value(value) for name, value in values.items()}


def parse_chosen_values(chosen: Iterable[object]) -> dict[str, dict[int, Any]]:
    """Parse the `chosen` column of the folds into each tuned parameter's value by fold index."""
    values_by_name: dict[str, dict[int, Any]] = {}
    for step, text in enumerate(chosen):
        for name, value in (json.loads(text) if isinstance(text, str) and text else {}).items():
            values_by_name.setdefault(sanitize_key(name), {})[step] = value
    return values_by_name


def format_modal_choices(values_by_name: dict[str, dict[int, Any]]) -> dict[str, str]:
    """Return each tuned parameter's most frequently chosen value."""
    return {
        f"chosen.{name}": mode(map(format_parameter_value, values_by_fold.values()))
        for name, values_by_fold in values_by_name.items()
    }


@cache
def map_metric_keys(task: Task) -> Mapping[str, str]:
    """Map each metric and each bound of its CI to a key of its own, also ignoring letter case."""
    names = get_interval_columns(*task.metrics)
    folded = {name: sanitize_key(name).casefold() for name in names}
    key_counts = Counter(folded[name] for name in names)
    keys: dict[str, str] = {}
    for metric in task.metrics:
        stem = sanitize_key(metric)
        if any(key_counts[folded[name]] > 1 for name in get_interval_columns(metric)):
            stem = f"{stem[:190]}-{compute_digest(metric)[:6]}"
        keys |= zip(get_interval_columns(metric), get_interval_columns(stem), strict=True)
    return keys


def sanitize_key(name: str) -> str:
    """Replace the characters that MLflow rejects in a key, including a leading dot."""
    return re.sub(r"[^\w.-]|^\.", "_", name)[:200]


def compute_sort_keys(rows: Iterable[Row], tasks: Mapping[str, Task]) -> Iterator[str]:
    """Yield a key for each summary row, by which MLflow lists the runs in the summary's order.

    Sorting by a metric would mix datasets and break ties by logging time, and a rank is unknown
    until the study ends. These keys are final from the start, except among ties. MLflow compares
    tags as text, so the widths are fixed.
    """
    dataset_indices = {dataset: index for index, dataset in enumerate(tasks)}
    previous, tie_count = None, 0
    for row in rows:
        value = row.get(tasks[row["dataset"]].ranking_metric, math.nan)
        # No ranking metric is below −1.
        score = 0 if pd.isna(value) else round((2 + value) * 1e9)
        key = (_MAX_INDEX - dataset_indices[row["dataset"]], score)
        # The summary may order a near tie either way.
        if previous and key >= previous:
            tie_count += 1
        else:
            previous, tie_count = key, 0
        yield f"{previous[0]}-{previous[1]:010}-{format_descending_index(tie_count)}"


def format_descending_index(index: int) -> str:
    return f"{_MAX_INDEX - index:05}"
