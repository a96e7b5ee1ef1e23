"""What the primitives that both targets have must do, one by one. probes.hpp has the kernels."""

import math
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import generated
from codegen.runtime.flags import NVCC_FLAGS
from codegen.targets import TARGETS
from generated._runtime import Launch
from tests.machines import running
from tests.primitives.names import portable_names

HERE = Path(__file__).parent
THREADS, COUNT = 128, 1024
INDEX = np.arange(COUNT)

RANDOM = np.random.default_rng(0)
WORDS = RANDOM.integers(2**32, size=(COUNT, 4), dtype=np.uint32)
WORDS[:4] = np.array([0, 1, 2**31, 2**32 - 1], np.uint32)[:, None]
FLOATS = np.float32(RANDOM.normal(size=(COUNT, 4)) * 2.0 ** RANDOM.integers(-12, 12, (COUNT, 4)))
A, B, C, D = WORDS.T
X, Y, Z, W = FLOATS.T


class Probe:
    def __init__(self, machine):
        self.target = TARGETS[machine.target]
        self.lanes = self.target.wave_lanes

    def __call__(self, name, inputs=WORDS, dtype=np.uint32, width=1):
        """Each thread's `width` results. `memory` then holds what the kernel left there."""
        given = torch.from_numpy(np.ascontiguousarray(inputs).view(np.uint8).reshape(COUNT, 16))
        memory = torch.zeros(2 * COUNT, dtype=torch.int32)
        source, lds_bytes = HERE / f"probes_{self.target.name}.hip", 512 * self.target.dynamic_lds
        with running(generated) as backend:
            out = backend.output([COUNT * width * np.dtype(dtype).itemsize], torch.uint8)
            args = (given, out, memory)
            backend.run(Launch(source, f"probe_{name}", (2, 2, 2), THREADS, lds_bytes, args))
        self.memory = memory.numpy().view(np.uint32)
        return out.numpy().view(dtype).reshape(COUNT, width).squeeze()

    def gives(self, name, *columns, inputs=WORDS, dtype=np.uint32):
        expected = np.column_stack([np.broadcast_to(each, COUNT) for each in columns])
        actual = self(name, inputs, dtype, len(columns))
        assert_array_equal(actual, expected.astype(dtype).squeeze())


@pytest.fixture
def probe(machine):
    return Probe(machine)


def each(function, *columns):
    """In Python's own integers and floats."""
    return np.array([function(*row) for row in zip(*(c.tolist() for c in columns), strict=True)])


