"""Sorting by expert, in the formats of aiter's `moe_sorting` and `moe_mxfp4_sort`."""

import operator
from ctypes import c_int64

import torch

from .._device.interface import SCALE_TILE_BLOCKS, SCALE_TILE_ROWS
from .._runtime import Backend, Launch, backend_for, checks
from .._runtime.limits import ceil_div as ceil_div
from .._runtime.ops import operation
from .interface import (
    MOST_EXPERTS,
    SCALE_THREADS,
    SORT_THREADS,
    TOKEN_BITS,
    SortArguments,
    SortScalesArguments,
)
from .kernels import KERNELS
from .sort_lds import SORT_LDS_BYTES

_MOST_SORTERS = 32  # Each of these workgroups reads every id.
_MOST_TOKENS = 2**TOKEN_BITS - 1
_MOST_TOP_K = 2 ** (31 - TOKEN_BITS) - 1  # The slot takes the rest of a sorted id.
_MOST_ROWS = 2**29


def _fake_sort(topk_ids: torch.Tensor, num_experts: int, block_size: int, **_: object) -> object:
    tokens, top_k = topk_ids.shape
    capacity = tokens * top_k + num_experts * block_size - torch.sym_min(top_k, num_experts)
    return (
        topk_ids.new_empty(capacity),
        topk_ids.new_empty(capacity, dtype=torch.float32),
        topk_ids.new_empty(ceil_div(capacity, block_size)),
        topk_ids.new_empty(2),
    )


