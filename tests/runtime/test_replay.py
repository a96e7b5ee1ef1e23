"""Which calls are replayed, and what a replay allocates and sends to the HIP runtime."""

import ctypes
import struct
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from codegen import runtime
from codegen.runtime import Launch, backend_for, checks
from codegen.runtime.recording import Rehearsal
from codegen.runtime.replay import replayer
from tests.runtime.standin import Rocm

PROBE = Path(__file__).parent / "kernels/probe.hip"


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    rocm = Rocm(tmp_path_factory.mktemp("replay"))

    def serve(scenario, device=0):
        def served(gpu):
            with gpu.serving(runtime, device):
                return scenario(gpu)

        return rocm.run(served)

    return serve


def replayed(dispatcher):
    call = replayer(dispatcher)
    return lambda *args, **kwargs: call(args, kwargs, lambda *_: "for subclasses")


def scale(backend, y, gain, x):
    args = (x.numel(), y, gain / 2, x, ctypes.c_int64(0), None)
    backend.run(Launch(PROBE, "affine", (2, 3, 4), 64, 0, args))
    return y


def times(x: torch.Tensor, gain: float) -> torch.Tensor:
    """6 * gain * x, by way of two scratch tensors."""
    checks.check_tensor("x", x, torch.float32, "count", alignment=16)
    backend = backend_for(x.device)
    checks.check_target(backend.target, ["gfx950"])
    doubled = scale(backend, backend.scratch(x.shape, x.dtype), 2.0, x)
    tripled = scale(backend, backend.scratch(x.shape, x.dtype), 3.0, doubled)
    return scale(backend, backend.output(x.shape, x.dtype), float(gain), tripled).view(1, -1)


def count_runs(calls):
    """For each call, whether it reached the dispatcher."""
    runs = []

    @replayed
    def allocate(x, *args, **kwargs):
        runs[-1] = True
        return backend_for(x.device).output((1,), torch.int32)

    for args, kwargs in calls:
        runs.append(False)
        allocate(*args, **kwargs)
    return runs


def test_calls_that_differ_in_anything_but_values_and_addresses_are_of_different_kinds(serve):
    def calls():
        x = torch.empty(4, 64)
        tensors = [x, x[:2], x[:, :8], x.T, x.view(64, 4), x.view(2, 2, 64), x[0, 0], x[:0]]
        tensors += [x.view(torch.int32), x[:, 1:9], x[:, 8:16], x.to("meta")]
        scalars = [None, False, True, 0, 1, 2**32, 0.0, -0.0, 1.0, 1 + 2**-52, "", "a", "ab", "é"]
        yield from (((x, one), {}) for one in (*tensors, *scalars))
        yield from (((x, *more), {}) for more in [(), ("a", "b"), ("a", 1), ("ab", "")])
        yield from (((x,), named) for named in [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"a": x}])

    first, second = [*calls()], [*calls()]
    runs = serve(lambda gpu: count_runs(first + second))
    assert runs == [True] * len(first) + [False] * len(second)


def test_the_distance_between_tensors_counts_only_if_their_extents_meet(serve):
    x = torch.empty(16, 16)
    calls = [((x[4:6], x[row : row + 2]), {}) for row in (0, 2, 6, 12, 3, 4, 5)]
    calls.append(((x[8:10], x[9:11]), {}))
    assert serve(lambda gpu: count_runs(calls)) == [bool(int(run)) for run in "10001110"]


def test_a_subclass_of_tensor_is_replayed_too(serve):
    calls = [((x,), {}) for x in (torch.ones(3), torch.nn.Parameter(torch.ones(3)))]
    assert serve(lambda gpu: count_runs(calls)) == [True, False]


def test_a_subclass_that_dispatches_does_not_pass_for_a_plain_tensor(serve):
    def scenario(gpu):
        call, x = replayed(times), torch.ones(8)
        before = call(TwoTensor(x, x), 1.0)
        call(x, 1.0)
        return before, call(TwoTensor(x, x), 1.0), len(gpu.launches)

    assert serve(scenario) == ("for subclasses", "for subclasses", 3)


def test_calls_hold_on_to_nothing(serve):
    def scenario(gpu):
        call, x, gain = replayed(times), torch.nn.Parameter(torch.ones(8)), float("0.5")
        watched = x, gain, type(x), torch.Tensor.__torch_dispatch__
        call(torch.ones(1), 1.0)  # It loads the launcher.
        before = [sys.getrefcount(one) for one in watched]
        for _ in range(3):
            call(x, gain=gain)
            with pytest.raises(TypeError):
                call(x, gain=gain, extra=[])
        made = [weakref.ref(one) for one in gpu.allocated]
        gpu.allocated.clear()
        assert [sys.getrefcount(one) for one in watched] == before
        assert made and all(one() is None for one in made)

    serve(scenario)


def test_a_call_that_cannot_be_described_is_never_replayed(serve):
    class Number(float):
        pass

    odd = [[1], 2**64, Number(1), "\ud800", "long" * 2000, torch.eye(2).to_sparse()]
    calls = [((torch.ones(3), one), {}) for one in odd] * 2
    assert serve(lambda gpu: count_runs(calls)) == [True] * len(calls)


