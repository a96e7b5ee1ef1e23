"""Seeded inputs for a GEMM kernel: scales that differ between blocks, and NaN in their padding."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch

from ...arithmetic import ceil_div, round_up
from ...harness import fp8
from ...harness.machine import on_device
from ...harness.mxfp4 import BLOCK
from ..quant.inputs import DTYPES, make_values
from ..quant.reference import (
    NAN_SCALE,
    mxfp4_quantize_reference,
    shuffle_scales_reference,
    shuffle_weight_reference,
)
from .formats import BY_NAME, FP8, FP8_E8M0, MXFP4, Format
from .reference import bf16_gemm_reference, fp8_gemm_reference, mxfp4_gemm_reference
from .spec import GemmSpec


@dataclass(frozen=True)
class Case:
    arguments: dict[str, Any]  # For the dispatcher, on the CPU.
    plain: tuple[Any, ...]  # For the reference: a, a_scale, b, b_scale and bias.

    def expected(self) -> torch.Tensor:
        a, _, b, b_scale, bias = self.plain
        if b_scale is None:
            return bf16_gemm_reference(a, b, bias)
        return (fp8_gemm_reference if b.dtype == fp8.FP8 else mxfp4_gemm_reference)(*self.plain)

    def with_plain_a_scale(self) -> "Case":
        plain = {"a_scale": self.plain[1], "a_scale_layout": "plain"}
        return Case(self.arguments | plain, self.plain)

    def on(self, device: torch.device) -> dict[str, Any]:
        return on_device(self.arguments, device)


def make_case(spec: GemmSpec, m: int, seed: int = 0) -> Case:
    dtype = spec.a_dtype if spec.has_float_a else "bf16"
    values = make_values(m, spec.k, octaves=2, seed=seed, dtype=dtype)
    a, a_scale = quantized(spec, values)
    b, b_scale, bias, laid_out, laid_out_scale = copy.deepcopy(_weights(spec, seed))
    given, given_scale = (values, None) if spec.has_float_a else (a, lay_out_scales(spec, a_scale))
    arguments = _arguments(spec, given, given_scale, laid_out, laid_out_scale, bias)
    return Case(arguments, (a, a_scale, b, b_scale, arguments["bias"]))


def empty_arguments(spec: GemmSpec, m: int) -> dict[str, Any]:
    """As a case's, but never written. They serve the timing model, and take no memory."""

    def operand(rows: int, form: Format, scale_rows: int) -> tuple[torch.Tensor, Any]:
        dtype = {4: torch.uint8, 8: fp8.FP8}.get(form.bits) or DTYPES[form.name]
        codes = torch.empty(rows, spec.k * form.bits // 8 // dtype.itemsize, dtype=dtype)
        if not form.scale_elems:
            return codes, None
        shape = (rows if form.is_mx else scale_rows), spec.k // form.scale_elems
        if form.is_mx and spec.layout == "shuffled":
            shape = round_up(shape[0], 256), round_up(shape[1], 8)
        return codes, torch.empty(shape, dtype=torch.float32 if form is FP8 else torch.uint8)

    a, a_scale = operand(m, BY_NAME[spec.a_dtype] if spec.has_float_a else spec.a_format, m)
    b, b_scale = operand(spec.n, spec.b_format, ceil_div(spec.n, fp8.BLOCK))
    if a_scale is not None and not spec.a_format.is_mx and spec.layout == "shuffled":
        a_scale = a_scale.view(-1, m).T
    bias = torch.empty(spec.n, dtype=DTYPES[spec.out_dtype])
    return _arguments(spec, a, a_scale, b, b_scale, bias)


def _arguments(
    spec: GemmSpec, a: Any, a_scale: Any, b: Any, b_scale: Any, bias: Any
) -> dict[str, Any]:
    arguments = {"a": a, "b": b, "bias": bias if spec.bias else None}
    keys = ["layout", "out_dtype", "batch_invariant"]
    if b_scale is not None:
        arguments |= {"b_scale": b_scale, "a_scale": a_scale}
    if spec.b_format is MXFP4:
        keys += ["scale_rule", "ties"] if spec.a_format is MXFP4 else ["quantize_to"]
    return arguments | {key: getattr(spec, key) for key in keys}


def quantized(spec: GemmSpec, values: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Activations as they are multiplied, and their plain scales if they have any."""
    form = spec.a_format
    if form is MXFP4:
        return mxfp4_quantize_reference(values, spec.scale_rule, spec.ties)
    if not form.scale_elems:
        return values, None
    codes, scales = fp8.quantize(values, form.scale_elems, "reciprocal" if form is FP8 else "pow2")
    return codes, scales if form is FP8 else fp8.to_e8m0(scales)


def lay_out_scales(spec: GemmSpec, scales: torch.Tensor) -> torch.Tensor:
    """Of activations. Beside shuffled weights, FP8's are transposed as aiter's are."""
    if spec.layout == "plain":
        return scales
    if spec.a_format.is_mx:
        return shuffle_scales_reference(scales, NAN_SCALE)
    return scales.T.contiguous().T


@functools.lru_cache(maxsize=1)  # A kernel is run at several M, and shuffling is slow.
def _weights(spec: GemmSpec, seed: int) -> tuple[Any, ...]:
    """Plain codes and scales, a bias, then the codes and scales in the spec's layout."""
    random = torch.Generator().manual_seed(seed + 1)
    b, b_scale = _plain_weights(spec, random)
    size = 1 if b.dtype == fp8.FP8 else spec.k**0.5
    bias = (torch.randn(spec.n, generator=random) * size).to(DTYPES[spec.out_dtype])
    if spec.layout == "plain":
        return b, b_scale, bias, b, b_scale
    codes = shuffle_weight_reference(b.view(torch.uint8)).view(b.dtype)
    if spec.b_format is MXFP4:
        return b, b_scale, bias, codes, shuffle_scales_reference(b_scale, NAN_SCALE)
    return b, b_scale, bias, codes, b_scale


def _plain_weights(spec: GemmSpec, random: torch.Generator) -> tuple[torch.Tensor, Any]:
    n, k, form = spec.n, spec.k, spec.b_format

    def some_bytes(least: int, end: int, *shape: int) -> torch.Tensor:
        return torch.randint(least, end, shape, generator=random, dtype=torch.uint8)

    if form is MXFP4:
        return some_bytes(0, 256, n, k // 2), some_bytes(123, 128, n, k // BLOCK)
    if not form.scale_elems:
        return torch.randn(n, k, generator=random).to(DTYPES[spec.b_dtype]), None
    codes = (some_bytes(0, 127, n, k) | some_bytes(0, 2, n, k) << 7).view(fp8.FP8)  # All but NaN.
    # As in a model, results are of about size 1. FP8 tensor cores keep too few bits for more.
    top = 127 - 7 - (k.bit_length() + 1) // 2
    exponents = some_bytes(top - 4, top + 1, ceil_div(n, fp8.BLOCK), k // fp8.BLOCK)
    if form is FP8_E8M0:
        return codes, exponents
    return codes, torch.exp2(exponents - 127.0 + torch.rand(exponents.shape, generator=random))
