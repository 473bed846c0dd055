"""The feature method that passes time series on to a predictor."""

from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.costs import SECONDS_PER_VALUE, Cost, Shape
from fcbench_services.domain.people import Kind, Person, SubjectSeries, pack_series
from fcbench_services.domain.stages import Trait
from fcbench_services.features.method import FeatureMethod, Prepared
from fcbench_services.stage import stage


# It learns nothing, but rows are padded to the longest, so all subjects must be in one table.
@stage(
    "whole-series",
    Trait.LEARNS,
    Trait.SHARES_OUTER_FIT,
    families=("static",),
    prose="The predictor received each run’s valid frames.",
)
class WholeSeries(FeatureMethod[SubjectSeries]):
    """Each run's valid frames, for a predictor that takes series."""

    takes = Kind.SERIES
    gives = Kind.SERIES
    # Frames of different sessions do not correspond, so they cannot be subtracted.
    implied_traits = frozenset()

    def reduce(self, subject: Person) -> SubjectSeries:
        return [run.values[run.valid] for run in subject.runs]

    def _transform(self, subjects: Prepared[SubjectSeries]) -> FloatArray:
        return pack_series(list(subjects))

    def estimate_cost(self, shape: Shape) -> Cost:
        width = shape.frames * shape.regions
        values = shape.people * width
        seconds = 2 * values * SECONDS_PER_VALUE
        return Cost(apply_seconds=seconds, memory_bytes=24 * values, features=width)
