"""Binary classification: patients against controls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fcbench.tasks import ratios
from fcbench.tasks.classification import BRIER, ClassificationTask
from fcbench.tasks.estimates import Estimate
from fcbench.tasks.predictions import BinaryRule, Predictions, Threshold, fit_binary_rule
from fcbench.tasks.task import DecisionRule, Metric, OutOfFold, Target
from fcbench_services.domain.arrays import BoolArray, FloatArray, IntArray

_THRESHOLD_TEXT = (
    "Threshold metrics come from each repeat’s pooled predictions, averaged over repeats. "
)
_METRICS_TEXTS = {
    "fold": f"{_THRESHOLD_TEXT}The AUC is the mean over the folds that contain both classes.",
    "pooled": f"{_THRESHOLD_TEXT}So does the AUC.",
    "site": (
        "The AUC, sensitivity, specificity and balanced accuracy were computed within each "
        "held-out site and averaged with weights n₁n₀ / (n₁ + n₀), where n₁ and n₀ are the site’s "
        "class sizes, so a site with one class has no weight. The other metrics come from all "
        "subjects’ predictions."
    ),
    None: (
        f"{_THRESHOLD_TEXT}The AUC is the mean over folds, and is pooled only where a fold holds a "
        "single class."
    ),
}


@dataclass(frozen=True)
class BinaryTask(ClassificationTask):
    """Binary classification. A predictor returns one score per subject, higher for patients.

    Parameters
    ----------
    class_names
        The labels of the controls (code 0) and the patients (code 1).
    """

    class_names: tuple[str, ...] = ("controls", "patients")

    kind: ClassVar[str] = "binary"
    description: ClassVar[str] = "two classes"
    figures: ClassVar[tuple[str, ...]] = ("roc", "confusion", "calibration", "groups")
    effect_text: ClassVar[str] = "the patients’ mean minus the controls’"
    class_titles: ClassVar[tuple[str, ...]] = ("Controls", "Patients")
    directions: ClassVar[tuple[str, ...]] = ("higher in patients", "lower in patients")
    recall_metrics: ClassVar[tuple[str, ...]] = ("specificity", "sensitivity")
    detail_metrics: ClassVar[tuple[str, ...]] = ("sensitivity", "specificity")
    metrics: ClassVar[Mapping[str, Metric]] = {
        "accuracy": Metric("Accuracy"),
        "balanced_accuracy": Metric("Balanced accuracy", chance=0.5),
        "sensitivity": Metric("Sensitivity"),
        "specificity": Metric("Specificity"),
        "ppv": Metric("PPV"),
        "npv": Metric("NPV"),
        "f1": Metric("F1"),
        "auc": Metric("AUC", chance=0.5, is_percentage=False),
        "brier": BRIER,
    }

    @property
    def metrics_text(self) -> str:
        return _METRICS_TEXTS[self.pairing]

    def get_subgroup_masks(self, target: Target) -> dict[str, BoolArray]:
        return {"patients": target == 1, "controls": target == 0}

    def compute_ideal_scores(self, target: Target) -> FloatArray:
        return 2.0 * target - 1

    def _score_blocks(self, target: Target, scores: FloatArray, blocks: IntArray) -> FloatArray:
        return ratios.evaluate(ratios.build_auc(target == 1, scores, blocks, self.is_within_site))

    def fit_rule(
        self, target: Target, out_of_fold: OutOfFold = None, threshold: Threshold | None = None
    ) -> DecisionRule:
        if out_of_fold is None:
            return BinaryRule()
        return fit_binary_rule(target, *out_of_fold, threshold or Threshold())

    def _estimate_aucs(
        self, terms: dict[str, Estimate], class_sizes: list[float]
    ) -> dict[str, Estimate]:
        return {"auc": self._estimate_auc(terms["auc"], *class_sizes)}

    def to_dataset_keys(self, target: Target) -> dict[str, tuple[str, ...]]:
        return super().to_dataset_keys(target) | {"positive": self.class_names[1:]}

    def count_site_classes(self, target: Target) -> dict[str, int]:
        return {"n_positive": int(target.sum())}

    def describe_subjects(self, target: Target) -> str:
        (control_label, patient_label), patient_count = self.class_names, int(target.sum())
        return (
            f"{patient_count:,} patients (labelled {patient_label}) and "
            f"{len(target) - patient_count:,} controls (labelled {control_label})"
        )

    def _compute_terms(
        self, target: Target, predictions: Predictions, folds: IntArray
    ) -> dict[str, ratios.Ratio]:
        is_patient, is_positive = np.broadcast_arrays(
            1.0 * (target == 1), 1.0 * predictions.predicted
        )
        blocks = self._get_blocks(folds)
        return super()._compute_terms(target, predictions, folds) | {
            "ppv": ratios.Ratio(is_patient * is_positive, is_positive),
            "npv": ratios.Ratio((1 - is_patient) * (1 - is_positive), 1 - is_positive),
            "f1": ratios.Ratio(2 * is_patient * is_positive, is_patient + is_positive),
            "auc": ratios.build_auc(target == 1, predictions.score, blocks, self.is_within_site),
            "brier": ratios.build_mean((predictions.probability - is_patient) ** 2),
        }
