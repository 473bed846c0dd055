"""Reliability and QC-FC in a study, through the services."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from nilearn.connectome import ConnectivityMeasure
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.spatial.distance import pdist

import fcbench
from fcbench import InputError
from fcbench.analyses.cost import estimate_cost
from fcbench.analyses.criteria import CriteriaRunner, group_by_features
from fcbench.analyses.runner import AnalysisRunner
from fcbench.cohorts.repeats import split_halves
from fcbench_services.domain.people import Person, Run
from tests.reference.criteria import (
    compute_mean_icc,
    compute_partial_correlations,
    count_identified,
)

CV = {"folds": 2, "repeats": 1, "inner_folds": 2}
PEARSON = {"method": "pearson", "tune": {}}
SUBJECT_COUNT, REGION_COUNT, FRAME_COUNT = 16, 6, 61
RELIABILITY = ["icc", "identification_accuracy"]
QC_FC = ["median_abs_qc_fc", "significant_fraction", "distance_dependence"]
PLUGINS = """
import numpy as np

class Lagged:
    directed = True
    bands = ("one", "two")

    def estimate_connectivity(self, series, tr):
        return np.array([series[:-lag].T @ series[lag:] / len(series) for lag in (1, 2)])

class NeedsLongScans:
    def estimate_connectivity(self, series, tr):
        if len(series) < 40:
            raise ValueError("too few frames")
        return np.corrcoef(series.T)

class Triangle:
    def fit(self, X, y):
        return self

    def transform(self, X):
        return X[:, *np.triu_indices(X.shape[1], 1)]

class Components:
    def fit(self, X, y):
        self.axes_ = np.linalg.svd(X.reshape(len(X), -1))[2][:4]
        return self

    def transform(self, X):
        return X.reshape(len(X), -1) @ self.axes_.T

class Strengths:
    def fit(self, X, y):
        return self

    def transform(self, X):
        return X.sum(axis=1)

class Supervised:
    def fit(self, X, y):
        self.mean_ = X[y == 1].mean(axis=0)
        return self

    def transform(self, X):
        return (X - self.mean_).reshape(len(X), -1)
"""

rng = np.random.default_rng(0)
MIXING = np.eye(REGION_COUNT) + rng.normal(0, 0.12, (SUBJECT_COUNT, REGION_COUNT, REGION_COUNT))
SERIES = rng.standard_normal((3, SUBJECT_COUNT, FRAME_COUNT, REGION_COUNT)) @ MIXING
"""Sessions × subjects × frames × regions."""
COORDINATES = rng.uniform(-50, 50, (REGION_COUNT, 3))
TABLE = pd.DataFrame(
    {
        "id": range(SUBJECT_COUNT),
        "dx": np.arange(SUBJECT_COUNT) % 2,
        "fd": rng.gamma(2, 0.1, SUBJECT_COUNT),
        "age": rng.uniform(20, 60, SUBJECT_COUNT),
        "site": np.repeat(["a", "b"], SUBJECT_COUNT // 2),
    }
)


def compute_edges(scans):
    return np.array([np.corrcoef(scan.T)[np.triu_indices(scan.shape[1], 1)] for scan in scans])


def compute_reliability(first, second):
    return compute_mean_icc(first, second), np.mean(count_identified(first, second)) / len(first)


@pytest.fixture
def write_dataset(write_file):
    def write(series=SERIES, table=TABLE, omitted=(), **keys):
        for session, row in np.ndindex(series.shape[:2]):
            if (session + 1, row) not in omitted:
                path = write_file(f"sub-{row}_ses-{session + 1}.npy", series[session, row])
        regions = pd.DataFrame(COORDINATES, columns=list("xyz")).assign(name=list("abcdef"))
        return {
            "series": str(path.with_name("sub-{id}_ses-{session}.npy")),
            "participants": str(write_file("table.csv", table.to_csv(index=False))),
            "atlas": str(write_file("atlas.csv", regions.to_csv(index=False))),
            "label": "dx",
            "positive": 1,
            "session": 1,
            "layout": "time-by-region",
            **keys,
        }

    return write


@pytest.fixture
def compute_criteria(open_study_session):
    """Return a function that gives a study's tables of criteria, without cross-validating it."""

    def compute_tables(methods, dataset, **keys):
        with (
            open_study_session(methods, dataset, cv=CV, **keys) as session,
            session.open_evaluator(":memory:") as evaluator,
        ):
            main = session.plans[0].evaluation
            groups = group_by_features({c: c.spec for c in main.configurations}, session.stages)
            tables = defaultdict(list)
            runner = CriteriaRunner(session, evaluator)
            for _, parts in runner.build_tables({main: groups}):
                for name, row in parts.items():
                    tables[name].append(row)
        return {name: pd.concat(rows, ignore_index=True) for name, rows in tables.items()}

    return compute_tables


