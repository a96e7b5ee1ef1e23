"""Finds and loads the families that a `family.toml` declares: users' and built-in ones."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from .. import TEMPLATES
from ..errors import Problem, SpecError, UserError
from ..family import Family
from ..schema import Invalid
from ..specs.files import read_text, read_toml
from .family import CustomFamily, make_family
from .parser import ManifestParser, name_objection

_MANIFEST = "family.toml"
_REQUIRED = (_MANIFEST, "kernel.hip.j2", "reference.py")
_REFERENCES = Path(__file__).parent.parent / "references"  # Of built-in families.
_HEADER_SUFFIXES = (".hpp", ".hpp.j2", ".h", ".h.j2")

# Names of the first release. A user's family shadows any built-in that has come since.
_TAKEN = {
    *("aiter_compat", "targets", "gemm", "mla", "moe", "quant"),
    *("mxfp4_gemm", "mla_decode", "moe_sort", "moe_sort_scales", "mxfp4_moe"),
    *("fp8_quantize", "mxfp4_quantize", "shuffle_scales", "shuffle_weight"),
}


def load_families(root: Path, built_in: Mapping[str, Family]) -> dict[str, Family]:
    """`built_in` and the families in `root`. Raises SpecError with every problem in them."""
    users = {
        name: dataclasses.replace(family, shadows=name in built_in)
        for name, family in _load_all(_family_folders(root)).items()
    }
    kept = {
        name: (
            dataclasses.replace(family, exports=[one for one in family.exports if one not in users])
            if users.keys() & family.exports
            else family
        )
        for name, family in built_in.items()
    }
    return dict(sorted((kept | users).items()))


def built_in_manifest_families() -> dict[str, Family]:
    return _load_all(sorted(path.parent for path in TEMPLATES.glob(f"*/{_MANIFEST}")))


def _load_all(folders: list[Path]) -> dict[str, Family]:
    problems: list[Problem] = []
    loaded = [_load(folder, problems) for folder in folders]
    if problems:
        raise SpecError(problems, "the templates")
    return {family.name: family for family in loaded if family}


def _family_folders(root: Path) -> list[Path]:
    if not root.is_dir():
        raise UserError(f"{root} is not a folder; point --templates at a folder of families")
    candidates = [root] if (root / _MANIFEST).exists() else [*sorted(root.glob("[!.]*")), root]
    folders = [path for path in candidates if any((path / name).exists() for name in _REQUIRED)]
    if not folders:
        raise UserError(f"{root} holds no family; each is a folder with {', '.join(_REQUIRED)}")
    return folders


def _load(folder: Path, problems: list[Problem]) -> CustomFamily | None:
    name = folder.resolve().name if folder.name in ("", "..") else folder.name
    if remedy := _folder_objection(name):
        problems.append(Problem(str(folder), f"a family is named after its folder: {remedy}"))
    headers = sorted(p.name for p in folder.glob("[!.]*") if p.name.endswith(_HEADER_SUFFIXES))
    reference = folder / "reference.py"
    if folder.parent == TEMPLATES and not reference.exists():
        reference = _REFERENCES / f"{name}.py"
    problems += _file_problems(folder, headers, reference)
    if not (folder / _MANIFEST).exists():
        return None
    parser = ManifestParser(folder / _MANIFEST)
    try:
        manifest = parser.manifest(name, read_toml(parser.path), reference)
    except Invalid as invalid:
        problems.append(Problem(parser.file, str(invalid)))
        return None
    problems += parser.problems
    return make_family(manifest, headers) if manifest else None


def _folder_objection(name: str) -> str | None:
    if name in _TAKEN:
        return f"the generated package already has the name {name}; choose another"
    return "use lower-case letters" if name != name.lower() else name_objection(name)


def _file_problems(folder: Path, headers: list[str], reference: Path) -> Iterator[Problem]:
    for path in (folder / _MANIFEST, folder / "kernel.hip.j2", reference):
        if not path.is_file():
            yield Problem(str(path), f"missing; a family needs {', '.join(_REQUIRED)}")
    for name in headers:
        if not re.fullmatch(r"[\w.-]+", name, flags=re.ASCII):
            yield Problem(str(folder / name), "name a header with letters, digits and . _ - only")
    for path in sorted({*folder.glob("[!.]*.j2"), *(folder / name for name in headers)}):
        try:
            read_text(path, utf16=False)
        except Invalid as invalid:
            yield Problem(str(path), str(invalid))
