"""Replayed calls on a GPU: eagerly, from several threads and into a graph."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import generated
from generated.aiter_compat import supports
from tests.ops.support import assert_same_bits, every_call, on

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
