"""The tilings of sm_90: those of one launch, and those whose activations are prepared."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from ...arithmetic import ceil_div, round_up
from ...family import Objection
from ...planning import Footprint, hinted
from ...targets import SM_90_CLUSTERS, Target
from . import sm_90_cost
from .formats import MXFP4
from .sm_90_resources import HALF, TILE_BYTES, Sm90Resources
from .spec import GemmSpec, TilingHints
from .tiling import STEP, TILE, Range, Tiling, in_order_if_invariant

_PREPARED_M = 64  # From here on, a launch of their own may prepare the activations.
_SHORTENED_M = 256  # From here on a range is wide, and its tiling gets a shorter form.
# A consumer's registers by the number of waves, once the producers have given theirs.
_PREPARED_REGISTERS = {4: 255, 8: 232, 12: 160, 16: 112}
_PREPARED_HEIGHTS = (32, 64, 96, 128, 160, 176, 192, 224, 256)
_MOST_WEIGHT_STAGES = 12


class Sm90Tiling(Sm90Resources):
    SPLIT_COUNTS = tuple(SM_90_CLUSTERS)[1:]
    BYTES_IN_FLIGHT = 192 * 1024
    MOST_STAGES = 8
    STAGGERS = False
    PAIRS_STEPS = False

    @classmethod
    def candidates(
        cls, spec: GemmSpec, target: Target, span: Range, hints: TilingHints
    ) -> Iterator[Tiling]:
        """A launch that only quantises is always slower than one that prepares, so needs a hint."""
        hints = in_order_if_invariant(spec, hints)
        if not hints.prepared:
            fused = spec.quantizes if hints.fused is None else hints.fused
            for tiling in super().candidates(spec, target, span, replace(hints, fused=fused)):
                assert isinstance(tiling, Sm90Tiling)
                tiling.may_spill = bool(hints.rows or hints.cols or hints.waves)
                is_grouped = tiling.waves % (tiling.slices * target.group_waves) == 0
                if is_grouped or hints.slices or hints.waves:  # Hints must get their objection.
                    yield tiling
        # Up to 64 rows, only MXFP4's conversions are slow enough to be worth a second launch.
        pays = span.planned_m > _PREPARED_M or spec.a_format is MXFP4
        if (pays if hints.prepared is None else hints.prepared) and cls.allows_prepared(
            span, hints
        ):
            yield from PreparedTiling.candidates(spec, target, span, hints)

    @classmethod
    def allows_prepared(cls, span: Range, hints: TilingHints) -> bool:
        return not hints.fused and span.planned_m >= _PREPARED_M

    @staticmethod
    def heights(m: int) -> list[int]:
        """Even a few rows may be worth dividing, since each workgroup quantises its own."""
        return [rows for rows in (8, 16, 32, 64, 128) if min(m / 4, 32) <= rows <= max(m, 8)]

    @staticmethod
    def wave_counts(m: int, rows: int) -> tuple[int, ...]:
        return (4, 8, 12, 16)

    @property
    def treats_rows_alike(self) -> bool:
        """The split that owns eight rows starts their sum from its own partial."""
        return self.splits <= 2 or self.row_halves == 1

    def objections(self) -> Iterator[Objection]:
        key = self.range.name
        if self.splits not in SM_90_CLUSTERS:
            remedy = f"splits form a cluster, which has at most {max(SM_90_CLUSTERS)} workgroups"
            yield Objection(key, remedy)
        elif self.waves % (self.slices * self.target.group_waves):
            remedy = "a warpgroup multiplies together, so waves / slices must be a multiple of 4"
            yield Objection(key, remedy)
        elif self.multiplies_fp8 and self.rows > 128:
            yield Objection(key, "FP8 weights take at most 128 rows")
        else:
            yield from super().objections()

    @property
    def halves(self) -> bool:
        """The range of 256 starts at 65, where half of a band's workgroups would have no rows."""
        is_wide = self.range.planned_m == _SHORTENED_M == self.band * self.rows
        return is_wide and self.rows >= TILE and not self.prepared

    def cost(self) -> float:
        """The range of 256 also serves M = 128, by its shorter form, and both count."""
        m = self.range.planned_m
        whole = sm_90_cost.time(self, m, self.rows)
        if m != _SHORTENED_M:
            return whole
        rows = self.rows // 2 if self.halves else self.short_rows or self.rows
        return math.sqrt(whole * sm_90_cost.time(self, m // 2, rows))


class PreparedTiling(Sm90Tiling):
    """A launch before it prepares the activations. Without slices and splits, it is persistent."""

    prepared: ClassVar[bool] = True

    @classmethod
    def candidates(
        cls, spec: GemmSpec, target: Target, span: Range, hints: TilingHints
    ) -> Iterator[Tiling]:
        m = span.planned_m
        heights = [rows for rows in _PREPARED_HEIGHTS if min(m / 4, 64) <= rows <= m]
        for rows, waves in itertools.product(
            hinted(hints.rows, heights), hinted(hints.waves, (4, 8, 12, 16))
        ):
            down, is_low = ceil_div(m, rows), rows <= 64
            slicings = [s for s in (1, 2, 3, 4) if waves % (4 * s) == 0 and s * rows <= 256]
            for slices, tiles in itertools.product(
                hinted(hints.slices, slicings[: 4 if m <= 1024 else 1] or [1]),
                (1, 2) if not hints.cols else (1,),
            ):
                cols = hints.cols or TILE * tiles * max(waves // slices, 1)
                count = down * ceil_div(spec.n, cols)
                counts = [1, *(s for s in cls.SPLIT_COUNTS if count <= SM_90_CLUSTERS[s])]
                for splits, steps in itertools.product(
                    hinted(hints.splits, counts), hinted(hints.steps, (1, 2) if is_low else (1,))
                ):
                    stages, band = hints.stages or 0, hints.band or min(down, 8)
                    sizes = (rows, cols, waves, slices, steps, stages, splits, band)
                    yield cls(spec, target, span, *sizes, stagger=False, fused=False)

    @property
    def is_persistent(self) -> bool:
        return self.slices * self.splits == 1

    @property
    def producers(self) -> int:
        return self.target.group_waves

    @property
    def short_rows(self) -> int:
        is_wide = self.range.planned_m >= _SHORTENED_M
        return min(self.rows, round_up(self.rows // 2, TILE)) if is_wide else self.rows

    @property
    def staged(self) -> bool:
        """Whether the output leaves by way of LDS."""
        return self.is_persistent and self.spec.out_dtype != "fp32" and self.rows % TILE == 0

    @property
    def _other_bytes(self) -> int:
        """Beside the rings: their mbarriers, and what the output needs."""
        staging = round_up(4 * TILE * (self.cols + 2 * self.waves), TILE_BYTES)
        return TILE_BYTES + (staging if self.staged else self._split_k_bytes)

    @property
    def _ring_room(self) -> int:
        return self.target.lds_bytes - self._other_bytes

    @property
    def _most_stages(self) -> int:
        return max(self.k_tiles, 4) if self.is_persistent and self.rows >= 64 else self.k_tiles

    @property
    def weight_stages(self) -> int:
        """As many as fit beside the activations' stages."""
        fit = (self._ring_room - self.stages * self.row_stage_bytes) // self.weight_stage_bytes
        return min(max(fit, 2), self._most_stages, _MOST_WEIGHT_STAGES)

    def with_stages_that_fit(self) -> Tiling:
        """Activations come from L2, so four stages of them do until the weights have theirs."""
        weights = min(self._most_stages, _MOST_WEIGHT_STAGES) * self.weight_stage_bytes
        beside_all = (self._ring_room - weights) // self.row_stage_bytes
        beside_two = (self._ring_room - 2 * self.weight_stage_bytes) // self.row_stage_bytes
        stages = max(beside_all, min(beside_two, 4), 2)
        return replace(self, stages=min(stages, self._most_stages, self.MOST_STAGES))

    @property
    def footprint(self) -> Footprint:
        rings = self.stages * self.row_stage_bytes + self.weight_stages * self.weight_stage_bytes
        lds_bytes = round_up(max(rings, self.exchange_bytes), TILE_BYTES) + self._other_bytes
        return Footprint(lds_bytes, self._registers())

    def objections(self) -> Iterator[Objection]:
        if self.rows < HALF:
            yield Objection(self.range.name, f"a prepared tiling has at least {HALF} rows")
        elif round_up(self.spec.k, 2 * STEP) % self.k_tile:
            remedy = "slices x steps must divide the K steps, rounded up to an even number"
            yield Objection(self.range.name, remedy)
        else:
            yield from super().objections()

    @property
    def register_budget(self) -> int:
        return _PREPARED_REGISTERS[self.waves]


HopperTiling = Sm90Tiling  # Its released name.
