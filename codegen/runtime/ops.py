"""Lets tracers see a dispatcher as a torch.library custom op, at no cost to eager calls."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from .checks import E8M0_DTYPES, FP4_DTYPES
from .replay import Function, replayer

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_SCHEMA_TYPES = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
}


def custom_op(
    dispatcher: Callable[Parameters, Result], *results: str
) -> Callable[[Function], Callable[Parameters, Result]]:
    """Decorates a fake implementation of `dispatcher`, and gives the public function in its place.

    The fake takes every argument by name, and returns empty tensors as the dispatcher would return
    full ones. `results` names them; a call may leave off the last few. A result named like an
    argument is that argument, where one is given. Only an argument named `out` is written to.
    Repeated calls are replayed, so `dispatcher` must do all its work through its backend.
    """

    def decorate(fake: Function) -> Callable[Parameters, Result]:
        eager = replayer(dispatcher)

        @functools.wraps(dispatcher)
        def by_name(**arguments: Any) -> Any:
            return eager((), arguments, dispatcher)  # Subclasses have had their turn.

        traced = _traced(by_name, fake, results)

        @functools.wraps(dispatcher)
        def public(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            # An op costs more than the dispatcher itself, so only those who watch get one: Dynamo,
            # dispatch modes, as of make_fx and torch.export, and subclasses that dispatch.
            if is_dynamo_compiling() or _len_torch_dispatch_stack():
                return traced(*args, **kwargs)
            return eager(args, kwargs, traced)

        public.__module__ = fake.__module__  # where pickle will find it
        return public

    return decorate


def _traced(dispatcher: Function, fake: Function, results: Sequence[str]) -> Function:
    """`dispatcher` as a call of one of its ops, in the Python that Dynamo can follow."""
    name, parameters = dispatcher.__name__, inspect.signature(dispatcher, eval_str=True).parameters
    positional = [key for key, one in parameters.items() if one.kind is not one.KEYWORD_ONLY]
    defaults = {key: one.default for key, one in parameters.items() if one.default is not one.empty}
    types = {key: _SCHEMA_TYPES[one.annotation] for key, one in parameters.items() if key != "out"}
    register = functools.partial(_register, dispatcher, fake, results)
    allocating = register(name, types)
    writing = register(f"{name}_out", types | {"out": "Tensor(a!)"}) if "out" in defaults else None

    def traced(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(positional):
            raise TypeError(f"{name}() takes at most {len(positional)} positional arguments")
        arguments = {**defaults, **dict(zip(positional, args, strict=False)), **kwargs}
        out = arguments.pop("out", None) if writing else None
        wanted = fake(**arguments)
        with torch.no_grad():  # As in an eager call, results have no gradient.
            inputs = {key: _as_bytes(value) for key, value in arguments.items()}
            made = (
                allocating(**inputs)
                if writing is None or out is None
                else writing(**inputs, out=out)
            )
        given = {**arguments, "out": out}
        found = tuple(
            _as_dtype(tensor, like.dtype) if given.get(key) is None else given[key]
            for key, tensor, like in zip(results, _as_tuple(made), _as_tuple(wanted), strict=False)
        )
        return found if isinstance(wanted, tuple) else found[0]

    return traced


def _register(
    dispatcher: Function,
    fake: Function,
    results: Sequence[str],
    name: str,
    types: Mapping[str, str],
) -> Function:
    """An op has a fixed number of results and may not return an input. Empty tensors fill in."""

    def as_op(function: Function) -> Function:
        def run(*values: Any) -> Any:
            arguments = dict(zip(types, values, strict=True))
            made = dict(zip(results, _as_tuple(function(**arguments)), strict=False))
            new = [
                made[key] if key in made and arguments.get(key) is None else values[0].new_empty(0)
                for key in results
            ]
            return tuple(new) if len(new) > 1 else new[0]

        return run

    takes = ", ".join(f"{kind} {key}" for key, kind in types.items())
    schema = f"({takes}) -> ({', '.join(['Tensor'] * len(results))})"
    namespace = _free_namespace(name)
    op = torch.library.custom_op(
        f"{namespace}::{name}",
        as_op(dispatcher),
        mutates_args=types.keys() & {"out"},
        schema=schema,
    )
    op.register_fake(as_op(fake))
    return getattr(getattr(torch.ops, namespace), name).default


def _free_namespace(name: str) -> str:
    """The package's name, numbered if an earlier import under that name already has the op."""
    stem = "wavesmith_" + re.sub(r"\W", "_", __name__.rsplit(".", 2)[0], flags=re.ASCII)
    candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    return next(one for one in candidates if not hasattr(getattr(torch.ops, one), name))


def _as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _as_bytes(value: Any) -> Any:
    """Inductor fails on a mutating op with an E8M0 input, and torch cannot clone packed FP4."""
    is_packed = isinstance(value, torch.Tensor) and value.dtype in (*E8M0_DTYPES, *FP4_DTYPES)
    return _as_dtype(value, torch.uint8) if is_packed else value


def _as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
