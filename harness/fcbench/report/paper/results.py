"""The Results of a paper: the conclusions in the past tense."""

import math
from collections.abc import Iterator

from fcbench.formatting import format_atlas_suffix, join_words
from fcbench.report.paper.data import add_articles
from fcbench.results.across_datasets import describe_datasets
from fcbench.results.columns import BASELINE_METHOD
from fcbench.results.conclusions import MIN_DRAW_COUNT, Conclusions
from fcbench.results.connections import ConnectionRanking, format_edge_names, format_region_name
from fcbench.results.results import Results
from fcbench.results.verdict import (
    PAST,
    describe_competitors,
    describe_gain,
    describe_planned_comparison,
    describe_unmasked_methods,
    format_added_value_evidence,
    format_chance_evidence,
    format_names,
    format_p_value,
    format_score,
)
from fcbench.tasks.estimates import ALPHA

MAX_METHOD_COUNT = 6
MAX_CONNECTION_COUNT = 3


def format_results(conclusions: Conclusions) -> str:
    """Return one dataset's paragraph."""
    return " ".join(
        [
            *_describe_subjects(conclusions),
            *_describe_findings(conclusions),
            *_describe_best(conclusions),
            *_describe_tests(conclusions),
            *_describe_confounds(conclusions),
            *_describe_surrogates(conclusions),
            *_describe_learning_curve(conclusions),
            *_describe_omissions(conclusions),
            *_describe_connections(conclusions),
            *_describe_edge_tests(conclusions),
            *_describe_group_differences(conclusions),
        ]
    )


def format_pooled_results(results: Results) -> str:
    """Return the paragraph on all datasets together, which is empty for a single one."""
    return " ".join(describe_datasets(results, PAST))


def _describe_subjects(conclusions: Conclusions) -> Iterator[str]:
    samples = (
        f"{subjects} for {sample.replace('test', 'testing')}" if sample else subjects
        for sample, subjects in conclusions.samples.items()
    )
    yield f"We analysed {'simulated data of ' * conclusions.is_simulated}{', and '.join(samples)}."
    if count := conclusions.excluded_subject_count:
        yield f"A further {count:,} did not meet the criteria, or lacked usable data."
    for sample, p_values in conclusions.demographic_p_values.items():
        target = conclusions.task.target_name + (f" in the {sample} set" if sample else "")
        if associations := [
            f"{variable} ({format_p_value(p_value)})"
            for variable, p_value in p_values.items()
            if p_value <= ALPHA
        ]:
            yield f"We found {target} to be associated with {join_words(associations)}."
        else:
            variables = join_words(p_values, "or")
            yield f"We found no significant association of {target} with {variables}."


def _describe_findings(conclusions: Conclusions) -> Iterator[str]:
    for finding in conclusions.findings:
        if finding.kind != "simulated":
            # The findings of format 2 name the baseline whether or not it ran.
            yield finding.text.replace(f", so {BASELINE_METHOD} includes it", "")
    yield from describe_unmasked_methods(conclusions)
    yield from conclusions.site_effects


def _describe_best(conclusions: Conclusions) -> Iterator[str]:
    if not (best := conclusions.best):
        return
    metric, metrics = conclusions.metric, conclusions.task.metrics
    scope = f"Of {best.configuration_count:,} imaging configurations"
    scores = join_words(map(format_score, best.scores))
    if len(best.tied) > 1:
        yield f"{scope}, {format_names(best.tied)} tied for the highest {metric.inline_title}."
        yield f"Of these, {best.name} reached {scores}."
    elif best.configuration_count > 1:
        yield f"{scope}, {best.name} had the highest {metric.inline_title}. It reached {scores}."
    else:
        yield f"The method {best.name} reached {scores}."
    details = [
        f"{metrics[name].inline_title} {metrics[name].format(best.metrics[name])}"
        for name in conclusions.task.detail_metrics
        if name in best.metrics
    ]
    if "brier" in best.metrics:
        details.append(f"a Brier score of {best.metrics['brier']:.2f}")
    if details:
        yield f"It had {join_words(details)}."
    if sweep := best.sweep:
        yield (
            f"Corrected for its selection among {sweep.cell_count:,} "
            f"{'atlases' if sweep.is_over_atlases else 'settings'}, it had "
            f"{format_score(sweep.corrected)}."
        )


def _describe_tests(conclusions: Conclusions) -> Iterator[str]:
    best, metric = conclusions.best, conclusions.metric
    if test := conclusions.chance:
        finding = "significantly" if test.is_significant else "not significantly"
        yield f"It was {finding} better than chance{format_chance_evidence(test, metric)}."
        if conclusions.above_chance and not test.is_significant:
            yield f"The test was significant only for {format_names(conclusions.above_chance)}."
        elif best and best.configuration_count > 1 and not test.is_significant:
            yield "Nor was any other imaging configuration."
    if others := list(conclusions.other_methods.items()):
        scores = (f"{name} had {format_score(score)}" for name, score in others[:MAX_METHOD_COUNT])
        scope = "Among the next best methods" if others[MAX_METHOD_COUNT:] else "In comparison"
        yield f"{scope}, {join_words(scores)}."
    for atlas, (name, score) in conclusions.best_by_atlas.items():
        if best and name != best.name:
            yield f"The best on atlas {atlas} was {name}, with {format_score(score)}."
    if best:
        subject = f"In paired tests, {best.name}"
        yield from describe_competitors(subject, conclusions.competitors, conclusions.margin, PAST)
    yield from describe_planned_comparison(conclusions, PAST)


