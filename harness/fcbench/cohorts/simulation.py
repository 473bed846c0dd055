"""Simulating a cohort of white noise with known effects."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, validate_call

from fcbench.errors import InputError
from fcbench.tasks.binary import BinaryTask
from fcbench.tasks.multiclass import MulticlassTask
from fcbench.tasks.regression import RegressionTask
from fcbench.tasks.task import Target, Task
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.limits import MAX_ARRAY_BYTES, MAX_FRAMES, MAX_REGIONS, MAX_SUBJECTS

EFFECT_EDGE_COUNT = 5
_MIN_TARGET, _MAX_TARGET = 20, 80
_TASKS: dict[str, Task] = {
    "binary": BinaryTask(("control", "patient")),
    "multiclass": MulticlassTask(("control", "type-a", "type-b")),
    "regression": RegressionTask(name="target"),
}

Correlation = Annotated[float, Field(gt=-1, lt=1)]
Frames = Annotated[int, Field(ge=1, le=MAX_FRAMES)]


@dataclass(frozen=True, eq=False)
class SimulatedCohort:
    series: list[FloatArray]
    """Frames × regions, one array per subject."""
    target: Target
    """Continuous values, or indices into `task.class_names`. Controls are 0."""
    task: Task
    sites: list[str]
    tr: float
    static_edges: list[tuple[int, int]]
    """Pairs of zero-based region indices."""
    dynamic_edges: list[tuple[int, int]]

    @property
    def labels(self) -> Target:
        """An alias of `target`."""
        return self.target


@validate_call
def simulate_cohort(
    *,
    target: Literal["binary", "multiclass", "regression"] = "binary",
    n_people: Annotated[int, Field(ge=2, le=MAX_SUBJECTS)] = 60,
    n_regions: Annotated[int, Field(ge=4, le=MAX_REGIONS)] = 20,
    n_frames: Frames = 200,
    static_effect: Correlation = 0.1,
    dynamic_effect: Correlation = 0.8,
    period: Frames = 100,
    dwell: tuple[Frames, Frames] | None = None,
    n_sites: Annotated[int, Field(ge=1, le=MAX_SUBJECTS)] = 1,
    tr: Annotated[float, Field(gt=0)] = 2.0,
    seed: Annotated[int, Field(ge=0)] = 0,
) -> SimulatedCohort:
    """Simulate a cohort of white noise, with a static and a dynamic effect.

    Each effect lies on five edges that share no region (fewer below 20 regions). The classes
    alternate, and are spread evenly over the sites.

    Parameters
    ----------
    target : str
        `binary` gives controls and patients. `regression` gives a value, uniform from 20 to 80,
        along which both effects grow from the controls' to the patients'. `multiclass` gives
        controls and two types of patient: type-b has the opposite sign on every other static
        edge, and type-a's dynamics are halfway between the other two classes'.
    n_people, n_regions, n_frames : int
        The cohort's size.
    static_effect : float
        The patients' correlation on the static edges. The controls' is 0.
    dynamic_effect : float
        The amplitude of a correlation that oscillates on the dynamic edges in patients, with a
        random phase per subject. Controls get the same correlations in shuffled order, so no
        method that ignores the order of frames can use it to separate the classes.
    period : int
        Frames per oscillation, rounded so that the scan contains whole cycles.
    dwell : (int, int), optional
        Replaces the oscillation by two states, with correlations of plus and minus
        `dynamic_effect`. Controls stay `dwell[0]` frames in each state and patients `dwell[1]`.
    n_sites : int
        The number of sites.
    tr : float
        The repetition time, in seconds.
    seed : int
        The same seed gives the same cohort.

    Returns
    -------
    SimulatedCohort
        With `series`, a frames × regions array per subject; `target`, also called `labels`;
        `sites`; `tr`; and `static_edges` and `dynamic_edges`, as pairs of zero-based indices.
    """
    if 8 * n_people * n_frames * n_regions > MAX_ARRAY_BYTES:
        raise InputError(
            f"{n_people} subjects × {n_frames} frames × {n_regions} regions is over the limit of "
            f"{MAX_ARRAY_BYTES // 2**30} GiB. Lower `n_people`, `n_frames` or `n_regions`."
        )
    random = np.random.default_rng(seed)
    edge_count = min(EFFECT_EDGE_COUNT, n_regions // 4)
    static, dynamic = np.sort(
        random.permutation(n_regions)[: 4 * edge_count].reshape(2, edge_count, 2)
    )
    task = _TASKS[target]
    # `severities` scale each subject's dynamic effect, and `weights` their static one, by edge.
    if class_count := len(task.class_names):
        codes = np.arange(n_people) % class_count
        severities = codes / (class_count - 1)
        class_weights = [
            np.zeros(edge_count),
            np.ones(edge_count),
            np.resize([-1.0, 1.0], edge_count),
        ]
        weights = np.stack(class_weights)[codes]
    else:
        scores = random.uniform(_MIN_TARGET, _MAX_TARGET, n_people).round(2)
        severities = weights = (scores - _MIN_TARGET) / (_MAX_TARGET - _MIN_TARGET)
    frames = np.arange(n_frames)
    angles = 2 * np.pi * max(1, round(n_frames / period)) * frames / n_frames
    series = []
    for severity, weight in zip(severities, weights, strict=True):
        values = random.standard_normal((n_frames, n_regions))
        if dwell:
            dwell_frames = round(np.interp(severity, (0, 1), dwell))
            states = (frames + random.integers(2 * dwell_frames)) // dwell_frames % 2
            time_course = 1.0 - 2 * states
        else:
            time_course = np.sin(angles + random.uniform(0, 2 * np.pi))
            if n_shuffled := round((1 - severity) * n_frames):
                shuffled = random.permutation(n_frames)[:n_shuffled]
                time_course[np.sort(shuffled)] = time_course[shuffled]
        _inject_correlation(values, static, static_effect * weight)
        _inject_correlation(values, dynamic, dynamic_effect * time_course[:, None])
        series.append(values)
    block_size = max(class_count, 2)  # Every site gets each class.
    return SimulatedCohort(
        series=series,
        target=task.encode(codes if class_count else scores),
        task=task,
        sites=[f"site-{row // block_size % n_sites + 1}" for row in range(n_people)],
        tr=tr,
        static_edges=sorted(map(tuple, static.tolist())),
        dynamic_edges=sorted(map(tuple, dynamic.tolist())),
    )


def _inject_correlation(
    values: FloatArray, edges: IntArray, correlation: float | FloatArray
) -> None:
    """Mix each edge's first region into its second, in place, preserving unit variance."""
    first, second = edges.T
    residual_weight = np.sqrt(1 - correlation**2)
    values[:, second] = correlation * values[:, first] + residual_weight * values[:, second]
