"""One stage's shape in one tier, and what it takes of each target's registers and LDS."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from ...arithmetic import round_up
from ...family import Objection
from ...targets import Target
from .spec import MoeSpec

SLICE_COLUMNS = 32
_STEP_ELEMS = 256
_SUM_BYTES = (SLICE_COLUMNS + 4) * 4  # One token's, padded to spread over the LDS banks.


@dataclass(frozen=True)
class Tiling:
    spec: MoeSpec
    target: Target
    stage: str
    rows: int  # In a block.
    waves: int
    depth: int  # Steps that each wave keeps in flight.

    tile_rows: ClassVar[int]
    row_multiple: ClassVar[int] = 1  # If more, x and h lie padded in an order of the target's own.
    packs_activations: ClassVar[bool]
    most_default_rows: ClassVar[Mapping[str, int]]  # By stage.
    default_waves: ClassVar[Mapping[str, int]] = {"gate_up": 8, "down": 4}

    @classmethod
    def candidates(
        cls, spec: MoeSpec, target: Target, stage: str, tokens: int, given: Mapping[str, int]
    ) -> Iterator["Tiling"]:
        """For up to `tokens` tokens and with the `given` hints, the best first."""
        useful = round_up(usual_run(spec, tokens), cls.tile_rows)
        for depth in (2, 1):
            for waves in (cls.default_waves[stage], target.simds):
                for rows in range(min(useful, cls.most_default_rows[stage]), 0, -cls.tile_rows):
                    yield replace(cls(spec, target, stage, rows, waves, depth), **given)

    @property
    def members(self) -> Mapping[str, int]:
        """Those of the kernels' `Tiling`."""
        return {"rows": self.rows, "waves": self.waves, "depth": self.depth}

    @property
    def workgroups(self) -> int:
        """In the down stage, for each chunk of tokens."""
        if self.stage == "gate_up":
            return self.target.compute_units
        return round_up(self.spec.hidden // SLICE_COLUMNS, self.target.dies)

    @property
    def chunk_tokens(self) -> int:
        """The most whose sums the down stage keeps in LDS."""
        return 1024

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave_lanes

    @property
    def lds_bytes(self) -> int:
        sums = self.chunk_tokens * _SUM_BYTES if self.stage == "down" else 0
        return sums + self.waves * self.depth * self._slices * self._staged_bytes

    def objections(self) -> Iterator[Objection]:
        """Their keys lack the tier and the stage."""
        target = self.target
        if self.rows % self.tile_rows:
            yield Objection("rows", f"use a multiple of {self.tile_rows} on {target.name}")
        if self._registers() > (
            budget := target.register_budget(self.threads // target.wave_lanes)
        ):
            remedy = f"a lane would need {self._registers()} registers of {budget}"
            yield Objection("rows", f"{remedy}; use fewer rows, fewer waves or less depth")
        if self.lds_bytes > target.lds_bytes:
            remedy = f"this needs {self.lds_bytes} bytes of LDS, of {target.lds_bytes}"
            yield Objection("depth", f"{remedy}; use fewer waves or less depth")

    _staged_bytes: ClassVar[int]  # Of LDS, for one slice in one step.

    @property
    def _slices(self) -> int:
        return 2 if self.stage == "gate_up" else 1

    @property
    def _tiles(self) -> int:
        return self.rows // self.tile_rows

    @property
    def _bias_registers(self) -> int:
        return 8 * self.spec.bias * (2 if self.stage == "gate_up" else self.depth)

    def _registers(self) -> int:
        """An estimate of what each lane needs."""
        raise NotImplementedError


class Gfx950Tiling(Tiling):
    tile_rows = 16
    packs_activations = True
    most_default_rows: ClassVar = {"gate_up": 64, "down": 80}
    _staged_bytes = 0
    _MOST_HELD = 208  # Registers of loads in flight. Past this clang spills, whatever the budget.

    def objections(self) -> Iterator[Objection]:
        yield from super().objections()
        if (held := self.depth * self._step_registers()) > self._MOST_HELD:
            remedy = f"the steps in flight would take {held} registers of {self._MOST_HELD}"
            yield Objection("depth", f"{remedy}; use fewer rows or less depth")
        if (self.depth - 1) * self._step_loads() > (most := self.target.max_loads_in_flight):
            yield Objection("depth", f"a wave can count only {most} loads; use less depth")

    @property
    def _scale_loads(self) -> int:
        """For one slice in one step. Only whole tiles of shuffled scales come four at a time."""
        width = self.spec.hidden if self.stage == "gate_up" else self.spec.intermediate
        return 1 if self.spec.layout == "shuffled" and width % _STEP_ELEMS == 0 else 4

    def _step_registers(self) -> int:
        tile = 32 if self.spec.a_dtype == "bf16" else 9
        return self._slices * (16 + self._scale_loads) + self._tiles * tile

    def _step_loads(self) -> int:
        tile = 8 if self.spec.a_dtype == "bf16" else 3
        return self._slices * (4 + self._scale_loads) + self._tiles * tile + 3

    def _registers(self) -> int:
        sums = self._tiles * 16  # The down stage has half as many, and reads as many from LDS.
        working = 28 + self._tiles * (40 if self.spec.a_dtype == "bf16" else 12)
        return sums + self.depth * self._step_registers() + self._bias_registers + working


def usual_run(spec: MoeSpec, tokens: int) -> int:
    """The rows that, under even routing, nearly no expert exceeds."""
    mean = tokens * min(1, spec.top_k / spec.experts)
    return min(tokens, math.ceil(mean + 2 * math.sqrt(mean)))
