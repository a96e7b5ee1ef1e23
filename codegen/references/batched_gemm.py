"""What batched_gemm must compute, in float64."""

import torch

from ..families.quant.reference import mxfp4_quantize_reference
from ..harness import fp8, mxfp4

Tensor = torch.Tensor


def make_inputs(
    tokens: int, heads: int, n: int, k: int, w_dtype: str, **_: object
) -> dict[str, Tensor]:
    x = torch.randn(tokens, heads, k) ** 3
    return {"x": x, "out_scale": torch.tensor([0.03]), **make_weights(heads, n, k, w_dtype)}


def make_weights(heads: int, n: int, k: int, w_dtype: str) -> dict[str, Tensor]:
    """Blocks of unlike sizes show a scale that is read from the wrong place."""
    sizes = torch.randint(-2, 3, [heads, n, k // mxfp4.BLOCK]).exp2()
    w = torch.randn(heads, n, k) * sizes.repeat_interleave(mxfp4.BLOCK, -1) / k**0.5
    if w_dtype == "mxfp4":
        return dict(zip(("w", "block_scales"), mxfp4_quantize_reference(w), strict=True))
    if w_dtype == "fp8_e4m3":
        return {"w": w * 77, "w_scale": torch.tensor([1 / 77])}
    return {"w": w}


def reference(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor | None = None,
    block_scales: Tensor | None = None,
    out_scale: Tensor | None = None,
    *,
    quantize_x: bool = False,
    fp8_out: bool = False,
    workgroups: int = 0,
) -> Tensor:
    if block_scales is not None:
        w = mxfp4.dequantize(w, block_scales)
        x = mxfp4.dequantize(*mxfp4_quantize_reference(x)) if quantize_x else x
    elif w_scale is not None:
        w = w * w_scale
        if quantize_x:
            whole_groups = torch.nn.functional.pad(x, (0, -x.shape[-1] % fp8.BLOCK))
            x = fp8.dequantize(*fp8.quantize(whole_groups, fp8.BLOCK))[..., : x.shape[-1]]
    out = torch.einsum("thk,hnk->thn", x, w)
    out = out if out_scale is None else out / out_scale
    return to_fp8(out) if fp8_out else out


def to_fp8(x: Tensor, scale: Tensor | None = None) -> Tensor:
    """The values of its codes under a static scale."""
    x = x if scale is None else x.float() * scale.float().reciprocal()
    return x.clamp(-fp8.LARGEST, fp8.LARGEST).to(fp8.FP8).double()
