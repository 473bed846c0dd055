"""Assembly of report.html from the sections and the text for a paper."""

import importlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from fcbench.report.blocks import Block, TableBlock
from fcbench.report.brain import load_outlines
from fcbench.report.dataset import DatasetReport, build_dataset_reports
from fcbench.report.exports import ExportedBlock, export_block
from fcbench.report.markup import (
    MAX_DISPLAYED_ROWS,
    MAX_EMBEDDED_ROWS,
    MarkupFormatter,
    load_scripts,
)
from fcbench.report.paper.criteria import format_criteria_results
from fcbench.report.paper.methods import MethodsText
from fcbench.report.paper.results import format_pooled_results, format_results
from fcbench.report.sections import (
    connections,
    datasets,
    groups,
    parameters,
    participants,
    performance,
    predictions,
    published,
    regions,
    scorecard,
    significance,
)
from fcbench.report.style import use_report_style
from fcbench.results.across_datasets import format_pooled_verdict
from fcbench.results.directory import REPORT_CHECKSUMS_FILE, REPORT_FILE, read_report_checksums
from fcbench.results.files import FileSet, Notify
from fcbench.results.key_points import list_key_points, list_overall_key_points
from fcbench.results.outcomes import reconcile_outcomes
from fcbench.results.published import describe_published
from fcbench.results.results import Results

Section = Callable[[DatasetReport], Iterable[Block]]
Allowlist = Mapping[str, Sequence[str]]
"""By a section's title, glob patterns for the names of its tables and figures."""

LEADERBOARD_TITLE = "Leaderboard"
FAILURES_TITLE = "Failures and counted events"
# A dataset that is not detailed gets none of these, and no figure but the leaderboard.
DETAIL_SECTIONS: dict[str, Section] = {
    "Predictions": predictions.build_predictions_section,
    "Misclassified subjects": predictions.build_misclassified_section,
    "Largest errors": predictions.build_errors_section,
    "Sweeps": parameters.build_sweeps_section,
    "Tuning": parameters.build_tuning_section,
    "Sites": performance.build_sites_section,
    "Learning curves": performance.build_learning_curves_section,
    "Performance against cost": scorecard.build_cost_section,
    "Important connections": connections.build_connections_section,
    "Edge-wise tests": connections.build_edge_tests_section,
    "Connections by region": regions.build_regions_section,
    "Group differences": groups.build_groups_section,
    "Group dynamics": groups.build_dynamics_section,
    "Participants": participants.build_participants_section,
}
SECTIONS: dict[str, Section] = {
    LEADERBOARD_TITLE: performance.build_leaderboard_section,
    "Scorecard": scorecard.build_scorecard_section,
    "Published results": published.build_published_section,
    FAILURES_TITLE: performance.build_failures_section,
    "Which could be the best?": significance.build_best_set_section,
    "Does imaging add anything?": significance.build_added_value_section,
    "Sample size planning": significance.build_planning_section,
    "Paired comparisons": significance.build_comparisons_section,
    "Permutations and surrogates": significance.build_null_tests_section,
    **DETAIL_SECTIONS,
    "Exclusions": participants.build_exclusions_section,
    "Audit: invalid estimates": performance.build_audit_section,
}
POOLED_TITLE = "Across datasets"
LEADING_TITLE = "Methods by datasets"
LEADING_SECTIONS = {
    "Key points by dataset": datasets.build_key_points_section,
    LEADING_TITLE: datasets.build_methods_by_datasets_section,
}
POOLED_SECTIONS = {
    "Pooled differences": significance.build_pooled_section,
    "Paired comparisons": significance.build_dataset_comparisons_section,
}


def preload(*, brain: bool = True) -> None:
    """Import the slow modules, for instance in a thread while the study runs."""
    importlib.import_module("matplotlib.backends.backend_svg")
    _load_template()
    if brain:
        with use_report_style():
            load_outlines()


