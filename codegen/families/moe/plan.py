"""Chooses an MoE kernel's tilings. `templates/moe/problem.hpp` has the terms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from ...family import Objection, Unplannable
from ...planning import first_fit
from ...targets import Target
from . import table
from .gfx950 import Gfx950Tiling
from .sm_90 import Sm90Tiling
from .spec import MoeHints, MoeSpec
from .tiling import TIERS, Tiling

TILINGS: Mapping[str, type[Tiling]] = {"gfx950": Gfx950Tiling, "sm_90": Sm90Tiling}
PROJECTIONS = ("gate_up", "down")


@dataclass(frozen=True)
class Tier:
    """The tilings for a range of token counts."""

    name: str
    least_tokens: int
    gate_up: Tiling
    down: Tiling

    @property
    def entries(self) -> str:
        """The name of the header with its entry points."""
        sorts = self.gate_up.sorted_tokens > 0 and self.name not in self.gate_up.sorting_tiers
        return self.name + "_sorting" * sorts + "_grouped" * self.down.grouped

    @property
    def row(self) -> table.Tier:
        gate_up, down = self.gate_up, self.down
        lds = [t.footprint.lds_bytes * t.target.dynamic_lds for t in (gate_up, down)]
        sizes = (gate_up.rows, gate_up.threads, down.rows, down.threads, down.workgroups, *lds)
        sorts, partials = int(gate_up.sorted_tokens > 0), max(gate_up.partials, down.partials)
        return table.Tier._make((sorts, *sizes, partials, int(down.grouped)))


@dataclass(frozen=True)
class MoePlan:
    spec: MoeSpec
    tiers: tuple[Tier, ...]

    @property
    def few_tokens(self) -> int:
        """The most that `prepare_few` takes: 0 if every such call's gate_up sorts for itself."""
        few = self.tiers[0].gate_up.few_tokens
        return few * any(t.least_tokens <= few and not t.gate_up.sorted_tokens for t in self.tiers)

    @property
    def sorting_bits(self) -> int:
        bits = self.tiers[0].gate_up.sorting_tiers
        return sum(bits[tier.name] for tier in self.tiers if tier.gate_up.sorted_tokens)

    @property
    def maps_choices(self) -> bool:
        return any(tier.down.grouped for tier in self.tiers)

    @property
    def row(self) -> table.Plan:
        gate_up, down = self.tiers[-1].gate_up, self.tiers[-1].down
        windowed = [tier.down for tier in self.tiers if not tier.down.grouped] or [down]
        return table.Plan(
            operand_bits=gate_up.operand_bits,
            gate_up_workgroups=gate_up.workgroups,
            window_tokens=windowed[-1].window_tokens,
            huge_from=next(
                (t.least_tokens for t in self.tiers if t.name == "huge"), TIERS["huge"][0]
            ),
            few_tokens=self.few_tokens,
            row_multiple=gate_up.row_multiple,
            xcds=down.target.xcds * down.splits_m_tiles,
            octets=gate_up.thread_octets,
            shares_h_scales=gate_up.shares_h_scales,
            **{tier.name: tier.row for tier in self.tiers},
        )


def plan(spec: MoeSpec, hints: MoeHints, target: Target) -> MoePlan:
    tiers = [
        Tier(name, TIERS[name].start, *(_tiling(spec, hints, target, name, p) for p in PROJECTIONS))
        for name in TILINGS[target.name].tiers
    ]
    hinted = (_given(hints, tier.name, p) for tier in tiers[-2:] for p in PROJECTIONS)
    if not any(hinted):  # The last tier starts only where the one before is outgrown.
        least = max(tiers[-1].least_tokens, tiers[-2].gate_up.most_tokens + 1)
        tiers[-1] = replace(tiers[-1], least_tokens=least)
    return MoePlan(spec, tuple(next(equal) for _, equal in groupby(tiers, _kernels)))


def _kernels(tier: Tier) -> object:
    """A tier that would repeat the kernels of the one before is left out."""
    return (
        tier.gate_up.members,
        tier.gate_up.sorted_tokens,
        tier.down.members,
        tier.down.window_tokens,
    )


def tier_of(tokens: int, target: Target) -> str:
    return [name for name in TILINGS[target.name].tiers if TIERS[name].start <= tokens][-1]


def _tiling(spec: MoeSpec, hints: MoeHints, target: Target, tier: str, projection: str) -> Tiling:
    """The most rows that are useful and that the hints leave room for."""
    kind = TILINGS[target.name]
    tokens = TIERS[tier][-1]
    if tier in kind.sharing_tiers and _given(hints, released := kind.sharing_tiers[0], projection):
        tier = tier if _given(hints, tier, projection) else released
        tokens = kind.hinted_window if (tier, projection) == (released, "down") else tokens
    given = _given(hints, tier, projection)
    try:
        return first_fit(kind.candidates(spec, target, projection, tokens, given))
    except Unplannable as error:
        if given and tier in kind.sharing_tiers[1:]:  # Version 0.1 accepted any hints for these.
            unhinted: dict[str, Any] = {f"{tier}_{projection}_{key}": None for key in given}
            return _tiling(spec, replace(hints, **unhinted), target, tier, projection)
        key, remedy = error.objections[0].key, error.objections[0].remedy
        culprit = key if key in given else next(iter(given), key)
        raise Unplannable(Objection(f"{tier}_{projection}_{culprit}", remedy)) from None


def _given(hints: MoeHints, tier: str, projection: str) -> dict[str, int]:
    keys = {key: f"{tier}_{projection}_{key}" for key in ("rows", "waves", "depth")}
    return {key: getattr(hints, hint) for key, hint in keys.items() if getattr(hints, hint)}
