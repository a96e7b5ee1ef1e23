"""What a family's C++ does with its arguments: which it names, and how aligned each must be."""

import re

from ..cpp import blank_comments
from .manifest import Manifest

WIDEST_ACCESS = 16  # In bytes.
# A definition, or a header that is neither the family's own nor one of ours.
_MAY_BRING_A_MACRO = r'#\s*(define|include\s*"\.\./(?!\.\./(targets|quant|_device)/))'


def named_arguments(manifest: Manifest, before: str, bodies: str) -> list[str]:
    """Those in the text from a kernel's first signature on. A macro or an include may name any."""
    bodies = blank_comments(bodies)
    if re.search(_MAY_BRING_A_MACRO, before) or re.search(r"#\s*(define|include)", bodies):
        return manifest.arguments
    names = set(re.findall(r"(?<![.\w])\w+", bodies))
    return [name for name in manifest.arguments if name in names]


def alignments(manifest: Manifest, code: str | None) -> dict[str, int]:
    """In bytes, given all the C++ that can name the operands, if it is known. 1 is any element."""
    code = code and blank_comments(code)
    return {
        name: tensor.alignment or (1 if code and _is_only_indexed(name, code) else WIDEST_ACCESS)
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
