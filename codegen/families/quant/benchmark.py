"""What `report`, `bench` and `tune` run for a quantisation kernel."""

import functools
from collections.abc import Mapping, Sequence
from types import ModuleType

import torch

from ...harness.benchmark import Benchmark
from ...harness.mxfp4 import BLOCK
from ...targets import Target
from .inputs import make_values
from .spec import QuantSpec, QuantWorkload


def prepare(
    package: ModuleType, spec: QuantSpec, workload: QuantWorkload, device: torch.device
) -> Benchmark:
    """FP8 is timed with a dynamic scale."""
    x = make_values(workload.rows, workload.cols, dtype=spec.x_dtype).to(device)
    if spec.format == "fp8_groups":
        call = functools.partial(package.fp8_group_quantize, x, **spec.options)
        scales = x.numel() // (spec.group_size or workload.cols)
        return Benchmark(call, x.nbytes + x.numel() + 4 * scales)
    if spec.format != "mxfp4":
        return Benchmark(functools.partial(package.fp8_quantize, x), x.nbytes + x.numel())
    call = functools.partial(package.mxfp4_quantize, x, **spec.options)
    return Benchmark(call, x.nbytes + x.numel() // 2 + x.numel() // BLOCK)


def search_space(
    spec: QuantSpec, workloads: Sequence[QuantWorkload], target: Target
) -> Mapping[str, Sequence[int]]:
    units = target.compute_units
    return {} if spec.format != "fp8_e4m3" else {"workgroups": [units, 2 * units, 4 * units]}
