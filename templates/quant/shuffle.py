"""Rearranges weights into the order that the matrix cores read. Call these once, when loading."""

import torch

from .._device.mxfp4 import shuffled_scales_shape as shuffled_scales_shape
from .._runtime import checks


def shuffle_weight(w: torch.Tensor) -> torch.Tensor:
    """A copy of MXFP4 or FP8 weights in the shuffled layout: aiter's with layout (16, 16).

    Args:
        w: [..., N, K / 2] of uint8 or float4_e2m1fn_x2, or [..., N, K] of float8_e4m3fn, with N a
            multiple of 16 and rows a multiple of 16 bytes.

    Returns:
        The same shape and dtype. Every 16 rows by 16 bytes of `w` have become 256 bytes in a row.
    """
    checks.check_dtype("w", w, *checks.FP4_DTYPES, torch.float8_e4m3fn)
    if w.dim() < 2 or w.shape[-2] % 16 or w.shape[-1] % 16:
        raise ValueError(
            f"w has shape {list(w.shape)}; expected [..., N, K / 2], "
            "with N a multiple of 16 and K a multiple of 32; or of FP8, [..., N, K] in 16s"
        )
    tiles = w.view(torch.uint8).unflatten(-1, (w.shape[-1] // 16, 16))
    tiles = tiles.unflatten(-3, (w.shape[-2] // 16, 16))
    return tiles.transpose(-3, -2).contiguous().view(w.shape).view(w.dtype)


def shuffle_scales(s: torch.Tensor) -> torch.Tensor:
    """A copy of E8M0 scales in the shuffled layout, equal to aiter's `e8m0_shuffle`.

    Args:
        s: [rows, K / 32], uint8 or float8_e8m0fnu. Leading axes, such as experts, count as rows.

    Returns:
        The same dtype, with rows padded to a multiple of 256 and columns to one of 8, by zeros.
    """
    checks.check_dtype("s", s, *checks.E8M0_DTYPES)
    if s.dim() < 2:
        raise ValueError(f"s has shape {list(s.shape)}; expected [rows, K / 32]")
    plain = s.view(torch.uint8).flatten(0, -2)
    padded = plain.new_zeros(shuffled_scales_shape(*plain.shape))
    padded[: plain.shape[0], : plain.shape[1]] = plain
    rows, cols = padded.shape
    tiles = padded.view(rows // 32, 2, 16, cols // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(rows, cols).view(s.dtype)
