"""The commands. Each imports its implementation lazily, so that `--help` is fast."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fcbench.cli.exit_status import exit_on_error
from fcbench.processes import SERVICE_FORK_SERVER
from fcbench_services.threads import SINGLE_THREAD_ENVIRONMENT

app = typer.Typer(
    description="Benchmark functional-connectivity methods on predicting a diagnosis or a score.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def argument(description: str, metavar: str | None = None) -> Any:
    return Argument(description=description, metavar=metavar)


def option(description: str, metavar: str | None = None) -> Any:
    return Option(description=description, metavar=metavar)


def add_command(function: Callable[..., None]) -> Callable[..., None]:
    return app.command()(exit_on_error()(function))


StudyFile = Annotated[Path, argument("The study file.", "STUDY")]
Workers = Annotated[int | None, Option(ge=1, description="By default, one for each core.")]
Plugins = Annotated[list[Path] | None, option("A Python file with your own methods.")]
Services = Annotated[list[str] | None, option("The address of a running service.")]


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("fcbench"))
        raise typer.Exit


@app.callback()
def _configure_process(
    version: Annotated[bool, Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    # Only the workers run in parallel. This must precede NumPy's import.
    for name, value in SINGLE_THREAD_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # Imports make many objects and no garbage, so frequent collections only delay the start.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # The interpreter would take 0.3 s to collect every module.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A batch job's locale may be plain ASCII.


@add_command
def demo(
    out: Annotated[
        Path | None, option("The result directory; by default `fcbench-demo[-TARGET]`.")
    ] = None,
    target: Annotated[str, option("binary, regression or multiclass.")] = "binary",
    workers: Workers = None,
) -> None:
    """Run a small study on a simulated cohort, with no network."""
    SERVICE_FORK_SERVER.start()
    from fcbench.cli.run import run_study
    from fcbench.study.study import get_demo_path

    file = get_demo_path(target)
    run_study(file, out or Path(f"fcbench-{file.stem}"), workers)


@add_command
def init(
    directory: Annotated[Path | None, argument("A directory of preprocessed data.")] = None,
    template: Annotated[
        str,
        option(
            "baselines, fourier-2d2pca, fourier-2d2pca-kidney, high-order-graph or fuzzy-multiview."
        ),
    ] = "baselines",
    participants: Annotated[
        list[Path] | None,
        option("The participants table. Repeat this to join several by ID.", "TABLE"),
    ] = None,
    positive: Annotated[str | None, option("The labels that mean patient.", "A,B")] = None,
    negative: Annotated[str | None, option("The labels that mean control.", "A,B")] = None,
    classes: Annotated[str, option("Three or more class labels.", "A,B,C")] = "",
    label: Annotated[str | None, option("The column of labels.", "COLUMN")] = None,
    target: Annotated[str | None, option("The column of a continuous target.", "COLUMN")] = None,
    out: Annotated[Path, option("The study file to write.")] = Path("study.yaml"),
) -> None:
    """Write a commented study file, from a data directory, a template or both."""
    from fcbench.cli.init import write_study
    from fcbench.scaffold.columns import TargetOptions

    class_names = tuple(filter(None, map(str.strip, classes.split(","))))
    target_options = TargetOptions(label, positive, class_names, target, negative)
    write_study(directory, template, target_options, out, participants or [])


@add_command
def check(study: StudyFile, workers: Workers = None) -> None:
    """Validate a study, and show its cohorts and what it will cost."""
    SERVICE_FORK_SERVER.start()
    from fcbench.cli.check import check_study

    check_study(study, workers)


@app.command("audit", description="Run a study, and show how much leaks would inflate its metrics.")
@add_command
def run(
    context: typer.Context,
    study: StudyFile,
    out: Annotated[Path, option("The result directory. Its stored results are reused.")] = Path(
        "results"
    ),
    workers: Workers = None,
    scheduler: Annotated[
        str | None, option("Run the jobs on this Dask scheduler's cluster.", "ADDRESS")
    ] = None,
    recompute: Annotated[
        list[str] | None, option("Discard this method's stored results. May be repeated.", "METHOD")
    ] = None,
) -> None:
    """Run a study, or resume it."""
    SERVICE_FORK_SERVER.start()
    from fcbench.cli.run import run_study

    run_study(study, out, workers, scheduler, recompute or (), context.info_name == "audit")


@add_command
def compare(
    baseline: Annotated[Path, argument("The results before a change.", "BASELINE")],
    candidate: Annotated[Path, argument("The results after it.", "CANDIDATE")],
    margin: Annotated[float, option("The largest decrease in AUC or r that passes.")] = 0.02,
    out: Annotated[
        Path | None, option("Write comparison.csv and comparison.md here.", "DIRECTORY")
    ] = None,
) -> None:
    """Compare two result directories. Exit with 3 if a method got worse, failed or vanished."""
    from fcbench.cli.compare import compare_runs

    compare_runs(baseline, candidate, margin, out)


@add_command
def fit(
    study: StudyFile,
    method: Annotated[str, option("One of the study's methods.", "NAME")],
    out: Annotated[Path, option("The directory to save the model in.", "MODEL")],
    dataset: Annotated[
        str | None, option("The dataset to train on, if there are several.", "NAME")
    ] = None,
    outcome: Annotated[
        str | None, option("The column to predict, if `target` lists several.", "NAME")
    ] = None,
    cell: Annotated[
        list[str] | None, option("The value to use, for each swept parameter.", "NAME=VALUE")
    ] = None,
    results: Annotated[
        Path | None, option("The study's result directory; by default `results`.", "DIR")
    ] = None,
    upload: Annotated[
        bool, Option("--upload", description="Also log the model to the store of `tracking.uri`.")
    ] = False,
) -> None:
    """Tune and train one method on all subjects, and save it as an MLflow model."""
    from fcbench.cli.models import parse_cell_option, print_model
    from fcbench.models import commands

    values = dict(map(parse_cell_option, cell or []))
    options: dict[str, Any] = {"dataset": dataset, "outcome": outcome, "cell": values}
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
        model = commands.fit(study, method, out, results=results, upload=upload, **options)
    print_model(model, out, results or commands.DEFAULT_RESULTS_DIRECTORY)


@add_command
def predict(
    model: Annotated[Path, argument("A directory that `fit` saved.", "MODEL")],
    study: StudyFile,
    out: Annotated[Path, option("The file to write.", "FILE.csv")],
    dataset: Annotated[str | None, option("Score only this dataset.", "NAME")] = None,
    trust_plugins: Annotated[
        bool, Option("--trust-plugins", description="Let the Python files within the model run.")
    ] = False,
) -> None:
    """Score a study's datasets with a saved model. If they have targets, report the metrics."""
    from fcbench.models import commands

    table = commands.predict(model, study, out, dataset=dataset, trust_plugins=trust_plugins)
    paths = f"{out} and {commands.get_metrics_path(out)}" if table.attrs["metrics"] else out
    print(f"Wrote {paths}. These predictions are for research, and are not a diagnosis.")


