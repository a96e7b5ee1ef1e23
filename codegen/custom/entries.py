"""The entries of a `family.toml`. This is a public format: keys may be added, but never changed."""

import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from ..schema import Checked, Choice, Dtype, Flag, Integer, Invalid
from .formula import Formula, FormulaKind


class Element(NamedTuple):
    torch: str  # What is allocated.
    cpp: str
    packed: str | None = None  # torch's own dtype for such bytes, which is accepted too.


ELEMENTS = {
    "bf16": Element("bfloat16", "ws::bf16"),
    "fp16": Element("float16", "ws::u16"),
    "fp32": Element("float32", "float"),
    "fp8_e4m3": Element("float8_e4m3fn", "ws::u8"),
    "uint8": Element("uint8", "ws::u8"),
    "int32": Element("int32", "int"),
    "int64": Element("int64", "ws::i64"),
    "mxfp4": Element("uint8", "ws::u8", "float4_e2m1fn_x2"),
    "e8m0": Element("uint8", "ws::u8", "float8_e8m0fnu"),
}
DTYPE = Dtype(*ELEMENTS)


class Text:
    expected = "text without double quotes or backslashes"

    def parse(self, value: object) -> str:
        if not isinstance(value, str) or {'"', "\\"} & set(value):
            raise Invalid(f"use {self.expected}")
        text = " ".join(value.split())  # A no-break space is a space too.
        if control := next((each for each in text if unicodedata.category(each) == "Cc"), None):
            raise Invalid(f"remove the control character U+{ord(control):04X}")
        return text


def _number(value: Any, minimum: float = -math.inf) -> float:
    if type(value) not in (int, float) or not abs(value) < 3e38:
        raise Invalid("use a finite number, without quotes")
    if value < minimum:
        raise Invalid(f"use at least {minimum}")
    return float(value)


class _NumberOrFlag:
    expected = "a finite number, or true or false"

    def parse(self, value: object) -> float:
        return value if isinstance(value, bool) else _number(value)


class _Tolerance:
    expected = "a number, or a table of one for each dtype"

    def parse(self, value: object) -> dict[str, float]:
        table = value if isinstance(value, dict) else dict.fromkeys(ELEMENTS, value)
        return {str(DTYPE.parse(dtype)): _number(one, minimum=0) for dtype, one in table.items()}


class _DtypeFormula:
    expected = f"{DTYPE.expected}, the name of a parameter, or a choice by if ... else"

    def parse(self, value: object) -> Formula:
        if not isinstance(value, str):
            raise Invalid(f"use {self.expected}")
        try:
            value = repr(DTYPE.parse(value))
        except Invalid:
            if "fnuz" in value:
                raise
        try:
            return FormulaKind(gives_dtype=True).parse(value)
        except Invalid:
            raise Invalid(f"use {self.expected}") from None


def _formulas(lengths: range) -> Checked:
    return Checked(
        f'a list of {lengths[0]} to {lengths[-1]} sizes, such as ["rows", 8]',
        lambda value: isinstance(value, list) and len(value) in lengths,
        lambda value: tuple(map(FormulaKind().parse, value)),
    )


_SIZES = Checked(
    "a table of sizes, such as { tokens = 300 }", lambda value: isinstance(value, dict)
)
_NAMES = Checked(
    'a list of names, such as ["x", "x_stride0"]',
    lambda value: isinstance(value, list) and all(isinstance(one, str) for one in value),
    tuple,
)


@dataclass(frozen=True)
class Variable:
    """A parameter, a size or a hint."""

    kind: Integer | Choice | Flag
    default: Any  # None if it has none.
    doc: str = ""
    label: str | None = None  # What stands for a parameter in a kernel's name.
    given_by: str | None = None  # The optional input that a parameter is read from.
    required: bool | str = False  # Whether a call must state a size: always, or with this input.

    @property
    def options(self) -> tuple[object, ...]:
        """Its values, unless it takes a range."""
        if isinstance(self.kind, Integer):
            return ()
        return self.kind.options if isinstance(self.kind, Choice) else (False, True)

    @property
    def type_name(self) -> str:
        return type(self.options[0]).__name__ if self.options else "int"


@dataclass(frozen=True, kw_only=True)
class Tensor:
    """As `[scratch]` declares it."""

    dtype: Annotated[Formula, _DtypeFormula()]
    shape: Annotated[tuple[Formula, ...], _formulas(range(9))]
    doc: Annotated[str, Text()] = ""

    @property
    def variables(self) -> list[str]:
        return [name for formula in (*self.shape, self.dtype) for name in formula.names]

    def canonical_dtype(self, parameters: Mapping[str, Any]) -> str:
        return str(DTYPE.parse(self.dtype.value(parameters)))

    def element(self, parameters: Mapping[str, Any]) -> Element:
        return ELEMENTS[self.canonical_dtype(parameters)]


@dataclass(frozen=True, kw_only=True)
class Operand(Tensor):
    """One that a caller sees."""

    tolerance: Annotated[Mapping[str, float] | None, _Tolerance()] = None  # By dtype.
    strided: Annotated[bool, Flag()] = False
    alignment: Annotated[int | None, Choice(1, 2, 4, 8, 16, 32, 64)] = None  # In bytes.
    when: Annotated[Formula | None, FormulaKind()] = None


@dataclass(frozen=True, kw_only=True)
class Input(Operand):
    mutable: Annotated[bool, Flag()] = False
    optional: Annotated[bool, Flag()] = False

    @property
    def may_be_none(self) -> bool:
        return self.optional or self.when is not None


@dataclass(frozen=True, kw_only=True)
class Output(Operand):
    may_be: Annotated[str | None, Text()] = None  # An input that it may replace.
    partial: Annotated[bool, Flag()] = False  # Whether the kernel may leave some of it alone.


@dataclass(frozen=True, kw_only=True)
class Scalar:
    default: Annotated[float, _NumberOrFlag()]
    doc: Annotated[str, Text()] = ""

    @property
    def type_name(self) -> str:
        return type(self.default).__name__


@dataclass(frozen=True, kw_only=True)
class Variant:
    """An entry point. A call takes the first whose `when` holds."""

    when: Annotated[Formula | None, FormulaKind()] = None
    verify: Annotated[Mapping[str, int] | None, _SIZES] = None  # Sizes that reach it.


@dataclass(frozen=True, kw_only=True)
class Launch:
    grid: Annotated[tuple[Formula, ...], _formulas(range(1, 4))]
    threads: Annotated[Formula, FormulaKind()]
    lds_bytes: Annotated[Formula, FormulaKind()] = Formula("0")  # noqa: RUF009
    counters: Annotated[Formula | None, FormulaKind()] = None
    urgent: Annotated[tuple[str, ...], _NAMES] = ()
    starts_early: Annotated[bool, Flag()] = False
