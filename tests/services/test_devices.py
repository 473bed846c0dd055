"""The GPU's code path against the CPU's: with PyTorch on the CPU, and on a GPU if there is one."""

import pickle

import grpc
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import ortho_group
from sklearn.base import clone

from fcbench_protos.v1.catalogue_pb2 import ListGpusRequest
from fcbench_protos.v1.catalogue_pb2_grpc import CatalogueServiceStub
from fcbench_protos.v1.features_pb2 import ExtractRequest
from fcbench_protos.v1.features_pb2_grpc import FeaturesServiceStub
from fcbench_services.classification.linear import Logistic, Ridge, RidgeRegression
from fcbench_services.classification.networks.estimators import (
    BrainNetCNN,
    BrainNetworkTransformer,
    MeanMLP,
)
from fcbench_services.classification.views import FeatureBlock, Views
from fcbench_services.connectivity.static import LedoitWolf
from fcbench_services.domain.devices import CPU, Device, use_device
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.splits import Covariates, Split
from fcbench_services.domain.stages import StageSpec
from fcbench_services.features.fourier import TwoDirectionalPCA
from fcbench_services.features.tangent import Tangent
from fcbench_services.kernels import eigensolvers
from fcbench_services.kernels.backend import NUMPY, get_backend
from fcbench_services.kernels.logarithms import compute_logarithms, compute_whitened_logarithms
from fcbench_services.rpc.channel import Endpoint
from fcbench_services.rpc.codecs import encode_chain, encode_cohort, encode_person, encode_split
from fcbench_services.rpc.items import Item, pack_items, unpack_items
from tests.services.rpc.servers import run_server

torch = pytest.importorskip("torch")

KINDS = ["torch-cpu", *["cuda"] * torch.cuda.is_available()]
SIZE = 12
ROTATION = ortho_group.rvs(SIZE, random_state=0)


@pytest.fixture(params=KINDS)
def device(request, monkeypatch):
    """Return a device that takes work of any size, in batches of a few matrices."""
    monkeypatch.setattr(torch.Tensor, "__array__", None)  # NumPy cannot read a GPU's memory.
    with use_device(Device(request.param)):
        monkeypatch.setattr(get_backend(), "min_flop_count", 0)
        monkeypatch.setattr(get_backend(), "batch_bytes", 10 * 8 * SIZE**2)
    return Device(request.param)


@pytest.fixture
def backend(device):
    with use_device(device):
        return get_backend()


def compute_on_both(device, compute):
    with use_device(device):
        actual = compute()
    return actual, compute()


def build_matrix(eigenvalues):
    return ROTATION * eigenvalues @ ROTATION.T


def simulate_covariances(subject_count):
    """Simulate subjects of one to three runs, some of which have a constant region."""
    random, subjects = np.random.default_rng(0), []
    for index in range(subject_count):
        runs = random.normal(size=(1 + index % 3, 40, SIZE)) @ random.normal(size=(SIZE, SIZE))
        if index % 4 == 0:
            runs[0, :, index % SIZE] = 0
        subjects.append(Person(tuple(map(Run.from_array, runs))))
    return LedoitWolf().transform(subjects)


def test_logarithm_series_recovers_known_spectra_independently_of_batch(backend):
    conditions = np.array([1, 10, 1e3, 1e6, 1e9, 1e12])
    spectra = [3e-4 * np.geomspace(1, condition, SIZE) for condition in conditions]
    matrices = backend.to_device(np.stack([build_matrix(values) for values in spectra]))
    actual = backend.to_host(compute_logarithms(matrices, backend))
    for index, (values, condition) in enumerate(zip(spectra, conditions, strict=True)):
        tolerance = 1e-11 + 1e-15 * condition  # The input's own rounding grows like this.
        assert_allclose(actual[index], build_matrix(np.log(values)), rtol=0, atol=tolerance)
        single = backend.to_host(compute_logarithms(matrices[index : index + 1], backend))
        assert_allclose(actual[index], single[0], rtol=0, atol=tolerance / 100)


