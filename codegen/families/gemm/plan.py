"""Chooses a GEMM's tiling for each range of M."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...arithmetic import ceil_div
from ...family import Objection, Unplannable
from ...planning import first_fit, fits
from ...targets import Target
from . import elastic, table
from .gfx950 import READ_ONCE_M, Gfx950Tiling
from .skinny import or_skinny
from .sm_90 import Sm90Tiling
from .spec import GemmHints, GemmSpec, TilingHints
from .tails import tails
from .tiling import RANGES, TILE, Range, Tiling

TILINGS: dict[str, type[Tiling]] = {"gfx950": Gfx950Tiling, "sm_90": Sm90Tiling}
_COST = operator.methodcaller("cost")


@dataclass(frozen=True)
class GemmPlan:
    tilings: tuple[Tiling, ...]
    ends: tuple[int, ...]  # The last M of each but the last.
    tails: tuple[tuple[int, int], ...]

    @property
    def is_skinny(self) -> bool:
        return any(t.cols < TILE for t in self.tilings)

    @property
    def row(self) -> table.Plan:
        target, rows = self.tilings[0].target, {}
        for t in self.tilings:
            lds_bytes = t.lds_bytes if target.dynamic_lds else 0
            sizes = (t.rows, t.cols, t.splits, t.band, t.threads, int(t.fused), lds_bytes)
            rows[t.range.name] = table.Tiling(*sizes)
        return table.Plan(
            **rows,
            ends=self.ends,
            elastic=tuple(int(t.elastic) for t in self.tilings),
            prepared=tuple(t.short_rows for t in self.tilings),
            persistent=tuple(int(t.is_persistent) for t in self.tilings),
            tails=self.tails,
            xcds=target.xcds,
            clusters=target.clusters,
            invariant=self._invariant(),
        )

    def _invariant(self) -> int:
        """The index of the best tiling to use at every M, or -1 if none treats all rows alike."""
        names = table.Plan.ranges(self.tilings[0].spec.mixes_layouts)
        alike = [t for t in self.tilings if t.range.name in names and t.treats_rows_alike]
        return self.tilings.index(min(alike, key=_cost_at_every_m)) if alike else -1


def _cost_at_every_m(tiling: Tiling) -> tuple[bool, float]:
    """Last come those with a workspace, which would grow with M."""
    bands = (min(tiling.band, ceil_div(span.planned_m, tiling.rows)) for span in RANGES)
    costs = (replace(tiling, range=r, band=b).cost() for r, b in zip(RANGES, bands, strict=True))
    return tiling.splits > 1 and not tiling.target.clusters, math.prod(costs)


def plan(spec: GemmSpec, hints: GemmHints, target: Target) -> GemmPlan:
    """From the last range to the first, since an elastic tiling ends where the next is as good.

    A hinted range keeps the ends that its name gives.
    """
    tilings: list[Tiling] = []
    ends: list[int] = []
    objections: list[Objection] = []
    tiling: Tiling
    chosen = set()  # The ranges whose elastic tilings are left to us.
    for span in reversed(RANGES):
        given, following = getattr(hints, span.name), tilings[0] if tilings else None
        end = span.planned_m
        try:
            if given in (None, TilingHints()) and TILINGS[target.name].allows_elastic(span):
                may_extend = following is not None and following.range in chosen
                tiling, end = elastic.choose(spec, target, span, following, may_extend)
                chosen.add(span)
            else:
                tiling = _best(spec, given or TilingHints(), target, span)
                tiling = replace(tiling, ragged=tiling.STAGGERS and tiling.fused and not given)
                tiling = tiling if given else or_skinny(tiling)
            tilings.insert(0, tiling)
        except Unplannable as error:
            objections.insert(0, error.objections[0])
        ends.insert(0, end)
    if objections:
        raise Unplannable(*objections)
    for index, span in enumerate(RANGES):
        if span in chosen:
            tilings[index] = elastic.starting_at(tilings[index], ends[index - 1] + 1)
    del ends[-1]
    is_ours = chosen.issuperset(span for span in RANGES if span.planned_m > READ_ONCE_M)
    costed = [t for t in tilings if isinstance(t, Gfx950Tiling)]
    return GemmPlan(tuple(tilings), tuple(ends), tuple(tails(costed, ends)) if is_ours else ())


def ranked(spec: GemmSpec, hints: TilingHints, target: Target, span: Range) -> Iterator[Tiling]:
    """The tilings that fit, cheapest first."""
    return filter(fits, _by_cost(spec, hints, target, span))


@functools.cache
def _best(spec: GemmSpec, hints: TilingHints, target: Target, span: Range) -> Tiling:
    if hints.prepared and not TILINGS[target.name].allows_prepared(span, hints):
        remedy = "only the ranges of sm_90 past M = 32 can be prepared, and not if fused"
        raise Unplannable(Objection(span.name, remedy))
    if hints.elastic:
        if not TILINGS[target.name].allows_elastic(span):
            remedy = f"only gfx950's ranges past M = {READ_ONCE_M} can be elastic; remove that hint"
            raise Unplannable(Objection(span.name, remedy))
        modest = itertools.islice(elastic.candidates(spec, target, span, hints), 1)
        return first_fit(itertools.chain(_by_cost(spec, hints, target, span), modest))
    most_modest = next(TILINGS[target.name].candidates(spec, target, span, hints))
    explained = most_modest if hints.stages else most_modest.with_stages_that_fit()
    return first_fit(itertools.chain(_by_cost(spec, hints, target, span), [explained]))


def _by_cost(spec: GemmSpec, hints: TilingHints, target: Target, span: Range) -> Iterator[Tiling]:
    """Fitting stages is slow, so that is done only to the tilings that are asked for."""
    kind = TILINGS[target.name]
    if hints.elastic:
        return elastic.by_cost(spec, target, span, hints) if kind.allows_elastic(span) else iter(())
    by_cost = sorted(kind.candidates(spec, target, span, hints), key=_COST)
    staged = (t if hints.stages else t.with_stages_that_fit() for t in by_cost)
    leaders = sorted(itertools.islice(staged, kind.RANKED_WITH_STAGES), key=_COST)
    return itertools.chain(leaders, staged)
