"""Multiclass classification. Scores and probabilities have the shape (..., classes, subjects)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fcbench.errors import InputError
from fcbench.formatting import join_words
from fcbench.tasks import ratios
from fcbench.tasks.classification import BRIER, ClassificationTask
from fcbench.tasks.estimates import Estimate
from fcbench.tasks.predictions import (
    NATIVE,
    BinaryRule,
    Predictions,
    Threshold,
    fit_binary_rule,
    remove_fold_offsets,
)
from fcbench.tasks.task import DecisionRule, Metric, OutOfFold, Target
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray

_RECALL_TEXT = (
    "Recalls come from each repeat’s pooled predictions, averaged over repeats, and balanced "
    "accuracy is their mean. The AUC is the mean of each class’s against the rest"
)
_METRICS_TEXTS = {
    "fold": f"{_RECALL_TEXT}, over the folds that contain that class and another.",
    "pooled": f"{_RECALL_TEXT}, from the same predictions.",
    "site": (
        "Each class’s AUC against the rest was computed within each held-out site and averaged "
        "with weights n₁n₀ / (n₁ + n₀), where n₁ and n₀ count the site’s subjects in that class "
        "and in the rest. The AUC is the mean over the classes that share a site with another. "
        "Recalls were averaged over the sites that contain every class, weighted by the harmonic "
        "mean of a site’s class sizes, and balanced accuracy is their mean. Accuracy and the Brier "
        "score come from all subjects’ predictions."
    ),
    None: f"{_RECALL_TEXT}, over folds; it is pooled only where a fold lacks a class.",
}
_INTERVAL_SUFFIXES = ("", "_low", "_high")


class MulticlassRule(NamedTuple):
    """A one-vs-rest rule per class. It predicts the class with the highest scaled score."""

    one_vs_rest: BinaryRule = BinaryRule()
    spread: FloatArray | float = 1.0

    def apply(self, scores: FloatArray) -> Predictions:
        _, shifted, probabilities = self.one_vs_rest.apply(scores)
        score = shifted / self.spread
        return Predictions(
            score.argmax(axis=-2), score, probabilities / probabilities.sum(axis=-2, keepdims=True)
        )


@dataclass(frozen=True)
class MulticlassTask(ClassificationTask):
    """Three or more classes. A predictor returns one score per subject and class.

    Parameters
    ----------
    class_names
        The labels, in the order of their codes from 0.
    """

    kind: ClassVar[str] = "multiclass"
    description: ClassVar[str] = "three or more classes"
    figures: ClassVar[tuple[str, ...]] = ("confusion", "calibration")
    stage_substitutions: ClassVar[Mapping[str, str]] = {
        "t-test": "anova",
        "top-correlation": "top-anova",
        "lasso-selection": "multiclass-lasso-selection",
    }

    @property
    def metrics_text(self) -> str:
        return (
            f"{_METRICS_TEXTS[self.pairing]} The Brier score is half the sum over the classes, so "
            "that it lies between 0 and 1."
        )

    @cached_property
    def metrics(self) -> Mapping[str, Metric]:
        names = self.class_names
        metrics = {
            "accuracy": Metric("Accuracy"),
            "balanced_accuracy": Metric("Balanced accuracy", chance=1 / len(names)),
            "auc": Metric("AUC", chance=0.5, is_percentage=False),
        }
        for metric, name in zip(self.recall_metrics, names, strict=True):
            metrics[metric] = Metric(f"Recall of {name}")
        for metric, (a, b) in self._pairwise_metrics.items():
            metrics[metric] = metrics["auc"]._replace(title=f"AUC, {names[a]} against {names[b]}")
        return metrics | {"brier": BRIER}

    @cached_property
    def recall_metrics(self) -> tuple[str, ...]:
        return tuple(self._build_class_columns("recall", _INTERVAL_SUFFIXES))

    @property
    def target_description(self) -> str:
        return f"the classes {join_words(self.class_names)}"

    @property
    def detail_metrics(self) -> tuple[str, ...]:
        return self.recall_metrics

    @property
    def prediction_columns(self) -> list[str]:
        scores, probabilities = map(self._build_class_columns, ("score", "probability"))
        return ["predicted", *scores, *probabilities]

    def resolve_threshold(self, threshold: Threshold | None) -> Threshold | None:
        if threshold not in (None, NATIVE, Threshold()):
            raise InputError(f"threshold: {threshold} needs two classes. Use balanced or native.")
        return threshold

    def compute_ideal_scores(self, target: Target) -> FloatArray:
        return 2 * self.compute_contrasts(target) - 1

    def _score_blocks(self, target: Target, scores: FloatArray, blocks: IntArray) -> FloatArray:
        terms = self._compute_one_vs_rest_terms(target, scores, blocks).values()
        return _compute_mean_auc([ratios.evaluate(ratio) for ratio in terms]).round(13)

    def fit_rule(
        self, target: Target, out_of_fold: OutOfFold = None, threshold: Threshold | None = None
    ) -> DecisionRule:
        if out_of_fold is None:
            return MulticlassRule()
        scores, folds = out_of_fold
        is_class = self._encode_one_hot(target)
        one_vs_rest = fit_binary_rule(is_class.astype(int), scores, folds, threshold or Threshold())
        if threshold == NATIVE:
            return MulticlassRule(one_vs_rest)
        # A small class's scores vary less, and would seldom be the highest.
        pooled = remove_fold_offsets(np.broadcast_to(is_class, scores.shape), scores, folds)
        spread = pooled.std(axis=-1, keepdims=True)
        return MulticlassRule(one_vs_rest, np.where(spread > 0, spread, 1))

    def _estimate_aucs(
        self, terms: dict[str, Estimate], class_sizes: list[float]
    ) -> dict[str, Estimate]:
        class_aucs = [
            self._estimate_auc(terms[name], size, sum(class_sizes) - size)
            for name, size in zip(self._one_vs_rest_metrics, class_sizes, strict=True)
        ]
        defined_aucs = [auc for auc in class_aucs if not np.isnan(auc.value)]
        return {"auc": Estimate.average(defined_aucs or class_aucs)} | {
            name: self._estimate_auc(terms[name], class_sizes[a], class_sizes[b])
            for name, (a, b) in self._pairwise_metrics.items()
        }

    def describe_threshold(self, threshold: str) -> str:
        return (
            "Each class was scored against the rest, and its scores were centred and scaled by "
            "those of the inner folds."
        )

    def to_dataset_keys(self, target: Target) -> dict[str, tuple[str, ...]]:
        return super().to_dataset_keys(target) | {"classes": self.class_names}

    def describe_subjects(self, target: Target) -> str:
        sizes = np.bincount(target, minlength=len(self.class_names))
        return join_words(
            f"{n:,} labelled {name}" for n, name in zip(sizes, self.class_names, strict=True)
        )

    def describe_details(self, row: Mapping[str, float]) -> Iterator[str]:
        pairs = zip(self.recall_metrics, self.class_names, strict=True)
        recalls = (f"{row[metric]:.0%} of class {name}" for metric, name in pairs)
        yield f"It recognises {join_words(recalls)}."

    def to_columns(self, predictions: Predictions) -> dict[str, NDArray[Any]]:
        arrays = (predictions.predicted, *predictions.score, *predictions.probability)
        return dict(zip(self.prediction_columns, arrays, strict=True))

    def from_columns(self, table: pd.DataFrame) -> Predictions:
        by_class = (
            table[self._build_class_columns(name)].to_numpy(float).T
            for name in ("score", "probability")
        )
        return Predictions(table["predicted"].to_numpy(int), *by_class)

    @cached_property
    def _pairwise_metrics(self) -> dict[str, tuple[int, int]]:
        pairs = list(combinations(range(len(self.class_names)), 2))
        return dict(zip(self._build_columns("auc", pairs, _INTERVAL_SUFFIXES), pairs, strict=True))

    @property
    def _one_vs_rest_metrics(self) -> list[str]:
        return [f"rest_{code}" for code in range(len(self.class_names))]

    def _build_class_columns(self, prefix: str, suffixes: Sequence[str] = ("",)) -> list[str]:
        return self._build_columns(prefix, combinations(range(len(self.class_names)), 1), suffixes)

    def _build_columns(
        self, prefix: str, code_tuples: Iterable[tuple[int, ...]], suffixes: Sequence[str]
    ) -> list[str]:
        """Build a column name for each tuple of class codes.

        The names are unique, ignoring case, with each of the `suffixes`. Of two names that collide,
        the longer or later one gets its class codes appended.
        """
        names = {
            codes: f"{prefix}_{'_vs_'.join(self.class_names[code] for code in codes)}"
            for codes in code_tuples
        }
        if self.pairing is None:  # Stored tables keep the columns that they were written with.
            return list(names.values())
        used_names: set[str] = set()
        for codes in sorted(names, key=lambda codes: len(names[codes])):
            while used_names & (columns := {(names[codes] + s).casefold() for s in suffixes}):
                names[codes] += "".join(f"_class{code}" for code in codes)
            used_names |= columns
        return list(names.values())

    def _compute_one_vs_rest_terms(
        self, target: Target, scores: FloatArray, blocks: IntArray
    ) -> dict[str, ratios.Ratio]:
        return {
            name: ratios.build_auc(
                target == code, scores[..., code, :], blocks, self.is_within_site
            )
            for code, name in enumerate(self._one_vs_rest_metrics)
        }

    def _compute_terms(
        self, target: Target, predictions: Predictions, folds: IntArray
    ) -> dict[str, ratios.Ratio]:
        terms = super()._compute_terms(target, predictions, folds)
        scores, blocks = predictions.score, self._get_blocks(folds)
        for name, (a, b) in self._pairwise_metrics.items():
            differences = scores[..., a, :] - scores[..., b, :]
            # The other classes go into blocks that have no subject of class a, and so no weight.
            pair_blocks = 2 * blocks + ((target == a) | (target == b))
            terms[name] = ratios.build_auc(
                target == a, differences, pair_blocks, self.is_within_site
            )
        errors = (predictions.probability - self._encode_one_hot(target)) ** 2
        terms["brier"] = ratios.build_mean(errors.sum(axis=-2) / 2)
        return terms | self._compute_one_vs_rest_terms(target, scores, blocks)

    def _encode_one_hot(self, target: Target) -> BoolArray:
        return np.asarray(target[..., None, :] == np.arange(len(self.class_names))[:, None])

    def _add_mean_metrics(self, values: dict[str, FloatArray]) -> dict[str, FloatArray]:
        auc = _compute_mean_auc([values.pop(name) for name in self._one_vs_rest_metrics])
        return super()._add_mean_metrics(values) | {"auc": auc}


def _compute_mean_auc(class_aucs: Sequence[FloatArray]) -> FloatArray:
    """Average over the classes that have pairs; NaN if none has."""
    return ratios.divide(np.nansum(class_aucs, axis=0), (~np.isnan(class_aucs)).sum(axis=0))
