"""One way to run a GEMM, and what it takes. `templates/gemm/tiling.hpp.j2` has the terms."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ...arithmetic import ceil_div, round_up
from ...targets import Target
from .spec import GemmSpec

TILE = 16
STEP = 128
_READ_ONCE_M = 32  # Up to here one workgroup takes all rows, so that weights are requested once.
_SHORT_M = 64  # Up to here a launch is short enough for the waves' start and issue to count.
_MOST_VECTOR_REGISTERS = 256
_WORKING_REGISTERS = 40
MXFP4_BYTES = 17 / 32

# Round figures for ranking tilings, in microseconds and bytes.
_LAUNCH, _TRIP, _MERGE = 2.4, 0.45, 1.15
_CYCLE = 1 / 2400
_CHIP_HBM_RATE, _UNIT_HBM_RATE, _UNIT_L2_RATE = 6.4e6, 60e3, 110e3
_MFMA_CYCLES, _QUANTIZE_CYCLES, _LDS_READ_CYCLES, _BARRIER_CYCLES = 16, 72, 6, 400
_LOAD_CYCLES, _START_CYCLES = 20, 0.6  # To issue a load, and for each wave of the first round.
_LDS_BYTES_PER_CYCLE = 128  # For a write and the read that follows.


class Range(NamedTuple):
    """The values of M that share a tiling."""

    name: str
    most_m: int | None

    @property
    def planned_m(self) -> int:
        return self.most_m or 4096


RANGES = [*(Range(f"m{m}", m) for m in (4, 16, 32, 64, 256, 1024)), Range("large", None)]


def range_of(m: int) -> Range:
    return next(each for each in RANGES if each.most_m is None or m <= each.most_m)


@dataclass(unsafe_hash=True)
class Tiling:
    """Its resources and cost are those on gfx950.

    It is never changed, but freezing would double the time to plan, which makes many thousands.
    """

    SPLIT_COUNTS: ClassVar[tuple[int, ...]] = (2, 4, 7, 8, 14)
    # Beyond about this, waves stall on issuing loads and compute nothing.
    BYTES_IN_FLIGHT: ClassVar[int] = 48 * 1024
    MOST_STAGES: ClassVar[int] = 4
    STAGGERS: ClassVar[bool] = True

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

    chunk: int = field(init=False, repr=False)
    chunks: int = field(init=False, repr=False)  # Of one split.
    row_tiles: int = field(init=False, repr=False)
    col_tiles: int = field(init=False, repr=False)  # Of one wave.

    def __post_init__(self) -> None:
        self.chunk = self.slices * self.steps * STEP
        self.chunks = ceil_div(self.spec.k, self.chunk * self.splits)
        self.row_tiles = ceil_div(self.rows, TILE)
        self.col_tiles = self.cols * self.slices // (self.waves * TILE)

    @staticmethod
    def heights(m: int) -> list[int]:
        """The values of `rows` worth a look."""
        tall = [rows for rows in (16, 32, 64, 128, 256) if m <= 32 * rows <= 32 * m]
        return [m] if m <= _READ_ONCE_M else tall

    @staticmethod
    def wave_counts(m: int, rows: int) -> tuple[int, ...]:
        """Few waves start sooner, which matters only to a short launch."""
        return (4, 2, 3, 6, 7, 8) if m <= _SHORT_M or rows <= TILE else (4, 6, 7, 8)

    @property
    def threads(self) -> int:
        return (self.waves + self.feeders) * self.target.wave_lanes

    @property
    def feeders(self) -> int:
        """Further waves, which only prepare activations."""
        return 0

    @property
    def cluster(self) -> int:
        """Workgroups that are launched to share their LDS."""
        return 1

    @property
    def fewest_stages(self) -> int:
        """A long multiplication needs loads beneath it."""
        return 2 if self.row_tiles > 2 else 1

    @property
    def turns(self) -> int:
        """A thread's 16-byte loads of activations, for one chunk."""
        loads = ceil_div(self.rows * self.chunk // (8 if self.fused else 32), self.threads)
        return round_up(loads, 2) if self.fused and loads > 1 else loads

    @property
    def chunk_bytes(self) -> float:
        """What a workgroup loads of both operands."""
        return self.chunk * (
            self.rows * (2 if self.fused else MXFP4_BYTES) + self.cols * MXFP4_BYTES
        )

    @property
    def exchange_bytes(self) -> int:
        return 4 * self.slices * self.row_tiles * TILE * self.cols if self.slices > 1 else 0

    @property
    def lds_bytes(self) -> int:
        stage = self.rows * (self.chunk // 2 + 32) + ceil_div(self.rows, 32) * self.chunk // 64 * 65
        return min(self.chunks, 2) * stage + self.exchange_bytes + 64

    @property
    def registers(self) -> int:
        """An estimate of what each lane needs."""
        sums = 4 * self.row_tiles * self.col_tiles
        quads = self.spec.layout == "shuffled" and self.spec.k % 256 == 0 and self.steps % 2 == 0
        weights = self.col_tiles * self.steps * _fragment(quads and self.col_tiles % 2 == 0)
        per_turn = 4 if self.fused else _fragment(quads and self.rows % 32 == 0)
        slots = min(self.stages, self.chunks)
        row_slots = 1 if slots == 2 and self.chunks > 2 else slots
        fetched = slots * weights + row_slots * self.turns * per_turn
        in_use = min(self.row_tiles, 3) * self.steps * _fragment(quads and self.row_tiles % 2 == 0)
        addresses = self.col_tiles + self.turns * (1 if per_turn == _fragment(True) else 3)
        merged = 4 * ceil_div(self.row_tiles * self.col_tiles, self.slices) * (self.splits + 1)
        looping = math.ceil(sums + fetched + in_use + addresses)
        return max(looping, merged if self.splits > 1 else 0) + _WORKING_REGISTERS

    def flaw(self) -> str | None:
        """Why it cannot be built, as a remedy."""
        target = self.target
        if self.fused and not self.spec.quantizes:
            return 'only a_dtype = "bf16" can be fused; remove that hint'
        if self.waves % self.slices or self.cols * self.slices % (self.waves * TILE):
            return "slices must divide waves, and waves / slices must divide cols / 16"
        if self.chunk % (2 * STEP):
            return "slices x steps must be even"
        if (self.splits - 1) * self.chunks * self.chunk >= self.spec.k:
            return f"k = {self.spec.k} leaves the last of {self.splits} splits empty; use fewer"
        if self.lds_bytes > target.lds_bytes:
            return (
                f"this needs {self.lds_bytes} bytes of LDS, and {target.name} has "
                f"{target.lds_bytes}; use fewer rows, slices or steps"
            )
        budget = min(_MOST_VECTOR_REGISTERS, target.register_budget(self.waves + self.feeders))
        if self.registers > budget:
            return (
                f"a lane would need {self.registers} registers of {budget}; "
                "use fewer rows, cols, steps or stages"
            )
        return None

    def cost(self) -> float:
        """A rough time for the range's planned M, good for ranking and for nothing else."""
        spec, m, chunks = self.spec, self.range.planned_m, self.chunks
        down = ceil_div(m, self.rows)
        workgroups = down * ceil_div(spec.n, self.cols) * self.splits
        rounds = ceil_div(workgroups, self.target.compute_units)

        loaded = self.chunk_bytes * min(chunks, spec.k / self.chunk)
        # Loads return in order, so without a band even the shared activations come at HBM's pace.
        cold = loaded / self.band
        memory = max(
            cold / _UNIT_HBM_RATE + (loaded - cold) / _UNIT_L2_RATE,
            spec.n * spec.k * MXFP4_BYTES / _CHIP_HBM_RATE / rounds,
        )
        products = self.row_tiles * self.steps
        sharing = ceil_div(self.waves, self.target.simds)
        quantizing = self.fused * self.turns * _QUANTIZE_CYCLES * sharing
        multiplying = products * self.col_tiles * _MFMA_CYCLES * sharing
        loading = (m <= _SHORT_M) * (self.turns + self.col_tiles * self.steps) * _LOAD_CYCLES
        busy = max(quantizing + multiplying + loading, products * self.waves * _LDS_READ_CYCLES)
        compute = chunks * (busy + _BARRIER_CYCLES) * _CYCLE
        # The first chunk is quantised while its weights are on their way.
        exposed = compute / chunks - (chunks == 1) * quantizing * _CYCLE
        loop = max(memory, compute) + min(memory / chunks, exposed)

        ending = (self.slices > 1) * (_BARRIER_CYCLES + self.exchange_bytes / _LDS_BYTES_PER_CYCLE)
        merging = _MERGE + 4 * self.rows * self.cols * self.splits / _UNIT_HBM_RATE
        total = rounds * (_TRIP + loop + ending * _CYCLE + (self.splits > 1) * merging)
        if m <= _SHORT_M:
            total += self.waves * workgroups / rounds * _START_CYCLES * _CYCLE
        if spec.quantizes and not self.fused:
            total += _LAUNCH + 2 * _TRIP + m * spec.k * (2 + MXFP4_BYTES) / _CHIP_HBM_RATE
        return total


def _fragment(quads: bool) -> float:
    """The registers for a lane's block and its scale. With `quads`, four scales share one."""
    return 4.25 if quads else 5
