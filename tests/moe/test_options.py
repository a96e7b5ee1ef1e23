"""What serving engines bring: interleaving, clamps, padding, other dtypes and batch invariance."""

import random

import pytest
import torch

from codegen.families.moe.inputs import route
from tests.moe.support import assert_accurate, name, routed, run, spec_text, variant, with_ids

pytestmark = pytest.mark.usefixtures("machine")

# Between them: both layouts interleaved, each dtype in and out, and K that ends after one, two or
# three blocks of a K step, with and without padding behind it.
KINDS = [
    dict(layout="shuffled", a_dtype="bf16", activation="swiglu_clamped", bias=True)
    | dict(gate_mode="interleave", x_dtype="fp16", out_dtype="fp16", batch_invariant=True)
    | dict(hidden=512, hidden_pad=160, intermediate=512, intermediate_pad=232),
    dict(layout="plain", gate_mode="interleave", x_dtype="mxfp4", clamp=True)
    | dict(hidden=320, hidden_pad=32, intermediate=96),
    dict(layout="shuffled", x_dtype="fp16", out_dtype="fp16", batch_invariant=True, clamp=True)
    | dict(hidden=576, intermediate=160),
]


def random_spec(seed):
    draw = random.Random(seed)
    rounding = {"scale_rule": draw.choice(["even", "rceil"]), "ties": draw.choice(["even", "away"])}
    return variant(experts=draw.randint(9, 20), top_k=draw.randint(3, 5), **rounding, **KINDS[seed])


SPECS = PADDED, FROM_FP4, INVARIANT = [random_spec(seed) for seed in range(len(KINDS))]
TIERS = (7, 45, 131, 515)  # Tokens.


@pytest.fixture(scope="module")
def package(generate_package, machine):
    return generate_package(spec_text(*SPECS))


def rows_of(inputs, rows):
    keys = {"x", "x_scale", "topk_ids", "topk_weights"} & inputs.keys()
    return inputs | {key: inputs[key][rows] for key in keys}


@pytest.mark.parametrize("spec", SPECS, ids=name)
def test_random_calls_in_every_tier(package, machine, spec):
    """All padding holds NaN: in x, in the scales and in the biases."""
    draw = random.Random(spec.name)
    for index, tokens in enumerate(TIERS, SPECS.index(spec)):
        inputs = routed(spec, tokens, seed=tokens)
        if index % 2:
            ids = inputs["topk_ids"] = inputs["topk_ids"].long()
            ids[0, 0], ids[1, 1], ids[2, 2] = 2**32 + 1, -1, -(2**32)  # None names an expert.
        if index % 3 < 2:
            real = draw.randint(tokens // 2, tokens - 1)
            inputs["num_local_tokens"] = torch.tensor([real], dtype=torch.int32)
            inputs["topk_weights"][real:] = torch.nan
            inputs["x"][real:].view(torch.uint8).fill_(0xFF)
        if spec.clamp:
            inputs["swiglu_limit"] = draw.uniform(0.5, 2)
        out, launches = assert_accurate(package, inputs)
        assert out.dtype == (torch.float16 if spec.out_dtype == "fp16" else torch.bfloat16)
        assert len(launches) <= 3 + ("combine" in launches[-1].symbol)
        assert machine.gpu or not any(launch.kernel.spills for launch in launches)


@pytest.mark.parametrize("spec", [PADDED, INVARIANT], ids=name)
def test_a_tokens_bits_do_not_depend_on_its_batch(package, spec):
    """Two experts nearly cancel, so that the order of a sum shows in the output."""
    ids = route(spec, TIERS[-1])[0]
    ids[:, 0], ids[:, 1] = 0, spec.experts - 1
    inputs = with_ids(spec, ids)
    for key in {"w1", "w2", "w1_scale", "w2_scale", "bias1", "bias2"} & inputs.keys():
        experts = inputs[key].view(spec.experts, -1)
        experts[-1] = experts[0]
    inputs["topk_weights"][:, 0], inputs["topk_weights"][:, 1] = 4096, -4096
    whole = run(package, inputs)[0]
    assert whole.isfinite().all() and whole.any(dim=1).all()
    for tokens in (1, *TIERS[:-1]):
        rows = torch.randperm(len(ids), generator=torch.Generator().manual_seed(tokens))[:tokens]
        assert torch.equal(run(package, rows_of(inputs, rows))[0], whole[rows]), tokens


@pytest.mark.parametrize(("count", "real"), [(-3, 0), (0, 0), (2**30, 4)])
def test_num_local_tokens_out_of_range(package, count, real):
    inputs = routed(INVARIANT, 4) | {"num_local_tokens": torch.tensor([count], dtype=torch.int32)}
    assert assert_accurate(package, inputs)[0].any(dim=1).sum() == real


def test_a_spec_with_a_clamp_or_invariance_serves_calls_without(package):
    inputs = routed(INVARIANT, 3) | {"swiglu_limit": 0.0, "batch_invariant": False}
    assert_accurate(package, inputs)
