"""Breaks the long lines of generated Python that black does not format."""

import re
from collections.abc import Iterator

_COLUMNS = 100
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|[][(){} ]""")


def fold(text: str) -> str:
    """Each long line must be a whole statement or item. It is broken only inside brackets."""
    return "\n".join(piece for line in text.split("\n") for piece in _fold_line(line))


def _fold_line(line: str) -> Iterator[str]:
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    start, lead = 0, ""
    spaces = list(_spaces(line)) if len(line) > _COLUMNS else []
    while len(lead) + len(line) - start > _COLUMNS:
        fitting = [one for one in spaces if start < one[0] <= start + _COLUMNS - len(lead)]
        if not fitting:
            break
        # The best break is late in the line, at the least depth, and after a comma.
        late = [one for one in fitting if one[0] - start > _COLUMNS // 3] or fitting
        at, _ = max(late, key=lambda one: (-one[1], line[one[0] - 1] == ",", one[0]))
        yield lead + line[start:at]
        start, lead = at + 1, indent
    yield lead + line[start:]


def _spaces(line: str) -> Iterator[tuple[int, int]]:
    """The position and depth of each that lies in brackets and in no string."""
    depth = 0
    for token in _TOKEN.finditer(line):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == " " and depth > 0:
            yield token.start(), depth
