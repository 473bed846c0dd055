"""These tests fail if the installed MLflow changes an undocumented part that fcbench uses.

After a failure, adapt `mlflow_internals.py` and run `tests/system/test_mlflow_pages.py`, which
checks the pages in a browser. `test_database.py` and `test_tracker.py` cover the private migration
function and the server.
"""

import json
import math
import re
import shutil
import sqlite3
import string
import subprocess
import sys
from contextlib import closing
from importlib.resources import files
from itertools import chain
from pathlib import Path

import pytest

from fcbench.tracking import mlflow_internals
from fcbench.tracking.client import NAME_TAG, MetricPoint, ModelEvaluation, RunUpdate, TrackedModel
from fcbench.tracking.database import prepare_sqlite
from tests.harness.tracking.schema import create_migrated_store, dump_schema

REPOSITORY = Path(__file__).parents[3]
PACKAGE_DIRECTORY = Path(mlflow_internals.__file__).parent


@pytest.fixture(scope="module")
def ui_source():
    scripts = (files("mlflow") / "server/js/build/static/js").iterdir()
    return b"".join(file.read_bytes() for file in scripts if file.name.endswith(".js")).decode()


def test_tested_schema_is_installed_schema():
    # After a failure, update both constants and regenerate `schema.sql` as its header describes.
    # The next tests then check `SqliteClient` on the new schema.
    migrations = mlflow_internals.load_migrations()
    assert migrations.get_heads() == [mlflow_internals.SCHEMA_REVISION]
    assert len(list(migrations.walk_revisions())) == mlflow_internals.MIGRATION_COUNT
    assert mlflow_internals.is_tested_schema_installed()


def test_schema_script_matches_migrations(tmp_path, monkeypatch):
    def list_clauses(file):
        # Alembic orders a table's constraints by their hashes.
        statements = dump_schema(file)
        return sorted(sorted(line.strip(", ") for line in text.split("\n")) for text in statements)

    monkeypatch.chdir(tmp_path)
    create_migrated_store(tmp_path / "migrated.db")
    prepare_sqlite(tmp_path / "scripted.db")
    assert list_clauses(tmp_path / "scripted.db") == list_clauses(tmp_path / "migrated.db")
    monkeypatch.setattr(mlflow_internals, "MIGRATION_COUNT", 0)  # As after an upgrade of MLflow.
    assert prepare_sqlite(tmp_path / "upgraded.db") is None
    assert list_clauses(tmp_path / "upgraded.db") == list_clauses(tmp_path / "migrated.db")


def send_every_request(client):
    """Send each request, with its edge cases, and return the state that `client` reads back."""
    client.create_experiment("a_b% 'q' 自闭症", {"kind": "first"})
    experiment_id = client.find_experiment("a_b% 'q' 自闭症").id
    client.set_experiment_tag(experiment_id, "kind", "second")
    long = {"long": "é" * 9000}
    run_ids = [
        client.create_run(experiment_id, start_time, {NAME_TAG: "run", "study": study, **long}).id
        for start_time, study in enumerate(["a", "a", "a", "b"])
    ]
    first_batch = [MetricPoint("fold/auc", step / 7, 5, step) for step in range(1100, -1, -1)]
    first_batch += [MetricPoint(key, 0.5, 5) for key in ("later", "earlier", "tied", "retracted")]
    second_batch = [
        *(MetricPoint("later", 0.25, 6), MetricPoint("earlier", 0.75, 4)),
        *(MetricPoint("tied", 0.75, 5), MetricPoint("tied", 0.25, 5)),
        *(MetricPoint("retracted", math.nan, 6), MetricPoint("infinite", -math.inf, 6)),
        *first_batch[:2],
    ]
    for metrics in (first_batch, second_batch):
        client.update_run(run_ids[0], RunUpdate(metrics=metrics, params={"C": "1", **long}))
    for run_id, digest in zip([run_ids[0], *run_ids], "xxxyy", strict=True):
        client.update_run(run_id, RunUpdate(dataset=("cohort", digest, "{}")))
    client.update_run(run_ids[0], RunUpdate(tags={NAME_TAG: "renamed", "reason": "none", **long}))
    client.update_run(run_ids[0], RunUpdate(deleted_tags=["reason"], termination=("FAILED", 9)))
    client.delete_run(run_ids[1])
    model = TrackedModel("a_b 自闭症", {"C": "1"}, {"key": "a"}, {"plugins/a.py": b""})
    evaluations = [
        ModelEvaluation(run_id, ("cohort", "x"), [MetricPoint("later", 0.5, 5)])
        for run_id in run_ids[::2]
    ]
    model_id = client.log_model(experiment_id, model, evaluations)
    assert [client.find_model(experiment_id, "key", value) for value in "ab"] == [model_id, None]
    runs = list(map(vars, client.search_runs(experiment_id, "study", "a")))
    experiments = [client.find_experiment(name) for name in ("a_b% 'q' 自闭症", "missing")]
    return json.dumps(
        [experiments, runs, client.get_tags(run_ids[0])], sort_keys=True, default=list
    )


