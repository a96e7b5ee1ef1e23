"""The generated package: reproducible, small in its diffs, and safe to write."""

import difflib
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from codegen.family import discover_families
from codegen.output import render
from codegen.specs.loader import Catalog

ROOT = Path(__file__).parents[2]
SOURCE = "mla/gfx950/mla_h16_q1_bf16_fp8_d512r64_p1.hip"


def changed_lines(before, after):
    return [
        line
        for path in sorted({*before, *after})
        for line in difflib.unified_diff(
            *(files.get(path, b"").decode().splitlines() for files in (before, after)), n=0
        )
        if line[0] in "+-" and line[:3] not in ("+++", "---")
    ]


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


def test_the_committed_package_is_reproduced_anywhere_and_without_torch(project):
    shutil.rmtree(project.specs)
    shutil.copytree(ROOT / "specs", project.specs)
    code = (
        "import sys; sys.modules['torch'] = sys.modules['numpy'] = None; "
        "from codegen.cli import main; sys.exit(main(['--specs', 'specs', '--out', 'out']))"
    )
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "7", "PATH": ""}
    result = python(code, cwd=project.root, env=environment)
    assert result.returncode == 0, result.stderr
    committed = [p for p in (ROOT / "generated").rglob("*.*") if "__pycache__" not in p.parts]
    assert project.files() == {
        path.relative_to(ROOT / "generated").as_posix(): path.read_bytes() for path in committed
    }


def test_a_copy_under_another_name_imports_alone_and_builds_nothing(tmp_path):
    shutil.copytree(ROOT / "generated", tmp_path / "elsewhere")
    code = (
        "import sys; sys.modules['codegen'] = sys.modules['jinja2'] = None; "
        "import elsewhere; print(elsewhere.mla_decode.__module__)"
    )
    result = python(code, cwd=tmp_path, env={**os.environ, "WAVESMITH_CACHE": "cache"})
    assert result.stdout.startswith("elsewhere.mla"), result.stderr
    assert not (tmp_path / "cache").exists()


def test_a_new_shape_adds_under_40_lines(project):
    before = project.generate()
    project.write(project.SPEC.replace("16\n", "[8, 16]\n", 1))
    lines = changed_lines(before, project.generate())
    assert 0 < len(lines) < 40 and all(line[0] == "+" for line in lines)


def test_the_first_shape_on_another_main_loop_also_brings_its_folded_headers(project):
    before = project.generate()
    project.write(project.SPEC.replace("16\n", "[16, 32]\n", 1))
    after = project.generate()
    headers = {name for name in after.keys() - before.keys() if name.endswith(".hpp")}
    assert all(f"/{name} linguist".encode() in after[".gitattributes"] for name in headers)
    rest = {name: text for name, text in after.items() if name not in headers}
    assert headers and 0 < len(changed_lines(before, rest)) < 40 + len(headers)


def test_a_retune_changes_only_numbers(project):
    before = project.generate()
    project.write(project.SPEC + "[kernel.tuning.gfx950]\nstages = 2\nworkgroups = 512\n")
    after = project.generate()
    assert after != before
    assert {path: re.sub(rb"\d+", b"0", text) for path, text in after.items()} == {
        path: re.sub(rb"\d+", b"0", text) for path, text in before.items()
    }


def test_check_reports_stale_missing_and_orphaned_files_and_writes_nothing(project):
    assert project.run("--check").status == 1 and not project.out.exists()
    project.generate()
    assert project.run("--check").status == 0
    project.write(project.SPEC.replace("16\n", "8\n", 1))
    before = project.files()
    result = project.run("--check")
    assert result.status == 1 and "+constexpr Problem kProblem{.heads = 8," in result.out
    assert re.search(r"orphaned: .*h16.*\nmissing: .*h8.*\nstale: .*kernels.py", result.err)
    assert project.files() == before


def test_only_its_own_orphans_are_removed(project):
    generated = project.generate()
    mine = {"notes.txt": b"mine", "mla/gfx950/my_copy.hip": generated[SOURCE]}
    for path, content in mine.items():
        (project.out / path).write_bytes(content)
    project.write(project.SPEC.replace("16\n", "32\n", 1))
    after = project.generate()
    assert SOURCE not in after and mine.items() <= after.items()


@pytest.mark.parametrize("path", ["__init__.py", "mla"])
def test_other_files_are_not_overwritten(project, path):
    project.out.mkdir()
    (project.out / path).write_text("mine")
    result = project.run()
    assert result.status == 2 and str(project.out / path) in result.err
    assert project.files() == {path: b"mine"}


@pytest.mark.parametrize("link, destination", [("mla", "."), ("__init__.py", "absent.py")])
def test_links_do_not_lead_out_of_the_output_folder(project, link, destination):
    outside = project.root / "outside"
    outside.mkdir()
    project.out.mkdir()
    (project.out / link).symlink_to(outside / destination)
    assert project.run().status == 2
    assert not list(outside.iterdir())


def test_a_failed_write_leaves_the_old_output_whole(project, monkeypatch):
    before = project.generate()
    project.write(project.SPEC.replace("16\n", "32\n", 1))
    real_open = Path.open

    def fill_up(path, *arguments, **options):
        if path.name.startswith(".kernels.py"):
            raise OSError(28, "No space left on device")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", fill_up)
    assert "No space left" in project.run().err
    assert project.files() == before


def test_a_rerun_clears_what_a_killed_run_left_and_nothing_else(project):
    expected = project.generate()
    shutil.rmtree(project.out)
    if (child := os.fork()) == 0:
        Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        try:
            project.run()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert project.files() and all(name.endswith(".tmp") for name in project.files())
    (project.out / ".__init__.py.7.tmp").touch()  # Killed before its first write.
    (project.out / ".notes.txt.7.tmp").write_text("mine")
    assert project.generate() == expected | {".notes.txt.7.tmp": b"mine"}


def test_a_file_name_cannot_become_code(project):
    before = project.generate()
    project.write(project.SPEC, "b\n#error {{ 1 }} \\\n.toml")
    assert changed_lines(before, project.generate()) == ["+// Spec: b__error____1______.toml"]


def test_a_template_error_names_its_file_and_line(project, monkeypatch):
    templates = shutil.copytree(render.TEMPLATES, project.root / "templates")
    (templates / "mla" / "extra.hip.j2").write_text("\n\n{{ target.colour }}\n")
    monkeypatch.setattr(render, "TEMPLATES", templates)
    assert re.search(r"extra\.hip\.j2:3: .*colour", project.run().err)


def test_a_built_in_dispatcher_is_the_same_without_kernels(tmp_path):
    """The plugins start from such a package, and add kernels to it."""
    files = render.render(Catalog(tmp_path, discover_families(), (), ()))
    dispatchers = [path for path in files if path.name == "dispatcher.py"]
    assert len(dispatchers) >= 10
    assert [p for p in dispatchers if files[p] != (ROOT / "generated" / p).read_text()] == []
