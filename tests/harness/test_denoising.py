import json

import numpy as np
import pandas as pd
import pytest
import yaml
from nilearn.interfaces.fmriprep import load_confounds_strategy
from nilearn.signal import clean
from scipy.fft import idct

import fcbench
from fcbench.cohorts.loading import load_cohorts
from fcbench.cohorts.spec import DatasetSpec, Denoising
from fcbench.errors import InputError
from fcbench.models.training import build_catalogue, load_stages
from fcbench.readers.confounds import ConfoundsTable
from fcbench.scaffold.columns import TargetOptions
from fcbench.scaffold.dataset import generate_dataset_yaml
from fcbench.scaffold.file_groups import scan_directory
from fcbench.scaffold.participants import discover_tables
from fcbench.study.configurations import build_configurations
from fcbench.study.study import load_study

FRAME_COUNT = 100
SIMPLE = Denoising(strategy="simple")
OLD_NAMES = {
    **{f"trans_{axis}": axis.upper() for axis in "xyz"},
    **{f"rot_{axis}": f"Rot{axis.upper()}" for axis in "xyz"},
    **{f"a_comp_cor_0{number}": f"aCompCor0{number}" for number in range(6)},
    "csf": "CSF",
    "white_matter": "WhiteMatter",
    "global_signal": "GlobalSignal",
    "framewise_displacement": "FramewiseDisplacement",
    "std_dvars": "stdDVARS",
    "non_steady_state_outlier00": "NonSteadyStateOutlier00",
}
TABLE = "confounds/sub-{id}_task-rest_desc-confounds_timeseries.tsv"
OLD_TABLE = "old/sub-{id}_task-rest_bold_confounds.tsv"
KEYS = {
    "series": "series/sub-{id}.npy",
    "confounds_files": TABLE,
    "participants": "participants.csv",
    "label": "dx",
    "positive": "case",
    "layout": "time-by-region",
    "tr": 2,
}


def simulate_subject(number):
    """Return raw series and a current fMRIPrep's table. The classes differ only in an artifact."""
    rng = np.random.default_rng(number)
    table = pd.DataFrame(rng.normal(size=(FRAME_COUNT, len(OLD_NAMES))), columns=list(OLD_NAMES))
    table["framewise_displacement"] = [np.nan, *rng.uniform(0, 0.3, FRAME_COUNT - 1)]
    table.loc[[20, 24, 30, 97], "framewise_displacement"] = 0.9
    table["std_dvars"] = np.where(table.index == 60, 2.0, 1.0)
    table["non_steady_state_outlier00"] = 1.0 * (table.index == 0)
    for name, values in list(table.filter(regex="trans|rot|csf|white").items()):
        table[f"{name}_derivative1"] = values.diff()
        table[f"{name}_power2"] = values**2
        table[f"{name}_derivative1_power2"] = values.diff() ** 2
    # A 200 s run has two cosines at fMRIPrep's cut-off of 128 s.
    table[["cosine00", "cosine01"]] = idct(np.eye(FRAME_COUNT)[1:3], norm="ortho").T
    artifact = 3 * (number % 2) * table[["white_matter"]].to_numpy()
    return 500 + rng.normal(size=(FRAME_COUNT, 6)) + artifact, table


@pytest.fixture
def write_cohort(write_file):
    def write(subject_count=2):
        subjects = list(map(simulate_subject, range(subject_count)))
        for number, (series, table) in enumerate(subjects):
            write_file(KEYS["series"].format(id=number), series)
            text_options = {"sep": "\t", "index": False, "na_rep": "n/a"}
            path = write_file(TABLE.format(id=number), table.to_csv(**text_options))
            masks = {name: {"Mask": "combined"} for name in table.filter(like="a_comp")}
            write_file(path.with_suffix(".json"), json.dumps(masks))
            old_table = table[list(OLD_NAMES)].rename(columns=OLD_NAMES)
            write_file(OLD_TABLE.format(id=number), old_table.to_csv(**text_options))
        rows = (f"{n},{['control', 'case'][n % 2]},0.{n + 1}1\n" for n in range(subject_count))
        write_file("participants.csv", "id,dx,mean_fd\n" + "".join(rows))
        return subjects

    return write


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("label", "arguments"),
    [
        ("simple+global_signal", {"global_signal": "basic"}),
        ("scrubbing", {}),
        ("compcor+n_compcor=3", {"n_compcor": 3}),
    ],
)
def test_denoised_series_match_nilearn(load_dataset, write_cohort, tmp_path, label, arguments):
    [(series, _), _] = write_cohort()
    image = tmp_path / "confounds/sub-0_task-rest_desc-preproc_bold.nii.gz"
    confounds, frames = load_confounds_strategy(str(image), label.split("+")[0], **arguments)
    expected = clean(
        series, confounds=confounds, sample_mask=frames, detrend=False, standardize=None
    )
    for pattern in (TABLE, OLD_TABLE):
        cohort = load_dataset(**KEYS | {"confounds_files": pattern}, denoise=label)
        [run] = cohort.subjects[0].runs
        np.testing.assert_array_equal(np.flatnonzero(run.valid), frames)
        np.testing.assert_allclose(run.values[run.valid], expected, atol=1e-8)


