"""Checks that the entries of a manifest, each valid by itself, fit together."""

from collections.abc import Iterable, Iterator, Mapping

from ..errors import ABSENT
from ..schema import Invalid, unknown_key_remedy
from .entries import DTYPE, ELEMENTS, Variable
from .formula import Formula
from .manifest import TARGET_FACTS, Manifest

Fault = tuple[str, object, str]  # A key, its value and the remedy.


def faults(manifest: Manifest) -> Iterator[Fault]:
    yield from _tensor_faults(manifest)
    yield from _dtype_faults(manifest)
    yield from _formula_faults(manifest)
    yield from _variant_faults(manifest)
    for name, parameter in manifest.parameters.items():
        if parameter.given_by is not None and (remedy := _giver_fault(manifest, name)):
            yield f"parameters.{name}.given_by", parameter.given_by, remedy
    for name, size in manifest.sizes.items():
        if size.required and (remedy := _required_fault(manifest, name)):
            yield f"sizes.{name}.required", size.required, remedy
    for name in sorted({*manifest.launch.urgent} - {*manifest.arguments}):
        yield "launch.urgent", name, f"use the kernel's arguments: {', '.join(manifest.arguments)}"


def _tensor_faults(manifest: Manifest) -> Iterator[Fault]:
    if not manifest.required:
        yield "inputs", ABSENT, "all are optional; a call needs one to show its device"
    if not manifest.outputs and not manifest.mutable:
        yield "outputs", ABSENT, "missing; add a tensor under [outputs], or make an input `mutable`"
    for name, tensor in manifest.inputs.items():
        if tensor.tolerance is not None and not tensor.mutable:
            remedy = "only what is written has one; remove it, or add `mutable = true`"
            yield f"inputs.{name}.tolerance", max(tensor.tolerance.values(), default=0), remedy
    for name, output in manifest.outputs.items():
        if (
            output.may_be is not None
            and output.may_be not in manifest.inputs.keys() - manifest.mutable
        ):
            yield f"outputs.{name}.may_be", output.may_be, "name an input that is not `mutable`"


def _dtype_faults(manifest: Manifest) -> Iterator[Fault]:
    for section in ("inputs", "outputs", "scratch"):
        for name, tensor in getattr(manifest, section).items():
            key = f"{section}.{name}.dtype"
            for use in (use for use in tensor.dtype.uses if use.role == "result"):
                if use.name in manifest.parameters:
                    if remedy := _dtype_choices_fault(manifest.parameters[use.name]):
                        yield f"parameters.{use.name}", ABSENT, f"{key} names this, so {remedy}"
                elif use.word not in ELEMENTS:
                    remedy = f"use {DTYPE.expected}, or the name of a parameter"
                    yield key, use.name or use.word, remedy


def _dtype_choices_fault(parameter: Variable) -> str | None:
    """Why a parameter cannot choose a dtype."""
    try:
        dtypes = {ELEMENTS[str(DTYPE.parse(one))].torch for one in parameter.options}
    except Invalid as invalid:
        return str(invalid)
    fits = dtypes and len(dtypes) == len(parameter.options)
    return None if fits else "use `choices`, each a different dtype"


def _variant_faults(manifest: Manifest) -> Iterator[Fault]:
    for number, (name, variant) in enumerate(manifest.variants.items(), start=1):
        if (variant.when is None) != (number == len(manifest.variants)):
            yield f"variants.{name}", ABSENT, "each but the last needs a `when`, and the last none"
        for size, value in (variant.verify or {}).items():
            try:
                if size not in manifest.sizes:
                    raise Invalid(unknown_key_remedy(size, manifest.sizes))
                manifest.sizes[size].kind.parse(value)
            except Invalid as invalid:
                yield f"variants.{name}.verify.{size}", value, str(invalid)


def _giver_fault(manifest: Manifest, name: str) -> str | None:
    parameter = manifest.parameters[name]
    giver = manifest.inputs.get(str(parameter.given_by))
    if giver is None or not giver.optional or giver.when:
        return "name an input that is `optional`, and has no `when`"
    if parameter.default is None or parameter.default is True:
        return "add the `default` that holds without that input; for a flag it is false"
    if name not in manifest.inferred:
        return f"make {name} that input's dtype, or put it alone in its shape"
    return None


def _required_fault(manifest: Manifest, name: str) -> str | None:
    required = manifest.sizes[name].required
    if name not in manifest.keywords:
        return "an input shows this size, so no call states it; remove this"
    if required is True:
        return None
    if name in manifest.output_variables:
        return "every call's results depend on this size; use true"
    if required not in manifest.inputs.keys() - manifest.required:
        return "use true, or name an input that may be None"
    return None


def _formula_faults(manifest: Manifest) -> Iterator[Fault]:
    launch, parameters, variables = manifest.launch, manifest.parameters, manifest.variables
    constants = {**parameters, **manifest.hints, **dict.fromkeys(TARGET_FACTS)}
    planned = {**constants, **manifest.sizes}
    for name, formula in manifest.derived.items():
        yield from _name_faults(f"derived.{name}", [formula], planned)
        planned[name] = None
    optional = [name for name, tensor in manifest.inputs.items() if tensor.optional]
    options = dict.fromkeys([*manifest.flags, *optional])
    for section in ("inputs", "outputs", "scratch"):
        for name, tensor in getattr(manifest, section).items():
            key, known = f"{section}.{name}", planned if section == "scratch" else variables
            yield from _name_faults(f"{key}.shape", tensor.shape, known)
            yield from _name_faults(f"{key}.dtype", [tensor.dtype], parameters)
            when = getattr(tensor, "when", None)
            yield from _name_faults(f"{key}.when", [when], {**parameters, **options})
    yield from _name_faults("requires", manifest.requires, {**variables, **options})
    yield from _name_faults("variants", [one.when for one in manifest.variants.values()], planned)
    yield from _name_faults("launch.grid", launch.grid, planned)
    yield from _name_faults("launch.counters", [launch.counters], planned)
    yield from _name_faults("launch.threads", [launch.threads], constants)
    yield from _name_faults("launch.lds_bytes", [launch.lds_bytes], constants)


def _name_faults(
    key: str, formulas: Iterable[Formula | None], known: Mapping[str, Variable | None]
) -> Iterator[Fault]:
    words = {name: one.options for name, one in known.items() if one and one.type_name == "str"}
    numbers = ", ".join(name for name in known if name not in words) or "digits"
    for formula in filter(None, formulas):
        for role, name, word in (use for use in formula.uses if use.role != "result"):
            if name not in known or (role == "number" and name in words):
                yield key, formula.text, f"{name} is not a number known here; use {numbers}"
            elif word is not None and word not in words.get(str(name), ()):
                yield key, formula.text, f"{word!r} is not among the `choices` of {name}"
