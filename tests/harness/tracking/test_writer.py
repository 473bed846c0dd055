"""The writer in this process, on real SQLite stores, where any request can be interrupted."""

import itertools
import json
import shutil
import sqlite3
from contextlib import closing
from functools import cached_property

import numpy as np
import pandas as pd
import pytest

from fcbench.results.results import Results
from fcbench.statistics.samples import get_interval_columns
from fcbench.study.labels import format_label
from fcbench.tracking import mlflow_internals
from fcbench.tracking.links import TrackingLinks
from fcbench.tracking.messages import Destination
from fcbench.tracking.tracked_run import compute_digest
from tests.harness.statistics.factories import METRICS
from tests.harness.tracking.studies import (
    FOLD_COUNT,
    HOSTILE_NAME,
    build_results,
    change_split_keys,
    create_client,
    get_runs_by_name,
    list_view_runs,
    select_method,
    write_result_directory,
)

TANGENT = "tangent · cohort"
AUDIT = "study (audit: invalid estimates)"
_numbers = itertools.count()


class LocalStore:
    """A result directory and its store, which has a unique name since MLflow caches by name."""

    def __init__(self, directory, template):
        directory.mkdir(exist_ok=True)
        self.directory = directory
        self.database = directory / f"store{next(_numbers)}.db"
        shutil.copyfile(template, self.database)

    @cached_property
    def client(self):
        return create_client(self.database)

    def create_writer(self, name="study", experiment="study"):
        from fcbench.tracking.writer import TrackingWriter

        uri = f"sqlite:///{self.database}"
        return TrackingWriter(
            Destination(self.directory, name, uri, experiment, False), lambda: None
        )

    def log_study(self, results, **names):
        write_result_directory(results, self.directory)
        return self.create_writer(**names).finish_study(results)

    def query_rows(self, query):
        with closing(sqlite3.connect(self.database)) as database:
            return database.execute(query).fetchall()

    def read_contents(self):
        """Return the current runs' content, without the IDs and times, which are random."""
        current = (
            "SELECT run_uuid FROM tags JOIN runs USING (run_uuid) "
            "WHERE (key, value, lifecycle_stage) = ('current', 'true', 'active')"
        )
        named = f"JOIN runs USING (run_uuid) WHERE run_uuid IN ({current})"
        files = (
            self.directory.glob(f"mlartifacts/{run}/*/*") for (run,) in self.query_rows(current)
        )
        columns = {
            "metrics": "key, step, value",
            "latest_metrics": "key, step, value",
            "params": "key, value",
            "tags": "key, value",
        }
        return {
            table: sorted(self.query_rows(f"SELECT name, status, {names} FROM {table} {named}"))
            for table, names in columns.items()
        } | {
            "inputs": self.query_rows("SELECT count(*) FROM inputs"),
            "artifacts": sorted(path.name for path in itertools.chain(*files)),
        }


