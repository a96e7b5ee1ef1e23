"""Runs GEMM kernels on the current machine and compares them with float64."""

import json

import torch

from codegen.families.gemm.plan import plan
from codegen.families.gemm.spec import GemmHints, GemmSpec
from codegen.families.gemm.verification import compare
from codegen.families.quant.inputs import DTYPES
from codegen.targets import TARGETS
from tests import machines

# N ends inside a pair of tiles, and K inside a step.
RAGGED = [
    GemmSpec(n=208, k=1344, layout="shuffled", bias=True),
    GemmSpec(n=80, k=832, layout="plain", scale_rule="rceil", ties="away"),
    GemmSpec(n=208, k=1344, layout="plain", a_dtype="mxfp4", bias=True),
    GemmSpec(n=16, k=64, layout="shuffled", a_dtype="mxfp4"),
]
SHIPPED = GemmSpec(n=2880, k=512, layout="shuffled")


def name(value):
    return value.name if isinstance(value, GemmSpec) else None


def spec_text(*specs, **tilings):
    lines = ['family = "gemm"']
    for spec in specs:
        keys = vars(spec) | {
            f"tuning.{machines.current.target}.{span}.{key}": value
            for span, hints in tilings.items()
            for key, value in hints.items()
        }
        lines += ["[[kernel]]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    return "\n".join(lines)


def range_ends(spec):
    """Of the default plan."""
    return plan(spec, GemmHints(), TARGETS[machines.current.target]).ends


def multiply(package, arguments, **options):
    """Returns the product and the launches' records."""
    with machines.running(package, **options) as session:
        return _function(package, arguments)(**arguments), session.launches


def _function(package, arguments):
    if "b_scale" not in arguments:
        return package.bf16_gemm
    return package.fp8_gemm if arguments["b"].dtype == torch.float8_e4m3fn else package.mxfp4_gemm


def assert_accurate(package, case, **options):
    """The output lies among sentinels, which must survive. Returns what `multiply` does."""
    expected = case.expected()
    m, n = expected.shape
    frame = torch.full((m + 2, n + 16), torch.nan, dtype=DTYPES[case.arguments["out_dtype"]])
    out, launches = multiply(package, case.arguments | {"out": frame[1:-1, 8:-8]}, **options)
    assert int(frame.isnan().sum()) == frame.numel() - m * n
    for measurement in compare(out, expected):
        assert measurement.passed, measurement
    if not machines.current.gpu:
        assert not any(launch.kernel.spills for launch in launches)
    return out, launches
