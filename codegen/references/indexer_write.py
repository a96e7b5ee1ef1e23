"""What indexer_write must compute."""

import torch

from . import indexer_cache


def make_inputs(tokens: int, pages: int, page_size: int, **_: object) -> dict[str, object]:
    k = torch.randn(tokens, indexer_cache.CHANNELS) * 4 ** torch.randn(tokens, 1)
    k[2::16] *= 1e-7  # Under the scales' floor.
    return {
        "k": k,
        "cache": indexer_cache.random_cache(pages, page_size),
        "slots": indexer_cache.random_slots(tokens, pages * page_size),
    }


def reference(
    k: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    layout: str,
    pow2_scales: bool,
    **_: object,
) -> torch.Tensor:
    return indexer_cache.write(cache, slots, k, layout, pow2_scales)
