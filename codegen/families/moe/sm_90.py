"""A projection's tiling on sm_90. `templates/moe/sm_90/tiling.hpp` has the terms."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ...arithmetic import round_up
from ...family import Objection
from ...planning import Footprint
from ...targets import SM_90_CLUSTERS, Target
from .spec import MoeSpec
from .tiling import PANEL_COLUMNS, SHARED, Tiling, usual_run

_STEP = SHARED["step_elems"]
# Teams, and warpgroups in each.
_FORMATIONS = {"gate_up": ((4, 1), (1, 2)), "down": ((4, 1), (2, 1), (1, 2), (1, 1))}
_TILE_ALIGNMENT = 1024  # Of swizzled rows in LDS, and so of stages.
_MBARRIER_BYTES = 8
_MOST_DEPTH = 8
# Beside the accumulators: 32 for two wgmma groups of widened weights, 20 for a K tile's codes and
# scales, and an allowance for addresses under which nvcc 13 does not spill the shipped kernels.
_WORKING_REGISTERS = 64


@dataclass(frozen=True)
class Sm90Tiling(Tiling):
    """`waves` counts the consumers, and `depth` the stages of a team's ring."""

    teams: int
    steps: int  # K steps in a K tile.
    tokens: int  # In the down projection, the most in a window.

    tile_rows = 8
    splits_k = True
    copies_prepare = True
    tiers = ("small", "medium", "large", "huge")
    sharing_tiers, hinted_window = ("large", "huge"), 256
    tried: ClassVar = {"waves": (4, 8, 16), "depth": (3, 4, 5)}
    row_multiple: ClassVar[int] = _STEP

    @classmethod
    def candidates(
        cls, spec: MoeSpec, target: Target, projection: str, tokens: int, given: Mapping[str, Any]
    ) -> Iterator["Sm90Tiling"]:
        if projection == "down":
            # Every window widens the weights again. Where that is most of the work, a larger one
            # gains more than it loses by leaving LDS for only two teams.
            widening = spec.live("intermediate") >= 2048 and usual_run(spec, 256) <= 16
            tokens = min(tokens, 512 if widening else 256)
        useful = round_up(usual_run(spec, tokens), cls.tile_rows)
        for rows in range(min(useful, 160), 0, -cls.tile_rows):
            for teams, warpgroups in _FORMATIONS[projection]:
                for steps, depth in itertools.product((2, 1), range(_MOST_DEPTH, 2, -1)):
                    waves = teams * warpgroups * target.group_waves
                    tiling = cls(spec, target, projection, rows, waves, depth, teams, steps, tokens)
                    yield replace(tiling, **given)

    @property
    def members(self) -> Mapping[str, int]:
        keys = ["rows", "waves", "teams", "steps", "depth"]
        return {key: getattr(self, key) for key in keys} | {"lds_bytes": self.footprint.lds_bytes}

    @property
    def operand_bits(self) -> int:
        return 16

    @property
    def threads(self) -> int:
        producers = self.target.group_waves // self.teams * self.teams
        return (self.waves + producers) * self.target.wave_lanes

    @property
    def workgroups(self) -> int:
        if self.projection == "gate_up":
            return self.target.compute_units
        return self.spec.hidden // self._team_columns * self.splits

    @property
    def splits(self) -> int:
        """Of the down projection, in every tier: the most that run at once."""
        if self.spec.batch_invariant:  # Which split has an expert depends on the whole batch.
            return 1
        clusters = self.spec.hidden // (2 * PANEL_COLUMNS)
        return next((n for n in (4, 3, 2) if clusters <= SM_90_CLUSTERS[n]), 1)

    @property
    def window_tokens(self) -> int:
        return self.tokens

    @property
    def partials(self) -> int:
        """Two for each warpgroup, since a team's share may end one item and begin another."""
        return 2 * self.workgroups * self.teams * self._warpgroups * (self.projection == "gate_up")

    @property
    def footprint(self) -> Footprint:
        rings = self.teams * self.depth * (self._stage_bytes + 2 * _MBARRIER_BYTES)
        if self.projection == "gate_up":  # Each warpgroup's tile to transpose h in, and its ticket.
            own = self.teams * self._warpgroups * (min(self.rows, 32) * 2 * (PANEL_COLUMNS + 8) + 4)
        else:  # The window's accumulators, and each team's routes and `added` mbarrier.
            routes = self.depth * self.rows * 4 * SHARED["route_words"]
            own = self.tokens * self._team_columns * 4 + self.teams * (routes + _MBARRIER_BYTES)
        accumulators = self.rows // 2
        return Footprint(round_up(rings + own, _TILE_ALIGNMENT), accumulators + _WORKING_REGISTERS)

    def objections(self) -> Iterator[Objection]:
        warpgroups, odd_waves = divmod(self.waves, self.target.group_waves)
        columns = (
            self.spec.live("intermediate") if self.projection == "gate_up" else self.spec.hidden
        )
        if odd_waves:
            remedy = f"use a multiple of {self.target.group_waves} on {self.target.name}"
            yield Objection("waves", remedy)
        elif warpgroups % self.teams:
            yield Objection(
                "waves", f"{warpgroups} warpgroups do not make {self.teams} equal teams"
            )
        elif columns % self._team_columns:
            cause = f"a team would take {self._team_columns} of {columns} columns"
            yield Objection("waves", f"{cause}; use fewer waves")
        else:
            yield from super().objections()

    @property
    def _warpgroups(self) -> int:
        """In a team."""
        return self.waves // self.target.group_waves // self.teams

    @property
    def _team_columns(self) -> int:
        return self._warpgroups * PANEL_COLUMNS * (1 if self.projection == "gate_up" else 2)

    @property
    def _stage_bytes(self) -> int:
        plain_words = self.steps + (self.row_elems % _STEP > 0)
        scales = PANEL_COLUMNS * 4 * (2 if self.spec.layout == "shuffled" else plain_words)
        codes = self.steps * _STEP // 2 * (PANEL_COLUMNS + 2)
        rows = self.rows * self.steps * _STEP * 2
        return round_up(rows + 2 * self._warpgroups * (codes + scales), _TILE_ALIGNMENT)
