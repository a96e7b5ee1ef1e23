"""What a `family.toml` declares, and what follows from it for its function and its kernel."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .entries import (
    DTYPE,
    ELEMENTS,
    Element,
    Input,
    Launch,
    Operand,
    Output,
    Scalar,
    Tensor,
    Variable,
    Variant,
)
from .formula import Formula

VERSION = 1
TARGET_FACTS = ("wave_lanes", "compute_units")  # Which `[launch]` and `[scratch]` may use.


class Source(NamedTuple):
    """Where a call shows a variable."""

    tensor: str
    what: int | str  # An axis, "dtype" or "presence".


@dataclass(frozen=True)
class Manifest:
    name: str
    path: Path
    reference: Path
    summary: str
    parameters: Mapping[str, Variable]
    sizes: Mapping[str, Variable]
    hints: Mapping[str, Variable]
    inputs: Mapping[str, Input]
    scalars: Mapping[str, Scalar]
    outputs: Mapping[str, Output]
    scratch: Mapping[str, Tensor]
    derived: Mapping[str, Formula]
    variants: Mapping[str, Variant]
    requires: Mapping[Formula, str]  # Conditions, and the reason for each.
    launch: Launch

    @property
    def variables(self) -> dict[str, Variable]:
        """Those that a call decides."""
        return {**self.parameters, **self.sizes}

    @property
    def operands(self) -> dict[str, Operand]:
        return {**self.inputs, **self.outputs}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {**self.operands, **self.scratch}

    @property
    def required(self) -> dict[str, Input]:
        return {name: tensor for name, tensor in self.inputs.items() if not tensor.may_be_none}

    @property
    def mutable(self) -> dict[str, Input]:
        return {name: tensor for name, tensor in self.inputs.items() if tensor.mutable}

    @property
    def flags(self) -> list[str]:
        """The scalars that are."""
        return [name for name, scalar in self.scalars.items() if scalar.type_name == "bool"]

    @property
    def omissible(self) -> list[str]:
        """The inputs that may be None, and that no required one follows."""
        last_first = reversed([*self.inputs])
        return list(itertools.takewhile(lambda name: name not in self.required, last_first))

    @functools.cached_property
    def strides(self) -> dict[str, tuple[str, int]]:
        """The tensor and axis of each stride that the kernel gets, by its name there."""
        return {
            f"{name}_stride{axis}": (name, axis)
            for name, tensor in self.operands.items()
            for axis in range(len(tensor.shape) - 1 if tensor.strided else 0)
        }

    @functools.cached_property
    def arguments(self) -> list[str]:
        """All that a kernel may name, in order. The wide ones lead, so that none is padded."""
        every = []
        for tensor in self.tensors:
            every += [tensor, *(name for name, (of, _) in self.strides.items() if of == tensor)]
        every += ["counters"] if self.launch.counters else []
        every += [*self.sizes, *self.scalars, *self.derived]
        return sorted(every, key=lambda name: name not in self.launch.urgent)

    def cpp_type(self, argument: str, parameters: Mapping[str, object]) -> str:
        if tensor := self.tensors.get(argument):
            is_read_only = argument in self.inputs and argument not in self.mutable
            return f"{'const ' * is_read_only}{tensor.element(parameters).cpp}*"
        if argument in self.scalars and argument not in self.flags:
            return "float"
        if argument == "counters" and self.launch.counters:
            return "ws::u32*"
        return "ws::i64" if argument in self.strides else "int"

    @property
    def elements(self) -> dict[str, Element]:
        """By each word that a tensor's dtype can come to."""
        uses = [u for one in self.tensors.values() for u in one.dtype.uses if u.role == "result"]
        choices = (self.parameters[use.name].options if use.name else [use.word] for use in uses)
        return {str(word): ELEMENTS[str(DTYPE.parse(word))] for one in choices for word in one}

    @property
    def output_variables(self) -> set[str]:
        """What decides the results' shapes and dtypes, and which of them there are."""
        names = {name for tensor in self.outputs.values() for name in tensor.variables}
        return names.union(*(one.when.names for one in self.outputs.values() if one.when))

    @functools.cached_property
    def inferred(self) -> dict[str, Source]:
        """The variables that every call shows, or that are `given_by` an optional input."""
        found: dict[str, Source] = {}
        for name, tensor in self.inputs.items():
            shown: dict[str, int | str] = {tensor.dtype.text: "dtype"}
            for axis, size in enumerate(tensor.shape):
                shown.setdefault(size.text, axis)
            for key, variable in self.variables.items():
                if variable.given_by == name and variable.type_name == "bool":
                    found[key] = Source(name, "presence")
                elif key in shown and variable.given_by == (name if tensor.may_be_none else None):
                    found.setdefault(key, Source(name, shown[key]))
        return found

    @functools.cached_property
    def optional_sizes(self) -> set[str]:
        """Those that only optional inputs show or need. They are 0 if all of these are absent."""
        needed = {name for tensor in self.required.values() for name in tensor.variables}
        shown = {size.text for tensor in self.inputs.values() for size in tensor.shape}
        return (shown & self.sizes.keys()) - needed - self.output_variables

    @property
    def keywords(self) -> dict[str, Variable]:
        """The variables that a call must be told."""
        known = {*self.inferred, *self.optional_sizes}
        return {name: each for name, each in self.variables.items() if name not in known}

    @property
    def grid_constants(self) -> list[str]:
        """What the formulas of a launch need from a kernel's plan."""
        formulas = [
            *self.derived.values(),
            *self.launch.grid,
            *filter(None, [self.launch.counters]),
        ]
        formulas += [size for tensor in self.scratch.values() for size in tensor.shape]
        formulas += [variant.when for variant in self.variants.values() if variant.when]
        names = {name for one in formulas for name in one.names}
        return sorted(names - {*self.variables, *self.derived})

    def condition(self, formula: Formula) -> str:
        """As Python in the function's body."""
        return formula.testing_for_none(self.inputs)
