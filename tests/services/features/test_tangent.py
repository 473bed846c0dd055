import numpy as np
import pytest
from nilearn.connectome import ConnectivityMeasure
from scipy.linalg import expm, fractional_matrix_power, logm
from sklearn.pipeline import make_pipeline

from fcbench_services.connectivity.static import LedoitWolf
from fcbench_services.domain.diagnostics import collect_events
from fcbench_services.domain.layout import extract_upper_triangle
from fcbench_services.features import tangent
from fcbench_services.features.tangent import Tangent


def simulate_series(subject_count=12):
    random = np.random.default_rng(0)
    return [random.normal(size=(60, 8)) @ random.normal(size=(8, 8)) for _ in range(subject_count)]


def assert_agrees_with_nilearn(scans):
    scaled = [(x - x.mean(axis=0)) / x.std(axis=0) for x in scans]
    expected = ConnectivityMeasure(kind="tangent").fit(scaled[3:]).transform(scaled)
    actual = make_pipeline(LedoitWolf(), Tangent()).fit(scans[3:]).transform(scans)
    np.testing.assert_allclose(actual, extract_upper_triangle(expected), atol=1e-4)


def test_transform_matches_nilearn():
    assert_agrees_with_nilearn(simulate_series())


def test_transform_matches_nilearn_on_real_series(real_data):
    scans = [np.loadtxt(f) for f in sorted((real_data / "abide1/rois_aal").glob("NYU*"))[:20]]
    assert_agrees_with_nilearn(scans)


@pytest.mark.parametrize("subject_count", [2, 12, 300])
def test_training_features_have_zero_mean(subject_count):
    features = Tangent(tolerance=1e-11).fit_transform(
        LedoitWolf().transform(simulate_series(subject_count))
    )
    np.testing.assert_allclose(features.mean(axis=0), 0, atol=1e-9)


def test_geometric_mean_is_affine_invariant():
    covariances = np.array([np.cov(x.T) for x in simulate_series()])
    mixing = np.random.default_rng(1).normal(size=(8, 8)) + 3 * np.eye(8)
    mixed = Tangent(tolerance=1e-10).fit(mixing @ covariances @ mixing.T).mean_
    unmixed = Tangent(tolerance=1e-10).fit(covariances).mean_
    np.testing.assert_allclose(mixed, mixing @ unmixed @ mixing.T, rtol=1e-5, atol=1e-6)


def simulate_covariances(shrinkage=None, subject_count=10):
    random = np.random.default_rng(2)
    scans = [random.normal(size=(30, 40)) for _ in range(subject_count)]
    return np.array([p.runs[0].values for p in LedoitWolf(shrinkage=shrinkage).transform(scans)])


@pytest.mark.filterwarnings("ignore:logm result may be inaccurate")
@pytest.mark.parametrize("shrinkage", [0.1, 1e-6], ids=["single", "ill-conditioned"])
def test_log_euclidean_reference_matches_definition(shrinkage):
    covariances = simulate_covariances(shrinkage)
    mean = expm(np.mean([logm(matrix) for matrix in covariances[3:]], axis=0))
    whitening = fractional_matrix_power(mean, -0.5)
    expected = extract_upper_triangle(
        np.array([logm(whitening @ c @ whitening) for c in covariances])
    )
    actual = Tangent(reference="log-euclidean").fit(covariances[3:]).transform(covariances)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("reference", ["geometric", "log-euclidean"])
def test_single_precision_is_independent_of_batch_and_cohort(reference):
    covariances = simulate_covariances(0.1)
    cohort = Tangent().prepare(covariances)
    batched = Tangent(reference=reference).fit(cohort.take(np.arange(7))).transform(cohort)
    fitted = Tangent(reference=reference).fit(covariances[:7])
    np.testing.assert_array_equal(batched, [fitted.transform([c])[0] for c in covariances])


@pytest.mark.parametrize(
    ("shrinkage", "max_scale"), [(0.1, 1), (0.1, 1e8), (1e-3, 1), (1e-7, 1), (1, 1)]
)
@pytest.mark.parametrize("subject_count", [1, 2, 10])
def test_geometric_mean_has_zero_gradient_for_any_spread(shrinkage, max_scale, subject_count):
    scales = np.geomspace(1, max_scale, subject_count)[:, None, None]
    covariances = scales * simulate_covariances(shrinkage, subject_count)
    with collect_events() as events:
        whitening = Tangent().fit(covariances).whitening_
    values, vectors = np.linalg.eigh(whitening @ covariances @ whitening)
    gradient = np.mean(vectors * np.log(values)[:, None] @ vectors.mT, axis=0)
    assert not events
    assert np.linalg.norm(gradient) < 2 * Tangent().tolerance * gradient.size


def test_approximate_gradients_leave_one_exact_pass_on_real_series(real_data, monkeypatch):
    paths = sorted((real_data / "abide1/rois_aal").glob("NYU*"))
    subjects = LedoitWolf().transform(np.loadtxt(path) for path in paths)
    monkeypatch.setattr(tangent, "MAX_PASSES", 1)
    with collect_events() as events:
        Tangent().fit(subjects)
    assert not events


def test_fit_counts_unconverged_mean():
    with collect_events() as events:
        Tangent(tolerance=1e-30).fit(LedoitWolf().transform(simulate_series()))
    assert events == {"unconverged_means": 1}
