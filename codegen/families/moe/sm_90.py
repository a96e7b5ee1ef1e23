"""One stage's shape on sm_90. `templates/moe/sm_90/tiling.hpp.j2` has the terms."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ...arithmetic import round_up
from ...family import Objection
from ...targets import Target
from .spec import MoeSpec
from .tiling import SLICE_COLUMNS, Tiling, usual_run

BLOCK = 32
_GROUP_WAVES = 4
_FORMATIONS = {"gate_up": ((4, 1), (1, 2)), "down": ((4, 1), (2, 1), (1, 2), (1, 1))}
_SPAN_BLOCKS = 4
_TILE_ALIGNMENT = 1024  # Of rows in LDS, and so of slots.
_SIGNAL_BYTES = 16  # For each slot.
_MOST_DEPTH = 8
_WORKING_REGISTERS = 64  # Beside the sums: two batches of widened weights, codes and addresses.


@dataclass(frozen=True)
class Sm90Tiling(Tiling):
    """`waves` counts those that multiply, and `depth` the slots of a ring."""

    teams: int
    spans: int
    tokens: int  # The most in a chunk.

    tile_rows = 8
    packs_activations = False
    tried: ClassVar = {"waves": (4, 8, 16), "depth": (3, 4, 5)}
    row_multiple: ClassVar[int] = _SPAN_BLOCKS * BLOCK

    @classmethod
    def candidates(
        cls, spec: MoeSpec, target: Target, stage: str, tokens: int, given: Mapping[str, Any]
    ) -> Iterator["Sm90Tiling"]:
        tokens = min(tokens, 256 if stage == "down" else 512)
        useful = round_up(usual_run(spec, tokens), cls.tile_rows)
        for rows in range(min(useful, 160), 0, -cls.tile_rows):
            for teams, groups in _FORMATIONS[stage]:
                for spans, depth in itertools.product((2, 1), range(_MOST_DEPTH, 2, -1)):
                    waves = teams * groups * _GROUP_WAVES
                    tiling = cls(spec, target, stage, rows, waves, depth, teams, spans, tokens)
                    yield replace(tiling, **given)

    @property
    def members(self) -> Mapping[str, int]:
        shape = {"rows": self.rows, "teams": self.teams, "groups": self._groups}
        ring = {"spans": self.spans, "depth": self.depth}
        return shape | ring | {"chunk_tokens": self.tokens, "dynamic_lds_bytes": self.lds_bytes}

    @property
    def threads(self) -> int:
        loaders = _GROUP_WAVES // self.teams * self.teams
        return (self.waves + loaders) * self.target.wave_lanes

    @property
    def workgroups(self) -> int:
        if self.stage == "gate_up":
            return self.target.compute_units
        return self.spec.hidden // self._team_columns

    @property
    def chunk_tokens(self) -> int:
        return self.tokens

    @property
    def parts(self) -> int:
        """A team's share may end one item and begin another."""
        return 2 * self.workgroups * self.teams * self._groups if self.stage == "gate_up" else 0

    @property
    def lds_bytes(self) -> int:
        rings = self.teams * self.depth * (self._slot_bytes + _SIGNAL_BYTES)
        if self.stage == "gate_up":
            own = self.teams * self._groups * (min(self.rows, 32) * 2 * (SLICE_COLUMNS + 8) + 4)
        else:
            routes_and_turns = self.teams * (self.depth * self.rows + 1) * 8
            own = self.tokens * self._team_columns * 4 + routes_and_turns
        return round_up(rings + own, _TILE_ALIGNMENT)

    def objections(self) -> Iterator[Objection]:
        """Their keys lack the tier and the stage."""
        if self.waves % _GROUP_WAVES:
            yield Objection("waves", f"use a multiple of {_GROUP_WAVES} on {self.target.name}")
        elif self.waves // _GROUP_WAVES % self.teams:
            yield Objection("teams", f"{self.waves // _GROUP_WAVES} groups do not divide by it")
        elif (columns := self._columns) % self._team_columns:
            remedy = f"a team would take {self._team_columns} of {columns} columns"
            yield Objection("waves", f"{remedy}; use fewer waves or more teams")
        else:
            yield from super().objections()

    @property
    def _groups(self) -> int:
        """In a team."""
        return self.waves // _GROUP_WAVES // self.teams

    @property
    def _columns(self) -> int:
        return self.spec.intermediate if self.stage == "gate_up" else self.spec.hidden

    @property
    def _team_columns(self) -> int:
        return self._groups * SLICE_COLUMNS * (1 if self.stage == "gate_up" else 2)

    @property
    def _slot_bytes(self) -> int:
        width = self.spec.hidden if self.stage == "gate_up" else self.spec.intermediate
        plain_words = self.spans + (width % self.row_multiple > 0)
        scales = SLICE_COLUMNS * 4 * (2 if self.spec.layout == "shuffled" else plain_words)
        codes = self.spans * _SPAN_BLOCKS * (SLICE_COLUMNS + 2) * BLOCK // 2
        rows = self.rows * self.spans * self.row_multiple * 2
        return round_up(rows + 2 * self._groups * (codes + scales), _TILE_ALIGNMENT)

    def _registers(self) -> int:
        return self.rows // 2 + _WORKING_REGISTERS
