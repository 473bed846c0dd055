"""Valid calls, corrupted at random, against a real server."""

import os
from dataclasses import dataclass, field, replace
from functools import cache

import grpc
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fcbench_protos.v1 import catalogue_pb2, classification_pb2, connectivity_pb2, features_pb2
from fcbench_protos.v1.catalogue_pb2 import EstimateRequest, ListGpusRequest, ListStagesRequest
from fcbench_protos.v1.classification_pb2 import ClassifyRequest
from fcbench_protos.v1.connectivity_pb2 import ConnectRequest
from fcbench_protos.v1.features_pb2 import DescribeRequest, ExtractRequest
from fcbench_services.domain.parameters import ValueType
from fcbench_services.domain.people import Kind, Person, Run, pack_series
from fcbench_services.domain.splits import Covariates, Split
from fcbench_services.domain.stages import Candidate, Role, StageInfo, StageSpec, View
from fcbench_services.domain.targets import (
    BINARY_TARGET_TYPE,
    REGRESSION_TARGET_TYPE,
    TargetKind,
    TargetType,
)
from fcbench_services.registry import list_installed_stages
from fcbench_services.rpc.channel import DEVICE_HEADER, RELEASE_HEADER, Endpoint
from fcbench_services.rpc.codecs import (
    encode_candidate,
    encode_chain,
    encode_cohort,
    encode_person,
    encode_split,
    encode_stage,
    encode_view,
)
from fcbench_services.rpc.items import Item, pack_items
from tests.services.rpc.servers import run_server

EXAMPLES = int(os.environ.get("FCBENCH_TEST_EXAMPLES", "40"))
Code = grpc.StatusCode
REJECTION_CODES = {Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION, Code.RESOURCE_EXHAUSTED}
STAGES = {stage.info.name: stage.info for stage in list_installed_stages()}
SERIES = np.random.default_rng(0).normal(size=(8, 60, 5))
TARGET_TYPES = {
    TargetKind.BINARY: BINARY_TARGET_TYPE,
    TargetKind.MULTICLASS: TargetType(TargetKind.MULTICLASS, 3),
    TargetKind.REGRESSION: REGRESSION_TARGET_TYPE,
}
NUMBERS = [0, 1, 2, 3, 7, 2**31, 2**32 - 1, 2**64 - 1, -1, 1e-300, 1e300, np.nan, np.inf]
EXTREME_VALUES = [0, 1, 2, 3, 30, 2**31, 2**62, -1, 1e-300, 0.5, 1e300, None, True, (1, 2**31)]
EXTREME_VALUES += ["0.001s", "999999s", "9" * 400 + "s"]
FAST_VALUES = {"n_trees": 2, "max_epochs": 2, "n_starts": 1, "max_iterations": 3}
METADATA = [(DEVICE_HEADER, name) for name in ("cpu:7", "torch-cpu", "cuda:1", "cpu:-1", "")]
METADATA += [(RELEASE_HEADER, "0" * 500)]

pytestmark = pytest.mark.filterwarnings("ignore")


@dataclass(frozen=True)
class Case:
    """A call before it is corrupted."""

    stage: StageInfo
    values: dict = field(default_factory=dict)
    step: StageInfo = STAGES["z-score"]
    step_values: dict = field(default_factory=dict)
    target_kind: TargetKind = TargetKind.BINARY
    variants: frozenset = frozenset()

    @property
    def spec(self):
        return build_spec(self.stage, self.values)

    @property
    def step_spec(self):
        return build_spec(self.step, self.step_values)


def build_spec(info, values):
    fast_values = {p.name: FAST_VALUES[p.name] for p in info.parameters if p.name in FAST_VALUES}
    return info.build_spec(fast_values).with_values(**values)


def pack_separately(request, items):
    """Pack each item into its own message, so that they can be reordered."""
    return [message for item in items for message in pack_items(request, [item])]


