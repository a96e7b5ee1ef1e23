"""The whole chain under torch.compile, and in a graph that is replayed on other lengths."""

import pytest
import torch

import generated
from codegen.simulator import simulate
from tests import machines
from tests.ops.support import assert_same_bits, on
from tests.sparse.support import int32, prepare_call

WIDTH = 40_000


def inputs(length):
    torch.manual_seed(0)
    return {
        "preparing": prepare_call(2, heads=32) | {"slots": torch.tensor([3, 70])},
        "lengths": int32(length, 100),
        "table": torch.randint(20, [2, WIDTH // 64], dtype=torch.int32),
        "gates": torch.randn(2, 256).bfloat16(),
        "weights": torch.zeros(2, 9),
    }


def step(preparing, lengths, table, gates, weights):
    cache, aiter = preparing["cache"], generated.aiter_compat
    q, head_weights = generated.indexer_prepare(**preparing)
    pages = cache.view(-1, 64, 132)
    aiter.indexer_k_quant_and_cache(
        preparing["k"], pages, preparing["slots"] + 1, 128, "ue8m0", True
    )
    logits = generated.indexer_logits(q[:, None], cache, head_weights, lengths, table, width=WIDTH)
    slots, counts = generated.indexer_topk(logits, lengths, table, page_size=64)
    ids = torch.zeros_like(weights, dtype=torch.int32)
    aiter.biased_grouped_topk(gates, gates[0], weights[:, :8], ids[:, :8], 8, 4, True)
    return slots, counts, ids, weights, cache


def test_it_compiles_to_one_graph():
    torch.compiler.reset()
    with simulate(generated, checks=()):
        compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
        assert_same_bits(compiled(**inputs(2100)), step(**inputs(2100)))


@pytest.mark.gpu
def test_inductor_and_graph_replays():
    device = machines.require_gpu().device
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True)
    assert_same_bits(compiled(**on(device, inputs(30_000))), step(**on(device, inputs(30_000))))

    arguments, graph = on(device, inputs(1)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(**arguments)
    for length in (WIDTH, 5, 30_000, 9000):
        arguments["lengths"][0] = length
        graph.replay()
        assert_same_bits(results, step(**on(device, inputs(length))))


def test_positions_need_no_page_size_in_a_graph():
    logits, lengths = torch.randn(1, 8), torch.tensor([5], dtype=torch.int32)
    compiled = torch.compile(generated.indexer_topk, backend="aot_eager", fullgraph=True)
    with simulate(generated, checks=()):
        positions, _ = compiled(logits, lengths)
    assert positions[0, :6].tolist() == [0, 1, 2, 3, 4, -1]
