import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import generated
from codegen.families.gemm.inputs import make_case
from codegen.families.gemm.spec import GemmSpec
from codegen.families.gemm.tiling import range_of
from codegen.families.quant.inputs import make_values
from codegen.families.quant.reference import mxfp4_quantize_reference
from codegen.harness.mxfp4 import dequantize
from tests.gemm.support import (
    RAGGED,
    SHIPPED,
    assert_accurate,
    multiply,
    name,
    range_ends,
    spec_text,
)
from tests.machines import running
from tests.quant.support import bf16_of, strided

pytestmark = pytest.mark.usefixtures("machine")

# Between them, these take every path of the skeleton, whatever the planner would choose.
FORCED = {
    "m4": dict(rows=4, cols=16, waves=6, slices=6, steps=1, stages=1, splits=2),
    "m16": dict(rows=8, cols=64, waves=2, slices=1, steps=2, stages=2, splits=3),
    "m32": dict(rows=32, cols=96, waves=4, slices=2, steps=1, stages=3, splits=1),
    "m64": dict(
        rows=16, cols=32, waves=3, slices=3, steps=2, stages=2, splits=1, band=3, stagger=True
    ),
    "m256": dict(rows=96, cols=96, waves=3, slices=1, steps=2, stages=1, splits=2),
    "m1024": dict(rows=16, cols=48, waves=1, slices=1, steps=4, stages=2, splits=1, fused=False),
    "large": dict(rows=256, cols=256, waves=8, slices=1, steps=2, stages=2, splits=1, fused=False),
}
# On sm_90 four waves multiply together, and stages are wider.
FORCED_SM_90 = {
    "m4": dict(rows=4, cols=64, waves=12, slices=3, steps=2, stages=1, splits=2),
    "m16": dict(rows=8, cols=128, waves=4, slices=1, steps=2, stages=2, splits=3),
    "m32": dict(rows=32, cols=64, waves=8, slices=2, steps=1, stages=3, splits=1),
    "m64": dict(rows=16, cols=64, waves=4, slices=1, steps=4, stages=2, splits=4, band=3),
    "m256": dict(rows=96, cols=128, waves=8, slices=1, steps=2, stages=2, splits=7),
    "m1024": dict(rows=16, cols=64, waves=16, slices=4, steps=1, stages=4, splits=1, fused=False),
    "large": dict(rows=128, cols=192, waves=12, slices=1, steps=2, stages=2, fused=False),
}
FORCED_BY_TARGET = {"gfx950": FORCED, "sm_90": FORCED_SM_90}
DEEP = GemmSpec(n=272, k=1792, layout="shuffled")


@pytest.mark.slow
@pytest.mark.parametrize("spec", RAGGED, ids=name)
def test_both_ends_of_every_range(generate_package, spec):
    package = generate_package(spec_text(*RAGGED))
    for m in [1, *(end + past for end in range_ends(spec) for past in (0, 1))]:
        assert_accurate(package, make_case(spec, m, seed=m))


@settings(max_examples=25)
@given(st.sampled_from(RAGGED), st.integers(1, 300), st.integers(0, 2**16))
def test_any_m(generate_package, spec, m, seed):
    assert_accurate(generate_package(spec_text(*RAGGED)), make_case(spec, m, seed))


@pytest.mark.parametrize("spec", RAGGED, ids=name)
def test_a_tail_gets_a_launch_of_its_own(generate_package, monkeypatch, machine, spec):
    """Plans have tails only at sizes that take long to simulate, so this one is given one."""
    if machine.target != "gfx950":
        pytest.skip("only gfx950's plans have tails")
    package = generate_package(spec_text(*RAGGED))
    table = package.gemm.launches.KERNELS
    find = table.find

    def with_tail(*args, **kwargs):
        kernel = find(*args, **kwargs)
        return dataclasses.replace(kernel, plan=kernel.plan._replace(tails=((40, 45),)))

    monkeypatch.setattr(table, "find", with_tail)
    for m, last_range in [(40, "m64"), (41, "m16"), (45, "m16"), (46, "m64")]:
        _, launches = assert_accurate(package, make_case(spec, m))
        assert launches[-1].symbol.endswith(last_range)


@settings(max_examples=4)
@given(st.data())
def test_any_spec(generate_package, data):
    spec = GemmSpec(
        n=16 * data.draw(st.integers(2, 40)),
        k=32 * data.draw(st.integers(1, 80)),
        layout=data.draw(st.sampled_from(["plain", "shuffled"])),
        a_dtype=data.draw(st.sampled_from(["bf16", "fp16", "mxfp4"])),
        out_dtype=data.draw(st.sampled_from(["bf16", "fp16", "fp32"])),
        bias=data.draw(st.booleans()),
    )
    for m in (3, 17, 70):
        assert_accurate(generate_package(spec_text(spec)), make_case(spec, m))


