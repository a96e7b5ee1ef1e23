"""Finds where a gfx950 plan should give its last few rows, the *tail*, a launch of their own.

Just past a full round of the tallest tiles, an elastic tiling takes two rounds of half the height,
and so reads the weights twice as often. Unless the call is short, a second launch costs less.
"""

import bisect
from collections.abc import Iterator, Sequence

from .gfx950 import Gfx950Tiling
from .table import Plan

_STEEP = 1.12  # A lesser step is not worth a launch.


def tails(tilings: Sequence[Gfx950Tiling], ends: Sequence[int]) -> Iterator[tuple[int, int]]:
    """As `table.Plan.tails`."""

    def tiling_at(m: int) -> Gfx950Tiling:
        return tilings[bisect.bisect_left(ends, m)]

    def cost(m: int) -> float:
        return tiling_at(m).cost_at(m)

    last = 0
    for edge in sorted({*ends, *(t.full_round * count for t in tilings for count in (1, 2, 3))}):
        if edge < last or not tiling_at(edge).elastic or cost(edge + 1) < _STEEP * cost(edge):
            continue
        head = Plan.head(edge)
        sizes = (head + 2**power for power in range(2, head.bit_length() - 1))
        sizes = (m for m in sizes if m > edge and tiling_at(m + 1) is tiling_at(edge + 1))
        if gains := [m for m in sizes if cost(head) + cost(m - head) < 0.97 * cost(m)]:
            yield edge, (last := gains[-1])
