"""How aligned a family's inputs must be, where its manifest does not say."""

import re

from .manifest import Manifest

WIDEST_ACCESS = 16  # In bytes.

_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")


def alignments(manifest: Manifest, code: str) -> dict[str, int]:
    """In bytes, given all the C++ that can name the operands. Any element is aligned for 1."""
    code = _COMMENT.sub(" ", code)
    return {
        name: tensor.alignment or (1 if _is_only_indexed(name, code) else WIDEST_ACCESS)
        for name, tensor in manifest.operands.items()
    }


def _is_only_indexed(name: str, code: str) -> bool:
    """Whether each use of the pointer takes an element by value or tests for null.

    Any other use might lead to a wide access, so what this does not recognise counts as one.
    """
    name = rf"(?<![.\w]){name}\b"
    if re.search(rf"(?<!&)&(?!&)[\s>()*]*{name}", code):  # An element's address, or a cast.
        return False
    harmless = (
        rf"{name}\s*(\[|\?|&&|[!=]=\s*nullptr)"
        rf"|([!*]|\bload_invariant\s*\()\s*{name}"
        rf"|\bif\s*\(\s*{name}\s*\)"
    )
    return not re.search(name, re.sub(harmless, " ", code))
