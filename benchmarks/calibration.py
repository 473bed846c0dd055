"""Measure CI coverage and false-positive rates on simulated binary cohorts.

python -m benchmarks.calibration [COHORTS [DESIGN ...]]

docs/validation.md describes the method.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from benchmarks.measure import print_table
from fcbench.cohorts.cohort import Cohort, Regions, ScanSet
from fcbench.splits.folds import (
    CrossValidation,
    build_outer_folds,
    select_training_targets,
    set_pairing,
)
from fcbench.splits.nulls import permute_targets
from fcbench.statistics.comparisons import compare_configurations
from fcbench.statistics.ranking import JointEstimate, Ranking
from fcbench.statistics.samples import (
    ConfigurationKey,
    Sample,
    ValidationProtocol,
    summarise_sample,
)
from fcbench.statistics.selection import build_chance_table, build_sweep_table, run_null_test
from fcbench.tasks.binary import BinaryTask
from fcbench.tasks.estimates import ALPHA
from fcbench.tasks.predictions import Predictions
from fcbench.tasks.task import Target, Task
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray


class Design(NamedTuple):
    cv: CrossValidation
    feature_count: int = 50
    family_size: int = 1


DESIGNS = {
    "3-features": Design(CrossValidation(), feature_count=3),
    "50-features": Design(CrossValidation()),
    "300-features": Design(CrossValidation(), feature_count=300),
    "1x5-fold": Design(CrossValidation(folds=5, repeats=1)),
    "families": Design(CrossValidation(folds=5, repeats=5), family_size=2),
    "leave-site-out": Design(CrossValidation(scheme="leave-site-out")),
    "leave-one-out": Design(CrossValidation(scheme="leave-one-out")),
}
PENALTIES = {"weak": 1.0, "strong": 1000.0}
TASK = BinaryTask()
SIGNALS = {"none": 0.0, "moderate": 1.5, "large": 3.0}
"""The distance between the classes' means, in standard deviations."""
PAIRS = {
    ("none", "other none"): "false",
    ("moderate", "other moderate"): "false",
    ("moderate", "similar"): "false",
    ("moderate", "none"): "power",
    ("large", "moderate"): "power",
}
FIXED_FACTOR = 2.5
SITE_COUNT = 3
NEW_SUBJECT_COUNT = 5000
PERMUTATION_COUNT = 99
CELL_COUNT = 8

Measurement = tuple[str, str, float]
"""A row of the printed table, its column, and one cohort's value."""