def write_report(
    results: Results,
    directory: Path,
    formats: Sequence[str] = ("svg",),
    notify: Notify = warnings.warn,
    allowlist: Allowlist | None = None,
) -> Path:
    """Write report.html, figures/ and tables/, and return the path of the page.

    Parameters
    ----------
    formats
        The figures' formats: svg, pdf or both. Existing PDF figures are always updated.
    notify
        Receives a message when a file is renamed or deleted.
    allowlist
        If given, the page has only the verdicts and the listed blocks, and no text for a paper.
    """
    checksums = read_report_checksums(directory)
    if any(name.endswith(".pdf") and (directory / name).exists() for name in checksums):
        formats = sorted({*formats, "pdf"})
    with FileSet(directory / REPORT_CHECKSUMS_FILE, checksums, notify) as files:
        page = _render_page(results, partial(export_block, files, formats), allowlist)
        files.add(REPORT_FILE, page.encode())
        deleted_names = files.commit()
    if pdfs := [name for name in deleted_names if name.endswith(".pdf")]:
        notify(f"No longer in the report, and so deleted from {directory}: {', '.join(pdfs)}.")
    return directory / REPORT_FILE


def _render_page(
    results: Results, export: Callable[[str, Block], ExportedBlock], allowlist: Allowlist | None
) -> str:
    def export_sections(
        prefix: str, sections: Mapping[str, Iterable[Block]]
    ) -> dict[str, list[ExportedBlock]]:
        exported = {
            title: [export(prefix, block) for block in _filter_blocks(blocks, title, allowlist)]
            for title, blocks in sections.items()
        }
        return {title: blocks for title, blocks in exported.items() if blocks}

    results = reconcile_outcomes(results)  # Formats 1 and 2 were stored unreconciled.
    reports = build_dataset_reports(results)
    with use_report_style():
        leading_sections = export_sections("", {t: b(results) for t, b in LEADING_SECTIONS.items()})
        parts = [(r.title, export_sections(r.dataset.name, _build_sections(r))) for r in reports]
        pooled_sections = {title: build(results) for title, build in POOLED_SECTIONS.items()}
        parts.append((POOLED_TITLE, export_sections(POOLED_TITLE, pooled_sections)))

    methods, paragraphs = None, []
    if allowlist is None:
        methods = MethodsText(results, reports)
        paragraphs = [(report.title, _format_paragraph(report)) for report in reports]
        paragraphs.append((POOLED_TITLE, format_pooled_results(results)))
    records = results.manifest.configurations
    user_names = {name for record in records for name in (record.dataset, record.method)}
    formatter = MarkupFormatter(user_names)
    return _load_template().render(
        format_code=formatter.format_text,
        format_table=formatter.format_table,
        max_displayed_rows=MAX_DISPLAYED_ROWS,
        max_embedded_rows=MAX_EMBEDDED_ROWS,
        scripts=load_scripts(),
        key_points=[list_key_points(results, report.dataset.name) for report in reports],
        overall_key_points=list_overall_key_points(results) if len(reports) > 1 else [],
        overall_figure=_pop_figure(leading_sections.get(LEADING_TITLE, [])),
        leaderboards=[_pop_figure(blocks.get(LEADERBOARD_TITLE, [])) for _, blocks in parts],
        manifest=results.manifest,
        reports=reports,
        pooled_verdict=format_pooled_verdict(results),
        leading_sections=leading_sections,
        parts=parts,
        failures_title=FAILURES_TITLE,
        methods=methods,
        results_paragraphs=[(heading, text) for heading, text in paragraphs if text],
    )


def _pop_figure(blocks: list[ExportedBlock]) -> ExportedBlock | None:
    """Remove a section's opening figure, which the page displays beside the key points."""
    return blocks.pop(0) if blocks and blocks[0].image_uri else None


def _format_paragraph(report: DatasetReport) -> str:
    sentences = [format_results(report.conclusions), *format_criteria_results(report)]
    return " ".join([*sentences, *describe_published(report.results, report.dataset.name)])


def _build_sections(report: DatasetReport) -> dict[str, Iterable[Block]]:
    sections = {title: build(report) for title, build in SECTIONS.items()}
    if report.is_detailed:
        return sections
    tables: dict[str, Iterable[Block]] = {
        title: (block for block in blocks if isinstance(block, TableBlock))
        for title, blocks in sections.items()
        if title not in DETAIL_SECTIONS
    }
    return tables | {LEADERBOARD_TITLE: sections[LEADERBOARD_TITLE]}


def _filter_blocks(
    blocks: Iterable[Block], title: str, allowlist: Allowlist | None
) -> Iterable[Block]:
    if allowlist is None:
        return blocks
    if not (patterns := allowlist.get(title)):
        return ()  # `blocks` is a generator, so the section is never built.
    return (b for b in blocks if b.name and any(fnmatchcase(b.name, p) for p in patterns))


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader("fcbench.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return environment.get_template("report.html")
