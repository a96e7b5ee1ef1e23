"""The text of the spec files, and the rule that an edited one is never replaced."""

import hashlib
import json
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..schema import Invalid
from ..specs.files import read_text, write_whole
from .coverage import Coverage
from .engine import Call, Engine
from .model import Model

_COLUMNS = 100
SEAL = "# Written by `specs`, which never replaces it once edited. Checksum: "
_MARKS = {"channels": "d", "heads": "h", "experts": "e"}
_MARKS |= {"ep": "ep", "kv_dtype": "{}", "draft_tokens": "draft{}", "shared_experts": "{}"}
_MARKS |= {"quantized_only": ""}
_REMARKS = {
    "gemm": "Activations have 16 bits in the plugin's call, and are quantised in the engine's own.",
    "quant": "Only for the engine's own calls through aiter_compat.",
}


def spec_files(engine: Engine, coverage: Coverage) -> Iterator[tuple[Path, str, list[Call]]]:
    """Each family's file and its calls. Neither name nor text depends on where the config lies."""
    heading = [f"{engine.model}.", f"For {engine.title}: {engine.model.options}"]
    for family in dict.fromkeys(call.family for call in coverage.covered):
        calls = {call: names for call, names in coverage.covered.items() if call.family == family}
        lines = [f"# {line}" for line in (*heading, _REMARKS.get(family)) if line]
        lines.append(f'family = "{family}"')
        for call, names in calls.items():
            lines += ["", *_table(call, [] if family == "quant" else list(names))]
        yield Path(family, _file_name(engine.model)), _sealed("\n".join(lines) + "\n"), list(calls)


def _file_name(model: Model) -> str:
    """Models of one architecture, and ways to serve one model, can share a folder."""
    options = model.options
    words = [model.name, *(f"{_MARKS[key]}{size}" for key, size in model.sizes.items())]
    words += ["fp8"] * (model.method == "fp8") + [options.engine, f"tp{options.tp}"]
    words += [_MARKS[key].format(value) for key, value in options.changed().items()]
    return "_".join(filter(None, words)) + ".toml"


def write(path: Path, text: str) -> str:
    """Returns "wrote", "updated", "unchanged", or "kept" if the file is somebody's own."""
    exists = os.path.lexists(path)
    if exists:
        try:
            old = read_text(path)
        except Invalid:
            return "kept"
        if old == text:
            return "unchanged"
        if path.is_symlink() or old != _sealed(re.sub(rf"\A{SEAL}.*\n", "", old)):
            return "kept"
    write_whole(path, text)
    return "updated" if exists else "wrote"


def _sealed(text: str) -> str:
    return f"{SEAL}{hashlib.sha256(text.encode()).hexdigest()[:8]}\n{text}"


def _table(call: Call, names: Sequence[str]) -> Iterator[str]:
    comment = "; ".join(filter(None, [", ".join(names), call.note]))
    if len(heading := f"[[kernel]]  # {comment}") > _COLUMNS:
        yield from textwrap.wrap(comment, _COLUMNS, initial_indent="# ", subsequent_indent="# ")
        heading = "[[kernel]]"
    yield heading
    yield from (f"{key} = {json.dumps(value)}" for key, value in call.keys)
