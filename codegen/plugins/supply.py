"""Finds or makes the kernels that a call needs."""

import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from ..errors import UserError
from ..harness.package import import_package
from .operations import Refusal
from .settings import Settings

if TYPE_CHECKING:
    from .specialising import Specialiser

_SPEC = re.compile(r'^family = ".*', re.MULTILINE | re.DOTALL)
_CAPTURING = "its first call came during graph capture, when nothing may compile"


class Postponed(Refusal):
    """The same call could be served later, outside graph capture."""


class Fault(Refusal):
    """The call is supported, but its kernel could not be made."""


class Supply:
    """Nothing is generated or imported before the first call, which only workers make."""

    def __init__(self, settings: Settings, engine: str) -> None:
        self.settings, self.engine = settings, engine
        self.written: list[Path] = []  # Specs.
        self._loaded: set[Path] = set()  # Sources that have run, and so are compiled.
        self._broken: dict[Path, str] = {}  # Those that do not compile, and why.
        self._tried: dict[str, str] = {}  # For each spec, why asking for it again is futile.

    @functools.cached_property
    def package(self) -> ModuleType:
        if self.settings.package:
            return import_package(self.settings.package)
        return self._specialiser.package

    def sources(self, call: Callable[[ModuleType], object]) -> set[Path]:
        """The sources that `call` would launch, once it has them. Raises a Refusal otherwise."""
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if capturing and not self._loaded:
            raise Postponed(_CAPTURING)
        if isinstance(self._recording, str):
            raise Fault(self._recording)
        rehearsal = self._recording.Rehearsal()
        try:
            rehearsal.of(lambda: call(self.package))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, LookupError, AttributeError) as error:  # As from a view that fails.
            raise Refusal(f"its arguments are not as we expect: {error}") from None
        except (TypeError, ValueError) as error:
            if not (spec := _SPEC.search(str(error))):
                raise Refusal(str(error)) from None
            if self.settings.package:
                raise Refusal(f"WAVESMITH_PACKAGE lacks this spec:\n{spec[0]}") from None
            if capturing:
                raise Postponed(_CAPTURING) from None
            self._specialise(spec[0])
            return self.sources(call)
        sources = {launch.source for launch in rehearsal.launches}
        for source in sources & self._broken.keys():
            raise Fault(self._broken[source])
        if capturing and sources - self._loaded:
            raise Postponed(_CAPTURING)
        return sources

    @contextlib.contextmanager
    def loading(self, sources: set[Path]) -> Iterator[None]:
        """Surrounds a call's first run, which may compile. A failed build has launched nothing."""
        try:
            yield
        except RuntimeError as error:
            if type(error).__name__ != "BuildError":  # Each package has a class of its own.
                raise
            self._broken |= dict.fromkeys(sources - self._loaded, str(error))
            raise Fault(str(error)) from None
        self._loaded |= sources

    def _specialise(self, spec: str) -> None:
        if spec in self._tried:
            raise Fault(self._tried[spec])
        try:
            path = self._specialiser.add(spec, origin=f"a call that {self.engine} made")
        except (UserError, OSError) as error:
            self._tried[spec] = f"cannot specialise a kernel: {error}"
        else:
            self._tried[spec] = f"{path} was edited and no longer covers it; rename that file"
            self.written.append(path)

    @functools.cached_property
    def _specialiser(self) -> "Specialiser":
        from .specialising import Specialiser  # A committed package needs no jinja2 or black.

        return Specialiser(self.settings.specs)

    @functools.cached_property
    def _recording(self) -> ModuleType | str:
        """The package's module of that name, or why there is no package."""
        try:
            return importlib.import_module("._runtime.recording", self.package.__name__)
        except (UserError, OSError) as error:
            return f"cannot generate a package: {error}"
