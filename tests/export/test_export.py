"""Exported submissions, run through load_inline, the stand-in ROCm runtime and the simulator."""

import ast
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from codegen.cli import main
from codegen.errors import UserError
from codegen.export import running, submission
from codegen.export.comments import without_comments, without_layout
from codegen.export.tasks import TASKS
from codegen.output import render
from codegen.output.amalgamation import HEADING
from codegen.runtime import erratum
from codegen.simulator import CodeObject
from codegen.simulator.memory import uninitialised
from codegen.specs.loader import load_specs
from tests.export.tasks import SHAPES, SMALL_SHAPES
from tests.runtime.standin import Rocm
from tests.runtime.standin.tree import hip_headers

ROOT = Path(__file__).parents[2]


def export(name, out=ROOT / "generated", specs=ROOT / "specs"):
    return submission.make_submission(load_specs(specs), out, TASKS[name])


def import_submission(text, gpu):
    """Launches go to the simulator, on NaN-filled new tensors."""
    module = running.load_for_gpu(text)
    launch = module.launch

    def simulated(kernel, *arguments, **sizes):
        with gpu.simulating(arguments):
            launch(kernel, *arguments, **sizes)

    def empty(shape, dtype, device):
        return uninitialised(shape, dtype, scratch=dtype != torch.bfloat16)

    module.launch, module.torch = simulated, SimpleNamespace(**vars(torch) | {"empty": empty})
    return module


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_a_submission_solves_its_task(name, tmp_path):
    made, problems = export(name), [TASKS[name].problem(*sizes) for sizes in SMALL_SHAPES[name]]

    def scenario(gpu):
        gpu.streams[0] = 0x5000
        os.environ["TORCH_EXTENSIONS_DIR"] = str(tmp_path)
        module = import_submission(made.text, gpu)
        assert set(module.SHAPES) == SHAPES[name]
        for problem in problems:
            measurements = running.measure(module, problem, torch.device("cpu"))
            assert all(each.passed for each in measurements), measurements
        assert {(one.architectures, one.stream) for one in gpu.launches} == {(("gfx950",), 0)}
        module.launch = lambda *_, **__: None
        first, second = (module.custom_kernel(problems[0].data) for _ in range(2))
        assert first.dtype == torch.bfloat16 and first.data_ptr() != second.data_ptr()
        return gpu.launches[0].code_object

    rocm = Rocm(tmp_path, as_wheel=name == "amd-mixed-mla")
    image = rocm.run(scenario)
    assert made.symbols <= set(CodeObject.load(image).symbols) and not erratum.objection(image)
    (command,) = rocm.commands
    assert "-packed-fp32-ops" in command
    source = Path(command[command.index("-o") - 1])
    assert made.kernels in source.read_text(), "hipify changed the kernels"


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_a_submission_keeps_the_services_rules(name):
    text = export(name).text
    assert text.startswith(f"#!POPCORN leaderboard {name}\n#!POPCORN gpu MI355X\n\n")
    assert "stream" not in text.lower() and len(text.encode()) < 150_000
    assert str(ROOT) not in text and text == export(name).text
    nodes = list(ast.walk(ast.parse(text)))
    imports = {node.names[0].name for node in nodes if isinstance(node, ast.Import)}
    imports |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {name.partition(".")[0] for name in imports} <= {"torch", *sys.stdlib_module_names}


@pytest.mark.parametrize(
    ("comment", "message"),
    [("As UpStream does.", "'stream', which the service rejects"), ('"""', "would end the string")],
)
def test_a_comment_that_cannot_be_submitted_is_named(tmp_path, monkeypatch, comment, message):
    monkeypatch.setattr(submission, "MOST_BYTES", 10**6)  # So that the comments stay.
    monkeypatch.setattr(submission, "MOST_ENCODED_BYTES", 10**6)
    out = shutil.copytree(ROOT / "generated", tmp_path / "package")
    with (out / "targets/common.hpp").open("a") as header:
        header.write(f"// {comment}\n")
    with pytest.raises(UserError, match=message) as error:
        export("amd-mixed-mla", out)
    assert f"templates/targets/common.hpp: // {comment}" in str(error.value)


def test_tiers_that_no_shape_launches_are_left_out():
    kernels = export("amd-moe-mxfp4").kernels
    assert "WS_ENTRY(down_large)" in kernels and "WS_ENTRY(down_huge)" not in kernels
    assert kernels.count("#define WS_SORTING") == kernels.count("#undef WS_SORTING") + 1
    assert "#if WS_SORTING" not in kernels


def test_comments_stay_only_while_they_fit(monkeypatch):
    monkeypatch.setattr(submission, "MOST_BYTES", 1 << 20)
    whole = export("amd-mxfp4-mm")
    monkeypatch.setattr(submission, "MOST_BYTES", len(whole.text.encode()) - 1)
    bare = export("amd-mxfp4-mm")
    assert (whole.has_comments, bare.has_comments) == (True, False)
    assert bare.kernels == without_comments(whole.kernels) and bare.kernels in bare.text
    assert len(bare.text) < 0.9 * len(whole.text)
    monkeypatch.setattr(submission, "MOST_BYTES", len(bare.text.encode()) - 1)
    flat = export("amd-mxfp4-mm")
    assert "".join(flat.kernels.split()) == "".join(bare.kernels.split())
    assert "\n " not in flat.kernels


