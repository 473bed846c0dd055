import numpy as np
import pandas as pd
import pytest

from fcbench.errors import InputError

TABLE = pd.DataFrame(
    {
        "ID": [1, 2, 3, 4],
        "dx": ["ASD", "TD", "ASD", "TD"],
        "site": ["Zürich", "Zürich", "New York", "New York"],
        "age": [7.5, 8.25, 11, 12.125],
        "notes": ["moved, twice; tired", "", "", ""],
    }
)
CSV = TABLE.to_csv(index=False)
TABLE_VARIANTS = {
    "default": CSV,
    "rows in another order": TABLE[::-1].to_csv(),
    "windows": CSV.replace("\n", "\r\n").encode("cp1252"),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "unicode text": TABLE.to_csv(sep="\t", index=False).encode("utf-16"),
    "decimal commas": "sep=;\n" + TABLE.to_csv(sep=";", decimal=",", index=False),
    "letter case": CSV.replace("dx", " DX ").replace("3,ASD", "3,asd ").replace("age", "Age"),
    "title and empty rows": "Study of 2020, by site,,,\n\n" + CSV.replace("\n", "\n,,,,\n"),
    "row names from R": TABLE.assign(notes="x").to_csv(index_label=False),
    "IDs as decimals": TABLE.astype({"ID": float}).to_csv(index=False),
}


def check_table(load, keys):
    cohort = load(**keys, site="site", confounds=["age"])
    assert [float(subject) for subject in cohort.ids] == [1, 2, 3, 4]
    assert cohort.target.tolist() == [1, 0, 1, 0]
    assert cohort.sites == tuple(TABLE["site"])
    assert cohort.confounds["age"].tolist() == TABLE["age"].tolist()
    assert cohort.excluded == ()
    return cohort


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_reads_identically_in_each_saved_format(
    load_dataset, write_file, dataset_keys, series, variant
):
    write_file("people.csv", TABLE_VARIANTS[variant])
    cohort = check_table(load_dataset, dataset_keys)
    np.testing.assert_array_equal([subject.runs[0].values for subject in cohort.subjects], series)


@pytest.mark.parametrize("has_column", [True, False])
def test_site_column_takes_precedence_over_path(
    load_dataset, write_file, dataset_keys, series, tmp_path, has_column
):
    write_file("people.csv", CSV if has_column else TABLE.drop(columns="site").to_csv(index=False))
    (tmp_path / "by-site/disk").mkdir(parents=True)
    for number, values in enumerate(series, 1):
        np.save(tmp_path / f"by-site/disk/{number}.npy", values)
    cohort = load_dataset(**dataset_keys | {"series": "by-site/{site}/{id}.npy", "id": "ID"})
    assert cohort.sites == (tuple(TABLE["site"]) if has_column else ("disk",) * 4)


def test_workbook_skips_cover_sheet_and_title(load_dataset, tmp_path, dataset_keys):
    with pd.ExcelWriter(tmp_path / "people.xlsx") as book:
        pd.DataFrame(["About this study"]).to_excel(book, sheet_name="cover")
        pd.DataFrame(["Title"]).to_excel(book, sheet_name="all", header=False, index=False)
        TABLE.assign(notes="#DIV/0!").to_excel(book, sheet_name="all", startrow=3, startcol=1)
    check_table(load_dataset, dataset_keys | {"participants": "people.xlsx"})


def test_table_is_concatenated_from_subject_directories(load_dataset, write_file, dataset_keys):
    for row in range(4):
        write_file(f"sub-{row + 1}/phenotypic.csv", TABLE[row : row + 1].to_csv(index=False))
    check_table(load_dataset, dataset_keys | {"participants": "sub-*/phenotypic.csv"})


@pytest.mark.parametrize("id_format", ["001004{}", "sub-001004{}", "Sub_1004{}"])
def test_ids_match_across_formats(load_dataset, write_file, dataset_keys, series, id_format):
    for number, values in enumerate(series):
        write_file(f"other/{id_format.format(number)}.csv", values)
    write_file("people.csv", "id,dx\n10043,TD\n10042,ASD\n10041,TD\n10040,ASD\n")
    cohort = load_dataset(**dataset_keys | {"series": "other/{id}.csv"})
    assert cohort.ids == ("10040", "10041", "10042", "10043")
    np.testing.assert_array_equal(cohort.subjects[2].runs[0].values, series[2])


