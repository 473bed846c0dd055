"""The clients of the connectivity, features and classification services."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, override

import numpy as np

from fcbench.clients.calls import Server, StreamingCall, translate_contract_errors
from fcbench.clients.registry import ServiceRegistry
from fcbench.cohorts.array_store import ArrayReader, MemoryArray
from fcbench.cohorts.cohort import ScanSet
from fcbench_protos.v1.classification_pb2 import ClassifyRequest
from fcbench_protos.v1.classification_pb2_grpc import ClassificationServiceStub
from fcbench_protos.v1.connectivity_pb2 import ConnectRequest
from fcbench_protos.v1.connectivity_pb2_grpc import ConnectivityServiceStub
from fcbench_protos.v1.features_pb2 import DescribeRequest, ExtractRequest
from fcbench_protos.v1.features_pb2_grpc import FeaturesServiceStub
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.attributions import (
    Attribution,
    Description,
    FeatureSources,
    SelectedColumns,
)
from fcbench_services.domain.diagnostics import StageTiming, WorkOutcome
from fcbench_services.domain.layout import ConnectivityLayout, is_directed
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.splits import Covariates, Split
from fcbench_services.domain.stages import Candidate, Chain, StageInfo, StageSpec, View
from fcbench_services.rpc.channel import get_socket_path
from fcbench_services.rpc.codecs import (
    decode_attribution,
    decode_descriptions,
    decode_feature_sources,
    decode_person,
    decode_receipt,
    decode_timing,
    encode_candidate,
    encode_chain,
    encode_cohort,
    encode_person,
    encode_split,
    encode_stage,
    encode_view,
)
from fcbench_services.rpc.items import Item

FeatureTables = dict[int | None, FloatArray | str]
"""By permutation index. The key None marks a table that is valid for all permutations.

A string is a reference to a table that has stayed in its server.
"""


class StaticConnectivity(NamedTuple):
    """One subject's static connectivity. A symmetric matrix is stored as one triangle."""

    subject: Person
    """With empty `runs`."""
    constant_regions: Sequence[tuple[int, ...]]
    """For each run."""
    read_entries: ArrayReader
    """Runs × entries."""
    layout: ConnectivityLayout
    timing: StageTiming

    @classmethod
    def from_subject(cls, subject: Person, timing: StageTiming) -> Self:
        stack = np.stack([run.values for run in subject.runs])
        layout = replace(subject.layout, directed=not np.array_equal(stack, stack.mT))
        constant_regions = [run.constant_regions for run in subject.runs]
        read_entries = MemoryArray(layout.pack_matrices(stack))
        return cls(replace(subject, runs=()), constant_regions, read_entries, layout, timing)

    def unpack_subject(self) -> Person:
        matrices = self.layout.unpack_matrices(self.read_entries())
        runs = map(Run.from_array, matrices, self.constant_regions, strict=True)
        return replace(self.subject, runs=tuple(runs))


@dataclass(frozen=True, eq=False)
class EstimatedScans(ScanSet):
    """Scans with precomputed connectivity. Only other estimators need their series."""

    matrices: Mapping[StageSpec, Sequence[StaticConnectivity]] = field(default_factory=dict)
    """For each estimator and subject."""

    @override
    def select_subjects(self, rows: Iterable[int]) -> Self:
        rows = list(rows)
        matrices = {key: [values[row] for row in rows] for key, values in self.matrices.items()}
        return replace(super().select_subjects(rows if self.subjects else ()), matrices=matrices)


def estimate_matrices(
    services: ServiceRegistry, estimator: StageSpec, scans: ScanSet
) -> list[StaticConnectivity]:
    """Compute each subject's static connectivity in the connectivity service."""
    results, timing, info = [], StageTiming(estimator.name), services.stages[estimator.name]
    with translate_contract_errors(estimator.name):
        for item in _call_connectivity_service(services, estimator, scans):
            if item.name == "effort":  # It follows the subject that it measures.
                _accumulate_timing(timing, decode_timing(item.body))
            else:
                timing = StageTiming(estimator.name)
                _validate_layout(subject := decode_person(item), info, scans)
                results.append(StaticConnectivity.from_subject(subject, timing))
        _check_size("subjects", len(scans.subjects), len(results))
    return results


def _check_size(name: str, expected: object, actual: object) -> None:
    if actual != expected:
        raise ValueError(f"expected {expected} {name}; got {actual}")


def _validate_layout(subject: Person, info: StageInfo, scans: ScanSet) -> None:
    """Reject matrices whose edges would be dropped or misnamed by the catalogue's layout."""
    expected = info.directed or scans.subjects[0].directed, info.bands
    if (actual := (subject.directed, subject.bands)) != expected:
        raise ValueError(f"expected directed and bands to be {expected}; got {actual}")
    # Precomputed matrices were checked when they were read, with a tolerance for their rounding.
    must_be_symmetric = scans.kind is Kind.SERIES and not subject.directed
    if must_be_symmetric and any(is_directed(run.values) for run in subject.runs):
        raise ValueError("expected symmetric matrices, since `directed` is not set; got others")


