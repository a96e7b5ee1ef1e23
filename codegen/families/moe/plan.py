"""Chooses how an MoE kernel uses the chip. `templates/moe/problem.hpp.j2` has the terms."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

from ...family import Objection, Unplannable
from ...targets import Target
from .gfx950 import Gfx950Tiling
from .sm_90 import Sm90Tiling
from .spec import MoeHints, MoeSpec
from .tiling import Tiling

TILINGS: Mapping[str, type[Tiling]] = {"gfx950": Gfx950Tiling, "sm_90": Sm90Tiling}
STAGES = ("gate_up", "down")
TIERS = {
    "small": range(1, 33),
    "medium": range(33, 129),
    "large": range(129, 513),
    "huge": range(513, 4097),
}


@dataclass(frozen=True)
class Tier:
    """The kernels for a range of token counts."""

    name: str
    least_tokens: int
    gate_up: Tiling
    down: Tiling


@dataclass(frozen=True)
class MoePlan:
    spec: MoeSpec
    target: Target
    tiers: tuple[Tier, ...]

    @property
    def row_multiple(self) -> int:
        return TILINGS[self.target.name].row_multiple

    @property
    def few_tokens(self) -> int:
        return TILINGS[self.target.name].few_tokens(self.spec)

    @property
    def packed(self) -> bool:
        return self.spec.a_dtype == "mxfp4" and TILINGS[self.target.name].packs_activations


def plan(spec: MoeSpec, hints: MoeHints, target: Target) -> MoePlan:
    tiers = (
        Tier(name, tokens.start, *(_tiling(spec, hints, target, name, stage) for stage in STAGES))
        for name, tokens in TIERS.items()
        if name in TILINGS[target.name].tiers
    )
    return MoePlan(spec, target, tuple(next(equal) for _, equal in groupby(tiers, _kernels)))


def _kernels(tier: Tier) -> object:
    """A tier that would repeat the kernels of the one before is left out."""
    return tier.gate_up.members, tier.down.members, tier.down.chunk_tokens


def tier_of(tokens: int, target: Target) -> str:
    return [name for name in TILINGS[target.name].tiers if TIERS[name].start <= tokens][-1]


def _tiling(spec: MoeSpec, hints: MoeHints, target: Target, tier: str, stage: str) -> Tiling:
    """The most rows that are useful and that the hints leave room for."""
    keys = {key: f"{tier}_{stage}_{key}" for key in ("rows", "waves", "depth")}
    given = {key: getattr(hints, hint) for key, hint in keys.items() if getattr(hints, hint)}
    for candidate in TILINGS[target.name].candidates(spec, target, stage, TIERS[tier][-1], given):
        if not any(candidate.objections()):
            return candidate
    objection = next(candidate.objections())
    culprit = objection.key if objection.key in given else next(iter(given), objection.key)
    raise Unplannable(Objection(keys[culprit], objection.remedy))
