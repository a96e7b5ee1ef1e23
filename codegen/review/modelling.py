"""Models the launches of changed entry points, each through its own package's dispatcher."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType

import torch

from ..family import Kernel, Workload
from ..harness.package import import_package
from ..model import estimate
from ..runtime.recording import Rehearsal
from ..specs.selection import distinct_sizes
from ..targets import GFX950
from .differences import Difference, Side


def model(
    kernels: Sequence[Kernel], differences: Sequence[Difference], say: Callable[[str], None]
) -> Iterator[str]:
    """Fills in each side's `times` at today's workloads. Yields why some cannot be modelled."""
    packages = functools.cache(import_package)
    jobs = [
        (kernel, workload, when, sides)
        for kernel in kernels
        if kernel.target == GFX950
        for workload in _workloads(kernel)
        for when in ("before", "after")
        if (sides := _launched_by(kernel, [getattr(each, when) for each in differences]))
    ]
    for number, (kernel, workload, when, sides) in enumerate(jobs, start=1):
        case = f"{kernel.name} {workload}"
        say(f"modelling {number}/{len(jobs)} {case} ({when})")
        try:
            package = packages(next(iter(sides.values())).source.package)
            _model_call(package, kernel, workload, sides, case)
        except Exception as error:  # An old dispatcher can refuse today's call in any way.
            reason = str(error).partition("\n")[0]
            yield f"{case} is not modelled {when} the change: {reason}"


def _workloads(kernel: Kernel) -> list[Workload]:
    """Those to time, or all if there are none."""
    listed = [workload for workloads in kernel.workloads.values() for workload in workloads]
    return distinct_sizes([workload for workload in listed if workload.benchmark] or listed)


def _launched_by(kernel: Kernel, sides: Sequence[Side | None]) -> dict[str, Side]:
    """By symbol, those in the kernel's own source or in one that its family shares."""
    return {
        side.entry.symbol: side
        for side in sides
        if side and side.source.family == kernel.family.name
        if side.source.path.with_stem(kernel.name).exists()
        if side.source.name == kernel.name or not side.source.spec_files
    }


def _model_call(
    package: ModuleType, kernel: Kernel, workload: Workload, sides: Mapping[str, Side], case: str
) -> None:
    cpu = torch.device("cpu")
    call = kernel.family.benchmark().prepare(package, kernel.spec, workload, cpu).call
    with package._runtime.use_backend(dry_run := Rehearsal(GFX950.name, GFX950.compute_units)):
        call()
    if any(launch.symbol in sides for launch in dry_run.launches):
        for launch in estimate(package, call).launches:
            if side := sides.get(launch.record.symbol):
                side.times[case] = side.times.get(case, 0) + launch.microseconds
