"""What the dispatcher does for each of a task's shapes, in the terms of a submission's Python."""

import ctypes
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ..errors import UserError
from ..runtime.launch import Launch
from ..runtime.recording import Allocation, Recording, Rehearsal
from ..targets import DEFAULT_TARGET
from .tasks import Call, Task


@dataclass(frozen=True)
class Shape:
    name: str
    sizes: Mapping[str, int]
    inputs: Sequence[str]
    allocations: Mapping[str, Allocation]
    launches: Sequence[tuple[Launch, Sequence[str]]]  # Each with its arguments as expressions.


def describe(package: ModuleType, task: Task, call: Call) -> Shape:
    recording = _record(package, task, call)
    (result,) = filter(None, recording.results)
    names = list(call.tensors)
    for slot, allocation in enumerate(recording.allocations, start=len(names)):
        number = slot - len(call.tensors)
        kind = "counters" if allocation.kind == "counters" else "scratch"
        names.append("out" if slot == result.slot else f"{kind}_{number}")

    launches = []
    for launch, pointers in recording.steps:
        arguments = list(map(_literal, launch.args))
        for position, slot, offset in pointers:
            if offset:
                raise UserError(f"cannot export {task.name}: a launch takes part of {names[slot]}")
            arguments[position] = names[slot]
        launches.append((launch, arguments))
    return Shape(
        "_".join(f"{key}{size}" for key, size in call.sizes.items()),
        call.sizes,
        list(call.tensors),
        dict(zip(names[len(call.tensors) :], recording.allocations, strict=True)),
        launches,
    )


def _record(package: ModuleType, task: Task, call: Call) -> Recording:
    # The package has its own copy of the runtime.
    record = importlib.import_module(f"{package.__name__}._runtime.recording").record
    dispatcher = getattr(package, task.operation)

    def dispatch(*tensors: object) -> object:
        return dispatcher(**dict(zip(call.tensors, tensors, strict=True)), **call.options)

    device = Rehearsal(DEFAULT_TARGET.name, DEFAULT_TARGET.compute_units)
    try:
        with package._runtime.use_backend(device):
            return record(dispatch, list(call.tensors.values()))
    except ValueError as error:
        raise UserError(f"cannot export {task.name} at {dict(call.sizes)}: {error}") from None


def _literal(argument: Any) -> str:
    return repr(argument.value if isinstance(argument, ctypes.c_int64) else argument)
