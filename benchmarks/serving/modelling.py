"""Generates a shape's kernel under its default plan, models it, and remembers the results."""

import functools
import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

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
from codegen.specs.loader import Catalog, load_specs

from . import calls
from .grid import Shape

_LARGEST_WHOLE = 1 << 35  # Beyond this many multiply-adds a GEMM may be sampled, as aiter's are.
_MOST_WHOLE_TOKENS = 4096  # Of an MoE layer.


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

    def result(self, tokens: int, *, skewed: bool = False, sampled: bool = False) -> Result:
        """From the cache, if the same launches have been modelled by the same model."""

        def work_out(folder: Path) -> Path:
            _, estimate = self.estimate(tokens, skewed=skewed, sampled=sampled)
            (folder / "result.json").write_text(json.dumps([estimate.microseconds, estimate.bound]))
            return folder / "result.json"

        call, lister = self._call(tokens, skewed), _Lister()
        with self.package._runtime.use_backend(lister):
            call.run()
        key = [repr((self.shape, tokens, skewed, sampled and self._is_large(call, tokens)))]
        path = cached_build("serving", key + lister.texts, _model(self.shape.family), work_out)
        microseconds, bound = json.loads(path.read_text())
        return Result(microseconds, bound, *call.floor())

    def estimate(
        self, tokens: int, *, skewed: bool = False, sampled: bool = False, profile: bool = False
    ) -> tuple[calls.Call, Estimate]:
        call, recording = self._call(tokens, skewed), Recording()
        if sampled and self._is_large(call, tokens):
            with self.package._runtime.use_backend(_Sampler(recording)):
                call.run()
        else:
            recording.call(self.package, call.run)
        return call, recording.estimate(profile=profile)

    def _call(self, tokens: int, skewed: bool) -> calls.Call:
        return calls.prepare(self.package, self.catalog.kernels[0].spec, self.shape, tokens, skewed)

    def _is_large(self, call: calls.Call, tokens: int) -> bool:
        if self.shape.family == "moe":
            return tokens > _MOST_WHOLE_TOKENS
        return self.shape.family == "gemm" and call.products > _LARGEST_WHOLE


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
        apply_changes(out, pending_changes(out, render(catalog)))
        yield Modeller(catalog, import_package(out), shape)


class _Partial(Session):
    """A backend that leaves most of its scratch memory untouched, and so does not poison it."""

    def __init__(self) -> None:
        super().__init__(flatten, None)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=dtype)


class _Lister(_Partial):
    """Runs nothing, but describes each launch: its machine code, its grid and its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []

    def run(self, launch: Launch) -> None:
        kernel = compile_kernel(launch.source).kernel(launch.symbol)
        code = [each.encoding for each in kernel.instructions]
        arguments = [(a.shape, a.dtype) if isinstance(a, torch.Tensor) else a for a in launch.args]
        sizes = kernel.descriptor.registers, kernel.lds_bytes, launch.lds_bytes
        self.texts.append(repr((code, sizes, launch.grid, launch.block, arguments)))


class _Sampler(_Partial):
    """Runs one XCD's share of each uniform launch."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def run(self, launch: Launch) -> None:
        arguments = launch.args
        self._recording.launch(
            *(compile_kernel(launch.source), launch.symbol, launch.grid, launch.block, arguments),
            uniform=_is_uniform(arguments),
        )


def _is_uniform(arguments: Any) -> bool:
    """Whether a launch's workgroups are independent, and do equal work."""
    if hasattr(arguments, "band"):  # MoE's last window may be thin, and its last band short.
        missing = arguments.windows * arguments.window_tokens - arguments.tokens
        if missing >= arguments.windows or arguments.windows % arguments.band:
            return False
    return getattr(arguments, "counters", 0) is None or hasattr(arguments, "products")


@functools.cache
def _model(family: str) -> str:
    """A digest of all but the launches that a result depends on."""
    folders = HOME / "codegen/model", HOME / "codegen/simulator"
    paths = [path for folder in folders for path in folder.rglob("*")]
    paths += [HOME / f"codegen/families/{family}/inputs.py", HOME / "codegen/targets.py"]
    paths += [Path(__file__), Path(calls.__file__)]
    texts = (path.read_bytes() for path in sorted(paths) if path.suffix in (".py", ".cpp", ".h"))
    return hashlib.sha256(b"".join(texts)).hexdigest()
