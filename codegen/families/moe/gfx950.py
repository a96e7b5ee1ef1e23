"""A projection's tiling on gfx950."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from ...arithmetic import ceil_div, round_up
from ...family import Objection
from ...planning import Footprint
from ...targets import Target
from .spec import FP8, MoeSpec
from .tiling import MOST_BITSET_EXPERTS, PANEL_COLUMNS, SHARED, TIERS, Tiling, usual_run

_FORMAT_HEADERS = {"mxfp8": ["mxfp8.hpp"], FP8: ["fp8.hpp"]}
_MOST_ROWS, _MOST_WINDOWED_ROWS = 144, 160
_MOST_DIRECT_ROWS = 32  # Taller M tiles pass through LDS, unless windowed.
_WINDOW_TOKENS = 1024
_SHORT_RUN = 24  # The longest mean run that the direct form suits.
_DOWN_WAVES = 7  # The most whose K tile of weights fits in the 256 lines that a CU has in flight.
_DEEPEST = 4  # K tiles in flight. Those of one wave then fill the 256 lines.
_MOST_HELD = 208  # Registers of loads in flight. Past this clang spills, whatever the budget.

# Up to these, loading x as bf16 and sorting in every workgroup cost less than a launch.
_MOST_SORTED_TOKENS = TIERS["medium"][-1]
_MOST_SORTED_ROWS = 48
_ALWAYS_SORTED_TOKENS = TIERS["small"][-1]  # Here that is worth giving up the direct form for.


def _k_tile(spec: MoeSpec) -> int:
    """Its elements: a cache line of each row of weights."""
    return SHARED["step_elems"] * (1 if spec.w_dtype == FP8 else 2)


def _chunks(spec: MoeSpec, bits: int) -> int:
    """Of 16 bytes, in the activations that meet one chunk of weights."""
    return bits // (8 if spec.w_dtype == FP8 else 4)


def _is_wide(spec: MoeSpec, tokens: int) -> bool:
    """Whether to read h again for every panel would cost more than to store each row's product.

    Tall M tiles make up for some of it, and several windows add to it, as each reads the weights.
    Only the windowed form is ever batch-invariant.
    """
    is_tall = usual_run(spec, _WINDOW_TOKENS) > SHARED["most_short_rows"]
    row_bytes = spec.live("intermediate") * spec.operand_bits // 8
    least = (2048 if is_tall else 768) // (2 if tokens > _WINDOW_TOKENS else 1)
    return row_bytes >= least and not spec.batch_invariant


def _large_fills_a_window(spec: MoeSpec) -> bool:
    """Whether the large tier serves up to a whole window, since the next gives up windows."""
    has_short_runs = usual_run(spec, _WINDOW_TOKENS) <= _MOST_DIRECT_ROWS
    return (
        has_short_runs and not _is_wide(spec, _WINDOW_TOKENS) and _is_wide(spec, _WINDOW_TOKENS + 1)
    )


def _suits_staging(spec: MoeSpec, target: Target, projection: str) -> bool:
    """Whether, staged, an M tile for each expert fills the grid, and leaves no thin last round."""
    columns = spec.live("intermediate") if projection == "gate_up" else spec.live("hidden") // 2
    parts = ceil_div(columns, PANEL_COLUMNS * (2 * target.simds - 2))
    rounds, rest = divmod(spec.experts * parts, target.compute_units)
    return rounds > 0 and not 0 < rest < target.compute_units // 4


def _down_waves(spec: MoeSpec, rows: int, tokens: int) -> int:
    """Waves take turns at the accumulators in LDS, so prefer a count that leaves no turn empty."""
    k_tiles = ceil_div(spec.live("intermediate"), _k_tile(spec))
    copies = 1 if spec.batch_invariant else max(_WINDOW_TOKENS // tokens, 1)
    is_tall = rows > SHARED["most_short_rows"]
    if is_tall and _chunks(spec, spec.operand_bits) == 1 and k_tiles > 2 and not spec.bias:
        return _DOWN_WAVES - 1  # It then prefetches h, which takes one wave's lines in flight.
    filled = spec.live("intermediate") / (k_tiles * _k_tile(spec))
    row_tiles = rows // Gfx950Tiling.tile_rows
    if row_tiles <= (1 if spec.a_dtype == "bf16" else 2) and filled <= 0.75:
        return 12  # The weights of fewer would leave many of the lines in flight unused.
    counts = (_DOWN_WAVES - 1, _DOWN_WAVES + is_tall)
    return next((count for count in counts if count % (copies * k_tiles) == 0), _DOWN_WAVES)


@dataclass(frozen=True)
class Gfx950Tiling(Tiling):
    """A windowed projection has two K tiles of weights in flight, whatever `depth` says."""

    tokens: int  # The most in the tier; the last tier has no limit.
    form: str  # "windowed", "staged", or "by rows": staged if M tiles are tall, and else direct.

    tile_rows = 16
    thread_octets = SHARED["few_octets"]
    splits_m_tiles = True
    tiers = tuple(TIERS)
    sorting_tiers: ClassVar[Mapping[str, int]] = {"small": 1, "medium": 2, "large": 4}

    @classmethod
    def candidates(
        cls, spec: MoeSpec, target: Target, projection: str, tokens: int, given: Mapping[str, int]
    ) -> Iterator["Gfx950Tiling"]:
        def tilings(
            form: str, rows: int, waves: Sequence[int], depths: Sequence[int] = (2, 1)
        ) -> Iterator["Gfx950Tiling"]:
            for depth, count, fewer in product(depths, waves, range(0, rows, cls.tile_rows)):
                shape = {"rows": rows - fewer, "waves": count, "depth": depth, **given}
                yield cls(spec, target, projection, tokens=tokens, form=form, **shape)

        def usual_rows(tokens: int, most: int, deviations: int = 2) -> int:
            return min(round_up(usual_run(spec, tokens, deviations), cls.tile_rows), most)

        if tokens in TIERS["large"] and _large_fills_a_window(spec) and not given:
            tokens = _WINDOW_TOKENS
        if projection == "down" and (given or not _is_wide(spec, tokens)):
            rows = usual_rows(min(tokens, _WINDOW_TOKENS), _MOST_WINDOWED_ROWS)
            waves = [_down_waves(spec, rows, tokens), _DOWN_WAVES, target.simds]
            yield from tilings("windowed", rows, waves)
            return
        rows, waves = usual_rows(tokens, _MOST_ROWS), [2 * target.simds, target.simds]
        has_short_runs = _ALWAYS_SORTED_TOKENS < tokens <= _SHORT_RUN * spec.experts / spec.top_k
        if tokens <= _ALWAYS_SORTED_TOKENS and not given:
            # A CU may have only one wave's weights in flight, so those go further ahead.
            deep = next(tilings("by rows", rows, waves, [_DEEPEST]))
            if deep.sorted_tokens and deep.k >= 2 * _DEEPEST * _k_tile(spec):
                yield deep
        elif has_short_runs and not given and _suits_staging(spec, target, projection):
            yield from tilings("staged", rows, waves[:1], [2])
        elif has_short_runs:
            # With 12 waves, a shared expert's M tiles fit in the same round as all the others'.
            usual, rows, waves = rows, _MOST_DIRECT_ROWS, [3 * target.simds, *waves]
            roomy = tilings("by rows", rows, waves[:2], [2])
            yield from (one for one in roomy if not given and one.rows >= min(usual, rows))
        elif tokens > _MOST_SORTED_TOKENS and not given:
            # Spare rows cost little, but one run that takes two M tiles may add a round.
            rows = usual_rows(tokens, _MOST_ROWS, deviations=4)
        yield from tilings("by rows", rows, waves)

    @property
    def members(self) -> Mapping[str, int]:
        own = {"depth": self.depth, "producers": self.producers}
        if self.windowed:
            own = {"window_tokens": self.window_tokens}
        return {"rows": self.rows, "waves": self.waves, **own, "lds_bytes": self._lds_bytes()}

    @property
    def windowed(self) -> bool:
        return self.form == "windowed"

    @property
    def grouped(self) -> bool:
        return not self.windowed

    @property
    def workgroups(self) -> int:
        if self.grouped:
            return self.target.compute_units
        return round_up(self.spec.hidden // PANEL_COLUMNS, self.target.xcds)

    @property
    def window_tokens(self) -> int:
        return _WINDOW_TOKENS

    @property
    def format_headers(self) -> Sequence[str]:
        return _FORMAT_HEADERS.get(self.spec.a_dtype, ())

    @property
    def shares_h_scales(self) -> bool:
        return self.spec.w_dtype == FP8

    @property
    def few_tokens(self) -> int:
        return SHARED["few_tokens"] * (self.spec.experts <= MOST_BITSET_EXPERTS)

    @property
    def sorted_tokens(self) -> int:
        return self.tokens * (
            self.projection == "gate_up"
            and not self.spec.takes_codes
            and (self.tokens <= _ALWAYS_SORTED_TOKENS or self._is_staged)
            and (self.tokens <= _MOST_SORTED_TOKENS or self._has_light_rows)
            and self.rows <= _MOST_SORTED_ROWS
            and self.spec.experts <= MOST_BITSET_EXPERTS
            and self.waves > self.target.simds
        )

    @property
    def most_tokens(self) -> int:
        return self.tokens

    @property
    def producers(self) -> int:
        """With none, each wave loads the rows that it multiplies."""
        if self.sorted_tokens:
            return 2 if self._has_light_rows else 2 * min(self._row_tiles, 2)
        return 2 * self._is_staged

    @property
    def footprint(self) -> Footprint:
        loads = (self.depth - 1) * self._stage_loads if self.grouped else 0
        return Footprint(self._lds_bytes(), self._registers(), loads)

    def objections(self) -> Iterator[Objection]:
        yield from super().objections()
        if self.grouped and (held := self.depth * self._stage_registers) > _MOST_HELD:
            cause = f"the K tiles in flight would take {held} registers of {_MOST_HELD}"
            yield Objection("depth", f"{cause}; use fewer rows or less depth")

    def _lds_bytes(self) -> int:
        if self.windowed:
            return (self.window_tokens + self.waves) * (PANEL_COLUMNS + 4) * 4
        if not self.producers:
            return 0
        scales = round_up(self.rows, self.producers * self.target.wave_lanes)
        scales *= _k_tile(self.spec) // 32  # In either format, a byte for each 32 elements.
        stages = 2 * (self.rows * (self._chunks * 8 + 2) * 16 + scales)
        if not self.sorted_tokens:
            return stages
        return stages + self.bitset_lds_bytes(self.tokens) + 2 * self.producers * self.rows

    @property
    def _is_staged(self) -> bool:
        is_tall = self.rows > _MOST_DIRECT_ROWS and self.waves > 2
        return self.form == "staged" or (self.grouped and is_tall)

    @property
    def _has_light_rows(self) -> bool:
        """Whether, in the large tier, a run as bf16 is only a few percent of its weights."""
        spec, is_large = self.spec, self.tokens in TIERS["large"]
        is_light = 64 * self.tokens * spec.top_k <= spec.experts * spec.live("intermediate")
        return is_large and is_light and self.form == "staged"

    @property
    def _panels(self) -> int:
        return 2 if self.grouped else 1

    @property
    def _row_tiles(self) -> int:
        return self.rows // self.tile_rows

    @property
    def _chunks(self) -> int:
        return _chunks(self.spec, self.spec.operand_bits)

    @property
    def _scale_loads(self) -> int:
        """For a panel in a K tile. Shuffled scales come four at a time."""
        return 1 if self.spec.w_dtype == FP8 or self.spec.layout == "shuffled" else 4

    @property
    def _weight_registers(self) -> int:
        """For a K tile: each panel takes four chunks of codes, and their scales."""
        return self._panels * (16 + self._scale_loads)

    @property
    def _producer_passes(self) -> int:
        chunks = _chunks(self.spec, 16) if self.sorted_tokens else self._chunks
        return self._row_tiles * chunks * 2 // self.producers

    @property
    def _stage_registers(self) -> int:
        """What a wave's loads for one K tile take."""
        if self.producers:
            return max(self._weight_registers, 4 * self._producer_passes + 4)
        return self._weight_registers + self._row_tiles * (8 * self._chunks + 1)

    @property
    def _stage_loads(self) -> int:
        weights = self._panels * (4 + self._scale_loads)
        if self.producers:
            return max(weights, self._producer_passes + 2)
        return weights + self._row_tiles * (2 * self._chunks + 1)

    def _registers(self) -> int:
        """Accumulators (and biases), stages and widened weights are counted from the source.

        Widened weights take 64 for a K tile of one panel, or 32 for two chunks of two panels. The
        34, 44 and 30, and the 4 for each row tile, are allowances for addresses and temporaries.
        They are fitted to clang 22, so that the shipped and tested kernels do not spill.
        """
        accumulators = (self._row_tiles + self.spec.bias) * self._panels * 8
        held, widens = self.depth * self._stage_registers, self.spec.a_dtype == "bf16"
        if self.spec.w_dtype == FP8:  # A row tile's products, before they are scaled.
            accumulators += 20
        if self.windowed:
            stages = self._weight_registers + self._stage_registers
            # Whole pairs of K tiles and no bias make the simplest loop.
            uneven = self.k % (2 * _k_tile(self.spec)) > 0 or self.spec.bias
            return accumulators + stages + 64 * widens + 34 + 4 * self._row_tiles * uneven
        if self.producers:
            consumer = accumulators + self.depth * self._weight_registers + 32 * widens
            consumer += 16 * (self._chunks == 2 and self._row_tiles <= 6)  # Four chunks at once.
            consumer += 4 * (self._chunks == 2 and self._row_tiles > 8)  # ROCm 7.2 would spill.
            return max(consumer, held + self._producer_passes) + 44
        return accumulators + held + 32 * widens + 30
