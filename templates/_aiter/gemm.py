"""aiter's GEMMs."""

from collections.abc import Mapping
from typing import Any

import torch

from .._device.mxfp4 import FLOAT_DTYPES
from .._runtime.checks import E8M0_DTYPES, check_dtype, check_shape
from ..gemm import bf16_gemm, fp8_gemm, mxfp4_gemm
from .options import require, require_absent


def gemm_a4w4(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scale: torch.Tensor,
    B_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    alpha: float | None = 1.0,
    beta: float | None = 0.0,
    bpreshuffle: bool | None = True,
    apreshuffle: bool | None = False,
    global_A_scale: torch.Tensor | None = None,
    global_B_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """`mxfp4_gemm` on quantised activations, with `B` and both scales shuffled."""
    # Whether aiter adds a bias depends on the kernel that its tuning picks.
    require_absent(bias=bias, global_A_scale=global_A_scale, global_B_scale=global_B_scale)
    require("alpha", alpha, 1, None)
    require("beta", beta, 0, None)
    require("bpreshuffle", bpreshuffle, True, None)
    require("apreshuffle", apreshuffle, False, None)
    if A.dim() > 2:
        return gemm_a4w4(A.flatten(0, -2), B, A_scale, B_scale, dtype=dtype).unflatten(
            0, A.shape[:-1]
        )
    return mxfp4_gemm(A, B, B_scale, layout="shuffled", a_scale=A_scale, **_gemm_options(dtype))


def gemm_afp4wfp4(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scales: torch.Tensor,
    w_scales: torch.Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: torch.Tensor | None = None,
    config: object = None,
    skip_reduce: bool | None = False,
) -> torch.Tensor:
    """`mxfp4_gemm` on quantised activations in the plain layout, into `y` if it is given."""
    options = _gemm_options(dtype, y, config, skip_reduce)
    return mxfp4_gemm(x, w, w_scales, layout="plain", a_scale=x_scales, **options)


def gemm_afp4wfp4_preshuffle(
    x_fp4: torch.Tensor,
    w_preshuf: torch.Tensor,
    x_scales: torch.Tensor,
    w_scales: torch.Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: torch.Tensor | None = None,
    config: object = None,
    skip_reduce: bool | None = False,
) -> torch.Tensor:
    """`gemm_afp4wfp4` on shuffled weights, viewed with 16 rows to a row, and their scales with 32.

    `x_scales` is plain below 32 rows. From there on it is shuffled, and viewed like `w_scales`.
    """
    require("w_preshuf.is_shuffled", getattr(w_preshuf, "is_shuffled", None), True, None)
    m = x_fp4.shape[0]
    return mxfp4_gemm(
        x_fp4,
        _unfolded("w_preshuf", w_preshuf, 16),
        _unfolded("w_scales", w_scales, 32),
        layout="shuffled",
        a_scale=x_scales[:m] if m < 32 else _unfolded("x_scales", x_scales, 32),
        a_scale_layout="plain" if m < 32 else "shuffled",
        **_gemm_options(dtype, y, config, skip_reduce),
    )


def gemm_afp4wfp4_pre_quant(
    x: torch.Tensor,
    w: torch.Tensor,
    w_scales: torch.Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: torch.Tensor | None = None,
    config: object = None,
) -> torch.Tensor:
    """`mxfp4_gemm` on unquantised activations. It overwrites `y`, where aiter adds to its zeros."""
    return mxfp4_gemm(x, w, w_scales, layout="plain", **_gemm_options(dtype, y, config))


def gemm_a8w8_blockscale(
    XQ: torch.Tensor,
    WQ: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    isBpreshuffled: bool | torch.Tensor | None = False,
    config: object = None,
    skip_reduce: bool | None = False,
    kernel_type: object = None,
    backend: object = None,
    *,
    y: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fp8_gemm` on plain weights. It is Triton's function too, whose sixth argument is `y`."""
    if isinstance(isBpreshuffled, torch.Tensor):
        y, isBpreshuffled = isBpreshuffled, False
    require("isBpreshuffled", isBpreshuffled, False, None, why="see the _bpreshuffle function")
    options = _gemm_options(dtype, y, config, skip_reduce)
    return fp8_gemm(XQ, WQ, w_scale, layout="plain", a_scale=x_scale, **options)


def gemm_a8w8_blockscale_bpreshuffle(
    XQ: torch.Tensor,
    WQ: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fp8_gemm` on shuffled weights. The bytes of `x_scale` are transposed, whatever it claims."""
    options = _gemm_options(dtype, out)
    return fp8_gemm(XQ, WQ, w_scale, layout="shuffled", a_scale=_transposed(x_scale), **options)


def gemm_a8w8_blockscale_preshuffle(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    dtype: torch.dtype | None = torch.bfloat16,
    y: torch.Tensor | None = None,
    config: object = None,
    skip_reduce: bool | None = False,
    is_x_scale_tranposed: bool | None = True,  # As aiter spells it.
    kernel_type: object = None,
    backend: object = None,
) -> torch.Tensor:
    """Triton's form of the last, with the weights viewed with 16 rows to a row."""
    require("w.is_shuffled", getattr(w, "is_shuffled", None), True, None)
    a_scale = _transposed(x_scale) if is_x_scale_tranposed else x_scale
    w = _unfolded("w", check_dtype("w", w, torch.float8_e4m3fn), 16)
    options = _gemm_options(dtype, y, config, skip_reduce)
    return fp8_gemm(x, w, w_scale, layout="shuffled", a_scale=a_scale, **options)


def gemm_a16w16(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = torch.bfloat16,
    y: torch.Tensor | None = None,
    config: object = None,
    activation: str | None = None,
    skip_reduce: bool | None = False,
    kernel_type: object = None,
    backend: object = None,
    *,
    otype: torch.dtype | None = None,
) -> torch.Tensor:
    """`bf16_gemm`, as Triton's function. `otype` and the tag on `w` are those of `tuned_gemm`'s."""
    require_absent(activation=activation)
    check_dtype("x", x, torch.bfloat16, torch.float16)
    options = _gemm_options(otype or dtype or x.dtype, y, config, skip_reduce)
    layout = "shuffled" if getattr(w, "is_shuffled", False) else "plain"
    if x.dim() > 2 and y is None:
        out = bf16_gemm(x.flatten(0, -2), w, layout=layout, bias=bias, **options)
        return out.unflatten(0, x.shape[:-1])
    return bf16_gemm(x, w, layout=layout, bias=bias, **options)


def _transposed(x_scale: torch.Tensor) -> torch.Tensor:
    """An honest view of scales that lie group by group."""
    check_dtype("x_scale", x_scale, torch.float32, *E8M0_DTYPES)
    check_shape("x_scale", x_scale, "M", "K / 128")
    if x_scale.T.is_contiguous():
        return x_scale
    if not x_scale.is_contiguous():
        raise ValueError(
            f"x_scale has shape {list(x_scale.shape)} and strides {x_scale.stride()}; "
            "it must be dense, since its bytes are read as [K / 128, M]"
        )
    return x_scale.view(x_scale.shape[::-1]).T


def _gemm_options(
    dtype: object, y: torch.Tensor | None = None, config: object = None, skip_reduce: object = False
) -> dict[str, Any]:
    """As in aiter, `dtype` counts only without `y`. vLLM asks for invariance by one split of K."""
    require("dtype", dtype, *FLOAT_DTYPES.values())
    require("skip_reduce", skip_reduce, False, None)
    name = next(name for name, one in FLOAT_DTYPES.items() if one == dtype)
    one_split = isinstance(config, Mapping) and config.get("NUM_KSPLIT") == 1
    return {"out": y, "out_dtype": name if y is None else None, "batch_invariant": one_split}


def _unfolded(name: str, matrix: torch.Tensor, rows: int) -> torch.Tensor:
    """A view of a shuffled matrix that came with `rows` rows in each of its own."""
    check_dtype(name, matrix, *E8M0_DTYPES, torch.float4_e2m1fn_x2, torch.float8_e4m3fn)
    if matrix.dim() != 2 or matrix.shape[1] % 256 or not matrix.is_contiguous():
        raise ValueError(
            f"{name} has shape {list(matrix.shape)} and strides {matrix.stride()}; "
            f"expected a contiguous shuffled matrix, viewed with {rows} times fewer rows"
        )
    return matrix.view(matrix.shape[0] * rows, matrix.shape[1] // rows)
