"""aiter's writers of MLA's cache. A scale is ignored for a 16-bit cache or query."""

from typing import Any

import torch

from .built_in import mla_absorb_cache, mla_rope_cache, mla_write_cache
from .options import require, require_absent

Tensor = torch.Tensor
Results = tuple[Tensor, Tensor, Tensor, Tensor]  # The query, nothing, the rotated key, nothing.

_FP8 = torch.float8_e4m3fn


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
) -> None:
    """Tokens past the end of `slot_mapping` are padding."""
    require("kv_cache_dtype", kv_cache_dtype, "auto", "bfloat16", "float16", "fp8", "fp8_e4m3")
    kv_c, k_pe, kv = _keys(kv_c, k_pe, kv_cache, slot_mapping)
    if (kv.dtype == _FP8) != kv_cache_dtype.startswith("fp8"):
        raise TypeError(f"kv_cache is {kv_cache.dtype}, but kv_cache_dtype is {kv_cache_dtype!r}")
    mla_write_cache(kv_c, k_pe, kv, slot_mapping, scale)


def fused_qk_rope_concat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    q_out: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    q_scale: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    is_neox: bool,
    is_nope_first: bool,
    compute_all_q_rope: bool = False,
) -> None:
    """A negative slot leaves its token's `q_out` alone, unless `compute_all_q_rope`.

    Tables of one row serve every position: vLLM passes those for a model without RoPE.
    """
    tokens, q_out = slot_mapping.shape[0], _fp8_if_bytes(q_out)
    if len(cos_cache) == 1:
        cos_cache, sin_cache = (t.expand(2**31 - 1, *t.shape[1:]) for t in (cos_cache, sin_cache))
    mla_rope_cache(
        *(q_nope[:tokens], q_pe[:tokens], *_keys(kv_c, k_pe, kv_cache, slot_mapping), slot_mapping),
        *_angles(positions[:tokens], cos_cache, sin_cache, q_pe, is_neox),
        kv_scale=k_scale,
        q_scale=q_scale,
        skip_padding=not compute_all_q_rope,
        neox=is_neox,
        fp8_out=q_out.dtype == _FP8,
        rope_first=not is_nope_first,
        out=q_out[:tokens],
    )


def fused_qk_rope_cat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    k_nope: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Tensor | float | None,
    is_neox: bool,
    num_decode_toks_for_zeros: int = 0,
    apply_scale: bool = True,
    q_out: Tensor | None = None,
    decode_q_pe_out: Tensor | None = None,
    k_pe_out: Tensor | None = None,
    q_out_dtype: torch.dtype | None = None,
    shuffled_kv_cache: bool = False,
    upcast_operand: bool = False,
) -> Results:
    """aiter's Triton form. An FP8 query is not scaled."""
    require("shuffled_kv_cache", shuffled_kv_cache, False)
    require_absent(decode_q_pe_out=decode_q_pe_out)
    return _triton_call(
        mla_rope_cache,
        (q_nope, q_pe),
        (k_nope, k_pe, kv_cache, slot_mapping, pos, cos, sin),
        k_scale if apply_scale else None,
        is_neox,
        (q_out_dtype or q_nope.dtype) if q_out is None else q_out.dtype,
        num_decode_toks_for_zeros,
        out=q_out,
        k_pe_out=None if k_pe_out is None else _one_head(k_pe_out)[: slot_mapping.shape[0]],
    )


def fused_fp8_bmm_rope_cat_and_cache_mla(
    q_nope: Tensor,
    w_k: Tensor,
    w_k_scale: Tensor,
    q_pe: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    group_size: int = 128,
    transpose_bm: bool = True,
    config: object = None,
    k_scale: Tensor | float | None = None,
    is_neox: bool = False,
    q_out_dtype: torch.dtype | None = torch.bfloat16,
    num_decode_toks_for_zeros: int = 0,
) -> Results:
    """`q_nope` is [heads, tokens, K], and is quantised to FP8."""
    require("group_size", group_size, 128)
    return _triton_call(
        mla_absorb_cache,
        (q_nope.transpose(0, 1), q_pe, w_k),
        (k_nope, k_rope, kv_cache, slot_mapping, positions, cos, sin),
        *(k_scale, is_neox, q_out_dtype or torch.bfloat16, num_decode_toks_for_zeros),
        w_scale=w_k_scale,
        quantize_x=True,
    )


