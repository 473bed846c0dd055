"""The text for a paper, from real runs."""

import re
import shutil
from importlib.util import find_spec
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fcbench import load, simulate_cohort
from fcbench.analyses.records import build_manifest
from fcbench.cohorts.cohort import Preparation
from fcbench.cohorts.spec import AbideSpec, DatasetSpec
from fcbench.readers.named_atlases import ATLAS_NAMES
from fcbench.report.dataset import build_dataset_reports
from fcbench.report.paper.data import REGRESSORS, SCRUBBING_FD_THRESHOLD
from fcbench.report.paper.methods import SCHEMES, MethodsText
from fcbench.report.paper.pipelines import PLACEHOLDER, PipelineText
from fcbench.report.paper.references import NILEARN, References
from fcbench.report.paper.results import format_results
from fcbench.report.sections.participants import build_participants_section
from fcbench.results.conclusions import derive_conclusions
from fcbench.results.manifest import DatasetRecord
from fcbench.results.results import Results
from fcbench.session import fetch_catalogue
from fcbench.splits.folds import Scheme
from fcbench_services.connectivity.static import PRECOMPUTED_SHRINKAGE
from fcbench_services.domain.citations import WANG_2019
from tests.fixtures import FIXTURES
from tests.harness.conftest import SMALL_COHORT
from tests.harness.report.synthetic import build_results

