"""Renders a catalog into the files of a generated package, in memory.

A file without `.j2` is copied to the same path. In `templates/<family>/`:

    kernel.hip.j2     <family>/<target>/<kernel name>.hip, for each kernel
    *.hip.j2          <family>/<target>/*.hip, for each target
    *.hpp.j2          <family>/<target>/*.hpp, or <family>/<target>/*/<variant>.hpp
    *.py, *.py.j2     <family>/*.py
    interface.toml    <family>/interface.py and interface.hpp

A header is written only if something includes it. Every family gets its Python, with or without
specs, since a call that no spec covers needs a dispatcher to say so.

With a `family.toml` there are only `kernel.hip.j2` and headers; `templates/custom/` has the rest.
"""

import functools
import itertools
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import black

from .. import TEMPLATES
from ..custom.family import CustomFamily
from ..custom.reading import alignments, named_arguments
from ..errors import UserError, located
from ..family import Family, Kernel
from ..interface import interface
from ..runtime.source import LOCAL_INCLUDE
from ..specs.loader import Catalog
from ..targets import DEFAULT_TARGET
from .banner import stamp
from .environment import make_environment
from .folding import fold
from .tracing import Rendering, is_ours, line_maps

RUNTIME = Path(__file__).parent.parent / "runtime"

_BLACK = black.Mode(line_length=100, target_versions={black.TargetVersion.PY311})

File = tuple[PurePosixPath, str]


def render(
    catalog: Catalog, renderings: dict[PurePosixPath, Rendering] | None = None
) -> dict[PurePosixPath, str]:
    """The text of every generated file, by its path. `renderings` gets how Jinja made each."""
    renderer = _Renderer(catalog, {} if renderings is None else renderings)
    files: dict[PurePosixPath, str] = {}
    for path, text in renderer.roots():
        if path in files:
            raise UserError(f"two templates or kernels would both be written to {path}")
        files[path] = text
    unread = list(files.items())
    while unread:
        for path in _includes(*unread.pop()):
            if path not in files and (header := renderer.header(path)):
                files[path] = header[1]
                unread.append(header)
    maps = line_maps(files, renderer.renderings)
    renderer.copies += maps
    return dict(sorted([*files.items(), *maps.items(), renderer.attributes()]))


def _includes(path: PurePosixPath, text: str) -> Iterator[PurePosixPath]:
    for include in filter(None, map(LOCAL_INCLUDE.match, text.splitlines())):
        yield PurePosixPath(posixpath.normpath(path.parent / include[1]))


