"""The layout of the indexer's cache, for the references that write and read it."""

import torch

from ..harness import fp8

CHANNELS = 128
KEY_BYTES = CHANNELS + 4  # With its scale.


def places(slots: torch.Tensor, page_size: int, layout: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices into the cache [pages, bytes] of each slot's codes, and then of its scale."""
    token, channel = slots[:, None] % page_size, torch.arange(CHANNELS)
    codes = token * CHANNELS + channel
    if layout == "shuffled":
        codes = token // 16 * 2048 + channel // 16 * 256 + token % 16 * 16 + channel % 16
    scale = page_size * CHANNELS + 4 * token + torch.arange(4)
    return slots[:, None] // page_size, torch.cat([codes, scale], 1)


def write(
    cache: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, layout: str, pow2_scales: bool
) -> torch.Tensor:
    page_size = cache.shape[1] // KEY_BYTES
    live = (slots >= 0) & (slots < len(cache) * page_size)
    codes, scales = fp8.quantize(keys[live], CHANNELS, "cache_pow2" if pow2_scales else "cache")
    parts = [codes.view(torch.uint8), scales.view(torch.uint8)]
    cache[places(slots[live], page_size, layout)] = torch.cat(parts, 1)
    return cache


def read(
    cache: torch.Tensor, slots: torch.Tensor, layout: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys' codes and their scales, in float64."""
    found = cache[places(slots, cache.shape[1] // KEY_BYTES, layout)]
    scales = found[:, CHANNELS:].flatten().clone().view(torch.float32)
    return found[:, :CHANNELS].view(fp8.FP8).double(), scales.double()


def pages_of(positions: torch.Tensor, table: torch.Tensor, page_size: int) -> torch.Tensor:
    """From a request's row of the page table, and -1 past its end."""
    padded = torch.cat([table.long(), torch.tensor([-1])])
    return padded[(positions // page_size).clamp(max=len(table))]


def random_cache(pages: int, page_size: int) -> torch.Tensor:
    """Keys of any code but NaN, under scales of about 0.01."""
    codes = torch.randint(256, [pages, page_size * CHANNELS], dtype=torch.uint8)
    codes -= ((codes & 127) == 127).byte()
    scales = 0.005 + 0.01 * torch.rand(pages, page_size)
    return torch.cat([codes, scales.view(torch.uint8)], 1)


def random_slots(tokens: int, slots: int) -> torch.Tensor:
    """Distinct ones, among which are padding and slots past the cache's end."""
    chosen = torch.randperm(max(slots, tokens))[:tokens]
    chosen[7::16], chosen[9::16], chosen[11::32] = -1, slots, 2**32
    return chosen


def random_lengths(requests: int, width: int) -> torch.Tensor:
    """Workloads have full rows. An odd width, as `verify` takes by default, makes them ragged."""
    lengths = torch.full([requests], width)
    if width % 2:
        lengths[1:] = (width * torch.rand(requests)[1:] ** 2).long()
        lengths[3::8] = 0
    return lengths
