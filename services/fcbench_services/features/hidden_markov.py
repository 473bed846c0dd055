"""Features of a hidden Markov model that is fitted to the training set's principal components."""

from dataclasses import fields

import numpy as np

from fcbench_services.domain.arrays import BoolArray, FloatArray
from fcbench_services.domain.costs import SECONDS_PER_FLOP, SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.diagnostics import count_event
from fcbench_services.domain.people import Kind, Person
from fcbench_services.domain.stages import Trait
from fcbench_services.features.brain_states import (
    RunPatterns,
    StateMethod,
    standardize_runs,
    summarize_dynamics,
)
from fcbench_services.features.method import Prepared, average_run_features
from fcbench_services.kernels.hidden_markov import Frames, GaussianHMM, Posterior, fit_hmm
from fcbench_services.stage import parameter, stage

AHRENDS_2025 = (
    "Ahrends C, Woolrich MW, Vidaurre D (2025). Predicting individual traits from models of brain "
    "dynamics accurately and reliably using the Fisher kernel. eLife 13, RP95125. "
    "doi:10.7554/eLife.95125"
)
MODEL_TRAITS = (Trait.LEARNS, Trait.READS_FRAME_ORDER)
INIT_ITERATIONS = 10
INIT_SAMPLE_FRAMES = 20_000
"""The starts are compared on random runs with about this many frames in total."""
MIN_VARIANCE_RATIO = 1e-8
"""Components below this fraction of the first one's variance are rounding error."""


@stage(
    prose="The model had {n_states} Gaussian states, each with its own mean and covariance. It was "
    "fitted by variational Bayes to at most {n_components} whitened principal components of the "
    "training set’s z-scored series, from the best of {n_starts} random starts. No transition was "
    "counted between runs or across a censored frame."
)
class MarkovMethod(StateMethod[RunPatterns]):
    """Base class of the methods that describe each run by a model of the training set.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_regions)
        The principal axes, scaled to give unit variance. There are fewer if the rank is lower.
    initial_probabilities_ : ndarray of shape (n_states,)
        State 1 is the most frequent among the training frames, state 2 the next, and so on.
    transition_probabilities_ : ndarray of shape (n_states, n_states)
        From each row's state to each column's.
    means_ : ndarray of shape (n_states, n_components)
        The states' means.
    covariances_ : ndarray of shape (n_states, n_components, n_components)
        The states' covariances.
    log_weights_ : ndarray of shape (n_states,)
        Added to each state's log-density, for the uncertainty of its parameters.
    """

    takes = Kind.SERIES

    n_states: int = parameter("Number of states", default=6, at_least=2, at_most=50)
    n_components: int = parameter(
        "Principal components; at most the rank of the training frames", default=50, at_least=1
    )
    n_starts: int = parameter(
        "Random starts, of ten iterations each", default=5, at_least=1, at_most=1000
    )
    max_iterations: int = parameter(
        "Maximum iterations of the best start", default=100, at_least=1, at_most=100_000
    )
    tolerance: float = parameter(
        "Stop once an iteration gives less than this fraction of the log-likelihood's total gain",
        default=1e-4,
        at_least=0,
    )
    seed: int = parameter("Seed of the random starts", default=0, at_least=0, at_most=2**32 - 1)

    def _summarize_run(self, model: GaussianHMM, run: RunPatterns, frames: Frames) -> FloatArray:
        raise NotImplementedError

    def _count_features(self, component_count: int) -> int:
        return len(self.feature_names())

    def reduce(self, subject: Person) -> list[RunPatterns]:
        return standardize_runs(subject)

    def _fit_states(self, runs: list[RunPatterns]) -> None:
        self.components_ = _compute_whitened_axes(runs, self.n_components)
        start = self._select_start(runs)
        segments = self._project_runs(runs)
        model, posterior, converged = fit_hmm(
            *segments, start.compute_posterior(*segments), self.max_iterations, self.tolerance
        )
        count_event("unconverged_markov_models", not converged)
        order = np.argsort(-posterior.probabilities.sum(axis=0), kind="stable")
        self.initial_probabilities_ = model.initial_probabilities[order]
        self.transition_probabilities_ = model.transition_probabilities[np.ix_(order, order)]
        self.means_, self.covariances_ = model.means[order], model.covariances[order]
        self.log_weights_ = model.log_weights[order]

    def _select_start(self, runs: list[RunPatterns]) -> GaussianHMM:
        """Return the likeliest of `n_starts` short fits to a sample of `runs`."""
        rng = np.random.default_rng(self.seed)
        shuffled = [runs[index] for index in rng.permutation(len(runs))]
        frame_totals = np.cumsum([len(run.patterns) for run in shuffled])
        sample = shuffled[: 1 + np.searchsorted(frame_totals, INIT_SAMPLE_FRAMES)]
        frames, is_start = self._project_runs(sample)
        paths = (
            Posterior.from_random_path(is_start, self.n_states, rng) for _ in range(self.n_starts)
        )
        fits = (fit_hmm(frames, is_start, path, INIT_ITERATIONS) for path in paths)
        return max(fits, key=lambda fit: fit.posterior.log_likelihood).model

    def _project_runs(self, runs: list[RunPatterns]) -> tuple[Frames, BoolArray]:
        """Return the components in single precision, which halves a fit's time, and `is_start`."""
        axes = self.components_.T.astype(np.float32)
        frames = np.concatenate([run.patterns @ axes for run in runs])
        return frames, np.concatenate([run.is_start for run in runs])

    def _transform(self, subjects: Prepared[list[RunPatterns]]) -> FloatArray:
        model = GaussianHMM(*(getattr(self, f"{field.name}_") for field in fields(GaussianHMM)))
        axes = self.components_.T
        return average_run_features(
            subjects, lambda run: self._summarize_run(model, run, run.patterns @ axes)
        )

    def estimate_cost(self, shape: Shape) -> Cost:
        """Estimate the cost roughly, since the number of iterations depends on the data."""
        size, train_frames = min(self.n_components, shape.regions), shape.train * shape.frames
        frame_seconds = self.n_states * (3 * size**2 * SECONDS_PER_FLOP + 5e-8)
        fitted_frames = self.n_starts * INIT_ITERATIONS * min(train_frames, INIT_SAMPLE_FRAMES)
        fitted_frames += min(self.max_iterations, 80) * train_frames
        value_count = shape.people * shape.frames * shape.regions
        return Cost(
            prepare_seconds=5 * value_count * SECONDS_PER_VALUE,
            fit_seconds=fitted_frames * frame_seconds,
            apply_seconds=shape.people * (3e-4 + shape.frames * frame_seconds),
            memory_bytes=4 * value_count + 8 * train_frames * (size + 5 * self.n_states),
            features=self._count_features(size),
        )


