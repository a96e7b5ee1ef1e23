"""The architectures that `specs` knows: which blocks each layer has, and under which keys."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

from .config import Config
from .layers import (
    Block,
    Layer,
    Linear,
    Mlp,
    Moe,
    Norm,
    Other,
    Rank,
    compressed_attention,
    gated_delta_net,
    gqa,
    grouped_gate,
    mla,
    own_gate,
)

Rule = Callable[[Config, int], bool]  # Of a layer's index.

_SECOND_NORM, _NORMS = "post_attention_layernorm", "the calls that this model's norms make"


def _always(config: Config, index: int) -> bool:
    return True


def _after_dense_layers(config: Config, index: int) -> bool:
    first, step = config.count("first_k_dense_replace"), config.size("moe_layer_freq")
    return index >= first and index % step == 0


def _every_sparse_step(config: Config, index: int) -> bool:
    step, dense = config.size("decoder_sparse_step"), config.items("mlp_only_layers", int)
    return index not in dense and (index + 1) % step == 0


def _every_interleave_step(config: Config, index: int) -> bool:
    step = config.count("interleave_moe_layer_step")
    return step > 0 and (index + 1) % step == 0


def _is_linear_attention(config: Config, index: int) -> bool:
    if kinds := config.items("layer_types", str):
        return kinds[index : index + 1] == ["linear_attention"]
    return (index + 1) % config.size("full_attention_interval") != 0


@dataclass(frozen=True)
class Architecture:
    class_name: str  # As `architectures` names it.
    attention: Block = gqa
    mlp: Mlp = field(default_factory=Mlp)
    moe: Moe | None = None
    has_moe: Rule = _always
    is_linear: Rule | None = None  # Which layers have linear attention in place of `attention`.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Of the keys that may be missing.
    can_fuse: bool = False  # Whether an engine, if asked, adds the shared experts to the routed.
    sglang_fuses: Container[int] = ()  # The counts of experts at which SGLang does so unasked.
    has_plain_norms: bool = True

    def layers(self, rank: Rank, index: int) -> Iterator[Layer]:
        is_linear = self.is_linear and self.is_linear(rank.config, index)
        first, *rest = gated_delta_net(rank) if is_linear else self.attention(rank)
        if self.has_plain_norms:
            is_fused = isinstance(first, Linear) and first.name.endswith("fused_qkv_a_proj")
            yield Norm("input_layernorm", rank.hidden, cast(Linear, first) if is_fused else None)
        yield from (first, *rest)
        yield Norm(_SECOND_NORM, rank.hidden) if self.has_plain_norms else Other("norms", _NORMS)
        yield from (
            self.moe(rank) if self.moe and self.has_moe(rank.config, index) else self.mlp(rank)
        )


_ANY = range(2**31)
_SHARED = Mlp("mlp.shared_experts", "moe_intermediate_size", "n_shared_experts", shared_expert=True)
_DEEPSEEK = Architecture(
    "DeepseekV2ForCausalLM",
    attention=mla,
    moe=Moe("n_routed_experts", shared=_SHARED, gate=grouped_gate),
    has_moe=_after_dense_layers,
    defaults={"moe_layer_freq": 1},
    can_fuse=True,
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK,
    class_name="DeepseekV3ForCausalLM",
    defaults={"moe_layer_freq": 1, "topk_method": "noaux_tc", "norm_topk_prob": True},
)
_QWEN_MOE = Architecture(
    "Qwen2MoeForCausalLM",
    moe=Moe(
        "num_experts",
        shared=Mlp("mlp.shared_expert", "shared_expert_intermediate_size", shared_expert=True),
    ),
    has_moe=_every_sparse_step,
    defaults={"head_dim": None, "decoder_sparse_step": 1, "shared_expert_intermediate_size": 0},
)
_QWEN_NEXT = replace(
    _QWEN_MOE,
    class_name="Qwen3NextForCausalLM",
    is_linear=_is_linear_attention,
    defaults={
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "decoder_sparse_step": 1,
        "norm_topk_prob": True,
    },
    sglang_fuses=_ANY,
    can_fuse=True,
    has_plain_norms=False,
)

# By `model_type`. A multimodal model is known by its `text_config`.
ARCHITECTURES = {
    "deepseek_v2": _DEEPSEEK,
    # Kimi-K2 and K2.5 are of this class too.
    "deepseek_v3": replace(_DEEPSEEK_V3, sglang_fuses=(256, 384)),
    "deepseek_v32": replace(_DEEPSEEK_V3, class_name="DeepseekV32ForCausalLM"),
    "deepseek_v4": Architecture(
        "DeepseekV4ForCausalLM",
        attention=compressed_attention,
        moe=Moe(
            "n_routed_experts",
            name="ffn.experts",
            shared=replace(_SHARED, name="ffn.shared_experts", projections=("w1", "w3", "w2")),
            gate=own_gate,
        ),
        defaults={"expert_dtype": "fp4"},
        has_plain_norms=False,
        can_fuse=True,
    ),
    "glm4_moe": replace(
        _DEEPSEEK_V3,
        class_name="Glm4MoeForCausalLM",
        attention=gqa,
        defaults={**_DEEPSEEK_V3.defaults, "head_dim": None},
        sglang_fuses=_ANY,
    ),
    "glm4_moe_lite": replace(_DEEPSEEK_V3, class_name="Glm4MoeLiteForCausalLM"),
    "glm_moe_dsa": replace(
        _DEEPSEEK_V3, class_name="GlmMoeDsaForCausalLM", sglang_fuses=(256, 384)
    ),
    "gpt_oss": Architecture(
        "GptOssForCausalLM",
        moe=Moe("num_local_experts", "intermediate_size", swiglu=True, gate_name="router"),
        defaults=dict.fromkeys(
            ("attention_bias", "o_proj_bias", "router_bias", "norm_topk_prob"), True
        ),
    ),
    "llama": Architecture(
        "LlamaForCausalLM", defaults={"head_dim": None, "num_key_value_heads": None}
    ),
    "llama4": Architecture(
        "Llama4ForCausalLM",
        mlp=Mlp("feed_forward", "intermediate_size_mlp"),
        moe=Moe(
            "num_local_experts",
            "intermediate_size",
            name="feed_forward.experts",
            shared=Mlp("feed_forward.shared_expert", shared_expert=True),
            weights_input=True,
            gate=own_gate,
            gate_name="router",
        ),
        has_moe=_every_interleave_step,
    ),
    "mistral": Architecture("MistralForCausalLM", defaults={"head_dim": None}),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        moe=Moe("num_local_experts", "intermediate_size", name="block_sparse_moe.experts"),
        defaults={"head_dim": None, "norm_topk_prob": True},
    ),
    "qwen2": Architecture("Qwen2ForCausalLM", defaults={"head_dim": None, "attention_bias": True}),
    "qwen2_moe": replace(_QWEN_MOE, defaults={**_QWEN_MOE.defaults, "attention_bias": True}),
    "qwen3": Architecture("Qwen3ForCausalLM"),
    "qwen3_moe": replace(_QWEN_MOE, class_name="Qwen3MoeForCausalLM"),
    "qwen3_next": _QWEN_NEXT,
    "qwen3_5": replace(_QWEN_NEXT, class_name="Qwen3_5ForCausalLM", moe=None),
    "qwen3_5_moe": replace(_QWEN_NEXT, class_name="Qwen3_5MoeForCausalLM"),
}
_OTHER_TYPES = {"kimi_k2": "deepseek_v3", "qwen3_vl": "qwen3", "qwen3_vl_moe": "qwen3_moe"}
_BY_CLASS = {each.class_name: name for name, each in ARCHITECTURES.items()}


def identify(config: Config) -> str:
    """The key in ARCHITECTURES. Like the engines it trusts the class, if the file names one."""
    if classes := config.items("architectures", str):
        key, known, name = "architectures", sorted(_BY_CLASS), _BY_CLASS.get(classes[0], "")
    else:
        key, known = "model_type", sorted(ARCHITECTURES)
        name = config.get(key, str).removesuffix("_text")
        name = _OTHER_TYPES.get(name, name)
    if name in ARCHITECTURES:
        return name
    if key not in config.values:
        raise config.error("architectures", "missing, as is model_type; is this a config.json?")
    raise config.error(key, f"unknown architecture; the known ones are {', '.join(known)}")
