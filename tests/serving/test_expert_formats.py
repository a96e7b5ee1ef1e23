"""Which format `fused_moe` gives its activations. Launches are noted, and not run."""

import dataclasses

import pytest
import torch

from codegen.simulator import simulate
from tests.moe.support import spec_text, with_ids
from tests.serving.support import SILU, SWIGLU, moe

BF16 = dataclasses.replace(SILU, gate_mode="interleave", a_dtype="bf16", clamp=True)
MXFP8 = dataclasses.replace(BF16, a_dtype="mxfp8", clamp=False)
FP8 = dataclasses.replace(SILU, a_dtype="fp8_e4m3", w_dtype="fp8_e4m3", scale_rule="reciprocal")
SWIGLU_FP4 = dataclasses.replace(SWIGLU, a_dtype="mxfp4")
FROM_MXFP8, FROM_FP8 = (dataclasses.replace(one, x_dtype=one.a_dtype) for one in (MXFP8, FP8))
INVARIANT = [dataclasses.replace(one, top_k=3, batch_invariant=True) for one in (BF16, MXFP8)]
SPECS = BF16, MXFP8, FP8, SWIGLU, SWIGLU_FP4, FROM_MXFP8, FROM_FP8, *INVARIANT


def arguments_for(spec, tokens):
    ids = [[-1] * spec.top_k] * tokens
    theirs, _ = moe(dataclasses.replace(spec, **{"w_dtype": "mxfp4"}), ids)
    ours = with_ids(spec, ids)
    if spec.w_dtype != "mxfp4":
        theirs |= {key: ours[key] for key in ("w1", "w2", "w1_scale", "w2_scale")}
        theirs["quant_type"] = 5
    options = {"activation": 2 * (spec.activation != "silu"), "gate_mode": spec.gate_mode}
    return theirs | options | {"a1_scale": ours.get("x_scale")}


@pytest.fixture
def chosen(generate_package):
    def kernel_of(spec, tokens, compiled=False, **options):
        package, names = generate_package(spec_text(*SPECS)), set()
        layer = package.aiter_compat.fused_moe
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
        with simulate(package) as session:
            session.run = lambda launch: names.add(launch.source.stem)
            layer(**arguments_for(spec, tokens) | options)
        return next(one for one in SPECS if {one.name} == names)

    return kernel_of


@pytest.mark.parametrize(
    ("spec", "tokens", "options", "expected"),
    [
        (MXFP8, 255, {}, BF16),
        (MXFP8, 256, {}, MXFP8),
        (MXFP8, 256, {"compiled": True}, MXFP8),
        (MXFP8, 3, {"quant_dtype_a": torch.float8_e4m3fn}, MXFP8),
        (MXFP8, 256, {"quant_dtype_a": torch.bfloat16}, BF16),
        (MXFP8, 256, {"swiglu_limit": 10.0}, BF16),  # Only that spec has a clamp.
        (INVARIANT[1], 256, {"batch_invariant": True}, INVARIANT[0]),
        (SWIGLU, 255, {}, SWIGLU),
        (SWIGLU, 256, {}, SWIGLU_FP4),
        (FROM_MXFP8, 3, {"dtype": torch.bfloat16}, FROM_MXFP8),
        (FP8, 3, {"quant_type": 4, "compiled": True}, FP8),
        (FROM_FP8, 3, {"dtype": torch.bfloat16}, FROM_FP8),
    ],
)
def test_formats_are_aiters_where_a_spec_has_them(chosen, spec, tokens, options, expected):
    assert chosen(spec, tokens, **options) == expected


def test_aiters_bound_is_read(chosen, monkeypatch):
    monkeypatch.setenv("AITER_BF16_FP8_MOE_BOUND", "0")
    assert chosen(MXFP8, 1) == MXFP8


@pytest.mark.parametrize(
    ("option", "value", "named"),
    [("gate_mode", "interleave", ""), ("hidden_pad", 32, ""), ("quant_type", 3, "w1 is FP8")],
)
def test_what_fp8_weights_lack_is_named(aiter, option, value, named):
    arguments = arguments_for(FP8, 3) | {option: value}
    assert (named or option) in aiter.why_unsupported(aiter.fused_moe, **arguments)
