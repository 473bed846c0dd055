"""The gRPC servicer, which decodes requests, delegates the work, and encodes the responses."""

# The contract names the methods.
# ruff: noqa: N802

import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields

import numpy as np
from grpc import ServicerContext

from fcbench_protos.v1.catalogue_pb2 import (
    EstimateRequest,
    EstimateResponse,
    ListGpusResponse,
    ListStagesResponse,
)
from fcbench_protos.v1.classification_pb2 import ClassifyResponse
from fcbench_protos.v1.connectivity_pb2 import ConnectResponse
from fcbench_protos.v1.features_pb2 import DescribeResponse, ExtractResponse
from fcbench_services.connectivity.base import ConnectivityEstimator
from fcbench_services.domain.arrays import FloatArray
from fcbench_services.domain.costs import Shape
from fcbench_services.domain.diagnostics import StageTiming, WorkOutcome
from fcbench_services.domain.limits import check_array_size
from fcbench_services.domain.people import Kind
from fcbench_services.domain.stages import StageSpec
from fcbench_services.domain.windows import compute_window_mask
from fcbench_services.kernels.backend import get_backend
from fcbench_services.pipeline.extraction import FeatureExtractor
from fcbench_services.pipeline.scoring import CandidateScorer
from fcbench_services.registry import StageRegistry
from fcbench_services.rpc import codecs
from fcbench_services.rpc.items import Item, StreamMessage, open_stream, pack_items
from fcbench_services.rpc.statuses import serve_call
from fcbench_services.stage import Phase

Requests = Iterator[StreamMessage]

_referenced_tables: dict[str, FloatArray] = {}
"""The tables that open `Extract` calls pass to `Classify` calls in this process, without a copy."""


@dataclass
class Servicer:
    """Implements the whole contract. A server exposes only the calls of its own services."""

    registry: StageRegistry

    def ListStages(self, request: object, context: ServicerContext) -> ListStagesResponse:
        infos = (stage.info for stage in self.registry.stages.values())
        return ListStagesResponse(stages=map(codecs.encode_stage_info, infos))

    def ListGpus(self, request: object, context: ServicerContext) -> ListGpusResponse:
        with serve_call(context):
            gpus = get_backend().list_gpus()
            return ListGpusResponse(gpus=[ListGpusResponse.Gpu(**gpu._asdict()) for gpu in gpus])

    def Estimate(self, request: EstimateRequest, context: ServicerContext) -> EstimateResponse:
        with serve_call(context):
            spec = self.registry.validate_spec(codecs.decode_stage(request.stage))
            shape = Shape(**{field.name: getattr(request, field.name) for field in fields(Shape)})
            if min(shape.people, shape.train, shape.regions) < 1:
                raise ValueError(f"expected people, train and regions of at least 1; got {shape}")
            return EstimateResponse(
                prepare_key=repr(self.registry.restrict_to_phase(Phase.PREPARE, spec)),
                fit_key=repr(self.registry.restrict_to_phase(Phase.FIT, spec)),
                **asdict(self.registry.build(spec).estimate_cost(shape)),
            )

    def Connect(self, requests: Requests, context: ServicerContext) -> Iterator[ConnectResponse]:
        with serve_call(context):
            header, batches = open_stream(requests, "estimator")
            requested = codecs.decode_stage(header.body)
            spec = self.registry.validate_spec(requested, ConnectivityEstimator)
            estimator = self.registry.build(spec)
            for items in batches:
                yield from pack_items(ConnectResponse, _connect_items(estimator, spec, items))

    def Extract(self, requests: Requests, context: ServicerContext) -> Iterator[ExtractResponse]:
        with serve_call(context) as check_cancelled, ExitStack() as cleanup:
            header, batches = open_stream(requests, "cohort")
            covariates, networks = codecs.decode_cohort(header)
            extractor = FeatureExtractor(self.registry, covariates, check_cancelled)
            for items in batches:
                responses = _extract_items(extractor, items, networks, cleanup)
                yield from pack_items(ExtractResponse, responses)

    def Describe(self, requests: Requests, context: ServicerContext) -> Iterator[DescribeResponse]:
        with serve_call(context) as check_cancelled:
            header, batches = open_stream(requests, "cohort")
            covariates, networks = codecs.decode_cohort(header)
            extractor = FeatureExtractor(self.registry, covariates, check_cancelled)
            for items in batches:
                yield from pack_items(DescribeResponse, _describe_items(extractor, items, networks))

    def Classify(self, requests: Requests, context: ServicerContext) -> Iterator[ClassifyResponse]:
        with serve_call(context) as check_cancelled:
            header, batches = open_stream(requests, "cohort")
            covariates, _ = codecs.decode_cohort(header)
            scorer = CandidateScorer(self.registry, covariates, check_cancelled)
            for items in batches:
                yield from pack_items(ClassifyResponse, _classify_items(scorer, items))