def freed(x):
    """As FSDP leaves a parameter between uses."""
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x.new_empty(9)[1:], ValueError, "misaligned"),
        (lambda x: x.new_empty(16)[::2], ValueError, "strides"),
        (lambda x: x.int(), TypeError, "dtype"),
        (lambda x: x.to("meta"), ValueError, "device"),
        (lambda x: [x], TypeError, "must be a tensor"),
        (freed, RuntimeError, "cannot launch affine.*a tensor has no memory"),
    ],
)
def test_a_good_call_does_not_excuse_a_bad_one(serve, spoil, error, message):
    def scenario(gpu):
        call, x = replayed(times), torch.ones(8)
        call(x, 1.0)
        call(spoil(x), 1.0)

    with pytest.raises(error, match=message):
        serve(scenario)


def test_a_number_given_as_a_tensor_is_read_every_time(serve):
    def scenario(gpu):
        call = replayed(times)
        return [call(torch.ones(1), gain).item() for gain in (1.0, *torch.tensor([2.0, 3.0]))]

    assert serve(scenario) == [6, 12, 18]


def test_one_allocation_holds_all_the_scratch(serve):
    inputs = [torch.arange(200.0), -torch.arange(200.0)]

    def scenario(gpu):
        call = replayed(times)
        return [call(x, 0.5) for x in inputs], gpu.quick_allocations, gpu.launches[-2].arguments

    results, allocations, middle = serve(scenario)
    assert all(torch.equal(y, 3 * x[None]) for y, x in zip(results, inputs, strict=True))
    assert allocations == [(0, 800), (0, 2048)] * 2
    _, tripled, _, doubled = struct.unpack_from("iPfP", middle)
    assert tripled - doubled == 1024


def test_a_launch_on_the_later_rows_of_tensors_is_replayed(serve):
    runs = []

    @replayed
    def by_halves(x):
        runs.append(x)
        backend = backend_for(x.device)
        out = backend.output(x.shape, x.dtype)
        scale(backend, out[:2], 2.0, x[:2])
        scale(backend, out[2:], 3.0, x[2:])
        return out

    def scenario(gpu):
        results, rehearsal = [by_halves(x) for x in inputs], Rehearsal()
        rehearsal.of(lambda: by_halves(inputs[1]))
        assert len(runs) == 1 and torch.equal(rehearsal.launches[1].args[3], inputs[1][2:])
        return results

    inputs = [torch.arange(80.0).view(5, 16) + first for first in (0, 100)]
    for y, x in zip(serve(scenario), inputs, strict=True):
        assert torch.equal(y, x * torch.tensor([2, 2, 3, 3, 3])[:, None])


def scratch_of(gpu, launches=1):
    """A function that makes a call with counters and some scratch, and gives that scratch."""

    @replayed
    def call(x, size):
        backend = backend_for(x.device)
        args = backend.scratch((size,), torch.uint8), 0
        backend.counters(1)
        for _ in range(launches):
            backend.run(Launch(PROBE, "reverse", (1, 1, 1), 64, 256, args))
        return x

    def scratch(size):
        call(torch.ones(1), size)
        (address,) = struct.unpack_from("P", gpu.launches[-1].arguments)
        (tensor,) = (one for one in gpu.allocated if one.data_ptr() == address)
        assert tensor.nbytes >= size
        return tensor

    return scratch


def test_a_stream_keeps_the_scratch_of_single_launches_but_lends_it_to_no_graph(serve):
    def scenario(gpu):
        scratch = scratch_of(gpu)
        small, large = scratch(512), scratch(4096)
        assert small is not large and scratch(512) is large
        gpu.streams[0] = 0x10
        side = scratch(512)
        with gpu.capturing(0x10, capture_id=0):
            captured = scratch(512)
        assert side is not large and captured is not side and scratch(512) is side

    serve(scenario)


@pytest.mark.parametrize(("launches", "size"), [(2, 512), (1, 17 << 20)])
def test_scratch_that_is_large_or_spans_launches_is_not_kept(serve, launches, size):
    def scenario(gpu):
        scratch = scratch_of(gpu, launches)
        assert scratch(size) is not scratch(size)

    serve(scenario)


@pytest.mark.parametrize("obstacle", ["another device is current", "torch lacks the shortcut"])
def test_allocation_falls_back_on_torch_empty(serve, obstacle):
    device = int(obstacle == "another device is current")

    def scenario(gpu):
        if obstacle == "torch lacks the shortcut":
            del torch._C._dynamo.guards._empty_strided_cuda
        return replayed(times)(torch.ones(1), 1.0).item(), gpu.quick_allocations, gpu.launches

    result, allocations, launches = serve(scenario, device)
    assert (result, allocations, {one.device for one in launches}) == (6, [], {device})


def test_other_backends_get_the_recording_only_on_its_architecture(serve):
    def scenario(gpu):
        call, x, rehearsal = replayed(times), torch.ones(8), Rehearsal()
        call(x, 1.0)
        assert rehearsal.of(lambda: call(x, 1.0)).shape == (1, 8)
        older = runtime.use_backend(SimpleNamespace(target="gfx942"))
        with older, pytest.raises(checks.UnsupportedError, match="gfx942"):
            call(x, 1.0)
        return len(rehearsal.launches), len(gpu.launches)

    assert serve(scenario) == (3, 3)


def test_a_recording_serves_only_as_many_compute_units_as_it_was_made_for(serve):
    @replayed
    def allocate(x):
        backend = backend_for(x.device)
        return backend.output((backend.compute_units,), x.dtype)

    def scenario(gpu):
        sizes = [len(allocate(torch.ones(1)))]
        gpu.compute_units = 32
        with gpu.serving(runtime):
            return [*sizes, len(allocate(torch.ones(1)))]

    assert serve(scenario) == [256, 32]
