"""mxfp4_moe against aiter's vectors, float64, and inputs with exact answers."""

import random

import pytest
import torch
from torch.nn.functional import pad

from codegen.families.moe.reference import mxfp4_moe_reference
from codegen.families.moe.verification import L2_LIMIT, mismatches
from codegen.harness.accuracy import relative_l2
from tests.moe.support import (
    GPT_OSS,
    RCEIL,
    TASK,
    assert_accurate,
    name,
    routed,
    run,
    spec_text,
    variant,
    with_ids,
)

pytestmark = pytest.mark.usefixtures("machine")

WEIGHTS = ("w1", "w2", "w1_scale", "w2_scale")


def shuffled(package, inputs):
    shuffles = 2 * [package.shuffle_weight] + 2 * [package.shuffle_scales]
    weights = {key: shuffle(inputs[key]) for key, shuffle in zip(WEIGHTS, shuffles, strict=True)}
    parameters = {
        key: torch.nn.Parameter(w.data, requires_grad=False) for key, w in weights.items()
    }
    return inputs | parameters | {"layout": "shuffled"}


def padded_to_task(data):
    """Plain inputs from a file of vectors, widened with zero weights and unused slots."""
    experts, rows, _ = data["w1"].shape
    more_experts, more_columns = TASK.experts - experts, TASK.intermediate - rows // 2
    inputs = {"x": data["x"].view(torch.bfloat16), "layout": "plain"}
    for key in ("w1", "w1_scale"):
        halves = data[key].view(experts, 2, rows // 2, -1)
        inputs[key] = pad(halves, (0, 0, 0, more_columns, 0, 0, 0, more_experts)).flatten(1, 2)
    for key, per_byte in (("w2", 2), ("w2_scale", 32)):
        matrices = data[key].view(experts, TASK.hidden, -1)
        inputs[key] = pad(matrices, (0, more_columns // per_byte, 0, 0, 0, more_experts))
    for key in ("topk_ids", "topk_weights"):
        inputs[key] = pad(data[key], (0, TASK.top_k - data[key].shape[1]), value=-1)
    return inputs


@pytest.mark.parametrize("case", [0, 1])
@pytest.mark.parametrize(
    ("pipeline", "spec"),
    [("task", TASK), ("rceil", RCEIL), ("a16", variant(a_dtype="bf16"))],
    ids=name,
)
def test_it_reproduces_aiters_pipelines(package, golden, case, pipeline, spec):
    data = {key: torch.from_numpy(array) for key, array in golden(f"moe_{case}").items()}
    inputs = padded_to_task(data) | {k: getattr(spec, k) for k in ("scale_rule", "ties", "a_dtype")}
    if spec.layout == "shuffled":
        inputs = shuffled(package, inputs)
    expected = data[f"out_{pipeline}"].view(torch.bfloat16)
    for actual in (run(package, inputs)[0], mxfp4_moe_reference(**inputs)):
        assert relative_l2(actual, expected) <= L2_LIMIT
        assert mismatches(actual, expected) == 0


def random_spec(seed):
    """Successive seeds go through the layouts and dtypes in turn."""
    draw = random.Random(seed)
    return variant(
        experts=draw.randint(3, 12),
        top_k=draw.randint(1, 3),
        hidden=64 * draw.randint(1, 11),
        intermediate=64 * draw.randint(1, 7),
        layout=["plain", "shuffled"][seed % 2],
        a_dtype=["mxfp4", "mxfp4", "bf16"][seed % 3],
        scale_rule=draw.choice(["even", "floor", "rceil", "ceil", "half"]),
        ties=draw.choice(["even", "away"]),
        activation=draw.choice(["silu", "swiglu_clamped"]),
        bias=draw.random() < 0.5,
    )


RANDOM_SPECS = [random_spec(seed) for seed in range(4)]


@pytest.mark.slow
@pytest.mark.parametrize("spec", RANDOM_SPECS, ids=name)
def test_random_shapes_in_every_tier(generate_package, machine, spec):
    package = generate_package(spec_text(*RANDOM_SPECS))
    for tokens in (7, 45, 131, 515):
        _, launches = assert_accurate(package, routed(spec, tokens, seed=tokens))
        assert machine.gpu or not any(launch.kernel.spills for launch in launches)


@pytest.mark.parametrize("tokens", [3, 140])
def test_small_and_large_scales_side_by_side(package, tokens):
    """sm_90 widens weights in two ways, and changes over at a scale of 2."""
    inputs = routed(RCEIL, tokens)
    inputs["x"][:, :32] *= 2**-12
    inputs["w1_scale"][:, 0] += 12
    inputs["w2_scale"][::96] += 12
    assert_accurate(package, inputs)


def test_unusual_tilings(generate_package, machine):
    """In the medium tier, one wave goes through more M tiles than it has lanes."""
    spec = variant(experts=81, top_k=3, hidden=320, intermediate=64)
    hints = {"small_gate_up_waves": 1, "small_gate_up_depth": 1, "small_down_waves": 3}
    hints |= {"medium_down_waves": 1, "large_gate_up_rows": 96, "large_down_rows": 96}
    if machine.target == "sm_90":
        hints |= {"small_gate_up_waves": 4, "small_down_waves": 8, "medium_down_waves": 4}
    for tokens in (20, 100, 180):
        assert_accurate(generate_package(spec_text(spec, **hints)), routed(spec, tokens))


def uniform_inputs(spec, ids, weights):
    """x is ones, and expert e gives 2^e in every column. Uniform bytes suit either layout."""
    inputs = with_ids(spec, ids) | {"topk_weights": torch.tensor(weights)}
    inputs["x"].fill_(1)
    inputs["w1"].fill_(0x22), inputs["w2"].fill_(0x22), inputs["w1_scale"].fill_(127 - 3)
    inputs["w2_scale"].view(spec.experts, -1)[:] = 127 - 18 + torch.arange(spec.experts)[:, None]
    return inputs


@pytest.mark.parametrize("tokens", [1, 64])
def test_experts_are_summed_in_fp32(package, tokens):
    """They give 256, 1, 1 and -256, which in bf16 would lose both ones."""
    inputs = uniform_inputs(TASK, [[0, 1, 2, 3]] * tokens, [[256, 1 / 2, 1 / 4, -32]] * tokens)
    assert (run(package, inputs)[0] == 2).all()


def test_masked_experts_add_nothing_and_the_rest_are_renumbered(package):
    ids = [[3, 6, -1, -1], [1, 4, -1, -1], [6, 6, 6, 6]]
    inputs = uniform_inputs(TASK, ids, [[0.25] * 4] * 3)
    inputs["expert_mask"] = torch.tensor([1, 0, 1, 1, 1, 0, 0], dtype=torch.int32)
    assert run(package, inputs)[0].unique(dim=1).tolist() == [[1], [2], [0]]


@pytest.mark.parametrize(("bias2", "expected"), [(torch.ones(4, 256), -23), (None, -24)])
def test_biases_and_clamping(package, bias2, expected):
    inputs = uniform_inputs(GPT_OSS, [[2, -1, -1, -1]], [[1.0] * 4])
    inputs["w1"].zero_(), inputs["w2_scale"].fill_(127 - 8)
    inputs |= {
        "bias1": torch.tensor([4.0, -9.0]).repeat_interleave(256).repeat(4, 1),
        "bias2": bias2,
    }
    assert (run(package, inputs)[0] - expected).abs().max() <= 0.1


@pytest.mark.parametrize("spec", [TASK, GPT_OSS], ids=name)
def test_a_nan_spoils_its_own_token_and_no_other(package, spec):
    inputs = routed(spec, 5)
    inputs["x"][3, 100] = torch.nan
    spoiled = run(package, inputs)[0].isnan()
    assert spoiled[3].all() and spoiled.sum() == spec.hidden
