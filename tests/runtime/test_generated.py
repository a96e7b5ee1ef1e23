"""The generated package on the GPU path."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import generated
from codegen.families.mla.reference import mla_decode_reference
from codegen.simulator import CodeObject, simulate
from tests.runtime.standin import Rocm, check_syntax

PACKAGE = Path(generated.__file__).parent


def one_source_per_algorithm():
    """Files that include the same headers differ only in their constants."""
    sources = sorted(PACKAGE.glob("**/gfx950/*.hip"))
    by_includes = {(s.parent, *re.findall(r"#include .*", s.read_text())): s for s in sources}
    return list(by_includes.values())


def test_importing_builds_nothing_and_leaves_the_gpu_alone(tmp_path):
    script = (
        "import sys, torch, generated\n"
        "assert 'torch.utils.cpp_extension' not in sys.modules\n"
        "assert not torch.cuda.is_initialized()"
    )
    environment = os.environ | {"WAVESMITH_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, env=environment, check=True)
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
@pytest.mark.parametrize("source", one_source_per_algorithm(), ids=lambda source: source.stem)
def test_kernels_compile_beside_the_headers_that_hipcc_brings(source):
    headers = "-include", "__clang_hip_runtime_wrapper.h", "-include", "hip/hip_runtime.h"
    check_syntax(source, *headers, "-D__AMDGCN_WAVEFRONT_SIZE=64", "-Werror=macro-redefined")


def test_mla_decode_through_load_inline(tmp_path):
    generator = torch.Generator().manual_seed(0)
    q = (2 * torch.randn(3, 16, 576, generator=generator)).bfloat16()
    kv = torch.randn(700, 1, 576, generator=generator).to(torch.float8_e4m3fn)
    qo_indptr, kv_indptr = torch.tensor([[0, 1, 2, 3], [0, 77, 77, 600]], dtype=torch.int32)
    kv_indices = torch.randperm(700, generator=generator).int()
    calls = [(q, kv, qo_indptr, kv_indptr, indices) for indices in (None, kv_indices)]
    scales = {"sm_scale": 576**-0.5, "kv_scale": torch.tensor([1.5])}

    def scenario(gpu):
        gpu.streams[1] = 0x5000
        with gpu.serving(generated._runtime, device=1):
            return [generated.mla_decode(*call, **scales) for call in calls], gpu.launches

    rocm = Rocm(tmp_path)
    outputs, launches = rocm.run(scenario)
    for call, out in zip(calls, outputs, strict=True):
        expected, _ = mla_decode_reference(*call, **scales)
        assert (out - expected).norm() < 1e-2 * expected.norm()
    assert {(one.architectures, one.device, one.stream) for one in launches} == {
        (("gfx950",), 1, 0x5000)
    }
    assert len(rocm.commands) == 2  # the launcher, and one file for all of these kernels

    # What the simulator tests is what ships: the same launches of the same instructions.
    with simulate(generated) as session:
        for call in calls:
            generated.mla_decode(*call, **scales)
    for launch, record in zip(launches, session.launches, strict=True):
        assert (launch.symbol, launch.grid) == (record.symbol, record.grid)
        shipped = CodeObject.load(launch.code_object).kernel(launch.symbol).instructions
        assert [one.text for one in shipped] == [one.text for one in record.kernel.instructions]
