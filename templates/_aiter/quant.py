"""aiter's quantisers."""

import torch

from ..quant import mxfp4_quantize
from .options import require, require_absent


def dynamic_mxfp4_quant(
    x: torch.Tensor, scaling_mode: str = "even", shuffle: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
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
) -> tuple[torch.Tensor, torch.Tensor]:
    """aiter's HIP quantiser: the "rceil" scale rule, and torch's dtypes. It does every row."""
    require_absent(scale=scale)
    require("quant_dtype", quant_dtype, torch.float4_e2m1fn_x2)
    codes, scales = mxfp4_quantize(x, scale_rule="rceil", layout="shuffled" if shuffle else "plain")
    return codes.view(quant_dtype), scales.view(torch.float8_e8m0fnu)


def fused_flatten_mxfp4_quant(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`dynamic_mxfp4_quant` of [tokens, heads, K] as [tokens, heads x K]. It may be a view."""
    if x.dim() != 3:
        raise ValueError(f"x has shape {list(x.shape)}; expected [tokens, heads, K]")
    return mxfp4_quantize(x, flatten=True)