def test_ambiguous_id_error_lists_variants(load_dataset, write_file, dataset_keys, series):
    write_file("data/sub-001.csv", series[0])
    with pytest.raises(InputError, match=r"1 in the table and 1, sub-001 in the file names"):
        load_dataset(**dataset_keys)


def test_exclusions_record_reasons(load_dataset, write_file, dataset_keys, series):
    write_file("data/5.csv", series[0] + 1)
    write_file("data/9.csv", series[0] + 2)
    write_file(
        "people.csv", "id,dx,age\n1,ASD,7\n2,TD,15\n3,ASD,16\n4,MCI,9\n5,,9\n6,TD,9\n7,TD,\n"
    )
    cohort = load_dataset(**dataset_keys, negative="td", where={"age": {"min": 7, "max": 15}})
    assert cohort.ids == ("1", "2")
    assert dict(cohort.excluded) == {
        "3": "outside `where`: age is 16",
        "4": "neither positive nor negative: MCI",
        "5": "no label",
        "6": "no file",
        "7": "outside `where`: age is missing",
        "9": "not in the participants table",
    }


@pytest.mark.parametrize(
    ("cells", "positive", "labels"),
    [
        ("1,2,1.0,2", 1, [1, 0, 1, 0]),
        ("1,2,1,2", 2, [0, 1, 0, 1]),
        ("ADHD,Control,adhd ,control", "adhd", [1, 0, 1, 0]),
        ("yes,no,Yes,no", True, [1, 0, 1, 0]),
        ("AD,None,MCI,None", ["AD", "MCI"], [1, 0, 1, 0]),
    ],
)
def test_positive_selects_class_one(
    load_dataset, write_file, dataset_keys, cells, positive, labels
):
    write_file(
        "people.csv", "id,dx\n" + "".join(f"{n},{c}\n" for n, c in enumerate(cells.split(","), 1))
    )
    assert load_dataset(**dataset_keys | {"positive": positive}).target.tolist() == labels


def test_missing_confounds_become_nan(load_dataset, write_file, dataset_keys):
    write_file("people.csv", "id,dx,iq,hand\n1,ASD,-9999,R\n2,TD,,r\n3,ASD,n/a,-9999\n4,TD,99,L\n")
    confounds = load_dataset(**dataset_keys, confounds=["iq", "hand"]).covariates.confounds
    np.testing.assert_array_equal(confounds.T, [[np.nan, np.nan, np.nan, 99], [1, 1, np.nan, 0]])


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("id,dx\n1,ASD\n2,TD\n3,MCI\n", {}, "dx contains ASD, MCI, TD.*`negative`"),
        ("id,dx\n1,1\n2,2\n", {}, "no subject has the label ASD; dx contains 1, 2"),
        ("id,dx\n1,ASD\n2,TD\n1,TD\n", {}, "rows of 1 disagree"),
        ("id,dx\n1,ASD\n8,TD\n", {}, "no subjects labelled TD are left.*no file"),
        ("id,dx\n7,ASD\n8,TD\n", {}, r"no ID in the table \(7, 8\) is among the files' \(1, 2"),
        ("id,dx,dx\n1,ASD,TD\n", {}, "2 columns named 'dx'"),
        ("id,dx,age\n1,ASD,7,5\n2,TD,8\n", {}, "row 2: 4 cells"),
        ("id,dx,age\n1,ASD,7\n2,TD,8y\n", {"confounds": "age"}, "row 3: age is '8y'"),
        ("id,dx,age\n1,ASD,7\n2,TD,8\n", {"confounds": "ag"}, "Did you mean 'age'"),
        ("id,dx\n1,ASD\n2,TD\n", {"confounds": "DX"}, "the label itself"),
        (
            "id,dx,s\n1,ASD,A\n2,TD,B\n",
            {"where": {"s": "C"}},
            "selects no subject. s contains A, B",
        ),
        ("id,dx,s\n1,ASD,A\n2,TD,B\n", {"site": "s", "tr": {"a": 2}}, "lacks the sites B"),
        ("id,dx,t\n1,ASD,2000\n2,TD,2\n", {"tr": "t"}, "row 2: `tr` must be in seconds"),
        ("id,dx\n1,ASD\n2,TD\n", {"series": "dat/{id}.csv"}, "no file matches.*contains data"),
        ("id,dx\n1,ASD\n2,TD\n", {"series": "data/*.csv"}, "needs `{id}`"),
    ],
)
def test_invalid_table_is_reported(load_dataset, write_file, dataset_keys, table, keys, message):
    write_file("people.csv", table)
    with pytest.raises(InputError, match=message):
        load_dataset(**dataset_keys | keys)


