"""The one owner of the output folder. It touches only files that bear their own banner."""

import contextlib
import difflib
import fcntl
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import UserError
from ..specs.loader import Catalog
from .banner import is_stamped
from .render import render

_BANNER_BYTES = 512
_ATTRIBUTES = PurePosixPath(".gitattributes")
_TEMPORARY = re.compile(r"\.(.+)\.\d+\.tmp")  # Of the file that it will replace.


@dataclass(frozen=True)
class Change:
    path: PurePosixPath
    old: str | None  # None: the file is missing.
    new: str | None  # None: the file is an orphan.

    @property
    def state(self) -> str:
        return "missing" if self.old is None else "orphaned" if self.new is None else "stale"

    def diff(self) -> str:
        old, new = ((text or "").splitlines(keepends=True) for text in (self.old, self.new))
        return "".join(difflib.unified_diff(old, new, f"a/{self.path}", f"b/{self.path}"))


def write_package(catalog: Catalog, out: Path) -> None:
    apply_changes(out, pending_changes(out, render(catalog)))


def pending_changes(out: Path, files: Mapping[PurePosixPath, str]) -> list[Change]:
    """What would make `out` hold `files`. Raises if somebody else's file is in the way."""
    owned = dict(_owned_files(out))
    if _ATTRIBUTES not in owned and os.path.lexists(out / _ATTRIBUTES):  # The user's own stays.
        files = {path: text for path, text in files.items() if path != _ATTRIBUTES}
    obstacles = {obstacle for path in files.keys() - owned for obstacle in _obstacles(out, path)}
    if obstacles:
        lines = [
            "wavesmith did not generate these, so it will not replace them; nothing was written"
        ]
        lines += [*sorted(map(str, obstacles)), "Move them, or choose another folder with --out."]
        raise UserError("\n  ".join(lines))
    changes = (Change(path, owned.get(path), files.get(path)) for path in sorted({*files, *owned}))
    return [change for change in changes if change.old != change.new]


def apply_changes(out: Path, changes: Sequence[Change]) -> None:
    """Makes `changes`, and clears away what a killed run left behind."""
    with _locked(out):
        for path in list(_leftovers(out)):
            _remove(out, path)
        _write(out, changes)
        for change in changes:
            if change.new is None:
                _remove(out, change.path)


@contextlib.contextmanager
def _locked(out: Path) -> Iterator[None]:
    """Keeps a second run from taking this one's temporary files for leftovers."""
    out.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(out, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # A network file system may not lock folders.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _write(out: Path, changes: Sequence[Change]) -> None:
    """Writes every new text aside first, so that a full disk leaves the old output whole."""
    staged: dict[Path, Path] = {}
    try:
        for change in changes:
            if change.new is not None:
                path = out / change.path
                path.parent.mkdir(parents=True, exist_ok=True)
                staged[path] = path.with_name(f".{path.name}.{os.getpid()}.tmp")
                with staged[path].open("xb") as file:
                    file.write(change.new.encode())
        for path, temporary in staged.items():
            temporary.replace(path)
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


def _leftovers(out: Path) -> Iterator[PurePosixPath]:
    for path, head in _heads(out):
        name = _TEMPORARY.fullmatch(path.name)
        if name and (not head or is_stamped(path.parent / name[1], head)):
            yield path


def _owned_files(out: Path) -> Iterator[tuple[PurePosixPath, str]]:
    for path, head in _heads(out):
        if is_stamped(path, head):
            yield path, (out / path).read_bytes().decode(errors="replace")


def _heads(out: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Each plain file, and as much of it as could hold a banner."""
    for parent, _, names in os.walk(out):
        for file in (Path(parent, name) for name in names):
            if file.is_file() and not file.is_symlink():
                # Another's file may be unreadable, and another run's may just have been renamed.
                with contextlib.suppress(PermissionError, FileNotFoundError), file.open("rb") as f:
                    yield PurePosixPath(file.relative_to(out).as_posix()), f.read(_BANNER_BYTES)


def _obstacles(out: Path, path: PurePosixPath) -> Iterator[Path]:
    """What stands where `path` or one of its folders must go. A link could lead out of `out`."""
    if os.path.lexists(out / path):
        yield out / path
    for folder in (out / parent for parent in path.parents):
        if (folder != out and folder.is_symlink()) or (folder.exists() and not folder.is_dir()):
            yield folder


def _remove(out: Path, path: PurePosixPath) -> None:
    (out / path).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # A folder that still holds something stays.
        for parent in path.parents[:-1]:
            (out / parent).rmdir()
