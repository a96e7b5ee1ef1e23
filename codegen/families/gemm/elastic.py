"""Chooses gfx950's elastic tilings, and where each hands over to the next.

A fixed tiling that fills the chip at one M needs a second round at the next. An elastic one gives
its workgroups more rows instead, until a wider tiling is about as fast.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ...arithmetic import ceil_div
from ...planning import fits, hinted
from ...targets import Target
from . import table
from .formats import MXFP4
from .gfx950 import Gfx950Tiling
from .gfx950_cost import tail_microseconds
from .spec import GemmSpec, TilingHints
from .tiling import STEP, TILE, Range, Tiling, fewest_steps, fusings_for, in_order_if_invariant

_HEIGHTS = (16, 32, 64, 96, 128, 160, 192, 224, 256)
# Waves, and the slices that they form.
_WAVES = [(w, s) for w in (4, 2, 3, 6, 7, 8) for s in (1, 2, 3, 4) if w % s == 0]
_TALLEST = {1: 256, 2: 256, 3: 128, 4: 96}  # That fits, by a wave's column tiles.
_K_TILE_BYTES = range(12 << 10, 112 << 10)
_MOST_BAND = 8
_ALIASING_BYTES = 256 << 10
_LOADING_TURNS = 4  # Between fewer row tiles, the weights' loads would come as a burst.
_SHORTLIST = 24  # Few of the cheapest tilings have the registers to grow.
# For one more row, by the estimate. The rest, up to 1.25, is for its error, which is greater
# between two tilings than within one.
_STEEPEST, _STEEPEST_HANDOVER = 1.18, 1.12
_SLOWEST = 1.05  # At the planned M, over the least time there. A smooth step is worth no more.
_PENALTY = 3


def by_cost(
    spec: GemmSpec, target: Target, span: Range, hints: TilingHints
) -> Iterator[Gfx950Tiling]:
    """The cheapest first. Some do not fit."""
    for tiling in sorted(candidates(spec, target, span, hints), key=Gfx950Tiling.cost):
        fewest = tiling.partition(span.planned_m // 4 + 1)[1]
        shaped = fitted(tiling, tiling.rows, fewest)
        yield replace(shaped, stages=hints.stages) if hints.stages else shaped


def candidates(
    spec: GemmSpec, target: Target, span: Range, hints: TilingHints
) -> Iterator[Gfx950Tiling]:
    """Those worth a look that agree with the hints, just tall enough for the planned M."""
    m, units = span.planned_m, target.compute_units
    is_free = replace(hints, elastic=None) == TilingHints()
    hints = in_order_if_invariant(spec, hints)
    grids = {(hints.waves or w, hints.slices or s): None for w, s in _WAVES}
    for (waves, slices), (tiles, tallest) in itertools.product(grids, _wave_tiles(spec, hints)):
        if is_free and tiles == 3 and slices > 1:
            continue  # The estimate flatters these by a sixth.
        cols = hints.cols or max(waves // slices, 1) * tiles * TILE
        for splits in hinted(hints.splits, (1, *Gfx950Tiling.SPLIT_COUNTS)):
            width = ceil_div(spec.n, cols) * splits
            down, rows = table.Tiling.partition(m, hints.rows or tallest, width, units)
            if tallest < _TALLEST[tiles] and down * width <= units:
                break  # The tallest has given the same.
            is_narrow = down * width > units and (splits > 1 or slices > 1 or waves * tiles < 8)
            if is_free and (is_narrow or (splits > 1 and rows > 64)):
                break
            if is_free and tiles == 1 and cols >= 96 and rows > 48:
                continue  # Half as many waves of two tiles beat these by a tenth.
            most_rows = hints.rows or next(height for height in _HEIGHTS if height >= rows)
            band = hints.band or (down if down < 1.5 * _MOST_BAND else _MOST_BAND)
            stagger = band > 1 and _may_stagger(spec) if hints.stagger is None else hints.stagger
            stages = hints.stages or (3 if rows <= (48 if spec.a_format is MXFP4 else 64) else 2)
            for fused in hinted(hints.fused, fusings_for(spec, m)):
                if is_free and fused and rows > 64 and spec.k > 512:
                    continue
                a_bytes = rows * (2 if fused else spec.a_format.bytes)
                step_bytes = slices * STEP * (a_bytes + cols * spec.b_format.bits / 8)
                least = fewest_steps(spec, slices)
                depths = _depths(spec.k / splits / slices / STEP, least, step_bytes)
                for steps in hinted(hints.steps, depths):
                    sizes = (most_rows, cols, waves, slices, steps, stages, splits, band)
                    yield Gfx950Tiling(spec, target, span, *sizes, stagger, fused, 1)


def _may_stagger(spec: GemmSpec) -> bool:
    """Column tiles a large power of two apart share a few sets of L2, too few for a window."""
    return spec.a_format is MXFP4 or TILE * spec.k * spec.b_format.bits // 8 % _ALIASING_BYTES > 0


def _wave_tiles(spec: GemmSpec, hints: TilingHints) -> list[tuple[int, int]]:
    """A wave's column tiles, and the most rows. Wider formats may leave registers for fewer."""
    lower = [] if spec.a_format is MXFP4 or hints.rows else [192, 128, 64, 32]
    return [
        (tiles, rows)
        for tiles in ([1] if hints.cols else _TALLEST)
        for rows in (_TALLEST[tiles], *(each for each in lower if each < _TALLEST[tiles]))
    ]


