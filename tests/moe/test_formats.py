"""MXFP8 activations, FP8 with block scales, and the grouped down projection that wide h takes."""

import random

import pytest
import torch

from codegen.errors import SpecError
from codegen.families.moe.inputs import route
from codegen.families.moe.reference import moe_reference
from codegen.harness import fp8
from codegen.harness.accuracy import relative_l2
from tests.machines import running
from tests.moe.support import assert_accurate, name, routed, run, spec_text, variant, with_ids

pytestmark = pytest.mark.usefixtures("machine")

MXFP8 = dict(a_dtype="mxfp8", scale_rule="rceil", ties="even")
FP8 = dict(a_dtype="fp8_e4m3", w_dtype="fp8_e4m3", scale_rule="reciprocal", ties="even")
# K ends one block into a step, in either projection. Only its last tier is grouped on gfx950.
PADDED = variant(
    **MXFP8 | dict(experts=128, top_k=3, gate_mode="interleave", bias=True, clamp=True),
    **dict(hidden=576, hidden_pad=32, intermediate=512, intermediate_pad=104),
)
WIDE = variant(**FP8, experts=65, top_k=3, hidden=256, intermediate=768)
OTHERS = [
    variant(**MXFP8, experts=9, top_k=3, intermediate=384, layout="plain", x_dtype="mxfp8"),
    variant(**FP8, experts=9, top_k=3, x_dtype="fp8_e4m3", activation="swiglu_clamped", bias=True),
    variant(experts=70, top_k=2, intermediate=480, a_dtype="bf16", bias=True),
]
INVARIANT = variant(
    **FP8 | dict(experts=9, top_k=3, hidden=1024, intermediate=128, layout="plain"),
    **dict(x_dtype="fp16", out_dtype="fp16", batch_invariant=True),
)
TIERS = (7, 45, 131, 515)  # Tokens.


def slow(spec):
    return pytest.param(spec, marks=pytest.mark.slow)


@pytest.mark.parametrize("spec", [PADDED, WIDE, *map(slow, OTHERS)], ids=name)
def test_awkward_calls_in_every_tier(generate_package, machine, spec):
    """One expert has every token, a few others share the rest, and ids repeat or name nothing."""
    package, draw = generate_package(spec_text(spec)), random.Random(spec.name)
    for index, tokens in enumerate(TIERS):
        held = torch.tensor(sorted(draw.sample(range(2 * spec.experts), spec.experts)))
        mask = torch.zeros(2 * spec.experts, dtype=torch.int32).index_fill(0, held, 1)
        names = held.tolist() if index % 2 else range(spec.experts)
        pool = [*draw.sample(names, 4), -1, 2 * spec.experts, int(mask.argmin()) * (index % 2)]
        ids = [[pool[0], *draw.choices(pool, k=spec.top_k - 1)] for _ in range(tokens)]
        inputs = with_ids(spec, ids, expert_mask=mask if index % 2 else None, seed=tokens)
        if index > 1:
            inputs["topk_ids"] = inputs["topk_ids"].long()
        if index % 3 == 0:
            inputs["num_local_tokens"] = torch.tensor([tokens - 2], dtype=torch.int32)
            inputs["topk_weights"][-2:] = torch.nan
            inputs["x"][-2:].view(torch.uint8).fill_(0xFF)
        _, launches = assert_accurate(package, inputs)
        assert machine.gpu or not any(launch.kernel.spills for launch in launches)


@pytest.mark.parametrize("spec", [PADDED, WIDE], ids=name)
def test_a_nan_spoils_only_its_token_and_equal_inputs_give_equal_bits(generate_package, spec):
    package, inputs = generate_package(spec_text(spec)), with_ids(spec, [[0, 1, 2]] * 4)
    inputs["x"][1, 40], inputs["x"][2] = torch.nan, 0
    out = run(package, inputs)[0].cpu()
    assert out.isnan().any(dim=1).tolist() == [False, True, False, False]
    assert torch.equal(run(package, inputs, order=1)[0].cpu()[[0, 2, 3]], out[[0, 2, 3]])


def test_a_mask_that_cannot_be_right_spoils_a_grouped_sum(generate_package):
    inputs = with_ids(WIDE, [[0, 1, 2]]) | {"expert_mask": torch.ones(70, dtype=torch.int32)}
    assert run(generate_package(spec_text(WIDE)), inputs)[0].isnan().all()


