"""`tune`, its records, and `bench` where there is no GPU."""

import importlib
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from codegen.custom.loader import load_families
from codegen.families.mla import benchmark
from codegen.family import discover_families
from codegen.harness.machine import SIMULATOR
from codegen.harness.verification import covering_workloads
from codegen.output import render
from codegen.specs.loader import load_specs
from codegen.specs.records import Record, write_records
from codegen.specs.selection import select
from codegen.tuning import judge
from codegen.tuning.search import search
from tests.machines import require_gpu

NAME = "mla_h16_q1_bf16_fp8_d512r64_p1"
WORKLOAD = "workloads = [{ batch = 1, kv_len = 2048 }]\n"
RECORD = json.dumps(
    {"version": 1, "kernels": {NAME: {"gfx950": vars(Record({}, "modelled", 1.0))}}}
)

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.fixture
def slow_project(project, monkeypatch):
    """The planner is made to give the whole workload to one workgroup."""
    project.write(project.SPEC + WORKLOAD)
    monkeypatch.setattr(importlib.import_module("codegen.families.mla.plan"), "_LEAST_TILES", 32)
    monkeypatch.setattr(judge, "_code_digest", lambda *_: str(project.root))  # No earlier verdicts.
    return project


def search_only(monkeypatch, **space):
    monkeypatch.setattr(benchmark, "search_space", lambda *_: space)


def stored(project, target="gfx950"):
    return json.loads((project.specs / "a.tuned.json").read_text())["kernels"][NAME][target]


def plan(project):
    (kernel,) = load_specs(project.specs).kernels
    return kernel.plan


@pytest.mark.slow
@without_gpu
def test_it_records_the_winner_regenerates_and_resumes(slow_project, monkeypatch):
    project = slow_project
    project.generate()
    search_only(monkeypatch, stages=[9], least_tiles=[4, 64])
    estimate, estimates = judge.estimate, []

    def interrupt_the_third(*arguments):
        estimates.append(arguments)
        if len(estimates) == 3:
            raise KeyboardInterrupt
        return estimate(*arguments)

    monkeypatch.setattr(judge, "estimate", interrupt_the_third)
    assert project.run("tune").status == 130
    result = project.run("tune")
    assert result.status == 0 and "modelled" in result.out and "stages=9" not in result.out
    assert len(estimates) == 4  # Only the interrupted one was repeated.
    assert (stored(project)["hints"], stored(project)["origin"]) == ({"least_tiles": 4}, "modelled")
    assert plan(project).least_tiles == 4 and project.run("--check").status == 0


@without_gpu
def test_a_faster_but_wrong_candidate_is_rejected(slow_project, monkeypatch):
    project = slow_project
    templates = shutil.copytree(render.TEMPLATES, project.root / "templates")
    batch = templates / "_device" / "attention" / "batch.hpp"
    honest = "ceil_div(length, S::kTileTokens)"
    skipping = "ceil_div(S::kLeastTiles == 31 ? length / 2 : length, S::kTileTokens)"
    assert honest in batch.read_text()
    batch.write_text(batch.read_text().replace(honest, skipping))
    monkeypatch.setattr(render, "TEMPLATES", templates)
    project.generate()
    search_only(monkeypatch, least_tiles=[31])
    result = project.run("tune")
    assert "rejected: relative L2" in result.out
    assert result.status == 0 and stored(project)["hints"] == {}


@pytest.mark.gpu
def test_on_a_gpu_it_records_a_measurement(slow_project, monkeypatch):
    project, gpu = slow_project, require_gpu()
    project.write(f'targets = ["{gpu.target}"]\n{project.SPEC}{WORKLOAD}')
    project.generate()
    search_only(monkeypatch, least_tiles=[2, 64])
    assert project.run("tune").status == 0 and project.run("--check").status == 0
    record = stored(project, gpu.target)
    assert (record["hints"], record["origin"]) == ({"least_tiles": 2}, f"measured on {gpu.gpu}")


def test_a_specs_hints_beat_a_record_and_a_measured_record_a_modelled_one(project):
    project.write(project.SPEC + "tuning.gfx950.workgroups = 5\n")
    project.write(project.SPEC, "b.toml")
    for file, origin, tiles in [("a", "modelled", 2), ("b", "measured on a card", 3)]:
        record = Record({"workgroups": 9, "least_tiles": tiles}, origin, 1.0)
        write_records(project.specs / f"{file}.toml", {(NAME, "gfx950"): record})
    assert (plan(project).workgroups, plan(project).least_tiles) == (5, 3)