def create_cohort_item():
    rows = np.arange(len(SERIES))
    return encode_cohort(Covariates(SERIES[:, 0, :1], rows // 4, rows), {"front": np.arange(3)})


def create_person_items(case, subject_count):
    kind, variants = case.stage.takes, case.variants
    for series in SERIES[:subject_count]:
        sequence = np.tanh(series.reshape(-1, 10)[:12])
        values = {Kind.SERIES: series, Kind.SEQUENCE: sequence}.get(kind, np.corrcoef(series.T))
        is_matrix = kind not in (Kind.SERIES, Kind.SEQUENCE)
        bands = ("low", "high") if is_matrix and "bands" in variants else ()
        values = np.stack([values, values]) if bands else values
        is_censored = "censored" in variants and not is_matrix
        valid = (np.arange(len(values)) % 7 > 0) | (not is_censored)
        run = Run(values, valid, (1,) if "constant region" in variants else ())
        person = Person((run,), kind, 2, directed=is_matrix and "directed" in variants, bands=bands)
        yield encode_person(Person.from_sessions([person] * (2 if "change" in variants else 1)))


def create_work_items(case, request, **fields):
    target_type, permutation_count = TARGET_TYPES[case.target_kind], 3
    labels = np.arange(6) % (target_type.n_classes or 6)
    targets = np.stack([np.roll(labels, shift) for shift in range(permutation_count)])
    targets = targets if "permutations" in case.variants else targets[:1]
    splits = [outer := Split(np.arange(6), np.arange(6, 8), targets, target_type=target_type)]
    if "inner fold" in case.variants:
        splits.insert(0, outer.make_inner_split(np.arange(4), np.arange(4, 6), targets[:, :4]))
    for split, labels in map(encode_split, splits):
        yield Item("work", request.Work(split=split, **fields), labels)


def build_connect_call(case):
    items = [Item("estimator", encode_stage(case.spec)), *create_person_items(case, 1)]
    return pack_separately(ConnectRequest, items)


def build_extract_call(case):
    items = [
        create_cohort_item(),
        Item("chain", encode_chain((case.spec, case.step_spec))),
        *create_person_items(case, len(SERIES)),
        *create_work_items(case, ExtractRequest, chains=[0], by_reference="reuse" in case.variants),
        Item("origins", 0),
        Item("trace", 0, np.arange(1)),
    ]
    return pack_separately(ExtractRequest, items)


def build_describe_call(case):
    items = [
        create_cohort_item(),
        Item("method", encode_stage(case.spec)),
        *create_person_items(case, len(SERIES)),
        Item("labels", DescribeRequest.Labels(), np.arange(len(SERIES), dtype=np.uint8) % 2),
    ]
    return pack_separately(DescribeRequest, items)


def build_classify_call(case):
    takes_series, variants = case.stage.takes is Kind.SERIES, case.variants
    table = pack_series([[run] for run in SERIES]) if takes_series else SERIES[:, :2].reshape(8, -1)
    bands = ("low", "high") if "bands" in variants else ()
    view = View(0, () if takes_series else (case.step_spec,), "directed" in variants, bands)
    views = (view,) * (2 if case.stage.name.startswith("multi-") else 1)
    is_reused = "reuse" in variants
    items = [
        create_cohort_item(),
        Item("candidate", encode_candidate(Candidate(views, case.spec))),
        Item("table", ClassifyRequest.Table(lasting=not is_reused, outer=is_reused), table),
        *create_work_items(case, ClassifyRequest, candidates=[0], retain_tables=is_reused),
        Item("selection", encode_view(view)),
        Item("importances", 0),
    ]
    return pack_separately(ClassifyRequest, items)


def build_estimate_call(case):
    sizes = dict.fromkeys(["people", "train", "regions", "frames", "windows", "features"], 60)
    layout = {"directed": "directed" in case.variants, "bands": 2 * ("bands" in case.variants)}
    return [EstimateRequest(stage=encode_stage(case.spec), **sizes, **layout)]


def list_stages(*roles):
    return [info for info in STAGES.values() if info.role in roles]


CALLS = {
    "ConnectivityService/Connect": (build_connect_call, list_stages(Role.CONNECTIVITY)),
    "FeaturesService/Extract": (build_extract_call, list_stages(Role.FEATURES)),
    "FeaturesService/Describe": (build_describe_call, list_stages(Role.FEATURES)),
    "ClassificationService/Classify": (build_classify_call, list_stages(Role.CLASSIFIER)),
    "CatalogueService/Estimate": (build_estimate_call, list_stages(*Role)),
    "CatalogueService/ListStages": (lambda case: [ListStagesRequest()], list_stages(*Role)),
    "CatalogueService/ListGpus": (lambda case: [ListGpusRequest()], list_stages(*Role)),
}
STEPS = [*list_stages(Role.STEP), STAGES["uffm"]]
VALID_STAGES = {"Connect": "pearson", "Classify": "ridge"}
VARIANTS = [
    *("bands", "directed", "censored", "constant region", "change"),
    *("permutations", "inner fold", "reuse"),
]


@cache
def build_valid_call(method):
    stage = STAGES[VALID_STAGES.get(method.partition("/")[2], "edges")]
    return [message.SerializeToString() for message in CALLS[method][0](Case(stage))]


@pytest.fixture(scope="module")
def get_status():
    with run_server() as address, Endpoint(address).open_channel() as channel:

        def send_call(method, messages, metadata=()):
            data = [m if isinstance(m, bytes) else m.SerializeToString() for m in messages]
            rpc = channel.stream_stream(f"/fcbench_protos.v1.{method}")
            call = rpc(iter(data), timeout=60, metadata=metadata)
            try:
                list(call)
            except grpc.RpcError:
                return call.code(), call.details()
            return Code.OK, ""

        yield send_call


def iterate_fields(message):
    """Yield every field that is set, at any depth, with its message."""
    for descriptor, value in message.ListFields():
        yield message, descriptor
        if descriptor.message_type and not descriptor.is_repeated:
            yield from iterate_fields(value)
        elif descriptor.message_type:
            for inner in value.values() if hasattr(value, "values") else value:
                yield from iterate_fields(inner)


def draw_element(data, elements):
    """Draw by index, which Hypothesis need not hash or print."""
    return elements[data.draw(st.integers(0, len(elements) - 1))]


def corrupt_field(data, messages):
    if not (fields := list(iterate_fields(draw_element(data, messages)))):
        return
    message, descriptor = draw_element(data, fields)
    name, number = descriptor.name, draw_element(data, NUMBERS)
    value = getattr(message, name)
    if isinstance(value, bytes) and len(value) % 8 == 0:
        filled = np.full(len(value) // 8, number, dtype=np.float64).tobytes()
        choices = [value[:-8], value * 2, filled, filled[:8] + value[8:]]
        setattr(message, name, draw_element(data, choices))
    elif isinstance(value, bytes):
        filled = bytes([data.draw(st.integers(0, 2))] * len(value))
        setattr(message, name, draw_element(data, [filled, b"\1".ljust(len(value), b"\0")]))
    else:
        try:
            if descriptor.is_repeated:
                value[data.draw(st.integers(0, len(value) - 1))] = number
            else:
                setattr(message, name, "?" if isinstance(value, str) else number)
        except AttributeError, OverflowError, TypeError, ValueError:  # Wrong type or range.
            message.ClearField(name)


def corrupt_order(data, messages):
    moved = messages.pop(data.draw(st.integers(0, len(messages) - 1)))
    for _ in range(data.draw(st.integers(0 if messages else 1, 2))):
        messages.insert(data.draw(st.integers(0, len(messages))), moved)


def corrupt_bytes(data, messages):
    index = data.draw(st.integers(0, len(messages) - 1))
    content, junk = messages[index].SerializeToString(), data.draw(st.binary(max_size=8))
    start = data.draw(st.integers(0, len(content)))
    messages[index] = content[:start] + junk + content[start + len(junk) :]


def draw_extreme_values(data, info):
    if not (info.parameters and data.draw(st.booleans())):
        return {}
    parameter = draw_element(data, info.parameters)
    return {parameter.name: draw_element(data, parameter.choices or EXTREME_VALUES)}


def draw_case(data, stages):
    stage = draw_element(data, stages)
    target_kind = draw_element(data, sorted(stage.targets))
    step = draw_element(data, [info for info in STEPS if target_kind in info.targets])
    variants = data.draw(st.frozensets(st.sampled_from(VARIANTS), max_size=3))
    values, step_values = (draw_extreme_values(data, info) for info in (stage, step))
    return Case(stage, values, step, step_values, target_kind, variants)


def test_fuzzer_covers_every_call_of_contract():
    files = (catalogue_pb2, classification_pb2, connectivity_pb2, features_pb2)
    services = [service for file in files for service in file.DESCRIPTOR.services_by_name.values()]
    assert {f"{s.name}/{method.name}" for s in services for method in s.methods} == CALLS.keys()


# Shrinking would repeat a call that never ends, and leave a busy thread behind each time.
@pytest.mark.timeout(300 + EXAMPLES)
@pytest.mark.parametrize("method", CALLS)
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(data=st.data())
def test_corrupted_call_gets_error_status_and_server_survives(get_status, method, data):
    build_call, stages = CALLS[method]
    case = draw_case(data, stages)
    messages = build_call(case)
    for corrupt in data.draw(st.lists(st.sampled_from([corrupt_field, corrupt_order]), max_size=2)):
        corrupt(data, messages)
    if draw_element(data, [False] * 4 + [True]):
        corrupt_bytes(data, messages)
    metadata = [draw_element(data, METADATA)] if draw_element(data, [False] * 7 + [True]) else []
    code, details = get_status(method, messages, metadata)
    description = f"{details}: {case.spec}, {case.step_spec}, {case.target_kind}, {case.variants}"
    assert code is Code.OK or (code in REJECTION_CODES and details), description
    assert get_status(method, build_valid_call(method)) == (Code.OK, "")


@pytest.mark.parametrize("value", [2**31, "999999s"])
def test_huge_parameter_is_rejected_or_computed(get_status, value):
    """A parameter that sets an amount of work or memory needs an upper bound."""
    types = {ValueType.DURATION} | ({ValueType.INTEGER} if isinstance(value, int) else set())
    methods = {
        Role.CONNECTIVITY: "ConnectivityService/Connect",
        Role.CLASSIFIER: "ClassificationService/Classify",
    }
    for info in STAGES.values():
        method = methods.get(info.role, "FeaturesService/Extract")
        for name in (p.name for p in info.parameters if p.type in types and p.at_most is None):
            case = Case(info, {name: value}, target_kind=min(info.targets))
            if info in STEPS:
                case = replace(
                    case, stage=STAGES["edges"], values={}, step=info, step_values=case.values
                )
            code, details = get_status(method, CALLS[method][0](case))
            assert code in (Code.OK, Code.INVALID_ARGUMENT), (info.name, name, details)


def test_subjects_with_different_layouts_are_rejected(get_status):
    messages = build_extract_call(Case(STAGES["edges"]))
    [messages[3]] = pack_items(ExtractRequest, [encode_person(Person.of(np.eye(3), Kind.MATRIX))])
    code, details = get_status("FeaturesService/Extract", messages)
    assert code is Code.INVALID_ARGUMENT
    assert "region_count=5" in details
    assert "region_count=3" in details


@pytest.mark.parametrize("method", CALLS)
@settings(max_examples=10)
@given(junk=st.binary(max_size=30))
def test_unparsable_request_is_invalid_argument(get_status, method, junk):
    code, details = get_status(method, [*build_valid_call(method)[:-1], junk + b"\xff" * 11])
    assert code is Code.INVALID_ARGUMENT
    assert details.startswith("expected")


def test_integer_beyond_64_bits_is_rejected(get_status):
    case = Case(STAGES["sliding-window"], values={"step": 1e300})
    code, details = get_status("ConnectivityService/Connect", build_connect_call(case))
    assert code is Code.INVALID_ARGUMENT
    assert "step must be" in details


def test_rejections_name_expected_and_actual_values(get_status):
    method = "ConnectivityService/Connect"
    estimator, person = build_connect_call(Case(STAGES["pearson"]))
    assert get_status(method, [person]) == (Code.INVALID_ARGUMENT, "expected estimator; got person")
    person.items[0].array.shape[:] = [2**40, 4]
    assert get_status(method, [estimator, person]) == (
        Code.RESOURCE_EXHAUSTED,
        f"expected an array of at most 16 GiB; got shape ({2**40}, 4)",
    )
    estimator.items[0].estimator.version = "0"
    assert get_status(method, [estimator])[0] is Code.FAILED_PRECONDITION


def test_request_for_huge_result_is_rejected(get_status):
    windows = StageSpec.from_values("sliding-window", {"window": 3, "step": 1})
    items = [
        Item("estimator", encode_stage(windows)),
        encode_person(Person.of(np.zeros((1200, 2000)))),
    ]
    assert (
        get_status("ConnectivityService/Connect", pack_items(ConnectRequest, items))[0]
        is Code.RESOURCE_EXHAUSTED
    )
