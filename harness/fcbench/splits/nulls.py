"""Null data: permuted targets and phase-randomized surrogate series."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fcbench.cohorts.array_store import LazyRun
from fcbench.cohorts.cohort import Cohort, ScanSet
from fcbench.errors import InputError
from fcbench.splits.folds import Fold, RandomStream
from fcbench_services.domain.arrays import FloatArray, IntArray
from fcbench_services.domain.people import Kind, Run


def permute_targets(
    cohort: Cohort, folds: Sequence[Fold], permutation_count: int, seed: int
) -> IntArray:
    """Return permutations × subjects of the target, permuted within each site and test fold.

    `folds` are those of one repeat. They were stratified on the true target, so a permutation is
    comparable only if it preserves each fold's classes. Leave-one-out folds do not depend on the
    target and contain one group each, so there the target is permuted within sites only.
    """
    test_folds = np.zeros(len(cohort), dtype=np.int64)
    if any(np.ptp(cohort.groups[fold.test]) for fold in folds):
        for number, fold in enumerate(folds, start=1):
            test_folds[fold.test] = number
    blocks = pd.factorize(np.array(cohort.sites))[0] * (len(folds) + 1) + test_folds
    random = RandomStream.PERMUTATIONS.create_generator(seed)
    return _permute_within_blocks(cohort, blocks, permutation_count, random)


def shuffle_targets(cohort: Cohort, seed: int) -> Cohort:
    """Return `cohort` with its target permuted across all subjects, regardless of site."""
    blocks = np.zeros(len(cohort), dtype=np.int64)
    random = RandomStream.SHUFFLE.create_generator(seed)
    return replace(cohort, target=_permute_within_blocks(cohort, blocks, 1, random)[0])


def build_surrogate_cohort(cohort: Cohort, seed: int) -> Cohort:
    """Return `cohort` with each run's valid frames phase-randomized, equally in all regions.

    This preserves the mean, covariance and cross-spectra, and removes changes of connectivity over
    time.
    """
    if cohort.kind is not Kind.SERIES:
        raise InputError(
            f"surrogates need time series, but dataset {cohort.name!r} contains matrices. Remove "
            "`surrogates` from the study."
        )

    def randomize_scans(scans: ScanSet) -> ScanSet:
        # Reseed for each atlas: all are views of one scan, and must get the same phases.
        random = RandomStream.SURROGATES.create_generator(seed)
        subjects = (
            replace(subject, runs=tuple(_randomize_phases(run, random) for run in subject.runs))
            for subject in scans.subjects
        )
        return replace(scans, subjects=tuple(subjects))

    return cohort.map_scans(randomize_scans)


def _permute_within_blocks(
    cohort: Cohort, blocks: IntArray, permutation_count: int, random: np.random.Generator
) -> IntArray:
    """Permute targets between groups that occupy the same `blocks`, and within each group."""
    groups = pd.factorize(cohort.groups)[0]
    group_blocks: list[list[int]] = [[] for _ in range(groups.max() + 1)]
    for row in np.argsort(blocks):
        group_blocks[groups[row]].append(blocks[row])
    group_types = pd.factorize(pd.Series(map(tuple, group_blocks)))[0][groups]
    destinations = np.lexsort((blocks, groups, group_types))
    permuted_targets = np.empty((permutation_count, len(cohort)), dtype=cohort.target.dtype)
    for permuted in permuted_targets:
        subject_order = random.permutation(len(cohort))
        group_order = random.permutation(len(group_blocks))
        sources = np.lexsort((subject_order, blocks, group_order[groups], group_types))
        permuted[destinations] = cohort.target[sources]
    return permuted_targets


def _randomize_phases(run: Run, random: np.random.Generator) -> Run:
    if (frame_count := int(run.valid.sum())) < 3:
        return run
    # The mean and the Nyquist term are real, and have no phase to randomize.
    phases = random.random(((frame_count - 1) // 2, 1))

    def compute_values() -> FloatArray:
        values = run.values.copy()
        spectrum = np.fft.rfft(values[run.valid], axis=0)
        spectrum[1 : 1 + len(phases)] *= np.exp(2j * np.pi * phases)
        values[run.valid] = np.fft.irfft(spectrum, frame_count, axis=0)
        return values

    return LazyRun(compute_values, run.valid)
