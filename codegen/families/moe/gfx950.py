"""One stage's shape on gfx950. `templates/moe/gfx950/` has the terms."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from ...arithmetic import ceil_div, round_up
from ...family import Objection
from ...targets import Target
from .spec import MoeSpec
from .tiling import SLICE_COLUMNS, Tiling, usual_run

_STEP_ELEMS = 256
_MOST_ROWS = {"gate_up": 144, "down": 160}
_MOST_DIRECT_ROWS = 32  # Longer blocks pass through LDS in gate_up.
_MOST_SHORT_ROWS = 64  # As in the kernels' `has_long_blocks`.
_CHUNK_TOKENS = 1024
_SHORT_RUN = 24  # The longest mean run that direct blocks suit.
_DOWN_WAVES = 7  # The most whose step of weights fits in the 256 lines that a CU has in flight.
_MOST_HELD = 208  # Registers of loads in flight. Past this clang spills, whatever the budget.

# Up to these, loading x as bf16 and sorting in every workgroup cost less than a launch.
_MOST_ROUTED_TOKENS = 128
_MOST_ROUTED_ROWS = 48
_MOST_ROUTED_EXPERTS = 512
_ALWAYS_ROUTED_TOKENS = 32  # Here that is worth giving up direct blocks for.
_MOST_SET_TOKENS = 512  # For the same sort in a launch of its own.


def _down_waves(spec: MoeSpec, rows: int, tokens: int) -> int:
    """Waves take turns at the sums, and a count that leaves no turn empty saves time."""
    steps, copies = ceil_div(spec.intermediate, _STEP_ELEMS), max(_CHUNK_TOKENS // tokens, 1)
    is_long = rows > _MOST_SHORT_ROWS
    if is_long and spec.a_dtype == "mxfp4" and steps > 2 and not spec.bias:
        return _DOWN_WAVES - 1  # The lines of h that it prefetches take a wave's place.
    counts = (_DOWN_WAVES - 1, _DOWN_WAVES + is_long)
    return next((count for count in counts if count % (copies * steps) == 0), _DOWN_WAVES)


@dataclass(frozen=True)
class Gfx950Tiling(Tiling):
    """The down stage always has two steps of weights in flight, whatever `depth` says."""

    tokens: int  # The most in the tier; the last tier has no limit.

    tile_rows = 16
    packs_activations = True
    tiers = ("small", "medium", "large", "huge")

    @classmethod
    def candidates(
        cls, spec: MoeSpec, target: Target, stage: str, tokens: int, given: Mapping[str, int]
    ) -> Iterator["Gfx950Tiling"]:
        rows = min(round_up(usual_run(spec, tokens), cls.tile_rows), _MOST_ROWS[stage])
        waves = [2 * target.simds, target.simds]
        if stage == "down":
            waves[0] = _down_waves(spec, rows, tokens)
        elif _ALWAYS_ROUTED_TOKENS < tokens <= _SHORT_RUN * spec.experts / spec.top_k:
            # With few blocks and a wave to spare for it, a shared expert does not add a round.
            rows, waves = _MOST_DIRECT_ROWS, [3 * target.simds, *waves]
        for depth, count, fewer in product((2, 1), waves, range(0, rows, cls.tile_rows)):
            shape = {"rows": rows - fewer, "waves": count, "depth": depth, **given}
            yield cls(spec, target, stage, tokens=tokens, **shape)

    @classmethod
    def few_tokens(cls, spec: MoeSpec) -> int:
        return _MOST_SET_TOKENS if spec.experts <= _MOST_ROUTED_EXPERTS else 0

    @property
    def members(self) -> Mapping[str, int]:
        optional = {"loaders": self._loaders, "routed_tokens": self.routes * self.tokens}
        shape = {"rows": self.rows, "waves": self.waves, "depth": self.depth}
        return shape | {name: value for name, value in optional.items() if value}

    @property
    def workgroups(self) -> int:
        if self.stage == "gate_up":
            return self.target.compute_units
        return round_up(self.spec.hidden // SLICE_COLUMNS, self.target.dies)

    @property
    def chunk_tokens(self) -> int:
        return _CHUNK_TOKENS

    @property
    def routes(self) -> bool:
        return (
            self.stage == "gate_up"
            and (self.tokens <= _ALWAYS_ROUTED_TOKENS or self.rows > _MOST_DIRECT_ROWS)
            and self.tokens <= _MOST_ROUTED_TOKENS
            and self.rows <= _MOST_ROUTED_ROWS
            and self.spec.experts <= _MOST_ROUTED_EXPERTS
            and self.waves > self.target.simds
        )

    @property
    def lds_bytes(self) -> int:
        """Without the router's few KiB, beside which short blocks leave ample room."""
        if self.stage == "down":
            return (self.chunk_tokens + self.waves) * (SLICE_COLUMNS + 4) * 4
        if not self._loaders:
            return 0
        scales = round_up(self.rows, self._loaders * self.target.wave_lanes) * 8
        return 2 * (self.rows * (self._pieces * 8 + 2) * 16 + scales)

    def objections(self) -> Iterator[Objection]:
        yield from super().objections()
        if self.stage == "down":
            return
        if (held := self.depth * self._step_registers) > _MOST_HELD:
            remedy = f"the steps in flight would take {held} registers of {_MOST_HELD}"
            yield Objection("depth", f"{remedy}; use fewer rows or less depth")
        if (self.depth - 1) * self._step_loads > (most := self.target.max_loads_in_flight):
            yield Objection("depth", f"a wave can count only {most} loads; use less depth")

    @property
    def _slices(self) -> int:
        return 2 if self.stage == "gate_up" else 1

    @property
    def _tiles(self) -> int:
        return self.rows // self.tile_rows

    @property
    def _loaders(self) -> int:
        """With none, each wave loads the rows that it multiplies."""
        if self.routes:
            return 2 * min(self._tiles, 2)
        return 2 * (self.stage == "gate_up" and self.rows > _MOST_DIRECT_ROWS and self.waves > 2)

    @property
    def _pieces(self) -> int:
        """Of 16 bytes, in a block of the rows as they are multiplied."""
        return 4 if self.spec.a_dtype == "bf16" else 1

    @property
    def _scale_loads(self) -> int:
        """For one slice in one step. Only whole tiles of shuffled scales come four at a time."""
        width = self.spec.hidden if self.stage == "gate_up" else self.spec.intermediate
        return 1 if self.spec.layout == "shuffled" and width % _STEP_ELEMS == 0 else 4

    @property
    def _step_weights(self) -> int:
        return self._slices * (16 + self._scale_loads)

    @property
    def _loader_turns(self) -> int:
        return self._tiles * (4 if self.routes else self._pieces) * 2 // self._loaders

    @property
    def _step_registers(self) -> int:
        if self._loaders:
            return max(self._step_weights, 4 * self._loader_turns + 4)
        return self._step_weights + self._tiles * (8 * self._pieces + 1)

    @property
    def _step_loads(self) -> int:
        weights = self._slices * (4 + self._scale_loads)
        if self._loaders:
            return max(weights, self._loader_turns + 2)
        return weights + self._tiles * (2 * self._pieces + 1)

    def _registers(self) -> int:
        sums = (self._tiles + self.spec.bias) * self._slices * 8
        held, widens = self.depth * self._step_registers, self.spec.a_dtype == "bf16"
        if self.stage == "down":
            steps = self._step_weights + self._step_registers
            # Whole pairs of steps make the simplest loop.
            uneven = self.spec.intermediate % (2 * _STEP_ELEMS) > 0 or self.spec.bias
            return sums + steps + 64 * widens + 34 + 4 * self._tiles * uneven
        if self._loaders:
            multiplier = sums + self.depth * self._step_weights + 32 * widens
            return max(multiplier, held + self._loader_turns) + 44
        return sums + held + 32 * widens + 30
