import numpy as np
from scipy.linalg import fractional_matrix_power, logm

from fcbench_services.kernels.geometric_mean import approximate_gradient


def test_approximate_gradient_is_close_for_each_band_with_unequal_run_counts():
    random = np.random.default_rng(0)
    series = [random.normal(size=(3, run_count, 2, 20, 6)) for run_count in (1, 2)]
    batches = [values.mT @ values for values in series]
    means = batches[0].mean(axis=(0, 1))
    whitenings = np.array([fractional_matrix_power(mean, -0.5) for mean in means])
    expected = np.mean(
        [logm(whitenings @ batch @ whitenings).mean(axis=(0, 1)) for batch in batches], axis=0
    )
    np.testing.assert_allclose(
        approximate_gradient(batches, means, whitenings, 5), expected, atol=2e-3
    )
