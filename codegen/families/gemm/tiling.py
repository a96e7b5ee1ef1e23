"""One way to run a GEMM, and what it takes. `_device/matmul/tiling.hpp` has the terms."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from ...arithmetic import ceil_div
from ...family import Objection
from ...planning import Footprint, fits, hinted
from ...targets import Target
from . import table
from .spec import GemmSpec, TilingHints

TILE = 16
STEP = 128
_ONE_LAUNCH_M = 64  # Up to here activations are always quantised inside the GEMM.
_MOST_BAND = 8
L2_BYTES = 4 * 2**20  # Staggered workgroups need all that their XCD reads to stay there.
_MOST_VECTOR_REGISTERS = 256
# Tilings like this add up K from its start to its end, so all of them give the same bits.
_IN_ORDER: dict[str, Any] = {"slices": 1, "splits": 1, "stagger": False}


class Range(NamedTuple):
    """The values of M that share a tiling."""

    name: str
    most_m: int | None

    @property
    def planned_m(self) -> int:
        return self.most_m or 4096


RANGES = [Range(name, most_m) for name, most_m in table.Plan.ranges().items()]


def range_of(m: int) -> Range:
    return next(each for each in RANGES if each.most_m is None or m <= each.most_m)


@dataclass(unsafe_hash=True)
class Tiling(ABC):
    """It is never changed, but freezing would double the time to plan, which makes thousands."""

    SPLIT_COUNTS: ClassVar[tuple[int, ...]]
    BYTES_IN_FLIGHT: ClassVar[int]  # What the stages should hold together.
    MOST_STAGES: ClassVar[int]
    STAGGERS: ClassVar[bool]
    PAIRS_STEPS: ClassVar[bool] = True  # Whether a K tile must hold whole tiles of MX scales.
    prepared: ClassVar[bool] = False
    RANKED_WITH_STAGES: ClassVar[int] = 0  # So many are ranked again, if stages change the cost.

    spec: GemmSpec
    target: Target
    range: Range
    rows: int
    cols: int
    waves: int
    slices: int
    steps: int
    stages: int
    splits: int
    band: int
    stagger: bool
    fused: bool
    least_row_tiles: int = 0  # Unless 0, it is elastic, and a launch chooses up to `rows` rows.
    ragged: bool = (
        False  # Whether it skips quantising the rows past M, at a small cost to the rest.
    )

    k_tile: int = field(init=False, repr=False)
    k_tiles: int = field(init=False, repr=False)  # Of one split.
    row_tiles: int = field(init=False, repr=False)
    col_tiles: int = field(init=False, repr=False)  # Of one wave.

    def __post_init__(self) -> None:
        self.k_tile = self.slices * self.steps * STEP
        self.k_tiles = ceil_div(self.spec.k, self.k_tile * self.splits)
        self.row_tiles = ceil_div(self.rows, TILE)
        self.col_tiles = self.cols * self.slices // (self.waves * TILE)

    @classmethod
    def candidates(
        cls, spec: GemmSpec, target: Target, span: Range, hints: TilingHints
    ) -> Iterator["Tiling"]:
        """Those worth a look that agree with the hints, modest ones first. Some do not fit."""
        m = span.planned_m
        hints, fusings = in_order_if_invariant(spec, hints), fusings_for(spec, m)
        stages = hints.stages or cls.MOST_STAGES
        for rows, fused in itertools.product(
            hinted(hints.rows, cls.heights(m)), hinted(hints.fused, fusings)
        ):
            down = ceil_div(m, rows)
            band = hints.band or min(down, _MOST_BAND)
            bits = m * (16 if fused else spec.a_format.bits)
            fits_l2 = spec.k * (bits + spec.n * spec.b_format.bits / target.xcds) <= 8 * L2_BYTES
            may_stagger = cls.STAGGERS and band > 1 and fits_l2
            tiles_per_unit = down * spec.n / TILE / target.compute_units
            for waves, slices, cols in _wave_grids(hints, cls.wave_counts(m, rows), tiles_per_unit):
                least = fewest_steps(spec, slices) if cls.PAIRS_STEPS else 1
                room = target.compute_units // (down * ceil_div(spec.n, cols))
                (stagger,) = hinted(hints.stagger, [may_stagger and room > 0])
                for splits in hinted(
                    hints.splits, [1, *(s for s in cls.SPLIT_COUNTS if s <= room)]
                ):
                    for steps in hinted(hints.steps, _depths(spec.k / splits, least, slices, rows)):
                        sizes = (rows, cols, waves, slices, steps, stages, splits, band, stagger)
                        yield cls(spec, target, span, *sizes, fused)

    @staticmethod
    @abstractmethod
    def heights(m: int) -> list[int]:
        """The values of `rows` worth a look."""

    @staticmethod
    @abstractmethod
    def wave_counts(m: int, rows: int) -> tuple[int, ...]:
        """Likewise of `waves`."""

    @property
    @abstractmethod
    def footprint(self) -> Footprint: ...

    @abstractmethod
    def cost(self) -> float:
        """A rough time for the range's planned M, good for ranking and for nothing else."""

    @property
    @abstractmethod
    def treats_rows_alike(self) -> bool:
        """Whether K is added up in the same order for a row, wherever it lies in the batch."""

    @classmethod
    def allows_elastic(cls, span: Range) -> bool:
        return False

    @classmethod
    def allows_prepared(cls, span: Range, hints: TilingHints) -> bool:
        return False

    @property
    def may_be_elastic(self) -> bool:
        return self.allows_elastic(self.range)

    @property
    def elastic(self) -> bool:
        return self.least_row_tiles > 0

    @property
    def lds_bytes(self) -> int:
        return self.footprint.lds_bytes

    @property
    def threads(self) -> int:
        return (self.waves + self.producers) * self.target.wave_lanes

    @property
    def producers(self) -> int:
        """Further waves, which only prepare activations."""
        return 0

    @property
    def register_budget(self) -> int:
        return min(_MOST_VECTOR_REGISTERS, self.target.register_budget(self.waves + self.producers))

    @property
    def is_persistent(self) -> bool:
        return False

    @property
    def short_rows(self) -> int:
        """If it is prepared, the fewer rows that a launch may give each workgroup."""
        return 0

    @property
    def fewest_stages(self) -> int:
        """With many row tiles the MMAs take so long that loads must overlap them."""
        return 2 if self.row_tiles > 2 else 1

    @property
    def a_bytes(self) -> float:
        """For each element of `a` that it loads."""
        return 2 if self.fused else self.spec.a_format.bytes

    @property
    def k_tile_bytes(self) -> float:
        """What a workgroup loads of both operands."""
        return self.k_tile * (self.rows * self.a_bytes + self.cols * self.spec.b_format.bytes)

    @property
    def wanted_stages(self) -> int:
        return max(self.fewest_stages, math.ceil(self.BYTES_IN_FLIGHT / self.k_tile_bytes))

    def with_stages_that_fit(self) -> "Tiling":
        tiling = replace(self, stages=min(self.wanted_stages, self.k_tiles, self.stages))
        while tiling.stages > 2 and not fits(tiling):
            tiling = replace(tiling, stages=tiling.stages - 1)
        return tiling

    def objections(self) -> Iterator[Objection]:
        key, k = self.range.name, self.spec.k
        if self.fused and not self.spec.quantizes:
            yield Objection(key, "`a` is not quantised here, so cannot be fused; remove that hint")
        elif self.spec.batch_invariant and not _IN_ORDER.items() <= vars(self).items():
            yield Objection(key, "batch_invariant needs slices = 1, splits = 1 and no stagger")
        elif self.waves % self.slices or self.cols * self.slices % (self.waves * TILE):
            yield Objection(
                key, "slices must divide waves, and waves / slices must divide cols / 16"
            )
        elif self.k_tile % (2 * STEP) and self.spec.a_format.is_mx and self.PAIRS_STEPS:
            yield Objection(key, "slices x steps must be even")
        elif (self.splits - 1) * self.k_tiles * self.k_tile >= k:
            yield Objection(
                key, f"k = {k} leaves the last of {self.splits} splits empty; use fewer"
            )
        else:
            yield from self.footprint.objections(
                self.target,
                self.register_budget,
                lds=Objection(key, "use fewer rows, slices or steps"),
                registers=Objection(key, "use fewer rows, cols, steps or stages"),
            )


