"""A quick estimate of a gfx950 tiling's time, for ranking tilings and placing the ranges' ends.

Its constants are fitted to the timing model, on the tilings that it ranks high.
"""

import math
import operator
from dataclasses import fields

from .formats import FP8, MXFP4
from .gfx950_resources import Gfx950Resources
from .spec import GemmSpec
from .tiling import TILE

# Microseconds, and bytes a microsecond.
_LAUNCH = 2.4
_CYCLE = 1 / 2400
_HBM_RATE = 6.4e6
_PRODUCTS_PER_CYCLE = 8192  # Of MXFP4, on one compute unit.
_BYTES_IN_FLIGHT = 32 * 1024  # On one compute unit.
_XCD_RATE = 1.3e6
_FAR_TRIP = 0.55  # Until the last of the lines in flight arrives, if some come from HBM.
_NEAR_TRIP = 0.31
_ROUND = 0.55  # To start and end a workgroup.
_ELASTIC_ROUND = 0.27
_OVERLAPPED = 0.5  # What is left of those two in later rounds, if workgroups share a unit.
_MERGE = 0.93
_MERGE_RATE = 79e3
_PARTIAL_RATE = 6.6e6
_STORE_RATE = 7.7e6
_PIECE_RATE = 4.8e6  # Of stores that fill under half a line.
_QUANTIZER = 3.45
_QUANTIZER_RATE = 6.0e6
_PADDING = 0.4  # What a load past the end of K costs, of a real one.
_SOFTNESS = 2.7  # The lower this power, the less two busy resources overlap.
_UNEVEN = 1.03  # For six waves in slices, which load two of the SIMDs twice as much.
_UNOVERLAPPED = 0.25  # Of one K tile's computing.

# Cycles for a wave to issue each thing.
_CHAINED = 30  # More, for an MFMA that needs the result of the last.
_READ = 17
_LOAD = 32
_QUANTIZE = 110
_FP8_QUANTIZING = 2.2  # Times as long as for MXFP4.
_RESCALE = 18  # To apply fp32 scales to an MFMA's result.
_K_TILE = 130
_ELASTIC_ISSUE = 1.3  # Times as long, with its branches and waits.
_START = 0.52  # For each wave of the first round.
_STORE = 130
_EXCHANGE = 300
# Cycles of what waves share.
_MATRIX = 17
_LDS = 1.7
_PATH = 20
_VALU = 61
_SCALE_PATH = 0.63  # Of a load of codes.
_EXCHANGE_BYTE = 0.021


# All that the formula depends on. Layouts, rounding rules and biases share their results.
_INPUTS = operator.attrgetter(
    *(f"spec.{key}" for key in ("n", "k", "a_dtype", "b_dtype", "quantize_to", "scale_dtype")),
    *("target.compute_units", "target.simds", "target.dies"),
    *(each.name for each in fields(Gfx950Resources) if each.init and each.type in (int, bool)),
)
_KNOWN: dict[tuple[object, int], float] = {}


def microseconds(t: Gfx950Resources, m: int) -> float:
    key = _INPUTS(t), m
    return _KNOWN.get(key) or _KNOWN.setdefault(key, _microseconds(t, m))


