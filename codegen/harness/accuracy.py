"""How a result is compared with its reference."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Measurement:
    metric: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN.


def in_slices(
    function: Callable[..., torch.Tensor], weights: torch.Tensor, scales: torch.Tensor
) -> torch.Tensor:
    """Joins the columns that `function` makes of a few rows of weights and their scales.

    A whole matrix in float64 is large, and a CPU is several times faster on what fits its cache.
    """
    rows = 128 if weights.is_cpu else 8192
    return torch.cat(list(map(function, weights.split(rows), scales.split(rows))), dim=1)


def relative_l2(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """|actual - expected| / |expected|, in float64. NaN if either holds one."""
    if actual.shape != expected.shape:
        raise ValueError(f"shapes differ: {tuple(actual.shape)} and {tuple(expected.shape)}")
    expected = expected.double()
    error, size = float((actual.to(expected) - expected).norm()), float(expected.norm())
    if size == 0:
        return 0.0 if error == 0 else math.inf
    return error / size


def wrong_bytes(actual: Iterable[torch.Tensor], expected: Iterable[torch.Tensor]) -> int:
    pairs = zip(actual, expected, strict=True)
    return sum(int((a.cpu().view(torch.uint8) != e.view(torch.uint8)).sum()) for a, e in pairs)