def _depths(all_steps: float, least: int, step_bytes: float) -> list[int]:
    usual = [steps for steps in (2, 4) if least < steps < 1.5 * all_steps]
    usual = [steps for steps in (least, *usual) if int(steps * step_bytes) < _K_TILE_BYTES.stop]
    return [s for s in usual if s * step_bytes >= _K_TILE_BYTES.start] or usual[-1:] or [least]


def fitted(tiling: Gfx950Tiling, rows: int, least_rows: int = 0) -> Gfx950Tiling:
    """With room for `rows` rows, and the stages that fit. Up to half the row tiles always run."""
    least = max(min(max(ceil_div(least_rows, TILE), _LOADING_TURNS), rows // TILE // 2), 1)
    stages = min(tiling.stages, tiling.k_tiles)
    tiling = replace(tiling, rows=rows, least_row_tiles=least, stages=stages)
    return tiling if stages <= 2 or fits(tiling) else replace(tiling, stages=2)


@functools.cache
def choose(
    spec: GemmSpec, target: Target, span: Range, following: Tiling | None, may_extend: bool
) -> tuple[Gfx950Tiling, int]:
    """The best tiling for the range's M and its neighbours, and the last M that it serves."""
    ranked = filter(fits, by_cost(spec, target, span, TilingHints()))
    shortlist = list(itertools.islice(ranked, _SHORTLIST))
    assert following is None or isinstance(following, Gfx950Tiling)
    options = (option for t in shortlist for option in _stretched(t, following, may_extend))
    least = shortlist[0].cost()
    return min(options, key=lambda option: _score(option[0], option[1], following, least))


def starting_at(tiling: Tiling, m: int) -> Gfx950Tiling:
    """It tests for no row tile that every M from `m` on has."""
    assert isinstance(tiling, Gfx950Tiling)
    return fitted(tiling, tiling.rows, tiling.partition(m)[1])


def _stretched(
    tiling: Gfx950Tiling, following: Gfx950Tiling | None, may_extend: bool
) -> Iterator[tuple[Gfx950Tiling, int]]:
    """The tiling and its end, for each height that fits."""
    m, units = tiling.range.planned_m, tiling.target.compute_units
    down, _ = tiling.partition(m)
    down = max(down, units // tiling.width)
    for rows in (height for height in _HEIGHTS if height >= tiling.rows):
        taller = fitted(tiling, rows)
        if not fits(taller):
            return
        if following is None:  # Its steepest step is into a second round.
            yield taller, taller.full_round
            continue
        end = down * rows
        if taller.cost_at(end + 1) < following.cost_at(end + 1):
            end *= 2  # Even its second round is the faster.
        end = min(end, following.range.planned_m - 1) if may_extend else m
        while end > m and taller.cost_at(end) > following.cost_at(end):
            end = max((end - 1) // (down * TILE) * down * TILE, m)
        yield taller, end
        if end < down * rows:
            return


def _score(tiling: Gfx950Tiling, end: int, following: Gfx950Tiling | None, least: float) -> float:
    """The mean logarithm of the time around the planned M, and a penalty for each steep step.

    The step past that M starts from the `least` time for it, so being slow there gains nothing.
    """

    def cost(m: int) -> float:
        return (following if following and m > end else tiling).cost_at(m)

    def excess(size: int) -> float:
        after = min(cost(size + 1), cost(size) + tail_microseconds(tiling.spec))
        steepest = _STEEPEST_HANDOVER if following and size == end else _STEEPEST
        return max(after / (least if size == m else cost(size)) - steepest, 0)

    m = tiling.range.planned_m
    weights = {3 * m // 8: 1, m // 2 + 1: 2, m: 4, 3 * m // 2: 1, 2 * m: 2, 3 * m: 1}
    sizes = {m, end, min(tiling.full_round, end) if following else 2 * end}
    mean = sum(weight * math.log(cost(size)) for size, weight in weights.items())
    mean /= sum(weights.values())
    slowness = max(cost(m) / least - _SLOWEST, 0)
    return mean + _PENALTY * (slowness + sum(map(excess, sizes)))
