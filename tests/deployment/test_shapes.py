"""The kernels that each model gets. The sizes were worked out from the engines' sources."""

import json
import os
from pathlib import Path

import pytest

from codegen.output.render import render
from codegen.specs.loader import load_specs
from tests.deployment.support import (
    GLM,
    GPT_OSS,
    KIMI,
    LLAMA,
    LLAMA4,
    QUARK,
    QWEN,
    QWEN3_5,
    R1,
    R1_FP8,
    V32,
    W4A16,
    nested,
    quark,
)

ATTENTION = {(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)}
DENSE, SHARED = {(4608, 7168), (7168, 2304)}, {(512, 7168), (7168, 256)}
LITE = R1 | {"q_lora_rank": None, "hidden_size": 2048, "num_attention_heads": 16}
LITE |= {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1408}
LITE |= {"first_k_dense_replace": 0}


@pytest.mark.parametrize(
    "config, engine, tp, expected",
    [
        (R1, "vllm", 8, ATTENTION | DENSE | SHARED),
        (R1, "sglang", 8, ATTENTION | DENSE),
        (V32, "vllm", 8, ATTENTION | DENSE | SHARED | {(8192, 1536)}),
        (V32, "sglang", 8, ATTENTION | DENSE | SHARED | {(8192, 1536), (128, 7168)}),
        (
            *(LITE, "vllm", 2),
            {(576, 2048), (1536, 2048), (2048, 512), (2048, 1024), (2816, 2048), (2048, 1408)},
        ),
        (LLAMA, "vllm", 8, {(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)}),
        (QWEN, "sglang", 8, {(1280, 4096), (4096, 1024)}),  # Two ranks copy each KV head.
        (GLM, "sglang", 4, {(3584, 5120), (5120, 3072), (6144, 5120)}),
        (
            *(nested(LLAMA4), "vllm", 8),
            {(896, 5120), (5120, 640), (4096, 5120), (5120, 2048), (2048, 5120), (5120, 1024)},
        ),
        (nested(QWEN3_5), "sglang", 4, {(5120, 4096), (32, 4096), (4608, 4096), (4096, 2048)}),
    ],
)
def test_linear_layers(specs, config, engine, tp, expected):
    assert specs(config, engine, tp).linears() == expected


def test_only_vllm_shuffles_and_only_where_aiter_is_tuned(specs):
    def shuffled(run):
        return {(n, k) for n, k, one in run.values("gemm", "n", "k", "layout") if one != "plain"}

    assert shuffled(specs(R1)) == {(3072, 1536)}
    assert shuffled(specs(R1, "sglang")) == set()
    assert shuffled(specs(LLAMA, tp=2)) == {(8192, 4096)}


def test_sglangs_separate_shared_expert_writes_float32(specs):
    run = specs(R1, "sglang", 8, "--shared-experts", "separate")
    assert {one[:2] for one in run.values("gemm", "n", "k", "out_dtype") if "fp32" in one} == {
        (512, 7168)
    }


