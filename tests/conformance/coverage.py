"""Which evidence stands behind each instruction of the generated kernels.

`python -m tests.conformance.coverage` rewrites the list in docs/conformance.md.
"""

import functools
import os
import re
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from codegen.simulator import compile_kernel
from codegen.simulator.toolchain import find_toolchain
from tests.isa.features import features
from tests.isa.tables import ROWS

from . import aiter_cases, triton_cases

ROOT = Path(__file__).parents[2]
DOCUMENT = ROOT / "docs/conformance.md"
SOURCES = sorted((ROOT / "generated").glob("**/gfx950/*.hip"))
CASES = [*triton_cases.CASES, *aiter_cases.CASES]
_LIST = re.compile(r"(?s)(?<=<!-- list -->\n).*(?=<!-- end of list -->)")

# A process remembers what each case executed, so tests with this mark share one.
needs_outside_cases = pytest.mark.xdist_group("outside")


def for_each_generated_source(function):
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # the work is in clang and llvm-objdump
        return list(pool.map(function, SOURCES))


def used_by_generated_kernels():
    return _used_under(find_toolchain())


@functools.cache
def _used_under(_toolchain):
    def texts(source):
        code = compile_kernel(source)
        return {one.text for symbol in code.symbols for one in code.kernel(symbol).instructions}

    return set().union(*map(features, set().union(*for_each_generated_source(texts))))


def executed_by_outside_binaries():
    return set().union(*(case.executed for case in CASES))


def without_evidence(used):
    """Those of `used` that neither an outside binary nor a row of tests/isa executes."""
    from_pseudocode = set().union(*(features(row.text) for row in ROWS))
    return sorted(used - executed_by_outside_binaries() - from_pseudocode)


def current_document():
    used = used_by_generated_kernels()
    rest = sorted(used - executed_by_outside_binaries())
    summary = (
        f"The generated kernels use {len(used)} instructions and modifiers. Outside binaries "
        f"execute {len(used) - len(rest)} of them.\nThese rest on the pseudocode alone:\n\n"
    )
    listed = textwrap.fill(", ".join(rest), 96, initial_indent=" " * 4, subsequent_indent=" " * 4)
    text = f"{summary}{listed}\n\n"
    return _LIST.sub(lambda _: text, DOCUMENT.read_text())


if __name__ == "__main__":
    DOCUMENT.write_text(current_document())
