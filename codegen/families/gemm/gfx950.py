"""The tilings that gfx950 tries, and their order of K."""

from .formats import MXFP4
from .gfx950_cost import microseconds
from .gfx950_resources import Gfx950Resources
from .tiling import L2_BYTES, TILE, Range

READ_ONCE_M = 32  # Up to here one workgroup takes all rows, so that weights are requested once.
_SHORT_M = 64  # Up to here a launch is short enough for the waves' start and issue to count.
_XCD_SIDE = 6  # An XCD's 32 workgroups read about as much as so many that share nothing.


class Gfx950Tiling(Gfx950Resources):
    SPLIT_COUNTS = (2, 4, 7, 8, 14)
    BYTES_IN_FLIGHT = 48 * 1024  # Beyond about this, waves stall on issuing loads.
    MOST_STAGES = 4
    STAGGERS = True
    RANKED_WITH_STAGES = 24

    @staticmethod
    def heights(m: int) -> list[int]:
        tall = [rows for rows in (16, 32, 64, 128, 256) if m <= 32 * rows <= 32 * m]
        return [m] if m <= READ_ONCE_M else tall

    @staticmethod
    def wave_counts(m: int, rows: int) -> tuple[int, ...]:
        """Few waves start sooner, which matters only to a short launch."""
        return (4, 2, 3, 6, 7, 8) if m <= _SHORT_M or rows <= TILE else (4, 6, 7, 8)

    @classmethod
    def allows_elastic(cls, span: Range) -> bool:
        return span.planned_m > READ_ONCE_M

    @property
    def wanted_stages(self) -> int:
        """Unquantised activations are most of the bytes, and two stages hold only one of them."""
        wanted = max(super().wanted_stages, min(self.row_tiles, 2))
        if self.spec.a_format is not MXFP4:
            wanted = max(wanted, 2)  # Its K tiles take too long to multiply with no load in flight.
        return 3 if wanted == 2 and self.fused and self.rows >= TILE else wanted

    @property
    def treats_rows_alike(self) -> bool:
        """Staggered, each workgroup of a band starts at a K tile of its own.

        An elastic tiling's launch can turn that off.
        """
        return self.elastic or not self.stagger or self.band == 1 or self.k_tiles == 1

    @property
    def stagger_window(self) -> int:
        """The K tiles within which it staggers: one for each of a band, if L2 holds so many."""
        if not (self.stagger and self.elastic):
            return int(self.stagger)
        xcd_bytes = self.k_tile_bytes * min(self.band, _XCD_SIDE)
        if self.spec.a_format is not MXFP4 and self.k_tiles * xcd_bytes <= L2_BYTES * 0.6:
            return self.k_tiles
        window = max(min(self.band, int(L2_BYTES * 0.6 // xcd_bytes)), 2)
        return self.k_tiles if self.k_tiles < 2 * window else window

    def cost(self) -> float:
        return self.cost_at(self.range.planned_m)

    def cost_at(self, m: int) -> float:
        return microseconds(self, m)
