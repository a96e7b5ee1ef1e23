"""The calls that vLLM makes on gfx950, with VLLM_ROCM_USE_AITER=1 and its other defaults."""

from collections.abc import Iterator
from dataclasses import replace

from ..arithmetic import round_up
from .engine import FP8, Engine, Outcome, call
from .formats import Format, Mxfp4, NotOurs, Unquantized
from .layers import Experts, Indexer, Latents, Linear, Mla, Norm, Router

# vLLM shuffles a weight only if aiter has tuned both of its shuffled GEMMs for that shape. By K,
# these are the values of N for which aiter e4048607a5 has.
_SHUFFLED = {
    1024: (8192,),
    1536: (3072,),
    2048: (8192,),
    3584: (8192,),
    4096: (8192,),
    7168: (8192,),
    8192: (1280, 2560, 7168, 8192, 10240, 14336, 57344),
    14336: (4096,),
    16384: (16384, 106496),
    28672: (8192,),
    53248: (16384,),
}
_OWN_TRITON = (
    "for sparse models, vLLM normalises, rotates and writes both caches in its own kernels"
)


class Vllm(Engine):
    title = "vLLM 0.33"

    def fuses_shared_experts(self) -> bool:
        asked = self.model.options.shared_experts == "fused"
        return asked and self.model.architecture.can_fuse

    def linear(self, layer: Linear, format: Format | None) -> Iterator[Outcome]:
        """It fuses two of the indexer's projections, and dequantises `wk` for that."""
        if layer.name.endswith(("indexer.wk", "indexer.weights_proj")):
            sizes = map(self.model.config.size, ("index_head_dim", "index_n_heads"))
            layer, format = replace(layer, n=sum(sizes)), Unquantized()
        return super().linear(layer, format)

    def mxfp4_linear(self, layer: Linear) -> Iterator[Outcome]:
        is_shuffled = layer.n in _SHUFFLED.get(layer.k, ())
        return self.gemm_calls(layer, "shuffled" if is_shuffled else "plain")

    def fp8_layout(self, layer: Linear) -> str:
        return "plain"

    def unquantized_linear(self, layer: Linear) -> Outcome:
        if layer.name != "mlp.gate":
            return self.bf16_gemm_call(layer)
        if self.model.name.startswith("glm4"):
            return NotOurs("vLLM keeps this router's weights in float32")
        return self.bf16_gemm_call(layer, self._logits_dtype)

    def fp8_experts(self, layer: Experts) -> Outcome:
        if layer.weights_input:
            return NotOurs("vLLM cannot weight the input of block-scaled experts")
        return super().fp8_experts(self._with_masked_id(layer))

    def experts(self, layer: Experts, format: Mxfp4) -> Outcome:
        if format.activations not in ("", "mxfp4"):
            return NotOurs(f"vLLM does not call fused_moe on {format.activations} activations")
        if layer.weights_input:
            return NotOurs("vLLM asks for doweight_stage1, which fused_moe refuses")
        weight_only = not format.activations
        if not weight_only:
            hidden_step, step = 256, 128
        else:
            hidden_step = step = 256 if layer.swiglu or format.method == "quark" else 128
        hidden, width = round_up(layer.hidden, hidden_step), round_up(layer.intermediate, step)
        # It rounds down the padding that it declares. If it also doubles it, fused_moe halves it.
        pads = {
            "hidden_pad": (hidden - layer.hidden) // 128 * 128,
            "intermediate_pad": (width - layer.intermediate) // 64 * 64,
        }
        layer = self._with_masked_id(layer)
        if layer.swiglu:  # It does not pass on the configuration's limit.
            layer = replace(layer, limit=0)
        # For these it sets AITER_BF16_FP8_MOE_BOUND to 0.
        always = weight_only and not layer.swiglu and format.method != "quark"
        return self.moe_call(
            layer, hidden, width, weight_only=weight_only, always_quantizes=always, **pads
        )

    def _with_masked_id(self, layer: Experts) -> Experts:
        """With fused shared experts under --ep, each token gets one more, which the mask drops."""
        return replace(layer, top_k=layer.top_k + 1) if layer.shared and self.model.ep else layer

    def norm(self, layer: Norm, format: Format | None) -> Iterator[Outcome]:
        if layer.sparse:
            yield NotOurs(_OWN_TRITON)
            return
        if layer.second_width:
            yield self.norm_call(layer.width, "once compiled", hidden2=layer.second_width)
            yield self.norm_call(layer.second_width)
        yield self.norm_call(layer.width)

    def latents(self, layer: Latents, format: Format | None) -> Iterator[Outcome]:
        if layer.attention.sparse:
            yield NotOurs(_OWN_TRITON)
        else:
            yield call("mla_write_cache", **self.cache_keys(layer))
        w_dtype, name = ("mxfp4", "FP4") if self.model.method == "quark" else (FP8, "FP8")
        switch = f"VLLM_ROCM_USE_AITER_{name}BMM=1"
        yield NotOurs(f"RoPE is vLLM's own, and so are the absorbed products without {switch}")
        yield from self.absorbed_calls(layer, w_dtype, f"only with {switch}")

    def indexer(self, layer: Indexer) -> Iterator[Outcome]:
        yield NotOurs(_OWN_TRITON)
        yield call(
            "indexer_logits", "with --block-size 16 or 64", heads=layer.heads, page_size=(16, 64)
        )
        if layer.top_k == 2048:
            yield call("indexer_topk", k=layer.top_k)
        else:
            yield NotOurs("vLLM asks aiter only for the top 2048")

    def router(self, layer: Router) -> Outcome:
        return self.route_call(layer, self._logits_dtype)

    @property
    def _logits_dtype(self) -> str:
        is_asked = self.model.config.get("moe_router_dtype", str) == "float32"
        return "fp32" if is_asked or self.model.name.startswith("glm") else self.model.dtype

    def mla(self, layer: Mla) -> Iterator[Outcome]:
        is_fp8 = self.model.kv_dtype == FP8
        if layer.sparse and not layer.rope_dim and not is_fp8:
            yield NotOurs("vLLM runs its own Triton kernel on a cache without RoPE")
            return
        yield from self.mla_calls(layer, round_up(layer.heads, 16))
        if layer.heads == 24:
            yield from self.mla_calls(layer, 24, "unpadded, if aiter has such a kernel")
        if layer.heads < 16 and not layer.sparse and not is_fp8:
            note = "mla_gluon, while a layer's cache is within 2 GiB"
            calls = list(self.mla_calls(layer, layer.heads, note, split_q=True, uniform_q=True))
            yield from calls if 16 % layer.heads == 0 else calls[1:]  # Only drafts, otherwise.
