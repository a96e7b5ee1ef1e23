"""Checks the tensors of an MLA decode call."""

import torch

from .._device.interface import BLOCK_ELEMS
from .._runtime import checks

_MOST_SCALE_STRIDE = 2**24
FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8_e4m3",
    **dict.fromkeys(checks.FP4_DTYPES, "mxfp4"),
}


def check_operands(
    q: torch.Tensor, q_rope: torch.Tensor | None, kv: torch.Tensor, kv_lora_rank: int
) -> tuple[str, str, int]:
    """Returns the two dtypes as specs name them, and the page size."""
    checks.check_dtype("q", q, *FLOATS.values(), torch.float8_e4m3fn)
    checks.check_shape("q", q, "tokens", "heads", "W")
    checks.check_rows("q", q, alignment=8 * q.element_size())
    if not 0 < kv_lora_rank <= q.shape[2]:
        raise ValueError(f"kv_lora_rank is {kv_lora_rank}, but q has shape {list(q.shape)}")
    width = q.shape[2]
    if q_rope is not None:
        checks.check_shape("q", q, "tokens", "heads", kv_lora_rank)
        checks.check_dtype("q_rope", q_rope, q.dtype)
        checks.check_shape("q_rope", q_rope, *q.shape[:2], "rope_dim")
        checks.check_rows("q_rope", q_rope, alignment=8 * q.element_size())
        width += q_rope.shape[2]

    checks.check_dtype("kv", kv, *DTYPE_NAMES)
    kv_dtype = DTYPE_NAMES[kv.dtype]
    if kv.dtype == torch.uint8 and kv.shape[-1:] == (width,):
        raise TypeError("kv has dtype uint8, which means MXFP4; view FP8 as torch.float8_e4m3fn")
    leading = ("pages", "page_size") if kv.dim() > 3 else ("slots",)
    checks.check_shape("kv", kv, *leading, 1, width // (2 if kv_dtype == "mxfp4" else 1))
    checks.check_rows("kv", kv, alignment=16)
    if {q.dtype, kv.dtype} == set(FLOATS.values()):
        raise TypeError(f"q has dtype {q.dtype}, but kv has {kv.dtype}; convert q")
    return DTYPE_NAMES[q.dtype], kv_dtype, kv.shape[1]


def check_kv_scale(
    scale: torch.Tensor | None, kv_dtype: str, pages: int, page_size: int, width: int
) -> tuple[int, int]:
    """Returns the bytes from one page's scales to the next, and from one slot's."""
    if kv_dtype == "fp8_e4m3":
        checks.check_scalar("kv_scale", scale)
    if kv_dtype != "mxfp4":
        return 0, 0
    scale = checks.check_dtype("kv_scale", scale, *checks.E8M0_DTYPES)
    slots, blocks, page_stride = pages * page_size, width // BLOCK_ELEMS, None
    if scale.dim() > 2 and scale.is_contiguous():  # Shaped like the cache.
        scale = scale.flatten(0, -2)
    elif pages > 0 and scale.shape[:-1] in ((pages, page_size), (pages, page_size, 1)):
        page_stride, scale, slots = scale.stride(0), scale[0].flatten(0, -2), page_size
    if scale.dim() != 2 or scale.shape[0] < slots or scale.shape[1] < blocks:
        raise ValueError(
            f"kv_scale has shape {list(scale.shape)}; expected at least [{slots}, {blocks}]"
        )
    checks.check_rows("kv_scale", scale)
    stride = scale.stride(0) if slots > 1 else blocks
    if not blocks <= stride <= _MOST_SCALE_STRIDE:
        raise ValueError(
            f"kv_scale has row stride {stride}; it must be from {blocks} to {_MOST_SCALE_STRIDE}"
        )
    return page_size * stride if page_stride is None else page_stride, stride


def count_requests(qo_indptr: torch.Tensor | None, tokens: int, max_q_len: int) -> int:
    if max_q_len < 1:
        raise ValueError(f"max_q_len is {max_q_len}; it must be at least 1")
    if qo_indptr is None:
        if tokens % max_q_len:
            raise ValueError(
                f"without qo_indptr, max_q_len = {max_q_len} must divide {tokens} tokens"
            )
        return tokens // max_q_len
    checks.check_tensor("qo_indptr", qo_indptr, torch.int32, "requests + 1")
    if qo_indptr.numel() == 0:
        raise ValueError("qo_indptr has shape [0]; an empty batch is the single entry 0")
    return qo_indptr.numel() - 1


def check_lists(
    requests: int,
    kv_indptr: torch.Tensor | None,
    kv_indices: torch.Tensor | None,
    last_page_lens: torch.Tensor | None,
    page_size: int,
) -> None:
    _check_buffer("kv_indptr", kv_indptr, requests + 1)
    if kv_indices is not None:
        checks.check_tensor("kv_indices", kv_indices, torch.int32, "pages")
    if page_size > 1:
        _check_buffer("kv_last_page_lens", last_page_lens, requests)


def check_table(
    requests: int, kv_indptr: torch.Tensor | None, table: torch.Tensor | None, kv_lens: torch.Tensor
) -> tuple[int, int]:
    """Returns the page table's row stride and its width."""
    if kv_indptr is not None:
        raise ValueError("kv_indptr and kv_lens are both given; pass None for one of them")
    _check_buffer("kv_lens", kv_lens, requests)
    table = checks.check_dtype("kv_indices", table, torch.int32)
    if table.dim() != 2 or len(table) < requests:
        raise ValueError(
            f"kv_indices has shape {list(table.shape)}; with kv_lens it needs a row for each of "
            f"{requests} requests"
        )
    checks.check_rows("kv_indices", table)
    return table.stride(0) if requests > 1 else 0, table.shape[1]


def _check_buffer(name: str, tensor: torch.Tensor | None, least: int) -> None:
    """Engines pass the whole of a buffer that is sized for their largest batch."""
    tensor = checks.check_dtype(name, tensor, torch.int32)
    if tensor.dim() != 1 or len(tensor) < least:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{least}] or longer")
    checks.check_contiguous(name, tensor)
