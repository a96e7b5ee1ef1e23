"""DeepSeek-R1's eight linear layers at TP8, in each format, and its router."""

import functools
from collections.abc import Collection, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from codegen.families.gemm import reference
from codegen.families.gemm.spec import GemmSpec
from codegen.families.gemm.verification import L2_LIMIT
from codegen.harness import fp8
from codegen.harness.mxfp4 import dequantize
from codegen.harness.timing import pure_read

from .cases import (
    CUBLAS,
    FP8_LIMIT,
    HUMMING,
    HUMMING_FP8,
    OURS,
    READ,
    Case,
    Entrant,
    Group,
    Row,
    random_mxfp4,
)

_LAYERS = [(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)]  # N and K: of attention,
_LAYERS += [(4608, 7168), (7168, 2304), (512, 7168), (7168, 256)]  # the MLP and the shared expert.
_ROUTER = GemmSpec(n=256, k=7168, layout="plain", b_dtype="bf16", out_dtype="fp32")


def groups() -> Iterator[Group]:
    shuffled: dict[str, Any] = {"layout": "shuffled"}
    formats = [
        ("", shuffled, mxfp4_cases, [1, 4, 16, 64, 128, 256, 1024, 4096]),
        ("a8w4 ", shuffled | {"quantize_to": "mxfp8"}, mxfp4_cases, [16, 1024]),
        ("a16w4 ", shuffled | {"quantize_to": "none"}, mxfp4_cases, [16, 1024]),
        ("fp8 ", shuffled | {"b_dtype": "fp8_e4m3"}, fp8_cases, [1, 16, 32, 64, 1024]),
        ("bf16 ", {"layout": "plain", "b_dtype": "bf16"}, bf16_cases, [1, 16, 32, 64]),
    ]
    for label, keys, prepare, ms in formats:
        specs = [GemmSpec(n=n, k=k, **keys) for n, k in _LAYERS]
        for spec in specs + [_ROUTER] * (prepare is bf16_cases):
            rows = [Row(f"gemm/{label}m={m}", f"n={spec.n} k={spec.k}", (m,)) for m in ms]
            yield Group("gemm", spec, rows, prepare)


def mxfp4_cases(
    package: ModuleType, spec: GemmSpec, rows: Sequence[Row], peers: Collection[str]
) -> Iterator[Case]:
    b, b_scale = random_mxfp4(spec.n, spec.k)
    shuffled = (package.shuffle_weight(b), package.shuffle_scales(b_scale))
    widened = dequantize(b, b_scale).bfloat16()
    options = {"layout": "shuffled", "quantize_to": spec.quantize_to}
    if HUMMING in peers:
        from . import humming

        layer, fp8_layer = (humming.make_layer(b, b_scale, fp8=fp8) for fp8 in (False, True))
    for row in rows:
        # These are exact in MXFP4, so that all compute the same product, whoever quantises them.
        a, a_scale = random_mxfp4(*row.sizes, spec.k)
        x = dequantize(a, a_scale).bfloat16()
        ours = functools.partial(package.mxfp4_gemm, x, *shuffled, **options)
        entrants = {
            OURS: Entrant(ours, L2_LIMIT),
            CUBLAS: Entrant(functools.partial(torch.nn.functional.linear, x, widened)),
        }
        if HUMMING in peers:
            entrants[HUMMING] = Entrant(humming.linear(layer, x))
            entrants[HUMMING_FP8] = Entrant(humming.linear(fp8_layer, x), FP8_LIMIT)
        expected = functools.partial(reference.mxfp4_gemm_reference, a, a_scale, b, b_scale)
        yield Case(entrants, expected)


def fp8_cases(
    package: ModuleType, spec: GemmSpec, rows: Sequence[Row], peers: Collection[str]
) -> Iterator[Case]:
    """Ours quantises the activations. cuBLAS is given them, and the weights, widened to bf16."""
    b, b_scale = fp8.quantize_blocks(_random(spec.n, spec.k), "reciprocal")
    shuffled, widened = package.shuffle_weight(b), fp8.dequantize_blocks(b, b_scale).bfloat16()
    read = pure_read(package, b.numel(), b.device)
    for row in rows:
        x = _random(*row.sizes, spec.k)
        a, a_scale = fp8.quantize(x, fp8.BLOCK, "reciprocal")
        rounded = fp8.dequantize(a, a_scale).bfloat16()
        ours = functools.partial(package.fp8_gemm, x, shuffled, b_scale, layout="shuffled")
        entrants = {
            OURS: Entrant(ours, L2_LIMIT),
            CUBLAS: Entrant(functools.partial(torch.nn.functional.linear, rounded, widened)),
            READ: Entrant(read, None),
        }
        expected = functools.partial(reference.fp8_gemm_reference, a, a_scale, b, b_scale)
        yield Case(entrants, expected)


def bf16_cases(
    package: ModuleType, spec: GemmSpec, rows: Sequence[Row], peers: Collection[str]
) -> Iterator[Case]:
    b = _random(spec.n, spec.k)
    for row in rows:
        x = _random(*row.sizes, spec.k)
        ours = functools.partial(package.bf16_gemm, x, b, out_dtype=spec.out_dtype)
        theirs = functools.partial(torch.nn.functional.linear, x, b)
        if spec.out_dtype == "fp32":
            theirs = functools.partial(torch.mm, x, b.T, out_dtype=torch.float32)
        entrants = {OURS: Entrant(ours, L2_LIMIT), CUBLAS: Entrant(theirs)}
        yield Case(entrants, functools.partial(reference.bf16_gemm_reference, x, b))


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")