def test_literals_keep_their_blanks():
    source = 'void f(int a, int b) {\n\n  asm("v_mov a, b; {");\n}'
    assert without_layout(source) == 'void f(int a,int b){\nasm("v_mov a, b; {");}'


def test_blanks_stay_where_tokens_would_join():
    source = "#define A (1 + b)\nint c = a - -b / *p + 0xE + (d) * e;"
    assert without_layout(source) == "#define A (1 + b)\nint c=a- -b/ *p +0xE + (d)*e;"


def test_directives_keep_their_lines():
    source = "int a[] = {\n  1,\n#define B 2,\n  3,\n  4};"
    assert without_layout(source) == "int a[]={1,\n#define B 2,\n3,4};"


def test_only_comments_are_dropped():
    source = (
        f"{HEADING}a.hpp\n// It's \"all\n  // gone.\nint/* a\n b */x = 1'000 / 2;  // too\n\n"
        'asm("a // \\" /* b */");\nchar c = \'"\';  // "\nauto r = R"(" //)";'
    )
    assert without_comments(source) == (
        f"{HEADING}a.hpp\nint x = 1'000 / 2;\n\n"
        'asm("a // \\" /* b */");\nchar c = \'"\';\nauto r = R"(" //)";'
    )


def test_a_submission_that_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(submission, "MOST_ENCODED_BYTES", 1000)
    with pytest.raises(UserError, match="once compressed"):
        export("amd-mixed-mla")


def test_specs_that_do_not_fit_the_task_are_refused(tmp_path, capsys):
    (tmp_path / "specs/gemm").mkdir(parents=True)
    (tmp_path / "specs/gemm/leaderboard.toml").write_text(
        'family = "gemm"\n[[kernel]]\nn = 64\nk = 64\nlayout = "plain"\nworkloads = [{ m = 1 }]'
    )
    folders = ["--specs", str(tmp_path / "specs"), "--out", str(tmp_path / "out")]
    assert main(folders) == 0
    assert main([*folders, "export", "amd-mxfp4-mm", "-o", str(tmp_path / "mm.py")]) == 2
    assert 'layout = "shuffled"' in capsys.readouterr().err
    assert not (tmp_path / "mm.py").exists()


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["export", "amd-mixed-mla", "--check"]) == 0
    printed = capsys.readouterr().out
    assert "Compiled for gfx950" in printed and "Simulated at batch4_heads16_q1_kv1024" in printed
    assert Path("submission.py").read_text() == export("amd-mixed-mla").text
    assert main(["export", "amd-fp8-mm"]) == 2
    assert "try amd-mixed-mla, amd-mxfp4-mm, amd-moe-mxfp4" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "mistake", "status", "message"),
    [
        ("kernels", lambda text: f"{HEADING}a.hpp\nflaot x;", 2, "unknown type name 'flaot'"),
        ("symbols", lambda symbols: symbols | {"absent"}, 2, "that it lacks: absent"),
        ("launcher", lambda text: text.replace("hipSuccess", "hipSucess"), 2, "hipSucess"),
        ("text", lambda text: text.replace("return out", "return 1.02 * out"), 1, "FAILED"),
        ("text", lambda text: text.replace("return out", "q += 1; return out"), 1, "FAILED"),
        ("text", lambda text: text.replace("empty((4, 16,", "empty((3, 16,"), 1, "bounds fault"),
    ],
)
def test_a_broken_submission_is_not_written(field, mistake, status, message, attempt, monkeypatch):
    def broken(*arguments):
        made = submission.make_submission(*arguments)
        return replace(made, **{field: mistake(getattr(made, field))})

    if field == "launcher":
        hip_headers()
    monkeypatch.setattr("codegen.commands.export.make_submission", broken)
    assert attempt(message, "--check") == (status, "mine")


def test_without_a_compiler_it_says_so_and_cannot_check(attempt, monkeypatch):
    monkeypatch.setenv("WAVESMITH_CLANG", "/no/such/clang")
    assert attempt("is unusable", "--check") == (2, "mine")
    assert attempt("was not compiled") == (0, export("amd-mixed-mla").text)


@pytest.fixture
def attempt(tmp_path, capsys):
    """Exports over a file. Returns the exit status and what the file then holds."""

    def attempt(message, *options):
        path = tmp_path / "submission.py"
        path.write_text("mine")
        status = main(["export", "amd-mixed-mla", "-o", str(path), *options])
        assert message in "".join(capsys.readouterr())
        assert list(tmp_path.iterdir()) == [path]
        return status, path.read_text()

    return attempt


def test_a_typo_in_a_header_is_named_by_its_line(tmp_path, monkeypatch, capsys):
    templates = shutil.copytree(render.TEMPLATES, tmp_path / "templates")
    header = templates / "mla/gfx950/main_loop.hpp"
    line = len(header.read_text().splitlines()) + 1
    header.write_text(header.read_text() + "int x = misspelt;\n")
    monkeypatch.setattr(render, "TEMPLATES", templates)
    out = ["--out", str(tmp_path / "out")]
    assert main(out) == 0
    assert main([*out, "export", "amd-mixed-mla", "-o", str(tmp_path / "submission.py")]) == 2
    assert f"templates/mla/gfx950/main_loop.hpp:{line}:" in capsys.readouterr().err
    assert not (tmp_path / "submission.py").exists()
