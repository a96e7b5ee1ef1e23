"""The `verify` command."""

import contextlib
import ctypes
import re
import shutil
from pathlib import Path

import pytest
import torch

from codegen.arithmetic import ceil_div
from codegen.families.moe.inputs import route_runs
from codegen.families.moe.spec import MoeWorkload
from codegen.harness.entry_points import entry_points
from codegen.harness.guard import Guard, writable
from codegen.harness.machine import Machine
from codegen.harness.package import import_package
from codegen.harness.verification import covering_workloads
from codegen.output import render
from codegen.runtime import Launch
from codegen.simulator import Fault
from codegen.specs.loader import load_specs
from codegen.targets import TARGETS
from tests.runtime.standin import Rocm

MOE = 'hidden = 64\nintermediate = 64\nlayout = "plain"\nscale_rule = "even"\nties = "even"\n'


def test_it_prints_errors_and_says_that_they_are_simulated(project):
    project.write(project.SPEC + "workloads = [{ batch = 2, kv_len = 70, benchmark = false }]\n")
    project.generate()
    result = project.run("verify", "a.toml", "--full")
    assert result.status == 0
    assert "Simulated" in result.out and "batch=2 kv_len=70" in result.out
    assert re.search(rf"compiler: .*clang.*\ntorch: {re.escape(torch.__version__)}\n", result.out)


def test_it_fails_on_a_wrong_kernel(project, monkeypatch):
    templates = shutil.copytree(render.TEMPLATES, project.root / "templates")
    problem = templates / "_device" / "attention" / "row_stats.hpp"
    problem.write_text(problem.read_text().replace("kLog2E = 1.44", "kLog2E = 1.54"))
    monkeypatch.setattr(render, "TEMPLATES", templates)
    project.generate()
    result = project.run("verify")
    assert result.status == 1 and "FAILED" in result.out


def test_it_refuses_stale_output_and_an_empty_selection(project):
    assert "regenerate" in project.run("verify").err
    project.generate()
    assert "no kernel or spec file matches 'nothing'" in project.run("verify", "nothing").err


@pytest.fixture
def change_gather(project):
    """Makes a project of a user's family, with `old` replaced in its kernel."""

    def change(old, new, target="gfx950"):
        templates = shutil.copytree(Path(__file__).with_name("templates"), project.root / "mine")
        kernel = templates / "gather" / "kernel.hip.j2"
        assert old in kernel.read_text()
        kernel.write_text(kernel.read_text().replace(old, new))
        reference = kernel.with_name("reference.py")  # No index names the table's last slot.
        reference.write_text(reference.read_text().replace("randint(slots", "randint(slots - 1"))
        project.options += ["--templates", str(templates)]
        project.write(f'family = "gather"\ntargets = ["{target}"]\n[[kernel]]\n')
        project.generate()

    return change


@pytest.mark.parametrize(
    "statement, message",
    [
        ("if (i == 0) const_cast<float*>(table)[slots - 1] = 1;", "to an input: argument 0"),
        ("if (i == 0) out[copies * count] = 1;", "bounds fault"),
        ("if (i == 0) out[-1] = 1;", "bounds fault"),
    ],
)
def test_it_fails_a_users_kernel_that_writes_elsewhere(
    project, change_gather, machine, statement, message
):
    last = "table[indices[i]];"
    change_gather(last, f"{last}\nif (ws::workgroup_y() == 0) {statement}", machine.target)
    result = project.run("verify")
    assert result.status == 1 and message in result.out, result.out


def test_it_fails_if_an_entry_point_was_not_launched(project, change_gather, machine):
    change_gather("{{ signature }}", "WS_KERNEL(64) spare() {}\n{{ signature }}", machine.target)
    result = project.run("verify")
    assert result.status == 1 and result.out.count("FAILED") == 1
    assert "no workload launched spare" in result.out and "2 entry points" in result.out


