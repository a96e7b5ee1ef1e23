"""What sm_90's main loop takes of a multiprocessor."""

from abc import abstractmethod
from collections.abc import Iterator

from ...arithmetic import ceil_div, round_up
from ...family import Objection
from ...planning import Footprint
from ...targets import Target
from .spec import MlaHints, MlaSpec
from .tiling import GROUP_ROWS, TILE_TOKENS, Tiling


class Sm90Tiling(Tiling):
    MOST_STAGES = 2
    EXTRA_WAVES = 4

    @classmethod
    def candidates(cls, spec: MlaSpec, target: Target, hints: MlaHints) -> Iterator[Tiling]:
        wide = _WIDE_TILINGS.get(spec.kv_dtype)
        if wide and (tiling := wide.propose(spec, target, hints)):
            yield tiling
        yield from super().candidates(spec, target, hints)

    @property
    def waves_per_row(self) -> int:
        return self.waves

    @property
    def footprint(self) -> Footprint:
        spec, padded_columns = self.spec, TILE_TOKENS + 8
        scale_bytes = spec.width // 16 + 4 if spec.kv_dtype == "mxfp4" else 0
        stage = TILE_TOKENS * (spec.token_bytes + scale_bytes) + 16  # With its two mbarriers.
        # The bytes of one row in `QueryStorage`, `SliceScores` and `Handoff`.
        queries, scores, handoff = 2 * spec.width + 16, 16 * padded_columns, 2 * padded_columns + 12
        if self.row_groups == 1 and spec.width <= 768:  # kQueriesHeld
            row = max(queries, scores) + handoff
            query = round_up(spec.width, 128 if scale_bytes else 64) // 16
        else:
            row, query = queries + scores + handoff, 0
        lds_bytes = self.stages * stage + self.row_groups * GROUP_ROWS * row + self.attention_bytes

        # A lane's `query` and the `accumulators` of PV and QK are counted, and the 78 for all else
        # is fitted to nvcc 13. Eight consumers each leave 32 of their 256 to the producers.
        accumulators = self.row_groups * (spec.kv_lora_rank + 4 * TILE_TOKENS) // 2 // self.waves
        return Footprint(lds_bytes, query + accumulators + 78 + (32 if self.waves > 4 else 0))

    def objections(self) -> Iterator[Objection]:
        if self.waves > 8:
            yield Objection("waves", "sm_90 adds the producer waves itself; use 4 or 8")
        else:
            yield from super().objections()


class WideTiling(Tiling):
    """For more than 16 rows. Two warpgroups share PV, with half of 512 channels each."""

    @classmethod
    def propose(cls, spec: MlaSpec, target: Target, hints: MlaHints) -> Tiling | None:
        """The only tiling of its kind, if the shape suits it and the hints agree."""
        needed = ceil_div(spec.heads * spec.max_q_len, GROUP_ROWS)
        groups = hints.row_groups or (4 if needed > 2 else needed)
        suits = groups > 1 and spec.kv_lora_rank == 512 and spec.rope_dim in (0, 64)
        suits &= not spec.has_options
        agrees = hints.waves in (None, 8) and hints.stages in (None, cls.MOST_STAGES)
        # `MergeBuffer` holds a task only up to a partial from each multiprocessor.
        merges = (hints.workgroups or 0) <= target.compute_units
        return (
            cls(spec, target, groups, 8, cls.MOST_STAGES) if suits and agrees and merges else None
        )

    @property
    def waves_per_row(self) -> int:
        return 2

    @property
    def gangs(self) -> bool:
        return True

    @property
    def is_specialised(self) -> bool:
        return False

    @property
    def footprint(self) -> Footprint:
        # The kernels set each warpgroup's registers themselves, to at most 224.
        queries, tile = 64 * 2 * self.spec.width, TILE_TOKENS * self.spec.token_bytes
        lds_bytes = queries + self.stages * tile + self.handoff_bytes + self.attention_bytes
        return Footprint(round_up(lds_bytes + 16 * (2 * self.stages + 1), 1024), 224)

    @property
    @abstractmethod
    def handoff_bytes(self) -> int:
        """The probabilities, and `Exchange` without its mbarriers."""


class WideBf16Tiling(WideTiling):
    WIDE, MOST_STAGES, EXTRA_WAVES = "bf16", 2, 4

    @property
    def handoff_bytes(self) -> int:
        return 64 * (2 * TILE_TOKENS + 24)


class WideFp8Tiling(WideTiling):
    WIDE, MOST_STAGES, EXTRA_WAVES = "fp8", 3, 8

    @property
    def handoff_bytes(self) -> int:
        return 2 * 64 * 2 * TILE_TOKENS + 9 * 4 * self.row_groups * GROUP_ROWS


_WIDE_TILINGS: dict[str, type[WideTiling]] = {"bf16": WideBf16Tiling, "fp8_e4m3": WideFp8Tiling}
