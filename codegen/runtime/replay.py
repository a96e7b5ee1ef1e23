"""Spares repeated calls a dispatcher's checks and arithmetic, which cost more than a launch."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .backend import Allocation
from .gpu import GpuBackend, Place
from .launch import backend_for
from .recording import Recording, UnrecordableError, record

Function = Callable[..., Any]

_MOST_RECORDINGS = 4096
_SCRATCH_ALIGNMENT = 512  # as from torch's allocator


@dataclasses.dataclass(frozen=True, slots=True)
class _Replay:
    """A recording, made ready for one GPU. Both functions take the list of the call's tensors."""

    recording: Recording
    gpu: GpuBackend
    run: Callable[[list[torch.Tensor]], None]
    result: Callable[[list[torch.Tensor]], Any]


def replayer(
    dispatcher: Function, check: Callable[[dict[str, Any]], None] = lambda arguments: None
) -> Callable[[tuple[Any, ...], dict[str, Any], Function], Any]:
    """A function that, on a GPU, runs `dispatcher` once for a kind of call, and then replays it.

    Calls are of one kind if they differ only in their tensors' values and in their addresses, by
    multiples of 64 bytes, with the same distances between tensors that might overlap. So
    `dispatcher` must do all its work through its backend. `check` gets the arguments before it.

    The function takes `args`, `kwargs` and `for_subclasses`, which gets the calls on a tensor with
    a `__torch_dispatch__` of its own. Such a tensor may hold other tensors, or nothing.
    """
    parameters = inspect.signature(dispatcher, eval_str=True).parameters
    numbers = {name for name, one in parameters.items() if one.annotation in (int, float, bool)}
    replays: dict[bytes | None, _Replay | None] = {}  # None for a kind that cannot be recorded
    describe: Callable[..., tuple[bytes | None, list[torch.Tensor]]] | None = None

    def learn(args: tuple[Any, ...], kwargs: dict[str, Any], for_subclasses: Function) -> Any:
        nonlocal describe
        tensors = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor)]
        if any(type(t).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for t in tensors):
            return for_subclasses(*args, **kwargs)
        named = {name: args[i] for i, name in enumerate(parameters) if i < len(args)} | kwargs
        check(named)
        reads_a_value = any(isinstance(named.get(name), torch.Tensor) for name in numbers)
        has_no_kind = describe is not None and describe(torch.Tensor, args, kwargs)[0] is None
        if reads_a_value or has_no_kind or not tensors or (gpu := _gpu_for(tensors[0])) is None:
            return dispatcher(*args, **kwargs)
        # A bad call raises here, before anything is compiled.
        recording = _record(dispatcher, args, kwargs, tensors)
        replay = _prepare(recording, gpu, len(tensors)) if recording else None
        describe = gpu.launcher.describe
        if kind := gpu.launcher.describe(torch.Tensor, args, kwargs)[0]:
            if len(replays) >= _MOST_RECORDINGS:
                replays.clear()
            replays[kind] = replay
        if replay is None:
            return dispatcher(*args, **kwargs)
        replay.run(tensors)
        return replay.result(tensors)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any], for_subclasses: Function) -> Any:
        if describe is None:  # It comes with the launcher, which only a GPU needs.
            return learn(args, kwargs, for_subclasses)
        kind, tensors = describe(torch.Tensor, args, kwargs)
        replay = replays.get(kind)
        if replay is None:
            if kind in replays:
                return dispatcher(*args, **kwargs)
            return learn(args, kwargs, for_subclasses)
        backend = backend_for(replay.recording.device)
        if backend is replay.gpu:
            replay.run(tensors)
            return replay.result(tensors)
        if (
            backend.target == replay.gpu.target
            and backend.compute_units == replay.gpu.compute_units
        ):
            return replay.recording.play(backend, tensors)
        return dispatcher(*args, **kwargs)

    return call


def _prepare(recording: Recording, gpu: GpuBackend, inputs: int) -> _Replay:
    allocations, places = _merge_scratch(recording.allocations, inputs)

    def place(slot: int, offset: int) -> Place:
        return Place(places[slot].tensor, places[slot].offset + offset)

    launches = [
        (launch, {position: place(slot, offset) for position, slot, offset in pointers})
        for launch, pointers in recording.steps
    ]
    results = tuple(one and one._replace(slot=places[one.slot].tensor) for one in recording.results)
    result: Callable[[list[torch.Tensor]], Any]
    if recording.returns_tuple or not results or not results[0] or results[0].shape is not None:
        result = dataclasses.replace(recording, results=results).result
    else:
        result = operator.itemgetter(results[0].slot)
    return _Replay(recording, gpu, gpu.bind(allocations, launches), result)


def _merge_scratch(
    allocations: Sequence[Allocation], inputs: int
) -> tuple[list[Allocation], dict[int, Place]]:
    """The allocations with all the scratch in the last, and the new place of each slot."""
    merged: list[Allocation] = []
    places = {slot: Place(slot) for slot in range(inputs)}
    offsets, scratch_bytes = {}, 0
    for slot, one in enumerate(allocations, start=inputs):
        if one.kind == "scratch" and one.nbytes > 0:  # An empty tensor stays a null pointer.
            offsets[slot] = scratch_bytes
            scratch_bytes += one.nbytes + -one.nbytes % _SCRATCH_ALIGNMENT
        else:
            places[slot] = Place(inputs + len(merged))
            merged.append(one)
    if offsets:
        places |= {slot: Place(inputs + len(merged), at) for slot, at in offsets.items()}
        merged.append(Allocation("scratch", (scratch_bytes,), torch.uint8))
    return merged, places


def _gpu_for(tensor: torch.Tensor) -> GpuBackend | None:
    try:
        backend = backend_for(tensor.device)
    except ValueError:  # The dispatcher may have more to say.
        return None
    return backend if isinstance(backend, GpuBackend) else None


def _record(
    dispatcher: Function,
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
