"""The command's files and errors."""

import codecs
import json
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from codegen.deployment import files
from codegen.deployment.architectures import ARCHITECTURES
from codegen.specs.loader import load_specs
from tests.deployment.support import (
    FP8,
    GLM,
    GLM5,
    GPT_OSS,
    KIMI,
    LLAMA,
    QWEN3_5,
    R1,
    ROOT,
    fp8,
    nested,
    quark,
)


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


@pytest.mark.parametrize(
    "config, options, message",
    [
        (R1 | {"architectures": ["MambaForCausalLM"]}, "", '["MambaForCausalLM"]: unknown arch'),
        ({"model_type": "mamba"}, "", 'model_type = "mamba": unknown architecture; the known'),
        ({}, "", "architectures: missing"),
        (without(R1, "kv_lora_rank"), "", "config.json: kv_lora_rank: missing"),
        (without(R1, "q_lora_rank"), "", "q_lora_rank: missing"),
        (nested(without(R1, "hidden_size")), "", "text_config.hidden_size: missing"),
        (R1 | {"hidden_size": "7168"}, "", 'hidden_size = "7168": use a whole number'),
        (R1 | {"num_experts_per_tok": 300}, "", "num_experts_per_tok = 300"),
        (R1 | {"dtype": "int8"}, "", 'dtype = "int8"'),
        (R1, "vllm 3", "num_attention_heads = 128: --tp 3 does not divide it"),
        (GLM, "vllm 6", "num_key_value_heads = 8: --tp 6 does not divide it"),
        (R1 | {"n_routed_experts": 100}, "vllm 8 --ep", "n_routed_experts = 100: --tp 8 does not"),
        (LLAMA | {"intermediate_size": 11008}, "vllm 16", "mlp.down_proj 688 channels, not whole"),
        (quark(R1, quant_method=""), "", 'quant_method = "": the keys beside it are'),
        (R1 | {"moe_intermediate_size": 1408}, "sglang 8", "mlp.experts 176 channels, not whole"),
        (GPT_OSS, "vllm 8 --shared-experts fused", "this model has none"),
        (quark(R1, exclude=["*q_a_proj"]), "", "kv_a_proj_with_mqa in layers.0.self_attn differ"),
        (quark(R1, layer_quant_config={"*.up_proj": FP8}), "", "differ in format"),
        (quark(R1, exclude=["re:("]), "", '"re:(" is invalid'),
        (quark(R1, exclude="lm_head"), "", 'quantization_config.exclude = "lm_head": use a list'),
        (quark(R1, global_quant_config=None), "", "global_quant_config"),
        (fp8(R1, fmt="e4m3fnuz"), "", 'fmt = "e4m3fnuz": fnuz is gfx942\'s FP8'),
        (fp8(R1, weight_block_size="128"), "", 'weight_block_size = "128": use a list'),
        (fp8(R1, modules_to_not_convert=["up_proj"]), "", "differ in format"),
        (b'{"a": 1,}', "", "config.json is not valid JSON"),
        (b"[]", "", "one JSON object"),
        (ROOT / "docs", "", "docs/config.json does not exist"),
        (R1, "vllm 0", "--tp: '0': use a whole number, 1 or more"),
        (R1, "vllm 8 --kv-dtype fp8_e5m2", "--kv-dtype: 'fp8_e5m2': use one of"),
    ],
)
def test_an_error_names_its_cause_and_writes_nothing(specs, config, options, message):
    run = specs(config, *options.split())
    assert run.status == 2 and message in run.err and not run.folder.exists()


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_configuration_gives_specs_that_plan_or_else_an_error(specs, data):
    config = data.draw(st.sampled_from([R1, GLM, GPT_OSS, QWEN3_5, fp8(GLM5)])) | {
        "num_hidden_layers": 4
    }
    odd = st.sampled_from([None, True, 0, -1, 1.5, "8", [], [3], {}, {"a": 1}, 10**30])
    values = odd | st.integers(1, 40) | st.integers(1, 64).map(lambda n: 32 * n)
    config |= data.draw(st.dictionaries(st.sampled_from(sorted(config)), values, max_size=2))
    options = data.draw(st.sampled_from(["vllm 1", "vllm 4 --ep", "sglang 2", "sglang 8"]))
    run = specs(config, *options.split())
    assert run.status == (2 if run.err.startswith("error: ") else 0)
    assert not run.files() or load_specs(run.folder).kernels


