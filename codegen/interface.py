"""What a dispatcher and its kernels must agree on, declared once in an `interface.toml`.

[constants]            # NAME in interface.py, and kName in interface.hpp
tile_tokens = { value = 64, type = "u32", means = "Cached tokens that a stage holds." }

[entries.decode]       # The parameters, in order: C++'s list, and Python's DecodeArguments
q = "const u8*"
cache = "..."          # Stands for those of [groups.cache], or else of [entries.cache]
"""

import functools
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from . import TEMPLATES


@dataclass(frozen=True)
class Constant:
    value: int
    means: str
    type: str = "int"


@dataclass(frozen=True)
class Interface:
    namespace: str
    constants: Mapping[str, Constant]
    entries: Mapping[str, Mapping[str, str]]  # For each kind of entry point, its parameters' types.

    def __getitem__(self, constant: str) -> int:
        return self.constants[constant].value

    @property
    def types(self) -> set[str]:
        return {kind for parameters in self.entries.values() for kind in parameters.values()}


@functools.cache
def interface(folder: str) -> Interface:
    """That of `templates/<folder>/`."""
    document = tomllib.loads((TEMPLATES / folder / "interface.toml").read_text(encoding="utf-8"))
    constants = {name: Constant(**keys) for name, keys in document.get("constants", {}).items()}
    entries = document.get("entries", {})
    lists = entries | document.get("groups", {})

    def spliced(parameters: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        for name, kind in parameters.items():
            yield from spliced(lists[name]) if kind == "..." else [(name, kind)]

    whole = {name: dict(spliced(parameters)) for name, parameters in entries.items()}
    return Interface(document["namespace"], constants, whole)
