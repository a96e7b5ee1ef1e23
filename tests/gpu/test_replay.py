"""Replayed calls on a GPU: eagerly, from several threads and into a graph."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import generated
from generated._runtime.gpu import GpuBackend
from generated.aiter_compat import supports
from tests.ops.support import assert_same_bits, every_call, gemm, mla, on

pytestmark = pytest.mark.gpu


@every_call
def test_replays_on_the_streams_of_several_threads_give_the_dispatchers_bits(gpu, name, make):
    public = getattr(generated, name)
    calls = [on(gpu.device, make(3)) for _ in range(4)]
    if not supports(public, **calls[0]):
        pytest.skip(f"no spec of this call has the target {gpu.target}")
    expected = inspect.unwrap(public)(**on(gpu.device, make(3)))
    torch.cuda.synchronize()

    def repeat(arguments):
        with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
            for _ in range(20):
                assert_same_bits(public(**arguments), expected)

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(repeat, calls))


def test_threads_on_one_stream_can_share_its_scratch(gpu):
    calls = [on(gpu.device, mla(rows)) for rows in (3, 9, 30, 90)]

    def repeat(arguments):
        return [generated.mla_decode(**arguments) for _ in range(100)]

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(repeat, calls))
    for arguments, outs in zip(calls, results, strict=True):
        expected = inspect.unwrap(generated.mla_decode)(**arguments)
        assert all(torch.equal(out, expected) for out in outs)


def test_what_a_stream_keeps_is_not_from_the_callers_pool(gpu):
    pool, stream = torch.cuda.MemPool(), torch.cuda.Stream(gpu.device)
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
        address = GpuBackend(gpu.device).counters(8).data_ptr()
    assert not pool.snapshot()
    segments = torch.cuda.memory_snapshot()
    (segment,) = (one for one in segments if 0 <= address - one["address"] < one["total_size"])
    assert segment["stream"] == stream.cuda_stream


def test_torch_compile_can_make_its_own_graphs(gpu):
    compiled = torch.compile(generated.mla_decode, mode="reduce-overhead", fullgraph=True)
    arguments = on(gpu.device, mla(3))
    for _ in range(4):  # It warms up, captures and replays.
        arguments["q"] = torch.randn_like(arguments["q"])
        assert_same_bits(compiled(**arguments), generated.mla_decode(**arguments))


def test_a_good_call_does_not_excuse_a_tensor_with_no_memory(gpu):
    arguments = on(gpu.device, gemm(3))
    expected = generated.mxfp4_gemm(**arguments)
    wrapped = tree_map_only(torch.Tensor, lambda one: TwoTensor(one, one), arguments)
    assert_same_bits(generated.mxfp4_gemm(**wrapped).b, expected)
    with pytest.raises(ValueError, match="a is on cpu"):
        generated.mxfp4_gemm(**arguments | {"a": arguments["a"].cpu()})
    arguments["b"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="a tensor has no memory"):
        generated.mxfp4_gemm(**arguments)


def test_a_graph_has_counters_of_its_own(gpu):
    a = torch.ones(300, 7168, dtype=torch.bfloat16, device=gpu.device)
    b = torch.full((2112, 3584), 0x22, dtype=torch.uint8, device=gpu.device)
    weights = b, torch.full((2304, 224), 127, dtype=torch.uint8, device=gpu.device)
    if not supports(generated.mxfp4_gemm, a, *weights, layout="shuffled"):
        pytest.skip(f"no spec of this call has the target {gpu.target}")
    generated.mxfp4_gemm(a[:4], *weights, layout="shuffled")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = generated.mxfp4_gemm(a[:4], *weights, layout="shuffled")
    generated.mxfp4_gemm(a, *weights, layout="shuffled")
    for factor in (1, 2):
        a.fill_(factor)
        graph.replay()
        assert out.eq(7168 * factor).all()
