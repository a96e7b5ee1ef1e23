"""What the dispatcher needs of a plan."""

from typing import NamedTuple


class Tier(NamedTuple):
    sorts: int  # Whether gate_up sorts and quantises for itself, so that no launch prepares.
    gate_up_rows: int  # The most in an M tile.
    gate_up_threads: int
    down_rows: int
    down_threads: int
    down_workgroups: int  # For each window of tokens.
    gate_up_lds: int = 0  # Bytes of dynamic LDS.
    down_lds: int = 0
    partials: int = 0  # In a Stream-K workspace, each an M tile by two panels.
    grouped: int = 0  # Whether down writes each row's product, for `combine`, and has no windows.


class Plan(NamedTuple):
    """A tier that is left out would only repeat the one before it."""

    gate_up_workgroups: int
    small: Tier
    medium: Tier | None = None
    large: Tier | None = None
    huge: Tier | None = None
    huge_from: int = 513  # Until then, `large` serves.
    operand_bits: int = 16  # Of an activation in scratch memory. Under 16, it has scales too.
    window_tokens: int = 0  # The most in a window. A tier of fewer has room for all its own.
    few_tokens: int = 0  # Up to this many, `prepare_few` stands in for `prepare`.
    row_multiple: int = 1  # If more, rows of activations are padded to it and x is always copied.
    xcds: int = 0  # If given, down's grid is laid out by XCD and may split the M tiles.
    octets: int = 1  # Of x, that each thread of `prepare` quantises.
    shares_h_scales: bool = False  # Whether gate_up needs counters, and room for h as bf16.

    @staticmethod
    def tiers() -> dict[str, range]:
        """The token counts that each is planned for. A kernel's last tier has no limit."""
        ends = {"small": (1, 32), "medium": (33, 128), "large": (129, 512), "huge": (513, 4096)}
        return {name: range(least, most + 1) for name, (least, most) in ends.items()}

    def tier(self, tokens: int) -> tuple[str, Tier]:
        starts = {name: counts.start for name, counts in self.tiers().items()}
        reached = (name for name, n in (starts | {"huge": self.huge_from}).items() if n <= tokens)
        return [(name, tier) for name in reached if (tier := getattr(self, name))][-1]

    def down_tier(self, tokens: int) -> tuple[str, Tier]:
        """The same for down. Where `large` serves past its range, a second window reads all the
        weights again. Until it would be half full, `huge`'s grouped form is quicker."""
        name, tier = self.tier(tokens)
        first_window = max(self.window_tokens, self.tiers()["large"][-1])
        is_just_past = first_window < tokens <= self.window_tokens * 3 // 2
        if self.huge and not tier.grouped and is_just_past:
            return "huge", self.huge
        return name, tier
