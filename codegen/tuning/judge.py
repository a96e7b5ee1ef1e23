"""Times and checks candidates, and remembers the verdicts so that a search can resume."""

import dataclasses
import functools
import hashlib
import importlib
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ..custom.family import CustomFamily
from ..family import Kernel, Workload
from ..harness.entry_points import source_of
from ..harness.machine import Machine
from ..harness.package import import_package
from ..harness.prebuilding import prebuilding
from ..harness.timing import time_on_gpu
from ..harness.verification import covering_workloads, measure
from ..model import estimate
from ..output.origins import Origins
from ..output.render import TEMPLATES, render
from ..output.writer import write_package
from ..runtime.cache import BuildError, cached_build
from ..simulator import Fault, ToolchainError, compile_kernel
from ..specs.loader import Catalog


@dataclasses.dataclass(frozen=True)
class WorkloadJudge:
    catalog: Catalog
    workloads: Sequence[Workload]
    machine: Machine
    events: bool = False  # As for `time_on_gpu`.

    def identity(self, kernel: Kernel) -> str:
        """Equal for plans that generate the same files, as under a hint that the target ignores."""
        return hashlib.sha256(repr(render(self._only(kernel))).encode()).hexdigest()

    def expect(self, kernels: Sequence[Kernel]) -> None:
        """On a GPU, compiling takes far longer than timing. Failures are left to the timing."""
        if self.machine.gpu is None or len(kernels) < 2:
            return
        with ExitStack() as stack:
            packages = [stack.enter_context(self._generated(kernel)) for kernel in kernels]
            sources = list(map(source_of, packages, kernels))
            wait(stack.enter_context(prebuilding(packages[0], sources, self.machine.target)))

    def microseconds(self, kernel: Kernel) -> float | str:
        verdict: float | str = self._remember(f"time {self.events}", kernel, self._time)
        return verdict

    def objection(self, kernel: Kernel, full: bool) -> str | None:
        sizes = self.workloads if full else covering_workloads(kernel, self.workloads)
        verdict: str | None = self._remember(
            f"check {sizes}", kernel, functools.partial(self._check, sizes)
        )
        return verdict

    def _time(self, package: ModuleType, kernel: Kernel) -> float | str:
        if self.machine.gpu is None and (spilling := _spilling(package, kernel)):
            return f"{spilling} spills registers"
        times = []
        for workload in self.workloads:
            prepare = kernel.family.benchmark().prepare
            call = prepare(package, kernel.spec, workload, self.machine.device).call
            if self.machine.gpu:
                times.append(time_on_gpu(call, self.machine.device, self.events))
            else:
                times.append(estimate(package, call).microseconds)
        return statistics.geometric_mean(times)

    def _check(self, sizes: Sequence[Workload], package: ModuleType, kernel: Kernel) -> str | None:
        for workload in sizes:
            for each in measure(package, kernel, workload, self.machine):
                if not each.passed:
                    return f"{each.metric} is {each.error:.2g} at {workload}, over {each.limit:.2g}"
        return None

    def _remember(
        self, question: str, kernel: Kernel, answer: Callable[[ModuleType, Kernel], Any]
    ) -> Any:
        def work_out(folder: Path) -> Path:
            with self._generated(kernel) as package:
                cache = importlib.import_module("._runtime.cache", package.__name__)
                try:
                    verdict = answer(package, kernel)
                except Fault as fault:
                    verdict = str(fault).splitlines()[0]
                except cache.BuildError as error:  # The package has a class of its own.
                    raise BuildError(str(error)) from None
            (folder / "verdict.json").write_text(json.dumps(verdict))
            return folder / "verdict.json"

        key = [question, kernel.name, repr(kernel.plan), repr(self.workloads), repr(self.machine)]
        if isinstance(kernel.family, CustomFamily):
            key.append(_digest(kernel.family.folder))
        try:
            return json.loads(cached_build("trial", key, _code_digest(), work_out).read_text())
        except (BuildError, ToolchainError) as error:  # Not remembered: it may be the machine's.
            origins = Origins(self._only(kernel))
            return " ".join(origins.locate(str(error)).split())[:300]

    def _only(self, kernel: Kernel) -> Catalog:
        return dataclasses.replace(self.catalog, kernels=(kernel,))

    @contextmanager
    def _generated(self, kernel: Kernel) -> Iterator[ModuleType]:
        with tempfile.TemporaryDirectory(prefix="wavesmith-") as folder:
            write_package(self._only(kernel), Path(folder))
            yield import_package(Path(folder))


def _spilling(package: ModuleType, kernel: Kernel) -> str | None:
    code = compile_kernel(source_of(package, kernel))
    entries = map(code.kernel, code.symbols)
    return next((each.symbol for each in entries if each.spills or each.scratch_bytes), None)


@functools.cache
def _code_digest() -> str:
    """Verdicts hold only for the templates, model and references that gave them."""
    return _digest(TEMPLATES, Path(__file__).parents[1])


def _digest(*roots: Path) -> str:
    digest = hashlib.sha256()
    for root in roots:
        for path in sorted(root.rglob("*")):
            if path.is_file() and path.suffix != ".pyc":
                digest.update(path.read_bytes())
    return digest.hexdigest()
