"""What a config.json says of a DeepSeek-style layer, and the specs that follow from it."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from codegen.deployment.config import Config, read_config
from codegen.errors import UserError
from codegen.harness.package import import_package
from codegen.output.render import render
from codegen.output.writer import apply_changes, pending_changes
from codegen.specs.loader import load_specs

CONFIGS = Path(__file__).with_name("configs")
PAGE_SIZE = 64
INDEX_DIM = 128

_SIZES = {
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "q_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "nope_dim": "qk_nope_head_dim",
    "rope_dim": "qk_rope_head_dim",
    "v_dim": "v_head_dim",
    "experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "intermediate": "moe_intermediate_size",
    "groups": "n_group",
    "kept_groups": "topk_group",
}


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]
    hidden: int
    heads: int
    q_rank: int
    kv_rank: int
    nope_dim: int
    rope_dim: int
    v_dim: int
    experts: int  # The routed ones. One shared expert follows them.
    top_k: int
    intermediate: int
    groups: int
    kept_groups: int
    index_heads: int  # 0 for a layer without an indexer.
    index_topk: int  # 0 for dense attention.
    weights: str  # "mxfp4" or "fp8_e4m3"
    activations: str  # What they are quantised to: the same, or "none".
    kv_dtype: str

    @classmethod
    def read(cls, path: Path, kv_dtype: str = "fp8_e4m3", layer: int = 0) -> "Model":
        """The layer's index tells only whether it has an indexer."""
        config = read_config(path)
        config.size("n_shared_experts", most=1)
        quantization = config.child("quantization_config")
        quark = quantization.child("global_quant_config")
        if quantization.get("weight_block_size", list) == [128, 128]:
            weights = activations = "fp8_e4m3"
        elif quark.child("weight").get("dtype", str) == "fp4":
            weights, activations = "mxfp4", "mxfp4" if quark.get("input_tensors", dict) else "none"
        else:
            raise config.error("quantization_config", "this layer takes MXFP4, or FP8 in blocks")
        is_sparse = config.values.get("index_topk") is not None
        has_indexer = is_sparse and not _shares_selection(config, layer)
        return cls(
            dict(config.values),
            **{name: config.size(key) for name, key in _SIZES.items()},
            index_heads=config.size("index_n_heads") if has_indexer else 0,
            index_topk=config.size("index_topk") if is_sparse else 0,
            weights=weights,
            activations=activations,
            kv_dtype=kv_dtype,
        )

    def share(self, ranks: int) -> "Model":
        """What one rank computes under tensor parallelism, which is a narrower model's layer."""
        if self.heads % (2 * ranks) or self.intermediate % (128 * ranks):
            raise UserError(f"{ranks} ranks cannot each take heads in twos and 128s of an expert")
        sizes = {"heads": self.heads // ranks, "intermediate": self.intermediate // ranks}
        config = self.config | {_SIZES[name]: size for name, size in sizes.items()}
        return dataclasses.replace(self, config=config, **sizes)

    @property
    def down_widths(self) -> list[int]:
        """Of the first projection: the query's latent, the indexer's key, the latent, the key."""
        return [self.q_rank, INDEX_DIM if self.index_heads else 0, self.kv_rank, self.rope_dim]

    @property
    def up_widths(self) -> list[int]:
        """Of the second: attention's queries, and the indexer's."""
        return [self.heads * (self.nope_dim + self.rope_dim), self.index_heads * INDEX_DIM]

    @property
    def sm_scale(self) -> float:
        return (self.nope_dim + self.rope_dim) ** -0.5 * self._yarn_gain("mscale_all_dim", 0) ** 2

    @property
    def routing(self) -> dict[str, Any]:
        groups = {"groups": self.groups, "kept_groups": self.kept_groups}
        renormalize = self.config.get("norm_topk_prob", True)
        return {"topk": self.top_k, **groups, "renormalize": renormalize, "shared_experts": 1}

    @property
    def neox(self) -> bool:
        return not self.config.get("rope_interleave", True)

    @property
    def index_neox(self) -> bool:
        is_glm = self.config.get("model_type") == "glm_moe_dsa"
        return not self.config.get("indexer_rope_interleave", is_glm)

    @property
    def expert_formats(self) -> dict[str, str]:
        """The keywords of `mxfp4_moe`, which are spec keys too."""
        a_dtype = "bf16" if self.activations == "none" else "mxfp4"
        return {"a_dtype": a_dtype, "scale_rule": "rceil", "ties": "even"}

    def rope_tables(self, positions: int) -> tuple[torch.Tensor, torch.Tensor]:
        """float32 cosines and sines. YaRN slows the pairs that seldom turn in the old context."""
        rope, pairs = self._rope, torch.arange(self.rope_dim // 2, dtype=torch.float64)
        theta = rope.get("rope_theta") or self.config["rope_theta"]
        frequencies = theta ** (-2 * pairs / self.rope_dim)
        if "factor" in rope:
            circles = rope["original_max_position_embeddings"] / (2 * math.pi)
            fast, slow = (
                self.rope_dim / 2 * math.log(circles / turns, theta)
                for turns in (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
            )
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), self.rope_dim - 1)
            frequencies *= 1 - ((pairs - first) / (last - first)).clamp(0, 1) * (
                1 - 1 / rope["factor"]
            )
        angles = torch.arange(positions)[:, None] * frequencies
        gain = self._yarn_gain("mscale", 1) / self._yarn_gain("mscale_all_dim", 0)
        return (angles.cos() * gain).float(), (angles.sin() * gain).float()

    @property
    def _rope(self) -> dict[str, Any]:
        return self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}

    def _yarn_gain(self, key: str, default: float) -> float:
        return 1 + 0.1 * self._rope.get(key, default) * math.log(self._rope.get("factor", 1))


