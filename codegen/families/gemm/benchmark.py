"""What `report`, `bench` and `tune` run for a GEMM kernel."""

import dataclasses
import functools
import heapq
import itertools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from ...arithmetic import ceil_div
from ...harness.benchmark import Benchmark, Call
from ...schema import keys_of
from ...targets import Target
from ..quant.inputs import DTYPES
from .formats import FP8, MXFP4
from .inputs import make_case
from .plan import ranked
from .spec import GemmSpec, GemmWorkload, TilingHints
from .tiling import range_of

_TRIED_TILINGS = 24


def prepare(
    package: ModuleType, spec: GemmSpec, workload: GemmWorkload, device: torch.device
) -> Benchmark:
    m = workload.m
    inputs = make_case(spec, m).on(device)
    is_plain_call = not spec.bias and spec.out_dtype == "bf16"
    has_peer = spec.a_format is FP8 or (spec.a_format is MXFP4 and spec.layout == "shuffled")
    return Benchmark(
        call=functools.partial(getattr(package, spec.function), **inputs),
        compulsory_bytes=compulsory_bytes(spec, m),
        peer=(
            functools.partial(_aiter_call, spec, m, device) if is_plain_call and has_peer else None
        ),
    )


def compulsory_bytes(spec: GemmSpec, m: int) -> int:
    n, k, b = spec.n, spec.k, spec.b_format
    a_bytes = m * k * (2 if spec.has_float_a else spec.a_format.bytes)
    scale_rows = n if b.is_mx else ceil_div(n, FP8.scale_elems)
    b_bytes = k * (n * b.bits / 8 + scale_rows * (b.bytes - b.bits / 8))
    return int(a_bytes + b_bytes) + DTYPES[spec.out_dtype].itemsize * n * (m + spec.bias)


def _aiter_call(spec: GemmSpec, m: int, device: torch.device, aiter: ModuleType) -> Call:
    """aiter's GEMM alone: its activations are quantised beforehand."""
    inputs = make_case(dataclasses.replace(spec, a_dtype=spec.b_dtype), m).on(device)
    a, b, a_scale, b_scale = (inputs[name] for name in ("a", "b", "a_scale", "b_scale"))
    if spec.b_format is MXFP4:
        codes = (each.view(torch.float4_e2m1fn_x2) for each in (a, b))
        scales = (each.view(torch.float8_e8m0fnu) for each in (a_scale, b_scale))
        return functools.partial(aiter.gemm_a4w4, *codes, *scales, bpreshuffle=True)
    if spec.layout == "plain":
        return functools.partial(aiter.gemm_a8w8_blockscale, a, b, a_scale, b_scale)
    transposed = a_scale.T.view(a_scale.shape)
    return functools.partial(aiter.gemm_a8w8_blockscale_bpreshuffle, a, b, transposed, b_scale)


def search_space(
    spec: GemmSpec, workloads: Sequence[GemmWorkload], target: Target
) -> Mapping[str, Sequence[dict[str, Any]]]:
    """For each range that has a workload, the tilings that the planner ranks highest."""
    space = {}
    for span in dict.fromkeys(range_of(workload.m) for workload in workloads):
        kinds = (ranked(spec, TilingHints(elastic=kind), target, span) for kind in (False, True))
        best = itertools.islice(heapq.merge(*kinds, key=lambda t: t.cost()), _TRIED_TILINGS)
        space[span.name] = [{key: getattr(t, key) for key in keys_of(TilingHints)} for t in best]
    return space
