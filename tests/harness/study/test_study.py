import pytest

from fcbench import InputError
from fcbench.study.study import load_study, read_template, replace_datasets

STUDY = """\
name: 自闭症
datasets:
  - name: one
    series: data/{label}/{id}.txt
    positive: yes
    negative: 010
methods:
  - {method: pearson, set: {C: 1e-3}}
"""


def load_from_content(tmp_path, content):
    file = tmp_path / "study.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_study(file)


def test_scalars_avoid_yaml_1_1_conversions(tmp_path):
    study = load_from_content(tmp_path, STUDY)
    assert study.methods[0].set == {"C": 0.001}
    assert (study.datasets[0].positive, study.datasets[0].negative) == (("yes",), ("010",))
    assert study.datasets[0].series == tmp_path / "data/{label}/{id}.txt"


@pytest.mark.parametrize(
    "content",
    [
        STUDY.replace("\n", "\r\n"),
        STUDY.encode("utf-8-sig"),
        STUDY.encode("utf-16"),
        STUDY.replace("datasets", "Datasets").replace("series", "SERIES"),
        STUDY.replace("/", "\\"),
        "# My study\n\n---\n" + STUDY.replace("\n", "  \n\n"),
    ],
    ids=["CRLF", "byte-order mark", "UTF-16", "letter case", "backslashes", "title and gaps"],
)
def test_study_loads_identically_in_each_saved_format(tmp_path, content):
    assert (
        load_from_content(tmp_path, content).model_dump()
        == load_from_content(tmp_path, STUDY).model_dump()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_accents_load_in_each_encoding(tmp_path, encoding):
    content = STUDY.replace("自闭症", "Études – Zürich").encode(encoding)
    assert load_from_content(tmp_path, content).name == "Études – Zürich"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (STUDY.replace("positive", "postive"), r"datasets\[0\]: unknown key 'postive'.*'positive'"),
        (STUDY + "cv: {folds: 1}", r"cv\.folds: .* 2; got 1"),
        (STUDY + "methods: [tangent]", "'methods' appears twice"),
        (STUDY.partition("methods")[0], "methods: this key is required"),
        (STUDY.replace("  - name", "\t- name"), "Indent with spaces"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08", "Save it as UTF-8"),
        ("", "expected keys"),
        ("x: !!int abc", "expected a value of the type int"),
        ("methods: &self [*self]", "recursive"),
        ("x: " + "[" * 2000, "not valid YAML"),
        ("x: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("#" * 2**21, "at most 1 MiB"),
    ],
    ids=range(12),
)
def test_study_error_names_file_key_and_fix(tmp_path, content, message):
    with pytest.raises(InputError, match=f"(?s)study.yaml: .*{message}"):
        load_from_content(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "configurations"),
    [("baselines", 3), ("fourier-2d2pca", 150), ("high-order-graph", 8), ("fuzzy-multiview", 4)],
)
def test_template_is_valid_with_replaced_datasets(
    tmp_path, open_study_session, name, configurations
):
    datasets = (
        "datasets:\n  - {name: custom, atlas: aal116, simulate: {n_people: 20, n_regions: 116}}"
    )
    study = load_from_content(tmp_path, replace_datasets(read_template(name), datasets))
    assert load_from_content(tmp_path, read_template(name)).datasets[0].abide.sites == ("NYU",)
    with open_study_session(study.methods, datasets=study.datasets) as session:
        assert len(session.plans[0].evaluation.configurations) == configurations
