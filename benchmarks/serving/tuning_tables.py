"""Rows for FP8 and bf16 weights and for long prefills, with the times in aiter's tuning tables."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from codegen.errors import UserError

from .grid import Row, Shape

_TOKENS = (16, 64, 256, 1024, 4096, 16384)
_DECODE_TOKENS = (1, 16, 64)
LONG_PREFILL = 16384

_FP8_GEMMS = {
    "DeepSeek-R1 qkv_a": (2112, 7168),
    "DeepSeek-R1 q_b TP8": (3072, 1536),
    "DeepSeek-R1 kv_b TP8": (4096, 512),
    "DeepSeek-R1 o_proj TP8": (7168, 2048),
    "DeepSeek-R1 o_proj TP1": (7168, 16384),
}
_BF16_GEMMS = {
    "DeepSeek-R1 router": (256, 7168),
    "DeepSeek-R1 qkv_a": (2112, 7168),
    "DeepSeek-R1 q_b TP8": (3072, 1536),
    "DeepSeek-R1 o_proj TP8": (7168, 2048),
    "DeepSeek-R1 lm_head TP8": (16160, 7168),
}
# By intermediate size. At other counts the table only repeats a neighbour's time.
_FP8_MOES = {
    "DeepSeek-R1 TP8": (256, (16, 64, 256, 1024)),
    "DeepSeek-R1 TP4": (512, (1, 16, 64, 256, 1024, 4096)),
}

_GEMM_COLUMNS = ("N", "K", "M")
_MOE_COLUMNS = ("expert", "topk", "model_dim", "inter_dim", "token")


def read_tables(checkout: Path, grid: Sequence[Row] = ()) -> list[Row]:
    """The `grid`'s experts gain a long prefill, if the table named after their model has one."""
    folder = checkout / "aiter/configs/model_configs"
    if not folder.is_dir():
        raise UserError(f"there is no {folder}; --aiter takes a checkout of ROCm/aiter")
    rows: list[Row] = []
    for form, gemms, pattern, counts in (
        ("fp8", _FP8_GEMMS, "*a8w8_blockscale_bpreshuffle_tuned_gemm*", _TOKENS),
        ("bf16", _BF16_GEMMS, "dsv3_bf16_tuned_gemm*", _DECODE_TOKENS),
    ):
        times = _best_times(folder, pattern, _GEMM_COLUMNS)
        for model, (n, k) in gemms.items():
            shape = Shape("gemm", model, (("n", n), ("k", k)), form, form)
            rows += (Row(shape, m, times.get((n, k, m))) for m in counts)
    times = _best_times(folder, "a8w8_blockscale_tuned_fmoe_ds_v3*", _MOE_COLUMNS)
    for model, (intermediate, counts) in _FP8_MOES.items():
        sizes = {"experts": 257, "top_k": 9, "hidden": 7168, "intermediate": intermediate}
        shape = Shape("moe", model, tuple(sizes.items()), "fp8", "fp8")
        rows += (Row(shape, m, times.get((*sizes.values(), m))) for m in counts)
    for shape in dict.fromkeys(row.shape for row in grid if row.shape.family == "moe"):
        times = _best_times(folder, f"{shape.model}_tuned_fmoe", _MOE_COLUMNS)
        if time := times.get((*dict(shape.sizes).values(), LONG_PREFILL)):
            rows.append(Row(shape, LONG_PREFILL, time))
    return rows


def _best_times(
    folder: Path, pattern: str, columns: tuple[str, ...]
) -> Mapping[tuple[int, ...], float]:
    times: dict[tuple[int, ...], float] = {}
    for cells in _mi355x_rows(folder, pattern):
        sizes, time = tuple(int(cells[name]) for name in columns), float(cells["us"])
        if time > 0:
            times[sizes] = min(time, times.get(sizes, time))
    return times


def _mi355x_rows(folder: Path, pattern: str) -> Iterator[dict[str, str]]:
    for path in sorted(folder.glob(f"{pattern}.csv")):
        with path.open(newline="", encoding="utf-8-sig") as file:
            for cells in csv.DictReader(file):
                if (cells.get("gfx", "gfx950"), cells["cu_num"]) == ("gfx950", "256"):
                    yield cells
