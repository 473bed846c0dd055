"""The edgewise test, compared with bctpy, SciPy and ordinary least squares."""

import itertools
from dataclasses import replace

import bct
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from fcbench.analyses import associations
from fcbench.cohorts.cohort import Regions, ScanSet
from fcbench.evaluation.fold_results import FoldStore
from fcbench.statistics import descriptive
from fcbench.study.settings import EdgeTestSettings
from fcbench.tasks.multiclass import MulticlassTask
from fcbench.tasks.regression import RegressionTask
from fcbench_services.domain.people import Kind, Person
from tests.harness.statistics.factories import make_cohort

SUBJECT_COUNT = 48
REGION_COUNT = 10
EDGE_REGIONS = np.triu_indices(REGION_COUNT, 1)
LABELS = np.arange(SUBJECT_COUNT) % 2
SITES = np.arange(SUBJECT_COUNT) // 16
CHAIN = [0, 1, 9, 17]
"""Edges among the first four regions."""


def draw_noise(seed=0, subject_count=SUBJECT_COUNT):
    return np.random.default_rng(seed).normal(0.3, 0.2, (subject_count, len(EDGE_REGIONS[0])))


def build_matrices(z):
    full = np.zeros((len(z), REGION_COUNT, REGION_COUNT))
    full[:, *EDGE_REGIONS] = z
    return full + full.mT


def make_edge_cohort(z, target=LABELS, sites=None, groups=None, **fields):
    subjects = [
        Person.of(np.tanh(values) + np.eye(REGION_COUNT), Kind.MATRIX)
        for values in build_matrices(z)
    ]
    scans = {"": ScanSet(subjects, Regions(tuple("abcdefghij")))}
    return replace(make_cohort(target, sites, groups), scans=scans, **fields)


def run_edge_test(cohort, store=None, **settings):
    settings = EdgeTestSettings(**{"permutations": 199} | settings)
    return associations.build_edge_test_table(
        cohort, "", settings, 0, store or FoldStore(":memory:"), associations.EdgeCache(None)
    )


@pytest.fixture
def injected_edges():
    z = draw_noise()
    z[:, CHAIN] += np.outer(LABELS, [0.3, -0.3, 0.3, 0.3])
    z[:, -1] -= 0.3 * LABELS
    return z


def test_edge_test_matches_student_t_and_fdr(injected_edges):
    table, patients, controls = (
        run_edge_test(make_edge_cohort(injected_edges)),
        injected_edges[1::2],
        injected_edges[::2],
    )
    expected = stats.ttest_ind(patients, controls)
    assert_allclose(table["effect"], patients.mean(0) - controls.mean(0), atol=1e-6)
    assert_allclose(table["statistic"], expected.statistic, atol=1e-4)
    assert_allclose(table["p_fdr"], stats.false_discovery_control(expected.pvalue), rtol=1e-4)
    assert table.loc[1, ["region_a", "region_b", "name_a", "name_b"]].tolist() == [1, 3, "a", "c"]


class ReplayedRandomState(np.random.RandomState):
    """Gives bctpy the same permutations as fcbench."""

    def __init__(self, permutations):
        self.orders = iter(permutations)

    def permutation(self, _):
        return next(self.orders)


