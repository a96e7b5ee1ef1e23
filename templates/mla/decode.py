"""The MLA decode dispatcher."""

import operator
from collections.abc import Mapping
from ctypes import c_int64
from typing import Any

import torch

from .._runtime import Launch, backend_for, checks
from .._runtime.ops import operation
from .._runtime.table import Kernel
from .interface import (
    COUNTER_STRIDE,
    GROUP_ROWS,
    ROW_STATS_BYTES,
    TILE_TOKENS,
    DecodeArguments,
    OptionArguments,
)
from .kernels import KERNELS, Plan
from .operands import (
    DTYPE_NAMES,
    FLOATS,
    check_kv_scale,
    check_lists,
    check_operands,
    check_table,
    count_requests,
)

_MOST_TOKENS = 2**30 - 1024  # Keeps a sequence's indices, and a few tiles more, within 4 GiB.
_MOST_TILES = 2**30 - 1  # Some kernels have tiles of half the size.


def _out_dtype(q: torch.Tensor, kv: torch.Tensor, out: torch.Tensor | None) -> torch.dtype:
    if out is not None:
        return out.dtype
    return torch.float16 if torch.float16 in (q.dtype, kv.dtype) else torch.bfloat16


def _fake_decode(
    q: torch.Tensor, kv: torch.Tensor, kv_lora_rank: int, return_lse: bool, **_: object
) -> object:
    out = q.new_empty((*q.shape[:2], kv_lora_rank), dtype=_out_dtype(q, kv, None))
    return (out, q.new_empty(q.shape[:2], dtype=torch.float32)) if return_lse else out


