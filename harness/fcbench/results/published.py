"""The figures of a study's `published` beside its own, and how the protocols differ."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from fcbench.formatting import join_words
from fcbench.results.manifest import Manifest
from fcbench.results.results import Results, Row, filter_rows
from fcbench.statistics.samples import get_interval_columns
from fcbench.study.labels import format_label
from fcbench.study.published import Publication, PublishedResult
from fcbench.tasks.task import Metric

NOT_STATED = "not stated"
MAX_DESCRIBED_COUNT = 3
CAUTION = "With another sample or protocol, a result neither confirms nor refutes a published one."


class ProtocolRow(NamedTuple):
    aspect: str
    published: str
    actual: str


class PublishedComparison(NamedTuple):
    """One publication against one dataset."""

    publication: Publication
    rows: pd.DataFrame
    """Its rows of the table `published`, with their labels as `configuration`."""
    protocol: list[ProtocolRow]


def build_published_table(results: Results) -> pd.DataFrame:
    """Build a row for each published score, and each dataset that it is compared with."""
    rows = [
        {"dataset": dataset, "citation": publication.citation, "subjects": publication.subjects}
        | {"method": result.method, "params": json.dumps(result.params, ensure_ascii=False)}
        | {"metric": metric, "published": value}
        | _estimate_score(results, dataset, result, metric)
        for dataset, task in results.manifest.tasks.items()
        for publication in _list_publications(results.manifest, dataset)
        for result in publication.results
        for metric, value in result.scores.items()
        if metric in task.metrics
    ]
    return pd.DataFrame(rows, columns=results.get_columns("published"))


def compare_with_published(results: Results, dataset: str) -> Iterator[PublishedComparison]:
    """Yield a comparison for each publication that has a score in one of the dataset's metrics."""
    for publication in _list_publications(results.manifest, dataset):
        source = publication.model_dump(include={"citation", "subjects"})
        if len(rows := filter_rows(results["published"], dataset=dataset, **source)):
            settings = zip(rows["method"], map(json.loads, rows["params"]), strict=True)
            rows = rows.assign(configuration=[format_label(*setting) for setting in settings])
            protocol = _compare_protocols(results.manifest, dataset, publication)
            yield PublishedComparison(publication, rows, protocol)


def format_estimate(row: Row, metric: Metric) -> str:
    """Format this study's value in a row of `published`, with its CI and its basis."""
    value, low, high = (metric.format(row[name], 3) for name in get_interval_columns("estimate"))
    if pd.isna(row["estimate"]):
        return str(row["basis"])
    details = [f"95% CI {low} to {high}" if pd.notna(row["estimate_low"]) else "", row["basis"]]
    return f"{value} ({text})" if (text := "; ".join(filter(None, details))) else value


def describe_published(results: Results, dataset: str) -> Iterator[str]:
    """Yield sentences for a paper, on each publication's first results in their first metric."""
    metrics = results.manifest.tasks[dataset].metrics
    for publication, rows, protocol in compare_with_published(results, dataset):
        rows = rows.dropna(subset="estimate").drop_duplicates("configuration")
        if rows.empty:
            continue
        yield f"We compared our results with those of {publication.citation.rstrip('.')}."
        for row in rows.head(MAX_DESCRIBED_COUNT).to_dict("records"):
            metric = metrics[row["metric"]]
            published, actual = metric.format(row["published"], 3), format_estimate(row, metric)
            yield (
                f"The published {metric.inline_title} of {row['configuration']} is "
                f"{published}, and ours was {actual}."
            )
        subjects, *settings = protocol
        yield f"The publication analysed {subjects.published}."
        if differences := [
            f"{published} {aspect} (here {actual})"
            for aspect, published, actual in settings
            if published not in (actual, NOT_STATED)
        ]:
            yield f"It used {join_words(differences)}."
        yield from publication.notes


def _list_publications(manifest: Manifest, dataset: str) -> list[Publication]:
    if not (entries := manifest.study.get("published")):
        return []
    test_names = [spec["name"] for spec in manifest.get_dataset_specs(dataset)[-1:]]
    study_names = [spec["name"] for spec in manifest.study["datasets"]]
    return [
        publication
        for publication in map(Publication.model_validate, entries)
        if publication.dataset in test_names or publication.dataset not in study_names
    ]


def _estimate_score(results: Results, dataset: str, result: PublishedResult, metric: str) -> Row:
    """Return this study's counterpart of a published score, which is never a raw maximum."""
    summary = filter_rows(results.summary, dataset=dataset, method=result.method)
    params = map(json.loads, summary["params"])
    summary = summary.loc[[result.params.items() <= values.items() for values in params]]
    if (scored := summary.dropna(subset=metric)).empty:
        statuses = summary["status"].replace("ok", "undefined")
        return {"basis": next(iter(statuses), "not in this study")}

    def copy_estimate(rows: pd.DataFrame, column: str) -> Row:
        values = rows[get_interval_columns(column)].iloc[0]
        return dict(zip(get_interval_columns("estimate"), values, strict=True))

    if len(scored) == 1:
        return copy_estimate(scored, metric) | {"basis": ""}
    count, values = len(scored), scored[metric]
    sweeps = filter_rows(results["sweeps"], dataset=dataset, method=result.method, metric=metric)
    sweeps = sweeps[sweeps["params"].isin(scored["params"]) & sweeps["cells"].eq(count)]
    if sweeps.empty:
        return {"estimate": values.mean(), "basis": f"the mean of {count} settings"}
    maximum = results.manifest.tasks[dataset].metrics[metric].format(values.max(), 3)
    basis = f"the best of {count} settings, corrected from {maximum} for its selection"
    return copy_estimate(sweeps, "corrected") | {"basis": basis}


def _compare_protocols(
    manifest: Manifest, dataset: str, publication: Publication
) -> list[ProtocolRow]:
    record, protocol = manifest.get_dataset(dataset), manifest.protocol
    scheme = "" if protocol.scheme == "kfold" else f" ({protocol.scheme})"
    # The protocol has the first dataset's fold count. Formats 1 and 2 record no other.
    splits = record.splits
    fold_count = splits.split_count // splits.repeat_count if splits else protocol.folds
    actual = {
        "subjects": record.people,
        "frames": " to ".join(map(str, dict.fromkeys(record.frames or ()))) or "none (matrices)",
        "regions": ", ".join(map(str, record.region_counts.values())),
        "folds": f"{fold_count}{scheme}",
        "repeats": str(protocol.repeats),
    }
    return [
        ProtocolRow(aspect, str(getattr(publication, aspect) or NOT_STATED), value)
        for aspect, value in actual.items()
    ]
