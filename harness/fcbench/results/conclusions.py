"""The conclusions from a study's tables, as typed values.

The verdict and the paper's Results only format these values, so they cannot disagree.
"""

import json
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from fcbench.results.columns import TIE_DIGITS
from fcbench.results.connections import ConnectionRanking, EdgeTestSummary, group_by_atlas
from fcbench.results.outcomes import Outcome
from fcbench.results.results import Results, compute_ranks, filter_rows
from fcbench.splits.transfer import TRAINING_ID_PREFIX
from fcbench.statistics.descriptive import ALL_SUBGROUP
from fcbench.statistics.samples import KEY_COLUMNS, ConfigurationKey, read_samples
from fcbench.study.configurations import ATLAS
from fcbench.study.labels import matches_label
from fcbench.tasks.estimates import ALPHA
from fcbench.tasks.task import Metric

# With fewer permutations or surrogates, no p-value can be significant.
MIN_DRAW_COUNT = round(1 / ALPHA) - 1
# A sample size estimate is too imprecise to report a smaller increase.
MIN_SAMPLE_SIZE_RATIO = 1.2


class Score(NamedTuple):
    """A value of a metric, with its 95% CI."""

    metric: Metric
    value: float
    low: float
    high: float

    @classmethod
    def from_row(cls, row: pd.Series, column: str, metric: Metric) -> Self:
        return cls(metric, row[column], row[f"{column}_low"], row[f"{column}_high"])


class Comparison(NamedTuple):
    a: str
    b: str
    outcome: Outcome
    difference: Score
    p_value: float
    outcome_count: int = 1


class SweepCorrection(NamedTuple):
    cell_count: int
    is_over_atlases: bool
    corrected: Score


class BestConfiguration(NamedTuple):
    """The first imaging configuration by the ranking metric."""

    name: str
    method: str
    tied: list[str]
    """All configurations of rank 1, this one included."""
    configuration_count: int
    atlas_count: int
    subject_count: int
    scores: list[Score]
    """The headline metrics that are defined."""
    metrics: dict[str, float]
    sweep: SweepCorrection | None


class ChanceTest(NamedTuple):
    is_significant: bool
    p_value: float | None = None
    """None in format 1, where the CI decides."""
    comparison_count: int = 1
    permutation_count: int = 0
    """0 for a t-test."""
    is_within_sites: bool = False
    first_repeat_value: float | None = None
    """The value that the permutations were compared with, if there are several repeats."""
    outcome_count: int = 1


class SampleSize(NamedTuple):
    subject_count: float
    effect: float
    """The difference to detect, or without a `pair` the half-width of the CI."""
    pair: tuple[str, str] | None = None


class Baseline(NamedTuple):
    """Prediction from the covariates alone."""

    name: str | None
    """None if no such configuration ran, and the score is that of the added-value model."""
    score: Score
    beats_chance: bool
    beats_imaging: bool


class AddedValue(NamedTuple):
    name: str
    is_significant: bool
    partial_r: float
    p_value: float
    """NaN if the covariates leave too little residual variance."""
    comparison_count: int
    combined: Score | None
    gain: Score | None
    outcome_count: int = 1


class SurrogateTest(NamedTuple):
    name: str
    surrogate_count: int
    observed: float
    null_mean: float
    is_significant: bool


def derive_conclusions(results: Results, dataset: str) -> Conclusions:
    """Return the conclusions for the dataset of this name."""
    return Conclusions(results, dataset)


