"""The quantisation dispatchers."""

import math
from ctypes import c_int64

import torch

from .._device.interface import BLOCK_ELEMS as BLOCK
from .._device.mxfp4 import (
    FLOAT_DTYPES,
    check_options,
    launch_mxfp4,
    row_bytes,
    shuffled_scales_shape,
)
from .._runtime import Launch, backend_for, checks
from .._runtime.ops import operation
from .interface import CHUNK_BYTES, LOADS_IN_FLIGHT, THREADS, Fp8AmaxArguments, Fp8QuantizeArguments
from .kernels import KERNELS


def _fake_mxfp4(
    x: torch.Tensor, layout: str, flatten: bool, **_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    *rows, k = x.shape
    if flatten:
        k *= rows.pop()
    codes, blocks = x.new_empty((*rows, k // 2), dtype=torch.uint8), k // BLOCK
    if layout == "shuffled":
        return codes, codes.new_empty(shuffled_scales_shape(math.prod(rows), blocks))
    return codes, codes.new_empty((*rows, blocks))


@operation(_fake_mxfp4, "codes", "scales")
def mxfp4_quantize(
    x: torch.Tensor,
    *,
    scale_rule: str = "even",
    ties: str = "even",
    layout: str = "plain",
    flatten: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises each run of 32 values along the last axis under a power-of-two scale.

    Args:
        x: bf16, float16 or float32 [..., K], with K a multiple of 32. Rows may be strided, and are
            16-byte aligned.
        scale_rule: how a block's largest magnitude picks its scale: "even", "floor", "rceil",
            "ceil" or "half".
        ties: where a value halfway between two codes goes: to "even" or "away" from zero.
        layout: of the scales, "plain" or "shuffled".
        flatten: quantise `x.flatten(-2)`, without the copy that torch would make of a view such as
            a transposed [heads, tokens, K].

    Returns:
        uint8 codes [..., K / 2], even elements in the low nibble, and uint8 E8M0 scales. Plain ones
        are [..., K / 32]; shuffled ones are what `shuffle_scales` makes of those. A block with an
        infinity or a NaN gets the scale 255, which is NaN.
    """
    check_options(scale_rule=scale_rule, ties=ties, layout=layout)
    x_dtype = checks.dtype_choice("x", x, FLOAT_DTYPES)
    if x.dim() == 0 or x.shape[-1] % BLOCK:
        raise ValueError(
            f"x has shape {list(x.shape)}; its last size must be a multiple of {BLOCK}"
        )
    if flatten and x.dim() < 2:
        raise ValueError(f"x has shape {list(x.shape)}; flatten needs two axes")
    row_axes = 2 if flatten else 1
    rows, leading = as_rows(x, row_axes), x.shape[:-row_axes]
    row_bytes("x", rows)
    backend = backend_for(x.device)
    keys = {"format": "mxfp4", "scale_rule": scale_rule, "ties": ties, "layout": layout}
    kernel = KERNELS.find(backend.target, keys | {"x_dtype": x_dtype})
    symbol = f"{kernel.name}_flatten" if flatten else kernel.name
    codes, scales = launch_mxfp4(backend, kernel.source, symbol, rows, layout)
    if layout == "plain":
        scales = scales.view(*leading, scales.shape[1])
    return codes.view(*leading, codes.shape[1]), scales


def _fake_fp8(x: torch.Tensor, **_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(1, dtype=torch.float32)


@operation(_fake_fp8, "codes", "scale")
def fp8_quantize(
    x: torch.Tensor, scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Divides a whole tensor by one scale and rounds it to FP8, saturating at 448.

    Args:
        x: bf16, float16 or float32, and 16-byte aligned: contiguous, or strided rows of a multiple
            of 16 bytes.
        scale: one float32. Without it, a first launch finds max|x| / 448, or 1 if that is 0.

    Returns:
        float8_e4m3fn codes shaped like `x`, and the scale. NaN stays NaN.
    """
    x_dtype = checks.dtype_choice("x", x, FLOAT_DTYPES)
    rows = x.view(1, x.numel()) if x.is_contiguous() else as_rows(x)
    checks.check_rows("x", rows, alignment=16)
    chunk_elems = CHUNK_BYTES // x.element_size()
    if rows.shape[0] > 1 and rows.shape[1] % chunk_elems:
        raise ValueError(
            f"x has shape {list(x.shape)} and strides {x.stride()}; "
            f"strided rows must hold a multiple of {chunk_elems} values"
        )
    if scale is not None:
        checks.check_scalar("scale", scale)
    backend = backend_for(checks.common_device(x=x, scale=scale))
    kernel = KERNELS.find(backend.target, {"x_dtype": x_dtype, "format": "fp8_e4m3"})

    chunks, leftovers = divmod(x.numel(), chunk_elems)
    workgroups = min(chunks // (LOADS_IN_FLIGHT * THREADS) + 1, kernel.plan.workgroups)
    grid = (workgroups, 1, 1)
    codes = backend.output(x.shape, torch.float8_e4m3fn)
    reading = Fp8AmaxArguments(
        x=rows,
        x_stride=c_int64(rows.stride(0)),
        row_chunks=rows.shape[1] // chunk_elems,
        chunks=chunks,
        leftovers=leftovers,
        workgroups=workgroups,
        amax=backend.scratch((workgroups,), torch.int32) if scale is None else None,
    )
    if scale is None:
        scale = backend.output((1,), torch.float32)
        backend.run(Launch(kernel.source, f"{kernel.name}_peaks", grid, THREADS, 0, reading))
    arguments = Fp8QuantizeArguments(**reading._asdict(), scale=scale, codes=codes)
    backend.run(Launch(kernel.source, kernel.name, grid, THREADS, 0, arguments))
    return codes, scale


def as_rows(x: torch.Tensor, row_axes: int = 1) -> torch.Tensor:
    try:
        return x.view(x.shape[:-row_axes].numel(), *x.shape[-row_axes:])
    except RuntimeError:
        raise ValueError(f"x has strides {x.stride()}; its rows must be evenly spaced") from None