def test_the_reference_rounds_x_and_h_in_groups_of_128():
    """Against the layer spelled out on true checkpoint-style weights."""
    random = torch.Generator().manual_seed(0)
    x = torch.randn(2, 256, generator=random).bfloat16()
    shapes = (1, 512, 256), (1, 256, 256)
    first, second = (fp8.quantize_blocks(torch.randn(s, generator=random) / 16) for s in shapes)

    def product(values, weights):
        return fp8.dequantize(*fp8.quantize(values, 128)) @ fp8.dequantize_blocks(*weights)[0].T

    gate, up = product(x, first).chunk(2, dim=1)
    expected = product((torch.nn.functional.silu(gate) * up).bfloat16(), second)
    routing = torch.ones(2, 1), torch.zeros(2, 1, dtype=torch.int32)
    actual = moe_reference(x, first[0], second[0], first[1], second[1], *routing, layout="plain")
    assert relative_l2(actual, expected) < 1e-12


@pytest.mark.slow
def test_a_tokens_bits_do_not_depend_on_its_batch(generate_package):
    package = generate_package(spec_text(INVARIANT))
    inputs = with_ids(INVARIANT, route(INVARIANT, TIERS[-1])[0])
    whole = assert_accurate(package, inputs)[0]
    for tokens in (1, *TIERS[1:-1]):
        last = {key: inputs[key][-tokens:] for key in ("x", "topk_ids", "topk_weights")}
        assert torch.equal(run(package, inputs | last)[0], whole[-tokens:]), tokens


def fnuz(tensor):
    return tensor.view(torch.float8_e4m3fnuz)


@pytest.mark.parametrize(
    ("spec", "key", "change", "error", "message"),
    [
        (WIDE, "w1", fnuz, TypeError, "w1 .*fnuz"),
        (WIDE, "w2", fnuz, TypeError, "w2 .*fnuz"),
        (WIDE, "w1", lambda w: w[:, :128].contiguous(), ValueError, "intermediate size of 128"),
        (WIDE, "w1_scale", lambda s: s.flatten(0, 1), ValueError, r"w1_scale .* \[65, 12, 2\]"),
        (WIDE, "w2_scale", lambda s: s.mT.contiguous(), ValueError, r"w2_scale .* \[65, 2, 6\]"),
        (WIDE, "w2_scale", lambda s: s.byte(), TypeError, "w2_scale has dtype"),
        (WIDE, "x", lambda x: x.to(fp8.FP8), TypeError, "x_scale must be a tensor"),
        (OTHERS[1], "x", fnuz, TypeError, "x .*fnuz"),
        (OTHERS[1], "x_scale", lambda s: s.repeat(1, 4), ValueError, r"x_scale .* \[3, 2\]"),
        (OTHERS[0], "x_scale", lambda s: s.float(), TypeError, "x_scale has dtype"),
        (OTHERS[0], "a_dtype", lambda _: "mxfp4", ValueError, "'mxfp8' with x_dtype = mxfp8"),
        (PADDED, "scale_rule", lambda _: "floor", ValueError, "'rceil' with a_dtype = mxfp8"),
    ],
    ids=name,
)
def test_bad_arguments_are_named(generate_package, spec, key, change, error, message):
    package, inputs = generate_package(spec_text(WIDE)), with_ids(spec, [[-1] * 3] * 3)
    with running(package), pytest.raises(error, match=message):
        getattr(package, spec.function)(**inputs | {key: change(inputs[key])})


@pytest.mark.parametrize("spec", [PADDED, OTHERS[1]], ids=name)
def test_an_uncovered_call_prints_a_spec_that_covers_it(generate_package, spec):
    inputs = routed(spec, 0)
    with pytest.raises(ValueError, match="no moe spec covers this call") as refusal:
        run(generate_package(spec_text(WIDE)), inputs)
    out, _ = run(generate_package(str(refusal.value).split("\n\n", 1)[1]), inputs)
    assert out.shape == (0, spec.hidden)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (FP8 | {"intermediate": 192}, "intermediate to be a multiple of 128"),
        (FP8 | {"hidden_pad": 32}, "needs hidden_pad = 0"),
        (FP8 | {"gate_mode": "interleave"}, 'needs gate_mode = "separated"'),
        ({"w_dtype": "fp8_e4m3"}, 'needs a_dtype = "fp8_e4m3"'),
        ({"a_dtype": "mxfp8"}, 'needs scale_rule = "rceil"'),
    ],
)
def test_impossible_specs_are_refused(generate_package, keys, message):
    with pytest.raises(SpecError, match=message):
        generate_package(spec_text(variant(**keys)))