class Conclusions:
    """One dataset's conclusions, for its ranking metric.

    Each is computed on first access, since some read every prediction or edge. Configurations are
    given by their labels, best first.
    """

    def __init__(self, results: Results, dataset: str) -> None:
        self._results, self._dataset = results, dataset
        self._record = results.manifest.get_dataset(dataset)
        self.task = self._record.task
        self._metric_name = self.task.ranking_metric
        self.metric = self.task.metrics[self._metric_name]
        self.margin = results.manifest.protocol.equivalence_margin
        self.outcome_count = results.manifest.count_outcomes(dataset)
        self.is_simulated = results.manifest.is_simulated(dataset)
        self.findings = [finding for finding in self._record.findings if finding.in_verdict]

        self._ranked = results.add_labels(results.ranked(dataset))
        uses_imaging = results.uses_imaging(self._ranked)
        self._imaging, self._baselines = self._ranked[uses_imaging], self._ranked[~uses_imaging]
        self._best_row = self._imaging.iloc[0] if len(self._imaging) else None

    # The cohort

    @cached_property
    def samples(self) -> dict[str, str]:
        """A description of the subjects, by sample: `training` and `test`, or one with no name."""
        is_multiclass = len(self.task.class_names) > 2  # Its description has no noun.
        if self._results.manifest.protocol.scheme != "cross-dataset":
            total = f"{self._record.n_people:,} subjects: " * is_multiclass
            return {"": total + self._record.people}
        describe = self.task.describe_cohort if is_multiclass else self.task.describe_subjects
        subjects = self._select("subjects", included=True)
        is_training = subjects["id"].str.startswith(TRAINING_ID_PREFIX)
        target = subjects[self.task.target_column]
        return {
            name: describe(self.task.encode(target[mask].to_numpy(float)))
            for name, mask in {"training": is_training, "test": ~is_training}.items()
        }

    @cached_property
    def excluded_subject_count(self) -> int:
        return int(self._select("subjects", included=False)["id"].nunique())

    @cached_property
    def demographic_p_values(self) -> dict[str, dict[str, float]]:
        """By sample and variable, the p-value of its association with the target."""
        tests = self._select("demographics").dropna(subset="p_value")
        tests = filter_rows(tests.drop_duplicates(["sample", "variable"]), subgroup=ALL_SUBGROUP)
        return {
            sample: dict(zip(rows["variable"], rows["p_value"], strict=True))
            for sample, rows in tests.groupby("sample", sort=False)
        }

    @cached_property
    def site_effects(self) -> list[str]:
        """Among the test subjects, since a difference from the training set raises no score."""
        subjects = self._select("subjects", included=True)
        subjects = subjects[~subjects["id"].astype(str).str.startswith(TRAINING_ID_PREFIX)]
        if subjects.empty:
            return []
        target = subjects[self.task.target_column].to_numpy(float)
        return list(self.task.describe_site_effect(target, pd.factorize(subjects["site"])[0]))

    @cached_property
    def unmasked_methods(self) -> list[str]:
        """If constant regions are associated with the target, the methods that can use them."""
        if all(finding.kind != "constant-regions" for finding in self._record.findings):
            return []
        methods = {
            record.method
            for record in self._results.manifest.configurations
            if record.dataset == self._dataset and record.masks_constant_regions is False
        }
        return [method for method in self._imaging["method"].unique() if method in methods]

    # Performance

    @cached_property
    def has_predictions(self) -> bool:
        return len(self._ranked) > 0 or len(self._select("summary", status="ok")) > 0

    @cached_property
    def best(self) -> BestConfiguration | None:
        if (row := self._best_row) is None:
            return None
        atlases = {json.loads(params).get(ATLAS) for params in self._imaging["params"]}
        metrics, ranks = self.task.metrics, compute_ranks(self._imaging[self._metric_name])
        values = {name: row[name] for name in metrics if pd.notna(row.get(name))}
        headline_names = [name for name in self.task.headline_metrics if name in values]
        return BestConfiguration(
            name=row["configuration"],
            method=row["method"],
            tied=list(self._imaging["configuration"][ranks == 1]),
            configuration_count=len(self._imaging),
            atlas_count=len(atlases & self._record.atlases.keys()),
            subject_count=int(row["n"]),
            scores=[Score.from_row(row, name, metrics[name]) for name in headline_names],
            metrics=values,
            sweep=self._find_sweep_correction(row),
        )

    def _find_sweep_correction(self, row: pd.Series) -> SweepCorrection | None:
        """Find the sweep that contains `row`. In a tie, its row of `sweeps` has another cell."""
        record = self._results.get_configuration(*row[KEY_COLUMNS])
        for _, sweep in self._select("sweeps", method=record.method).iterrows():
            if self._results.get_configuration(*sweep[KEY_COLUMNS]).sweep == record.sweep:
                corrected = Score.from_row(sweep, "corrected", self.metric)
                return SweepCorrection(int(sweep["cells"]), record.swept == [ATLAS], corrected)
        return None

    @cached_property
    def other_methods(self) -> dict[str, Score]:
        """The ranking metric of each other imaging method's best configuration."""
        rows = self._imaging.drop_duplicates("method").iloc[1:]
        return {row["configuration"]: self._get_score(row) for _, row in rows.iterrows()}

    @cached_property
    def learning_curve(self) -> dict[float, Score]:
        """The scores of `best`, by ascending number of training subjects."""
        rows = self._select_best("learning_curves").dropna(subset=self._metric_name)
        return {r["n_train"]: self._get_score(r) for _, r in rows.sort_values("n_train").iterrows()}

    @cached_property
    def best_by_atlas(self) -> dict[str, tuple[str, Score]]:
        """The label and score of the best configuration that reads only that atlas."""
        best: dict[str, tuple[str, Score]] = {}
        for _, row in self._imaging.iterrows() if len(self._record.atlases) > 1 else ():
            atlases = self._results.get_configuration(*row[KEY_COLUMNS]).atlases
            if len(atlases) == 1 and atlases[0] not in best:
                best[atlases[0]] = row["configuration"], self._get_score(row)
        return best

    @cached_property
    def degenerate_predictions(self) -> dict[str, list[str]]:
        """The configurations with uninformative predictions, by the task's description of them."""
        results, names = self._results, defaultdict(list)
        predictions = filter_rows(results.predictions, dataset=self._dataset)
        descriptions = {
            sample.key: self.task.describe_weakness(sample.target, sample.predictions, sample.folds)
            for sample in read_samples(predictions, results["subjects"], results.manifest.tasks)
        }
        for row in self._ranked.itertuples():
            if description := descriptions[ConfigurationKey(self._dataset, row.method, row.params)]:
                names[description].append(row.configuration)
        return names

    @cached_property
    def failed_after_scoring(self) -> list[str]:
        """The configurations that were cross-validated, and failed in a later analysis."""
        return list(filter_rows(self._ranked, status="failed")["configuration"])

    @cached_property
    def failed(self) -> list[str]:
        return self._list_unscored("failed")

    @cached_property
    def skipped(self) -> list[str]:
        return self._list_unscored("skipped")

    # Significance

    @cached_property
    def above_chance(self) -> list[str]:
        rows, beats_chance = self._imaging.itertuples(), self._results.beats_chance
        return [r.configuration for r in rows if beats_chance(r.dataset, r.method, r.params)]

    @cached_property
    def chance(self) -> ChanceTest | None:
        """The test of `best` against chance."""
        if self._best_row is None:
            return None
        is_significant = self._results.beats_chance(*self._best_row[KEY_COLUMNS])
        if (tests := self._select_best("chance").dropna(subset="p_adjusted")).empty:
            return ChanceTest(is_significant) if self._results["chance"].empty else None
        test, has_repeats = tests.iloc[0], self._results.manifest.protocol.repeats > 1
        return ChanceTest(
            is_significant,
            test["p_adjusted"],
            comparison_count=len(self._imaging),
            permutation_count=int(test["permutations"]),
            is_within_sites=self._results.has_sites(self._dataset),
            first_repeat_value=test["observed"] if test["permutations"] and has_repeats else None,
            outcome_count=self.outcome_count,
        )

    @cached_property
    def insufficient_permutation_count(self) -> int:
        """The number of permutations if it is below `MIN_DRAW_COUNT`, or else 0."""
        counts = self._select_best("permutations")["permutations"]
        return next((count for count in counts if count < MIN_DRAW_COUNT), 0)

    @cached_property
    def competitors(self) -> dict[str, Outcome]:
        """The outcome of `best` against each other imaging configuration, if any beats chance."""
        if not self.above_chance:
            return {}
        best, *names = self._imaging["configuration"]
        # The best set decides the pairs that `comparisons` omits.
        outcomes = {
            row.configuration: Outcome.UNDECIDED if row.could_be_best else Outcome.B_RULED_OUT
            for row in self._select("best_set").itertuples()
        }
        # In an exact tie, either configuration can be side `a`.
        for side, other_side in ("ba", "ab"):
            rows = filter_rows(self._pairs, **{side: best})
            outcomes |= dict(zip(rows[other_side], map(Outcome, rows["outcome"]), strict=True))
        return {name: outcomes[name] for name in names if name in outcomes}

    @cached_property
    def planned(self) -> Comparison | None:
        comparison = find_planned_comparison(self._pairs, self.metric)
        return comparison and comparison._replace(outcome_count=self.outcome_count)

    @cached_property
    def missing_planned_methods(self) -> list[str]:
        """The methods of the planned comparison that have no score."""
        scored = list(zip(self._ranked["method"], self._ranked["params"], strict=True))
        names = self._results.primary or ()
        return [name for name in names if not any(matches_label(name, *key) for key in scored)]

    @cached_property
    def open_comparisons(self) -> pd.DataFrame:
        """The rows of `planning` for undecided pairs, with no size for a negligible difference."""
        plans = self._select("planning")
        decided = self._pairs[self._pairs["outcome"] != Outcome.UNDECIDED]
        closed = set(map(frozenset, decided[["a", "b"]].to_numpy()))
        is_open = [frozenset(pair) not in closed for pair in plans[["a", "b"]].to_numpy()]
        plans = plans[plans["question"].ne("interval") & np.array(is_open, bool)]
        sizes = plans["people_needed_if_observed"].where(plans["observed"].abs() >= self.margin)
        return plans.assign(people_needed_if_observed=sizes)

    @cached_property
    def sample_size(self) -> SampleSize | None:
        """The sample size for the first unresolved question: planned pair, best pair, or CI."""
        if self.planned and self.planned.outcome is Outcome.UNDECIDED:
            plans = filter_rows(self.open_comparisons, question="primary")
        elif self.above_chance:
            plans = filter_rows(self.open_comparisons, question="rival")
        else:
            plans = self._select("planning", question="interval", half_width=self.margin)
        if plans.empty:
            return None
        plan = plans.iloc[0]
        pair = None if plan["question"] == "interval" else (plan["a"], plan["b"])
        count = plan["people_needed"]
        is_larger = pd.notna(count) and count > MIN_SAMPLE_SIZE_RATIO * plan["n"]
        return SampleSize(count, self.margin, pair) if is_larger else None

    @cached_property
    def surrogates(self) -> list[SurrogateTest]:
        rows = self._select("surrogates").sort_values("observed", ascending=False, kind="stable")
        rows = rows[self._results.uses_imaging(rows)]
        # Format 1 has no corrected p-values.
        p_values = rows["p_adjusted"].fillna(rows["p_value"])
        return [
            SurrogateTest(r.configuration, int(r.surrogates), r.observed, r.null_mean, p <= ALPHA)
            for r, p in zip(rows.itertuples(), p_values, strict=True)
        ]

    # Confounds

    @cached_property
    def covariates(self) -> list[str]:
        return self._results.list_covariates(self._dataset)

    @cached_property
    def baseline(self) -> Baseline | None:
        """A configuration of the study if there is one, so that the covariates have one score."""
        if len(self._baselines):
            row = self._baselines.iloc[0]
            name, score = row["configuration"], self._get_score(row)
            beats_chance = self._results.beats_chance(*row[KEY_COLUMNS])
        elif len(rows := self._select_best("added_value").dropna(subset="confounds")):
            name, score = None, Score.from_row(rows.iloc[0], "confounds", self.metric)
            beats_chance = score.low > self.task.chance
        else:
            return None
        is_highest = self._best_row is not None and (
            round(score.value, TIE_DIGITS) > round(self._best_row[self._metric_name], TIE_DIGITS)
        )
        return Baseline(name, score, bool(beats_chance), bool(beats_chance and is_highest))

    @cached_property
    def added_value(self) -> AddedValue | None:
        """The test of the first configuration that adds to the covariates, or else of `best`."""
        if (tests := self._select("added_value")).empty:
            return None
        significant = filter_rows(tests, adds=True)
        is_significant = len(significant) > 0
        row = (significant if is_significant else tests).iloc[0]
        # A gain over covariates that score below chance would only be their sampling error.
        has_gain = is_significant and pd.notna(row["gain"]) and row["confounds"] >= self.task.chance
        return AddedValue(
            name=row["configuration"],
            is_significant=is_significant,
            partial_r=row["partial_r"],
            p_value=row["p_adjusted"],
            comparison_count=len(tests),
            combined=Score.from_row(row, "combined", self.metric) if has_gain else None,
            gain=Score.from_row(row, "gain", self.metric) if has_gain else None,
            outcome_count=self.outcome_count,
        )

    # Connections

    @cached_property
    def connections(self) -> list[ConnectionRanking]:
        """The rankings of `_connections_by_atlas` whose configuration beats chance."""
        return [r for r in self._connections_by_atlas if self._results.beats_chance(*r.key)]

    @cached_property
    def connections_at_chance(self) -> list[str]:
        """The configurations that `connections` omits."""
        names = (r.configuration for r in self._connections_by_atlas if r not in self.connections)
        return list(dict.fromkeys(names))

    @cached_property
    def _connections_by_atlas(self) -> list[ConnectionRanking]:
        """By method and atlas, the ranking of the method's best configuration on that atlas."""
        rankings: dict[tuple[str, str], ConnectionRanking] = {}
        best = self._results.iter_best_per_method(self._dataset, "connections", per_atlas=True)
        for row, rows in best:
            key, name = ConfigurationKey(*(row[n] for n in KEY_COLUMNS)), row["configuration"]
            for atlas, atlas_rows in group_by_atlas(rows):
                ranking = ConnectionRanking(key, name, atlas, atlas_rows, self.task)
                rankings.setdefault((key.method, atlas), ranking)
        return list(rankings.values())

    @cached_property
    def edge_tests(self) -> list[EdgeTestSummary]:
        atlases = group_by_atlas(self._select("edge_tests"))
        return [EdgeTestSummary.from_rows(atlas, rows) for atlas, rows in atlases]

    @cached_property
    def group_differences(self) -> dict[str, tuple[int, list[str]]]:
        """For each method's best configuration, its feature count and the features that differ."""
        return {
            row["configuration"]: (len(rows), list(rows["feature"][rows["p_fdr"] < ALPHA]))
            for row, rows in self._results.iter_best_per_method(self._dataset, "groups")
        }

    @cached_property
    def _pairs(self) -> pd.DataFrame:
        datasets = {"dataset_a": self._dataset, "dataset_b": self._dataset}
        rows = filter_rows(self._results["comparisons"], **datasets, metric=self._metric_name)
        return self._results.add_labels(rows)

    def _get_score(self, row: pd.Series) -> Score:
        return Score.from_row(row, self._metric_name, self.metric)

    def _list_unscored(self, status: str) -> list[str]:
        rows = self._select("summary", status=status)
        return list(rows["configuration"][rows[self._metric_name].isna()])

    def _select(self, table: str, **values: object) -> pd.DataFrame:
        """Select the dataset's rows of `table` that have the ranking metric and `values`."""
        rows = filter_rows(self._results.select_dataset(table, self._dataset), **values)
        return filter_rows(rows, metric=self._metric_name) if "metric" in rows else rows

    def _select_best(self, table: str) -> pd.DataFrame:
        if self._best_row is None:
            return self._select(table)[:0]
        return self._select(table, **self._best_row[["method", "params"]])


def find_planned_comparison(pairs: pd.DataFrame, metric: Metric) -> Comparison | None:
    if (rows := filter_rows(pairs, primary=True)).empty:
        return None
    row = rows.iloc[0]
    difference = Score.from_row(row, "difference", metric)
    return Comparison(row["a"], row["b"], Outcome(row["outcome"]), difference, row["p_adjusted"])
