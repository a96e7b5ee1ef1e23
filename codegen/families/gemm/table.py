"""What the dispatcher needs of a plan."""

from typing import NamedTuple


class Tiling(NamedTuple):
    rows: int  # Of the output, for one workgroup; likewise `cols`.
    cols: int
    splits: int  # Workgroups that share K.
    band: int
    threads: int
    fused: int  # Whether it quantises the activations itself, or a launch before it does.
    lds_bytes: int = 0  # Dynamic.

    @staticmethod
    def partition(m: int, most_rows: int, width: int, compute_units: int) -> tuple[int, int]:
        """The workgroups down of an elastic tiling that has `width` across, and their rows.

        As many as fit in the fewest rounds of the chip share the rows evenly, up to one for 16.
        The last takes what is left, which is more if that saves all the others a tile of 16 rows.
        """
        fewest_down = -(-m // most_rows)
        rounds = -(-fewest_down * width // compute_units)
        rows = -(-m // min(rounds * compute_units // width, -(-m // min(most_rows, 16))))
        down, whole = -(-m // rows), rows - rows % 16
        return down, whole if rounds > 1 and whole and 0 < m - down * whole <= 16 else rows


class Plan(NamedTuple):
    """A tiling for each range of M. A range holds the M in its name, and may end later."""

    m4: Tiling
    m16: Tiling
    m32: Tiling
    m64: Tiling
    m256: Tiling
    m1024: Tiling
    large: Tiling
    ends: tuple[int, ...] = (4, 16, 32, 64, 256, 1024)
    elastic: tuple[int, ...] = (0,) * 7  # Whether each tiling's `rows` is only the most.
    # Unless 0, a launch before prepares the activations, and these rows may replace a tiling's.
    prepared: tuple[int, ...] = (0,) * 7
    persistent: tuple[int, ...] = (0,) * 7  # Whether a workgroup takes several output tiles.
    # Past the first M of a pair and up to the second, the further rows get a launch of their own.
    tails: tuple[tuple[int, int], ...] = ()
    xcds: int = 1
    clusters: bool = False  # Whether splits meet in each other's LDS, and need no workspace.
    invariant: int = -1  # The index of the tiling that serves batch-invariant calls, if one can.

    @staticmethod
    def head(edge: int) -> int:
        """The rows before a tail: whole tiles of shuffled scales."""
        return edge - edge % 32

    @classmethod
    def ranges(cls, plain_a_scale: bool = False) -> dict[str, int | None]:
        """The M in each name. Plain `a_scale` beside shuffled weights has only the first few."""
        *names, last = cls._fields[: cls._fields.index("m32" if plain_a_scale else "large") + 1]
        return {name: int(name[1:]) for name in names} | {last: None}
