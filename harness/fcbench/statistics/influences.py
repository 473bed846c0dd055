"""Each configuration's influence terms, from which two runs are compared without predictions."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fcbench.statistics.comparisons import run_paired_test
from fcbench.statistics.ranking import JointEstimate, Ranking
from fcbench.statistics.samples import Sample
from fcbench.tasks.estimates import Estimate
from fcbench_services.domain.arrays import FloatArray


def build_influence_table(ranking: Ranking, sample: Sample) -> pd.DataFrame:
    """Tabulate the `Estimate.terms` of `ranking`, whose subjects and folds are those of `sample`.

    Two rows' `subject_terms` can be paired if their `subject_digest` is equal, and their
    `repeat_terms` if their `fold_digest` is too.
    """
    terms = [np.split(e.terms, [len(e.influence)]) for e in ranking.joint.estimates]
    ids, groups = sample.subjects.index.tolist(), pd.factorize(sample.subjects["group"])[0]
    return ranking.build_table(
        n=ranking.subject_count,
        value=ranking.joint.values,
        metric_range=float(ranking.joint.metric_range),
        # Single precision halves the file, and changes a CI in its seventh digit.
        subject_terms=[subject_terms.astype(np.float32) for subject_terms, _ in terms],
        repeat_terms=[repeat_terms for _, repeat_terms in terms],
        subject_digest=_compute_digest(ids, sample.target[0].astype(float), groups),
        fold_digest=_compute_digest(ids, sample.folds),
    )


def _compute_digest(*parts: Any) -> str:
    values = [np.asarray(part).tolist() for part in parts]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def estimate_differences(
    pairs: Iterable[tuple[Mapping[str, Any], Mapping[str, Any]]], floor: float
) -> FloatArray:
    """Return each pair's first value minus its second, and the limits of the paired 95% CI.

    A pair is two rows of influence tables, and all rows have the same `subject_digest`. The CI is
    that of a planned comparison within a study; see `run_paired_test` for `floor`.
    """
    joints = [_join_rows(*pair) for pair in pairs]
    if not joints:
        return np.empty((0, 3))
    values = np.array([joint.values for joint in joints]).T
    errors = np.array([joint.difference_errors[0, 1] for joint in joints])
    return run_paired_test(joints[0], values, errors, floor)[:, :3]


def _join_rows(first: Mapping[str, Any], second: Mapping[str, Any]) -> JointEstimate:
    repeat_terms = [first["repeat_terms"], second["repeat_terms"]]
    if first["fold_digest"] != second["fold_digest"]:
        # The repeats of different folds are independent, so each side gets its own dimension.
        repeat_terms = list(np.diag([np.linalg.norm(terms) for terms in repeat_terms]))
    estimates = [
        Estimate(
            row["value"],
            row["subject_terms"],
            trial_count=row["n"],
            limits=(1 - row["metric_range"], 1),
            repeat_deviations=terms,
            repeat_weight=1,
        )
        for row, terms in zip((first, second), repeat_terms, strict=True)
    ]
    return JointEstimate(estimates)
