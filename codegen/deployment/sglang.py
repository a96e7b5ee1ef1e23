"""The calls that SGLang makes on gfx950, with SGLANG_USE_AITER=1 and its other defaults."""

from collections.abc import Iterator
from typing import Any

from ..arithmetic import round_up
from .engine import BLOCK, FP8, Engine, Outcome, call
from .formats import Format, Fp8Blocks, Mxfp4, NotOurs, Unquantized
from .layers import Experts, Indexer, Latents, Linear, Mla, Norm, Router

# From ROCm 7.2, SGLang shuffles FP8 weights but for these (N, K), which go to a Triton kernel.
_PLAIN_FP8 = {
    *((512, 7168), (1024, 8192), (2112, 7168), (3072, 1536), (4096, 7168), (4608, 7168)),
    *((7168, 256), (7168, 2048), (7168, 2304), (8192, 1024), (8192, 32768), (16384, 1536)),
    (32768, 8192),
}


class Sglang(Engine):
    title = "SGLang 0.5.23"

    def fuses_shared_experts(self) -> bool:
        architecture, config = self.model.architecture, self.model.config
        if self.model.options.shared_experts == "fused":
            return architecture.can_fuse
        assert architecture.moe
        is_single = config.number("n_shared_experts") <= 1
        return is_single and config.size(architecture.moe.count) in architecture.sglang_fuses

    def mxfp4_linear(self, layer: Linear) -> Iterator[Outcome]:
        yield from self.gemm_calls(layer, "plain")
        # In decode, this one layer of a model of DeepSeek-V3's size adds into a float32 buffer.
        has_buffer = layer.k == 7168 and self.model.config.values.get("n_routed_experts") == 256
        if has_buffer and layer.name == "mlp.shared_experts.gate_up_proj":
            keys = {"n": layer.n, "k": layer.k, "layout": "plain", "a_dtype": self.model.dtype}
            yield call("gemm", "gemm_afp4wfp4_pre_quant", **keys, out_dtype="fp32")

    def fp8_layout(self, layer: Linear) -> str:
        is_plain = (layer.n, layer.k) in _PLAIN_FP8 and self.model.name != "deepseek_v4"
        return "plain" if is_plain else "shuffled"

    def unquantized_linear(self, layer: Linear) -> Outcome:
        if layer.name == "lm_head" or (layer.name, self.model.name[:4]) == ("mlp.gate", "glm4"):
            return NotOurs("SGLang multiplies it with torch")
        return self.bf16_gemm_call(layer)

    def experts(self, layer: Experts, format: Mxfp4) -> Outcome:
        if format.method == "quark" and not format.activations:
            return NotOurs("SGLang cannot load Quark's MXFP4 with unquantised activations")
        if format.method == "quark" and format.activations != "mxfp4":
            return NotOurs(f"fused_moe does not take {format.activations} activations")
        if format.method == "mxfp4" and not layer.swiglu:
            return NotOurs("SGLang applies GPT-OSS's activation to any checkpoint of this format")
        hidden = round_up(layer.hidden, 256) if format.method == "mxfp4" else layer.hidden
        width = round_up(layer.intermediate, 128 if format.method == "fp8" else 256)
        pads: dict[str, Any] = (
            {  # A rank holds whole blocks, even where an even share would not be.
                "hidden_pad": hidden - round_up(layer.hidden, BLOCK),
                "intermediate_pad": width - round_up(layer.intermediate, BLOCK),
            }
        )
        return self.moe_call(layer, hidden, width, weight_only=format.method != "quark", **pads)

    def norm(self, layer: Norm, format: Format | None) -> Iterator[Outcome]:
        """It quantises in the norm for MXFP4, but not for FP8 of `quant_method` "fp8"."""
        quantize = "mxfp4" if isinstance(format, Mxfp4) else "none"
        yield self.norm_call(layer.width, hidden2=layer.second_width, quantize=quantize)
        if layer.second_width:  # As in prefill, and on two streams.
            yield from map(self.norm_call, (layer.width, layer.second_width))

    def latents(self, layer: Latents, format: Format | None) -> Iterator[Outcome]:
        model = self.model
        keys = self.cache_keys(layer)
        keys.update(table_dtype=model.dtype, neox=layer.neox)
        keys["fp8_out"] = model.kv_dtype == FP8 and layer.attention.heads != 12
        yield call("mla_rope_cache", **keys)
        is_glm = model.name == "glm_moe_dsa" and isinstance(format, Unquantized)
        if isinstance(format, Fp8Blocks) or is_glm:
            yield from self.absorbed_calls(layer, FP8)
            if layer.attention.sparse:
                keys |= {"nope_dim": layer.nope_dim, "w_dtype": FP8, "quantize_x": True}
                yield call("mla_absorb_cache", **keys)
        elif (model.method, model.name) == ("quark", "deepseek_v3"):
            yield from self.absorbed_calls(layer, FP8 if isinstance(format, NotOurs) else "mxfp4")
        else:
            yield NotOurs("SGLang multiplies by the absorbed weights with torch")

    def indexer(self, layer: Indexer) -> Iterator[Outcome]:
        yield NotOurs("SGLang has its own top-k, and for GLM-5 its own indexer up to 48 tokens")
        yield call("indexer_prepare", neox=layer.neox, table_dtype=self.model.dtype)
        yield call("indexer_write")
        yield call("indexer_logits", heads=layer.heads)

    def router(self, layer: Router) -> Outcome:
        if layer.groups and not layer.biased:
            return NotOurs("SGLang has its own grouped top-k without a bias")
        is_wide = self.model.name.startswith("glm4")  # The bias is rounded to the logits' dtype.
        return self.route_call(layer, "fp32" if is_wide else self.model.dtype)

    def mla(self, layer: Mla) -> Iterator[Outcome]:
        option = ""
        if layer.sparse or layer.heads not in (16, 128):
            option = "--dsa-decode-backend aiter" if layer.sparse else "--attention-backend aiter"
            yield NotOurs(f"SGLang runs its own Triton kernel, unless started with {option}")
        note = option and f"only with {option}"
        if layer.heads == 12 and self.model.kv_dtype == FP8 and not layer.sparse:
            dtype = self.model.dtype
            yield from self.mla_calls(layer, 16, note, q_dtype=(dtype, FP8))
            keys = {"q_dtype": dtype, "split_q": True, "uniform_q": True}
            yield from self.mla_calls(layer, 12, "mla_gluon", **keys)
        elif layer.heads < 16 or layer.heads % 16 == 0:
            yield from self.mla_calls(layer, max(layer.heads, 16), note)
        else:
            yield NotOurs("its aiter backend takes up to 16 heads a rank, or a multiple of 16")
