"""One stage's shape in one tier, and what it takes of each target's registers and LDS."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ...family import Objection
from ...targets import Target
from .spec import MoeSpec

SLICE_COLUMNS = 32


@dataclass(frozen=True)
class Tiling(ABC):
    spec: MoeSpec
    target: Target
    stage: str
    rows: int  # In a block.
    waves: int
    depth: int  # Steps that each wave keeps in flight.

    tile_rows: ClassVar[int]
    row_multiple: ClassVar[int] = 1  # If more, x and h lie padded in an order of the target's own.
    packs_activations: ClassVar[bool]
    tried: ClassVar[Mapping[str, Sequence[int]]] = {"waves": (4, 8), "depth": (1, 2, 3)}  # By tune.
    tiers: ClassVar[tuple[str, ...]] = ("small", "medium", "large")  # The last has no limit.

    @classmethod
    @abstractmethod
    def candidates(
        cls, spec: MoeSpec, target: Target, stage: str, tokens: int, given: Mapping[str, Any]
    ) -> Iterator["Tiling"]:
        """For up to `tokens` tokens and with the `given` hints, the best first."""

    @classmethod
    def few_tokens(cls, spec: MoeSpec) -> int:
        """The most that `prepare_few` takes, if the target has it."""
        return 0

    @property
    @abstractmethod
    def members(self) -> Mapping[str, int]:
        """Those of the kernels' `Tiling`."""

    @property
    def routes(self) -> bool:
        """Whether gate_up sorts the choices and quantises x itself, with no launch before it."""
        return False

    @property
    @abstractmethod
    def workgroups(self) -> int:
        """In the down stage, for each chunk of tokens."""

    @property
    @abstractmethod
    def chunk_tokens(self) -> int:
        """The most whose sums the down stage keeps in LDS."""

    @property
    def parts(self) -> int:
        """The most unfinished sums, each of a block by two slices, that workgroups exchange."""
        return 0

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave_lanes

    @property
    @abstractmethod
    def lds_bytes(self) -> int:
        """Of one workgroup."""

    def objections(self) -> Iterator[Objection]:
        """Their keys lack the tier and the stage."""
        target = self.target
        if self.rows % self.tile_rows:
            yield Objection("rows", f"use a multiple of {self.tile_rows} on {target.name}")
        budget = target.register_budget(self.threads // target.wave_lanes)
        if self._registers() > budget:
            remedy = f"a lane would need {self._registers()} registers of {budget}"
            yield Objection("rows", f"{remedy}; use fewer rows, fewer waves or less depth")
        if self.lds_bytes > target.lds_bytes:
            remedy = f"this needs {self.lds_bytes} bytes of LDS, of {target.lds_bytes}"
            yield Objection("depth", f"{remedy}; use fewer waves or less depth")

    @abstractmethod
    def _registers(self) -> int:
        """An estimate of what each lane needs."""


def usual_run(spec: MoeSpec, tokens: int) -> int:
    """The rows that, under even routing, nearly no expert exceeds."""
    mean = tokens * min(1, spec.top_k / spec.experts)
    return min(tokens, math.ceil(mean + 2 * math.sqrt(mean)))
