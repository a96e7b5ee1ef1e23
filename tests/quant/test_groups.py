"""FP8 under a scale for each group or row."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import generated
from codegen.families.quant.inputs import make_values
from codegen.families.quant.reference import fp8_group_quantize_reference
from codegen.harness import fp8
from generated import aiter_compat
from tests.machines import running
from tests.quant.support import assert_same_bytes, bf16_of, strided

pytestmark = pytest.mark.usefixtures("machine")

FP8 = torch.float8_e4m3fn
MXFP8 = {"group_size": 32, "scale_rule": "mx", "scale_dtype": "e8m0"}
SHIPPED = [
    {"group_size": 128},
    {"group_size": 128, "layout": "transposed"},
    {"group_size": 128, "scale_rule": "pow2", "scale_dtype": "e8m0", "layout": "transposed"},
    {"group_size": 128, "scale_rule": "pow2"},
    {"group_size": 0},
    MXFP8,
    {**MXFP8, "layout": "shuffled"},
]
FINITE = bf16_of(torch.arange(0x7F80))


def quantize(x, **options):
    with running(generated):
        return generated.fp8_group_quantize(x, **options)


def assert_exact(x, call=quantize, **options):
    wanted = fp8_group_quantize_reference(x, **options)
    for got, expected in zip(call(x, **options), wanted, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert_same_bytes(got.flatten(), expected.flatten())


def test_the_reference_follows_the_stated_rules_at_every_bf16_amax():
    amax = FINITE.float().numpy()
    bits, single = amax.view(np.int32), np.float32

    def power_of_two_from(values):
        exponents = [(Fraction(float(v)) * 2**150).__ceil__() - 1 for v in values]
        return [2.0 ** (e.bit_length() - 150) for e in exponents]

    stated = {
        "reciprocal": np.maximum(amax, single(1e-10)) * single(1 / 448),
        "division": np.maximum(amax, single(1e-10)) / single(448),
        "cache": np.maximum(amax, single(1e-4)) / single(448),
        "mx": 2.0 ** (((bits + 0x1FFFFF >> 23) - 8).clip(0) - 127),
        "mx_half": 2.0 ** (((bits + 0x400000 >> 23) - 8).clip(0) - 127),
    }
    stated["pow2"] = power_of_two_from(stated["reciprocal"])
    stated["cache_pow2"] = power_of_two_from(stated["cache"])
    for rule in fp8.RULES:
        np.testing.assert_array_equal(fp8.scale_for(FINITE, rule), stated[rule], err_msg=rule)


@pytest.mark.slow
@pytest.mark.parametrize("rule", fp8.RULES)
def test_every_rule_at_every_fifth_bf16_amax(rule, every_rule):
    def call(x, **options):
        with running(every_rule):
            return every_rule.fp8_group_quantize(x, **options)

    amax = torch.cat([FINITE[::5], FINITE[0x4300:0x4400]]).float()[:, None]
    fractions = torch.rand(len(amax), 32, generator=torch.Generator().manual_seed(0)) * 2 - 1
    fractions[:, 7] = -1
    assert_exact((amax * fractions).bfloat16(), call, group_size=32, scale_rule=rule)


@pytest.fixture(scope="module")
def every_rule(generate_package):
    keys = f'format = "fp8_groups"\ngroup_size = 32\nscale_rule = {list(fp8.RULES)}'
    return generate_package(f'family = "quant"\n[[kernel]]\n{keys}')


@settings(max_examples=30)
@given(st.sampled_from(SHIPPED), st.integers(0, 37), st.integers(1, 40), st.booleans())
def test_any_shape(options, rows, groups, is_strided):
    x = make_values(rows, groups * (options["group_size"] or 144))
    assert_exact(strided(x) if is_strided else x, **options)


def test_a_row_longer_than_the_registers_hold():
    x = make_values(2, 13_008)
    x[0, -1] = x[1, 8191] = 1000
    assert_exact(x, group_size=0)


def test_leading_axes_count_as_rows():
    assert_exact(make_values(6, 512).view(2, 3, 512), layout="transposed")


@pytest.mark.parametrize("group_size", [0, 128])
@pytest.mark.parametrize(("count", "live"), [(2, 6), (0, 0), (-1, 0), (2**30, 10)])
def test_num_rows_bounds_the_work(group_size, count, live):
    x, options = make_values(10, 256), {"group_size": group_size, "layout": "transposed"}
    num_rows = torch.tensor([count], dtype=torch.int32)
    codes, scales = quantize(x, num_rows=num_rows, num_rows_factor=3, **options)
    expected_codes, expected_scales = fp8_group_quantize_reference(x[:live], **options)
    assert_same_bytes(codes[:live], expected_codes)
    assert torch.equal(scales.flatten()[: expected_scales.numel()], expected_scales.flatten())


@pytest.mark.parametrize("options", [*SHIPPED[::2], MXFP8])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_nan_and_infinity_spoil_only_their_own_row(options, value):
    x = make_values(3, 256)
    x[1, 77] = value
    values = fp8.dequantize(*quantize(x, **options | {"layout": "plain"}))
    assert values[1, 77].isnan()
    assert values[::2].isfinite().all()


def test_aiters_transposed_scales_claim_to_be_contiguous():
    x = make_values(5, 384)
    codes, scales = fp8.quantize(x, 128)
    with running(generated):
        quantizer = aiter_compat.get_hip_quant(aiter_compat.QuantType.per_1x128)
        got = quantizer(x, quant_dtype=FP8, transpose_scale=True)
        powers = aiter_compat.per_group_quant_hip(x, None, FP8, scale_type=torch.float8_e8m0fnu)
        by_row = aiter_compat.per_token_quant_hip(x, quant_dtype=FP8)
    assert_same_bytes(got[0], codes)
    assert torch.equal(got[1], scales.T.reshape(5, 3))
    assert powers[1].dtype == torch.float8_e8m0fnu
    assert_same_bytes(powers[1], fp8.to_e8m0(fp8.quantize(x, 128, "pow2")[1]))
    assert torch.equal(by_row[1], fp8.quantize(x, 384)[1])


def test_flattened_heads_get_scales_whose_strides_tell_the_truth(every_rule):
    x, flatten = make_values(5, 192), every_rule.aiter_compat.fused_flatten_fp8_group_quant
    with running(every_rule):
        codes, scales = flatten(x.view(5, 3, 64), 32, transpose_scale=True)
        with pytest.raises(ValueError, match="heads side by side"):
            flatten(x.view(3, 5, 64).transpose(0, 1), 32)
    expected = fp8.quantize(x, 32, "division")
    assert_same_bytes(codes, expected[0])
    assert torch.equal(scales, expected[1]) and scales.stride() == (1, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 48}, "group_size is 48"),
        ({"group_size": 128}, "multiple of 128"),
        ({"group_size": 32, "scale_dtype": "e8m0"}, "only powers of two"),
        ({"group_size": 32, "layout": "shuffled"}, "needs group_size=32 and"),
        ({"group_size": 0, "num_rows": torch.ones(1).long()}, "num_rows has dtype torch.int64"),
        ({"group_size": 32, "scale_rule": "cache"}, 'scale_rule = "cache"'),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(make_values(2, 96), **options)


def test_fnuz_is_refused_by_name():
    with pytest.raises(ValueError, match=r"quant_dtype is torch.float8_e4m3fnuz.*gfx942"):
        aiter_compat.per_group_quant_hip(make_values(2, 128), quant_dtype=torch.float8_e4m3fnuz)
    with pytest.raises(TypeError, match="fnuz is gfx942's"):
        generated.shuffle_weight(torch.zeros(16, 16, dtype=torch.float8_e4m3fnuz))
