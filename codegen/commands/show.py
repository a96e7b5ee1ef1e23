"""The `show` command: one kernel as one text in reading order, or as machine code."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError, nearest
from ..output.amalgamation import amalgamate
from ..output.origins import Origins
from ..review.sources import Source, find_sources, write_package
from ..specs.loader import Catalog
from ..targets import TARGETS


def show(catalog: Catalog, out: Path, kernel: str, target: str, asm: bool) -> bool:
    origins = Origins(catalog)
    with tempfile.TemporaryDirectory(prefix="wavesmith-") as folder:
        write_package(catalog, Path(folder))
        source = _find(find_sources(Path(folder), TARGETS), kernel, target)
        if asm:
            from ..review.listing import listing  # The text alone needs only what generating does.

            symbol = kernel if _declares(source, kernel) else None
            print(*listing(source, symbol, origins.locate), sep="\n")
        else:
            print(amalgamate([source.path], origins.template_path))
    return True


def _find(sources: Sequence[Source], name: str, target: str) -> Source:
    """By its name, that of an entry point, or a part of its own or of its spec file's."""
    found = (
        [source for source in sources if name == source.name]
        or [source for source in sources if _declares(source, name)]
        or [source for source in sources if source.matches(name)]
    )
    if not found:
        names = {source.name for source in sources if source.target == target}
        names = names or {source.name for source in sources}
        raise UserError(f"no kernel is called {name!r}; the nearest are {nearest(name, names)}")
    here = [source for source in found if source.target == target]
    if not here:
        remedy = f'use --target {found[0].target}, or add "{target}" to its spec\'s `targets`'
        raise UserError(f"{found[0].name} is not generated for {target}; {remedy}")
    if len(here) > 1:
        heading = f"{len(here)} kernels match {name!r}; name one of them:"
        raise UserError("\n  ".join([heading, *(source.name for source in here)]))
    return here[0]


def _declares(source: Source, symbol: str) -> bool:
    """Whether it has an entry point of that name, other than one named after the kernel itself."""
    return symbol.startswith(f"{source.name}_") and f"{symbol}(" in amalgamate([source.path])
