"""What a tiling takes on sm_90, where both operands are widened to bf16."""

from collections.abc import Iterator

from ...arithmetic import ceil_div, round_up
from ...family import Objection
from ...planning import Footprint
from ...targets import SM_90_CLUSTERS
from .tiling import MXFP4_BYTES, STEP, TILE, Tiling

_HALF = TILE // 2
_WORKING_REGISTERS = 12
_ALIGNMENT = 1024  # Of the tiles that the tensor cores read.

# Round figures for ranking tilings, in microseconds and bytes.
_LAUNCH, _TRIP = 1.5, 0.6
_CYCLE = 1 / 1980
_CHIP_HBM_RATE, _UNIT_RATE, _CLUSTER_RATE = 2.8e6, 70e3, 40e3
# Cycles of one SIMD: to widen 16 x 16 weights, to multiply them by 8 rows, and for a patch.
_WIDEN_CYCLES, _MMA_CYCLES, _PATCH_CYCLES, _QUANTIZE_CYCLES = 16, 4, 280, 100


class Sm90Tiling(Tiling):
    SPLIT_COUNTS = tuple(SM_90_CLUSTERS)[1:]
    BYTES_IN_FLIGHT = 192 * 1024
    MOST_STAGES = 8
    STAGGERS = False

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

    @property
    def row_halves(self) -> int:
        return ceil_div(self.rows, _HALF)

    @property
    def patches(self) -> int:
        """Of one K tile: eight rows of one K step each."""
        return self.row_halves * self.k_tile // STEP

    @property
    def producers(self) -> int:
        """One for each SIMD, or two if there are the work and the registers for them."""
        fit = self._registers() <= self.target.register_budget(self.waves + 8)
        return 8 if self.patches >= 8 and fit else 4

    @property
    def exchange_bytes(self) -> int:
        return 4 * self.slices * self.row_halves * _HALF * self.cols if self.slices > 1 else 0

    @property
    def received_bytes(self) -> int:
        """The other splits' partials of this one's share of the output tile."""
        shares = ceil_div(self.row_halves * self.cols // TILE, self.splits)
        return 4 * _HALF * TILE * shares * (self.splits - 1)

    @property
    def footprint(self) -> Footprint:
        weights = self.col_tiles * (self.steps * 4 * 288 + ceil_div(self.steps, 2) * 256)
        stage = 2 * _HALF * STEP * self.patches + self.waves * weights
        ring = min(max(self.stages, 2), self.k_tiles) * stage
        stages = round_up(max(ring, self.exchange_bytes), _ALIGNMENT) + _ALIGNMENT  # And mbarriers
        received = round_up(self.received_bytes + 8, _ALIGNMENT) if self.splits > 1 else 0
        return Footprint(stages + received, self._registers())

    def _registers(self) -> int:
        """A count of a consumer's arrays. Only _WORKING_REGISTERS is fitted, to nvcc 13."""
        accumulators = 4 * self.row_halves * self.col_tiles
        # Two blocks and their scales for each K step, two addresses, and two widened wgmma groups.
        weights = self.col_tiles * (9 * self.steps + 2) + 32
        return round_up(accumulators + weights + _WORKING_REGISTERS, 8)

    def objections(self) -> Iterator[Objection]:
        if self.spec.product != "mxfp4":
            yield Objection("", "sm_90 multiplies only MXFP4 by MXFP4")
        elif self.splits not in SM_90_CLUSTERS:
            remedy = f"splits form a cluster, which has at most {max(SM_90_CLUSTERS)} workgroups"
            yield Objection(self.range.name, remedy)
        elif self.waves % (self.slices * self.target.group_waves):
            remedy = "a warpgroup multiplies together, so waves / slices must be a multiple of 4"
            yield Objection(self.range.name, remedy)
        else:
            yield from super().objections()

    def cost(self) -> float:
        spec, m, simds = self.spec, self.range.planned_m, self.target.simds
        parts = ceil_div(m, self.rows) * ceil_div(spec.n, self.cols)
        rounds = ceil_div(parts, SM_90_CLUSTERS.get(self.splits, 1))
        memory = max(
            self.k_tile_bytes * self.k_tiles / _UNIT_RATE,
            spec.n * spec.k * MXFP4_BYTES / _CHIP_HBM_RATE / rounds,
        )

        # On an H100, widening, MMAs and the producers' work add up rather than overlap. The factors
        # after them stand for latency, which few waves cannot hide.
        tiles = self.cols * self.k_tile / TILE**2 / simds
        multiplying = tiles * (_WIDEN_CYCLES + self.row_halves * _MMA_CYCLES)
        producing = ceil_div(self.patches, simds) * (_PATCH_CYCLES + self.fused * _QUANTIZE_CYCLES)
        busy = multiplying * (1 + 1 / self.waves) + producing * (1 + 1.5 / self.producers)
        compute = self.k_tiles * busy * _CYCLE
        loop = max(memory, compute) + min(memory, compute) / self.k_tiles

        ending = (self.exchange_bytes / 2 + 2 * self.rows * self.cols / self.splits) / _UNIT_RATE
        merging = (self.splits > 1) * _TRIP + self.received_bytes / _CLUSTER_RATE
        total = rounds * (2 * _TRIP + loop + ending + merging)
        if spec.quantizes and not self.fused:
            total += _LAUNCH + _TRIP + m * spec.k * (2 + MXFP4_BYTES) / _CHIP_HBM_RATE
        return total


HopperTiling = Sm90Tiling  # Its released name.
