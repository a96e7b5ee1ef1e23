"""What rms_norm must compute, in float64."""

import torch

from ..families.quant.reference import mxfp4_quantize_reference, shuffle_scales_reference
from ..harness import fp8

Tensor = torch.Tensor


def make_inputs(tokens: int, hidden: int, **_: object) -> dict[str, object]:
    """Rows of many magnitudes show a wrong eps, and peaks a wrong scale."""
    magnitudes = torch.logspace(-4, 1, tokens)[:, None]
    x, residual = (torch.randn(tokens, hidden) ** 3 * magnitudes for _ in range(2))
    return {"x": x, "residual": residual, "eps": 1e-5, "eps2": 0.1}


def reference(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    x2: Tensor | None = None,
    weight2: Tensor | None = None,
    *,
    eps: float = 1e-6,
    eps2: float = 1e-6,
    keep_normed: bool = False,
    quantize: str = "none",
    gemma: bool = False,
    layout: str = "plain",
    scale_rule: str = "even",
    fp8_rule: str = "division",
    group_size: int = 128,
) -> tuple[Tensor | None, ...]:
    total = x if residual is None else x + residual
    normed = normalize(total, weight + gemma, eps)
    out, scales = normed, None
    if quantize == "mxfp4":
        out, scales = mxfp4_quantize_reference(normed, scale_rule)
        scales = shuffle_scales_reference(scales) if layout == "shuffled" else scales
    elif quantize == "fp8_e4m3":
        out, scales = fp8.quantize(normed, group_size or x.shape[1], fp8_rule)
        scales = scales.T if layout == "transposed" else scales
    out2 = None if x2 is None or weight2 is None else normalize(x2, weight2 + gemma, eps2)
    return out, scales, normed if keep_normed else None, out2, None if residual is None else total


def normalize(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gain