def test_the_files_do_not_depend_on_how_the_configuration_is_saved(specs, tmp_path):
    text = json.dumps(R1, indent=2).replace("\n", "\r\n")
    expected = specs(R1).files()
    assert specs(codecs.BOM_UTF8 + text.encode()).files() == expected
    assert specs(text.encode("utf-16")).files() == expected
    assert specs(tmp_path).files() == expected
    assert max(len(line) for text in expected.values() for line in text.splitlines()) <= 100


def test_models_and_ways_to_serve_them_share_a_folder(specs, tmp_path):
    runs = [(R1,), (fp8(R1),), (KIMI,), (R1, "sglang"), (R1, "vllm", 4), (R1, "vllm", 8, "--ep")]
    runs += [(R1, "vllm", 8, "--kv-dtype", "fp8"), (R1, "vllm", 8, "--draft-tokens", 2)]
    for run in runs:
        together = specs(*run, into=tmp_path / "all")
    assert len(list(together.folder.glob("gemm/*"))) == len(runs)


def test_only_an_unedited_file_is_replaced(specs):
    first = specs(R1)
    (gemm,), (mla,), (moe,) = (first.folder.glob(f"{x}/*") for x in ("gemm", "mla", "moe"))
    mla.write_text(mla.read_text() + "tuning.gfx950.workgroups = 128\n")
    moe.write_bytes(moe.read_bytes().replace(b"\n", b"\r\n"))  # As git may check it out.
    before = first.files()
    again = specs(R1, into=first.folder)
    assert again.status == 0 and again.files() == before
    assert f"kept {mla}, which someone edited" in again.out and f"unchanged {moe}" in again.out

    changed = specs(quark(R1, exclude=["*self_attn*"]), into=first.folder)
    assert f"updated {gemm}" in changed.out and len(changed.linears()) == 4
    assert "workgroups = 128" in mla.read_text()


@pytest.mark.parametrize("content", [b"", b"\xff", b"not = [toml", None])
def test_an_edited_file_that_lacks_a_kernel_is_kept_and_fails(specs, content):
    folder = specs(R1).folder
    (mla,) = folder.glob("mla/*")
    content = mla.read_bytes().replace(b"heads = 16", b"heads = 32") if content is None else content
    mla.write_bytes(content)
    run = specs(R1, into=folder)
    assert run.status == 1 and "mla_h16_q1_bf16_bf16" in run.err and mla.read_bytes() == content


def test_a_file_in_the_way_stops_everything(specs, tmp_path):
    (tmp_path / "moe").write_text("mine")
    run = specs(R1, into=tmp_path)
    assert run.status == 2 and "moe is not a folder" in run.err
    assert sorted(run.files()) == ["config.json", "moe"]


def test_it_needs_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from codegen.cli import main; sys.exit(main())"
    arguments = ["specs/configs/gpt_oss_120b.json", "--engine", "vllm", "--tp", "2", "--specs"]
    subprocess.run(
        [sys.executable, "-c", code, "specs", *arguments, tmp_path], cwd=ROOT, check=True
    )
    assert "moe" in {kernel.family.name for kernel in load_specs(tmp_path).kernels}


def test_the_shipped_specs_are_what_it_writes(specs):
    written = {}
    for engine in ("vllm", "sglang"):
        for config, tp in ((R1, 8), (GPT_OSS, 1)):
            written |= specs(config, engine, tp, "--quantized-only").files()
    shipped = {path: path.read_bytes() for path in ROOT.glob("specs/*/*.toml")}
    sealed = {path: text for path, text in shipped.items() if text.startswith(files.SEAL.encode())}
    assert sealed == {ROOT / "specs" / path: text for path, text in written.items()}


def test_the_manual_lists_every_architecture():
    page = (ROOT / "docs/models.md").read_text()
    assert [name for name in ARCHITECTURES if f"`{name}`" not in page] == []
