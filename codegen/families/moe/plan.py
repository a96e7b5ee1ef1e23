"""Chooses an MoE kernel's tilings. `templates/moe/problem.hpp` has the terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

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
    def row(self) -> table.Tier:
        gate_up, down = self.gate_up, self.down
        lds = [t.footprint.lds_bytes * t.target.dynamic_lds for t in (gate_up, down)]
        sizes = (gate_up.rows, gate_up.threads, down.rows, down.threads, down.workgroups, *lds)
        return table.Tier._make(
            (int(gate_up.sorted_tokens > 0), *sizes, gate_up.partials, int(down.grouped))
        )


@dataclass(frozen=True)
class MoePlan:
    spec: MoeSpec
    tiers: tuple[Tier, ...]

    @property
    def few_tokens(self) -> int:
        return self.tiers[0].gate_up.few_tokens

    @property
    def maps_choices(self) -> bool:
        return any(tier.down.grouped for tier in self.tiers)

    @property
    def row(self) -> table.Plan:
        gate_up, down = self.tiers[-1].gate_up, self.tiers[-1].down
        return table.Plan(
            operand_bits=gate_up.operand_bits,
            gate_up_workgroups=gate_up.workgroups,
            window_tokens=down.window_tokens,
            few_tokens=self.few_tokens,
            row_multiple=gate_up.row_multiple,
            xcds=down.target.xcds * down.splits_m_tiles,
            octets=gate_up.thread_octets,
            shares_h_scales=gate_up.shares_h_scales,
            **{tier.name: tier.row for tier in self.tiers},
        )


def plan(spec: MoeSpec, hints: MoeHints, target: Target) -> MoePlan:
    if spec.operand_bits == 8 and target.name == "sm_90":
        raise Unplannable(Objection("a_dtype", f"{target.name} lacks this format"))
    tiers = (
        Tier(name, TIERS[name].start, *(_tiling(spec, hints, target, name, p) for p in PROJECTIONS))
        for name in TILINGS[target.name].tiers
    )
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
    hinted = [name for name in kind.sharing_tiers if _given(hints, name, projection)]
    if hinted and tier in kind.sharing_tiers:
        tier = tier if tier in hinted else kind.sharing_tiers[0]
        tokens = kind.hinted_window if projection == "down" else tokens
    given = _given(hints, tier, projection)
    try:
        return first_fit(kind.candidates(spec, target, projection, tokens, given))
    except Unplannable as error:
        key, remedy = error.objections[0].key, error.objections[0].remedy
        culprit = key if key in given else next(iter(given), key)
        raise Unplannable(Objection(f"{tier}_{projection}_{culprit}", remedy)) from None


def _given(hints: MoeHints, tier: str, projection: str) -> dict[str, int]:
    keys = {key: f"{tier}_{projection}_{key}" for key in ("rows", "waves", "depth")}
    return {key: getattr(hints, hint) for key, hint in keys.items() if getattr(hints, hint)}
