"""Makes a manifest into a family like the built-in ones."""

import dataclasses
import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, ClassVar, NamedTuple

from ..family import Family, Hints, Objection, Spec, Unplannable, Workload
from ..runtime.limits import Limit
from ..targets import TARGETS, Target
from .entries import Variable
from .formula import Formula
from .manifest import TARGET_FACTS, Manifest

_MOST_THREADS = 1024
_INTS = range(-(2**31), 2**31)
_SIZES = range(2**63 - 1)


@dataclass(frozen=True, kw_only=True)
class CustomSpec(Spec):
    manifest: ClassVar[Manifest]

    @property
    def name(self) -> str:
        parts = []
        for key, value in vars(self).items():
            parameter = self.manifest.parameters[key]
            label = key if parameter.label is None else parameter.label
            if parameter.label is not None and value == parameter.default:
                continue
            if isinstance(value, str):
                parts.append(f"{label}_{value}" if label else value)
            else:
                parts.append(label if parameter.label and value is True else f"{label}{value:d}")
        return "_".join([self.manifest.name, *(parts or ["kernel"])])

    def objections(self) -> Iterator[Objection]:
        for formula, reason in _spec_requirements(self.manifest):
            if breach := Limit(formula.text, (True,), reason=reason).breach(vars(self), ""):
                yield Objection(formula.names[0] if formula.names else "", breach)


@dataclass(frozen=True, kw_only=True)
class CustomWorkload(Workload):
    manifest: ClassVar[Manifest]

    def objections(self, spec: CustomSpec) -> Iterator[Objection]:
        for formula, reason in self.manifest.requires.items():
            sizes = [name for name in formula.names if name in self.manifest.sizes]
            limit = Limit(formula.text, (True,), reason=reason)
            if sizes and (breach := limit.breach(vars(spec) | vars(self), "")):
                yield Objection(sizes[0], breach)


class Plan(NamedTuple):
    threads: int
    dynamic_lds_bytes: int
    grid_constants: dict[str, int]  # The hints and facts of the target that the grid names.
    omits: tuple[str, ...] = ()  # The family's arguments that this kernel does not take.


@dataclass(frozen=True)
class CustomPlan:
    hints: Any  # With every default filled in.
    lds_bytes: int
    row: Plan


@dataclass(frozen=True)
class CustomFamily(Family):
    manifest: Manifest = dataclasses.field(compare=False)
    headers: Sequence[str] = dataclasses.field(compare=False)

    @property
    def folder(self) -> Path:
        return self.manifest.path.parent

    def verification(self) -> ModuleType:
        return importlib.import_module(".harness", __package__)

    benchmark = verification


def make_family(manifest: Manifest, headers: Sequence[str]) -> CustomFamily:
    return CustomFamily(
        name=manifest.name,
        spec=_record(CustomSpec, manifest.parameters, manifest=manifest),
        workload=_record(CustomWorkload, manifest.sizes, manifest=manifest),
        hints=_record(Hints, manifest.hints),
        plan=functools.partial(_plan, manifest),
        exports=(manifest.name,),
        records=(Plan,),
        joint_limits=functools.partial(_joint_limits, manifest),
        manifest=manifest,
        headers=headers,
    )


def _record(base: type, variables: Mapping[str, Variable], **constants: object) -> Any:
    """A subclass of `base` that declares `variables` as its keys."""
    fields: list[Any] = [
        (name, Annotated[object, each.kind], *([] if each.default is None else [each.default]))
        for name, each in variables.items()
    ]
    return dataclasses.make_dataclass(
        base.__name__, fields, bases=(base,), namespace=constants, frozen=True, kw_only=True
    )


class _Bound(NamedTuple):
    key: str  # Of the manifest.
    formula: Formula
    allowed: range
    wording: str


def _bounds(manifest: Manifest, target: Target) -> Iterator[_Bound]:
    launch, lanes, lds = manifest.launch, target.wave_lanes, target.lds_bytes
    sizes = {f"{name}.shape": tensor.shape for name, tensor in manifest.tensors.items()}
    for name, formula in manifest.derived.items():
        yield _Bound(f"derived.{name}", formula, _INTS, "what fits an int")
    for key, formulas in (sizes | {"launch.grid": launch.grid}).items():
        yield from (_Bound(key, one, _SIZES, "no negative size") for one in formulas)
    whole_waves = range(lanes, _MOST_THREADS + 1, lanes)
    wording = f"a multiple of {lanes} up to {_MOST_THREADS}"
    yield _Bound("launch.threads", launch.threads, whole_waves, wording)
    yield _Bound("launch.lds_bytes", launch.lds_bytes, range(lds + 1), f"at most {lds}")


def _spec_requirements(manifest: Manifest) -> Iterator[tuple[Formula, str]]:
    """Those that a spec alone decides."""
    for formula, reason in manifest.requires.items():
        if manifest.parameters.keys() >= set(formula.names):
            yield formula, reason


def _defaults(manifest: Manifest, target: Target) -> dict[str, Any]:
    """What formulas may name, besides the parameters."""
    values = {name: each.default for name, each in {**manifest.sizes, **manifest.hints}.items()}
    return values | {fact: getattr(target, fact) for fact in TARGET_FACTS}


def _joint_limits(manifest: Manifest) -> Iterator[Limit]:
    """The bounds that some spec without hints could break."""
    for formula, reason in _spec_requirements(manifest):
        yield Limit(formula.text, (True,), reason=reason)
    seen = []
    for target in TARGETS.values():
        defaults = _defaults(manifest, target)
        for _, formula, allowed, _ in _bounds(manifest, target):
            if allowed is _INTS or not manifest.derived.keys().isdisjoint(formula.names):
                continue
            given = {name: defaults[name] for name in formula.names if name in defaults}
            is_general = allowed is _SIZES and given.keys().isdisjoint(TARGET_FACTS)
            limit = Limit(formula.text, allowed, None if is_general else target.name, given=given)
            is_fixed = len(given) == len(formula.names)
            is_lone_key = allowed is _SIZES and formula.text in manifest.parameters
            if limit not in seen and (
                limit.breach({}, target.name) if is_fixed else not is_lone_key
            ):
                seen.append(limit)
                yield limit


def _plan(manifest: Manifest, spec: CustomSpec, hints: Hints, target: Target) -> CustomPlan:
    values = _defaults(manifest, target) | vars(spec) | vars(hints)
    for key, formula, allowed, wording in _bounds(manifest, target):
        try:
            if (value := formula.evaluate(values)) in allowed:
                if allowed is _INTS:
                    values[key.removeprefix("derived.")] = value
                continue
            fault = f"is {value}, but {target.name} takes {wording}"
        except ZeroDivisionError:
            fault = "divides by zero"
        culprit = next((n for n in [*vars(hints), *vars(spec)] if n in formula.names), "")
        remedy = f'"{formula}" in {key} of {manifest.path} {fault}; change this or that'
        raise Unplannable(Objection(culprit, remedy))
    launch = manifest.launch
    threads, lds_bytes = launch.threads.evaluate(values), launch.lds_bytes.evaluate(values)
    constants = {name: values[name] for name in manifest.grid_constants}
    return CustomPlan(hints, lds_bytes, Plan(threads, lds_bytes * target.dynamic_lds, constants))
