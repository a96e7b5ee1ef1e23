"""One way to run one projection in one tier, and what it takes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ...arithmetic import ceil_div, round_up
from ...family import Objection
from ...interface import interface
from ...planning import Footprint
from ...targets import Target
from . import table
from .spec import MoeSpec

SHARED = interface("moe")  # The constants that the kernels have too.
PANEL_COLUMNS = SHARED["panel_columns"]
TIERS = table.Plan.tiers()
MOST_BITSET_EXPERTS = 512  # A wave holds all their runs in its registers.


@dataclass(frozen=True)
class Tiling(ABC):
    spec: MoeSpec
    target: Target
    projection: str
    rows: int  # The most in an M tile.
    waves: int
    depth: int  # K tiles in flight.

    tile_rows: ClassVar[int]  # Of a row tile.
    row_multiple: ClassVar[int] = 1  # If more, x and h lie padded in an order of the target's own.
    thread_octets: ClassVar[int] = 1  # Of x, that each thread of `prepare` quantises.
    splits_k: ClassVar[bool] = False  # Whether grouped GEMMs do, and so take a workspace.
    copies_prepare: ClassVar[bool] = False  # Whether usual calls have `prepare_plain`.
    splits_m_tiles: ClassVar[bool] = False  # Whether down may, as each call decides.
    tried: ClassVar[Mapping[str, Sequence[int]]] = {"waves": (4, 8), "depth": (1, 2, 3)}  # By tune.
    tiers: ClassVar[tuple[str, ...]] = ("small", "medium", "large")  # The last has no limit.
    # Tiers that were released as the first of them. Its hints hold in the others unless they have
    # their own, and those for down keep the window, and so the LDS, that they were made for.
    sharing_tiers: ClassVar[tuple[str, ...]] = ()
    hinted_window: ClassVar[int]
    # Those in which a macro's bit says whether gate_up sorts for itself, and that bit.
    sorting_tiers: ClassVar[Mapping[str, int]] = {}

    @classmethod
    @abstractmethod
    def candidates(
        cls, spec: MoeSpec, target: Target, projection: str, tokens: int, given: Mapping[str, Any]
    ) -> Iterator["Tiling"]:
        """For up to `tokens` tokens and with the `given` hints, the best first."""

    @property
    @abstractmethod
    def footprint(self) -> Footprint: ...

    @property
    @abstractmethod
    def members(self) -> Mapping[str, int]:
        """Those of the kernels' `Tiling`."""

    @property
    @abstractmethod
    def workgroups(self) -> int:
        """In the down projection, for each window."""

    @property
    @abstractmethod
    def window_tokens(self) -> int:
        """The most whose outputs the down projection accumulates in LDS."""

    @property
    def grouped(self) -> bool:
        """Whether it is a plain grouped GEMM. If down is one, `combine` follows it."""
        return self.projection == "gate_up"

    @property
    def format_headers(self) -> Sequence[str]:
        """Those that only kernels of this format include."""
        return ()

    @property
    def shares_h_scales(self) -> bool:
        """Whether gate_up's waves pass h through memory, as a scale of it spans several of them."""
        return False

    @property
    def operand_bits(self) -> int:
        """Of an activation in scratch memory."""
        return self.spec.operand_bits

    @property
    def few_tokens(self) -> int:
        """The most that `prepare_few` takes, if the kernel has it."""
        return 0

    @property
    def sorted_tokens(self) -> int:
        """The most that gate_up sorts and quantises itself, if no launch prepares."""
        return 0

    @property
    def most_tokens(self) -> int:
        """That gate_up's tiling suits, if it may serve beyond its tier."""
        return 0

    @property
    def register_budget(self) -> int:
        return self.target.register_budget(self.threads // self.target.wave_lanes)

    @property
    def partials(self) -> int:
        """The most that its Stream-K workspace holds, each an M tile by two panels."""
        return 0

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave_lanes

    @property
    def k(self) -> int:
        return self.spec.live("hidden" if self.projection == "gate_up" else "intermediate")

    @property
    def row_elems(self) -> int:
        """K with its padding."""
        return self.spec.hidden if self.projection == "gate_up" else self.spec.intermediate

    def bitset_lds_bytes(self, tokens: int) -> int:
        """An odd number of words for each expert's bitset, a rank for each id, and a flag."""
        sets = round_up(self.spec.experts, self.target.wave_lanes) * (ceil_div(tokens, 32) | 1)
        return 4 * sets + 2 * SHARED["most_experts"] + 16

    def objections(self) -> Iterator[Objection]:
        """Their keys lack the tier and the projection."""
        if self.rows % self.tile_rows:
            yield Objection("rows", f"use a multiple of {self.tile_rows} on {self.target.name}")
        yield from self.footprint.objections(
            self.target,
            self.register_budget,
            lds=Objection("depth", "use fewer waves or less depth"),
            registers=Objection("rows", "use fewer rows, fewer waves or less depth"),
            loads=Objection("depth", "use less depth"),
        )


def sort_lds_bytes(target: Target) -> int:
    """The counting sort's: per expert four words and a byte for each wave, per wave four totals."""
    waves = SHARED["sort_threads"] // target.wave_lanes
    return SHARED["most_experts"] * (16 + waves) + 16 * waves


def usual_run(spec: MoeSpec, tokens: int, deviations: int = 2) -> int:
    """The rows that, under even routing, nearly no expert exceeds."""
    mean = tokens * min(1, spec.top_k / spec.experts)
    return min(tokens, math.ceil(mean + deviations * math.sqrt(mean)))
