"""Each mechanism of the timing model, against what the ISA or a measurement by others says."""

import functools
from pathlib import Path

import pytest
import torch
from pytest import approx

from codegen.model import MI355X, Recording, estimate_launch, floor_us
from codegen.model.profile import cycles_by_line
from codegen.simulator import compile_kernel

KERNELS = Path(__file__).with_name("kernels.hip")
ROW_BYTES = 4096
WHOLE_LDS = 160 << 10


@functools.cache
def code():
    return compile_kernel(KERNELS)


def model(symbol, *args, grid=1, block=64, **options):
    return estimate_launch(code(), symbol, grid, block, args, **options)


def work_us(*args, **options):
    launch = model(*args, **options)
    return launch.microseconds - launch.overhead_us


def cycles_each(symbol, *args, **options):
    """Of one of a loop's 32 instructions, with a 32nd of the loop's branch."""
    short, long = (work_us(symbol, count, *args, **options) for count in (10, 30))
    return (long - short) * 1000 * MI355X.clock_ghz / (20 * 32)


def memory(size):
    return torch.empty(size, dtype=torch.uint8)


def terabytes_per_second(symbol, workgroups, rows=128):
    data = memory(workgroups * 2 * rows * ROW_BYTES)
    short, long = (
        work_us(symbol, data, count, count, grid=workgroups, block=256)
        for count in (rows, 2 * rows)
    )
    return workgroups * rows * ROW_BYTES / (long - short) / 1e6


def test_an_empty_kernel_costs_one_launch():
    launch = model("nops", 0)
    assert 2.4 < launch.microseconds < 2.8
    assert launch.bound == "launch"


@pytest.mark.parametrize(
    ("symbol", "waves", "cycles"),
    [
        ("independent", 1, 4),
        ("independent", 4, 4),  # one to a SIMD
        ("independent", 16, 16),
        ("dependent", 1, 4),
        ("looped_fmas", 1, 8.3),  # measured by others
        ("transcendental", 1, 8),
        ("nops", 1, 16),
        ("products", 1, 16),
        ("products", 8, 32),
        ("chained_products", 1, 16),
        ("looped_products", 1, 18),  # measured by others
        ("scaled_products", 1, 16),
        ("products_and_two_adds", 1, 16),
        ("products_and_four_adds", 1, 24),
        ("half_rate_products_and_three_adds", 1, 16),
        ("wide_products_and_six_adds", 1, 36),
        ("products_and_a_packed_add", 1, 32),
    ],
)
def test_issue_rates(symbol, waves, cycles):
    assert cycles_each(symbol, block=64 * waves) == approx(cycles, abs=1.1)


@pytest.mark.parametrize("ways", [4, 32])
def test_bank_conflicts_hold_the_lds_for_all_waves(ways):
    cycles = cycles_each("lds_reads", 4 * ways, block=256, lds_bytes=8192)
    assert cycles == approx(4 * 2 * ways, rel=0.02)


def test_a_barrier_puts_work_in_series():
    apart, in_series = (work_us("relay", 500, barrier, block=128) for barrier in (0, 1))
    assert in_series == approx(2 * apart, rel=0.03)


@pytest.mark.parametrize(("stride", "ns"), [(0, (42, 42)), (32, (369, 433))])
def test_latency_of_dependent_loads(stride, ns):
    data = memory(1 << 20)
    each = 1000 * (work_us("chase", data, 600, stride) - work_us("chase", data, 100, stride)) / 500
    assert ns[0] <= each <= ns[1] + 30  # the loop has instructions of its own


# Cold reads that others measured on an MI355X. No constant was fitted to them.
@pytest.mark.parametrize(("units", "measured"), [(32, 1.8), (64, 3.4), (128, 5.5), (192, 6.3)])
def test_bandwidth_by_number_of_units(units, measured):
    assert terabytes_per_second("read_deep", units) == approx(measured, rel=0.12)


def test_one_unit_reads_the_infinity_cache_at_a_measured_rate():
    # Others measured 76 GB/s with four waves, and 110 with more.
    def microseconds(rows):
        recording = Recording()
        recording.launch(code(), "read_deep", 1, 256, [memory(rows * ROW_BYTES), rows, rows])
        return recording.estimate(in_mall=True).microseconds

    assert 76 < 256 * ROW_BYTES / (microseconds(512) - microseconds(256)) / 1000 < 110


def test_too_few_bytes_in_flight_starve_hbm():
    assert terabytes_per_second("read_shallow", 256, rows=32) < 2.5


@pytest.mark.parametrize(("rows", "bound"), [(1, "launch"), (64, "HBM")])
def test_nothing_beats_the_floor(rows, bound):
    data = memory(256 * rows * ROW_BYTES)
    reading = model("read_deep", data, rows, rows, grid=256, block=256)
    writing = model("fill", data, rows, grid=256, block=256)
    for launch in (reading, writing):
        assert 0 < launch.microseconds - floor_us(len(data)) < 2.5
        assert launch.hbm_bytes == approx(len(data), rel=0.001)
        assert launch.bound == bound


def test_workgroups_that_share_data_fetch_it_once():
    data = memory(256 * ROW_BYTES)
    launch = model("read_deep", data, 256, 0, grid=256, block=256)
    assert launch.hbm_bytes == len(data)


