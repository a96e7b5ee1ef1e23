"""aiter's MLA decode."""

import math

import torch

from .._runtime.checks import UnsupportedError, check_dtype
from ..mla import mla_decode
from .options import require, require_absent


class _Unstated(int):
    """aiter's default for an argument, where the call did not spell it out."""


_NO_PAGE_SIZE = _Unstated(1)


def mla_decode_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    o: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_last_page_lens: torch.Tensor | None,
    max_seqlen_q: int,
    page_size: int = _NO_PAGE_SIZE,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float | None = 0.0,
    num_kv_splits: object = None,
    num_kv_splits_indptr: object = None,
    work_meta_data: object = None,
    work_indptr: object = None,
    work_info_set: object = None,
    reduce_indptr: object = None,
    reduce_final_map: object = None,
    reduce_partial_map: object = None,
    q_scale: torch.Tensor | None = None,
    kv_scale: torch.Tensor | None = None,
    intra_batch_mode: object = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: object = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`mla_decode` into `o`. Returns `o`, where aiter returns scratch, and the LSE if asked for."""
    require("logit_cap", max(logit_cap or 0, 0), 0)
    require("nhead_kv", nhead_kv, 1)
    require("return_logits", return_logits, False)
    if not isinstance(page_size, _Unstated):
        require("page_size", page_size, kv_buffer.shape[1], why="kv_buffer's second size")
    if max_seqlen_q > 1:  # A lone query sees every key, under any mask.
        require("cp_world_size", cp_world_size, 1, why="with several queries per request")
    if kv_buffer.dtype == torch.uint8:  # To aiter that is a cache with scales inside each page.
        raise TypeError("kv_buffer has dtype uint8; view FP8 as torch.float8_e4m3fn")
    result = mla_decode(
        q,
        kv_buffer,
        qo_indptr,
        kv_indptr,
        kv_indices,
        sm_scale=1 / math.sqrt(q.shape[-1]) if sm_scale is None else sm_scale,
        q_scale=q_scale,
        kv_scale=kv_scale,
        kv_last_page_lens=kv_last_page_lens,
        max_q_len=max_seqlen_q,
        kv_lora_rank=o.shape[-1],
        out=o,
        return_lse=return_lse,
        causal=bool(causal),
        batch_invariant=isinstance(num_kv_splits, int) and num_kv_splits == 1,
    )
    return result if isinstance(result, tuple) else (o, None)


def mla_gluon(
    q_nope: torch.Tensor,
    q_pe: torch.Tensor | None,
    kv_c: torch.Tensor,
    o: torch.Tensor,
    page_table: torch.Tensor,
    seq_info: torch.Tensor,
    sm_scale: float,
    k_pe: torch.Tensor | None = None,
    kv_pe_offset: int = 512,
    use_2d_view: bool = True,
    kv_scale: float | torch.Tensor = 1.0,
    min_kv_seq_len: object = 1,
    return_lse: bool = False,
    has_pe: bool = True,
    attn_sink: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`mla_decode` into `o`, on queries of [batch, heads, D] or [batch, queries, heads, D].

    `page_table` is `kv_indices`. `seq_info` is `kv_lens` with `use_2d_view`, and else `kv_indptr`.
    The LSE is [batch, queries, heads].
    """
    if has_pe:  # Otherwise aiter ignores these, and `use_2d_view`.
        require_absent(k_pe=None if k_pe is kv_c else k_pe)
        require("kv_pe_offset", kv_pe_offset, q_nope.shape[-1], why="q_nope's last size")
    check_dtype("q_nope", q_nope, torch.bfloat16, torch.float16)
    scale = kv_scale if isinstance(kv_scale, torch.Tensor) else None
    if scale is None and kv_c.dtype == torch.float8_e4m3fn:
        scale = kv_c.new_full((), float(kv_scale), dtype=torch.float32)
    elif scale is None:
        require("kv_scale", kv_scale, 1, why="for a 16-bit cache")
    queries = q_nope.shape[1] if q_nope.dim() == 4 else 1
    is_table = use_2d_view and has_pe
    result = mla_decode(
        _by_token("q_nope", q_nope),
        _by_slot("kv_c", kv_c),
        None,
        None if is_table else seq_info,
        page_table,
        sm_scale=sm_scale,
        kv_scale=scale,
        max_q_len=queries,
        kv_lora_rank=q_nope.shape[-1],
        out=_by_token("o", o),
        return_lse=return_lse,
        sinks=attn_sink,
        q_rope=_by_token("q_pe", check_dtype("q_pe", q_pe, q_nope.dtype)) if has_pe else None,
        kv_lens=seq_info if is_table else None,
    )
    return o, result[1].unflatten(0, (len(q_nope), queries)) if return_lse else None


def sparse_mla_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    softmax_scale: float,
    *,
    kv_scale: torch.Tensor | None = None,
    kv_lora_rank: int = 512,
    qk_rope_head_dim: int = 64,
    has_invalid: object = False,
    dot_precision: object = "bf16",
    q_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    attn_sink: torch.Tensor | None = None,
    extra_kv: torch.Tensor | None = None,
    extra_indptr: torch.Tensor | None = None,
    extra_indices: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`mla_decode` with each token as a request, over its own list of slots."""
    require_absent(extra_kv=extra_kv, extra_indptr=extra_indptr, extra_indices=extra_indices)
    require("qk_rope_head_dim", qk_rope_head_dim, q.shape[-1] - kv_lora_rank, why="the rest of q")
    result = mla_decode(
        q,
        _by_slot("kv_buffer", kv_buffer),
        None,
        kv_indptr,
        kv_indices,
        sm_scale=softmax_scale,
        q_scale=q_scale,
        kv_scale=kv_scale,
        kv_lora_rank=kv_lora_rank,
        out=out,
        return_lse=return_lse,
        sinks=attn_sink,
    )
    return result if isinstance(result, tuple) else (result, None)


def _by_slot(name: str, cache: torch.Tensor) -> torch.Tensor:
    """A view of [slots, W], or of [pages, page_size, W] or the like, as [slots, 1, W]."""
    check_dtype(name, cache, torch.bfloat16, torch.float16, torch.float8_e4m3fn)
    while cache.dim() > 2:
        cache = _merged(name, cache)
    return cache.unsqueeze(1)


def _by_token(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """A view of [batch, queries, heads, D] as [tokens, heads, D]."""
    return _merged(name, tensor) if tensor.dim() == 4 else tensor


def _merged(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Flattens the first two dimensions, and never by a copy."""
    if min(tensor.shape[:2]) > 1 and tensor.stride(0) != tensor.shape[1] * tensor.stride(1):
        raise UnsupportedError(
            f"{name} has strides {tensor.stride()}; its tokens must be evenly spaced"
        )
    return tensor.flatten(0, 1)


def get_mla_metadata_info_v1(
    *args: object, **kwargs: object
) -> tuple[tuple[int | tuple[int, int], torch.dtype], ...]:
    """The size and dtype of aiter's six work tensors. Nothing reads them, so each has one row."""
    return (2, torch.uint64), *((size, torch.int32) for size in (1, (1, 8), 1, (1, 2), 1))


def get_mla_metadata_v1(*args: object, **kwargs: object) -> None:
    """Does nothing: `mla_decode` divides the batch inside its kernel."""
