"""`fcbench run`, `audit` and `demo`."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from pathlib import Path

import pandas as pd
from rich.console import Console
from rich.table import Column, Table

from fcbench.cli import START_TIME
from fcbench.cli.exit_status import EXIT_FAILURE
from fcbench.console import PlainConsole, build_table, sanitize_text
from fcbench.formatting import format_truncated_list
from fcbench.results.key_points import (
    CAUTION_LABEL,
    KeyPoint,
    list_key_points,
    list_overall_key_points,
    tabulate_key_points,
)
from fcbench.results.methods_by_datasets import MethodsByDatasets
from fcbench.results.published import CAUTION, compare_with_published, format_estimate
from fcbench.results.results import Results, compute_ranks
from fcbench.results.scorecard import CRITERION_COLUMNS, SCORECARD, select_measured_criteria
from fcbench.runner import execute_study
from fcbench.statistics.comparisons import DIFFERENCE_COLUMNS
from fcbench.study.settings import SQLITE_PREFIX
from fcbench.study.study import load_study
from fcbench.tasks.task import Metric
from fcbench.tracking.links import RANKED_LABEL

MAX_LISTED_CONFIGURATIONS = 20
MAX_DATASET_COLUMNS = 6
METRIC_ABBREVIATIONS = {"sensitivity": "sens.", "specificity": "spec."}


def run_study(
    file: Path,
    output_directory: Path,
    workers: int | None,
    scheduler: str | None = None,
    recompute: Sequence[str] = (),
    with_audit: bool = False,
) -> None:
    study = load_study(file).override(workers=workers, scheduler=scheduler)
    results, tracking, computed = execute_study(
        study, output_directory, recompute, with_audit=with_audit, start_time=START_TIME
    )
    _print_results(PlainConsole(), results)
    is_up_to_date = not computed and len(results.predictions) > 0
    print(
        "Nothing was left to compute." if is_up_to_date else f"Computed {computed:,} fold results."
    )
    print(f"Report, with the full verdict: {output_directory / 'report.html'}")
    if link := tracking.links.get(RANKED_LABEL):
        is_embedded = study.tracking.resolve_store_uri(output_directory).startswith(SQLITE_PREFIX)
        command = f"run `fcbench ui {shlex.quote(str(output_directory))}`, then open "
        print(f"MLflow: {command * is_embedded}{link}")
    if (results.summary["status"] == "failed").any():
        sys.exit(EXIT_FAILURE)


def _print_results(console: Console, results: Results) -> None:
    """Print what the report's first screen shows, after any other table that was requested."""
    datasets = list(results.manifest.tasks)
    console.print()
    for dataset in datasets:
        _print_scorecard(console, results, dataset)
        _print_published(console, results, dataset)
        _print_audit(console, results, dataset)
        _print_failures(console, results, dataset)
    if len(datasets) == 1:
        _print_leaderboard(console, results, datasets[0])
        _print_key_points(console, list_key_points(results, datasets[0]))
        return
    for table in results.tables_by_metric:
        _print_methods_by_datasets(console, results, table)
    key_points = tabulate_key_points(results)
    header = [name[0].lower() + name[1:] for name in key_points]
    console.print(build_table("", header, key_points.itertuples(index=False)))
    _print_key_points(console, list_overall_key_points(results))


def _print_truncated(
    console: Console,
    name: str,
    title: str,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    max_count: int = MAX_LISTED_CONFIGURATIONS,
) -> None:
    """Print the first `max_count` of `rows`, and refer to the result table `name` for others."""
    if all_rows := list(rows):
        console.print(build_table(title, header, all_rows[:max_count]))
    if len(all_rows) > max_count:
        console.print(f"{name}.csv has all {len(all_rows)}.")


def _print_key_points(console: Console, points: Sequence[KeyPoint]) -> None:
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, summary, detail in points:
        text = sanitize_text(f"{summary}. {detail}" if summary and detail else summary + detail)
        text.stylize("bold", 0, len(summary))
        grid.add_row(sanitize_text(label, "yellow" * (label == CAUTION_LABEL)), text)
    console.print(grid)
    console.print()


def _print_methods_by_datasets(
    console: Console, results: Results, table: MethodsByDatasets
) -> None:
    """Print the table in parts that fit the terminal. The last has the ranks and differences."""
    rows = results.add_labels(table.rows).head(MAX_LISTED_CONFIGURATIONS)
    for datasets in batched(table.datasets, MAX_DATASET_COLUMNS, strict=False):
        columns = [("method", list(rows["configuration"]))]
        columns += [(name, [table.format_score(i, name) for i in rows.index]) for name in datasets]
        if table.datasets[-1] in datasets and table.has_ranks:
            ranks = [f"{rank:.2f}" if pd.notna(rank) else "" for rank in rows["mean_rank"]]
            columns.append(("mean rank", ranks))
        if table.datasets[-1] in datasets and rows["reference"].any():
            differences = [_format_difference(row, table.metric) for _, row in rows.iterrows()]
            columns.append(("pooled difference (95% CI)", differences))
        header, cells = zip(*columns, strict=True)
        title = f"Methods by datasets: {table.metric.inline_title}"
        console.print(build_table(title, header, zip(*cells, strict=True)))
    if len(table.rows) > len(rows):
        console.print(f"methods_by_datasets.csv has all {len(table.rows)}.")


