"""The conclusions across datasets, for the verdict and for a paper."""

from collections.abc import Iterator

import pandas as pd

from fcbench.formatting import join_words
from fcbench.results.columns import TIE_DIGITS
from fcbench.results.conclusions import Score, find_planned_comparison
from fcbench.results.methods_by_datasets import (
    NOT_RUN,
    MethodsByDatasets,
    group_outcomes,
    match_configurations,
)
from fcbench.results.outcomes import Outcome
from fcbench.results.results import Results, filter_rows
from fcbench.results.verdict import (
    MAX_NAME_COUNT,
    PAST,
    PRESENT,
    Tense,
    describe_competitors,
    format_ci,
    format_names,
    format_planned_comparison,
)
from fcbench.statistics.comparisons import select_best_pairs, use_adjusted_intervals
from fcbench.tasks.task import Metric


def format_pooled_verdict(results: Results) -> list[str]:
    """Return the sentences of the verdict across datasets. A single dataset has none."""
    sentences = list(describe_datasets(results, PRESENT))
    names = [
        dataset.name
        for dataset in results.manifest.datasets
        if any(f.in_verdict and f.kind != "simulated" for f in dataset.findings)
    ]
    if sentences and names:
        sentences.insert(0, f"First read the data checks in the verdict on {format_names(names)}.")
    return [*sentences, *_suggest_distinct_ids(results)]


def describe_overall_best(results: Results) -> Iterator[str]:
    """Yield a paragraph per metric: its meta-analysis or, without one, its best mean rank."""
    for table in results.tables_by_metric:
        if meta_analysis := " ".join(_describe_meta_analysis(results, table, PRESENT)):
            yield meta_analysis
        elif table.has_ranks:
            sentences = _describe_ranks(results, table, PRESENT)
            yield " ".join([*sentences, *_suggest_distinct_ids(results)])


def _suggest_distinct_ids(results: Results) -> Iterator[str]:
    if results["overlaps"]["by_id_alone"].any():
        yield "If they share only IDs or group names, add `shared_ids: false` under `cv`."


def describe_datasets(results: Results, tense: Tense) -> Iterator[str]:
    """Yield each metric's pooled differences and mean ranks, then what was not pooled and why."""
    if len(results.manifest.datasets) < 2:
        return
    for table in results.tables_by_metric:
        yield from _describe_meta_analysis(results, table, tense)
        if table.has_ranks:
            yield from _describe_ranks(results, table, tense)
        yield from _describe_unpooled(results, table, tense)
    yield from _describe_atlases(results, tense)
    if groups := group_outcomes(results.manifest):
        subject = _format_subject([name for names in groups for name in names[1:]], tense)
        rule = "; only the first listed can be" * (len(results["pooled"]) > 0)
        yield f"{subject} not pooled, because a dataset’s outcomes share its subjects{rule}."
    for pooled_dataset, rows in results["overlaps"].groupby("shares_with", sort=False):
        subject = _format_subject(list(rows["dataset"]), tense)
        yield f"{subject} not pooled, because of subjects shared with {pooled_dataset}."


def describe_pooled_intervals(results: Results) -> str:
    """Return a caption's sentence on the CIs of `use_adjusted_intervals`."""
    if results["pooled"]["adjusted_low"].isna().all():
        return "The pooled CIs are uncorrected, and omitted where the correction decides the test."
    exception = ", except in the planned comparison" * bool(results["pooled"]["primary"].any())
    return (
        f"The pooled CIs are corrected for a configuration’s competitors{exception}, and exclude 0 "
        "only if one side is worse or ruled out as the best."
    )


def _describe_meta_analysis(
    results: Results, table: MethodsByDatasets, tense: Tense
) -> Iterator[str]:
    pairs = results.add_labels(filter_rows(results["pooled"], metric=table.metric_name))
    if pairs.empty:
        return
    datasets = filter_rows(results["pooled_datasets"], metric=table.metric_name)
    sizes = datasets.drop_duplicates("dataset")["n"]
    matched_keys, best_pairs = match_configurations(results.manifest), select_best_pairs(pairs)
    imaging = {matched_keys[key][1:] for key in results.imaging_keys}
    rows = best_pairs[pd.MultiIndex.from_frame(best_pairs[["method_b", "params_b"]]).isin(imaging)]
    tied = [best_pairs["a"].iloc[0], *rows["b"][rows["difference"].round(TIE_DIGITS).eq(0)]]
    is_tie, is_complete = len(tied) > 1, bool(pairs["datasets"].eq(len(sizes)).all())
    verb = f"{tense.tie} for" if is_tie else tense.has
    scope = ", of the configurations that ran on the most datasets" * (not is_complete)
    yield (
        f"Over {len(sizes)} independent datasets with {sizes.sum():,} subjects, "
        f"{format_names(tied)} {verb} the best size-weighted mean "
        f"{table.metric.inline_title}{scope}."
    )
    margin = results.manifest.protocol.equivalence_margin
    outcomes = dict(zip(rows["b"], map(Outcome, rows["outcome"]), strict=True))
    subject = f"In the meta-analysis, {tied[0] if is_tie else 'it'}"
    yield from describe_competitors(subject, outcomes, margin, tense)
    if tense is PAST:  # The verdict leaves the estimates to the table beside it.
        yield from _describe_pooled_estimates(rows[rows["primary"].ne(True)], table.metric)
    if planned := find_planned_comparison(pairs, table.metric):
        yield format_planned_comparison(planned, margin, tense)


