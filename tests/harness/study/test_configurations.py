import pytest

from fcbench import InputError
from fcbench.session import fetch_catalogue
from fcbench.study.configurations import build_configurations
from fcbench.study.study import load_study
from fcbench.tasks.binary import BinaryTask
from fcbench.tasks.regression import RegressionTask


@pytest.fixture(scope="module")
def expand(shared_services):
    stages = fetch_catalogue([], shared_services)

    def expand_methods(*methods, task=None, **keys):
        study = {"datasets": [{"name": "d", "simulate": {}}], "methods": methods, **keys}
        return build_configurations(load_study(study), stages, task or BinaryTask())

    return expand_methods


def get_parameter_values(pipeline, parameter):
    return {
        view: s.get(parameter)
        for view, s in pipeline.iterate_stages()
        if parameter in dict(s.values)
    }


def test_substituted_stages_keep_shared_parameters(expand):
    method = {"method": "central-moments", "set": {"t-test.p_value": 0.2, "svm.C": 3}}
    [expanded] = expand(
        method, task=RegressionTask(), class_weight="balanced", threshold="balanced"
    )
    *_, selection, _, predictor = (stage for _, stage in expanded.spec.iterate_stages())
    assert (selection.name, selection.get("p_value")) == ("correlation-test", 0.2)
    assert (predictor.name, predictor.get("C")) == ("svr", 3)
    assert not expanded.spec.has_inner_folds


def test_sweep_creates_configurations_and_tune_creates_candidates(expand):
    sweep, tune = {"window": [30, "100s"], "step": [4, 8]}, {"C": [0.01, 1]}
    expanded = expand(
        {"method": "fourier-2d2pca", "set": {"p_value": 0.05}, "sweep": sweep, "tune": tune}
    )
    assert len({configuration.key for configuration in expanded}) == 4
    assert expanded[2].params == '{"p_value": 0.05, "step": 4, "window": "100s"}'
    assert [candidate.predictor.get("C") for candidate in expanded[2].spec.candidates] == [0.01, 1]


@pytest.mark.parametrize(
    ("keys", "tuned"),
    [
        ({}, ["C", "view_weight"]),
        ({"set": {"C": 1}}, ["view_weight"]),
        ({"sweep": {"multi-view-svm.C": [1]}}, ["view_weight"]),
        ({"tune": {"n_features": [10, 20]}}, ["n_features"]),
        ({"tune": {}}, []),
    ],
)
def test_set_or_swept_parameter_is_not_tuned(expand, keys, tuned):
    assert list(expand({"method": "m2svc", **keys})[0].tuned) == tuned


@pytest.mark.parametrize("task", [BinaryTask(), RegressionTask()], ids=["binary", "regression"])
@pytest.mark.parametrize(
    ("preset", "equivalent"),
    [
        ("partial", {"name": "manual", "views": {"main": ["partial", "edges", "z-score"]}}),
        ("pearson", {"method": "mlp", "classifier": "logistic"}),
        ("mlp", {"method": "pearson", "classifier": "mlp"}),
        ("pearson", {"method": "logistic"}),
        ("m2svc", {"name": "manual", "views": {"low": "lofc", "high": "hofc"}}),
        ("uffm-m2svc", {"method": "uffm-m2svc", "name": "swapped", "classifier": "multi-view-svm"}),
    ],
)
def test_equal_stages_get_equal_grid_and_threshold(expand, preset, equivalent, task):
    expected, actual = expand(preset, equivalent, task=task)
    assert len(actual.spec.candidates) > 1
    assert set(actual.spec.candidates) == set(expected.spec.candidates)
    assert actual.spec.effective_threshold == expected.spec.effective_threshold


@pytest.mark.parametrize(
    ("method", "tuned"),
    [
        ({"method": "fourier-2d2pca"}, []),
        ({"method": "high-order-graph"}, []),
        ({"method": "fourier-2d2pca", "classifier": "lasso"}, ["alpha"]),
        ({"method": "uffm-m2svc", "classifier": "logistic"}, ["n_components", "C"]),
        ({"method": "pearson", "classifier": {"ridge": {"C": 0.01}}}, []),
        ({"method": "pearson", "classifier": "svm", "tune": {}}, []),
        ({"method": "pearson", "classifier": "multi-view-svm"}, ["C"]),
    ],
)
def test_default_grid_skips_published_and_explicit_values(expand, method, tuned):
    assert list(expand(method)[0].tuned) == tuned


def test_qualified_parameter_overrides_unqualified(expand):
    overrides = {"high.top-correlation.n_features": 7, "n_features": 50}
    [configuration] = expand({"method": "m2svc", "set": overrides})
    assert get_parameter_values(configuration.spec.candidates[0], "n_features") == {
        "low": 50,
        "high": 7,
    }


def test_method_names_expand_to_views(expand):
    [configuration] = expand({"name": "both", "views": ["tangent", "central-moments"]})
    pipeline = configuration.spec
    assert [view.features.name for _, view in pipeline.views] == ["tangent", "central-moments"]
    assert pipeline.predictor.name == "multi-view-svm"


def test_adjustment_precedes_selection_and_skips_baseline(expand):
    lofc, baseline = expand("lofc", "confounds-only", adjust="combat", class_weight="balanced")
    names = [spec.name for spec in lofc.views[0].stages]
    assert names == ["pearson", "edges", "combat", "top-correlation", "z-score"]
    assert "combat" not in [spec.name for spec in baseline.views[0].stages]
    assert baseline.spec.candidates[0].predictor.get("class_weight") == "balanced"


def build_method(*view, **keys):
    return {"name": "custom", "views": {"main": list(view)}, **keys}


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("tangnet", "Did you mean 'tangent'"),
        ({"method": "fourier-2d2pca", "set": {"windw": 3}}, "Did you mean 'window'"),
        ({"method": "pearson", "sweep": {"C": [1, -1]}}, "C must be a number, above 0; got -1"),
        ({"method": "pearson", "set": {"C": 1}, "tune": {"C": [1, 2]}}, "keep one"),
        ({"method": "pearson", "sweep": {"C": [1, 1.0]}}, "appears 2 times"),
        ({"method": "pearson", "sweep": {k: [1] * 100 for k in "abcdef"}}, "exceed the limit"),
        ({"method": "pearson", "tune": {k: [1] * 100 for k in "abcdef"}}, "exceed the limit"),
        ({"method": "brain-states", "classifier": "random-forest", "set": {"seed": 1}}, "several"),
        ("stack", "`members`"),
        (build_method("pearson", "tangent"), "tangent cannot follow pearson"),
        (build_method("sliding-window", "edges"), "edges cannot follow sliding-window"),
        (build_method("pearson"), "add a feature method"),
        (build_method("edges", "z-score"), "starts with a connectivity estimator"),
        (
            build_method("pearson", "edges", "t-test", "regress"),
            "before any step that reads labels",
        ),
        (build_method("pearson", "edges", classifier="z-score"), "not a predictor"),
        (build_method("pearson", {"edges": {"netwrk": "DMN"}}), "takes network; got 'netwrk'"),
    ],
)
def test_invalid_method_error_suggests_fix(expand, method, message):
    with pytest.raises(InputError, match=f"methods.*{message}"):
        expand(method)


@pytest.mark.parametrize("key", ["denoise", "Denoise"])
def test_stack_member_keeps_its_own_denoising(expand, key):
    members = ["pearson", {"method": "tangent", "set": {key: "compcor"}}]
    [stack] = expand({"method": "stack", "members": members, "set": {"denoise": "simple"}})
    assert stack.spec.list_atlases() == ["denoise simple", "denoise compcor"]