def test_split_halves_divides_valid_frames_equally():
    frames = np.arange(12.0)[:, None]
    subject = Person((Run(frames, frames[:, 0] >= 4),))
    first, second = (half.runs[0] for half in split_halves(subject, 10))
    assert first.values[first.valid].ravel().tolist() == [4, 5, 6]
    assert second.values[second.valid].ravel().tolist() == [7, 8, 9]


def test_reliability_between_sessions_equals_definition(compute_criteria, write_dataset):
    """Subject 0 has one session, 1 lacks the second, 3 is a relative, and 4 a constant region."""
    series = SERIES.copy()
    series[1, 4, :, 0] = 0
    dataset = write_dataset(
        series,
        TABLE.assign(family=[0, 1, 2, 2, *range(4, SUBJECT_COUNT)]),
        omitted=[(2, 0), (3, 0), (2, 1)],
        group="family",
        max_dead_regions=0.2,
    )
    [row] = compute_criteria([PEARSON], dataset, reliability="sessions")["reliability"].iloc
    rows = [1, 2, *range(4, SUBJECT_COUNT)]
    with np.errstate(invalid="ignore"):
        second = compute_edges([series[2, 1], *series[1, rows[1:]]])
    assert_allclose(
        row[RELIABILITY].tolist(), compute_reliability(compute_edges(series[0, rows]), second)
    )
    assert row[["n", "n_features", "level", "reason"]].tolist() == [14, 15, "edges", ""]
    assert row["icc_low"] < row["icc"] < row["icc_high"]


def test_reliability_fits_tangent_space_on_both_sessions(compute_criteria, write_dataset):
    settings = {"between": "sessions", "sessions": ["ses-02", 3]}
    methods = [{"method": "tangent", "tune": {}}]
    results = compute_criteria(methods, write_dataset(), reliability=settings)
    scans = np.concatenate(SERIES[1:])
    scans = (scans - scans.mean(axis=1, keepdims=True)) / scans.std(axis=1, keepdims=True)
    measure = ConnectivityMeasure(kind="tangent", vectorize=True, discard_diagonal=True)
    expected = compute_reliability(*np.split(measure.fit_transform(list(scans)), 2))
    assert_allclose(results["reliability"].loc[0, RELIABILITY].tolist(), expected, 1e-3)


