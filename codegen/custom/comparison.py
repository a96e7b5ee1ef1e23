"""How `verify` lays out a declared family's inputs, and judges what its kernel wrote."""

from collections.abc import Iterator

import torch

from ..harness.accuracy import Measurement, relative_l2
from .entries import Input, Operand, Output
from .reading import WIDEST_ACCESS

_POISON = 0xFF  # NaN in every float format, and -1 as an index.
_LEAST_ROUNDING = 1e-6  # What a few float32 operations lose.


def spread_out(
    value: torch.Tensor, tensor: Operand, gap: int, device: torch.device
) -> torch.Tensor:
    """A copy amid poison. If `strided`, no stride follows from another: each has `gap` to spare."""
    width = value.element_size()
    spare = gap * max(tensor.alignment or 0, WIDEST_ACCESS) // width if tensor.strided else 0
    strides: list[int] = []
    span = 1
    for size in reversed(value.shape):
        strides.insert(0, span)
        span = span * max(size, 1) + spare
    offset = -(-(tensor.alignment or 0) // width)  # No more aligned than it asks to be.
    memory = torch.full([(offset + span) * width], _POISON, dtype=torch.uint8, device=device)
    return memory.view(value.dtype).as_strided(value.shape, strides, offset).copy_(value)


def compare(
    name: str, tensor: Operand, dtype: str, actual: torch.Tensor, expected: torch.Tensor
) -> Measurement:
    if isinstance(tensor, Output) and tensor.partial:
        actual, expected = actual[~expected.isnan()], expected[~expected.isnan()]
    limit = (tensor.tolerance or {}).get(dtype)
    if not actual.dtype.is_floating_point:
        wrong = int((actual != expected).sum()) / max(actual.numel(), 1)
        return Measurement(f"{name}, share wrong", wrong, limit or 0)
    if limit is None and (isinstance(tensor, Input) or tensor.dtype.names):
        limit = max(torch.finfo(actual.dtype).eps / 2, _LEAST_ROUNDING)
    return Measurement(f"{name}, relative L2", relative_l2(actual, expected), limit or 0)


def compare_mutated(
    name: str,
    tensor: Input,
    dtype: str,
    before: torch.Tensor,
    placed: torch.Tensor,
    expected: torch.Tensor,
) -> Iterator[Measurement]:
    """Only what changes counts, or an error in one row of a large cache would vanish."""
    actual = placed.cpu().contiguous()
    did_change, must_change = _differ(actual, before), _differ(expected, before)
    changes = did_change | must_change
    yield compare(name, tensor, dtype, actual[changes], expected[changes])

    in_other_rows = did_change & ~must_change.any(-1, keepdim=True)
    yield Measurement(f"{name}, stray writes", int(in_other_rows.sum()) + writes_around(placed), 0)


def poisoned(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).fill_(_POISON)
    return tensor


def writes_around(placed: torch.Tensor) -> int:
    """The bytes that have changed in the poison about a tensor from `spread_out`."""
    memory = placed.new_empty(0, dtype=torch.uint8).set_(placed.untyped_storage())
    return _unpoisoned(memory) - _unpoisoned(placed.contiguous().flatten().view(torch.uint8))


def _differ(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if a.is_floating_point() or b.is_floating_point():
        return ~torch.isclose(a.double(), b.double(), rtol=0, atol=0, equal_nan=True)
    return a != b


def _unpoisoned(data: torch.Tensor) -> int:
    return int((data != _POISON).sum())
