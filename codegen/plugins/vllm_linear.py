"""vLLM's linear layers.

vLLM compiles one graph for all batch sizes, so each choice between our kernel and its own lies
inside an op.
"""

import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .hooks import require_unchanged
from .operations import BF16_LINEAR, FP8_LINEAR, LINEAR
from .router import Router

_MXFP4_FINGERPRINT = "7f8870e22ab9"
_FP8_FINGERPRINT = "b5e84b275dd8"
_NO_GPU = "vLLM finds no GPU that aiter supports"

_libraries: list[torch.library.Library] = []  # An op's kernel lasts as long as its library.


def _register_mxfp4(router: Router, registry: ModuleType) -> None:
    """Adds a kernel that prepares weights as aiter's does, and is tried just before it."""
    theirs: Any = registry.AiterMxfp4LinearKernel
    home = importlib.import_module(theirs.__module__)
    if not home.is_aiter_found_and_supported():
        return router.leave(LINEAR.name, _NO_GPU, is_fault=True)
    require_unchanged(_MXFP4_FINGERPRINT, theirs.apply_weights, home.gemm_with_dynamic_quant)

    def run(
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        shuffled: bool,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        arguments = dict(x=x, weight=weight, scale=scale if shuffled else scale.T)
        options = dict(shuffled=shuffled, out_dtype=out_dtype)
        return router.call(
            LINEAR,
            {**arguments, **options, "batch_invariant": router.is_invariant()},
            lambda: torch.ops.vllm.gemm_with_dynamic_quant(x, weight, scale, shuffled, out_dtype),
        )

    linear = _define_op("wavesmith_linear", run)

    class WavesmithMxfp4LinearKernel(theirs):
        def apply_weights(
            self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
        ) -> torch.Tensor:
            y = linear(x, layer.weight, layer.weight_scale, self.use_asm_gemm, self.out_dtype)
            return y if bias is None else y + bias

    _insert(registry, "mxfp4", WavesmithMxfp4LinearKernel, theirs)
    router.summary.hooked.append(LINEAR.name)


def _register_fp8(router: Router, registry: ModuleType) -> None:
    """The same for FP8 in blocks. We quantise the activations, inside the GEMM where that pays."""
    theirs: Any = registry.AiterFp8BlockScaledMMKernel
    require_unchanged(_FP8_FINGERPRINT, theirs.apply_weights, theirs.apply_block_scaled_mm)
    ops = importlib.import_module("vllm._aiter_ops").rocm_aiter_ops

    def run(
        x: torch.Tensor,
        weight: torch.Tensor,
        scale: torch.Tensor,
        use_triton: bool,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        def original() -> torch.Tensor:
            gemm = ops.triton_gemm_a8w8_blockscale if use_triton else ops.gemm_a8w8_blockscale
            codes, scales = ops.group_fp8_quant(x.contiguous(), 128)
            return gemm(codes, weight, scales, scale, [128, 128], output_dtype=out_dtype)

        arguments = dict(x=x, weight=weight, scale=scale, shuffled=False, out_dtype=out_dtype)
        invariance = {"batch_invariant": router.is_invariant()}
        return router.call(FP8_LINEAR, {**arguments, **invariance}, original)

    linear = _define_op("wavesmith_fp8_linear", run)

    class WavesmithFp8BlockLinearKernel(theirs):
        def process_weights_after_loading(self, layer: Any) -> None:
            super().process_weights_after_loading(layer)
            if layer.weight.dtype == torch.float8_e4m3fn:  # vLLM pads the rows of most.
                layer.weight.data = layer.weight.data.contiguous()

        def apply_weights(
            self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None, **options: Any
        ) -> torch.Tensor:
            scale, dtype = self._get_layer_params(layer).block_scale, self.config.out_dtype
            if self.use_bpreshuffle or scale.dtype != torch.float32:
                return super().apply_weights(layer, x, bias, **options)
            y = linear(x.view(-1, x.shape[-1]), layer.weight, scale, self.use_triton, dtype)
            return (y if bias is None else y + bias).to(dtype).view(*x.shape[:-1], y.shape[1])

    _insert(registry, "fp8_block", WavesmithFp8BlockLinearKernel, theirs)
    router.summary.hooked.append(FP8_LINEAR.name)


def _replace_unquantized(router: Router, module: ModuleType) -> None:
    original = module.rocm_unquantized_gemm_impl

    def run(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return _bf16_linear(router, x, weight, bias, x.dtype, lambda: original(x, weight, bias))

    _replace_kernel("rocm_unquantized_gemm", run)
    router.summary.hooked.append(BF16_LINEAR.name)


def _replace_fp32_router(router: Router, module: ModuleType) -> None:
    original = module.fp32_router_gemm_dispatch_impl

    def run(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
        return _bf16_linear(
            router, x, weight, None, torch.float32, lambda: original(x, weight, *rest)
        )

    _replace_kernel("fp32_router_gemm_dispatch", run)


def _bf16_linear(
    router: Router,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
    original: Callable[[], Any],
) -> Any:
    """It does not ask for batch invariance, under which every size would then be ours."""
    arguments = dict(x=x, weight=weight, bias=bias, out_dtype=out_dtype, batch_invariant=False)
    return router.call(BF16_LINEAR, arguments, original)


def _replace_kernel(op: str, function: Callable[..., Any]) -> None:
    """The op stays in vLLM's graphs, where its fusions look for it."""
    key = importlib.import_module("vllm.platforms").current_platform.dispatch_key
    _libraries.append(torch.library.Library("vllm", "FRAGMENT"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is replaced.
        _libraries[-1].impl(op, function, key, allow_override=True)


def _insert(registry: ModuleType, kind: str, ours: type, theirs: type) -> None:
    rocm = registry.PlatformEnum.ROCM
    kernels = getattr(registry, f"_POSSIBLE_{kind.upper()}_KERNELS")[rocm]
    place = kernels.index(theirs)
    registry.register_linear_kernel(ours, rocm, kind)
    kernels.insert(place, kernels.pop(kernels.index(ours)))


def _define_op(name: str, run: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def fake(
        x: torch.Tensor, weight: torch.Tensor, scale: object, flag: bool, out_dtype: torch.dtype
    ) -> torch.Tensor:
        return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype)

    define = importlib.import_module("vllm.utils.torch_utils").direct_register_custom_op
    define(name, run, fake_impl=fake)
    return getattr(torch.ops.vllm, name)


_LAYERS = "vllm.model_executor.layers"
# Each operation, the module that it waits for, and what it does then.
HOOKS = (
    (LINEAR.name, "vllm.model_executor.kernels.linear", _register_mxfp4),
    (FP8_LINEAR.name, "vllm.model_executor.kernels.linear", _register_fp8),
    (BF16_LINEAR.name, f"{_LAYERS}.utils", _replace_unquantized),
    (BF16_LINEAR.name, f"{_LAYERS}.fused_moe.router.gate_linear", _replace_fp32_router),
)
