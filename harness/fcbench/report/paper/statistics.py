"""The paragraphs of the Methods on statistics and on descriptive analyses."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from fcbench.formatting import join_words
from fcbench.report.dataset import DatasetReport
from fcbench.report.paper.data import add_articles, merge_sentences
from fcbench.report.paper.references import References
from fcbench.report.sections.participants import DEMOGRAPHIC_TESTS_TEXT
from fcbench.results.columns import NULL_TESTS
from fcbench.results.results import Results, filter_rows
from fcbench.statistics.selection import POWER, SWEEP_CORRECTION_CITATION

WESTFALL = "Westfall PH, Young SS (1993). Resampling-Based Multiple Testing. Wiley."
HSU = (
    "Hsu JC (1984). Constrained simultaneous confidence intervals for multiple comparisons with "
    "the best. Annals of Statistics 12, 1136-1144."
)
DERSIMONIAN = (
    "DerSimonian R, Laird N (1986). Meta-analysis in clinical trials. Controlled Clinical Trials "
    "7, 177-188."
)
HARTUNG = (
    "Hartung J, Knapp G (2001). On tests of the overall treatment effect in meta-analysis with "
    "normally distributed responses. Statistics in Medicine 20, 1771-1782."
)
PRICHARD = (
    "Prichard D, Theiler J (1994). Generating surrogate data for time series with several "
    "simultaneously measured variables. Physical Review Letters 73, 951-954."
)
BENJAMINI = (
    "Benjamini Y, Hochberg Y (1995). Controlling the false discovery rate: a practical and "
    "powerful approach to multiple testing. Journal of the Royal Statistical Society B 57, 289-300."
)
ZALESKY = (
    "Zalesky A, Fornito A, Bullmore ET (2010). Network-based statistic: identifying differences in "
    "brain networks. NeuroImage. doi:10.1016/j.neuroimage.2010.06.041"
)
WINKLER = (
    "Winkler AM, Ridgway GR, Webster MA, Smith SM, Nichols TE (2014). Permutation inference for "
    "the general linear model. NeuroImage 92, 381-397."
)


def describe_statistics(results: Results, references: References) -> Iterator[str]:
    manifest = results.manifest
    protocol, tasks = manifest.protocol, manifest.tasks.values()
    if manifest.format == 1:  # It used a fixed factor for overlapping folds.
        text = "The variance behind the 95% CIs comes from each subject’s influence on the metric"
        overlap = ", averaged over repeats and multiplied by 2.5 for overlapping folds"
        yield f"{text}{overlap * protocol.has_overlap}."
    else:
        yield from (references.cite(text, source) for text, source in protocol.describe_variance())
    for text, source in {task.intervals_text: task.intervals_source for task in tasks}.items():
        yield references.cite(text, source)
    yield from _describe_by_dataset(results, "chance", _describe_chance_tests)
    yield from _describe_null_tests(results, references)
    yield from _describe_comparisons(results, references)
    yield from _describe_outcome_correction(results)
    if not results["sweeps"].empty:
        yield references.cite(
            "A sweep’s maximum was corrected for selection by a Gaussian-weight bootstrap that "
            "selects the best cell in each draw and scores it on the part of the data that did "
            "not select it",
            SWEEP_CORRECTION_CITATION,
        )
    yield from _describe_further_analyses(results, references)


def _describe_by_dataset(
    results: Results, table: str, describe: Callable[[Results, str], Iterator[str]]
) -> Iterator[str]:
    """Merge what `describe` says of each dataset that has rows in `table`."""
    datasets = results[table]["dataset"].unique()
    return merge_sentences({dataset: describe(results, dataset) for dataset in datasets})


def _describe_comparisons(results: Results, references: References) -> Iterator[str]:
    if results["comparisons"]["primary"].ne(True).any():
        yield references.cite(
            "Configurations were compared by two-sided paired t-tests on the same subjects, with "
            f"an equivalence margin of {results.manifest.protocol.equivalence_margin:g}, and "
            "corrected for all pairs by the single-step max-T method",
            WESTFALL,
        )
    if results["best_set"].duplicated("dataset").any():
        yield references.cite(
            "Imaging configurations were ruled out as the best by multiple comparisons with the "
            "best, at 95% confidence",
            HSU,
        )
    if results.primary and results["comparisons"]["primary"].any():
        scope = " for other pairs" * any(d.outcome_of for d in results.manifest.datasets)
        yield (
            "The comparison of {} with {} was planned in advance, and made by a two-sided paired "
            "t-test without correction{}."
        ).format(*results.primary, scope)
        planned = filter_rows(results["comparisons"], primary=True)
        if (planned["params_a"] + planned["params_b"]).str.contains('"mean of"').any():
            yield "In it, a method with several configurations entered as their mean."


def _describe_outcome_correction(results: Results) -> Iterator[str]:
    counts = Counter(record.outcome_of for record in results.manifest.datasets)
    families = [f"the {n} outcomes of {name}" for name, n in counts.items() if name and n > 1]
    if not families:
        return
    is_made = {
        "t-tests against chance": results["chance"]["permutations"].eq(0).any(),
        "the planned comparison and its CI": results["comparisons"]["primary"].any(),
        "the tests of what imaging added": results["added_value"]["p_adjusted"].notna().any(),
    }
    corrections = {
        "Bonferroni’s method": [name for name, value in is_made.items() if value],
        "the maximum statistic over all outcomes": [n for n in NULL_TESTS if len(results[n])],
    }
    methods = (f"by {how} for {join_words(names)}" for how, names in corrections.items() if names)
    yield (
        f"The family-wise error rate was controlled across {', and across '.join(families)}, "
        f"{', and '.join(methods)}. All other tests and CIs apply to one outcome at a time."
    )


def _describe_chance_tests(results: Results, dataset: str) -> Iterator[str]:
    task, tests = results.manifest.tasks[dataset], filter_rows(results["chance"], dataset=dataset)
    metric = task.metrics[task.ranking_metric].inline_title
    tests = tests.dropna(subset="p_adjusted")
    is_permuted, uses_imaging = tests["permutations"] > 0, results.uses_imaging(tests)
    t_test = "the two-sided t-test that matches its CI"
    if is_permuted.any():
        others = f", and for the other configurations by {t_test}" * (not is_permuted.all())
        names = "imaging configurations"
        if not is_permuted[uses_imaging].all():
            names = join_words(results.add_labels(tests[is_permuted])["configuration"])
        yield f"The {metric} was tested against chance by permutation for {names}{others}."
    elif len(tests):
        correction = ", corrected for all imaging configurations by the maximum statistic"
        correction *= int(uses_imaging.sum() > 1)
        yield f"The {metric} was tested against chance by {t_test}{correction}."


def _describe_covariate_model(results: Results, dataset: str) -> Iterator[str]:
    covariates = join_words(add_articles(results.list_covariates(dataset))) or "the confounds"
    yield f"To assess what imaging added, a ridge regression on {covariates} was cross-validated."


def _describe_added_value(results: Results, dataset: str) -> Iterator[str]:
    tests = filter_rows(results["added_value"], dataset=dataset)
    if tests["gain"].notna().any():
        yield "The gain came from adding a method’s score to it, weighted by the inner folds."
    if tests["p_adjusted"].notna().any():
        correction = ", corrected by the maximum statistic" * (len(tests) > 1)
        yield (
            "Whether imaging added to those variables was tested by the partial correlation of the "
            f"held-out scores with the target{correction}."
        )
    if tests["p_adjusted"].notna().any() and results.list_covariates(dataset) != ["site"]:
        yield (
            "In that test, continuous variables also entered as linear splines of their ranks, "
            "with as many knots as the sample size allowed."
        )


def _describe_further_analyses(results: Results, references: References) -> Iterator[str]:
    yield from _describe_by_dataset(results, "added_value", _describe_covariate_model)
    yield from _describe_by_dataset(results, "added_value", _describe_added_value)
    if len(fractions := results["learning_curves"]["fraction"].unique()):
        percentages = join_words(f"{100 * fraction:g}%" for fraction in sorted(fractions))
        yield (
            f"For learning curves, methods were refitted on random subsets of {percentages} of "
            "each training set, and scored on the same test sets."
        )
    if not results["planning"].empty:
        yield (
            f"Sample sizes for further studies assume {POWER:.0%} power, and standard errors that "
            "fall with the square root of the number of subjects."
        )
    if any(table.has_ranks for table in results.tables_by_metric):
        yield (
            "Configurations with a score on every dataset were ranked within each, with mean ranks "
            "for ties, and their ranks were averaged."
        )
    if not results["pooled"].empty:
        yield (
            "Paired differences were pooled over datasets that shared no subjects by "
            f"random-effects meta-analysis{references.format_numbers(DERSIMONIAN)}, with the wider "
            f"of the Wald CI and the Hartung-Knapp CI{references.format_numbers(HARTUNG)}."
        )
        if results["pooled"]["p_adjusted"].gt(results["pooled"]["p_value"]).any():
            yield (
                "Their p-values were Bonferroni-corrected for all pairs. To rule a configuration "
                "out as the best, a one-sided test was corrected only for its competitors."
            )
            if results["pooled"]["adjusted_low"].notna().any():
                yield "The pooled CIs match that test."


def _describe_permutations(results: Results, dataset: str) -> Iterator[str]:
    protocol = results.manifest.protocol
    count = filter_rows(results["permutations"], dataset=dataset)["permutations"].max()
    groups = filter_rows(results["subjects"], dataset=dataset, included=True)["group"]
    blocks = ["site"] * results.has_sites(dataset)
    if protocol.scheme == "cross-dataset":
        blocks += ["set (training or test)"]
    elif protocol.scheme in ("kfold", "file") and protocol.folds < groups.nunique(dropna=False):
        blocks += ["test fold"]
    subject = "The first repeat of the whole" if protocol.repeats > 1 else "The whole"
    scope = f" within each {join_words(blocks)}" * bool(blocks)
    yield f"{subject} pipeline was rerun on {count:,.0f} permutations of the target{scope}."
    if groups.dropna().duplicated().any():
        yield "Groups exchanged their targets with groups of the same size."


def _describe_null_tests(results: Results, references: References) -> Iterator[str]:
    yield from _describe_by_dataset(results, "permutations", _describe_permutations)
    if not (tests := results["surrogates"]).empty:
        scope = ", in the first repeat" * (results.manifest.protocol.repeats > 1)
        yield references.cite(
            f"Dynamic methods were rerun on {tests['surrogates'].max():,.0f} phase-randomised "
            f"surrogates, which keep the static covariance{scope}",
            PRICHARD,
        )
    if any(results[name]["p_adjusted"].notna().any() for name in NULL_TESTS):
        yield references.cite(
            "All configurations shared these draws, and the one-sided p-values were corrected by "
            "the maximum standardised statistic",
            WESTFALL,
        )


def describe_descriptives(
    reports: Sequence[DatasetReport], references: References
) -> Iterator[str]:
    """Describe the analyses that contribute to no score."""
    results = reports[0].results
    if results["demographics"]["p_value"].notna().any():
        yield f"For the subjects’ characteristics, {DEMOGRAPHIC_TESTS_TEXT}, without correction."
        if not all(report.task.class_names for report in reports):
            yield "For a continuous target, these tests compared its tertiles."
    if any(report.conclusions.connections for report in reports):
        yield (
            "In each training set, the features that reached the predictor were attributed to "
            "connections or regions. These were weighted by how the features changed with the "
            "target, or by the predictor’s own importances where it had them, and summed over "
            "training sets."
        )
    edge_tests = {
        r.dataset.name: _describe_edge_tests(r, references) for r in reports if r.edge_tests
    }
    yield from merge_sentences(edge_tests)
    if not results["groups"].empty:
        yield references.cite(
            "Named features were compared between the groups by Welch’s t-test on the whole "
            "cohort, with and without correction for the false discovery rate",
            BENJAMINI,
        )


def _describe_edge_tests(report: DatasetReport, references: References) -> Iterator[str]:
    settings, is_multisite = report.results.manifest.study["edge_test"], len(report.sites) > 1
    covariates = report.adjustment_text
    edge = "edge" if report.dataset.is_raw else "Fisher-transformed Pearson correlation"
    yield references.cite(
        f"Separately from prediction, each {edge} was regressed on "
        f"the target in all subjects together{covariates}, and the two-sided p-values were "
        "corrected for the false discovery rate",
        BENJAMINI,
    )
    if report["edge_tests"]["n"].max() < report.dataset.n_people:
        yield "Subjects with a missing confound were excluded from this analysis."
    is_imputed = report.results.manifest.format > 2
    if is_imputed and any("dead regions" in name for name in report.dataset.quality_measures):
        scope = "site" if is_multisite else "cohort"
        yield f"In this analysis, a constant region’s edges were imputed with the {scope} mean."
    if report.has_groups:
        yield "Its standard errors accounted for the correlation among related scans."
    restrictions = " within sites" * is_multisite + " that kept groups together" * report.has_groups
    yield references.cite(
        "The network-based statistic compared the size of each connected component of edges with "
        f"p < {settings['threshold']:g} with the largest in each of {settings['permutations']:,} "
        f"permutations of the {'residualised ' * bool(covariates)}target{restrictions}",
        ZALESKY,
        WINKLER * bool(covariates),
    )