def test_a_launch_finds_what_the_previous_one_left():
    data = memory(1 << 20)

    def second_launch(grid):
        recording = Recording()
        recording.launch(code(), "fill", 1, 256, [data, 16])
        recording.launch(code(), "chase", grid, 64, [data, 500, 32])
        return recording.estimate().launches[1].microseconds - 2.4

    same_l2, other_l2, cold = second_launch(1), second_launch(2), work_us("chase", data, 500, 32)
    assert [1000 * us / 500 for us in (same_l2, other_l2)] == approx([100, 270], abs=15)
    assert cold > 1.5 * other_l2


@pytest.mark.parametrize(("grid", "rounds"), [(256, 1), (257, 2), (513, 3)])
def test_a_partial_round_costs_a_whole_one(grid, rounds):
    one = work_us("straggle", 500, -1, 0, lds_bytes=WHOLE_LDS)
    many = work_us("straggle", 500, -1, 0, grid=grid, lds_bytes=WHOLE_LDS)
    assert many == approx(rounds * one, rel=0.03)


def test_occupancy_overlaps_workgroups():
    launch = model("straggle", 500, -1, 0, grid=512, lds_bytes=WHOLE_LDS // 2)
    assert (launch.workgroups_per_unit, launch.waves_per_simd) == (2, 0.5)
    assert launch.microseconds == approx(model("straggle", 500, -1, 0).microseconds, rel=0.02)


@pytest.mark.parametrize("slow", [0, 1237, 4999])
def test_one_straggler_in_a_large_grid_is_found(slow):
    launch = model("straggle", 1, slow, 2000, grid=5000)
    assert launch.critical_wave.workgroup == slow
    assert launch.microseconds >= model("straggle", 2000, -1, 0).microseconds


def test_a_sample_stands_for_a_uniform_grid():
    grid, rows = 1400, 16
    arguments = "read_deep", memory(grid * rows * ROW_BYTES), rows, rows
    whole, sampled = (
        model(*arguments, grid=grid, block=256, lds_bytes=WHOLE_LDS, uniform=uniform)
        for uniform in (False, True)
    )
    assert sampled.record.bytes_read < whole.record.bytes_read / 10
    assert sampled.microseconds == approx(whole.microseconds, rel=0.1)
    assert sampled.hbm_bytes == approx(whole.hbm_bytes, rel=0.01)


def test_the_last_arrival_waits_for_the_slowest_workgroup():
    both = work_us("arrive", torch.zeros(1, dtype=torch.int32), 500, 16, grid=16)
    assert both == approx(2 * work_us("straggle", 500, -1, 0), rel=0.05)


def test_atomics_on_one_line_take_turns():
    counters = torch.zeros(32 * 1024, dtype=torch.int32)
    shared, apart = (work_us("count_up", counters, stride, grid=1024) for stride in (0, 32))
    assert shared > 12 > 5 * apart


def test_write_backs_take_turns():
    # Others measured 0.8 to 3 us for one, and 6.7 to 8.8 us for 32 on one XCD.
    assert 0.7 < work_us("release") < 3
    assert 6.7 < work_us("release", grid=256) < 8.8


def test_busy_matrix_cores_lower_the_clock():
    few, every = (model("products", 50, grid=grid, block=256) for grid in (16, 256))
    assert few.clock_ghz == MI355X.clock_ghz
    assert every.clock_ghz < 1.7
    assert every.bound == "matrix cores"


def test_products_at_half_the_peak_rate_draw_half_the_power():
    half = model("half_rate_products", 200, grid=160, block=256)
    full = model("products", 200, grid=80, block=256)
    assert MI355X.throttled_ghz + 0.2 < half.clock_ghz < MI355X.clock_ghz - 0.2
    assert half.clock_ghz == approx(full.clock_ghz, abs=0.08)


def test_one_unit_writes_through_at_the_measured_rate():
    assert terabytes_per_second("fill_through", 1) == approx(0.085, rel=0.05)


def test_an_l2_holds_only_so_much_dirty_data():
    # Others measured 3 us to write back L2s that stores had filled. All 32 MiB would take 5.
    launch = model("fill", memory(256 * 64 * ROW_BYTES), 64, grid=256, block=256)
    assert 1.5 < launch.flush_us < 3


def test_a_poll_finds_a_signal_late_and_beyond_the_l2():
    polled = work_us("poll", torch.zeros(1, dtype=torch.int32), 500, grid=16)
    delay = polled - work_us("straggle", 500, -1, 0)
    assert delay == approx((MI355X.signal_ns + MI355X.mall_ns) / 1000, abs=0.15)


def test_estimates_repeat_exactly():
    times = {
        model("read_deep", memory(1 << 22), 16, 15, grid=64, block=256).microseconds
        for _ in range(3)
    }
    assert len(times) == 1


def test_the_profile_accounts_for_every_cycle_and_names_the_line():
    launch = model("chase", memory(1 << 20), 100, 32, profile=True)
    lines = cycles_by_line(launch)
    cycles = (launch.microseconds - launch.overhead_us) * 1000 * launch.clock_ghz
    assert sum(causes.total() for causes in lines.values()) == approx(cycles, rel=0.001)

    place, causes = max(lines.items(), key=lambda line: line[1].total())
    source = KERNELS.read_text().splitlines()[int(place.rpartition(":")[2]) - 1]
    assert "load(in + i * stride" in source
    assert causes.most_common(1)[0][0] == "memory wait"
    assert launch.bound == "memory latency"


def test_a_call_without_launches_is_an_error():
    with pytest.raises(ValueError, match="launched no kernel"):
        Recording().estimate()