class StrayBackend:
    """Stands for a GPU: a launch writes one byte, at an offset from one of its arguments."""

    target, compute_units = "gfx950", 256

    def output(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    def run(self, launch):
        *tensors, position, offset = launch.args
        ctypes.c_uint8.from_address(tensors[position].data_ptr() + offset).value ^= 1


@pytest.mark.parametrize(
    "position, offset, message",
    [
        (0, 3, "to an input: argument 0"),
        (0, 40, "past the end of argument 0"),
        (1, -1, "before the start of argument 1"),
        (1, 40 + 5000, "past the end of argument 1"),
        (2, 40, "past the end of argument 2"),
        (1, 39, None),
        (2, 0, None),
    ],
)
def test_guard_bands_catch_a_stray_write_before_it_does_harm(position, offset, message):
    guard = Guard(StrayBackend(), [])
    tensors = torch.ones(10), guard.output([10], torch.float32), writable(torch.ones(10))
    assert tensors[1].isnan().all()
    before = torch.stack(tensors).view(torch.uint8)
    with pytest.raises(Fault, match=message) if message else contextlib.nullcontext():
        guard.run(Launch(Path(), "stray", (1, 1, 1), 64, 0, (*tensors, position, offset)))
    changed = (torch.stack(tensors).view(torch.uint8) != before).nonzero().tolist()
    assert changed == ([] if message else [[position, offset]])


@pytest.mark.parametrize("family", ["gemm", "moe", "quant"])
def test_it_launches_every_entry_point_of_each_family(project, machine, family):
    keys = {
        "gemm": 'n = 32\nk = 256\nlayout = "plain"',
        "moe": MOE + "experts = 2\ntop_k = 2",
        "quant": 'format = "fp8"',
    }
    project.write(
        f'family = "{family}"\ntargets = ["{machine.target}"]\n[[kernel]]\n{keys[family]}'
    )
    project.generate()
    result = project.run("verify")
    assert result.status == 0, result.out
    assert int(re.search(r"(\d+) entry points +not launched +0 ", result.out)[1]) > 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("experts, top_k", [(7, 1), (2, 2), (64, 8)])
def test_moe_routings_fill_each_count_of_tiles_and_give_a_wave_a_second_block(
    project, target, experts, top_k
):
    keys = f"experts = {experts}\ntop_k = {top_k}\ntuning.{target}.medium_down_rows = 48"
    project.write(f'family = "moe"\ntargets = ["{target}"]\n[[kernel]]\n{MOE}{keys}')
    (kernel,) = load_specs(project.specs).kernels
    (medium,) = (tier for tier in kernel.plan.tiers if tier.least_tokens == 33)
    counts = []
    for each in covering_workloads(kernel, like=[MoeWorkload(tokens=100)]):
        ids, _ = route_runs(kernel.spec, each.tokens, each.runs)
        assert 33 <= each.tokens <= 128
        counts.append([int((ids == expert).any(1).sum()) for expert in range(experts)])
    tiles = {ceil_div(rows, medium.down.tile_rows) for call in counts for rows in call}
    assert tiles >= set(range(1, 48 // medium.down.tile_rows + 2))
    blocks = max(sum(ceil_div(rows, 48) for rows in call) for call in counts)
    # Each expert's first row makes an M tile, and so do every 48 more, of its 128 at most.
    possible = experts + min((128 * top_k - experts) // 48, 2 * experts)
    assert blocks > medium.down.waves or possible <= medium.down.waves


def test_a_built_library_lists_its_entry_points(project, tmp_path):
    project.write('family = "quant"\n[[kernel]]\nformat = "fp8"\n')
    project.generate()
    package, card = import_package(project.out), Machine("gfx950", torch.device("cpu"), "a card")
    source = project.out / "quant" / "gfx950" / "quant_fp8.hip"
    found = Rocm(tmp_path).run(lambda _: entry_points(package, source, card))
    assert found == ["quant_fp8", "quant_fp8_peaks"]
