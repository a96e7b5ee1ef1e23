"""Routings that take an MoE kernel through its paths at little cost.

A tier's code has a path for each count of row tiles in an M tile, and others for the M tiles that
a wave takes after its first. An expert's *run* is the number of rows routed to it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...arithmetic import ceil_div
from .plan import MoePlan, Tier
from .spec import MoeSpec
from .tiling import SHARED

_NO_LIMIT = 2**16 + 1  # On the tokens of the last tier.
_SMALL_MATRIX = 2**21  # Up to so many weights in a matrix, a further expert is cheap to simulate.


class Routing(NamedTuple):
    tokens: int
    runs: tuple[int, ...]  # Of the last expert first.


def covering_routings(plan: MoePlan) -> Iterator[tuple[range, list[Routing]]]:
    """Each range of token counts that launches the same entry points, and its routings."""
    spec, tiers = plan.spec, {tier.least_tokens: tier for tier in plan.tiers}
    few = SHARED["many_tokens"] if plan.tiers[0].gate_up.copies_prepare else plan.few_tokens
    starts = sorted({*tiers, few + 1})  # There another kernel begins to prepare.
    for sizes in itertools.starmap(range, itertools.pairwise([*starts, _NO_LIMIT])):
        tier = tiers.get(sizes.start)
        calls = _calls(spec, tier, sizes[-1]) if tier else [[9, 1][: spec.experts]]
        least = (max(sizes.start, *runs, ceil_div(sum(runs), spec.top_k)) for runs in calls)
        yield sizes, list(map(Routing, least, map(tuple, calls)))


def _calls(spec: MoeSpec, tier: Tier, most_tokens: int) -> list[list[int]]:
    """The runs of each call."""
    rows, tile, waves = max(tier.gate_up.rows, tier.down.rows), tier.down.tile_rows, tier.down.waves
    # Two M tiles, a full one, each lesser count of row tiles with the last ragged, and one row.
    lengths = [rows + 1, rows, *range(rows - tile - 3, tile, -tile), 1]
    choices, calls = most_tokens * spec.top_k, list[list[int]]()
    for run in dict.fromkeys(min(length, most_tokens) for length in lengths):
        roomy = (c for c in calls if len(c) < spec.experts and sum(c) + run + waves <= choices)
        if runs := next(roomy, None):
            runs.append(run)
        else:
            calls.append([run])

    def m_tiles(runs: list[int]) -> int:
        return sum(ceil_div(run, tier.down.rows) for run in runs)

    # Runs of one row come first in the sort, and push the others to the waves' later turns.
    is_small = spec.hidden * spec.intermediate <= _SMALL_MATRIX
    wanted = waves * (2 if is_small else 1) + 1
    for runs in calls if is_small else calls[-1:]:
        runs += [1] * min(wanted - m_tiles(runs), spec.experts - len(runs), choices - sum(runs))
    if (
        max(map(m_tiles, calls)) <= waves
    ):  # With so few experts, that takes runs of several M tiles.
        runs = [1] * min(spec.experts, waves)
        for turn in range(waves + 1 - len(runs)):
            runs[turn % len(runs)] += tier.down.rows
        if runs[0] <= most_tokens and sum(runs) <= choices:
            calls.append(runs)
    return calls
