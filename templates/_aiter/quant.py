"""aiter's quantisers."""

from collections.abc import Callable

import torch

from ..quant import fp8_group_quantize, mxfp4_quantize
from .options import QuantType, plain, require, require_absent

Quantized = tuple[torch.Tensor, torch.Tensor]


def dynamic_mxfp4_quant(
    x: torch.Tensor, scaling_mode: str = "even", shuffle: bool = False
) -> Quantized:
    """aiter's Triton quantiser: the "even" scale rule, and uint8 results."""
    require("scaling_mode", scaling_mode, "even")
    return mxfp4_quantize(x, layout="shuffled" if shuffle else "plain")


def per_1x32_f4_quant_hip(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    quant_dtype: torch.dtype = torch.float4_e2m1fn_x2,
    shuffle: bool = False,
    num_rows: object = None,
    num_rows_factor: int = 1,
) -> Quantized:
    """aiter's HIP quantiser: the "rceil" scale rule, and torch's dtypes. It does every row."""
    require_absent(scale=scale)
    require("quant_dtype", quant_dtype, torch.float4_e2m1fn_x2)
    codes, scales = mxfp4_quantize(x, scale_rule="rceil", layout="shuffled" if shuffle else "plain")
    return codes.view(quant_dtype), scales.view(torch.float8_e8m0fnu)


def fused_flatten_mxfp4_quant(x: torch.Tensor) -> Quantized:
    """`dynamic_mxfp4_quant` of [tokens, heads, K] as [tokens, heads x K]. It may be a view."""
    if x.dim() != 3:
        raise ValueError(f"x has shape {list(x.shape)}; expected [tokens, heads, K]")
    return mxfp4_quantize(x, flatten=True)


def per_group_quant_hip(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    group_size: int = 128,
    transpose_scale: bool = False,
    num_rows: torch.Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype = torch.float32,
) -> Quantized:
    """FP8 by the rule "reciprocal", or with E8M0 scales by "pow2".

    As in aiter, transposed scales claim to be a contiguous [..., groups], and for MXFP8
    `transpose_scale` means the shuffled layout.
    """
    require_absent(scale=scale)
    _require_fp8(quant_dtype)
    require("group_size", group_size, 32, 64, 128)
    require("scale_type", scale_type, torch.float32, torch.float8_e8m0fnu)
    is_e8m0 = scale_type != torch.float32
    other_layout = "shuffled" if is_e8m0 and group_size == 32 else "transposed"
    layout = other_layout if transpose_scale else "plain"
    codes, scales = fp8_group_quantize(
        x,
        group_size=group_size,
        scale_rule="pow2" if is_e8m0 else "reciprocal",
        scale_dtype="e8m0" if is_e8m0 else "fp32",
        layout=layout,
        num_rows=num_rows,
        num_rows_factor=num_rows_factor,
    )
    if layout == "transposed":
        scales = scales.view(*x.shape[:-1], len(scales))
    return codes, scales.view(scale_type)


def per_token_quant_hip(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: torch.Tensor | None = None,
    num_rows_factor: int = 1,
) -> Quantized:
    """FP8 under a scale for each row."""
    require_absent(scale=scale)
    _require_fp8(quant_dtype)
    return fp8_group_quantize(x, group_size=0, num_rows=num_rows, num_rows_factor=num_rows_factor)


def per_1x32_mx_quant_hip(
    x: torch.Tensor,
    scale: torch.Tensor | None = None,
    quant_dtype: torch.dtype = torch.float4_e2m1fn_x2,
    shuffle: bool = False,
    num_rows: torch.Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype | None = None,
) -> Quantized:
    """MXFP4, or FP8 in groups of 32, which with E8M0 scales is MXFP8."""
    if quant_dtype == torch.float4_e2m1fn_x2:
        require("scale_type", scale_type, None, torch.float8_e8m0fnu)
        return per_1x32_f4_quant_hip(x, scale, quant_dtype, shuffle)
    if shuffle:
        require("scale_type", scale_type, torch.float8_e8m0fnu, why="with shuffle")
    return per_group_quant_hip(
        x, scale, quant_dtype, 32, shuffle, num_rows, num_rows_factor, scale_type or torch.float32
    )


def fused_flatten_fp8_group_quant(
    x: torch.Tensor,
    group_size: int,
    dtype_quant: torch.dtype = torch.float8_e4m3fn,
    transpose_scale: bool = False,
) -> Quantized:
    """FP8 of [tokens, heads, K] as [tokens, heads x K], by the rule "division".

    Here the strides of transposed scales tell the truth.
    """
    _require_fp8(dtype_quant)
    if x.dim() != 3 or (x.shape[1] > 1 and x.stride(1) != x.shape[2]):
        raise ValueError(
            f"x has shape {list(x.shape)} and strides {x.stride()}; "
            "expected [tokens, heads, K], with a token's heads side by side"
        )
    layout = "transposed" if transpose_scale else "plain"
    codes, scales = fp8_group_quantize(
        x.flatten(1), group_size=group_size, scale_rule="division", layout=layout
    )
    return codes, scales.T if transpose_scale else scales


def get_hip_quant(qType: object) -> Callable[..., Quantized]:
    """The quantiser above for a `QuantType`."""
    quantizers: dict[object, Callable[..., Quantized]] = {
        QuantType.per_Token: per_token_quant_hip,
        QuantType.per_1x32: per_1x32_mx_quant_hip,
        QuantType.per_1x128: per_group_quant_hip,
    }
    require("qType", plain(qType), *quantizers)
    return quantizers[plain(qType)]


def _require_fp8(quant_dtype: torch.dtype) -> None:
    why = "fnuz is gfx942's FP8" if quant_dtype == torch.float8_e4m3fnuz else ""
    require("quant_dtype", quant_dtype, torch.float8_e4m3fn, why=why)
