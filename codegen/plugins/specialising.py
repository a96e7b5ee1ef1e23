"""A package that gains kernels as calls need them. Many processes may share its folders."""

import hashlib
import importlib
import threading
import tomllib
from pathlib import Path

from ..errors import SpecError
from ..family import discover_families
from ..harness.package import import_file, import_package
from ..output.render import render
from ..runtime.cache import cache_root
from ..specs.files import write_whole
from ..specs.loader import Catalog, load_specs
from ..specs.parser import Parser


class Specialiser:
    """`package` starts with the kernels of the specs in `folder`, which need not exist yet."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._families = folder, discover_families()
        catalog = Catalog(folder, self._families, (), ())
        if any(folder.rglob("[!.]*.toml")):
            catalog = load_specs(folder, self._families)
        self.package = import_package(_generate(catalog))
        self._lock = threading.Lock()

    def add(self, spec: str, origin: str) -> Path:
        """Saves the text of a spec, and adds its kernel to `package`. Returns the spec's file."""
        parser = Parser("the spec", self._families)
        entries = list(parser.entries(tomllib.loads(spec)))
        if parser.problems:
            raise SpecError(parser.problems)
        family = entries[0].family.name
        file = f"{family}/{entries[0].spec.name}.toml"
        with self._lock:
            if not (self.folder / file).exists():  # It may have been edited.
                write_whole(self.folder / file, f"# For {origin}.\n{spec}\n")
            known = load_specs(self.folder, self._families).kernels
            kernels = tuple(kernel for kernel in known if file in kernel.workloads)
            families = {
                name: self._families[name] for name in (family, *(k.family.name for k in kernels))
            }
            self._adopt(_generate(Catalog(self.folder, families, kernels, ())), family)
        return self.folder / file

    def _adopt(self, other: Path, family: str) -> None:
        """Takes over another package's table. Importing all of it would cost a second runtime,
        with workspaces of its own on the GPU."""
        parent = f"{self.package.__name__}.{family}"
        table = import_file(other / family / "kernels.py", parent)
        ours = importlib.import_module(".kernels", parent).KERNELS.by_target
        for target, kernels in table.KERNELS.by_target.items():
            ours.setdefault(target, []).extend(kernels)


def _generate(catalog: Catalog) -> Path:
    """The catalog's package, in a folder of the cache that is named after its contents."""
    files = render(catalog)
    digest = hashlib.sha256(repr(files).encode()).hexdigest()[:24]
    out = cache_root() / "packages" / digest
    for name, text in files.items():
        if not (out / name).is_file() or (out / name).read_bytes() != text.encode():
            write_whole(out / name, text)  # Ranks that race write the same text.
    return out