def _shares_selection(config: Config, layer: int) -> bool:
    """From GLM-5.2, most layers attend to the tokens that the last indexer before them chose."""
    values = config.values
    if kinds := values.get("indexer_types") or values.get("index_topk_pattern"):
        if not 0 <= layer < len(kinds):
            raise UserError(f"there is no layer {layer}: the config lists {len(kinds)} indexers")
        return kinds[layer] in ("shared", "S")
    period, leading = values.get("index_topk_freq") or 1, values.get("index_skip_topk_offset", 2)
    return max(layer - leading + 1, 0) % period != 0


def specs(m: Model) -> dict[str, list[dict[str, Any]]]:
    """The kernels of a layer, by family."""
    quantized = {"quantize": m.activations}
    quantized |= {"layout": "shuffled"} if m.activations == "mxfp4" else {}
    linear = {"layout": "shuffled", "b_dtype": m.weights}
    linear |= {"quantize_to": "none"} if m.activations == "none" else {}
    after_norm = linear | ({} if m.activations == "none" else {"a_dtype": m.activations})
    bf16 = {"k": m.hidden, "layout": "shuffled", "b_dtype": "bf16"}
    latent = {"kv_lora_rank": m.kv_rank, "rope_dim": m.rope_dim, "kv_dtype": m.kv_dtype}
    experts = {"experts": m.experts + 1, "top_k": m.top_k + 1, "hidden": m.hidden}
    experts |= {"intermediate": m.intermediate, "layout": "shuffled", **m.expert_formats}
    if m.weights == "fp8_e4m3":
        experts |= {"w_dtype": m.weights, "a_dtype": m.weights, "scale_rule": "reciprocal"}
    kernels = {
        "rms_norm": [
            {"hidden": m.hidden, **quantized},
            {"hidden": m.q_rank, "hidden2": m.kv_rank, **quantized},
            {"hidden": m.hidden},
        ],
        "gemm": [
            {"n": sum(m.down_widths), "k": m.hidden, **after_norm},
            {"n": sum(m.up_widths), "k": m.q_rank, **after_norm},
            {"n": m.hidden, "k": m.heads * m.v_dim, **linear},
            {"n": m.experts, "out_dtype": "fp32", **bf16},
        ],
        "mla_absorb_cache": [
            latent
            | {"nope_dim": m.nope_dim, "w_dtype": "bf16", "table_dtype": "fp32", "neox": m.neox}
        ],
        "mla": [
            latent
            | {"heads": m.heads, "q_dtype": "bf16", "uniform_q": True, "page_table": True}
            | {"page_size": 1 if m.index_topk else PAGE_SIZE}
        ],
        "batched_gemm": [{"n": m.v_dim, "k": m.kv_rank, "w_dtype": "bf16"}],
        "moe_route": [{"experts": m.experts, "dtype": "fp32", **m.routing}],
        "moe": [experts],
    }
    if m.index_heads:
        kernels["gemm"].append({"n": m.index_heads, **bf16})
        kernels["indexer_prepare"] = [{"table_dtype": "fp32", "neox": m.index_neox}]
        kernels["indexer_logits"] = [{"heads": m.index_heads}]
        kernels["indexer_topk"] = [{"k": m.index_topk}]
    return kernels


def generate(model: Model, target: str, folder: Path) -> ModuleType:
    """Writes `folder`/specs, generates `folder`/kernels from them, and imports that."""
    (folder / "specs").mkdir(parents=True, exist_ok=True)
    for family, kernels in specs(model).items():
        lines = [f'family = "{family}"', f'targets = ["{target}"]']
        for kernel in kernels:
            lines += ["", "[[kernel]]", *(f"{k} = {json.dumps(v)}" for k, v in kernel.items())]
        (folder / "specs" / f"{family}.toml").write_text("\n".join(lines) + "\n")
    out = folder / "kernels"
    apply_changes(out, pending_changes(out, render(load_specs(folder / "specs"))))
    return import_package(out)
