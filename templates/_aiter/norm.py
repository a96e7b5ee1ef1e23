"""aiter's RMSNorm, alone and with the quantisers that it fuses."""

from typing import Any

import torch

from .built_in import rms_norm as _rms_norm
from .options import QuantType, plain, require, require_absent

Tensor = torch.Tensor
Fused = tuple[tuple[Tensor, Tensor], Tensor | None, Tensor | None, Tensor | None]


def rmsnorm2d_fwd(
    input: Tensor, weight: Tensor, epsilon: float, use_model_sensitive_rmsnorm: int = 0
) -> Tensor:
    """Over the last axis."""
    require("use_model_sensitive_rmsnorm", use_model_sensitive_rmsnorm, 0)
    normed: Tensor = _rms_norm(_rows("input", input), weight, eps=epsilon)
    return normed.view(input.shape)


def rmsnorm2d_fwd_with_add(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    """`out` may be `input`, and `residual_out` may be `residual_in`."""
    require("use_model_sensitive_rmsnorm", use_model_sensitive_rmsnorm, 0)
    _rms_norm(
        _rows("input", input),
        weight,
        _rows("residual_in", residual_in),
        eps=epsilon,
        gemma=gemma_norm,
        out=_rows("out", out),
        residual_out=_rows("residual_out", residual_out),
    )


def _fused_qk_rmsnorm(
    q_out: Tensor | None,
    q: Tensor,
    q_weight: Tensor,
    q_eps: float,
    k_out: Tensor | None,
    k: Tensor,
    k_weight: Tensor,
    k_eps: float,
) -> tuple[Tensor, Tensor]:
    """The norms of both latents. Despite its name, vLLM calls it."""
    return _rms_norm(q, q_weight, None, k, k_weight, eps=q_eps, eps2=k_eps, out=q_out, out2=k_out)


def fused_qk_rmsnorm(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
    quant_type: object = QuantType.No,
    group_size: int | None = None,
    transpose_scale: bool = False,
) -> None:
    """Without quantisation: it fills `q_out_quantized` and `k_out`."""
    require("quant_type", plain(quant_type), QuantType.No)
    require("gemma_norm", gemma_norm, False)
    require_absent(q_out_unquantized=q_out_unquantized, q_res_out=q_res_out, q_residual=q_residual)
    if q is None or q_weight is None or k is None or k_weight is None or k_epsilon is None:
        raise TypeError("q and k are needed, each with its weight and epsilon")
    if q_out_quantized is None or k_out is None:
        raise TypeError("q_out_quantized and k_out are needed, since nothing is returned")
    _fused_qk_rmsnorm(q_out_quantized, q, q_weight, q_epsilon, k_out, k, k_weight, k_epsilon)


def fused_rms_mxfp4_quant(
    x1: Tensor,
    x1_weight: Tensor,
    x1_epsilon: float,
    x2: Tensor | None = None,
    x2_weight: Tensor | None = None,
    x2_epsilon: float | None = 0.0,
    res1: Tensor | None = None,
    shuffle: bool | None = False,
    scale_shuffle_padding: bool | None = False,
    output_unquantized_inp1: bool = False,
    inargs: str = "auto",
) -> Fused:
    """((codes, scales), normed x1, normed x2, x1 + res1), with None for what was not asked for."""
    if not shuffle:
        require("scale_shuffle_padding", bool(scale_shuffle_padding), False, why="without shuffle")
    return _fused(
        (x1, x1_weight, res1, x2, x2_weight),
        (x1_epsilon, x2_epsilon),
        output_unquantized_inp1,
        quantize="mxfp4",
        layout="shuffled" if shuffle else "plain",
    )


def fused_rms_fp8_group_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    group_size: int = 128,
    dtype_quant: torch.dtype = torch.float8_e4m3fn,
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    transpose_scale: bool = False,
    is_x_scale_strided: bool = False,
) -> Fused:
    """As `fused_rms_mxfp4_quant`. Transposed scales claim to be [M, groups], as aiter's do."""
    require("dtype_quant", dtype_quant, torch.float8_e4m3fn)
    is_whole_row = group_size == inp1.shape[-1]
    if not is_whole_row:
        require("group_size", group_size, 32, 64, 128, why="or the whole row")
    (codes, scales), normed1, normed2, total = _fused(
        (inp1, inp1_weight, res1, inp2, inp2_weight),
        (inp1_epsilon, inp2_epsilon),
        output_unquantized_inp1,
        quantize="fp8_e4m3",
        layout="transposed" if transpose_scale else "plain",
        group_size=0 if is_whole_row and group_size != 128 else group_size,
    )
    if transpose_scale:
        scales = scales.T if is_x_scale_strided else scales.view(scales.shape[1], scales.shape[0])
    return (codes, scales), normed1, normed2, total


def _fused(
    tensors: tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None],
    epsilons: tuple[float, float | None],
    keep_normed: bool,
    **options: Any,
) -> Fused:
    x, weight, residual, x2, weight2 = tensors
    codes, scales, *others = _rms_norm(
        *(x, weight, residual, x2, None if x2 is None else weight2),
        eps=epsilons[0],
        eps2=epsilons[1] or 0.0,
        keep_normed=bool(keep_normed),
        **options,
    )
    normed = others.pop(0) if keep_normed else None
    normed2 = None if x2 is None else others.pop(0)
    return (codes, scales), normed, normed2, None if residual is None else others.pop(0)


def _rows(name: str, x: Tensor) -> Tensor:
    """A view with two axes."""
    while x.dim() > 2 and x.shape[-2] == 1:
        x = x.squeeze(-2)
    if x.dim() == 2:
        return x
    if not x.is_contiguous():
        raise ValueError(f"{name} has {x.dim()} axes, so it must be contiguous")
    return x.view(-1, x.shape[-1])