@pytest.mark.slow
@pytest.mark.parametrize("m", [3, 13, 31, 50, 130, 260, 1030])
def test_hinted_tilings_in_any_order_of_workgroups(generate_package, machine, m):
    package = generate_package(spec_text(DEEP, **FORCED_BY_TARGET[machine.target]))
    case = make_case(DEEP, m)
    out, _ = assert_accurate(package, case, order=1)
    assert torch.equal(multiply(package, case.arguments, order=2)[0], out)


# In turn: slices and splits; a ragged last pass, and stagger past its last whole window; a loop of
# three stages over more than 64 K tiles; the tallest, over two rounds of the chip.
ELASTIC = {
    "m64": dict(rows=64, cols=64, waves=4, slices=2, steps=1, stages=3, splits=2, band=2),
    "m256": dict(rows=96, cols=48, waves=3, slices=1, steps=2, stages=2, splits=1, band=3),
    "m1024": dict(rows=32, cols=32, waves=2, slices=1, steps=2, stages=3, splits=1, band=4),
    "large": dict(rows=256, cols=64, waves=4, slices=1, steps=2, stages=2, splits=1, band=8),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "k", "a_dtype", "ms"),
    [
        (4176, 1792, "mxfp4", [33, 64, 65, 130, 191, 255]),
        (4176, 1792, "bf16", [41, 64, 100, 250]),
        (48, 17152, "mxfp4", [260]),
        (2048, 256, "mxfp4", [2041, 2051]),
    ],
)
def test_elastic_tilings_at_any_height(generate_package, machine, n, k, a_dtype, ms):
    if machine.target != "gfx950":
        pytest.skip("only gfx950 has elastic tilings")
    spec = GemmSpec(n=n, k=k, layout="shuffled", a_dtype=a_dtype, bias=True)
    modest = {span: dict(rows=16, cols=64, waves=4, slices=1, steps=2) for span in FORCED}
    reached = {span.name for span in map(range_of, ms)}
    hints = {span: ELASTIC[span] | {"elastic": True, "fused": spec.quantizes} for span in reached}
    package = generate_package(spec_text(spec, **modest | hints))
    for m in ms:
        assert_accurate(package, make_case(spec, m, seed=m), order=m)


@pytest.mark.slow
def test_the_tallest_tiling_adds_up_its_splits_in_batches(generate_package, machine):
    if machine.target != "gfx950":
        pytest.skip("only gfx950's splits meet in memory")
    spec = GemmSpec(n=8192 + 48, k=512, layout="shuffled", a_dtype="mxfp4", bias=True)
    modest = {span: dict(rows=16, cols=64, waves=4, slices=1, steps=2) for span in FORCED}
    tallest = ELASTIC["large"] | dict(cols=256, waves=8, splits=2, elastic=True)
    package = generate_package(spec_text(spec, **modest | {"m1024": tallest}))
    for m in (300, 760):
        assert_accurate(package, make_case(spec, m, seed=m), order=m)


@pytest.mark.parametrize("file", ["gemm_0", "gemm_1"])
def test_equals_aiter(generate_package, golden, file):
    data = {key: torch.tensor(array) for key, array in golden(file).items()}
    spec = GemmSpec(n=len(data["b_q"]), k=data["a"].shape[1], layout="shuffled")
    package = generate_package(spec_text(spec, dataclasses.replace(spec, a_dtype="mxfp4")))
    weights = dict(b=data["b_shuffle"], b_scale=data["b_scale_sh"], layout="shuffled")
    for a in (dict(a=bf16_of(data["a"])), dict(a=data["a_q"], a_scale=data["a_scale_sh"])):
        out, _ = multiply(package, a | weights)
        torch.testing.assert_close(out, bf16_of(data["c"]), rtol=2**-7, atol=0)


