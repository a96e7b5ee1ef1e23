"""Sorts a model's layers into calls that a spec covers, and those that stay with the engine."""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from ..errors import Problem
from ..family import Spec, Unplannable, discover_families
from ..specs.parser import Parser
from ..targets import DEFAULT_TARGET
from .engine import Call, Engine, Outcome
from .formats import NotOurs
from .layers import Indexer, Latents

families = functools.cache(discover_families)  # Specs are equal only within one discovery.


@dataclass(frozen=True)
class Coverage:
    """Each outcome with the names of its layers, and how many there are of each name."""

    covered: dict[Call, Counter[str]]
    left: dict[NotOurs, Counter[str]]


def cover(engine: Engine) -> Coverage:
    found: dict[Outcome, Counter[str]] = defaultdict(Counter)
    for part, count in Counter(engine.parts()).items():
        is_one_step = not isinstance(part.layer, Latents | Indexer)
        for outcome in engine.outcomes(part):
            checked = _checked(outcome) if isinstance(outcome, Call) else outcome
            found[checked][part.layer.name] += count
            if isinstance(outcome, Call) and isinstance(checked, NotOurs) and is_one_step:
                break  # Its later calls only serve, or vary, its earlier ones.
    return Coverage(
        {one: names for one, names in found.items() if isinstance(one, Call)},
        {one: names for one, names in found.items() if isinstance(one, NotOurs)},
    )


def specs_of(call: Call) -> frozenset[Spec]:
    return _parse(call)[0]


@functools.cache
def _checked(call: Call) -> Outcome:
    """A call without the keys that have their defaults, or why its spec would not generate."""
    specs, problems = _parse(call)
    family = families()[call.family]
    try:
        for spec in specs:
            family.plan(spec, family.hints(), DEFAULT_TARGET)
    except Unplannable as refusal:
        problems = [Problem("", one.remedy, one.key) for one in refusal.objections]
    if problems:
        return NotOurs(f"our {family.name} kernels refuse {problems[0]}")
    for key in call.keys:
        shorter = replace(call, keys=tuple(one for one in call.keys if one != key))
        call = shorter if specs_of(shorter) == specs else call
    return call


def _parse(call: Call) -> tuple[frozenset[Spec], list[Problem]]:
    parser = Parser("", families())
    table = {key: list(value) if isinstance(value, tuple) else value for key, value in call.keys}
    specs = frozenset(
        one.spec for one in parser.entries({"family": call.family, "kernel": [table]})
    )
    return specs, [replace(one, key=one.key.removeprefix("kernel[0].")) for one in parser.problems]