@operation(_fake_sort, "sorted_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids")
def moe_sort(
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    num_experts: int,
    block_size: int,
    *,
    expert_mask: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Orders the router's choices by expert, then token, then slot, in one launch.

    Args:
        topk_ids: int32 [tokens, top_k]. An id outside 0 to `num_experts` - 1 is dropped.
        topk_weights: float32 [tokens, top_k].
        num_experts: how many there are over all devices, at most 2048.
        block_size: each expert's entries are padded to a multiple of this.
        expert_mask: int32 [num_experts], 1 for an expert held here and 0 for the others, whose
            entries are dropped. It is not an expert map: any value but 0 counts as 1.

    Returns:
        sorted_ids: int32 [tokens * top_k + num_experts * block_size - top_k], each
            slot << 24 | token. Padding is top_k << 24 | tokens.
        sorted_weights: float32, alike. Padding is 0.
        sorted_expert_ids: int32, the expert of each `block_size` entries, numbered
            among those held here.
        num_valid_ids: int32 [2], the entries with their padding, then `tokens`. What lies past
            these entries in the other three is undefined.
    """
    num_experts, block_size = operator.index(num_experts), operator.index(block_size)
    tokens, top_k = check_choices(topk_ids, topk_weights)
    checks.check_range("num_experts", num_experts, 1, MOST_EXPERTS)
    checks.check_range("block_size", block_size, 1, _MOST_ROWS)
    if expert_mask is not None:
        checks.check_tensor("expert_mask", expert_mask, torch.int32, num_experts)
    capacity = tokens * top_k + num_experts * block_size - min(top_k, num_experts)
    checks.check_range("tokens * top_k + num_experts * block_size", capacity, 0, _MOST_ROWS)
    backend = backend_for(
        checks.common_device(topk_ids=topk_ids, topk_weights=topk_weights, expert_mask=expert_mask)
    )
    source = KERNELS.source(backend.target, "sort.hip")

    ids, weights = (backend.output((capacity,), dtype) for dtype in (torch.int32, torch.float32))
    experts = backend.output((ceil_div(capacity, block_size),), torch.int32)
    counts = backend.output((2,), torch.int32)
    sorters, span = sorter_spans(tokens * top_k)
    arguments = SortArguments(
        ids=topk_ids,
        weights=topk_weights,
        mask=expert_mask,
        tokens=tokens,
        top_k=top_k,
        experts=num_experts,
        sorters=sorters,
        span=span,
        block_size=block_size,
        sorted_ids=ids,
        sorted_weights=weights,
        sorted_experts=experts,
        counts=counts,
        wide_ids=int(topk_ids.dtype == torch.int64),
    )
    lds_bytes = sort_lds_bytes(backend)
    backend.run(Launch(source, "moe_sort", (sorters, 1, 1), SORT_THREADS, lds_bytes, arguments))
    return ids, weights, experts, counts


def _whole_tiles(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % SCALE_TILE_ROWS, columns + -columns % SCALE_TILE_BLOCKS


def _fake_sort_scales(scales: torch.Tensor, sorted_ids: torch.Tensor, **_: object) -> torch.Tensor:
    return scales.new_empty(_whole_tiles(sorted_ids.shape[0], scales.shape[-1]))


@operation(_fake_sort_scales, "sorted_scales")
def moe_sort_scales(
    scales: torch.Tensor,
    sorted_ids: torch.Tensor,
    num_valid_ids: torch.Tensor,
    *,
    tokens: int,
    block_size: int,
) -> torch.Tensor:
    """Gathers activation scales into sorted order and the shuffled layout, in one launch.

    Args:
        scales: E8M0 [tokens, C], or [tokens, top_k, C] for a row per slot, with any strides.
        sorted_ids, num_valid_ids: from `moe_sort`.
        tokens, block_size: those of that sort. The layout is the same for every block size.

    Returns:
        [len(sorted_ids) rounded up to 32, C rounded up to 8] of the same dtype. Padding is 0.
    """
    tokens, block_size = operator.index(tokens), operator.index(block_size)
    checks.check_range("tokens", tokens, 0, _MOST_TOKENS)
    checks.check_range("block_size", block_size, 1, _MOST_ROWS)
    checks.check_dtype("scales", scales, *checks.E8M0_DTYPES)
    if scales.dim() not in (2, 3) or scales.shape[0] < tokens:
        expected = f"[{tokens}, C] or [{tokens}, top_k, C]"
        raise ValueError(f"scales has shape {list(scales.shape)}; expected {expected}")
    checks.check_tensor("sorted_ids", sorted_ids, torch.int32, "entries")
    checks.check_tensor("num_valid_ids", num_valid_ids, torch.int32, "2")
    if num_valid_ids.numel() == 0:
        raise ValueError("num_valid_ids has shape [0]; expected [2]")
    backend = backend_for(
        checks.common_device(scales=scales, sorted_ids=sorted_ids, num_valid_ids=num_valid_ids)
    )
    source = KERNELS.source(backend.target, "sort.hip")

    if scales.dim() == 2:
        scales = scales[:, None].expand(-1, _MOST_TOP_K, -1)
    _, slots, columns = scales.shape
    out = backend.output(_whole_tiles(sorted_ids.numel(), columns), scales.dtype)
    checks.check_range("the result's size in bytes", out.numel(), 0, 2**31 - 1)
    if words := out.numel() // 4:
        token_stride, slot_stride, column_stride = map(c_int64, scales.stride())
        arguments = SortScalesArguments(
            ids=sorted_ids,
            counts=num_valid_ids,
            capacity=sorted_ids.numel(),
            scales=scales,
            tokens=tokens,
            slots=slots,
            columns=columns,
            token_stride=token_stride,
            slot_stride=slot_stride,
            column_stride=column_stride,
            out=out,
            words=words,
        )
        grid = (ceil_div(words, SCALE_THREADS), 1, 1)
        backend.run(Launch(source, "moe_sort_scales", grid, SCALE_THREADS, 0, arguments))
    return out


def check_choices(topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> tuple[int, int]:
    """Returns the number of tokens, and of choices for each."""
    dtype = checks.check_dtype("topk_ids", topk_ids, torch.int32, torch.int64).dtype
    checks.check_tensor("topk_ids", topk_ids, dtype, "tokens", "top_k")
    tokens, top_k = topk_ids.shape
    checks.check_tensor("topk_weights", topk_weights, torch.float32, tokens, top_k)
    checks.check_range("the number of rows in topk_ids", tokens, 0, _MOST_TOKENS)
    if dtype == torch.int64:  # The kernels reach ids by 31-bit offsets.
        checks.check_range("the number of int64 topk_ids", tokens * top_k, 0, _MOST_ROWS // 2 - 1)
    checks.check_range("the number of columns in topk_ids", top_k, 1, _MOST_TOP_K)
    return tokens, top_k


def sort_lds_bytes(backend: Backend) -> int:
    """The LDS of a launch that sorts."""
    return SORT_LDS_BYTES[backend.target]


def sorter_spans(choices: int) -> tuple[int, int]:
    """How many workgroups sort, and how many choices each of them places."""
    span = max(1, ceil_div(choices, _MOST_SORTERS * SORT_THREADS)) * SORT_THREADS
    return max(1, ceil_div(choices, span)), span
