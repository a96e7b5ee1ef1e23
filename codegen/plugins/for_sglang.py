"""The plugin for SGLang. Every hook goes through its HookRegistry."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..errors import UserError
from .hooks import ESSENTIAL, attaching, has_aiter, require_unchanged
from .operations import FP8_LINEAR, FP8_PRODUCTS, LINEAR
from .router import Router, StrictError
from .settings import read_settings

TESTED = "0.5.23"
# The paths are those by which SGLang imports them.
AITER_FUNCTIONS = (
    "aiter.mla.mla_decode_fwd",
    "aiter.ops.triton.gluon.mla_gluon.mla_gluon",
    "aiter.fused_moe.fused_moe",
    "aiter.ops.quant.per_group_quant_hip",
    "aiter.ops.triton.fused_fp8_quant.fused_flatten_fp8_group_quant",
    "aiter.ops.triton.fused_mxfp4_quant.fused_flatten_mxfp4_quant",
    "aiter.gemm_a8w8_blockscale",
    "aiter.gemm_a8w8_blockscale_bpreshuffle",
    "aiter.ops.triton.gemm_a8w8_blockscale.gemm_a8w8_blockscale",
    "aiter.tuned_gemm.gemm_a16w16",
    "aiter.ops.triton.gemm_a16w16.gemm_a16w16",
    "aiter.rmsnorm2d_fwd",
    "aiter.rmsnorm2d_fwd_with_add",
    "aiter.ops.fused_qk_rmsnorm_group_quant.fused_qk_rmsnorm",
    "aiter.ops.triton.fused_fp8_quant.fused_rms_fp8_group_quant",
    "aiter.ops.triton.fused_mxfp4_quant.fused_rms_mxfp4_quant",
    f"aiter.ops.triton.{FP8_PRODUCTS}.{FP8_PRODUCTS}",
    "aiter.ops.triton.batched_gemm_afp4wfp4_pre_quant.batched_gemm_afp4wfp4_pre_quant",
    "aiter.ops.triton.fused_kv_cache.fused_qk_rope_cat_and_cache_mla",
    "aiter.ops.triton.fusions.fused_bmm_rope_kv_cache.fused_fp8_bmm_rope_cat_and_cache_mla",
    "aiter.biased_grouped_topk",
    "aiter.fused_moe.fused_topk",
    "aiter.ops.cache.indexer_k_quant_and_cache",
    "aiter.ops.cache.indexer_qk_rope_quant_and_cache",
    "aiter.ops.triton.pa_mqa_logits.deepgemm_fp8_paged_mqa_logits",
)
_SCHEME = "sglang.srt.layers.quantization.quark.schemes.quark_w4a4_mxfp4"
# For activations that arrive quantised, or with a buffer. aiter's old paths to these import a
# module twice, so they are hooked where the scheme holds them, as `_<name>_orig`.
_SCHEME_FUNCTIONS = ("gemm_afp4wfp4", "gemm_afp4wfp4_pre_quant", "gemm_a4w4")
# What `apply_weights` calls on bf16 activations, which we replace by one launch.
_REPLACED = ("dynamic_mxfp4_quant", "gemm_afp4wfp4", "per_1x32_f4_quant", "gemm_a4w4")
_LINEAR_FINGERPRINT = "7684d4542e9c"
_FP8_UTILS = "sglang.srt.layers.quantization.fp8_utils"
_FP8_FINGERPRINT = "fc941160fe05"
_OTHER_WEIGHTS = ("_ptpc_weight", "_mxscale_w_scale")  # Copies that SGLang may hang on a weight.


@functools.cache
def register() -> Router:
    try:
        router = Router("SGLang", read_settings(), _is_invariant)
        if has_aiter(router):
            _attach(router)
    except (UserError, StrictError) as error:  # SGLang would log an Exception and carry on.
        raise SystemExit(f"wavesmith: {error}") from None
    return router


def _attach(router: Router) -> None:
    with attaching(router, "linear", TESTED):
        scheme = importlib.import_module(_SCHEME)
        helpers = [getattr(scheme, at + name) for name in _REPLACED for at in ("", "_aiter_")]
        require_unchanged(_LINEAR_FINGERPRINT, scheme.QuarkW4A4MXFP4.apply_weights, *helpers)
        _around(f"{_SCHEME}.QuarkW4A4MXFP4.apply_weights", functools.partial(_linear, router))
        router.summary.hooked.append("linear")
        for name in _SCHEME_FUNCTIONS:
            _around(f"{_SCHEME}._{name}_orig", router.around(name))
    with attaching(router, FP8_LINEAR.name, TESTED):
        utils = importlib.import_module(_FP8_UTILS)
        require_unchanged(_FP8_FINGERPRINT, utils.aiter_w8a8_block_fp8_linear)
        hook = functools.partial(_fp8_linear, router, utils)
        _around(f"{_FP8_UTILS}.aiter_w8a8_block_fp8_linear", hook)
        router.summary.hooked.append(FP8_LINEAR.name)
    for path in AITER_FUNCTIONS:
        name = path.rpartition(".")[2]
        with attaching(router, name, TESTED, optional=name not in ESSENTIAL):
            for copy in _copies(path):
                _around(copy, router.around(name))
    with attaching(router, "the summary", TESTED):
        summarise = functools.partial(_summarise_before_serving, router)
        _around("sglang.srt.managers.scheduler.Scheduler.run_event_loop", summarise)


def _copies(path: str) -> Iterable[str]:
    """An old path into aiter's Triton kernels runs a module twice, and either copy may be used."""
    home, _, name = path.rpartition(".")
    true_home = importlib.import_module(home).__name__
    return {getattr(sys.modules[one], name): f"{one}.{name}" for one in (true_home, home)}.values()


