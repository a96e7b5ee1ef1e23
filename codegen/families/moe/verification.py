"""What `verify` runs for an MoE kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from ...family import Kernel
from ...harness.accuracy import Measurement, relative_l2, wrong_bytes
from ...harness.guard import writable
from ...harness.machine import on_device
from ..quant.reference import shuffle_scales_reference
from .inputs import layer, make_inputs, route, route_runs
from .reference import moe_reference, moe_sort_reference
from .routings import covering_routings
from .spec import MoeSpec, MoeWorkload

L2_LIMIT = 1e-2
TOLERANCE = 0.05  # amd-moe-mxfp4's, both absolute and relative. No element may exceed it.

_SORT_BLOCK, _SORT_SCALES = 16, 10


@dataclass(frozen=True, kw_only=True)
class NarrowWorkload(MoeWorkload):
    """Tokens choose among the last few experts, which keeps a large layer cheap to simulate."""

    experts: int


@dataclass(frozen=True, kw_only=True)
class RunsWorkload(MoeWorkload):
    """Each of the last few experts gets so many rows. The other choices name no expert."""

    runs: tuple[int, ...]

    def __str__(self) -> str:
        return f"tokens={self.tokens} experts={len(self.runs)} rows={sum(self.runs)}"


@dataclass(frozen=True, kw_only=True)
class SortWorkload(MoeWorkload):
    """For `moe_sort` and `moe_sort_scales`, at the spec's experts and top_k."""

    def __str__(self) -> str:
        return f"tokens={self.tokens}, sort"


def small_workload(spec: MoeSpec) -> MoeWorkload:
    return NarrowWorkload(tokens=5, experts=min(2, spec.experts))


def covering_workloads(kernel: Kernel, like: Sequence[MoeWorkload] = ()) -> list[MoeWorkload]:
    workloads: list[MoeWorkload] = [
        RunsWorkload(tokens=tokens, runs=runs)
        for sizes, routings in covering_routings(kernel.plan)
        if not like or any(workload.tokens in sizes for workload in like)
        for tokens, runs in routings
    ]
    return workloads if like else [*workloads, SortWorkload(tokens=37)]


def check(
    package: ModuleType, spec: MoeSpec, workload: MoeWorkload, device: torch.device
) -> Iterator[Measurement]:
    ids, weights = route(spec, workload.tokens)
    if isinstance(workload, SortWorkload):
        yield from _check_sort(package, spec.experts, ids, weights, device)
        return
    if isinstance(workload, NarrowWorkload):
        runs = [workload.tokens] * min(workload.experts, spec.top_k)
        ids, weights = route_runs(spec, workload.tokens, runs)
    elif isinstance(workload, RunsWorkload):
        ids, weights = route_runs(spec, workload.tokens, workload.runs)
    inputs = make_inputs(spec, ids, weights)
    expected = moe_reference(**inputs)
    dtype = torch.float16 if spec.out_dtype == "fp16" else torch.bfloat16
    out = torch.full(expected.shape, torch.nan, dtype=dtype, device=device)
    layer(package, spec)(**on_device(inputs, device), out=writable(out))
    yield Measurement("relative L2", relative_l2(out, expected), L2_LIMIT)
    yield Measurement("mismatched elements", mismatches(out, expected), 0)


def mismatches(actual: torch.Tensor, expected: torch.Tensor) -> int:
    close = torch.isclose(actual.cpu().double(), expected.double(), TOLERANCE, TOLERANCE)
    return int((~close).sum())


def _check_sort(
    package: ModuleType,
    experts: int,
    ids: torch.Tensor,
    weights: torch.Tensor,
    device: torch.device,
) -> Iterator[Measurement]:
    tokens, lists = len(ids), moe_sort_reference(ids, weights, experts, _SORT_BLOCK)
    actual = package.moe_sort(ids.to(device), weights.to(device), experts, _SORT_BLOCK)
    values = [*lists, [len(lists[0]), tokens]]
    expected = [torch.tensor(v, dtype=a.dtype) for v, a in zip(values, actual, strict=True)]
    defined = [a[: len(e)] for a, e in zip(actual, expected, strict=True)]
    yield Measurement("wrong bytes", wrong_bytes(defined, expected), 0)

    scales = torch.arange(tokens * _SORT_SCALES).remainder(251).byte().view(tokens, -1)
    gathered = package.moe_sort_scales(
        scales.to(device), actual[0], actual[3], tokens=tokens, block_size=_SORT_BLOCK
    )
    plain = scales.new_zeros(len(gathered), _SORT_SCALES)
    padded = torch.cat([scales, plain[:1]])  # Padding names the token after the last.
    plain[: len(expected[0])] = padded[expected[0] % 2**24]
    shuffled = shuffle_scales_reference(plain)[: len(gathered)]
    yield Measurement("wrong bytes, scales", wrong_bytes([gathered], [shuffled]), 0)
