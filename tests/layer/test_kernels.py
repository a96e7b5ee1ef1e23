"""The small operations against their float64 references, at sizes that the specs' defaults miss."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import generated
from codegen.harness.verification import covering_workloads, measure
from codegen.specs.loader import load_specs

SHIPPED = Path(__file__).parents[2] / "specs"
FAMILIES = ("rms_norm", "batched_gemm", "mla_write_cache", "mla_rope_cache", "mla_absorb_cache")

# Between them and the shipped ones, they take each value of each key.
OTHERS = {
    "rms_norm": [
        "hidden = 2880, dtype = 'fp16', quantize = 'mxfp4', layout = 'shuffled', gemma = true",
        "hidden = 384, hidden2 = 520, quantize = 'fp8_e4m3', layout = 'transposed'",
        "hidden = 4104, quantize = 'fp8_e4m3', group_size = 0, fp8_rule = 'pow2'",
    ],
    "batched_gemm": [
        "n = 96, k = 192, w_dtype = 'fp8_e4m3', quantize_x = true, dtype = 'fp16', fp8_out = true",
        "n = 32, k = 96, w_dtype = 'fp8_e4m3'",
        "n = 32, k = 1024, w_dtype = 'fp16', dtype = 'fp16'",
    ],
    "mla_rope_cache": [
        "kv_dtype = 'fp16', dtype = 'fp16', neox = true, table_dtype = 'fp32', rope_first = true"
    ],
    "mla_absorb_cache": [
        "kv_dtype = 'mxfp4', w_dtype = 'mxfp4', nope_dim = 192, kv_lora_rank = 96"
    ],
}


def assert_within_limits(package, kernel, machine, **sizes):
    known = {key: size for key, size in sizes.items() if key in kernel.family.manifest.sizes}
    results = measure(package, kernel, kernel.family.workload(**known), machine)
    assert results and [one for one in results if not one.passed] == []


def kernels_in(folder, machine):
    return [one for one in load_specs(folder).kernels if one.target.name == machine.target]


@pytest.mark.parametrize("family", FAMILIES)
def test_shipped_kernels_at_any_size(family, machine, tmp_path):
    (tmp_path / "a.toml").write_text((SHIPPED / family / "deepseek_r1.toml").read_text())
    kernels = kernels_in(tmp_path, machine)

    @given(st.sampled_from(kernels), st.integers(1, 70), st.integers(0, 3), st.integers(1, 5))
    @settings(max_examples=4)
    def check(kernel, tokens, without_queries, heads):
        sizes = {"queries": max(tokens - without_queries, 0), "heads": heads, "page_size": heads}
        assert_within_limits(
            generated, kernel, machine, tokens=tokens, workgroups=tokens % 3, **sizes
        )

    check()


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHERS)
def test_other_formats(family, machine, generate_package, tmp_path):
    tables = ", ".join(f"{{ {keys} }}" for keys in OTHERS[family])
    text = f"family = '{family}'\ntargets = ['{machine.target}']\nkernel = [{tables}]\n"
    (tmp_path / "a.toml").write_text(text)
    package = generate_package(text)
    for kernel in kernels_in(tmp_path, machine):
        for workload in covering_workloads(kernel):
            assert_within_limits(package, kernel, machine, **vars(workload))
