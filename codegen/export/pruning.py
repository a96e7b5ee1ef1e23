"""Leaves out of a submission's kernels what its launches do not need. It has little room."""

import re
from collections.abc import Collection

from .sources import HEADING

# The symbol of an entry point for one range of sizes starts and ends with these two arguments.
_ENTRY = re.compile(r"^WS_[A-Z_]+\((\w+), ([a-z]\w*), .*\)\n", re.MULTILINE)
_FUNCTION = re.compile(r"WS_DEVICE [^(]*?(\w+)\(")
_OTHER_DEFINITION = re.compile(r"^(class|struct|enum|using|constexpr) ", re.MULTILINE)


def prune(kernels: str, symbols: Collection[str]) -> str:
    def if_launched(entry: re.Match[str]) -> str:
        siblings = [symbol for symbol in symbols if symbol.startswith(f"{entry[1]}_")]
        is_unused = siblings and not any(symbol.endswith(f"_{entry[2]}") for symbol in siblings)
        return "" if is_unused else entry[0]

    files = _ENTRY.sub(if_launched, f"{kernels}\n").split(HEADING)
    return HEADING.join(file for file in files if not _is_uncalled(file, files)).strip()


def _is_uncalled(file: str, files: Collection[str]) -> bool:
    """Whether it holds only functions of the target that no other file names."""
    names = _FUNCTION.findall(file)
    if not file.startswith("templates/targets/") or not names or _OTHER_DEFINITION.search(file):
        return False
    return not any(name in other for name in names for other in files if other is not file)
