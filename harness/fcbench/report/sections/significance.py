"""Sections on statistical tests: comparisons, null tests, added value, sample size and pooling."""

import math
from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from fcbench.formatting import join_words
from fcbench.report.blocks import Block, FigureBlock, Selectors, TableBlock
from fcbench.report.columns import (
    COUNT,
    Cell,
    Columns,
    CustomColumn,
    NumberColumn,
    TextColumn,
    format_boolean,
    make_metric_column,
)
from fcbench.report.dataset import DatasetReport
from fcbench.report.plots import create_forest_axes, draw_estimates
from fcbench.report.style import GREY, PALETTE, REFERENCE_LINE_STYLE, TEXT_COLOR
from fcbench.results.across_datasets import describe_pooled_intervals
from fcbench.results.methods_by_datasets import match_configurations
from fcbench.results.outcomes import Outcome
from fcbench.results.results import Results, Row, filter_rows
from fcbench.statistics.comparisons import (
    MAX_ALL_PAIRS_COUNT,
    PAIR_COLUMNS,
    select_best_pairs,
    use_adjusted_intervals,
)
from fcbench.statistics.samples import KEY_COLUMNS, ConfigurationKey
from fcbench.statistics.selection import POWER

MAX_POOLED_PANELS = 6
PLANNED_EXCEPTION = ", except in the planned comparison"
SIGNIFICANT_STYLE = {"color": PALETTE[0], "marker": "o"}
UNDECIDED_STYLE = {"color": GREY, "marker": "o", "markerfacecolor": "white"}
OUTCOME_STYLES = {
    **dict.fromkeys(["ruled out", "worse"], SIGNIFICANT_STYLE),
    "equivalent": {"color": PALETTE[2], "marker": "s"},
    **dict.fromkeys(["could be best", "undecided"], UNDECIDED_STYLE),
}
OUTCOME_TITLES = {
    Outcome.BETTER: "A is better",
    Outcome.WORSE: "A is worse",
    Outcome.B_RULED_OUT: "B is ruled out as the best",
    Outcome.A_RULED_OUT: "A is ruled out as the best",
    Outcome.EQUIVALENT: "equivalent",
    Outcome.UNDECIDED: "not significantly different",
}
NULL_TEST_CAPTIONS = {
    "permutations": (
        "The whole pipeline on targets permuted within sites, which keeps only the site effect. "
        "Observed values come from the one repeat whose folds were used."
    ),
    "surrogates": (
        "The whole pipeline on phase-randomised series, which keep the static covariance: a method "
        "that does as well on them gains nothing from the dynamics."
    ),
}


def build_best_set_section(report: DatasetReport) -> Iterator[Block]:
    if len(rows := report["best_set"]) < 2:
        return
    best, competitors = rows["configuration"][0], rows[1:]
    is_displayed = competitors["configuration"].isin(report.displayed["configuration"])
    if len(competitors := competitors[is_displayed]):
        outcomes = competitors["could_be_best"].map({True: "could be best", False: "ruled out"})
        competitors = competitors.assign(outcome=outcomes)
        yield _build_differences_figure(report, "best-set", best, competitors, "behind")
    caption = (
        "The imaging configurations that could be the best, which include the true best with 95% "
        "confidence. A small p-value indicates that another configuration is better."
    )
    behind = NumberColumn(f"Behind in {report.ranking_metric.inline_title}", "behind")
    could_be_best = TextColumn("Could be best", "could_be_best", format_boolean)
    yield TableBlock("best-set", caption, rows, ["configuration", behind, "p_value", could_be_best])


