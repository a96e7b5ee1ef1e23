"""MXFP4's options and shapes, and the launch of a kernel that quantises rows."""

from pathlib import Path

import torch

from .._runtime import Backend, Launch, checks
from .interface import (
    BLOCK_ELEMS,
    QUANTIZE_THREADS,
    SCALE_TILE_BLOCKS,
    SCALE_TILE_ROWS,
    QuantizePiecesArguments,
    QuantizeRowsArguments,
)

MOST_ROW_BYTES = 2**22  # Keeps a workgroup's rows within reach of 32-bit offsets.
_MOST_PIECE_BYTES = 2**31 - 2 * SCALE_TILE_ROWS * MOST_ROW_BYTES  # And all of their pieces.

FLOAT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

_OPTIONS = {
    "scale_rule": ("even", "floor", "rceil", "ceil", "half"),
    "ties": ("even", "away"),
    "layout": ("plain", "shuffled"),
}


def shuffled_scales_shape(rows: int, blocks: int) -> tuple[int, int]:
    return rows + -rows % 256, blocks + -blocks % SCALE_TILE_BLOCKS


def launch_mxfp4(
    backend: Backend, source: Path, symbol: str, x: torch.Tensor, layout: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs an entry point of `quantize_rows` on a checked matrix, or on [rows, pieces, K]."""
    rows, blocks = x.shape[0], x.shape[1:].numel() // BLOCK_ELEMS
    shape = shuffled_scales_shape(rows, blocks) if layout == "shuffled" else (rows, blocks)
    codes = backend.output((rows, blocks * BLOCK_ELEMS // 2), torch.uint8)
    scales = backend.output(shape, torch.uint8)
    if tiles := -(-shape[0] // SCALE_TILE_ROWS) * -(-blocks // SCALE_TILE_BLOCKS):
        arguments = QuantizeRowsArguments(
            x=x, x_stride=row_bytes("x", x), rows=rows, blocks=blocks, codes=codes, scales=scales
        )
        values = arguments if x.dim() == 2 else _with_pieces(arguments, x)
        backend.run(Launch(source, symbol, (tiles, 1, 1), QUANTIZE_THREADS, 0, values))
    return codes, scales


def _with_pieces(arguments: QuantizeRowsArguments, x: torch.Tensor) -> QuantizePiecesArguments:
    _, pieces, k = x.shape
    stride = x.stride(1) * x.element_size() if pieces > 1 else 0
    if (pieces - 1) * stride > _MOST_PIECE_BYTES:
        raise ValueError(
            f"x has shape {list(x.shape)} and strides {x.stride()}; "
            f"its second last axis may span at most {_MOST_PIECE_BYTES} bytes"
        )
    return QuantizePiecesArguments(
        **arguments._asdict(),
        piece_blocks=k // BLOCK_ELEMS,
        piece_gap=stride - k * x.element_size(),
    )


def check_options(**options: object) -> None:
    for name, value in options.items():
        checks.check_choice(name, value, _OPTIONS[name])


def row_bytes(name: str, matrix: torch.Tensor) -> int:
    """The distance between the rows of a matrix, which must suit 16-byte accesses."""
    checks.check_rows(name, matrix, alignment=16)
    stride = matrix.stride(0) * matrix.element_size() if matrix.shape[0] > 1 else 0
    if max(stride, matrix.shape[1:].numel() * matrix.element_size()) > MOST_ROW_BYTES:
        raise ValueError(
            f"{name} has shape {list(matrix.shape)} and strides {matrix.stride()}; "
            f"a row and its stride may each be at most {MOST_ROW_BYTES} bytes"
        )
    return stride
