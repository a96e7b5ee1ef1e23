"""Generates a shape's kernel under its default plan, models it, and remembers the results."""

import functools
import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from codegen import HOME
from codegen.errors import as_toml
from codegen.harness.package import import_package
from codegen.model import Estimate, Recording
from codegen.output.render import render
from codegen.output.writer import apply_changes, pending_changes
from codegen.runtime.cache import cached_build
from codegen.runtime.launch import Launch
from codegen.runtime.source import flatten
from codegen.simulator import compile_kernel
from codegen.simulator.session import Session
from codegen.simulator.toolchain import find_toolchain
from codegen.specs.loader import Catalog, load_specs

from . import calls
from .grid import Shape

_SHARED = ("_device", "targets")
_LARGEST_WHOLE = 1 << 35  # Beyond this many multiply-adds a GEMM may be sampled, as aiter's are.


@dataclass(frozen=True)
class Result:
    microseconds: float
    bound: str
    floor_us: float
    floor_bound: str


@dataclass(frozen=True)
class Modeller:
    catalog: Catalog  # Of the one kernel.
    package: ModuleType
    shape: Shape
    digest: str  # Of the generated files that decide its launches.

    def result(self, tokens: int, *, skewed: bool = False, sampled: bool = False) -> Result:
        """From the cache, if the same code has been modelled by the same model."""

        def work_out(folder: Path) -> Path:
            call, estimate = self.estimate(tokens, skewed=skewed, sampled=sampled)
            result = estimate.microseconds, estimate.bound, *call.floor()
            (folder / "result.json").write_text(json.dumps(result))
            return folder / "result.json"

        key = [repr((self.shape, tokens, skewed, sampled, find_toolchain())), self.digest]
        return Result(*json.loads(cached_build("serving", key, _model(), work_out).read_text()))

    def estimate(
        self, tokens: int, *, skewed: bool = False, sampled: bool = False, profile: bool = False
    ) -> tuple[calls.Call, Estimate]:
        call = calls.prepare(self.package, self.catalog.kernels[0].spec, self.shape, tokens, skewed)
        recording = Recording()
        if sampled and self.shape.family == "gemm" and call.products > _LARGEST_WHOLE:
            with self.package._runtime.use_backend(_Sampler(recording)):
                call.run()
        else:
            recording.call(self.package, call.run)
        return call, recording.estimate(profile=profile)


@contextmanager
def modeller(shape: Shape) -> Iterator[Modeller]:
    with tempfile.TemporaryDirectory(prefix="wavesmith-") as name:
        specs, out = Path(name, "specs"), Path(name, "generated")
        keys = (f"{key} = {as_toml(value)}" for key, value in calls.spec_keys(shape).items())
        specs.mkdir()
        (specs / "grid.toml").write_text(
            "\n".join([f'family = "{shape.family}"', "[[kernel]]", *keys])
        )
        catalog = load_specs(specs)
        files = render(catalog)
        apply_changes(out, pending_changes(out, files))
        own = [item for item in files.items() if item[0].parts[0] in (shape.family, *_SHARED)]
        digest = hashlib.sha256(repr(own).encode()).hexdigest()
        yield Modeller(catalog, import_package(out), shape, digest)


class _Sampler(Session):
    """Runs one XCD's share of a GEMM, unless its workgroups meet at counters."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(flatten, None)
        self._recording = recording

    def run(self, launch: Launch) -> None:
        arguments: Any = launch.args
        self._recording.launch(
            *(compile_kernel(launch.source), launch.symbol, launch.grid, launch.block, arguments),
            uniform=hasattr(arguments, "counters") and arguments.counters is None,
        )


@functools.cache
def _model() -> str:
    """A digest of all but the kernel that a result depends on."""
    folders = HOME / "codegen/model", HOME / "codegen/simulator"
    paths = [path for folder in folders for path in folder.rglob("*")]
    paths += [*HOME.glob("codegen/families/*/inputs.py"), HOME / "codegen/targets.py"]
    paths += [Path(__file__), Path(calls.__file__)]
    texts = (path.read_bytes() for path in sorted(paths) if path.suffix in (".py", ".cpp", ".h"))
    return hashlib.sha256(b"".join(texts)).hexdigest()
