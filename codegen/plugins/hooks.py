"""Attaches to an engine, and notices when it is not the engine that a hook was written for."""

import ast
import contextlib
import copy
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .router import Router, StrictError

ESSENTIAL = ("mla_decode_fwd", "fused_moe")  # The engines run on no aiter without them.
_LITERALS = (str, int, float)


@contextlib.contextmanager
def attaching(router: Router, name: str, tested: str, *, optional: bool = False) -> Iterator[None]:
    """If what it surrounds fails to find its hook, `name` stays with the engine.

    An `optional` function is one that some versions of aiter lack, or keep elsewhere.
    """
    try:
        yield
    except StrictError:
        raise
    except Exception as error:  # Importing a part of aiter may compile, and so fail in any way.
        if optional and isinstance(error, ImportError | AttributeError):
            router.summary.leave(name, f"this aiter lacks it: {error}")
        else:
            reason = f"its hooks differ from those of {router.engine} {tested}: {error}"
            router.leave(name, reason, is_fault=True)


def has_aiter(router: Router) -> bool:
    if not (found := find_spec("aiter")):
        reason = "aiter is not installed, and the plugin takes only calls that are meant for it"
        router.leave("everything", reason, is_fault=True)
    return bool(found)


def require_unchanged(digest: str, *functions: Callable[..., Any]) -> None:
    """For code of the engine's that we replace: only the version that we read is safe to skip."""
    if (found := fingerprint(*functions)) != digest:
        names = " or ".join(function.__qualname__ for function in functions)
        raise ValueError(f"{names} has changed (fingerprint {found}, not {digest})")


def fingerprint(*functions: Callable[..., Any]) -> str:
    """A digest of their syntax, which comments, layout and Python's version leave alone."""
    trees = (ast.parse(textwrap.dedent(inspect.getsource(function))) for function in functions)
    words = [
        (type(node).__name__, [v for _, v in ast.iter_fields(node) if isinstance(v, _LITERALS)])
        for tree in trees
        for node in ast.walk(tree)
    ]
    return hashlib.sha256(repr(words).encode()).hexdigest()[:12]


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back once somebody has imported a module. It imports nothing, not even its parents."""
    if name in sys.modules:
        return callback(sys.modules[name])
    top, *rest = name.split(".")
    spec = find_spec(top)
    for part in rest:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is None:
        raise ModuleNotFoundError(f"there is no module {name}")
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.callbacks.setdefault(name, []).append(callback)


class _Watcher:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.callbacks or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        loader: Any = spec.loader

        def execute(module: ModuleType) -> None:
            loader.exec_module(module)
            for callback in self.callbacks[name]:
                callback(module)

        spec.loader = copy.copy(loader)
        vars(spec.loader)["exec_module"] = execute
        return spec


_WATCHER = _Watcher()
