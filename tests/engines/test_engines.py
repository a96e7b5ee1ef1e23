"""The engines' own layers, through the installed plugin, against float64 on the checkpoint."""

import re

import pytest
import torch

from codegen.cli import main
from codegen.families.gemm.reference import mxfp4_gemm_reference
from codegen.families.moe.reference import moe_reference
from codegen.families.quant.reference import mxfp4_quantize_reference
from codegen.specs.loader import load_specs
from tests.engines.checkpoints import EXPERTS, VOCABULARY, deepseek_weights, gpt_oss_weights
from tests.engines.judging import LAYER, calls, check

STARTS = {
    "vllm": [("deepseek", "bf16"), ("kimi", "bf16"), ("gpt_oss", "bf16"), ("fp8", "fp8")],
    "sglang": [("deepseek", "fp8"), ("gpt_oss", "bf16"), ("fp8", "fp8")],
}


def stacked(names):
    """The codes and scales of some projections, one below the other."""
    weights = deepseek_weights()
    parts = ("weight", "weight_scale")
    return [torch.cat([weights[f"{name}.{part}"] for name in names]) for part in parts]


def test_linear_layers(engine, result):
    linears = calls(result, "linear")
    assert len({call["name"] for call in linears}) == 3
    assert any(call["shuffled"] for call in linears) == (engine == "vllm")
    for call in linears:
        names = dict.fromkeys(call["name"].replace("gate_up", part) for part in ("gate", "up"))
        activations = mxfp4_quantize_reference(call["x"], "rceil" if call["shuffled"] else "even")
        check(call, mxfp4_gemm_reference(*activations, *stacked(names)))


def test_attention(result):
    for call in calls(result, "attention"):
        outputs = []
        for q, keys in zip(call["q"].double(), call["keys"], strict=True):
            scores = call["scale"] * q @ keys.double().T
            outputs.append(scores.softmax(-1) @ keys.double()[:, :512])
        check(call, torch.stack(outputs), limit=4e-3)


def test_deepseeks_experts(result):
    def matrices(*parts):
        names = [f"{LAYER}mlp.experts.{e}.{part}_proj" for e in range(EXPERTS) for part in parts]
        return [one.unflatten(0, (EXPERTS, -1)) for one in stacked(names)]

    (w1, w1_scale), (w2, w2_scale) = matrices("gate", "up"), matrices("down")
    for call in calls(result, "experts"):
        expected = moe_reference(
            *(call["x"], w1, w2, w1_scale, w2_scale, call["weights"], call["ids"]),
            **{"layout": "plain", "scale_rule": "rceil", "ties": "even"},
        )
        check(call, expected)


def test_gpt_oss_experts(result):
    def parts(name):
        prefix = f"{LAYER}mlp.experts.{name}_proj"
        codes, *rest = (
            gpt_oss_weights()[f"{prefix}_{one}"] for one in ("blocks", "scales", "bias")
        )
        return codes.flatten(-2), *rest

    # The checkpoint alternates single rows of gate and up.
    w1, w1_scale, bias1 = (torch.cat([one[:, ::2], one[:, 1::2]], 1) for one in parts("gate_up"))
    w2, w2_scale, bias2 = parts("down")
    for call in calls(result, "gpt_oss"):
        expected = moe_reference(
            *(call["x"][:, :320], w1, w2, w1_scale, w2_scale, call["weights"], call["ids"]),
            **{"layout": "plain", "scale_rule": "even", "ties": "even", "a_dtype": "bf16"},
            **{"activation": "swiglu_clamped", "bias1": bias1.double(), "bias2": bias2.double()},
        )
        check({**call, "out": call["out"][:, :320]}, expected)


def test_a_linear_layer_is_one_launch_and_compiles_into_one_graph(result):
    assert result["launches"] == 1
    assert torch.equal(*result["compiled"])


def test_only_a_losing_size_and_a_refused_dtype_go_to_aiter(result):
    assert result["too_large"] == "aiter's gemm_afp4wfp4"
    assert result["fp8"]["refused"] == "aiter's per_group_quant_hip"
    reasons = set(re.findall(r"leaves (\w+)(?: to the engine)?: (.*)", result["log"]))
    left = {name: why for name, why in reasons if name != "sparse_mla_fwd"}  # aiter's is newer.
    assert left.keys() == {"linear", "fp8_linear"}
    assert re.match(r"from \d+ tokens", left["linear"]) and "float32" in left["fp8_linear"]


def test_the_engines_log_has_one_summary(result):
    _, summary = result["log"].split("wavesmith, after warm-up:")
    assert "serves linear: gemm_n512_k256_plain_bf16" in summary
    assert "serves fused_moe: moe_e16_k2_d256_i256" in summary


def test_the_specs_command_foresees_what_the_plugin_wrote(engine, result, folder, tmp_path):
    for model, kv_dtype in [*STARTS[engine], ("glm", "fp8")]:
        options = ["--engine", engine, "--tp", "1", "--kv-dtype", kv_dtype]
        assert main(["specs", str(folder / model), *options, "--specs", str(tmp_path)]) == 0
    folders = (folder / f"{engine}_specs", tmp_path)
    written, foreseen = ({kernel.name for kernel in load_specs(one).kernels} for one in folders)
    assert len(written) >= 16
    if engine == "sglang":  # Its script keeps most FP8 weights plain.
        foreseen |= {name.replace("shuffled", "plain") for name in foreseen if "_x_fp8" in name}
    # SGLang brings a float32 buffer only to a model of DeepSeek-R1's size.
    assert {name for name in written - foreseen if not name.endswith("to_fp32")} == set()


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_vllm_generates_tokens_and_may_fork(result):
    assert [len(tokens) for tokens in result["tokens"]] == [3, 3, 2, 2]
    assert all(0 <= token < VOCABULARY for tokens in result["tokens"] for token in tokens)
    assert not result["imports_aiter"]
