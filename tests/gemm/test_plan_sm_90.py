"""sm_90's plans, and the launches that the dispatcher makes of them. Nothing here needs a GPU."""

import contextlib
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from codegen.families.gemm.inputs import make_case
from codegen.families.gemm.plan import plan
from codegen.families.gemm.spec import GemmHints, GemmSpec, TilingHints
from codegen.family import Unplannable
from codegen.planning import fits
from codegen.specs.loader import load_specs
from codegen.targets import GFX950, SM_90

FORMATS = [
    {},
    {"a_dtype": "mxfp8"},
    {"quantize_to": "none"},
    {"b_dtype": "fp8_e4m3"},
    {"b_dtype": "bf16", "out_dtype": "fp32"},
]
SPECS = st.builds(
    lambda tiles, steps, keys: GemmSpec(n=16 * tiles, k=128 * steps, layout="plain", **keys),
    st.integers(1, 1024),
    st.integers(1, 128),
    st.sampled_from(FORMATS),
)
SMALL = GemmSpec(n=272, k=384, layout="shuffled")


@settings(max_examples=5)
@given(SPECS)
def test_every_format_has_a_plan_that_decodes_in_one_launch(spec):
    tilings = plan(spec, GemmHints(), SM_90).tilings
    assert all(map(fits, tilings))
    decoding = tilings[: 3 if spec.product == "mxfp4" else 4]
    assert all(t.fused == spec.quantizes and not t.prepared for t in decoding)


@settings(max_examples=25)
@given(
    st.builds(
        TilingHints,
        prepared=st.just(True),
        rows=st.sampled_from([4, 8, 64, 256]),
        cols=st.sampled_from([None, 16, 64, 384]),
        waves=st.sampled_from([None, 1, 4, 12]),
        slices=st.sampled_from([None, 1, 3]),
        steps=st.sampled_from([None, 1, 8]),
        stages=st.sampled_from([None, 1, 8]),
        splits=st.sampled_from([None, 2, 9]),
    )
)
def test_hints_for_a_prepared_tiling_are_followed_or_refused(hints):
    with contextlib.suppress(Unplannable):
        tiling = plan(SMALL, GemmHints(m256=hints), SM_90).tilings[4]
        given = {key: value for key, value in vars(hints).items() if value is not None}
        assert fits(tiling) and {key: getattr(tiling, key) for key in given} == given


@pytest.mark.parametrize(
    ("target", "span", "fused"),
    [(GFX950, "large", None), (SM_90, "m32", None), (SM_90, "m64", True)],
)
def test_what_cannot_be_prepared_is_refused(target, span, fused):
    with pytest.raises(Unplannable) as refusal:
        plan(SMALL, GemmHints(**{span: TilingHints(prepared=True, fused=fused)}), target)
    assert "can be prepared" in refusal.value.objections[0].remedy


@pytest.mark.parametrize(
    ("m", "rows", "workgroups"), [(1025, 64, 51), (4096, 128, 96), (11000, 128, 132)]
)
def test_a_persistent_launch_takes_short_tiles_where_they_save_time(
    generate_package, m, rows, workgroups
):
    package = generate_package(
        'targets = ["sm_90"]\nfamily = "gemm"\n[[kernel]]\nn = 272\nk = 384\nlayout = "shuffled"\n'
        "tuning.sm_90.large = { prepared = true, rows = 128, cols = 128, slices = 1, splits = 1 }"
    )
    launches = []
    backend = types.SimpleNamespace(target="sm_90", compute_units=132, run=launches.append)
    backend.output = backend.scratch = lambda shape, dtype: torch.empty(shape, dtype=dtype)
    arguments = make_case(SMALL, 1).arguments | {"a": torch.empty(m, 384, dtype=torch.bfloat16)}
    with package._runtime.use_backend(backend):
        package.mxfp4_gemm(**arguments)
    prepare, linear = launches
    assert (prepare.starts_early, linear.starts_early) == (False, True)
    assert linear.args.a.numel() == 2 * 512 * (m + -m % 8)
    assert (linear.args.partition, linear.grid) == (rows, (workgroups, 1, 1))


def test_a_tiling_halves_only_where_the_same_grid_then_covers_m_of_128():
    hinted = TilingHints(prepared=False, rows=64)
    tilings = plan(SMALL, GemmHints(m64=hinted, m256=hinted, large=hinted), SM_90).tilings
    assert [(t.range.name, t.band * t.rows // 2) for t in tilings if t.halves] == [("m256", 128)]


def test_hints_that_version_0_1_accepted_may_spill_a_little(tmp_path):
    (tmp_path / "gemm.toml").write_text(
        'targets = ["sm_90"]\nfamily = "gemm"\n[[kernel]]\n'
        'n = 2112\nk = 7168\nlayout = "shuffled"\n'
        "tuning.sm_90.m1024 = { rows = 128, cols = 192, waves = 12, slices = 1, steps = 2, "
        "stages = 2, splits = 1, band = 8, fused = true }"
    )
    (kernel,) = load_specs(tmp_path).kernels
    assert (128, 192, 12) in {(t.rows, t.cols, t.waves) for t in kernel.plan.tilings}