def _describe_pooled_estimates(pairs: pd.DataFrame, metric: Metric) -> Iterator[str]:
    """Give the pooled lead of the best configuration over its closest competitors."""
    leads = []
    for _, row in use_adjusted_intervals(pairs).head(MAX_NAME_COUNT).iterrows():
        lead = Score.from_row(row, "difference", metric)
        interval = f"{format_ci(lead)}; " * pd.notna(lead.low)
        spread = f"SD between datasets {metric.format(row['tau'])}"
        leads.append(f"{metric.format(lead.value)} ({interval}{spread}) over {row['b']}")
    if leads:
        yield (
            f"The pooled lead of {pairs['a'].iloc[0]} in {metric.inline_title} was "
            f"{join_words(leads)}."
        )


def _describe_ranks(results: Results, table: MethodsByDatasets, tense: Tense) -> Iterator[str]:
    rows, datasets = results.add_labels(table.rows), table.ranked_datasets
    ranks = rows["mean_rank"]
    best = list(rows["configuration"][ranks == ranks.min()])
    scope = f"{len(datasets)} datasets" if datasets == table.datasets else format_names(datasets)
    verb = f"{tense.tie} for" if len(best) > 1 else tense.has
    yield (
        f"Of {ranks.count():,} configurations ranked by {table.metric.inline_title} on {scope}, "
        f"{format_names(best)} {verb} the best mean rank, {ranks.min():.2f}."
    )
    if unranked := list(rows["configuration"][ranks.isna()]):
        yield f"{_format_subject(unranked, tense)} not ranked, for lack of a score on each dataset."
    overlaps = results["overlaps"][["dataset", "shares_with"]].to_numpy()
    if any(
        len({*names} & {*datasets}) > 1 for names in (*overlaps, *group_outcomes(results.manifest))
    ):
        yield f"These ranks {tense.are} only descriptive, since some datasets share subjects."


def _describe_unpooled(results: Results, table: MethodsByDatasets, tense: Tense) -> Iterator[str]:
    """Give the reason for each dataset that is not pooled, unless it shares subjects."""
    title, pooled = table.metric.inline_title, set(results["pooled_datasets"]["dataset"])
    overlapping = set(results["overlaps"]["dataset"])
    overlapping.update(*(names[1:] for names in group_outcomes(results.manifest)))
    independent = [name for name in table.datasets if name not in overlapping]
    if not (unpooled := [name for name in independent if name not in pooled]):
        return
    subject = f"No difference in {title} {tense.is_}"
    reason = "no two configurations both have a score on two independent datasets"
    if len(table.datasets) == 1:
        subject, reason = f"{unpooled[0]} {tense.is_} not", f"no other dataset is ranked by {title}"
    elif results.manifest.format == 1:
        reason = "these results are from fcbench 0.1, which did not compute it"
    elif len(independent) == 1:
        reason = "no two datasets are independent"
    elif unpooled != independent:
        subject = f"{_format_subject(unpooled, tense)} not"
        reason = "no two configurations have a score both there and on another independent dataset"
    yield f"{subject} pooled, because {reason}."


def _describe_atlases(results: Results, tense: Tense) -> Iterator[str]:
    """State how the datasets with one atlas were matched with those that have several."""
    manifest = results.manifest
    is_matched = {
        key.dataset for key, matched in match_configurations(manifest).items() if key != matched
    }
    names_by_atlas: dict[str, list[str]] = {}
    for dataset in manifest.datasets:
        if dataset.name in is_matched and not dataset.atlases:
            names_by_atlas.setdefault(dataset.shared_atlases[""], []).append(dataset.name)
    for atlas, names in names_by_atlas.items():
        yield (
            f"{_format_subject(names, tense)} taken to be on atlas {atlas}, from the names or the "
            "number of the regions."
        )
    if any(len(dataset.atlases) > 1 for dataset in manifest.datasets):
        unmatched = [
            name
            for table in results.tables_by_metric
            for name in table.datasets
            if name not in is_matched
            and not manifest.get_dataset(name).atlases
            and table.statuses[name].eq(NOT_RUN).any()
        ]
        if unmatched:
            hint = " An entry under `atlases` can name the atlas." * (tense is PRESENT)
            subject = _format_subject(unmatched, tense)
            yield f"{subject} not matched with an atlas of the other datasets.{hint}"


def _format_subject(names: list[str], tense: Tense) -> str:
    return f"{format_names(names)} {tense.are if len(names) > 1 else tense.is_}"
