"""Seeded inputs for an MoE kernel. Experts that no token chooses are never written."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from ...arithmetic import round_up
from ...harness import fp8
from ...harness.mxfp4 import BLOCK
from ..quant.reference import NAN_SCALE, mxfp4_quantize_reference, shuffle_scales_reference
from .reference import FP8_GROUPS
from .spec import FP8, MoeSpec

_CODE_DEVIATION = 2.93  # Of FP4 codes drawn evenly.
_FP8_DEVIATION = 100  # Of FP8 weights, as their quantiser leaves them.
_LIMIT = 1.25  # Low enough that clamping matters.


def layer(package: ModuleType, spec: MoeSpec) -> Callable[..., torch.Tensor]:
    """The dispatcher that takes `make_inputs`."""
    return getattr(package, spec.function)


def route(spec: MoeSpec, tokens: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and weights of a softmax router, as amd-moe-mxfp4 has them.

    An odd expert out is shared: it has the last id, every token's last slot, and weight 1.
    """
    shared = spec.experts % 2 if spec.top_k > 1 else 0
    routed, chosen = spec.experts - shared, min(spec.top_k, spec.experts) - shared
    scores = torch.randn(tokens, routed, generator=torch.Generator().manual_seed(seed)).softmax(-1)
    ids = torch.full((tokens, spec.top_k), -1, dtype=torch.int32)
    weights = torch.ones(tokens, spec.top_k)
    weights[:, :chosen], ids[:, :chosen] = scores.topk(chosen)
    if shared:
        ids[:, -1] = routed
    return ids, weights


def route_runs(
    spec: MoeSpec, tokens: int, runs: Sequence[int], seed: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids under which the last experts have `runs` rows, each at most `tokens`, and weights.

    The weights are of one size, so that no expert's error hides behind another's.
    """
    random = torch.Generator().manual_seed(seed)
    ids = torch.full((spec.top_k * tokens,), -1, dtype=torch.int32)
    ids[: sum(runs)] = spec.experts - 1 - torch.repeat_interleave(torch.tensor(runs))
    slots = torch.rand(tokens, spec.top_k, generator=random).argsort()
    ids = ids.view(-1, tokens).T[torch.randperm(tokens, generator=random)].gather(1, slots)
    return ids, (1 + torch.rand(ids.shape, generator=random)) / 8


def make_inputs(
    spec: MoeSpec,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    expert_mask: torch.Tensor | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Keyword arguments for the dispatcher and the reference, on the CPU."""
    random = torch.Generator().manual_seed(seed)
    held = torch.arange(spec.experts) if expert_mask is None else expert_mask.nonzero().flatten()
    used = torch.isin(held, topk_ids).nonzero().flatten().tolist()
    hidden_pad = torch.arange(spec.hidden) >= spec.hidden - spec.hidden_pad
    inner_pad = torch.arange(spec.intermediate) >= spec.intermediate - spec.intermediate_pad
    w1_pad = inner_pad.view(-1, 16 if spec.gate_mode == "interleave" else spec.intermediate)
    weights = _fp8_weights if spec.w_dtype == FP8 else _weights
    w1, w1_scale = weights(spec, w1_pad.repeat(1, 2).flatten(), hidden_pad, used, random)
    w2, w2_scale = weights(spec, hidden_pad, inner_pad, used, random)
    x = torch.randn(len(topk_ids), spec.hidden, generator=random).masked_fill(hidden_pad, torch.nan)
    if spec.operand_bits == 8:  # Otherwise nearly all groups would have the same scale.
        x *= 2 ** (
            1 - 3 * torch.rand(len(x), spec.hidden // 64, generator=random)
        ).repeat_interleave(64, 1)
    inputs: dict[str, Any] = {
        "x": x.half() if spec.x_dtype == "fp16" else x.bfloat16(),
        **{"w1": w1, "w2": w2, "w1_scale": w1_scale, "w2_scale": w2_scale},
        **{"topk_weights": topk_weights, "topk_ids": topk_ids, "expert_mask": expert_mask},
    }
    if spec.bias:
        # The first is wide enough that clamping matters.
        inputs["bias1"] = 4 * torch.randn(w1.shape[:2], generator=random)
        inputs["bias2"] = torch.randn(w2.shape[:2], generator=random)
        inputs["bias1"][:, inner_pad.repeat(2)] = inputs["bias2"][:, hidden_pad] = torch.nan
    if spec.x_dtype == "mxfp4":
        inputs["x"], inputs["x_scale"] = mxfp4_quantize_reference(x)
    elif spec.takes_codes:
        inputs["x"], scales = fp8.quantize(x, *FP8_GROUPS[spec.x_dtype])
        inputs["x_scale"] = scales if spec.x_dtype == FP8 else fp8.to_e8m0(scales)
    if spec.clamp:
        inputs["swiglu_limit"] = _LIMIT
    if spec.x_dtype == "fp16":
        inputs["out_dtype"] = spec.out_dtype
    options = ["layout", "activation"] + ["scale_rule", "ties", "a_dtype"] * (spec.w_dtype != FP8)
    options += [key for key in spec.options if key not in ("clamp", "x_dtype", "w_dtype")]
    return inputs | {key: getattr(spec, key) for key in options}


def _weights(
    spec: MoeSpec,
    row_pad: torch.Tensor,
    column_pad: torch.Tensor,
    used: Sequence[int],
    random: torch.Generator,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales under which products keep their inputs' size. Padding holds NaN."""
    rows, width = len(row_pad), len(column_pad)
    shuffled, blocks = spec.layout == "shuffled", width // BLOCK
    # Memory that is never written is never committed, so unused experts cost nothing.
    codes = torch.empty(spec.experts, rows, width // 2, dtype=torch.uint8)
    scales = torch.empty(
        spec.experts, rows, round_up(blocks, 8 if shuffled else 1), dtype=torch.uint8
    )
    middle = 127 + math.floor(-math.log2(_CODE_DEVIATION * math.sqrt(width)))
    for expert in used:
        codes[expert].view(torch.int64).random_(-(2**63), None, generator=random)
        own = torch.randint(
            middle - 1, middle + 2, (rows, blocks), generator=random, dtype=torch.uint8
        )
        own[row_pad] = own[:, column_pad[::BLOCK]] = NAN_SCALE
        scales[expert] = shuffle_scales_reference(own, NAN_SCALE)[:rows] if shuffled else own
    return codes, scales.flatten(0, 1)


def _fp8_weights(
    spec: MoeSpec,
    row_pad: torch.Tensor,
    column_pad: torch.Tensor,
    used: Sequence[int],
    random: torch.Generator,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `_weights`, with scales that are no powers of two. Those of unused experts are NaN."""
    rows, width = len(row_pad), len(column_pad)
    codes = torch.empty(spec.experts, rows, width, dtype=fp8.FP8)
    scales = torch.full((spec.experts, rows // fp8.BLOCK, width // fp8.BLOCK), torch.nan)
    for expert in used:
        values = torch.randn(rows, width, generator=random).mul_(_FP8_DEVIATION)
        codes[expert] = values.clamp_(-fp8.LARGEST, fp8.LARGEST)
        spread = 2 ** (0.5 - 2 * torch.rand(scales.shape[1:], generator=random))
        scales[expert] = spread / (_FP8_DEVIATION * math.sqrt(width))
    return codes, scales
