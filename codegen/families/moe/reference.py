"""The MoE layer in float64, and sorting by expert, written to be obviously right."""

from functools import partial

import torch
from torch.nn.functional import pad

from ...arithmetic import round_up
from ...harness import fp8
from ...harness.accuracy import in_slices
from ...harness.mxfp4 import BLOCK, dequantize
from ..quant.reference import mxfp4_quantize_reference

_LIMIT, _SHARPNESS = 7.0, 1.702  # Of clamped SwiGLU.
FP8_GROUPS = {"mxfp8": (BLOCK, "mx"), "fp8_e4m3": (fp8.BLOCK, "reciprocal")}  # Size and rule.


def moe_reference(
    x: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    w1_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    layout: str,
    scale_rule: str = "reciprocal",
    ties: str = "even",
    activation: str = "silu",
    a_dtype: str = "mxfp4",
    expert_mask: torch.Tensor | None = None,
    bias1: torch.Tensor | None = None,
    bias2: torch.Tensor | None = None,
    gate_mode: str = "separated",
    swiglu_limit: float = 0.0,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    num_local_tokens: torch.Tensor | None = None,
    x_scale: torch.Tensor | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """The arguments are either dispatcher's, on the CPU. Only x and h are ever rounded."""
    a_dtype = "fp8_e4m3" if w1.dtype == fp8.FP8 else a_dtype
    operand = partial(_operand, a_dtype=a_dtype, scale_rule=scale_rule, ties=ties)
    hidden, intermediate = w2.shape[1] - hidden_pad, w1.shape[1] // 2 - intermediate_pad
    is_half = out_dtype == "fp16" if out_dtype else x.dtype == torch.float16
    h_dtype = torch.float16 if is_half and a_dtype == "mxfp4" else torch.bfloat16
    if x_scale is None:
        inputs = operand(x[:, :hidden])
    elif x.dtype == fp8.FP8:
        inputs = fp8.dequantize(x, x_scale)[:, :hidden]
    else:
        inputs = dequantize(x.view(torch.uint8), x_scale.view(torch.uint8))[:, :hidden]
    if num_local_tokens is not None:
        topk_ids = topk_ids[: max(int(num_local_tokens), 0)]
    out = torch.zeros(len(x), w2.shape[1], dtype=torch.float64)
    for expert, held_id in enumerate(_held_ids(len(w1), expert_mask)):
        tokens, slots = torch.where(topk_ids == held_id)
        if len(tokens) > 0:
            both = _linear(inputs[tokens], w1, w1_scale, expert, layout)
            if gate_mode == "interleave":
                both = both.unflatten(1, (-1, 2, 16)).transpose(1, 2).flatten(1)
            gate, up = (both if bias1 is None else both + bias1[expert]).chunk(2, dim=1)
            h = _activate(gate, up, activation, swiglu_limit)[:, :intermediate]
            products = _linear(operand(h.to(h_dtype)), w2, w2_scale, expert, layout)
            products += 0 if bias2 is None else bias2[expert]
            products[:, hidden:] = 0
            out.index_add_(0, tokens, topk_weights[tokens, slots, None] * products)
    return out


mxfp4_moe_reference = moe_reference


def moe_sort_reference(
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    num_experts: int,
    block_size: int,
    *,
    expert_mask: torch.Tensor | None = None,
) -> tuple[list[int], list[float], list[int]]:
    """The defined entries of the sorted ids, their weights, and each block's expert."""
    ids: list[int] = []
    weights: list[float] = []
    experts: list[int] = []
    sentinel = topk_ids.shape[1] << 24 | len(topk_ids)
    for expert, held_id in enumerate(_held_ids(num_experts, expert_mask)):
        tokens, slots = torch.where(topk_ids == held_id)
        padding = -len(tokens) % block_size
        ids += (slots << 24 | tokens).tolist() + [sentinel] * padding
        weights += topk_weights[tokens, slots].tolist() + [0.0] * padding
        experts += [expert] * ((len(tokens) + padding) // block_size)
    return ids, weights, experts


def _held_ids(experts: int, mask: torch.Tensor | None) -> list[int]:
    return list(range(experts)) if mask is None else mask.nonzero().flatten().tolist()


def _operand(values: torch.Tensor, a_dtype: str, scale_rule: str, ties: str) -> torch.Tensor:
    blocks, width = pad(values, (0, -values.shape[1] % BLOCK)), values.shape[1]
    if a_dtype == "mxfp4":
        return dequantize(*mxfp4_quantize_reference(blocks, scale_rule, ties))[:, :width]
    if a_dtype in FP8_GROUPS:
        return fp8.dequantize(*fp8.quantize(blocks, *FP8_GROUPS[a_dtype]))[:, :width]
    return values.double()


def _activate(gate: torch.Tensor, up: torch.Tensor, activation: str, limit: float) -> torch.Tensor:
    limit = limit or (torch.inf if activation == "silu" else _LIMIT)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "silu":
        return gate * gate.sigmoid() * up
    return gate * (_SHARPNESS * gate).sigmoid() * (up + 1)


def _linear(
    values: torch.Tensor,
    weights: torch.Tensor,
    scales: torch.Tensor,
    expert: int,
    layout: str,
) -> torch.Tensor:
    _, rows, row_bytes = weights.shape
    blocks = 2 * row_bytes // BLOCK
    codes = weights[expert].view(torch.uint8)
    if layout == "shuffled":
        codes = codes.view(rows // 16, -1, 16, 16).transpose(1, 2).reshape(rows, row_bytes)
    if weights.dtype == fp8.FP8:
        return values @ fp8.dequantize_blocks(codes, scales[expert]).T
    scales = scales.view(torch.uint8).flatten(0, -2)[expert * rows : (expert + 1) * rows]
    if layout == "shuffled":
        tiles = scales.view(rows // 32, round_up(blocks, 8) // 8, 4, 16, 2, 2)
        scales = tiles.permute(0, 5, 3, 1, 4, 2).reshape(rows, -1)[:, :blocks]
    return in_slices(
        lambda *part: values @ dequantize(*part)[:, : values.shape[1]].T, codes, scales
    )
