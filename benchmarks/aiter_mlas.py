"""aiter's assembly FP8 MLA decode in the timing model."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from codegen.model import Hardware, Recording
from codegen.simulator import compile_kernel
from codegen.targets import GFX950
from tests.conformance import aiter_mla
from tests.conformance.data import FP8, randn

from .aiter_gemms import as_aiter_times

_MOST_SPLITS = 32  # in aiter's own benchmark
_BLOCK = 16  # tokens, at multiples of which aiter cuts a request
_BLOCKS_PER_START = 16  # what aiter's scheduler charges for starting on a request

Piece = tuple[int, int | None, int, int]  # request, split, first slot, end slot


def run_mla(
    recording: Recording,
    q: torch.Tensor,
    kv: torch.Tensor,
    splits: int,
    *,
    batch: int | None = None,
    indices: torch.Tensor | None = None,
    name: str = aiter_mla.FP8_16_ROWS,
) -> torch.Tensor:
    """Equally long sequences, with at least a tile for each split. merge.hip joins the splits."""
    batch = batch or len(q)
    indices = torch.arange(len(kv)) if indices is None else indices
    rows, lengths = len(q) // batch * q.shape[1], [len(indices) // batch] * batch
    out, partials, lse = _first_stage(recording, q, kv, lengths, indices, splits=splits, name=name)
    if splits > 1:
        sizes = {"SPLITS": splits, "HEADS": rows}
        code = compile_kernel(Path(__file__).with_name("merge.hip"), defines=sizes)
        recording.launch(code, "merge", (2, batch * rows), 64, [partials, lse, out])
    return out


def run_persistent_mla(
    recording: Recording,
    name: str,
    q: torch.Tensor,
    kv: torch.Tensor,
    *,
    lengths: Sequence[int] | None = None,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Both launches of aiter's benchmark, on scattered slots. reduce.hip is the second."""
    lengths = lengths or [len(kv) // len(q)] * len(q)
    batch, rows = len(lengths), len(q) // len(lengths) * q.shape[1]
    pieces = schedule(lengths)
    requests = [request for request, split, *_ in itertools.chain(*pieces) if split is not None]
    # Partials lie back to back, where `first_stage` would give each request equally many places.
    splits, places = max(math.ceil(len(requests) / batch), 2), itertools.count()
    pieces = [
        [(r, None if split is None else next(places) - r * splits, a, b) for r, split, a, b in own]
        for own in pieces
    ]
    options = {"name": name, "splits": splits, "pieces": pieces}
    indices = randn(len(kv)).argsort() if indices is None else indices
    out, partials, lse = _first_stage(recording, q, kv, lengths, indices, **options)
    counts = torch.tensor(requests, dtype=torch.int32).bincount(minlength=batch)
    indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    args = [indptr, torch.arange(batch * splits, dtype=torch.int32), partials, lse, out]
    code = compile_kernel(Path(__file__).with_name("reduce.hip"), defines={"HEADS": rows})
    recording.launch(code, "reduce", (rows, batch), 128, args)
    return out


def schedule(lengths: Sequence[int]) -> list[list[Piece]]:
    """Each CU's work. aiter fills one CU after another, up to a little more than an even share."""
    blocks, units = [math.ceil(length / _BLOCK) for length in lengths], GFX950.compute_units
    batch, starts = len(lengths), [0, *itertools.accumulate(lengths)]
    shares = min(units, _MOST_SPLITS * batch)
    share = math.ceil((sum(blocks) + batch * _BLOCKS_PER_START) / shares) + _BLOCKS_PER_START
    pieces: list[list[Piece]] = [[] for _ in range(units)]
    request = split = done = 0
    for own in pieces:
        room = share
        while request < batch and room > _BLOCKS_PER_START:
            taken = min(blocks[request] - done, room - _BLOCKS_PER_START)
            start, stop = (
                starts[request] + min(_BLOCK * n, lengths[request]) for n in (done, done + taken)
            )
            own.append((request, None if taken == blocks[request] else split, start, stop))
            room, split, done = room - taken - _BLOCKS_PER_START, split + 1, done + taken
            if done == blocks[request]:
                request, split, done = request + 1, 0, 0
    return pieces


def _first_stage(
    recording: Recording,
    q: torch.Tensor,
    kv: torch.Tensor,
    lengths: Sequence[int],
    indices: torch.Tensor,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    indptr = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    one = torch.ones(1)
    options |= {"sm_scale": aiter_mla.WIDTH**-0.5, "q_scale": one, "kv_scale": one}
    out, partials, lse, _ = aiter_mla.first_stage(
        q, kv, indptr, indices.int(), runner=recording.launch, **options
    )
    return out, partials, lse


@dataclass(frozen=True)
class Mla:
    """A persistent kernel as aiter's benchmark runs it, on pages of one token in random order."""

    name: str
    batch: int
    heads: int
    kv_len: int

    def record(self) -> Recording:
        recording, tokens = Recording(), self.batch * self.kv_len
        q = torch.empty(self.batch, self.heads, aiter_mla.WIDTH, dtype=FP8)
        kv = torch.empty(tokens, 1, aiter_mla.WIDTH, dtype=FP8)
        # Every workgroup runs: after a sample, the others' partials would seem to come from HBM.
        run_persistent_mla(recording, self.name, q, kv)
        return recording

    def microseconds(self, recording: Recording, hardware: Hardware) -> float:
        return as_aiter_times(recording, hardware, self.batch * self.kv_len * aiter_mla.WIDTH)

    def __str__(self) -> str:
        return f"{self.batch} x {self.kv_len} tokens, {self.heads} heads"