def _around(target: str, hook: Callable[..., Any]) -> None:
    home, _, name = target.rpartition(".")
    getattr(pkgutil.resolve_name(home), name)  # The registry would only log that it is missing.
    hooks = importlib.import_module("sglang.srt.plugins.hook_registry")
    hooks.HookRegistry.register(target, hook, hooks.HookType.AROUND)


def _linear(
    router: Router, original: Callable[..., Any], scheme: Any, layer: Any, x: Any, bias: Any = None
) -> Any:
    if isinstance(x, tuple) or torch.compiler.is_dynamo_compiling():
        return original(scheme, layer, x, bias)  # Its ops reach the hooks on aiter's GEMMs.
    arguments = {"x": x, "weight": layer.weight, "scale": layer.weight_scale}
    arguments["shuffled"] = getattr(layer, "use_aiter_asm_fp4_gemm", False)
    arguments |= {"out_dtype": scheme.out_dtype, "batch_invariant": router.is_invariant()}
    y = router.call(LINEAR, arguments, lambda: original(scheme, layer, x))
    return y if bias is None else y + bias


def _fp8_linear(
    router: Router,
    utils: Any,
    original: Callable[..., Any],
    input: torch.Tensor,
    weight: torch.Tensor,
    block_size: list[int],
    weight_scale: torch.Tensor,
    input_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> Any:
    theirs = functools.partial(original, input, weight, block_size, weight_scale, input_scale)
    has_copies = any(getattr(weight, name, None) is not None for name in _OTHER_WEIGHTS)
    if input_scale is not None or has_copies or torch.compiler.is_dynamo_compiling():
        return theirs(bias)  # Its calls reach the hooks on aiter's functions.
    is_plain = utils.use_aiter_triton_gemm_w8a8_tuned_gfx950(*weight.shape)
    arguments = {"x": input.view(-1, input.shape[-1]), "weight": weight, "scale": weight_scale}
    options = {"shuffled": utils._use_aiter_bpreshuffle_gfx95 and not is_plain}
    options |= {"out_dtype": input.dtype, "batch_invariant": router.is_invariant()}
    y = router.call(FP8_LINEAR, arguments | options, theirs).view(*input.shape[:-1], len(weight))
    return y if bias is None else y.add_(bias)


def _summarise_before_serving(
    router: Router, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    router.log_summary("SGLANG_USE_AITER")
    return original(*args, **kwargs)


def _is_invariant() -> bool:
    ops = sys.modules.get("sglang.srt.batch_invariant_ops")  # Imported to turn the mode on.
    return ops is not None and ops.is_batch_invariant_mode_enabled()
