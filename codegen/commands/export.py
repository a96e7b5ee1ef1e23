"""The `export` command: writes a submission for one of GPU MODE's leaderboards."""

import math
import sys
from pathlib import Path

from ..errors import UserError
from ..export import running
from ..export.compiling import compile_kernels, compile_launcher
from ..export.submission import Submission, make_submission
from ..export.tasks import TASKS, Task
from ..harness.machine import SIMULATOR, Machine, find_machine
from ..simulator import Fault, ToolchainError
from ..simulator.toolchain import find_toolchain
from ..specs.files import write_whole
from ..specs.loader import Catalog


def export(catalog: Catalog, out: Path, leaderboard: str, output: Path, run: bool = False) -> bool:
    """Nothing is written unless every step passes."""
    if leaderboard not in TASKS:
        raise UserError(f"no leaderboard is named {leaderboard!r}; try {', '.join(TASKS)}")
    task = TASKS[leaderboard]
    submission = make_submission(catalog, out, task)
    _compile(submission)
    if run and not _check(submission, task, find_machine(catalog)):
        print(f"The check failed, so {output} was not written.")
        return False
    _write(output, submission.text)
    note = "" if submission.has_comments else ", without the kernels' comments, which do not fit"
    print(f"wrote {output} ({len(submission.text) / 1000:.0f} KB{note})")
    return True


def _compile(submission: Submission) -> None:
    try:
        version = find_toolchain().version
    except ToolchainError as error:
        print(f"warning: the submission was not compiled: {error}", file=sys.stderr)
        return
    compile_kernels(submission)
    but = "" if compile_launcher(submission) else ", but for the launcher: HIP's headers are absent"
    print(f"Compiled for gfx950 with {version}{but}.")


def _check(submission: Submission, task: Task, machine: Machine) -> bool:
    if machine.gpu and machine.target == SIMULATOR.target:
        module, place = running.load_for_gpu(submission.text), f"Run on {machine.gpu}"
    else:
        module = running.load_for_simulator(submission.text, compile_kernels(submission))
        machine, place = SIMULATOR, "Simulated"
    sizes = min(module.SHAPES, key=math.prod)
    print(f"{place} at {module.SHAPES[sizes].__name__}, against float64:")
    try:
        measurements = running.measure(module, task.problem(*sizes), machine.device)
    except Fault as fault:
        print(fault)
        return False
    for each in measurements:
        verdict = "ok" if each.passed else "FAILED"
        print(f"  {each.metric:22} {each.error:8.2g}  limit {each.limit:<6.2g} {verdict}")
    return all(each.passed for each in measurements)


def _write(path: Path, text: str) -> None:
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            path.write_bytes(text.encode())
        else:
            write_whole(path.resolve(), text, makes_folders=False)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
