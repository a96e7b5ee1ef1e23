"""The names and defaults of the parameters of aiter's functions."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_SCALAR_TYPES = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}  # As schemas hold them.


class Signature(NamedTuple):
    positional: list[str]
    defaults: dict[str, Any]


def signature_of(name: str, function: Callable[..., Any]) -> Signature:
    """aiter hides many functions behind `*args`, which it passes to a torch op of that name."""
    parameters = inspect.signature(function).parameters.values()
    positional = [one.name for one in parameters if one.kind < one.VAR_POSITIONAL]
    if not positional and hasattr(torch.ops.aiter, name):
        return _of_schema(getattr(torch.ops.aiter, name).default._schema.arguments)
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    return Signature(positional, defaults)


def _of_schema(arguments: list[Any]) -> Signature:
    arguments = [one for one in arguments if one.name != "dummy"]  # aiter's wrapper adds that.
    defaults = {one.name: _default(one) for one in arguments if one.has_default_value()}
    return Signature([one.name for one in arguments if not one.kwarg_only], defaults)


def _default(argument: Any) -> Any:
    value = argument.default_value
    return _SCALAR_TYPES.get(value, value) if "ScalarType" in str(argument.real_type) else value
