"""Recurring patterns of connectivity or activity, and each subject's transitions between them."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from fcbench_services.domain.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_observed_mean,
    fill_missing,
)
from fcbench_services.domain.citations import ALLEN_2014
from fcbench_services.domain.costs import SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.imports import LazyModule
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.domain.people import Kind, Person
from fcbench_services.domain.stages import Trait
from fcbench_services.domain.targets import Target
from fcbench_services.features.method import FeatureMethod, Prepared, average_run_features
from fcbench_services.kernels.kmeans import Patterns, assign_points, initialize_centres, run_lloyd
from fcbench_services.kernels.statistics import standardize_columns
from fcbench_services.stage import parameter, stage

sklearn_cluster = LazyModule("sklearn.cluster")


@dataclass(frozen=True, eq=False)
class RunPatterns:
    """The valid rows of one run."""

    patterns: Patterns
    is_start: BoolArray
    """Whether each row is the first of the run, or follows a masked row."""
    step: int


@dataclass(frozen=True, eq=False)
class RunWindows(RunPatterns):
    layout: ConnectivityLayout
    constant_regions: tuple[int, ...]


class StateMethod[R: RunPatterns](FeatureMethod[list[R]]):
    """Base class of the methods that find `n_states` recurring states in the training runs."""

    n_states: int

    def _fit_states(self, runs: list[R]) -> None:
        raise NotImplementedError

    def _fit(self, train: Prepared[list[R]], labels: Target | None) -> None:
        runs = [run for subject_runs in train for run in subject_runs]
        if self.n_states > (row_count := sum(len(run.patterns) for run in runs)):
            rows = f"{row_count} training {'frames' if self.takes is Kind.SERIES else 'windows'}"
            raise ValueError(f"n_states must be at most the {rows}; got {self.n_states}")
        self._fit_states(runs)

    def feature_names(self) -> tuple[str, ...]:
        """Name the features: the states' occupancy, dwell times, transitions and switch rate."""
        states = range(1, self.n_states + 1)
        return (
            *(f"occupancy_{state}" for state in states),
            *(f"dwell_time_{state}" for state in states),
            *(f"transition_{before}_to_{after}" for before, after in permutations(states, 2)),
            "switch_rate",
        )


@stage(
    "brain-states",
    Trait.LEARNS,
    Trait.DESCRIBES,
    version=2,
    citation=ALLEN_2014,
    families=("dynamic",),
    prose="Windows were assigned to {n_states} states by k-means, and the features were the "
    "states’ occupancy, dwell times and transitions. The edges of any region with a constant "
    "signal were first replaced by their means in the training set.",
)
class BrainStates(StateMethod[RunWindows]):
    """Occupancy, dwell time and transitions among k-means states of the windows.

    State 1 is the most frequent among the training windows, state 2 the next, and so on.

    Attributes
    ----------
    states_ : ndarray of shape (n_states, n_edges)
        The states' centres.
    mean_ : ndarray of shape (n_edges,)
        The mean over the training runs, which replaces the edges of a constant region.
    """

    takes = Kind.SEQUENCE

    n_states: int = parameter("Number of states", default=5, at_least=2, at_most=50)
    seed: int = parameter("Seed of the k-means starts", default=0, at_least=0, at_most=2**32 - 1)

    def reduce(self, subject: Person) -> list[RunWindows]:
        return [
            RunWindows(
                run.values[run.valid].astype(np.float32),
                _find_segment_starts(run.valid),
                subject.step,
                subject.layout,
                run.constant_regions,
            )
            for run in subject.runs
        ]

    def _fit_states(self, runs: list[RunWindows]) -> None:
        run_means = (
            run.layout.mask_edges(run.patterns.mean(axis=0, dtype=np.float64), run.constant_regions)
            for run in runs
        )
        self.mean_ = compute_observed_mean(run_means, default=0)
        patterns = np.concatenate([self._impute_edges(run) for run in runs])
        initial = initialize_centres(patterns, self.n_states, self.seed)
        # Windows have too many edges for `run_lloyd`, which copies the points that it revisits.
        kmeans = sklearn_cluster.KMeans(self.n_states, init=initial, n_init=1, tol=0, copy_x=False)
        kmeans.fit(patterns)
        self.states_ = _sort_states(kmeans.cluster_centers_, kmeans.labels_)

    def _impute_edges(self, run: RunWindows) -> Patterns:
        if not run.constant_regions:
            return run.patterns
        masked = run.layout.mask_edges(run.patterns.astype(np.float64), run.constant_regions)
        mean = getattr(self, "mean_", 0)  # A model of format 1 has none.
        return fill_missing(masked, mean).astype(np.float32)

    def _transform(self, subjects: Prepared[list[RunWindows]]) -> FloatArray:
        return average_run_features(
            subjects, lambda run: _compute_path_dynamics(run, self._impute_edges(run), self.states_)
        )

    def estimate_cost(self, shape: Shape) -> Cost:
        value_count = shape.windows * shape.edges
        return Cost(
            prepare_seconds=shape.people * value_count * SECONDS_PER_VALUE,
            fit_seconds=0.1 + 30 * shape.train * value_count * SECONDS_PER_VALUE,
            apply_seconds=shape.people * (5e-5 + 0.5 * value_count * SECONDS_PER_VALUE),
            memory_bytes=4 * (shape.people + shape.train) * value_count,
            features=len(self.feature_names()),
        )