@pytest.mark.parametrize(
    "config, options, expected",
    [
        (R1, "vllm 8", (256, 8, 7168, 256, 0, 0)),
        (R1, "vllm 8 --shared-experts fused", (257, 9, 7168, 256, 0, 0)),
        (R1, "vllm 8 --ep", (32, 8, 7168, 2048, 0, 0)),
        (R1, "vllm 8 --ep --shared-experts fused", (33, 10, 7168, 2048, 0, 0)),
        (R1, "vllm 1 --ep --shared-experts fused", (257, 9, 7168, 2048, 0, 0)),
        (R1, "vllm 16", (256, 8, 7168, 128, 0, 0)),
        (R1, "sglang 16", (257, 9, 7168, 256, 0, 128)),
        (R1, "sglang 8 --ep", (33, 9, 7168, 2048, 0, 0)),
        (R1, "sglang 8 --shared-experts separate", (256, 8, 7168, 256, 0, 0)),
        (LITE, "sglang 1", (64, 8, 2048, 1536, 0, 128)),
        (nested(KIMI), "sglang 4", (385, 9, 7168, 512, 0, 0)),
        (GLM, "sglang 4", (161, 9, 5120, 512, 0, 128)),
        (QWEN, "vllm 4", (128, 8, 4096, 384, 0, 0)),
        (QWEN, "vllm 8", (128, 8, 4096, 256, 0, 64)),
        (QWEN3_5, "sglang 2", (513, 11, 4096, 512, 0, 0)),
        (LLAMA4, "sglang 8", (128, 1, 5120, 1024, 0, 0)),
        (GPT_OSS, "vllm 1", (128, 4, 3072, 3072, 128, 192)),
        (GPT_OSS, "vllm 2", (128, 4, 3072, 1536, 128, 64)),
        (GPT_OSS, "sglang 8", (128, 4, 3072, 512, 192, 128)),
        (GPT_OSS, "sglang 4 --ep", (32, 4, 3072, 3072, 192, 192)),
    ],
)
def test_experts(specs, config, options, expected):
    assert specs(config, *options.split()).experts("hidden_pad", "intermediate_pad") == expected


@pytest.mark.parametrize(
    "config, expected",
    [
        (R1, ("silu", "separated", False, False, "mxfp4")),
        (R1_FP8, ("silu", "separated", False, False, "fp8_e4m3")),
        (R1_FP8 | {"expert_dtype": "fp4"}, ("silu", "interleave", False, False, "mxfp8")),
        (quark(R1, global_quant_config=W4A16), ("silu", "interleave", False, False, "bf16 mxfp8")),
        (GPT_OSS, ("swiglu_clamped", "interleave", True, False, "bf16 mxfp8")),
        (quark(GPT_OSS), ("swiglu_clamped", "separated", False, False, "bf16 mxfp4")),
    ],
)
def test_the_experts_options(specs, config, expected):
    *options, a_dtypes = expected
    found = specs(config).values("moe", "activation", "gate_mode", "bias", "clamp", "a_dtype")
    assert found == {(*options, a_dtype) for a_dtype in a_dtypes.split()}


BF16, FP8 = ("bf16", "bf16"), ("fp8_e4m3", "fp8_e4m3")


@pytest.mark.parametrize(
    "config, options, expected",
    [
        (R1, "vllm 2", {(64, *BF16, 1, False)}),
        (R1, "sglang 8 --kv-dtype fp8", {(16, *FP8, 1, False)}),
        (R1, "vllm 8 --draft-tokens 3", {(16, *BF16, 1, False), (16, *BF16, 4, False)}),
        (V32, "vllm 16 --draft-tokens 3", {(16, *BF16, 1, False)}),
        (KIMI, "vllm 8", {(16, *BF16, 1, False), (8, *BF16, 1, True)}),
        (KIMI, "vllm 8 --kv-dtype fp8_e4m3", {(16, *FP8, 1, False)}),
        (KIMI, "sglang 8", {(16, *BF16, 1, False)}),
        (R1 | {"num_attention_heads": 20}, "vllm 1", {(32, *BF16, 1, False)}),
        (R1 | {"torch_dtype": "float16"}, "vllm 8", {(16, "fp16", "fp16", 1, False)}),
    ],
)
def test_attention(specs, config, options, expected):
    run = specs(config, *options.split())
    assert run.values("mla", "heads", "q_dtype", "kv_dtype", "max_q_len", "split_q") == expected