def build_comparisons_section(report: DatasetReport) -> Iterator[Block]:
    results, name = report.results, report.dataset.name
    rows = results.add_labels(filter_rows(results["comparisons"], dataset_a=name, dataset_b=name))
    if rows.empty:
        return
    if report["best_set"].empty:  # As in format 1, whose verdict is based on these pairs.
        best, *competitors = report.displayed["configuration"]
        pairs = filter_rows(rows, metric=report.task.ranking_metric, a=best)
        if len(pairs := pairs[pairs["b"].isin(competitors)]):
            # The figure labels the outcome of side `b`.
            outcomes = pairs["outcome"].replace("better", "worse")
            pairs = pairs.assign(configuration=pairs["b"], outcome=outcomes)
            yield _build_differences_figure(report, "comparisons", best, pairs, "difference")
    metric = report.ranking_metric.inline_title
    title = f"Paired tests on the same subjects. Those of {metric} decide the verdict."
    if (count := report.conclusions.outcome_count) > 1 and rows["primary"].any():
        title += f" Only the planned comparison is corrected for the {count} outcomes."
    yield _build_comparisons_table(results, rows, title)


def _build_differences_figure(
    report: DatasetReport, name: str, best: str, competitors: pd.DataFrame, column: str
) -> FigureBlock:
    margin = report.results.manifest.protocol.equivalence_margin
    figure, (axes,) = create_forest_axes(competitors["configuration"], 1)
    axes.axvspan(-margin, margin, color=GREY, alpha=0.15, linewidth=0)
    axes.axvline(0, **REFERENCE_LINE_STYLE)
    styles = [OUTCOME_STYLES[outcome] for outcome in competitors["outcome"]]
    draw_estimates(axes, competitors, column, styles)
    transform = axes.get_yaxis_transform()
    for y, (outcome, style) in enumerate(zip(competitors["outcome"], styles, strict=True)):
        axes.text(1.02, y, outcome, transform=transform, va="center", color=style["color"])
    axes.use_sticky_edges = False
    axes.set_xlabel(f"Lead in {report.ranking_metric.inline_title} of {best}")
    planned = report.conclusions.planned
    exception = PLANNED_EXCEPTION if planned and best in (planned.a, planned.b) else ""
    caption = (
        f"Paired differences between {best} and the other configurations, with 95% CIs corrected "
        f"for multiple comparisons{exception}. The band is the equivalence margin of ±{margin:g}."
    )
    return FigureBlock(name, caption, figure)


def _build_comparisons_table(results: Results, rows: pd.DataFrame, title: str) -> TableBlock:
    margin = results.manifest.protocol.equivalence_margin
    exception = PLANNED_EXCEPTION * bool(rows["primary"].any())
    caption = (
        f"{title} CIs and adjusted p-values are corrected for all pairs{exception}. Ruling one "
        f"side out as the best needs less correction. Equivalent means a CI within ±{margin:g}."
    )
    return _build_pair_table(results, "comparisons", caption, rows)


def _build_pair_table(
    results: Results, name: str, caption: str, pairs: pd.DataFrame, *extra_columns: NumberColumn
) -> TableBlock:
    def format_outcome(row: Row) -> Cell:
        return Cell(OUTCOME_TITLES[row["outcome"]], "planned in advance" * (row["primary"] is True))

    columns: Columns = ["a", "b", make_metric_column(results.manifest.tasks.values())]
    columns += [NumberColumn("A − B", "difference", "+.3f"), *extra_columns]
    columns += ["p_value", "p_adjusted", CustomColumn("Outcome", format_outcome, is_numeric=False)]
    options = {label: label for label in (*pairs["a"], *pairs["b"])}
    empty_text = (
        f"This pair was not tested. Above {MAX_ALL_PAIRS_COUNT} configurations, each is compared "
        "only with the best, and a pair always needs scores on the same subjects."
    )
    selectors = Selectors(["Compare", "with"], ["a", "b"], options, empty_text)
    return TableBlock(name, caption, pairs, columns, selectors)


def _describe_family(report: DatasetReport) -> str:
    count = report.conclusions.outcome_count
    return "all configurations" + f" on all {count} outcomes" * (count > 1)


