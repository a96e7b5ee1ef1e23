"""Runs vLLM on the checkpoints, and saves what went into and came out of its layers.

Usage: run_vllm.py CHECKPOINTS RESULT. It sees the installed plugin, and not the checkout.
"""

import functools
import os
import sys

import mi355x

mi355x.ABSENT += ["llguidance", "xgrammar"]
os.environ["VLLM_ROCM_USE_AITER"] = "1"
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_V2_MODEL_RUNNER="0")

import observing
import torch
import transformers.image_utils  # noqa: F401  It must find that torchvision is absent.

mi355x.ABSENT.append("torchvision")

from vllm.plugins import load_general_plugins

load_general_plugins()
imports_aiter = "aiter" in sys.modules

from vllm import LLM, ModelRegistry, SamplingParams
from vllm._aiter_ops import rocm_aiter_ops
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
from vllm.models.deepseek_v32 import GlmMoeDsaForCausalLM
from vllm.v1.attention.backends.mla import rocm_aiter_mla
from vllm.v1.attention.backends.mla.rocm_aiter_mla_sparse import ROCMAiterMLASparseImpl
from vllm.v1.sample.ops import topk_topp_sampler

# vLLM's own compiled operators, which in this wheel are for NVIDIA.
torch.ops._C_cache_ops.reshape_and_cache_flash = lambda *_: None
torch.ops._C.silu_and_mul = mi355x.missing("_C", "silu_and_mul")
torch.ops.aiter.top_k_top_p_sampling_from_probs = lambda scores, *_, **__: scores.argmax(-1)
rocm_aiter_mla._fp8_mla_prefill_supported = lambda: False  # The stand-in has only bf16's.
topk_topp_sampler.HAS_TRITON = False  # The interpreter cannot run that kernel.
for architecture in (DeepseekV3ForCausalLM, GptOssForCausalLM):  # It spares a second process.
    ModelRegistry.register_model(architecture.__name__, architecture)
ModelRegistry.register_model("GlmMoeDsaForCausalLM", GlmMoeDsaForCausalLM)  # A class's alias.
engines = []


def start(checkpoint, norms="native", **options):
    """With graphs, vLLM would choose aiter's norms itself."""
    norms = dict.fromkeys(("rms_norm", "fused_add_rms_norm"), (norms,))
    sizes = {"max_model_len": 64, "kv_cache_memory_bytes": 1 << 20, "max_num_batched_tokens": 32}
    llm = LLM(
        os.path.join(sys.argv[1], checkpoint),
        **{"skip_tokenizer_init": True, "enforce_eager": True, "async_scheduling": False},
        max_num_seqs=4,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"ir_op_priority": norms},
        **sizes | options,
    )
    engines.append(llm)  # One that is collected takes the others' workspace with it.
    return llm, llm.apply_model(lambda model: model)[0]


def generate(llm, lengths=(21, 5), steps=3):
    prompts = [{"prompt_token_ids": [2 + n % 100 for n in range(length)]} for length in lengths]
    answers = llm.generate(
        prompts, SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
    )
    return [list(answer.outputs[0].token_ids) for answer in answers]


