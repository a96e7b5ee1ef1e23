"""Shows a layer's calls to those who test or time it."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple


class Call(NamedTuple):
    name: str
    function: functools.partial[Any]  # With its arguments.
    result: Any


class Watched:
    """Stands in for a generated package. `run` makes each call, given its name."""

    def __init__(
        self,
        kernels: ModuleType,
        run: Callable[[str, Callable[[], Any]], Any] = lambda name, function: function(),
    ) -> None:
        self.calls: list[Call] = []
        self._kernels, self._run = kernels, run

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            function = functools.partial(getattr(self._kernels, name), *args, **kwargs)
            self.calls.append(Call(name, function, self._run(name, function)))
            return self.calls[-1].result

        return call

    def last(self, name: str) -> Call:
        return next(call for call in reversed(self.calls) if call.name == name)
