"""All dependencies on undocumented parts of MLflow: its schema, its server and its web UI.

The other modules use only `MlflowClient` and documented tags. `test_mlflow_internals.py` fails if
the installed MLflow changes anything that is used here, in `schema.sql` or in `navigation.js`.

This module imports MLflow and Flask only inside functions, since both are slow to import and
MLflow reads its environment variables on import.
"""

# mypy: allow-untyped-calls

import json
import math
import os
import re
import sqlite3
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from importlib.resources import files
from importlib.util import find_spec
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote
from uuid import uuid4

from fcbench.tracking import links
from fcbench.tracking.client import (
    ARTIFACT_DIRECTORY,
    ARTIFACT_ROOT,
    DATASET_CONTEXT_TAG,
    DATASET_SOURCE,
    NAME_TAG,
    MetricPoint,
    ModelEvaluation,
    RunUpdate,
    StoredExperiment,
    StoredRun,
    TrackedModel,
    create_artifact_directory,
    get_time_ms,
)

if TYPE_CHECKING:
    from alembic.script import ScriptDirectory
    from flask import Flask
    from sqlalchemy import Engine

SCHEMA_REVISION, MIGRATION_COUNT = "a8f7c2d654e9", 72
"""The schema of `schema.sql`, on which `SqliteClient` is tested, and the migrations up to it."""
MAX_PARAM_LENGTH, MAX_TAG_LENGTH = 6000, 8000
"""MLflow truncates longer values."""
ROWS_PER_STATEMENT = 1000
MODEL_NAME_PATTERN = re.compile("[/:.%\"']")
"""The characters that MLflow rejects in a model's name."""
_READY_STATUS = 2
_COMPLETE_MODELS = (
    f"(SELECT * FROM logged_models WHERE (status, lifecycle_stage) = ({_READY_STATUS}, 'active'))"
)
_INPUTS = "inputs (input_uuid, source_type, source_id, destination_type, destination_id)"
_REPLACE_VALUE = "DO UPDATE SET value = excluded.value"
_REPLACE_EARLIER_POINT = (
    "DO UPDATE SET (step, timestamp, value, is_nan) = "
    "(excluded.step, excluded.timestamp, excluded.value, excluded.is_nan) "
    "WHERE (excluded.step, excluded.timestamp, excluded.value) > (step, timestamp, value)"
)

COLOUR_TAG = "mlflow.runColor"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
"""Without this kind, an experiment opens in the UI for language models."""
SAVED_VIEW_TAG_PREFIX = "mlflow.sharedViewState."
"""Only a saved view can select columns and charts. It is an experiment tag, unlisted if empty."""
RUNS_PER_PAGE = 100
"""The table and the charts have only this many runs, until the user loads more."""
_MIN_CHART_HEIGHT, _CHART_MARGIN, _BAR_HEIGHT = 360, 180, 22
_WORKFLOW_QUERY = "workflowType=machine_learning"
"""Without it, a page opens with the menus for language models."""


# The database schema.


def load_migrations() -> ScriptDirectory:
    """Load the Alembic migrations of the installed MLflow."""
    from alembic.script import ScriptDirectory

    return ScriptDirectory(str(files("mlflow.store.db_migrations")))


def upgrade_schema(engine: Engine) -> None:
    """Run all pending migrations on `engine`.

    The public `mlflow db upgrade` opens its own connection, which would have no progress handler.
    Without heartbeats, the driver would time out while a large store is migrated.
    """
    from mlflow.store.db.utils import _initialize_tables

    _initialize_tables(engine)


def is_tested_schema_installed() -> bool:
    """Check that MLflow's latest migration is `SCHEMA_REVISION`, without importing MLflow."""
    spec = find_spec("mlflow")
    if not (spec and spec.origin):
        return False
    directory = Path(spec.origin).parent / "store" / "db_migrations" / "versions"
    revisions = [path.name.partition("_")[0] for path in directory.glob("[!_]*.py")]
    return len(revisions) == MIGRATION_COUNT and SCHEMA_REVISION in revisions


def create_tested_schema(database: sqlite3.Connection) -> None:
    """Create what MLflow's migrations would in an empty `database`, in a hundredth of the time."""
    database.executescript(_read_resource("schema.sql"))
    with database:
        statement = "UPDATE experiments SET creation_time = :now, last_update_time = :now"
        database.execute(statement, {"now": get_time_ms()})


