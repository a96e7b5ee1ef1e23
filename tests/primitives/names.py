"""The names that each target's headers declare."""

import re
from pathlib import Path

from codegen.runtime.source import flatten
from codegen.targets import TARGETS

HEADERS = Path(__file__).parents[2] / "templates" / "targets"

# clang-format starts a line with whatever is declared directly in a namespace.
_DECLARATIONS = [
    r"^(?:constexpr |WS_YIELDS )?(?:WS_DEVICE|constexpr) [^=(\n]*?(\w+)(?:\(| =)",
    r"^constexpr .*, (\w+) =",
    r"^(?:template <.*> )?(?:using|enum class|class|struct|namespace) (?:alignas\(.*?\) )?(\w+)",
    r"^#define (?!WS_NAMES|WS_SUMS|WS_TILE)(\w+)",  # Those only spell out wgmma's operands.
]


def names_of(target):
    text = flatten(HEADERS / f"{target}.hpp")
    text = re.sub(
        r"^(namespace (?!ws\b)(\w+)) \{.*?^\}  // namespace \2", r"\1", text, flags=re.M | re.S
    )
    found = {name for pattern in _DECLARATIONS for name in re.findall(pattern, text, re.M)}
    return found - {"ws", *re.findall(r"^#undef (\w+)", text, re.M)}


def portable_names():
    return set.intersection(*map(names_of, TARGETS))
