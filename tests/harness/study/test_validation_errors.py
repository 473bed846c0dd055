"""Validation errors use the terms of the study file, and none of Python or pydantic."""

import inspect
import re
import types
import typing

import numpy as np
import pytest
from pydantic import BaseModel

from fcbench import InputError
from fcbench.cohorts.loading import load_cohort
from fcbench.cohorts.simulation import simulate_cohort
from fcbench.session import fetch_catalogue
from fcbench.study.configurations import build_configurations
from fcbench.study.study import Study, load_study
from fcbench.tasks.binary import BinaryTask

INVALID_VALUES = [
    None, True, -1, 0, 1.5, 10**9, float("nan"), "", "word", [], ["a"], ["a", "b", "c"], [1, [2]],
    [{"a": 1}], [None], (1, 2), {}, {"a": "b"}, {"a": None}, {"a": [1, {}]}, {"a": {"b": [2]}},
    {None: 1}, {"min": "a"}, np.zeros((2, 3)),
]  # fmt: skip
MINIMAL_STUDY = {
    "datasets": [{"name": "d", "series": "{id}.csv"}],
    "methods": [{"method": "pearson"}],
}
INTERNAL_TERMS = re.compile(
    r"Input should|should (have|match)|[Vv]alid (dict|list|tuple|str|int|bool|num|path)|instance of"
    r"|[Vv]alue error|pydantic|function-|constrained|literal|\b(tuple|dict|str|float|int|ndarray)\b"
    r"|\b(None|True|False)\b(?!:| is not among)"
    r"|\(-?\d+,[\d, ]*\)|\('|\{'|\[key\]|array\(|<class|sequence"
    r"|another form of value|\]\.[A-Z]|\.[A-Z][a-z]+[A-Z]"
)


def find_sections(annotation, path=()):
    """Yield each section class that `annotation` can contain, with the key path to it."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType, typing.Annotated):
        for argument in arguments:
            yield from find_sections(argument, path)
    elif origin in (list, dict):
        yield from find_sections(arguments[-1], (*path, 0 if origin is list else "x"))
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation, path


def iterate_key_paths(section, path=(), ancestors=()):
    for name, field in section.model_fields.items():
        yield (key_path := (*path, field.alias or name))
        for inner, steps in find_sections(field.annotation, key_path):
            if inner not in (*ancestors, section):
                yield from iterate_key_paths(inner, steps, (*ancestors, section))


def replace_value(content, path, value):
    if not path:
        return value
    if path[0] == 0:
        return [replace_value((content or [None])[0], path[1:], value)]
    content = content or {}
    return {**content, path[0]: replace_value(content.get(path[0]), path[1:], value)}


def get_error_message(path, value, study=MINIMAL_STUDY, callback=lambda study: None):
    try:
        callback(load_study(replace_value(study, path, value)))
    except InputError as error:
        return str(error)
    return ""


def test_study_errors_contain_no_internal_terms():
    keys = list(iterate_key_paths(Study))
    assert {("cluster", "slurm", "cores"), ("datasets", 0, "where", "x", "not")} <= set(keys)
    messages = {get_error_message(path, value) for path in keys for value in INVALID_VALUES}
    assert len(messages) > 10 * len(keys)
    assert sorted(text for text in messages if INTERNAL_TERMS.search(text)) == []


def test_simulator_errors_contain_no_internal_terms():
    small = {"n_people": 4, "n_regions": 6, "n_frames": 20}
    study = replace_value(MINIMAL_STUDY, ("datasets",), [{"name": "d", "simulate": small}])
    messages = {
        get_error_message(
            ("datasets", 0, "simulate", key), value, study, lambda s: load_cohort(s.datasets[0])
        )
        for key in inspect.signature(simulate_cohort).parameters
        for value in INVALID_VALUES
    }
    assert len(messages) > 100
    assert sorted(text for text in messages if INTERNAL_TERMS.search(text)) == []


def test_parameter_errors_contain_no_internal_terms(shared_services):
    stages = fetch_catalogue([], shared_services)
    study = MINIMAL_STUDY | {"methods": [{"method": "fourier-2d2pca"}]}
    paths = [("set", key) for key in ("window", "temporal", "p_value", "kernel", "atlas")]
    paths += [("sweep", "window"), ("tune", "C"), ("classifier", "svm", "kernel")]
    messages = {
        get_error_message(
            ("methods", 0, *path),
            value,
            study,
            lambda s: build_configurations(s, stages, BinaryTask()),
        )
        for path in paths
        for value in INVALID_VALUES
    }
    assert len(messages) > 100
    assert sorted(text for text in messages if INTERNAL_TERMS.search(text)) == []


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        (("cv", "folds"), "ten", "cv.folds: expected an integer; got 'ten'"),
        (("cv",), [5], "cv: expected keys with values, as in {key: value}; got [5]"),
        (("cv", "seed"), None, "cv.seed: expected an integer; got nothing"),
        (("methods",), [], "methods: expected at least 1 entry; got []"),
        (("primary",), ["a"], "primary: expected a longer list; got ['a']"),
        (
            ("adjust",),
            "combatt",
            "adjust: expected none, regress or combat; got 'combatt'. Did you mean 'combat'?",
        ),
        (("datasets", 0, "tr"), {"NYU": "x"}, "datasets[0].tr.NYU: expected a number; got 'x'"),
        (
            ("datasets", 0, "denoise", "n_compcor"),
            "some",
            "datasets[0].denoise.n_compcor: expected an integer or all; got 'some'",
        ),
        (
            ("datasets", 0, "where", "Age"),
            {"min": 9, "max": 7},
            "datasets[0].where.Age: the range is empty; swap its bounds",
        ),
    ],
)
def test_error_is_one_line_with_location(path, value, expected):
    assert get_error_message(path, value) == f"study: {expected}"


def test_path_of_unknown_user_is_reported_as_missing():
    study = load_study(MINIMAL_STUDY | {"plugins": ["~no-such-user/method.py"]})
    with pytest.raises(InputError, match=r"~no-such-user/method\.py: cannot read"):
        study.read_plugins()
