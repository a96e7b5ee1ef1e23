"""Validates a `family.toml`, noting every problem on the way."""

import dataclasses
import keyword
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import ABSENT
from ..runtime.limits import FUNCTIONS
from ..schema import Checked, Choice, Flag, Integer, Kind
from ..specs.tables import TableReader
from .consistency import faults
from .entries import DTYPE, Input, Launch, Output, Scalar, Tensor, Text, Variable, Variant
from .formula import Formula, FormulaKind
from .manifest import TARGET_FACTS, VERSION, Manifest

_SECTIONS = (
    *("parameters", "sizes", "hints", "inputs", "scalars", "outputs"),
    *("scratch", "derived", "variants"),
)
_RANGE_KEYS = {"min": Integer(0), "max": Integer(0), "multiple_of": Integer(1)}
_RESERVED = {
    *(*keyword.kwlist, *FUNCTIONS, *TARGET_FACTS),
    *("name", "objections", "manifest", "workloads", "tuning", "benchmark", "retired"),  # Specs.
    *("torch", "checks", "backend", "backend_for", "kernel", "Launch"),  # The dispatcher.
    *("isinstance", "object", "str", "tuple"),
    *("auto", "bool", "case", "char", "const", "default", "do", "double", "float", "int"),  # C++.
    *("long", "new", "short", "signed", "static", "switch", "this", "union", "unsigned", "ws"),
}