def _microseconds(t: Gfx950Resources, m: int) -> float:
    n, k, units = t.spec.n, t.spec.k, t.target.compute_units
    width, (down, rows) = t.width, t.partition(m)
    row_tiles = max(-(-rows // TILE), t.least_row_tiles) if t.elastic else t.row_tiles
    rounds = -(-down * width // units)
    running = min(down * width, units)

    memory = _memory(t, m, down, rows, rounds, running)
    core = _k_tile_cycles(t, rows, row_tiles) * _CYCLE
    tiles = row_tiles * t.col_tiles
    ending = _STORE * tiles / t.slices
    if t.slices > 1:
        ending += _EXCHANGE + _EXCHANGE_BYTE * 1024 * tiles * t.waves
    edges = _ROUND + _ELASTIC_ROUND * t.elastic + ending * _CYCLE
    if t.splits > 1:
        edges += _MERGE + 4 * rows * t.cols * t.splits / _MERGE_RATE
        edges += 4 * m * n * t.splits / _PARTIAL_RATE
    later = edges * (_OVERLAPPED if t.row_tiles * t.col_tiles * t.waves <= 32 else 1)
    is_paired = t.slices == 1 and t.col_tiles % 2 == 0
    fixed = _LAUNCH + t.waves * running * _START * _CYCLE + edges + (rounds - 1) * later
    fixed += 2 * m * n / (_STORE_RATE if is_paired else _PIECE_RATE)

    total = fixed + rounds * _loop(memory, core, t.k_tiles)
    # The clock falls by up to a third as the matrix cores get busy.
    products = down * row_tiles * TILE * n * k * t.spec.a_format.chunks
    busy = products / _PRODUCTS_PER_CYCLE * _CYCLE / units / total
    if busy > 0.2:
        slowing = 1 / (1 - min(busy - 0.2, 0.2) / 0.6)
        total = fixed + rounds * _loop(memory, core * slowing, t.k_tiles)
    if t.elastic and t.slices > 1 and t.waves == 6:
        total *= _UNEVEN
    if t.spec.quantizes and not t.fused:
        total += _QUANTIZER + m * k * (2 + t.spec.a_format.bytes) / _QUANTIZER_RATE
    return total


def tail_microseconds(spec: GemmSpec) -> float:
    """For a launch with a few rows, before its tiling is known."""
    return _LAUNCH + _ROUND + _MERGE + spec.n * spec.k * spec.b_format.bytes / _HBM_RATE


def _loop(memory: float, core: float, k_tiles: int) -> float:
    """From the times for one K tile. The first one's loads and the last one's work stand alone."""
    return memory + (k_tiles - 1) * _together(memory, core) + _UNOVERLAPPED * core


def _together(first: float, second: float) -> float:
    """The time for two things that mostly overlap."""
    return math.pow(first**_SOFTNESS + second**_SOFTNESS, 1 / _SOFTNESS)


def _memory(t: Gfx950Resources, m: int, down: int, rows: int, rounds: int, running: int) -> float:
    """To load one K tile."""
    k = t.spec.k / t.splits / t.k_tiles
    a_bytes, b_bytes = t.a_bytes, t.spec.b_format.bytes
    own_a, own_b = rows * k * a_bytes, t.cols * k * b_bytes
    per_xcd = max(running / t.target.xcds, 1)
    band = min(t.band, down, per_xcd)
    # Loads return in order, so all come at HBM's pace unless a stagger gathers the misses.
    gathered = band if t.stagger and t.k_tiles > 1 else 1
    if t.spec.a_format is MXFP4:  # Its activations miss too, if few columns share them.
        gathered = max(min(gathered, t.width / 2), 1)
    trip = _NEAR_TRIP + (_FAR_TRIP - _NEAR_TRIP) / gathered
    trips = max((own_a + own_b) / _BYTES_IN_FLIGHT, 1 / t.row_stages)
    if t.spec.a_format is not MXFP4:
        trips *= 1 + _PADDING * (t.k_tile / k - 1)
    link = (band * own_a + per_xcd / band * own_b) / _XCD_RATE
    hbm = t.spec.k * (t.spec.n * b_bytes + m * a_bytes) / _HBM_RATE / rounds / t.k_tiles
    return _together(trips * trip, max(link, hbm))


def _k_tile_cycles(t: Gfx950Resources, rows: int, row_tiles: int) -> float:
    """One wave's own instructions, or else what it shares, whichever takes longer."""
    sharing = -(-t.waves // t.target.simds)
    passes = t.passes * row_tiles / t.row_tiles
    quantized = t.fused * passes
    if t.ragged or t.elastic:
        quantized = min(quantized, t.passes * rows / t.rows + 1)
    a, b = t.spec.a_format, t.spec.b_format
    if a is not MXFP4:
        quantized *= _FP8_QUANTIZING
    reads = row_tiles * t.steps * a.chunks
    mfmas = reads * t.col_tiles  # In units of 16 cycles.
    weights = t.col_tiles * t.steps * b.chunks
    if b.is_mx:
        scale_loads = 0.25 if t.col_tiles % 2 == t.steps % 2 == t.spec.k % 256 == 0 else 1
    else:
        scale_loads = bool(b.scale_elems) / b.chunks / math.gcd(t.col_tiles, 8)
    own = _K_TILE + _READ * reads + _LOAD * (passes + weights * (1 + scale_loads))
    own += quantized * _QUANTIZE + (t.col_tiles == 1) * mfmas * _CHAINED
    own = own * (_ELASTIC_ISSUE if t.elastic else 1) + (a is FP8) * mfmas * _RESCALE
    simd = sharing * (_MATRIX * mfmas + quantized * _VALU)
    lds = t.waves * _LDS * reads
    loads = passes * (1 + t.fused / 2) + weights * (1 + scale_loads * _SCALE_PATH)
    path = t.waves * _PATH * loads
    return math.pow(own**4 + simd**4 + lds**4 + path**4, 1 / 4)
