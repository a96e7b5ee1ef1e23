"""Quantisation and the shuffled layouts on the CPU, written to be obviously right."""

import torch

from ...arithmetic import round_up
from ...harness import fp8
from ...harness.mxfp4 import BLOCK

NAN_SCALE = 255

_MIDPOINTS = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], dtype=torch.float64)
# Whether a block whose largest magnitude is m * 2^p, with 1 <= m < 2, takes the next scale up.
_ROUNDS_UP = {
    "floor": lambda m: m >= 2,
    "even": lambda m: m >= 1.75,
    "rceil": lambda m: m > 1.5,
    "half": lambda m: m >= 1.5,
    "ceil": lambda m: m > 1,
}


def mxfp4_quantize_reference(
    x: torch.Tensor, scale_rule: str = "even", ties: str = "even"
) -> tuple[torch.Tensor, torch.Tensor]:
    """uint8 codes [..., K / 2] and plain scales [..., K / 32] of `x` [..., K]."""
    blocks = x.double().unflatten(-1, (-1, BLOCK))
    peak = blocks.abs().amax(-1)
    half_mantissa, exponent = torch.frexp(peak)
    power = exponent - 1 - 2 + _ROUNDS_UP[scale_rule](2 * half_mantissa).int()  # 6 is 1.5 * 2^2.
    power = torch.where(peak == 0, -127, power.clamp(min=-127))

    magnitudes = blocks.abs() * torch.exp2(-power.double())[..., None]
    codes = torch.bucketize(magnitudes, _MIDPOINTS, right=True, out_int32=True)
    if ties == "even":
        inwards = torch.bucketize(magnitudes, _MIDPOINTS, out_int32=True)
        codes = torch.where(inwards % 2 == 0, inwards, codes)
    codes = (codes + 8 * blocks.signbit()).flatten(-2).to(torch.uint8)
    scales = torch.where(peak.isfinite(), power + 127, NAN_SCALE)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales.to(torch.uint8)


def fp8_quantize_reference(
    x: torch.Tensor, scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """float8_e4m3fn codes and their float32 scale. The arithmetic is float32 by definition."""
    if scale is None:
        peak = x.float().abs().max() if x.numel() else torch.zeros(())
        scale = torch.where(peak / fp8.LARGEST == 0, 1.0, peak / fp8.LARGEST).reshape(1)
    quotients = x.float() / scale.reshape(())
    return quotients.clamp(-fp8.LARGEST, fp8.LARGEST).to(torch.float8_e4m3fn), scale


def fp8_group_quantize_reference(
    x: torch.Tensor,
    group_size: int = 128,
    scale_rule: str = "reciprocal",
    scale_dtype: str = "fp32",
    layout: str = "plain",
) -> tuple[torch.Tensor, torch.Tensor]:
    """float8_e4m3fn codes, and their scales as `fp8_group_quantize` returns them."""
    codes, scales = fp8.quantize(x, group_size or x.shape[-1], scale_rule)
    if scale_dtype == "e8m0":
        scales = fp8.to_e8m0(scales)
    if layout == "shuffled":
        scales = shuffle_scales_reference(scales.view(-1, scales.shape[-1]))
    return codes, scales.movedim(-1, 0).contiguous() if layout == "transposed" else scales


def shuffle_scales_reference(scales: torch.Tensor, padding: int = 0) -> torch.Tensor:
    """Plain uint8 scales [R, C] in the shuffled layout, with `padding` in every other byte."""
    rows, cols = round_up(scales.shape[0], 256), round_up(scales.shape[1], 8)
    r, c = torch.arange(scales.shape[0])[:, None], torch.arange(scales.shape[1])
    tile = r // 32 * 32 * cols + c // 8 * 256
    shuffled = torch.full((rows * cols,), padding, dtype=torch.uint8)
    shuffled[tile + c % 4 * 64 + r % 16 * 4 + c // 4 % 2 * 2 + r // 16 % 2] = scales
    return shuffled.view(rows, cols)


def shuffle_weight_reference(codes: torch.Tensor) -> torch.Tensor:
    """Plain uint8 codes [..., N, K / 2] in the shuffled layout."""
    rows, cols = codes.shape[-2:]
    n, j = torch.arange(rows)[:, None], torch.arange(cols)
    shuffled = torch.empty(*codes.shape[:-2], rows * cols, dtype=torch.uint8)
    shuffled[..., n // 16 * 16 * cols + j // 16 * 256 + n % 16 * 16 + j % 16] = codes
    return shuffled.view(codes.shape)
