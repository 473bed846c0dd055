"""`fcbench compare`."""

import sys
from functools import partial
from pathlib import Path

from fcbench.cli.exit_status import EXIT_REGRESSION
from fcbench.console import PlainConsole, build_table
from fcbench.results.comparison import CSV_FILE, MARKDOWN_FILE, Change, compare
from fcbench.results.comparison_text import HEADER, MAX_LISTED_ROWS, format_caption, format_rows


def compare_runs(
    baseline: Path, candidate: Path, margin: float, output_directory: Path | None
) -> None:
    comparison = compare(baseline, candidate, margin=margin)
    if output_directory is not None:
        comparison.save(output_directory, partial(print, file=sys.stderr))
    table, console = comparison.table, PlainConsole()
    print_line = partial(console.print, soft_wrap=True)
    listed = table.head(MAX_LISTED_ROWS)
    for dataset, note in comparison.notes.items():
        print_line(f"{dataset}: {note}", style="bold")
        if rows := format_rows(listed[listed["dataset"] == dataset]):
            console.print(build_table("", HEADER[1:], (row[1:] for row in rows)))
    print_line(format_caption(table))
    for row in listed.itertuples():
        if row.outcome in (Change.FAILED, Change.SKIPPED):
            text = f"{row.dataset}: {row.configuration} {row.outcome}: {row.reason}"
            print_line(text, style="red")
    if output_directory is not None:
        print_line(f"Wrote {output_directory / CSV_FILE} and {output_directory / MARKDOWN_FILE}.")
    print_line(comparison.verdict, style="green" if comparison.passed else "red")
    if not comparison.passed:
        sys.exit(EXIT_REGRESSION)
