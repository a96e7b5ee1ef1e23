"""Makes a dispatcher an operation: checked, replayed, and a torch.library custom op to tracers."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from .checks import E8M0_DTYPES, FP4_DTYPES
from .replay import Function, replayer
from .usage import Usage, tensors_among

Dispatcher = TypeVar("Dispatcher", bound=Function)

_SCHEMA_TYPES = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    bool: "bool",
    str: "str",
    str | None: "str?",
}


def operation(
    fake: Function,
    *results: str,
    mutates: Sequence[str] = (),
    laid_out: Sequence[str] = (),
    destinations: Mapping[str, str | None] = {"out": None},
    drops_none: bool = False,
) -> Callable[[Dispatcher], Dispatcher]:
    """Decorates a dispatcher. Calls are replayed, so it must do all its work through its backend.

    Args:
        fake: takes every argument by name, and returns empty tensors as the dispatcher would return
            full ones.
        results: their names; a call may leave off the last few. A result named like an argument is
            that argument, where one is given.
        mutates: the arguments that are written, besides `destinations`. None may overlap another.
        laid_out: see `Usage`.
        destinations: each keyword that takes a tensor for a result, with the input that it may
            replace, element for element.
        drops_none: whether results that are None are left out of what the caller gets.
    """
    usage = Usage((*mutates, *destinations), destinations, tuple(laid_out))

    def decorate(dispatcher: Dispatcher) -> Dispatcher:
        eager = replayer(dispatcher, usage.check)

        @functools.wraps(dispatcher)
        def by_name(**arguments: Any) -> Any:
            return eager((), arguments, dispatcher)  # Subclasses have had their turn.

        traced = _traced(by_name, fake, results, usage)

        def public(*args: Any, **kwargs: Any) -> Any:
            # An op costs more than the dispatcher itself, so only those who watch get one: Dynamo,
            # dispatch modes, as of make_fx and torch.export, and subclasses that dispatch.
            if is_dynamo_compiling() or _len_torch_dispatch_stack():
                result = traced(*args, **kwargs)
            else:
                result = eager(args, kwargs, traced)
            return _without_none(result) if drops_none else result

        # Dynamo keeps graphs by code object, and would try one operation's guards on another.
        public.__code__ = public.__code__.replace(co_name=dispatcher.__name__)
        return cast(Dispatcher, functools.wraps(dispatcher)(public))

    return decorate


def custom_op(dispatcher: Dispatcher, *results: str) -> Callable[[Function], Dispatcher]:
    """`operation` as a decorator of the fake, which the public function replaces."""

    def decorate(fake: Function) -> Dispatcher:
        public = operation(fake, *results)(dispatcher)
        public.__module__ = fake.__module__  # where pickle will find it
        return public

    return decorate


def _traced(dispatcher: Function, fake: Function, results: Sequence[str], usage: Usage) -> Function:
    """`dispatcher` as a call of one of its ops, in the Python that Dynamo can follow."""
    name, parameters = dispatcher.__name__, inspect.signature(dispatcher, eval_str=True).parameters
    positional = [key for key, one in parameters.items() if one.kind is not one.KEYWORD_ONLY]
    defaults = {key: one.default for key, one in parameters.items() if one.default is not one.empty}
    lent = [key for key in usage.may_be if key in defaults]
    types = {k: _SCHEMA_TYPES[one.annotation] for k, one in parameters.items() if k not in lent}
    names = sorted(parameters)
    register = functools.partial(_register, dispatcher, fake, results, usage)
    allocating = register(name, types)
    lent_types = dict.fromkeys(lent, "Tensor" if len(lent) == 1 else "Tensor?")
    writing = register(f"{name}_out", types | lent_types) if lent else allocating

    def traced(*args: Any, **kwargs: Any) -> Any:
        if len(args) > len(positional):
            raise TypeError(f"{name}() takes at most {len(positional)} positional arguments")
        # torch 2.8's Dynamo takes every zip as strict, and `isinstance` no union.
        arguments = {**defaults, **{positional[i]: one for i, one in enumerate(args)}, **kwargs}
        if sorted(arguments) != names:
            raise TypeError(f"{name}() takes {', '.join(names)}, not {', '.join(arguments)}")
        usage.check_marks(arguments)  # An op may get views or copies, which lose them.
        outs = {key: arguments.pop(key) for key in lent}
        wanted = fake(**arguments)
        with torch.no_grad():  # As in an eager call, results have no gradient.
            inputs = {key: _as_bytes(arguments[key]) for key in types}
            op = allocating
            if tensors_among(outs):
                op, inputs = writing, {**inputs, **{key: _as_bytes(outs[key]) for key in lent}}
            if is_dynamo_compiling() and (originals := _aliased(inputs, usage)):
                inputs["_originals"] = originals
            made = op(*inputs.values())  # Dynamo refuses a strided tensor for a keyword `out`.
        given, made = {**arguments, **outs}, _as_tuple(made)
        found = tuple(
            _result(made[i], like, given.get(results[i]))
            for i, like in enumerate(_as_tuple(wanted))
        )
        return found if isinstance(wanted, tuple) else found[0] if found else None

    return traced


def _result(made: torch.Tensor, like: Any, given: Any) -> Any:
    if like is None or given is not None:
        return given
    return _as_dtype(made, like.dtype)


def _without_none(results: Any) -> Any:
    kept = tuple(one for one in _as_tuple(results) if one is not None)
    return kept if len(kept) > 1 else kept[0] if kept else None


def _aliased(inputs: Mapping[str, Any], usage: Usage) -> list[torch.Tensor]:
    """The written tensors, if one of them shares its storage with another argument.

    A compiler may give an op copies to write to, which would hide an overlap from its checks.
    """
    tensors = tensors_among(inputs)
    written = [tensors[key] for key in usage.written if key in tensors]
    read = [one for key, one in tensors.items() if key not in usage.written]
    return written if written and _shared_storages(written, read).shape[0] else []


def _register(
    dispatcher: Function,
    fake: Function,
    results: Sequence[str],
    usage: Usage,
    name: str,
    types: Mapping[str, str],
) -> Function:
    """An op has a fixed number of results and may not return an input. Empty tensors fill in."""
    written = [key for key in usage.written if key in types]

    def as_op(function: Function) -> Function:
        def run(*values: Any) -> Any:
            arguments = dict(zip(types, values, strict=False))
            if function is dispatcher and len(values) > len(types) and values[-1]:
                given = [key for key in written if arguments[key] is not None]
                originals = dict(zip(given, values[-1], strict=True))
                if any(originals[key].data_ptr() != arguments[key].data_ptr() for key in given):
                    usage.check(arguments | originals)
            made = dict(zip(results, _as_tuple(function(**arguments)), strict=False))
            first = next(iter(tensors_among(arguments).values()))
            new = [
                (
                    made[key]
                    if made.get(key) is not None and arguments.get(key) is None
                    else first.new_empty(0)
                )
                for key in results
            ]
            return tuple(new) if len(new) > 1 else new[0] if new else None

        return run

    takes = [
        f"{kind.replace('Tensor', f'Tensor(a{i}!)') if key in written else kind} {key}"
        for i, (key, kind) in enumerate(types.items())
    ]
    takes += ["Tensor[]? _originals=None"] if written else []
    schema = f"({', '.join(takes)}) -> ({', '.join(['Tensor'] * len(results))})"
    return _define(name, schema, as_op(dispatcher), as_op(fake), written)


def _define(
    name: str, schema: str, real: Function, fake: Function, written: Sequence[str] = ()
) -> Function:
    namespace = _free_namespace(name)
    op = torch.library.custom_op(f"{namespace}::{name}", real, mutates_args=written, schema=schema)
    op.register_fake(fake)
    return getattr(getattr(torch.ops, namespace), name).default


def _free_namespace(name: str) -> str:
    """The package's name, numbered if an earlier import under that name already has the op."""
    stem = "wavesmith_" + re.sub(r"\W", "_", __name__.rsplit(".", 2)[0], flags=re.ASCII)
    candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    return next(one for one in candidates if not hasattr(getattr(torch.ops, one), name))


def _as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    if result is None:
        return ()
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def _as_bytes(value: Any) -> Any:
    """Inductor fails on a mutating op with an E8M0 input, and torch cannot clone packed FP4."""
    is_packed = isinstance(value, torch.Tensor) and value.dtype in (*E8M0_DTYPES, *FP4_DTYPES)
    return _as_dtype(value, torch.uint8) if is_packed else value


def _as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _count_shared(written: list[torch.Tensor], read: list[torch.Tensor]) -> torch.Tensor:
    def sharing(pairs: Iterable[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
        return [a for a, b in pairs if a.untyped_storage() is b.untyped_storage()]

    with_written = sharing(itertools.permutations(written, 2))
    for tensor in with_written:
        # Inductor copies such a view, and drops its offset unless this guard makes it a constant.
        int(tensor.storage_offset())
    return written[0].new_empty(len(with_written + sharing(itertools.product(written, read))))


# Dynamo cannot ask about storage, but it knows the length of an op's result.
_shared_storages = _define(
    "_shared_storages", "(Tensor[] written, Tensor[] read) -> Tensor", _count_shared, _count_shared
)