COHORT = simulate_cohort(n_people=40, n_regions=10, n_frames=80, static_effect=0.8)
ROWS = np.arange(40)
PARTICIPANTS = pd.DataFrame(
    {"id": [f"sub-{row}" for row in ROWS], "label": COHORT.labels, "centre": ROWS // 10}
    | {"age": 6.0 + ROWS % 11 + COHORT.labels, "sex": np.where(ROWS % 3, "M", "F")}
).replace({"centre": dict(enumerate(["Oslo", "Lima", "Pune", "Perth"]))})
CLINIC = {
    "name": "clinic",
    "series": COHORT.series,
    "participants": PARTICIPANTS,
    "match": "order",
    "site": "centre",
    "confounds": ["age", "sex"],
    "tr": 2,
    "drop_frames": 4,
    "where": {
        "centre": ["Oslo", "Lima", "Pune"],
        "age": {"min": 7},
        "id": list(PARTICIPANTS["id"][1:]),
    },
}
INCLUDED = PARTICIPANTS[1:30].query("age >= 7")
QUICK = {"method": "pearson", "tune": {}}


def format_methods(results):
    return dict(MethodsText(results).paragraphs)


@pytest.fixture(scope="module")
def clinic(evaluate_study):
    return evaluate_study(["pearson", "confounds-only"], CLINIC, edge_test={"permutations": 99})


@pytest.fixture(scope="module")
def describe_methods(open_study_session):
    """Return a function that gives methods' paragraphs and references, without a run."""

    def describe(methods, dataset=None, **keys):
        with open_study_session(methods, dataset, **keys) as session:
            manifest, references = build_manifest(session), References()
        text = PipelineText(1, references)
        return dict(text.format_paragraphs(manifest.configurations)), references

    return describe


def test_data_paragraph_describes_selection_without_ids(clinic):
    data = format_methods(clinic)["Data"]
    assert "centre was Oslo, Lima or Pune, and age was at least 7" in data
    assert "3 sites (Lima, Oslo and Pune)" in data
    assert "10 regions, with 76 frames per run and a repetition time of 2 s" in data
    assert f"age (7 to {INCLUDED['age'].max():g}) and sex" in data
    assert "sub-" not in data


@pytest.mark.parametrize(("count", "expected"), [(1, "among those listed"), (5, "50003.")])
def test_data_paragraph_omits_excluded_value_of_few_subjects(count, expected):
    results = build_results({"tangent": {}}, only=["summary", "subjects"])
    results.manifest.study["datasets"] = [{"name": "cohort", "where": {"code": {"not": ["50003"]}}}]
    results["subjects"].loc[: count - 1, ["included", "reason"]] = False, "outside `where`: code"
    assert f"code was not {expected}" in format_methods(results)["Data"]


def test_data_paragraph_merges_repetition_times_that_print_equal():
    results = build_results({"tangent": {}}, only=["summary"])
    results.manifest.datasets[0].repetition_times = [0.72, float(np.float32(0.72))]
    assert "a repetition time of 0.72 s" in format_methods(results)["Data"]


def test_demographics_describe_included_subjects(clinic):
    [table] = build_participants_section(build_dataset_reports(clinic)[0])
    assert [column.header for column in table.columns][1:4] == ["All", "Patients", "Controls"]
    cells = {name.text: [cell.text for cell in values] for name, *values in table.rows}
    controls, patients = (rows for _, rows in INCLUDED.groupby("label"))
    p_age = stats.ttest_ind(patients["age"], controls["age"], equal_var=False).pvalue
    ages = [f"{o['age'].mean():.1f} ± {o['age'].std():.1f}" for o in (INCLUDED, patients, controls)]
    assert cells["age"] == [*ages, f"{p_age:.3f}"]
    women = patients["sex"] == "F"
    assert cells["sex: F"][1] == f"{women.sum()} ({women.mean():.0%})"
    p_sex = stats.chi2_contingency(pd.crosstab(INCLUDED["label"], INCLUDED["sex"])).pvalue
    assert (cells["sex: F"][-1], cells["sex: M"][-1]) == (f"{p_sex:.3f}", "")
    assert cells["site: Lima"][0].startswith(f"{(INCLUDED['centre'] == 'Lima').sum()} ")


def test_results_text_matches_tables(clinic):
    text = format_results(derive_conclusions(clinic, "clinic"))
    best, baseline = clinic.summary.itertuples()
    first = clinic["connections"].iloc[0]
    significant_count = (clinic["edge_tests"]["p_fdr"] < 0.05).sum()
    for phrase in (
        f"A further {40 - len(INCLUDED)} did not meet",
        f"AUC {best.auc:.2f} (95% CI {best.auc_low:.2f} to {best.auc_high:.2f})",
        f"Brier score of {best.brier:.2f}",
        "It was significantly better than chance (p",
        f"confounds-only on age, sex and site reached AUC {baseline.auc:.2f}",
        f"region {first['name_a']}–region {first['name_b']} (higher in patients)",
        f"{significant_count} of 45 connections were associated",
    ):
        assert phrase in text


def test_cross_dataset_text_counts_each_set_and_omits_folds(evaluate_study):
    datasets = [
        {"name": name, "simulate": SMALL_COHORT | {"n_people": size, "seed": size}}
        for name, size in {"old": 30, "new": 20}.items()
    ]
    results = evaluate_study(
        [QUICK], datasets=datasets, cv={"scheme": "cross-dataset", "train": "old"}
    )
    text, [report] = format_methods(results), build_dataset_reports(results)
    assert "The simulated training set old comprised 15 patients" in text["Data"]
    assert "The simulated test set new comprised 10 patients" in text["Data"]
    full_text = " ".join([*text.values(), format_results(report.conclusions), report.subjects_text])
    assert not re.search(r"repeat|fold|\b25\b", full_text)
    assert [table.rows[0][1].text for table in build_participants_section(report)] == ["30", "20"]
    assert report.title == "old → new (simulated)"
    assert "is simulated" in results.verdicts["old → new"]
    assert "site" not in text["Data"] + text["Validation"]


@pytest.mark.parametrize("target", ["binary", "multiclass", "regression"])
def test_leave_site_out_text_omits_repeats(evaluate_study, target):
    dataset = {"simulate": SMALL_COHORT | {"target": target, "n_sites": 3}}
    results = evaluate_study([QUICK], dataset, cv={"scheme": "leave-site-out"})
    text = format_methods(results)
    assert text["Data"].startswith("The simulated dataset comprised")
    assert "leaving out each site" in text["Validation"]
    assert "repeat" not in " ".join(
        [*text.values(), format_results(build_dataset_reports(results)[0].conclusions)]
    )


def test_pipeline_text_fills_stage_templates(describe_methods):
    sweep = {"method": "fourier-temporal", "sweep": {"window": [20, 30]}, "set": {"p_value": 0.05}}
    text, _ = describe_methods([sweep, "pearson", sweep | {"method": "central-moments"}])
    assert "Windows were 20 or 30 frames long, with a step of 8 frames." in text["fourier-temporal"]
    assert "temporal axes" in text["fourier-temporal"]
    assert "spatial" not in text["fourier-temporal"]
    assert "t-test gave p < 0.05." in text["fourier-temporal"]
    assert "C, was 0.001, 0.01, 0.1 or 1. Within each training set" in text["pearson"]
    assert text["central-moments"].startswith("Connectivity was as for fourier-temporal. The feat")


def test_pipeline_text_qualifies_partial_settings(describe_methods):
    text, _ = describe_methods(
        [{"method": "brain-states", "sweep": {"frames": [None, 90], "seed": [3]}}]
    )
    assert "In some configurations, runs were cut to their first 90 frames." in text["brain-states"]
    assert "Its parameter `seed` was 3." in text["brain-states"]


def test_fuzzy_methods_cite_their_article(describe_methods):
    text, references = describe_methods(["uffm-m2svc"])
    mark = f"[{references.index(WANG_2019) + 1}]"
    assert f"unsupervised fuzzy feature mapping {mark}" in text["uffm-m2svc"]
    assert f"rows of the correlation matrix {mark}" in text["uffm-m2svc"]
    assert [s for s in references if re.match("Zhang|Wang", s)] == [WANG_2019]


def test_builtin_stage_prose_names_only_its_parameters(shared_services):
    for info in fetch_catalogue([], shared_services).values():
        named = {name for sentence in info.prose for _, name in PLACEHOLDER.findall(sentence)}
        assert info.prose, info.name
        assert named <= {parameter.name for parameter in info.parameters}, info.name


def test_methods_name_undocumented_stage_and_cite_only_evaluated_ones():
    methods = MethodsText(build_results(only=["summary", "surrogates"]))
    text = dict(methods.paragraphs)
    assert "broken" not in text
    assert text["fourier-2d2pca"].startswith(
        "The pipeline used `fourier-2d2pca-stage` (Features of fourier-2d2pca) [3]. Its parameter "
        "`penalty` was 0.5, `window` was 30, 50 or 100 and `step` was 4 or 8."
    )
    assert "`C` could be 0.01, 0.1 or 1." in text["tangent"]
    assert methods.references[2] == "The source of fourier-2d2pca"
    assert "5-fold cross-validation, stratified by class, and repeated 2" in text["Validation"]
    assert "99 phase-randomised" in text["Statistics"]
    assert "permutations" not in text["Statistics"]
    assert not any("broken" in source or "Benjamini" in source for source in methods.references)


def test_schemes_all_have_descriptions():
    assert set(SCHEMES) == set(get_args(Scheme))


def test_tuned_parameter_follows_task_substitution(describe_methods):
    tune = {"t-test.p_value": [0.1, 0.5], "class_weight": [None, "balanced"]}
    dataset = {"simulate": SMALL_COHORT | {"target": "regression"}}
    text, _ = describe_methods([{"method": "central-moments", "tune": tune}], dataset)
    assert "correlation with the target had p < 0.1 or 0.5." in text["central-moments"]


def test_data_paragraph_scopes_preparation_by_atlas(evaluate_study):
    constant_in_patients = [
        series * (np.arange(10) >= label)
        for series, label in zip(COHORT.series, COHORT.labels, strict=True)
    ]
    atlases = {"a": {"series": COHORT.series}, "b": {"series": constant_in_patients, "frames": 70}}
    dataset = {"labels": COHORT.labels, "drop_frames": 4, "atlases": atlases}
    data = format_methods(evaluate_study(["cpm"], dataset))["Data"]
    assert "Runs were truncated to 70 frames, and shorter ones were excluded (on b only)." in data
    assert "10 regions of the b atlas, with 70 to 76 frames per run" in data


def test_covariates_match_baseline_inputs(evaluate_study):
    series = [values[: 60 + 5 * (row % 4)] for row, values in enumerate(COHORT.series)]
    dataset = {key: CLINIC[key] for key in ("participants", "match")} | {"series": series}
    methods = [QUICK | {"adjust": "regress"}, {"method": "confounds-only", "tune": {}}]
    results = evaluate_study(
        methods, dataset | {"confounds": ["age"]}, cv={"folds": 3, "repeats": 1}
    )
    text, covariates = format_methods(results), "age and the number of valid frames"
    assert f"The features were {covariates}." in text["confounds-only"]
    assert f"a ridge regression on {covariates} was" in text["Statistics"]
    assert "The confounds (age and number of valid frames) alone" in results.verdicts["simulated"]
    assert "The linear effects of age were subtracted" in text["pearson"]
    assert "site" not in " ".join(text.values())
    assert "classifier’s own decision rule" in text["Validation"]
    assert "inner folds" not in text["Validation"]


def test_format_2_infers_covariates_and_omits_absent_baseline():
    results = build_results(only=["summary"], sweeps={"tangent": {}})
    text = (
        "Data quality differs with the label, in the mean number of valid frames (patients: 90; "
        "controls: 120). A method can predict the label from that alone, so confounds-only "
        "includes it."
    )
    stored = results.manifest.datasets[0].model_dump(exclude={"quality_measures"})
    stored["findings"] = [{"kind": "quality", "text": text, "in_verdict": True}]
    results.manifest.datasets[0] = DatasetRecord.model_validate(stored)
    assert results.list_covariates("cohort") == ["age", "site", "number of valid frames"]
    assert "confounds-only" not in format_results(build_dataset_reports(results)[0].conclusions)


def describe_images(results, strategies=(), **keys):
    """Return the Data paragraph and the references, had the dataset been read with `keys`."""
    manifest = results.manifest.model_copy(deep=True)
    spec = DatasetSpec.model_validate({"name": "clinic", "images": "{id}.nii"} | keys)
    manifest.study["datasets"] = [spec.model_dump(mode="json")]
    manifest.datasets[0].preparations = {"": [Preparation(strategies=strategies)]}
    methods = MethodsText(Results(manifest, results.tables))
    return dict(methods.paragraphs)["Data"], methods.references


def test_denoising_text_follows_applied_strategy(clinic):
    text, _ = describe_images(clinic, ["none"])
    assert "Nuisance regression was not applied" in text
    assert "motion" not in text
    text, references = describe_images(clinic, ["simple"])
    assert f"nilearn [{references.index(NILEARN) + 1}] removed the 6 motion parameters" in text
    assert describe_images(clinic, ["none", "simple"])[0].count("In some runs") == 2


def test_format_2_infers_strategies_from_notes(clinic):
    stored = clinic.manifest.datasets[0].model_dump(exclude={"preparations"})
    notes = ["Confound strategy: none (1 file).", "On b: Confound strategy: simple (3 files)."]
    record = DatasetRecord.model_validate(stored | {"atlases": {"a": 5, "b": 9}, "notes": notes})
    strategies = [record.get_preparation(atlas, "", 0).strategies for atlas in "ab"]
    assert strategies == [["none"], ["none", "simple"]]


@pytest.mark.system
def test_methods_name_regions_networks_and_learning_curve(evaluate_study):
    series = list(np.random.default_rng(0).standard_normal((20, 30, 116)))
    dataset = {"series": series, "labels": ROWS[:20] % 2, "atlas": "aal116", "regions": ["1-92"]}
    method = {"name": "m", "views": {"main": ["pearson", {"edges": {"network": "whole"}}]}}
    method |= {"sweep": {"network": ["whole", "SUB"]}, "tune": {}}
    cv = {"folds": 2, "repeats": 1, "learning_curve": [0.6, 1]}
    results = evaluate_study([method], dataset | {"layout": "time-by-region"}, cv=cv)
    text, subcortical_count = format_methods(results), results["regions"]["network"].eq("SUB").sum()
    assert "regions in columns 1-92 (Precentral_L to Cerebelum_Crus1_R)." in text["Data"]
    assert f"whole (90 regions) and SUB (subcortical, {subcortical_count} regions)" in text["Data"]
    assert "subsets of 60% and 100% of each training set" in text["Statistics"]
    assert "with 6 training subjects" in format_results(derive_conclusions(results, "simulated"))


@pytest.mark.system
def test_pipeline_text_states_direction_and_bands_of_plugin(describe_methods, tmp_path):
    (tmp_path / "lagged.py").write_text(
        "class Lagged:\n    directed, bands = True, ('short', 'long')\n"
        "    def estimate_connectivity(self, series, tr):\n        return None\n"
    )
    method = {"name": "flow", "views": {"main": ["lagged", "edges"]}}
    text, _ = describe_methods([method], plugins=[str(tmp_path / "lagged.py")], services=[])
    assert "for the bands short and long" in text["flow"]
    assert "entry (i, j) was the connection from region i to region j" in text["flow"]


def test_method_has_one_paragraph_with_and_without_constant_regions(evaluate_study):
    constant = [COHORT.series[0] * (np.arange(10) > 0), *COHORT.series[1:20]]
    datasets = [
        {"name": name, "series": series, "labels": ROWS[:20] % 2}
        for name, series in {"a": constant, "b": COHORT.series[20:]}.items()
    ]
    text = format_methods(evaluate_study([QUICK], datasets=datasets, cv={"folds": 2, "repeats": 1}))
    assert "constant signal" in text["pearson"]


def test_denoising_text_includes_overridden_settings(clinic):
    text, _ = describe_images(clinic, denoise={"strategy": "compcor", "global_signal": True})
    assert "; 5 anatomical CompCor components; cosine drift terms; and the global signal." in text
    text, _ = describe_images(clinic, denoise={"strategy": "scrubbing", "fd_threshold": 0.2})
    assert "exceeded 0.2 mm or their standardised DVARS 1.5" in text


def test_denoising_text_matches_nilearns_presets():
    from nilearn.interfaces.fmriprep.load_confounds_strategy import preset_strategies

    words = {"high_pass": "cosine", "motion": "motion", "wm_csf": "CSF", "compcor": "CompCor"}
    for name, preset in preset_strategies.items():
        text = " ".join(REGRESSORS[name])
        assert {part for part in words if words[part] in text} == {*preset["strategy"]} & {*words}
        assert ("same expansions" in text) == (preset.get("wm_csf") == "full")
        assert preset.get("motion", "full") == "full"
    limits = [preset_strategies["scrubbing"][k] for k in ("fd_threshold", "std_dvars_threshold")]
    assert limits == [SCRUBBING_FD_THRESHOLD, 1.5]


def test_paper_without_usable_site_makes_no_claims(evaluate_study):
    sites = [f"site-{label}-{row // 20}" for row, label in enumerate(COHORT.labels)]
    dataset = {"series": COHORT.series, "labels": COHORT.labels, "sites": sites}
    method = {"name": "by-hand", "views": {"main": ["partial", "edges", "z-score"]}}
    results = evaluate_study([method], dataset, cv={"scheme": "leave-site-out"})
    text = format_methods(results)
    assert "C, was 0.001, 0.01, 0.1 or 1" in text["by-hand"]
    claims = [
        text["Statistics"],
        format_results(build_dataset_reports(results)[0].conclusions),
        *results.verdicts.values(),
    ]
    assert not re.search("(against|than|beats) chance|No configuration|nan", " ".join(claims))


def test_validation_has_a_paragraph_for_each_distinct_protocol(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-2/results.tar.xz", tmp_path)
    text = format_methods(load(tmp_path / "results"))
    assert "Tuning maximised the R²" in text["Validation: number (simulated)"]
    assert "R²" not in text["Validation: two-classes (simulated)"]


def test_cite_atlas_covers_named_atlases(clinic):
    for name in (*ATLAS_NAMES, *get_args(AbideSpec.model_fields["atlas"].annotation)):
        assert References().cite_atlas(name).endswith(" atlas [1]"), name
    text, references = describe_images(clinic, atlas="schaefer400")
    assert "regions of the Schaefer atlas [1]" in text
    assert references[0].startswith("Schaefer A et al. (2018)")


def test_validation_describes_actual_splits(open_study_session, clinic):
    def describe(**cv):
        with open_study_session(["pearson", "confounds-only"], CLINIC, cv=cv) as session:
            return format_methods(Results(build_manifest(session), clinic.tables))["Validation"]

    assert "subsampled" not in format_methods(clinic)["Validation"]
    small_folds = describe(folds=10, repeats=1, inner_folds=30)
    assert "randomly subsampled" in small_folds
    smaller_class = INCLUDED["label"].value_counts().min()
    assert int(re.search(r"into (\d+) inner folds, strat", small_folds)[1]) < smaller_class
    by_site = describe(scheme="leave-site-out")
    assert "split into 2 inner folds, each holding out whole sites." in by_site
    assert "maximised the within-site AUC" in by_site


def test_precomputed_matrices_are_not_described_as_time_series(evaluate_study):
    dataset = {"matrices": [np.corrcoef(values.T) for values in COHORT.series]}
    methods = [{"method": name, "tune": {}} for name in ("recommended", "tangent", "pearson")]
    text = format_methods(
        evaluate_study(methods, dataset | {"labels": COHORT.labels}, cv={"folds": 2, "repeats": 1})
    )
    assert not re.search("(?i)time series|smoothed|each run", " ".join(text.values()))
    assert f"identity was fixed at {PRECOMPUTED_SHRINKAGE}." in text["tangent"]
    assert "identity was 0.3." in text["recommended"]


def test_tuning_text_matches_grid(describe_methods):
    tune = {"spectrum": [True, False], "C": [5, 1, 9, 2, 3, 4, 6, 7, 8]}
    text, _ = describe_methods([{"method": "fourier-2d2pca", "tune": tune}])
    assert "In some tuning candidates, each edge’s sequence was first" in text["fourier-2d2pca"]
    assert "C was one of 9 values from 1 to 9" in text["fourier-2d2pca"]


@pytest.mark.skipif(not find_spec("skorch"), reason="needs PyTorch")
def test_transformer_text_states_differences_from_original(describe_methods):
    text, _ = describe_methods(["brain-network-transformer"])
    assert "Unlike its authors’ code" in text["brain-network-transformer"]
