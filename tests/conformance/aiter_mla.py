"""Launches the first stage of aiter's assembly MLA decode in the simulator."""

import itertools

import torch

from . import aiter_binaries
from .data import poisoned

HEADS, WIDTH, VALUE_WIDTH = 16, 576, 512
TOKENS_PER_TILE = 64
FP8_16_ROWS = "mla_a8w8_qh16_qseqlen1_gqaratio16"


def mla_decode(q, kv, kv_indptr, kv_indices, *, splits, **options):
    """The attention output, [queries, heads, 512], and the simulator's record.

    One split writes bf16. More write fp32 partials, which are merged here, as aiter does in a
    second kernel. The arguments are those of `first_stage`.
    """
    out, partials, lse, record = first_stage(q, kv, kv_indptr, kv_indices, splits=splits, **options)
    if splits == 1:
        return out, record
    if options.get("name", "").endswith("_ps"):  # these keep a split's queries together
        batch, heads = len(kv_indptr) - 1, q.shape[1]
        partials, lse = (
            x.view(batch, splits, len(q) // batch, heads, -1).transpose(1, 2).flatten(0, 1)
            for x in (partials, lse)
        )
    idle = lse.isnan()  # a split that gets no tile of its sequence leaves the poison
    weights = lse.masked_fill(idle, -torch.inf).softmax(dim=1)
    return (weights * partials.masked_fill(idle, 0)).sum(dim=1), record


def first_stage(
    q,
    kv,
    kv_indptr,
    kv_indices,
    *,
    sm_scale,
    q_scale,
    kv_scale,
    splits,
    name=FP8_16_ROWS,
    pieces=None,
    **options,
):
    """The assembly kernel alone: its output, its partials, their log-sum-exps and the record.

    q is [queries, heads, 576], with equally many queries for each request, and kv is
    [slots, 1, 576]. The scales are fp32 tensors. `options` go to `aiter_binaries.launch`.
    A persistent kernel's `pieces` list each workgroup's (request, split, first slot, end slot).
    A request in one piece may have None for its split, and then goes straight to the output.
    """
    batch, heads = len(kv_indptr) - 1, q.shape[1]
    queries = len(q) // batch
    out = poisoned(len(q), heads, VALUE_WIDTH, dtype=torch.bfloat16)
    partials, lse = (poisoned(len(q), splits, heads, width) for width in (VALUE_WIDTH, 1))
    requests = torch.arange(batch + 1, dtype=torch.int32)
    if persistent := name.endswith("_ps"):
        pieces = pieces or _even_pieces(kv_indptr, splits)
        work = _work_list(kv_indptr, queries, splits, pieces)
        work_indptr = torch.tensor([0, *itertools.accumulate(map(len, pieces))], dtype=torch.int32)
        schedule = torch.tensor([work_indptr.data_ptr(), work.data_ptr()])
        grid, options["tensors"] = len(pieces), [work_indptr, work]
    else:
        schedule, grid = requests * splits, (1, batch, splits)
    field_splits = 1 if persistent else splits
    fields = [
        out if splits == 1 and not persistent else partials,
        *(lse, q, kv, kv_indptr, kv_indices, torch.ones(batch, dtype=torch.int32)),
        *(sm_scale, queries * heads, field_splits),
        *(queries * q[0].nbytes, kv[0].nbytes, 0),  # per request and per page; log2 of page size
        *(requests * queries, schedule, out, q_scale, kv_scale, field_splits),
    ]
    record = aiter_binaries.launch("mla", name, grid, fields, **options)
    return out, partials, lse, record


def _even_pieces(kv_indptr, splits):
    """A workgroup for each split of each request, cut at multiples of 16 tokens."""
    pieces = []
    for request, (begin, end) in enumerate(kv_indptr.unfold(0, 2, 1).tolist()):
        share = -((begin - end) // (16 * splits)) * 16
        for split, start in enumerate(range(begin, end, share)):
            pieces.append([(request, split, start, min(start + share, end))])
    return pieces


def _work_list(kv_indptr, queries, splits, pieces):
    items, bounds = [], kv_indptr.tolist()
    for request, split, start, stop in itertools.chain(*pieces):
        partial = -1 if splits == 1 or split is None else (request * splits + split) * queries
        rows = request * queries, (request + 1) * queries
        items.append([request, partial, *rows, start, stop, bounds[request + 1] - stop, 0])
    return torch.tensor(items, dtype=torch.int32)
