"""That MLA decode takes the fast path and shares its work evenly."""

import math
import re
from pathlib import Path

import pytest

import generated
from codegen.families.mla.inputs import make_inputs
from codegen.simulator import compile_kernel, run, simulate
from generated.mla.interface import DecodeArguments
from tests.mla.support import (
    FORMATS,
    FP8,
    UNUSUAL,
    assert_accurate,
    decode,
    name,
    spec_text,
    variant,
)
from tests.mla.test_options import OPTIONS

KV, KV_SCALE = map(DecodeArguments._fields.index, ["kv", "kv_scale"])
SCALED_MFMA = r"v_mfma_scale_f32_16x16x128_f8f6f4"
INSTRUCTIONS = {
    "bf16": ["v_mfma_f32_16x16x32_bf16", "ds_read_b64_tr_b16"],
    "fp8_e4m3": [SCALED_MFMA, "ds_read_b64_tr_b8", "v_cvt_pk_fp8_f32"],
    "mxfp4": [SCALED_MFMA + ".*cbsz:4", "ds_read_b64_tr_b4", "v_cvt_scalef32_pk_bf16_fp4"],
}


@pytest.mark.parametrize("spec", FORMATS, ids=name)
@pytest.mark.parametrize("paged", [False, True])
def test_the_fast_path_runs_and_requests_each_byte_once(generate_package, spec, paged):
    lengths = [700, 1, 333]
    package = generate_package(spec_text(*FORMATS, workgroups=3))
    *_, (first,) = decode(package, make_inputs(spec, lengths, paged=paged))
    executed = "\n".join(instruction.text for instruction in first.by_instruction)
    copy = "global_load_lds_dwordx4" if paged else r"buffer_load_dwordx4 .* lds"
    for pattern in [copy, r"_dpp .*row_", *INSTRUCTIONS[spec.kv_dtype]]:
        assert re.search(pattern, executed), pattern
    if spec.kv_dtype != "bf16":  # Two bf16 stages leave no later one to count.
        assert re.search(r"vmcnt\((9|1\d)\)", executed)

    assert first.bytes_read_by_argument[KV] == sum(lengths) * spec.token_bytes
    if spec.kv_dtype == "mxfp4":
        assert first.bytes_read_by_argument[KV_SCALE] == sum(lengths) * 18


@pytest.mark.parametrize("heads, sweeps", [(32, 1), (64, 1), (128, 2)])
def test_up_to_64_rows_share_a_sweep(heads, sweeps):
    *_, (first,) = assert_accurate(generated, make_inputs(variant(heads=heads), [200]))
    assert first.bytes_read_by_argument[KV] == sweeps * 200 * 576


@pytest.mark.parametrize("spec", UNUSUAL, ids=name)
def test_the_planner_keeps_unusual_shapes_from_spilling(generate_package, spec):
    package = generate_package(spec_text(*UNUSUAL, workgroups=5, least_tiles=1))
    code = compile_kernel(Path(package.__path__[0], "mla", "gfx950", f"{spec.name}.hip"))
    assert [code.kernel(symbol).spills for symbol in code.symbols] == [0, 0]


@pytest.mark.parametrize("spec", OPTIONS, ids=name)
def test_options_do_not_spill(generate_package, spec):
    package = generate_package(spec_text(*OPTIONS))
    code = compile_kernel(Path(package.__path__[0], "mla", "gfx950", f"{spec.name}.hip"))
    assert [code.kernel(symbol).spills for symbol in code.symbols] == [0, 0]


def test_one_long_sequence_among_short_ones_is_shared_evenly():
    lengths = [128] * 30 + [65536] + [128] * 33
    inputs = make_inputs(FP8, lengths)
    assert_accurate(generated, inputs)

    launches = []
    with simulate(generated) as session:
        session.run = launches.append
        generated.mla_decode(**inputs)
    (first,) = launches
    code, (workgroups, _, _) = compile_kernel(first.source), first.grid
    records = (
        run(code, first.symbol, first.grid, first.block, first.args, workgroups=[index])
        for index in range(workgroups)
    )
    tiles = [record.bytes_read_by_argument[KV] / (64 * 576) for record in records]
    mean = sum(lengths) / 64 / 256
    assert sum(tiles) == 256 * mean and max(tiles) <= max(1.3 * mean, math.ceil(mean))


@pytest.mark.parametrize("workgroups, dismisses", [(256, False), (1024, True)])
def test_a_merge_stays_divided_when_its_workgroups_cannot_all_run(
    generate_package, workgroups, dismisses
):
    package = generate_package(spec_text(FP8, workgroups=workgroups, least_tiles=1))
    inputs = make_inputs(FP8, [64 * 34] * 10)
    *_, (first,) = assert_accurate(package, inputs, per_workgroup=True, order=1)
    assert any("cmpswap" in each.mnemonic for each in first.by_instruction) == dismisses
    # A request's partials are 300 or 600 kB, and a workgroup's tiles and queries up to 100.
    assert max(first.workgroup_bytes_read) < 250_000
