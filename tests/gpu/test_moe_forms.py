"""Each format of the MoE layer on a GPU, in every tier and with both forms of down."""

import pytest
import torch

from benchmarks.hopper.holder import Holder
from codegen.families.moe.inputs import layer, route, route_runs
from codegen.families.moe.plan import plan
from codegen.families.moe.reference import moe_reference
from codegen.families.moe.spec import FP8, MoeHints
from codegen.families.moe.verification import L2_LIMIT
from codegen.harness.accuracy import relative_l2
from codegen.harness.machine import on_device
from codegen.targets import TARGETS
from tests.moe.support import name, routed, spec_text, variant, with_ids

pytestmark = pytest.mark.gpu

MXFP8 = dict(a_dtype="mxfp8", scale_rule="rceil", ties="even")
BLOCKS = dict(w_dtype=FP8, a_dtype=FP8, scale_rule="reciprocal", ties="even")
BIASED = dict(activation="swiglu_clamped", bias=True)
PADDED = dict(hidden_pad=96, intermediate_pad=40, gate_mode="interleave")
# Between them: both layouts, last items that lack pairs, K that ends inside a step, K that is long
# enough to be split, windows, and x that arrives in each dtype.
SPECS = [
    variant(experts=70, top_k=3, hidden=6144, intermediate=64, a_dtype="bf16"),
    variant(experts=24, top_k=3, hidden=1088, intermediate=1056, a_dtype="bf16", **BIASED),
    variant(experts=25, top_k=3, hidden=1280, intermediate=640, **PADDED, **MXFP8, **BIASED),
    variant(experts=24, top_k=3, hidden=512, layout="plain", x_dtype="mxfp8", **MXFP8),
    variant(experts=25, top_k=3, hidden=1152, intermediate=1024, **BLOCKS),
    variant(experts=24, top_k=3, hidden=512, layout="plain", x_dtype=FP8, **BLOCKS, **BIASED),
    variant(experts=24, top_k=3, x_dtype="fp16", out_dtype="fp16", batch_invariant=True, **BLOCKS),
]
every_spec = pytest.mark.parametrize("spec", SPECS, ids=name)


@pytest.fixture
def call(gpu, generate_package, spec):
    package = generate_package(f'targets = ["{gpu.target}"]\n{spec_text(spec)}')

    def into_nan(inputs):
        dtype = torch.float16 if spec.out_dtype == "fp16" else torch.bfloat16
        out = torch.full((len(inputs["x"]), spec.hidden), torch.nan, dtype=dtype, device=gpu.device)
        return layer(package, spec)(**on_device(inputs, gpu.device), out=out).cpu()

    return into_nan


def assert_accurate(out, inputs):
    """A lone token may exceed the limit, if one large element of its h rounds the other way."""
    expected = moe_reference(**inputs)
    assert relative_l2(out, expected) <= L2_LIMIT / 3
    assert ((out - expected).norm(dim=1) <= 3 * L2_LIMIT * expected.norm(dim=1)).all()


@every_spec
def test_every_tier_is_accurate_and_repeats_its_bits(call, spec):
    for tokens in (1, 7, 32, 45, 131, 400, 1100):
        inputs = routed(spec, tokens, seed=tokens)
        out = call(inputs)
        assert_accurate(out, inputs)
        assert torch.equal(call(inputs), out), tokens


@every_spec
def test_runs_of_every_number_of_row_tiles(gpu, call, spec):
    rows = plan(spec, MoeHints(), TARGETS[gpu.target]).tiers[-1].gate_up.rows
    runs = [2 * rows + 1, rows + 1, rows, *range(rows - 11, 0, -8)][: spec.experts]
    inputs = with_ids(spec, route_runs(spec, 900, runs)[0])
    assert_accurate(call(inputs), inputs)


@every_spec
@pytest.mark.parametrize("tokens", [5, 600])
def test_ids_that_repeat_stray_or_are_masked(call, spec, tokens):
    mask = torch.ones(spec.experts + 5, dtype=torch.int32).index_fill(0, torch.arange(1, 10, 2), 0)
    ids = torch.randint(-1, len(mask) + 1, (tokens, 3), generator=torch.Generator().manual_seed(0))
    ids[0], ids[1], ids[2] = 0, -1, torch.tensor([2, 1, 2])
    inputs = with_ids(spec, ids, expert_mask=mask)
    inputs["num_local_tokens"] = torch.tensor([tokens - 1], dtype=torch.int32)
    inputs["topk_weights"][-1] = inputs["topk_weights"][1] = torch.nan
    assert_accurate(call(inputs), inputs)
    assert call(inputs | {"expert_mask": 2 * mask})[:, :64].isnan().all()


@pytest.mark.parametrize("spec", [s for s in SPECS if not s.takes_codes], ids=name)
@pytest.mark.parametrize("tokens", [5, 600])
def test_a_nan_spoils_only_its_own_token(call, spec, tokens):
    inputs = with_ids(spec, route(spec, tokens)[0])
    clean = call(inputs)
    inputs["x"][3, 70] = torch.nan
    out, others = call(inputs), torch.arange(tokens) != 3
    assert out[3, :64].isnan().all() and torch.equal(out[others], clean[others])


@pytest.mark.parametrize("spec", [s for s in SPECS if s.batch_invariant], ids=name)
def test_an_invariant_token_has_the_same_bits_in_every_tier(call, spec):
    inputs = routed(spec, 600)
    whole = call(inputs)
    for tokens in (1, 45, 131):
        fewer = {key: inputs[key][-tokens:].clone() for key in ("x", "topk_ids", "topk_weights")}
        assert torch.equal(call(inputs | fewer), whole[-tokens:]), tokens


@pytest.mark.parametrize("spec", SPECS[:1], ids=name)
@pytest.mark.parametrize("free", [3, 60])
def test_gate_up_does_not_need_all_its_workgroups_resident(gpu, generate_package, spec, free):
    """48 of them prepare x. With fewer SMs free, the first must do without the others."""
    if gpu.target != "sm_90":
        pytest.skip("the kernel that holds SMs is CUDA")
    function = layer(generate_package(f'targets = ["sm_90"]\n{spec_text(spec)}'), spec)
    inputs = on_device(routed(spec, 32), gpu.device)
    negated = inputs | {"x": -inputs["x"]}  # So that the last call's scratch is of no use.
    expected = [function(**inputs), function(**negated)]
    holder = Holder(gpu.device, TARGETS["sm_90"].compute_units - free)
    with holder:
        outputs = [function(**inputs), function(**negated)]
    assert not holder.timed_out and all(map(torch.equal, outputs, expected))
