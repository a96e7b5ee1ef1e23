"""A whole sparse model in each engine, against float64 on the engine's own caches."""

import pytest
import torch

from codegen.harness.accuracy import relative_l2
from tests.engines.checkpoints import GLM, glm_weights
from tests.engines.judging import LAYER, calls, check


def cached_keys(pages, slots):
    """A page has runs of 16 keys, whose chunks of 16 bytes take turns, and then the scales."""
    codes, scales = pages.tensor_split([pages.shape[1] // 132 * 128], dim=1)
    codes = codes.view(torch.float8_e4m3fn).double().reshape(-1, 8, 16, 16).transpose(1, 2)
    return (codes.reshape(-1, 128) * scales.view(torch.float32).reshape(-1, 1))[slots]


def attended(call, request, slots):
    keys = call["cache"].double()[slots]
    return (call["scale"] * call["q"][request].double() @ keys.T).softmax(-1) @ keys[:, :512]


def test_both_layers_attend_to_the_first_ones_top_k(result):
    indexers, layers = calls(result, "sparse_indexer"), calls(result, "sparse")
    assert len(layers) == 2 * len(indexers)
    for number, call in enumerate(layers):
        indexer, outputs = indexers[number // 2], []
        for request, slots in enumerate(call["slots"]):
            products = indexer["q"][request].double() @ cached_keys(indexer["pages"], slots).T
            logits = indexer["weights"][request].double() @ products.relu()
            best = logits.argsort(descending=True)[: GLM["index_topk"]]
            outputs.append(attended(call, request, slots[best]))
        for request, expected in enumerate(outputs):
            check({"kind": "sparse", "out": call["out"][request]}, expected, limit=4e-3)
        assert relative_l2(attended(call, 0, call["slots"][0]), outputs[0]) > 0.05  # If dense.


def rotated(x, positions):
    """The first 64 channels, in pairs of neighbours."""
    angles = positions[..., None] / GLM["rope_theta"] ** (torch.arange(32).double() / 32)
    pairs = torch.complex(x[..., 0:64:2], x[..., 1:64:2]) * torch.exp(1j * angles)
    return torch.cat([torch.view_as_real(pairs).flatten(-2), x[..., 64:]], dim=-1)


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_the_indexers_queries_and_keys(result):
    """One rounding to FP8 is 0.027."""
    (indexer,), slots = calls(result, "sparse_indexer"), calls(result, "sparse")[0]["slots"]
    q, k, weights = (calls(result, x)[0]["out"].double() for x in ("wq_b", "wk", "weights_proj"))
    positions, last = torch.tensor([(len(own) - 1, own[-1]) for own in slots]).T
    norm = [glm_weights()[f"{LAYER}self_attn.indexer.k_norm.{x}"] for x in ("weight", "bias")]
    k = rotated(torch.layer_norm(k, [128], *(one.double() for one in norm)), positions)
    assert relative_l2(cached_keys(indexer["pages"], last), k) < 0.035
    q = rotated(q.view(2, 32, 128), positions[:, None]) * weights[..., None] / (128 * 32) ** 0.5
    assert relative_l2(indexer["q"].double() * indexer["weights"][..., None], q) < 0.035
