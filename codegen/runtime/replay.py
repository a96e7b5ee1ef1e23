"""Spares repeated calls a dispatcher's checks and arithmetic, which cost more than a launch."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

from .gpu import GpuBackend, Place
from .launch import Backend, backend_for
from .recording import Allocation, Recording, UnrecordableError, record

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_MOST_RECORDINGS = 4096
_SCRATCH_ALIGNMENT = 512  # as from torch's allocator


def replayed(dispatcher: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`dispatcher`, run once for each kind of call on a GPU and replayed from then on.

    Calls are of one kind if they differ only in their tensors' values and in their addresses, by
    multiples of 64 bytes. So `dispatcher` must do all its work through its backend.
    """
    parameters = inspect.signature(dispatcher).parameters
    numbers = {name for name, one in parameters.items() if one.annotation in (int, float, bool)}
    # A key of None is a call that cannot be described, a value one that cannot be replayed.
    replays: dict[bytes | None, _Replay | None] = {}
    describe: Callable[..., tuple[bytes | None, list[torch.Tensor]]] | None = None

    def learn(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal describe
        tensors = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor)]
        named = dict(zip(parameters, args, strict=False)) | kwargs
        reads_a_value = any(isinstance(named.get(name), torch.Tensor) for name in numbers)
        if reads_a_value or not tensors or (gpu := _gpu_for(tensors[0])) is None:
            return dispatcher(*args, **kwargs)
        # A bad call raises here, before anything is compiled.
        recording = _record(dispatcher, args, kwargs, tensors)
        replay = _Replay(recording, gpu, len(tensors)) if recording else None
        describe = gpu.launcher.describe
        kind, _ = gpu.launcher.describe(torch.Tensor, args, kwargs)
        if len(replays) >= _MOST_RECORDINGS:
            replays.clear()
        replays[kind] = replay if kind else None
        return replay.run(gpu, tensors) if replay else dispatcher(*args, **kwargs)

    @functools.wraps(dispatcher)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if describe is None:  # It comes with the launcher, which only a GPU needs.
            return learn(args, kwargs)
        kind, tensors = describe(torch.Tensor, args, kwargs)
        replay = replays.get(kind)
        if replay is not None:
            backend = backend_for(replay.recording.device)
            if backend.target == replay.recording.target:
                return replay.run(backend, tensors)
        return dispatcher(*args, **kwargs) if kind in replays else learn(args, kwargs)

    return call


class _Replay:
    """A recording, made ready for one GPU."""

    def __init__(self, recording: Recording, gpu: GpuBackend, inputs: int) -> None:
        self.recording = recording
        self._gpu = gpu
        self._allocators, places = _lay_out(recording.allocations, gpu, inputs)
        self._launches = [
            gpu.bind(launch, {position: places[slot] for position, slot in pointers})
            for launch, pointers in recording.steps
        ]
        self._results = [(places[slot].tensor, shape) for slot, shape in recording.results]

    def run(self, backend: Backend, tensors: list[torch.Tensor]) -> Any:
        if backend is not self._gpu:
            return self.recording.play(backend, tensors)
        for allocate in self._allocators:
            tensors.append(allocate())
        for launch in self._launches:
            launch(tensors)
        results = []
        for index, shape in self._results:
            results.append(tensors[index] if shape is None else tensors[index].view(shape))
        return tuple(results) if self.recording.returns_tuple else results[0]


def _lay_out(
    allocations: Sequence[Allocation], gpu: GpuBackend, inputs: int
) -> tuple[list[Callable[[], torch.Tensor]], list[Place]]:
    """What makes the tensors after the inputs, and each slot's place. One holds all the scratch."""
    allocators: list[Callable[[], torch.Tensor]] = []
    places = {slot: Place(slot) for slot in range(inputs)}
    offsets, scratch_bytes = {}, 0
    for slot, (kind, shape, dtype) in enumerate(allocations, start=inputs):
        size = math.prod(shape) * dtype.itemsize
        if kind == "scratch" and size > 0:  # An empty tensor stays a null pointer.
            offsets[slot] = scratch_bytes
            scratch_bytes += size + -size % _SCRATCH_ALIGNMENT
            continue
        places[slot] = Place(inputs + len(allocators))
        if kind == "counters":
            allocators.append(functools.partial(gpu.counters, *shape))
        else:
            allocators.append(gpu.allocator(shape, dtype))
    if offsets:
        places |= {slot: Place(inputs + len(allocators), at) for slot, at in offsets.items()}
        allocators.append(gpu.allocator((scratch_bytes,), torch.uint8))
    return allocators, [places[slot] for slot in sorted(places)]


def _gpu_for(tensor: torch.Tensor) -> GpuBackend | None:
    try:
        backend = backend_for(tensor.device)
    except ValueError:  # The dispatcher may have more to say.
        return None
    return backend if isinstance(backend, GpuBackend) else None


def _record(
    dispatcher: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    inputs: Sequence[torch.Tensor],
) -> Recording | None:
    def call(*tensors: torch.Tensor) -> Any:
        unused = iter(tensors)

        def swap(value: Any) -> Any:
            return next(unused) if isinstance(value, torch.Tensor) else value

        return dispatcher(*[swap(one) for one in args], **{k: swap(v) for k, v in kwargs.items()})

    try:
        return record(call, inputs)
    except UnrecordableError:
        return None
