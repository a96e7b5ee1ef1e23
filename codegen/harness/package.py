"""Imports a generated package from its folder, whatever it is called."""

import importlib.util
import itertools
import sys
from pathlib import Path
from types import ModuleType

_serial = itertools.count()


def import_package(folder: Path) -> ModuleType:
    """A fresh import of the package in `folder`, under a name of its own."""
    return import_file(folder.resolve() / "__init__.py")


def import_file(file: Path, parent: str = "") -> ModuleType:
    """A fresh module of the package `parent`. Without one it is a package, of its folder."""
    name = f"{parent}{'.' * bool(parent)}_wavesmith_package_{next(_serial)}"
    folders = None if parent else [str(file.parent)]
    spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=folders)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
