"""What indexer_logits must compute. NaN stands for what it leaves unwritten."""

import torch

from . import indexer_cache


def make_inputs(
    requests: int, width: int, pages: int, table_width: int, page_size: int, **_: object
) -> dict[str, object]:
    """Requests share no page, if the cache has enough."""
    table = torch.randperm(max(pages, requests * table_width))[: requests * table_width] % pages
    return {
        "cache": indexer_cache.random_cache(pages, page_size),
        "lengths": indexer_cache.random_lengths(requests, width).clamp(max=table_width * page_size),
        "page_table": table.view(requests, table_width),
    }


def reference(
    q: torch.Tensor,
    cache: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    page_table: torch.Tensor,
    width: int,
    page_size: int,
    layout: str,
    **_: object,
) -> torch.Tensor:
    requests, queries, heads, _channels = q.shape
    weights = weights.reshape(requests, queries, heads)
    logits = q.new_full([requests, queries, width], torch.nan)
    for request, length in enumerate(lengths.tolist()):
        positions = torch.arange(max(min(length, width), 0))
        pages = indexer_cache.pages_of(positions, page_table[request], page_size)
        exists = (pages >= 0) & (pages < len(cache))
        slots = pages * exists * page_size + positions % page_size
        codes, scales = indexer_cache.read(cache, slots, layout)
        for query in range(queries):
            scores = weights[request, query] @ (q[request, query] @ codes.T).relu() * scales
            seen = positions[: max(length - queries + query + 1, 0)]
            logits[request, query, seen] = scores.where(exists, -torch.inf)[seen]
    return logits.flatten(0, 1)
