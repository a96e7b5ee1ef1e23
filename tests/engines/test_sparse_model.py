"""Sparse attention's indexer, through the functions in which each engine calls aiter's."""

import pytest
import torch

from tests.engines.judging import calls, check


def rotated(x, positions):
    """The first 64 channels, in pairs that are 32 apart."""
    angles = positions[..., None] / 10000 ** (torch.arange(32).double() / 32)
    pairs = torch.complex(x[..., :32], x[..., 32:64]) * torch.exp(1j * angles)
    return torch.cat([pairs.real, pairs.imag, x[..., 64:]], dim=-1)


def test_logits(result):
    (call,) = calls(result, "indexer")
    q, k, lengths = call["q"].double(), call["k"].double(), call["lengths"].tolist()
    if call["is_prepared"]:
        q = rotated(q, call["lengths"][:, None] - 1)
        k = rotated(torch.layer_norm(k, [128]), call["positions"])
    for request, keys in enumerate(k.split(lengths)):
        expected = call["weights"][request].double() @ (q[request] @ keys.T).relu()
        logits = call["logits"][request, : len(keys)]
        limit = 0.06 if call["is_prepared"] else 1e-5  # Once rotated, q and k round to FP8.
        check({"kind": "logits", "out": logits}, expected, limit)


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_top_k(result):
    (call,) = calls(result, "top_k")
    for logits, length, chosen in zip(call["logits"], call["lengths"], call["chosen"], strict=True):
        best = logits[:length].topk(min(length, 2048)).indices.sort().values.tolist()
        assert chosen.tolist() == best + [-1] * (2048 - len(best))