class _Renderer:
    def __init__(self, catalog: Catalog, renderings: dict[PurePosixPath, Rendering]) -> None:
        self.catalog, self.renderings = catalog, renderings
        self.targets = list(dict.fromkeys([DEFAULT_TARGET, *(k.target for k in catalog.kernels)]))
        self.copies: list[PurePosixPath] = []
        users = (each for each in catalog.families.values() if isinstance(each, CustomFamily))
        self.environment = make_environment(
            TEMPLATES, {family.name: family.folder for family in users}
        )

    def roots(self) -> Iterator[File]:
        """All but the headers that only includes call for."""
        families = list(self.catalog.families.values())
        yield self._render("__init__.py.j2", PurePosixPath("__init__.py"), families=families)
        yield self._render("limits.py.j2", PurePosixPath("_limits.py"), families=families)
        yield self._copy_template(PurePosixPath("aiter_compat.py"))
        for source in sorted(RUNTIME.glob("[!.]*.*")):
            if source.suffix in (".py", ".cpp"):
                path = PurePosixPath("_runtime", source.name)
                yield self._copy(source, path, f"codegen/runtime/{source.name}")
        yield from self._python("_aiter", shadowed=[one.name for one in families if one.shadows])
        yield from self._python("_device")
        for target in self.targets:
            # Users' kernels may include these two.
            yield self._copy_template(PurePosixPath("targets", f"{target.name}.hpp"))
            path = PurePosixPath("quant", target.name, "block.hpp")
            yield self._render("quant/block.hpp.j2", path, target=target)
            path = PurePosixPath("_probes", target.name, "read.hip")
            yield self._render("probes/read.hip.j2", path, target=target)
        for family in families:
            kernels = [kernel for kernel in self.catalog.kernels if kernel.family is family]
            if isinstance(family, CustomFamily):
                yield from self._custom_family(family, kernels)
            else:
                yield from self._family(family, kernels)

    def header(self, path: PurePosixPath) -> File | None:
        """None if no template makes it, which is for the compiler to judge."""
        if path.is_absolute() or path.parts[0] == ".." or path.suffix != ".hpp":
            return None
        if (TEMPLATES / path).is_file():
            return self._copy_template(path)
        if path.stem == "interface" and (TEMPLATES / path).with_suffix(".toml").is_file():
            return self._interface(path)
        targets = {target.name: target for target in self.targets}
        match path.with_suffix("").parts:
            case (family, target, name, *variant) if target in targets:
                if (TEMPLATES / (template := f"{family}/{name}.hpp.j2")).is_file():
                    context = {"family": self.catalog.families[family], "target": targets[target]}
                    return self._render(template, path, (), variant="/".join(variant), **context)
        return None

    def attributes(self) -> File:
        path = PurePosixPath(".gitattributes")
        return self._render("gitattributes.j2", path, copies=sorted(self.copies))

    def _python(self, folder: str, **context: Any) -> Iterator[File]:
        for source in sorted((TEMPLATES / folder).glob("[!.]*.py")):
            yield self._copy_template(PurePosixPath(folder, source.name))
        for source in sorted((TEMPLATES / folder).glob("[!.]*.py.j2")):
            path = PurePosixPath(folder, source.stem)
            yield self._render(f"{path}.j2", path, **context)
        if (TEMPLATES / folder / "interface.toml").is_file():
            yield self._interface(PurePosixPath(folder, "interface.py"))

    def _interface(self, path: PurePosixPath) -> File:
        text = self._text(f"{path.name}.j2", interface=interface(str(path.parent)))
        return _finish(path, text, f"templates/{path.with_suffix('.toml')}")

    def _family(self, family: Family, kernels: list[Kernel]) -> Iterator[File]:
        yield from self._python(family.name, family=family, targets=self.targets, kernels=kernels)
        if family.records:
            yield self._table(family, kernels, [kernel.plan.row for kernel in kernels])
        yield from (self._kernel(kernel, plan=kernel.plan) for kernel in kernels)
        for source in sorted((TEMPLATES / family.name).glob("[!.]*.hip.j2")):
            for target in self.targets if source.name != "kernel.hip.j2" else ():
                path = PurePosixPath(family.name, target.name, source.stem)
                yield self._render(
                    f"{family.name}/{source.name}", path, family=family, target=target
                )

    def _kernel(self, kernel: Kernel, **context: object) -> File:
        family, target = kernel.family.name, kernel.target
        path = PurePosixPath(family, target.name, f"{kernel.name}.hip")
        context |= {"spec": kernel.spec, "target": target}
        return self._render(f"{family}/kernel.hip.j2", path, list(kernel.workloads), **context)

    def _custom_family(self, family: CustomFamily, kernels: list[Kernel]) -> Iterator[File]:
        folder, manifest = PurePosixPath(family.name), family.manifest
        headers = ""
        for target, name in itertools.product(self.targets, family.headers):
            path, template = folder / target.name / name, f"{family.name}/{name}"
            if name.endswith(".j2"):
                file = self._render(template, path.with_suffix(""), target=target)
            else:
                file = self._copy(family.folder / name, path, f"templates/{template}")
            headers += file[1]
            yield file
        code, takes = headers, []
        for kernel in kernels:
            before, bodies = self._draft(family, kernel)
            code += before + bodies
            takes.append(named_arguments(manifest, headers + before, bodies))
            types = {name: manifest.cpp_type(name, vars(kernel.spec)) for name in takes[-1]}
            if is_ours(family.folder) and "using namespace ws;" in before:
                # A user's keep the prefix, since they may have an `i64` of their own.
                types = {name: kind.replace("ws::", "") for name, kind in types.items()}
            signatures = self._signatures(family, kernel, types)
            yield self._kernel(kernel, **_kernel_context(kernel, signatures))
        # The plugins add kernels to a package that is running, so its dispatcher must suit any.
        rows = [
            kernel.plan.row._replace(omits=tuple(a for a in manifest.arguments if a not in taken))
            for kernel, taken in zip(kernels, takes, strict=True)
        ]
        yield self._table(family, kernels, rows)
        facts = dict(manifest=manifest, alignments=alignments(manifest, code if kernels else None))
        for name in ("__init__.py", "dispatcher.py"):
            yield self._render(f"custom/{name}.j2", folder / name, (), **facts)

    def _draft(self, family: CustomFamily, kernel: Kernel) -> tuple[str, str]:
        """A kernel's text before its first signature, and the rest without signatures."""
        marks = {name: f"\0{name.upper()}\0" for name in family.manifest.variants or [""]}
        text = self._text(f"{family.name}/kernel.hip.j2", **_kernel_context(kernel, marks))
        for name in (name for name, mark in marks.items() if mark not in text):
            variable = f"signatures.{name}" if name else "signature"
            remedy = f"no kernel is declared; write {{{{ {variable} }}}} before its body"
            raise UserError(f"{family.folder / 'kernel.hip.j2'}: {remedy}")
        before, *bodies = text.split("\0")[::2]
        return before, "".join(bodies)

    def _signatures(self, family: CustomFamily, kernel: Kernel, types: object) -> dict[str, str]:
        return {
            variant: self._text(
                "custom/signature.hip.j2",
                symbol=f"{kernel.name}_{variant}" if variant else kernel.name,
                threads=kernel.plan.row.threads,
                declared=types,
            ).rstrip()
            for variant in family.manifest.variants or [""]
        }

    def _table(self, family: Family, kernels: list[Kernel], rows: Sequence[object]) -> File:
        path, entries = PurePosixPath(family.name, "kernels.py"), [*zip(kernels, rows, strict=True)]
        return self._render("table.py.j2", path, family=family, targets=self.targets, rows=entries)

    def _text(self, template: str, **context: object) -> str:
        try:
            return self.environment.get_template(template).render(context)
        except Exception as error:  # An expression can raise anything; Jinja adds a frame for it.
            raise located(error, lambda file: file.endswith(".j2"), template) from None

    def _render(
        self, template: str, path: PurePosixPath, specs: Sequence[str] = (), **context: object
    ) -> File:
        self.renderings[path] = Rendering(self.environment, template, context)
        return _finish(path, self._text(template, **context), f"templates/{template}", specs)

    def _copy_template(self, path: PurePosixPath) -> File:
        return self._copy(TEMPLATES / path, path, f"templates/{path}")

    def _copy(self, source: Path, path: PurePosixPath, origin: str) -> File:
        self.copies.append(path)
        return path, stamp(path, source.read_text(encoding="utf-8-sig"), origin)


