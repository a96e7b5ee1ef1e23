"""Loads a folder of specs: merges the kernels that its files share, and plans each one."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import ABSENT, Problem, SpecError, as_toml
from ..family import Family, Kernel, Objection, Unplannable, Workload, discover_families
from ..schema import Invalid
from ..targets import TARGETS
from .files import find_spec_files, read_toml
from .parser import Entry, Parser
from .records import Records, read_records, records_path

MAX_KERNELS = 1024
# How a spec begins that is meant for a built-in family, and not for a user's of the same name.
_BUILT_IN_MARKS = (b"# For the built-in family.", b"# Written by `specs`")


@dataclass(frozen=True)
class Catalog:
    """All that a folder of specs asks for."""

    folder: Path
    families: Mapping[str, Family]
    kernels: tuple[Kernel, ...]  # Sorted by family, target and name.
    warnings: tuple[Problem, ...]


def load_specs(folder: Path, families: Mapping[str, Family] | None = None) -> Catalog:
    """Raises SpecError with every problem in every file. The default families are the built-in."""
    families = families or discover_families()
    problems: list[Problem] = []
    warnings: list[Problem] = []
    groups: dict[tuple[str, str, str], list[Entry]] = defaultdict(list)
    records: dict[str, Records] = {}
    for path in find_spec_files(folder):
        if _is_shadowed(path, families):
            continue
        try:
            records[str(path)] = read_records(path)
        except Invalid as invalid:
            problems.append(Problem(str(records_path(path)), str(invalid)))
        parser = Parser(str(path), families)
        try:
            for entry in parser.entries(read_toml(path)):
                groups[entry.family.name, entry.target, entry.spec.name].append(entry)
                if len(groups) > MAX_KERNELS:
                    remedy = f"this passes the limit of {MAX_KERNELS} kernels in all; remove some"
                    limit = Problem(entry.file, remedy, entry.key)
                    raise SpecError([*problems, *parser.problems, limit])
        except Invalid as invalid:
            problems.append(Problem(str(path), str(invalid)))
        problems += parser.problems
        warnings += parser.warnings

    merged = [(_merge(groups[key], folder, problems), groups[key]) for key in sorted(groups)]
    if problems:
        raise SpecError(problems)
    kernels = [_tuned(kernel, entries, records, warnings) for kernel, entries in merged if kernel]
    return Catalog(folder, families, tuple(kernels), tuple(warnings))


def _is_shadowed(path: Path, families: Mapping[str, Family]) -> bool:
    shadowed = [name for name, family in families.items() if family.shadows]
    try:
        is_named = bool(shadowed) and read_toml(path).get("family") in shadowed
    except Invalid:  # The parse reports it.
        return False
    return is_named and path.read_bytes().startswith(_BUILT_IN_MARKS)


def _merge(entries: Sequence[Entry], folder: Path, problems: list[Problem]) -> Kernel | None:
    first = entries[0]
    for other in (entry for entry in entries if entry.spec != first.spec):
        remedy = f"this and a different kernel of {first.file} are both named {first.spec.name}"
        problems.append(Problem(other.file, f"{remedy}; remove one", other.key))
    givers = _hint_givers(entries, problems)
    hints = {name: entry.hints[name] for name, entry in givers.items()}
    target = TARGETS[first.target]
    try:
        plan = first.family.plan(first.spec, first.family.hints(**hints), target)
    except Unplannable as refusal:
        problems += [_locate(objection, first, givers) for objection in refusal.objections]
        return None

    workloads: dict[str, tuple[Workload, ...]] = {}
    for file, same_file in itertools.groupby(entries, key=lambda entry: entry.file):
        listed = (workload for entry in same_file for workload in entry.workloads)
        workloads[Path(file).relative_to(folder).as_posix()] = tuple(dict.fromkeys(listed))
    return Kernel(first.family, first.spec, target, hints, plan, workloads)


def _tuned(
    kernel: Kernel,
    entries: Sequence[Entry],
    records: Mapping[str, Records],
    warnings: list[Problem],
) -> Kernel:
    """`kernel` under its tuning record, if it has one that still fits. Measured ones come first."""
    key = (kernel.name, kernel.target.name)
    found = {e.file: records[e.file][key] for e in entries if key in records[e.file]}
    if not found:
        return kernel
    file = min(found, key=lambda file: not found[file].is_measured)
    try:
        return kernel.with_hints(found[file].hints)
    except Unplannable as refusal:
        reasons = "; ".join(f"{each.key}: {each.remedy}" for each in refusal.objections)
        remedy = f"ignored, as it no longer fits ({reasons}); run `tune` again"
        warnings.append(Problem(str(records_path(Path(file))), remedy, kernel.name))
        return kernel


def _hint_givers(entries: Sequence[Entry], problems: list[Problem]) -> dict[str, Entry]:
    """The first entry to give each hint. Later ones must agree with it."""
    givers: dict[str, Entry] = {}
    for entry in entries:
        for name, value in entry.hints.items():
            giver = givers.setdefault(name, entry)
            if giver.hints[name] != value:
                remedy = (
                    f"{giver.file} sets {_hint_key(giver, name)} = {as_toml(giver.hints[name])} "
                    f"for the same kernel, {entry.spec.name}; make them agree or remove one"
                )
                problems.append(Problem(entry.file, remedy, _hint_key(entry, name), value))
    return givers


def _locate(objection: Objection, first: Entry, givers: Mapping[str, Entry]) -> Problem:
    name = objection.key
    if not name:
        return Problem(first.file, objection.remedy, first.key)
    if giver := givers.get(name):
        return Problem(giver.file, objection.remedy, _hint_key(giver, name), giver.hints[name])
    value = getattr(first.spec, name, ABSENT)
    key = _hint_key(first, name) if value is ABSENT else f"{first.key}.{name}"
    return Problem(first.file, objection.remedy, key, value)


def _hint_key(entry: Entry, name: str) -> str:
    return f"{entry.key}.tuning.{entry.target}.{name}"
