"""What mxfp4_moe reads, launches and allocates."""

import math
from types import SimpleNamespace

import pytest

import generated
from codegen.families.moe.benchmark import compulsory_bytes
from codegen.simulator import simulate
from codegen.targets import SM_90
from generated._runtime.recording import Rehearsal
from generated.moe.interface import GateUpArguments, SplitDownArguments
from tests.moe.support import assert_accurate, routed, run, spec_text, variant, with_ids

LAYER = variant(experts=33, top_k=5, hidden=2048, intermediate=256)
VAST = variant(experts=2048, top_k=3, hidden=2048, intermediate=1088)


@pytest.fixture(scope="module")
def layers(generate_package):
    return generate_package(spec_text(LAYER, VAST, huge_down_depth=2))  # This keeps it windowed.


@pytest.mark.parametrize(("tokens", "count"), [(1, 2), (16, 2), (128, 3)])
def test_traffic_is_near_the_compulsory_bytes(layers, tokens, count):
    inputs = routed(LAYER, tokens)
    _, launches = assert_accurate(layers, inputs)
    assert len(launches) == count
    traffic = sum(launch.bytes_past_l2 for launch in launches)
    assert traffic <= 1.15 * compulsory_bytes(LAYER, inputs["topk_ids"])


@pytest.mark.parametrize(
    ("tokens", "entries"),
    [
        (32, ["gate_up_small", "down_small"]),
        (33, ["prepare_plain", "gate_up_medium", "down_medium"]),
        (513, ["prepare", "gate_up_large", "down_huge", "combine_huge"]),
    ],
)
def test_deepseeks_launches_on_sm_90(tokens, entries):
    spec, rehearsal = variant(experts=257, top_k=9, hidden=7168), Rehearsal()
    card = SimpleNamespace(target=SM_90.name, compute_units=SM_90.compute_units)
    with generated._runtime.use_backend(card):
        rehearsal.of(lambda: generated.mxfp4_moe(**with_ids(spec, [[-1] * 9] * tokens)))
    first, *others = launches = rehearsal.launches
    assert [launch.symbol.removeprefix(f"{spec.name}_") for launch in launches] == entries
    assert not first.starts_early and all(launch.starts_early for launch in others)


def test_the_shared_expert_is_no_straggler(layers):
    """It has every token, yet no workgroup has much more to read than an even share."""
    _, (_, *projections) = run(layers, routed(LAYER, 128), per_workgroup=True, checks=())
    for launch in projections:
        busy = [size for size in launch.workgroup_bytes_read if size > 2**16]
        assert max(busy) <= 1.25 * sum(busy) / len(busy)


def test_only_chosen_experts_are_read_even_past_4_gib(layers):
    inputs = with_ids(VAST, [[2047, 1930, -1], [1930, 5000, -1]])
    assert inputs["w1"][:1930].nbytes > 2**32
    _, (_, gate_up, down) = assert_accurate(layers, inputs)
    assert (
        gate_up.bytes_read_by_argument[GateUpArguments._fields.index("w1")]
        == 2 * inputs["w1"][0].nbytes
    )
    assert (
        down.bytes_read_by_argument[SplitDownArguments._fields.index("w2")]
        == 2 * inputs["w2"][0].nbytes
    )


@pytest.mark.parametrize("tokens", [5, 40, 200])
def test_no_weight_is_read_if_no_token_is_routed_here(layers, tokens):
    inputs, launches = with_ids(VAST, [[-1] * 3] * tokens), []
    with simulate(layers) as session:
        simulated = session.run
        session.run = lambda launch: (launches.append(launch), simulated(launch))
        layers.mxfp4_moe(**inputs)
    weights = {inputs[name].data_ptr() for name in ("w1", "w2", "w1_scale", "w2_scale")}
    read = [
        record.bytes_read_by_argument.get(position, 0)
        for launch, record in zip(launches, session.launches, strict=True)
        for position, argument in enumerate(launch.args)
        if hasattr(argument, "data_ptr") and argument.data_ptr() in weights
    ]
    assert read == [0] * 4


@pytest.mark.parametrize(("tokens", "workgroups"), [(1, 64), (64, 256), (2048, 256)])
def test_a_narrow_layer_fills_the_chip_once_that_is_worth_a_merge(layers, tokens, workgroups):
    with simulate(layers) as session:
        launches = []
        session.run = launches.append
        layers.mxfp4_moe(**with_ids(VAST, [[-1] * 3] * tokens))
    assert math.prod(launches[-1].grid) == workgroups


def scratch_bytes(package, inputs):
    with simulate(package) as session:
        launches = []
        session.run = launches.append
        package.mxfp4_moe(**inputs)
    given = [value for value in inputs.values() if hasattr(value, "data_ptr")]
    given.append(launches[-1].args.out)
    tensors = {id(a): a for launch in launches for a in launch.args if hasattr(a, "data_ptr")}
    return sum(a.nbytes for a in tensors.values() if not any(a is other for other in given))


@pytest.mark.parametrize(("tokens", "splits"), [(16, 4), (4096, 0), (16384, 0)])
def test_scratch_follows_the_choices_and_not_the_experts(layers, tokens, splits):
    per_token = VAST.hidden * 0.54 + VAST.top_k * (VAST.intermediate * 0.54 + 48)
    per_token += splits * VAST.hidden * 4.01 * (1 + 16 / tokens)  # Their partials and counters.
    assert scratch_bytes(layers, with_ids(VAST, [[-1] * 3] * tokens)) <= tokens * per_token


@pytest.mark.parametrize("tokens", [4096, 16384])
def test_a_grouped_down_projection_adds_a_row_of_floats_for_each_choice(generate_package, tokens):
    used = scratch_bytes(generate_package(spec_text(VAST)), with_ids(VAST, [[-1] * 3] * tokens))
    others = VAST.hidden * 0.54 + VAST.top_k * (VAST.intermediate * 0.54 + 48)
    assert 0 < used / tokens - VAST.top_k * 4 * VAST.hidden <= others
