"""Chooses how an MLA kernel uses a compute unit. `templates/mla/problem.hpp.j2` has the terms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...arithmetic import ceil_div
from ...family import Objection, Unplannable
from ...targets import Target
from .footprint import FOOTPRINTS, GROUP_ROWS, Footprint, is_specialised
from .spec import MlaHints, MlaSpec


class _Habits(NamedTuple):
    can_specialise: bool
    most_stages: int  # By default.
    most_resident: int  # Workgroups on a compute unit, by default.


# On gfx950 two tiles in use and two in flight are all that helps. sm_90 does better with its
# LDS spent on a second workgroup.
_HABITS = {"gfx950": _Habits(True, 4, 1), "sm_90": _Habits(False, 2, 2)}
_LEAST_TILES = 1


@dataclass(frozen=True)
class MlaPlan:
    spec: MlaSpec
    target: Target
    row_groups: int
    waves: int
    stages: int
    least_tiles: int
    workgroups: int

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave_lanes

    @property
    def pass_rows(self) -> int:
        return self.row_groups * GROUP_ROWS

    @property
    def part_bytes(self) -> int:
        """What a workgroup stores of a split pass: each row's means and its total."""
        return self.pass_rows * (self.spec.kv_lora_rank * 4 + 8)

    @property
    def lds_bytes(self) -> int:
        return self._footprint.lds_bytes

    @property
    def _footprint(self) -> Footprint:
        return FOOTPRINTS[self.target.name](self.spec, self.row_groups, self.waves, self.stages)

    def objections(self) -> Iterator[Objection]:
        target, (lds_bytes, registers, loads) = self.target, self._footprint
        specialised = is_specialised(self.row_groups, self.waves)
        if specialised and not (_HABITS[target.name].can_specialise and self.stages > 2):
            yield Objection(
                "waves", "one row group takes over 4 waves only on gfx950, with 3 stages; use 4"
            )
        elif self.waves > 8 and self.row_groups > 1:
            yield Objection("waves", "only one row group takes 12 waves; use 4 or 8")
        elif registers > (budget := target.register_budget(self.waves)):
            key = "waves" if specialised else "row_groups"
            yield Objection(key, f"a lane would need {registers} registers of {budget}; use fewer")
        if lds_bytes > target.lds_bytes:
            excess = f"needs {lds_bytes} bytes of LDS, and {target.name} has {target.lds_bytes}"
            if replace(self, stages=2).lds_bytes <= target.lds_bytes:
                yield Objection("stages", f"this {excess}; use fewer stages")
            else:
                remedy = (
                    f"even with two stages this {excess}; use fewer channels or a narrower dtype"
                )
                yield Objection("kv_lora_rank", remedy)
        elif (self.stages - 2) * loads > target.max_loads_in_flight:
            remedy = f"a wave can count only {target.max_loads_in_flight} loads; use fewer stages"
            yield Objection("stages", remedy)


def _wave_counts(spec: MlaSpec, groups: int) -> list[int]:
    if groups > 1:
        return [4, 8]
    # Widening MXFP4 leaves the summing waves no time to copy.
    return [12, 8, 4] if spec.kv_dtype == "mxfp4" else [8, 4]


def plan(spec: MlaSpec, hints: MlaHints, target: Target) -> MlaPlan:
    """The fewest passes over the cache, then the most stages, that the hints allow."""
    needed = ceil_div(spec.heads * spec.max_q_len, GROUP_ROWS)
    habits = _HABITS[target.name]
    group_counts = [n for n in (4, 2) if n < 2 * needed] + [1]
    candidates = [
        MlaPlan(
            spec, target, groups, waves, stages, hints.least_tiles or _LEAST_TILES, workgroups=0
        )
        for groups in ([hints.row_groups] if hints.row_groups else group_counts)
        for waves in ([hints.waves] if hints.waves else _wave_counts(spec, groups))
        for stages in ([hints.stages] if hints.stages else range(habits.most_stages, 1, -1))
    ]
    for candidate in candidates:
        if not any(candidate.objections()):
            fitting = target.lds_bytes // candidate.lds_bytes if candidate.waves == 4 else 1
            resident = min(fitting, habits.most_resident)
            return replace(
                candidate, workgroups=hints.workgroups or resident * target.compute_units
            )
    raise Unplannable(*candidates[-1].objections())