def watch(cls, method, record):
    original = getattr(cls, method)

    def watched(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        record(result, self, *args, **kwargs)
        return result

    setattr(cls, method, functools.wraps(original)(watched))


def record_experts(out, layer, x, topk_weights, topk_ids, **_):
    kind = "experts" if getattr(layer, "w13_bias", None) is None else "gpt_oss"
    kind = "fp8_experts" if layer.w13_weight.dtype == torch.float8_e4m3fn else kind
    observing.record(kind, x=x, weights=topk_weights, ids=topk_ids, out=out)


def record_attention(out, impl, q, cache, metadata, layer):
    """Finds the keys through the block table, and not the lists that the kernel is given."""
    decode = metadata.decode
    pairs = zip(decode.block_table, decode.seq_lens.tolist(), strict=True)
    keys = [cache[blocks.long()].flatten(0, 1)[:length] for blocks, length in pairs]
    q = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
    if cache.element_size() == 1:
        q, keys = q.double() * layer._q_scale, [one.double() * layer._k_scale for one in keys]
    observing.record("attention", q=q, keys=keys, scale=impl.scale, out=out[0])


def record_cache_write(_, impl, latent, rope, cache, slots, *args, **options):
    if cache.numel():
        slots = slots.flatten()
        rows, slots = (
            torch.cat([latent, rope[:, 0]], 1)[: len(slots)][slots >= 0],
            slots[slots >= 0],
        )
        stored = cache.view(torch.float8_e4m3fn) if cache.element_size() == 1 else cache
        observing.record("cache", rows=rows, stored=stored.flatten(0, 1)[slots])


def record_linear(name):
    def hook(layer, inputs, out):
        out = out[0] if isinstance(out, tuple) else out
        shuffled = layer.scheme.ocp_mx_linear.use_asm_gemm
        observing.record("linear", name=name, x=inputs[0], out=out, shuffled=shuffled)

    return hook


def run_sparse_model():
    """The scheduler is told that two prompts are cached, since to prefill them would take long."""

    def record_indexer(_, op, hidden, q, k, weights):
        pages = op.k_cache.kv_cache.view(torch.uint8).flatten(1)
        observing.record("sparse_indexer", q=q, weights=weights, pages=pages)

    def record_sparse(out, impl, q, cache, metadata, layer):
        at = torch.arange(metadata.block_table.shape[1] * metadata.block_size)
        table = metadata.block_table[:, at // metadata.block_size].long()
        slots = table * metadata.block_size + at % metadata.block_size
        slots = [own[:length] for own, length in zip(slots, metadata.seq_lens, strict=True)]
        cache = cache.flatten(0, 1)
        observing.record("sparse", q=q, cache=cache, slots=slots, scale=impl.scale, out=out[0])

    def skip_prefill(_, scheduler, request):
        request.num_computed_tokens = request.num_tokens - 1

    RoutedExperts.forward_modular = RoutedExperts.forward_modular.__wrapped__  # Unwatched.
    mi355x.BELIEVERS.clear()
    os.environ["VLLM_ROCM_USE_AITER_FP8BMM"] = "1"
    rocm_aiter_ops.refresh_env_variables()
    mla_attention.tqdm = lambda sizes, **_: sizes[:1]  # It would warm up with 1 to 1,024 tokens.
    sizes = {"max_model_len": 2600, "kv_cache_memory_bytes": 4 << 20, "max_num_batched_tokens": 4}
    llm, model = start("glm", norms="aiter", kv_cache_dtype="fp8", **sizes)
    first, second = (layer.self_attn for layer in model.model.layers)
    observing.fill_caches([first.kv_cache, second.kv_cache], first.indexer.k_cache.kv_cache)
    watch(type(first.indexer_op), "forward_hip", record_indexer)
    watch(ROCMAiterMLASparseImpl, "forward_mqa", record_sparse)
    watch(type(llm.llm_engine.engine_core.engine_core.scheduler), "add_request", skip_prefill)
    return generate(llm, (2500, 70), steps=2)


with observing.simulating("vllm") as session, torch.inference_mode():
    llm, model = start("deepseek")
    watch(RoutedExperts, "forward_modular", record_experts)
    watch(rocm_aiter_mla.AiterMLAImpl, "forward_mqa", record_attention)
    watch(rocm_aiter_mla.AiterMLAImpl, "do_kv_cache_update", record_cache_write)
    linears = observing.quantised_linears(model)
    hooks = [one.register_forward_hook(record_linear(name)) for name, one in linears.items()]
    tokens = generate(llm)
    for hook in hooks:
        hook.remove()

    layer = linears["model.layers.0.mlp.shared_experts.down_proj"]
    x = torch.randn(7, 256).bfloat16()
    launches = len(session.launches)
    compiled = observing.compiled(layer, x)[0]
    results = {
        "tokens": tokens,
        "imports_aiter": imports_aiter,
        "launches": len(session.launches) - launches,
        "compiled": (compiled, layer(x)[0]),
        "too_large": observing.outcome(lambda: layer(x.new_ones(2048, 256))),
    }

    generate(start("kimi")[0])
    llm, model = start("gpt_oss", attention_backend="ROCM_AITER_UNIFIED_ATTN")
    with set_forward_context(None, llm.llm_engine.vllm_config):
        model.model.layers[0].mlp(torch.randn(5, 320).bfloat16())

    mi355x.BELIEVERS.add("rocm_unquantized_gemm")  # Each shape of the others would cost a compile.
    llm, model = start("fp8", norms="aiter", kv_cache_dtype="fp8")
    with observing.recording_layers(model):
        generate(llm)
    layer, x = model.model.layers[0].self_attn.q_b_proj, torch.randn(7, 512).bfloat16()
    launches = len(session.launches)
    compiled = observing.compiled(layer, x)[0]
    results["fp8"] = {
        "launches": len(session.launches) - launches,
        "compiled": (compiled, layer(x)[0]),
        "refused": observing.outcome(lambda: layer(x.float())),
    }
    results["tokens"] += run_sparse_model()
observing.save(**results)
