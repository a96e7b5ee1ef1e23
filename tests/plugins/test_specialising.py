"""Kernels are made as calls need them, unless a package is committed or a graph is captured."""

import multiprocessing
import re
import shutil

import pytest
import torch

from codegen.cli import main
from codegen.families.gemm.reference import mxfp4_gemm_reference
from codegen.families.quant.reference import mxfp4_quantize_reference
from codegen.harness.accuracy import relative_l2
from codegen.plugins.operations import LINEAR, aiter_operation
from codegen.plugins.router import Router
from codegen.plugins.settings import Settings
from codegen.runtime.source import flatten
from codegen.simulator import simulate
from tests.plugins.support import THEIRS, is_served, linear, linear_arguments
from tests.serving import support

SPEC = "specs/gemm/gemm_n96_k256_plain_bf16_even_even.toml"


def files(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.suffix != ".pyc"}


def test_a_new_kernel_is_one_launch_on_the_engines_own_weights(start):
    router, (x, weight, scale) = start(), support.linear()
    scale = scale.T.contiguous().T  # as vLLM keeps it
    call = linear_arguments(x=x, weight=weight, scale=scale, out_dtype=torch.float32)
    router.call(LINEAR, call, pytest.fail)
    (launch,) = router.backend.launches
    assert launch.args.b is weight and launch.args.b_scale is scale
    with simulate(router.supply.package):
        out = router.call(LINEAR, call, pytest.fail)
    expected = mxfp4_gemm_reference(*mxfp4_quantize_reference(x), weight, scale)
    assert relative_l2(out, expected) < 1e-6


def test_a_manifests_kernels_arrive_later_with_all_their_arguments_and_checks(start):
    router, x = start(), torch.ones(3, 72).bfloat16()
    norm = aiter_operation("rmsnorm2d_fwd", {"epsilon": 0.5})
    router.call(norm, {"input": x[:, :64], "weight": x[0, :64]}, pytest.fail)
    (launch,) = router.backend.launches
    signature = re.search(r"rms_norm_d64\(([^)]*)\)", launch.source.read_text())[1]
    assert len(launch.args) == len(signature.split(","))
    assert router.call(norm, {"input": x[:, :64], "weight": x[0, 1:65]}, lambda: THEIRS) is THEIRS


def test_the_written_specs_make_a_package_with_which_nothing_is_generated(
    start, tmp_path, cache, caplog
):
    first = start()
    assert is_served(linear(first)) and first.supply.written == [tmp_path / SPEC]
    assert main(["--specs", str(tmp_path / "specs"), "--out", str(tmp_path / "kernels")]) == 0
    shutil.rmtree(cache)
    before = files(tmp_path)

    router = start(package=tmp_path / "kernels")
    assert is_served(linear(router)) and not is_served(linear(router, n=112))
    assert files(tmp_path) == before
    router.log_summary("SWITCH")
    assert "WAVESMITH_PACKAGE lacks this spec" in caplog.text and "n = 112" in caplog.text


def test_an_edited_spec_is_used_and_never_replaced(start, tmp_path, caplog):
    spec = tmp_path / SPEC
    spec.parent.mkdir(parents=True)
    text = 'family = "gemm"\n[[kernel]]\nn = 64\nk = 256\nlayout = "plain"\n'
    spec.write_text(text)
    router = start()
    assert is_served(linear(router, n=64)) and not router.supply.written
    assert not is_served(linear(router))
    assert spec.read_text() == text and f"{spec} was edited" in caplog.text


def rank(start, barrier):
    barrier.wait()
    router = start(strict=True)
    barrier.wait()
    linear(router)
    (launch,) = router.backend.launches
    assert "file not found" not in flatten(launch.source)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_ranks_specialise_at_once(start, tmp_path, cache):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(8, timeout=120)
    ranks = [context.Process(target=rank, args=(start, barrier)) for _ in range(8)]
    for one in ranks:
        one.start()
    for one in ranks:
        one.join()
    assert [one.exitcode for one in ranks] == [0] * 8
    assert len(files(tmp_path / "specs")) == 1
    assert len(list((cache / "packages").iterdir())) == 2  # The empty one, and the kernel's.


def test_a_damaged_package_in_the_cache_is_mended(start, cache):
    start()
    (dispatcher,) = cache.glob("packages/*/gemm/linear.py")
    dispatcher.write_bytes(b"")
    assert is_served(linear(start()))


def test_nothing_is_generated_or_first_launched_during_capture(start, capture, tmp_path):
    assert is_served(linear(start(), n=64))  # This leaves a spec, which the next start has not run.
    router = start()
    assert is_served(linear(router))
    capture.on, before = True, files(tmp_path)
    assert is_served(linear(router, m=40))
    assert not is_served(linear(router, n=64)) and not is_served(linear(router, n=112))
    assert files(tmp_path) == before and len(router.backend.launches) == 2
    capture.on = False
    assert is_served(linear(router, n=64))


def test_a_failed_build_is_tried_once_and_warns(start, caplog):
    router, attempts = start(), []

    def fail(launch):
        attempts.append(launch)
        raise router.supply.package._runtime.cache.BuildError("no compiler was found")

    router.backend.run = fail
    assert not is_served(linear(router)) and not is_served(linear(router, m=9))
    (warning,) = caplog.records
    assert len(attempts) == 1
    assert warning.levelname == "WARNING" and "no compiler was found" in warning.message


@pytest.mark.parametrize("obstacle", ["cache", "specs/broken.toml"])
def test_without_a_package_the_engine_keeps_its_kernels(tmp_path, caplog, obstacle):
    (tmp_path / obstacle).parent.mkdir(exist_ok=True)
    (tmp_path / obstacle).write_text("in the way")
    assert not is_served(linear(Router("vLLM", Settings(tmp_path / "specs"))))
    assert "cannot generate a package" in caplog.text and str(tmp_path / obstacle) in caplog.text