def _describe_confounds(conclusions: Conclusions) -> Iterator[str]:
    covariates = join_words(add_articles(conclusions.covariates)) or "the confounds"
    if baseline := conclusions.baseline:
        finding = "significantly" if baseline.beats_chance else "not significantly"
        yield (
            f"Without imaging, {baseline.name or 'a ridge regression'} on {covariates} reached "
            f"{format_score(baseline.score)}, which was {finding} better than chance"
            f"{', and higher than for every imaging configuration' * baseline.beats_imaging}."
        )
    if not (test := conclusions.added_value):
        return
    if math.isnan(test.p_value):
        yield "These variables left too little residual variance to test what imaging added."
    else:
        finding = "added" if test.is_significant else "did not add"
        evidence = format_added_value_evidence(test)
        yield f"Imaging {finding} significantly to these variables ({evidence})."
    yield from describe_gain(test, PAST)


def _describe_surrogates(conclusions: Conclusions) -> Iterator[str]:
    tests = [test for test in conclusions.surrogates if test.surrogate_count >= MIN_DRAW_COUNT]
    for is_significant, finding in ((True, "scored"), (False, "did not score")):
        if names := [test.name for test in tests if test.is_significant == is_significant]:
            yield (
                f"Against surrogates that kept the static covariance, {format_names(names)} "
                f"{finding} significantly higher on the real series."
            )


def _describe_learning_curve(conclusions: Conclusions) -> Iterator[str]:
    if conclusions.best and len(points := list(conclusions.learning_curve.items())) > 1:
        first, last = (
            f"{format_score(score)} with {count:,.0f}" for count, score in (points[0], points[-1])
        )
        name = conclusions.best.name
        yield f"On its learning curve, {name} had {first} training subjects, and {last}."


def _describe_omissions(conclusions: Conclusions) -> Iterator[str]:
    if names := [*conclusions.failed, *conclusions.skipped]:
        yield f"There were no results for {format_names(names)}, which failed or did not apply."


def _describe_connections(conclusions: Conclusions) -> Iterator[str]:
    """Name the top connections of the best configuration on each atlas."""
    by_atlas: dict[str, ConnectionRanking] = {}
    for ranking in conclusions.connections:
        by_atlas.setdefault(ranking.atlas, ranking)
    for ranking in by_atlas.values():
        if (rows := ranking.top_rows.head(MAX_CONNECTION_COUNT)).empty:
            continue
        names = (
            format_edge_names(rows)
            if ranking.has_edges
            else map(format_region_name, rows["name_a"])
        )
        labels = (
            f"{name} ({ranking.directions[int(sign < 0)]})" if ranking.directions and sign else name
            for name, sign in zip(names, rows["sign"], strict=True)
        )
        yield f"In {ranking.label}, the largest weights were those of {join_words(labels)}."


def _describe_group_differences(conclusions: Conclusions) -> Iterator[str]:
    for name, (feature_count, significant) in conclusions.group_differences.items():
        features = format_names([feature.replace("_", " ") for feature in significant]) or "none"
        yield (
            f"Of the {feature_count:,} named features of {name}, {features} differed between the "
            f"groups at a false discovery rate of {ALPHA:.0%}."
        )


def _describe_edge_tests(conclusions: Conclusions) -> Iterator[str]:
    task = conclusions.task
    for summary in conclusions.edge_tests:
        counts = zip(
            (summary.positive_count, summary.negative_count), task.directions, strict=False
        )
        detail = join_words(
            f"{'all' if count == summary.significant_count else f'{count:,}'} "
            * (summary.significant_count > 1)
            + direction
            for count, direction in counts
            if count
        )
        count = f"{summary.significant_count:,}" if summary.significant_count else "none"
        verb = "were" if summary.significant_count > 1 else "was"
        yield (
            f"In the edge-wise analysis{format_atlas_suffix(summary.atlas)}, {count} of "
            f"{summary.test_count:,} connections {verb} associated with {task.target_name} at a "
            f"false discovery rate of {ALPHA:.0%}{f' ({detail})' if detail else ''}."
        )
        if summary.p_nbs <= ALPHA:
            size = summary.largest_component_size
            yield (
                f"The network-based statistic found a component of {size:,} "
                f"connection{'s' if size > 1 else ''} ({format_p_value(summary.p_nbs)})."
            )
        else:
            yield "The network-based statistic found no significant component."
