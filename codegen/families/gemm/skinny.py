"""gfx950's tiling for few rows times few 16-bit columns. `gemm/gfx950/skinny.hpp` explains it."""

from collections.abc import Iterator

from ...arithmetic import ceil_div
from ...family import Objection
from ...planning import Footprint, fits
from .gfx950 import Gfx950Tiling
from .tiling import Tiling

_ROWS = 4
_LOAD_ELEMS = 512
_MOST_K = 24 * _LOAD_ELEMS  # A row and a column then fill a wave's registers.

# In microseconds and bytes, fitted to the timing model.
_FIXED, _HBM_RATE, _UNIT_RATE = 3.15, 6.4e6, 60e3


class SkinnyTiling(Gfx950Tiling):
    @property
    def footprint(self) -> Footprint:
        return Footprint(0, 8 * ceil_div(self.spec.k, _LOAD_ELEMS) + 16)

    def objections(self) -> Iterator[Objection]:
        spec = self.spec
        if spec.b_format.scale_elems or spec.layout != "plain" or spec.k > _MOST_K:
            yield Objection(self.range.name, f"it needs plain 16-bit weights, and k <= {_MOST_K}")

    def cost_at(self, m: int) -> float:
        n, row_bytes = self.spec.n, 2 * self.spec.k
        rounds = ceil_div(ceil_div(m, self.rows) * n, self.target.compute_units)
        own_bytes = rounds * min(m, self.rows) * max(row_bytes, 4096)
        return _FIXED + n * row_bytes / _HBM_RATE + own_bytes / _UNIT_RATE


def or_skinny(tiling: Tiling) -> Tiling:
    """The cheaper of the two."""
    if not isinstance(tiling, Gfx950Tiling) or tiling.spec.batch_invariant:
        return tiling
    sizes = (_ROWS, 1, _ROWS, 1, 1, 1, 1, 1)  # A column, and a wave for each row.
    skinny = SkinnyTiling(tiling.spec, tiling.target, tiling.range, *sizes, False, False)
    return skinny if fits(skinny) and skinny.cost() < tiling.cost() else tiling
