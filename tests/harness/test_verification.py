"""The leak checks, which every method and stage in the catalogue must pass."""

import math
import re
from importlib.util import find_spec

import pytest

from fcbench import estimators, run, simulate_cohort
from fcbench.session import fetch_catalogue
from fcbench.study.methods import load_presets
from fcbench.study.pipeline import HARNESS_STAGES, build_spec
from fcbench.verification import verify_methods
from fcbench_services.domain.people import Kind
from fcbench_services.domain.stages import Role
from tests.harness.outside_service import run_outside_service

COHORT_SIZE = {"n_people": 24, "n_regions": 16, "n_frames": 100}
UNSUPPORTED_METHODS = {
    "binary": set(),
    "multiclass": {"cpm"},
    "regression": {"high-order-graph"},
}
NETWORKS = {name for name, info in estimators.BUILTIN_CATALOGUE.items() if info.libraries}
VERIFIED_ELSEWHERE = {"series", "whole-series", "precomputed", *NETWORKS}
"""test_networks.py, test_plugin_predictors.py and test_raw_matrices.py verify these."""
PRESETS = {
    name: preset for name, preset in load_presets().items() if name not in VERIFIED_ELSEWHERE
}
FAST_PARAMETERS = {
    "gradient-boosting": {"n_trees": 5},
    "mlp": {"alpha": 1, "max_iterations": 10},
    "coactivation-patterns": {"n_states": 2},
    **{
        name: {"n_states": 2, "n_components": 4, "n_starts": 1, "max_iterations": 2}
        for name in ("hidden-markov", "hidden-markov-fisher")
    },
    # These keep one tuned parameter each.
    "m2svc": {"C": 1},
    "multi-kernel": {"C": 0.01},
    "uffm-m2svc": {"C": 1, "view_weight": 0.5},
}
LEAKY_PLUGIN = """
import numpy as np
from fcbench_services.domain.people import Kind
from fcbench_services.domain.stages import Trait
from fcbench_services.features.method import FeatureMethod
from fcbench_services.stage import stage

@stage("fits-on-all-subjects", Trait.LEARNS)
class FitsOnAllSubjects(FeatureMethod):
    takes = Kind.MATRIX

    def reduce(self, subject):
        return subject.layout.extract_edges(subject.runs[0].values)

    def _fit(self, train, labels):
        cohort = train._cohort.subjects
        self.axes_ = np.linalg.svd(cohort - np.mean(cohort, axis=0))[2][:5]

    def _transform(self, subjects):
        return np.stack(list(subjects)) @ self.axes_.T

class Stateful:
    history = []

    def fit(self, X, y):
        self.history.extend(X)
        self.mean_ = np.mean(self.history, axis=0)

    def transform(self, X):
        return ((X - self.mean_) ** 2).sum(axis=2)

class DividesByAmplitude:
    takes = "series"

    def fit(self, X, y):
        pass

    def transform(self, X):
        return [np.where(x.std(axis=0) > 0, x.std(axis=0), np.nan) for x in X]
"""


def collect_problems(checks):
    return {(check.method, check.name): check.problem for check in checks if check.problem}


def build_quick_entry(name):
    """Tune over two values of C, which exercises tuning as well as the default grid does."""
    entry = {"method": name, "set": FAST_PARAMETERS.get(name, {})}
    return entry | {"tune": {"C": [0.01, 1]}} if PRESETS[name].classifier == "logistic" else entry


def iterate_stage_methods(stages, target):
    """Yield a method for each stage that no preset uses."""
    pipelines = [build_spec(p.views, p.classifier, stages) for p in PRESETS.values()]
    used = {spec.name for pipeline in pipelines for _, spec in pipeline.iterate_stages()}
    used |= set(map(simulate_cohort(target=target).task.stage_substitutions.get, used))
    supported = {name for name, info in stages.items() if target in info.targets}
    for name in sorted(supported - used - VERIFIED_ELSEWHERE):
        view, classifier = ["pearson", "edges"], "ridge"
        match stages[name].role:
            case Role.CONNECTIVITY:
                view = [name, "central-moments" if stages[name].gives is Kind.SEQUENCE else "edges"]
            case Role.CLASSIFIER:
                classifier = {name: {"n_trees": 5}} if name.startswith("random-forest") else name
            case _:
                view.append(name)
        yield {
            "name": f"with {name}",
            "views": {"main": view},
            "classifier": classifier,
            "tune": {},
        }


@pytest.mark.parametrize(
    "target",
    ["binary", *(pytest.param(t, marks=pytest.mark.system) for t in ("multiclass", "regression"))],
)
def test_catalogue_passes_all_checks(target, shared_services):
    unsupported = UNSUPPORTED_METHODS[target]
    methods = [
        *(build_quick_entry(name) for name in PRESETS if name != "stack"),
        {"method": "stack", "members": ["tangent", "fourier-2d2pca"], "tune": {"C": [0.1, 1]}},
        *iterate_stage_methods(fetch_catalogue([], shared_services), target),
    ]
    checks = verify_methods(methods, COHORT_SIZE, [target], services=shared_services)
    assert collect_problems(checks) == {}
    assert PRESETS.keys() - {check.method for check in checks} == unsupported
    assert len(checks) == 9 * (len(methods) - len(unsupported))


def test_estimators_exports_every_stage(shared_services):
    classes = (getattr(estimators, name) for name in estimators.__all__)
    names = {cls.info.name for cls in classes if hasattr(cls, "info")}
    names -= set() if find_spec("skorch") else NETWORKS
    assert names == fetch_catalogue([], shared_services).keys() - HARNESS_STAGES.keys()


@pytest.fixture(scope="module")
def plugin_problems(tmp_path_factory):
    file = tmp_path_factory.mktemp("plugin") / "leaks.py"
    file.write_text(LEAKY_PLUGIN)
    names = ["fits-on-all-subjects", "stateful", "divides-by-amplitude"]
    return collect_problems(verify_methods(names, COHORT_SIZE, ["binary"], plugins=[file]))


def test_verify_detects_fit_on_test_subjects(plugin_problems):
    assert [name for method, name in plugin_problems if method == "fits-on-all-subjects"] == [
        "no leak from other test subjects"
    ]


def test_verify_detects_state_between_fits(plugin_problems):
    assert "leak" in plugin_problems["stateful", "independent of other splits"]


def test_verify_detects_failure_on_constant_region(plugin_problems):
    assert "finite" in plugin_problems["divides-by-amplitude", "handles a constant region"]


def test_verify_accepts_external_service():
    with run_outside_service() as address:
        checks = verify_methods(["centred-strength"], COHORT_SIZE, services=[address])
    assert (len(checks), collect_problems(checks)) == (9, {})


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table[1:], "violates the gRPC contract.*rows"),
        (lambda table: table.ravel(), "violates the gRPC contract"),
        (lambda table: table * math.inf, "finite"),
    ],
)
def test_invalid_table_of_external_service_fails_only_its_method(corrupt, message, tmp_path):
    with run_outside_service(corrupt) as address:
        study = {
            "datasets": [{"name": "simulated", "simulate": COHORT_SIZE}],
            "methods": ["centred-strength", "pearson"],
            "services": {"addresses": [address]},
            "cv": {"folds": 2, "repeats": 1},
        }
        summary = run(study, tmp_path, quiet=True).summary.set_index("method")
    assert summary["status"].to_dict() == {"pearson": "ok", "centred-strength": "failed"}
    assert re.search(message, summary["reason"]["centred-strength"])