@pytest.mark.parametrize("smallest", [-0.5, -1e-9])
def test_logarithm_series_rejects_indefinite_matrix(backend, smallest):
    matrices = np.stack([np.eye(SIZE), build_matrix(np.linspace(smallest, 2, SIZE))])
    with pytest.raises(ValueError, match="expected a positive-definite matrix"):
        compute_logarithms(backend.to_device(matrices), backend)


def test_single_precision_logarithms_match_eigendecomposition_in_any_condition(backend):
    spectra = [np.geomspace(0.1, top, SIZE) for top in (0.1, 1, 30, 500, 1e5, 1e9)]
    arrays = np.stack([build_matrix(values) for values in spectra]), np.eye(SIZE)
    for each in (backend, NUMPY):
        actual = compute_whitened_logarithms(*map(each.to_device, arrays), each, single=True)
        expected = [build_matrix(np.log(values)) for values in spectra]
        assert_allclose(each.to_host(actual), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("reference", ["geometric", "log-euclidean"])
def test_tangent_matches_cpu_with_runs_and_constant_regions(device, reference):
    subjects, method = simulate_covariances(20), Tangent(reference=reference, tolerance=1e-10)
    actual, expected = compute_on_both(
        device, lambda: method.fit(subjects[:15], impute=False).transform(subjects)
    )
    assert np.isnan(expected).any()
    assert_allclose(actual, expected, atol=1e-7)


def test_tangent_matches_cpu_in_single_precision(device):
    subjects = LedoitWolf(shrinkage=0.1).transform(
        np.random.default_rng(0).normal(size=(9, 30, 40))
    )
    actual, expected = compute_on_both(device, lambda: Tangent().fit_transform(subjects))
    assert_allclose(actual, expected, atol=1e-4)


def test_tangent_matches_cpu_with_bands(device):
    series = np.random.default_rng(0).normal(size=(20, 2, 9, 3))
    runs = (Run.from_array(matrices) for matrices in series.mT @ series)
    subjects = [Person((run,), kind=Kind.COVARIANCE, bands=("low", "high")) for run in runs]
    actual, expected = compute_on_both(device, lambda: Tangent().fit_transform(subjects))
    assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("edge_count", [6, 120], ids=["edge side", "Gram side"])
def test_2d2pca_matches_cpu_up_to_signs(device, edge_count):
    subjects = np.random.default_rng(0).normal(size=(12, 6, edge_count))
    actual, expected = compute_on_both(
        device, lambda: TwoDirectionalPCA().fit(subjects[:9]).transform(subjects)
    )
    assert_allclose(actual * np.sign(actual[0] * expected[0]), expected, atol=1e-9)


def test_lanczos_recovers_known_eigenpairs(backend, monkeypatch):
    monkeypatch.setattr(eigensolvers, "_is_lanczos_faster", lambda *sizes: True)
    values, vectors = 1 / np.arange(5.0, 505) ** 2, ortho_group.rvs(500, random_state=0)
    solver = eigensolvers.Lanczos(backend.to_device(vectors.T * values @ vectors), backend)
    actual = solver.compute_eigenpairs(0.5)
    assert_allclose(actual.values, values[:5], rtol=1e-11)
    assert_allclose(np.abs(actual.vectors @ vectors.T), np.eye(5, 500), atol=1e-10)


@pytest.mark.parametrize("shape", [(40, 60), (300, 5)], ids=["dual", "primal"])
@pytest.mark.parametrize("model", [Ridge(class_weight="balanced"), Logistic(), RidgeRegression()])
def test_linear_models_match_cpu(device, model, shape):
    table = np.random.default_rng(0).normal(size=shape)
    target = (table[10:, :2].sum(axis=1) > 0.5).astype(int)
    actual, expected = compute_on_both(
        device, lambda: clone(model).fit(table[10:], target).compute_scores(table[:10])
    )
    assert_allclose(actual, expected, atol=1e-8)


def test_ridge_permutations_match_cpu(device):
    random = np.random.default_rng(0)
    tables, targets = random.normal(size=(2, 20, 30)), random.normal(size=(3, 20))

    def score_permutations():
        train, test = (Views([FeatureBlock(table)]) for table in tables)
        return RidgeRegression().score_permutations(train, targets, test)

    assert_allclose(*compute_on_both(device, score_permutations), atol=1e-10)


def test_ridge_rejects_singular_system(device):
    with use_device(device), pytest.raises(ValueError, match="Lower C"):
        Ridge(C=1e30).fit(np.ones((4, 6)), [0, 1, 0, 1])


def test_stages_fitted_on_device_are_saved_without_it(device):
    sequences = np.random.default_rng(0).normal(size=(12, 6, 120))
    for method, inputs in ((Tangent(), simulate_covariances(8)), (TwoDirectionalPCA(), sequences)):
        cohort = method.prepare(inputs)
        with use_device(device):
            expected = method.fit_transform(cohort)
            saved = pickle.dumps(method)
        assert b"torch" not in saved
        assert_allclose(pickle.loads(saved).transform(inputs), expected, atol=1e-5)
        assert_allclose(method.transform(cohort), expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore::fcbench_services.domain.diagnostics.StageWarning")
@pytest.mark.parametrize("network", [BrainNetCNN, BrainNetworkTransformer, MeanMLP])
def test_network_trained_on_device_scores_equally_on_cpu(device, network):
    inputs = np.random.default_rng(0).normal(size=(20, 30, 6))
    if network is not MeanMLP:
        inputs = np.array([np.corrcoef(series.T) for series in inputs])
    with use_device(device):
        model = network(max_epochs=2).fit(inputs, np.arange(20) % 2)
    assert_allclose(*compute_on_both(device, lambda: model.decision_function(inputs)), atol=1e-10)


def test_server_computes_on_device_of_each_call(device):
    subjects, rows = simulate_covariances(8), np.arange(8)
    message, labels = encode_split(Split(rows[:6], rows[6:], rows[None, :6] % 2))
    items = [
        encode_cohort(Covariates(np.empty((8, 0)), np.zeros(8, int)), {}),
        Item("chain", encode_chain((StageSpec("tangent"),))),
        *map(encode_person, subjects),
        Item("work", ExtractRequest.Work(split=message, chains=[0]), labels),
    ]
    expected = compute_on_both(
        device, lambda: Tangent().fit(subjects[:6], impute=False).transform(subjects)
    )
    assert not np.array_equal(*expected, equal_nan=True)
    with run_server(["features"]) as address, Endpoint(address).open_channel() as channel:
        for requested, features in zip((device, CPU), expected, strict=True):
            responses = FeaturesServiceStub(channel).Extract(
                pack_items(ExtractRequest, items),
                metadata=Endpoint(address, device=requested).metadata,
            )
            table, _ = unpack_items(responses)
            assert_array_equal(table.array, features)


def test_list_gpus_reports_cards_or_their_absence():
    with run_server([]) as address, Endpoint(address).open_channel() as channel:

        def list_gpus(device):
            stub, metadata = CatalogueServiceStub(channel), [("fcbench-device", device)]
            return [gpu.name for gpu in stub.ListGpus(ListGpusRequest(), metadata=metadata).gpus]

        assert list_gpus("cpu") == list_gpus("torch-cpu:3") == []
        with pytest.raises(grpc.RpcError, match="expected a device among cpu, cuda"):
            list_gpus("tpu")
        if "cuda" in KINDS:
            assert torch.cuda.get_device_name() in list_gpus("cuda:7")
        else:
            with pytest.raises(grpc.RpcError, match="finds no CUDA GPU"):
                list_gpus("cuda")


def test_backend_wraps_device_number_around_gpu_count(monkeypatch):
    from fcbench_services.kernels.torch_backend import TorchBackend

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    devices = [TorchBackend(Device("cuda", number)).device for number in range(4)]
    assert devices == ["cuda:0", "cuda:1", "cuda:2", "cuda:0"]