def test_motion_comes_from_column_or_confounds_files(load_dataset, write_cohort):
    subjects = write_cohort()
    plain = load_dataset(**KEYS | {"confounds_files": None})
    from_files, from_column = load_dataset(**KEYS), load_dataset(**KEYS, motion="mean_fd")
    expected = [table["framewise_displacement"][1:].mean() for _, table in subjects]
    assert plain.motion is None
    np.testing.assert_allclose(from_files.motion, expected)
    assert from_column.exclude_subjects({0: ""}).motion.tolist() == [0.21]
    assert plain.first_scans.digest == from_files.first_scans.digest


@pytest.mark.parametrize(
    ("keys", "measures"),
    [
        ({}, ("head motion",)),
        ({"motion": "mean_fd"}, ("head motion",)),
        ({"atlases": {"full": {}, "few": {"regions": "1-4"}}}, ("head motion",)),
        ({"motion": "mean_fd", "confounds": ["MEAN_FD"]}, ()),
    ],
)
def test_nonimaging_features_include_motion_once(load_dataset, write_cohort, keys, measures):
    write_cohort(3)
    cohort = load_dataset(**KEYS | keys)
    assert cohort.quality.varying_measures == measures
    columns = cohort.nonimaging_features.T.tolist()
    assert columns.count(cohort.motion.tolist()) == 1


