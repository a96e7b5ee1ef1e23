"""The environment variables that steer a plugin."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..runtime.cache import cache_root

VARIABLES = tuple(f"WAVESMITH_{x}" for x in ("PLUGIN", "SPECS", "PACKAGE", "ALL_SIZES", "SKIP"))
_ON, _OFF = ("1", "on", "true"), ("", "0", "off", "false")


@dataclass(frozen=True)
class Settings:
    specs: Path  # Read at the start, and added to as calls need.
    package: Path | None = None  # A committed package, which then is all that there is.
    strict: bool = False
    all_sizes: bool = False
    skipped: frozenset[str] = frozenset()  # Operations, as the log names them.


def read_settings() -> Settings:
    package, specs = _folder("WAVESMITH_PACKAGE"), _folder("WAVESMITH_SPECS")
    if package and not (package / "aiter_compat.py").is_file():
        raise UserError(
            f"WAVESMITH_PACKAGE is {package}, which holds no generated package; "
            "name the folder that `wavesmith --out` wrote"
        )
    return Settings(
        specs or cache_root() / "specs",
        package,
        strict=_word("WAVESMITH_PLUGIN", "strict") == "strict",
        all_sizes=_word("WAVESMITH_ALL_SIZES") in _ON,
        skipped=frozenset(os.environ.get("WAVESMITH_SKIP", "").replace(",", " ").split()),
    )


def _folder(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(value).expanduser().absolute() if value else None


def _word(name: str, *others: str) -> str:
    word = os.environ.get(name, "").strip().lower()
    if word not in (*_ON, *_OFF, *others):
        expected = " or ".join(("0", "1", *others))
        raise UserError(f"{name} is {os.environ[name]!r}; expected {expected}")
    return word
