"""The steps of a dispatcher that is generated from a `family.toml`."""

from collections.abc import Mapping, Sequence
from ctypes import c_int64
from typing import Any, NamedTuple

import torch

from . import checks
from .backend import Backend, Launch
from .table import Kernel

Dtypes = tuple[torch.dtype, ...]  # The one that is allocated, then any other that is accepted.


class Operand(NamedTuple):
    """What a manifest says of an input or an output, whatever the call."""

    name: str
    axes: tuple[str, ...]  # Its shape, as formulas.
    alignment: int
    strided: bool = False
    optional: bool = False
    when: str = ""

    def dtype(self, tensor: object, dtypes: Mapping[str, Dtypes], *words: str) -> str:
        """Which of `words` names the tensor's dtype."""
        accepted = {dtype: word for word in words for dtype in dtypes[word]}
        return accepted[checks.check_dtype(self.name, tensor, *accepted).dtype]

    def size(self, tensor: object, axis: int) -> int:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{self.name} must be a tensor, not {type(tensor).__name__}")
        checks.check_shape(self.name, tensor, *self.axes)
        return tensor.shape[axis]

    def check(self, tensor: Any, dtypes: Dtypes, shape: Sequence[int], when: object = True) -> None:
        if not when and tensor is not None:
            raise ValueError(f"{self.name} is given, but is used only if {self.when}")
        if tensor is None and (self.optional or not when):
            return
        if tensor is None and self.when:
            raise TypeError(f"{self.name} must be given if {self.when}")
        checks.check_dtype(self.name, tensor, *dtypes)
        if self.axes != ("1",) or tensor.dim() != 0:
            checks.check_shape(self.name, tensor, *shape)
        check_layout = checks.check_strided if self.strided else checks.check_contiguous
        check_layout(self.name, tensor, self.alignment)

    def output(
        self, backend: Backend, tensor: Any, dtypes: Dtypes, shape: list[int], when: object = True
    ) -> Any:
        """The caller's tensor, or a new one, or None if this call has no such result."""
        if tensor is None:
            return backend.output(shape, dtypes[0]) if when else None
        self.check(tensor, dtypes, shape, when)
        return tensor


def empty(like: torch.Tensor, dtypes: Dtypes, shape: list[int], when: object = True) -> Any:
    """A result as a tracer sees it."""
    return like.new_empty(shape, dtype=dtypes[0]) if when else None


def require(holds: object, reason: str, condition: str, /, **values: object) -> None:
    if not holds:
        found = ", ".join(f"{name} is {value!r}" for name, value in values.items())
        raise ValueError(f"{reason} ({condition}), but {found}")


def launch(
    kernel: Kernel[Any],
    grid: tuple[int, int, int],
    arguments: Mapping[str, Any],
    variant: str = "",
    starts_early: bool = False,
) -> Launch:
    threads, lds_bytes, _, omits = kernel.plan
    args = tuple(value for name, value in arguments.items() if name not in omits)
    symbol = kernel.name + variant
    return Launch(kernel.source, symbol, grid, threads, lds_bytes, args, starts_early)


def stride(tensor: torch.Tensor | None, axis: int) -> c_int64:
    return c_int64(0 if tensor is None else tensor.stride(axis))
