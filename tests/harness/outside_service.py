"""A features service written against the contract alone, as one in another language would be."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import override

import grpc
import numpy as np

from fcbench_protos.v1 import array_pb2, catalogue_pb2, cohort_pb2, stage_pb2
from fcbench_protos.v1 import catalogue_pb2_grpc as catalogue
from fcbench_protos.v1 import features_pb2_grpc as features
from fcbench_protos.v1.features_pb2 import ExtractResponse


class Catalogue(catalogue.CatalogueServiceServicer):
    @override
    def ListStages(self, request, context):
        method = catalogue_pb2.StageInfo(
            name="centred-strength",
            role=catalogue_pb2.ROLE_FEATURES,
            takes=cohort_pb2.KIND_MATRIX,
            gives=cohort_pb2.KIND_FEATURES,
            version="1",
            traits=[catalogue_pb2.TRAIT_LEARNS],
        )
        return catalogue_pb2.ListStagesResponse(stages=[method])


class Features(features.FeaturesServiceServicer):
    """Arrays here are small, so none is cut into parts. `corrupt` may change each table."""

    def __init__(self, corrupt):
        self._corrupt = corrupt

    @override
    def Extract(self, request_iterator, context):
        strengths = []
        for item in (item for request in request_iterator for item in request.items):
            if item.HasField("person"):
                regions = item.array.shape[1]
                runs = np.frombuffer(item.array.data, "<f8").reshape(-1, regions, regions)
                strengths.append(runs.sum(axis=2).mean(axis=0))
            elif item.HasField("work"):
                split, all_strengths = item.work.split, np.array(strengths)
                mean = all_strengths[split.train].mean(axis=0)
                table = self._corrupt(all_strengths[[*split.train, *split.test]] - mean)
                array = array_pb2.Array(
                    dtype=array_pb2.D_TYPE_FLOAT64, shape=table.shape, data=table.tobytes()
                )
                response = ExtractResponse()
                for chain in item.work.chains:
                    response.items.add(table=ExtractResponse.Table(chain=chain), array=array)
                outcomes = [stage_pb2.Receipt.Outcome() for _ in item.work.chains]
                response.items.add(receipt=stage_pb2.Receipt(outcomes=outcomes))
                yield response


@contextmanager
def run_outside_service(corrupt=lambda table: table):
    """Yield the address of the service."""
    server = grpc.server(ThreadPoolExecutor(8))
    catalogue.add_CatalogueServiceServicer_to_server(Catalogue(), server)
    features.add_FeaturesServiceServicer_to_server(Features(corrupt), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield address
    finally:
        server.stop(None)
