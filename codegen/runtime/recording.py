"""What a call allocates and launches, as data that can be replayed on other tensors."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .backend import Allocation, Backend, Launch
from .launch import intercept


class Step(NamedTuple):
    """A launch without its tensors. `pointers` has each one's position, slot and byte offset."""

    launch: Launch
    pointers: tuple[tuple[int, int, int], ...]

    def filled(self, slots: Sequence[torch.Tensor]) -> Launch:
        args = list(self.launch.args)
        for position, slot, offset in self.pointers:
            whole = slots[slot]
            args[position] = whole[offset // _row_bytes(whole) :] if offset else whole
        return dataclasses.replace(self.launch, args=tuple(args))


class Returned(NamedTuple):
    slot: int
    shape: torch.Size | None  # Set if the result is a reshaped view of the slot's tensor.

    def among(self, slots: Sequence[torch.Tensor]) -> torch.Tensor:
        return slots[self.slot] if self.shape is None else slots[self.slot].view(self.shape)


@dataclass(frozen=True, slots=True)
class Recording:
    """Tensors are known by slot: first the call's inputs, then its allocations."""

    device: torch.device
    allocations: tuple[Allocation, ...]
    steps: tuple[Step, ...]
    results: tuple[Returned | None, ...]
    returns_tuple: bool

    def play(self, backend: Backend, inputs: Sequence[torch.Tensor]) -> Any:
        """Repeats the call on any backend."""
        slots = list(inputs)
        for kind, shape, dtype in self.allocations:
            allocate = getattr(backend, kind)
            slots.append(allocate(*shape) if kind == "counters" else allocate(shape, dtype))
        for step in self.steps:
            backend.run(step.filled(slots))
        return self.result(slots)

    def result(self, slots: Sequence[torch.Tensor]) -> Any:
        results = [one and one.among(slots) for one in self.results]
        return tuple(results) if self.returns_tuple else results[0] if results else None


class UnrecordableError(Exception):
    """The call used a tensor that does not begin at a row of just one input or allocation."""


@dataclass
class Rehearsal:
    """A backend that launches nothing. In `of` it takes the real one's place and its facts."""

    target: str = ""
    compute_units: int = 0
    device: torch.device = field(default=torch.device("cpu"))
    allocations: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    def of(self, call: Callable[[], Any]) -> Any:
        """What `call` returns, with its outputs unwritten. It raises what it really would."""
        with intercept(self._stand_in):
            return call()

    def output(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._allocate("output", shape, dtype)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._allocate("scratch", shape, dtype)

    def counters(self, count: int) -> torch.Tensor:
        return self._allocate("counters", (count,), torch.int32)

    def run(self, launch: Launch) -> None:
        self.launches.append(launch)

    def _stand_in(self, device: torch.device, backend: Backend) -> Backend:
        self.device, self.target, self.compute_units = device, backend.target, backend.compute_units
        return self

    def _allocate(self, kind: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self.allocations.append((kind, tensor))
        return tensor


def record(call: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Recording:
    """Rehearses `call(*inputs)`."""
    inputs = [tensor.detach() for tensor in inputs]  # One tensor given twice takes two slots.
    rehearsal = Rehearsal()
    result = rehearsal.of(lambda: call(*inputs))
    slots = [*inputs, *(tensor for _, tensor in rehearsal.allocations)]
    returns_tuple = isinstance(result, tuple)
    results = result if returns_tuple else [] if result is None else [result]
    return Recording(
        rehearsal.device,
        tuple(Allocation(kind, (*one.shape,), one.dtype) for kind, one in rehearsal.allocations),
        tuple(_step(launch, slots) for launch in rehearsal.launches),
        tuple(None if one is None else _returned(one, slots) for one in results),
        returns_tuple,
    )


def _step(launch: Launch, slots: Sequence[torch.Tensor]) -> Step:
    tensors = {i: arg for i, arg in enumerate(launch.args) if isinstance(arg, torch.Tensor)}
    args = tuple(None if i in tensors else arg for i, arg in enumerate(launch.args))
    pointers = tuple((i, *_place(tensor, slots)) for i, tensor in tensors.items())
    return Step(dataclasses.replace(launch, args=args), pointers)


def _returned(tensor: torch.Tensor, slots: Sequence[torch.Tensor]) -> Returned:
    slot, offset = _place(tensor, slots)
    whole = slots[slot]
    if (tensor.dtype, tensor.numel(), offset) == (whole.dtype, whole.numel(), 0):
        if (tensor.shape, tensor.stride()) == (whole.shape, whole.stride()):
            return Returned(slot, None)
        if tensor.is_contiguous() and whole.is_contiguous():
            return Returned(slot, tensor.shape)
    raise UnrecordableError


def _place(tensor: torch.Tensor, slots: Sequence[torch.Tensor]) -> tuple[int, int]:
    """A slot, and how many bytes into it the tensor begins."""
    places = [(i, tensor.data_ptr() - known.data_ptr()) for i, known in enumerate(slots)]
    found = (
        [(i, 0) for i, known in enumerate(slots) if known is tensor]
        or [(i, 0) for i, offset in places if offset == 0 and tensor.data_ptr()]
        or [(i, offset) for i, offset in places if _is_later_row(slots[i], offset)]
    )
    if len(found) != 1:
        raise UnrecordableError
    return found[0]


def _is_later_row(tensor: torch.Tensor, offset: int) -> bool:
    step = _row_bytes(tensor) if tensor.dim() else 0
    return step > 0 and offset in range(step, len(tensor) * step, step)


def _row_bytes(tensor: torch.Tensor) -> int:
    return tensor.stride(0) * tensor.element_size()
