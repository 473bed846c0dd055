"""Serving MLflow's UI for one or several result directories, for `fcbench ui`."""

import contextlib
import logging
import os
import re
import shlex
import socket
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from urllib.parse import quote

from flask import Response, jsonify, request
from werkzeug.serving import make_server

from fcbench.errors import InputError, prefix_errors
from fcbench.formatting import join_words
from fcbench.results.directory import MANIFEST_FILE, is_unfinished, load
from fcbench.study.settings import DEFAULT_DATABASE, SQLITE_PREFIX
from fcbench.tracking import mlflow_internals as internals
from fcbench.tracking.database import BUSY_TIMEOUT_SECONDS, check_integrity, prepare_sqlite
from fcbench.tracking.links import DEFAULT_PORT, MODELS_LABEL, RANKED_LABEL, TrackingLinks
from fcbench.tracking.tracker import OFFLINE_ENVIRONMENT

PORT_SEARCH_RANGE = 100

type OnReady = Callable[[Mapping[str, str]], None]


def serve_ui(
    *directories: Path, port: int | None = None, local: bool = False, on_ready: OnReady
) -> None:
    """Serve on loopback until interrupted. For a remote store, only pass its URLs to `on_ready`.

    The server runs in this process, so it cannot be orphaned, and it changes MLflow's global state.
    If `port` is None, the first free port from `DEFAULT_PORT` is used. With `local`, a directory's
    own store is served even if its study is logged to another.
    """
    distinct = list(dict.fromkeys(directory.resolve() for directory in directories))
    with contextlib.suppress(KeyboardInterrupt):
        if len(distinct) > 1:
            _serve_combined(distinct, port, on_ready)
        else:
            _serve_directory(directories[0].absolute(), port, local, on_ready)


def _serve_directory(directory: Path, port: int | None, local: bool, on_ready: OnReady) -> None:
    links, local_database = TrackingLinks.load(directory), (directory / DEFAULT_DATABASE).resolve()
    database = _find_database(directory, links) if links else local_database
    # `fit` logs to the directory's own store, wherever the runs are.
    if database != local_database and internals.list_model_experiments(local_database):
        if local:
            database, links = local_database, TrackingLinks(database=DEFAULT_DATABASE, pages={})
        else:
            hint = f"To see the models, run `{_format_command(directory)} --local`."
            print(hint, file=sys.stderr)
    elif local and database != local_database:
        raise InputError(f"--local: {local_database} has no model. `fcbench fit` logs one.")
    if links and not database:
        if not (urls := links.format_urls()):
            raise InputError(
                f"The runs of {directory} are in {links.server}. Open that store's UI."
            )
        on_ready(urls)
        return
    assert database
    if links and not database.is_file():
        raise InputError(f"{database} is missing. Run the study again to log its runs.")
    if not (links or (database.is_file() and (directory / MANIFEST_FILE).is_file())):
        raise _create_no_runs_error(directory)
    with _open_listener(port) as listener, contextlib.chdir(database.parent):
        _isolate_mlflow()
        with prefix_errors(str(database)):
            check_integrity(database)
            if message := prepare_sqlite(database):
                print(message, file=sys.stderr)
        links = links or _rebuild_links(directory, database)
        _Site(database, links, [directory], follows_study=not local).serve(listener, on_ready)


def _serve_combined(directories: Sequence[Path], port: int | None, on_ready: OnReady) -> None:
    _isolate_mlflow()
    from fcbench.tracking.combined import CombinedStore

    for directory in filter(is_unfinished, directories):
        print(
            f"{directory} has an unfinished run, so its earlier results are shown.", file=sys.stderr
        )
    with (
        _open_listener(port) as listener,
        TemporaryDirectory(prefix="fcbench-") as store_directory,
        contextlib.chdir(store_directory),
    ):
        store = CombinedStore(directories, Path(store_directory).resolve())
        site = _Site(store.database, store.links, directories, follows_study=False)
        site.serve(listener, on_ready, store.write_artifacts)


