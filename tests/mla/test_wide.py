"""More than 16 rows: the wide main loop, gangs and half-precision partials."""

import pytest
import torch

import generated
from codegen.families.mla.inputs import make_inputs, with_options
from codegen.families.mla.plan import plan
from codegen.families.mla.reference import mla_decode_reference
from codegen.families.mla.spec import MlaHints
from codegen.harness.accuracy import relative_l2
from codegen.targets import GFX950
from tests.mla.support import FP8, assert_accurate, decode, int32, name, spec_text, variant
from tests.mla.test_options import punch_holes

pytestmark = pytest.mark.usefixtures("machine")

WIDE = variant(heads=40, max_q_len=4, page_size=3)
WIDE_BF16 = variant(heads=40, max_q_len=4, page_size=3, kv_dtype="bf16")
OTHERS = [
    variant(heads=17, q_dtype="fp8_e4m3", kv_lora_rank=128, rope_dim=0, page_table=True),
    variant(heads=128, sinks=True, split_q=True, strided_kv=True, page_size=16),
    variant(heads=16, max_q_len=2, kv_lora_rank=384, rope_dim=128, causal=False),
    variant(heads=9, max_q_len=3, kv_dtype="bf16", q_dtype="fp8_e4m3", sinks=True, uniform_q=True),
    variant(heads=64, kv_dtype="bf16", kv_lora_rank=256, strided_kv=True),
    variant(heads=48, q_dtype="fp16", kv_dtype="fp16"),
]


each_cache = pytest.mark.parametrize("spec", [WIDE, WIDE_BF16], ids=name)


@pytest.fixture
def few_workgroups(generate_package):
    return generate_package(spec_text(WIDE, WIDE_BF16, workgroups=7))


@pytest.mark.parametrize(
    "spec, hints, wide",
    [
        (variant(heads=17), {}, True),
        (variant(heads=64, sinks=True, out_dtype="fp16"), {}, True),
        (WIDE_BF16, {}, True),
        (variant(heads=64, q_dtype="fp16", kv_dtype="fp16"), {}, True),
        (FP8, {}, False),
        (variant(heads=64, q_dtype="fp16"), {}, False),
        (variant(heads=64, kv_dtype="mxfp4"), {}, False),
        (variant(heads=64, rope_dim=32), {}, False),
        (variant(heads=64), {"waves": 4}, False),
    ],
    ids=name,
)
def test_only_what_the_wide_main_loop_can_do_goes_to_it(spec, hints, wide):
    assert ("wide" in plan(spec, MlaHints(**hints), GFX950).tiling.extras) == wide


@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
@each_cache
def test_ragged_lengths_and_drafts(few_workgroups, spec, paged):
    """A gang has two members here, of which one may have two sweeps over a request, or none."""
    inputs = make_inputs(spec, [1, 0, 33, 65, 700, 200, 9], [1, 2, 4, 0, 4, 1, 3], paged=paged)
    assert_accurate(few_workgroups, punch_holes(inputs, 0.2) if paged else inputs)


@pytest.mark.parametrize("deviation", [0.01, 300, 1e7, 1e12])
@each_cache
def test_flat_peaked_and_huge_scores(few_workgroups, spec, deviation):
    assert_accurate(few_workgroups, make_inputs(spec, [600], score_deviation=deviation))


@pytest.mark.parametrize("sign", [1, -1, 0])
@each_cache
def test_scores_that_climb_fall_or_are_equal(few_workgroups, spec, sign):
    inputs = make_inputs(spec, [1200])
    inputs["kv"].view(-1, 576)[:1200, 575] = torch.linspace(1, 448, 1200).to(inputs["kv"].dtype)
    inputs["q"][..., 575] = 2000 if spec == WIDE else 20
    assert_accurate(few_workgroups, inputs | {"sm_scale": sign / 24})


def test_a_lone_token_comes_out_exactly(few_workgroups):
    inputs = make_inputs(WIDE, [1]) | {"kv_scale": torch.tensor([0.25])}
    out, *_ = decode(few_workgroups, inputs)
    assert torch.equal(out[0], (inputs["kv"][0, 0, :, :512].bfloat16() / 4).expand(40, 512))


@pytest.mark.parametrize("kv_scale", [2.0**-60, 2.0**60])
def test_half_precision_partials_cost_no_accuracy_at_any_scale(few_workgroups, kv_scale):
    inputs = make_inputs(WIDE, [450])
    inputs["sm_scale"] *= float(inputs["kv_scale"]) / kv_scale
    inputs["kv_scale"] = torch.tensor([kv_scale])
    inputs["kv"].view(-1, 576)[:450, 0] = 448
    out, *_ = assert_accurate(few_workgroups, inputs)
    assert relative_l2(out[..., 1:], mla_decode_reference(**inputs)[0][..., 1:]) < 1.85e-3


@each_cache
def test_nan_poisons_only_its_row_or_request(few_workgroups, spec):
    inputs = make_inputs(spec, [40, 200, 90], paged=True)
    inputs["q"][:2, 3, 100] = torch.nan
    inputs["kv_indices"][inputs["kv_indptr"][2] + 20] = 10**6
    out, lse, _ = decode(few_workgroups, inputs)
    poisoned = (torch.arange(40) == 3) | (int32(0, 0, 1) > 0)[:, None]
    assert torch.equal(out.isnan().any(-1), poisoned) and torch.equal(lse.isnan(), poisoned)


@each_cache
def test_a_request_keeps_its_bits_in_an_invariant_batch(few_workgroups, spec):
    inputs = make_inputs(spec, [300, 70, 500], [2, 4, 1], paged=True) | {"batch_invariant": True}
    together, *_ = assert_accurate(few_workgroups, inputs)
    alone, *_ = decode(few_workgroups, inputs | {"qo_indptr": int32(0, 2), "q": inputs["q"][:2]})
    assert torch.equal(alone, together[:2])


@pytest.mark.parametrize("lengths", [[130] * 69 + [70], [130] * 69 + [1500], [1100, 70, 300]])
def test_where_workgroups_abound_none_takes_two_requests(machine, lengths):
    """Beyond 64 requests that takes similar lengths."""
    inputs = make_inputs(variant(heads=32), lengths, paged=True)
    if machine.target != "gfx950" or max(lengths) == 1500:
        assert_accurate(generated, inputs)
        return
    *_, (record,) = assert_accurate(generated, inputs, per_workgroup=True)
    assert sum(size > 32 * 1152 for size in record.workgroup_bytes_read) == sum(
        -(-length // 64) for length in lengths
    )


@pytest.mark.slow
@pytest.mark.parametrize("spec", OTHERS, ids=name)
def test_options_and_other_channels(machine, generate_package, spec):
    package = generate_package(spec_text(spec, workgroups=6))
    inputs = make_inputs(spec, [70, 0, 520, 129], [spec.max_q_len] * 4, paged=True)
    *_, launches = assert_accurate(package, with_options(spec, punch_holes(inputs, 0.1)))
    if machine.target == "gfx950":
        assert launches[0].kernel.scratch_bytes == 0
