"""Checks the tensors of a GEMM call."""

from typing import NamedTuple

import torch

from .._device.interface import BLOCK_ELEMS as BLOCK
from .._device.mxfp4 import FLOAT_DTYPES, row_bytes, shuffled_scales_shape
from .._runtime import checks

GROUP = 128  # The elements of K under one scale of FP8 x FP8, and the rows of weights.
MOST_SCALE_BYTES = 2**30  # Offsets from 2^31 are out of bounds to the kernels.


class Operand(NamedTuple):
    data: torch.Tensor
    scales: torch.Tensor | None = None
    scale_strides: tuple[int, int] = (0, 0)  # In bytes; zeros if the scales are shuffled.

    def rows(self, rows: slice) -> "Operand":
        """Shuffled scales can be cut only at a multiple of 32."""
        scales = None if self.scales is None else self.scales[rows]
        return self._replace(data=self.data[rows], scales=scales)


def check_matrices(a: torch.Tensor, b: torch.Tensor, k_multiple: int = BLOCK) -> tuple[int, int]:
    """Returns N and K. The dtypes must have been checked."""
    checks.check_shape("b", b, "N", "K / 2" if b.dtype in checks.FP4_DTYPES else "K")
    n, k = b.shape[0], b.shape[1] * _packing(b)
    if n % 16 or k % k_multiple or n * k == 0:
        raise checks.UnsupportedError(
            f"b has shape {list(b.shape)}, so N = {n} and K = {k}; "
            f"N must be a positive multiple of 16, and K one of {k_multiple}"
        )
    checks.check_contiguous("b", b, alignment=16)
    checks.check_shape("a", a, "M", k // _packing(a))
    row_bytes("a", a)
    return n, k


def _packing(matrix: torch.Tensor) -> int:
    return 2 if matrix.dtype in checks.FP4_DTYPES else 1


def unquantized(a: torch.Tensor, a_scale: object) -> Operand:
    if a_scale is not None:
        dtype = checks.dtype_choice("a", a, FLOAT_DTYPES)
        raise ValueError(f"a_scale is given, but a is {dtype}; pass codes or leave it out")
    return Operand(a)


def with_mx_scales(name: str, codes: torch.Tensor, scales: object, layout: str) -> Operand:
    scales = checks.check_dtype(name, scales, *checks.E8M0_DTYPES)
    rows, blocks = codes.shape[0], codes.shape[1] * _packing(codes) // BLOCK
    if layout == "plain":
        return with_plain_scales(name, codes, scales, rows, blocks)
    shape = shuffled_scales_shape(rows, blocks)
    # Kernels read whole tiles of 32 rows, and none of the padding beyond.
    if scales.shape[1:] != shape[1:] or scales.shape[0] < rows + -rows % 32:
        raise ValueError(
            f"{name} has shape {list(scales.shape)}; "
            f'layout "shuffled" expects {list(shape)}, from shuffle_scales'
        )
    checks.check_contiguous(name, scales, alignment=4)
    return Operand(codes, scales)


def with_plain_scales(
    name: str, codes: torch.Tensor, scales: torch.Tensor, rows: int, cols: int
) -> Operand:
    checks.check_shape(name, scales, rows, cols)
    size = scales.element_size()
    row_stride, col_stride = size * scales.stride(0) if rows > 1 else 0, size * scales.stride(1)
    if rows * row_stride + cols * col_stride > MOST_SCALE_BYTES:
        raise ValueError(f"{name} has strides {scales.stride()}; it may span at most 1 GiB")
    return Operand(codes, scales, (row_stride, col_stride))


def check_results(
    out: torch.Tensor | None,
    bias: torch.Tensor | None,
    out_dtype: str | None,
    a: torch.Tensor,
    n: int,
) -> str:
    """Returns the result's dtype."""
    checks.check_choice("out_dtype", out_dtype, (None, *FLOAT_DTYPES))
    if out is not None:
        allowed = {out_dtype: FLOAT_DTYPES[out_dtype]} if out_dtype else FLOAT_DTYPES
        out_dtype = checks.dtype_choice("out", out, allowed)
        checks.check_shape("out", out, a.shape[0], n)
        row_bytes("out", out)
    out_dtype = out_dtype or default_out_dtype(a, bias)
    if bias is not None:
        checks.check_tensor("bias", bias, FLOAT_DTYPES[out_dtype], n, alignment=8)
    return out_dtype


def default_out_dtype(a: torch.Tensor, bias: torch.Tensor | None) -> str:
    like = a if a.element_size() > 1 else bias
    return "fp16" if getattr(like, "dtype", None) == torch.float16 else "bf16"
