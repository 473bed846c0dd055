"""Pooling of a subject's files as runs, and matching of their outliers files."""

import numpy as np
import pytest

from fcbench.errors import InputError

IS_OUTLIER = np.isin(np.arange(30), [0, 7, 8])


@pytest.fixture
def load_runs(load_dataset, write_file, dataset_keys, series):
    """Return a function that writes one file per subject and name, and loads subject 1's runs."""

    def load_first_subject(*names, **keys):
        for subject, values in enumerate(series, 1):
            for shift, name in enumerate(names):
                write_file(f"runs/sub-{subject}_{name}.tsv", np.roll(values, shift, axis=1))
        return (
            load_dataset(**dataset_keys | {"series": "runs/sub-{id}_*.tsv"} | keys).subjects[0].runs
        )

    return load_first_subject


@pytest.mark.parametrize(
    ("names", "difference"),
    [
        (("task-rest", "task-nback"), "task is nback or rest"),
        (("feature-noGSR", "feature-withGSR"), "feature is noGSR or withGSR"),
        (("run-1_echo-1", "run-1_echo-2"), "echo is 1 or 2"),
        (("run-1", "run-2_rec-moco"), "rec is moco or none"),
        (("rest", "nback"), "differ in 'nback' and 'rest'"),
    ],
)
def test_different_data_types_are_not_pooled_as_runs(load_runs, names, difference):
    with pytest.raises(InputError, match=difference):
        load_runs(*names)


@pytest.mark.parametrize(
    "names",
    [
        ("run-1", "run-2"),
        ("ses-post", "ses-pre"),
        ("acq-mb_dir-AP", "acq-sb_dir-PA"),
        ("REST1_LR", "REST2_RL"),
        ("task-rest_ts", "task-rest_run-2_ts"),
    ],
)
def test_runs_are_pooled_in_order(load_runs, series, names):
    first, second = load_runs(*names)
    np.testing.assert_array_equal(first.values, series[0])
    np.testing.assert_array_equal(second.values, np.roll(series[0], 1, axis=1))


def test_placeholders_select_or_pool_tasks(load_runs, series):
    tasks = "task-nback", "task-rest"
    (run,) = load_runs(*tasks, series="runs/sub-{id}_task-{task}.tsv", where={"task": "nback"})
    np.testing.assert_array_equal(run.values, series[0])
    assert len(load_runs(*tasks, series="runs/sub-{id}_task-{run}.tsv")) == 2


@pytest.mark.parametrize("numbers", [(1, 2), (2, 3)])
def test_concatenated_runs_file_is_skipped(load_runs, write_file, series, numbers):
    write_file("runs/sub-1_ts.tsv", np.vstack([series[0], np.roll(series[0], 1, axis=1)]))
    assert [len(run.values) for run in load_runs(*(f"run-{n}_ts" for n in numbers))] == [30, 30]


@pytest.mark.parametrize(
    "extra_entities", ["space-MNI_cohort-2_seg-A", "hemi-L_atlas-A_desc-smooth"]
)
def test_outliers_file_is_matched_to_run(load_runs, write_file, extra_entities):
    for run, flags in {
        "run-1_": IS_OUTLIER,
        "run-2_": IS_OUTLIER[::-1],
        "": [*IS_OUTLIER, *IS_OUTLIER],
    }.items():
        write_file(f"runs/sub-1_task-rest_{run}outliers.tsv", flags, "framewise_displacement")
    names = [f"task-rest_run-{run}_{extra_entities}_timeseries" for run in (1, 2)]
    runs = load_runs(*names, series="runs/sub-{id}_*_timeseries.tsv")
    np.testing.assert_array_equal([run.valid for run in runs], [~IS_OUTLIER, ~IS_OUTLIER[::-1]])


def test_outliers_with_mostly_ones_require_one_means(load_dataset, write_file, dataset_keys):
    for subject in range(1, 5):
        write_file(f"censor/{subject}.1D", ~IS_OUTLIER)
    keys = dataset_keys | {"outliers": "censor/{id}.1D"}
    with pytest.raises(InputError, match=r"90% of the frames.*`one_means: keep`"):
        load_dataset(**keys)
    np.testing.assert_array_equal(
        load_dataset(**keys, one_means="keep").subjects[0].runs[0].valid, ~IS_OUTLIER
    )


def test_outliers_with_one_high_motion_subject_are_accepted(load_dataset, write_file, dataset_keys):
    for subject in range(1, 5):
        write_file(f"censor/{subject}.1D", np.arange(30) < (20 if subject == 1 else 2))
    cohort = load_dataset(**dataset_keys, outliers="censor/{id}.1D")
    assert [subject.runs[0].valid.sum() for subject in cohort.subjects] == [10, 28, 28, 28]


def test_outliers_accept_any_number_format(load_dataset, write_file, dataset_keys):
    keys = dataset_keys | {"outliers": "censor/{id}.txt"}
    for subject in range(1, 5):
        write_file(f"censor/{subject}.txt", "".join(f"{flag:d}E0\n" for flag in 1 * IS_OUTLIER))
    np.testing.assert_array_equal(load_dataset(**keys).subjects[0].runs[0].valid, ~IS_OUTLIER)
    write_file("censor/1.txt", "0\n0.5\n" * 15)
    with pytest.raises(InputError, match=r"a 0 or a 1 for each frame.*got '0\.5'"):
        load_dataset(**keys)


def test_tr_override_keeps_other_notes(load_dataset, write_file, dataset_keys, series):
    for subject, values in enumerate(series, 1):
        write_file(f"{subject}_timeseries.tsv", np.column_stack([np.arange(30), values]))
        write_file(f"{subject}_timeseries.json", '{"RepetitionTime": 1}')
    notes = load_dataset(**dataset_keys | {"series": "{id}_timeseries.tsv"}, tr=2).notes
    assert [note[:16] for note in notes] == ["The first column", "The study's TR o"]
