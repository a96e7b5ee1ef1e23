"""The backend that runs kernels on a GPU."""

import ctypes
import functools
import importlib.util
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from .build import LAUNCHER, build_library
from .launch import Launch

_REQUEST = "<Qi3III"  # struct Request in launcher.cpp
_CONSTANT = -1  # in its struct Argument, for no tensor
_MIN_COUNTERS = 4096
_SPARE_COUNTERS = 512 * _MIN_COUNTERS  # 8 MiB, enough for 512 graphs


class Place(NamedTuple):
    """An address: `offset` bytes into the tensor of some index."""

    tensor: int
    offset: int = 0


@dataclass(slots=True)
class _Kernel:
    handle: int
    allowed_lds_bytes: int = 32 * 1024  # much more dynamic LDS has to be asked for


class GpuBackend:
    """Allocates on one GPU and launches on its current stream, compiling kernels on first use."""

    def __init__(self, device: torch.device) -> None:
        self.target = _architecture(device.index)
        self._device = device
        self._index = device.index
        self._kernels: dict[tuple[Path, str], _Kernel] = {}
        # (stream, whether it is capturing) -> (capture id, counters)
        self._counters: dict[tuple[int, bool], tuple[int, torch.Tensor]] = {}
        self._spare_counters: torch.Tensor | None = None

    @functools.cached_property
    def launcher(self) -> ModuleType:
        """The functions of launcher.cpp."""
        name, path = "wavesmith_launcher", str(build_library(LAUNCHER, self.target))
        spec = ModuleSpec(name, ExtensionFileLoader(name, path), origin=path)
        return importlib.util.module_from_spec(spec)

    def output(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        # A size given by name is parsed in two thirds of the time.
        return torch.empty(size=shape, dtype=dtype, device=self._device)

    # torch's allocator reuses freed memory only on the same stream, or in the same graph pool.
    scratch = output

    def allocator(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        """A quick way to repeat `output` or `scratch`."""
        # As Inductor's code does. It skips torch's dispatch, but only serves the current device.
        empty = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
        current_device = getattr(torch._C, "_cuda_getDevice", None)
        if empty is None or current_device is None:
            return functools.partial(self.output, shape, dtype)
        strides = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))

        def allocate() -> torch.Tensor:
            if current_device() == self._index:
                return empty(shape, strides, dtype)
            return self.output(shape, dtype)

        return allocate

    def counters(self, count: int) -> torch.Tensor:
        """Zeros kept for the current stream, which is what orders the kernels that share them.

        A graph can be replayed on any stream, so each capture gets its own. They come from a stock
        that the first eager call zeroes; without one, the graph gets a fill.
        """
        stream = self._stream()
        # The default stream cannot be captured.
        capture = self.launcher.capture_id(self._index, stream) if stream else 0
        owner, counters = self._counters.get((stream, capture != 0), (0, None))
        if counters is None or owner != capture or counters.numel() < count:
            counters = self._new_counters(max(count, _MIN_COUNTERS), capturing=capture != 0)
            self._counters[stream, capture != 0] = capture, counters
        return counters

    def run(self, launch: Launch) -> None:
        self.bind(launch, {})([])

    def bind(
        self, launch: Launch, pointers: Mapping[int, Place]
    ) -> Callable[[list[torch.Tensor]], None]:
        """A quick way to repeat `launch` on other tensors.

        `pointers` says, by an argument's position, where it points among those tensors.
        """
        arguments = _encode_arguments(launch, pointers)
        kernel = self._kernels.get((launch.source, launch.symbol)) or self._load(launch)
        sizes = *launch.grid, launch.block, launch.lds_bytes
        try:
            request = struct.pack(_REQUEST, kernel.handle, self._index, *sizes) + arguments
        except struct.error:
            raise self._launch_error(launch, "its sizes must be unsigned 32-bit numbers") from None
        if launch.lds_bytes > kernel.allowed_lds_bytes:
            self._allow_lds(kernel, launch)
        send, stream = self.launcher.launch, self._stream

        def run(tensors: list[torch.Tensor]) -> None:
            try:
                send(request, stream(), tensors)
            except RuntimeError as error:
                raise self._launch_error(launch, error) from None

        return run

    def _new_counters(self, count: int, capturing: bool) -> torch.Tensor:
        spare = self._spare_counters
        if capturing and spare is not None and len(spare) >= count:
            counters, self._spare_counters = spare[:count], spare[count:]
            return counters
        if spare is None and not capturing:
            self._spare_counters = self._zeros(_SPARE_COUNTERS)
        return self._zeros(count)

    def _zeros(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self._device)

    def _stream(self) -> int:
        # As Triton and Inductor do: torch.cuda.current_stream builds a Stream object each time.
        return torch._C._cuda_getCurrentRawStream(self._index)

    def _load(self, launch: Launch) -> _Kernel:
        library = ctypes.CDLL(str(build_library(launch.source, self.target)))
        try:
            # On the host, a kernel's symbol names the variable whose address is its handle.
            handle = ctypes.addressof(ctypes.c_char.in_dll(library, launch.symbol))
        except ValueError:
            raise LookupError(f"{launch.source} has no kernel named {launch.symbol}") from None
        return self._kernels.setdefault((launch.source, launch.symbol), _Kernel(handle))

    def _allow_lds(self, kernel: _Kernel, launch: Launch) -> None:
        allow = self.launcher.allow_lds
        try:
            allow(self._index, kernel.handle, launch.lds_bytes)
        except (RuntimeError, OverflowError) as error:
            raise self._launch_error(launch, error) from None
        kernel.allowed_lds_bytes = launch.lds_bytes

    def _launch_error(self, launch: Launch, error: object) -> RuntimeError:
        return RuntimeError(
            f"cannot launch {launch.symbol} on {self._device} (grid {launch.grid}, block "
            f"{launch.block}, {launch.lds_bytes} bytes of dynamic LDS): {error}"
        )


def _architecture(index: int) -> str:
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip is None:
        return f"sm_{properties.major}{properties.minor}"
    return properties.gcnArchName.partition(":")[0]  # as in "gfx950:sramecc+:xnack-"


def _encode_arguments(launch: Launch, pointers: Mapping[int, Place]) -> bytes:
    """A struct Argument of launcher.cpp for each."""
    formats = "<"
    values: list[int | float] = []
    for position, argument in enumerate(launch.args):
        tensor = _CONSTANT
        value: int | float
        if position in pointers:
            form, (tensor, value) = "Q", pointers[position]
        elif isinstance(argument, int):
            if not -(2**31) <= argument < 2**31:
                raise ValueError(
                    f"argument {position} of {launch.symbol} is {argument}, beyond int32"
                )
            form, value = "i4x", argument
        elif isinstance(argument, float):
            form, value = "f4x", ctypes.c_float(argument).value  # overflow rounds to infinity
        elif argument is None:
            form, value = "Q", 0
        elif isinstance(argument, torch.Tensor):
            form, value = "Q", argument.data_ptr()
        elif isinstance(argument, ctypes.c_int64):
            form, value = "q", argument.value
        else:
            raise TypeError(
                f"argument {position} of {launch.symbol} is a {type(argument).__name__}, "
                "not a tensor, None, int, float or c_int64"
            )
        formats += form + "q"
        values += value, tensor
    return struct.pack(formats, *values)