@pytest.mark.parametrize(
    "config, options, family, reason",
    [
        (R1 | {"kv_lora_rank": 1024}, "vllm 8", "mla", "self_attn (x61) our mla kernels refuse"),
        (R1 | {"kv_lora_rank": 96}, "vllm 8", "mla", "kv_lora_rank = 96: use a multiple of 64"),
        (R1 | {"n_routed_experts": 4096}, "vllm 8", "moe", "experts = 4096"),
        (R1 | {"num_attention_heads": 20}, "sglang 1", "mla", "or a multiple of 16"),
        (LLAMA4, "vllm 8", "moe", "feed_forward.experts (x2) vLLM asks for doweight_stage1"),
        (LLAMA, "vllm 8", "mla", "self_attn (x4) we have no kernel for grouped-query attention"),
        (GPT_OSS, "vllm 1 --quantized-only", "gemm", "lm_head (x1) it is not quantised"),
        (R1_FP8, "sglang 32", "moe", "mlp.experts (x58) our moe kernels refuse"),
        (LLAMA4, "sglang 8", "moe_route", "no kernel for this model's way of routing"),
    ],
)
def test_what_we_cannot_run_stays_with_the_engine(specs, config, options, family, reason):
    run = specs(config, *options.split())
    assert not run.values(family) and reason in run.left


def test_it_says_when_sglang_must_be_told_to_call_aiter(specs):
    assert "--attention-backend aiter" in specs(R1, "sglang", 4).left
    assert "--dsa-decode-backend aiter" in specs(V32, "sglang", 8).left
    assert "backend" not in specs(R1, "sglang", 8).out


def test_a_draft_too_long_leaves_single_queries_covered(specs):
    run = specs(R1, "vllm", 8, "--draft-tokens", 99)
    assert run.values("mla", "max_q_len") == {(1,)} and "max_q_len = 100" in run.left


PUBLISHED = {  # The heavy families that are ours as they are published, and the experts in MXFP4.
    "DeepSeek-R1": ({"gemm", "mla", "moe"}, (256, 8, 7168, 256)),
    "DeepSeek-V3.2": ({"gemm", "mla", "moe"}, (256, 8, 7168, 256)),
    "DeepSeek-V4-Flash": ({"gemm", "moe"}, (256, 6, 4096, 256)),
    "GLM-5-FP8": ({"gemm", "mla", "moe"}, (256, 8, 6144, 256)),
    "Kimi-K2.5": ({"gemm", "mla"}, (384, 8, 7168, 256)),
    "Qwen3-235B-A22B": ({"gemm"}, (128, 8, 4096, 256)),
    "gpt-oss-120b": ({"gemm", "moe"}, (128, 4, 3072, 384)),
}


@pytest.fixture
def published():
    data = os.environ.get("WAVESMITH_TEST_DATA")
    if not data or not (folder := Path(data, "configs")).is_dir():
        pytest.skip("set WAVESMITH_TEST_DATA to a folder that holds configs/*.json")
    return lambda name: json.loads((folder / f"{name}.json").read_text())


@pytest.mark.slow
def test_published_configurations_generate(specs, published, tmp_path):
    for name, (families, experts) in PUBLISHED.items():
        quantised = published(name) | {"quantization_config": QUARK}
        assert specs(quantised).experts() == experts, name
        for engine in ("vllm", "sglang"):
            run = specs(published(name), engine)
            assert run.status == 0 and run.families() & {"gemm", "mla", "moe"} == families, name
            assert "refuse" not in run.left, name
            for config in (published(name), quantised):
                assert specs(config, engine, 8, into=tmp_path / "all").status == 0
    catalog = load_specs(tmp_path / "all")
    assert {kernel.name for kernel in catalog.kernels} <= {path.stem for path in render(catalog)}


def test_the_shipped_configurations_give_what_the_published_ones_do(specs, published):
    for engine in ("vllm", "sglang"):
        quantised = published("DeepSeek-R1") | {"quantization_config": QUARK}
        assert specs(quantised, engine).files() == specs(R1, engine).files()
        assert specs(published("DeepSeek-R1"), engine).files() == specs(R1_FP8, engine).files()
        assert specs(published("gpt-oss-120b"), engine).files() == specs(GPT_OSS, engine).files()
