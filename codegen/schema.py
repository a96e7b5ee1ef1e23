"""The kinds of value that a spec key can take.

A record declares its keys as `Annotated[type, kind]` fields of a frozen dataclass. Kinds return
only numbers, flags and their own strings, so no text from a spec reaches a template.
"""

import dataclasses
import difflib
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol


class Invalid(Exception):
    """A value is not of its key's kind. The message is the remedy."""


class Kind(Protocol):
    @property
    def expected(self) -> str:
        """What to write, as a noun phrase."""

    def parse(self, value: object) -> object:
        """The canonical, hashable form of `value`. Raises Invalid."""


@dataclass(frozen=True)
class Integer:
    minimum: int = 1
    maximum: int = 2**31 - 1
    multiple_of: int = 1

    @property
    def expected(self) -> str:
        noun = "a whole number" if self.multiple_of == 1 else f"a multiple of {self.multiple_of}"
        return f"{noun} from {self.minimum} to {self.maximum}"

    def parse(self, value: object) -> int:
        if type(value) is not int:
            hint = {str: ", without quotes", float: ", without a point"}.get(type(value), "")
            raise Invalid(f"use {self.expected}{hint}")
        if not self.minimum <= value <= self.maximum or value % self.multiple_of:
            raise Invalid(f"use {self.expected}")
        return value


@dataclass(frozen=True)
class Checked:
    """A kind that one test tells. `convert` may still raise Invalid, for a part of the value."""

    expected: str
    accepts: Callable[[Any], object]
    convert: Callable[[Any], Any] = lambda value: value

    def parse(self, value: object) -> Any:
        if not self.accepts(value):
            raise Invalid(f"use {self.expected}")
        return self.convert(value)


class Flag:
    expected = "true or false"

    def parse(self, value: object) -> bool:
        if not isinstance(value, bool):
            raise Invalid(f"use {self.expected}, without quotes")
        return value


class Choice:
    """One of a few numbers or words. Letter case and surrounding spaces do not matter."""

    def __init__(self, *options: str | int) -> None:
        self.options = options

    @property
    def expected(self) -> str:
        spelled = [f'"{o}"' if isinstance(o, str) else str(o) for o in self.options]
        return spelled[0] if len(spelled) == 1 else f"one of {', '.join(spelled)}"

    def parse(self, value: object) -> str | int:
        if isinstance(value, str):
            value = self.canonical(value.strip().lower().replace("-", "_"))
        for option in self.options:
            if type(option) is type(value) and option == value:
                return option
        raise Invalid(f"use {self.expected}")

    def canonical(self, word: str) -> str:
        return word


_DTYPE_SPELLINGS = {
    "bf16": ["bfloat16"],
    "fp16": ["float16", "half"],
    "fp32": ["float32", "float"],
    "fp8_e4m3": ["fp8", "e4m3", "e4m3fn", "fp8_e4m3fn", "float8_e4m3", "float8_e4m3fn"],
    "mxfp4": ["fp4", "fp4x2", "mx_fp4", "mxfp4_e2m1", "fp4_e2m1", "float4_e2m1fn_x2"],
}


class Dtype(Choice):
    """A choice among dtypes, which also takes the spellings of torch and the serving engines."""

    def canonical(self, word: str) -> str:
        word = word.removeprefix("torch.")
        if word.endswith("fnuz"):
            raise Invalid(f"fnuz is gfx942's FP8 and has other values; use {self.expected}")
        return next((name for name, other in _DTYPE_SPELLINGS.items() if word in other), word)


@dataclass(frozen=True)
class Key:
    kind: Kind
    required: bool


def keys_of(record: type) -> Mapping[str, Key]:
    """The keys that a record class declares, in its order."""
    annotations = typing.get_type_hints(record, include_extras=True)
    return {
        field.name: Key(
            kind=annotations[field.name].__metadata__[0],
            required=field.default is dataclasses.MISSING,
        )
        for field in dataclasses.fields(record)
    }


def values_of(kind: Kind) -> range | tuple[Any, ...]:
    """All that a spec key of this kind may be."""
    if isinstance(kind, Integer):
        return range(kind.minimum, kind.maximum + 1, kind.multiple_of)
    return kind.options if isinstance(kind, Choice) else (False, True)


def unknown_key_remedy(name: str, known: Iterable[str]) -> str:
    names = sorted(known)
    if not names:
        return "unknown key; remove it, as this table takes none"
    close = difflib.get_close_matches(name.lower()[:64], names, n=1)
    guess = f'did you mean "{close[0]}"? The' if close else "the"
    return f"unknown key; {guess} keys here are {', '.join(names)}"