@dataclass
class _Site:
    """The store that is served, which must be in the working directory, and its pages."""

    database: Path
    links: TrackingLinks
    directories: Sequence[Path]
    follows_study: bool
    """Whether the pages are updated when the study in `directories` is run again."""

    def serve(
        self,
        listener: socket.socket,
        on_ready: OnReady,
        write_artifacts: Callable[[str], None] = lambda run_id: None,
    ) -> None:
        """Serve until interrupted. `write_artifacts` is called before a run's are requested."""
        app = internals.create_ui_app(SQLITE_PREFIX + quote(self.database.name), self._load_links)
        app.add_url_rule("/fcbench/check-page", view_func=self._check_page)

        @app.before_request
        def write_requested_artifacts() -> None:
            if "artifact" in request.path:
                for run_id in re.findall(r"[0-9a-f]{32}", request.full_path):
                    write_artifacts(run_id)

        host, port = listener.getsockname()
        server = make_server(host, port, app, threaded=True, fd=listener.fileno())
        thread = Thread(target=server.serve_forever, args=(0.1,), daemon=True)
        thread.start()
        try:
            on_ready(self._load_links().format_urls(port))
            thread.join()
        finally:
            server.shutdown()

    def _load_links(self) -> TrackingLinks:
        """Return the latest pages in this store, with the list of models if it has any."""
        if (latest := self._read_study_links()) and self._is_served(latest):
            self.links = latest
        ranked_page, pages = self.links.pages.get(RANKED_LABEL), dict(self.links.pages)
        for experiment_id in internals.list_model_experiments(self.database):
            if not ranked_page or ranked_page.startswith(f"/experiments/{experiment_id}/"):
                pages.setdefault(MODELS_LABEL, internals.format_model_page(experiment_id))
        return self.links.model_copy(update={"pages": pages})

    def _read_study_links(self) -> TrackingLinks | None:
        return TrackingLinks.load(self.directories[0]) if self.follows_study else None

    def _is_served(self, links: TrackingLinks) -> bool:
        return _find_database(self.directories[0], links) == self.database

    def _check_page(self) -> Response:
        """Tell `page_check.js` why the requested page would be wrong or empty, or send null."""
        served = join_words(map(str, self.directories))
        if (latest := self._read_study_links()) and not self._is_served(latest):
            store = latest.server or _find_database(self.directories[0], latest)
            return jsonify(
                title="The study has moved to another store",
                message=f"The runs of {served} are now logged to {store}. This server still shows "
                f"{self.database}, which is outdated. Stop it with Ctrl-C, and run "
                f"`{_format_command(*self.directories)}` again.",
                links=list(latest.format_urls().items()) if latest.server else [],
            )
        if not self.database.is_file():
            return jsonify(
                title="The store is missing",
                message=f"{self.database} was moved or deleted. Stop `fcbench ui` with Ctrl-C, "
                "and run it on the result directory's new path.",
                links=[],
            )
        if not internals.contains_page(self.database, request.args.get("page", "")):
            return jsonify(
                title="This link is for other results",
                message=f"This port serves {served}, and its store lacks the page that the link "
                "names. Run `fcbench ui` on the result directory that the link came from, and open "
                "the links that it prints. These are the pages here:",
                links=[(label, f"#{page}") for label, page in self._load_links().pages.items()],
            )
        return jsonify(None)


def _find_database(directory: Path, links: TrackingLinks) -> Path | None:
    """Return the SQLite store that has the study's pages, or else where it is expected."""
    candidates = links.list_database_candidates(directory)
    if links.database == DEFAULT_DATABASE or not candidates:
        return next(iter(candidates), None)
    existing = list(filter(Path.is_file, candidates))
    matching = (
        f
        for f in existing
        if all(internals.contains_page(f, page) for page in links.pages.values())
    )
    return next(matching, candidates[0])


def _format_command(*directories: Path) -> str:
    return shlex.join(["fcbench", "ui", *map(str, directories)])


def _open_listener(port: int | None) -> socket.socket:
    candidates = range(DEFAULT_PORT, DEFAULT_PORT + PORT_SEARCH_RANGE) if port is None else [port]
    for candidate in candidates:
        with contextlib.suppress(OSError, OverflowError):
            return socket.create_server(("127.0.0.1", candidate))
    raise InputError(f"Port {candidate} is in use or not allowed. Choose another with --port.")


def _isolate_mlflow() -> None:
    """Reset MLflow's environment variables. Call this before MLflow is imported."""
    # The settings of another server, such as its allowed hosts, must not apply to this one.
    for name in [name for name in os.environ if name.lstrip("_").startswith("MLFLOW_")]:
        del os.environ[name]
    os.environ.update(
        OFFLINE_ENVIRONMENT, MLFLOW_ENABLE_AI_GATEWAY="false", MLFLOW_LOGGING_LEVEL="ERROR"
    )
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="mlflow")


def _rebuild_links(directory: Path, database: Path) -> TrackingLinks:
    """Rebuild `mlflow.json` from the default store."""
    from fcbench.tracking.pages import find_pages

    manifest = load(directory).manifest
    experiment_name = manifest.study["tracking"]["experiment"] or manifest.name
    client = internals.SqliteClient(database, BUSY_TIMEOUT_SECONDS)
    if not (pages := find_pages(client, manifest.name, experiment_name)):
        raise _create_no_runs_error(directory)
    links = TrackingLinks(database=DEFAULT_DATABASE, pages=pages)
    with contextlib.suppress(OSError):  # A read-only directory can still be served.
        links.save(directory)
    return links


def _create_no_runs_error(directory: Path) -> InputError:
    return InputError(
        f"The MLflow runs of {directory} cannot be found. Give the directory that `fcbench run` "
        "wrote to; if this is it, run the study again to log them."
    )