@pytest.fixture
def store(tmp_path, empty_store, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return LocalStore(tmp_path, empty_store)


def edit_table(results, table, **values):
    frame = results[table].copy()
    for column, value in values.items():
        frame.loc[frame["method"] == "tangent", column] = value
    return Results(results.manifest, {**results.tables, table: frame})


def mark_failed(results):
    return edit_table(results, "summary", status="failed", reason="out of memory", auc=float("nan"))


def test_run_contains_summary_and_fold_metrics(store):
    results = build_results({"tangent": {}, "graph": {"window": [30, 50]}})
    assert store.log_study(results).error_message is None

    logged = get_runs_by_name(store.client)
    run = logged[TANGENT]
    row = select_method(results, "tangent").summary.iloc[0]
    for name in ("n", *get_interval_columns(*METRICS), "seconds"):
        assert run.data.metrics[name] == row[name]
    for name in METRICS:
        history = store.client.get_metric_history(run.info.run_id, f"fold/{name}")
        folds = select_method(results, "tangent")["folds"][name]
        assert sorted((point.step, point.value) for point in history) == list(enumerate(folds))
    assert run.data.metrics["stage_seconds/features"] == 1.5
    assert run.data.params["chosen.C"] == "0.1"
    assert len(store.client.get_metric_history(run.info.run_id, "chosen/C")) == FOLD_COUNT
    assert [(item.dataset.name, item.dataset.digest) for item in run.inputs.dataset_inputs] == [
        ("cohort", "0")
    ]
    assert run.data.tags["version.scikit-learn"] == "1.9.1"
    assert logged["graph (window 30) · cohort"].data.params["window"] == "30"
    broken = logged["broken · cohort"]
    assert (broken.info.status, broken.data.tags["reason"]) == ("FAILED", "site")
    assert f"AUC {row['auc']:.3f}" in logged["Report · site"].data.tags["mlflow.note.content"]


@pytest.fixture(params=["SqliteClient", "ApiClient"])
def client_class(request, monkeypatch):
    from fcbench.tracking.api_client import ApiClient

    if request.param == "SqliteClient":
        return mlflow_internals.SqliteClient
    monkeypatch.setattr(mlflow_internals, "MIGRATION_COUNT", 0)  # As after an upgrade of MLflow.
    return ApiClient


def test_run_deleted_during_study_is_logged_again(store, client_class):
    results = build_results()
    write_result_directory(results, store.directory)
    writer = store.create_writer()
    writer.log_pending(select_method(results, "tangent"))
    deleted_id = get_runs_by_name(store.client)[TANGENT].info.run_id
    store.client.delete_run(deleted_id)
    assert deleted_id in writer.finish_study(results).error_message
    assert store.log_study(results).error_message is None
    assert get_runs_by_name(store.client)[TANGENT].info.run_id != deleted_id


def test_experiment_with_custom_artifact_location_receives_uploads(store):
    store.client.create_experiment("custom", (store.directory / "elsewhere").as_uri())
    assert store.log_study(build_results(), experiment="custom").error_message is None
    assert list(store.directory.glob("elsewhere/*/artifacts/folds.csv"))
    assert not (store.directory / "mlartifacts").exists()


def test_only_top_runs_of_sweep_get_plots(store, monkeypatch):
    monkeypatch.setattr("fcbench.tracking.runs.MAX_PLOTTED_RUNS_PER_SWEEP", 2)
    sweeps = {"tangent": {}, "graph": {"window": [30, 40, 50, 60]}}
    results = build_results(sweeps, tables=("summary", "predictions"))

    def list_plotted_runs():
        files = {path.parts[-3] for path in store.directory.glob("mlartifacts/*/artifacts/roc.svg")}
        tagged = get_runs_by_name(store.client, search="tags.plots = 'true'").values()
        assert files == {run.info.run_id for run in tagged}
        return {(run.data.tags["method"], run.data.tags["params"]) for run in tagged}

    store.create_writer().log_pending(
        select_method(results, "graph"), select_method(results, "tangent")
    )
    assert list_plotted_runs() == {("tangent", "{}")}
    store.log_study(results)
    best = select_method(results, "graph").summary.nlargest(2, "auc")["params"]
    assert list_plotted_runs() == {("tangent", "{}"), *(("graph", params) for params in best)}
    assert store.read_contents()["artifacts"].count("predictions.csv") == 5

    before = store.database.read_bytes()
    store.create_writer().log_pending(select_method(results, "graph"))
    store.log_study(results)
    assert store.database.read_bytes() == before


def test_criteria_are_logged_once_and_retracted_when_removed(store):
    results = build_results(tables=("summary", "reliability", "qc_fc"))
    without_criteria = build_results()

    def log_study(final_results):
        writer = store.create_writer()
        writer.log_pending(select_method(without_criteria, "tangent"))
        assert writer.finish_study(final_results).error_message is None
        views = str(store.client.get_experiment_by_name("study").tags)
        return get_runs_by_name(store.client)[TANGENT].data.metrics, "median_abs_qc_fc" in views

    write_result_directory(results, store.directory)
    metrics, is_in_view = log_study(results)
    assert is_in_view
    assert metrics["icc_low"] == results["reliability"]["icc_low"][0]
    assert metrics["median_abs_qc_fc"] == results["qc_fc"]["median_abs_qc_fc"][0]
    (artifact,) = store.directory.glob("mlartifacts/*/artifacts/scorecard.csv")
    assert pd.read_csv(artifact)["icc"].tolist() == pytest.approx([metrics["icc"]])
    before = store.database.read_bytes()
    log_study(results)
    assert store.database.read_bytes() == before
    metrics, is_in_view = log_study(without_criteria)
    assert np.isnan(metrics["icc"])
    assert not is_in_view


def test_undefined_metrics_are_omitted(store):
    results = edit_table(build_results(), "folds", auc=float("nan"))
    store.log_study(edit_table(results, "summary", ppv=float("nan")))
    metrics = get_runs_by_name(store.client)[TANGENT].data.metrics
    assert "fold/accuracy" in metrics
    assert not {"ppv", "fold/auc"} & metrics.keys()


def test_finished_study_logs_nothing_new(store):
    results = build_results(tables=("summary", "audit"))
    first = store.log_study(results)
    before = store.database.read_bytes()
    writer = store.create_writer()
    writer.log_pending(select_method(results, "tangent"))
    assert writer.finish_study(results) == first
    assert store.database.read_bytes() == before


@pytest.mark.parametrize("failed_before", [False, True])
def test_interrupted_write_is_completed_by_next_writer(
    store, empty_store, monkeypatch, failed_before, client_class
):
    class Interruption(BaseException):
        pass

    remaining_requests = float("inf")

    def count_requests(request):
        def call(*arguments, **options):
            nonlocal remaining_requests
            response = request(*arguments, **options)
            remaining_requests -= 1
            if remaining_requests == 0:
                raise Interruption
            return response

        return call

    if client_class is mlflow_internals.SqliteClient:
        names = ["create_run", "update_run"]
    else:  # It sends an update as several requests.
        names = ["create_run", "log_inputs", "log_batch", "delete_tag", "set_terminated"]
        client_class = type(store.client)
    for name in [*names, "create_experiment", "set_experiment_tag", "delete_run", "log_artifacts"]:
        monkeypatch.setattr(client_class, name, count_requests(getattr(client_class, name)))
    results = select_method(build_results(), "tangent")
    store.log_study(results)
    initial = LocalStore(store.directory / "initial", empty_store)
    if failed_before:
        initial.log_study(mark_failed(results))
    for request_count in itertools.count(1):
        directory = shutil.copytree(initial.directory, store.directory / str(request_count))
        other = LocalStore(directory, initial.database)
        remaining_requests = request_count
        try:
            other.log_study(results)
        except Interruption:
            assert other.log_study(results).error_message is None
            assert other.read_contents() == store.read_contents()
        else:
            break
    assert request_count > 6


def test_empty_duplicate_run_is_deleted(store):
    store.log_study(build_results())
    run = get_runs_by_name(store.client)[TANGENT]
    tags = {key: run.data.tags[key] for key in ("fcbench.identity", "fcbench.study")}
    store.client.create_run(run.info.experiment_id, tags=tags, run_name=TANGENT)
    store.log_study(build_results())
    assert get_runs_by_name(store.client)[TANGENT].info.run_id == run.info.run_id


def test_later_failure_keeps_stored_result(store):
    store.log_study(build_results())
    store.log_study(mark_failed(build_results()))
    assert get_runs_by_name(store.client)[TANGENT].info.status == "FINISHED"


def test_changed_metric_replaces_earlier_value(store):
    store.log_study(edit_table(build_results(), "summary", seconds=9.0))
    store.log_study(edit_table(build_results(), "summary", seconds=2.0))
    run = get_runs_by_name(store.client)[TANGENT]
    assert run.data.metrics["seconds"] == 2
    assert len(store.client.get_metric_history(run.info.run_id, "auc")) == 1
    assert len(store.client.get_metric_history(run.info.run_id, "fold/auc")) == FOLD_COUNT


def test_removed_runs_leave_ranking_and_can_return(store):
    all_results = build_results({"tangent": {}, "pearson": {}, "graph": {}})
    names = [f"{method} · cohort" for method in all_results.summary["method"]]
    store.log_study(all_results)
    assert list_view_runs(store.client) == names
    store.log_study(select_method(all_results, "tangent"))
    assert list_view_runs(store.client) == [TANGENT]
    store.log_study(all_results)
    assert list_view_runs(store.client) == names
    assert len(get_runs_by_name(store.client, search="tags.kind = 'configuration'")) == 4


def test_changed_key_creates_new_run(store):
    results = select_method(build_results(), "tangent")
    store.log_study(results)
    results.manifest.configurations[0].key = "other data"
    store.log_study(results)
    assert list_view_runs(store.client) == [TANGENT]
    assert get_runs_by_name(store.client, search="tags.kind = 'configuration'").keys() == {
        *(TANGENT, f"Superseded 1: {TANGENT}")
    }


def test_outdated_runs_are_superseded_before_first_new_run(store):
    results = build_results({"tangent": {}, "pearson": {}}, tables=("summary", "audit"))
    store.log_study(results)
    writer, remaining = store.create_writer(), select_method(results, "tangent")
    writer.start_study(remaining.manifest)
    assert list_view_runs(store.client) == [TANGENT]
    assert list_view_runs(store.client, AUDIT, "Audit") == [
        f"{protocol}: {TANGENT}"
        for protocol in ("honest", "INVALID, leaky", "INVALID, leaky-shuffled")
    ]
    assert "Superseded 1: Report · site" in get_runs_by_name(store.client)

    writer = store.create_writer()
    writer.start_study(change_split_keys(results).manifest)
    assert list_view_runs(store.client) == ["Unfinished: 0 of 3 configurations"]
    assert list_view_runs(store.client, AUDIT, "Audit") == ["Unfinished"]
    writer.log_pending(select_method(change_split_keys(results), "pearson"))
    assert list_view_runs(store.client) == ["Unfinished: 1 of 3 configurations", "pearson · cohort"]
    assert list_view_runs(store.client, title="Top runs") == ["Unfinished: 1 of 3 configurations"]
    assert {"Superseded 1: pearson · cohort", f"Superseded 2: {TANGENT}"} < get_runs_by_name(
        store.client
    ).keys()

    store.log_study(results)
    assert not store.client.search_runs(["1", "2"], "tags.kind = 'progress'")


def test_ranking_matches_summary_order_with_ties_and_datasets(store):
    results = build_results({"graph": {"window": [1, 2, 3]}}, datasets=("a", "b"))
    summary = results.summary.sort_values("dataset", kind="stable", ignore_index=True)
    summary["auc"] = [0.7, 0.7 + 1e-8, 0.7, np.nan, 0.9, 0.9, 0.1, np.nan]
    results = Results(results.manifest, {"summary": summary})
    names = [
        f"{format_label(row.method, json.loads(row.params))} · {row.dataset}"
        for row in summary.itertuples()
    ]
    writer = store.create_writer()
    writer.start_study(results.manifest)
    for row in (2, 4, 6):
        writer.log_pending(Results(results.manifest, {"summary": summary.iloc[[row]]}))
    assert list_view_runs(store.client)[1:] == [names[2], names[4], names[6]]
    store.log_study(results)
    assert list_view_runs(store.client) == names
    assert list_view_runs(store.client, title="Top runs") == [*names[:2], *names[4:6]]


def test_changed_report_gets_new_run_and_keeps_earlier_files(store):
    def read_artifacts(run):
        directory = store.directory / "mlartifacts" / run.info.run_id / "artifacts"
        return {path.name: path.read_bytes() for path in directory.iterdir()}

    store.log_study(select_method(build_results(tables=("summary", "permutations")), "tangent"))
    first = get_runs_by_name(store.client)["Report · site"]
    (store.directory / "mlartifacts" / first.info.run_id / "artifacts/mine.txt").write_text("notes")
    before = read_artifacts(first)
    results = select_method(build_results(), "tangent")
    for workers in (1, 2):
        results.manifest.study["workers"] = workers
        store.log_study(results)
    reports = get_runs_by_name(store.client, search="tags.kind = 'study'")
    assert reports.keys() == {"Report · site", "Superseded 1: Report · site"}
    assert read_artifacts(reports["Superseded 1: Report · site"]) == before
    assert before.keys() - read_artifacts(reports["Report · site"]).keys() == {
        "permutations.csv",
        "mine.txt",
    }


def test_user_edits_survive_superseding_and_restoring(store):
    results = select_method(build_results(), "tangent")
    store.log_study(results)
    run_id = get_runs_by_name(store.client)[TANGENT].info.run_id
    writer = store.create_writer()
    writer.log_pending()
    user_tags = {"mlflow.runName": "figure 2", "mlflow.runColor": "#123456"}
    user_tags |= {"mlflow.note.content": "Ask Ann", "paper": "yes"}
    for tag in user_tags.items():
        store.client.set_tag(run_id, *tag)
    writer.start_study(change_split_keys(results).manifest)
    assert (
        store.client.get_run(run_id).data.tags.items() > (user_tags | {"current": "false"}).items()
    )
    store.log_study(results)
    assert (
        store.client.get_run(run_id).data.tags.items() > (user_tags | {"current": "true"}).items()
    )


def test_studies_in_one_experiment_are_independent(store):
    store.log_study(select_method(build_results(), "tangent"), name="a_b%")
    store.log_study(select_method(build_results(), "broken"), name="axb")
    current = get_runs_by_name(
        store.client, search="tags.kind = 'configuration' and tags.current = 'true'"
    )
    assert current.keys() == {f"{TANGENT} · a_b%", "broken · cohort · axb"}


def test_study_in_outside_store_is_identified_by_its_result_directory(store):
    results = select_method(build_results(tables=("summary", "subjects")), "tangent")

    def log_study(directory, results):
        store.directory = directory
        directory.mkdir(exist_ok=True)
        writer = store.create_writer()
        writer.start_study(results.manifest)
        writer.log_pending(results)
        return TrackingLinks.load(directory).pages["Ranked runs"].partition("&")[0]

    ann, bob, moved = (store.directory / name for name in ("ann", "bob", "moved"))
    ann_link = log_study(ann, results)
    assert log_study(bob, change_split_keys(results)) != ann_link
    current = "tags.kind = 'configuration' and tags.current = 'true'"
    assert len(get_runs_by_name(store.client, search=current)) == 2
    assert log_study(ann.rename(moved), results) == ann_link
    assert log_study(ann, results) == ann_link

    # The study that 0.2.0 logged has no origin, and only its name's digest.
    (bob / "mlflow.json").write_text(json.dumps({"database": str(store.database), "pages": {}}))
    for _ in range(2):
        assert log_study(bob, results).endswith(f"={compute_digest('study')}")


def test_sweep_view_has_every_cell_and_is_unlisted_with_its_sweep(store):
    results = build_results({"graph": {"frames": [60, 120, None], "step": [4]}, "tangent": {}})
    # As 0.2.0 logged them, the cells lack the sweep's parameters and tag.
    records = [r.model_copy(update={"swept": []}) for r in results.manifest.configurations]
    store.log_study(
        Results(results.manifest.model_copy(update={"configurations": records}), results.tables)
    )
    assert "Sweep of graph on cohort" in store.log_study(results).links
    names = list_view_runs(store.client, title="Sweep")
    assert names == [name for name in list_view_runs(store.client) if name.startswith("graph")]
    parameters = [run.data.params for run in map(get_runs_by_name(store.client).get, names)]
    assert {(p["swept.frames"], p["swept.frames_text"]) for p in parameters} == {
        *(("60", "=60"), ("120", "=120"), ("null", "=null"))
    }
    store.create_writer().start_study(change_split_keys(results).manifest)
    assert list_view_runs(store.client, title="Sweep") == ["Unfinished: 0 of 5 configurations"]
    store.log_study(select_method(results, "tangent"))
    assert "Sweep of" not in str(store.client.get_experiment_by_name("study").tags)


def test_special_characters_in_names_are_escaped(store):
    results = build_results(datasets=(HOSTILE_NAME,))
    for _ in range(2):
        assert (
            store.log_study(results, name=HOSTILE_NAME, experiment=HOSTILE_NAME).error_message
            is None
        )
    assert list_view_runs(store.client, HOSTILE_NAME) == [
        f"tangent · {HOSTILE_NAME}",
        f"broken · {HOSTILE_NAME}",
    ]
    logged = get_runs_by_name(store.client, HOSTILE_NAME)
    assert logged[f"tangent · {HOSTILE_NAME}"].data.tags["dataset"] == HOSTILE_NAME
    assert "<script>" not in logged["Report · site"].data.tags["mlflow.note.content"]


def test_audit_runs_use_separate_experiment(store):
    results = build_results(tables=("summary", "audit"))
    assert "Audit (invalid estimates)" in store.log_study(results).links
    audit = get_runs_by_name(store.client, AUDIT)
    leaky = audit[f"INVALID, leaky: {TANGENT}"].data
    assert leaky.tags["estimate"] == "invalid"
    assert leaky.metrics["audit_auc"] == results["audit"].set_index("protocol")["auc"]["leaky"]
    assert audit[f"honest: {TANGENT}"].data.tags["estimate"] == "valid"
    assert len(audit) == 3
    assert get_runs_by_name(store.client).keys() == {TANGENT, "broken · cohort", "Report · site"}
    assert "audit.csv" not in store.read_contents()["artifacts"]


def test_deleted_experiment_is_reported_with_hint(store):
    store.client.delete_experiment(store.client.get_experiment_by_name("study").experiment_id)
    message = store.log_study(build_results()).error_message
    assert "restore it" in message
    assert "will log the missing runs" not in message


def test_damaged_store_is_reported_and_unchanged(store):
    store.database.write_text("not a database, but someone's file")
    assert "not a database" in store.log_study(build_results()).error_message
    assert store.database.read_text() == "not a database, but someone's file"
