"""The written specs have a kernel for each call, made at full size as the engines make it.

Nothing is compiled or run, and the tensors' memory is never touched.
"""

import pytest
import torch

import generated
from codegen.harness.package import import_package
from codegen.output.render import render
from codegen.output.writer import apply_changes, pending_changes
from codegen.plugins.operations import BF16_LINEAR, FP8_LINEAR, FP8_PRODUCTS, LINEAR
from codegen.simulator import simulate
from codegen.specs.loader import load_specs
from tests.deployment.support import GLM5, GPT_OSS, KIMI, QWEN, R1, R1_FP8, fp8

FP4, E8M0, FP8 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.float8_e4m3fn
R1_LINEARS = [(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)]
R1_LINEARS += [(4608, 7168), (7168, 2304), (512, 7168), (7168, 256)]


def empty(*shape, dtype=torch.uint8):
    return torch.empty(shape, dtype=dtype)


def generate(folder):
    out = folder / "package"
    apply_changes(out, pending_changes(out, render(load_specs(folder / "specs"))))
    return import_package(out)


def why_not(package, function, *args, **kwargs):
    with simulate(package):
        return package.aiter_compat.why_unsupported(function, *args, **kwargs)


def linear(package, n, k, *, shuffled=False, transposed=False, m=8):
    aiter, x = package.aiter_compat, empty(m, k, dtype=torch.bfloat16)
    w, scale = empty(n, k // 2), empty(k // 32, n).T if transposed else empty(n, k // 32)

    def plugin_and_engine():
        options = {"shuffled": shuffled, "out_dtype": x.dtype, "batch_invariant": False}
        LINEAR.run(package, {"x": x, "weight": w, "scale": scale, **options})
        if shuffled:
            codes, scales = aiter.per_1x32_f4_quant_hip(x, shuffle=True)
            aiter.gemm_a4w4(codes, w.view(FP4), scales, scale.view(E8M0))
            codes, scales = aiter.per_1x32_f4_quant_hip(x)
            views = w.view(n // 16, -1), scales, scale.view(n // 32, -1)
            aiter.gemm_afp4wfp4_preshuffle(codes, *views)
        else:
            codes, scales = aiter.dynamic_mxfp4_quant(x)
            aiter.gemm_afp4wfp4(codes, w, scales, scale)

    return why_not(package, plugin_and_engine)


def experts(package, count, top_k, hidden, width, pads=(0, 0), gpt_oss=False, **options):
    x = empty(5, hidden, dtype=torch.bfloat16)
    w1, w2 = empty(count, 2 * width, hidden // 2), empty(count, hidden, width // 2)
    options |= {"w1_scale": empty(count, 2 * width, hidden // 32), "quant_type": 3}
    options |= {"w2_scale": empty(count, hidden, width // 32)}
    options |= {"hidden_pad": pads[0], "intermediate_pad": pads[1]}
    if gpt_oss:
        options |= {"activation": 2, "gate_mode": "interleave"}
        options |= {"bias1": empty(count, 2 * width, dtype=torch.float32)}
        options |= {"bias2": empty(count, hidden, dtype=torch.float32)}
    routing = empty(5, top_k, dtype=torch.float32), empty(5, top_k, dtype=torch.int32)
    weights = w1.view(FP4), w2.view(FP4)
    return why_not(package, package.aiter_compat.fused_moe, x, *weights, *routing, **options)


def decode(package, heads, dtype=torch.bfloat16, queries=1):
    q, cache = empty(2 * queries, heads, 576, dtype=dtype), empty(99, 1, 1, 576, dtype=dtype)
    out = empty(2 * queries, heads, 512, dtype=torch.bfloat16)
    lists = (empty(size, dtype=torch.int32) for size in (3, 3, 99, 2))
    scales = {"q_scale": torch.ones(()), "kv_scale": torch.ones(())}
    function = package.aiter_compat.mla_decode_fwd
    return why_not(package, function, q, cache, out, *lists, queries, **scales)


def gluon(package, heads, *queries):
    nope, rope, out = (empty(2, *queries, heads, d, dtype=torch.bfloat16) for d in (512, 64, 512))
    cache = empty(99, 576, dtype=torch.bfloat16)
    lists = empty(99, dtype=torch.int32), empty(3, dtype=torch.int32)
    function = package.aiter_compat.mla_gluon
    return why_not(package, function, nope, rope, cache, out, *lists, 0.1, use_2d_view=False)


@pytest.mark.parametrize("n, k", R1_LINEARS)
def test_shipped_linear_layers(n, k):
    assert linear(generated, n, k) is None  # SGLang's
    vllm = {"shuffled": True} if (n, k) == (3072, 1536) else {"transposed": True}
    assert linear(generated, n, k, **vllm) is None


def test_shipped_attention_and_experts():
    assert decode(generated, 16) is None
    assert experts(generated, 256, 8, 7168, 256, swiglu_limit=0.0) is None
    assert experts(generated, 257, 9, 7168, 256, gate_mode="separated") is None
    # Of GPT-OSS's 192 padded channels, vLLM declares 128, and twice 192.
    assert experts(generated, 128, 4, 3072, 3072, (128, 384), gpt_oss=True) is None
    assert experts(generated, 128, 4, 3072, 3072, (192, 192), True, swiglu_limit=7.0) is None


def test_other_models_and_options(specs, tmp_path):
    runs = [(KIMI, "vllm", 8, "--draft-tokens", 2), (KIMI, "sglang", 2, "--kv-dtype", "fp8")]
    runs += [(R1, "vllm", 8, "--ep", "--shared-experts", "fused"), (QWEN, "vllm", 8)]
    runs += [(GPT_OSS, "vllm", 2), (GPT_OSS, "vllm", 8), (GPT_OSS, "sglang", 4)]
    for run in runs:
        assert specs(*run, "--quantized-only", into=tmp_path / "specs").status == 0
    package = generate(tmp_path)

    mask = empty(258, dtype=torch.int32)
    refusals = [
        *(decode(package, 16, queries=3), decode(package, 32, FP8)),
        *(gluon(package, 8), gluon(package, 8, 3), linear(package, 1536, 1536, transposed=True)),
        experts(package, 385, 9, 7168, 1024),
        experts(package, 33, 10, 7168, 2048, expert_mask=mask),
        experts(package, 128, 8, 4096, 256, (0, 64)),
        experts(package, 128, 4, 3072, 1536, (128, 64), gpt_oss=True),
        experts(package, 128, 4, 3072, 512, (128, 128), gpt_oss=True),
        experts(package, 128, 4, 3072, 768, (192, 48), gpt_oss=True, swiglu_limit=7.0),
    ]
    assert refusals == [None] * len(refusals)
    assert "heads = 64" in decode(package, 64) and "top_k = 7" in experts(package, 9, 7, 256, 256)


def fp8_linear(package, n, k, shuffled):
    x, w, scale = bf16(8, k), empty(n, k, dtype=FP8), floats(-(-n // 128), k // 128)
    options = {"shuffled": shuffled, "out_dtype": x.dtype, "batch_invariant": False}
    FP8_LINEAR.run(package, {"x": x, "weight": w, "scale": scale, **options})
    aiter = package.aiter_compat
    codes, scales = aiter.per_group_quant_hip(x, quant_dtype=FP8, transpose_scale=shuffled)
    gemm = aiter.gemm_a8w8_blockscale_bpreshuffle if shuffled else aiter.gemm_a8w8_blockscale
    gemm(codes, w, scales, scale)


def fp8_experts(package, count, top_k, hidden):
    weights = empty(count, 512, hidden, dtype=FP8), empty(count, hidden, 256, dtype=FP8)
    scales = floats(count, 4, hidden // 128), floats(count, hidden // 128, 2)
    routing = floats(5, top_k), empty(5, top_k, dtype=torch.int32)
    package.aiter_compat.fused_moe(
        bf16(5, hidden), *weights, *routing, quant_type=5, w1_scale=scales[0], w2_scale=scales[1]
    )


def bf16(*shape):
    return empty(*shape, dtype=torch.bfloat16)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def test_r1s_own_checkpoint_in_vllm(specs, tmp_path):
    assert specs(R1_FP8, into=tmp_path / "specs").status == 0
    package = generate(tmp_path)
    aiter, x = package.aiter_compat, bf16(5, 7168)

    def layer():
        for n, k in R1_LINEARS:
            fp8_linear(package, n, k, shuffled=False)
        fp8_experts(package, 256, 8, 7168)
        aiter.rmsnorm2d_fwd_with_add(bf16(5, 7168), x, bf16(5, 7168), bf16(5, 7168), x[0], 1e-6)
        q, kv, k_pe = bf16(5, 2112).split([1536, 512, 64], dim=1)
        aiter._fused_qk_rmsnorm(None, q, bf16(1536), 1e-6, None, kv, bf16(512), 1e-6)
        slots = empty(5, dtype=torch.int64)
        aiter.concat_and_cache_mla(kv, k_pe, bf16(9, 16, 576), slots, "auto", floats())
        options = {"bias": None, "out_dtype": x.dtype, "batch_invariant": False}
        logits = BF16_LINEAR.run(package, {"x": x, "weight": bf16(256, 7168), **options})
        choices = floats(5, 8), empty(5, 8, dtype=torch.int32)
        aiter.biased_grouped_topk(logits, bf16(256), *choices, 8, 4, True, 2.5)

    assert why_not(package, layer) is None


@pytest.mark.slow
def test_glm_5_in_sglang(specs, tmp_path):
    config = fp8(GLM5) | {"first_k_dense_replace": 0}
    assert specs(config, "sglang", 8, "--kv-dtype", "fp8", into=tmp_path / "specs").status == 0
    package = generate(tmp_path)
    aiter, slots = package.aiter_compat, empty(5, dtype=torch.int64)

    def layer():
        for n, k in ((2624, 6144), (2048, 2048), (3584, 512), (6144, 2048), (4096, 2048)):
            fp8_linear(package, n, k, shuffled=True)
        fp8_experts(package, 257, 9, 6144)
        (q_nope, q_pe), tables = bf16(5, 8, 256).split([192, 64], 2), [bf16(99, 1, 1, 32)] * 2
        aiter.fused_fp8_bmm_rope_cat_and_cache_mla(
            *(q_nope.transpose(0, 1), empty(8, 512, 192, dtype=FP8), floats(), q_pe),
            *(bf16(5, 1, 512), bf16(5, 1, 64), empty(99, 1, 576, dtype=FP8), slots, slots, *tables),
            q_out_dtype=FP8,
        )
        getattr(aiter, FP8_PRODUCTS)(
            *(bf16(5, 8, 512), empty(8, 256, 512, dtype=FP8), floats()),
            **{"YQ": bf16(5, 8, 256), "transpose_bm": True, "transpose_bm_in": True},
        )
        cache, lists = empty(9, 64, 132), (empty(*s, dtype=torch.int32) for s in ([5], [5, 2]))
        aiter.indexer_k_quant_and_cache(bf16(5, 128), cache, slots, 128, "ue8m0", preshuffle=True)
        aiter.deepgemm_fp8_paged_mqa_logits(
            *(empty(5, 1, 32, 128, dtype=FP8), cache[:, :, None], floats(5, 32), floats(5, 128)),
            *(*lists, 128, True, 64),
        )
        choices = floats(5, 8), empty(5, 8, dtype=torch.int32)
        aiter.biased_grouped_topk(bf16(5, 256), bf16(256), *choices, 1, 1, True, 2.5)

    assert why_not(package, layer) is None
