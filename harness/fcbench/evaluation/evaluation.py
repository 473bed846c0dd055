"""An evaluation: configurations on the folds of one cohort, and the keys of their results."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from fcbench.cohorts.cohort import Cohort
from fcbench.splits.folds import CrossValidation, Fold, build_inner_folds, select_training_targets
from fcbench.study.configurations import Configuration
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.splits import Split

HARNESS_VERSION = 6
"""Part of every key. Increment it when equal service responses would give a different result."""


class Mode(Enum):
    """The protocol of an evaluation. The values are part of every stored key."""

    NESTED_CV = "HONEST"
    PERMUTED = "PERMUTED"
    """Nested cross-validation of many permuted targets per split."""
    LEAKY = "LEAKY"
    """Features are fitted and selected on all subjects first. Only the audit uses it."""


@dataclass(frozen=True, eq=False)
class OuterSplit:
    """A split with its inner folds. It has no test target, so a job cannot leak one."""

    split: Split
    inner_folds: Sequence[Fold] = ()

    @cached_property
    def key(self) -> str:
        return compute_digest([self.split.train, self.split.test, self.split.train_labels])

    @cached_property
    def nested_key(self) -> str:
        return self.key + compute_digest(
            rows for fold in self.inner_folds for rows in (fold.train, fold.test)
        )


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The `configurations` to cross-validate on the `folds` of `cohort`."""

    cohort: Cohort
    configurations: Sequence[Configuration]
    folds: Sequence[Fold]
    cv: CrossValidation
    leaky: bool = False
    permuted_targets: IntArray | None = None
    """Permutations × subjects, which replace the cohort's target."""
    with_attributions: bool = False
    """Whether features are attributed to edges or regions."""

    @property
    def mode(self) -> Mode:
        if self.leaky:
            return Mode.LEAKY
        return Mode.NESTED_CV if self.permuted_targets is None else Mode.PERMUTED

    @cached_property
    def targets(self) -> IntArray:
        return self.cohort.target[None] if self.permuted_targets is None else self.permuted_targets

    @cached_property
    def splits(self) -> list[OuterSplit]:
        is_nested = any(configuration.spec.has_inner_folds for configuration in self.configurations)
        target_type = self.cohort.task.target_type
        return [
            OuterSplit(
                Split(
                    fold.train,
                    fold.test,
                    select_training_targets(self.cohort, fold, self.targets, self.cv.seed),
                    target_type=target_type,
                ),
                build_inner_folds(self.cohort, fold, self.cv) if is_nested else (),
            )
            for fold in self.folds
        ]

    def compute_result_key(self, configuration: Configuration, outer: OuterSplit) -> str:
        """Return the key under which the fold result of `configuration` is stored."""
        split_key = outer.nested_key if configuration.spec.has_inner_folds else outer.key
        if self.cohort.task.is_within_site:  # Equal inner folds then give other tuning scores.
            split_key += "within-site"
        # A leaky evaluation is fitted on all targets, which the cohort's digest covers.
        return compute_key(
            self.cohort.digest if configuration.has_nonimaging_view else self.cohort.imaging_digest,
            configuration.key,
            split_key,
            self.mode.value,
            self.with_attributions,
        )

    def compute_result_keys(self, configuration: Configuration) -> list[str]:
        return [self.compute_result_key(configuration, outer) for outer in self.splits]


def compute_key(*parts: object) -> str:
    """Hash the `repr` of `parts`, together with `HARNESS_VERSION`."""
    return hashlib.sha256(repr((HARNESS_VERSION, parts)).encode()).hexdigest()[:32]


def compute_digest(arrays: Iterable[IntArray | FloatArray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr((array.shape, array.dtype.str)).encode() + array.tobytes())
    return digest.hexdigest()