def build_null_tests_section(report: DatasetReport) -> Iterator[Block]:
    for name, description in NULL_TEST_CAPTIONS.items():
        if (rows := report[name]).empty:
            continue
        caption = f"{description} The p-values are one-sided."
        columns: Columns = ["configuration", make_metric_column([report.task])]
        columns += [NumberColumn(name.capitalize(), name, COUNT)]
        columns += [NumberColumn("Observed", "observed"), NumberColumn("Null mean", "null_mean")]
        columns += ["p_value"]
        if rows["p_adjusted"].notna().any():
            columns.append("p_adjusted")
            caption += f" The adjusted ones are corrected for {_describe_family(report)}."
        yield TableBlock(name, caption, rows, columns)


def build_added_value_section(report: DatasetReport) -> Iterator[Block]:
    if (rows := report["added_value"]).empty:
        return
    title, names = report.ranking_metric.inline_title, join_words(report.conclusions.covariates)
    caption = (
        f"Imaging with the confounds{f' ({names})' if names else ''}, against the "
        "confounds alone. The test is of the partial correlation between a method’s held-out "
        "scores and the target, controlling for the confounds; the adjusted p-value is corrected "
        f"for {_describe_family(report)}. It has more power than the 95% CI of the gain in {title}."
    )
    if rows["combined"].isna().any():
        caption += " A method without inner folds has the test, but no combined model."
    columns: Columns = [
        "configuration",
        NumberColumn(f"Confounds’ {title}", "confounds"),
        NumberColumn("With imaging", "combined"),
        NumberColumn("Gain", "gain", "+.3f"),
        NumberColumn("Partial r", "partial_r"),
        "p_adjusted",
        TextColumn("Significant", "adds", format_boolean),
    ]
    yield TableBlock("added-value", caption, rows, columns)


def build_planning_section(report: DatasetReport) -> Iterator[Block]:
    if (rows := report["planning"]).empty:
        return
    title = report.ranking_metric.inline_title
    intervals, pairs = filter_rows(rows, question="interval"), report.conclusions.open_comparisons
    size_column = NumberColumn("Subjects needed", "people_needed", COUNT)
    caption = (
        f"Sample sizes for a narrower CI of the {title} of {intervals['a'].iloc[0]}. With "
        f"{rows['n'].iloc[0]:,} subjects, its 95% CI is ±{intervals['observed'].iloc[0]:.3f}. "
        "The sample sizes assume more subjects from the same sites, the same distribution of the "
        "target, the same folds, and standard errors that fall with the square root of the sample "
        "size. They are accurate to a factor of two."
    )
    columns: Columns = [NumberColumn("95% CI half-width", "half_width"), size_column]
    yield TableBlock("planning-intervals", caption, intervals, columns)
    if pairs.empty:
        return
    caption = (
        f"Sample sizes to detect a true difference in {title} of {pairs['difference'].iloc[0]:g} "
        f"with {POWER:.0%} power, on the same assumptions, for the pairs that are still undecided."
    )
    questions = {"primary": "planned comparison", "rival": "which is the best"}
    columns = ["a", "b", TextColumn("Question", "question", questions.__getitem__), size_column]
    columns.append(NumberColumn("Observed A − B", "observed", "+.3f"))
    if pairs["people_needed_if_observed"].notna().any():
        columns.append(NumberColumn("Subjects needed for that", "people_needed_if_observed", COUNT))
        caption += (
            " The last column assumes that the true difference is the observed one, which may be "
            "far from it. It omits the differences within the equivalence margin."
        )
    yield TableBlock("planning-comparisons", caption, pairs, columns)


def build_dataset_comparisons_section(results: Results) -> Iterator[Block]:
    rows = results["comparisons"]
    rows = results.add_labels(rows[rows["dataset_a"] != rows["dataset_b"]])
    if not rows.empty:
        rows = rows.assign(**{side: rows[f"dataset_{side}"] + ": " + rows[side] for side in "ab"})
        title = "Paired tests between datasets of the same subjects."
        yield _build_comparisons_table(results, rows, title)


