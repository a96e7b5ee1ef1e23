"""aiter's fused MoE."""

from typing import Any

import torch

from .._runtime.checks import FP4_DTYPES, check_dtype
from ..moe import mxfp4_moe
from ..moe.engine_padding import padded_moe
from .options import ActivationType, QuantType, plain, require, require_absent

_FP4 = torch.float4_e2m1fn_x2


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
    """`mxfp4_moe` on shuffled weights, rounding as aiter does: scale rule "rceil", ties to even.

    Where aiter's activations may be bf16 or MXFP8, as for `Swiglu` or "interleave", ours are bf16.
    """
    activation, quant_type, gate_mode = map(plain, (activation, quant_type, gate_mode))
    require("activation", activation, 0, 2, why="Silu or Swiglu")
    require("quant_type", quant_type, 3, why="per_1x32")
    require("gate_mode", gate_mode, "separated", "interleave", None)
    require("doweight_stage1", doweight_stage1, False)
    require("dtype", dtype, torch.bfloat16, torch.float16, None)
    require("quant_dtype_a", quant_dtype_a, _FP4, torch.float8_e4m3fn, torch.bfloat16, None)
    require("no_combine", no_combine, False)
    require("shared_expert_id", shared_expert_id, -1)
    require_absent(shared_w1=shared_w1, shared_w1_scale=shared_w1_scale)
    require_absent(shared_w2=shared_w2, shared_w2_scale=shared_w2_scale)
    require_absent(a2_scale=a2_scale, beta=beta, linear_beta=linear_beta)
    require_absent(stage2_scatter=stage2_scatter)
    if w1_scale is None or w2_scale is None:
        raise TypeError("per_1x32 weights need w1_scale and w2_scale")
    check_dtype("hidden_states", hidden_states, torch.bfloat16, torch.float16, *FP4_DTYPES)
    is_fp4 = hidden_states.dtype in FP4_DTYPES
    if is_fp4 != (a1_scale is not None):
        raise TypeError("a1_scale must be given if, and only if, hidden_states is FP4")

    # Under torch.compile an integer may be symbolic, and then equals no enum.
    is_swiglu, interleaves = activation == ActivationType.Swiglu.value, gate_mode == "interleave"
    is_w4a4_silu = not is_swiglu and not interleaves and quant_dtype_a is None
    if num_local_tokens is not None:
        num_local_tokens = num_local_tokens.flatten()[:1].int()
    arguments: dict[str, Any] = dict(
        **dict(x=hidden_states, x_scale=a1_scale, topk_weights=topk_weight, topk_ids=topk_ids),
        **dict(w1=w1, w2=w2, w1_scale=w1_scale, w2_scale=w2_scale, bias1=bias1, bias2=bias2),
        **dict(layout="shuffled", scale_rule="rceil", ties="even", expert_mask=expert_mask),
        activation="swiglu_clamped" if is_swiglu else "silu",
        a_dtype="mxfp4" if is_w4a4_silu or is_fp4 or quant_dtype_a == _FP4 else "bf16",
        gate_mode="interleave" if interleaves else "separated",
        swiglu_limit=float(swiglu_limit or 0),
        num_local_tokens=num_local_tokens,
        out=output,
        out_dtype=None if dtype is None else "fp16" if dtype == torch.float16 else "bf16",
        batch_invariant=batch_invariant,
    )
    if hidden_pad or intermediate_pad:
        return padded_moe(arguments, hidden_pad, intermediate_pad, may_be_doubled=not is_w4a4_silu)
    return mxfp4_moe(**arguments)
