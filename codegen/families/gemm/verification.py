"""What `verify` runs for a GEMM kernel."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from ...family import Kernel
from ...harness.accuracy import Measurement, relative_l2, wrong_bytes
from ...harness.guard import writable
from ..quant.inputs import DTYPES, make_values
from ..quant.reference import shuffle_scales_reference
from . import table
from .formats import MXFP8
from .inputs import make_case, quantized
from .spec import GemmSpec, GemmWorkload

L2_LIMIT = 3e-3
TOLERANCE = 0.01  # The leaderboard's, both absolute and relative.


@dataclass(frozen=True, kw_only=True)
class QuantizerWorkload(GemmWorkload):
    """For the kernel's quantiser alone, which no call reaches if every range is fused."""

    def __str__(self) -> str:
        return f"m={self.m}, quantiser"


@dataclass(frozen=True, kw_only=True)
class PlainScaleWorkload(GemmWorkload):
    def __str__(self) -> str:
        return f"m={self.m}, plain a_scale"


def small_workload(spec: GemmSpec) -> GemmWorkload:
    return GemmWorkload(m=13)


def covering_workloads(kernel: Kernel, like: Sequence[GemmWorkload] = ()) -> list[GemmWorkload]:
    """The least M that runs each range's tiling."""
    ends, tails = kernel.plan.ends, dict(kernel.plan.tails)
    least = [GemmWorkload(m=tails.get(m, m) + 1) for m in (0, *ends)]
    if like:
        return [least[index] for index in sorted({bisect.bisect_left(ends, w.m) for w in like})]
    if kernel.spec.mixes_layouts:
        few = least[: len(table.Plan.ranges(plain_a_scale=True))]
        return [*least, *(PlainScaleWorkload(m=each.m) for each in few)]
    return least + [QuantizerWorkload(m=33)] * kernel.spec.quantizes


def check(
    package: ModuleType, spec: GemmSpec, workload: GemmWorkload, device: torch.device
) -> Iterator[Measurement]:
    if isinstance(workload, QuantizerWorkload):
        yield _check_quantizer(package, spec, workload.m, device)
        return
    case = make_case(spec, workload.m)
    if isinstance(workload, PlainScaleWorkload):
        case = case.with_plain_a_scale()
    out = torch.full((workload.m, spec.n), torch.nan, dtype=DTYPES[spec.out_dtype], device=device)
    getattr(package, spec.function)(**case.on(device), out=writable(out))
    yield from compare(out, case.expected())


def compare(out: torch.Tensor, expected: torch.Tensor) -> Iterator[Measurement]:
    yield Measurement("relative L2", relative_l2(out, expected), L2_LIMIT)
    close = torch.isclose(out.cpu().double(), expected, rtol=TOLERANCE, atol=TOLERANCE)
    yield Measurement("elements beyond 1%", int((~close).sum()), 0)


def _check_quantizer(
    package: ModuleType, spec: GemmSpec, m: int, device: torch.device
) -> Measurement:
    x, backend = make_values(m, spec.k, dtype=spec.a_dtype), package._runtime.backend_for(device)
    launches = package.gemm.launches
    kernel = launches.KERNELS.find(backend.target, vars(spec))
    actual_codes, actual_scales, _ = launches.quantized(backend, kernel, x.to(device))
    codes, scales = quantized(spec, x)
    if spec.a_format is MXFP8:  # Its padding is not written.
        actual_scales = actual_scales.cpu() * shuffle_scales_reference(torch.ones_like(scales))
    scales = shuffle_scales_reference(scales) if spec.a_format.is_mx else scales.T.contiguous()
    errors = wrong_bytes((actual_codes, actual_scales), (codes, scales))
    return Measurement("wrong bytes", errors, 0)
