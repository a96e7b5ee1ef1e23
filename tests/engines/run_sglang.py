"""Runs SGLang's layers on a checkpoint, and saves what went into and came out of them.

Usage: run_sglang.py CHECKPOINTS RESULT. It sees the installed plugin, and not the checkout.
"""

import contextlib
import importlib.util
import os
import pkgutil
import sys

import mi355x

mi355x.ABSENT += ["IPython", "sgl_kernel", "tilelang", "tvm_ffi"]
os.environ.update(SGLANG_USE_AITER="1", SGLANG_OPT_USE_AITER_SILU_MUL="1")
os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{sys.argv[2]}.{os.getpid()}"

import observing
import torch
import transformers.image_utils  # noqa: F401  It must find that torchvision is absent.

mi355x.ABSENT.append("torchvision")

# SGLang would import all of its 200 models.
models = pkgutil.iter_modules(
    importlib.util.find_spec("sglang.srt.models").submodule_search_locations
)
others = {model.name for model in models} - {"deepseek_v2", "glm4_moe", "gpt_oss"}
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)

from sglang.srt.plugins import load_plugins

load_plugins()

from aiter.ops.triton.quant import dynamic_mxfp4_quant
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import fp8, fp8_utils
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import SpawnRanks, get_resources, publish
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import common

common.get_amdgpu_memory_capacity = lambda: 288 * 1024  # It would run rocminfo.
# Only q_b_proj is shuffled, so that the other FP8 layers share vLLM's kernels.
for module in (fp8, fp8_utils):
    module.use_aiter_triton_gemm_w8a8_tuned_gfx950 = lambda n, k: n != 3072


def serve(checkpoint, **options):
    runner = start(checkpoint, **options)
    runner.alloc_memory_pool()
    runner.init_attention_backends()
    return runner


def start(checkpoint, **options):
    arguments = ServerArgs(
        model_path=os.path.join(sys.argv[1], checkpoint),
        **{"skip_tokenizer_init": True, "disable_cuda_graph": True, "pre_warm_nccl": False},
        **{"max_total_tokens": 256, "context_length": 128, "max_running_requests": 4} | options,
    )
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    common.configure_logger(arguments)
    initialize_moe_config()
    get_resources().expert_location_metadata = None  # That of the model before.
    config = ModelConfig.from_server_args(arguments)
    if not torch.distributed.is_initialized():
        bootstrap.init_parallel_runtime(server_args=arguments, device="cuda", dist_port=0)
    bootstrap.init_layer_runtime(model_config=config)
    return ModelRunner(config, 0.9, gpu_id=0, nccl_port=0, server_args=arguments)


def run_linears(model):
    for name, layer in observing.quantised_linears(model).items():
        x = torch.randn(5, layer.input_size).bfloat16()
        observing.record("linear", name=name, x=x, out=layer(x)[0], shuffled=False)
    # The last again, after a fused norm and quantiser, and then with a buffer of zeros.
    for given in (dynamic_mxfp4_quant(x), (x, None, torch.zeros(5, 256))):
        observing.record("linear", name=name, x=x, out=layer(given)[0], shuffled=False)


def run_experts(kind, experts, hidden):
    x, top = torch.randn(5, hidden).bfloat16(), torch.randn(5, 16).topk(2)
    weights, ids = top.values.softmax(1), top.indices.int()
    out = experts(x.clone(), StandardTopKOutput(weights, ids, None))
    observing.record(kind, x=x, weights=weights, ids=ids, out=out)


def scattered_batch(runner):
    """Two requests, whose tokens lie scattered over SGLang's own pool. Also gives their slots."""
    cache = runner.token_to_kv_pool.get_key_buffer(0)
    cache.copy_(torch.randn(cache.shape))
    slots = (1 + torch.randperm(255)[:75]).split([70, 5])
    return decoding_batch(runner, slots), cache, slots


def decoding_batch(runner, slots):
    lengths, rows = torch.tensor([len(own) for own in slots]), torch.tensor([2, 1])
    for row, own in zip(rows, slots, strict=True):
        runner.req_to_token_pool.req_to_token[row, : len(own)] = own
    last = torch.stack([own[-1] for own in slots])
    tokens = torch.tensor([7, 9])
    batch = ForwardBatch(
        ForwardMode.DECODE, 2, tokens, rows, lengths, last, int(lengths.sum()), seq_lens_cpu=lengths
    )
    batch.positions = lengths - 1
    runner.attn_backend.init_forward_metadata(batch)
    return batch


