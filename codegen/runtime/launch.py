"""A launch as data, and the choice of the backend that carries it out."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

# A tensor or None is a pointer, an int is an int32 and a float is a float32.
Argument = torch.Tensor | None | int | float | ctypes.c_int64


@dataclass(frozen=True, slots=True)
class Launch:
    """One kernel launch. `grid` counts workgroups, `block` threads, `lds_bytes` dynamic LDS.

    On sm_90, a launch that `starts_early` may overlap the one before it. Its kernel must wait for
    that one before it writes to global memory, or reads what that one may write.
    """

    source: Path
    symbol: str
    grid: tuple[int, int, int]
    block: int
    lds_bytes: int
    args: tuple[Argument, ...]
    starts_early: bool = False


class Backend(Protocol):
    """Allocates and launches on one device: a GPU, or the simulator."""

    @property
    def target(self) -> str:
        """The device's architecture, such as "gfx950"."""

    @property
    def compute_units(self) -> int:
        """How many the device has, which may be fewer than its architecture's most."""

    def output(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised memory that the caller will receive."""

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised memory that only this call's launches see."""

    def counters(self, count: int) -> torch.Tensor:
        """At least `count` int32 zeros. The kernel that uses them must leave them zero."""

    def run(self, launch: Launch) -> None:
        """Enqueue `launch` behind the caller's earlier work, without synchronising."""


Interceptor = Callable[[torch.device, Backend], Backend]

_override: ContextVar[Backend | None] = ContextVar("wavesmith_backend", default=None)
_interceptor: ContextVar[Interceptor | None] = ContextVar("wavesmith_interceptor", default=None)

_gpus: dict[torch.device, Backend] = {}


def use_backend(backend: Backend) -> AbstractContextManager[None]:
    """Send this thread's calls on CPU tensors to `backend`."""
    return _setting(_override, backend)


def intercept(interceptor: Interceptor) -> AbstractContextManager[None]:
    """Send all this thread's calls to what `interceptor` makes of their device and backend."""
    return _setting(_interceptor, interceptor)


def backend_for(device: torch.device) -> Backend:
    """The backend that runs kernels on tensors of `device`."""
    backend, interceptor = _gpus.get(device) or _device_backend(device), _interceptor.get()
    return backend if interceptor is None else interceptor(device, backend)


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _device_backend(device: torch.device) -> Backend:
    if device.type == "cuda":  # torch's name for AMD GPUs too
        from .gpu import GpuBackend  # it imports this module

        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        return _gpus.get(device) or _gpus.setdefault(device, GpuBackend(device))
    backend = _override.get()
    if device.type == "cpu" and backend is not None:
        return backend
    package = __name__.rsplit(".", 2)[0]
    raise ValueError(
        f"the tensors are on device {device}, but kernels need a GPU or the simulator:\n\n"
        "    from codegen.simulator import simulate  # installed: wavesmith.codegen.simulator\n\n"
        f"    with simulate({package}):  # CPU tensors\n"
        "        ..."
    )
