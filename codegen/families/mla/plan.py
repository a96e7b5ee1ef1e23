"""Chooses an MLA kernel's tiling, and how finely it divides a batch."""

from dataclasses import dataclass, replace

from ...arithmetic import ceil_div
from ...planning import first_fit
from ...targets import Target
from . import table
from .gfx950 import Gfx950Tiling
from .sm_90 import Sm90Tiling
from .spec import MlaHints, MlaSpec
from .tiling import Tiling

TILINGS: dict[str, type[Tiling]] = {"gfx950": Gfx950Tiling, "sm_90": Sm90Tiling}
_LEAST_TILES = 1


@dataclass(frozen=True)
class MlaPlan:
    tiling: Tiling
    least_tiles: int
    workgroups: int

    @property
    def row_groups(self) -> int:
        return self.tiling.row_groups

    @property
    def waves(self) -> int:
        return self.tiling.waves

    @property
    def stages(self) -> int:
        return self.tiling.stages

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def lds_bytes(self) -> int:
        return self.tiling.footprint.lds_bytes

    @property
    def row(self) -> table.Plan:
        target = self.tiling.target
        return table.Plan(
            options=self.tiling.spec.has_options,
            threads=self.threads,
            lds_bytes=self.lds_bytes if target.dynamic_lds else 0,
            workgroups=self.workgroups,
            resident=ceil_div(self.workgroups, target.compute_units),
            row_groups=self.row_groups,
            gangs=self.tiling.gangs,
        )


def plan(spec: MlaSpec, hints: MlaHints, target: Target) -> MlaPlan:
    candidates = list(TILINGS[target.name].candidates(spec, target, hints))
    # If none fits, the error is about the last, which has two stages. Specialised waves need three,
    # so where three would fit in LDS, report what else is wrong with those.
    deeper = replace(candidates[-1], stages=hints.stages or 3)
    if deeper.is_specialised and deeper.footprint.lds_bytes <= target.lds_bytes:
        candidates.append(deeper)
    workgroups = hints.workgroups or target.compute_units
    return MlaPlan(first_fit(candidates), hints.least_tiles or _LEAST_TILES, workgroups)
