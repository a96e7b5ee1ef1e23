"""FP8 x FP8, MXFP8 x MXFP4, bf16 x MXFP4 and 16-bit weights, natively and by aiter's names."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import generated
from codegen.errors import SpecError
from codegen.families.gemm.inputs import Case, make_case
from codegen.families.gemm.plan import plan
from codegen.families.gemm.spec import GemmHints, GemmSpec
from codegen.families.quant.inputs import make_values
from codegen.harness import fp8
from codegen.harness.accuracy import relative_l2
from codegen.planning import fits
from codegen.specs.loader import load_specs
from codegen.targets import GFX950
from tests.gemm.support import assert_accurate, multiply, name, range_ends, spec_text
from tests.machines import running
from tests.quant.support import strided

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz

# N ends inside a block of scales and a pair of tiles; K inside a K tile, or inside a step.
CODES = GemmSpec(n=208, k=640, layout="shuffled", a_dtype="fp8_e4m3", b_dtype="fp8_e4m3")
POW2 = GemmSpec(n=208, k=384, layout="plain", b_dtype="fp8_e4m3", scale_dtype="e8m0", bias=True)
ROUTER = GemmSpec(n=48, k=416, layout="plain", b_dtype="bf16", out_dtype="fp32")
QUICK = [CODES, POW2, ROUTER]
SLOW = [
    dataclasses.replace(CODES, k=1408, layout="plain", a_dtype="fp16", out_dtype="fp16", bias=True),
    GemmSpec(n=208, k=1376, layout="shuffled", quantize_to="mxfp8"),
    GemmSpec(n=80, k=1280, layout="shuffled", a_dtype="mxfp8"),
    GemmSpec(n=208, k=1376, layout="shuffled", quantize_to="none", out_dtype="fp32"),
    GemmSpec(n=80, k=416, layout="shuffled", a_dtype="fp16", b_dtype="fp16", bias=True),
]
FORMATS = [
    {key: getattr(spec, key) for key in ("a_dtype", "b_dtype", "quantize_to", "scale_dtype")}
    for spec in (*QUICK, *SLOW)
]


@pytest.fixture
def package(generate_package, machine):
    return generate_package(spec_text(*QUICK))


@pytest.mark.parametrize(
    "spec", [*QUICK, *(pytest.param(spec, marks=pytest.mark.slow) for spec in SLOW)], ids=name
)
def test_every_range(generate_package, machine, spec):
    package = generate_package(spec_text(*(QUICK if spec in QUICK else SLOW)))
    for m in [1, *(end + 1 for end in range_ends(spec))]:
        case = make_case(spec, m, seed=m)
        out, launches = assert_accurate(package, case)
        assert len(launches) == 1 or m > 32 or machine.gpu
        if spec.out_dtype == "fp32":  # So nothing was rounded on the way.
            assert relative_l2(out, case.expected()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("spec", SLOW[:2], ids=name)
def test_quantising_inside_or_before_gives_the_same_bits(generate_package, machine, spec):
    if machine.target != "gfx950":
        pytest.skip("the hints are gfx950's")
    tiling = dict(rows=64, cols=96, waves=4, slices=2, steps=1, stages=2, splits=2, elastic=True)
    tiling["stagger"] = False
    hints = {"m256": tiling | {"fused": True}, "m1024": tiling | {"fused": False}}
    package = generate_package(spec_text(spec, **hints))
    case = make_case(spec, 300)
    whole, launches = assert_accurate(package, case)
    part, fewer = multiply(package, case.arguments | {"a": case.arguments["a"][:77]})
    assert (len(launches), len(fewer)) == (2, 1)
    assert torch.equal(part, whole[:77])


@settings(max_examples=6)
@given(st.integers(1, 100), st.booleans())
def test_any_m_with_strided_rows_and_either_order_of_scales(generate_package, machine, m, by_row):
    case = make_case(CODES, m, seed=m)
    codes, scales = case.arguments["a"].view(torch.uint8), case.arguments["a_scale"]
    case.arguments["a"] = torch.cat([codes, codes | 0x7F], dim=1).view(FP8)[:, : CODES.k]
    case.arguments["a_scale"] = strided(scales.contiguous()) if by_row else scales
    assert_accurate(generate_package(spec_text(*QUICK)), case)


def test_rows_that_overlap_are_read_within_their_storage(package):
    case = make_case(CODES, 5)
    codes = case.arguments["a"].flatten()[: CODES.k + 4 * 16].clone()
    a = codes.as_strided((5, CODES.k), (16, 1))
    assert_accurate(package, Case(case.arguments | {"a": a}, (a, *case.plain[1:])))


def test_activations_are_rounded_as_the_quantiser_rounds_them(package):
    """The weights pick the first 208 columns, and bf16 holds any code times a power of two."""
    a = make_values(40, POW2.k, octaves=20)
    a[3, :128] = 0
    weights = dict(b=torch.eye(POW2.n, POW2.k).to(FP8), b_scale=torch.full((2, 3), 127).byte())
    out, _ = multiply(package, dict(a=a, layout="plain", bias=a.new_zeros(POW2.n), **weights))
    assert torch.equal(out.double(), fp8.dequantize(*fp8.quantize(a, 128, "pow2"))[:, : POW2.n])


def test_nan_spoils_its_row_or_its_block_of_columns_alone(package):
    for spec, key, nan in ((CODES, "a_scale", torch.nan), (POW2, "a", torch.inf)):
        arguments = make_case(spec, 7).arguments
        arguments[key][2, 1] = nan
        arguments["b_scale"][1, 0] = torch.nan if spec is CODES else 255
        spoiled = torch.zeros(7, spec.n, dtype=torch.bool)
        spoiled[2] = spoiled[:, 128:] = True
        assert torch.equal(multiply(package, arguments)[0].isnan(), spoiled)


def test_a_rows_bits_do_not_depend_on_its_batch(package):
    arguments = make_case(ROUTER, 300).arguments | {"batch_invariant": True}
    whole, _ = multiply(package, arguments)
    for rows in (slice(7, 8), slice(100, 133)):
        assert torch.equal(
            multiply(package, arguments | {"a": arguments["a"][rows]})[0], whole[rows]
        )


@pytest.mark.parametrize("m", [0, 1, 5])  # Five rows of five scales look the same either way.
def test_aiters_shuffled_forms_read_transposed_scales(package, m):
    case = make_case(CODES, m)
    a, b, honest, b_scale = (case.arguments[key] for key in ("a", "b", "a_scale", "b_scale"))
    claimed, compat = honest.T.reshape(honest.shape), package.aiter_compat
    folded = b.view(CODES.n // 16, -1)
    with running(package):
        results = [
            compat.gemm_a8w8_blockscale_bpreshuffle(a, b, honest, b_scale),
            compat.gemm_a8w8_blockscale_bpreshuffle(a, b, claimed, b_scale),
            compat.gemm_a8w8_blockscale_preshuffle(a, folded, claimed, b_scale),
            compat.gemm_a8w8_blockscale_preshuffle(
                a, folded, honest.contiguous(), b_scale, is_x_scale_tranposed=False
            ),
        ]
    for out in results:
        torch.testing.assert_close(out.double(), case.expected(), rtol=0.01, atol=0.01)


def test_a_router_needs_no_split_for_a_few_tokens():
    spec = GemmSpec(n=256, k=7168, layout="plain", b_dtype="bf16", out_dtype="fp32")
    few, more = plan(spec, GemmHints(), GFX950).tilings[:2]
    assert (few.cols, few.splits) == (1, 1) and more.cols >= 16
    assert plan(ROUTER, GemmHints(), GFX950).tilings[0].cols == 1  # So the other tests reach it.


def test_aiters_router_product(package):
    case = make_case(ROUTER, 6)
    a, b = case.arguments["a"], case.arguments["b"]
    with running(package):
        out = package.aiter_compat.gemm_a16w16(a.view(2, 3, -1), b, dtype=torch.float32)
    assert out.shape == (2, 3, ROUTER.n) and relative_l2(out.flatten(0, 1), case.expected()) < 1e-5


@pytest.mark.parametrize("spec", QUICK[::2], ids=name)
def test_they_are_custom_ops(package, spec):
    function, arguments = getattr(package, spec.function), make_case(spec, 5).arguments
    with running(package):
        traced = make_fx(lambda a: function(**arguments | {"a": a}))(arguments["a"])
        assert spec.function in traced.code
        assert torch.equal(traced(arguments["a"]), function(**arguments))


GOOD = make_case(CODES, 4).arguments


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": GOOD["a"].view(FNUZ)}, "a has dtype.*fnuz"),
        ({"b": GOOD["b"].view(FNUZ)}, "b has dtype.*fnuz"),
        ({"b_scale": GOOD["b_scale"][:1]}, r"b_scale has shape \[1, 5\]; expected \[2, 5\]"),
        ({"b_scale": GOOD["b_scale"].T.contiguous().T}, "b_scale has strides"),
        ({"a_scale": GOOD["a_scale"].T}, r"a_scale has shape \[5, 4\]; expected \[4, 5\]"),
        ({"a_scale": GOOD["a_scale"].byte()}, "a_scale has dtype torch.uint8; expected.*float32"),
        ({"a_scale": None}, "a_scale must be a tensor"),
        ({"a": GOOD["a"].bfloat16()}, "a_scale is given, but a is bf16"),
        ({"b": GOOD["b"][:, :608].contiguous()}, "K one of 128"),
    ],
)
def test_bad_fp8_input_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generated.fp8_gemm(**GOOD | changes)


@pytest.mark.parametrize("spec", [*QUICK, *SLOW], ids=name)
def test_a_call_without_a_spec_prints_its_own(tmp_path, spec):
    with pytest.raises(ValueError, match="no gemm spec covers") as error:
        multiply(generated, make_case(spec, 0).arguments)
    (tmp_path / "gemm.toml").write_text(str(error.value).split("\n\n", 1)[1])
    assert [kernel.spec for kernel in load_specs(tmp_path).kernels] == [spec]


def test_aiters_plain_form_asks_for_plain_weights():
    a, b, a_scale, b_scale = (GOOD[key] for key in ("a", "b", "a_scale", "b_scale"))
    compat, y = generated.aiter_compat, torch.empty(4, CODES.n, dtype=torch.float16)
    with running(generated):
        why = compat.why_unsupported(
            compat.gemm_a8w8_blockscale, a, b, a_scale, b_scale, y.dtype, y
        )
    assert 'layout = "plain"' in why and 'out_dtype = "fp16"' in why


@pytest.mark.parametrize(
    ("spec", "changes", "message"),
    [
        (CODES, {"k": 1376}, "multiple of 128"),
        (CODES, {"a_dtype": "mxfp8"}, 'with b_dtype = "fp8_e4m3", use one of'),
        (CODES, {"quantize_to": "none"}, "quantize_to.*applies only"),
        (ROUTER, {"scale_dtype": "e8m0"}, "scale_dtype.*applies only"),
        (ROUTER, {"n": 2**17, "k": 2**13}, "n x k may be at most"),
        (SLOW[3], {"a_dtype": "fp16"}, "float16 lacks the range"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(tmp_path, spec, changes, message):
    (tmp_path / "gemm.toml").write_text(spec_text(dataclasses.replace(spec, **changes)))
    with pytest.raises(SpecError, match=message):
        load_specs(tmp_path)


@settings(max_examples=8)
@given(st.sampled_from(FORMATS), st.integers(1, 1024), st.integers(1, 256), st.booleans())
def test_any_shape_has_a_plan_that_decodes_in_one_launch(formats, tiles, steps, invariant):
    keys = dict(n=16 * tiles, k=128 * steps, layout="shuffled", batch_invariant=invariant)
    spec = GemmSpec(**keys, **formats)
    planned = plan(spec, GemmHints(), GFX950)
    assert all(map(fits, planned.tilings)) and planned.row.invariant >= 0
    assert all(tiling.fused == spec.quantizes for tiling in planned.tilings[:4])
