"""A formula for the time of an sm_90 tiling, in microseconds. It only ranks them.

Its constants are fitted to times measured on an H200, from cold caches. The rate of HBM is then
lowered, towards an H100's.
"""

from ...arithmetic import ceil_div
from ...targets import SM_90_CLUSTERS
from .formats import MXFP4
from .sm_90_resources import Sm90Resources
from .tiling import STEP, TILE

_CYCLE = 1 / 1755

# Microseconds.
_LAUNCH = 4.1
_PREPARE = 2.4  # A second launch.
_TRIP = 0.25  # To memory, and back.
_CLUSTER = 0.16
_FIRST_PATCH = 0.036  # Nothing overlaps the conversion of the first K tile.
_NEXT_TILE = 0.32
_NEXT_ROUND = 3.4

# Bytes in a microsecond: of the chip, then of one unit.
_HBM_RATE = 3.6e6
_PREPARE_RATE = 6.3e6
_L2_RATE = 150e3
_REREAD_RATE = 210e3  # What weights add that the workgroups below read too.
_CLUSTER_RATE = 32e3
_EXCHANGE_RATE = 77e3
_STORE_RATE = 120e3

# Cycles of a SIMD's instructions.
_WIDEN = 26.0  # For 16 x 16 weights.
_READ = 11.0  # Likewise, for each of their bytes if they need no widening.
_PROMOTE = 18.0  # For a K step's FP8 sums, of 8 rows by 16 columns.
_K_TILE = 4.0  # For each wave.
_WIDEN_K_TILE = 7.7  # More, where it widens.
_QUANTIZE = 120.0  # For a patch.
_PATCH_LATENCY = 890.0  # Likewise, but more producers hide it.
_LATENCY = 130.0  # Of a K tile, which more warpgroups hide.

# The share of the lesser of two times that the greater does not hide.
_BESIDE_MMA = 0.47
_ALONE_BESIDE_MMA = 1.0  # More, divided by the square of the number of warpgroups.
_BESIDE_MEMORY = 0.17
_FIRST_K_TILE = 0.87  # More, divided by the number of K tiles.


def time(t: Sm90Resources) -> float:
    spec, m = t.spec, t.range.planned_m
    tiles = ceil_div(m, t.rows) * ceil_div(spec.n, t.cols)
    rounds = ceil_div(tiles, SM_90_CLUSTERS.get(t.splits, 1))
    compute, memory = t.k_tiles * _k_tile_cycles(t) * _CYCLE, _memory(t, rounds)
    exposed = _BESIDE_MEMORY + _FIRST_K_TILE / t.k_tiles
    loop = max(compute, memory) + min(compute, memory) ** 2 / max(compute, memory) * exposed

    ending = 2 * min(m, t.rows) * t.cols / t.splits / _STORE_RATE
    ending += t.exchange_bytes / _EXCHANGE_RATE
    ending += (t.splits > 1) * _CLUSTER + t.received_bytes / _CLUSTER_RATE
    between = _NEXT_TILE if t.is_persistent else _NEXT_ROUND
    before = t.prepared * (_PREPARE + m * spec.k * (4 - t.multiplies_fp8) / _PREPARE_RATE)
    before += (not t.prepared) * t.patches * _FIRST_PATCH
    return _LAUNCH + before + rounds * (loop + ending) + (rounds - 1) * between


def _k_tile_cycles(t: Sm90Resources) -> float:
    form, groups = t.spec.b_format, t.waves // 4 or 1
    fragments = t.cols * t.k_tile / TILE**2 / 4
    mma = fragments * 4 * max(t.row_halves, 3) / (1 + t.multiplies_fp8)
    instructions = fragments * (_WIDEN if form is MXFP4 else _READ * form.bytes) + groups * _K_TILE
    if form is MXFP4:
        instructions += groups * _WIDEN_K_TILE
    elif t.multiplies_fp8:
        instructions += fragments * TILE / STEP * t.row_halves * _PROMOTE
    if not t.prepared:
        converts = t.fused or t.spec.a_format.is_mx
        patch = (_QUANTIZE + _PATCH_LATENCY / t.producers) * converts
        instructions += ceil_div(t.patches, 4) * patch
    exposed = _BESIDE_MMA + _ALONE_BESIDE_MMA / groups**2
    return max(mma, instructions) + min(mma, instructions) * exposed + _LATENCY / groups


def _memory(t: Sm90Resources, rounds: int) -> float:
    """The slowest of HBM, a unit's loads from L2, and the trips that a short ring makes."""
    spec, rows = t.spec, min(t.rows, t.range.planned_m)
    a_bytes = (2 - t.multiplies_fp8) if t.prepared else t.a_bytes
    loaded = t.k_tiles * t.k_tile * (rows * a_bytes + t.cols * spec.b_format.bytes)
    stage = t.row_stage_bytes + t.weight_stage_bytes
    stages = min(max((t.target.lds_bytes - t.received_bytes) // stage, 2), t.MOST_STAGES)
    trips = max(t.k_tiles - stages, 0) / (stages - 1) * _TRIP
    from_hbm = spec.n * spec.k * spec.b_format.bytes / _HBM_RATE / rounds
    if rows < t.range.planned_m:
        from_hbm += t.k_tiles * t.k_tile * t.cols * spec.b_format.bytes / _REREAD_RATE
    return max(from_hbm, loaded / _L2_RATE, trips)