def test_nbs_components_and_null_match_bctpy(injected_edges, monkeypatch):
    monkeypatch.setattr(descriptive, "MAX_BLOCK_SIZE", 1000)
    z, labels = injected_edges[np.argsort(LABELS)], np.sort(LABELS)
    permutations = associations.permute_targets(
        make_edge_cohort(z, np.arange(SUBJECT_COUNT)), [], 60, 0
    )
    x, y = (build_matrices(z[labels == label]).transpose(1, 2, 0) for label in (0, 1))
    threshold = stats.t.isf(0.03 / 2, SUBJECT_COUNT - 2)
    _, adjacency, null = bct.nbs_bct(
        x, y, threshold, k=60, seed=ReplayedRandomState(permutations.argsort(axis=1))
    )

    table = run_edge_test(make_edge_cohort(z, labels), threshold=0.03, permutations=60)
    actual, expected = (
        table["component"].fillna(0).to_numpy(int),
        adjacency[EDGE_REGIONS].astype(int),
    )
    assert_array_equal(pd.factorize(actual)[0], pd.factorize(expected)[0])
    assert_array_equal(actual > 0, expected > 0)
    assert actual.max() > 1
    assert actual[CHAIN].tolist() == [1] * 4
    sizes = np.bincount(expected)[expected[expected > 0]]
    # bctpy does not count the observed labels as a permutation.
    assert_allclose(table["p_nbs"].dropna(), (1 + (null[:, None] >= sizes).sum(axis=0)) / 61)
    assert len(set(null)) > 3


def fit_least_squares(z, *columns):
    design = np.column_stack(columns).astype(float)
    coefficients = np.linalg.lstsq(design, z)[0]
    return (
        coefficients,
        ((z - design @ coefficients) ** 2).sum(axis=0),
        SUBJECT_COUNT - design.shape[1],
    )


AGE = np.random.default_rng(1).uniform(20, 60, SUBJECT_COUNT) + 10 * LABELS
SCORE = AGE + np.random.default_rng(2).normal(0, 9, SUBJECT_COUNT)
THREE_CLASSES = np.arange(SUBJECT_COUNT) % 3


@pytest.mark.parametrize(
    ("target", "task", "columns"),
    [
        (LABELS, {}, LABELS),
        (SCORE, {"task": RegressionTask()}, stats.zscore(SCORE)),
        (
            THREE_CLASSES,
            {"task": MulticlassTask(("a", "b", "c"))},
            THREE_CLASSES[:, None] == [1, 2],
        ),
    ],
    ids=["two classes", "regression", "three classes"],
)
def test_edge_test_adjusts_for_confounds_and_sites(target, task, columns):
    z = draw_noise() + 0.01 * AGE[:, None] + 0.1 * SITES[:, None]
    table = run_edge_test(
        make_edge_cohort(z, target, SITES, confounds=pd.DataFrame({"age": AGE}), **task)
    )
    nuisance = AGE, SITES[:, None] == [0, 1, 2]
    coefficients, errors, residual_df = fit_least_squares(z, columns, *nuisance)
    _, reduced_errors, reduced_df = fit_least_squares(z, *nuisance)
    f = (reduced_errors - errors) / (reduced_df - residual_df) / (errors / residual_df)
    assert_allclose(
        table["p_value"], stats.f.sf(f, reduced_df - residual_df, residual_df), rtol=1e-3
    )
    assert_allclose(table["effect"], coefficients[0] if columns.ndim == 1 else np.nan, atol=1e-6)


