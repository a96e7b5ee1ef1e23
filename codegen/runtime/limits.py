"""A bound on a family's specs, by which an error can tell that no spec would serve a call."""

from collections.abc import Mapping
from typing import Any, NamedTuple


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


FUNCTIONS = {"ceil_div": ceil_div, "min": min, "max": max}


class Limit(NamedTuple):
    formula: str  # A spec key, or arithmetic on several.
    allowed: range | tuple[object, ...]
    target: str | None = None  # If it applies to only one.
    where: Mapping[str, object] = {}  # The values of other keys, if it applies to only those.
    given: Mapping[str, int] = {}  # What else the formula names, such as a hint's default.
    reason: str = ""  # If there is one, the formula is a condition that must hold.

    def breach(self, keys: Mapping[str, Any], target: str) -> str | None:
        """How a spec with these keys breaks this limit, if it does."""
        if self.target not in (None, target) or not self.where.items() <= keys.items():
            return None
        try:
            value = eval(self.formula, {"__builtins__": FUNCTIONS}, {**keys, **self.given})
        except NameError:  # The spec leaves a key at its default.
            return None
        except ZeroDivisionError:
            return f"{self.formula} divides by zero"
        if self.reason:
            return None if value else f"{self.reason} ({self.formula})"
        if value in self.allowed:
            return None
        case = ", ".join(f"{key} = {one}" for key, one in {**self.where, **self.given}.items())
        when = f" on {target}" * bool(self.target) + f" with {case}" * bool(case)
        return f"{self.formula} is {value!r}, but must be {self._expected}{when}"

    @property
    def _expected(self) -> str:
        allowed = self.allowed
        if not isinstance(allowed, range):
            return " or ".join(map(repr, allowed))
        step = f"a multiple of {allowed.step} " if allowed.step > 1 else ""
        return f"{step}from {allowed[0]} to {allowed[-1]}"
