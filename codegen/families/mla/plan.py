"""Chooses how an MLA kernel uses a compute unit. `templates/mla/problem.hpp.j2` has the terms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...arithmetic import ceil_div
from ...family import Objection, Unplannable
from ...targets import Target
from .footprint import FOOTPRINTS, GROUP_ROWS, SUBTILES, Footprint
from .spec import MlaHints, MlaSpec


class _Habits(NamedTuple):
    waves_divide_work: bool  # By row group or by role. Otherwise all of them share every step.
    feeding_waves: int
    most_stages: int  # By default.


# On gfx950 two tiles in use and two in flight are all that helps.
_HABITS = {"gfx950": _Habits(True, 0, 4), "sm_90": _Habits(False, 4, 2)}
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
    def feeding_waves(self) -> int:
        return _HABITS[self.target.name].feeding_waves

    @property
    def threads(self) -> int:
        return (self.waves + self.feeding_waves) * self.target.wave_lanes

    @property
    def slices(self) -> int:
        if _HABITS[self.target.name].waves_divide_work:
            return min(self.waves // self.row_groups, SUBTILES)
        return self.waves

    @property
    def is_specialised(self) -> bool:
        return self.waves > self.row_groups * self.slices

    @property
    def resident(self) -> int:
        """The workgroups on each compute unit."""
        return -(-self.workgroups // self.target.compute_units)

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
        specialised = self.is_specialised
        multiple = self.slices * (32 if self.spec.kv_dtype == "mxfp4" else 16)
        if self.waves > 8 and self.feeding_waves:
            yield Objection("waves", f"{target.name} adds the waves that copy itself; use 4 or 8")
        elif self.waves > 8 and self.row_groups > 1:
            yield Objection("waves", "only one row group takes 12 waves; use 4 or 8")
        elif specialised and self.stages < 3:
            yield Objection("waves", "for one row group, more than 4 need at least 3 stages; use 4")
        elif self.spec.kv_lora_rank % multiple:
            yield Objection("waves", f"they need a multiple of {multiple} latent channels; use 4")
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


def _wave_counts(spec: MlaSpec, groups: int, habits: _Habits) -> list[int]:
    if not habits.waves_divide_work:
        return [8, 4]
    if groups > 1:
        return [4, 8]
    # Widening MXFP4 leaves the summing waves no time to copy.
    return [12, 8, 4] if spec.kv_dtype == "mxfp4" else [8, 4]


def plan(spec: MlaSpec, hints: MlaHints, target: Target) -> MlaPlan:
    """The fewest passes over the cache, then the most stages, that the hints allow."""
    needed = ceil_div(spec.heads * spec.max_q_len, GROUP_ROWS)
    habits = _HABITS[target.name]
    group_counts = [n for n in (4, 2) if n < 2 * needed] + [1]
    least_tiles = hints.least_tiles or _LEAST_TILES
    workgroups = hints.workgroups or target.compute_units
    candidates = [
        MlaPlan(spec, target, groups, waves, stages, least_tiles, workgroups)
        for groups in ([hints.row_groups] if hints.row_groups else group_counts)
        for waves in ([hints.waves] if hints.waves else _wave_counts(spec, groups, habits))
        for stages in ([hints.stages] if hints.stages else range(habits.most_stages, 1, -1))
    ]
    for candidate in candidates:
        if not any(candidate.objections()):
            return candidate
    # The leanest is the one to explain, unless it is lean in stages that its waves need.
    leanest = candidates[-1]
    if not hints.stages and leanest.is_specialised:
        deeper = replace(leanest, stages=3)
        leanest = deeper if deeper.lds_bytes <= target.lds_bytes else leanest
    raise Unplannable(*leanest.objections())