def has_tested_schema(database: sqlite3.Connection) -> bool:
    """Check that `database` has `SCHEMA_REVISION`, and that MLflow would not migrate it."""
    if not database.execute("PRAGMA table_info(alembic_version)").fetchall():
        return False
    revisions = database.execute("SELECT version_num FROM alembic_version").fetchall()
    return revisions == [(SCHEMA_REVISION,)] and is_tested_schema_installed()


def has_custom_artifact_location(database: sqlite3.Connection, experiment_name: str) -> bool:
    query = "SELECT 1 FROM experiments WHERE name = ? AND artifact_location != ?"
    return bool(database.execute(query, [experiment_name, ARTIFACT_ROOT]).fetchall())


def has_workspaces() -> bool:
    return os.environ.get("MLFLOW_ENABLE_WORKSPACES", "").lower() in ("1", "true")


def _read_resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


class SqliteClient:
    """Writes the same rows as `ApiClient`, without MLflow's import, its ORM and most commits."""

    def __init__(self, file: Path, timeout_seconds: float) -> None:
        self._file = file
        self._database = sqlite3.connect(
            file, timeout=timeout_seconds, isolation_level="IMMEDIATE", check_same_thread=False
        )
        weakref.finalize(self, self._database.close)
        self._execute("PRAGMA foreign_keys = ON")

    def find_experiment(self, name: str) -> StoredExperiment | None:
        for experiment_id, stage, creation_time, location in self._execute(
            "SELECT experiment_id || '', lifecycle_stage, creation_time, artifact_location "
            "FROM experiments WHERE workspace = 'default' AND name = ?",
            name,
        ):
            query = "SELECT key, value FROM experiment_tags WHERE experiment_id = ?"
            tags = dict(self._execute(query, experiment_id))
            return StoredExperiment(experiment_id, stage == "active", creation_time, location, tags)
        return None

    def create_experiment(self, name: str, tags: Mapping[str, str]) -> None:
        now = get_time_ms()
        with self._database:
            [(experiment_id,)] = self._execute(
                "INSERT INTO experiments (name, artifact_location, lifecycle_stage, creation_time, "
                "last_update_time) VALUES (?, ?, 'active', ?, ?) RETURNING experiment_id",
                *(name, ARTIFACT_ROOT, now, now),
            )
            rows = [(experiment_id, *tag) for tag in tags.items()]
            self._insert("experiment_tags (experiment_id, key, value)", rows)

    def set_experiment_tag(self, experiment_id: str, key: str, value: str) -> None:
        with self._modify("experiments", "experiment_id", experiment_id):
            rows = [(experiment_id, key, value)]
            self._insert("experiment_tags (experiment_id, key, value)", rows, _REPLACE_VALUE)

    def search_runs(self, experiment_id: str, key: str, value: str) -> list[StoredRun]:
        with self._database:
            self._execute("BEGIN")  # One lock for all queries.
            rows = self._execute(
                "SELECT run_uuid, start_time, artifact_uri, status, end_time "
                "FROM runs CROSS JOIN tags USING (run_uuid) "
                "WHERE (experiment_id, lifecycle_stage, key, value) = (?, 'active', ?, ?) "
                "ORDER BY start_time DESC, run_uuid",
                *(experiment_id, key, value),
            )
            return [self._read_run(*row) for row in rows]

    def _read_run(self, run_id: str, start: int, uri: str, status: str, end: int) -> StoredRun:
        params = self._execute("SELECT key, value FROM params WHERE run_uuid = ?", run_id)
        query = "SELECT key, value, is_nan FROM latest_metrics WHERE run_uuid = ?"
        points = self._execute(query, run_id)
        metrics = {key: math.nan if is_nan else value for key, value, is_nan in points}
        datasets = self._execute(
            "SELECT name, digest FROM inputs CROSS JOIN datasets ON dataset_uuid = source_id "
            "WHERE destination_type = 'RUN' AND destination_id = ?",
            run_id,
        )
        values = self.get_tags(run_id), dict(params), metrics, set(datasets)
        return StoredRun(run_id, start, uri, (status, end), *values)

    def create_run(self, experiment_id: str, start_time: int, tags: Mapping[str, str]) -> StoredRun:
        run_id = uuid4().hex
        uri = f"{ARTIFACT_ROOT}{run_id}/artifacts"
        with self._modify("experiments", "experiment_id", experiment_id):
            self._execute(
                "INSERT INTO runs (run_uuid, start_time, artifact_uri, experiment_id, source_type, "
                "source_name, entry_point_name, source_version, user_id, status, lifecycle_stage) "
                "VALUES (?, ?, ?, ?, 'UNKNOWN', '', '', '', 'unknown', 'RUNNING', 'active')",
                *(run_id, start_time, uri, experiment_id),
            )
            self._write_tags(run_id, tags)
        return StoredRun(run_id, start_time, uri, ("RUNNING", None), dict(tags))

    def delete_run(self, run_id: str) -> None:
        with self._modify("runs", "run_uuid", run_id):
            self._set_columns(run_id, lifecycle_stage="deleted", deleted_time=get_time_ms())

    def get_tags(self, run_id: str) -> dict[str, str]:
        return dict(self._execute("SELECT key, value FROM tags WHERE run_uuid = ?", run_id))

    def update_run(self, run_id: str, update: RunUpdate) -> None:
        with self._modify("runs", "run_uuid", run_id):
            if update.dataset:
                self._write_dataset(run_id, *update.dataset)
            rows = [(run_id, key, text[:MAX_PARAM_LENGTH]) for key, text in update.params.items()]
            self._insert("params (run_uuid, key, value)", rows)
            self._write_metrics(run_id, update.metrics)
            for key in update.deleted_tags:
                self._execute("DELETE FROM tags WHERE run_uuid = ? AND key = ?", run_id, key)
            self._write_tags(run_id, update.tags)
            if update.termination:
                status, end_time = update.termination
                self._set_columns(run_id, status=status, end_time=end_time)

    def log_artifacts(self, run: StoredRun, write: Callable[[Path], None]) -> None:
        write(create_artifact_directory(self._file, run.artifact_uri))

    def find_model(self, experiment_id: str, key: str, value: str) -> str | None:
        rows = self._execute(
            f"SELECT model_id FROM {_COMPLETE_MODELS} JOIN logged_model_tags USING "
            "(model_id, experiment_id) WHERE experiment_id = ? AND tag_key = ? AND tag_value = ?",
            *(experiment_id, key, value),
        )
        return rows[0][0] if rows else None

    def log_model(
        self, experiment_id: str, model: TrackedModel, evaluations: Sequence[ModelEvaluation]
    ) -> str:
        model_id, now = f"m-{uuid4().hex}", get_time_ms()
        uri, ids = f"{ARTIFACT_ROOT}models/{model_id}/artifacts", (model_id, experiment_id)
        model.write_files(create_artifact_directory(self._file, uri))
        source_run_id = evaluations[0].run_id if evaluations else None
        with self._modify("experiments", "experiment_id", experiment_id):
            self._insert(
                "logged_models (model_id, experiment_id, name, artifact_location, source_run_id, "
                "creation_timestamp_ms, last_updated_timestamp_ms, status, lifecycle_stage)",
                [(*ids, model.name, uri, source_run_id, now, now, _READY_STATUS, "active")],
            )
            for kind, values in (("param", model.params), ("tag", model.tags)):
                self._insert(
                    f"logged_model_{kind}s (model_id, experiment_id, {kind}_key, {kind}_value)",
                    [(*ids, *item) for item in values.items()],
                )
            for run_id, dataset, metrics in evaluations:
                self._write_metrics(run_id, metrics)
                self._insert(
                    "logged_model_metrics (model_id, experiment_id, run_id, dataset_name, "
                    "dataset_digest, metric_name, metric_value, metric_timestamp_ms, metric_step)",
                    [(*ids, run_id, *dataset, *point) for point in metrics],
                )
                self._insert(
                    _INPUTS, [(uuid4().hex, "RUN_OUTPUT", run_id, "MODEL_OUTPUT", model_id)]
                )
        return model_id

    def _write_tags(self, run_id: str, tags: Mapping[str, str]) -> None:
        rows = [(run_id, key, value[:MAX_TAG_LENGTH]) for key, value in tags.items()]
        self._insert("tags (run_uuid, key, value)", rows, _REPLACE_VALUE)
        if NAME_TAG in tags:
            self._set_columns(run_id, name=tags[NAME_TAG][:MAX_TAG_LENGTH])

    def _write_metrics(self, run_id: str, metrics: Sequence[MetricPoint]) -> None:
        points = [(run_id, m.key, m.step, m.timestamp, *_encode_number(m.value)) for m in metrics]
        # The latest point of a key has the greatest step, then timestamp, then value.
        latest_points = {point[1]: point for point in sorted(points)}
        columns = "(run_uuid, key, step, timestamp, value, is_nan)"
        self._insert(f"metrics {columns}", points)
        self._insert(f"latest_metrics {columns}", latest_points.values(), _REPLACE_EARLIER_POINT)

    def _write_dataset(self, run_id: str, name: str, digest: str, profile: str) -> None:
        [(experiment_id,)] = self._execute(
            "SELECT experiment_id FROM runs WHERE run_uuid = ?", run_id
        )
        self._insert(
            "datasets (experiment_id, name, digest, dataset_uuid, dataset_source_type, "
            "dataset_source, dataset_profile)",
            [(experiment_id, name, digest, uuid4().hex, *DATASET_SOURCE, profile)],
        )
        new_inputs = self._execute(
            f"INSERT INTO {_INPUTS} SELECT ?, 'DATASET', dataset_uuid, 'RUN', ? FROM datasets "
            "WHERE (experiment_id, name, digest) = (?, ?, ?) "
            "ON CONFLICT DO NOTHING RETURNING input_uuid",
            *(uuid4().hex, run_id, experiment_id, name, digest),
        )
        rows = [(input_id, *DATASET_CONTEXT_TAG) for (input_id,) in new_inputs]
        self._insert("input_tags (input_uuid, name, value)", rows)

    def _set_columns(self, run_id: str, **values: object) -> None:
        assignments = ", ".join(f"{column} = ?" for column in values)
        self._execute(f"UPDATE runs SET {assignments} WHERE run_uuid = ?", *values.values(), run_id)

    @contextmanager
    def _modify(self, table: str, id_column: str, row_id: str) -> Iterator[None]:
        """Commit the writes to a run or an experiment together, unless a user has deleted it."""
        query = f"SELECT lifecycle_stage FROM {table} WHERE {id_column} = ?"
        if self._execute(query, row_id) != [("active",)]:
            raise LookupError(f"the {table.removesuffix('s')} {row_id} was deleted")
        with self._database:
            yield

    def _insert(
        self, target: str, rows: Iterable[Sequence[object]], on_conflict: str = "DO NOTHING"
    ) -> None:
        # `executemany` releases the GIL at each row, and would then wait for a busy thread.
        for batch in batched(rows, ROWS_PER_STATEMENT, strict=False):
            values = ", ".join([f"({', '.join('?' * len(batch[0]))})"] * len(batch))
            statement = f"INSERT INTO {target} VALUES {values} ON CONFLICT {on_conflict}"
            self._execute(statement, *chain(*batch))

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        return self._database.execute(statement, parameters).fetchall()


