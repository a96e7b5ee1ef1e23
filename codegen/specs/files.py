"""Finds spec files, reads them as TOML however an editor saved them, and writes them."""

import codecs
import os
import re
import secrets
import tomllib
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..schema import Invalid

MAX_FILE_BYTES = 1 << 20

# tomllib takes time and memory that grow with the square of a dotted key's depth.
_MOST_KEY_PARTS = 32
_KEY_PART = r"""(?:[\w-]++|"(?:\\.|[^"\\\n])*+"?+|'[^'\n]*+'?+)"""
_LONG_STRING = r'(?s:"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)' + r"|'''.*?(?:'{3,5}|\Z))"
_DEEP_KEY = rf"{_KEY_PART}(?:[ \t]*+\.[ \t]*+{_KEY_PART}){{{_MOST_KEY_PARTS}}}"
_TOKEN = re.compile(rf"#.*|{_LONG_STRING}|(?P<deep_key>{_DEEP_KEY})|{_KEY_PART}")


def find_spec_files(folder: Path) -> list[Path]:
    """Every TOML file below `folder`, hidden ones aside, in an order that no platform changes."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder; point --specs at a folder of TOML specs")
    found: list[Path] = []
    visited: set[Path] = set()
    for parent, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith(".") and Path(parent, name).resolve() not in visited
        ]
        if "kernel.hip.j2" in names and "family.toml" in names:  # Specs may lie beside a family.
            names.remove("family.toml")
        found += [
            Path(parent, name)
            for name in names
            if name.lower().endswith(".toml") and not name.startswith(".")
        ]
    if not found:
        raise UserError(f"{folder} holds no .toml file; point --specs at a folder of TOML specs")
    return sorted(found, key=Path.as_posix)


def _unreadable(error: OSError) -> None:
    raise UserError(f"cannot list {error.filename}: {error.strerror}")


def read_text(path: Path, utf16: bool = True) -> str:
    """The text in `path`, with plain line ends. Raises Invalid with the remedy."""
    if not path.is_file():
        raise Invalid("this is not a readable file; mend the link or remove it")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot read the file: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise Invalid(f"the file is larger than {MAX_FILE_BYTES} bytes; split it")
    wide = utf16 and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Invalid(f"line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    """The document in `path`. Raises Invalid with the remedy."""
    text = read_text(path)
    if deep := next((token for token in _TOKEN.finditer(text) if token["deep_key"]), None):
        number = text.count("\n", 0, deep.start()) + 1
        raise Invalid(f"the key in line {number} has over {_MOST_KEY_PARTS} parts; flatten it")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise Invalid("values are nested too deeply; flatten them") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].strip(" \t") if place else "its end"
        raise Invalid(f"not valid TOML: {error}; mend the syntax of: {line:.80}") from None


def write_whole(path: Path, text: str, makes_folders: bool = True) -> None:
    """Others see all of the file or none, even if several write it at once."""
    if makes_folders:
        path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.{secrets.randbits(64)}.tmp")
    try:
        aside.write_bytes(text.encode())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)
