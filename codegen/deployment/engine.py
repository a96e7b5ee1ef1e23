"""What vLLM and SGLang have in common: the calls that a layer becomes."""

import abc
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..errors import UserError
from ..plugins.losses import find_loss
from .formats import Format, Fp8Blocks, Mxfp4, NotOurs, Unquantized
from .layers import Experts, Indexer, Latents, Linear, Mla, Norm, Other, Router
from .model import Model, Part

BLOCK = 32  # Of MXFP4.
FP8 = "fp8_e4m3"
_SWIGLU_LIMIT = 7


@dataclass(frozen=True)
class Call:
    """A `[[kernel]]` table. A tuple in place of a value is a list."""

    family: str
    keys: tuple[tuple[str, Any], ...]
    note: str = ""


Outcome = Call | NotOurs


def call(family: str, note: str = "", **keys: Any) -> Call:
    return Call(family, tuple(keys.items()), note)


class Engine(abc.ABC):
    """A new kind of layer needs a method here, and a case in `outcomes`."""

    title: ClassVar[str]

    def __init__(self, model: Model) -> None:
        self.model = model

    def parts(self) -> Iterator[Part]:
        """Of every layer, after any shared experts have joined the routed ones."""
        for parts in self.model.layers:
            routed, shared = _experts(parts)
            if (
                routed
                and isinstance(routed.format, Mxfp4 | Fp8Blocks)
                and self._fuses
                and self._alike(parts)
            ):
                assert isinstance(routed.layer, Experts)
                yield replace(routed, layer=replace(routed.layer, shared=self._shared_count))
                parts = tuple(part for part in parts if part not in (routed, *shared))
            yield from parts

    def outcomes(self, part: Part) -> Iterator[Outcome]:
        match part.layer, part.format:
            case Norm() as layer, format:
                yield from self.norm(layer, format)
            case Latents() as layer, format:
                yield from self.latents(layer, format)
            case _, NotOurs() as reason:
                yield reason
            case Linear() as layer, format:
                yield from self.linear(layer, format)
            case Experts() as layer, Mxfp4() as format:
                if not layer.swiglu:  # GPT-OSS's own loader gives each rank whole blocks.
                    self._check_blocks(layer, layer.intermediate)
                yield self.experts(layer, format)
            case Experts() as layer, Fp8Blocks():
                yield self.fp8_experts(layer)
            case Experts(), _:
                yield NotOurs("these experts are not quantised, and ours take MXFP4 or FP8")
            case Mla() as layer, _:
                yield from self.mla(layer)
            case Indexer(head_dim=128) as layer, _:
                yield from self.indexer(layer)
            case Indexer(), _:
                yield NotOurs("our indexer takes an index_head_dim of 128")
            case Router() as layer, _:
                yield self.router(layer)
            case Other() as layer, _:
                yield NotOurs(f"we have no kernel for {layer.what}")

    def linear(self, layer: Linear, format: Format | None) -> Iterator[Outcome]:
        match format:
            case Mxfp4(activations="mxfp4"):
                self._check_blocks(layer, layer.k)
                yield from self.mxfp4_linear(layer)
            case Mxfp4():
                yield NotOurs("its activations are not MXFP4, and no hook reaches such a layer")
            case Fp8Blocks():
                yield from self._fp8_gemm_calls(layer)
            case Unquantized() if self.model.options.quantized_only:
                yield NotOurs("it is not quantised, and --quantized-only is given")
            case Unquantized():
                yield self.unquantized_linear(layer)

    @abc.abstractmethod
    def mxfp4_linear(self, layer: Linear) -> Iterator[Outcome]: ...

    @abc.abstractmethod
    def fp8_layout(self, layer: Linear) -> str: ...

    @abc.abstractmethod
    def unquantized_linear(self, layer: Linear) -> Outcome: ...

    @abc.abstractmethod
    def experts(self, layer: Experts, format: Mxfp4) -> Outcome: ...

    @abc.abstractmethod
    def norm(self, layer: Norm, format: Format | None) -> Iterator[Outcome]: ...

    @abc.abstractmethod
    def latents(self, layer: Latents, format: Format | None) -> Iterator[Outcome]: ...

    @abc.abstractmethod
    def indexer(self, layer: Indexer) -> Iterator[Outcome]: ...

    @abc.abstractmethod
    def router(self, layer: Router) -> Outcome: ...

    @abc.abstractmethod
    def mla(self, layer: Mla) -> Iterator[Outcome]: ...

    @abc.abstractmethod
    def fuses_shared_experts(self) -> bool:
        """Where their sizes and formats allow it."""

    def gemm_calls(self, layer: Linear, layout: str) -> Iterator[Call]:
        """The plugin passes 16-bit activations. The engine's own code quantises them first."""
        dtype = self.model.dtype
        keys: dict[str, Any] = {"n": layer.n, "k": layer.k, "layout": layout}
        if layout == "plain":
            yield call("gemm", **keys, a_dtype=(dtype, "mxfp4"), out_dtype=dtype)
            yield call("quant", "dynamic_mxfp4_quant", format="mxfp4", x_dtype=dtype)
        else:  # These go with aiter's HIP quantiser, which rounds scales up.
            yield call("gemm", **keys, a_dtype=dtype, scale_rule="rceil", out_dtype=dtype)
            yield call("gemm", **keys, a_dtype="mxfp4", out_dtype=dtype)
            keys = {"format": "mxfp4", "scale_rule": "rceil", "layout": ("plain", "shuffled")}
            yield call("quant", "per_1x32_f4_quant_hip", **keys, x_dtype=dtype)

    def _fp8_gemm_calls(self, layer: Linear) -> Iterator[Call]:
        dtype = self.model.dtype
        keys: dict[str, Any] = {"n": layer.n, "k": layer.k, "layout": self.fp8_layout(layer)}
        yield call("gemm", **keys, b_dtype=FP8, a_dtype=(dtype, FP8), out_dtype=dtype)
        keys = {"format": "fp8_groups", "scale_rule": "reciprocal"}
        yield call("quant", "per_group_quant_hip", **keys, x_dtype=dtype)

    def bf16_gemm_call(self, layer: Linear, out_dtype: str = "") -> Call:
        """Where the ranks divide K, only the first adds a bias."""
        dtype, is_divided = self.model.dtype, layer.divided_k and self.model.options.tp > 1
        keys: dict[str, Any] = {"n": layer.n, "k": layer.k, "layout": "plain"}
        keys["bias"] = (False, True) if layer.bias and is_divided else layer.bias
        loses = find_loss("bf16_gemm", {"tokens": 1, "columns": layer.n})
        note = "only with WAVESMITH_ALL_SIZES=1" if loses else ""
        return call(
            "gemm", note, **keys, b_dtype=dtype, a_dtype=dtype, out_dtype=out_dtype or dtype
        )

    def fp8_experts(self, layer: Experts) -> Outcome:
        keys = {"w_dtype": FP8, "a_dtype": FP8, "scale_rule": "reciprocal"}
        return self._moe_call(layer, layer.hidden, layer.intermediate, **keys)

    def moe_call(
        self,
        layer: Experts,
        hidden: int,
        intermediate: int,
        *,
        weight_only: bool,
        always_quantizes: bool = False,
        **pads: int,
    ) -> Call:
        """`aiter_compat.fused_moe`, on weights padded to `hidden` and `intermediate`.

        Both engines interleave gate and up, and pass biases, only where `weight_only`. For that
        and for GPT-OSS, aiter quantises only large batches, unless it `always_quantizes`.
        """
        quantized = "mxfp8" if weight_only else "mxfp4"
        has_both = (layer.swiglu or weight_only) and not always_quantizes
        keys: dict[str, Any] = {"scale_rule": "rceil", "bias": layer.swiglu and weight_only}
        keys["a_dtype"] = ("bf16", quantized) if has_both else quantized
        keys["gate_mode"] = "interleave" if weight_only else "separated"
        return self._moe_call(layer, hidden, intermediate, **keys, **pads)

    def _moe_call(self, layer: Experts, hidden: int, intermediate: int, **keys: Any) -> Call:
        own_limit = _SWIGLU_LIMIT if layer.swiglu else 0
        return call(
            "moe",
            "with the shared expert" if layer.shared else "",
            experts=layer.count + layer.shared,
            top_k=layer.top_k + layer.shared,
            hidden=hidden,
            intermediate=intermediate,
            layout="shuffled",
            ties="even",
            activation="swiglu_clamped" if layer.swiglu else "silu",
            clamp=layer.limit not in (0, own_limit),
            **keys,
            x_dtype=self.model.dtype,
            out_dtype=self.model.dtype,
        )

    def mla_calls(self, layer: Mla, heads: int, note: str = "", **keys: Any) -> Iterator[Call]:
        """On pages of one token. With an FP8 cache, the engines quantise the queries too."""
        model = self.model
        is_fp8 = model.kv_dtype == FP8
        notes = [f"{layer.heads} heads, padded"] * (heads != layer.heads) + [note] * bool(note)
        keys = {
            "heads": heads,
            "q_dtype": model.kv_dtype if is_fp8 else model.dtype,
            "kv_dtype": model.kv_dtype,
            "kv_lora_rank": layer.kv_lora_rank,
            "rope_dim": layer.rope_dim,
            "out_dtype": model.dtype,
            **keys,
        }
        yield call("mla", "; ".join(notes), **keys)
        # Sparse attention makes each token a request of its own.
        if model.options.draft_tokens and not layer.sparse:
            queries = model.options.draft_tokens + 1
            yield call("mla", "; ".join(["drafts", *notes]), **keys, max_q_len=queries)

    def norm_call(self, width: int, note: str = "", **keys: Any) -> Call:
        return call("rms_norm", note, hidden=width, dtype=self.model.dtype, **keys)

    def absorbed_calls(self, layer: Latents, w_dtype: str, note: str = "") -> Iterator[Call]:
        """With W_K and then with W_V. aiter quantises the activations as it does the weights."""
        rank = layer.attention.kv_lora_rank
        keys: dict[str, Any] = {"dtype": self.model.dtype, "w_dtype": w_dtype, "quantize_x": True}
        for name, n, k in (("W_K", rank, layer.nope_dim), ("W_V", layer.value_dim, rank)):
            yield call("batched_gemm", "; ".join(filter(None, [name, note])), n=n, k=k, **keys)

    def cache_keys(self, layer: Latents) -> dict[str, Any]:
        sizes = {"kv_lora_rank": layer.attention.kv_lora_rank, "rope_dim": layer.attention.rope_dim}
        return {**sizes, "dtype": self.model.dtype, "kv_dtype": self.model.kv_dtype}

    def route_call(self, layer: Router, dtype: str) -> Call:
        """Both engines give the bias the dtype of the logits."""
        keys: dict[str, Any] = {"experts": layer.experts, "topk": layer.top_k, "dtype": dtype}
        keys |= {"groups": layer.groups or 1, "kept_groups": layer.kept_groups or 1}
        keys |= {"bias_dtype": dtype} if layer.biased else {}
        return call("moe_route", **keys, scoring=layer.scoring, renormalize=layer.renormalize)

    def _check_blocks(self, layer: Linear | Experts, k: int) -> None:
        """No engine can divide a block of weights between two ranks."""
        if k % BLOCK and layer.divided_k:
            share = f"--tp {self.model.options.tp} leaves {layer.name} {k} channels"
            raise self.model.config.error(layer.divided_k, f"{share}, not whole MXFP4 blocks of 32")

    @functools.cached_property
    def _fuses(self) -> bool:
        """Engines decide once for the whole model. The layers that draft may differ."""
        wanted = self.model.options.shared_experts
        layers = [one for one in self.model.layers[: self.model.depth] if _experts(one)[1]]
        if not layers:
            obstacle = "this model has none"
        elif not all(map(self._alike, layers)):
            obstacle = "they differ from the routed experts in width or format"
        elif not self.fuses_shared_experts():
            obstacle = f"{self.title} cannot fuse those of {self.model.name}"
        else:
            return wanted != "separate"
        if wanted == "fused":
            raise UserError(f"--shared-experts fused: {obstacle}; leave it out")
        return False

    def _alike(self, parts: Sequence[Part]) -> bool:
        """Whether a layer's shared experts have the width and format of its routed ones."""
        routed, shared = _experts(parts)
        if not routed or not shared or any(one.format != routed.format for one in shared):
            return False
        assert isinstance(routed.layer, Experts) and isinstance(shared[-1].layer, Linear)
        width = shared[-1].layer.k * (self.model.options.tp if self.model.ep else 1)
        return width == routed.layer.intermediate * self._shared_count

    @property
    def _shared_count(self) -> int:
        return int(self.model.config.number("n_shared_experts")) or 1


def _experts(parts: Sequence[Part]) -> tuple[Part | None, list[Part]]:
    """A layer's routed experts, and the projections of its shared ones."""
    routed = next((part for part in parts if isinstance(part.layer, Experts)), None)
    return routed, [x for x in parts if isinstance(x.layer, Linear) and x.layer.shared_expert]