def _encode_number(value: float) -> tuple[float, bool]:
    """Return the columns `value` and `is_nan`, which contain no NaN and no infinity."""
    if math.isfinite(value):
        return value, False
    return (0.0, True) if math.isnan(value) else (math.copysign(sys.float_info.max, value), False)


def _query_store(file: Path, statement: str, *parameters: object) -> list[Any]:
    """Read a store without changing it. One that is missing or damaged has no rows."""
    try:
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as database:
            return database.execute(statement, parameters).fetchall()
    except sqlite3.DatabaseError:
        return []


def list_model_experiments(file: Path) -> list[str]:
    """Return the IDs of the experiments that have a model, the latest model's first."""
    query = f"SELECT experiment_id FROM {_COMPLETE_MODELS} ORDER BY creation_timestamp_ms DESC"
    return list(dict.fromkeys(str(row[0]) for row in _query_store(file, query)))


def read_models(file: Path) -> Iterator[TrackedModel]:
    """Yield the models whose files are beside the store, oldest first."""
    query = (
        f"SELECT model_id, name, artifact_location FROM {_COMPLETE_MODELS} "
        "WHERE artifact_location = ? || 'models/' || model_id || '/artifacts' "
        "ORDER BY creation_timestamp_ms"
    )
    for model_id, name, uri in _query_store(file, query, ARTIFACT_ROOT):
        values = "SELECT {0}_key, {0}_value FROM logged_model_{0}s WHERE model_id = ?"
        params, tags = (
            dict(_query_store(file, values.format(kind), model_id)) for kind in ("param", "tag")
        )
        directory = file.parent / ARTIFACT_DIRECTORY / uri.removeprefix(ARTIFACT_ROOT)
        paths = filter(Path.is_file, directory.rglob("*"))
        contents = {str(path.relative_to(directory)): path.read_bytes() for path in paths}
        yield TrackedModel(name, params, tags, contents)


