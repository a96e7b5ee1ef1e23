"""The simulator notices when any one needed wait or barrier is taken out of MLA decode."""

import itertools
from pathlib import Path, PurePath

import pytest

from codegen.families.mla.inputs import make_inputs
from codegen.simulator import Fault
from tests.mla.support import decode, spec_text, variant

SYNC = Path(__file__).parents[2] / "templates/targets/gfx950/sync.hpp"


def is_written_out(kernel, wait):
    """One of clang's may also bear the line of a primitive that it follows."""
    number = int(kernel.source_lines(wait)[0].split(":")[1])
    return "s_waitcnt" in SYNC.read_text().splitlines()[number - 1]


def is_needed(wait, kernel):
    """Judged from the code alone. Some waits have nothing to wait for, and are left out."""
    files = [PurePath(line).name.split(":")[0] for line in kernel.source_lines(wait)]
    ours = files[:1] == ["sync.hpp"]
    if wait.mnemonic == "s_barrier":
        return True
    if "vmcnt" in wait.text:
        # clang cannot count the copies, so its own waits for loads overlap each other.
        caller = next((file for file in files if file != "sync.hpp"), None)
        return ours and caller in ("main_loop.hpp", "ring.hpp") and is_written_out(kernel, wait)
    if ours:  # Before a barrier: it is needed if a write to LDS is still open.
        earlier = reversed(kernel.instructions[: kernel.instructions.index(wait)])
        still_open = itertools.takewhile(
            lambda other: "lgkmcnt" not in other.text and "branch" not in other.text, earlier
        )
        writes = (other for other in still_open if other.mnemonic.startswith("ds_write"))
        # A producer marks holes several tiles ahead, so later waits cover that write too.
        return any("producer.hpp" not in str(kernel.source_lines(write)) for write in writes)
    return "lgkmcnt(14)" not in wait.text  # clang's most; a full counter stalls issue anyway.


@pytest.mark.slow
@pytest.mark.parametrize(
    "heads, kv_dtype, waves, paged",
    [
        (16, "fp8_e4m3", 8, False),
        (16, "fp8_e4m3", 8, True),
        (16, "fp8_e4m3", 4, False),
        (16, "mxfp4", 12, False),
        (64, "fp8_e4m3", 8, True),  # The wide loop.
    ],
)
def test_deleting_a_needed_wait_or_barrier_is_a_fault(
    generate_package, heads, kv_dtype, waves, paged
):
    spec = variant(heads=heads, kv_dtype=kv_dtype)
    package = generate_package(spec_text(spec, waves=waves, workgroups=3))
    inputs = make_inputs(spec, [70, 0, 800, 200], paged=paged)
    *_, (record,) = decode(package, inputs)
    waits = [each for each in record.by_instruction if each.mnemonic in ("s_waitcnt", "s_barrier")]
    needed = [wait for wait in waits if is_needed(wait, record.kernel)]
    assert len(needed) > 25 and sum("vmcnt" in wait.text for wait in needed) >= 2

    def survives(wait):
        try:
            decode(package, inputs, patch=lambda kernel: kernel.without(wait))
        except Fault:
            return False
        return True

    assert [f"{wait.text} at {wait.source}" for wait in needed if survives(wait)] == []