@stage(
    "coactivation-patterns",
    Trait.LEARNS,
    Trait.DESCRIBES,
    Trait.SHARES_OUTER_FIT,
    Trait.READS_FRAME_ORDER,
    citation="Torabi M, Mitsis GD, Poline JB (2024). On the variability of dynamic functional "
    "connectivity assessment methods. GigaScience 13, giae009. doi:10.1093/gigascience/giae009",
    families=("dynamic",),
    prose="Each region’s series was z-scored within its run. K-means on all frames of the training "
    "set gave {n_states} co-activation patterns, and each frame was assigned to the nearest. The "
    "features were the patterns’ occupancy, dwell times and transitions.",
)
class CoactivationPatterns(StateMethod[RunPatterns]):
    """Occupancy, dwell time and transitions among k-means states of single frames.

    State 1 is the most frequent among the training frames, state 2 the next, and so on.

    Attributes
    ----------
    states_ : ndarray of shape (n_states, n_regions)
        The states' centres, in z-scores.
    """

    takes = Kind.SERIES

    n_states: int = parameter("Number of states", default=12, at_least=2, at_most=50)
    seed: int = parameter("Seed of the k-means starts", default=0, at_least=0, at_most=2**32 - 1)

    def reduce(self, subject: Person) -> list[RunPatterns]:
        return standardize_runs(subject)

    def _fit_states(self, runs: list[RunPatterns]) -> None:
        frames = np.concatenate([run.patterns for run in runs])
        initial = initialize_centres(frames, self.n_states, self.seed)
        self.states_ = _sort_states(*run_lloyd(frames, initial))

    def _transform(self, subjects: Prepared[list[RunPatterns]]) -> FloatArray:
        return average_run_features(
            subjects, lambda run: _compute_path_dynamics(run, run.patterns, self.states_)
        )

    def estimate_cost(self, shape: Shape) -> Cost:
        value_count = shape.frames * shape.regions
        return Cost(
            prepare_seconds=5 * shape.people * value_count * SECONDS_PER_VALUE,
            fit_seconds=0.1 + 60 * shape.train * value_count * SECONDS_PER_VALUE,
            apply_seconds=shape.people * (5e-5 + value_count * SECONDS_PER_VALUE),
            memory_bytes=4 * (shape.people + shape.train) * value_count,
            features=len(self.feature_names()),
        )


def standardize_runs(subject: Person) -> list[RunPatterns]:
    """Z-score each region over each run's valid frames. A constant region becomes 0."""
    runs = []
    for run in subject.runs:
        z_scores = standardize_columns(run.values[run.valid]).astype(np.float32)
        runs.append(RunPatterns(z_scores, _find_segment_starts(run.valid), step=1))
    return runs


def summarize_dynamics(
    run: RunPatterns, row_counts: FloatArray | IntArray, transition_counts: FloatArray
) -> FloatArray:
    """Compute a run's features from the actual or expected counts of its states and transitions."""
    visits = row_counts - transition_counts.diagonal()
    pair_count = max(1, int(np.count_nonzero(~run.is_start)))
    switches = transition_counts[~np.eye(len(row_counts), dtype=bool)] / pair_count
    dwell_times = run.step * row_counts / visits.clip(1)
    return np.concatenate([row_counts / len(run.is_start), dwell_times, switches, [switches.sum()]])


def _compute_path_dynamics(run: RunPatterns, patterns: Patterns, states: Patterns) -> FloatArray:
    """Assign `patterns` to `states`. A masked row ends a visit, and hides any transition."""
    path, is_adjacent = assign_points(patterns, states), ~run.is_start[1:]
    transition_counts = np.zeros((len(states), len(states)))
    np.add.at(transition_counts, (path[:-1][is_adjacent], path[1:][is_adjacent]), 1)
    return summarize_dynamics(run, np.bincount(path, minlength=len(states)), transition_counts)


def _find_segment_starts(valid: BoolArray) -> BoolArray:
    is_start: BoolArray = np.diff(np.flatnonzero(valid), prepend=-2) > 1
    return is_start


def _sort_states(centres: Patterns, labels: IntArray) -> Patterns:
    """Order `centres` by descending cluster size."""
    sizes = np.bincount(labels, minlength=len(centres))
    return centres[np.lexsort((centres.mean(axis=1), -sizes))]
