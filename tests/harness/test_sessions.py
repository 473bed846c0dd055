"""The dataset key `session`, from the files to saved models."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fcbench
from fcbench import InputError, Model
from fcbench.cohorts.spec import DatasetSpec
from tests.harness.report.test_paper import format_methods
from tests.harness.scaffold.test_dataset import generate_keys

SERIES = np.random.default_rng(0).normal(size=(21, 2, 40, 8))
LABELS = np.arange(21) % 2
# Patients gain an edge between the sessions. The last subject has no second session.
SERIES[:, 1, :, 0] += LABELS[:, None] * SERIES[:, 1, :, 1]
CHANGE = {"session": {"change": [1, 2]}}
CV = {"folds": 2, "repeats": 1, "inner_folds": 2}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sessions")
    for row, session in list(np.ndindex(21, 2))[:-1]:
        np.save(directory / f"sub-{row + 10}_ses-{session + 1}.npy", SERIES[row, session])
    table = pd.DataFrame({"id": np.arange(21) + 10, "label": LABELS})
    table.to_csv(directory / "participants.csv", index=False)
    return {
        "series": str(directory / "sub-{id}_ses-{session}.npy"),
        "participants": str(directory / "participants.csv"),
        "positive": 1,
        "layout": "time-by-region",
    }


def get_values(cohort):
    return [[run.values for run in subject.runs] for subject in cohort.subjects]


@pytest.mark.parametrize("session", [2, "02", "ses-2"])
def test_session_selects_scans_and_excludes_others(load_dataset, dataset, session):
    cohort = load_dataset(**dataset, session=session)
    assert_array_equal(get_values(cohort), SERIES[:20, 1:])
    assert list(map(tuple, cohort.excluded)) == [("30", f"no scan of session {session}")]
    assert cohort.session_names == ("1", "2")
    assert_array_equal(get_values(cohort.select_session("1")), SERIES[:20, :1])


def test_change_follows_listed_order(load_dataset, dataset):
    forward, backward = (load_dataset(**dataset, session={"change": c}) for c in ([1, 2], [2, 1]))
    assert_array_equal(get_values(backward), SERIES[:20, ::-1])
    pooled = load_dataset(**dataset, where={"id": {"max": 29}})
    assert_array_equal(get_values(forward), get_values(pooled))
    assert len({cohort.digest for cohort in (forward, backward, pooled)}) == 3


def test_change_needs_usable_run_in_both_sessions(load_dataset, write_file, dataset_keys, series):
    for number, values in enumerate(series, 1):
        write_file(f"{number}/ses-pre/scan.npy", values)
        write_file(f"{number}/ses-post/scan.npy", values[::-1][: 4 if number == 1 else 30] ** 3)
    keys = dataset_keys | {"series": "{id}/*/scan.npy", "session": {"change": ["pre", "post"]}}
    assert load_dataset(**keys).excluded[0].kind == "too few valid frames in session post"


def test_session_selects_rows_of_long_table(load_dataset, dataset):
    rows = [(n + 10, f"ses-{s}", n % 2, n + 100 * s) for n in range(20) for s in (1, 2)]
    table = pd.DataFrame(rows, columns=["id", "session_id", "label", "age"])
    cohort = load_dataset(**dataset | {"participants": table}, confounds=["age"], session=2)
    assert_array_equal(cohort.confounds["age"], np.arange(20) + 200)
    assert len(load_dataset(**dataset | {"participants": table[::2]}, session=2)) == 20


@pytest.mark.parametrize("paths", [["visits.csv"], ["visits.csv", "sex.csv"]])
def test_session_selects_rows_of_files_with_named_id(load_dataset, dataset, write_file, paths):
    # The first subject's rows differ only in their session.
    rows = (f"{n + 10},{s},{n % 2},{n * s}\n" for n in range(20) for s in (1, 2))
    write_file("visits.csv", "subject,session,dx,score\n" + "".join(rows))
    write_file("sex.csv", "subject,sex\n" + "".join(f"{n + 10},F\n" for n in range(20)))
    keys = dataset | {"participants": paths, "id": "subject", "label": "dx", "session": 2}
    cohort = load_dataset(**keys, confounds=["score"])
    assert_array_equal(cohort.confounds["score"], 2 * np.arange(20))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"session": 3}, "no file is of session '3'. The files have 1, 2"),
        ({"session": {"change": [1, "01"]}}, "needs two sessions"),
        ({"session": {"change": [1]}}, "a baseline and a follow-up"),
        ({"session": [1, 2]}, "expected one session"),
        ({"session": 1, "series": list(SERIES[:, 0])}, "needs a file per scan"),
    ],
)
def test_session_rejects_invalid_values(load_dataset, dataset, keys, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(**dataset | keys)


def test_change_scores_equal_those_of_subtracted_matrices(evaluate_study, dataset):
    differences = [np.corrcoef(b.T) - np.corrcoef(a.T) for a, b in SERIES[:20]]
    raw = {"matrices": differences, "values": "raw", "labels": LABELS[:20], "positive": 1}
    expected = evaluate_study([{"method": "precomputed", "tune": {}}], raw, cv=CV)
    methods = [{"method": "pearson", "tune": {}}]
    actual = evaluate_study(methods, dataset | CHANGE, cv=CV, edge_test={"permutations": 9})
    assert_allclose(actual.predictions["score"], expected.predictions["score"], atol=1e-6)
    assert "the change from session 1 to session 2" in format_methods(actual)["Data"]
    z = np.arctanh([[np.corrcoef(scan.T)[0, 1] for scan in scans] for scans in SERIES[:20]])
    change = z[:, 1] - z[:, 0]
    p_value = stats.ttest_ind(change[1::2], change[::2]).pvalue
    assert actual["edge_tests"]["p_value"].iloc[0] == pytest.approx(p_value, rel=1e-3)


def test_change_rejects_predictor_of_series(write_file):
    source = "class Net:\n    takes = 'series'\n    fit = predict = print\n"
    model = Model.from_method(str(path := write_file("net.py", source)), plugins=[path])
    frame = pd.DataFrame({"baseline_series": list(SERIES[:, 0]), "series": list(SERIES[:, 1])})
    with pytest.raises(InputError, match="net takes a series, which the difference"):
        model.fit(frame, LABELS)


def test_model_of_change_reproduces_services_scores(evaluate_study, dataset):
    method = {"method": "tangent", "tune": {}}
    predictions = evaluate_study([method], dataset | CHANGE, cv=CV).predictions.query("fold == 0")
    is_test = np.isin(np.arange(20) + 10, predictions["id"].astype(int))
    frame = pd.DataFrame({"baseline_series": list(SERIES[:20, 0]), "series": list(SERIES[:20, 1])})
    model = Model.from_method(method).fit(frame[~is_test], LABELS[:20][~is_test])
    assert_allclose(model.decision_function(frame[is_test]), predictions["score"], atol=1e-5)
    with pytest.raises(InputError, match="the model takes the change between two sessions"):
        model.predict(list(SERIES[:, 1]))


@pytest.mark.parametrize(
    ("keys", "other_keys"), [(CHANGE, {"session": 2}), ({"session": 2}, CHANGE)]
)
def test_predict_defaults_to_session_of_model(dataset, keys, other_keys):
    def build_study(keys):
        methods = [{"method": "pearson", "tune": {}}]
        return {"datasets": [{"name": "clinic"} | dataset | keys], "methods": methods, "cv": CV}

    model = fcbench.fit(build_study(keys), "pearson")
    default, explicit = (fcbench.predict(model, build_study(k), quiet=True) for k in ({}, keys))
    assert len(default) == 20
    pd.testing.assert_frame_equal(default, explicit)
    with pytest.raises(InputError, match="change"):
        fcbench.predict(model, build_study(other_keys), quiet=True)


@pytest.mark.parametrize(
    ("responses", "expected"),
    [(["ses-2"], ("2",)), (["all"], ()), (["change", "ses-2"], ("2", "1"))],
)
def test_init_writes_session_and_matches_all_files(load_dataset, dataset, responses, expected):
    directory = DatasetSpec(name="clinic", **dataset).series.parent
    keys = generate_keys(directory, [*responses, "time-by-region"], "1")
    cohort = load_dataset(**keys | {k: directory / keys[k] for k in ("series", "participants")})
    assert (cohort.session, cohort.session_names) == (expected, ("1", "2"))