def name_objection(name: str) -> str | None:
    """Why `name` cannot be a name in specs, Python and C++ alike."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        return "use a name of letters, digits and underscores that starts with a letter"
    return "this name is reserved; choose another" if name in _RESERVED else None


def _are_choices(values: object) -> bool:
    if not isinstance(values, list) or not values:
        return False
    are_words = all(isinstance(one, str) and re.fullmatch("[a-z0-9_]+", one) for one in values)
    return are_words or all(type(one) is int and 0 <= one < 2**31 for one in values)


_CHOICES = Checked(
    "a list of whole numbers, or of words in lower-case letters, digits and underscores",
    _are_choices,
    lambda values: Choice(*values),
)
_LABEL = Checked(
    "lower-case letters, digits and underscores, or nothing between the quotes",
    lambda value: isinstance(value, str) and re.fullmatch("[a-z0-9_]*", value),
)


class _DtypeChoices(Choice):
    """A spec may use any spelling of a dtype, whichever one the manifest has."""

    def canonical(self, word: str) -> str:
        spelt = {DTYPE.parse(option): str(option) for option in self.options}
        return spelt.get(DTYPE.canonical(word), word)


class ManifestParser(TableReader):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path
        self._declared: dict[str, str] = {}  # The section of each name.

    def manifest(self, name: str, document: dict[str, Any], reference: Path) -> Manifest | None:
        """None if there are `problems`."""
        version = document.get("version", ABSENT)
        if type(version) is int and version > VERSION:
            self._note("version", version, f"this wavesmith reads version {VERSION}; upgrade it")
            return None
        self._value("version", version, Choice(VERSION))
        self._reject_unknown("", document, ["version", "summary", *_SECTIONS, "requires", "launch"])
        summary = self._value("summary", document.get("summary", name), Text())
        readers: dict[str, Callable[[str, Any], Any]] = {
            "parameters": self._parameter,
            "sizes": self._size,
            "hints": lambda key, table: self._variable(key, table, needs_default=True),
            "inputs": lambda key, table: self._record(key, table, Input),
            "scalars": lambda key, table: self._record(key, table, Scalar),
            "outputs": lambda key, table: self._record(key, table, Output),
            "derived": lambda key, text: self._value(key, text, FormulaKind()),
            "variants": lambda key, table: self._record(key, table, Variant),
            "scratch": lambda key, table: self._record(key, table, Tensor),
        }
        sections = {key: self._section(key, document.get(key, {}), readers[key]) for key in readers}
        if not document.get("inputs"):
            self._note("inputs", ABSENT, "missing; add at least one tensor under [inputs]")
        launch = self._record("launch", document.get("launch", {}), Launch)
        requires = self._requirements(document.get("requires", {}))
        if self.problems:
            return None
        manifest = Manifest(
            name, self.path, reference, summary, requires=requires, launch=launch, **sections
        )
        self._check_own_names(manifest)
        for fault in faults(manifest):
            self._note(*fault)
        return None if self.problems else _with_dtype_spellings(manifest)

    def _section(self, key: str, tables: Any, read: Callable[[str, Any], Any]) -> dict[str, Any]:
        if not self._is_table(key, tables):
            return {}
        for name in tables:
            if remedy := name_objection(name):
                self._note(f"{key}.{name}", ABSENT, remedy)
            if name == "out" and key != "outputs":
                self._note(f"{key}.{name}", ABSENT, "only an output may have this name; rename it")
            if (first := self._declared.setdefault(name, key)) != key:
                self._note(f"{key}.{name}", ABSENT, f"[{first}] has this name too; rename one")
        return {name: read(f"{key}.{name}", table) for name, table in tables.items()}

    def _record(self, key: str, table: Any, record: type) -> Any:
        fields = self._fields(key, table, record)
        return None if fields is None else record(**fields)

    def _requirements(self, table: Any) -> dict[Formula, str]:
        pairs = table.items() if self._is_table("requires", table) else ()
        return {
            self._value("requires", text, FormulaKind()): self._value("requires", reason, Text())
            for text, reason in pairs
        }

    def _parameter(self, key: str, table: Any) -> Variable | None:
        return self._variable(key, table, label=_LABEL, given_by=Text())

    def _size(self, key: str, table: Any) -> Variable | None:
        names_input = isinstance(table, dict) and isinstance(table.get("required"), str)
        required = Text() if names_input else Flag()
        size = self._variable(key, table, needs_default=True, least=0, required=required)
        if size and size.type_name != "int":
            self._note(key, table, "a size is a whole number; move this to [parameters]")
        return size

    def _variable(
        self, key: str, table: Any, needs_default: bool = False, least: int = 1, **extras: Kind
    ) -> Variable | None:
        if not self._is_table(key, table):
            return None
        default = table.get("default", ABSENT)
        extras["doc"] = Text()
        stated = {k: self._value(f"{key}.{k}", table[k], extras[k]) for k in extras if k in table}
        kind: Integer | Choice | Flag | None
        if "choices" in table:
            self._reject_unknown(f"{key}.", table, ["choices", "default", *extras])
            kind = self._value(f"{key}.choices", table["choices"], _CHOICES)
        elif isinstance(default, bool):
            self._reject_unknown(f"{key}.", table, ["default", *extras])
            kind = Flag()
        else:
            self._reject_unknown(f"{key}.", table, [*_RANGE_KEYS, "choices", "default", *extras])
            kind = self._range(key, {"min": least, "max": 2**31 - 1, "multiple_of": 1} | table)
        if kind is None:
            return None
        if default is ABSENT and not needs_default:
            return Variable(kind, None, **stated)
        return Variable(kind, self._value(f"{key}.default", default, kind), **stated)

    def _range(self, key: str, table: dict[str, Any]) -> Integer | None:
        limits = [self._value(f"{key}.{k}", table[k], kind) for k, kind in _RANGE_KEYS.items()]
        if None in limits:
            return None
        least, most, step = limits
        kind = Integer(least + -least % step, most - most % step, step)
        if kind.minimum > kind.maximum:
            self._note(key, ABSENT, "no number fits min, max and multiple_of; widen them")
            return None
        return kind

    def _check_own_names(self, manifest: Manifest) -> None:
        """The kernel's strides and counters have names that the manifest does not choose."""
        taken = {name: f"a stride of {of}" for name, (of, _) in manifest.strides.items()}
        taken |= {"counters": "launch.counters"} if manifest.launch.counters else {}
        for name in (name for name in taken if name in self._declared):
            remedy = f"{taken[name]} has this name; rename it"
            self._note(f"{self._declared[name]}.{name}", ABSENT, remedy)


def _with_dtype_spellings(manifest: Manifest) -> Manifest:
    uses = (use for tensor in manifest.tensors.values() for use in tensor.dtype.uses)
    chosen = {use.name for use in uses if use.role == "result"}
    parameters = {
        name: (
            dataclasses.replace(one, kind=_DtypeChoices(*map(str, one.options)))
            if name in chosen
            else one
        )
        for name, one in manifest.parameters.items()
    }
    return dataclasses.replace(manifest, parameters=parameters)
