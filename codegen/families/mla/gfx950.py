"""What gfx950's main loop takes of a compute unit. `mla/gfx950/roles.hpp` has the terms."""

from collections.abc import Iterator, Sequence

from ...arithmetic import ceil_div, round_up
from ...family import Objection
from ...planning import Footprint
from ...targets import Target
from .spec import MlaHints, MlaSpec
from .tiling import GROUP_ROWS, TILE_TOKENS, Tiling

_PIECE_BYTES = 64


class Gfx950Tiling(Tiling):
    MOST_STAGES = 4  # Two tiles in use and two in flight are all that helps.

    @classmethod
    def candidates(cls, spec: MlaSpec, target: Target, hints: MlaHints) -> Iterator[Tiling]:
        if tiling := WideTiling.propose(spec, target, hints):
            yield tiling
        yield from super().candidates(spec, target, hints)

    @staticmethod
    def wave_counts(spec: MlaSpec, row_groups: int) -> Sequence[int]:
        if row_groups > 1:
            return (4, 8)
        # Widening MXFP4 leaves the PV waves no time to be the producers too.
        return (12, 8, 4) if spec.kv_dtype == "mxfp4" else (8, 4)

    @property
    def waves_per_row(self) -> int:
        return min(self.waves // self.row_groups, 4)

    @property
    def gangs(self) -> bool:
        return self.spec.heads * self.spec.max_q_len > self.row_groups * GROUP_ROWS

    @property
    def sweep_cost(self) -> int:
        return 2

    @property
    def half_partials(self) -> bool:
        """They would round as coarsely as a float16 output does."""
        in_pairs = self.spec.kv_lora_rank % (32 * self.waves_per_row) == 0
        return in_pairs and self.spec.out_dtype == "bf16"

    @property
    def footprint(self) -> Footprint:
        spec, scaled = self.spec, self.spec.kv_dtype == "mxfp4"
        pieces = ceil_div(spec.token_bytes, _PIECE_BYTES)
        if spec.kv_dtype in ("bf16", "fp16"):
            query_bytes, query = 2 * spec.width, spec.width // 8
        else:
            terms = {"fp8_e4m3": 1, "bf16": 2, "fp16": 3}[spec.q_dtype]
            query_bytes = terms * round_up(spec.width, _PIECE_BYTES) + 4
            query = terms * round_up(spec.width, 128) // 16

        # The members of `MainLoopStorage`. A handoff is SoftmaxStorage, probabilities and scales.
        handoff = 512 + 2048 + (4 * spec.kv_lora_rank if scaled else 0)
        handoffs = handoff * (2 if self.is_specialised else self.row_groups)
        tile = TILE_TOKENS * pieces * (_PIECE_BYTES + (16 if scaled else 0))
        stages = (self.stages - 1) * tile + max(tile, GROUP_ROWS * query_bytes)
        lds_bytes = handoffs + self.stages * 512 + stages + self.attention_bytes

        # A lane's `query`, `keys` (of a subtile) and `accumulators` are counted. The factor of 3/2
        # and the constants stand for values, probabilities, addresses and the schedule; they are
        # not derived, but fitted so that clang 22 does not spill.
        keys = pieces * (5 if scaled else 4)
        accumulators = spec.kv_lora_rank // self.waves_per_row // 4
        if self.waves > 8:
            registers = max(query + keys + 60, accumulators + 130)
        elif self.is_specialised:
            registers = 3 * max(accumulators, query) // 2 + 110
        else:
            registers = 3 * accumulators // 2 + query + 180

        tile_loads = pieces * (2 if scaled else 1) + 1  # The last is of page indices.
        return Footprint(lds_bytes, registers, (self.stages - 2) * tile_loads)

    def objections(self) -> Iterator[Objection]:
        if self.waves > 8 and self.row_groups > 1:
            yield Objection("waves", "only one row group takes 12 waves; use 4 or 8")
        elif self.is_specialised and self.stages < 3:
            yield Objection("waves", "for one row group, more than 4 need at least 3 stages; use 4")
        else:
            yield from super().objections()


class WideTiling(Gfx950Tiling):
    """For more than 16 rows over any cache but MXFP4. `mla/gfx950/wide/` has the terms."""

    @classmethod
    def propose(cls, spec: MlaSpec, target: Target, hints: MlaHints) -> Tiling | None:
        """The only tiling of its kind, if the shape suits it and the hints agree."""
        needed = ceil_div(spec.heads * spec.max_q_len, GROUP_ROWS)
        groups = hints.row_groups or (4 if needed > 2 else needed)
        suits = groups > 1 and spec.kv_dtype != "mxfp4"
        suits &= spec.q_dtype != "fp16" or spec.kv_dtype == "fp16"  # Three terms would not fit.
        suits &= spec.kv_lora_rank % 128 == 0 and spec.rope_dim % _PIECE_BYTES == 0
        suits &= spec.kv_lora_rank <= 512 and spec.width <= 576
        agrees = hints.waves in (None, 8) and hints.stages in (None, cls.MOST_STAGES)
        return cls(spec, target, groups, 8, cls.MOST_STAGES) if suits and agrees else None

    @property
    def waves_per_row(self) -> int:
        return 4

    @property
    def is_specialised(self) -> bool:
        return True

    @property
    def tile_tokens(self) -> int:
        return TILE_TOKENS * self.spec.width // self.spec.token_bytes

    @property
    def sweep_cost(self) -> int:
        """Tiles go by sooner in a gang, which memory does not hold up."""
        return 5 if self.gangs else 3

    @property
    def main_loop(self) -> str:
        return "wide/fp8.hpp" if self.spec.kv_dtype == "fp8_e4m3" else "wide/bf16.hpp"

    @property
    def extras(self) -> dict[str, int]:
        return super().extras | {"wide": True}

    @property
    def footprint(self) -> Footprint:
        spec, rows = self.spec, self.row_groups * GROUP_ROWS
        if spec.kv_dtype != "fp8_e4m3":
            handoff, query_bytes, query = 2 * self.tile_tokens + 20, 2 * spec.width, spec.width // 8
        else:
            terms = 2 if spec.q_dtype == "bf16" else 1
            handoff, query_bytes = 2 * self.tile_tokens + 40, terms * spec.width + 4
            query = terms * spec.width // 8
        # The members of `MainLoopStorage`. The queries pass through the last two stages.
        tile = self.tile_tokens * spec.token_bytes
        stages = 2 * tile + max(2 * tile, rows * query_bytes)
        lds_bytes = rows * handoff + self.stages * 512 + stages + self.attention_bytes
        return Footprint(lds_bytes, max(query, rows * spec.kv_lora_rank // 256) + 110)