def over(values, run, stride=1, combine=np.sum):
    """For each thread, `combine` of the threads of its run that are a multiple of `stride` away."""
    grouped = values.reshape(-1, run // stride, stride)
    return np.broadcast_to(combine(grouped, axis=1, keepdims=True), grouped.shape).flatten()


def by_halves(function):
    low, high = (function((A >> n & 0xFFFF).astype(int), B >> n & 0xFFFF) for n in (0, 16))
    return low | high << 16


def test_every_portable_primitive_has_a_probe():
    code = re.sub("//.*", "", (HERE / "probes.hpp").read_text())
    code = re.sub(r"PROBE(_BODY)?\(\w+", "", code)  # A probe's name is no use of a primitive.
    assert portable_names() - set(re.findall(r"\w+", code)) == set()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_probes_compile_for_sm_90(tmp_path):
    command = ["nvcc", "-x", "cu", "-arch=sm_90a", "-c", *NVCC_FLAGS, "-Werror=all-warnings"]
    subprocess.run([*command, HERE / "probes_sm_90.hip", "-o", tmp_path / "probes"], check=True)


EXACT_INTEGERS = {
    "yielding": lambda: [A ^ 1],
    "constant": lambda: [(A % 4) ** 2],
    "vector_bits": lambda: [A & C | 1, B & D | 1],
    "halves": lambda: [C, D, A, B],
    "bit_cast": lambda: [B],
    "integer_order": lambda: [np.minimum(A, B), np.maximum(A, B)],
    "ceil_div": lambda: [each(lambda a, b: -(-(a // 2) // (b % 1000 + 1)), A, B)],
    "bit_width": lambda: [each(int.bit_length, A >> B % 32)],
    "count_bits": lambda: [each(int.bit_count, A) + each(int.bit_count, B)],
    "larger_u16x2": lambda: [by_halves(np.maximum)],
    "saturating_sub_u16x2": lambda: [by_halves(lambda a, b: np.maximum(a - b, 0))],
    "low_halves": lambda: [A & 0xFFFF | B << 16],
    "high_halves": lambda: [A >> 16 | B & 0xFFFF0000],
    "unpack_bf16": lambda: [A << 16, A & 0xFFFF0000, B << 16, B & 0xFFFF0000],
    "reduce_neighbours": lambda: list(map(over, WORDS.T, (2, 4, 8, 16))),
    "transpose_neighbours": lambda: WORDS.reshape(-1, 4, 4).swapaxes(1, 2).reshape(-1, 4).T,
    "load_invariant": lambda: [A[4 + INDEX // THREADS % 2]],
    "load_uniform": lambda: [A[4 + INDEX // THREADS % 2]],
    "sync_workgroup": lambda: [A[INDEX ^ (THREADS - 1)]],
    "add_to_shared": lambda: [over(A, THREADS)],
    "set_in_shared": lambda: [over(1 << A % 16 * 2, THREADS, combine=np.bitwise_or.reduce)],
    "hints": lambda: [A + (B >> 1 & 1) + (C >> 1 & 2)],
}


@pytest.mark.parametrize("name", EXACT_INTEGERS)
def test_on_words(probe, name):
    probe.gives(name, *EXACT_INTEGERS[name]())


def test_constants_and_places(probe):
    target, thread = probe.target, INDEX % THREADS
    probe.gives("chip", probe.lanes, target.xcds, {"gfx950": 1, "sm_90": 4}[target.name], 127)
    probe.gives("limits", np.inf, np.finfo(np.float32).max, np.nan, 0, dtype=np.float32)
    wave, lane = divmod(thread, probe.lanes)
    probe.gives("place", thread, lane, wave, 3 * wave)


def test_exact_float_arithmetic(probe):
    def gives(name, inputs, *columns):
        probe.gives(name, *columns, inputs=inputs, dtype=np.float32)

    gives("vector_arithmetic", FLOATS, (X + Z) * 2 - Y, (Y + W) * 2 - X)
    gives("round_up", FLOATS, each(math.ceil, X))
    gives("magnitude", FLOATS, abs(X))
    gives("square_root", abs(FLOATS), each(math.sqrt, abs(X)))
    gives("reduce_wave", FLOATS, over(X, probe.lanes, combine=np.max))
    holes = np.where(WORDS % 5 == 0, np.float32("nan"), FLOATS)
    gives("float_order", holes, np.fmin(*holes.T[:2]), np.fmax(*holes.T[:2]))
    # Only a fused operation sees the product's rounding error.
    cancelling = np.column_stack([X, Y, -(X * Y), W])
    gives("multiply_add", cancelling, X.astype(float) * Y - X * Y)
    gives("rounded_product", cancelling, 0)


@pytest.mark.parametrize(
    "name, function, inputs",
    [
        ("fast_exp2", np.exp2, FLOATS.clip(-120, 120)),
        ("fast_log2", np.log2, abs(FLOATS)),
        ("fast_reciprocal", np.reciprocal, FLOATS),
        ("fast_rsqrt", lambda x: x**-0.5, abs(FLOATS)),
    ],
    ids=["exp2", "log2", "reciprocal", "rsqrt"],
)
def test_fast_functions(probe, name, function, inputs):
    """Near 1, PTX bounds the logarithm's absolute error alone."""
    expected, near_one = function(inputs[:, 0].astype(float)), 2**-22 * (name == "fast_log2")
    assert_allclose(probe(name, inputs, np.float32), expected, rtol=2**-21, atol=near_one)


def nearest(values, grid):
    """The index of the closest in a rising `grid`, and of two the even one."""
    distances = abs(values[..., None].astype(float) - grid)
    return np.argmin(
        2 * (distances > distances.min(-1, keepdims=True)) + np.arange(len(grid)) % 2, -1
    )


def test_scales_and_bf16(probe):
    probe.gives("e8m0_to_float", 2.0 ** (INDEX % 254 + 1 - 127), dtype=np.float32)
    bits = FLOATS.view(np.uint32).copy()
    bits[::2] = bits[::2] & 0xFFFF0000 | 0x8000  # Ties.
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    probe.gives("pack_bf16", *rounded.T, inputs=bits, dtype=np.uint16)


def test_half(probe):
    halves = WORDS[:, 0].copy().view(np.float16).reshape(COUNT, 2)
    probe.gives("unpack_half", *halves.T, dtype=np.float32)
    probe.gives("pack_half", *FLOATS.T, inputs=FLOATS, dtype=np.float16)


def test_fp8_is_ocp_e4m3(probe):
    exponent, mantissa = divmod(np.arange(127), 8)
    grid = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    assert grid[-1] == 448
    values, codes = np.r_[grid, np.nan, -grid, np.nan], WORDS.view(np.uint8)[:, :4]
    assert len(np.unique(codes)) == 256
    probe.gives("unpack_fp8", *values[codes].T, dtype=np.float32)
    inputs = FLOATS.copy()
    inputs[:126, 0] = (grid[1:] + grid[:-1]) / 2
    expected = nearest(abs(inputs), grid) + 128 * np.signbit(inputs)
    probe.gives("pack_fp8_saturating", *expected.T, inputs=inputs, dtype=np.uint8)
    probe.gives("pack_fp8", *expected.T, inputs=inputs.clip(-464, 464), dtype=np.uint8)


def test_fp4_rounds_to_even_and_saturates(probe):
    quotients = np.random.default_rng(1).integers(-160, 161, (COUNT, 8)) / 16  # Exact in bf16.
    values = np.float32(quotients * 2.0 ** (100 + INDEX[:, None] % 50 - 127))
    codes = nearest(abs(quotients), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])) + 8 * (quotients < 0)
    packed = (codes << 4 * np.arange(8)).sum(1)
    probe.gives("bf16_to_fp4", packed, inputs=np.uint16(values.view(np.uint32) >> 16))


def test_reductions_across_a_wave(probe):
    lanes = probe.lanes
    strided = (over(words, lanes, n) for words, n in zip(WORDS.T, (8, 16, 32, lanes), strict=True))
    probe.gives("reduce_strided", *strided)
    small = (A % 1000).astype(int) - 500
    probe.gives("prefix_sum", small.reshape(-1, lanes).cumsum(1).flatten(), dtype=np.int32)


def test_four_lanes_share_each_row_of_a_product(probe):
    row, quarter, total, _ = probe("reduce_quarters", width=4).T.astype(int)
    assert_array_equal(
        np.sort((4 * row + quarter).reshape(-1, probe.lanes)).flatten(), INDEX % probe.lanes
    )
    owner = INDEX // probe.lanes * probe.lanes + row
    assert_array_equal(total, np.bincount(owner, A)[owner] % 2**32)


def test_votes_and_shuffles(probe):
    lanes, bits = probe.lanes, (A & 1).astype(np.uint64)
    first = INDEX // lanes * lanes
    probe.gives("ballot", over(bits << np.uint64(INDEX - first), lanes), dtype=np.uint64)
    probe.gives("count_lanes", over(bits, lanes))
    probe.gives("count_earlier_lanes", bits.reshape(-1, lanes).cumsum(1).flatten() - bits)
    leaders, largest = bits.reshape(-1, lanes).argmax(1), A.reshape(-1, lanes).max(1)
    probe.gives("first_lane", leaders.repeat(lanes), largest.repeat(lanes))
    probe.gives("shuffle", A[first + B % lanes])
    probe.gives("read_lane", A[first + lanes - 3])
    probe.gives("sync_wave", A[INDEX ^ (lanes - 1)])


def test_past_a_buffers_end_loads_give_zero_and_stores_vanish(probe):
    data = np.r_[WORDS.view(np.uint8).flatten()[:1600], np.zeros(16 * COUNT - 1600, np.uint8)]
    words = data.view(np.uint32)
    probe.gives("buffer_load", *words.reshape(-1, 4).T)
    probe.gives("buffer_words", *(words[INDEX + n] for n in range(4)))
    probe.gives("buffer_step", *words.reshape(-1, 2)[INDEX % 100 + 8].T)
    probe.gives("buffer_narrow", data[3 * INDEX], data.view(np.uint16)[INDEX], words[INDEX], 0)
    probe("buffer_store")
    assert_array_equal(probe.memory, words[: 2 * COUNT])
    probe("buffer_store_byte")
    assert_array_equal(probe.memory.view(np.uint16), np.r_[A[:800] & 0xFF, [0] * (4 * COUNT - 800)])


def test_a_wave_can_end_early(probe):
    probe("end_wave")
    assert_array_equal(probe.memory[:COUNT], np.where(INDEX % THREADS < 64, A, 0))


def test_counters_between_workgroups(probe):
    probe("add_to_counter")
    assert_array_equal(probe.memory[:4], np.bincount(INDEX % 3, A, 4) % 2**32)
    probe("increment_or_reset")
    assert_array_equal(probe.memory[:4], COUNT // 4 % 7)
    probe("compare_and_swap")
    assert_array_equal(probe.memory[:COUNT], np.where(INDEX % 2, 0, A))
    ticket, seen, total, _ = probe("release_and_acquire", width=4).T
    assert sorted(ticket[::THREADS]) == list(range(8))
    assert_array_equal(seen[ticket == 7], 8)
    assert_array_equal(total[ticket == 7], A.reshape(8, THREADS).sum(0, np.uint32))
