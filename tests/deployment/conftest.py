import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from codegen.cli import main
from codegen.deployment.coverage import families
from codegen.specs.files import read_toml
from codegen.specs.parser import Parser


@dataclass
class Run:
    status: int
    out: str
    err: str
    folder: Path

    def files(self):
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}

    def values(self, family, *keys):
        """Of each kernel that the written specs ask for."""
        assert self.status == 0, self.err
        parser, paths = Parser("", families()), self.folder.glob(f"{family}/*.toml")
        specs = [entry.spec for path in paths for entry in parser.entries(read_toml(path))]
        assert not parser.problems
        return {tuple(getattr(spec, key) for key in keys) for spec in specs}

    def linears(self, b_dtype="mxfp4"):
        found = self.values("gemm", "n", "k", "b_dtype")
        return {(n, k) for n, k, dtype in found if dtype == b_dtype}

    def families(self):
        return {path.partition("/")[0] for path in self.files()}

    def experts(self, *keys):
        (only,) = self.values("moe", "experts", "top_k", "hidden", "intermediate", *keys)
        return only

    @property
    def left(self):
        """What stays with the engine, on one line."""
        return " ".join(self.out.partition("Stays with")[2].split())


@pytest.fixture
def specs(tmp_path, capsys):
    """Runs the command on a path, a dict or bytes, into a new folder unless `into` names one."""
    numbers = itertools.count()

    def run(config, engine="vllm", tp=8, *options, into=None):
        if not isinstance(config, Path):
            path = tmp_path / "config.json"
            path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
            config = path
        folder = into or tmp_path / str(next(numbers)) / "specs"
        arguments = ["specs", config, "--engine", engine, "--tp", tp, *options, "--specs", folder]
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as refusal:
            status = refusal.code
        return Run(status, *capsys.readouterr(), folder)

    return run