def stream_connectivity(
    services: ServiceRegistry, estimator: StageSpec, scans: ScanSet, total_timing: StageTiming
) -> Iterator[Item]:
    """Yield each subject's connectivity as it arrives, and add its timing to `total_timing`."""
    if isinstance(scans, EstimatedScans) and estimator in scans.matrices:
        for connectivity in scans.matrices[estimator]:
            _accumulate_timing(total_timing, connectivity.timing)
            yield encode_person(connectivity.unpack_subject())
        return
    for response in _call_connectivity_service(services, estimator, scans):
        if response.name == "person":
            yield response
        else:
            _accumulate_timing(total_timing, decode_timing(response.body))


def _call_connectivity_service(
    services: ServiceRegistry, estimator: StageSpec, scans: ScanSet
) -> Iterator[Item]:
    server = services.select_server([estimator])
    rpc_method = ConnectivityServiceStub(server.channel).Connect
    with StreamingCall(server, rpc_method, ConnectRequest) as call:
        call.send_items([Item("estimator", encode_stage(estimator))])
        call.send_items(map(encode_person, scans.subjects))
        yield from call.finish_stream("person", "effort")


def _accumulate_timing(total_timing: StageTiming, timing: StageTiming) -> None:
    total_timing.seconds += timing.seconds
    total_timing.events.update(timing.events)


class FeaturesCall(StreamingCall):
    """An `Extract` call for one estimator's connectivity and the chains that start from it.

    The connectivity is streamed directly from the connectivity service.
    """

    def __init__(
        self,
        services: ServiceRegistry,
        server: Server,
        scans: ScanSet,
        covariates: Covariates,
        estimator: StageSpec,
        chains: Sequence[Chain],
    ) -> None:
        super().__init__(server, FeaturesServiceStub(server.channel).Extract, ExtractRequest)
        self._last_split: Split | None = None
        self._pending_row_counts: deque[int] = deque()
        self._chain_indices = {chain: index for index, chain in enumerate(chains)}
        self._connectivity_timing = StageTiming(estimator.name, once=True)
        self.send_items([encode_cohort(covariates, scans.regions.networks)])
        self.send_items(Item("chain", encode_chain(chain)) for chain in chains)
        self.send_items(stream_connectivity(services, estimator, scans, self._connectivity_timing))

    def request_tables(
        self, split: Split, chains: Sequence[Chain], destination: Server | None = None
    ) -> None:
        """Request the tables of `chains` on `split`. Several requests may be pending.

        Tables whose `destination` is this call's server may be returned as references.
        """
        # Behind a TCP address, a proxy may give each call to another process.
        is_local = get_socket_path(self.server.endpoint.address) is not None
        self._last_split = split
        self._pending_row_counts.append(len(split.rows))
        message, labels = encode_split(split)
        work = ExtractRequest.Work(
            split=message,
            chains=[self._chain_indices[chain] for chain in chains],
            by_reference=is_local and destination == self.server,
        )
        self.send_items([Item("work", work, labels)])

    @translate_contract_errors()
    def receive_tables(self, chains: Sequence[Chain]) -> list[tuple[FeatureTables, WorkOutcome]]:
        """Return each chain's tables and outcome for the oldest pending request."""
        tables: dict[int, FeatureTables] = defaultdict(dict)
        row_count = self._pending_row_counts.popleft()
        while (response := self.receive_item("table", "receipt")).name == "table":
            header = response.body
            if not (table := header.reference):
                table = response.get_array(np.float64, ndim=2)
                _check_size("rows", row_count, len(table))
            tables[header.chain][header.labelling if header.HasField("labelling") else None] = table
        _check_size("outcomes", len(chains), len(outcomes := decode_receipt(response.body)))
        results = []
        for chain, (timings, error) in zip(chains, outcomes, strict=True):
            if not ((chain_tables := tables[self._chain_indices[chain]]) or error):
                raise ValueError(f"expected a table or an error for {chain[0].name}; got neither")
            outcome = WorkOutcome((self._connectivity_timing, *timings), error)
            results.append((chain_tables, outcome))
        return results

    def select_split(self, split: Split) -> None:
        """Make `split` the last split, whose target the attributions read."""
        if split is not self._last_split:
            self.request_tables(split, [])
            self.receive_tables([])

    @translate_contract_errors()
    def fetch_feature_sources(self, chain: Chain) -> FeatureSources | None:
        self.send_items([Item("origins", self._chain_indices[chain])])
        return decode_feature_sources(self.receive_item("origins"))

    @translate_contract_errors()
    def fetch_attributions(
        self, selections: Sequence[tuple[Chain, IntArray]]
    ) -> list[Attribution | None]:
        """Attribute the selected columns of each chain, as fitted on the last split."""
        self.send_items(
            Item("trace", self._chain_indices[chain], columns) for chain, columns in selections
        )
        return [decode_attribution(self.receive_item("trace")) for _ in selections]


