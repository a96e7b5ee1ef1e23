"""aiter's functions for sparse attention's indexer."""

import torch

from .._runtime.checks import check_dtype, check_shape
from .built_in import indexer_logits, indexer_prepare, indexer_topk, indexer_write
from .options import require

_CHANNELS = 128
_KEY_BYTES = _CHANNELS + 4  # With its scale.


def indexer_k_quant_and_cache(
    k: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    quant_block_size: int,
    scale_fmt: str | None,
    preshuffle: bool = False,
) -> None:
    """Of `k` and `slot_mapping`, the shorter counts."""
    require("quant_block_size", quant_block_size, _CHANNELS)
    indexer_write(
        (k.squeeze(1) if k.dim() == 3 else k)[: len(slot_mapping)],
        _pages(kv_cache),
        slot_mapping[: len(k)],
        page_size=kv_cache.shape[1],
        layout=_layout(preshuffle),
        pow2_scales=scale_fmt == "ue8m0",
    )


def indexer_qk_rope_quant_and_cache(
    q: torch.Tensor,
    q_out: torch.Tensor,
    weights: torch.Tensor,
    weights_out: torch.Tensor,
    k: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    norm_weight: torch.Tensor,
    norm_bias: torch.Tensor,
    positions: torch.Tensor,
    cos_cache: torch.Tensor,
    sin_cache: torch.Tensor,
    epsilon: float,
    quant_block_size: int,
    scale_fmt: str | None,
    weights_scale: float,
    preshuffle: bool = False,
    is_neox: bool = True,
    compute_all_q_rope: bool = False,
) -> None:
    """Unless `compute_all_q_rope`, a token with a negative slot has nothing written at all."""
    require("quant_block_size", quant_block_size, _CHANNELS)
    tokens = min(len(k), len(slot_mapping))
    indexer_prepare(
        q[:tokens],
        weights[:tokens],
        k[:tokens],
        _pages(kv_cache),
        slot_mapping[: len(k)],
        positions[:tokens],
        norm_weight,
        norm_bias,
        cos_cache.flatten(1),
        sin_cache.flatten(1),
        page_size=kv_cache.shape[1],
        layout=_layout(preshuffle),
        neox=bool(is_neox),
        pow2_scales=scale_fmt == "ue8m0",
        eps=epsilon,
        weight_scale=weights_scale,
        skip_padding=not compute_all_q_rope,
        out=q_out[:tokens],
        weights=weights_out[:tokens],
    )


def deepgemm_fp8_paged_mqa_logits(
    q_fp8: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    out_logits: torch.Tensor,
    context_lens: torch.Tensor,
    kv_indices: torch.Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
    VarCtxSchedule: torch.Tensor | None = None,
) -> None:
    """Columns that a query does not see are left as they were."""
    check_shape("q_fp8", q_fp8, "requests", "queries", "heads", _CHANNELS)
    requests, queries = q_fp8.shape[:2]
    cache = _pages(kv_cache)
    require("KVBlockSize", KVBlockSize, kv_cache.shape[1], why="the cache's page size")
    indexer_logits(
        q_fp8,
        cache,
        (weights.squeeze(2) if weights.dim() == 3 else weights)[: requests * queries],
        _lengths(context_lens, requests),
        kv_indices[:requests],
        width=max_model_len,
        page_size=KVBlockSize,
        layout=_layout(Preshuffle),
        out=out_logits[: requests * queries][..., :max_model_len],
    )


def top_k_per_row_decode(
    logits: torch.Tensor,
    next_n: int,
    seqLens: torch.Tensor,
    indices: torch.Tensor,
    numRows: int,
    stride0: int,
    stride1: int,
    k: int = 2048,
    stable: bool = False,
) -> None:
    """The result is always the stable one."""
    check_shape("logits", check_dtype("logits", logits, torch.float32), "rows", "width")
    if numRows > 1:
        require("stride0", stride0, logits.stride(0), why="that of logits")
    require("stride1", stride1, 1)
    lengths = _lengths(seqLens, numRows // max(next_n, 1))
    indexer_topk(logits[:numRows], lengths, k=k, queries=next_n, out=indices[:numRows])


def _lengths(lengths: torch.Tensor, requests: int) -> torch.Tensor:
    """One for each request, from a buffer that may be longer, or a column."""
    return (lengths.flatten() if lengths.shape[1:] == (1,) else lengths)[:requests]


def _pages(kv_cache: torch.Tensor) -> torch.Tensor:
    """The bytes of each page, from [pages, page_size, 132] or [pages, page_size, 1, 132]."""
    check_dtype("kv_cache", kv_cache, torch.uint8, torch.float8_e4m3fn)
    heads = [1] * (kv_cache.dim() == 4)
    check_shape("kv_cache", kv_cache, "pages", "page_size", *heads, _KEY_BYTES)
    if not kv_cache[:1].is_contiguous():
        raise ValueError(f"kv_cache has strides {kv_cache.stride()}; each page must be contiguous")
    return kv_cache.view(torch.uint8).flatten(1)


def _layout(preshuffle: bool) -> str:
    return "shuffled" if preshuffle else "plain"
