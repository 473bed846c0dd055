"""The docs' examples run, and their links resolve."""

import os
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from fcbench.session import fetch_catalogue
from fcbench.study.configurations import build_configurations
from fcbench.study.methods import load_presets
from fcbench.study.study import load_study
from fcbench.tasks.binary import BinaryTask
from fcbench.tracking.tracker import OFFLINE_ENVIRONMENT

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIALS = ("tutorial", "tutorial-benchmark", "own-method")
"""Each has its own files, and so its own test in test_shell_examples.py."""
STRICT_WARNINGS = ("-Werror::DeprecationWarning", "-Werror::FutureWarning")
MINIMAL_STUDY = {"datasets": [{"name": "d", "simulate": {}}], "methods": ["pearson"]}


def find_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


@pytest.fixture(scope="module")
def stages(shared_services):
    return fetch_catalogue([], shared_services)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_use_tested_languages(page):
    """Check the languages, by which the tests find examples, and the benchmarks' names."""
    text = page.read_text()
    openings = re.findall(r"(?m)^ *(?:```|~~~).*", text)[::2]
    assert set(openings) <= {"```python", "```sh", "```text", "```yaml"}
    for module in re.findall(r"-m benchmarks\.([a-z_]+)", text):
        assert (ROOT / "benchmarks" / f"{module}.py").is_file()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_code_blocks(p, "yaml")], ids=lambda page: page.stem
)
def test_yaml_examples_are_parts_of_valid_studies(page, stages):
    for example in map(yaml.safe_load, find_code_blocks(page, "yaml")):
        if isinstance(example, list):
            example = {"datasets": example}
        elif "images" in example:
            example = {
                "datasets": [
                    {"name": "d", "participants": "p.tsv", "label": "l", "positive": 1} | example
                ]
            }
        study = load_study(MINIMAL_STUDY | example)
        assert study.plugin_files or build_configurations(study, stages, BinaryTask())


@pytest.mark.system
def test_python_examples_run_in_sequence(tmp_path):
    script = [
        *find_code_blocks("docs/getting-started.md", "python"),
        "arrays, labels = cohort.series, cohort.labels",
        *(
            block
            for page in PAGES
            if page.stem not in ("getting-started", *TUTORIALS)
            for block in find_code_blocks(page, "python")
        ),
        "print(runs['params.method'].tolist())",
    ]
    command = [sys.executable, *STRICT_WARNINGS, "-c", "\n".join(script)]
    offline = os.environ | OFFLINE_ENVIRONMENT
    output = subprocess.check_output(command, cwd=tmp_path, env=offline, text=True)
    assert "central-moments" in output
    assert output.endswith("['tangent']\n")


@pytest.mark.skipif(not find_spec("skorch"), reason="the reference lists the deep extra's networks")
def test_stage_reference_matches_catalogue(stages):
    build_reference_page = runpy.run_path(str(ROOT / "docs/stages.py"))["build_reference_page"]
    assert (ROOT / "docs/stages.md").read_text() == build_reference_page(stages)


def test_methods_page_lists_every_preset():
    assert [
        n for n in load_presets() if f"`{n}`" not in (ROOT / "docs/methods.md").read_text()
    ] == []