# Training subjects switch states less often than others, so inner folds must fit their own model.
@stage(
    "hidden-markov",
    *MODEL_TRAITS,
    Trait.DESCRIBES,
    citation=AHRENDS_2025,
    families=("dynamic",),
    prose="The features were the expected occupancy, dwell times and transitions of the states of "
    "a hidden Markov model.",
)
class HiddenMarkov(MarkovMethod):
    """Occupancy, dwell time and transitions among the states of a hidden Markov model."""

    def _summarize_run(self, model: GaussianHMM, run: RunPatterns, frames: Frames) -> FloatArray:
        probabilities, transition_counts, _ = model.compute_posterior(frames, run.is_start)
        return summarize_dynamics(run, probabilities.sum(axis=0), transition_counts)


@stage(
    "hidden-markov-fisher",
    *MODEL_TRAITS,
    Trait.SHARES_OUTER_FIT,
    citation=AHRENDS_2025,
    families=("dynamic",),
    prose="The features were Fisher scores: the gradient of each run’s log-likelihood by the "
    "parameters of a hidden Markov model, normalised for the run’s length.",
)
class HiddenMarkovFisher(MarkovMethod):
    """The gradient of the log-likelihood by a hidden Markov model's parameters (Fisher kernel).

    The columns are for the initial probabilities, the transition probabilities, the means, and the
    covariances' upper triangles. They are divided by the run's numbers of segments, of transitions,
    of frames and of frames, so that they do not grow with its length.
    """

    def _summarize_run(self, model: GaussianHMM, run: RunPatterns, frames: Frames) -> FloatArray:
        initial, transitions, means, covariances = model.compute_gradient(frames, run.is_start)
        frame_count, segment_count = len(run.is_start), np.count_nonzero(run.is_start)
        is_upper = np.tri(len(self.components_), dtype=bool).T
        parts = [
            initial / segment_count,
            transitions / max(1, int(frame_count - segment_count)),
            means / frame_count,
            covariances[:, is_upper] / frame_count,
        ]
        return np.concatenate(parts, axis=None)

    def feature_names(self) -> tuple[str, ...]:
        """Return no names, since the gradient has thousands of entries."""
        return ()

    def _count_features(self, component_count: int) -> int:
        return self.n_states * (1 + self.n_states + component_count * (component_count + 3) // 2)


def _compute_whitened_axes(runs: list[RunPatterns], max_count: int) -> FloatArray:
    """Return the leading principal axes as rows, each divided by its standard deviation."""
    centred_runs = (run.patterns.astype(np.float64) for run in runs)
    scatter = sum(frames.T @ frames for frames in centred_runs)
    variances, vectors = np.linalg.eigh(scatter / sum(len(run.patterns) for run in runs))
    selected = np.flatnonzero(variances > MIN_VARIANCE_RATIO * variances[-1])[::-1][:max_count]
    if not len(selected):
        raise ValueError("expected a region that varies in a training run; all are constant")
    axes = vectors[:, selected].T
    # An eigenvector's sign is arbitrary, and would otherwise depend on the LAPACK build.
    signs = np.sign(axes[np.arange(len(axes)), abs(axes).argmax(axis=1)])
    whitened: FloatArray = axes * (signs / np.sqrt(variances[selected]))[:, None]
    return whitened