@pytest.mark.parametrize("m", [1, 2, 17, 31, 33, 257])
def test_exact_sums(m):
    factors = 2.0 ** (torch.arange(m)[:, None] % 4)
    arguments = dict(
        a=factors.expand(m, 512).bfloat16(),
        b=torch.full((2880, 256), 0x22, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        b_scale=torch.full((3072, 16), 127, dtype=torch.uint8).view(torch.float8_e8m0fnu),
        layout="shuffled",
    )
    assert torch.equal(multiply(generated, arguments)[0].float(), 512 * factors.expand(m, 2880))


@pytest.mark.parametrize("scale", [0, 1, 252])
def test_extreme_scales_that_cancel(scale):
    """The weights' codes are 0.5 and 6, and their products 1/16 and 12/16."""
    arguments = dict(
        a=torch.full((3, 512), 2.0 ** (124 - scale)).bfloat16(),
        b=torch.full((2880, 256), 0x71, dtype=torch.uint8),
        b_scale=torch.full((3072, 16), scale, dtype=torch.uint8),
        layout="shuffled",
    )
    assert multiply(generated, arguments)[0].unique().tolist() == [256 * 13 / 16]


def test_small_and_large_scales_side_by_side(generate_package):
    """sm_90 widens weights in two ways, and changes over above a scale of 128."""
    case = make_case(RAGGED[2], 9)
    case.arguments["b_scale"][48:] += 3  # The reference shares this tensor.
    assert_accurate(generate_package(spec_text(*RAGGED)), case)


def test_activations_are_rounded_as_the_quantiser_rounds_them(generate_package, machine):
    """Weights of the identity give them back, for peaks of every kind and values under them."""
    random = torch.Generator().manual_seed(0)
    saturating = [dataclasses.replace(RAGGED[0], scale_rule="floor")]  # sm_90 has a path for it.
    for spec in RAGGED[:2] + saturating * (machine.target == "sm_90"):
        spec = dataclasses.replace(spec, n=256, k=256, layout="plain", bias=False)
        peaks = torch.randint(0x0800, 0x7E80, (64, 8, 1), generator=random)
        bits = peaks - torch.randint(0x300, (64, 8, 32), generator=random)
        bits[:32] &= ~0xF  # Many ties.
        a = bf16_of(bits | torch.randint(2, bits.shape, generator=random) << 15).flatten(1)
        b, b_scale = mxfp4_quantize_reference(torch.eye(256).bfloat16(), "even", "even")
        options = dict(layout="plain", scale_rule=spec.scale_rule, ties=spec.ties)
        package = generate_package(spec_text(spec))
        out, _ = multiply(package, dict(a=a, b=b, b_scale=b_scale) | options)
        expected = dequantize(*mxfp4_quantize_reference(a, spec.scale_rule, spec.ties))
        assert torch.equal(out.double(), expected)


@pytest.mark.parametrize("m", [5, 1030])
def test_strided_rows_and_transposed_scales(generate_package, m):
    package = generate_package(spec_text(*RAGGED))
    from_bf16, from_mxfp4 = make_case(RAGGED[1], m), make_case(RAGGED[2], m)
    from_bf16.arguments["a"] = strided(from_bf16.arguments["a"])
    codes = from_mxfp4.arguments["a"]
    from_mxfp4.arguments["a"] = torch.cat([codes, ~codes], dim=1)[:, : codes.shape[1]]
    for case, scales in [(from_bf16, ["b_scale"]), (from_mxfp4, ["a_scale", "b_scale"])]:
        case.arguments.update({key: case.arguments[key].T.contiguous().T for key in scales})
        assert_accurate(package, case)


def test_nan_spoils_its_row_or_column_alone():
    arguments = make_case(SHIPPED, 7).arguments
    arguments["a"][2, 300], arguments["a"][4, 0] = torch.nan, torch.inf
    arguments["b_scale"][0, 0] = 255
    spoiled = torch.zeros(7, SHIPPED.n, dtype=torch.bool)
    spoiled[[2, 4]] = spoiled[:, 0] = True
    assert torch.equal(multiply(generated, arguments)[0].isnan(), spoiled)


def test_takes_what_the_quantiser_and_the_shuffles_give(generate_package):
    spec = RAGGED[3]
    package = generate_package(spec_text(*RAGGED))
    x, w = make_values(40, spec.k), make_values(spec.n, spec.k, seed=1)
    with running(generated):
        a, a_scale = generated.mxfp4_quantize(x, layout="shuffled")
        b, b_scale = generated.mxfp4_quantize(w)
    b = torch.nn.Parameter(generated.shuffle_weight(b).data, requires_grad=False)
    operands = dict(a=a, a_scale=a_scale, b=b, b_scale=generated.shuffle_scales(b_scale))
    out, _ = multiply(package, operands | {"layout": "shuffled"})
    exact = x.double() @ w.double().T
    assert (out - exact).norm() < 0.25 * exact.norm()  # FP4 itself costs about 16%.
