"""What only a real GPU shows, for the demo kernel of every family."""

from pathlib import Path

import pytest
import torch

import generated
from codegen.specs.loader import load_specs
from codegen.specs.selection import select

pytestmark = pytest.mark.gpu
SPECS = Path(__file__).parents[2] / "specs"


@pytest.fixture(params=sorted(path.parent.name for path in SPECS.glob("*/demo.toml")))
def calls(request, gpu):
    catalog = load_specs(SPECS)
    return [
        kernel.family.benchmark().prepare(generated, kernel.spec, workload, gpu.device).call
        for kernel, workloads in select(catalog, f"{request.param}/demo", gpu.target)
        for workload in [kernel.family.verification().small_workload(kernel.spec), *workloads]
    ]


def bits(result):
    """The first tensor of a result, as bytes."""
    return (result[0] if isinstance(result, tuple) else result).view(torch.uint8)


def test_100_runs_give_the_same_bits(calls):
    for call in calls:
        first, *others = (bits(call()) for _ in range(100))
        assert all(torch.equal(first, other) for other in others)


def test_two_streams_at_once_do_not_share_scratch(calls):
    for call in calls:
        expected, results = bits(call()), []
        streams = [torch.cuda.Stream(), torch.cuda.Stream()]
        torch.cuda.synchronize()
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)  # Lets both queues fill, so that they overlap.
        for stream in streams * 20:
            with torch.cuda.stream(stream):
                results.append(bits(call()))
        torch.cuda.synchronize()
        assert all(torch.equal(expected, result) for result in results)


def test_a_graph_replays_after_other_calls(calls):
    for call in calls:
        expected, graph = bits(call()), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = bits(call())
        for _ in range(2):
            result.fill_(0xFF)
            call()
            graph.replay()
            assert torch.equal(expected, result)
