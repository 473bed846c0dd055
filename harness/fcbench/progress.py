"""One progress bar for a whole run, which shows the elapsed fraction of its predicted duration.

The stages' cost models give each piece of work a nominal duration. `DurationModel` corrects those
with the measured durations of the same kind of work, so the fraction can also decrease.
"""

import math
import os
import time
from collections import defaultdict
from collections.abc import (
    Callable,
    Collection,
    Generator,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from threading import Event, Thread
from typing import NamedTuple, Self

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

LOG_INTERVAL_SECONDS = 30
OVERRUN_FRACTION = 0.5
"""Work that has exceeded its prediction is assumed to need this fraction of the excess again."""
WARM_UP_SECONDS = 1.0
"""Shorter measurements are dominated by imports and compilation, so they get a low weight."""


class Work(NamedTuple):
    """`quantity` independent items, each with a nominal duration of `seconds` on one worker."""

    phase: str
    stage_names: frozenset[str]
    seconds: float
    quantity: float = 1


@dataclass
class JobProgress:
    """The items of one job, which run in order."""

    items: Sequence[Work]
    durations: Sequence[float]
    """Those of the finished items. A worker in this process appends to it."""
    start_time: float | None = None
    recorded_count: int = 0


def compute_makespan(work: Iterable[Work], worker_count: int) -> float:
    """Return the nominal seconds that `worker_count` workers need for `work`."""
    total_seconds = max_seconds = 0.0
    for _, _, seconds, quantity in work:
        total_seconds += quantity * seconds
        max_seconds = max(max_seconds, math.ceil(quantity / worker_count) * seconds)
    return max(total_seconds / worker_count, max_seconds)


@dataclass
class _Measurements:
    actual_seconds: float = 0
    nominal_seconds: float = 0


@dataclass
class DurationModel:
    """Predicts the ratio of actual to nominal duration, from the most similar measured work."""

    prior_ratio: float = 1
    plugin_names: frozenset[str] = frozenset()
    """The stages whose nominal durations are arbitrary."""
    _measurements: dict[Hashable, _Measurements] = field(
        default_factory=lambda: defaultdict(_Measurements)
    )
    _builtin_total: _Measurements = field(default_factory=_Measurements)

    @property
    def default_ratio(self) -> float:
        """The ratio over all built-in work, which reflects the machine's speed and load."""
        actual, nominal = self._builtin_total.actual_seconds, self._builtin_total.nominal_seconds
        return (actual + WARM_UP_SECONDS * self.prior_ratio) / (nominal + WARM_UP_SECONDS)

    def record_duration(self, analysis: str, item: Work, seconds: float) -> None:
        totals = [self._measurements[key] for key in self._list_keys(analysis, item)]
        is_plugin = item.stage_names & self.plugin_names
        for total in totals if is_plugin else [*totals, self._builtin_total]:
            total.actual_seconds += seconds
            total.nominal_seconds += item.seconds

    def get_unmeasured_plugins(self, work: Work) -> frozenset[str]:
        names = work.stage_names & self.plugin_names
        return frozenset() if names in self._measurements else names

    def predict_ratio(self, analysis: str, work: Work) -> float:
        keys, default_ratio = self._list_keys(analysis, work), self.default_ratio
        total = next(filter(None, map(self._measurements.get, keys)), None)
        if not (total and total.nominal_seconds):
            return default_ratio
        ratio = total.actual_seconds / total.nominal_seconds
        if work.stage_names & self.plugin_names:
            return ratio
        weight = total.actual_seconds / (total.actual_seconds + WARM_UP_SECONDS * default_ratio)
        return math.pow(ratio, weight) * math.pow(default_ratio, 1 - weight)

    def _list_keys(self, analysis: str, work: Work) -> list[Hashable]:
        """List the keys of the measurements that apply to `work`, the most specific first."""
        names = work.stage_names & self.plugin_names or work.stage_names
        return [(analysis, work.phase, names), (work.phase, names), names]


class _Prediction(NamedTuple):
    """The seconds that were left at `timestamp`."""

    timestamp: float
    round_seconds: float
    """For the current round of the current analysis, of which loading is the first."""
    later_seconds: float


class Progress:
    """A bar on a terminal, and otherwise one line every `LOG_INTERVAL_SECONDS`.

    `slowdown` is the ratio of this machine's CPU time to the nominal time. `start_time` is by
    `time.monotonic`, and by default the present.
    """

    def __init__(
        self, console: Console | None = None, slowdown: float = 1, start_time: float | None = None
    ) -> None:
        self._console = console or Console(quiet=True)
        self._start_time = start_time or time.monotonic()
        # Other processes slow every job down, before any job has been measured.
        self.model = DurationModel(slowdown * max(1, os.getloadavg()[0] / (os.cpu_count() or 1)))
        self._analysis = "starting"
        self._plan: dict[str, Sequence[Work]] = {}
        self._worker_count = 1
        self._round_work: Sequence[Work] = ()
        self._later_round_count = 0
        self._prediction: _Prediction | None = None
        self._finished = Event()
        self._live = Live(console=self._console, transient=True, get_renderable=self._render_bar)

    def __enter__(self) -> Self:
        if self._console.quiet:
            return self
        if self._console.is_terminal or self._console.is_jupyter:
            self._live.start()
        else:
            Thread(target=self._print_lines, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._live.stop()

    @contextmanager
    def track_loading(
        self, scan_set_count: int, guess_seconds: Callable[[int], float]
    ) -> Generator[None]:
        """Follow the calls of `track_files` in this block, one for each set of scans.

        `guess_seconds` maps the total number of files to the nominal duration of all later work.
        """
        self._analysis, start_times = "loading", list[float]()

        def start_scan_set(file_count: int, pass_count: int) -> Callable[[], None]:
            index, step_counts = len(start_times), count(1)
            start_times.append(time.monotonic())
            later_seconds = self.model.prior_ratio * guess_seconds(scan_set_count * file_count)

            def advance() -> None:
                fraction = (index + next(step_counts) / (file_count * pass_count)) / scan_set_count
                now = time.monotonic()
                seconds = (now - start_times[0]) * max(0, 1 / fraction - 1)
                self._prediction = _Prediction(now, seconds, later_seconds)

            return advance

        token = _START_SCAN_SET.set(start_scan_set)
        try:
            yield
        finally:
            _START_SCAN_SET.reset(token)

    def set_plan(self, plan: Mapping[str, Sequence[Work]], worker_count: int) -> None:
        """Set the work of each analysis that will run, by name."""
        self._plan, self._worker_count = dict(plan), worker_count
        self.update_prediction((), (), worker_count)

    def start_analysis(self, name: str, round_count: int = 1) -> None:
        """Start an analysis whose planned work is divided into `round_count` equal rounds."""
        self._analysis, self._later_round_count = name, round_count
        self._round_work = [
            work._replace(quantity=work.quantity / max(1, round_count))
            for work in self._plan.pop(name, ())
        ]
        self.start_round()

    def start_round(self) -> None:
        self._later_round_count = max(0, self._later_round_count - 1)
        self.update_prediction(self._round_work, (), self._worker_count)

    def record_durations(self, job: JobProgress) -> None:
        """Add the items of `job` that have finished since the last call to the model."""
        for index in range(job.recorded_count, min(len(job.durations), len(job.items))):
            self.model.record_duration(self._analysis, job.items[index], job.durations[index])
            job.recorded_count += 1

    def update_prediction(
        self, queued: Iterable[Work], jobs: Collection[JobProgress], worker_count: int
    ) -> None:
        """Predict the remaining time, given the current round's queued work and running jobs."""
        now, model = time.monotonic(), self.model
        for job in jobs:
            self.record_durations(job)
        pending = [
            (items, now - (job.start_time or now) - sum(job.durations[: job.recorded_count]))
            for job in jobs
            if (items := job.items[job.recorded_count :])
        ]
        # Until a plug-in has finished an item, assume that its first one is half done.
        min_ratios: dict[frozenset[str], float] = defaultdict(float)
        for [item, *_], seconds in pending:
            if (names := model.get_unmeasured_plugins(item)) and item.seconds:
                min_ratios[names] = max(min_ratios[names], 2 * seconds / item.seconds)

        def scale_work(analysis: str, items: Iterable[Work]) -> Iterator[Work]:
            for work in items:
                min_ratio = min_ratios.get(work.stage_names & model.plugin_names, 0)
                ratio = max(min_ratio, model.predict_ratio(analysis, work))
                yield work._replace(seconds=ratio * work.seconds)

        round_work = list(scale_work(self._analysis, queued))
        for items, seconds in pending:
            total = compute_makespan(scale_work(self._analysis, items), 1)
            round_work.append(Work("job", frozenset(), _subtract_elapsed(total, seconds)))
        later_seconds = self._later_round_count * compute_makespan(
            scale_work(self._analysis, self._round_work), worker_count
        )
        for name, work in self._plan.items():
            later_seconds += compute_makespan(scale_work(name, work), worker_count)
        self._prediction = _Prediction(
            now, compute_makespan(round_work, worker_count), later_seconds
        )

    def estimate_seconds(self) -> tuple[float, float | None]:
        """Return the elapsed seconds, and the remaining ones if anything is known about them."""
        now, prediction = time.monotonic(), self._prediction
        if prediction is None:
            return now - self._start_time, None
        round_seconds = _subtract_elapsed(prediction.round_seconds, now - prediction.timestamp)
        return now - self._start_time, round_seconds + prediction.later_seconds

    def _describe_state(self) -> tuple[str, float | None, str]:
        """Return the title, the elapsed fraction, and a sentence with the times."""
        elapsed, remaining = self.estimate_seconds()
        title, duration = self._analysis[0].upper() + self._analysis[1:], _format_time(elapsed)
        if remaining is None:
            return title, None, f"{duration} spent"
        fraction = min(0.99, elapsed / (elapsed + remaining))
        text = f"{fraction:.0%} done in {duration}, about {_format_time(remaining)} left"
        return title, fraction, text

    def _render_bar(self) -> RenderableType:
        title, fraction, text = self._describe_state()
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(None if fraction is None else 1, fraction or 0, width=20)
        row.add_row(Text(title), bar, Text(text))
        return row

    def _print_lines(self) -> None:
        while not self._finished.wait(LOG_INTERVAL_SECONDS):
            title, _, text = self._describe_state()
            self._console.print(f"{title}: {text}.", highlight=False, soft_wrap=True)


_START_SCAN_SET: ContextVar[Callable[[int, int], Callable[[], None]]] = ContextVar("start_scan_set")


def track_files(file_count: int, pass_count: int) -> Callable[[], None]:
    """Return a function that any thread calls after each pass over a file, to advance the bar."""
    start_scan_set = _START_SCAN_SET.get(None)
    return start_scan_set(file_count, pass_count) if start_scan_set else lambda: None


def _subtract_elapsed(predicted_seconds: float, elapsed_seconds: float) -> float:
    overrun_seconds = OVERRUN_FRACTION * (elapsed_seconds - predicted_seconds)
    return max(predicted_seconds - elapsed_seconds, overrun_seconds)


def _format_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