class Simulation:
    """One cohort with its folds, on which ridge classifiers are cross-validated in closed form."""

    task, signals, informative_count = TASK, SIGNALS, 1

    def __init__(self, design: Design, seed: int) -> None:
        self.feature_count = design.feature_count
        self.random = np.random.default_rng(seed)
        subject_count = int(self.random.integers(50, 201))
        self.groups = np.arange(subject_count) // design.family_size
        self.prevalence = self.random.uniform(0.35, 0.65)
        self.sites = self.groups % SITE_COUNT
        self.labels = self.draw_target()
        self.cohort = build_cohort(self.task, self.labels, map(str, self.sites), self.groups)
        cv = design.cv.model_copy(update={"seed": seed})
        self.protocol = ValidationProtocol(**cv.model_dump(), equivalence_margin=0.05)
        self.folds = build_outer_folds(self.cohort, cv)
        self.task = set_pairing(self.cohort, self.folds, cv).task
        self.test_folds = np.empty((self.folds[-1].repeat + 1, subject_count), dtype=int)
        for fold in self.folds:
            self.test_folds[fold.repeat, fold.test] = fold.fold
        self.subjects = pd.DataFrame({"site": self.sites, "group": self.groups}, self.cohort.ids)
        # Each fold's non-training rows, padded with the subject count to solve them as one batch.
        held_out_rows = [np.delete(np.arange(subject_count), fold.train) for fold in self.folds]
        width = max(map(len, held_out_rows))
        self.held_out_rows = np.array(
            [[*rows, *[subject_count] * (width - len(rows))] for rows in held_out_rows]
        )

    def draw_target(self) -> FloatArray:
        group_count = self.groups[-1] + 1
        prevalences = self.prevalence + 0.1 * (np.arange(group_count) % SITE_COUNT - 1)
        order = np.argsort(self.random.random(group_count) - prevalences)
        return np.isin(self.groups, order[: round(prevalences.sum())]).astype(int)

    def draw_features(self, signal: float) -> FloatArray:
        """Draw features, of which relatives share half of the variance."""
        individual, shared = self.random.standard_normal((2, len(self.labels), self.feature_count))
        features: FloatArray = (individual + shared[self.groups]) / np.sqrt(2)
        features[:, 0] += signal * (self.labels - 0.5)
        return features

    def cross_validate(
        self, features: FloatArray, penalty: float, labels: FloatArray
    ) -> FloatArray:
        """Return repeats × subjects × label sets, from a ridge's closed-form held-out residuals."""
        targets = 2 * labels.reshape(-1, len(features)).T - 1
        hat = compute_hat_matrix(features, features, penalty)
        residuals = np.pad(targets - hat @ targets, ((0, 1), (0, 0)))
        within = np.pad(hat, (0, 1))[self.held_out_rows[:, :, None], self.held_out_rows[:, None, :]]
        blocks = np.eye(self.held_out_rows.shape[1]) - within
        solved = np.linalg.solve(blocks, residuals[self.held_out_rows])
        held_out = np.empty((len(self.test_folds), *targets.shape))
        for fold, rows, fold_residuals in zip(self.folds, self.held_out_rows, solved, strict=True):
            held_out[fold.repeat, fold.test] = fold_residuals[rows.searchsorted(fold.test)]
        return targets - held_out

    def score_permutations(
        self, features: FloatArray, penalty: float, labels: FloatArray
    ) -> FloatArray:
        """Return label sets × subjects for the first repeat. A fold may relabel training rows."""
        scores = np.empty(labels.shape)
        for fold in self.folds[: self.test_folds[0].max() + 1]:
            targets = 2 * select_training_targets(self.cohort, fold, labels, self.protocol.seed) - 1
            hat = compute_hat_matrix(features[fold.train], features[fold.test], penalty)
            scores[:, fold.test] = targets @ hat.T
        return scores

    def compute_true_metrics(
        self, features: FloatArray, penalty: float, signal: float
    ) -> dict[str, FloatArray]:
        """Compute the metrics, on new subjects, of the classifier trained on the full cohort.

        That classifier has no unseen site, so under leave-site-out each fold's classifier is tested
        on new subjects at its held-out site's prevalence.
        """
        splits = [(np.arange(len(features)), self.prevalence)]
        if self.protocol.scheme == "leave-site-out":
            splits = [(fold.train, self.labels[fold.test].mean()) for fold in self.folds]
        labels, scores = np.empty((2, len(splits), NEW_SUBJECT_COUNT))
        for index, (rows, prevalence) in enumerate(splits):
            targets = 2 * self.labels[rows] - 1
            weights = compute_ridge_projection(features[rows], penalty) @ targets
            intercept = targets.mean() - features[rows].mean(axis=0) @ weights
            labels[index] = np.arange(NEW_SUBJECT_COUNT) < prevalence * NEW_SUBJECT_COUNT
            # A weighted sum of unit Gaussians is Gaussian, so the new scores are drawn directly.
            noise = np.linalg.norm(weights) * self.random.standard_normal(NEW_SUBJECT_COUNT)
            scores[index] = weights[0] * signal * (labels[index] - 0.5) + noise + intercept
        return self.compute_metrics(
            labels.ravel(), scores.ravel(), np.repeat(np.arange(len(splits)), NEW_SUBJECT_COUNT)
        )

    def build_sample(self, name: str, features: FloatArray, penalty: float) -> Sample:
        target = np.broadcast_to(self.labels, self.test_folds.shape)
        predictions = self.predict_held_out(features, penalty)
        arrays = np.arange(len(target)), self.test_folds, target, predictions
        return Sample(ConfigurationKey("simulated", name, "{}"), self.task, self.subjects, *arrays)

    def predict_held_out(self, features: FloatArray, penalty: float) -> Predictions:
        return TASK.fit_rule(self.labels).apply(
            self.cross_validate(features, penalty, self.labels)[..., 0]
        )

    def compute_metrics(self, labels: FloatArray, scores: FloatArray, folds: FloatArray) -> dict:
        return self.task.compute_metrics(labels, TASK.fit_rule(labels).apply(scores), folds)