def fused_fp4_bmm_rope_cat_and_cache_mla(
    q_nope: Tensor,
    w_k: Tensor,
    w_k_scale: Tensor,
    q_pe: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    y: Tensor | None = None,
    transpose_bm: bool = True,
    prequant: bool = True,
    y_scale: Tensor | None = None,
    config: object = None,
    k_scale: Tensor | float | None = None,
    is_neox: bool = False,
    q_out_dtype: torch.dtype | None = None,
    num_decode_toks_for_zeros: int = 0,
) -> Results:
    """`q_nope` is [heads, tokens, K], and is quantised to MXFP4. aiter ignores `y` too."""
    require("prequant", prequant, True)
    require_absent(y_scale=y_scale)
    return _triton_call(
        mla_absorb_cache,
        (q_nope.transpose(0, 1), q_pe, w_k),
        (k_nope, k_rope, kv_cache, slot_mapping, positions, cos, sin),
        *(k_scale, is_neox, q_out_dtype or q_nope.dtype, num_decode_toks_for_zeros),
        block_scales=w_k_scale,
        quantize_x=True,
    )


def _triton_call(
    function: Any,
    queries: tuple[Tensor, ...],
    keys: tuple[Tensor, ...],
    k_scale: Tensor | float | None,
    neox: bool,
    dtype: torch.dtype,
    zero_tokens: int,
    **options: Any,
) -> Results:
    q_pe, (kv_c, k_pe, kv_cache, slots, positions, cos, sin) = queries[1], keys
    require("num_decode_toks_for_zeros", zero_tokens, 0)
    require("q_out_dtype", dtype, q_pe.dtype, _FP8)
    if k_scale is not None and not isinstance(k_scale, Tensor):
        k_scale = q_pe.new_full([1], k_scale, dtype=torch.float32)
    q, rotated = function(
        *(*queries, *_keys(kv_c, k_pe, kv_cache, slots), slots),
        *_angles(positions[: slots.shape[0]], cos, sin, q_pe, neox),
        kv_scale=k_scale,
        keep_k_pe=True,
        neox=neox,
        fp8_out=dtype == _FP8,
        **options,
    )
    heads = q_pe.shape[1]
    no_q_pe, no_zeros = (q_pe.new_empty(0, heads, one.shape[-1]) for one in (k_pe, kv_c))
    return q, no_q_pe, rotated.unsqueeze(1), no_zeros


def _keys(
    kv_c: Tensor, k_pe: Tensor, cache: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    cache = cache.squeeze(2) if cache.dim() == 4 else cache
    tokens = slots.shape[0]
    return _one_head(kv_c)[:tokens], _one_head(k_pe)[:tokens], _fp8_if_bytes(cache)


def _angles(
    positions: Tensor, cos: Tensor, sin: Tensor, q_pe: Tensor, neox: bool
) -> tuple[Tensor, Tensor, Tensor]:
    cos, sin = (table.squeeze((1, 2)) if table.dim() == 4 else table for table in (cos, sin))
    if cos.shape[-1] == q_pe.shape[-1]:  # Each angle twice.
        require("is_neox", bool(neox), True, why="with tables as wide as q_pe")
        cos, sin = cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
    return positions, cos, sin


def _one_head(x: Tensor) -> Tensor:
    return x.squeeze(1) if x.dim() == 3 else x


def _fp8_if_bytes(x: Tensor) -> Tensor:
    return x.view(_FP8) if x.dtype == torch.uint8 else x
