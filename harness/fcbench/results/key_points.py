"""The key points: the short form of the verdicts, for the terminal and the top of the report."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from fcbench.results.across_datasets import describe_overall_best
from fcbench.results.conclusions import BestConfiguration, Conclusions, Score, derive_conclusions
from fcbench.results.outcomes import NOT_SIGNIFICANT
from fcbench.results.results import Results
from fcbench.results.verdict import (
    PRESENT,
    describe_competitors,
    describe_planned_comparison,
    format_added_value_evidence,
    format_chance_evidence,
    format_names,
    format_outcome,
    format_p_value,
    format_score,
    format_verdict,
    select_cautions,
)

BEST_LABEL = "Best method"
CHANCE_LABEL = "Beats chance"
CONFOUNDS_LABEL = "Adds to confounds"
PLANNED_LABEL = "Planned comparison"
CAUTION_LABEL = "Caution"
NOT_TESTED = "Not tested"
# A test that is not significant does not show that there is no effect.
TEST_SUMMARIES = {True: "Yes", False: "Not shown"}


class KeyPoint(NamedTuple):
    label: str
    summary: str = ""
    """A few words, which can stand alone in a table."""
    detail: str = ""


def list_key_points(results: Results, dataset: str) -> list[KeyPoint]:
    """List the best configuration of `dataset`, its score and its tests, then any cautions."""
    cautions = (KeyPoint(CAUTION_LABEL, detail=text) for text in _list_cautions(results, dataset))
    return [*_iter_key_points(derive_conclusions(results, dataset)), *cautions]


def list_overall_key_points(results: Results) -> list[KeyPoint]:
    """List the best configuration across datasets, then each distinct caution once."""
    points = [KeyPoint("Best overall", detail=text) for text in describe_overall_best(results)]
    datasets_by_caution = defaultdict(list)
    for dataset in results.manifest.tasks:
        for text in _list_cautions(results, dataset):
            datasets_by_caution[text].append(dataset)
    for text, datasets in datasets_by_caution.items():
        is_general = len(datasets) == len(results.manifest.datasets)
        scope = "Every dataset" if is_general else format_names(datasets)
        points.append(KeyPoint(CAUTION_LABEL, detail=f"{scope}: {text}"))
    return points


def tabulate_key_points(results: Results) -> pd.DataFrame:
    """Return a row per dataset and a column per label, without any test that none of them had."""
    rows = [
        {"Dataset": results.manifest.get_dataset_title(dataset)}
        | {p.label: p.summary for p in _iter_key_points(derive_conclusions(results, dataset))}
        for dataset in results.manifest.tasks
    ]
    labels = dict.fromkeys(label for row in sorted(rows, key=len, reverse=True) for label in row)
    table = pd.DataFrame(rows, columns=list(labels)).fillna("")
    return table.loc[:, ~table.isin(["", NOT_TESTED]).all()]


def _list_cautions(results: Results, dataset: str) -> list[str]:
    """Return the stored cautions. Formats 1 and 2 have none, so derive theirs, which is slower."""
    stored = results.manifest.cautions.get(dataset)
    return select_cautions(format_verdict(results, dataset)) if stored is None else stored


def _iter_key_points(conclusions: Conclusions) -> Iterator[KeyPoint]:
    if not (best := conclusions.best):
        title = conclusions.metric.inline_title
        yield KeyPoint(BEST_LABEL, "None", f"No imaging configuration has a value of {title}.")
        return
    yield KeyPoint(BEST_LABEL, best.name, " ".join(_describe_competitors(conclusions, best)))
    score = f"{conclusions.metric.inline_title} {_format_estimate(best.scores[-1])}"
    yield KeyPoint("Score (95% CI)", score, f"On {best.subject_count:,} subjects.")
    if sweep := best.sweep:
        kind = "atlases" if sweep.is_over_atlases else "swept settings"
        detail = f"For selecting the best of {sweep.cell_count:,} {kind}."
        yield KeyPoint("Corrected score", _format_estimate(sweep.corrected), detail)
    yield _summarise_chance(conclusions)
    yield _summarise_confounds(conclusions)
    if planned := conclusions.planned:
        outcome = format_outcome(planned.outcome, planned.b, conclusions.margin)
        p_value = format_p_value(planned.p_value, outcome_count=planned.outcome_count)
        yield KeyPoint(PLANNED_LABEL, detail=f"{planned.a} is {outcome} ({p_value}).")
    else:
        for text in describe_planned_comparison(conclusions, PRESENT):
            yield KeyPoint(PLANNED_LABEL, detail=text)


def _format_estimate(score: Score) -> str:
    value, low, high = map(score.metric.format, (score.value, score.low, score.high))
    return f"{value} ({low} to {high})"


def _describe_competitors(conclusions: Conclusions, best: BestConfiguration) -> Iterator[str]:
    """Name the configurations that `best` does not clearly lead, or else say that it leads."""
    if tied := [name for name in best.tied if name != best.name]:
        yield f"It ties with {format_names(tied)}."
    outcomes = conclusions.competitors
    close = [name for name in outcomes if outcomes[name] in NOT_SIGNIFICANT and name not in tied]
    if close:
        yield f"It is not significantly better than {format_names(close)}."
    elif not tied:
        yield from describe_competitors("It", outcomes, conclusions.margin, PRESENT)
    if best.configuration_count > 1 and conclusions.chance and not conclusions.above_chance:
        yield "No imaging method is shown to beat chance, so their order means little."


def _summarise_chance(conclusions: Conclusions) -> KeyPoint:
    if not (test := conclusions.chance):
        return KeyPoint(CHANCE_LABEL, NOT_TESTED)
    evidence = format_chance_evidence(test, conclusions.metric).removeprefix(" (").removesuffix(")")
    sentences = [f"{evidence}."] * bool(evidence)
    if conclusions.above_chance and not test.is_significant:
        sentences.append(f"It is significant only for {format_names(conclusions.above_chance)}.")
    return KeyPoint(CHANCE_LABEL, TEST_SUMMARIES[bool(test.is_significant)], " ".join(sentences))


def _summarise_confounds(conclusions: Conclusions) -> KeyPoint:
    summary, sentences = NOT_TESTED, []
    if (test := conclusions.added_value) and not math.isnan(test.p_value):
        summary = TEST_SUMMARIES[test.is_significant]
        if test.is_significant and conclusions.best and test.name != conclusions.best.name:
            summary = f"Not shown, but {test.name} does"
        evidence = format_added_value_evidence(test)
        sentences.append(f"{evidence[0].upper()}{evidence[1:]}.")
    elif test:
        sentences.append("They leave too little residual variance.")
    elif not conclusions.covariates:
        sentences.append("The dataset lists no `confounds`.")
    if baseline := conclusions.baseline:
        lead = ", ahead of every imaging method" * baseline.beats_imaging
        sentences.append(f"Alone, the confounds give {format_score(baseline.score)}{lead}.")
    return KeyPoint(CONFOUNDS_LABEL, summary, " ".join(sentences))
