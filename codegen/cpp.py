"""Tells C++'s comments from its literals and words."""

import re

LITERAL = r"""R"(?P<tag>\w*)\((?s:.*?)\)(?P=tag)"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
WORD = r"""\d[\w.]*(?:'\w+)+|(?:(?!R")\w)+"""  # A quote in a number separates its digits.


def blank_comments(text: str, keep: tuple[str, ...] = ()) -> str:
    """With a space for each comment, but for those that start with one of `keep`."""

    def replace(match: re.Match[str]) -> str:
        return match[0] if match["code"] or match[0].startswith(keep) else " "

    return re.sub(rf"(?P<code>{LITERAL}|{WORD})|//.*|/\*(?s:.*?)\*/", replace, text)
