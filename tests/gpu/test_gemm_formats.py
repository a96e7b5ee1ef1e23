"""Each format of the GEMM on sm_90, in both of its main loops."""

import pytest
import torch

from codegen.families.gemm.inputs import make_case
from codegen.families.gemm.spec import GemmSpec
from codegen.families.gemm.verification import compare
from codegen.families.quant.inputs import DTYPES
from tests import machines
from tests.gemm.support import name, spec_text

pytestmark = pytest.mark.gpu

FP8 = {"b_dtype": "fp8_e4m3", "k": 1664}
# N ends inside a tile of scales, and K inside a K tile or, where it may, inside a step.
SPECS = [
    GemmSpec(**{"n": 1232, "k": 1440} | keys)
    for keys in [
        dict(layout="shuffled", bias=True),
        dict(layout="plain", a_dtype="mxfp4", out_dtype="fp32"),
        dict(layout="plain", a_dtype="fp16", quantize_to="mxfp8", out_dtype="fp16"),
        dict(layout="shuffled", a_dtype="mxfp8"),
        dict(layout="shuffled", quantize_to="none"),
        dict(layout="shuffled", bias=True, **FP8),
        dict(layout="plain", a_dtype="fp16", scale_dtype="e8m0", out_dtype="fp32", **FP8),
        dict(layout="plain", a_dtype="fp8_e4m3", **FP8),
        dict(layout="shuffled", a_dtype="fp8_e4m3", scale_dtype="e8m0", **FP8),
        dict(layout="plain", b_dtype="bf16", out_dtype="fp32", bias=True),
        dict(layout="shuffled", a_dtype="fp16", b_dtype="fp16", out_dtype="fp16"),
    ]
]
# Slices, splits and refills in one launch; then prepared, with a short last split, and persistent.
TILINGS = {
    "m4": dict(rows=8, cols=64, waves=8, slices=2, steps=1, stages=2, splits=1),
    "m16": dict(rows=16, cols=128, waves=4, slices=1, steps=1, stages=3, splits=3),
    "m64": dict(prepared=True, rows=32, cols=64, waves=8, slices=2, steps=1, splits=2),
    "m256": dict(prepared=True, rows=64, cols=128, waves=8, slices=1, steps=1, splits=4),
    "large": dict(prepared=True, rows=64, cols=128, waves=8, slices=1, steps=1, splits=1, band=3),
}
# The last three take the short tiles and the tall ones, and several for each workgroup.
MS = [3, 13, 31, 50, 65, 250, 700, 1030, 1601, 2500]


@pytest.fixture
def package(gpu, generate_package, monkeypatch, spec):
    if gpu.target != "sm_90":
        pytest.skip("these tilings are sm_90's")
    monkeypatch.setattr(machines, "current", gpu)
    return generate_package(spec_text(spec, **TILINGS))


@pytest.mark.parametrize("spec", SPECS, ids=name)
def test_every_loop_is_accurate_and_writes_only_its_output(gpu, package, spec):
    for m in MS:
        case = make_case(spec, m)
        frame = torch.full((m + 2, spec.n + 16), torch.nan, device=gpu.device)
        frame = frame.to(DTYPES[spec.out_dtype])
        out = getattr(package, spec.function)(**case.on(gpu.device), out=frame[1:-1, 8:-8])
        assert int(frame.isnan().sum()) == frame.numel() - out.numel(), m
        for measurement in compare(out, case.expected()):
            assert measurement.passed, (m, measurement)


@pytest.mark.parametrize("spec", [s for s in SPECS if s.has_float_a], ids=name)
@pytest.mark.parametrize("m", [13, 50, 1030])
def test_a_nan_reaches_its_row_and_no_other(gpu, package, spec, m):
    arguments = make_case(spec, m).on(gpu.device)
    arguments["a"][m - 2, spec.k - 1] = torch.nan
    nans = getattr(package, spec.function)(**arguments).isnan()
    assert nans[m - 2].all() and nans.sum() == spec.n
