"""What each target's inner loop takes of a compute unit."""

from collections.abc import Callable
from typing import NamedTuple

from ...arithmetic import ceil_div, round_up
from .spec import MlaSpec

GROUP_ROWS = 16
SUBTILES = 4
_PIECE_BYTES = 64
_EXCHANGE_BYTES = 512
_SPLITS_BYTES = 48
_TALLY_LANE_BYTES = 4


class Footprint(NamedTuple):
    lds_bytes: int  # The size of `Shared`, which asserts that it agrees.
    registers: int  # Per lane: an estimate, on the safe side of what the compilers take.
    loads_per_tile: int  # As a wave counts them when it waits.


def _pieces(spec: MlaSpec) -> int:
    return ceil_div(spec.token_bytes, _PIECE_BYTES)


def _tile_bytes(spec: MlaSpec) -> int:
    scale_bytes = 16 if spec.kv_dtype == "mxfp4" else 0
    return SUBTILES * GROUP_ROWS * _pieces(spec) * (_PIECE_BYTES + scale_bytes)


def _gfx950(spec: MlaSpec, groups: int, waves: int, stages: int) -> Footprint:
    if spec.kv_dtype == "bf16":
        query_bytes, query_registers = 2 * spec.width, spec.width // 8
    else:
        terms = 2 if spec.q_dtype == "bf16" else 1
        query_bytes = terms * round_up(spec.width, _PIECE_BYTES) + 4
        query_registers = terms * round_up(spec.width, 128) // 16
    tile = _tile_bytes(spec)
    ring = (stages - 1) * tile + max(tile, GROUP_ROWS * query_bytes)
    excesses = 4 * spec.kv_lora_rank if spec.kv_dtype == "mxfp4" else 0
    weights, page_table = 2048 + excesses, 1024
    sums = spec.kv_lora_rank // min(waves // groups, SUBTILES) // 4
    if waves > 2 * SUBTILES:
        keys = _pieces(spec) * (5 if excesses else 4)
        mailboxes, registers = 2, max(query_registers + keys + 60, sums + 130)
    elif waves > groups * SUBTILES:
        mailboxes, registers = 2, 3 * max(sums, query_registers) // 2 + 110
    else:
        mailboxes, registers = groups, 3 * sums // 2 + query_registers + 180
    return Footprint(
        lds_bytes=mailboxes * (_EXCHANGE_BYTES + weights)
        + stages * page_table
        + ring
        + _SPLITS_BYTES
        + 64 * _TALLY_LANE_BYTES,
        registers=registers,
        loads_per_tile=_pieces(spec) * (2 if spec.kv_dtype == "mxfp4" else 1) + 1,
    )


def _sm_90(spec: MlaSpec, groups: int, waves: int, stages: int) -> Footprint:
    tokens, padded_columns = SUBTILES * GROUP_ROWS, 72
    scales = spec.width // 32 if spec.kv_dtype == "mxfp4" else 0
    arrivals = 16
    stage = tokens * (spec.token_bytes + (2 * scales + 4 if scales else 0)) + arrivals
    queries, products = 2 * spec.width + 16, 4 * 4 * padded_columns  # Bytes of one row.
    weights = 2 * padded_columns + 12
    if groups == 1 and spec.width <= 768:  # The queries move on to registers.
        row = max(queries, products) + weights
        query_registers = round_up(spec.width, 128 if scales else 64) // 16
    else:
        row, query_registers = queries + products + weights, 0
    sums = groups * (spec.kv_lora_rank + 4 * tokens) // 2 // waves
    return Footprint(
        lds_bytes=stages * stage
        + groups * GROUP_ROWS * row
        + _SPLITS_BYTES
        + 32 * _TALLY_LANE_BYTES,
        # The feeding waves keep 32 of the 256 registers that each of eight waves could have.
        registers=query_registers + sums + (110 if waves > 4 else 78),
        loads_per_tile=0,
    )


FOOTPRINTS: dict[str, Callable[[MlaSpec, int, int, int], Footprint]] = {
    "gfx950": _gfx950,
    "sm_90": _sm_90,
}