def run_decode_step(runner):
    """The whole model, but for its head."""

    def record_block(*_):
        keys = [cache.float()[own, 0] for own in slots]
        observing.record("mla_block", keys=keys)

    def keep_input(layer, args):
        inputs.append(args[0].clone())  # The experts may overwrite it.

    def record_experts(layer, args, out):
        routing = {"weights": args[1].topk_weights, "ids": args[1].topk_ids}
        observing.record("fp8_experts", x=inputs.pop(), out=out, **routing)

    batch, cache, slots = scattered_batch(runner)
    model, inputs = runner.model.model, []
    model.layers[0].self_attn.register_forward_hook(record_block)
    model.layers[0].mlp.experts.register_forward_pre_hook(keep_input)
    model.layers[0].mlp.experts.register_forward_hook(record_experts)
    with (
        forward_context(ForwardContext(runner.attn_backend)),
        observing.recording_layers(runner.model),
    ):
        model(batch.input_ids, batch.positions, batch)


def run_attention(runner, layer):
    batch, cache, slots = scattered_batch(runner)
    q = (4 * torch.randn(2, 16, 576)).to(cache.dtype)  # as from its fused RoPE
    with forward_context(ForwardContext(runner.attn_backend)):
        out = layer(q, None, None, batch, save_kv_cache=False).view(2, 16, 512)
    keys = [cache.float()[own, 0] for own in slots]
    observing.record("attention", q=q, keys=keys, scale=layer.scaling, out=out)


def run_sparse_model():
    """A decode step of both layers. SGLang's own top-k is compiled, so it takes torch's."""

    def record_indexer(q, cache, weights, *args, **options):
        logits = paged_logits(q, cache, weights, *args, **options)
        observing.record("sparse_indexer", q=q, weights=weights, pages=cache.flatten(1))
        return logits

    def record_sparse(layer, args, out):
        cache = pool.get_key_buffer(layer.layer_id)[:, 0]
        q, out = args[0].view(2, -1, 576), out.view(2, -1, 512)
        observing.record("sparse", q=q, cache=cache, slots=slots, scale=layer.scaling, out=out)

    os.environ["SGLANG_DSA_FUSE_TOPK"] = "0"
    sizes = {"max_total_tokens": 2752, "context_length": 2600, "kv_cache_dtype": "fp8_e4m3"}
    runner = serve("glm", **sizes, dsa_decode_backend="aiter", dsa_topk_backend="torch")
    pool, model = runner.token_to_kv_pool, runner.model.model
    latents = [pool.get_key_buffer(layer) for layer in (0, 1)]
    observing.fill_caches(latents, pool.get_index_k_with_scale_buffer(0))
    pages = (1 + torch.randperm(42))[:, None] * 64 + torch.arange(64)
    slots = [pages[:40].flatten()[:2500], pages[40:].flatten()[:70]]
    batch = decoding_batch(runner, slots)
    paged_logits, dsa_indexer.aiter_paged_mqa_logits = (
        dsa_indexer.aiter_paged_mqa_logits,
        record_indexer,
    )
    for layer in model.layers:
        layer.self_attn.attn_mqa.register_forward_hook(record_sparse)
    indexer = model.layers[0].self_attn.indexer
    for name in ("wq_b", "wk", "weights_proj"):
        getattr(indexer, name).register_forward_hook(
            lambda _, __, out, name=name: observing.record(name, out=out[0])
        )
    with forward_context(ForwardContext(runner.attn_backend)):
        model(batch.input_ids, batch.positions, batch)


with observing.simulating("sglang") as session, torch.no_grad():
    torch.manual_seed(0)
    runner = serve("deepseek", kv_cache_dtype="fp8_e4m3")
    block = runner.model.model.layers[0]
    run_linears(runner.model)
    run_experts("experts", block.mlp.experts, 256)
    run_attention(runner, block.self_attn.attn_mqa)

    layer, x = block.mlp.shared_experts.down_proj, torch.randn(7, 256).bfloat16()
    launches = len(session.launches)
    layer(x)
    results = {
        "launches": len(session.launches) - launches,
        "compiled": (observing.compiled(layer, x)[0], layer(x)[0]),
        "too_large": observing.outcome(lambda: layer(x.new_ones(2048, 256))),
    }
    runner = start("gpt_oss")
    run_experts("gpt_oss", runner.model.model.layers[0].mlp.experts, 320)

    mi355x.BELIEVERS.add("forward_aiter")
    runner = serve("fp8", kv_cache_dtype="fp8_e4m3")
    run_decode_step(runner)
    layer, x = runner.model.model.layers[0].self_attn.q_b_proj, torch.randn(7, 512).bfloat16()
    launches = len(session.launches)
    layer(x)
    results["fp8"] = {
        "launches": len(session.launches) - launches,
        "refused": observing.outcome(lambda: layer(x.float())),
    }
    run_sparse_model()
    with contextlib.suppress(AttributeError):  # The plugin's hook comes first.
        Scheduler.run_event_loop(None)
observing.save(**results)