def _format_difference(row: pd.Series, metric: Metric) -> str:
    if pd.isna(row["difference"]):
        return "reference" if row["reference"] else ""
    value, low, high = (metric.format(row[name], 3) for name in DIFFERENCE_COLUMNS)
    return f"{value} ({low} to {high})"


def _print_published(console: Console, results: Results, dataset: str) -> None:
    """Print each published result in its first metric, and the two protocols."""
    metrics = results.manifest.tasks[dataset].metrics
    for publication, rows, protocol in compare_with_published(results, dataset):
        console.print(f"Published: {publication.citation}", style="bold")
        cells = []
        for row in rows.drop_duplicates("configuration").to_dict("records"):
            metric = metrics[row["metric"]]
            scores = metric.format(row["published"], 3), format_estimate(row, metric)
            cells.append((f"{metric.inline_title} of {row['configuration']}", *scores))
        console.print(build_table("", ["", "published", dataset], [*cells, *protocol]))
        console.print(*publication.notes, CAUTION, end="\n\n")


def _print_audit(console: Console, results: Results, dataset: str) -> None:
    task, audit = results.manifest.tasks[dataset], results.add_labels(results["audit"])
    metrics = {name: task.metrics[name] for name in task.headline_metrics}
    rows = (
        (row["configuration"], row["protocol"], *_format_metrics(row, metrics))
        for _, row in audit[audit["dataset"] == dataset].iterrows()
    )
    header = ["method", "protocol", *(metric.inline_title for metric in metrics.values())]
    title = f"Audit of {dataset}. Only the honest rows are valid estimates"
    _print_truncated(console, "audit", title, header, rows, 4 * MAX_LISTED_CONFIGURATIONS)


def _format_metrics(row: pd.Series, metrics: Mapping[str, Metric]) -> list[str]:
    return [metric.format(row[name], 3) for name, metric in metrics.items()]


def _format_with_interval(row: pd.Series, name: str, metric: Metric) -> str:
    low, high = (metric.format(row[name + suffix]).rstrip("%") for suffix in ("_low", "_high"))
    return f"{metric.format(row[name], 3)} ({low}{' to ' if '−' in low else '–'}{high})"


def _print_leaderboard(console: Console, results: Results, dataset: str) -> None:
    task, ranked = results.manifest.tasks[dataset], results.add_labels(results.ranked(dataset))
    if ranked.empty:
        return
    headline = {name: task.metrics[name] for name in task.headline_metrics}
    details = {name: task.metrics[name] for name in task.detail_metrics}
    header = [
        *("", "method"),
        *(f"{metric.inline_title} (95% CI)" for metric in headline.values()),
        *(METRIC_ABBREVIATIONS.get(name, metric.inline_title) for name, metric in details.items()),
        "CPU s",
    ]
    ranks = compute_ranks(ranked[task.ranking_metric])
    rows = (
        (
            *(rank, row["configuration"]),
            *(_format_with_interval(row, name, metric) for name, metric in headline.items()),
            *_format_metrics(row, details),
            f"{row['seconds']:.1f}",
        )
        for rank, (_, row) in zip(ranks, ranked.iterrows(), strict=True)
    )
    _print_truncated(console, "summary", f"{dataset}: {ranked['n'].max()} subjects", header, rows)


def _print_scorecard(console: Console, results: Results, dataset: str) -> None:
    """Print the criteria besides prediction, if any was measured, and why any is missing."""
    task, rows = results.manifest.tasks[dataset], results.select_dataset(SCORECARD, dataset)
    if criteria := select_measured_criteria(rows):
        metrics = {"score": task.metrics[task.ranking_metric], **criteria}
        cells = ([r["configuration"], *_format_metrics(r, metrics)] for _, r in rows.iterrows())
        header = ["method", *(metric.inline_title for metric in metrics.values())]
        _print_truncated(console, SCORECARD, f"Scorecard of {dataset}", header, cells)
    for name, (column, *_) in CRITERION_COLUMNS.items():
        table = results.select_dataset(name, dataset)
        if len(missing := table[results.uses_imaging(table) & table[column].isna()]):
            methods = format_truncated_list(missing["method"].unique())
            console.print(f"{name}.csv says why it has no value for {methods}.")


def _print_failures(console: Console, results: Results, dataset: str) -> None:
    summary = results.summary[results.summary["dataset"] == dataset]
    for row in results.add_labels(summary[summary["status"] != "ok"]).itertuples():
        style = "red" if row.status == "failed" else "yellow"
        console.print(f"{dataset}: {row.configuration} {row.status}: {row.reason}", style=style)
    events = results["events"]
    for method, method_events in events[events["dataset"] == dataset].groupby("method", sort=False):
        totals = method_events.groupby("event")["count"].sum().items()
        counts = ", ".join(f"{count:,} {event.replace('_', ' ')}" for event, count in totals)
        console.print(f"{dataset}: counted in {method}: {counts}.", style="yellow")
