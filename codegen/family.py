"""What a kernel family gives the generator, and the kernels that come of it."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Annotated, Any, ClassVar

from .runtime.limits import Limit
from .schema import Flag, Invalid, keys_of, unknown_key_remedy, values_of
from .targets import Target

_FAMILIES = f"{__package__}.families"  # They import this module, so it knows them only by name.


@dataclass(frozen=True)
class Objection:
    """Why a spec cannot be built. `key` names the spec key or hint to change, if there is one."""

    key: str
    remedy: str


class Unplannable(Exception):
    """Raised by a planner, with all that it objects to."""

    def __init__(self, *objections: Objection) -> None:
        super().__init__(*objections)
        self.objections = objections


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The model constants of one kernel. Equal specs are one kernel."""

    # Keys that few specs set. Tables and printed specs leave them out while at their defaults.
    rare: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def rare_defaults(cls) -> dict[str, object]:
        return {key: getattr(cls, key) for key in cls.rare}

    @property
    def stated(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if (k, v) not in self.rare_defaults().items()}

    @property
    def name(self) -> str:
        """An identifier that states the problem, so that retuning renames nothing."""
        raise NotImplementedError

    def objections(self) -> Iterator[Objection]:
        """What is wrong with this combination of individually valid keys."""
        return iter(())


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Run-time sizes to verify and tune at."""

    benchmark: Annotated[bool, Flag()] = True

    def objections(self, spec: Any) -> Iterator[Objection]:
        """Why `spec`'s kernel cannot run this workload."""
        return iter(())

    def __str__(self) -> str:
        return " ".join(f"{key}={size}" for key, size in vars(self).items() if key != "benchmark")


@dataclass(frozen=True, kw_only=True)
class Hints:
    """Choices taken out of the planner's hands. Every field defaults to None."""

    retired: ClassVar[frozenset[str]] = frozenset()  # These warn and are ignored.


@dataclass(frozen=True)
class Family:
    """Defined as `FAMILY` in `families/<name>/__init__.py`, which must not import torch."""

    name: str
    spec: type[Spec]
    workload: type[Workload]
    hints: type[Hints]
    plan: Callable[[Any, Any, Target], Any]  # (spec, hints, target); raises Unplannable.
    exports: Sequence[str]  # The public functions of the generated subpackage.
    # The NamedTuples of a plan's `row`, the outermost last. The dispatcher's table gets their text.
    records: Sequence[type] = field(default=(), kw_only=True)
    # What `objections` and `plan` refuse of the specs that a call can ask for.
    joint_limits: Callable[[], Iterable[Limit]] = field(default=tuple, kw_only=True)
    shadows: bool = field(default=False, kw_only=True)  # A user's, with a built-in one's name.

    def limits(self) -> list[Limit]:
        """A spec without hints generates if it keeps all of these."""
        own = [Limit(name, values_of(key.kind)) for name, key in keys_of(self.spec).items()]
        return [*own, *self.joint_limits()]

    def verification(self) -> ModuleType:
        """The module with `small_workload` and `check`; see `harness.verification`."""
        return importlib.import_module(f"{_FAMILIES}.{self.name}.verification")

    def benchmark(self) -> ModuleType:
        """The module with `prepare` and `search_space`; see `harness.benchmark`. It needs torch."""
        return importlib.import_module(f"{_FAMILIES}.{self.name}.benchmark")


@dataclass(frozen=True)
class Kernel:
    """One spec planned for one target."""

    family: Family
    spec: Any
    target: Target
    given_hints: Mapping[str, object]  # Those in the specs, which tuning leaves alone.
    plan: Any
    workloads: Mapping[str, tuple[Workload, ...]]  # By spec file; every file that asks is here.

    @property
    def name(self) -> str:
        return str(self.spec.name)

    def with_hints(self, hints: Mapping[str, object]) -> "Kernel":
        """This kernel planned again, with `hints` beneath the given ones. Raises Unplannable."""
        keys, parsed = keys_of(self.family.hints), {}
        for name in sorted(hints.keys() - self.family.hints.retired):
            if name not in keys:
                raise Unplannable(Objection(name, unknown_key_remedy(name, keys)))
            try:
                parsed[name] = keys[name].kind.parse(hints[name])
            except Invalid as invalid:
                raise Unplannable(Objection(name, str(invalid))) from None
        merged = self.family.hints(**{**parsed, **self.given_hints})
        return replace(self, plan=self.family.plan(self.spec, merged, self.target))


def discover_families() -> dict[str, Family]:
    families: dict[str, Family] = importlib.import_module(_FAMILIES).discover()
    return families
