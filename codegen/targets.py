"""Hardware facts that plans depend on."""

from dataclasses import dataclass

from .arithmetic import ceil_div


@dataclass(frozen=True)
class Target:
    name: str
    wave_lanes: int
    group_waves: int  # Those that issue an MMA together: a warpgroup, on sm_90.
    compute_units: int
    simds: int  # Per compute unit.
    dies: int  # XCDs, under the released name.
    lds_bytes: int  # Per compute unit, and the most that one workgroup may take.
    registers: int  # Per lane, shared by the waves on one SIMD.
    max_loads_in_flight: int  # The largest count that a wave can wait for.
    most_registers: int  # For one lane.
    dynamic_lds: bool  # Whether a launch must ask for the LDS behind `shared_memory`.
    clusters: bool = False  # Whether workgroups can be launched to share their LDS.
    bulk_copies: bool = False  # Whether one lane can start a copy of a whole tile.

    @property
    def xcds(self) -> int:
        """Chiplets, each with its own L2. Workgroups go to them round-robin."""
        return self.dies

    def register_budget(self, waves: int) -> int:
        """For each lane, when `waves` waves share a compute unit."""
        return min(self.most_registers, self.registers // ceil_div(waves, self.simds))


GFX950 = Target(
    name="gfx950",
    wave_lanes=64,
    group_waves=1,
    compute_units=256,
    simds=4,
    dies=8,
    lds_bytes=160 * 1024,
    registers=512,
    max_loads_in_flight=63,
    most_registers=512,
    dynamic_lds=False,
)

SM_90 = Target(
    name="sm_90",
    wave_lanes=32,
    group_waves=4,
    compute_units=132,
    simds=4,
    dies=1,
    lds_bytes=227 * 1024,
    registers=512,
    max_loads_in_flight=63,
    most_registers=255,
    dynamic_lds=True,
    clusters=True,
    bulk_copies=True,
)

TARGETS = {target.name: target for target in [GFX950, SM_90]}
DEFAULT_TARGET = GFX950

# How many clusters of each size run at once. None may straddle two of the chip's eight GPCs, whose
# sizes differ from card to card.
SM_90_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 29, 5: 21, 6: 17, 7: 14, 8: 13}
