"""Joins kernel files and their headers into one text that reads from top to bottom."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from ..runtime.source import BANNER, LOCAL_INCLUDE

HEADING = "// ======== "

_PREAMBLE = ("//", "#pragma once", "#include")
_EITHER = re.compile(r"(?m)^#if (\w+) & (\d+)\n((?:(?!#).*\n)*)#else\n((?:(?!#).*\n)*)#endif\n")
_ENTRY = re.compile(r" WS_ENTRY\((\w+)\)")
_ENTRY_MACROS = re.compile(rf"{HEADING}templates/_device/entry.hpp\n(?s:.*?)(?={HEADING})")
_EMPTY_PART = re.compile(rf"(?m)^{HEADING}.*\n*(?={HEADING}|\Z)")
_REOPENED = re.compile(r"(?m)^}  // namespace (\S+)\n((?:\n|//.*\n)*)namespace \1 {\n")


def amalgamate(
    sources: Iterable[Path],
    rename: Callable[[str], str] = str,
    symbols: Collection[str] | None = None,
) -> str:
    """Each file once, after those that it includes, under a heading that names its template.

    A kernel's `entries/` follow its constants, as if they stood in its file. With `symbols`, those
    that define none of them are left out, and the others keep the macros that shorten their names.
    """
    parts: list[str] = []
    seen: set[Path] = set()
    macros: dict[str, str] = {}
    for source in sources:
        parts += (f"#undef {macro}" for macro in macros)
        macros = dict(re.findall(r"(?m)^#define (\w+) *(\w*)", source.read_text(encoding="utf-8")))
        wanted = symbols and {symbol.removeprefix(f"{source.stem}_") for symbol in symbols}
        text = "\n".join(_lines(source, seen, wanted))
        if "WS_NAME" in macros:
            text = _decided(text, macros)
            text = text if symbols else _spelled_out(text, macros["WS_NAME"])
        parts.append(text)
        seen = {path for path in seen if not _holds_entries(path)}  # Each kernel has its own.
    text = _EMPTY_PART.sub("", "\n".join(parts))
    text = re.sub(f"(?m)(?<=^{HEADING}).*", lambda template: rename(template[0]), text)
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _decided(text: str, macros: dict[str, str]) -> str:
    """Without the branch of each `#if` that a bit of a number in the kernel's file rules out."""

    def branch(either: re.Match[str]) -> str:
        if either[1] not in macros:
            return either[0]
        return either[3] if int(macros[either[1]], 0) & int(either[2]) else either[4]

    return _EITHER.sub(branch, text)


def _spelled_out(text: str, name: str) -> str:
    text = _ENTRY_MACROS.sub("", text).replace(f"#define WS_NAME {name}\n", "")
    return _REOPENED.sub(r"\2", _ENTRY.sub(rf"\n{name}_\1", text).replace("WS_NAME", name))


def _lines(path: Path, seen: set[Path], wanted: Collection[str] | None) -> Iterator[str]:
    if path in seen:
        return
    seen.add(path)
    text = path.read_text(encoding="utf-8")
    banner = BANNER.match(text)
    assert banner, f"{path} was not generated"
    heading, lines = ("", HEADING + banner["template"]), text[banner.end() :].splitlines()
    preamble = itertools.takewhile(lambda line: not line or line.startswith(_PREAMBLE), lines)
    for header in [*_includes(path, preamble), *_headers_of_entries(path)]:
        yield from _lines(header, seen, wanted)
    if wanted and _holds_entries(path) and set(_ENTRY.findall(text)).isdisjoint(wanted):
        return
    yield from heading
    for line in lines:
        if included := _includes(path, [line]):
            # One that follows code may depend on it, so it stays in place.
            if inner := list(_lines(included[0], seen, wanted)):
                yield from (*inner, *heading)
        elif line != "#pragma once":
            yield line


def _headers_of_entries(path: Path) -> Iterator[Path]:
    """They need none of the kernel's constants, so they can stand with its other headers."""
    for included in _includes(path, path.read_text(encoding="utf-8").splitlines()):
        if _holds_entries(included):
            yield from _headers_of_entries(included)
        elif _holds_entries(path):
            yield included


def _holds_entries(path: Path) -> bool:
    return path.parent.name == "entries"


def _includes(path: Path, lines: Iterable[str]) -> list[Path]:
    named = (path.parent / one[1] for one in map(LOCAL_INCLUDE.match, lines) if one)
    return [header.resolve() for header in named if header.is_file()]
