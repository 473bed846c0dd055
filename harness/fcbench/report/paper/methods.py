"""The Methods of a paper, from the manifest."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import pandas as pd

from fcbench.formatting import format_truncated_list, join_words
from fcbench.report.dataset import DatasetReport, build_dataset_reports
from fcbench.report.paper.criteria import describe_criteria
from fcbench.report.paper.data import describe_data, join_scope
from fcbench.report.paper.pipelines import PipelineText, adapt_to_dataset, unify_imputation
from fcbench.report.paper.references import NILEARN, References
from fcbench.report.paper.statistics import describe_descriptives, describe_statistics
from fcbench.results.manifest import ConfigurationRecord
from fcbench.results.results import Results
from fcbench.study.labels import format_label

AUSTIN = (
    "Austin GI, Pe’er I, Korem T (2025). Distributional bias compromises leave-one-out "
    "cross-validation. Science Advances 11, eadx6976."
)
SCHEMES = {
    "kfold": (
        "Performance was estimated by {folds}-fold cross-validation, {stratified}"
        "{repeated} (random seed {seed})"
    ),
    "leave-one-out": "Performance was estimated by leave-one-{unit}out cross-validation",
    "leave-site-out": (
        "Performance was estimated by leaving out each site in turn, and training on the others"
    ),
    "cross-dataset": "Each model was fitted once on the training set, and applied to the test set",
    "file": "Performance was estimated by cross-validation over predefined folds{repeated}",
}
PROPER_NAMES = {"python": "Python", "numpy": "NumPy", "scipy": "SciPy", "mlflow": "MLflow"}
METRIC_DEFINITIONS = {
    "auc": "the area under the receiver operating characteristic curve (AUC)",
    "r": "the correlation between predicted and observed values (r)",
}
WITHOUT_REPEATS = (
    "each repeat’s pooled predictions, averaged over repeats",
    "the pooled predictions",
)


class MethodsText:
    """The `paragraphs` of the Methods, as headings and texts, and their `references`."""

    def __init__(self, results: Results, reports: Sequence[DatasetReport] = ()) -> None:
        """Reuse any `reports` of `results`, which have their tables and conclusions cached."""
        self._manifest = manifest = results.manifest
        reports = reports or build_dataset_reports(results)
        self._records: dict[str, list[ConfigurationRecord]] = defaultdict(list)
        for record in unify_imputation(list(chain(*map(_list_evaluated, reports)))):
            self._records[record.dataset].append(record)
        self.references = references = References()
        self.paragraphs: list[tuple[str, str]] = []
        for report in reports:
            heading = "Data" if len(reports) == 1 else f"Data: {report.title}"
            self._add_paragraph(heading, describe_data(report, references))
        evaluated = [report for report in reports if self._records[report.dataset.name]]
        if evaluated:
            self.paragraphs += PipelineText(len(manifest.datasets), references).format_paragraphs(
                record
                for report in evaluated
                for record in adapt_to_dataset(self._records[report.dataset.name], report)
            )
            titles = defaultdict(list)
            for report in evaluated:
                titles[tuple(self._describe_validation(report))].append(report.title)
            for sentences, names in titles.items():
                scope = f": {format_truncated_list(names)}" * (len(titles) > 1)
                self._add_paragraph(f"Validation{scope}", sentences)
            self._add_paragraph("Statistics", describe_statistics(results, references))
        self._add_paragraph("Reliability and motion", describe_criteria(reports, references))
        self._add_paragraph("Descriptive analyses", describe_descriptives(reports, references))
        versions = join_words(
            f"{PROPER_NAMES.get(name, name)} {version}"
            f"{references.format_numbers(NILEARN * (name == 'nilearn'))}"
            for name, version in manifest.versions.items()
        )
        software = [f"The study ran on {versions}."]
        if manifest.device == "cuda":
            models = f" ({join_words(manifest.gpus)})" if manifest.gpus else ""
            software.append(f"Large matrix operations ran on a CUDA GPU{models}.")
        self._add_paragraph("Software", software)

    def _add_paragraph(self, heading: str, sentences: Iterable[str]) -> None:
        if text := " ".join(sentences):
            self.paragraphs.append((heading, text))

    def _describe_validation(self, report: DatasetReport) -> Iterator[str]:
        protocol, task, splits = self._manifest.protocol, report.task, report.dataset.splits
        records = self._records[report.dataset.name]
        repeat_count = splits.repeat_count if splits else protocol.repeats
        is_format_1 = self._manifest.format == 1
        yield f"{SCHEMES[protocol.scheme]}.".format(
            **vars(protocol),
            stratified=_describe_strata(report)
            + " and site" * (is_format_1 and len(report.sites) > 1),
            repeated=f", and repeated {repeat_count} times" * (repeat_count > 1),
            unit="group-" * report.has_groups,
        )
        was_rebalanced = protocol.scheme == "leave-one-out" and not is_format_1
        if splits.is_rebalanced if splits else was_rebalanced:
            yield self.references.cite(
                "All training sets were randomly subsampled to the same composition, by "
                f"{task.stratified_by}",
                AUSTIN,
            )
        yield f"The primary metric was {METRIC_DEFINITIONS[task.ranking_metric]}."
        if len(records) > 1:
            yield "All methods were trained and tested on the same splits."
        yield "Every stage that learns from more than one subject was fitted on training data only."
        yield from self._describe_inner_folds(report, records)
        yield from _describe_thresholds(report, records)
        if protocol.scheme != "cross-dataset":
            text = task.metrics_text
            yield text if repeat_count > 1 else text.replace(*WITHOUT_REPEATS)
        if "brier" in task.metrics and len(rows := report.ranked.dropna(subset="brier")):
            sentence = "Probabilities came from logistic calibration on the inner folds’ scores."
            yield _restrict_to_methods(sentence, _list_records(report, rows), records)

    def _describe_inner_folds(
        self, report: DatasetReport, records: Sequence[ConfigurationRecord]
    ) -> Iterator[str]:
        task, splits = report.task, report.dataset.splits
        stages = [stage for record in records for stage in record.stages]
        is_tuned = any(record.tuned for record in records) or any(stage.tuned for stage in stages)
        if splits and splits.inner_fold_counts:
            counts = join_words(map(str, splits.inner_fold_counts), "or")
            kinds = ["each holding out whole sites"] * (splits.inner_by_site_count > 0)
            if splits.inner_by_site_count < splits.split_count:
                kinds += [_describe_strata(report)]
            kind = ", or else ".join(kinds)
            yield f"Each training set was split into {counts} inner folds, {kind}."
            names = dict.fromkeys(f"`{stage.name}`" for stage in stages if stage.shares_outer_fit)
            if names:
                yield (
                    f"The inner folds reused the training set’s fit of {join_words(names)}, to "
                    "which no target contributed."
                )
        elif is_tuned:
            count = self._manifest.protocol.inner_folds
            yield f"Each training set was split into up to {count} inner folds."
        if is_tuned:
            scope = "within-site " * task.is_within_site
            score = scope + task.metrics[task.tuning_metric].inline_title
            yield f"Tuning maximised the {score} in the inner folds."


def _describe_strata(report: DatasetReport) -> str:
    if report.dataset.outcome_of:
        return "unstratified"
    return f"stratified by {report.task.stratified_by}"


def _list_evaluated(report: DatasetReport) -> list[ConfigurationRecord]:
    """List the configurations that were cross-validated, even if no metric is defined."""
    rows = report["summary"]
    is_evaluated = rows["status"].eq("ok") | rows[report.task.ranking_metric].notna()
    return _list_records(report, rows[is_evaluated])


def _list_records(report: DatasetReport, rows: pd.DataFrame) -> list[ConfigurationRecord]:
    return [report.get_record(row) for row in report.sort_in_study_order(rows).to_dict("records")]


def _describe_thresholds(
    report: DatasetReport, records: Sequence[ConfigurationRecord]
) -> Iterator[str]:
    by_threshold = defaultdict(list)
    for record in records if report.task.class_names else ():
        by_threshold[record.threshold].append(record)
    for threshold, members in by_threshold.items():
        sentence = "Classes were predicted by the classifier’s own decision rule."
        if threshold != "native":
            sentence = report.task.describe_threshold(threshold)
        yield _restrict_to_methods(sentence, members, records)


def _distinguish_record(record: ConfigurationRecord, others: Sequence[ConfigurationRecord]) -> str:
    """Return a short label for `record` that fits none of `others`, such as cells of its sweep."""
    cells = [json.loads(other.params) for other in others if other.method == record.method]
    if not cells:
        return record.method
    for name, value in json.loads(record.params).items():
        if all(cell.get(name) != value for cell in cells):
            return format_label(record.method, {name: value})
    return record.label


def _restrict_to_methods(
    sentence: str, members: Sequence[ConfigurationRecord], records: Sequence[ConfigurationRecord]
) -> str:
    """Name the methods of `members`, unless those are all of `records`."""
    if len(members) == len(records):
        return sentence
    keys = {(record.method, record.params) for record in members}
    others = [record for record in records if (record.method, record.params) not in keys]
    subject = join_scope(dict.fromkeys(_distinguish_record(record, others) for record in members))
    return f"For {subject}, {sentence[0].lower()}{sentence[1:]}"
