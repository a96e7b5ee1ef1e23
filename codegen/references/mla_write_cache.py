"""What mla_write_cache must compute, in float64."""

import torch

from ..families.quant.reference import mxfp4_quantize_reference
from ..harness import mxfp4
from .batched_gemm import to_fp8

Tensor = torch.Tensor


def make_inputs(
    tokens: int,
    pages: int,
    page_size: int,
    kv_lora_rank: int,
    rope_dim: int,
    kv_dtype: str,
    **_: object,
) -> dict[str, Tensor]:
    """Some slots are padding, some just past the cache, and some in it only in their low half."""
    count, width = pages * page_size, kv_lora_rank + rope_dim
    slots = torch.randperm(max(count, tokens))[:tokens]
    slots[2::16], slots[4::16] = -1, count
    slots[6::16] += 1 << 32
    inputs = {"slots": slots, "kv_scale": torch.tensor([0.007])}  # A few values then saturate.
    if kv_dtype == "mxfp4":
        inputs["kv"] = torch.randint(256, [pages, page_size, width // 2])
        inputs["kv_block_scales"] = torch.randint(9, [count, width // mxfp4.BLOCK])
    return inputs


def reference(
    kv_c: Tensor,
    k_pe: Tensor,
    kv: Tensor,
    slots: Tensor,
    kv_scale: Tensor | None = None,
    kv_block_scales: Tensor | None = None,
    *,
    kv_dtype: str,
) -> tuple[Tensor, Tensor | None]:
    live = (slots >= 0) & (slots < kv.shape[0] * kv.shape[1])
    rows, slots = torch.cat([kv_c, k_pe], -1)[live], slots[live]
    if kv_block_scales is not None:
        rows, kv_block_scales[slots] = mxfp4_quantize_reference(rows)
    elif kv_dtype == "fp8_e4m3":
        rows = to_fp8(rows, kv_scale)
    kv[slots // kv.shape[1], slots % kv.shape[1]] = rows
    return kv, kv_block_scales
