from io import StringIO

import numpy as np
import pytest
from scipy.io import savemat

from fcbench.cli.init import write_study
from fcbench.cohorts.loading import load_cohort
from fcbench.scaffold.columns import TargetOptions
from fcbench.study.study import load_study


@pytest.fixture
def generate_study(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", StringIO("time-by-region\n"))

    def generate(template):
        write_study(tmp_path / "data", template, TargetOptions(), tmp_path / "study.yaml")
        return load_study(tmp_path / "study.yaml"), (tmp_path / "study.yaml").read_text()

    return generate


@pytest.mark.parametrize(
    ("template", "sites", "expected"),
    [
        ("fourier-2d2pca", ["NYU", "USM"], {"nyu-children": (6, 134)}),
        ("fuzzy-multiview", ["NYU", "USM"], {"nyu": (8, 134), "usm": (8, 134)}),
        ("high-order-graph", ["NYU", "USM"], {"nyu": (8, 130)}),
        ("fourier-2d2pca", ["YALE"], {"data": (8, 140)}),
        ("baselines", ["NYU", "USM"], {"data": (16, 140)}),
    ],
)
def test_init_selects_template_cohort(write_file, generate_study, template, sites, expected):
    rng, lines = np.random.default_rng(0), ["FILE_ID,SITE_ID,DX_GROUP,AGE_AT_SCAN"]
    for site in sites:
        for index, age in enumerate([6.5, 7, 8, 9, 10, 12, 15, 30]):
            lines.append(f"{site}_5{len(lines):04},{site},{1 + index % 2},{age}")
            write_file(f"data/{lines[-1].split(',')[0]}.npy", rng.normal(size=(140, 12)))
    write_file("data/phenotypes.csv", "\n".join(lines))
    study, text = generate_study(template)
    cohorts = list(map(load_cohort, study.datasets))
    assert {c.name: (len(c), len(c.subjects[0].runs[0].valid)) for c in cohorts} == expected
    assert ("Cohort: your data" in text) == (sites == ["YALE"])


def test_init_keeps_template_labels_for_cell_array(tmp_path, generate_study):
    cells = np.empty(101, object)
    cells[:] = list(np.random.default_rng(0).normal(size=(101, 20, 4)))
    (tmp_path / "data").mkdir()
    savemat(tmp_path / "data/supplement.mat", {"scans": cells})
    study, text = generate_study("fourier-2d2pca-kidney")
    (dataset,) = study.datasets
    assert (dataset.series.name, dataset.labels.count("ESRD")) == ("supplement.mat", 52)
    assert "FILL IN" not in text
