"""The grid of gfx950's down projection. `gfx950/down.hpp` says how the kernel reads it."""

from .interface import MOST_SHORT_ROWS
from .kernels import Tier
from .sort import ceil_div

WAVE_LANES = 64
SPARE_ROWS = 16  # In each window's partials, which are whole waves of octets.
_BAND_WINDOWS, _MOST_SPLITS = 4, 4


def is_thin(tokens: int, top_k: int, experts: int) -> bool:
    """Whether so few tokens past the full windows should have one of their own.

    Otherwise the windows are equal. Each takes a turn for every expert that its tokens reach.
    """
    return 0 < 2 * tokens * top_k <= experts


def band_of(tier: Tier, windows: int) -> int:
    """The windows that run together. With tall M tiles it is h that L2 should keep instead."""
    most = 1 if tier.down_rows > MOST_SHORT_ROWS else _BAND_WINDOWS
    return ceil_div(windows, ceil_div(windows, most))


def splits_of(
    tier: Tier, units: int, windows: int, window_tokens: int, m_tiles: int, k_tiles: int
) -> int:
    """The workgroups that share a window's panel, if its list has `m_tiles`, on `units` CUs."""
    workgroups, waves = tier.down_workgroups * windows, tier.down_threads // WAVE_LANES
    if workgroups >= 2 * units:
        return 1  # Few CUs are then idle, and this bounds the partials.

    def k_tile_times(splits: int) -> float:
        """The constants are fitted to the timing model."""
        merge = (splits > 1) * (4 + splits * window_tokens / 400)
        each = 3 + ceil_div(m_tiles, splits * waves) * k_tiles + merge
        return ceil_div(workgroups * splits, units) * each

    return min(range(1, _MOST_SPLITS + 1), key=k_tile_times)