def _connect_items(
    estimator: ConnectivityEstimator, spec: StageSpec, items: Iterable[Item]
) -> Iterator[Item]:
    for subject in map(codecs.decode_person, items):
        matrix_count = len(subject.runs)
        if estimator.gives is Kind.SEQUENCE:
            masks = (compute_window_mask(spec, run.valid, subject.tr) for run in subject.runs)
            matrix_count = sum(map(len, masks))
        check_array_size((matrix_count, subject.n_regions, subject.n_regions // 2))
        with (timing := StageTiming(spec.name, once=True)).measure():
            connectivity = estimator.estimate(subject)
        yield codecs.encode_person(connectivity)
        yield Item("effort", codecs.encode_timing(timing))


def _extract_items(
    extractor: FeatureExtractor,
    items: Iterable[Item],
    networks: codecs.Networks,
    cleanup: ExitStack,
) -> Iterator[Item]:
    for item in items:
        match item.expect("chain", "person", "work", "origins", "trace").name:
            case "chain":
                extractor.add_chain(codecs.decode_chain(item.body))
            case "person":
                extractor.add_subject(codecs.decode_person(item, networks))
            case "work":
                yield from _extract_tables(extractor, item, cleanup)
            case "origins":
                yield codecs.encode_feature_sources(extractor.get_feature_sources(item.body))
            case "trace":
                columns = item.get_array(np.int64, ndim=1)
                yield codecs.encode_attribution(extractor.attribute_features(item.body, columns))


def _extract_tables(extractor: FeatureExtractor, work: Item, cleanup: ExitStack) -> Iterator[Item]:
    outcomes: dict[int, WorkOutcome] = {}
    split, chains = codecs.decode_split(work, extractor.n_subjects), work.body.chains
    for chain, permutation_index, values in extractor.extract_split(split, chains, outcomes):
        table = ExtractResponse.Table(chain=chain, labelling=permutation_index)
        if work.body.by_reference:
            table.reference = secrets.token_hex()  # The server's other clients cannot guess it.
            # A transferred array is in row-major order, on which BLAS's rounding depends.
            _referenced_tables[table.reference] = np.ascontiguousarray(values, np.float64)
            cleanup.callback(_referenced_tables.pop, table.reference, None)
        yield Item("table", table, None if table.reference else values)
    yield Item("receipt", codecs.encode_receipt([outcomes[chain] for chain in chains]))


def _describe_items(
    extractor: FeatureExtractor, items: Iterable[Item], networks: codecs.Networks
) -> Iterator[Item]:
    for item in items:
        match item.expect("method", "person", "labels").name:
            case "method":
                extractor.add_chain((codecs.decode_stage(item.body),))
            case "person":
                extractor.add_subject(codecs.decode_person(item, networks))
            case "labels":
                labels = codecs.decode_labels(item, extractor.n_subjects, ndim=1)
                for description in extractor.describe_methods(labels):
                    yield from codecs.encode_description(description)


def _classify_items(scorer: CandidateScorer, items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        match item.expect("candidate", "table", "work", "selection", "importances").name:
            case "candidate":
                scorer.add_candidate(codecs.decode_candidate(item.body))
            case "table":
                _add_table(scorer, item)
            case "work":
                split = codecs.decode_split(item, scorer.n_subjects)
                scores, outcomes = scorer.score_split(
                    split, item.body.candidates, retain_tables=item.body.retain_tables
                )
                yield Item("receipt", codecs.encode_receipt(outcomes), scores)
            case "selection":
                columns, signs = scorer.get_selected_columns(codecs.decode_view(item.body))
                yield Item("selection", ClassifyResponse.Selection(signs=signs.tolist()), columns)
            case "importances":
                yield Item("importances", item.body, scorer.get_importances(item.body))


def _add_table(scorer: CandidateScorer, item: Item) -> None:
    table = item.body
    values = _referenced_tables.pop(table.reference, None)
    if not table.reference:
        values = item.get_array(np.float64, ndim=2)
    if values is None:
        raise ValueError("expected an unused `reference` of an open Extract call; got another")
    permutation_index = table.labelling if table.HasField("labelling") else None
    scorer.add_table(
        table.source, permutation_index, values, persistent=table.lasting, outer=table.outer
    )