def test_confounds_only_model_reads_motion_of_new_subjects(
    write_cohort, write_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_cohort(12)
    rows = (f"{n},{['control', 'case'][n % 2]},{n % 2 + n / 100}\n" for n in range(12))
    write_file("participants.csv", "id,dx,mean_fd\n" + "".join(rows))
    dataset = KEYS | {"name": "raw", "confounds_files": None}
    study = {"datasets": [dataset | {"motion": "mean_fd"}], "methods": ["confounds-only"]}
    [cohort] = load_cohorts(load_study(study).datasets[0])
    [finding] = (finding for finding in cohort.findings if finding.in_verdict)
    assert "in the mean head motion" in finding.text
    model = fcbench.Model.from_method({"method": "confounds-only", "tune": {}}).fit(cohort)
    assert (fcbench.predict(model, study)["score"] > 0).tolist() == [False, True] * 6
    without_motion = fcbench.predict(model, study | {"datasets": [dataset]})
    assert set(without_motion["flags"]) == {"missing head motion"}


def test_denoising_orients_series_and_skips_blank_frames(load_dataset, write_cohort, write_file):
    subjects = write_cohort()
    for number, (series, _) in enumerate(subjects):
        series[50], series[:, 2] = np.nan, np.nan
        write_file(KEYS["series"].format(id=number), series.T)
    keys = KEYS | {"layout": "region-by-time", "max_dead_regions": 0.2, "denoise": "simple"}
    [run] = load_dataset(**keys).subjects[1].runs
    assert np.flatnonzero(~run.valid).tolist() == [0, 50]
    assert not run.values[:, 2].any()
    artifact = subjects[1][1]["white_matter"][run.valid]
    assert abs(np.corrcoef(artifact, run.values[run.valid, 0])[0, 1]) < 1e-8
    series[70, 4] = np.nan
    write_file(KEYS["series"].format(id=1), series.T)
    with pytest.raises(InputError, match="frame 71, region 5"):
        load_dataset(**keys)


@pytest.mark.parametrize(
    ("keys", "files", "message"),
    [
        ({"confounds_files": None}, {}, "Give fMRIPrep's tables as `confounds_files`"),
        ({"confounds_files": "confounds/a.tsv"}, {}, r"both be paths with \{id\}"),
        ({"confounds_files": OLD_TABLE, "tr": None}, {}, "Set `tr`"),
        ({"denoise": ["none", "simple"]}, {}, "sweep: "),
        ({}, {"series/sub-1.npy": np.eye(90, 6)}, "90 frames, but 100 rows"),
        ({}, {TABLE.format(id=1): "1 2 3\n4 5 6\n"}, "expected a header"),
        ({}, {TABLE.format(id=1): "csf\trot_x\n1\t2\n3\tbad\n"}, "frame 2: rot_x is 'bad'"),
        (
            {"series": "series/sub-{id}*.npy"},
            {"series/sub-1_run-2.npy": np.eye(FRAME_COUNT, 6)},
            "matches both",
        ),
    ],
)
def test_denoising_rejects_invalid_input(
    load_dataset, write_cohort, write_file, keys, files, message
):
    write_cohort()
    for name, content in files.items():
        write_file(name, content)
    with pytest.raises(ValueError, match=message):
        load_dataset(**KEYS | {"denoise": "simple"} | keys)


def test_confounds_table_reads_spreadsheet_export(write_file):
    path = write_file(
        "a.csv", "Confounds, run 1;;\r\nX;note;RotX\r\n1,5;a;n/a\r\n2;b;-0,25\r\n;;\r\n"
    )
    expected = pd.DataFrame({"trans_x": [1.5, 2], "rot_x": [np.nan, -0.25]})
    pd.testing.assert_frame_equal(ConfoundsTable.from_file(path).columns, expected)


def test_denoising_label_round_trips():
    keys = {"low_pass": 0.1, "strategy": "compcor", "global_signal": True, "high_pass": None}
    label = Denoising(**keys).label
    assert label == "compcor+global_signal+high_pass=null+low_pass=0.1"
    assert Denoising(high_pass=0.01, detrend=True).override(label) == Denoising(
        **keys, detrend=True
    )


def test_init_adds_confounds_files_and_motion(write_cohort, tmp_path):
    write_cohort(4)
    responses = {"Which files hold the confounds?": "old", "A file is": "time"}

    def prompt(message, choices):
        assert all(isinstance(description, str) for description in choices.values())
        [prefix] = (responses[start] for start in responses if message.startswith(start))
        return next(choice for choice in choices if choice.startswith(prefix))

    text = generate_dataset_yaml(
        tmp_path, relative_to=tmp_path, prompt=prompt, target_options=TargetOptions(positive="case")
    )
    [keys] = yaml.safe_load(text)["datasets"]
    assert (keys["motion"], keys["denoise"]) == ("mean_fd", {"strategy": "simple"})
    [cohort] = load_cohorts(DatasetSpec.model_validate(keys, context={"directory": tmp_path}))
    assert cohort.first_scans.preparations[0].strategies == ["simple"]


def test_discover_tables_includes_bids_phenotype_directory(write_file, tmp_path):
    for name in ("bprs", "sans"):
        rows = "".join(f"sub-{n}\t{n}\t2\t3\n" for n in range(6))
        write_file(f"phenotype/{name}.tsv", f"participant_id\t{name}\ta\tb\n{rows}")
    tables = discover_tables(tmp_path, scan_directory(tmp_path)).tables
    assert {"bprs", "sans"} <= {name for table in tables for name in table.cells}


def test_denoise_selects_scans_and_excludes_from_all(
    write_cohort, write_file, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    table = write_cohort(3)[0][1].assign(framewise_displacement=0.9)
    write_file(TABLE.format(id=0), table.to_csv(sep="\t"))
    stack = {"method": "stack", "members": ["pearson"], "set": {"denoise": {"detrend": True}}}
    methods = [{"method": "pearson", "tune": {"denoise": ["detrend", "scrubbing"]}}, stack]
    dataset = {"name": "raw", "atlases": {"full": {}, "few": {"regions": "1-4"}}, **KEYS}
    study = load_study({"datasets": [dataset], "methods": methods})
    [cohort] = load_cohorts(study.datasets[0], study.denoising_labels)
    stages = build_catalogue(load_stages([]))
    configurations = build_configurations(study, stages, cohort.task, list(cohort.atlases))
    assert [c.spec.list_atlases() for c in configurations[1:]] == [
        ["few denoise detrend", "few denoise scrubbing"],
        ["full denoise detrend", "few denoise detrend"],
    ]
    [exclusion] = cohort.excluded
    assert exclusion.kind == "too few valid frames on atlas full with denoise scrubbing"
    assert [len(scans.subjects) for scans in cohort.scans.values()] == [2] * 6


def test_denoise_sweep_reports_each_note_once(write_cohort, write_file, tmp_path):
    for number, (_, table) in enumerate(write_cohort(3)):
        without_csf = table[list(OLD_NAMES)].rename(columns=OLD_NAMES).drop(columns="CSF")
        write_file(OLD_TABLE.format(id=number), without_csf.to_csv(sep="\t"))
    atlases = {"full": {}, "few": {"regions": "1-4"}}
    keys = KEYS | {"name": "raw", "confounds_files": OLD_TABLE, "atlases": atlases}
    spec = DatasetSpec.model_validate(keys, context={"directory": tmp_path})
    [cohort] = load_cohorts(spec, ["none", "simple", "compcor", "simple+global_signal"])
    assert cohort.notes == (
        "Without `denoise`, the confounds files are not regressed out (3 files).",
        "With denoise simple or simple+global_signal: The confounds lack CSF, so the only tissue "
        "regressor is white matter (3 files).",
    )
    lacking_csf = [key for key, scans in cohort.scans.items() if scans.preparations[0].lacks_csf]
    assert lacking_csf[::2] == ["full denoise simple", "full denoise simple+global_signal"]


def test_motion_omits_excluded_runs(load_dataset, write_cohort, write_file):
    keys = KEYS | {"denoise": "scrubbing", "series": "series/sub-{id}_run-{run}.npy"}
    keys["confounds_files"] = "runs/sub-{id}_run-{run}.tsv"
    subjects = write_cohort()
    for number, (series, table) in enumerate(subjects):
        for run, confounds in enumerate([table, table.assign(framewise_displacement=3.0)]):
            write_file(keys["series"].format(id=number, run=run), series)
            write_file(keys["confounds_files"].format(id=number, run=run), confounds.to_csv())
    expected = [table["framewise_displacement"].mean() for _, table in subjects]
    np.testing.assert_allclose(load_dataset(**keys).motion, expected)


def test_model_denoises_new_subjects_as_in_training(write_cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    series, tables = zip(*write_cohort(6), strict=True)
    method = {"method": "pearson", "sweep": {"denoise": ["simple"]}, "tune": {}}
    dataset = {"name": "raw", "denoise": "compcor", **KEYS}
    study = {"datasets": [dataset], "methods": [method], "cv": {"folds": 2}}
    fcbench.fit(study, "pearson", "model", cell={"denoise": "simple"})
    model = fcbench.Model.load("model")
    [cohort] = load_cohorts(load_study(study).datasets[0].model_copy(update={"denoise": SIMPLE}))
    expected = fcbench.Model.from_method({"method": "pearson", "tune": {}}).fit(cohort)
    subjects = pd.DataFrame({"series": list(series), "confounds_files": list(map(dict, tables))})
    for scores in (fcbench.predict(model, study)["score"], model.decision_function(subjects)):
        np.testing.assert_allclose(scores, expected.decision_function(cohort), atol=1e-8)
    with pytest.raises(InputError, match="`confounds_files`"):
        model.predict(list(series))


@pytest.mark.system
def test_sweep_shows_effect_of_denoising(write_cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cohort(24)
    method = {"method": "pearson", "sweep": {"denoise": ["none", "simple"]}, "tune": {}}
    study = {"datasets": [{"name": "raw", **KEYS}], "methods": [method], "workers": 1}
    results = fcbench.run(study | {"cv": {"folds": 3, "repeats": 1}}, "results")
    auc = results.summary.set_index("params")["auc"]
    assert auc['{"denoise": "none"}'] == 1
    assert auc['{"denoise": "simple"}'] < 0.8
    assert results["qc_fc"]["median_abs_qc_fc"].nunique() == 2
    report = (tmp_path / "results/report.html").read_text()
    assert "set to simple, nuisance regression with nilearn" in report
