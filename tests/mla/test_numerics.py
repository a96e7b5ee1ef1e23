"""MLA decode against float64 and against aiter's vectors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import generated
from codegen.families.mla.inputs import make_inputs
from codegen.families.mla.reference import mla_decode_reference
from codegen.harness.accuracy import relative_l2
from tests.mla.support import (
    FORMATS,
    FP8,
    UNUSUAL,
    assert_accurate,
    decode,
    name,
    spec_text,
    variant,
)

pytestmark = pytest.mark.usefixtures("machine")

each_format = pytest.mark.parametrize("spec", FORMATS, ids=name)
each_layout = pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])


@each_format
@each_layout
def test_ragged_lengths(spec, paged):
    lengths = [1, 0, 15, 17, 63, 64, 65, 0, 200, 1100]
    assert_accurate(generated, make_inputs(spec, lengths, paged=paged))


@pytest.mark.slow
@each_format
@each_layout
def test_long_shares_turn_the_ring(generate_package, spec, paged):
    package = generate_package(spec_text(*FORMATS, workgroups=3))
    assert_accurate(package, make_inputs(spec, [1500, 70, 0, 129, 900], paged=paged))


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype, waves", [("fp8_e4m3", 12), ("mxfp4", 8), ("mxfp4", 4)])
def test_other_numbers_of_waves(generate_package, kv_dtype, waves):
    spec = variant(q_dtype="fp8_e4m3", kv_dtype=kv_dtype)
    package = generate_package(spec_text(spec, waves=waves, workgroups=3))
    assert_accurate(package, make_inputs(spec, [900, 70, 0, 129], paged=True))


@each_format
@pytest.mark.parametrize("deviation", [0.01, 10, 300, 1e12])
def test_flat_peaked_and_huge_scores(spec, deviation):
    assert_accurate(generated, make_inputs(spec, [5, 700], score_deviation=deviation))


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_that_climb_or_fall_steeply(generate_package, sign):
    inputs = make_inputs(FP8, [2000])
    inputs["kv"][:2000, 0, 0, 575] = torch.linspace(1, 448, 2000).to(torch.float8_e4m3fn)
    inputs["q"][..., 575] = sign * 2000
    assert_accurate(generate_package(spec_text(*FORMATS, workgroups=3)), inputs)


def test_a_long_faint_tail_beside_one_peak_keeps_its_weight(generate_package):
    """Each tail token has 2^-19 of the peak's weight, too little for FP8 at the peak's scale."""
    inputs = make_inputs(FP8, [20000])
    inputs["kv"][:] = 0
    inputs["kv"][0, 0, 0, 575] = 1
    inputs["kv"][1:, 0, 0, :512] = 64
    inputs["q"][:] = 0
    inputs["q"][..., 575] = 19 * 0.6931 / inputs["sm_scale"] / float(inputs["kv_scale"])
    assert_accurate(generate_package(spec_text(*FORMATS, workgroups=3)), inputs)


def test_mxfp4_scales_of_any_size_and_row_stride():
    inputs = make_inputs(variant(kv_dtype="mxfp4"), [150, 3], paged=True)
    scales = inputs["kv_scale"]
    owned = scales != 0xFF
    shifts = torch.linspace(-30, 30, 18).round()
    scales.copy_(torch.where(owned, scales + shifts, scales))
    inputs["q"] *= 2.0**-28
    expected, _ = mla_decode_reference(**inputs)
    unshift = (2.0 ** -shifts[:16]).repeat_interleave(32)  # So that the small blocks count too.
    for stride in (19, 24):
        padded = torch.full((len(scales) + 5, stride), 0xFF, dtype=torch.uint8)
        padded[: len(scales), :18] = scales
        for view in (padded, padded[:, :18], padded.view(torch.float8_e8m0fnu)):
            out, *_ = assert_accurate(generated, inputs | {"kv_scale": view})
            assert relative_l2(out * unshift, expected * unshift) <= 1e-2


@pytest.mark.parametrize("shift", [-90, 100])
def test_mxfp4_scales_near_the_ends_of_their_range(shift):
    inputs = make_inputs(variant(kv_dtype="mxfp4"), [150, 3])
    scales = inputs["kv_scale"]
    scales.copy_(torch.where(scales == 0xFF, scales, scales.int() + shift))
    inputs["q"] *= 2.0**-shift
    assert_accurate(generated, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("spec", UNUSUAL, ids=name)
@settings(max_examples=6)
@given(data=st.data())
def test_any_batch(generate_package, spec, data):
    request = st.tuples(st.integers(0, 330), st.integers(0, spec.max_q_len))
    kv_lens, q_lens = zip(*data.draw(st.lists(request, min_size=2, max_size=5)), strict=True)
    paged, seed = data.draw(st.booleans()), data.draw(st.integers(0, 99))
    inputs = make_inputs(spec, kv_lens, q_lens, paged=paged, seed=seed)
    assert_accurate(generate_package(spec_text(*UNUSUAL, workgroups=5, least_tiles=1)), inputs)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 140), min_size=1, max_size=9), st.sampled_from([1, 8, 35]))
def test_large_batches_with_idle_requests(generate_package, lengths, repeats):
    q_lens = [int(length % 3 > 0) for length in lengths]
    inputs = make_inputs(FP8, lengths * repeats, q_lens * repeats, paged=True)
    assert_accurate(generate_package(spec_text(*FORMATS, workgroups=3)), inputs)


def test_the_bits_do_not_depend_on_the_order_of_workgroups():
    """These split into from 2 to over 128 partials, which is more than a wave merges at a time."""
    inputs = make_inputs(FP8, [100, 300, 700, 1100, 2100, 10000], paged=True)
    first, *others = (assert_accurate(generated, inputs, order=seed) for seed in (1, 2))
    for other in others:
        assert torch.equal(first[0], other[0]) and torch.equal(first[1], other[1])


def test_workgroups_that_cannot_all_run_at_once_do_not_wait_for_ever(generate_package):
    """The first request has more partials than a GPU holds workgroups of this size."""
    package = generate_package(spec_text(FP8, workgroups=1024, least_tiles=1))
    inputs = make_inputs(FP8, [64 * 300] + [1] * 4)
    first, second = (assert_accurate(package, inputs, order=seed) for seed in (None, 1))
    assert torch.equal(first[0], second[0]) and torch.equal(first[1], second[1])


@each_format
def test_nan_in_a_query_poisons_only_its_row(spec):
    inputs = make_inputs(spec, [40, 200])
    inputs["q"][:, 3, 100] = torch.nan
    out, lse, _ = decode(generated, inputs)
    poisoned = (torch.arange(16) == 3).expand(2, 16)
    assert torch.equal(out.isnan().all(-1), poisoned) and torch.equal(lse.isnan(), poisoned)
    assert out[~poisoned].isfinite().all()


@pytest.mark.parametrize("case", range(4))
def test_aiters_vectors(generate_package, golden, case):
    def typed(array):
        dtype = {"uint16": torch.bfloat16, "uint8": torch.float8_e4m3fn}.get(array.dtype.name)
        return torch.from_numpy(array).view(dtype) if dtype else torch.from_numpy(array)

    inputs = {key: typed(array) for key, array in golden(f"mla_{case}").items()}
    _, exact, exact_lse = (inputs.pop(key) for key in ("out", "out_exact", "lse"))
    inputs |= {"sm_scale": float(inputs["sm_scale"]), "max_q_len": [1, 4, 3, 1][case]}
    specs = [
        variant(q_dtype="fp8_e4m3"),
        variant(q_dtype="fp8_e4m3", page_size=16, max_q_len=4),
        variant(kv_dtype="bf16", max_q_len=4),
        variant(heads=32),
    ]
    out, lse, _ = decode(generate_package(spec_text(*specs)), inputs)
    assert relative_l2(out, exact) <= 1e-2
    torch.testing.assert_close(lse, exact_lse, rtol=1e-5, atol=1e-4)
