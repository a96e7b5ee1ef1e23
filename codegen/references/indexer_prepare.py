"""What indexer_prepare must compute. It rounds to bf16 where separate operations would."""

import torch

from ..harness import fp8
from . import indexer_cache, indexer_write, mla_rope_cache

ROTATED = 64  # The first channels.


def make_inputs(
    tokens: int, heads: int, pages: int, page_size: int, max_position: int, **_: object
) -> dict[str, object]:
    angles = torch.arange(max_position)[:, None] / 10000 ** (torch.arange(0, ROTATED, 2) / ROTATED)
    positions = torch.randint(max_position, [tokens])
    positions[5::16], positions[6::16] = -1, max_position
    return indexer_write.make_inputs(tokens, pages, page_size) | {
        "q": torch.randn(tokens, heads, indexer_cache.CHANNELS)
        * 2 ** torch.randn(tokens, heads, 1),
        "positions": positions,
        "cos": angles.cos(),
        "sin": angles.sin(),
        "weight_scale": (indexer_cache.CHANNELS * heads) ** -0.5,
    }


def reference(
    q: torch.Tensor,
    head_weights: torch.Tensor,
    k: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    eps: float,
    weight_scale: float,
    skip_padding: bool,
    layout: str,
    neox: bool,
    pow2_scales: bool,
    **_: object,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    placed = (positions >= 0) & (positions < len(cos))
    turns = torch.complex(cos, sin)[positions * placed] * placed[:, None]
    q = rotate(q, turns[:, None], neox)
    codes, scales = fp8.quantize(q, q.shape[-1], "pow2" if pow2_scales else "reciprocal")
    out, weights = codes.double(), head_weights * scales[..., 0] * weight_scale
    if skip_padding:
        out[slots < 0] = weights[slots < 0] = torch.nan
    k = torch.nn.functional.layer_norm(k, k.shape[-1:], norm_weight, norm_bias, eps)
    k = rotate(k.bfloat16().double(), turns, neox)
    return out, weights, indexer_cache.write(cache, slots.where(placed, -1), k, layout, pow2_scales)


def rotate(x: torch.Tensor, turns: torch.Tensor, neox: bool) -> torch.Tensor:
    turned = mla_rope_cache.rotate(x[..., :ROTATED], turns, neox)
    return torch.cat([turned, x[..., ROTATED:]], -1).bfloat16()