@translate_contract_errors()
def fetch_descriptions(
    services: ServiceRegistry,
    scans: ScanSet,
    covariates: Covariates,
    estimator: StageSpec,
    methods: Sequence[StageSpec],
    labels: IntArray,
) -> list[Description]:
    """Fetch each method's descriptive statistics, from a fit on all subjects."""
    server = services.select_server(methods)
    rpc_method = FeaturesServiceStub(server.channel).Describe
    with StreamingCall(server, rpc_method, DescribeRequest) as call:
        call.send_items([encode_cohort(covariates, scans.regions.networks)])
        call.send_items(Item("method", encode_stage(method)) for method in methods)
        call.send_items(
            stream_connectivity(services, estimator, scans, StageTiming(estimator.name))
        )
        call.send_items([Item("labels", DescribeRequest.Labels(), labels.astype(np.uint8))])
        descriptions = list(decode_descriptions(call.finish_stream("class_mean", "features")))
    _check_size("descriptions", len(methods), len(descriptions))
    return descriptions


class ClassificationCall(StreamingCall):
    """A `Classify` call, which scores `candidates` on the feature tables that it is sent."""

    def __init__(
        self, server: Server, covariates: Covariates, candidates: Sequence[Candidate]
    ) -> None:
        super().__init__(
            server, ClassificationServiceStub(server.channel).Classify, ClassifyRequest
        )
        self._pending_shapes: deque[tuple[int, ...]] = deque()
        self.send_items([encode_cohort(covariates, {})])
        self.send_items(Item("candidate", encode_candidate(candidate)) for candidate in candidates)

    def send_tables(
        self,
        sources: Iterable[tuple[int, FeatureTables]],
        *,
        persistent: bool = False,
        outer: bool = False,
    ) -> None:
        """Send each source's tables. `sources` is consumed lazily, during the upload."""

        def generate_items() -> Iterator[Item]:
            for source, tables in sources:
                for permutation_index, table in tables.items():
                    header = ClassifyRequest.Table(
                        source=source, labelling=permutation_index, lasting=persistent, outer=outer
                    )
                    if isinstance(table, str):
                        header.reference = table
                    yield Item("table", header, None if isinstance(table, str) else table)

        self.send_items(generate_items())

    def request_scores(
        self, split: Split, candidates: Sequence[int], *, retain_tables: bool = False
    ) -> None:
        """Request the scores of `candidates` on `split`. Several requests may be pending.

        With `retain_tables`, the split's tables also serve the next request on the same rows.
        """
        shape = len(split.train_labels), *split.target_type.score_shape, len(split.test)
        self._pending_shapes.append((len(candidates), *shape))
        message, labels = encode_split(split)
        work = ClassifyRequest.Work(
            split=message, candidates=candidates, retain_tables=retain_tables
        )
        self.send_items([Item("work", work, labels)])

    @translate_contract_errors()
    def receive_scores(self) -> tuple[FloatArray, list[WorkOutcome]]:
        """Return the oldest pending request's scores and outcomes.

        The scores are candidates × target permutations × (classes ×) test rows.
        """
        response, shape = self.receive_item("receipt"), self._pending_shapes.popleft()
        scores, outcomes = response.get_array(np.float64, len(shape)), decode_receipt(response.body)
        _check_size("scores", shape, scores.shape)
        _check_size("outcomes", len(scores), len(outcomes))
        is_finite = np.isfinite(scores).all(axis=tuple(range(1, scores.ndim)))
        if not all(outcomes[index].error for index in np.flatnonzero(~is_finite).tolist()):
            raise ValueError("expected finite scores or an error; got NaN or infinity")
        return scores, outcomes

    @translate_contract_errors()
    def fetch_importances(self, candidate: int) -> FloatArray | None:
        """Fetch each selected column's importance on the last split, if the predictor has any."""
        self.send_items([Item("importances", candidate)])
        response = self.receive_item("importances")
        return None if response.array is None else response.get_array(np.float64, ndim=1)

    @translate_contract_errors()
    def fetch_selections(self, views: Sequence[View]) -> list[SelectedColumns]:
        """Fetch the source columns of each view that reached the predictor on the last split."""
        self.send_items(Item("selection", encode_view(view)) for view in views)
        responses = (self.receive_item("selection") for _ in views)
        return [
            SelectedColumns(response.get_array(np.int64, ndim=1), np.array(response.body.signs))
            for response in responses
        ]
