"""One way to run MLA in a workgroup, and what it takes. `mla/problem.hpp` has the terms."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ...arithmetic import ceil_div
from ...family import Objection
from ...interface import interface
from ...planning import Footprint, hinted
from ...targets import Target
from .spec import MlaHints, MlaSpec

TILE_TOKENS, GROUP_ROWS = interface("mla")["tile_tokens"], interface("mla")["group_rows"]


@dataclass(frozen=True)
class Tiling(ABC):
    MOST_STAGES: ClassVar[int]  # Without a hint.
    EXTRA_WAVES: ClassVar[int] = 0  # Producers that `waves` does not count.
    WIDE: ClassVar[str] = ""  # For a wide main loop, its folder in `sm_90/wide/`.

    spec: MlaSpec
    target: Target
    row_groups: int
    waves: int
    stages: int

    @classmethod
    def candidates(cls, spec: MlaSpec, target: Target, hints: MlaHints) -> Iterator["Tiling"]:
        """Those that agree with the hints: the fewest sweeps first, then the most stages."""
        needed = ceil_div(spec.heads * spec.max_q_len, GROUP_ROWS)
        for groups in hinted(hints.row_groups, [n for n in (4, 2, 1) if n < 2 * needed]):
            for waves in hinted(hints.waves, cls.wave_counts(spec, groups)):
                for stages in hinted(hints.stages, range(cls.MOST_STAGES, 1, -1)):
                    yield cls(spec, target, groups, waves, stages)

    @staticmethod
    def wave_counts(spec: MlaSpec, row_groups: int) -> Sequence[int]:
        """The values of `waves` to try, the best first."""
        return (8, 4)

    @property
    @abstractmethod
    def waves_per_row(self) -> int: ...

    @property
    @abstractmethod
    def footprint(self) -> Footprint: ...

    @property
    def is_specialised(self) -> bool:
        return self.waves > self.row_groups * self.waves_per_row

    @property
    def gangs(self) -> bool:
        """Whether the sweeps over a request run side by side."""
        return False

    @property
    def half_partials(self) -> bool:
        return False

    @property
    def sweep_cost(self) -> int:
        """In tiles, of going on to another sweep. With any, the schedule tries to avoid that."""
        return 0

    @property
    def tile_tokens(self) -> int:
        return TILE_TOKENS

    @property
    def main_loop(self) -> str:
        return "main_loop.hpp"

    @property
    def extras(self) -> dict[str, int]:
        """The members of the C++ `Tiling` that differ from their defaults."""
        defaults = {"tile_tokens": TILE_TOKENS, "gangs": False, "half_partials": False}
        defaults |= {"sweep_cost": 0}
        return {key: getattr(self, key) for key in defaults if getattr(self, key) != defaults[key]}

    @property
    def threads(self) -> int:
        return (self.waves + self.EXTRA_WAVES) * self.target.wave_lanes

    @property
    def attention_bytes(self) -> int:
        """The LDS of `MergeStorage` and `ScheduleStorage`."""
        return 48 + 4 * self.target.wave_lanes + (16 if self.sweep_cost else 0)

    def objections(self) -> Iterator[Objection]:
        multiple = self.waves_per_row * (32 if self.spec.kv_dtype == "mxfp4" else 16)
        if self.spec.kv_lora_rank % multiple:
            yield Objection("waves", f"they need a multiple of {multiple} latent channels; use 4")
            return
        lds = fewer_stages = Objection("stages", "use fewer stages")
        if replace(self, stages=2).footprint.lds_bytes > self.target.lds_bytes:
            remedy = "even two stages do not fit, so use fewer channels or a narrower dtype"
            lds = Objection("kv_lora_rank", remedy)
        yield from self.footprint.objections(
            self.target,
            self.target.register_budget(self.waves),
            lds=lds,
            registers=Objection("waves" if self.is_specialised else "row_groups", "use fewer"),
            loads=fewer_stages if self.footprint.lds_bytes <= self.target.lds_bytes else None,
        )
