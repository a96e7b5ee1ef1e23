"""The `specs` command: writes the specs that an engine needs for a model, and says what is left."""

import contextlib
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..deployment.coverage import Coverage, cover, families, specs_of
from ..deployment.engine import Call, Engine
from ..deployment.files import spec_files, write
from ..deployment.model import Options, read_model
from ..deployment.sglang import Sglang
from ..deployment.vllm import Vllm
from ..errors import UserError
from ..family import Spec
from ..schema import Invalid
from ..specs.files import read_toml
from ..specs.parser import Parser
from ..targets import DEFAULT_TARGET

_ENGINES: dict[str, type[Engine]] = {"vllm": Vllm, "sglang": Sglang}
_NO_BREAK = "\N{NO-BREAK SPACE}"
_ALWAYS_LEFT = "embeddings, activations of MLPs, prefill attention, sampling and any vision tower"


def specs(folder: Path, config: Path, **options: Any) -> bool:
    """Fails only if an edited file, which it keeps, lacks a kernel that the engine needs."""
    model = read_model(config, Options(**options))
    engine = _ENGINES[model.options.engine](model)
    coverage = cover(engine)
    files = [(folder / path, text, calls) for path, text, calls in spec_files(engine, coverage)]
    for place in (folder, *(path.parent for path, _, _ in files)):
        if place.exists() and not place.is_dir():
            raise UserError(f"{place} is not a folder; move it, or choose another with --specs")
    folder.mkdir(parents=True, exist_ok=True)
    states = [write(path, text) for path, text, _ in files]

    _report(engine, coverage)
    is_whole = True
    for state, (path, _, calls) in zip(states, files, strict=True):
        print(f"{state} {path}" + ", which someone edited" * (state == "kept"))
        if state == "kept" and (lacking := _lacking(path, calls)):
            names = "".join(f"\n  {name}" for name in sorted(spec.name for spec in lacking))
            print(f"warning: {path} lacks these; rename it and run again:{names}", file=sys.stderr)
            is_whole = False
    if not files:
        print("No spec was written, since nothing in this model is ours.")
    return is_whole


def _report(engine: Engine, coverage: Coverage) -> None:
    print(f"{engine.model}\nFor {engine.title}: {engine.model.options}\n")
    rows = [
        (_counted(names), call)
        for call, names in coverage.covered.items()
        if call.family != "quant"
    ]
    if rows:
        print("Covered:")
    for names, call in rows:
        keys = " ".join(f"{key}={_spelled(value)}" for key, value in call.keys)
        _entry(
            names + f"; {call.note}" * bool(call.note), f"{call.family}: {keys or 'its defaults'}"
        )
    print("\n" * bool(rows) + f"Stays with {engine.title}:")
    for left, counts in coverage.left.items():
        _entry(_counted(counts), left.reason)
    _entry(_ALWAYS_LEFT, "we have no kernels for these")
    print()


def _entry(subject: str, text: str) -> None:
    for line, indent in ((subject, "  "), (text, "      ")):
        lines = textwrap.fill(line, 100, initial_indent=indent, subsequent_indent=indent)
        print(lines.replace(_NO_BREAK, " "))


def _counted(names: Counter[str]) -> str:
    return ", ".join(f"{name}{_NO_BREAK}(x{count})" for name, count in names.items())


def _spelled(value: object) -> str:
    return ",".join(map(_spelled, value)) if isinstance(value, tuple) else str(value).lower()


def _lacking(path: Path, calls: Sequence[Call]) -> set[Spec]:
    wanted = {spec for call in calls for spec in specs_of(call)}
    with contextlib.suppress(Invalid):
        entries = Parser(str(path), families()).entries(read_toml(path))
        wanted -= {entry.spec for entry in entries if entry.target == DEFAULT_TARGET.name}
    return wanted
