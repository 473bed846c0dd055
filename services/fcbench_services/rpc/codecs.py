"""Converting domain types to and from the contract's messages. Decoding validates every shape."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from fcbench_protos.v1 import catalogue_pb2, cohort_pb2, features_pb2, stage_pb2
from fcbench_protos.v1.classification_pb2 import ClassifyRequest
from fcbench_protos.v1.features_pb2 import LEVEL_UNSPECIFIED, DescribeResponse
from fcbench_services.domain.arrays import IntArray, find_unique_indices
from fcbench_services.domain.attributions import Attribution, Description, FeatureSources, Level
from fcbench_services.domain.diagnostics import StageTiming, WorkOutcome
from fcbench_services.domain.limits import MAX_CLASSES, MAX_FRAMES, MAX_REGIONS, MAX_SUBJECTS
from fcbench_services.domain.parameters import Parameter, Value, ValueType
from fcbench_services.domain.people import Kind, Person, Run
from fcbench_services.domain.splits import Covariates, Split
from fcbench_services.domain.stages import Candidate, Chain, Role, StageInfo, StageSpec, Trait, View
from fcbench_services.domain.targets import ALL_TARGETS, Target, TargetKind, TargetType
from fcbench_services.rpc.items import Item
from fcbench_services.rpc.statuses import MAX_STATUS_CHARACTERS

Networks = Mapping[str, IntArray]
"""The region indices of each named network."""


class EnumCodec[E: StrEnum]:
    """Converts between a domain enumeration and the protobuf one with the same member names."""

    def __init__(self, domain_enum: type[E], proto_enum: Any, prefix: str) -> None:
        self._name = prefix.lower()
        self._numbers = {item: proto_enum.Value(f"{prefix}_{item.name}") for item in domain_enum}
        self._members = {number: member for member, number in self._numbers.items()}

    def encode(self, member: E) -> Any:
        return self._numbers[member]

    def decode(self, number: int) -> E:
        if number not in self._members:
            raise ValueError(f"expected a {self._name} of this contract; got number {number}")
        return self._members[number]


KIND_CODEC = EnumCodec(Kind, cohort_pb2.Kind, "KIND")
LEVEL_CODEC = EnumCodec(Level, features_pb2.Level, "LEVEL")
ROLE_CODEC = EnumCodec(Role, catalogue_pb2.Role, "ROLE")
TARGET_KIND_CODEC = EnumCodec(TargetKind, cohort_pb2.TargetKind, "TARGET_KIND")
TRAIT_CODEC = EnumCodec(Trait, catalogue_pb2.Trait, "TRAIT")
VALUE_TYPE_CODEC = EnumCodec(ValueType, catalogue_pb2.ValueType, "VALUE_TYPE")


def encode_person(person: Person) -> Item:
    message = cohort_pb2.Person(
        kind=KIND_CODEC.encode(person.kind),
        run_lengths=[len(run.values) for run in person.runs],
        valid=b"".join(run.valid.tobytes() for run in person.runs),
        tr=person.tr,
        step=person.step,
        directed=person.directed,
        bands=person.bands,
        baseline_run_count=person.baseline_run_count,
    )
    if any(run.constant_regions for run in person.runs):
        for run in person.runs:
            message.constant_regions.add(regions=run.constant_regions)
    runs = [run.values for run in person.runs]
    return Item("person", message, runs[0] if len(runs) == 1 else np.concatenate(runs))


def decode_person(item: Item, networks: Networks | None = None) -> Person:
    message = item.expect("person").body
    values = item.get_array(np.float64, ndim=3 if message.bands else 2)
    lengths, valid = list(message.run_lengths), np.frombuffer(message.valid, np.uint8) > 0
    _require(
        min(lengths, default=0) > 0 and sum(lengths) == len(values) == len(valid),
        f"runs and a mask that cover {len(values)} rows",
        f"runs of {sum(lengths)} and a mask of {len(valid)}",
    )
    run_count = len(lengths)
    constant = [tuple(run.regions) for run in message.constant_regions] or [()] * run_count
    _require(len(constant) == run_count, f"constant_regions for {run_count} runs", len(constant))
    spans = starmap(slice, pairwise(accumulate(lengths, initial=0)))
    person = Person(
        tuple(Run(values[span], valid[span], c) for span, c in zip(spans, constant, strict=True)),
        KIND_CODEC.decode(message.kind),
        tr=message.tr if message.HasField("tr") else None,
        step=message.step or 1,
        networks=networks or {},
        directed=message.directed,
        bands=tuple(message.bands),
        baseline_run_count=message.baseline_run_count,
    )
    _validate_person(person)
    return person


def _validate_person(person: Person) -> None:
    kind, tr, layout = person.kind, person.tr, person.layout
    run_count, baseline_count = len(person.runs), person.baseline_run_count
    _require(baseline_count < run_count, f"a baseline_run_count below {run_count}", baseline_count)
    if kind in (Kind.SERIES, Kind.SEQUENCE):
        has_layout = person.directed or bool(person.bands)
        _require(not has_layout, "directed and bands only with matrices", f"a {kind}")
    region_count = layout.region_count
    _require(2 <= region_count <= MAX_REGIONS, f"2 to {MAX_REGIONS} regions", region_count)
    for name, members in person.networks.items():
        last = int(members.max(initial=0))
        _require(last < region_count, f"regions below {region_count} in {name!r}", last)
    _require(tr is None or 0 < tr < math.inf, "a positive tr", tr)
    for run in person.runs:
        row_count, last = len(run.values), max(run.constant_regions, default=0)
        _require(row_count <= MAX_FRAMES, f"at most {MAX_FRAMES} rows in a run", row_count)
        _require(last < region_count, f"constant_regions below {region_count}", last)
        shapes = dict.fromkeys([Kind.MATRIX, Kind.RAW_MATRIX, Kind.COVARIANCE], layout.matrix_shape)
        shapes[Kind.SERIES] = row_count, region_count
        shapes[Kind.SEQUENCE] = row_count, layout.edge_count
        shape = run.values.shape
        _require(shape == shapes.get(kind), f"a person's {kind}", f"shape {shape}")
        is_usable = run.valid.any() and np.isfinite(run.values).all()
        _require(is_usable, "finite values and a valid row in each run", "a run without")


def encode_cohort(covariates: Covariates, networks: Networks) -> Item:
    message = cohort_pb2.Cohort(
        sites=covariates.sites.tolist(),
        networks={n: cohort_pb2.Cohort.Network(regions=r.tolist()) for n, r in networks.items()},
        groups=[] if covariates.groups is None else covariates.groups.tolist(),
    )
    return Item("cohort", message, covariates.confounds)


def decode_cohort(item: Item) -> tuple[Covariates, Networks]:
    message, confounds = item.body, item.get_array(np.float64, ndim=2)
    subject_count, group_count = len(confounds), len(message.groups)
    _require(
        0 < len(message.sites) == subject_count <= MAX_SUBJECTS,
        f"sites and confounds for 1 to {MAX_SUBJECTS} subjects",
        f"{len(message.sites)} and {subject_count}",
    )
    _require(group_count in (0, subject_count), f"groups for {subject_count} subjects", group_count)
    groups = _to_int_array(message.groups) if message.groups else None
    networks = {name: _to_int_array(network.regions) for name, network in message.networks.items()}
    return Covariates(confounds, _to_int_array(message.sites), groups), networks


def encode_split(split: Split) -> tuple[cohort_pb2.Split, Target]:
    message, (kind, n_classes) = _encode_rows(split), split.target_type
    message.target, message.classes = TARGET_KIND_CODEC.encode(kind), n_classes
    return message, split.train_labels.astype(np.uint8 if n_classes else np.float64)


def _encode_rows(split: Split) -> cohort_pb2.Split:
    outer = _encode_rows(split.outer) if split.outer else None
    return cohort_pb2.Split(train=split.train.tolist(), test=split.test.tolist(), outer=outer)


def decode_split(item: Item, subject_count: int) -> Split:
    message = item.body.split
    kind = TARGET_KIND_CODEC.decode(message.target or cohort_pb2.TARGET_KIND_BINARY)
    n_classes = {TargetKind.BINARY: 2, TargetKind.REGRESSION: 0}.get(kind, message.classes)
    if kind is TargetKind.MULTICLASS:
        _require(3 <= n_classes <= MAX_CLASSES, f"3 to {MAX_CLASSES} classes", n_classes)
    labels = decode_labels(item, len(message.train), ndim=2, n_classes=n_classes)
    split = Split(*_decode_rows(message, subject_count), labels, None, TargetType(kind, n_classes))
    if not message.HasField("outer"):
        return split
    train, test = _decode_rows(message.outer, subject_count)
    is_nested = np.isin(split.rows, train).all()
    _require(is_nested, "an inner fold within its outer training rows", "other rows")
    no_labels = np.empty((0, len(train)), labels.dtype)
    return replace(split, outer=replace(split, train=train, test=test, train_labels=no_labels))


def _decode_rows(message: cohort_pb2.Split, subject_count: int) -> tuple[IntArray, IntArray]:
    train, test = _to_int_array(message.train), _to_int_array(message.test)
    rows = np.concatenate([train, test])
    if not len(rows) or rows.max() >= subject_count or len(find_unique_indices(rows)) < len(rows):
        raise ValueError(f"expected distinct rows from 0 to {subject_count - 1}; got others")
    return train, test


def decode_labels(item: Item, row_count: int, ndim: int, n_classes: int = 2) -> Target:
    """Decode class codes, or a continuous target if `n_classes` is 0."""
    labels: Target = item.get_array(np.uint8 if n_classes else np.float64, ndim)
    is_valid = labels < n_classes if n_classes else np.isfinite(labels)
    if not 0 < len(labels) <= MAX_SUBJECTS or labels.shape[-1] != row_count or not is_valid.all():
        expected = f"labels from 0 to {n_classes - 1}" if n_classes else "finite targets"
        raise ValueError(f"expected {expected} for {row_count} rows; got shape {labels.shape}")
    return labels.astype(np.int64) if n_classes else labels


def _require(condition: bool | np.bool, expected: str, actual: object) -> None:
    if not condition:
        raise ValueError(f"expected {expected}; got {actual}")


def _to_int_array(repeated: Any) -> IntArray:
    return np.array(repeated, dtype=np.int64)


def encode_value(value: Value) -> stage_pb2.Value:
    match value:
        case bool():
            return stage_pb2.Value(boolean=value)
        case int():
            return stage_pb2.Value(integer=value)
        case float():
            return stage_pb2.Value(number=value)
        case str():
            return stage_pb2.Value(text=value)
        case tuple():
            return stage_pb2.Value(integers=stage_pb2.Value.Integers(items=value))
    return stage_pb2.Value()


def decode_value(message: stage_pb2.Value) -> Value:
    kind = message.WhichOneof("kind")
    if kind == "integers":
        return tuple(message.integers.items)
    return None if kind is None else getattr(message, kind)


def encode_stage(spec: StageSpec) -> stage_pb2.Stage:
    values = {name: encode_value(value) for name, value in spec.values}
    return stage_pb2.Stage(name=spec.name, values=values, version=spec.version)


def decode_stage(message: stage_pb2.Stage) -> StageSpec:
    values = {name: decode_value(value) for name, value in message.values.items()}
    return StageSpec.from_values(message.name, values, message.version)


def encode_chain(chain: Chain) -> stage_pb2.Chain:
    return stage_pb2.Chain(stages=map(encode_stage, chain))


def decode_chain(message: stage_pb2.Chain) -> Chain:
    return tuple(map(decode_stage, message.stages))


def encode_view(view: View) -> ClassifyRequest.View:
    return ClassifyRequest.View(
        source=view.source, steps=encode_chain(view.steps), directed=view.directed, bands=view.bands
    )


def decode_view(message: ClassifyRequest.View) -> View:
    return View(message.source, decode_chain(message.steps), message.directed, tuple(message.bands))


def encode_candidate(candidate: Candidate) -> ClassifyRequest.Candidate:
    return ClassifyRequest.Candidate(
        views=map(encode_view, candidate.views), classifier=encode_stage(candidate.classifier)
    )


def decode_candidate(message: ClassifyRequest.Candidate) -> Candidate:
    return Candidate(tuple(map(decode_view, message.views)), decode_stage(message.classifier))


def encode_stage_info(info: StageInfo) -> catalogue_pb2.StageInfo:
    fields: dict[str, Any] = vars(info) | {
        "role": ROLE_CODEC.encode(info.role),
        "takes": KIND_CODEC.encode(info.takes),
        "gives": KIND_CODEC.encode(info.gives),
        "traits": sorted(map(TRAIT_CODEC.encode, info.traits)),
        "targets": sorted(map(TARGET_KIND_CODEC.encode, info.targets)),
        "parameters": [
            vars(p) | {"type": VALUE_TYPE_CODEC.encode(p.type), "default": encode_value(p.default)}
            for p in info.parameters
        ],
    }
    del fields["plugin_files"]
    return catalogue_pb2.StageInfo(**fields)


def decode_stage_info(message: catalogue_pb2.StageInfo) -> StageInfo:
    role = ROLE_CODEC.decode(message.role)
    default_targets = ALL_TARGETS if role is Role.CONNECTIVITY else frozenset([TargetKind.BINARY])
    fields: dict[str, Any] = _read_fields(message) | {
        "role": role,
        "takes": KIND_CODEC.decode(message.takes),
        "gives": KIND_CODEC.decode(message.gives),
        "traits": frozenset(map(TRAIT_CODEC.decode, message.traits)),
        "targets": frozenset(map(TARGET_KIND_CODEC.decode, message.targets)) or default_targets,
        "parameters": tuple(map(_decode_parameter, message.parameters)),
    }
    return StageInfo(**fields)


def _decode_parameter(message: catalogue_pb2.Parameter) -> Parameter:
    fields = _read_fields(message)
    fields.update(type=VALUE_TYPE_CODEC.decode(message.type), default=decode_value(message.default))
    return Parameter(**fields)


def _read_fields(message: Any) -> dict[str, Any]:
    """Return the fields by name, with tuples for repeated ones. Unset optional ones are omitted."""
    return {
        name: tuple(getattr(message, name)) if field.is_repeated else getattr(message, name)
        for name, field in message.DESCRIPTOR.fields_by_name.items()
        if not field.has_presence or message.HasField(name)
    }


def encode_timing(timing: StageTiming) -> stage_pb2.Effort:
    return stage_pb2.Effort(**vars(timing))


def decode_timing(message: stage_pb2.Effort) -> StageTiming:
    timing = StageTiming(message.stage, message.seconds, once=message.once)
    if message.events:  # It is nearly always empty, and slow to iterate even then.
        timing.events.update(dict(message.events))
    return timing


def encode_receipt(outcomes: Sequence[WorkOutcome]) -> stage_pb2.Receipt:
    indices: dict[StageTiming, int] = {}
    messages = [
        stage_pb2.Receipt.Outcome(
            error=outcome.error[:MAX_STATUS_CHARACTERS],
            efforts=[indices.setdefault(timing, len(indices)) for timing in outcome.timings],
        )
        for outcome in outcomes
    ]
    return stage_pb2.Receipt(efforts=map(encode_timing, indices), outcomes=messages)


def decode_receipt(message: stage_pb2.Receipt) -> list[WorkOutcome]:
    timings = [decode_timing(effort) for effort in message.efforts]
    return [
        WorkOutcome(tuple(timings[index] for index in outcome.efforts), outcome.error)
        for outcome in message.outcomes
    ]


def encode_feature_sources(sources: FeatureSources | None) -> Item:
    if sources is None:
        return Item("origins", LEVEL_UNSPECIFIED)
    return Item("origins", LEVEL_CODEC.encode(sources.level), sources.indices)


def decode_feature_sources(item: Item) -> FeatureSources | None:
    if item.array is None:
        return None
    return FeatureSources(LEVEL_CODEC.decode(item.body), item.get_array(np.int64, ndim=1))


def encode_attribution(attribution: Attribution | None) -> Item:
    if attribution is None:
        return Item("trace", LEVEL_UNSPECIFIED)
    is_source = np.zeros_like(attribution.weights)
    is_source[attribution.sources] = 1
    level = LEVEL_CODEC.encode(attribution.level)
    return Item("trace", level, np.stack([attribution.weights, is_source]))


def decode_attribution(item: Item) -> Attribution | None:
    if item.array is None:
        return None
    weights, is_source = item.get_array(np.float64, ndim=2)
    return Attribution(LEVEL_CODEC.decode(item.body), np.flatnonzero(is_source), weights)


def encode_description(description: Description) -> Iterator[Item]:
    for (name, label), mean in description.class_means.items():
        yield Item("class_mean", DescribeResponse.ClassMean(name=name, label=label), mean)
    yield Item("features", DescribeResponse.Features(names=description.names), description.features)


def decode_descriptions(items: Iterable[Item]) -> Iterator[Description]:
    means = {}
    for item in items:
        if item.name == "class_mean":
            means[item.body.name, item.body.label] = item.get_array(np.float64)
        else:
            yield Description(list(item.body.names), item.get_array(np.float64, ndim=2), means)
            means = {}