@operation(_fake_decode, "out", "lse")
def mla_decode(
    q: torch.Tensor,
    kv: torch.Tensor,
    qo_indptr: torch.Tensor | None,
    kv_indptr: torch.Tensor | None,
    kv_indices: torch.Tensor | None = None,
    *,
    sm_scale: float,
    q_scale: torch.Tensor | None = None,
    kv_scale: torch.Tensor | None = None,
    kv_last_page_lens: torch.Tensor | None = None,
    max_q_len: int = 1,
    kv_lora_rank: int = 512,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    causal: bool = True,
    sinks: torch.Tensor | None = None,
    q_rope: torch.Tensor | None = None,
    kv_lens: torch.Tensor | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention of each request's last few tokens over its latent cache, in one launch.

    Keys are all W channels of a cached token; values are its first `kv_lora_rank`.

    Args:
        q: [tokens, heads, W], bf16, float16 or float8_e4m3fn. Tokens and heads may be strided.
        kv: [slots, 1, W] or [pages, page_size, 1, W]: bf16, float16, float8_e4m3fn, or MXFP4
            with W halved (uint8 or float4_e2m1fn_x2, even channels in the low nibble). Pages and
            slots may be strided.
        qo_indptr: int32 [requests + 1]. Request b owns tokens qo_indptr[b] to qo_indptr[b + 1].
            With None, every request has `max_q_len` tokens.
        kv_indptr: int32 [>= requests + 1], the same for its pages. None with `kv_lens`.
        kv_indices: int32, the pages that kv_indptr counts. Without it they lie in order in `kv`.
            An entry of -1 is skipped.
        sm_scale: multiplies the scores.
        q_scale: one float32, needed for an FP8 `q` and otherwise ignored.
        kv_scale: one float32 for an FP8 cache; E8M0 [>= slots, >= W / 32], with any row stride,
            or shaped like the cache, for MXFP4; otherwise ignored.
        kv_last_page_lens: int32 [>= requests], the tokens in each last page, unless pages hold 1.
        max_q_len: the most tokens that a request has.
        out: bf16 or float16 [tokens, heads, kv_lora_rank], contiguous. A new one is float16 if `q`
            or `kv` is.
        return_lse: also return the scores' log-sum-exp, float32 [tokens, heads], in base e.
        causal: whether the tokens that follow a query are hidden from it.
        sinks: float32 [heads]. Each is one more score, unscaled, whose value is zero.
        q_rope: [tokens, heads, W - kv_lora_rank], strided like `q`, which then has only the rest.
        kv_lens: int32 [>= requests], the tokens in each sequence. `kv_indices` is then a page
            table, [>= requests, pages] with any row stride.
        batch_invariant: makes a request's bits independent of the rest of the batch, by never
            splitting a sequence between workgroups. That is slow for few long requests.

    Returns:
        `out`, or (`out`, lse). A token that sees nothing, or belongs to no request, gives 0 and
        -inf. Faults that only the device can see give NaN for that request: more than
        `max_q_len` tokens, or pages outside `kv_indices` or `kv`.
    """
    max_q_len, kv_lora_rank = operator.index(max_q_len), operator.index(kv_lora_rank)
    q_dtype, kv_dtype, page_size = check_operands(q, q_rope, kv, kv_lora_rank)
    tokens, heads, _ = q.shape
    width = kv.shape[-1] * (2 if kv_dtype == "mxfp4" else 1)
    q_scale = q_scale if q_dtype == "fp8_e4m3" else None
    kv_scale = None if kv_dtype in FLOATS else kv_scale
    last_page_lens = kv_last_page_lens if page_size > 1 and kv_lens is None else None
    if q_dtype == "fp8_e4m3":
        checks.check_scalar("q_scale", q_scale)
    scale_page_pitch, scale_pitch = check_kv_scale(kv_scale, kv_dtype, len(kv), page_size, width)
    requests = count_requests(qo_indptr, tokens, max_q_len)
    if kv_lens is None:
        check_lists(requests, kv_indptr, kv_indices, last_page_lens, page_size)
        table, listed_pages = (0, 0), len(kv if kv_indices is None else kv_indices)
    else:
        table = check_table(requests, kv_indptr, kv_indices, kv_lens)
        listed_pages = requests * max(table)
    if listed_pages * page_size > _MOST_TOKENS:
        name = "kv" if kv_indices is None else "kv_indices"
        raise ValueError(
            f"{name} covers {listed_pages * page_size} tokens; the limit is {_MOST_TOKENS}"
        )
    if sinks is not None:
        checks.check_tensor("sinks", sinks, torch.float32, heads)
    if out is not None:
        checks.check_dtype("out", out, *FLOATS.values())
        checks.check_tensor("out", out, out.dtype, tokens, heads, kv_lora_rank, alignment=16)
    backend = backend_for(
        checks.common_device(
            q=q,
            kv=kv,
            qo_indptr=qo_indptr,
            kv_indptr=kv_indptr,
            kv_indices=kv_indices,
            q_scale=q_scale,
            kv_scale=kv_scale,
            kv_last_page_lens=last_page_lens,
            out=out,
            sinks=sinks,
            q_rope=q_rope,
            kv_lens=kv_lens,
        )
    )
    out_dtype = _out_dtype(q, kv, out)
    keys = {
        "heads": heads,
        "q_dtype": q_dtype,
        "kv_dtype": kv_dtype,
        "page_size": page_size,
        "kv_lora_rank": kv_lora_rank,
        "rope_dim": width - kv_lora_rank,
        "max_q_len": max_q_len,
        "out_dtype": DTYPE_NAMES[out_dtype],
        "causal": bool(causal) or (max_q_len == 1 and not batch_invariant),
        "sinks": sinks is not None,
        "split_q": q_rope is not None,
        "uniform_q": qo_indptr is None,
        "strided_kv": not kv.is_contiguous() or scale_page_pitch != page_size * scale_pitch,
        "page_table": kv_lens is not None,
    }
    kernel = _find_kernel(backend.target, keys, batch_invariant)

    if out is None:
        out = backend.output((tokens, heads, kv_lora_rank), out_dtype)
    lse = backend.output((tokens, heads), torch.float32) if return_lse else None
    if tokens > 0:
        plan, sweep_rows = kernel.plan, kernel.plan.row_groups * GROUP_ROWS
        sweeps = -(-heads * max_q_len // sweep_rows)
        most_tiles = (listed_pages * page_size // TILE_TOKENS + requests) * sweeps
        if most_tiles > _MOST_TILES:
            raise ValueError(
                f"{sweeps} sweeps over {listed_pages * page_size} tokens are too many for one call"
            )
        workgroups = max(1, min(plan.workgroups, plan.resident * backend.compute_units, most_tiles))
        # A gang has a member for each sweep of the mean request.
        mean_q_len = min(tokens // max(requests, 1), max_q_len) if plan.gangs else 0
        gang = max(1, min(-(-heads * mean_q_len // sweep_rows), workgroups))
        grid = (workgroups, 1, 1)
        partial_bytes = sweep_rows * (4 * kv_lora_rank + ROW_STATS_BYTES)  # At most.
        args = DecodeArguments(
            qo_indptr=qo_indptr,
            kv_indptr=kv_indptr if kv_lens is None else kv_lens,
            last_page_lens=last_page_lens,
            requests=requests,
            tokens=tokens,
            max_q_len=-max_q_len if batch_invariant else max_q_len,
            listed_pages=listed_pages,
            workgroups=workgroups | gang << 16 if plan.gangs else workgroups,
            sm_scale=float(sm_scale),
            q=q,
            token_pitch=c_int64(q.stride(0) * q.element_size()),
            head_pitch=c_int64(q.stride(1) * q.element_size()),
            q_scale=q_scale,
            kv=kv,
            kv_indices=kv_indices,
            kv_scale=kv_scale,
            scale_pitch=scale_pitch,
            kv_pages=kv.shape[0],
            out=out,
            lse=lse,
            partials=backend.scratch((2 * workgroups, partial_bytes), torch.uint8),
            counters=backend.counters(workgroups * COUNTER_STRIDE),
        )
        options = _options(kv, q_rope, sinks, scale_page_pitch, table) if plan.options else ()
        symbol = f"{kernel.name}_{'contiguous' if kv_indices is None else 'paged'}"
        backend.run(
            Launch(kernel.source, symbol, grid, plan.threads, plan.lds_bytes, (*args, *options))
        )
    return out if lse is None else (out, lse)


def _find_kernel(target: str, keys: dict[str, Any], batch_invariant: bool) -> Kernel[Plan]:
    def alike(spec: Mapping[str, Any]) -> list[Kernel[Plan]]:
        """The kernels that have these keys, with this `max_q_len` or more."""
        return [
            one
            for one in KERNELS.by_target.get(target, ())
            if {**spec, "max_q_len": max(spec["max_q_len"], one.spec["max_q_len"])} == one.spec
        ]

    # Failing an exact match: a lone query needs no mask, and a contiguous cache has strides too.
    free = ["causal"] * (keys["max_q_len"] == 1) + ["strided_kv"] * (not keys["strided_kv"])
    kernel = KERNELS.find(target, keys, at_least="max_q_len", ignoring=() if alike(keys) else free)
    if batch_invariant:
        # Kernels round differently, so the batch's longest draft must not choose. Any of them takes
        # any draft, in more sweeps.
        return min(alike({**kernel.spec, "max_q_len": 1}), key=lambda one: one.spec["max_q_len"])
    return kernel


def _options(
    kv: torch.Tensor,
    q_rope: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale_page_pitch: int,
    table: tuple[int, int],
) -> OptionArguments:
    def pitch(tensor: torch.Tensor | None, dim: int) -> c_int64:
        return c_int64(0 if tensor is None else tensor.stride(dim) * tensor.element_size())

    return OptionArguments(
        sinks=sinks,
        q_rope=q_rope,
        rope_token_pitch=pitch(q_rope, 0),
        rope_head_pitch=pitch(q_rope, 1),
        page_pitch=pitch(kv, 0),
        slot_pitch=pitch(kv, 1),
        scale_page_pitch=c_int64(scale_page_pitch),
        table_pitch=table[0],
        table_width=table[1],
    )