def test_sqlite_client_matches_public_api(empty_store, tmp_path, monkeypatch):
    from fcbench.tracking.api_client import ApiClient

    monkeypatch.chdir(tmp_path)
    direct, public = (shutil.copyfile(empty_store, tmp_path / n) for n in ("d.db", "public.db"))
    responses = [
        send_every_request(mlflow_internals.SqliteClient(direct, 1)),
        send_every_request(ApiClient(f"sqlite:///{public}", tmp_path / "upload")),
    ]
    direct_response, public_response = (re.sub(r"\w{32}|\d{13}", "", text) for text in responses)
    assert direct_response == public_response
    assert dump_rows(direct) == dump_rows(public)
    [direct_model], [public_model] = map(mlflow_internals.read_models, (direct, public))
    assert direct_model == public_model
    assert direct_model.files == {"plugins/a.py": b""}


def test_model_name_pattern_matches_what_mlflow_rejects():
    from mlflow.exceptions import MlflowException
    from mlflow.utils.validation import _validate_logged_model_name

    _validate_logged_model_name(mlflow_internals.MODEL_NAME_PATTERN.sub("_", string.printable))
    with pytest.raises(MlflowException):
        _validate_logged_model_name(string.printable)


def dump_rows(file):
    """Return every row of the store, with each random ID replaced by what it identifies."""
    with closing(sqlite3.connect(file)) as database:
        labels = dict(
            database.execute(
                "SELECT run_uuid, 'run ' || start_time FROM runs "
                "UNION SELECT dataset_uuid, name || digest FROM datasets "
                "UNION SELECT input_uuid, 'input ' || start_time FROM inputs "
                "JOIN runs ON run_uuid = destination_id"
            )
        )
        # A run's times are small, so only the wall-clock times have 13 digits.
        pattern = re.compile(r"\b(?:[0-9a-f]{32}|(?<=,)\d{13})\b")
        lines = database.iterdump()
        return sorted(pattern.sub(lambda match: labels.get(match[0], ""), line) for line in lines)


@pytest.mark.system
def test_default_store_is_written_without_importing_mlflow(tmp_path):
    script = (
        "import pathlib, sys; from tests.harness.tracking.studies import *;"
        "directory = pathlib.Path(sys.argv[1]);"
        "write_result_directory(results := build_results(), directory);"
        "status = log_in_process(results, directory, f'sqlite:///{directory}/mlflow.db');"
        "print(status.error_message, {'mlflow', 'sqlalchemy', 'alembic'} & sys.modules.keys())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=REPOSITORY)
    assert output == b"None set()\n"


def encode_view(run_count):
    return json.loads(
        mlflow_internals.encode_saved_view(
            name="name",
            creation_time=0,
            run_filter="",
            run_count=run_count,
            sort_tag="order",
            columns={},
            chart_metrics=["auc"],
            parallel_params=["window"],
        )
    )


def test_ui_contains_saved_view_keys(ui_source):
    view = encode_view(1)
    state = json.loads(view["state"])
    sections, charts = state["compareRunSections"], state["compareRunCharts"]
    keys = [*chain(view, state, *sections, *charts), state["runsHiddenMode"]]
    assert [key for key in keys if key not in ui_source] == []


def test_saved_view_states_that_charts_have_only_first_page():
    assert "first" not in encode_view(100)["state"]
    assert encode_view(101)["state"].count("first 100 of 101 runs") == 2


def test_ui_contains_routes_tags_and_storage_keys(ui_source):
    pages = [
        mlflow_internals.format_view_page("1", "2", show_charts=True),
        mlflow_internals.format_compare_runs_page("1", ["2"]),
        mlflow_internals.format_model_page("1"),
    ]
    script = (PACKAGE_DIRECTORY / "navigation.js").read_text(encoding="utf-8")
    storage_keys = re.findall(r'localStorage\["(.+)_v1"\]', script)
    assert storage_keys
    names = [
        *re.findall(r"[A-Za-z][\w-]+", " ".join(pages)),
        *storage_keys,
        *mlflow_internals.EXPERIMENT_TAGS,
        *mlflow_internals.EXPERIMENT_TAGS.values(),
        mlflow_internals.COLOUR_TAG,
        mlflow_internals.SAVED_VIEW_TAG_PREFIX,
        *("search-datasets", "dataset_summaries", "ExperimentPage", "searchFacetsState"),
        "/experiments/:experimentId/models/:loggedModelId",
    ]
    assert [name for name in names if name not in ui_source] == []


def test_other_modules_import_only_public_mlflow_modules():
    sources = [
        path.read_text(encoding="utf-8")
        for path in PACKAGE_DIRECTORY.glob("*.py")
        if path.stem != "mlflow_internals"
    ]
    modules = re.findall(r"(?:from|import) (mlflow(?:\.[\w.]+)?)\s", "".join(sources))
    assert set(modules) == {"mlflow"}
