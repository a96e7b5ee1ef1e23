"""The plugin for vLLM.

vLLM loads it in every process, also in one that must not initialise HIP before it forks. Importing
aiter would do that, so each hook waits until vLLM itself imports the module.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import vllm_linear
from .hooks import ESSENTIAL, after_import, attaching, has_aiter
from .operations import FP8_PRODUCTS
from .router import Router
from .settings import VARIABLES, read_settings

TESTED = "0.33.0"
# vLLM has no registry for these. It imports each where it calls it, and so finds our wrapper.
# The paths are those of the modules that define them.
AITER_FUNCTIONS = (
    "aiter.mla.mla_decode_fwd",
    "aiter.ops.triton.gluon.mla_gluon.mla_gluon",
    "aiter.ops.triton.attention.sparse_mla.sparse_mla_fwd",
    "aiter.fused_moe.fused_moe",
    "aiter.ops.quant.per_group_quant_hip",
    "aiter.ops.gemm_op_a8w8.gemm_a8w8_blockscale_bpreshuffle",
    "aiter.ops.rmsnorm.rms_norm",
    "aiter.ops.rmsnorm.rmsnorm2d_fwd_with_add",
    "aiter.ops.fused_qk_norm_rope_cache_quant._fused_qk_rmsnorm",
    "aiter.ops.triton.quant.fused_fp8_quant.fused_rms_fp8_group_quant",
    "aiter.ops.triton.gemm.batched.batched_gemm_a16wfp4.batched_gemm_a16wfp4",
    f"aiter.ops.triton.gemm.batched.{FP8_PRODUCTS}.{FP8_PRODUCTS}",
    "aiter.ops.cache.fused_qk_rope_concat_and_cache_mla",
    "aiter.ops.topk.biased_grouped_topk",
    "aiter.ops.topk.grouped_topk",
    "aiter.ops.topk.topk_gating",
    "aiter.ops.moe_op.topk_softmax",
    "aiter.ops.triton.attention.pa_mqa_logits.deepgemm_fp8_paged_mqa_logits",
    "aiter.ops.topk.top_k_per_row_decode",
)
_CACHE_WRITE = "vllm._custom_ops.concat_and_cache_mla"  # Its own, with the parameters of aiter's.

Attach = Callable[[Router, ModuleType], None]


@functools.cache
def register() -> Router:
    envs = importlib.import_module("vllm.envs")
    router = Router("vLLM", read_settings(), lambda: envs.VLLM_BATCH_INVARIANT)
    if not has_aiter(router):
        return router

    def hook(name: str, module: str, attach: Attach, optional: bool = False) -> None:
        def on_import(module: ModuleType) -> None:
            with attaching(router, name, TESTED, optional=optional):
                attach(router, module)

        with attaching(router, name, TESTED, optional=optional):
            after_import(module, on_import)

    for name, module, attach in vllm_linear.HOOKS:
        if name in router.settings.skipped:  # Its op would hide the quantiser from vLLM's fusions.
            router.summary.hooked.append(name)
        else:
            hook(name, module, attach)
    for path in (*AITER_FUNCTIONS, _CACHE_WRITE):
        module, _, name = path.rpartition(".")
        around = router.around(name)
        if name == "fused_moe":
            around = functools.partial(_with_true_padding, around)
        optional = path in AITER_FUNCTIONS and name not in ESSENTIAL
        hook(name, module, functools.partial(_rebind, name, around), optional)
    hook("the summary", "vllm.v1.worker.gpu_worker", _summarise_after_warm_up)
    # vLLM passes these on to Ray's workers. They also key its cache of compiled graphs, in which
    # those with our op must not mix with the others.
    with attaching(router, "its compile cache", TESTED):
        envs.environment_variables.update(dict.fromkeys(VARIABLES, lambda: True))
    return router


def _rebind(name: str, hook: Callable[..., Any], router: Router, module: ModuleType) -> None:
    original = getattr(module, name)

    @functools.wraps(original)  # vLLM reads the signature, to learn what this aiter can do.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(module, name, wrapper)
    if "aiter" in sys.modules and vars(sys.modules["aiter"]).get(name) is original:
        setattr(sys.modules["aiter"], name, wrapper)  # It was imported before the plugin.


def _with_true_padding(
    hook: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """vLLM doubles the padding of experts that it does not divide between ranks.

    `aiter_compat` knows that of 256 or more, but takes 128 on trust and would drop real channels.
    """
    if kwargs.get("intermediate_pad") == 128:
        ranks = importlib.import_module("vllm.distributed").get_tensor_model_parallel_world_size()
        expert_mask = args[5] if len(args) > 5 else kwargs.get("expert_mask")
        if ranks == 1 or expert_mask is not None:
            kwargs["intermediate_pad"] = 64
    return hook(original, *args, **kwargs)


def _summarise_after_warm_up(router: Router, module: ModuleType) -> None:
    warm_up = module.Worker.compile_or_warm_up_model

    @functools.wraps(warm_up)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = warm_up(*args, **kwargs)
        router.log_summary("VLLM_ROCM_USE_AITER")
        return result

    module.Worker.compile_or_warm_up_model = wrapper
