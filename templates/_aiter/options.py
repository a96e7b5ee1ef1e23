"""aiter's enums, and the refusal of options that we lack."""

import enum
from collections.abc import Callable
from typing import Any, NoReturn

from .._runtime.checks import UnsupportedError


# The values are aiter's, whose own enums and plain integers are accepted as well.
class ActivationType(enum.IntEnum):
    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2


class QuantType(enum.IntEnum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5


def plain(option: object) -> object:
    """The value of an enum, whoever defined it."""
    return option if type(option) is int else getattr(option, "value", option)


def require(name: str, value: object, *allowed: object, why: str = "") -> None:
    if value not in allowed:
        only = " or ".join(map(repr, allowed)) + (f" ({why})" if why else "")
        raise UnsupportedError(f"{name} is {value!r}, but only {only} is supported")


def require_absent(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise UnsupportedError(f"{name} is given, but only None is supported")


def refusing(family: str) -> Callable[..., Any]:
    """What stands for the function of a shadowed family."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            f"this needs the built-in {family}, which a family in --templates shadows; "
            "rename that one and generate again"
        )

    return refuse
