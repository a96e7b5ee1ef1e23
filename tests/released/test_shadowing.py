"""A user's family may have a name that a built-in one has taken since."""

import shutil
from pathlib import Path

import pytest
import torch

from codegen import TEMPLATES
from codegen.cli import main
from codegen.custom.loader import built_in_manifest_families, load_families
from codegen.family import discover_families
from codegen.harness.package import import_package
from codegen.specs.loader import load_specs

HERE = Path(__file__).parent


def shadow(root, name):
    """The released example under `name`, with its spec among the shipped ones of that family."""
    shutil.copytree(HERE / "templates/rope", root / "templates" / name)
    specs = shutil.copytree(TEMPLATES.parent / "specs" / name, root / "specs" / name)
    own = (HERE / "specs/rope.toml").read_text().replace('"rope"', f'"{name}"')
    (specs / "own.toml").write_text(own)


def test_only_the_users_specs_reach_a_family_that_shadows(tmp_path):
    names = built_in_manifest_families()
    for name in names:
        shadow(tmp_path, name)
    families = load_families(tmp_path / "templates", discover_families())
    kernels = load_specs(tmp_path / "specs", families).kernels
    files = {file for kernel in kernels for file in kernel.workloads}
    assert files == {f"{name}/own.toml" for name in names}


def test_aiters_functions_refuse_a_shadowed_family(tmp_path):
    shadow(tmp_path, "rms_norm")
    assert main([f"--{name}={tmp_path / name}" for name in ("specs", "templates", "out")]) == 0
    aiter = import_package(tmp_path / "out").aiter_compat
    arguments = torch.ones(2, 64).bfloat16(), torch.ones(64).bfloat16(), 1e-6
    with pytest.raises(aiter.UnsupportedError, match="built-in rms_norm, which a family in"):
        aiter.rmsnorm2d_fwd(*arguments)
    assert not aiter.supports(aiter.rmsnorm2d_fwd, *arguments)
