"""The kernel sources of a generated package, and the part of their text that a compiler sees."""

import functools
import hashlib
import re
import runpy
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..cpp import LITERAL, WORD, blank_comments
from ..output.writer import write_package as write_package
from ..runtime.source import flatten

_SPEC = re.compile(r"^// Spec: (.*)", re.MULTILINE)
_LINE_DIRECTIVE = re.compile(r"^#line .*\n", re.MULTILINE)
# A directive ends with its line and minds its spaces, so it is one token.
_TOKEN = re.compile(rf"#.*|{LITERAL}|{WORD}|[-+*/%&|^<>=!:.]+|\S")
_SPACES = re.compile(rf"(?P<literal>{LITERAL})|\s+")


@dataclass(frozen=True)
class Source:
    """A file `<family>/<target>/<name>.hip` of a package."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def target(self) -> str:
        return self.path.parent.name

    @property
    def family(self) -> str:
        return self.path.parents[1].name

    @property
    def package(self) -> Path:
        return self.path.parents[2]

    def __str__(self) -> str:
        return self.path.relative_to(self.package).as_posix()

    @functools.cached_property
    def spec_files(self) -> list[str]:
        """There are none if it serves its whole family, as the MoE sort does."""
        return _SPEC.findall(self.path.read_text(encoding="utf-8"))

    def matches(self, name_filter: str) -> bool:
        return any(name_filter in name for name in (self.name, *self.spec_files))

    @functools.cached_property
    def text(self) -> str:
        return flatten(self.path)

    @functools.cached_property
    def flags(self) -> tuple[str, ...]:
        """Those that its own package is built with."""
        names = runpy.run_path(str(self.package / "_runtime" / "flags.py"))
        return tuple(names["NVCC_FLAGS" if self.target == "sm_90" else "DEVICE_FLAGS"])

    @functools.cached_property
    def digest(self) -> str:
        """Of the flags and the tokens. Comments, layout and the names of files do not count."""
        if re.search(r"__(LINE|FILE|FILE_NAME)__|__builtin_(LINE|FILE|COLUMN)", self.text):
            code = self.text
        else:  # In pieces, since most headers recur in every source.
            code = "".join(map(tokens, _LINE_DIRECTIVE.split(self.text)))
        return hashlib.sha256(repr((self.target, self.flags, code)).encode()).hexdigest()


def find_sources(package: Path, targets: Collection[str]) -> list[Source]:
    return [Source(path) for name in targets for path in sorted(package.glob(f"*/{name}/*.hip"))]


@functools.lru_cache(maxsize=1024)
def tokens(text: str) -> str:
    """One on each line."""
    code = blank_comments(text.replace("\\\n", ""))
    found = (token[0].rstrip() for token in _TOKEN.finditer(code))
    return "".join(_SPACES.sub(lambda match: match["literal"] or " ", t) + "\n" for t in found)