@without_gpu
def test_the_model_does_not_replace_a_measured_record(project):
    project.write(project.SPEC + WORKLOAD)
    record = Record({"least_tiles": 3}, "measured on a card", 1.0)
    write_records(project.specs / "a.toml", {(NAME, "gfx950"): record})
    project.generate()
    assert "kept" in project.run("tune").out and stored(project)["origin"] == record.origin


@pytest.mark.parametrize("hints", [{"stages": 9}, {"stages": "2; evil()"}, {"colour": 1}])
def test_a_record_that_no_longer_fits_warns_and_is_ignored(project, hints):
    before = project.generate()
    write_records(project.specs / "a.toml", {(NAME, "gfx950"): Record(hints, "modelled", 1.0)})
    result = project.run()
    assert result.status == 0 and "a.tuned.json" in result.err and "no longer fits" in result.err
    assert project.files() == before


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"version": 2}', "upgrade"),
        ("{", "not a tuning record"),
        ("[]", 'lacks the key "version"'),
        ('{"version": 1}', "kernels"),
        ('{"version": 0}', "no version 0"),
        ('{"version": "1"}', '"version" is "1", but must be the number 1'),
        (RECORD.replace("{}", "[[1, 2]]"), '"hints" is [[1, 2]], but must be an object'),
        (RECORD.replace('"modelled"', "null"), '"origin" is null, but must be a string'),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_an_unreadable_record_is_an_error(project, text, message):
    project.write(text, "a.tuned.json")
    result = project.run()
    assert result.status == 2 and "a.tuned.json" in result.err and message in result.err


@without_gpu
def test_bench_prints_no_time_without_a_gpu(project):
    project.write(project.SPEC + WORKLOAD)
    project.generate()
    result = project.run("bench")
    assert (result.status, result.out) == (2, "") and "needs a GPU" in result.err


@pytest.mark.gpu
def test_events_and_graphs_time_the_same_calls(project):
    project.write(f'targets = ["{require_gpu().target}"]\n{project.SPEC}{WORKLOAD}')
    project.generate()
    for options, method in [([], "graph replays"), (["--events"], "between events")]:
        result = project.run("bench", *options)
        assert result.status == 0 and method in result.out and NAME in result.out


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("nothing")])
def test_a_record_that_is_no_file_is_an_error(project, make):
    make(project.specs / "a.tuned.json")
    result = project.run()
    assert result.status == 2 and "a.tuned.json: this is not a regular file" in result.err


def test_writing_a_record_clears_what_a_killed_run_left(project):
    project.write("{", ".a.tuned.json.123.tmp")
    write_records(project.specs / "a.toml", {(NAME, "gfx950"): Record({}, "modelled", 1.0)})
    assert sorted(path.name for path in project.specs.iterdir()) == ["a.toml", "a.tuned.json"]


def test_a_hint_that_changes_no_file_is_not_timed(project):
    templates = shutil.copytree(Path(__file__).with_name("templates"), project.root / "mine")
    manifest = templates / "gather" / "family.toml"
    manifest.write_text("hints.unused = { default = 1 }\n" + manifest.read_text())
    project.write('family = "gather"\n[[kernel]]\n')
    catalog = load_specs(project.specs, load_families(templates, discover_families()))
    free = SimpleNamespace(expect=len, microseconds=lambda _: 1.0, objection=lambda *_, full: None)
    identity, tried = judge.WorkloadJudge(catalog, [], SIMULATOR).identity, []
    space = {"unused": [2, 3], "waves": [2, 4]}
    search(catalog.kernels[0], space, free, lambda hints, _: tried.append(hints), identity)
    assert tried == [{}, {"waves": 4}]


def test_only_the_tuned_tiers_and_ranges_are_searched_and_checked():
    demos = select(load_specs(Path(__file__).parents[2] / "specs"), "demo")
    gemm, moe = (kernel for kernel, _ in demos if kernel.family.name in ("gemm", "moe"))
    sizes = [gemm.family.workload(m=m) for m in (8, 200)]
    start = max(end for end in gemm.plan.ends if end < 200) + 1  # The planner places the ends.
    assert start > 32 and [each.m for each in covering_workloads(gemm, sizes)] == [5, start]
    sizes = [moe.family.workload(tokens=64)]
    assert {33 <= each.tokens <= 128 for each in covering_workloads(moe, sizes)} == {True}
    space = moe.family.benchmark().search_space(moe.spec, sizes, moe.target)
    assert "medium_gate_up_depth" in space and "medium_down_depth" not in space
