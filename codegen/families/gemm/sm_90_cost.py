"""A formula for the time of an sm_90 tiling, in microseconds. It only ranks them.

Its constants are fitted to times measured on an H200, from cold caches. The rate of HBM is then
lowered, towards an H100's.
"""

from ...arithmetic import ceil_div
from ...targets import SM_90_CLUSTERS
from .formats import MXFP4
from .sm_90_resources import HALF, Sm90Resources
from .tiling import STEP, TILE

_CYCLE = 1 / 1755
_BYTES_AHEAD = 48 * 1024  # As in main_loop.hpp.

# Microseconds.
_LAUNCH = 4.4
_PREPARE = 1.4  # A second launch.
_TRIP = 0.4  # To memory, and back.
_STALL = 0.3  # For each K tile, where producers can copy only one ahead.
_CLUSTER = 0.094
_FIRST_PATCH = 0.016  # Nothing overlaps the conversion of the first K tile.
_NEXT_ROUND = 1.4  # Unless it is persistent.

# Bytes in a microsecond: of the chip, then of one unit.
_HBM_RATE = 3.6e6
_PREPARE_RATE = 5.5e6
_L2_RATE = 140e3
_STREAM_RATE = 42e3  # Of weights from HBM, beyond those that are copied ahead.
_REREAD_RATE = 120e3  # What weights add that the workgroups below read too.
_CLUSTER_RATE = 27e3
_EXCHANGE_RATE = 62e3
_STORE_RATE = 81e3

# Cycles of a SIMD's instructions.
_WIDEN = 33.0  # For 16 x 16 weights.
_READ = 9.3  # Likewise, for each of their bytes if they need no widening.
_PROMOTE = 19.0  # For a K step's FP8 sums, of 8 rows by 16 columns.
_K_TILE = 78.0  # For each warpgroup, in the prepared loop.
_CONVERT = 140.0  # For a patch.
_COPY = 81.0  # Likewise, if it needs no quantising.
_PATCH_LATENCY = 710.0  # Likewise, from its start to its end.
_LATENCY = 150.0  # Of a K tile, which more warpgroups hide.

# The share of the lesser of two times that the greater does not hide.
_BESIDE_MMA = 0.31
_ALONE_BESIDE_MMA = 0.94  # More, divided by the square of the number of warpgroups.
_BESIDE_PRODUCERS = 0.17
_BESIDE_MEMORY = 1.3  # Divided by the number of K tiles.


def time(t: Sm90Resources, m: int, rows: int) -> float:
    """Of M = `m`, with so many `rows` in place of the tiling's own."""
    spec, height = t.spec, ceil_div(rows, HALF) / t.row_halves
    tiles = ceil_div(m, rows) * ceil_div(spec.n, t.cols)
    rounds = ceil_div(tiles, SM_90_CLUSTERS.get(t.splits, 1))
    compute = t.k_tiles * _k_tile_cycles(t, ceil_div(rows, HALF)) * _CYCLE
    stages = _stages(t)
    loop = _overlapped(compute, _memory(t, m, rows, rounds, stages), _BESIDE_MEMORY / t.k_tiles)

    if not t.prepared and stages == 2 < t.k_tiles:
        loop += t.k_tiles * _STALL

    ending = 2 * min(m, rows) * t.cols / t.splits / _STORE_RATE
    ending += height * (t.exchange_bytes / _EXCHANGE_RATE + t.received_bytes / _CLUSTER_RATE)
    ending += (t.splits > 1) * _CLUSTER
    between = 0 if t.is_persistent else _NEXT_ROUND
    if t.prepared:
        before = _PREPARE + m * spec.k * (4 - t.multiplies_fp8) / _PREPARE_RATE
    else:
        before = height * t.patches * _FIRST_PATCH
    return _LAUNCH + before + rounds * (loop + ending) + (rounds - 1) * between


def _overlapped(first: float, second: float, exposed: float) -> float:
    """The more unequal two times are, the better the greater hides the lesser."""
    return max(first, second) + min(first, second) ** 2 / max(first, second) * exposed


def _k_tile_cycles(t: Sm90Resources, row_halves: int) -> float:
    form, groups = t.spec.b_format, t.waves // 4 or 1
    fragments = t.cols * t.k_tile / TILE**2 / 4
    mma = fragments * 4 * max(row_halves, 3) / (1 + t.multiplies_fp8)
    instructions = fragments * (_WIDEN if form is MXFP4 else _READ * form.bytes)
    if t.multiplies_fp8:
        instructions += fragments * TILE / STEP * row_halves * _PROMOTE
    producing = 0.0
    if t.prepared:
        instructions += groups * _K_TILE
    else:
        patches, converts = row_halves * t.k_tile // STEP, t.fused or t.spec.a_format.is_mx
        instructions += ceil_div(patches, 4) * (_CONVERT if converts else _COPY)
        producing = ceil_div(patches, t.producers) * _PATCH_LATENCY * converts
    exposed = _BESIDE_MMA + _ALONE_BESIDE_MMA / groups**2
    issuing = max(mma, instructions) + min(mma, instructions) * exposed + _LATENCY / groups
    return _overlapped(issuing, producing, _BESIDE_PRODUCERS)


def _stages(t: Sm90Resources) -> int:
    """About as many as will fit."""
    stage = t.row_stage_bytes + t.weight_stage_bytes
    return min(max((t.target.lds_bytes - t.received_bytes) // stage, 2), t.MOST_STAGES)


def _memory(t: Sm90Resources, m: int, rows: int, rounds: int, stages: int) -> float:
    """The slowest of HBM, a unit's loads from L2, and the trips that a short ring makes."""
    spec = t.spec
    a_bytes = (2 - t.multiplies_fp8) if t.prepared else t.a_bytes
    weights = t.k_tiles * t.k_tile * t.cols * spec.b_format.bytes
    loaded = weights + t.k_tiles * t.k_tile * min(rows, m) * a_bytes
    trips = max(t.k_tiles - stages, 0) / (stages - 1) * _TRIP
    from_hbm = spec.n * spec.k * spec.b_format.bytes / _HBM_RATE / rounds
    if rows < m:
        from_hbm += weights / _REREAD_RATE
    elif not t.prepared:
        ahead = max(_BYTES_AHEAD, 3 * t.weight_stage_bytes)
        from_hbm = max(from_hbm, (weights - ahead) / _STREAM_RATE)
    return max(from_hbm, loaded / _L2_RATE, trips)
