"""examples/decode_layer against transformers' own layers."""

import functools
import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from codegen.errors import UserError
from codegen.simulator import simulate
from examples.decode_layer import compare
from examples.decode_layer.checkpoint import random_checkpoint
from examples.decode_layer.layer import Batch, Layer
from examples.decode_layer.loading import Weights
from examples.decode_layer.model import CONFIGS, Model, generate
from tests.machines import require_gpu


def run_example(root, *arguments):
    """The figures that it prints, all of which must be within their limits."""
    result = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=root,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return [line for line in result.stdout.splitlines() if line.endswith(" ok")]


@pytest.mark.slow
def test_two_ranks_match_deepseek_v3(request):
    """Nothing is quantised but the weights, so the limits are about 1%."""
    lines = run_example(request.config.rootpath, "examples.decode_layer.ranks", "--kv-dtype=bf16")
    assert len(lines) == 4 and all(float(line.split()[-2]) < 0.02 for line in lines)


@pytest.mark.slow
def test_the_sparse_layer_matches_deepseek_v32_and_a_wrong_rotation_does_not(tmp_path, monkeypatch):
    model = Model.read(CONFIGS / "small_sparse.json")
    target = require_gpu().target if torch.cuda.is_available() else "gfx950"
    kernels = generate(model, target, tmp_path)
    results = compare.run_rank(kernels, model, [62, 3, 90])
    assert len(results) == 5 and [one for one in results if not one.passed] == []

    tables = Model.rope_tables
    monkeypatch.setattr(Model, "rope_tables", lambda *args: tables(*args)[::-1])
    failed = [one.metric for one in compare.run_rank(kernels, model, [62]) if not one.passed]
    assert "attention, relative L2" in failed and "share of its top-k that ours misses" in failed


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "checks"), [(0, 5), (1, 4)], ids=["indexer", "shared"])
def test_both_kinds_of_layer_match_glm_5(layer, checks, tmp_path):
    model = Model.read(CONFIGS / "small_glm5.json", layer=layer)
    target = require_gpu().target if torch.cuda.is_available() else "gfx950"
    results = compare.run_rank(generate(model, target, tmp_path), model, [62, 3])
    assert len(results) == checks and [one for one in results if not one.passed] == []


@pytest.mark.parametrize(
    ("keys", "kinds"),
    [
        ({}, "FFFFFFFF"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFSSSFS"),
        ({"index_topk_pattern": "FSSFFSFS"}, "FSSFFSFS"),
    ],
)
def test_which_of_glm_5s_layers_have_an_indexer(keys, kinds, tmp_path):
    config = json.loads((CONFIGS / "glm5.json").read_text()) | keys
    (tmp_path / "config.json").write_text(json.dumps(config))
    layers = [Model.read(tmp_path, layer=layer) for layer in range(8)]
    assert "".join("F" if one.index_heads else "S" for one in layers) == kinds


@pytest.mark.gpu
@pytest.mark.parametrize("config", ["deepseek_r1_mxfp4.json", "deepseek_v32.json", "glm5.json"])
def test_a_rank_of_eight_matches_in_one_graph(config, request):
    require_gpu()
    options = [str(CONFIGS / config), "--tp=8", "--prompts", "3000", "62", "700"]
    assert len(run_example(request.config.rootpath, "examples.decode_layer.compare", *options)) >= 4


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.of_torch = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "aten":
            self.of_torch.append(op)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(("config", "launches"), [("small", 13), ("small_sparse", 17)])
def test_up_to_32_tokens_take_few_launches_and_no_torch_arithmetic(config, launches, tmp_path):
    model = Model.read(CONFIGS / f"{config}.json")
    kernels, cpu = generate(model, "gfx950", tmp_path), torch.device("cpu")
    layer = Layer(kernels, model, Weights(kernels, model, random_checkpoint(model, cpu), 0, 1), 1)
    for tokens in (1, 32):
        batch = Batch.of(torch.arange(tokens), torch.zeros(tokens, 1, dtype=torch.int32))
        arguments = (*torch.zeros(2, tokens, model.hidden).bfloat16(), batch)
        rehearsal = kernels._runtime.recording.Rehearsal()
        with simulate(kernels), Operations() as operations:
            rehearsal.of(functools.partial(layer, *arguments))
        assert len(rehearsal.launches) <= launches
        others = {op._opname for op in operations.of_torch if not op.is_view}
        assert operations.of_torch and others <= {"new_empty"}


@pytest.mark.parametrize(
    ("change", "ranks", "message"),
    [
        ({"quantization_config": None}, 1, "quantization_config.* takes MXFP4, or FP8"),
        ({"n_shared_experts": 2}, 1, "n_shared_experts = 2"),
        ({"q_lora_rank": None}, 1, "q_lora_rank"),
        ({}, 3, "3 ranks cannot"),
    ],
)
def test_a_config_that_it_cannot_build_is_named(change, ranks, message, tmp_path):
    config = json.loads((CONFIGS / "small.json").read_text()) | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        Model.read(tmp_path).share(ranks)
