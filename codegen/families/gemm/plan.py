"""Chooses a GEMM's tiling for each range of M."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ...arithmetic import ceil_div
from ...family import Objection, Unplannable
from ...targets import Target
from .sm_90 import HopperTiling
from .spec import GemmHints, GemmSpec, TilingHints
from .tiling import RANGES, STEP, TILE, Range, Tiling

T = TypeVar("T")

_TILINGS: dict[str, type[Tiling]] = {"gfx950": Tiling, "sm_90": HopperTiling}
_ONE_LAUNCH_M = 64
_MOST_BAND = 8
_L2_BYTES = 4 * 2**20  # Staggered workgroups need all that their die reads to stay there.


@dataclass(frozen=True)
class GemmPlan:
    tilings: tuple[Tiling, ...]


def plan(spec: GemmSpec, hints: GemmHints, target: Target) -> GemmPlan:
    best = {each: _best(spec, getattr(hints, each.name), target, each) for each in RANGES}
    if flaws := [Objection(each.name, flaw) for each, t in best.items() if (flaw := t.flaw())]:
        raise Unplannable(*flaws)
    return GemmPlan(tuple(best.values()))


@functools.cache
def _best(spec: GemmSpec, hints: TilingHints | None, target: Target, span: Range) -> Tiling:
    """The cheapest sound candidate, or failing that the most modest one."""
    hints = hints or TilingHints()
    modest = _with_stages_that_fit(next(_candidates(spec, hints, target, span)), hints)
    return next(ranked(spec, hints, target, span), modest)


def ranked(spec: GemmSpec, hints: TilingHints, target: Target, span: Range) -> Iterator[Tiling]:
    """The sound tilings, cheapest first. Cost ignores stages, so those are fitted on demand."""
    by_cost = sorted(_candidates(spec, hints, target, span), key=lambda tiling: tiling.cost())
    fitted = (_with_stages_that_fit(tiling, hints) for tiling in by_cost)
    return (tiling for tiling in fitted if not tiling.flaw())


def _candidates(
    spec: GemmSpec, hints: TilingHints, target: Target, span: Range
) -> Iterator[Tiling]:
    """The tilings worth a look that agree with the hints, modest ones first. Some have flaws."""
    m, kind = span.planned_m, _TILINGS[target.name]
    fusings = [False] if not spec.quantizes else [True] if m <= _ONE_LAUNCH_M else [False, True]
    stages = hints.stages or kind.MOST_STAGES
    for rows, fused in itertools.product(
        _unless(hints.rows, kind.heights(m)), _unless(hints.fused, fusings)
    ):
        down = ceil_div(m, rows)
        band = hints.band or min(down, _MOST_BAND)
        fits_l2 = spec.k * (m * (2 if fused else 0.5) + spec.n / 2 / target.dies) <= _L2_BYTES
        may_stagger = kind.STAGGERS and band > 1 and fits_l2
        tiles_per_unit = down * spec.n / TILE / target.compute_units
        for waves, slices, cols in _wave_grids(hints, kind.wave_counts(m, rows), tiles_per_unit):
            room = target.compute_units // (down * ceil_div(spec.n, cols))
            (stagger,) = _unless(hints.stagger, [may_stagger and room > 0])
            for splits in _unless(hints.splits, [1, *(s for s in kind.SPLIT_COUNTS if s <= room)]):
                for steps in _unless(hints.steps, _depths(spec.k / splits, slices, rows)):
                    sizes = (rows, cols, waves, slices, steps, stages, splits, band, stagger)
                    yield kind(spec, target, span, *sizes, fused)


def _depths(k: float, slices: int, rows: int) -> list[int]:
    """The values of `steps` worth a look, for a split that covers `k`."""
    least = 1 if slices % 2 == 0 else 2
    deeper = (2 * least, 4 * least) if rows <= TILE else (2 * least,)
    return [least, *(steps for steps in deeper if slices * steps * STEP < 1.5 * k)]


def _wave_grids(
    hints: TilingHints, usual: Sequence[int], tiles_per_unit: float
) -> Iterator[tuple[int, int, int]]:
    """Waves, slices and columns. Where there is work for several rounds, only the wider ones."""
    counts = [w for w in usual if w % (hints.slices or 1) == 0] or [hints.slices or 1]
    for waves in _unless(hints.waves, counts):
        for slices in _unless(hints.slices, [s for s in range(1, waves + 1) if waves % s == 0]):
            across = max(1, waves // slices)
            tiles = [t for t in (1, 2, 3, 4) if t * across >= min(tiles_per_unit / 2, 6)]
            if not tiles and (slices == 1 or hints.slices):
                tiles = [4]
            for cols in _unless(hints.cols, [t * across * TILE for t in tiles]):
                yield waves, slices, cols


def _with_stages_that_fit(tiling: Tiling, hints: TilingHints) -> Tiling:
    if hints.stages:
        return tiling
    fewest = tiling.fewest_stages
    wanted = max(fewest, math.ceil(tiling.BYTES_IN_FLIGHT / tiling.chunk_bytes))
    tiling = replace(tiling, stages=min(wanted, tiling.chunks, tiling.stages))
    while tiling.stages > 2 and tiling.flaw():
        tiling = replace(tiling, stages=tiling.stages - 1)
    return tiling


def _unless(hint: T | None, options: Sequence[T]) -> Sequence[T]:
    return options if hint is None else [hint]