@add_command
def report(
    directory: Annotated[Path, argument("A result directory.", "DIR")],
    pdf: Annotated[
        bool, Option("--pdf", description="Write each figure as PDF too, from now on.")
    ] = False,
) -> None:
    """Rebuild the report from stored results."""
    from fcbench.report.page import write_report
    from fcbench.results.directory import load, lock_directory

    results, formats = load(directory), ("svg", "pdf") if pdf else ("svg",)
    with lock_directory(directory):
        print(write_report(results, directory, formats, partial(print, file=sys.stderr)))


@app.command()
@exit_on_error(interrupt_status=0)
def ui(
    directories: Annotated[
        list[Path], argument("One result directory, or several to compare.", "DIR...")
    ],
    port: Annotated[
        int | None,
        Option(ge=0, le=65535, description="By default, the first free port from 5000 on."),
    ] = None,
    local: Annotated[
        bool,
        Option("--local", description="Serve the directory's own store, if the study has another."),
    ] = False,
) -> None:
    """Open MLflow on these results."""
    import webbrowser

    from fcbench.tracking.ui import serve_ui

    def announce_links(links: Mapping[str, str]) -> None:
        print("MLflow has these results:")
        for name, link in links.items():
            print(f"  {name}: {link}", flush=True)
        if links and sys.stdout.isatty():
            webbrowser.open(next(iter(links.values())))

    serve_ui(*directories, port=port, local=local, on_ready=announce_links)


@add_command
def methods(
    name: Annotated[str | None, argument("A method or stage to show in full.")] = None,
    plugin: Plugins = None,
    service: Services = None,
) -> None:
    """List the methods and the stages that they are made of."""
    from fcbench.cli.methods import show_catalogue

    show_catalogue(name, plugin or [], service or [])


@add_command
def verify(
    method: Annotated[str, argument("A Python file, or a method's name.")],
    plugin: Plugins = None,
    service: Services = None,
) -> None:
    """Check a method for leaks, determinism, shapes and edge cases."""
    from fcbench.cli.methods import verify_method

    verify_method(method, plugin or [], service or [])


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    add_help_option=False,
)
def serve(context: typer.Context) -> None:
    """Run a service: connectivity, features or classification."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", "fcbench_services", *context.args])