def test_tr_is_read_by_site_and_by_subject(load_dataset, write_file, dataset_keys):
    write_file("people.csv", "id,dx,s,t\n1,ASD,UM_1,2\n2,TD,UM_2,0.8\n3,ASD,KKI,\n4,TD,kki,3\n")
    merge = {"UM": ["UM_1", "UM_2"]}
    cohort = load_dataset(**dataset_keys, site="s", merge_sites=merge, tr={"UM": 2, "KKI": 2.5})
    assert cohort.sites == ("UM", "UM", "KKI", "KKI")
    assert [subject.tr for subject in cohort.subjects] == [2, 2, 2.5, 2.5]
    assert [subject.tr for subject in load_dataset(**dataset_keys, tr="t").subjects] == [
        2,
        0.8,
        None,
        3,
    ]


def test_ids_repeated_across_classes_stay_distinct(load_dataset, write_file, series):
    for name, values in zip(["NC/s_01", "NC/s_02", "SZ/s_01", "SZ/s_02"], series, strict=True):
        write_file(f"{name}.npy", values)
    write_file("NC/._s_01.npy", b"left by macOS")
    cohort = load_dataset(series="{label}/s_{id}.npy", positive="SZ", layout="time-by-region")
    assert cohort.ids == ("NC/01", "NC/02", "SZ/01", "SZ/02")
    assert cohort.target.tolist() == [0, 0, 1, 1]
    assert "`group: id`" in cohort.notes[0]
    paired = load_dataset(
        series="{label}/s_{id}.npy", positive="SZ", layout="time-by-region", group="id"
    )
    assert paired.groups.tolist() == [0, 1, 0, 1]
    with pytest.raises(InputError, match="without `participants`, the path has no column 'age'"):
        load_dataset(series="{label}/s_{id}.npy", positive="SZ", confounds="age")


def test_where_selects_among_sessions(load_dataset, write_file, dataset_keys, series):
    for number, values in enumerate(series, 1):
        write_file(f"runs/{number}/ses-10.csv", values)
        write_file(f"runs/{number}/ses-2.csv", values[:20] * 2)
    keys = dataset_keys | {"series": "runs/{id}/ses-{session}.csv"}
    assert [len(run.values) for run in load_dataset(**keys).subjects[0].runs] == [20, 30]
    cohort = load_dataset(**keys, where={"session": 10})
    assert [[len(run.values) for run in subject.runs] for subject in cohort.subjects] == [[30]] * 4


def test_relatives_and_duplicates_share_group(load_dataset, series):
    scans = [*series, series[1].copy(), series[0][:, ::-1]]
    cohort = load_dataset(
        series=scans, labels=[1, 0, 1, 0, 1, 0], groups=[None, "a", None, "b", "b", None]
    )
    assert cohort.groups.tolist() == [0, 1, 2, 1, 1, 3]
    assert cohort.notes == (
        "2 and 5 have identical scans but different labels; they share every fold.",
    )


def test_abide_loads_with_expected_exclusions(load_dataset, real_data):
    cohort = load_dataset(
        series=real_data / "abide1/rois_aal/{id}_rois_aal.1D",
        participants=real_data / "abide1/Phenotypic_V1_0b_preprocessed1.csv",
        id="FILE_ID",
        label="DX_GROUP",
        positive=1,
        confounds=["FIQ"],
        atlas="aal116",
    )
    reasons = [reason.partition(":")[0] for _, reason in cohort.excluded]
    assert len(cohort) + len(reasons) == 1112
    assert reasons.count("no file") == 1112 - 884
    assert len(cohort) + reasons.count("too many dead regions") == 884
    assert cohort.confounds["FIQ"].min() > 0
    assert len(cohort.regions.networks["whole"]) == 90
    assert len(cohort.regions.networks) == 7
    # ABIDE holds a few rescans under separate IDs; test_screening.py names them.
    assert [finding.kind for finding in cohort.findings] == ["copies"]
    assert len(set(cohort.groups)) > 0.98 * len(cohort)


def test_session_ids_share_group(load_dataset, series):
    ids = ["sub-01_ses-1", "sub-01_ses-2", "sub-02_ses-1", "sub-03"]
    assert load_dataset(series=series, labels=[1, 1, 0, 0], ids=ids).groups.tolist() == [0, 0, 1, 2]


