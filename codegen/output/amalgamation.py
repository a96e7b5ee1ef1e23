"""Joins kernel files and their headers into one text that reads from top to bottom."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from ..runtime.source import BANNER, LOCAL_INCLUDE

HEADING = "// ======== "

_PREAMBLE = ("//", "#pragma once", "#include")
_MACRO = re.compile(r"(?m)^#define (\w+)")
_EITHER = re.compile(r"(?m)^#if (\w+)\n((?:(?!#).*\n)*)#else\n((?:(?!#).*\n)*)#endif\n")
_ENTRY = re.compile(r"(?m)^WS_KERNEL.* WS_ENTRY\((\w+)\)")


def amalgamate(
    sources: Iterable[Path],
    rename: Callable[[str], str] = str,
    symbols: Collection[str] | None = None,
) -> str:
    """Each file once, after those that it includes, under a heading that names its template.

    With `symbols`, a header of entry points is left out if it defines none of them, and so
    is the branch of an `#if` that a number in the kernel's file rules out.
    """
    lines: list[str] = []
    seen: set[Path] = set()
    macros: list[str] = []
    for source in sources:
        lines += (f"#undef {macro}" for macro in macros)
        macros = _MACRO.findall(source.read_text(encoding="utf-8"))
        wanted = symbols and {symbol.removeprefix(f"{source.stem}_") for symbol in symbols}
        own = "\n".join(_lines(source, seen, wanted))
        lines.append(_decided(own, source) if symbols else own)
        # Entry points that kernels share the text of stand once for each kernel.
        seen = {path for path in seen if "#pragma once" in path.read_text(encoding="utf-8")}
    text = "\n".join(lines)
    text = re.sub(f"(?m)(?<=^{HEADING}).*", lambda template: rename(template[0]), text)
    return re.sub(r"\n{3,}", "\n\n", text).strip()


def _decided(text: str, source: Path) -> str:
    numbers = dict(re.findall(r"(?m)^#define (\w+) (\d+)\b", source.read_text(encoding="utf-8")))

    def branch(either: re.Match[str]) -> str:
        return either[0] if either[1] not in numbers else either[2 + (numbers[either[1]] == "0")]

    return _EITHER.sub(branch, text)


def _lines(path: Path, seen: set[Path], wanted: Collection[str] | None) -> Iterator[str]:
    if path.resolve() in seen:
        return
    seen.add(path.resolve())
    text = path.read_text(encoding="utf-8")
    banner = BANNER.match(text)
    assert banner, f"{path} was not generated"
    template, lines = banner["template"], text[banner.end() :].splitlines()
    for line in itertools.takewhile(lambda line: not line or line.startswith(_PREAMBLE), lines):
        if included := _included(path, line):
            yield from _lines(included, seen, wanted)
    if wanted and (entries := set(_ENTRY.findall(text))) and entries.isdisjoint(wanted):
        return
    yield from ("", HEADING + template)
    for line in lines:
        if included := _included(path, line):
            # One that follows code may depend on it, so it stays in place.
            if header := list(_lines(included, seen, wanted)):
                yield from (*header, "", HEADING + template)
        elif line != "#pragma once":
            yield line


def _included(path: Path, line: str) -> Path | None:
    include = LOCAL_INCLUDE.match(line)
    return path.parent / include[1] if include and (path.parent / include[1]).is_file() else None
