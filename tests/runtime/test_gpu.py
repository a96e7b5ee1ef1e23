"""The GPU backend, down to what the HIP runtime receives."""

import ctypes
import struct
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from codegen import runtime
from codegen.runtime import Launch, backend_for
from codegen.runtime.build import prebuild
from codegen.runtime.cache import BuildError
from tests.runtime.standin import Rocm

PROBE = Path(__file__).parent / "kernels/probe.hip"
IDLE = Launch(PROBE, "reverse", (1, 1, 1), 64, 256, (None, 0))
GPU0, GPU1 = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture(scope="module")
def rocm(tmp_path_factory):
    rocm = Rocm(tmp_path_factory.mktemp("warm"))
    rocm.run(lambda gpu: prebuild([PROBE]))
    return rocm


@pytest.mark.parametrize("with_bias", [False, True])
def test_what_reaches_hip_computes_the_right_result(rocm, with_bias):
    x, bias = torch.randint(-99, 99, (2, 1500), generator=torch.Generator().manual_seed(0)).float()

    def scenario(gpu):
        gpu.streams[0] = 0x7F00_1234_5678
        with gpu.serving(runtime):
            backend = backend_for(x.device)
            y = backend.output(x.shape, x.dtype)
            args = (len(x), y, 0.25, x, ctypes.c_int64(-3 << 32), bias if with_bias else None)
            backend.run(Launch(PROBE, "affine", (2, 3, 4), 64, 0, args))
        return y, gpu.launches

    y, (launch,) = rocm.run(scenario)
    assert torch.equal(y, 2 * (0.25 * x - 3) + with_bias * bias)
    assert launch.architectures == ("gfx950",)
    assert (launch.grid, launch.block, launch.stream) == ((2, 3, 4), (64, 1, 1), 0x7F00_1234_5678)


def test_dynamic_lds_past_64_kib_on_each_device(rocm):
    def scenario(gpu):
        values = torch.arange(64, dtype=torch.int32)
        for device in (0, 1):
            with gpu.serving(runtime, device) as backend:
                for words in (64, 20_000, 40_960):
                    before = values.clone()
                    backend.run(replace(IDLE, lds_bytes=4 * words, args=(values, words - 64)))
                    assert torch.equal(values, before.flip(0))
        return [launch.lds_bytes for launch in gpu.launches]

    assert rocm.run(scenario) == [256, 80_000, 163_840] * 2


def test_launches_use_their_device_and_its_current_stream(rocm):
    def scenario(gpu):
        gpu.streams[:] = 0x10, 0x20
        backend_for(GPU1).run(IDLE)
        assert gpu.current_device == 0
        gpu.streams[1] = 0x30
        gpu.hip.hipSetDevice(1)
        for device in (GPU1, GPU0, torch.device("cuda")):
            backend_for(device).run(IDLE)
        assert gpu.current_device == 1
        return [(launch.device, launch.stream) for launch in gpu.launches]

    assert rocm.run(scenario) == [(1, 0x20), (1, 0x30), (0, 0x10), (1, 0x30)]


def test_counters_persist_per_stream_and_are_private_to_each_capture(rocm):
    def scenario(gpu):
        with gpu.serving(runtime) as backend:
            default = backend.counters(8)
            gpu.streams[0] = 0x10
            side = backend.counters(8)
            with gpu.capturing(0x10, capture_id=0):
                first_graph = backend.counters(8)
                assert backend.counters(8) is first_graph
            with gpu.capturing(0x10, capture_id=1):
                second_graph = backend.counters(8)
            assert backend.counters(3) is side
            larger = backend.counters(100_000)
            gpu.streams[0] = 0
            assert backend.counters(8) is default
        every = [default, side, first_graph, second_graph, larger]
        assert len({counters.data_ptr() for counters in every}) == len(every)
        # Cut from one stock, zeroed before either capture, so that neither graph holds a fill.
        assert first_graph.untyped_storage() is second_graph.untyped_storage()
        return every

    every = rocm.run(scenario)
    assert all(counters.dtype == torch.int32 and not counters.any() for counters in every)
    assert len(every[-1]) >= 100_000


@pytest.mark.parametrize("has_stock", [False, True])
def test_counters_that_the_stock_cannot_supply_are_left_to_the_graph(rocm, has_stock):
    def scenario(gpu):
        gpu.streams[0] = 0x10
        with gpu.serving(runtime) as backend:
            if has_stock:
                backend.counters(8)
            with gpu.capturing(0x10, capture_id=0):
                counters = backend.counters(3_000_000)
        assert len(counters) >= 3_000_000 and not counters.any()
        left = weakref.ref(counters)
        del counters
        gpu.allocated.clear()
        assert left() is None

    rocm.run(scenario)


def test_a_failure_to_allocate_counters_reaches_the_caller(rocm):
    def scenario(gpu):
        with gpu.serving(runtime) as backend:
            with pytest.raises(RuntimeError, match="allocate"):
                backend.counters(2**60)
            return backend.counters(8)

    assert not rocm.run(scenario).any()


def test_int32_limits_arrive_intact(rocm):
    def scenario(gpu):
        for value in (-(2**31), 2**31 - 1):
            backend_for(GPU0).run(replace(IDLE, args=(None, value)))
        return [struct.unpack("<Qi", launch.arguments) for launch in gpu.launches]

    assert rocm.run(scenario) == [(0, -(2**31)), (0, 2**31 - 1)]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"args": (None, 2**31)}, ValueError, "argument 1 of reverse is 2147483648, beyond int32"),
        ({"args": (None, -(2**31) - 1)}, ValueError, "beyond int32"),
        ({"args": ("x", 0)}, TypeError, "argument 0 of reverse is a str"),
        ({"symbol": "absent"}, LookupError, "probe.hip has no kernel named absent"),
        ({"block": 2048}, RuntimeError, "reverse on cuda:1.*block 2048.*invalid configuration"),
        ({"grid": (0, 1, 1)}, RuntimeError, "invalid configuration"),
        ({"grid": (2**32, 1, 1)}, RuntimeError, r"grid \(4294967296, 1, 1\)"),
        ({"lds_bytes": 200 * 1024}, RuntimeError, "204800 bytes of dynamic LDS.*invalid argument"),
    ],
)
def test_a_bad_launch_raises_and_leaves_no_trace(rocm, change, error, message):
    def scenario(gpu):
        with pytest.raises(error, match=message):
            backend_for(GPU1).run(replace(IDLE, **change))
        return gpu.launches, gpu.current_device, gpu.hip.hipGetLastError()

    assert rocm.run(scenario) == ([], 0, 0)


def test_another_architecture_is_named(rocm):
    def scenario(gpu):
        gpu.architecture = "gfx942:sramecc+:xnack-"
        assert backend_for(GPU0).target == "gfx942"
        backend_for(GPU0).run(IDLE)

    with pytest.raises(BuildError, match="architecture gfx942"):
        rocm.run(scenario)


def test_a_warm_cache_compiles_nothing_whatever_the_sizes(rocm):
    def scenario(gpu):
        for size in range(1, 513):
            backend_for(GPU0).run(replace(IDLE, grid=(size, 1, 1)))
        return len(gpu.launches)

    assert rocm.run(scenario) == 512
    assert len(rocm.commands) == 2  # the fixture's: the launcher and the kernels


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_other_devices_are_pointed_to_the_simulator(device):
    with pytest.raises(ValueError, match=rf"(?s)device {device}.*with simulate\("):
        backend_for(torch.device(device))
