"""The formulas in which a manifest gives shapes, launch sizes, conditions and dtypes."""

import ast
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..runtime.limits import FUNCTIONS
from ..schema import Invalid

_compile = functools.cache(compile)
_LONGEST = 300
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


class Use(NamedTuple):
    """One mention of a name or a word in a formula."""

    role: str  # "number", "compared" (for equality) or "result" (a dtype).
    name: str | None
    word: str | None = None  # The word that `name` is compared with, or that is the result.


@dataclass(frozen=True)
class Formula:
    text: str  # Python that holds nothing but arithmetic and logic, so a dispatcher can print it.
    uses: tuple[Use, ...] = ()

    def __str__(self) -> str:
        return self.text

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(use.name for use in self.uses if use.name))

    def value(self, values: Mapping[str, object]) -> Any:
        code = _compile(self.text, "<formula>", "eval")
        return eval(code, {"__builtins__": FUNCTIONS}, dict(values))

    def evaluate(self, values: Mapping[str, object]) -> int:
        return int(self.value(values))

    def testing_for_none(self, tensors: Collection[str]) -> str:
        """Its text, with each of `tensors` standing for whether it is given."""

        class Rewriter(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                given = ast.Compare(node, [ast.IsNot()], [ast.Constant(None)])
                return given if node.id in tensors else node

        return ast.unparse(Rewriter().visit(ast.parse(self.text, mode="eval")))


@dataclass(frozen=True)
class FormulaKind:
    gives_dtype: bool = False
    expected = (
        "a whole number, or a formula in quotes of names, + - * // %, ceil_div, min, max, "
        "comparisons, and, or, not, and if ... else"
    )

    def parse(self, value: object) -> Formula:
        if type(value) not in (int, str) or len(text := " ".join(str(value).split())) > _LONGEST:
            raise Invalid(f"use {self.expected}")
        try:
            tree = ast.parse(text, mode="eval").body
            uses = _dtype_uses(tree) if self.gives_dtype else _uses(tree)
            return Formula(ast.unparse(tree), tuple(dict.fromkeys(uses)))
        except (SyntaxError, ValueError):
            raise Invalid(f"use {self.expected}") from None


def _uses(*nodes: ast.expr) -> Iterator[Use]:
    """Raises ValueError unless each node is a formula whose value is a number."""
    for node in nodes:
        match node:
            case ast.Constant(value) if type(value) is int:
                pass
            case ast.Name(name):
                yield Use("number", name)
            case ast.BinOp(
                left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv() | ast.Mod(), right
            ) | ast.Call(ast.Name("ceil_div" | "min" | "max"), [left, right], []):
                yield from _uses(left, right)
            case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [ast.Constant(str(word))]):
                yield Use("compared", name, word)
            case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq()], [ast.Name(other)]):
                yield from (Use("compared", name), Use("compared", other))
            case ast.Compare(left, operators, others) if all(
                isinstance(one, (ast.Eq, ast.NotEq, *_ORDERS)) for one in operators
            ):
                yield from _uses(left, *others)
            case ast.BoolOp(_, operands):
                yield from _uses(*operands)
            case ast.UnaryOp(ast.Not(), operand):
                yield from _uses(operand)
            case ast.IfExp(test, body, orelse):
                yield from _uses(body, test, orelse)
            case _:
                raise ValueError(node)


def _dtype_uses(node: ast.expr) -> Iterator[Use]:
    match node:
        case ast.Constant(str(word)):
            yield Use("result", None, word)
        case ast.Name(name):
            yield Use("result", name)
        case ast.IfExp(test, body, orelse):
            yield from (*_dtype_uses(body), *_uses(test), *_dtype_uses(orelse))
        case _:
            raise ValueError(node)
