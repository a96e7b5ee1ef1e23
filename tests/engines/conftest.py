import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.engines import aiter_kernels, checkpoints, environment

HERE = Path(__file__).parent
ENGINES = ("vllm", "sglang")
MERGED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.fixture(scope="session")
def runs(folder):
    """Starts both engines, each in a process of its own."""
    folders = environment.prepare(folder / "plugin")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(folders["requirements"])])
        from safetensors.torch import save_file
    for name, (config, weights) in checkpoints.MODELS.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        save_file(weights(), folder / name / "model.safetensors")
    standin = aiter_kernels.write_standin(folder / "standin")

    def run(engine):
        path = [standin, folder / "plugin"]
        path += [folders[name] for name in (engine, "aiter", "requirements")]
        theirs = ("VLLM_", "SGLANG_", "WAVESMITH_PACKAGE", "WAVESMITH_ALL_SIZES", "WAVESMITH_SKIP")
        variables = {k: v for k, v in os.environ.items() if not k.startswith(theirs)}
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "OMP_NUM_THREADS": "1"}
        variables |= {"VLLM_CACHE_ROOT": str(folder), "SGLANG_CACHE_DIR": str(folder)}
        variables |= {"WAVESMITH_PLUGIN": "1", "WAVESMITH_SPECS": str(folder / f"{engine}_specs")}
        command = [sys.executable, HERE / f"run_{engine}.py", folder, folder / f"{engine}.pt"]
        return subprocess.run(command, env=variables, cwd=folder, **MERGED)

    with ThreadPoolExecutor() as pool:
        return dict(zip(ENGINES, pool.map(run, ENGINES), strict=True))


@pytest.fixture(scope="session", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def result(engine, runs, folder):
    assert runs[engine].returncode == 0, runs[engine].stdout[-8000:]
    return torch.load(folder / f"{engine}.pt") | {"log": runs[engine].stdout}
