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
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import black

from .. import TEMPLATES
from ..custom.alignment import alignments
from ..custom.family import CustomFamily
from ..errors import UserError, located
from ..family import Family, Kernel
from ..interface import interface
from ..runtime.source import LOCAL_INCLUDE
from ..specs.loader import Catalog
from ..targets import DEFAULT_TARGET
from .banner import stamp
from .environment import make_environment
from .folding import fold
from .tracing import Rendering, line_maps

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
        yield from self._python("_aiter")
        shadowed = [family.name for family in families if family.shadows]
        path = PurePosixPath("_aiter", "built_in.py")
        yield self._render("_aiter/built_in.py.j2", path, shadowed=shadowed)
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
                    context = {"target": targets[target], "variant": "/".join(variant)}
                    return self._render(
                        template, path, (), family=self.catalog.families[family], **context
                    )
        return None

    def attributes(self) -> File:
        path = PurePosixPath(".gitattributes")
        return self._render("gitattributes.j2", path, copies=sorted(self.copies))

    def _python(self, folder: str) -> Iterator[File]:
        for source in sorted((TEMPLATES / folder).glob("[!.]*.py")):
            yield self._copy_template(PurePosixPath(folder, source.name))
        if (TEMPLATES / folder / "interface.toml").is_file():
            yield self._interface(PurePosixPath(folder, "interface.py"))

    def _interface(self, path: PurePosixPath) -> File:
        text = self._text(f"{path.name}.j2", interface=interface(str(path.parent)))
        return _finish(path, text, f"templates/{path.with_suffix('.toml')}")

    def _family(self, family: Family, kernels: list[Kernel]) -> Iterator[File]:
        folder = PurePosixPath(family.name)
        context = {"family": family, "targets": self.targets, "kernels": kernels}
        yield from self._python(family.name)
        if family.records:
            yield self._render("table.py.j2", folder / "kernels.py", (), **context)
        for source in sorted((TEMPLATES / family.name).glob("[!.]*.j2")):
            template, name = f"{family.name}/{source.name}", source.stem
            if name == "kernel.hip":
                yield from (self._kernel(template, folder, kernel) for kernel in kernels)
            elif name.endswith(".py"):
                yield self._render(template, folder / name, (), **context)
            elif name.endswith(".hip"):
                for target in self.targets:
                    path = folder / target.name / name
                    yield self._render(template, path, family=family, target=target)

    def _kernel(self, template: str, folder: PurePosixPath, kernel: Kernel) -> File:
        path = folder / kernel.target.name / f"{kernel.name}.hip"
        context = {"spec": kernel.spec, "plan": kernel.plan, "target": kernel.target}
        return self._render(template, path, list(kernel.workloads), **context)

    def _custom_family(self, family: CustomFamily, kernels: list[Kernel]) -> Iterator[File]:
        folder, manifest = PurePosixPath(family.name), family.manifest
        files = []
        for target in self.targets:
            for name in family.headers:
                path = folder / target.name / name.removesuffix(".j2")
                if name.endswith(".j2"):
                    files.append(self._render(f"{family.name}/{name}", path, target=target))
                else:
                    origin = f"templates/{family.name}/{name}"
                    files.append(self._copy(family.folder / name, path, origin))
        code = [text for _, text in files]
        for kernel in kernels:
            signatures = {
                name: self._text("custom/signature.hip.j2", kernel=kernel, variant=name).rstrip()
                for name in manifest.variants or [""]
            }
            path, text = self._render(
                f"{family.name}/kernel.hip.j2",
                folder / kernel.target.name / f"{kernel.name}.hip",
                list(kernel.workloads),
                spec=kernel.spec,
                hints=kernel.plan.hints,
                threads=kernel.plan.row.threads,
                target=kernel.target,
                **(
                    {"signatures": signatures}
                    if manifest.variants
                    else {"signature": signatures[""]}
                ),
            )
            files.append((path, text))
            code.append(_without_signatures(family, text, signatures))
        yield from files
        context = {"family": family, "targets": self.targets, "kernels": kernels}
        yield self._render("table.py.j2", folder / "kernels.py", (), **context)
        context = {"manifest": manifest, "alignments": alignments(manifest, "\n".join(code))}
        for name in ("__init__.py", "dispatcher.py"):
            yield self._render(f"custom/{name}.j2", folder / name, (), **context)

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


def _without_signatures(family: CustomFamily, text: str, signatures: dict[str, str]) -> str:
    for name, signature in signatures.items():
        if signature not in text:
            variable = f"signatures.{name}" if name else "signature"
            remedy = f"no kernel is declared; write {{{{ {variable} }}}} before its body"
            raise UserError(f"{family.folder / 'kernel.hip.j2'}: {remedy}")
        text = text.replace(signature, "")
    return text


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
