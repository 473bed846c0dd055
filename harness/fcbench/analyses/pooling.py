"""Pooling of paired differences over the datasets that have one metric and no common subjects."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fcbench.analyses.performance import NamedTable, list_test_rows
from fcbench.cohorts.cohort import Cohort
from fcbench.cohorts.participants.ids import compute_group_codes
from fcbench.cohorts.screening.rescans import find_repeated_scans
from fcbench.evaluation.evaluation import Evaluation
from fcbench.results.methods_by_datasets import group_outcomes, match_configurations
from fcbench.results.results import Results
from fcbench.statistics.comparisons import pool_comparisons
from fcbench.statistics.ranking import Ranking
from fcbench_services.domain.arrays import IntArray
from fcbench_services.domain.people import Person

# One false pair must not remove a dataset from pooling, and a smaller overlap barely affects it.
MIN_SIMILAR_FRACTION = 0.05


def build_pooled_tables(
    results: Results, rankings: Sequence[Ranking], evaluations: Mapping[str, Evaluation]
) -> Iterator[NamedTable]:
    """Yield the tables `overlaps`, `pooled` and `pooled_datasets` of each ranking metric.

    The outcomes of one dataset are not independent, so only the first of each metric takes part.
    """
    matched_keys = match_configurations(results.manifest)
    imaging_keys = {matched_keys[key] for key in results.imaging_keys}
    by_metric: dict[str, dict[str, Ranking]] = defaultdict(dict)
    later_outcomes = {name for names in group_outcomes(results.manifest) for name in names[1:]}
    for ranking in rankings:
        if ranking.dataset not in later_outcomes:
            matched = replace(ranking, keys=[matched_keys[key] for key in ranking.keys])
            by_metric[ranking.task.ranking_metric][ranking.dataset] = matched
    primary, margin = results.primary, results.manifest.protocol.equivalence_margin
    for metric_rankings in by_metric.values():
        if len(metric_rankings) > 1 and max(map(len, metric_rankings.values())) > 1:
            overlaps = _find_overlaps([evaluations[name] for name in metric_rankings])
            excluded = set(overlaps["dataset"])
            independent = [r for name, r in metric_rankings.items() if name not in excluded]
            pooled, by_dataset = pool_comparisons(independent, imaging_keys, primary, margin)
            tables = {"overlaps": overlaps, "pooled": pooled, "pooled_datasets": by_dataset}
            yield from ((name, table) for name, table in tables.items() if len(table))


def _find_overlaps(evaluations: Sequence[Evaluation]) -> pd.DataFrame:
    """Return a row for each dataset that pooling excludes. The larger of two is retained.

    Two datasets overlap if one tests a subject whose group the other tests or trains on.
    """
    cohorts = [evaluation.cohort for evaluation in evaluations]
    keys = [
        [(cohort.name, group), *(identity if evaluations[0].cv.shared_ids else ())]
        for cohort in cohorts
        for group, identity in zip(cohort.groups, cohort.identities, strict=True)
    ]
    group_keys = [subject_keys[:1] for subject_keys in keys]
    pairs = list(_find_shared_scans(cohorts, compute_group_codes(group_keys)))
    starts = np.cumsum([len(cohort) for cohort in cohorts])[:-1]
    codes = np.split(compute_group_codes(keys, pairs), starts)
    by_scan = np.split(compute_group_codes(group_keys, pairs), starts)
    test_indices = list(map(list_test_rows, evaluations))

    def count_shared(one: int, other: int) -> int:
        sides = ((one, other), (other, one))
        return int(max(np.isin(codes[a][test_indices[a]], codes[b]).sum() for a, b in sides))

    retained: list[int] = []
    rows = []
    for index in sorted(range(len(cohorts)), key=lambda index: -len(test_indices[index])):
        other = next((other for other in retained if count_shared(index, other)), None)
        if other is None:
            retained.append(index)
        else:
            names = cohorts[index].name, cohorts[other].name
            is_id_match_only = not np.isin(by_scan[index], by_scan[other]).any()
            rows.append((*names, count_shared(index, other), is_id_match_only))
    return pd.DataFrame(rows, columns=["dataset", "shares_with", "people", "by_id_alone"])


def _find_shared_scans(cohorts: Sequence[Cohort], groups: IntArray) -> Iterator[tuple[int, int]]:
    """Yield the pairs of rows, counted through all cohorts, that are duplicates or rescans."""
    comparable: dict[Hashable, list[tuple[int, Person, tuple[str, str]]]] = defaultdict(list)
    start = 0
    for cohort in cohorts:
        for scans in cohort.atlases.values():
            comparable[scans.kind, len(scans.regions.names)] += (
                (start + row, subject, (cohort.name, cohort.sites[row]))
                for row, subject in enumerate(scans.subjects)
            )
        start += len(cohort)
    sizes = {cohort.name: len(cohort) for cohort in cohorts}
    for entries in comparable.values():
        rows, subjects, batches = zip(*entries, strict=True)
        if len({dataset for dataset, _ in batches}) < 2:
            continue
        pairs = find_repeated_scans(subjects, batches, groups[list(rows)])
        datasets = [(batches[pair.first][0], batches[pair.second][0]) for pair in pairs]
        counts = Counter(datasets)
        for pair, names in zip(pairs, datasets, strict=True):
            min_count = MIN_SIMILAR_FRACTION * min(sizes[name] for name in names)
            if pair.evidence == "identical" or counts[names] > min_count:
                yield rows[pair.first], rows[pair.second]
