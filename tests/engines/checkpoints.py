"""Small random checkpoints, in the formats of DeepSeek-R1, AMD's MXFP4 of it, and GPT-OSS."""

import copy
import functools

import torch

from codegen.families.quant.reference import mxfp4_quantize_reference
from codegen.harness import fp8

HIDDEN, HEADS, EXPERTS, VOCABULARY = 256, 16, 16, 128
Q_RANK = 1536  # So q_b_proj has its real shape at TP8, which vLLM shuffles.
_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_COMMON = {
    **{"hidden_size": HIDDEN, "vocab_size": VOCABULARY, "num_hidden_layers": 1},
    **{"num_experts_per_tok": 2, "hidden_act": "silu", "max_position_embeddings": 256},
    **{"rms_norm_eps": 1e-6, "torch_dtype": "bfloat16", "tie_word_embeddings": False},
    **{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "rope_theta": 10000},
}
# Every shape costs a compile, so most of attention is excluded, as in some of AMD's checkpoints.
_EXCLUDED = ("q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
DEEPSEEK = {
    **_COMMON,
    **{"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"},
    **{"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "v_head_dim": 128},
    **{"q_lora_rank": Q_RANK, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    **{"first_k_dense_replace": 0, "moe_layer_freq": 1, "intermediate_size": 256},
    **{"n_routed_experts": EXPERTS, "n_shared_experts": 1, "moe_intermediate_size": 256},
    **{"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    **{"norm_topk_prob": True, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 0},
    "quantization_config": {
        "quant_method": "quark",
        "global_quant_config": {
            "weight": {**_MXFP4, "is_dynamic": False},
            "input_tensors": {**_MXFP4, "is_dynamic": True},
        },
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": [
            *("lm_head", "model.layers.0.mlp.gate"),
            *(f"model.layers.0.self_attn.{name}" for name in _EXCLUDED),
        ],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    },
}
# As Kimi-K2 at TP8, it has the 8 heads for which vLLM calls mla_gluon. The rest is DeepSeek's.
KIMI = copy.deepcopy(DEEPSEEK) | {"num_attention_heads": 8, "num_key_value_heads": 8}
KIMI["quantization_config"]["exclude"].append("model.layers.0.self_attn.q_b_proj")
# At these sizes its shared expert has the shapes of attention's layers, which saves compiles. As in
# R1, fused_qkv_a_proj ends in a block of 64 rows.
FP8 = DEEPSEEK | {"hidden_size": 512, "q_lora_rank": 512, "n_shared_experts": 8, "n_group": 2}
FP8["quantization_config"] = {
    **{"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"},
    "weight_block_size": [128, 128],
}
# GLM-5's attention at TP8. As from GLM-5.2, the second layer takes the first one's top-k.
GLM = FP8 | {
    **{"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"},
    **{"num_attention_heads": 8, "num_key_value_heads": 8, "max_position_embeddings": 4096},
    **{"qk_nope_head_dim": 192, "v_head_dim": 256, "num_hidden_layers": 2},
    **{"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048},
    **{"indexer_rope_interleave": True, "index_topk_pattern": "FS"},
}
# Like the real 2880, its sizes are no multiples of 256, so the engines pad them.
GPT_OSS = {
    **_COMMON,
    **{"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "swiglu_limit": 7.0},
    **{"hidden_size": 320, "intermediate_size": 320, "num_local_experts": EXPERTS},
    **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64, "attention_bias": True},
    **{"layer_types": ["full_attention"], "sliding_window": 128, "experts_per_token": 2},
    "rope_scaling": {
        **{"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128},
        **{"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
            *("model.embed_tokens", "lm_head"),
        ],
    },
}


@functools.cache
def deepseek_weights():
    torch.manual_seed(0)
    layer = _deepseek_extras(DEEPSEEK)
    for name, weight in _deepseek_matrices(DEEPSEEK):
        if name.endswith(_EXCLUDED):
            layer[f"{name}.weight"] = weight
        else:
            codes, scales = mxfp4_quantize_reference(weight)
            layer |= {f"{name}.weight": codes, f"{name}.weight_scale": scales}
    return _model(layer, HIDDEN)


@functools.cache
def fp8_weights():
    torch.manual_seed(2)
    return _model(_deepseek_extras(FP8) | _in_fp8(_deepseek_matrices(FP8)), FP8["hidden_size"])


def glm_weights():
    torch.manual_seed(3)
    hidden, indexer = GLM["hidden_size"], "model.layers.0.self_attn.indexer"
    weights = _model(_deepseek_extras(GLM) | _in_fp8(_deepseek_matrices(GLM)), hidden)
    weights |= {k.replace("layers.0", "layers.1"): v.clone() for k, v in weights.items()}
    shapes = {"wq_b": (32 * 128, GLM["q_lora_rank"]), "wk": (128, hidden)}
    return weights | {
        **_in_fp8((f"{indexer}.{name}", _matrix(*shape)) for name, shape in shapes.items()),
        **{f"{indexer}.k_norm.weight": _norm(128), f"{indexer}.k_norm.bias": _norm(128) - 1},
        f"{indexer}.weights_proj.weight": _matrix(32, hidden),
    }


def _in_fp8(matrices):
    layer = {}
    for name, weight in matrices:
        sizes = torch.exp2(2 * torch.rand(len(weight) // 64, 1) - 1).repeat_interleave(64, 0)
        codes, scales = fp8.quantize_blocks(weight * sizes)
        layer |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": scales}
    return layer


def _deepseek_extras(config):
    return {
        "self_attn.q_a_layernorm.weight": _norm(config["q_lora_rank"]),
        "self_attn.kv_a_layernorm.weight": _norm(512),
        "mlp.gate.weight": _matrix(EXPERTS, config["hidden_size"]),
        "mlp.gate.e_score_correction_bias": torch.randn(EXPERTS) / 10,
    }


def _deepseek_matrices(config):
    hidden, q_rank = config["hidden_size"], config["q_lora_rank"]
    heads, nope, v = (config[k] for k in ("num_attention_heads", "qk_nope_head_dim", "v_head_dim"))
    shapes = {
        "self_attn.q_a_proj": (q_rank, hidden),
        "self_attn.q_b_proj": (heads * (nope + 64), q_rank),
        "self_attn.kv_a_proj_with_mqa": (576, hidden),
        "self_attn.kv_b_proj": (heads * (nope + v), 512),
        "self_attn.o_proj": (hidden, heads * v),
    }
    widths = {f"experts.{index}": 256 for index in range(EXPERTS)}
    for expert, width in (widths | {"shared_experts": 256 * config["n_shared_experts"]}).items():
        shapes |= {f"mlp.{expert}.{name}_proj": (width, hidden) for name in ("gate", "up")}
        shapes[f"mlp.{expert}.down_proj"] = hidden, width
    for name, shape in shapes.items():
        yield name, _matrix(*shape) * (4 if name.endswith("q_b_proj") else 1)  # Peaked attention.


def kimi_weights():
    weights, prefix = dict(deepseek_weights()), "model.layers.0.self_attn"
    del weights[f"{prefix}.q_b_proj.weight_scale"]
    shapes = {"q_b": (8 * 192, Q_RANK), "kv_b": (8 * 256, 512), "o": (HIDDEN, 8 * 128)}
    return weights | {f"{prefix}.{k}_proj.weight": 2 * _matrix(*v) for k, v in shapes.items()}


@functools.cache
def gpt_oss_weights():
    torch.manual_seed(1)
    size = GPT_OSS["hidden_size"]
    layer = {"self_attn.sinks": torch.randn(4).bfloat16()}
    shapes = {"q": (256, size), "k": (64, size), "v": (64, size), "o": (size, 256)}
    shapes = {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}
    for name, shape in {**shapes, "mlp.router": (EXPERTS, size)}.items():
        layer |= {f"{name}.weight": _matrix(*shape), f"{name}.bias": _matrix(1, shape[0])[0]}
    for name, rows, gain in (("gate_up", 2 * size, 4), ("down", size, 1)):  # Some reach the clamp.
        codes, scales = mxfp4_quantize_reference(_matrix(EXPERTS, rows, size) * gain)
        layer[f"mlp.experts.{name}_proj_blocks"] = codes.unflatten(-1, (-1, 16))
        layer[f"mlp.experts.{name}_proj_scales"] = scales
        layer[f"mlp.experts.{name}_proj_bias"] = torch.randn(EXPERTS, rows).bfloat16()
    return _model(layer, size)


def _model(layer, hidden):
    layer |= {f"{name}_layernorm.weight": _norm(hidden) for name in ("input", "post_attention")}
    return {
        **{f"model.layers.0.{name}": weight for name, weight in layer.items()},
        "model.embed_tokens.weight": torch.randn(VOCABULARY, hidden).bfloat16(),
        "model.norm.weight": _norm(hidden),
        "lm_head.weight": _matrix(VOCABULARY, hidden),
    }


def _matrix(*shape):
    """Its blocks differ in size, so that a misplaced scale shows."""
    *rows, width = shape
    octaves = torch.randint(-2, 2, (*rows, -(-width // 32)))
    sizes = torch.exp2(octaves).repeat_interleave(32, -1)[..., :width]
    return (torch.randn(shape) * sizes / width**0.5).bfloat16()


def _norm(width):
    return (1 + torch.randn(width) / 10).bfloat16()


MODELS = {
    "deepseek": (DEEPSEEK, deepseek_weights),
    "fp8": (FP8, fp8_weights),
    "glm": (GLM, glm_weights),
    "kimi": (KIMI, kimi_weights),
    "gpt_oss": (GPT_OSS, gpt_oss_weights),
}
