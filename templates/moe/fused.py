"""The dispatchers of the fused MoE layer."""

from typing import Any

import torch

from .._device.mxfp4 import FLOAT_DTYPES, check_options
from .._runtime import backend_for, checks
from .._runtime.ops import operation
from .interface import SWIGLU_LIMIT
from .kernels import KERNELS
from .launches import Call
from .operands import FLOATS, FP8, Operands, hidden_size

_NO_LIMIT = torch.finfo(torch.float32).max


def _fake_moe(x: torch.Tensor, out_dtype: str | None, **_: object) -> torch.Tensor:
    dtype = FLOAT_DTYPES[out_dtype_of(x, out_dtype)]
    return x.new_empty((*x.shape[:-1], hidden_size(x)), dtype=dtype)


@operation(
    _fake_moe, "out", destinations={"out": "x"}, laid_out=("w1", "w2", "w1_scale", "w2_scale")
)
def mxfp4_moe(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    layout: str,
    scale_rule: str,
    ties: str,
    activation: str = "silu",
    a_dtype: str = "mxfp4",
    expert_mask: torch.Tensor | None = None,
    bias1: torch.Tensor | None = None,
    bias2: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    gate_mode: str = "separated",
    swiglu_limit: float = 0.0,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    num_local_tokens: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """A whole mixture-of-experts layer over MXFP4 weights. Equal inputs give equal bits.

        gate, up = quantize(x) @ w1[e].T + bias1[e]
        h = bf16(activation(gate, up))
        out = sum over a token's experts e of weight * (quantize(h) @ w2[e].T + bias2[e])

    Args:
        x: bf16, float16 or float8_e4m3fn [tokens, hidden], or FP4 [tokens, hidden / 2]. Rows may be
            strided.
        w1: FP4 [experts, 2 * intermediate, hidden / 2], in the order that `gate_mode` gives.
        w2: FP4 [experts, hidden, intermediate / 2].
        w1_scale, w2_scale: E8M0, a row for each row of weights, with or without the expert axis.
        topk_weights: float32 [tokens, top_k].
        topk_ids: int32 or int64 [tokens, top_k]. An id that names no expert, as -1, adds nothing.
        layout: "shuffled" after `shuffle_weight` and `shuffle_scales`, otherwise "plain".
        scale_rule, ties: how `quantize` rounds, as in `mxfp4_quantize`.
        activation: "silu" is silu(gate) * up. "swiglu_clamped" is GPT-OSS's
            gate * sigmoid(1.702 * gate) * (up + 1), after clamping to gate <= 7 and |up| <= 7.
        a_dtype: what `quantize` gives, and what a quantised `x` must be. "mxfp8" needs "rceil" and
            "even". With "bf16" nothing is quantised, `scale_rule` and `ties` have no effect, and a
            float16 `x` is rounded to bf16.
        expert_mask: int32, an entry for each id: 1 if that expert is held here, else 0. The weights
            then hold those experts in order, and the others add nothing. Other values, as in an
            expert map, or more ones than there are weights, make all of the output NaN.
        bias1, bias2: float32 [experts, 2 * intermediate] and [experts, hidden]. All of the
            gate's biases come first, in either `gate_mode`.
        out: [tokens, hidden] of `out_dtype`, contiguous. It may be `x`.
        gate_mode: "separated" has all gate rows before all up rows. "interleave" alternates 16 of
            each, in `w1` and its scales, before any shuffle.
        swiglu_limit: clamps to gate <= limit and |up| <= limit. 0 keeps the activation's own.
        hidden_pad, intermediate_pad: how many of the last channels are padding, which may hold
            anything. The first is a multiple of 32, and those columns of the output are zero.
        num_local_tokens: int32 [1], on the device. Only so many tokens count; the rest give zeros.
        x_scale: E8M0 [tokens, hidden / 32], plain and contiguous, if and only if `x` is FP4 or FP8.
        out_dtype: "bf16" or "fp16". By default that of `x`, or bf16 if that is quantised. An h
            that becomes MXFP4 is first rounded to this dtype.
        batch_invariant: makes a token's bits independent of the rest of the batch. It needs a spec
            with that key, which also serves ordinary calls that have no other.
    """
    check_options(layout=layout, scale_rule=scale_rule, ties=ties)
    checks.check_choice("a_dtype", a_dtype, ("mxfp4", "mxfp8", "bf16"))
    checks.check_choice("gate_mode", gate_mode, ("separated", "interleave"))
    operands = Operands(
        *(x, x_scale, w1, w1_scale, bias1, w2, w2_scale, bias2),
        *(topk_ids, topk_weights, expert_mask, num_local_tokens, out),
    )
    keys: dict[str, Any] = dict(layout=layout, scale_rule=scale_rule, ties=ties, a_dtype=a_dtype)
    rare = {"gate_mode": gate_mode, "hidden_pad": hidden_pad, "intermediate_pad": intermediate_pad}
    keys |= rare | {"w_dtype": "mxfp4"}
    return _layer(operands, keys, activation, swiglu_limit, out_dtype, batch_invariant)


@operation(_fake_moe, "out", destinations={"out": "x"}, laid_out=("w1", "w2"))
def fp8_moe(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    layout: str,
    activation: str = "silu",
    expert_mask: torch.Tensor | None = None,
    bias1: torch.Tensor | None = None,
    bias2: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    swiglu_limit: float = 0.0,
    num_local_tokens: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """`mxfp4_moe` for FP8 weights with a scale for each 128 x 128 block, as DeepSeek's are.

    x, and h once rounded to bf16, are quantised to FP8 in groups of 128, each with the scale
    max(amax, 1e-10) * (1 / 448). Both sizes must be multiples of 128.

    Args:
        x: bf16, float16 or float8_e4m3fn [tokens, hidden]. Rows may be strided.
        w1: float8_e4m3fn [experts, 2 * intermediate, hidden], all gate rows before all up rows.
        w2: float8_e4m3fn [experts, hidden, intermediate].
        w1_scale, w2_scale: float32 [experts, rows / 128, columns / 128], never shuffled.
        layout: "shuffled" after `shuffle_weight`, otherwise "plain".
        x_scale: float32 [tokens, hidden / 128], contiguous, if and only if `x` is FP8.

    The other arguments are those of `mxfp4_moe`.
    """
    check_options(layout=layout)
    operands = Operands(
        *(x, x_scale, w1, w1_scale, bias1, w2, w2_scale, bias2),
        *(topk_ids, topk_weights, expert_mask, num_local_tokens, out),
    )
    keys = {"layout": layout, "scale_rule": "reciprocal", "ties": "even"}
    keys |= {"a_dtype": FP8, "w_dtype": FP8}
    return _layer(operands, keys, activation, swiglu_limit, out_dtype, batch_invariant)


def out_dtype_of(x: torch.Tensor, given: str | None) -> str:
    name = FLOATS.get(x.dtype, "bf16") if given is None else given
    checks.check_choice("out_dtype", name, ("bf16", "fp16"))
    return name


def own_limit(activation: str) -> float:
    """The clamp that needs no `clamp` in the spec."""
    return _NO_LIMIT if activation == "silu" else SWIGLU_LIMIT


def _layer(
    operands: Operands,
    keys: dict[str, Any],
    activation: str,
    swiglu_limit: float,
    out_dtype: str | None,
    batch_invariant: bool,
) -> torch.Tensor:
    """`keys` are those of the spec that only the weights' format decides."""
    checks.check_choice("activation", activation, ("silu", "swiglu_clamped"))
    if not swiglu_limit >= 0:
        raise ValueError(f"swiglu_limit is {swiglu_limit}; it must be positive, or 0")
    limit = min(float(swiglu_limit or own_limit(activation)), _NO_LIMIT)
    clamp = limit != own_limit(activation)
    keys = operands.check(keys["w_dtype"], keys["layout"]) | keys
    out_dtype, out = out_dtype_of(operands.x, out_dtype), operands.out
    shape = len(operands.x), keys["hidden"]
    if out is not None:
        checks.check_tensor("out", out, FLOAT_DTYPES[out_dtype], *shape, alignment=16)
    backend = backend_for(checks.common_device(**operands._asdict()))
    keys |= {"activation": activation, "clamp": clamp, "out_dtype": out_dtype}
    kernel = KERNELS.find(
        backend.target,
        keys | {"batch_invariant": bool(batch_invariant)},
        at_least="batch_invariant",
        ignoring=["scale_rule", "ties"] * (keys["a_dtype"] == "bf16") + ["clamp"] * (not clamp),
    )

    if out is None:
        out = backend.output(shape, FLOAT_DTYPES[out_dtype])
    if len(out) > 0:
        choices = (operands.topk_ids, operands.topk_weights, operands.expert_mask, operands.ids)
        call = Call(
            backend,
            kernel,
            operands.x,
            operands.x_scale,
            *choices,
            operands.num_local_tokens,
            limit,
        )
        if call.tier.sorts:
            call.sorting_gate_up(operands.w1, operands.w1_scale, operands.bias1)
        else:
            call.prepare()
            call.gate_up(operands.w1, operands.w1_scale, operands.bias1)
        call.down(operands.w2, operands.w2_scale, operands.bias2, out)
    return out
