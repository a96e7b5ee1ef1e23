"""The GEMMs in float64, on operands in the plain layout."""

from collections.abc import Callable

import torch

from ...harness import fp8, mxfp4
from ...harness.accuracy import in_slices


def mxfp4_gemm_reference(
    a: torch.Tensor,
    a_scale: torch.Tensor | None,
    b: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`a` is MXFP4, MXFP8, or unquantised and without scales."""
    return _product(_values(a, a_scale), b, b_scale, mxfp4.dequantize, bias)


def fp8_gemm_reference(
    a: torch.Tensor,
    a_scale: torch.Tensor,
    b: torch.Tensor,
    b_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    by_row = b_scale.repeat_interleave(fp8.BLOCK, dim=0)[: len(b)]
    return _product(_values(a, a_scale), b, by_row, fp8.dequantize, bias)


def bf16_gemm_reference(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return _product(a.double(), b, b, lambda rows, _: rows.double(), bias)


def _values(a: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
    if scale is None:
        return a.double()
    return (fp8.dequantize if a.dtype == fp8.FP8 else mxfp4.dequantize)(a, scale)


def _product(
    activations: torch.Tensor,
    b: torch.Tensor,
    row_scales: torch.Tensor,
    dequantize: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    bias: torch.Tensor | None,
) -> torch.Tensor:
    product = in_slices(lambda *part: activations @ dequantize(*part).T, b, row_scales)
    return product if bias is None else product + bias.double()
