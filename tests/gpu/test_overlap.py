"""Launches that start before the one ahead of them ends."""

from pathlib import Path

import pytest
import torch

from codegen.runtime import Launch, backend_for

pytestmark = pytest.mark.gpu

SOURCE = Path(__file__).parent / "kernels/overlap.hip"


@pytest.mark.parametrize("starts_early", [False, True])
def test_only_a_launch_that_starts_early_overlaps(gpu, starts_early):
    if gpu.target != "sm_90":
        pytest.skip("only sm_90 starts launches early")
    backend, graph = backend_for(gpu.device), torch.cuda.CUDAGraph()
    flags = torch.empty(2, dtype=torch.int32, device=gpu.device)

    def call():
        flags.zero_()
        backend.run(Launch(SOURCE, "watch", (1, 1, 1), 1, 0, (flags,)))
        backend.run(Launch(SOURCE, "signal_watcher", (1, 1, 1), 1, 0, (flags,), starts_early))

    call()  # It loads the kernels.
    with torch.cuda.graph(graph):
        call()
    for repeat in (call, graph.replay):
        repeat()
        assert flags.tolist() == [1, starts_early]
