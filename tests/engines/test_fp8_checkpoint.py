"""An FP8 checkpoint's layers and the small operations between them, against float64."""

import pytest
import torch

from codegen.families.moe.reference import moe_reference
from codegen.harness import fp8
from codegen.harness.accuracy import relative_l2
from tests.engines.checkpoints import EXPERTS, FP8, HEADS, fp8_weights
from tests.engines.judging import LAYER, calls, check

FUSED = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}


def only(engine):
    return pytest.mark.parametrize("engine", [engine], indirect=True)


def weight(name):
    """The values of a layer's weights, which may be those of several in the checkpoint."""
    parent, _, own = name.rpartition(".")
    if own in FUSED:
        return torch.cat([weight(f"{parent}.{part}") for part in FUSED[own]])
    codes, scales = (fp8_weights().get(f"{name}.{x}") for x in ("weight", "weight_scale_inv"))
    return codes.double() if scales is None else fp8.dequantize_blocks(codes, scales)


def normed(x, name):
    return torch.rms_norm(x.double(), x.shape[-1:], weight(name), FP8["rms_norm_eps"])


def test_linear_layers_and_the_routers_product(result):
    layers = calls(result, "fp8_layer")
    names = {call["name"].rpartition(".")[2].removesuffix("_with_mqa") for call in layers}
    assert names >= {"fused_qkv_a_proj", "q_b_proj", "o_proj", "gate_up_proj", "down_proj", "gate"}
    for call in layers:
        x, is_router = call["x"], call["name"].endswith("gate")
        x = x.double() if is_router else rounded(x.flatten(0, -2))
        check({**call, "out": call["out"].flatten(0, -2)}, x @ weight(call["name"]).T)


def test_a_linear_layer_is_one_launch(result):
    assert result["fp8"]["launches"] == 1


@only("vllm")
def test_a_linear_layer_compiles_into_one_graph(result):
    assert torch.equal(*result["fp8"]["compiled"])


def test_experts(result):
    def stacked(part, *names):
        paths = [f"{LAYER}mlp.experts.{e}.{name}_proj" for e in range(EXPERTS) for name in names]
        return torch.cat([fp8_weights()[f"{x}.{part}"] for x in paths]).unflatten(0, (EXPERTS, -1))

    parts = ("weight", "weight_scale_inv")
    tensors = [stacked(part, *names) for part in parts for names in (("gate", "up"), ("down",))]
    for call in calls(result, "fp8_experts"):
        routing = call["weights"], call["ids"]
        check(call, moe_reference(call["x"], *tensors, *routing, layout="plain"), limit=1e-2)


def test_norms(result):
    norms = calls(result, "norm")
    assert {call["residual"] is None for call in norms} == {False, True}
    assert "rms_norm" in result["log"] and "serves rmsnorm2d_fwd_with_add" in result["log"]
    for call in norms:
        x = call["x"].double() + (0 if call["residual"] is None else call["residual"])
        check(call, normed(x, call["name"]))


def test_the_router(result):
    """It keeps one group of two. The engines round its bias to bf16."""
    bias = fp8_weights()[f"{LAYER}mlp.gate.e_score_correction_bias"].bfloat16().double()
    logits = [call["out"] for call in calls(result, "fp8_layer") if call["name"].endswith("gate")]
    after_warm_up = calls(result, "fp8_experts")[-len(logits) :]
    for one, call in zip(logits, after_warm_up, strict=True):
        scores = one.double().sigmoid()
        groups = (scores + bias).unflatten(1, (2, -1))
        best = groups.topk(2).values.sum(-1).argmax(1)
        ids = groups[range(len(one)), best].topk(2).indices + best[:, None] * EXPERTS // 2
        assert torch.equal(call["ids"].long(), ids)
        weights = scores.gather(1, ids)
        assert relative_l2(call["weights"], 2.5 * weights / weights.sum(1, keepdim=True)) < 1e-5


@only("vllm")
def test_vllms_cache_holds_the_latents(result):
    writes = calls(result, "cache")
    assert {call["stored"].dtype for call in writes} == {torch.bfloat16, fp8.FP8}
    for call in writes:
        assert torch.equal(call["stored"].float(), call["rows"].to(call["stored"].dtype).float())


def rounded(x, group=128):
    """To FP8, in groups, or for 0 under one scale."""
    return fp8.dequantize(*fp8.quantize(x.flatten(), group or x.numel())).view(x.shape)


def rotated(x, position):
    angles = position / FP8["rope_theta"] ** (torch.arange(0, 64, 2).double() / 64)
    turns = torch.complex(*(one.bfloat16().double() for one in (angles.cos(), angles.sin())))
    pairs = torch.view_as_complex(x.unflatten(-1, (32, 2)).contiguous())
    return torch.view_as_real(pairs * turns).flatten(-2)


@only("sglang")
def test_sglangs_whole_attention_block(result):
    """From q_b_proj's result to o_proj's input: the absorbed products, RoPE, the cache, MLA."""
    (block,), name = calls(result, "mla_block"), f"{LAYER}self_attn"
    layers = {call["name"].rpartition(".")[2]: call for call in calls(result, "fp8_layer")}
    q_a, kv, k_pe = layers["fused_qkv_a_proj_with_mqa"]["out"].double().split([512, 512, 64], 1)
    assert relative_l2(layers["q_b_proj"]["x"], normed(q_a, f"{name}.q_a_layernorm")) < 3e-3
    w_k, w_v = rounded(weight(f"{name}.kv_b_proj"), 0).view(HEADS, 256, 512).chunk(2, dim=1)
    for token, keys in enumerate(block["keys"]):
        keys, position = keys.double(), len(keys) - 1
        new = [normed(kv[token], f"{name}.kv_a_layernorm"), rotated(k_pe[token], position)]
        assert relative_l2(keys[-1], torch.cat(new)) < 0.035  # One rounding to FP8 is 0.027.
        q_nope, q_pe = layers["q_b_proj"]["out"][token].double().view(HEADS, -1).split([128, 64], 1)
        absorbed = (rounded(q_nope)[:, None] @ w_k)[:, 0].bfloat16().double()
        q = torch.cat([absorbed, rotated(q_pe, position)], dim=1).to(fp8.FP8).double()
        latents = (q @ keys.T * 192**-0.5).softmax(-1) @ keys[:, :512]
        expected = (w_v @ rounded(latents.bfloat16())[..., None]).flatten()
        # A value that lies near a tie may round to the other FP8 code here.
        check({"kind": "block", "out": layers["o_proj"]["x"][token]}, expected, limit=0.02)
