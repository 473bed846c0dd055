"""Base classes of connectivity estimators: one matrix per run, or a sequence of windows."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.costs import SECONDS_PER_FLOP, SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.layout import ConnectivityLayout
from fcbench_services.domain.parameters import Duration, convert_to_frames
from fcbench_services.domain.people import Kind, Person, Run, find_constant_regions
from fcbench_services.domain.stages import Role, Trait
from fcbench_services.kernels.statistics import compute_correlation
from fcbench_services.stage import Transformer, parameter, stage


class ConnectivityEstimator(Transformer):
    """Base class of stateless estimators that process each subject independently."""

    role = Role.CONNECTIVITY
    takes = Kind.SERIES
    implied_traits = frozenset([Trait.TAKES_CHANGES])

    def _read_run(self, run: Run, subject: Person) -> Run:
        """Return the part of a run that the estimator uses. This reads a lazy run once."""
        return Run(run.values, run.valid, run.constant_regions)

    def _estimate(self, subject: Person) -> Person:
        raise NotImplementedError

    def estimate(self, person: Person) -> Person:
        """Return a copy of `person` whose runs hold connectivity."""
        is_precomputed = person.kind is Kind.MATRIX and Trait.TAKES_MATRICES in self.info.traits
        if person.kind is not self.takes and not is_precomputed:
            raise ValueError(f"{self.info.name} takes {self.takes}; got a {person.kind}")
        self.info.check_layout(person.directed, person.bands)
        runs = [self._read_run(run, person) for run in person.runs]
        marked = (replace(r, constant_regions=find_constant_regions(r, person.kind)) for r in runs)
        sessions = replace(person, runs=tuple(marked)).split_sessions()
        return replace(
            Person.from_sessions(list(map(self._estimate, sessions))),
            kind=self.gives,
            directed=self.info.directed or person.directed,
            bands=self.info.bands or person.bands,
        )

    def fit(self, X: object = None, y: object = None) -> Self:
        """Do nothing, since the estimator is stateless.

        Parameters
        ----------
        X, y : ignored

        Returns
        -------
        self
        """
        return self

    def transform(self, X: Iterable[Person | ArrayLike]) -> list[Person]:
        """Estimate each subject's connectivity.

        Parameters
        ----------
        X : iterable of Person, or of arrays of shape (n_frames, n_regions)

        Returns
        -------
        list of Person
            Each has its connectivity in `runs[i].values`.
        """
        self.check_parameters()
        return [self.estimate(Person.of(subject, self.takes)) for subject in X]


@stage(prose="Runs were cut to their first {frames}.")
class SeriesEstimator(ConnectivityEstimator):
    """Base class of estimators that take time series, of which they may use only the start."""

    frames: Duration | None = parameter(
        "Cut each run to this length; subjects with shorter scans are excluded",
        default=None,
        at_least=2,
    )

    def _get_frames(self) -> Duration | None:
        return self.frames

    def _read_run(self, run: Run, subject: Person) -> Run:
        run = super()._read_run(run, subject)
        if (frames := self._get_frames()) is None:
            return run
        if subject.kind is not Kind.SERIES:
            raise ValueError(f"frames applies to time series; got a {subject.kind}")
        frame_count = convert_to_frames(frames, subject.tr)
        # A sequence shows its own length, but a matrix of fewer frames would pass unnoticed.
        if (length := len(run.valid)) < frame_count and self.gives is not Kind.SEQUENCE:
            raise ValueError(f"frames must be at most the run's {length} frames; got {frame_count}")
        return run.truncate(frame_count)


class StaticEstimator(SeriesEstimator):
    """Base class of estimators that give one regions × regions matrix per run.

    Constant regions are omitted from the estimate. Their rows are those of the identity.
    """

    gives = Kind.MATRIX
    min_region_count = 2

    def _estimate_from_series(self, series: FloatArray) -> FloatArray:
        """Compute the matrix of a run's valid frames, by default from their correlations."""
        return self._estimate_from_correlation(compute_correlation(series))

    def _estimate_from_correlation(self, matrix: FloatArray) -> FloatArray:
        raise NotImplementedError

    def _estimate_varying(self, run: Run, subject: Person) -> FloatArray:
        """Compute the matrix, or one per band, of a run of `subject` without constant regions."""
        if subject.kind is Kind.MATRIX:
            return self._estimate_from_correlation(run.values)
        return self._estimate_from_series(run.values[run.valid])

    def _estimate(self, subject: Person) -> Person:
        runs = tuple(self._estimate_run(run, subject) for run in subject.runs)
        return replace(subject, runs=runs)

    def _estimate_run(self, run: Run, subject: Person) -> Run:
        if not run.constant_regions:
            return Run.from_array(self._estimate_varying(run, subject))

        def estimate(varying: IntArray) -> FloatArray:
            rows = varying if subject.kind is Kind.MATRIX else slice(None)
            selected = Run(run.values[rows].take(varying, axis=1), run.valid[rows])
            return self._estimate_varying(selected, subject)

        return self._embed_in_identity(run, estimate)

    def _embed_in_identity(self, run: Run, estimate: Callable[[IntArray], FloatArray]) -> Run:
        """Fill the identity with the matrices that `estimate` gives for the varying regions."""
        regions = np.arange(run.values.shape[1])
        matrices = np.broadcast_to(np.eye(len(regions)), self._get_shape(len(regions))).copy()
        varying = np.delete(regions, run.constant_regions)
        if len(varying) < self.min_region_count:
            return Run.from_array(matrices, tuple(regions.tolist()))
        matrices[..., varying[:, None], varying] = estimate(varying)
        return Run.from_array(matrices, run.constant_regions)

    def _get_shape(self, region_count: int) -> tuple[int, ...]:
        return ConnectivityLayout(region_count, bands=self.info.bands).matrix_shape

    def estimate_cost(self, shape: Shape) -> Cost:
        product_seconds = shape.frames * shape.regions**2 * SECONDS_PER_FLOP
        pass_seconds = 8 * (shape.frames + shape.regions) * shape.regions * SECONDS_PER_VALUE
        return Cost(prepare_seconds=shape.people * (product_seconds + pass_seconds))


@stage(prose="Only the first {n_windows} windows were kept.")
class DynamicEstimator(SeriesEstimator):
    """Base class of estimators that give a windows × edges sequence per run.

    The harness counts windows before any work starts, from the parameters `window` and `step`
    (1 where a stage has none): there are (frames − window) // step + 1 of them.
    """

    gives = Kind.SEQUENCE

    n_windows: int | None = parameter("Keep only the first windows", default=None, at_least=1)

    def _estimate_sequence(self, run: Run, tr: float | None) -> Run:
        """Compute windows × edges. A window with too few valid frames is masked and zero."""
        raise NotImplementedError

    def _get_step(self, tr: float | None) -> int:
        return 1

    def _estimate(self, subject: Person) -> Person:
        sequences = []
        for run in subject.runs:
            sequence = self._estimate_sequence(run, subject.tr).truncate(self.n_windows)
            if sequence.valid.any():
                sequences.append(replace(sequence, constant_regions=run.constant_regions))
        if not sequences:
            raise ValueError("a subject has no window with enough valid frames")
        return replace(subject, runs=tuple(sequences), step=self._get_step(subject.tr))

    def estimate_cost(self, shape: Shape) -> Cost:
        value_count = shape.windows * shape.regions**2
        seconds = shape.people * 3 * value_count * SECONDS_PER_VALUE
        return Cost(prepare_seconds=seconds, memory_bytes=16 * value_count)
