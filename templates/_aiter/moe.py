"""aiter's fused MoE."""

from typing import Any

import torch

from .._runtime.checks import FP4_DTYPES, UnsupportedError, check_dtype
from ..moe import fp8_moe
from ..moe.engine_formats import covered_moe, usual_format
from ..moe.engine_padding import padded_moe
from ..moe.operands import FLOATS
from .options import ActivationType, QuantType, plain, require, require_absent

_FP4, _FP8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn
_FORMATS = {_FP4: "mxfp4", _FP8: "mxfp8", torch.bfloat16: "bf16"}


def fused_moe(
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weight: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_mask: torch.Tensor | None = None,
    activation: object = ActivationType.Silu,
    quant_type: object = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    a1_scale: torch.Tensor | None = None,
    a2_scale: torch.Tensor | None = None,
    block_size_M: object = None,
    num_local_tokens: torch.Tensor | None = None,
    moe_sorting_dispatch_policy: object = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: torch.Tensor | None = None,
    bias2: torch.Tensor | None = None,
    splitk: object = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: object = "separated",
    shared_w1: torch.Tensor | None = None,
    shared_w2: torch.Tensor | None = None,
    shared_w1_scale: torch.Tensor | None = None,
    shared_w2_scale: torch.Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: object = None,
    *,
    quant_dtype_a: torch.dtype | None = None,
    no_combine: bool = False,
    output: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """`mxfp4_moe` or `fp8_moe` on shuffled weights, with aiter's formats and rounding.

    Where aiter would quantise to MXFP8, or `Swiglu`'s activations to MXFP4, and only bf16 has a
    spec, they stay bf16.
    """
    activation, quant_type, gate_mode = map(plain, (activation, quant_type, gate_mode))
    require("activation", activation, 0, 2, why="Silu or Swiglu")
    require("quant_type", quant_type, 3, 4, 5, why="per_1x32, per_1x128 or per_128x128")
    require("gate_mode", gate_mode, "separated", "interleave", None)
    require("doweight_stage1", doweight_stage1, False)
    require("dtype", dtype, torch.bfloat16, torch.float16, None)
    require("quant_dtype_a", quant_dtype_a, *_FORMATS, None)
    require("no_combine", no_combine, False)
    require("shared_expert_id", shared_expert_id, -1)
    require_absent(shared_w1=shared_w1, shared_w1_scale=shared_w1_scale)
    require_absent(shared_w2=shared_w2, shared_w2_scale=shared_w2_scale)
    require_absent(a2_scale=a2_scale, beta=beta, linear_beta=linear_beta)
    require_absent(stage2_scatter=stage2_scatter)
    if w1_scale is None or w2_scale is None:
        raise TypeError("quantised weights need w1_scale and w2_scale")
    check_dtype("hidden_states", hidden_states, *FLOATS, _FP8, *FP4_DTYPES)
    if (hidden_states.dtype in FLOATS) != (a1_scale is None):
        raise TypeError("a1_scale must be given if, and only if, hidden_states is FP4 or FP8")

    if num_local_tokens is not None:
        num_local_tokens = num_local_tokens.flatten()[:1].int()
    # Under torch.compile an integer may be symbolic, and then equals no enum.
    arguments: dict[str, Any] = dict(
        **dict(x=hidden_states, x_scale=a1_scale, topk_weights=topk_weight, topk_ids=topk_ids),
        **dict(w1=w1, w2=w2, w1_scale=w1_scale, w2_scale=w2_scale, bias1=bias1, bias2=bias2),
        **dict(layout="shuffled", expert_mask=expert_mask, num_local_tokens=num_local_tokens),
        activation="swiglu_clamped" if activation == ActivationType.Swiglu.value else "silu",
        swiglu_limit=float(swiglu_limit or 0),
        out=output,
        out_dtype=None if dtype is None else FLOATS[dtype],
        batch_invariant=batch_invariant,
    )
    if quant_type == QuantType.per_1x32.value:
        arguments["gate_mode"] = gate_mode or "separated"
        return _on_mxfp4(arguments, quant_dtype_a, hidden_pad, intermediate_pad)
    require("gate_mode", gate_mode, "separated", None, why="with FP8 weights")
    require("quant_dtype_a", quant_dtype_a, _FP8, None, why="with FP8 weights")
    require("hidden_pad", hidden_pad, 0, why="with FP8 weights")
    require("intermediate_pad", intermediate_pad, 0, why="with FP8 weights")
    return fp8_moe(**arguments)


def _on_mxfp4(
    arguments: dict[str, Any], given: torch.dtype | None, hidden_pad: int, intermediate_pad: int
) -> torch.Tensor:
    """`given` is `quant_dtype_a`."""
    x, w1 = arguments["x"], arguments["w1"]
    if isinstance(w1, torch.Tensor) and w1.dtype == _FP8:
        raise UnsupportedError("w1 is FP8, but with per_1x32 only MXFP4 weights are supported")
    is_swiglu, interleaves = (
        arguments["activation"] != "silu",
        arguments["gate_mode"] != "separated",
    )
    is_w4a4_silu = not is_swiglu and not interleaves and given is None
    if x.dtype not in FLOATS:
        a_dtype = "mxfp8" if x.dtype == _FP8 else "mxfp4"
    elif given is not None:
        a_dtype = _FORMATS[given]
    else:
        a_dtype = usual_format(x.shape[0], is_swiglu, interleaves, arguments["batch_invariant"])
    or_bf16 = x.dtype in FLOATS and not is_w4a4_silu and given != _FP4
    arguments |= dict(a_dtype=a_dtype, or_bf16=or_bf16, scale_rule="rceil", ties="even")
    if hidden_pad or intermediate_pad:
        return padded_moe(arguments, hidden_pad, intermediate_pad, may_be_doubled=not is_w4a4_silu)
    return covered_moe(**arguments)
