"""Which layers a checkpoint's quantisation makes ours."""

import pytest

from tests.deployment.support import FP8, KIMI, QWEN3_5, R1, R1_FP8, W4A4, W4A16, fp8, nested, quark

QKV_A, Q_B, KV_B, O_PROJ = (2112, 7168), (3072, 1536), (4096, 512), (7168, 2048)
ATTENTION = {QKV_A, Q_B, KV_B, O_PROJ}
DENSE, SHARED = {(4608, 7168), (7168, 2304)}, {(512, 7168), (7168, 256)}
ALL = ATTENTION | DENSE | SHARED
NEVER = {(256, 7168), (16160, 7168)}  # The router and the head are not quantised.


def names(*modules, layers=range(61), root="model.layers"):
    return [f"{root}.{layer}.{module}" for layer in layers for module in modules]


@pytest.mark.parametrize(
    "exclude, gone",
    [
        (["lm_head", "*mlp.gate", "re:.*mlp.gate$"], set()),
        (["re:.*self_attn.*"], ATTENTION),
        (["*self_attn*"], ATTENTION),
        (["re:self_attn", "self_attn.o_proj"], set()),  # Both match from the left.
        (names("self_attn.o_proj"), {O_PROJ}),
        (names("self_attn.o_proj", layers=range(1, 61)), set()),
        (names("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"), {QKV_A}),
        (["re:.*fused_qkv_a_proj"], {QKV_A}),
        ([r"re:model\.layers\.[0-2]\.mlp\..*"], DENSE),
        (["*shared_experts*"], SHARED),
    ],
)
def test_exclude(specs, exclude, gone):
    run = specs(quark(R1, exclude=exclude))
    assert run.linears() == ALL - gone and run.experts() == (256, 8, 7168, 256)
    assert run.linears("bf16") == (gone or ({O_PROJ} if len(exclude) == 60 else set())) | NEVER


@pytest.mark.parametrize(
    "exclude", [["*mlp.experts.*"], ["re:.*mlp.experts"], names("mlp.experts.7.down_proj")]
)
def test_excluded_experts(specs, exclude):
    run = specs(quark(R1, exclude=exclude), "sglang")
    assert not run.values("moe") and run.linears() == ALL and "mlp.experts (x58)" in run.left


@pytest.mark.parametrize("root", ["language_model.model.layers", "model.language_model.layers"])
def test_exclude_below_a_multimodal_prefix(specs, root):
    run = specs(nested(quark(KIMI, exclude=names("self_attn.kv_b_proj", root=root))))
    assert (2048, 512) in run.linears("bf16") - run.linears()


def test_the_first_override_that_matches_wins(specs):
    run = specs(quark(R1, layer_quant_config={"*o_proj": W4A4, "*self_attn*": FP8}))
    assert run.linears() == DENSE | SHARED | {O_PROJ}
    assert 'kv_b_proj (x61) Quark stores it as "fp8_e4m3"' in run.left


@pytest.mark.parametrize("patterns", [["*mlp.experts*"], names("mlp.experts.0.up_proj")])
def test_an_override_can_make_only_the_experts_ours(specs, patterns):
    config = quark(R1, global_quant_config=FP8, layer_quant_config=dict.fromkeys(patterns, W4A4))
    run = specs(config, "sglang")
    assert not run.linears() and run.experts() == (256, 8, 7168, 256)


@pytest.mark.parametrize(
    "keys", [{"exclude": ["*shared_expert*"]}, {"layer_quant_config": {"*shared_expert*": FP8}}]
)
def test_shared_experts_of_another_format_are_not_fused(specs, keys):
    assert specs(quark(R1, **keys), "sglang").experts()[:2] == (256, 8)
    assert specs(quark(QWEN3_5, **keys), "sglang").experts()[:2] == (512, 10)
    run = specs(quark(R1, **keys), "vllm", 8, "--shared-experts", "fused")
    assert run.status == 2 and "differ from the routed experts" in run.err


def test_a_drafting_layer_counts_only_with_drafts(specs):
    config = quark(R1, exclude=names("self_attn.o_proj")) | {"num_nextn_predict_layers": 1}
    assert O_PROJ not in specs(config).linears()
    assert O_PROJ in specs(config, "vllm", 8, "--draft-tokens", 1).linears()


NVFP4 = [{"dtype": "fp4", "group_size": 16}, {"dtype": "fp8_e4m3"}]


@pytest.mark.parametrize(
    "config, engine, reason",
    [
        (R1 | {"quantization_config": None}, "vllm", "not quantised"),
        (fp8(R1, weight_block_size=None), "vllm", "one scale for a tensor or a channel"),
        (fp8(R1, weight_block_size=[1, 32]), "vllm", "blocks of [1, 32]"),
        (fp8(R1, activation_scheme="static"), "sglang", "static scales"),
        (R1 | {"quantization_config": {"quant_method": "awq"}}, "sglang", '"awq"'),
        (quark(R1, global_quant_config={"weight": NVFP4}), "vllm", "under other scales"),
        (quark(R1, global_quant_config=W4A16), "sglang", "activations are not MXFP4"),
        (quark(R1, global_quant_config=FP8 | {"weight": W4A4["weight"]}), "vllm", "fp8_e4m3"),
    ],
)
def test_other_formats_leave_us_attention(specs, config, engine, reason):
    run = specs(config, engine)
    assert not run.linears() and not run.linears("fp8_e4m3") and not run.values("moe")
    assert run.values("mla") and reason in run.left


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_fp8_checkpoint_gives_all_its_linear_layers_and_experts(specs, engine):
    run = specs(R1_FP8, engine)
    assert run.linears("fp8_e4m3") == ALL - (SHARED if engine == "sglang" else set())
    assert run.experts("w_dtype")[2:] == (7168, 256, "fp8_e4m3") and not run.linears()
    shuffled = {x[:2] for x in run.values("gemm", "n", "k", "layout") if x[2] == "shuffled"}
    assert shuffled == ({KV_B} if engine == "sglang" else set())


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers"])
@pytest.mark.parametrize(
    "listed, gone",
    [
        (["lm_head", "mlp.gate", "b_proj", *names("input_layernorm")], set()),
        (names("self_attn.o_proj"), {O_PROJ}),
        (names("self_attn"), ATTENTION),
        (["shared_experts"], SHARED),
        (["q_a_proj", "kv_a_proj_with_mqa"], {QKV_A}),
    ],
)
def test_what_an_fp8_checkpoint_leaves_unquantised(specs, key, listed, gone):
    run = specs(fp8(R1, **{key: listed}))
    assert run.linears("fp8_e4m3") == ALL - gone and run.linears("bf16") == gone | NEVER


def test_a_model_with_nothing_for_us(specs):
    config = QWEN3_5 | {"model_type": "qwen3_5", "intermediate_size": 4096}
    run = specs(config | {"quantization_config": {"quant_method": "awq"}})
    assert run.status == 0 and run.folder.is_dir() and not run.files()
    assert "No spec was written" in run.out
