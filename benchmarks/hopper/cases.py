"""What the families' modules hand to the benchmark, and the random weights that they share."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from codegen.family import Spec
from codegen.harness.mxfp4 import BLOCK

OURS, FLASHMLA, CUBLAS = "wavesmith", "FlashMLA", "cuBLAS"
HUMMING, HUMMING_FP8 = "Humming", "Humming FP8"
READ = "read"  # A kernel that only reads the weights.
FP8_LIMIT = 0.1  # On the error of a peer that rounds activations or probabilities to FP8.


@dataclass(frozen=True)
class Entrant:
    call: Callable[[], Any]
    limit: float | None = 1e-2  # On its relative L2 error, unless it has no result.


@dataclass(frozen=True)
class Case:
    entrants: dict[str, Entrant]
    reference: Callable[[], torch.Tensor]  # In float64.


@dataclass(frozen=True)
class Row:
    table: str
    label: str
    sizes: tuple[int, ...]
    held: int = 0  # Multiprocessors that another kernel holds.

    @property
    def name(self) -> str:
        return f"{self.table} {self.label}"


@dataclass(frozen=True)
class Group:
    """The rows that share a kernel, and so its weights."""

    family: str
    spec: Spec
    rows: Sequence[Row]
    # From the package, the spec, some of the rows and the installed peers: a case for each row.
    prepare: Callable[[ModuleType, Spec, Sequence[Row], Collection[str]], Iterable[Case]]


def random_mxfp4(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales in the plain layout, under which a product keeps its input's size."""
    *leading, k = shape
    middle = 127 - round(math.log2(3 * math.sqrt(k)))
    options = {"dtype": torch.uint8, "device": "cuda"}
    codes = torch.randint(256, (*leading, k // 2), **options)
    return codes, torch.randint(middle - 1, middle + 2, (*leading, k // BLOCK), **options)