def _kernel_context(kernel: Kernel, signatures: dict[str, str]) -> dict[str, Any]:
    """What docs/templates.md promises to a `kernel.hip.j2`."""
    plan = kernel.plan
    context = {"spec": kernel.spec, "hints": plan.hints, "threads": plan.row.threads}
    declarations = {"signature": signatures[""]} if "" in signatures else {"signatures": signatures}
    return {**context, **declarations, "lds_bytes": plan.lds_bytes, "target": kernel.target}


def _finish(path: PurePosixPath, text: str, origin: str, specs: Sequence[str] = ()) -> File:
    text = stamp(path, text, origin, specs)
    try:
        return path, _laid_out(text) if path.suffix == ".py" else text
    except black.InvalidInput as error:
        raise UserError(f"{origin} gives invalid Python: {error}") from None


def _laid_out(text: str) -> str:
    """black is slow, so it does not see what follows `# fmt: off`. There long lines are folded."""
    head, switch, rest = text.partition("# fmt: off\n")
    if not switch:
        return _format(text)
    blank_lines = head[len(head.rstrip("\n")) :]
    return _format(head).rstrip("\n") + blank_lines + switch + fold(rest)


@functools.lru_cache(maxsize=64)
def _format(text: str) -> str:
    return black.format_str(text, mode=_BLACK)
