"""What the dispatcher needs of a plan."""

from typing import NamedTuple


class Plan(NamedTuple):
    workgroups: int = 0  # The most, under one FP8 scale. The others take one for each tile.
