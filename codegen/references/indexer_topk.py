"""What indexer_topk must compute."""

import torch

from .indexer_cache import pages_of, random_lengths


def make_inputs(
    rows: int, queries: int, width: int, table_width: int, **_: object
) -> dict[str, object]:
    requests = rows // queries
    return {
        "lengths": random_lengths(requests, width),
        "page_table": torch.randperm(requests * table_width).view(requests, table_width),
    }


def reference(
    logits: torch.Tensor,
    lengths: torch.Tensor,
    page_table: torch.Tensor | None,
    k: int,
    queries: int,
    page_size: int,
    **_: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    out = torch.full([len(logits), k], -1)
    counts = torch.zeros(len(logits), dtype=torch.int64)
    for row, values in enumerate(logits):
        request, query = divmod(row, queries)
        values = values[: max(int(lengths[request]) - queries + query + 1, 0)]
        values = values.masked_fill(values.isnan(), -torch.inf)
        chosen = values.argsort(descending=True, stable=True)[:k].sort().values
        if page_table is not None:
            slots = (
                pages_of(chosen, page_table[request], page_size) * page_size + chosen % page_size
            )
            chosen = slots.where((slots >= 0) & (slots < 2**31), -1)
        out[row, : len(chosen)], counts[row] = chosen, len(chosen)
    return out, counts
