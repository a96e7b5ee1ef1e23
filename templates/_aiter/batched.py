"""aiter's products for each head. All of them quantise x to the weights' format first."""

import torch

from .built_in import batched_gemm
from .options import require, require_absent

Tensor = torch.Tensor


def batched_gemm_a16wfp4(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
    transpose_bm: bool | None = False,
    prequant: bool | None = True,
    y_scale: Tensor | None = None,
) -> Tensor:
    """x [heads, M, K] gives [heads, M, N], or with `transpose_bm` [M, heads, N]."""
    require("prequant", prequant, True)
    y = _result(y, x, w, dtype, bool(transpose_bm))
    _multiply(x, w, y, bool(transpose_bm), block_scales=w_scales, out_scale=y_scale)
    return y


def batched_gemm_afp4wfp4_pre_quant(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: Tensor | None = None,
    config: object = None,
) -> Tensor:
    """The earlier name of `batched_gemm_a16wfp4`."""
    return batched_gemm_a16wfp4(x, w, w_scales, dtype, y)


def batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant(
    X: Tensor,
    WQ: Tensor,
    w_scale: Tensor,
    group_size: int = 128,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = torch.bfloat16,
    splitK: int | None = None,
    YQ: Tensor | None = None,
    transpose_bm: bool | None = False,
    transpose_bm_in: bool | None = False,
    config: object = None,
) -> Tensor:
    """FP8 weights under one scale. With `transpose_bm_in`, X is [M, heads, K]."""
    require("group_size", group_size, 128)
    require_absent(bias=bias)
    x = X.transpose(0, 1) if transpose_bm_in and X.dim() == 3 else X
    YQ = _result(YQ, x, WQ, dtype, bool(transpose_bm))
    _multiply(x, WQ, YQ, bool(transpose_bm), w_scale=w_scale)
    return YQ


def _result(
    y: Tensor | None, x: Tensor, w: Tensor, dtype: torch.dtype | None, by_token: bool
) -> Tensor:
    for name, tensor in (("x", x), ("w", w), ("y", y)):
        if tensor is not None and tensor.dim() != 3:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected three axes")
    if y is not None:
        return y
    heads, tokens, _ = x.shape
    shape = (tokens, heads, w.shape[1]) if by_token else (heads, tokens, w.shape[1])
    return x.new_empty(shape, dtype=dtype or x.dtype)


def _multiply(
    x: Tensor,
    w: Tensor,
    y: Tensor,
    by_token: bool,
    w_scale: Tensor | None = None,
    block_scales: Tensor | None = None,
    out_scale: Tensor | None = None,
) -> None:
    require("The result's dtype", y.dtype, x.dtype, torch.float8_e4m3fn)
    batched_gemm(
        *(x.transpose(0, 1), w, w_scale, block_scales, out_scale),
        quantize_x=True,
        fp8_out=y.dtype != x.dtype,
        out=y if by_token else y.transpose(0, 1),
    )