def build_cohort(task: Task, target: Target, sites: Iterable[str], groups: IntArray) -> Cohort:
    """Build a cohort without scans, from which folds and permutations can be drawn."""
    return Cohort(
        name="simulated",
        ids=tuple(f"{row:03}" for row in range(len(target))),
        scans={"": ScanSet((), Regions(()))},
        target=target,
        task=task,
        sites=tuple(sites),
        groups=groups,
        confounds=pd.DataFrame(),
    )


def compute_ridge_projection(features: FloatArray, penalty: float) -> FloatArray:
    centred = features - features.mean(axis=0)
    subject_count, feature_count = centred.shape
    if feature_count < subject_count:
        return np.linalg.inv(centred.T @ centred + penalty * np.eye(feature_count)) @ centred.T
    return centred.T @ np.linalg.inv(centred @ centred.T + penalty * np.eye(subject_count))


def compute_hat_matrix(train: FloatArray, test: FloatArray, penalty: float) -> FloatArray:
    """Return the matrix that maps a ridge's training targets to its predictions for `test`."""
    return (test - train.mean(axis=0)) @ compute_ridge_projection(train, penalty) + 1 / len(train)


def estimate_by_variance_rule(
    samples: list[Sample], protocol: ValidationProtocol
) -> dict[str, dict[str, JointEstimate]]:
    """Estimate each metric with fcbench's variance correction, and with a fixed factor."""
    uncorrected = [sample.uncorrected_metrics for sample in samples]
    factor = FIXED_FACTOR if protocol.has_overlap else 1
    rules = {
        "fcbench": [
            s.correct_for_overlap(estimates, protocol)
            for s, estimates in zip(samples, uncorrected, strict=True)
        ],
        "fixed": [
            {name: estimate.inflate_variance(factor) for name, estimate in estimates.items()}
            for estimates in uncorrected
        ],
    }
    metrics = samples[0].task.metrics
    return {
        rule: {
            name: JointEstimate([estimates[name] for estimates in sample_estimates])
            for name in metrics
        }
        for rule, sample_estimates in rules.items()
    }


def find_rejections(estimate: JointEstimate, truth: JointEstimate | None = None) -> BoolArray:
    """Return whether each pair's test rejects a difference of 0, or that in `truth` if provided."""
    values, errors = estimate.values, estimate.difference_errors
    if truth is not None:
        values, errors = values - truth.values, np.hypot(errors, truth.difference_errors)
    return (
        np.abs(values[:, None] - values) > stdtrit(estimate.group_count - 1, 1 - ALPHA / 2) * errors
    )


def measure_intervals_and_pairs(simulation: Simulation) -> Iterator[Measurement]:
    views = {name: simulation.draw_features(signal) for name, signal in simulation.signals.items()}
    views |= {
        f"other {name}": simulation.draw_features(simulation.signals[name])
        for name in ("none", "moderate")
    }
    shared = np.arange(simulation.feature_count) < max(
        simulation.informative_count, int(0.8 * simulation.feature_count)
    )
    views["similar"] = np.where(shared, views["moderate"], simulation.draw_features(0))
    task, indices = simulation.task, {name: index for index, name in enumerate(views)}
    for column, penalty in PENALTIES.items():
        samples = [
            simulation.build_sample(name, features, penalty) for name, features in views.items()
        ]
        truths = {
            name: simulation.compute_true_metrics(views[name], penalty, s)
            for name, s in simulation.signals.items()
        }
        yield "true value, moderate", column, float(truths["moderate"][task.ranking_metric])
        for rule, joints in estimate_by_variance_rule(samples, simulation.protocol).items():
            prefix = "" if rule == "fcbench" else f"{rule}: "
            for (name, truth), metric in product(truths.items(), task.metrics):
                _, low, high = joints[metric].estimates[indices[name]].get_value_and_interval()
                if not np.isnan(low + truth[metric]):
                    is_covered = low <= truth[metric] <= high
                    yield f"{prefix}coverage, {metric}, {name}", column, is_covered
                if metric == task.ranking_metric:
                    yield f"{prefix}width, {name}", column, high - low
            for metric in task.compared_metrics:
                differs = find_rejections(joints[metric])
                for (a, b), claim in PAIRS.items():
                    row = f"{prefix}{claim}, paired {metric}, {a} against {b}"
                    yield row, column, differs[indices[a], indices[b]]