def test_reliability_between_halves_follows_each_method(compute_criteria, write_dataset):
    window = {"tune": {}, "set": {"window": 10, "step": 5}}
    methods = [
        PEARSON | {"sweep": {"frames": [40, 61]}},
        {"method": "central-moments", **window},
        {"method": "brain-states", **window},
        {"name": "long", "method": "central-moments", "tune": {}, "set": {"window": 40}},
        {"method": "high-order-graph", **window},
        {"method": "confounds-only", "tune": {}},
    ]
    results = compute_criteria(methods, write_dataset(confounds=["age"]), reliability="halves")
    table = results["reliability"]
    for row, length in enumerate([40, 61]):
        halves = np.split(SERIES[0, :, :length], [length // 2], axis=1)
        expected = compute_reliability(*map(compute_edges, halves))
        assert_allclose(table.loc[row, RELIABILITY].tolist(), expected)
    deviations = (
        np.std([compute_edges(SERIES[0, :, t : t + 10]) for t in range(start, start + 21, 5)], 0)
        for start in (0, 30)
    )
    assert_allclose(table.loc[2, RELIABILITY].tolist(), compute_reliability(*deviations), 1e-5)
    assert table["level"][2:4].tolist() == ["edges", "features"]
    assert table["n"][2:4].tolist() == [16, 8]  # The states are fitted on the other subjects.
    assert table["icc"].notna().tolist() == [True] * 4 + [False] * 3
    assert table["reason"][4:].tolist() == [
        "the compared scans are too short for its `window` or `frames`",
        "its features are fitted to the target",
        "it reads no scan",
    ]


def test_qc_fc_adjusts_for_other_confounds_and_site(compute_criteria, write_dataset):
    table = TABLE.assign(
        fd=TABLE["fd"].mask(TABLE["id"] == 0), age=TABLE["age"].mask(TABLE["id"] == 1)
    )
    dataset = write_dataset(table=table, motion="fd", confounds=["age", "fd"], site="site")
    results = compute_criteria([PEARSON], dataset)
    covariates = np.column_stack([table["age"], table["site"] == "a"])[2:]
    r, p = compute_partial_correlations(compute_edges(SERIES[0, 2:]), table["fd"][2:], covariates)
    expected = np.median(abs(r)), np.mean(p < 0.05), np.corrcoef(r, pdist(COORDINATES))[0, 1]
    assert_allclose(results["qc_fc"].loc[0, [*QC_FC, "n"]].tolist(), [*expected, 14])
    assert "reliability" not in results


def test_criteria_depend_on_no_target(compute_criteria, write_dataset):
    first, second = (
        compute_criteria(["recommended"], write_dataset(table=t, motion="fd"), reliability="halves")
        for t in (TABLE, TABLE.assign(dx=TABLE["id"] // 8))
    )
    for name in ("reliability", "qc_fc"):
        assert first[name]["n"].tolist() == [SUBJECT_COUNT]
        assert_frame_equal(first[name], second[name])


def test_motion_changes_only_keys_of_methods_that_read_it(open_study_session, write_dataset):
    def compute_keys(table):
        dataset = write_dataset(table=table, motion="fd")
        with open_study_session([PEARSON, "confounds-only"], dataset, cv=CV) as session:
            evaluation = session.plans[0].evaluation
            return [evaluation.compute_result_keys(c) for c in evaluation.configurations]

    before, after = map(compute_keys, (TABLE, TABLE.assign(fd=TABLE["fd"] ** 2)))
    assert before[0] == after[0]
    assert set(before[1]).isdisjoint(after[1])


def test_criteria_are_computed_once_and_stored(open_study_session, write_dataset, tmp_path):
    def count_work(table, is_resumed=True):
        methods = [PEARSON | {"sweep": {"classifier": ["logistic", "ridge"]}}, "cpm"]
        dataset, jobs = write_dataset(table=table, motion="fd"), []
        with (
            open_study_session(methods, dataset, cv=CV, reliability="halves") as session,
            session.open_evaluator(tmp_path / "store.sqlite") as evaluator,
        ):
            analyses = AnalysisRunner(session, evaluator)
            analyses.cross_validate(lambda results: None)
            assert evaluator.computed_count == (0 if is_resumed else 6)
            submit = session.executor.submit
            session.executor.submit = lambda job: jobs.append(job) or submit(job)
            analyses.run_controls()
        estimates = (j.inputs[0][1] for j in jobs if j.function.__name__ == "estimate_connectivity")
        scan_count = sum(len(scans.subjects) for scans in estimates)
        return scan_count, sum(job.function.__name__ == "_compute_criteria" for job in jobs)

    assert count_work(TABLE, False) == (
        2 * SUBJECT_COUNT,
        2,
    )  # QC-FC reuses the cached connectivity.
    assert count_work(TABLE) == (0, 0)
    assert count_work(TABLE.assign(fd=TABLE["fd"] ** 2)) == (SUBJECT_COUNT, 1)


def test_estimate_cost_lists_criteria(open_study_session, write_dataset):
    with open_study_session([PEARSON], write_dataset(motion="fd"), reliability="halves") as session:
        seconds = {cost.analysis: cost.seconds for cost in estimate_cost(session).analyses}
    assert seconds["reliability"] > seconds["QC-FC"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"between": "runs"}, "'sessions' or 'halves'|sessions or halves"),
        ({"between": "halves", "sessions": [1, 2]}, "`sessions` needs `between: sessions`"),
        ({"between": "sessions", "sessions": [1, 4]}, "sessions 1 and 4.* are: 1, 2,? (and )?3"),
    ],
)
def test_reliability_rejects_invalid_settings(evaluate_study, write_dataset, settings, message):
    with pytest.raises(InputError, match=f"reliability.*({message})"):
        evaluate_study([PEARSON], write_dataset(), reliability=settings)


def test_reliability_rejects_data_without_two_scans(evaluate_study):
    with pytest.raises(InputError, match=r"Put \{session\} in .* `between: halves`"):
        evaluate_study([PEARSON], reliability="sessions")
    dataset = {
        "matrices": [np.corrcoef(scan.T) for scan in SERIES[0]],
        "labels": TABLE["dx"].tolist(),
    }
    with pytest.raises(InputError, match="`between: halves` needs time series"):
        evaluate_study([PEARSON], dataset, cv=CV, reliability="halves")


@pytest.mark.system
def test_criteria_cover_plugins_and_survive_their_failure(write_dataset, write_file, tmp_path):
    names = ["lagged", "needs-long-scans", "triangle", "supervised", "pearson"]
    names += ["components", "strengths"]
    study = {
        "datasets": [{"name": "clinic", **write_dataset(motion="fd")}],
        "plugins": [write_file("methods.py", PLUGINS)],
        "methods": [{"method": name, "tune": {}} for name in names],
        "reliability": {"between": "halves"},
        "cv": CV,
        "workers": 1,
    }
    results = fcbench.run(study, tmp_path / "out", quiet=True)
    assert set(results.summary["status"]) == {"ok"}
    reliability, qc_fc = (
        pd.read_csv(tmp_path / "out" / f"{name}.csv", index_col="method")
        for name in ("reliability", "qc_fc")
    )
    assert "too few frames" in reliability.loc["needs-long-scans", "reason"]
    assert reliability.loc["supervised", "reason"] == "its features are fitted to the target"
    assert_allclose(*reliability.loc[["triangle", "pearson"], RELIABILITY].to_numpy())
    assert_allclose(*qc_fc.loc[["needs-long-scans", "pearson"], QC_FC].to_numpy())
    assert qc_fc.loc[["components", "strengths", "triangle"], "n"].tolist() == [8, 16, 16]
    halves = np.split(SERIES[0], [FRAME_COUNT // 2], axis=1)
    matrices = np.array([[np.corrcoef(scan.T).ravel() for scan in half] for half in halves])
    axes = np.linalg.svd(np.concatenate(matrices[:, ::2]))[2][:4]
    expected = compute_mean_icc(*(matrices[:, 1::2] @ axes.T))
    assert reliability.loc["components", "icc"] == pytest.approx(expected)

    is_edge = ~np.eye(REGION_COUNT, dtype=bool)
    lagged = np.hstack(
        [(SERIES[0, :, :-lag].mT @ SERIES[0, :, lag:])[:, is_edge] for lag in (1, 2)]
    )
    r, _ = compute_partial_correlations(lagged, TABLE["fd"], np.empty((SUBJECT_COUNT, 0)))
    distances = np.tile(np.linalg.norm(COORDINATES - COORDINATES[:, None], axis=2)[is_edge], 2)
    expected = np.median(abs(r)), np.corrcoef(r, distances)[0, 1], 60
    assert_allclose(qc_fc.loc["lagged", [*QC_FC[::2], "n_features"]].tolist(), expected, 1e-5)


@pytest.mark.system
def test_criteria_equal_reference_values(compute_criteria, real_data, write_file):
    directory = real_data / "psychosis"
    ids = sorted(path.name.split("_")[0] for path in directory.glob("*_ses-2.npy"))
    table = pd.DataFrame({"id": ids, "dx": np.arange(len(ids)) % 2})  # One has no outcome.
    dataset = {
        "series": str(directory / "sub-{id}_ses-{session}.npy"),
        "participants": str(write_file("table.csv", table.to_csv(index=False))),
        "layout": "time-by-region",
    } | {"label": "dx", "positive": 1, "session": 1}
    [row] = compute_criteria([PEARSON], dataset, reliability="sessions")["reliability"].iloc
    assert row["identification_accuracy"] == pytest.approx((30 + 27) / (2 * 37))
    assert row["icc"] == pytest.approx(0.167, abs=5e-4)

    directory = real_data / "ucla"
    dataset = {
        "series": str(directory / "roi_raw" / "sub-{id}_schaefer100_raw.npy"),
        "confounds_files": str(directory / "confounds" / "sub-{id}_task-rest_bold_confounds.tsv"),
        "participants": str(directory / "participants.tsv"),
        "layout": "time-by-region",
    } | {"label": "diagnosis", "positive": "SCHZ", "negative": "CONTROL", "denoise": "none"}
    [row] = compute_criteria([PEARSON], dataset)["qc_fc"].iloc
    assert (row["n"], row["median_abs_qc_fc"]) == (172, pytest.approx(0.105, abs=5e-4))
