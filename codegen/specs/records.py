"""Tuning records: the winners that `tune` keeps in `<spec>.tuned.json`, beside each spec file."""

import glob
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..errors import as_toml
from ..schema import Invalid
from .files import write_whole

VERSION = 1
MODELLED = "modelled"


@dataclass(frozen=True)
class Record:
    hints: Mapping[str, Any]
    origin: str  # MODELLED, or "measured on <GPU>".
    microseconds: float  # The geometric mean over the workloads that it was tuned for.

    @property
    def is_measured(self) -> bool:
        return self.origin != MODELLED


Records = dict[tuple[str, str], Record]  # By kernel name and target.


def records_path(spec: Path) -> Path:
    return spec.with_suffix(".tuned.json")


def read_records(spec: Path) -> Records:
    """Raises Invalid with the remedy."""
    path = records_path(spec)
    if not os.path.lexists(path):
        return {}
    if not path.is_file():  # Reading a FIFO would never end.
        raise Invalid("this is not a regular file; mend the link or remove it")
    try:
        return _parse(json.loads(path.read_bytes()))
    except OSError as error:
        raise Invalid(f"cannot read the file: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise Invalid(f"not a tuning record ({cause}); restore it, or delete it and tune") from None


def _parse(document: object) -> Records:
    version = _field(document, "version", int | float, f"the number {VERSION}")
    if version > VERSION:
        raise Invalid(
            f"this has format version {version}, but this wavesmith reads version {VERSION}; "
            "upgrade wavesmith"
        )
    if version != VERSION:
        raise ValueError(f"there is no version {version}")
    records, kernels = {}, _field(document, "kernels", dict, "an object")
    for name in kernels:
        for target in _field(kernels, name, dict, "an object"):
            row = _field(kernels[name], target, dict, "an object")
            records[name, target] = Record(
                _field(row, "hints", dict, "an object"),
                _field(row, "origin", str, "a string"),
                _field(row, "microseconds", int | float, "a number"),
            )
    return records


def _field(table: object, key: str, kind: Any, noun: str) -> Any:
    if not isinstance(table, dict) or key not in table:
        raise ValueError(f"it lacks the key {as_toml(key)}")
    if not isinstance(table[key], kind):
        raise ValueError(f"{as_toml(key)} is {as_toml(table[key])}, but must be {noun}")
    return table[key]


def write_records(spec: Path, records: Records) -> None:
    """Replaces the file in one step, so that an interruption loses nothing."""
    path = records_path(spec)
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.[0-9]*.tmp"):  # Of a killed run.
        leftover.unlink(missing_ok=True)
    if not records:
        path.unlink(missing_ok=True)
        return
    kernels: dict[str, dict[str, object]] = {}
    for (name, target), record in records.items():
        kernels.setdefault(name, {})[target] = asdict(record)
    text = json.dumps({"version": VERSION, "kernels": kernels}, indent=2, sort_keys=True)
    write_whole(path, f"{text}\n")