def in_order_if_invariant(spec: GemmSpec, hints: TilingHints) -> TilingHints:
    unset = {key: value for key, value in _IN_ORDER.items() if vars(hints)[key] is None}
    return replace(hints, **unset) if spec.batch_invariant else hints


def fusings_for(spec: GemmSpec, m: int) -> list[bool]:
    if not spec.quantizes:
        return [False]
    return [True] if m <= _ONE_LAUNCH_M else [False, True]


def fewest_steps(spec: GemmSpec, slices: int) -> int:
    """A K tile holds whole tiles of MX scales, which cover two steps."""
    return 2 if slices % 2 and spec.a_format.is_mx else 1


def _depths(k: float, least: int, slices: int, rows: int) -> list[int]:
    """The values of `steps` worth a look, for a split of `k` elements."""
    deeper = (2 * least, 4 * least) if rows <= TILE else (2 * least,)
    return [least, *(steps for steps in deeper if slices * steps * STEP < 1.5 * k)]


def _wave_grids(
    hints: TilingHints, usual: Sequence[int], tiles_per_unit: float
) -> Iterator[tuple[int, int, int]]:
    """Waves, slices and columns. Where there is work for several rounds, only the wider ones."""
    counts = [w for w in usual if w % (hints.slices or 1) == 0] or [hints.slices or 1]
    for waves in hinted(hints.waves, counts):
        for slices in hinted(hints.slices, [s for s in range(1, waves + 1) if waves % s == 0]):
            across = max(1, waves // slices)
            tiles = [t for t in (1, 2, 3, 4) if t * across >= min(tiles_per_unit / 2, 6)]
            if not tiles and (slices == 1 or hints.slices):
                tiles = [4]
            for cols in hinted(hints.cols, [t * across * TILE for t in tiles]):
                yield waves, slices, cols
