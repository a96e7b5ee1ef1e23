"""aiter's GEMMs."""

from collections.abc import Mapping
from typing import Any

import torch

from .._device.mxfp4 import FLOAT_DTYPES
from .._runtime.checks import check_dtype
from ..gemm import mxfp4_gemm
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
    check_dtype(name, matrix, torch.uint8, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    if matrix.dim() != 2 or matrix.shape[1] % 256 or not matrix.is_contiguous():
        raise ValueError(
            f"{name} has shape {list(matrix.shape)} and strides {matrix.stride()}; "
            f"expected a contiguous shuffled matrix, viewed with {rows} times fewer rows"
        )
    return matrix.view(matrix.shape[0] * rows, matrix.shape[1] // rows)
