"""Sends each call of an engine to our kernel or to the engine's own, and remembers which."""

import functools
import logging
import os
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import torch

from .losses import find_loss
from .operations import Arguments, Operation, Refusal, aiter_operation
from .settings import Settings
from .signatures import signature_of
from .summary import Summary
from .supply import Fault, Postponed, Supply

Function = Callable[..., Any]

_MOST_KINDS = 4096
# The engine's original may call a function of aiter's that is hooked as well.
_is_falling_back = ContextVar("wavesmith_is_falling_back", default=False)


class StrictError(RuntimeError):
    """In strict mode, something would have stayed with the engine."""


class Router:
    def __init__(
        self, engine: str, settings: Settings, is_invariant: Callable[[], bool] = lambda: False
    ) -> None:
        """`is_invariant` tells whether the engine promises batch-invariant results."""
        self.engine, self.settings, self.is_invariant = engine, settings, is_invariant
        self.supply = Supply(settings, engine)
        self.summary = Summary(logging.getLogger(f"{engine.lower()}.wavesmith"))
        self._is_served: dict[Hashable, bool] = {}

    def call(self, operation: Operation, arguments: Arguments, original: Callable[[], Any]) -> Any:
        if _is_falling_back.get() or operation.name in self.settings.skipped:
            return original()
        kind = operation.name, *arguments, *map(_kind, arguments.values())
        is_served = self._is_served.get(kind)
        if is_served:
            try:
                return operation.run(self.supply.package, arguments)
            except (TypeError, ValueError):  # As for an odd address. Nothing has been launched.
                is_served = None
        if is_served is None:
            if len(self._is_served) >= _MOST_KINDS:
                self._is_served.clear()
            try:
                result = self._serve_first(operation, arguments)
                self._is_served[kind] = True
                return result
            except Refusal as refusal:
                self.leave(operation.name, str(refusal), is_fault=isinstance(refusal, Fault))
                if not isinstance(refusal, Postponed):
                    self._is_served.setdefault(kind, False)
        token = _is_falling_back.set(True)
        try:
            return original()
        finally:
            _is_falling_back.reset(token)

    def around(self, name: str) -> Function:
        """A hook for aiter's function `name`. It takes that function, and then its arguments."""
        self.summary.hooked.append(name)

        @functools.cache
        def inspected(original: Function) -> tuple[Operation, list[str]]:
            names, defaults = signature_of(name, original)
            return aiter_operation(name, defaults), names

        @torch.compiler.assume_constant_result  # It runs once, as Dynamo traces.
        def leave_traced() -> None:
            self.leave(name, "the engine calls it inside torch.compile")

        def hook(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                leave_traced()
                return original(*args, **kwargs)
            operation, names = inspected(original)
            if len(args) > len(names):
                self.leave(name, "this aiter's function does not name its parameters")
                return original(*args, **kwargs)
            arguments = dict(zip(names, args, strict=False), **kwargs)
            return self.call(operation, arguments, lambda: original(*args, **kwargs))

        return hook

    def leave(self, name: str, reason: str, *, is_fault: bool = False) -> None:
        if self.settings.strict:
            raise StrictError(
                f"WAVESMITH_PLUGIN is strict, and {name} would stay with {self.engine}: {reason}"
            ) from None
        self.summary.leave(name, reason, is_fault=is_fault)

    def log_summary(self, switch: str) -> None:
        """`switch` is the variable that makes the engine use aiter."""
        if self.settings.package:
            notes = [f"package: {self.settings.package}"]
        else:
            notes = [f"specs: {self.settings.specs} ({len(self.supply.written)} new)"]
        if self.settings.skipped:
            notes.append(f"WAVESMITH_SKIP: {', '.join(sorted(self.settings.skipped))}")
        if unknown := self.settings.skipped - set(self.summary.hooked):
            notes.append(f"WAVESMITH_SKIP names no hook with {', '.join(sorted(unknown))}")
        if os.environ.get(switch, "").lower() not in ("1", "true"):
            notes.append(f"{switch}=1 is not set, and most calls reach us only with it")
        self.summary.log(*notes)

    def _serve_first(self, operation: Operation, arguments: Arguments) -> Any:
        """Decides on a new kind of call, and makes it."""
        if not arguments.get("batch_invariant"):  # If it is, its size must not choose the kernel.
            if self.is_invariant():
                raise Refusal("the engine promises batch invariance, and this call cannot ask")
            self._refuse_loss(operation, arguments)
        sources = self.supply.sources(lambda package: operation.run(package, arguments))
        with self.supply.loading(sources):
            result = operation.run(self.supply.package, arguments)
        self.summary.serve(operation.name, (source.stem for source in sources))
        return result

    def _refuse_loss(self, operation: Operation, arguments: Arguments) -> None:
        try:
            loss = find_loss(operation.family, operation.sizes(arguments))
        except KeyError as error:
            raise Refusal(f"this aiter's function has no parameter {error}") from None
        if loss and not self.settings.all_sizes:
            raise Refusal(f"{loss}; WAVESMITH_ALL_SIZES=1 serves it anyway")


def _kind(value: Any) -> Hashable:
    """What a decision may depend on."""
    if isinstance(value, torch.Tensor):
        is_shuffled = getattr(value, "is_shuffled", None)
        return value.shape, value.stride(), value.dtype, value.device, is_shuffled
    return value if isinstance(value, Hashable) else repr(value)
