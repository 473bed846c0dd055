"""Each method's paragraph of the Methods, filled in from the `prose` templates of its stages."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby

from fcbench.formatting import DENOISE, format_truncated_list, join_words
from fcbench.report.dataset import DatasetReport
from fcbench.report.paper.data import add_articles
from fcbench.report.paper.references import References
from fcbench.results.manifest import ConfigurationRecord, StageRecord
from fcbench.study.adaptation import IMPUTATION_STEP
from fcbench.study.configurations import ATLAS
from fcbench.study.labels import (
    format_label,
    format_parameter_value,
    is_stage_parameter,
    select_view_stages,
)
from fcbench.study.model_spec import COVARIATES
from fcbench_services.domain.stages import Role

MAX_LISTED_VALUES = 8
# In characters. A shorter description is repeated, which reads better than a cross-reference.
MIN_CROSS_REFERENCE_LENGTH = 120
PLACEHOLDER = re.compile(r"\{(not )?(\w+)\}")
CONDITION = re.compile(r"^\{[\w ]+\}(?=\w)")
ROLE_NAMES = {
    Role.CONNECTIVITY: "connectivity",
    Role.FEATURES: "feature extraction",
    Role.STEP: "processing of the features",
    Role.CLASSIFIER: "prediction",
}
_SHRINKAGE_TEXTS = [
    "{not shrinkage}The weight of the identity was fixed at 0.1.",
    "The weight of the identity was {shrinkage}.",
]
_SHRUNK_TEXTS = ["The precomputed matrices were shrunk toward the identity.", *_SHRINKAGE_TEXTS]
PRECOMPUTED_TEXTS = {
    "pearson": ["Connectivity was given by the precomputed matrices."],
    "ledoit-wolf": _SHRUNK_TEXTS,
    "smoothed-covariance": _SHRUNK_TEXTS,
    "partial": [
        "Partial correlations came from the inverse of each precomputed matrix, shrunk toward the "
        "identity.",
        *_SHRINKAGE_TEXTS,
    ],
}
"""Replacements for the `prose` that assumes time series, if the input is matrices."""

Variants = Sequence[StageRecord]
"""One stage of a pipeline, in each configuration."""


def unify_imputation(records: Sequence[ConfigurationRecord]) -> list[ConfigurationRecord]:
    """Give a configuration the same stages on the datasets with and without constant regions.

    Only the former have the imputation step, but its text holds for both.
    """

    def get_key(record: ConfigurationRecord) -> tuple[str, ...]:
        stages = (s.model_dump_json() for s in record.stages if s.name != IMPUTATION_STEP)
        return record.method, record.params, *stages

    by_length = sorted(records, key=lambda record: len(record.stages))
    longest = {get_key(record): record.stages for record in by_length}
    return [record.model_copy(update={"stages": longest[get_key(record)]}) for record in records]


def adapt_to_dataset(
    records: Iterable[ConfigurationRecord], report: DatasetReport
) -> Iterator[ConfigurationRecord]:
    """Replace the prose of the stages whose computation depends on the dataset."""
    results, dataset = report.results, report.dataset
    covariates = results.list_covariates(dataset.name)
    adjusted = [*dataset.confounds, *["site"] * results.has_sites(dataset.name)]

    def adapt_stage(stage: StageRecord) -> StageRecord:
        prose, values, citation = stage.prose, stage.values, stage.citation
        if stage.name == COVARIATES and covariates:
            prose = ["No connectivity was used.", "The features were {inputs}."]
            values = {"inputs": add_articles(covariates)}
        elif stage.name == "regress" and adjusted:
            prose = ["The linear effects of {inputs} were subtracted."]
            values = values | {"inputs": adjusted}
        elif stage.name == "combat" and not dataset.confounds:
            prose = [sentence for sentence in prose if "keep_confounds}" not in sentence]
        elif stage.name in PRECOMPUTED_TEXTS and report.has_matrices:
            prose, citation = PRECOMPUTED_TEXTS[stage.name], ""
        return stage.model_copy(update={"prose": prose, "values": values, "citation": citation})

    for record in records:
        yield record.model_copy(update={"stages": list(map(adapt_stage, record.stages))})


class PipelineText:
    """Describes pipelines, with cross-references to the parts that it has already described."""

    def __init__(self, dataset_count: int, references: References) -> None:
        self._dataset_count, self._references = dataset_count, references
        self._first_described: dict[str, str] = {}
        """By the description of a part, the method whose paragraph has it."""

    def format_paragraphs(
        self, records: Iterable[ConfigurationRecord]
    ) -> Iterator[tuple[str, str]]:
        """Yield a heading and a text for each distinct pipeline of each method."""
        # The cells of a sweep over stages share one paragraph, which describes each stage once.
        grids: dict[object, list[ConfigurationRecord]] = defaultdict(list)
        for index, record in enumerate(records):
            adjustment = json.loads(record.params).get("adjust")
            grids[(record.sweep, adjustment) if _is_grid_cell(record) else index].append(record)
        pipelines: dict[tuple[str, object], list[ConfigurationRecord]] = defaultdict(list)
        for cells in grids.values():
            keys = dict.fromkeys(tuple(map(_get_text_key, cell.stages)) for cell in cells)
            pipelines[cells[0].method, tuple(keys)] += cells
        pipeline_counts = Counter(method for method, _ in pipelines)
        for (method, _), group in pipelines.items():
            heading = method if pipeline_counts[method] == 1 else self._format_heading(group)
            sentences = [*self._describe_pipeline(heading, group), *_describe_search(group)]
            yield heading, " ".join(sentences)

    def _format_heading(self, records: Sequence[ConfigurationRecord]) -> str:
        heading = format_truncated_list(dict.fromkeys(map(_format_group_label, records)), 2)
        datasets = dict.fromkeys(record.dataset for record in records)
        if len(datasets) != self._dataset_count:
            heading += f" on {format_truncated_list(datasets, 3)}"
        return heading

    def _describe_pipeline(
        self, method: str, records: Sequence[ConfigurationRecord]
    ) -> Iterator[str]:
        views = {stage.view for stage in records[0].stages if stage.view and not stage.member}
        for (member, view), chains in _group_chains(records).items():
            part = f"the view “{view}”" if view and len(views) > 1 else ""
            if part := f"the member {member}" if member else part:
                yield f"T{part[1:]} was built as follows."
            for (selection, _), variants in chains.items():
                name = f"{part} of {method}" if part else method
                if selection:
                    name += f" with {selection}"
                    yield f"With {selection}:"
                yield from self._describe_view(name, zip(*variants, strict=True))

    def _describe_view(self, name: str, stages: Iterable[Variants]) -> Iterator[str]:
        """Describe the stages by role, replacing a long repeated text by a cross-reference."""
        parts = []
        for role, role_stages in groupby(stages, lambda variants: variants[0].role):
            text = " ".join(map(self._describe_stage, role_stages))
            is_long = role and len(text) >= MIN_CROSS_REFERENCE_LENGTH
            parts.append((self._first_described.get(text) if is_long else None, role, text))
            self._first_described.setdefault(text, name)
        for reference, group in groupby(parts, lambda part: part[0]):
            _, roles, texts = zip(*group, strict=True)
            if reference:
                names = join_words(ROLE_NAMES[role] for role in roles).capitalize()
                yield f"{names} {'were' if len(roles) > 1 else 'was'} as for {reference}."
            else:
                yield from texts

    def _describe_stage(self, variants: Variants) -> str:
        stage = variants[0]
        texts = [text for template in stage.prose if (text := _fill_template(template, variants))]
        first, *others = texts or [_describe_undocumented_stage(stage)]
        mentioned = {name for template in stage.prose for _, name in PLACEHOLDER.findall(template)}
        # A reader cannot look up the defaults of a plug-in, so they are listed if they are few.
        lists_defaults = not stage.prose and len(stage.values) <= MAX_LISTED_VALUES
        if unmentioned := dict.fromkeys(
            name
            for variant in variants
            for name, value in (variant.values | variant.tuned).items()
            if value is not None and name not in mentioned
            if lists_defaults or name in variant.tuned or name not in variant.defaults
        ):
            settings = (
                f"`{name}` was {_format_alternatives(stage, name, _collect_values(variants, name))}"
                for name in unmentioned
            )
            others.append(f"Its parameter {join_words(settings)}.")
        others += _describe_layout(stage)
        return " ".join([self._references.cite(first, stage.citation), *others])


def _is_grid_cell(record: ConfigurationRecord) -> bool:
    return any(map(is_stage_parameter, record.swept))


def _format_group_label(record: ConfigurationRecord) -> str:
    """Label `record`, or its whole sweep if one paragraph describes that."""
    if not _is_grid_cell(record):
        return record.label
    values = json.loads(record.params)
    names = (name for name in record.varied if name not in record.swept or name == "adjust")
    return format_label(record.method, {name: values[name] for name in names})


type Chains = dict[tuple[str, object], list[list[StageRecord]]]
"""By the values that select it and by its text, a chain of stages in each configuration."""


def _group_chains(records: Iterable[ConfigurationRecord]) -> dict[tuple[str, str], Chains]:
    """Group the stages by member and view, with the predictor last."""
    groups: dict[tuple[str, str], Chains] = defaultdict(lambda: defaultdict(list))
    for record in records:
        swept = {n: v for n, v in json.loads(record.params).items() if n in record.swept}
        for (member, view, tuned), group in groupby(
            record.stages, lambda stage: (stage.member, stage.view, stage.variant)
        ):
            stages, values = list(group), select_view_stages({} if member else swept, view) | tuned
            selection = ""
            for name, value in values.items():  # `VIEW.connectivity` is last, and overrides.
                selection = f"the {name.rpartition('.')[2]} `{format_parameter_value(value)}`"
            groups[member, view][selection, tuple(map(_get_text_key, stages))].append(stages)
    return dict(sorted(groups.items(), key=lambda item: not item[0][1]))


def _get_text_key(stage: StageRecord) -> tuple[str, ...]:
    """Return a key that is equal for stages that one text can describe."""
    return stage.member, stage.view, stage.name, *stage.prose, str(stage.values.get("inputs"))


def _describe_search(records: Sequence[ConfigurationRecord]) -> Iterator[str]:
    grids = (
        grid
        for record in records
        for grid in (record.tuned, *(s.variant | s.tuned for s in record.stages if s.member))
    )
    if tuned := _join_parameter_names(grids):
        yield f"Within each training set, the inner folds chose among the values of {tuned}."
    if not any(stage.tuned for stage in records[0].stages):  # Format 1 has only the grid.
        for name, values in records[0].tuned.items():
            if name != ATLAS and not is_stage_parameter(name):
                yield f"`{name}` could be {join_words(map(_format_value, values), 'or')}."
    if swept := _join_parameter_names(record.varied or record.swept for record in records):
        yield f"Each setting of {swept} was evaluated as a separate configuration."
    values_by_record = (r.tuned.get(DENOISE, [json.loads(r.params).get(DENOISE)]) for r in records)
    if labels := dict.fromkeys(v for v in chain(*values_by_record) if isinstance(v, str)):
        yield f"Its `{DENOISE}` was {join_words(labels, 'or')}."
    if atlases := dict.fromkeys(_describe_atlases(record) for record in records if record.atlases):
        yield f"The method ran on {', and on '.join(atlases)}."


def _describe_atlases(record: ConfigurationRecord) -> str:
    if len(record.atlases) == 1:
        return f"the {record.atlases[0]} atlas"
    if ATLAS in record.tuned:
        return f"whichever of the {join_words(record.atlases)} atlases the inner folds chose"
    return f"the {join_words(record.atlases)} atlases together"


def _join_parameter_names(lists: Iterable[Iterable[str]]) -> str:
    return join_words(dict.fromkeys(f"`{name}`" for name in chain(*lists) if name != ATLAS))


def _describe_undocumented_stage(stage: StageRecord) -> str:
    """Introduce a stage without `prose`, such as a plug-in."""
    is_predictor = stage.role is Role.CLASSIFIER or not stage.view
    opening = "The predictor was" if is_predictor else "The pipeline used"
    if stage.role is Role.CONNECTIVITY:
        opening = "Connectivity was estimated from each run with"
    summary = f" ({stage.summary.removesuffix('.')})" if stage.summary else ""
    return f"{opening} `{stage.name}`{summary}"


def _describe_layout(stage: StageRecord) -> Iterator[str]:
    """State the bands and the direction of a connectivity estimator's matrices."""
    if stage.bands:
        plural = "s" * (len(stage.bands) > 1)
        yield f"There was one matrix per band, for the band{plural} {join_words(stage.bands)}."
    if stage.directed:
        yield (
            "The matrices were directed: entry (i, j) was the connection from region i to region "
            "j, and the two directions were separate edges."
        )


