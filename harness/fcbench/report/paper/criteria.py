"""The sentences of the Methods and the Results on reliability and head motion."""

from collections.abc import Iterator, Sequence

import pandas as pd

from fcbench.formatting import join_words
from fcbench.report.dataset import DatasetReport
from fcbench.report.paper.data import merge_sentences
from fcbench.report.paper.references import References
from fcbench.results.results import Row
from fcbench.results.scorecard import CRITERIA, select_measured_criteria
from fcbench.statistics.samples import get_interval_columns
from fcbench.tasks.estimates import ALPHA

SHROUT = (
    "Shrout PE, Fleiss JL (1979). Intraclass correlations: uses in assessing rater reliability. "
    "Psychological Bulletin 86, 420-428."
)
FINN = (
    "Finn ES et al. (2015). Functional connectome fingerprinting: identifying individuals using "
    "patterns of brain connectivity. Nature Neuroscience 18, 1664-1671."
)
CIRIC = (
    "Ciric R et al. (2017). Benchmarking of participant-level confound regression strategies for "
    "the control of motion artifact in studies of functional connectivity. NeuroImage 154, 174-187."
)


def describe_criteria(reports: Sequence[DatasetReport], references: References) -> Iterator[str]:
    """Describe how the criteria were computed. Yield nothing if none has a value."""
    measured = [report for report in reports if select_measured_criteria(report["scorecard"])]
    if not measured:
        return
    yield "Each method’s features were also assessed before any adjustment, selection or scaling."
    yield (
        "Any tangent space was fitted on all of the compared scans. Any components or states were "
        "learnt from alternate subjects, and assessed on the others. No such fit saw the target."
    )
    if any(record.tuned for record in measured[0].results.manifest.configurations):
        yield "A tuned method was represented by its most often selected candidate."
    descriptions = {
        r.dataset.name: [*_describe_reliability(r, references), *_describe_qc_fc(r, references)]
        for r in reports
    }
    yield from merge_sentences(descriptions)
    yield "These criteria were descriptive, and affected no fit or ranking."


def _describe_reliability(report: DatasetReport, references: References) -> Iterator[str]:
    if (rows := report["reliability"].dropna(subset="icc")).empty:
        return
    scans = "two sessions of each subject"
    if rows["between"].iloc[0] == "halves":
        scans = "the first and the second half of each run"
    elif sessions := (report.results.manifest.study.get("reliability") or {}).get("sessions"):
        scans = f"sessions {join_words(sessions)}"
    yield (
        f"Reliability between {scans} was measured by the mean over features of "
        f"ICC(1,1){references.format_numbers(SHROUT)}, with a jackknife CI over subjects."
    )
    yield (
        "Identification accuracy was the fraction of scans whose most correlated scan in the other "
        f"set was the same subject’s{references.format_numbers(FINN)}, averaged over both "
        "directions, with a Wilson CI."
    )


def _describe_qc_fc(report: DatasetReport, references: References) -> Iterator[str]:
    if (rows := report["qc_fc"].dropna(subset="median_abs_qc_fc")).empty:
        return
    covariates = ["the site"] * (len(report.sites) > 1)
    covariates += ["any confounds other than motion"] * bool(report.dataset.confounds)
    scope = f", given {join_words(covariates)}" if covariates else ""
    yield references.cite(
        f"QC-FC was each feature’s correlation with head motion across subjects{scope}", CIRIC
    )
    yield f"It was summarised by its median absolute value, and by the fraction with p < {ALPHA}."
    if rows["distance_dependence"].notna().any():
        yield "Distance dependence was its correlation with the distance between an edge’s regions."


def format_criteria_results(report: DatasetReport) -> Iterator[str]:
    """State the criteria of the best-ranked configuration that has them, and their range."""
    if len(rows := _select_ranked(report, "reliability", "icc")):
        best = rows.iloc[0].to_dict()
        scores = [f"a mean ICC of {_format_estimate(best, 'icc')}"]
        if pd.notna(best[name := "identification_accuracy"]):
            scores.append(f"an identification accuracy of {_format_estimate(best, name)}")
        yield (
            f"Between {best['between']} ({best['n']:,.0f} subjects), the {best['level']} of "
            f"{best['configuration']} had {join_words(scores)}."
        )
        yield from _describe_range(rows, "icc", "mean ICC")
    if len(rows := _select_ranked(report, "qc_fc", name := "median_abs_qc_fc")):
        best, format_value = rows.iloc[0].to_dict(), CRITERIA[name].format
        yield (
            f"The {best['level']} of {best['configuration']} had a median absolute QC-FC of "
            f"{format_value(best[name], 3)}, against "
            f"{format_value(best['null_median_abs_qc_fc'], 3)} expected without an effect of "
            f"motion, and {best['significant_fraction']:.1%} of them had p < {ALPHA}."
        )
        yield from _describe_range(rows, name, "median absolute QC-FC")


def _select_ranked(report: DatasetReport, table: str, column: str) -> pd.DataFrame:
    """Select the rows of `table` with a value in `column`, in the order of the ranking."""
    rows = report[table].dropna(subset=column)
    return report.ranked[["method", "params"]].merge(rows) if len(rows) else rows


def _format_estimate(row: Row, name: str) -> str:
    value, low, high = (CRITERIA[name].format(row[key], 3) for key in get_interval_columns(name))
    return value if pd.isna(row[f"{name}_low"]) else f"{value} (95% CI {low} to {high})"


def _describe_range(rows: pd.DataFrame, name: str, title: str) -> Iterator[str]:
    """Give the extremes among the configurations with edges, whose values are comparable."""
    rows = rows[rows["level"] == "edges"].sort_values(name, kind="stable")
    if rows[name].round(3).nunique() > 1:
        low, high = (
            f"{CRITERIA[name].format(row[name], 3)} for {row['configuration']}"
            for row in rows.iloc[[0, -1]].to_dict("records")
        )
        yield f"Among the configurations with edges, the {title} ranged from {low} to {high}."
