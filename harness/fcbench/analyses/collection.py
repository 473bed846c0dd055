"""Collection of the configurations' tables into `Results`, with the tables that compare them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

import numpy as np
import pandas as pd

from fcbench.analyses.added_value import compute_partial_correlations
from fcbench.analyses.performance import NamedTable, ResultTables, concat_by_name
from fcbench.analyses.pooling import build_pooled_tables
from fcbench.cohorts.cohort import Cohort
from fcbench.evaluation.evaluation import Evaluation
from fcbench.results.columns import NULL_TESTS, get_table_columns
from fcbench.results.manifest import Manifest
from fcbench.results.outcomes import reconcile_outcomes
from fcbench.results.published import build_published_table
from fcbench.results.results import Results, filter_rows
from fcbench.results.verdict import add_verdicts
from fcbench.statistics.comparisons import compare_configurations, insert_primary_comparison
from fcbench.statistics.descriptive import adjust_fdr
from fcbench.statistics.influences import build_influence_table
from fcbench.statistics.ranking import Ranking
from fcbench.statistics.samples import Sample, build_site_table, read_samples
from fcbench.statistics.selection import (
    build_chance_table,
    build_sweep_table,
    find_best_set,
    plan_sample_sizes,
    run_max_statistic_test,
)


def collect_results(
    manifest: Manifest,
    parts: Sequence[ResultTables],
    subjects: pd.DataFrame,
    regions: pd.DataFrame,
    evaluations: Sequence[Evaluation],
) -> Results:
    tables = concat_by_name(item for part in parts for item in part.items())
    summary = concat_tables(
        rows.sort_values(task.ranking_metric, ascending=False, kind="stable")
        for dataset, task in manifest.tasks.items()
        if len(rows := filter_rows(tables["summary"], dataset=dataset))
    )
    tables |= {"summary": summary, "subjects": subjects, "regions": regions}
    if "groups" in tables:
        p_values = tables["groups"].groupby(["dataset", "method"])["p_value"]
        tables["groups"]["p_fdr"] = p_values.transform(adjust_fdr)
    if "predictions" in tables:
        by_dataset = {evaluation.cohort.name: evaluation for evaluation in evaluations}
        tables |= _build_comparison_tables(Results(manifest, tables), by_dataset)
        metric_tables = Results(manifest, tables).tables_by_metric
        tables["ranks"] = concat_tables(table.to_ranks() for table in metric_tables)
    if manifest.study.get("published"):
        tables["published"] = build_published_table(Results(manifest, tables))
    tasks = manifest.tasks.values()
    tables = {name: t.reindex(columns=get_table_columns(name, tasks)) for name, t in tables.items()}
    return add_verdicts(reconcile_outcomes(Results(manifest, tables)))


def concat_tables(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True)


def _build_comparison_tables(
    results: Results, evaluations: Mapping[str, Evaluation]
) -> ResultTables:
    """Build the tables in which a configuration's row depends on the other configurations."""
    manifest, protocol = results.manifest, results.manifest.protocol
    samples = list(read_samples(results.predictions, results["subjects"], manifest.tasks))
    sweep_by_key = {c.row_key: c.sweep for c in manifest.configurations if c.swept}
    tables = {
        "sites": build_site_table(samples, protocol),
        "comparisons": compare_configurations(samples, protocol),
        "sweeps": build_sweep_table(samples, sweep_by_key, protocol),
        "added_value": results["added_value"][:0],
        **{n: _adjust_null_tests(results, n) for n in NULL_TESTS if len(results[n])},
    }
    parts: list[NamedTable] = []
    rankings, margin = [], protocol.equivalence_margin
    for dataset, group in groupby(samples, lambda sample: sample.key.dataset):
        dataset_samples = list(group)
        ranking = Ranking.from_samples(dataset_samples, protocol, manifest.count_outcomes(dataset))
        if not ranking:
            continue
        rankings.append(ranking)
        parts.append(("influences", build_influence_table(ranking, dataset_samples[0])))
        if primary := results.primary and ranking.compute_method_contrast(*results.primary):
            comparisons = tables["comparisons"]
            tables["comparisons"] = insert_primary_comparison(comparisons, ranking, primary, margin)
        if imaging := ranking.select_keys(results.imaging_keys):
            best_set = find_best_set(imaging)
            parts += [
                ("chance", build_chance_table(imaging, tables.get("permutations"))),
                ("best_set", best_set),
                ("planning", plan_sample_sizes(imaging, best_set, primary, margin)),
            ]
            if dataset in set(results["added_value"]["dataset"]):
                cohort = evaluations[dataset].cohort
                table = _build_added_value_table(results, imaging, dataset_samples, cohort)
                parts.append(("added_value", table))
        # The confounds always get a t-test, since permuting within sites preserves the site effect.
        if confounds := ranking.select_keys(set(ranking.keys) - results.imaging_keys):
            parts.append(("chance", build_chance_table(confounds)))
    return tables | concat_by_name([*parts, *build_pooled_tables(results, rankings, evaluations)])


def _adjust_null_tests(results: Results, name: str) -> pd.DataFrame:
    """Correct for all configurations and outcomes, separately for imaging and the confounds.

    Outcomes with the same subjects have the same draws, so their maximum keeps their correlation.
    Other outcomes' draws are independent, which makes the maximum conservative.
    """
    tests = results[name]
    adjusted = np.empty(len(tests))
    families = tests["dataset"].map(
        {d.name: d.outcome_of or d.name for d in results.manifest.datasets}
    )
    for _, rows in tests.groupby([families, "metric", name, results.uses_imaging(tests)]):
        nulls = np.array(rows["null"].tolist())
        adjusted[rows.index] = run_max_statistic_test(rows["observed"].to_numpy(), nulls)
    return tests.assign(p_adjusted=adjusted)


def _build_added_value_table(
    results: Results, imaging: Ranking, samples: Sequence[Sample], cohort: Cohort
) -> pd.DataFrame:
    """Add the tests, which are corrected for all of `imaging`, to each configuration's gain."""
    rows = pd.Index(cohort.ids).get_indexer(samples[0].subjects.index)
    samples = [sample for sample in samples if sample.key in results.imaging_keys]
    tests = compute_partial_correlations(
        samples, cohort.nonimaging_features[rows], results.manifest.protocol, imaging.outcome_count
    )
    return imaging.build_table().merge(tests, how="left").merge(results["added_value"], how="left")
