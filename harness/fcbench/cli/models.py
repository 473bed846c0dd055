"""The options and the output of `fcbench fit`."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fcbench.console import PlainConsole
from fcbench.errors import InputError
from fcbench.formatting import join_words
from fcbench.models.model import Model
from fcbench.models.storage import Provenance
from fcbench.models.tracking import UPLOAD_LABEL
from fcbench.models.validation import format_estimates
from fcbench.study.labels import format_label, format_parameters
from fcbench.study.settings import DEFAULT_DATABASE
from fcbench.study.study import parse_yaml_value
from fcbench.tracking.links import MODEL_LABEL, TrackingLinks


def print_model(model: Model, output_path: Path, results: Path) -> None:
    assert model.provenance_
    for sentence in _describe_model(model, model.provenance_, results):
        PlainConsole().print(sentence, soft_wrap=True)
    print(f"Saved in {output_path}.")
    if link := model.links_.get(MODEL_LABEL):
        links = TrackingLinks.load(results)
        option = " --local" if links and links.database != DEFAULT_DATABASE else ""
        print(f"MLflow: run `fcbench ui {shlex.quote(str(results))}{option}`, then open {link}")
    if link := model.links_.get(UPLOAD_LABEL):
        print(f"Uploaded to {link}")


def parse_cell_option(text: str) -> tuple[str, Any]:
    name, has_value, value = text.partition("=")
    if not has_value:
        raise InputError(f"--cell takes NAME=VALUE, such as window=40; got {text!r}.")
    return name.strip(), parse_yaml_value(value)


def _describe_model(model: Model, provenance: Provenance, results: Path) -> Iterator[str]:
    subject_count = sum(model.schema_.sites.values())
    excluded = f" ({provenance.n_excluded} excluded)" if provenance.n_excluded else ""
    method = format_label(provenance.method, provenance.params)
    yield f"Trained {method} on {subject_count} subjects of {provenance.dataset}{excluded}."
    if provenance.chosen:
        yield f"Tuning chose {format_parameters(provenance.chosen)}."
    if model.task.no_inner_folds_text and not model.spec.has_inner_folds:
        yield model.task.no_inner_folds_text
    for validation in provenance.validation:
        estimates = format_estimates(model.task, validation.metrics, model.task.headline_metrics)
        yield f"Cross-validated on {validation.dataset}: {estimates}."
    if not provenance.validation:
        yield (
            f"No performance is recorded: {results} contains no run of this method with "
            "these data and settings. Run the study first, or name its directory with `--results`."
        )
    if stages := model.keeps_training_people:
        copy = f" The same goes for {results}, which has a copy." * (MODEL_LABEL in model.links_)
        yield (
            f"The model contains its training subjects' data, in {join_words(stages)}. "
            f"Share it only where you may share their data.{copy}"
        )
