"""Time `fourier-2d2pca` on NYU's children against NumPy and scikit-learn, and measure reuse.

The baseline uses the standard optimisations: half spectra, computed once, and PCA through one Gram
matrix for all folds. scikit-learn's `PCA`, which uses none, is timed for one fold.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from joblib import Parallel, delayed
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import rfft
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectFpr
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

import fcbench
from benchmarks.cohorts import get_abide_dataset, get_nyu_children_dataset
from benchmarks.measure import print_table, time_best_run
from benchmarks.timing import time_run_command, time_services
from fcbench.estimators import SlidingWindow, TwoDirectionalPCA
from fcbench.evaluation.evaluation import Evaluation
from fcbench.session import open_session
from fcbench.study.study import load_study

# The baseline has no rule for constant regions, so subjects with one are excluded.
DATASET = get_nyu_children_dataset() | {"max_dead_regions": 0}
STUDY = {"datasets": [DATASET], "methods": ["fourier-2d2pca"], "workers": 2}
STUDY |= {"threshold": "native"}  # Like the baseline, it then needs no inner folds.


def compute_spectra(series: np.ndarray, window: int, step: int) -> np.ndarray:
    """Compute frequencies × edges. The factor √2 accounts for each bin's mirror image."""
    windows = sliding_window_view(series, window, axis=0)[::step]
    centred = windows - windows.mean(axis=2, keepdims=True)
    normalized = normalize(centred.reshape(-1, window)).reshape(centred.shape)
    edges = (normalized @ normalized.mT)[:, *np.triu_indices(series.shape[1], k=1)]
    half = np.abs(rfft(edges, axis=0))
    half[1 : (len(edges) + 1) // 2] *= np.sqrt(2)
    return half


def compute_gram(matrices: np.ndarray) -> np.ndarray:
    columns = np.concatenate(matrices)
    return (columns @ columns.T).reshape(2 * matrices.shape[:2])


def compute_leading_eigenpairs(scatter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = (part[..., ::-1] for part in np.linalg.eigh(scatter))
    count = np.searchsorted(values.cumsum(), 0.95 * values.sum()) + 1
    return values[:count], vectors[:, :count]


def transform_with_gram(gram: np.ndarray, train: np.ndarray) -> np.ndarray:
    products = gram[:, :, train]
    products -= products.mean(axis=2, keepdims=True)
    block = products[train] - products[train].mean(axis=0)
    _, temporal = compute_leading_eigenpairs(np.einsum("papb->ab", block))
    values, vectors = compute_leading_eigenpairs(block.reshape(len(train) * gram.shape[1], -1))
    mixed = temporal.T @ products.reshape(*gram.shape[:2], -1)
    return (np.concatenate(mixed) @ (vectors / np.sqrt(values))).reshape(len(gram), -1)


def transform_with_pca(matrices: np.ndarray, train: np.ndarray) -> np.ndarray:
    centred = matrices[train] - matrices[train].mean(axis=0)
    spatial = PCA(0.95, svd_solver="full").fit(np.concatenate(centred)).components_
    _, temporal = compute_leading_eigenpairs((centred @ centred.mT).sum(axis=0))
    return (np.concatenate(temporal.T @ matrices) @ spatial.T).reshape(len(matrices), -1)


def score_fold(gram: np.ndarray, labels: np.ndarray, train, test) -> np.ndarray:
    features = transform_with_gram(gram, train)
    model = make_pipeline(SelectFpr(alpha=0.01), StandardScaler(), SVC(kernel="linear"))
    return model.fit(features[train], labels[train]).decision_function(features[test])


def compute_cohort_spectra(evaluation: Evaluation, window: int, step: int) -> np.ndarray:
    return np.array(
        [compute_spectra(p.runs[0].values, window, step) for p in evaluation.cohort.subjects]
    )


def time_baseline(evaluation: Evaluation) -> tuple[float, np.ndarray]:
    """Return the seconds and scores of the NumPy script, from series that are in memory."""
    start = time.perf_counter()
    gram = compute_gram(compute_cohort_spectra(evaluation, 50, 8))
    expected = Parallel(2)(
        delayed(score_fold)(gram, evaluation.cohort.target, fold.train, fold.test)
        for fold in evaluation.folds
    )
    return time.perf_counter() - start, np.concatenate(expected)


def time_full_run(evaluation: Evaluation) -> tuple:
    """Time a full run. fcbench's includes start-up, reading, attribution and the report."""
    with TemporaryDirectory() as directory:
        seconds, memory = time_run_command(STUDY, Path(directory))
        scores = fcbench.load(Path(directory, "out")).predictions["score"]
    baseline_seconds, expected = time_baseline(evaluation)
    np.testing.assert_allclose(scores, expected, atol=0.01)  # libsvm's tolerance.
    return (
        f"100 folds, whole run ({memory:.2f} GB), against NumPy",
        seconds,
        baseline_seconds,
        baseline_seconds / seconds,
    )


def time_one_fold(evaluation: Evaluation, window: int, step: int, *, pca: bool) -> Iterator[tuple]:
    method, train = TwoDirectionalPCA(), evaluation.folds[0].train
    windows = SlidingWindow(window=window, step=step)
    cohort = method.prepare(windows.transform(evaluation.cohort.subjects))
    seconds, actual = time_best_run(lambda: method.fit(cohort.take(train)).transform(cohort))
    matrices = compute_cohort_spectra(evaluation, window, step)
    baselines = {"NumPy": partial(transform_with_gram, compute_gram(matrices), train)}
    if pca:
        baselines["`PCA`"] = partial(transform_with_pca, matrices, train)
    for name, baseline in baselines.items():
        baseline_seconds, expected = time_best_run(baseline)
        # The features differ in sign and order, which their inner products ignore.
        np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, rtol=1e-6)
        label = f"one fold's features, window {window}, step {step}, against {name}"
        yield label, seconds, baseline_seconds, baseline_seconds / seconds


def time_sweep() -> tuple:
    fractions, p_values = [0.8, 0.9, 0.95], {"p_value": [0.001, 0.005, 0.01, 0.05]}
    spatial, temporal = {"spatial_variance": fractions}, {"temporal_variance": fractions}
    methods = [
        {"method": "fourier-2d2pca", "sweep": spatial | temporal | p_values},
        {"method": "fourier-spatial", "sweep": spatial | p_values},
        {"method": "fourier-temporal", "sweep": temporal | p_values},
    ]
    with open_session(load_study(STUDY | {"methods": methods, "cv": {"repeats": 1}})) as session:
        evaluation = session.plans[0].evaluation
        shared_seconds, _ = time_services(session, [evaluation])
        separate = [replace(evaluation, configurations=[c]) for c in evaluation.configurations]
        separate_seconds, _ = time_services(session, separate)
    return (
        f"{len(separate)} configurations, against one by one",
        shared_seconds,
        separate_seconds,
        separate_seconds / shared_seconds,
    )


def main() -> None:
    with open_session(load_study(STUDY)) as session:
        evaluation = session.plans[0].evaluation
    with threadpool_limits(1):
        folds = [
            *time_one_fold(evaluation, 50, 8, pca=True),
            *time_one_fold(evaluation, 40, 2, pca=False),
        ]
    print_table(
        ["", "fcbench, s", "other, s", "ratio"], [time_full_run(evaluation), *folds, time_sweep()]
    )
    with TemporaryDirectory() as directory:
        large = STUDY | {"datasets": [get_abide_dataset() | {"frames": 116}], "cv": {"repeats": 1}}
        seconds, memory = time_run_command(large, Path(directory))
        count = fcbench.load(Path(directory, "out")).summary["n"].item()
    print(
        f"\nABIDE cut to 116 frames, {count} subjects, 10 folds: {seconds:.0f} s, {memory:.1f} GB"
    )


if __name__ == "__main__":
    main()
