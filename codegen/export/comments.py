"""Takes the comments and the layout out of C++, for a submission that has no room for them."""

import re

from ..cpp import LITERAL, blank_comments
from ..output.amalgamation import HEADING

_DIRECTIVE_OR_HEADING = r"(?:#|//)(?:\\\n|[^\n])*"
_OPERATOR = r"[-+*/%&|^!~?:<=>()\[\]{}]"
# Two operators could join into another, and 0xE + 1 into one number.
_BESIDE_OPERATOR = rf"(?<={_OPERATOR}) (?=\w)|(?<=[\w)\]])(?!(?<=[eEpP]) [-+]) (?={_OPERATOR})"
_BLANK = rf"(?P<blank>(?<=[,;]) | (?=\{{)|{_BESIDE_OPERATOR})"
_BREAK = r"(?P<last>[,{](?=\n *[^ #/\n])|;(?=\n *}))\n *"
_LITERAL_OR_BLANK = re.compile(f"{LITERAL}|{_DIRECTIVE_OR_HEADING}|{_BLANK}|{_BREAK}")


def without_comments(source: str) -> str:
    """The headings that name each file stay."""
    # A line that held only a comment is left with blanks, which tells it from an empty one.
    lines = blank_comments(source, keep=(HEADING,)).splitlines()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(one.rstrip() for one in lines if not one.isspace()))


def without_layout(source: str) -> str:
    """Drops indentation, empty lines, and the blanks and breaks that punctuation makes needless."""
    source = _LITERAL_OR_BLANK.sub(lambda m: "" if m["blank"] else m["last"] or m[0], source)
    return "\n".join(filter(None, map(str.lstrip, source.splitlines())))