def contains_page(file: Path, page: str) -> bool:
    """Check that the store has each run, model and study's view that `page` names."""
    queries = {
        rf"(?:/runs/|{links.REPORT_PARAMETER}=|%22)([0-9a-f]{{8,32}})\b": (
            "SELECT 1 FROM runs WHERE run_uuid GLOB ? || '*'"
        ),
        r"/models/(m-[0-9a-f]{32})": "SELECT 1 FROM logged_models WHERE model_id = ?",
        r"viewStateShareKey=([0-9a-f]{16})\b": (
            f"SELECT 1 FROM experiment_tags WHERE key = '{SAVED_VIEW_TAG_PREFIX}' || ?"
        ),
    }
    page = page.partition("&searchFilter=")[0]
    return all(
        _query_store(file, query, name)
        for pattern, query in queries.items()
        for name in re.findall(pattern, page)
    )


# The web UI's pages, each as the URL fragment after `#`, and its saved views.


def format_view_page(experiment_id: str, view_id: str, *, show_charts: bool = False) -> str:
    page = f"/experiments/{experiment_id}/runs?viewStateShareKey={view_id}&{_WORKFLOW_QUERY}"
    return f"{page}&compareRunsMode=CHART" if show_charts else page


def format_artifact_page(experiment_id: str, run_id: str, path: str) -> str:
    return f"/experiments/{experiment_id}/runs/{run_id}/artifacts/{path}?{_WORKFLOW_QUERY}"


