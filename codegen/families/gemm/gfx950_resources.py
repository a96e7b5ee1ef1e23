"""What a tiling takes on gfx950, where operands stay in their formats up to the MFMA."""

import math

from ...arithmetic import ceil_div, round_up
from ...planning import Footprint
from . import table
from .formats import FP8, MXFP4, Format
from .tiling import STEP, TILE, Tiling

_WORKING_REGISTERS = 40
_MOST_PARTIALS = 216  # In registers. Beyond it split-K adds them up in batches, as kBatch has it.


class Gfx950Resources(Tiling):
    @property
    def row_stages(self) -> int:
        """The K tiles of activations in flight, as kRowStages."""
        if self.k_tiles > 2 and (self.stages == 2 or self.elastic):
            return 1
        return min(self.stages, self.k_tiles)

    @property
    def passes(self) -> int:
        """A thread's 16-byte loads of activations, for one K tile."""
        bits = 16 if self.fused else self.spec.a_format.bits
        loads = ceil_div(self.rows * self.k_tile * bits // 128, self.threads)
        return round_up(loads, 2) if self.fused and loads > 1 else loads

    @property
    def exchange_bytes(self) -> int:
        return 4 * self.slices * self.row_tiles * TILE * self.cols if self.slices > 1 else 0

    @property
    def footprint(self) -> Footprint:
        a = self.spec.a_format
        if a.is_mx:
            scales = ceil_div(self.rows, 32) * self.k_tile // 256 * (256 + 4)
        else:
            scales = 4 * self.rows * (self.k_tile // STEP | 1) * bool(a.scale_elems)
        stage = self.rows * (self.k_tile * a.bits // 8 + 32) + round_up(scales, 16)
        return Footprint(min(self.k_tiles, 2) * stage + self.exchange_bytes, self._registers())

    def _registers(self) -> int:
        """A count of the arrays that are live in the main loop, or else in split-K's reduction.

        Only _WORKING_REGISTERS is fitted: it is the allowance for clang 22's addresses and
        temporaries under which the shipped kernels do not spill.
        """
        a, b = self.spec.a_format, self.spec.b_format
        accumulators = 4 * self.row_tiles * self.col_tiles
        quads = self.spec.layout == "shuffled" and self.spec.k % 256 == 0 and self.steps % 2 == 0
        weights = self.col_tiles * self.steps * _fragment(b, quads and self.col_tiles % 2 == 0)
        per_pass = 4 if self.fused else _fragment(a, quads and self.rows % 32 == 0) / a.chunks
        stages = min(self.stages, self.k_tiles)
        row_tile = self.steps * _fragment(a, quads and self.row_tiles % 2 == 0)
        if self.elastic:
            # Two row tiles are read ahead, or one of many steps, and one may be held back.
            is_deep = self.steps * a.chunks > 2
            is_large = not a.is_mx and accumulators > 96
            read = min(self.row_tiles, 3 - (is_deep or is_large) + (self.least_row_tiles > 1))
            rows = self._elastic_row_registers() - 8 + (is_deep and a.is_mx) * (8 + self.row_tiles)
            rows += 12 * (a is not MXFP4 and self.row_tiles <= 8 and not is_deep)  # As kPeels.
        else:
            read = min(self.row_tiles, 3)
            addresses = 3 if self.fused or per_pass == _fragment(MXFP4, False) else 1
            rows = self.passes * (self.row_stages * per_pass + addresses)
        looping = accumulators + stages * weights + self.col_tiles + read * row_tile + rows
        looping += self._product_registers()
        totals = 4 * ceil_div(self.row_tiles * self.col_tiles, self.slices)
        partials = totals * (self.splits + 1)
        if partials > _MOST_PARTIALS:
            partials = totals + 4 * max(16, self.splits)
        return max(math.ceil(looping), partials if self.splits > 1 else 0) + _WORKING_REGISTERS

    def _product_registers(self) -> int:
        """For products that wait for their fp32 scales, or for MXFP4 weights once widened."""
        if self.spec.a_format is FP8:
            return 4 * self.col_tiles * min(self.steps, 2)
        widens = self.spec.a_format.bits == 16 and self.spec.b_format is MXFP4
        return 16 * self.col_tiles * self.steps * widens

    def _elastic_row_registers(self) -> float:
        """For one K tile of activations on its way to LDS, with its addresses."""
        if self.fused:
            return 6 * self.passes
        a, steps = self.spec.a_format, ceil_div(self.rows * self.k_tile // STEP, self.threads)
        if not a.is_mx:
            is_uneven = self.threads % (self.k_tile * a.bits // 128) > 0  # An LDS address each.
            return (5 + is_uneven) * self.passes + 2 * steps * bool(a.scale_elems)
        if self.spec.layout == "shuffled" and self.spec.k % 256 == 0 and self.rows % 32 == 0:
            return 5 * (self.passes + steps)
        return (5 + 3 / a.chunks) * self.passes

    @property
    def width(self) -> int:
        """The workgroups that share some rows."""
        return ceil_div(self.spec.n, self.cols) * self.splits

    @property
    def full_round(self) -> int:
        """The most rows that one round of the chip takes, or else one row of workgroups."""
        return max(self.target.compute_units // self.width, 1) * self.rows

    def partition(self, m: int) -> tuple[int, int]:
        """The workgroups down, and the rows of each."""
        if self.elastic:
            return table.Tiling.partition(m, self.rows, self.width, self.target.compute_units)
        return ceil_div(m, self.rows), min(m, self.rows)


def _fragment(operand: Format, quads: bool) -> float:
    """The registers for a lane's part of a K step. With `quads`, four MX scales share one."""
    return 4 * operand.chunks + (0.25 if quads and operand.is_mx else bool(operand.scale_elems))
