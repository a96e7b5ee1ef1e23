"""The dispatcher that quantises to FP8 under many scales."""

import math

import torch

from .._device.interface import BLOCK_ELEMS, FP8_CHUNK_ELEMS, QUANTIZE_THREADS
from .._device.mxfp4 import FLOAT_DTYPES, row_bytes, shuffled_scales_shape
from .._runtime import Launch, backend_for, checks
from .._runtime.ops import operation
from .interface import E8M0_SCALES, SHUFFLED_SCALES, TRANSPOSED_SCALES, Fp8GroupsArguments
from .kernels import KERNELS
from .quantize import as_rows

_POWERS_OF_TWO = ("pow2", "cache_pow2", "mx", "mx_half")
_RULES = ("reciprocal", "division", "cache", *_POWERS_OF_TWO)
_SCALE_DTYPES = {"fp32": torch.float32, "e8m0": torch.uint8}
_LAYOUTS = {"plain": 0, "transposed": TRANSPOSED_SCALES, "shuffled": SHUFFLED_SCALES}
_MOST_CHUNKS = 2**31


def _fake(
    x: torch.Tensor, group_size: int, scale_dtype: str, layout: str, **_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return codes, x.new_empty(
        _scales_shape(x, group_size, layout), dtype=_SCALE_DTYPES[scale_dtype]
    )


@operation(_fake, "codes", "scales")
def fp8_group_quantize(
    x: torch.Tensor,
    *,
    group_size: int = 128,
    scale_rule: str = "reciprocal",
    scale_dtype: str = "fp32",
    layout: str = "plain",
    num_rows: torch.Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises each group of values along the last axis to FP8, under a scale of its own.

    Args:
        x: bf16, float16 or float32 [..., K], with K a multiple of the group and of 16. Rows may be
            strided, and are 16-byte aligned.
        group_size: 32, 64 or 128, or 0 for the whole row.
        scale_rule: how a group's largest magnitude picks its scale: "reciprocal", "division" or
            "cache", or for a power of two "pow2", "cache_pow2", "mx" or "mx_half".
        scale_dtype: "fp32", or for a power of two "e8m0", as uint8. MXFP8 is that in groups of 32.
        layout: of the scales: "plain"; "transposed", with the groups as their first axis; or for
            MXFP8 "shuffled", as `shuffle_scales` makes them.
        num_rows: one int32 on the device. Only that many rows, times `num_rows_factor`, are read
            and written, and transposed scales are packed as if x had no others.

    Returns:
        float8_e4m3fn codes shaped like `x`, and scales [..., K / group_size] if they are plain.
        A value is its code times its scale.
    """
    x_dtype = checks.dtype_choice("x", x, FLOAT_DTYPES)
    _check_options(group_size, scale_rule, scale_dtype, layout)
    unit = group_size or FP8_CHUNK_ELEMS
    if x.dim() == 0 or x.shape[-1] % unit or x.shape[-1] == 0:
        raise ValueError(
            f"x has shape {list(x.shape)}; its last size must be a positive multiple of {unit}"
        )
    matrix = as_rows(x)
    rows, row_chunks = len(matrix), x.shape[-1] // FP8_CHUNK_ELEMS
    if rows * row_chunks > _MOST_CHUNKS:
        raise ValueError(f"x has shape {list(x.shape)}; it may hold at most 2^35 values")
    if num_rows is not None:
        checks.check_scalar("num_rows", num_rows, torch.int32)
        checks.check_range("num_rows_factor", num_rows_factor, 1, 2**31 - 1)
    x_stride = row_bytes("x", matrix)
    backend = backend_for(checks.common_device(x=x, num_rows=num_rows))
    keys = {"format": "fp8_groups", "group_size": group_size, "scale_rule": scale_rule}
    kernel = KERNELS.find(backend.target, keys | {"x_dtype": x_dtype})

    codes = backend.output(x.shape, torch.float8_e4m3fn)
    scales = backend.output(_scales_shape(x, group_size, layout), _SCALE_DTYPES[scale_dtype])
    threads = max(rows * row_chunks, scales.numel()) if group_size else rows * QUANTIZE_THREADS
    if threads:
        arguments = Fp8GroupsArguments(
            x=matrix,
            x_stride=x_stride,
            row_chunks=row_chunks,
            rows=rows,
            options=_LAYOUTS[layout] | E8M0_SCALES * (scale_dtype == "e8m0"),
            num_rows=num_rows,
            codes=codes,
            scales=scales,
            num_rows_factor=1 if num_rows is None else num_rows_factor,
        )
        grid = math.ceil(threads / QUANTIZE_THREADS), 1, 1
        backend.run(Launch(kernel.source, kernel.name, grid, QUANTIZE_THREADS, 0, arguments))
    return codes, scales


def _check_options(group_size: int, scale_rule: str, scale_dtype: str, layout: str) -> None:
    checks.check_choice("group_size", group_size, (0, 32, 64, 128))
    checks.check_choice("scale_rule", scale_rule, _RULES)
    checks.check_choice("scale_dtype", scale_dtype, tuple(_SCALE_DTYPES))
    checks.check_choice("layout", layout, tuple(_LAYOUTS))
    if scale_dtype == "e8m0" and scale_rule not in _POWERS_OF_TWO:
        raise ValueError(
            f"scale_rule is {scale_rule!r}, but E8M0 holds only powers of two; "
            f"use one of {_POWERS_OF_TWO}"
        )
    if layout == "shuffled" and (group_size, scale_dtype) != (BLOCK_ELEMS, "e8m0"):
        raise ValueError("layout is 'shuffled', which needs group_size=32 and scale_dtype='e8m0'")


def _scales_shape(x: torch.Tensor, group_size: int, layout: str) -> tuple[int, ...]:
    *rows, k = x.shape
    groups = k // group_size if group_size else 1
    if layout == "shuffled":
        return shuffled_scales_shape(math.prod(rows), groups)
    return (groups, *rows) if layout == "transposed" else (*rows, groups)
