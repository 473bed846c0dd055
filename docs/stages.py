"""Prints stages.md from the catalogue: `python docs/stages.py > docs/stages.md`."""

from fcbench.session import fetch_catalogue
from fcbench.study.labels import format_parameter_value
from fcbench_services.domain.stages import Role, StageInfo, Stages
from fcbench_services.domain.targets import ALL_TARGETS

INTRODUCTION = """\
# Stages

Stages are [the parts of a method](concepts.md#what-a-method-is-made-of). You can set, sweep or
tune any parameter below in [a study](study.md#methods), or join stages into
[a pipeline of your own](study.md#your-own-pipeline). A stage must take what the one before it
gives:

| kind | is, for each subject |
|---|---|
| series | frames × regions |
| matrix | regions × regions |
| raw matrix | a precomputed matrix on any scale |
| covariance | a positive-definite matrix |
| sequence | windows × edges |
| features | a row of numbers |
| scores | the prediction |"""
TABLE_HEADER = ["| parameter | default | allowed | meaning |", "|---|---|---|---|"]


def format_stage(info: StageInfo) -> str:
    summary = f"{info.summary} From {info.takes} to {info.gives}."
    if info.targets != ALL_TARGETS:
        summary += f" Targets: {', '.join(sorted(info.targets))}."
    blocks = [f"### `{info.name}`", summary]
    if info.citation:
        blocks.append(f"> {info.citation}")
    if rows := [
        f"| `{p.name}` | {format_parameter_value(p.default)} | {p.allowed_values} | {p.help} |"
        for p in info.parameters
    ]:
        blocks.append("\n".join(TABLE_HEADER + rows))
    return "\n\n".join(blocks)


def build_reference_page(stages: Stages) -> str:
    blocks = [INTRODUCTION]
    for role in Role:
        blocks.append(f"## {role.title()}")
        blocks += [format_stage(info) for info in stages.values() if info.role is role]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(build_reference_page(fetch_catalogue([], [])), end="")
