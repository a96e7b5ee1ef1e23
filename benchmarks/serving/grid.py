"""Reads a table of shapes and aiter's times. docs/performance.md lists its columns."""

import csv
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from codegen.errors import UserError

_SIZES = {
    "gemm": ("n", "k"),
    "moe": ("experts", "top_k", "hidden", "intermediate"),
    "mla": ("heads", "kv_len"),
}


@dataclass(frozen=True)
class Shape:
    family: str
    model: str
    sizes: tuple[tuple[str, int], ...]
    activations: str
    weights: str = "mxfp4"

    def __str__(self) -> str:
        sizes = " ".join(f"{name}={size}" for name, size in self.sizes)
        return f"{self.family} {self.model} {sizes} {self.formats}"

    @property
    def formats(self) -> str:
        return self.activations + f"-x-{self.weights}" * (self.weights != "mxfp4")


@dataclass(frozen=True)
class Row:
    shape: Shape
    tokens: int  # M, or MLA's batch.
    aiter_us: float | None = None


def read_grid(path: Path) -> list[Row]:
    rows = []
    with path.open(newline="", encoding="utf-8-sig") as file:
        table = csv.DictReader(file, restval="")
        for cells in table:
            try:
                rows.append(_row(cells))
            except KeyError as error:
                raise UserError(f"{path} has no column {error}") from None
            except ValueError as error:
                raise UserError(f"{path}:{table.line_num}: {error}") from None
    return rows


def _row(cells: Mapping[str, str]) -> Row:
    family = cells["family"]
    if family not in _SIZES:
        raise ValueError(f"there is no family {family!r}; choose from {', '.join(_SIZES)}")
    sizes = tuple((name, _count(cells, name)) for name in _SIZES[family])
    shape = Shape(
        family, cells["model"], sizes, cells["activations"], cells.get("weights") or "mxfp4"
    )
    aiter_us = float(cells["aiter_us"]) if cells.get("aiter_us") else None
    return Row(shape, _count(cells, "tokens"), aiter_us)


def _count(cells: Mapping[str, str], name: str) -> int:
    if not cells[name].strip().isdecimal() or int(cells[name]) == 0:
        raise ValueError(f"{name} is {cells[name]!r}; use a positive whole number")
    return int(cells[name])


def matching(rows: Sequence[Row], words: Sequence[str]) -> list[Row]:
    """Those whose shape, as it is printed, has all the words. One such as n=16 must match whole."""
    wanted = [f" {word} " if "=" in word else word for word in map(str.lower, words)]
    return [row for row in rows if all(word in str(row.shape).lower() for word in wanted)]


def at_tokens(rows: Sequence[Row], counts: Sequence[int]) -> list[Row]:
    """Each shape at each count, with aiter's time where the table has one."""
    known = {(row.shape, row.tokens): row for row in rows}
    shapes = dict.fromkeys(row.shape for row in rows)
    return [known.get(pair, Row(*pair)) for pair in itertools.product(shapes, counts)]


def with_activations(rows: Sequence[Row], dtype: str) -> list[Row]:
    return [replace(row, shape=replace(row.shape, activations=dtype)) for row in rows]
