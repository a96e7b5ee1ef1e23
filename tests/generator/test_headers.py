"""How the device code is laid out."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from codegen.family import discover_families
from codegen.runtime.flags import NVCC_FLAGS
from codegen.runtime.source import LOCAL_INCLUDE
from codegen.simulator.toolchain import find_clang

ROOT = Path(__file__).parents[2]
PACKAGE, TEMPLATES = ROOT / "generated", ROOT / "templates"
FAMILIES = set(discover_families())
CPP = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.h[ip]p"))
# Entry points need a kernel's constants, and primitives are what the others take for granted.
HEADERS = [p for p in CPP if p.suffix == ".hpp" and not {"entries", "targets"} & set(p.parts)]


def includes(path):
    found = map(LOCAL_INCLUDE.match, (PACKAGE / path).read_text().splitlines())
    return [
        (PACKAGE / path.parent / each[1]).resolve().relative_to(PACKAGE) for each in found if each
    ]


@pytest.mark.slow
@pytest.mark.parametrize("header", HEADERS, ids=str)
def test_a_header_compiles_alone_on_its_targets_primitives(header, tmp_path):
    target = "sm_90" if "sm_90" in header.parts else "gfx950"
    source = tmp_path / "alone.cu"
    source.write_text(f'#include "{PACKAGE}/targets/{target}.hpp"\n#include "{PACKAGE / header}"\n')
    if target == "gfx950":
        device = ["-x", "hip", "--offload-arch=gfx950", "--cuda-device-only", "-nogpulib"]
        command = [find_clang(), *device, "-nogpuinc", "-std=c++20", "-fsyntax-only"]
    elif shutil.which("nvcc"):
        command = ["nvcc", *NVCC_FLAGS, "-arch=sm_90a", "-ptx", "-o", tmp_path / "alone.ptx"]
    else:
        pytest.skip("needs nvcc")
    result = subprocess.run([*command, source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_no_family_reaches_into_another_and_shared_headers_name_no_target():
    for path in CPP:
        for header in includes(path):
            assert header.parts[0] in ("_device", "targets", path.parts[0]), f"{path}: {header}"
            for target in {"gfx950", "sm_90"} & {*header.parts, header.stem}:
                assert target in {*path.parts, path.stem}, f"{path}: {header}"


def test_no_generated_line_is_over_100_columns():
    for path in [*CPP, *(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))]:
        lines = (PACKAGE / path).read_text().splitlines()
        assert max(map(len, lines)) <= 100, path


def test_only_jinja_is_called_j2():
    for path in TEMPLATES.rglob("*.j2"):
        assert re.search(r"\{\{ |\{%", path.read_text()), path


def test_only_the_primitives_hold_builtins_and_assembly():
    for path in (path for path in CPP if path.parts[0] != "targets"):
        assert not re.search(r"__builtin_|\basm\b", (PACKAGE / path).read_text()), path


def test_a_package_holds_only_the_headers_that_it_reaches(project):
    files = project.generate()
    sources = {name.split("/")[0] for name in files if name.endswith((".hpp", ".hip"))}
    assert "gemm" not in sources and not any("sm_90" in name for name in files)
    assert not any(name.startswith(("_device/matmul", "moe/gfx950/down")) for name in files)
    assert {"targets/gfx950.hpp", "quant/gfx950/block.hpp"} <= files.keys()


def test_a_review_folds_the_copies_and_shows_what_is_specialised(project):
    files = project.generate()
    subprocess.run(["git", "init", "--quiet"], cwd=project.root, check=True)
    command = ["git", "check-attr", "linguist-generated", *files]
    lines = subprocess.check_output(command, cwd=project.out, text=True).splitlines()
    folded = {line.partition(":")[0] for line in lines if line.endswith(": set")}
    assert {"mla/decode.hpp", "targets/common.hpp", "_runtime/launch.py"} <= folded
    assert not any(name.endswith((".hip", "kernels.py", "interface.py")) for name in folded)


def test_a_users_own_gitattributes_is_left_alone(project):
    project.out.mkdir()
    (project.out / ".gitattributes").write_text("mine\n")
    assert project.generate()[".gitattributes"] == b"mine\n"
    assert project.run("--check").status == 0