def format_model_page(experiment_id: str, model_id: str | None = None) -> str:
    """Return the page of a model, or of the experiment's list of models."""
    path = f"models/{model_id}" if model_id else "models"
    return f"/experiments/{experiment_id}/{path}?{_WORKFLOW_QUERY}"


def format_compare_runs_page(experiment_id: str, run_ids: Sequence[str]) -> str:
    runs, experiments = (
        quote(json.dumps(ids, separators=(",", ":")), safe=",")
        for ids in (run_ids, [experiment_id])
    )
    return f"/compare-runs?runs={runs}&experiments={experiments}&{_WORKFLOW_QUERY}"


def format_columns(kind: str, keys: Iterable[str], width: int = 100) -> dict[str, int]:
    """Map the column IDs of `keys`, which are of `metrics`, `params` or `tags`, to `width`."""
    return {f"{kind}.`{key}`": width for key in keys}


def encode_saved_view(
    *,
    name: str,
    creation_time: int,
    run_filter: str,
    run_count: int,
    sort_tag: str,
    columns: Mapping[str, int],
    chart_metrics: Sequence[str],
    parallel_params: Sequence[str] = (),
) -> str:
    """Return the tag value of a view that lists `run_count` filtered runs by descending `sort_tag`.

    `columns` come from `format_columns`. If there are `parallel_params`, a parallel-coordinates
    chart relates them to the first of `chart_metrics`, above the bar charts.
    """
    # MLflow appends the number of charts to a section's name.
    scope = f" of the first {RUNS_PER_PAGE} of {run_count:,} runs, until you load more"
    scope *= run_count > RUNS_PER_PAGE
    height = max(_MIN_CHART_HEIGHT, _CHART_MARGIN + _BAR_HEIGHT * min(run_count, RUNS_PER_PAGE))
    sections = [{"uuid": "bars", "name": f"Bar charts{scope}", "columns": 2, "cardHeight": height}]
    charts: list[dict[str, object]] = [
        {"uuid": metric, "type": "BAR", "metricKey": metric, "metricSectionId": "bars"}
        for metric in chart_metrics
    ]
    if parallel_params:
        sections.insert(0, {"uuid": "sweep", "name": f"Sweep chart{scope}", "columns": 1})
        axes = {"selectedParams": parallel_params, "selectedMetrics": chart_metrics[:1]}
        charts.append({"uuid": "parallel", "type": "PARALLEL", "metricSectionId": "sweep", **axes})
    widths = {"attributes.`Run Name`": 340, **columns, "duration": 100}
    state = {
        "searchFilter": run_filter,
        "orderByKey": f"tags.`{sort_tag}`",
        "orderByAsc": False,
        "selectedColumns": list(columns),
        "columnOrder": list(widths),
        "columnWidths": widths,
        # By default, the charts omit all but ten runs.
        "runsHiddenMode": "SHOW_ALL",
        # MLflow adds a chart for every other metric, below these.
        "isAccordionReordered": True,
        "compareRunSections": [section | {"display": True} for section in sections],
        "compareRunCharts": charts,
    }
    return json.dumps({"name": name, "createdAt": creation_time, "state": json.dumps(state)})


