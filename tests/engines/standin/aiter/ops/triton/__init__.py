"""As in aiter, a module that has moved is found at its old place, and then runs a second time."""

import importlib.util
import sys
from pathlib import Path

_MOVED = {path.stem: path for path in Path(__file__).parent.glob("*/**/*.py")}


class _OldPlaces:
    def find_spec(self, name, *_):
        parent, _, stem = name.rpartition(".")
        if parent == __name__ and stem in _MOVED:
            parts = _MOVED[stem].relative_to(Path(__file__).parent).with_suffix("").parts
            sys.modules[name] = importlib.import_module(new := ".".join([parent, *parts]))
            return importlib.util.find_spec(new)


sys.meta_path.insert(0, _OldPlaces())
