"""The one Jinja environment, and the filters by which templates print lists and records."""

import inspect
import json
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

import jinja2

from ..interface import interface

_COLUMNS = 100


def make_environment(templates: Path, users_folders: Mapping[str, Path]) -> jinja2.Environment:
    """It finds the templates of a user's family as `<family>/<file>`."""
    loaders = {
        name: jinja2.FileSystemLoader(folder, encoding="utf-8-sig")
        for name, folder in users_folders.items()
    }
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(
            [jinja2.PrefixLoader(loaders), jinja2.FileSystemLoader(templates)]
        ),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["parameters"] = lambda folder, entry: _parameter_list(
        interface(folder).entries[entry]
    )
    environment.filters |= {
        "camel": lambda name: name.title().replace("_", ""),
        "parameter_list": _parameter_list,
        "definition": inspect.getsource,
        "string_literal": _string_literal,
        "call": _call,
    }
    return environment


def _parameter_list(types: Mapping[str, str]) -> str:
    """As C++, from the start of a line."""
    return _fill([f"{kind} {name}" for name, kind in types.items()] or [""], 4, 4)


def _fill(items: Iterable[str], first_indent: int, indent: int, closing: str = ") {") -> str:
    """`items` between commas, in as few lines as leave room for `closing`."""
    first, *rest = items
    lines = [" " * first_indent + first]
    for number, item in enumerate(rest, start=1):
        if len(f"{lines[-1]}, {item}{closing if number == len(rest) else ','}") <= _COLUMNS:
            lines[-1] += f", {item}"
        else:
            lines[-1] += ","
            lines.append(" " * indent + item)
    return "\n".join(lines)


def _string_literal(text: str) -> str:
    """`text` as Python, in adjacent pieces that black can put on lines of their own."""
    return " ".join(map(json.dumps, textwrap.wrap(text, 80, drop_whitespace=False)))


def _call(arguments: Iterable[object], function: str) -> str:
    first, *rest = (piece for argument in arguments for piece in _pieces(argument))
    return _fill([f"{function}({first}", *rest], 0, 4, closing=")") + ")"


def _pieces(value: object, keyword: str = "") -> list[str]:
    """A value as Python, in pieces that a line holds. Records omit fields at their defaults."""
    if isinstance(value, dict):
        name, fields = "dict", value
    elif hasattr(value, "_asdict"):
        name, defaults = type(value).__name__, getattr(value, "_field_defaults", {})
        fields = {k: v for k, v in value._asdict().items() if k not in defaults or defaults[k] != v}
    else:
        return [keyword + repr(value).replace("'", '"')]
    pieces = [piece for key, item in fields.items() for piece in _pieces(item, f"{key}=")] or [""]
    pieces[0] = f"{keyword}{name}({pieces[0]}"
    pieces[-1] += ")"
    whole = ", ".join(pieces)
    return [whole] if len(whole) <= _COLUMNS - 6 else pieces
