"""What mla_absorb_cache must compute, in float64."""

from typing import Any

import torch

from . import batched_gemm, mla_rope_cache

Tensor = torch.Tensor


def make_inputs(heads: int, nope_dim: int, w_dtype: str, **sizes: Any) -> dict[str, Tensor]:
    weights = batched_gemm.make_weights(heads, sizes["kv_lora_rank"], nope_dim, w_dtype)
    return weights | mla_rope_cache.make_inputs(**sizes)


def reference(
    q_nope: Tensor,
    w: Tensor,
    w_scale: Tensor | None = None,
    block_scales: Tensor | None = None,
    *,
    kv_dtype: str,
    quantize_x: bool = False,
    **others: Any,
) -> tuple[Tensor | None, ...]:
    absorbed = batched_gemm.reference(q_nope, w, w_scale, block_scales, quantize_x=quantize_x)
    return mla_rope_cache.reference(absorbed, kv_dtype=kv_dtype, **others)
