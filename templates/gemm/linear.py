"""The GEMM dispatchers, one for each format of weights."""

from typing import Any

import torch

from .._device.mxfp4 import FLOAT_DTYPES, check_options
from .._runtime import checks
from .._runtime.ops import operation
from .launches import multiply
from .operands import (
    GROUP,
    Operand,
    check_matrices,
    default_out_dtype,
    unquantized,
    with_mx_scales,
    with_plain_scales,
)

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FP8 = torch.float8_e4m3fn


def _fake_gemm(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out_dtype: str | None, **_: object
) -> torch.Tensor:
    dtype = FLOAT_DTYPES.get(out_dtype or default_out_dtype(a, bias))
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


@operation(_fake_gemm, "out", laid_out=("b", "b_scale", "a_scale"))
def mxfp4_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    b_scale: torch.Tensor,
    *,
    layout: str,
    a_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    scale_rule: str = "even",
    ties: str = "even",
    out: torch.Tensor | None = None,
    out_dtype: str | None = None,
    a_scale_layout: str | None = None,
    batch_invariant: bool = False,
    quantize_to: str = "mxfp4",
) -> torch.Tensor:
    """a @ b.T + bias on MXFP4 weights, summed in fp32 in a fixed order and rounded once.

    Args:
        a: bf16 or float16 [M, K], MXFP4 [M, K / 2], or MXFP8 [M, K] as float8_e4m3fn. Rows may be
            strided.
        b: MXFP4 [N, K / 2], contiguous. MXFP4 is uint8 or float4_e2m1fn_x2, with even elements in
            the low nibble.
        b_scale: E8M0, as uint8 or float8_e8m0fnu. Plain scales are [N, K / 32] with any strides.
        layout: "plain", or "shuffled" if `b` comes from `shuffle_weight` and both scales from
            `shuffle_scales`. The codes of `a` are never shuffled.
        a_scale: for a quantised `a`, what `b_scale` is for `b`.
        bias: [N], of the result's dtype.
        scale_rule, ties: how to quantise `a` to MXFP4; see `mxfp4_quantize`.
        out: [M, N]. Rows may be strided.
        out_dtype: "bf16", "fp16" or "fp32". By default that of `out`, or else of an unquantised
            `a`, or else of a 16-bit `bias`, or else bf16.
        a_scale_layout: "plain" if `a_scale` is so although `layout` is "shuffled". That is made for
            up to 32 rows, and is slower beyond.
        batch_invariant: give each row bits that depend neither on M nor on its place in `a`. Any
            spec can do that, and one with this key does it fastest.
        quantize_to: what a 16-bit `a` is multiplied as: "mxfp4", "mxfp8", or with "none" as it is.

    Returns:
        `out`. A NaN scale, or a non-finite value in `a`, makes NaN of all that it contributes to.
    """
    check_options(layout=layout, scale_rule=scale_rule, ties=ties)
    checks.check_choice("quantize_to", quantize_to, ("mxfp4", "mxfp8", "none"))
    checks.check_choice("a_scale_layout", a_scale_layout, (None, *sorted({"plain", layout})))
    checks.check_dtype("b", b, *checks.FP4_DTYPES)
    checks.check_dtype("a", a, *_HALVES.values(), *checks.FP4_DTYPES, _FP8)
    n, k = check_matrices(a, b)
    weights = with_mx_scales("b_scale", b, b_scale, layout)
    keys: dict[str, Any] = {"n": n, "k": k, "layout": layout}
    if a.dtype in _HALVES.values():
        activations = unquantized(a, a_scale)
        keys |= {"a_dtype": checks.dtype_choice("a", a, _HALVES), "quantize_to": quantize_to}
        if quantize_to == "mxfp4":
            keys |= {"scale_rule": scale_rule, "ties": ties}
    else:
        activations = with_mx_scales("a_scale", a, a_scale, a_scale_layout or layout)
        keys |= {"a_dtype": "mxfp8" if a.dtype == _FP8 else "mxfp4"}
    return multiply(
        *(activations, weights, keys),
        bias=bias,
        out=out,
        out_dtype=out_dtype,
        batch_invariant=batch_invariant,
        plain_a_scale=a_scale is not None and a_scale_layout not in (None, layout),
    )


@operation(_fake_gemm, "out", laid_out=("b",))
def fp8_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    b_scale: torch.Tensor,
    *,
    layout: str,
    a_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """a @ b.T + bias on FP8 operands with block scales, summed in fp32 and rounded once.

    Args:
        a: float8_e4m3fn [M, K], or bf16 or float16, which is quantised first in groups of 128: by
            the rule "reciprocal" beside float32 scales, and "pow2" beside E8M0 ones. Rows may be
            strided.
        b: float8_e4m3fn [N, K], contiguous, with K a multiple of 128.
        b_scale: [ceil(N / 128), K / 128], contiguous, float32 or E8M0. It is never shuffled.
        layout: "plain", or "shuffled" if `b` comes from `shuffle_weight`.
        a_scale: for an FP8 `a`, [M, K / 128] of the same kind as `b_scale`. It may have any
            strides; for many rows a transposed view is the faster.
        bias, out, out_dtype, batch_invariant: as for `mxfp4_gemm`.

    Returns:
        `out`. A NaN scale or code, or a non-finite value in `a`, makes NaN of all that it
        contributes to.
    """
    check_options(layout=layout)
    checks.check_dtype("b", b, _FP8)
    a_dtype = checks.dtype_choice("a", a, {**_HALVES, "fp8_e4m3": _FP8})
    n, k = check_matrices(a, b, GROUP)
    is_e8m0 = (
        checks.check_dtype("b_scale", b_scale, torch.float32, *checks.E8M0_DTYPES).itemsize == 1
    )
    weights = with_plain_scales("b_scale", b, b_scale, -(-n // GROUP), k // GROUP)
    checks.check_contiguous("b_scale", b_scale)
    if a.dtype == _FP8:
        alike = checks.E8M0_DTYPES if is_e8m0 else (torch.float32,)
        a_scale = checks.check_dtype("a_scale", a_scale, *alike)
        activations = with_plain_scales("a_scale", a, a_scale, a.shape[0], k // GROUP)
    else:
        activations = unquantized(a, a_scale)
    keys = {"n": n, "k": k, "layout": layout, "a_dtype": a_dtype, "b_dtype": "fp8_e4m3"}
    return multiply(
        *(activations, weights, keys | {"scale_dtype": "e8m0" if is_e8m0 else "fp32"}),
        bias=bias,
        out=out,
        out_dtype=out_dtype,
        batch_invariant=batch_invariant,
    )


@operation(_fake_gemm, "out", laid_out=("b",))
def bf16_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    layout: str = "plain",
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
) -> torch.Tensor:
    """a @ b.T + bias on 16-bit operands, summed in fp32 and rounded once. It is made for decode.

    Args:
        a: bf16 or float16 [M, K]. Rows may be strided.
        b: [N, K] of the same dtype, contiguous.
        layout: "plain", or "shuffled" if `b` comes from `shuffle_weight`.
        bias, out, out_dtype, batch_invariant: as for `mxfp4_gemm`. Routers want "fp32".
    """
    check_options(layout=layout)
    dtype = checks.dtype_choice("b", b, _HALVES)
    checks.check_dtype("a", a, b.dtype)
    n, k = check_matrices(a, b)
    keys = {"n": n, "k": k, "layout": layout, "a_dtype": dtype, "b_dtype": dtype}
    return multiply(
        *(Operand(a), Operand(b), keys),
        bias=bias,
        out=out,
        out_dtype=out_dtype,
        batch_invariant=batch_invariant,
    )
