"""Sets up .venv and the system packages that the Makefile's targets need.

Usage: bootstrap.py [EXTRA ...], naming optional dependency groups of pyproject.toml. Whatever is
already there is left alone, so it is quick and needs no network the second time.
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

try:
    import tomllib
except ImportError:
    sys.exit("wavesmith needs Python 3.11 or later. Name one with: make PYTHON=python3.11 ...")

ROOT = Path(__file__).resolve().parent.parent
PYTHON = ROOT / ".venv" / "bin" / "python"
FIND_CLANG = ROOT / "codegen" / "simulator" / "toolchain.py"
TORCH = "torch==2.13.0"
CLANG_PACKAGES = ("clang-22", "lld-22", "llvm-22")
HIP_PREFIXES = (os.environ.get("ROCM_PATH", "/opt/rocm"), "/usr")


def main(extras: Sequence[str]) -> None:
    if not succeeds(PYTHON, "-m", "pip", "--version"):
        create_venv()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = [project["optional-dependencies"][extra] for extra in extras]
    if not succeeds(PYTHON, "-c", "import importlib.util as u; assert u.find_spec('torch')"):
        say(f"Installing {TORCH}, enough for the simulator. A GPU needs torch's ROCm build.")
        pip_install([TORCH])
    pip_install([*project["dependencies"], *(name for group in groups for name in group)])

    if not has_clang() and not apt_install(CLANG_PACKAGES, "clang that knows gfx950"):
        sys.exit(1)
    if "dev" in extras and not has_hip_build_tools():
        apt_install(("g++", "libamdhip64-dev"), "HIP headers or g++, which some tests need")
    if "dev" in extras and not has_offload_bundler():
        apt_install(("clang-tools-22",), "clang-offload-bundler, which some tests need")


def create_venv() -> None:
    say("Creating .venv")
    run(sys.executable, "-m", "venv", ROOT / ".venv")
    torch = importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None:
        # --system-site-packages would miss a torch in another venv, as ROCm's images have it.
        packages = Path(torch.origin).parent.parent
        say(f"Using the torch in {packages}")
        version = f"python{sys.version_info.major}.{sys.version_info.minor}"
        link = ROOT / ".venv" / "lib" / version / "site-packages" / "outer_torch.pth"
        link.write_text(f"{packages}\n", encoding="utf-8")


def pip_install(requirements: Sequence[str]) -> None:
    run(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *requirements)


def has_clang() -> bool:
    """Whether the simulator finds a compiler. One that the user chose has to work."""
    if os.environ.get("WAVESMITH_CLANG"):
        run(PYTHON, FIND_CLANG)
        return True
    return succeeds(PYTHON, FIND_CLANG)


def has_offload_bundler() -> bool:
    clang = subprocess.check_output([PYTHON, FIND_CLANG], text=True).strip()
    return Path(clang).resolve().with_name("clang-offload-bundler").exists()


def has_hip_build_tools() -> bool:
    headers = (Path(prefix, "include/hip/hip_runtime_api.h") for prefix in HIP_PREFIXES)
    return any(header.exists() for header in headers) and shutil.which("c++") is not None


def apt_install(packages: Sequence[str], missing: str) -> bool:
    """Installs Debian packages if that takes no password, and else prints the command."""
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    update = [*sudo, "apt-get", "update", "-qq"]
    install = [*sudo, "apt-get", "install", "-qq", "--yes", "--no-install-recommends", *packages]
    if shutil.which("apt-get") and (not sudo or succeeds("sudo", "--non-interactive", "true")):
        say(f"Found no {missing}. Installing the system packages {' '.join(packages)}")
        environment = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(update, env=environment, check=False)  # one stale source must not stop us
        if subprocess.run(install, env=environment, stdout=subprocess.DEVNULL).returncode == 0:
            return True
    say(f"Found no {missing}. On Debian, run:\n\n    {shlex.join(update)}")
    say(f"    {shlex.join(install)}\n")
    return False


def succeeds(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def run(*command: str | Path) -> None:
    if subprocess.run(command).returncode != 0:
        sys.exit(f"Set-up failed at: {shlex.join(map(str, command))}")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