# The server.


def create_ui_app(store_uri: str, load_links: Callable[[], links.TrackingLinks]) -> Flask:
    """Create MLflow's tracking UI, with the artifacts that are in the working directory.

    The public `mlflow ui` cannot rewrite responses, and it starts a job runner, a gateway and an
    assistant, in subprocesses that can outlive it. `load_links` is called for each response, since
    the study may have been rerun after its links were printed.
    """
    from flask import Response, request
    from mlflow.server import app, constants, handlers, security

    report_pages = {load_links().pages.get(links.REPORT_LABEL)}

    def rewrite_response(response: Response) -> Response:
        if request.path == "/" and response.status_code in (200, 304):
            response.close()
            pages = load_links().pages
            report_pages.add(pages.get(links.REPORT_LABEL))
            html = Path(app.static_folder or "", "index.html").read_text(encoding="utf-8")
            html = html.replace("</head>", f"{_build_script(pages, [*report_pages])}</head>", 1)
            return Response(html, headers={"Cache-Control": "no-store"})
        if request.path.endswith("/search-datasets") and response.status_code == 200:
            # MLflow cannot delete a dataset, so its menu would list the superseded ones.
            content, superseded = response.get_json(), load_links().superseded_datasets
            datasets = content.get("dataset_summaries", [])
            current = [
                item for item in datasets if (item["name"], item["digest"]) not in superseded
            ]
            response.set_data(json.dumps(content | {"dataset_summaries": current}))
        return response

    artifact_uri = Path(ARTIFACT_DIRECTORY).resolve().as_uri()
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store_uri
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = ARTIFACT_ROOT
    os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = "true"
    os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = artifact_uri
    handlers.initialize_backend_stores(store_uri, store_uri, ARTIFACT_ROOT)
    # This blocks requests from other sites that are open in the browser.
    security.init_security_middleware(app)
    app.after_request(rewrite_response)
    return app


def _build_script(pages: Mapping[str, str], report_pages: Iterable[str | None]) -> str:
    """Build the script that redirects the UI, and earlier `report_pages`, to the current `pages`.

    MLflow keeps these settings in the browser, so no tag in the store can set them.
    """
    from jinja2.utils import htmlsafe_json_dumps

    hashes = {label: f"#{page}" for label, page in pages.items()}
    views = {"": hashes[links.RANKED_LABEL]} if links.RANKED_LABEL in hashes else {}
    for view in filter(None, map(hashes.get, (links.RANKED_LABEL, links.AUDIT_LABEL))):
        table = view.partition("?")[0]
        views |= dict.fromkeys([table, table.removesuffix("/runs")], view)
    moved = {f"#{page}": hashes.get(links.REPORT_LABEL) for page in report_pages if page}
    redirections = htmlsafe_json_dumps({"views": views, "moved": moved})
    code = _read_resource("navigation.js") + _read_resource("page_check.js")
    return f"<script>{{ const pages = {redirections};\n{code}}}</script>"