def measure_permutation_tests(simulation: Simulation) -> Iterator[Measurement]:
    """Run permutation tests. Under the null, both features and labels depend on the site."""
    site_effects = (
        simulation.random.standard_normal((SITE_COUNT, simulation.feature_count))[simulation.sites]
        / 2
    )
    first = [fold for fold in simulation.folds if fold.repeat == 0]
    permuted = permute_targets(
        simulation.cohort, first, PERMUTATION_COUNT, simulation.protocol.seed
    )
    labels = np.vstack([simulation.labels, permuted])
    for claim, signal in (("false", "none"), ("power", "moderate")):
        features = simulation.draw_features(SIGNALS[signal]) + site_effects
        for name, penalty in PENALTIES.items():
            scores = simulation.score_permutations(features, penalty, labels)
            metrics = simulation.compute_metrics(labels, scores, simulation.test_folds[0])
            for metric in ("auc", "accuracy"):
                _, p_value = run_null_test(metrics[metric][0], metrics[metric][1:])
                yield f"permutation {metric}, {claim}", name, p_value <= ALPHA


def measure_selection(simulation: Simulation) -> Iterator[Measurement]:
    """Test selection among cells of pure noise, where every true AUC is 0.5."""
    name, penalty = list(PENALTIES.items())[simulation.protocol.seed % 2]
    samples = [
        simulation.build_sample(str(cell), simulation.draw_features(0), penalty)
        for cell in range(CELL_COUNT)
    ]
    outcomes = compare_configurations(samples, simulation.protocol)
    differs = outcomes["outcome"].isin(["better", "worse"]) & (outcomes["metric"] == "auc")
    sweep = (
        build_sweep_table(samples, {sample.key: 0 for sample in samples}, simulation.protocol)
        .set_index("metric")
        .loc["auc"]
    )
    held_out = simulation.protocol.model_copy(update={"scheme": "cross-dataset"})
    textbook = pd.DataFrame(summarise_sample(sample, held_out) for sample in samples)
    covers = (textbook["auc_low"] <= 0.5) & (textbook["auc_high"] >= 0.5)
    yield "textbook coverage, auc, none", name, covers.mean()
    yield "best of 8, false difference in any pair", name, differs.any()
    chance_table = build_chance_table(Ranking.from_samples(samples, simulation.protocol))
    yield "best of 8, false win over chance", name, chance_table["beats_chance"][0]
    yield "best of 8, raw auc", name, sweep["maximum"]
    yield "best of 8, corrected auc", name, sweep["corrected"]
    yield "best of 8, coverage", name, sweep["corrected_low"] <= 0.5 <= sweep["corrected_high"]


def calibrate(design: str, cohort_count: int) -> dict[str, dict[str, float]]:
    measurements: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(cohort_count):
        simulation = Simulation(DESIGNS[design], seed)
        checks = [measure_intervals_and_pairs(simulation), measure_permutation_tests(simulation)]
        if seed < cohort_count // 2:  # It takes as long as the other two.
            checks.append(measure_selection(Simulation(DESIGNS[design], cohort_count + seed)))
        for row, column, value in chain(*checks):
            measurements[row][column].append(value)
    return {
        row: {name: float(np.mean(values)) for name, values in columns.items()}
        for row, columns in measurements.items()
    }


def main() -> None:
    cohort_count = int(sys.argv[1]) if sys.argv[1:] else 500
    tables = {
        design: pd.DataFrame(calibrate(design, cohort_count)).T[list(PENALTIES)]
        for design in sys.argv[2:] or ["50-features"]
    }
    # Designs differ in their rows, since leave-site-out compares other metrics.
    table = pd.concat(tables, axis=1).sort_index()
    print_table([f"{cohort_count} cohorts", *map(", ".join, table.columns)], table.itertuples())


if __name__ == "__main__":
    main()
