"""The model's constants. docs/model.md gives their sources; core/abi.h mirrors their order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    """A GB/s is a byte per ns. The defaults stay as released; `MI355X` has the current fit."""

    clock_ghz: float = 2.4
    throttled_ghz: float = 1.6  # In dense GEMM.
    # The clock falls from one to the other between these fractions of the matrix cores' peak rate.
    throttle_onset: float = 0.25
    throttle_end: float = 0.4

    launch_ns: float = 2400  # An empty kernel.
    relaunch_ns: float = 500  # From a workgroup's end until another starts in its place.
    dispatch_cycles: float = 4  # For an XCD to start one wave.

    # From a load's issue until its data can be used, by where the line is found.
    l1_ns: float = 42
    l2_ns: float = 82
    mall_ns: float = 250
    hbm_ns: float = 370  # At the least.
    hbm_tail_ns: float = 40  # The mean of an exponential delay that each line adds to that.
    hbm_queue_ns: float = 30  # The further wait when HBM is half busy.

    xcd_gbps: float = 1330  # Between one L2 and the fabric, each way.
    fabric_gbps: float = 7500
    hbm_gbps: float = 6400
    atomic_gbps: float = 1300

    same_line_atomic_ns: float = 12
    write_back_ns: float = 230  # For which one buffer_wbl2 holds its L2.

    lds_cycles: float = 64  # Latency, beyond the cycles of the banks.
    scalar_load_cycles: float = 40  # On a hit.
    branch_cycles: float = 16  # If taken.
    barrier_cycles: float = 16  # After the last wave arrives.
    code_line_cycles: float = 64  # To fetch 128 bytes of code that a CU has not yet run.
    vector_memory_issue_cycles: float = 8

    write_through_ns: float = 340  # Until an sc1 store is acknowledged.
    signal_ns: float = 900  # From a signal's issue until that of the poll which finds it.
    dirty_bytes: float = 2 << 20  # An L2 writes its oldest dirty lines back beyond this.
    mall_tail_ns: float = 20  # The part of mall_ns that is the mean of an exponential delay.


MI355X = Hardware(throttle_onset=0.2)
