"""What a tiling takes on sm_90. `_device/matmul/sm_90` has the terms."""

from dataclasses import dataclass, field

from ...arithmetic import ceil_div, round_up
from ...planning import Footprint
from .formats import MXFP4
from .tiling import STEP, TILE, Tiling

HALF = TILE // 2
TILE_BYTES = 1024  # Of the swizzled tiles that the tensor cores read, and their alignment.
_WORKING_REGISTERS = 20
_SPILT_REGISTERS = 8  # Hints may ask for a tiling that spills so many.


@dataclass(unsafe_hash=True)
class Sm90Resources(Tiling):
    may_spill: bool = field(default=False, compare=False)

    @property
    def row_halves(self) -> int:
        return ceil_div(self.rows, HALF)

    @property
    def patches(self) -> int:
        """Of one K tile: eight rows of one K step each."""
        return self.row_halves * self.k_tile // STEP

    @property
    def multiplies_fp8(self) -> bool:
        return self.spec.b_format.bits == 8

    @property
    def producers(self) -> int:
        """One for each SIMD, or two if there is the work. Those are worth a few spilt registers."""
        fit = self._registers() - 8 <= self.target.register_budget(self.waves + 8)
        return 8 if self.patches >= 8 and fit else 4

    @property
    def register_budget(self) -> int:
        return min(self.target.most_registers, self.target.register_budget(self.waves + 4))

    @property
    def row_stage_bytes(self) -> int:
        sides = 1 if self.multiplies_fp8 and not self.fused else 2
        scales = 4 * HALF * self.patches * self.multiplies_fp8
        return self.patches * sides * TILE_BYTES + round_up(scales, TILE_BYTES)

    @property
    def weight_stage_bytes(self) -> int:
        """Of all waves."""
        form, tiles = self.spec.b_format, max(self.col_tiles, 1)  # With none, it is refused.
        scales = 256 * tiles * ceil_div(self.steps, 2) if form is MXFP4 else 128
        codes = tiles * self.steps * TILE * STEP * form.bits // 8
        return self.waves * (codes + scales * bool(form.scale_elems))

    @property
    def exchange_bytes(self) -> int:
        return 4 * self.slices * self.row_halves * HALF * self.cols if self.slices > 1 else 0

    @property
    def received_bytes(self) -> int:
        """The other splits' partials of this one's share of the output tile."""
        shares = ceil_div(self.row_halves * self.cols // TILE, self.splits)
        return 4 * HALF * TILE * shares * (self.splits - 1)

    @property
    def _split_k_bytes(self) -> int:
        return round_up(self.received_bytes + 8, TILE_BYTES) if self.splits > 1 else 0

    @property
    def footprint(self) -> Footprint:
        stage = self.row_stage_bytes + self.weight_stage_bytes
        ring = min(max(self.stages, 2), self.k_tiles) * stage
        stages = round_up(max(ring, self.exchange_bytes), TILE_BYTES) + TILE_BYTES  # And mbarriers
        registers = self._registers() - _SPILT_REGISTERS * self.may_spill
        return Footprint(stages + self._split_k_bytes, registers)

    def _registers(self) -> int:
        """A count of a consumer's arrays. Only _WORKING_REGISTERS is fitted, to nvcc 13."""
        form, sums = self.spec.b_format, 4 * self.row_halves
        # For each column tile, the codes and scale of each K step, and two addresses.
        weights = self.col_tiles * ((2 * form.bits + 1) * self.steps + 2)
        # Two widened wgmma groups, or the sums of one K step.
        passing = 32 if form is MXFP4 else sums * self.multiplies_fp8
        return round_up(self.col_tiles * sums + weights + passing + _WORKING_REGISTERS, 8)
