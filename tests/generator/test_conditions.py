"""Conditional tensors, callers' outputs, scratch and counters in a `family.toml`."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from codegen.cli import main
from codegen.harness.package import import_package
from codegen.output.folding import fold
from codegen.simulator import simulate
from tests.runtime.standin import Rocm

FAMILY = Path(__file__).parent / "templates" / "total"
SPEC = """family = "total"
[[kernel]]
width = 4
biased = true
[[kernel]]
width = 3
workloads = [{ rows = 9 }]
dtype = "int32"
"""
X, BIAS = torch.arange(12.0).view(3, 4), torch.tensor(100.0)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    root = tmp_path_factory.mktemp("total")
    (root / "a.toml").write_text(SPEC)
    options = ["--templates", str(FAMILY), "--specs", str(root), "--out", f"{root}/out"]
    assert main(options) == 0
    return options


@pytest.fixture(scope="module")
def package(options):
    return import_package(Path(options[-1]))


def test_verify_turns_each_flag(options, capsys):
    assert main([*options, "verify"]) == 0
    report = capsys.readouterr().out
    assert "total_w4_bias" in report and "total_w3_int32" in report
    assert report.count("sums, relative L2, keep_sums") == 2 * 2  # Kernels and variants.


@pytest.mark.parametrize("compiles", [False, True])
def test_results_go_to_the_callers_tensors_and_absent_ones_are_left_out(package, compiles):
    total = package.total
    if compiles:
        total = torch.compile(total, backend="aot_eager", fullgraph=True)
    wide, bias = torch.zeros(3, 2), BIAS.reshape(1).clone()
    with simulate(package):
        assert total(X, BIAS).tolist() == [166]
        out, sums = total(X, bias, keep_sums=True, out=bias, sums=wide[:, 1:])
    assert out is bias and bias.tolist() == [166]
    assert wide.tolist() == [[0, 6], [0, 22], [0, 38]] and torch.equal(sums, wide[:, 1:])


def test_a_replay_leaves_out_absent_results_too(package, tmp_path):
    def scenario(gpu):
        with gpu.serving(package._runtime):
            return [package.total(X, BIAS) for _ in range(2)]

    assert [one.tolist() for one in Rocm(tmp_path).run(scenario)] == [[166], [166]]


def test_the_dispatcher_names_what_is_wrong_with_a_call(package):
    for change, message in [
        ({"unit": BIAS}, "unit is given, but is used only if dtype == 'int32'"),
        ({"x": X.int()}, "unit must be given if dtype == 'int32'"),
        ({"sums": X[:, :1].clone()}, "sums is given, but is used only if keep_sums"),
        ({"out": torch.zeros(2)}, r"out has shape \[2\]; expected \[1\]"),
        ({"out": X[0, :1]}, "out is written, but it overlaps x"),
        ({"x": X[:, :3]}, "a bias needs an even width .* but width is 3, biased is True"),
        ({"x": torch.zeros(65, 4)}, "one wave adds up the rows .* but rows is 65"),
        ({"bias": None}, 'width = 4\ndtype = "fp32"\nbiased = false'),
    ]:
        with simulate(package), pytest.raises((TypeError, ValueError), match=message):
            package.total(**{"x": X, "bias": BIAS} | change)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("'int32'", "'int64'", "unit.when = .*'int64' is not among the `choices` of dtype"),
        ('"keep_sums",', '"rows",', "sums.when = .*rows is not a number known here"),
        ('by = "bias"', 'by = "x"', "biased.given_by = .*is `optional`"),
        ('be = "bias"', 'be = "y"', "out.may_be = .*name an input"),
        (
            '"x_stride0"',
            '"x_stride1"',
            "launch.urgent = .*use the kernel's arguments: x, x_stride0, bias",
        ),
        ('"dtype", shape', "\"'int8' if biased else dtype\", shape", 'x.dtype = "int8": use one'),
        ("rows - 1", "last_row - 1", "derived.last_row = .*last_row is not a number known"),
        ("{ rows = 1 }", "{ rows = 0 }", "lone.verify.rows = 0: use a whole number from 1"),
        ("several = {}", "", "variants.lone: each but the last needs a `when`"),
        ("rows <= 64", "rows <= 8", r"workloads.*: one wave adds up the rows"),
        ("scratch.partials", "scratch.counters", "launch.counters has this name"),
        ("width % 2", "width % 3", r"kernel\[0\].width = 4: a bias needs an even width"),
    ],
)
def test_a_mistake_is_named(project, old, new, message):
    manifest = shutil.copytree(FAMILY, project.root / "total") / "family.toml"
    manifest.write_text(manifest.read_text().replace(old, new))
    project.options += ["--templates", str(manifest.parent)]
    project.write(SPEC)
    assert re.search(message, errors := project.run().err), errors


def test_folding_keeps_strings_whole():
    line = "    f(" + ", ".join(f'["a b {"c" * n}", {n}]' for n in range(30)) + ")"
    folded = fold(line)
    assert max(map(len, folded.splitlines())) <= 100
    assert re.sub(r",\n +\[", ", [", folded) == line
