"""What the dispatcher needs of a plan."""

from typing import NamedTuple


class Plan(NamedTuple):
    options: bool  # Whether the entry points also take `OptionArguments`.
    threads: int
    lds_bytes: int  # Dynamic.
    workgroups: int  # The most; fewer are launched when the cache is too small to feed them.
    resident: int  # On each compute unit. They wait for each other, so all should run at once.
    row_groups: int
    gangs: bool  # Whether the sweeps over a request run side by side.
