"""The `build` command: compiles ahead of time, with no GPU, so that no call has to."""

import importlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..errors import UserError
from ..package import import_package
from ..runtime.cache import BuildError, cache_root
from ..runtime.flags import NVCC_FLAGS
from ..runtime.toolkits import TOOLKITS
from ..selection import select
from ..simulator import compile_kernel
from ..specs.loader import Catalog


def build(catalog: Catalog, out: Path, name_filter: str, target: str) -> bool:
    sources = _sources(catalog, out, name_filter, target)
    platform = TOOLKITS[target].platform
    loadable = getattr(torch.version, platform) is not None
    # The package's own runtime, since the cache knows the launcher by its exact text.
    runtime = importlib.import_module("._runtime.build", import_package(out).__name__)

    def compile_one(source: Path) -> Path:
        if loadable:
            runtime.prebuild([source], target)
        else:
            (_run_nvcc if platform == "cuda" else compile_kernel)(source)
        return source

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            for number, source in enumerate(pool.map(compile_one, sources), start=1):
                print(f"{number}/{len(sources)} {source}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    if loadable:
        print(f"Compiled for {target} into {cache_root()}")
    else:
        print(
            f"Everything compiles for {target}, but nothing was cached for a GPU: that takes the "
            f"torch build that will load it, and torch {torch.__version__} lacks {platform}."
        )
    return True


def _sources(catalog: Catalog, out: Path, name_filter: str, target: str) -> list[Path]:
    chosen = [kernel for kernel, _ in select(catalog, name_filter, target)]
    left_out = {kernel.name for kernel in catalog.kernels} - {kernel.name for kernel in chosen}
    # Sources that no spec names, such as the MoE sort, serve every kernel of their family.
    folders = {kernel.family.name for kernel in chosen} | (set() if name_filter else {"_probes"})
    return [
        source
        for folder in sorted(folders)
        for source in sorted((out / folder / target).glob("*.hip"))
        if source.stem not in left_out
    ]


def _run_nvcc(source: Path) -> None:
    nvcc = shutil.which("nvcc") or shutil.which(Path(os.getenv("CUDA_HOME", ""), "bin", "nvcc"))
    if nvcc is None:
        raise UserError("sm_90 needs nvcc; put it on PATH, or point CUDA_HOME at its toolkit")
    command = [
        nvcc,
        *NVCC_FLAGS,
        "-x",
        "cu",
        "-gencode=arch=compute_90a,code=sm_90a",
        "-cubin",
        "-o",
        os.devnull,
        str(source),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise BuildError(f"cannot compile {source}:\n{result.stdout}{result.stderr}")