def build_pooled_section(results: Results) -> Iterator[Block]:
    if (all_pairs := results.add_labels(use_adjusted_intervals(results["pooled"]))).empty:
        return
    by_dataset = _merge_dataset_intervals(results)
    intervals_text = describe_pooled_intervals(results)
    for metric, pairs in all_pairs.groupby("metric", sort=False):
        title = results.manifest.ranking_metrics[metric].inline_title
        displayed = pd.concat([filter_rows(pairs, primary=True), select_best_pairs(pairs)])
        displayed = displayed.drop_duplicates(PAIR_COLUMNS)[:MAX_POOLED_PANELS]
        caption = (
            f"Differences in {title} within each dataset, with the 95% CIs of its paired "
            "comparisons, and their random-effects mean. A square’s area is its weight. "
            f"{intervals_text}"
        )
        figure = _plot_pooled_differences(displayed, by_dataset, title)
        yield FigureBlock(f"pooled-{metric}", caption, figure)
    caption = (
        "Random-effects means over the datasets, with 95% CIs. τ is the standard deviation of the "
        "true difference between datasets. Adjusted p-values are corrected for all pairs. Ruling "
        f"one side out as the best needs less correction. {intervals_text}"
    )
    extra_columns = NumberColumn("Datasets", "datasets", COUNT), NumberColumn("τ", "tau")
    yield _build_pair_table(results, "pooled", caption, all_pairs, *extra_columns)


def _merge_dataset_intervals(results: Results) -> pd.DataFrame:
    """Return `pooled_datasets` with each pair's CI from `comparisons`, if that lists the pair."""
    matched_keys, intervals = match_configurations(results.manifest), {}
    for row in results["comparisons"].to_dict("records"):
        keys = (ConfigurationKey(*(row[f"{name}_{side}"] for name in KEY_COLUMNS)) for side in "ab")
        a, b = (matched_keys.get(key, key) for key in keys)
        low, high = row["difference_low"], row["difference_high"]
        intervals[a, b, row["metric"]], intervals[b, a, row["metric"]] = (low, high), (-high, -low)
    rows = results["pooled_datasets"].copy()
    keys_a, keys_b = (
        rows[["dataset", f"method_{side}", f"params_{side}"]].itertuples(False) for side in "ab"
    )
    pairs = zip(keys_a, keys_b, rows["metric"], strict=True)
    rows[["difference_low", "difference_high"]] = [intervals.get(p, (math.nan,) * 2) for p in pairs]
    return rows


def _plot_pooled_differences(pairs: pd.DataFrame, by_dataset: pd.DataFrame, title: str) -> Figure:
    datasets = by_dataset.merge(pairs[PAIR_COLUMNS]).drop_duplicates("dataset")
    labels = [f"{row.dataset}, n = {row.n:,}" for row in datasets.itertuples()]
    figure, grid = create_forest_axes([*labels, "Pooled"], len(pairs))
    for axes, (_, pair) in zip(grid, pairs.iterrows(), strict=True):
        rows = filter_rows(by_dataset, **pair[PAIR_COLUMNS])
        rows = rows.set_index("dataset").reindex(datasets["dataset"])
        sizes = 6 * (rows["weight"].fillna(0) / rows["weight"].max()) ** 0.5
        styles = [{"color": PALETTE[0], "marker": "s", "markersize": size} for size in sizes]
        styles.append({"color": TEXT_COLOR, "marker": "D", "markersize": 5})
        axes.axvline(0, **REFERENCE_LINE_STYLE)
        draw_estimates(axes, pd.concat([rows, pair.to_frame().T]), "difference", styles)
        axes.set_title(f"A: {pair['a']}\nB: {pair['b']}")
        outcome = OUTCOME_TITLES[pair["outcome"]]
        axes.set_xlabel(f"A − B in {title}{' (planned)' * pair['primary']}\nPooled: {outcome}")
    limits = [limit for axes in grid for limit in axes.get_xlim()]
    for axes in grid:
        axes.set_xlim(min(limits), max(limits))
    return figure
