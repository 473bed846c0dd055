import subprocess
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import yaml

from fcbench.clients.local import LocalServer
from fcbench.errors import InputError
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.snapshots import PluginSnapshot
from fcbench_services.plugins.loading import load_plugin

SOURCE = '''
import numpy as np

class RowSumsOfFC:
    """Sums of rows."""

    def __init__(self, scale=1.0, absolute=False):
        self.scale = scale

    def fit(self, X, y):
        return self

    def transform(self, X):
        X *= self.scale
        return X.sum(axis=2)
'''
MATRICES = np.random.default_rng(0).normal(size=(6, 4, 4))
MATRICES += MATRICES.mT


def load_stage(tmp_path, source):
    (tmp_path / "own.py").write_text(source)
    [stage] = load_plugin(tmp_path / "own.py")
    return stage


def test_stage_info_is_derived_from_class(tmp_path):
    info = load_stage(tmp_path, SOURCE).info
    assert (info.name, info.takes, info.summary) == ("row-sums-of-fc", Kind.MATRIX, "Sums of rows.")
    assert info.validate_values({"scale": 2}) == {"scale": 2.0, "absolute": False}
    assert load_stage(tmp_path, SOURCE + "# edited").info.version != info.version


def test_feature_adapter_averages_runs_and_copies_input(tmp_path):
    method = load_stage(tmp_path, SOURCE)(scale=2.0)
    subjects = [Person(tuple(map(Run.from_array, MATRICES[:2])), Kind.MATRIX), *MATRICES[2:]]
    cohort = method.prepare(subjects)
    expected = 2 * np.vstack([MATRICES[:2].mean(axis=0)[None], MATRICES[2:]]).sum(axis=2)
    np.testing.assert_allclose(method.fit(cohort, [0, 1, 0, 1, 0]).transform(cohort), expected)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("X.sum(axis=2) - X.sum(axis=2).mean(axis=0)", "leaks"),
        ("X", r"one row of features .* got shape \(6, 4, 4\)"),
        ("X.sum(axis=2) * np.nan", "finite"),
    ],
)
def test_feature_adapter_rejects_invalid_features(tmp_path, result, message):
    method = load_stage(tmp_path, SOURCE.replace("X.sum(axis=2)", result))()
    with pytest.raises(ValueError, match=message):
        method.fit_transform(MATRICES, [0, 1] * 3)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\nimport not_installed", "line 2: ModuleNotFoundError"),
        ("def broken(:", "SyntaxError"),
        ("import sys\nsys.exit(3)", r"line 2: it called sys.exit\(3\)"),
        ("x = 1", "a class with `fit` and `transform`"),
        (SOURCE.replace("scale=1.0", "scale"), "needs a default value for 'scale'"),
        (SOURCE + "    takes = 'images'", "takes must be one of matrix"),
        (SOURCE + "    targets = ['ages']", "targets must be a subset of binary, multiclass"),
    ],
)
def test_load_plugin_reports_invalid_file(tmp_path, source, message):
    with pytest.raises(ValueError, match=message):
        load_stage(tmp_path, source)


@pytest.mark.parametrize(
    ("fit", "declared", "targets"),
    [
        ("return self", "", "binary multiclass regression"),
        ("self.mean_ = X[y == 0].mean()", "", "binary"),
        ("self.learn(X, y)", "", "binary"),
        ("self.later_ = lambda: y", "", "binary"),
        ("self.y_ = y", "targets = ('binary', 'regression')", "binary regression"),
        ("return self", "targets = 'regression'", "regression"),
    ],
)
def test_transformer_that_reads_labels_defaults_to_binary_targets(tmp_path, fit, declared, targets):
    source = SOURCE.replace("return self", fit) + f"    {declared}"
    assert sorted(load_stage(tmp_path, source).info.targets) == targets.split()


def test_fit_with_variadic_arguments_counts_as_reading_labels(tmp_path):
    assert load_stage(tmp_path, SOURCE.replace("X, y)", "*arguments)")).info.targets == {"binary"}