def test_session_id_groups_with_plain_id(load_dataset, series):
    ids = ["sub-01", "sub-01_ses-2", "sub-02", "sub-03"]
    assert load_dataset(series=series, labels=[1, 1, 0, 0], ids=ids).groups.tolist() == [0, 0, 1, 2]


def test_zero_based_files_require_match_order(load_dataset, write_file, dataset_keys, series):
    for number, values in enumerate(series):
        write_file(f"dr/subject{number:05}.csv", values)
    keys = dataset_keys | {"series": "dr/subject{id}.csv"}
    with pytest.raises(InputError, match=r"file 00000 has no row.*row of 4 has no.*`match: order`"):
        load_dataset(**keys)
    write_file("people.csv", "id,dx\nzoe,ASD\nann,TD\nbob,ASD\nmax,TD\n")
    cohort = load_dataset(**keys, match="order")
    assert (cohort.ids, cohort.target.tolist()) == (("ann", "bob", "max", "zoe"), [0, 1, 0, 1])
    np.testing.assert_array_equal(cohort.subjects[3].runs[0].values, series[0])
    write_file("dr/subject00007.csv", series[0])
    with pytest.raises(InputError, match="without a gap"):
        load_dataset(**keys, match="order")


def test_zero_based_table_is_rejected(load_dataset, write_file, dataset_keys):
    write_file("people.csv", "id,dx\n0,ASD\n1,TD\n2,ASD\n3,TD\n")
    with pytest.raises(InputError, match=r"file 4 has no row.*row of 0 has no file"):
        load_dataset(**dataset_keys)


@pytest.fixture
def load_confound(load_dataset, series):
    def load_confound(cells, **keys):
        table = pd.DataFrame({"x": cells.split("|")})
        return load_dataset(
            series=series, labels=[1, 0, 1, 0], participants=table, confounds="x", **keys
        )

    return load_confound


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("112|-999|115|-999.0", [112, np.nan, 115, np.nan]),
        ("18|65|99|999", [18, 65, np.nan, np.nan]),
        ("1|2|9|2", [1, 2, np.nan, 2]),
        ("0.1|0.2|99.9|-99", [0.1, 0.2, np.nan, np.nan]),
        ("110|112|115|99", [110, 112, 115, 99]),
        ("7|7.5|8|9", [7, 7.5, 8, 9]),
        ("1020|1500|999|1200", [1020, 1500, 999, 1200]),
        ("-80|-99|40|3", [-80, -99, 40, 3]),
        ("–1.5|−2|—3|4", [-1.5, -2, -3, 4]),
        ("7 y|8 y|7 y|7,5 Y", [7, 8, 7, 7.5]),
        ("12,125|8,25|7|9,5", [12.125, 8.25, 7, 9.5]),
        ("12.125|11|7.375|8", [12.125, 11, 7.375, 8]),
    ],
)
def test_confound_parses_numbers_and_missing_codes(load_confound, cells, values):
    np.testing.assert_array_equal(load_confound(cells).confounds["x"], values)


def test_missing_key_adds_codes_and_counts_them(load_confound):
    cohort = load_confound("M|F|-999|Unknown", missing=["unknown"])
    assert cohort.confounds["x"].isna().tolist() == [False, False, True, True]
    assert cohort.notes == ("Read as missing: -999 or Unknown in x (2 rows).",)
    assert load_confound("5|-1|3|4", missing=-1).confounds["x"].mean() == 4


def test_missing_code_is_outside_any_range(load_confound):
    cohort = load_confound("20|30|999|40", where={"x": {"min": 18}})
    assert dict(cohort.excluded) == {"3": "outside `where`: x is missing"}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("980|1,020|995|1,204", "row 2: x is '1,020', which could be 1020 or 1.02"),
        ("1,980|1,020|1,995|1,204", "could be 1980"),
        ("980|1.020|995|1.204", "could be 1020"),
        ("7 y|8 y|90 mo|7 y", "not a number"),
        ("1 020|1 020|1 204|1 204", "not a number"),
        ("$5|$5|$7|$7", "not a number"),
        ("M|F|#REF!|M", "row 3: x is '#REF!', a spreadsheet's error"),
    ],
)
def test_confound_rejects_ambiguous_number(load_confound, cells, message):
    with pytest.raises(InputError, match=message):
        load_confound(cells)


def test_confound_ranges_are_categories(load_confound):
    assert load_confound("<20|20-29|30-39|20-29").covariates.confounds.shape == (4, 2)
