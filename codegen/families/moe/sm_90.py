"""A projection's tiling on sm_90. `templates/moe/sm_90/tiling.hpp` has the terms."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from ...arithmetic import round_up
from ...family import Objection
from ...planning import Footprint
from ...targets import SM_90_CLUSTERS, Target
from .spec import FP8, MoeSpec
from .tiling import MOST_BITSET_EXPERTS, PANEL_COLUMNS, SHARED, TIERS, Tiling, usual_run

_STEP = SHARED["step_elems"]
_TILE_ALIGNMENT = 1024  # Of swizzled rows in LDS, and so of stages.
_MBARRIER_BYTES = 8
_MOST_DEPTH = 8
_MOST_ROWS = 160
_SORTED_TOKENS = TIERS["small"][-1]
_WINDOW_TOKENS, _LARGE_WINDOW_TOKENS = 256, 512
# Beside the accumulators: 32 for two wgmma groups of widened weights, 20 for a K tile's codes and
# scales, and an allowance for addresses under which nvcc 13 does not spill the shipped kernels.
_WORKING_REGISTERS = 64


class Formation(NamedTuple):
    teams: int
    warpgroups: int  # In a team.
    pairs: int = 1  # Of a warpgroup.


class Form(NamedTuple):
    rows: int
    formation: Formation
    window: int = 0  # Tokens.
    least_depth: int = 3


# In these two, 256 rows of weights share an M tile. With fewer, tall M tiles would wait for L2. The
# first hides more latency, and the second has registers for more rows.
_BROAD, _TALL = Formation(1, 4), Formation(1, 2, pairs=2)
_TEAMS = Formation(4, 1)
_NARROW = (_TEAMS, Formation(1, 2))
_WINDOWED = (_TEAMS, Formation(2, 1), Formation(1, 2), Formation(1, 1))


@dataclass(frozen=True)
class Sm90Tiling(Tiling):
    """`waves` counts the consumers, and `depth` the stages of a team's ring."""

    teams: int
    pairs: int  # Of panels, for each warpgroup.
    steps: int  # K steps in a K tile.
    tokens: int  # The most in a window, or 0 if the projection is grouped.
    sorts: bool = False  # Whether gate_up does the work of `prepare`.

    tile_rows = 8
    splits_k = True
    copies_prepare = True
    tiers = ("small", "medium", "large", "huge")
    sharing_tiers, hinted_window = ("large", "huge"), _WINDOW_TOKENS
    tried: ClassVar = {"waves": (4, 8, 16), "depth": (3, 4, 5)}
    row_multiple: ClassVar[int] = _STEP

    @classmethod
    def candidates(
        cls, spec: MoeSpec, target: Target, projection: str, tokens: int, given: Mapping[str, Any]
    ) -> Iterator["Sm90Tiling"]:
        all_steps = (1,) if spec.w_dtype == FP8 else (2, 1)
        is_few = tokens <= _SORTED_TOKENS and spec.experts <= MOST_BITSET_EXPERTS
        sorts = is_few and projection == "gate_up"
        for form in _forms(spec, projection, tokens, given):
            teams, warpgroups, pairs = form.formation
            waves, depths = teams * warpgroups * target.group_waves, range(_MOST_DEPTH, 1, -1)
            for steps, depth in itertools.product(all_steps, depths):
                sizes = (form.rows, waves, depth, teams, pairs, steps, form.window)
                if depth >= form.least_depth:
                    tiling = replace(cls(spec, target, projection, *sizes), **given)
                    if sorts:
                        yield replace(tiling, sorts=True)
                    if not sorts or given:  # Hints may leave no LDS for the sort.
                        yield tiling

    @property
    def members(self) -> Mapping[str, int]:
        several = [key for key in ("teams", "pairs") if getattr(self, key) > 1]
        keys = ["rows", "waves", *several, "steps", "depth"]
        return {key: getattr(self, key) for key in keys} | {"lds_bytes": self.footprint.lds_bytes}

    @property
    def operand_bits(self) -> int:
        return 16

    @property
    def grouped(self) -> bool:
        return self.tokens == 0

    @property
    def sorted_tokens(self) -> int:
        return _SORTED_TOKENS * self.sorts

    @property
    def threads(self) -> int:
        producers = self.target.group_waves // self.teams * self.teams
        return (self.waves + producers) * self.target.wave_lanes

    @property
    def workgroups(self) -> int:
        if self.grouped:
            return self.target.compute_units
        return self.spec.hidden // self._team_columns * self.splits

    @property
    def splits(self) -> int:
        """Of a window, in every tier: the most that run at once."""
        if self.spec.batch_invariant:  # Which split has an expert depends on the whole batch.
            return 1
        clusters = self.spec.hidden // (2 * PANEL_COLUMNS)
        return next((n for n in (4, 3, 2) if clusters <= SM_90_CLUSTERS[n]), 1)

    @property
    def window_tokens(self) -> int:
        return self.tokens

    @property
    def most_tokens(self) -> int:
        """Those whose runs usually fit an M tile, of no more than twice the `large` tier's."""
        counts = range(2 * _LARGE_WINDOW_TOKENS, 0, -128)
        return next((n for n in counts if usual_run(self.spec, n) <= self.rows), 0)

    @property
    def partials(self) -> int:
        """Two for each pair, since a team's share may end one item and begin another."""
        return 2 * self.workgroups * self.teams * self._team_pairs * self.grouped

    @property
    def register_budget(self) -> int:
        """In a grouped GEMM with one team, consumers take what the producers give up."""
        at_launch = super().register_budget // 8 * 8
        if not self.grouped or self.teams > 1 or self._warpgroups < 2:
            return super().register_budget
        return at_launch + (at_launch - SHARED["producer_registers"]) // self._warpgroups // 8 * 8

    @property
    def footprint(self) -> Footprint:
        rings = self.teams * self.depth * (self._stage_bytes + 2 * _MBARRIER_BYTES)
        if self.grouped:  # Each crew's exchange and ticket.
            crews = self.teams * self._warpgroups // self._crew_warpgroups
            own = crews * (self._exchange_bytes + 4)
        else:  # The window's accumulators, and each team's routes and `added` mbarrier.
            routes = self.depth * self.rows * 4 * SHARED["route_words"]
            own = self.tokens * self._team_columns * 4 + self.teams * (routes + _MBARRIER_BYTES)
        if self.sorts:  # The bitsets, each lane's bounds of runs, three mbarriers and a flag.
            bounds = round_up(self.spec.experts, self.target.wave_lanes) + self.target.wave_lanes
            sort = self.bitset_lds_bytes(_SORTED_TOKENS) + 4 * bounds + 4 * _MBARRIER_BYTES
            own += round_up(sort, _TILE_ALIGNMENT)
        # FP8 has one more set of accumulators, for a K step's unscaled products.
        accumulators = self.rows // 2 * (self.pairs + (self.spec.w_dtype == FP8))
        return Footprint(round_up(rings + own, _TILE_ALIGNMENT), accumulators + _WORKING_REGISTERS)

    def objections(self) -> Iterator[Objection]:
        warpgroups, odd_waves = divmod(self.waves, self.target.group_waves)
        columns, taken = _columns(self.spec, self.projection), self._team_columns
        if odd_waves:
            remedy = f"use a multiple of {self.target.group_waves} on {self.target.name}"
            yield Objection("waves", remedy)
        elif warpgroups % self.teams:
            yield Objection(
                "waves", f"{warpgroups} warpgroups do not make {self.teams} equal teams"
            )
        elif self.spec.w_dtype == FP8 and self.projection == "gate_up" and taken != _STEP:
            yield Objection("waves", "a team must make one FP8 group of h; use 8 or 16 waves")
        elif columns % taken and not (self.grouped and columns > 4 * taken):
            yield Objection(
                "waves", f"a team would take {taken} of {columns} columns; use fewer waves"
            )
        else:
            yield from super().objections()

    @property
    def _warpgroups(self) -> int:
        """In a team."""
        return self.waves // self.target.group_waves // self.teams

    @property
    def _team_pairs(self) -> int:
        return self._warpgroups * self.pairs

    @property
    def _team_columns(self) -> int:
        return self._team_pairs * PANEL_COLUMNS * (1 if self.projection == "gate_up" else 2)

    @property
    def _crew_warpgroups(self) -> int:
        makes_step = self.projection == "gate_up" and self._team_columns == _STEP
        return self._warpgroups if makes_step else 1

    @property
    def _exchange_bytes(self) -> int:
        if self.projection == "down":
            return 8
        columns = self._crew_warpgroups * self.pairs * PANEL_COLUMNS
        return min(self.rows, PANEL_COLUMNS // self.pairs) * 2 * (columns + 8)

    @property
    def _stage_bytes(self) -> int:
        if self.spec.w_dtype == FP8:
            row = _STEP * (2 if self.projection == "gate_up" else 1) + 4
            panel = _STEP * (PANEL_COLUMNS + 1) + 4
        else:
            plain_words = self.steps + (self.row_elems % _STEP > 0)
            scales = PANEL_COLUMNS * 4 * (2 if self.spec.layout == "shuffled" else plain_words)
            row = self.steps * _STEP * 2
            panel = self.steps * _STEP // 2 * (PANEL_COLUMNS + 2) + scales
        return round_up(self.rows * row + 2 * self._team_pairs * panel, _TILE_ALIGNMENT)


def _columns(spec: MoeSpec, projection: str) -> int:
    return spec.live("intermediate") if projection == "gate_up" else spec.hidden


def _forms(spec: MoeSpec, projection: str, tokens: int, given: Mapping[str, Any]) -> Iterator[Form]:
    """The best first. The thresholds are from measurements of GPT-OSS's and DeepSeek's layers."""
    if projection == "gate_up":
        return _grouped_forms(spec, tokens)
    # The two kinds add in different orders, and released hints were made for windows.
    if spec.batch_invariant or (given and tokens <= _WINDOW_TOKENS):
        return _windowed_forms(spec, min(tokens, _WINDOW_TOKENS))
    # Where K is this short, a few rows' products in memory cost about as much as their weights.
    # But a window has only one workgroup for each 64 columns.
    is_short = spec.live("intermediate") <= 2 * _STEP and spec.hidden >= 96 * 2 * PANEL_COLUMNS
    if not is_short or tokens > _LARGE_WINDOW_TOKENS or usual_run(spec, tokens) > 32:
        return _grouped_forms(spec, tokens)
    # Short M tiles leave room for both K steps in a stage, and a large window only for two stages.
    rows, depth = (8, 3) if tokens <= _WINDOW_TOKENS else (24, 2)
    usual = [Form(rows, _TEAMS, tokens, depth)] * (usual_run(spec, tokens) < 2 * rows)
    return itertools.chain(usual, _grouped_forms(spec, tokens))


def _heights(spec: MoeSpec, tokens: int, most: int = _MOST_ROWS) -> range:
    return range(min(round_up(usual_run(spec, tokens), 8), most), 0, -8)


def _windowed_forms(spec: MoeSpec, tokens: int) -> Iterator[Form]:
    return (Form(rows, one, tokens) for rows in _heights(spec, tokens) for one in _WINDOWED)


def _grouped_forms(spec: MoeSpec, tokens: int) -> Iterator[Form]:
    usual, is_fp8 = usual_run(spec, tokens), spec.w_dtype == FP8
    if usual > 80 or is_fp8:  # 144 rows leave LDS for four stages.
        yield from (Form(rows, _TALL) for rows in _heights(spec, tokens, 144))
    elif usual > 16:  # Up to 48 rows cost nothing, and suit uneven routing.
        yield Form(max(48, round_up(usual, 8)), _BROAD)
    formations = (*_NARROW, _BROAD) if is_fp8 else _NARROW
    yield from (Form(rows, one) for rows in _heights(spec, tokens) for one in formations)