@pytest.mark.parametrize("y", [np.arange(6) % 3, np.arange(20.0, 26)], ids=["classes", "ages"])
def test_feature_adapter_preserves_target_dtype(tmp_path, y):
    source = SOURCE.replace("return self", "self.y_ = y")
    method = load_stage(tmp_path, source + "    targets = ['multiclass', 'regression']")()
    np.testing.assert_array_equal(method.fit(MATRICES, y).fitted_.y_, y, strict=True)


TEMPLATE = """import subprocess, sys

class {name}:
    def __init__(self, scale=1.0):
        pass

    def fit(self, X, y):
        {fit_body}

    def transform(self, X):
        return X[:, 0, 1:4]
"""
NO_INPUT = "cannot read standard input"
PLUGINS = {
    "exits": ("sys.exit(0)", "called sys.exit(0)"),
    "asks": ("input()", NO_INPUT),
    "reads": ("sys.stdin.buffer.read()", NO_INPUT),
    "starts": ("subprocess.run('read answer', shell=True, check=True)", "exit status 1"),
}


@pytest.mark.system
def test_plugin_that_exits_or_reads_input_in_fit_fails_alone(tmp_path):
    for name, (fit_body, _) in PLUGINS.items():
        source = TEMPLATE.format(name=name.title(), fit_body=fit_body)
        (tmp_path / f"{name}.py").write_text(source)
    study = {
        "datasets": [{"name": "d", "simulate": {"n_people": 20, "n_regions": 8, "n_frames": 60}}],
        "methods": [*({"method": f"{name}.py", "set": {"scale": 2}} for name in PLUGINS), "lofc"],
        "cv": {"folds": 2, "repeats": 1, "inner_folds": 2},
        "workers": 1,
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    command = [sys.executable, "-m", "fcbench", "run", "study.yaml", "--out", "out"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=240, check=False)
    assert process.returncode == 1, process.stderr
    summary = pd.read_csv(tmp_path / "out/summary.csv").set_index("method")
    assert summary.auc.notna().to_dict() == dict.fromkeys(PLUGINS, False) | {"lofc": True}
    for name, (*_, reason) in PLUGINS.items():
        assert summary.status[name] == "failed"
        assert reason in summary.reason[name]


@pytest.mark.system
@pytest.mark.parametrize(
    ("source", "message"),
    [("import sys; sys.exit('no licence')", r"sys.exit\('no licence'\)"), ("input('?')", NO_INPUT)],
)
def test_plugin_that_exits_or_reads_input_on_import_is_rejected(tmp_path, source, message):
    (tmp_path / "own.py").write_text(source)
    with (
        closing(LocalServer([PluginSnapshot.read(tmp_path / "own.py")])) as server,
        pytest.raises(InputError, match=f"own.py, line 1: .*{message}"),
    ):
        _ = server.endpoint


DECLARED_SOURCE = """
from __future__ import annotations

from fcbench_services.domain.people import Kind
from fcbench_services.features.method import FeatureMethod
from fcbench_services.stage import parameter, stage

class Base(FeatureMethod):
    takes = Kind.MATRIX

@stage("first-row")
class FirstRow(Base):
    scale: float = parameter("Factor", default=1.0)

    def reduce(self, subject):
        return self.scale * subject.runs[0].values[0]
"""


def test_declared_stage_loads_with_base_class_and_string_annotations(tmp_path):
    stage = load_stage(tmp_path, DECLARED_SOURCE)
    assert np.array_equal(stage(scale=2).fit_transform(MATRICES), 2 * MATRICES[:, 0])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('@stage("first-row")', "", "declare FirstRow with `@stage"),
        ('parameter("Factor", default=1.0)', "1.0", "FirstRow.scale must be"),
        ("scale: float", "scale: list", "FirstRow.scale must be"),
    ],
)
def test_invalid_declaration_is_explained(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        load_stage(tmp_path, DECLARED_SOURCE.replace(old, new))
