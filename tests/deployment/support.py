"""Configurations to start from, and the command run on them."""

import copy
import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
R1 = json.loads((ROOT / "specs/configs/deepseek_r1_mxfp4.json").read_text())
R1_FP8 = json.loads((ROOT / "specs/configs/deepseek_r1.json").read_text())
GPT_OSS = json.loads((ROOT / "specs/configs/gpt_oss_120b.json").read_text())
QUARK = R1["quantization_config"]
W4A4 = QUARK["global_quant_config"]
W4A16 = W4A4 | {"input_tensors": None}
FP8 = {"weight": {"dtype": "fp8_e4m3"}, "input_tensors": {"dtype": "fp8_e4m3"}}

KIMI = R1 | {"num_attention_heads": 64, "n_routed_experts": 384, "first_k_dense_replace": 1}
V32 = R1 | {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}
V32 |= {"index_n_heads": 64, "index_head_dim": 128}
GLM5 = V32 | {"architectures": ["GlmMoeDsaForCausalLM"], "hidden_size": 6144, "q_lora_rank": 2048}
GLM5 |= {"num_attention_heads": 64, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
GLM5 |= {"indexer_rope_interleave": True, "n_group": 1, "topk_group": 1, "intermediate_size": 12288}
_GQA = {"num_hidden_layers": 4, "num_attention_heads": 64, "num_key_value_heads": 8}
_GQA |= {"quantization_config": QUARK}
LLAMA = _GQA | {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672}
QWEN = _GQA | {"model_type": "qwen3_moe", "hidden_size": 4096, "head_dim": 128}
QWEN |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
QWEN |= {"moe_intermediate_size": 1536}
GLM = R1 | _GQA | {"architectures": ["Glm4MoeForCausalLM"], "hidden_size": 5120, "head_dim": 128}
GLM |= {"num_attention_heads": 96, "n_routed_experts": 160, "intermediate_size": 12288}
GLM |= {"moe_intermediate_size": 1536}
LLAMA4 = _GQA | {"model_type": "llama4_text", "hidden_size": 5120, "head_dim": 128}
LLAMA4 |= {"num_attention_heads": 40, "num_local_experts": 128, "num_experts_per_tok": 1}
LLAMA4 |= {"intermediate_size": 8192, "intermediate_size_mlp": 16384}
LLAMA4 |= {"interleave_moe_layer_step": 2}
QWEN3_5 = QWEN | {"model_type": "qwen3_5_moe_text", "num_attention_heads": 32, "head_dim": 256}
QWEN3_5 |= {"num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10}
QWEN3_5 |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
QWEN3_5 |= {"linear_num_key_heads": 16, "linear_num_value_heads": 64}
QWEN3_5 |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


def quark(config, **keys):
    return config | {"quantization_config": QUARK | keys}


def fp8(config, **keys):
    return config | {"quantization_config": R1_FP8["quantization_config"] | keys}


def nested(config):
    """As a multimodal checkpoint holds it."""
    text = copy.copy(config)
    outer = {"quantization_config": text.pop("quantization_config")}
    return outer | {"architectures": ["SomeVisionModel"], "text_config": text}