def _fill_template(template: str, variants: Variants) -> str:
    """Fill in the placeholders. Return an empty string if the sentence applies to no variant."""
    placeholders = PLACEHOLDER.findall(template)

    def applies_to(variant: StageRecord, quantifier: Callable[[Iterable[bool]], bool]) -> bool:
        return all(
            quantifier(_is_set(v) != bool(negated) for v in _collect_values([variant], name))
            for negated, name in placeholders
        )

    def format_placeholder(match: re.Match[str]) -> str:
        values = filter(_is_set, _collect_values(applicable, match[2]))
        return _format_alternatives(applicable[0], match[2], values)

    if not (applicable := [variant for variant in variants if applies_to(variant, any)]):
        return ""
    text = PLACEHOLDER.sub(format_placeholder, CONDITION.sub("", template))
    if len(applicable) < len(variants):
        return f"In some configurations, {text[0].lower()}{text[1:]}"
    if not all(applies_to(variant, all) for variant in variants):
        return f"In some tuning candidates, {text[0].lower()}{text[1:]}"
    return text


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _collect_values(variants: Variants, name: str) -> list[object]:
    return [
        value for stage in variants for value in stage.tuned.get(name, [stage.values.get(name)])
    ]


def _format_alternatives(stage: StageRecord, name: str, values: Iterable[object]) -> str:
    by_text = {_format_value(value): value for value in values}
    text = join_words(by_text, "or")
    numbers = sorted(value for value in by_text.values() if isinstance(value, int | float))
    if len(numbers) == len(by_text) > MAX_LISTED_VALUES:
        low, high = _format_value(numbers[0]), _format_value(numbers[-1])
        text = f"one of {len(numbers)} values from {low} to {high}"
    if name in stage.durations:
        unit = "" if text.endswith("s") else " frame" if text == "1" else " frames"
        return re.sub(r"(?<=\d)s\b", " s", text) + unit
    return text


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return join_words(map(_format_value, value))
    if isinstance(value, float):
        return f"{value:.10f}".rstrip("0").rstrip(".") if 1e-6 <= abs(value) < 1 else f"{value:g}"
    return "unset" if value is None else format_parameter_value(value)