def test_edge_test_accounts_for_repeated_and_paired_scans():
    z = draw_noise(subject_count=SUBJECT_COUNT // 2)
    twice = run_edge_test(
        make_edge_cohort(
            z.repeat(2, 0), LABELS[:24].repeat(2), groups=np.arange(SUBJECT_COUNT) // 2
        )
    )
    assert_allclose(twice["p_value"], stats.ttest_ind(z[1::2], z[::2]).pvalue, rtol=0.2)
    z = 3 * z.repeat(2, 0) + draw_noise(1)
    paired = run_edge_test(make_edge_cohort(z, groups=np.arange(SUBJECT_COUNT) // 2))
    assert_allclose(paired["statistic"], stats.ttest_rel(z[1::2], z[::2]).statistic, atol=1e-3)


def test_nbs_controls_false_positives_with_families_sites_and_confound():
    families, p_values = np.arange(SUBJECT_COUNT) // 3, []
    for seed in range(30):
        random = np.random.default_rng(seed)
        sites = families // 8
        labels = random.permuted([[1] * 6 + [0] * 2, [1] * 2 + [0] * 6], axis=1).ravel()[families]
        age = random.normal(labels)
        z = (
            draw_noise(seed, 16)[families]
            + 0.2 * draw_noise(seed + 99)
            + 0.2 * (sites + age)[:, None]
        )
        null_cohort = make_edge_cohort(
            z, labels, sites, families, confounds=pd.DataFrame({"age": age})
        )
        p_values.append(run_edge_test(null_cohort, threshold=0.05, permutations=39)["p_nbs"].min())
    assert np.mean(np.less_equal(p_values, 0.05)) <= 0.1
    assert 0.35 < np.nanmean(p_values) < 0.75


def test_edge_test_skips_missing_confounds_and_constant_edges(injected_edges):
    injected_edges[:, 5] = 0
    ages = pd.DataFrame({"age": np.where(np.arange(SUBJECT_COUNT) < 4, np.nan, AGE)})
    table = run_edge_test(make_edge_cohort(injected_edges, confounds=ages))
    complete_table = run_edge_test(
        make_edge_cohort(injected_edges[4:], LABELS[4:], confounds=ages[4:])
    )
    pd.testing.assert_frame_equal(table, complete_table)
    assert set(table["n"]) == {SUBJECT_COUNT - 4}
    assert np.flatnonzero(table["p_fdr"].isna()).tolist() == [5]


def test_edges_of_constant_region_take_site_mean():
    z = draw_noise() + 0.3 * SITES[:, None]
    is_missing = np.outer(
        (SITES == 2) & (LABELS == 1) & (np.arange(SUBJECT_COUNT) < 44), EDGE_REGIONS[0] == 0
    )
    imputed = np.where(is_missing, np.ma.array(z, mask=is_missing)[SITES == 2].mean(axis=0), z)
    actual = run_edge_test(make_edge_cohort(np.where(is_missing, 0, z), sites=SITES))
    coefficients, _, _ = fit_least_squares(imputed, LABELS, SITES[:, None] == [0, 1, 2])
    assert_allclose(actual["effect"], coefficients[0], atol=1e-6)


def test_edge_test_is_empty_if_site_determines_label(injected_edges):
    assert run_edge_test(make_edge_cohort(injected_edges, sites=LABELS)).empty


def test_edge_test_is_cached_until_input_changes(injected_edges, monkeypatch):
    store, calls, compute = FoldStore(":memory:"), itertools.count(), associations._run_edge_tests
    monkeypatch.setattr(associations, "_run_edge_tests", lambda *a: (next(calls), compute(*a))[1])
    first = run_edge_test(make_edge_cohort(injected_edges), store)
    pd.testing.assert_frame_equal(run_edge_test(make_edge_cohort(injected_edges), store), first)
    run_edge_test(make_edge_cohort(injected_edges), store, threshold=0.01)
    run_edge_test(make_edge_cohort(injected_edges, groups=np.arange(SUBJECT_COUNT) // 2), store)
    assert next(calls) == 3


def test_edge_test_key_keeps_released_form():
    settings_key = associations.EdgeTest(**EdgeTestSettings().model_dump())
    assert repr(settings_key) == "EdgeTest(permutations=1000, threshold=0.001)"


def test_edge_test_covers_each_atlas(evaluate_study):
    series = np.random.default_rng(0).standard_normal((24, 40, 6))
    atlases = {"fine": {"series": list(series)}, "coarse": {"series": list(series[:, ::-1, :4])}}
    dataset = {"atlases": atlases, "labels": LABELS[:24], "layout": "time-by-region"}
    method = {"method": "pearson", "set": {"atlas": "fine", "C": 1}}
    table = evaluate_study([method], dataset, edge_test={"permutations": 9})["edge_tests"]
    for atlas, size in {"fine": 6, "coarse": 4}.items():
        z = np.arctanh([np.corrcoef(values.T)[np.triu_indices(size, 1)] for values in series])
        expected = stats.ttest_ind(z[1::2], z[::2]).statistic
        assert_allclose(table.loc[table["atlas"] == atlas, "statistic"], expected, atol=1e-4)
