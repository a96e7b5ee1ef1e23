"""The `tune` command: searches each kernel's plans, records the winners and regenerates."""

from pathlib import Path

from ..family import Kernel
from ..harness.machine import find_machine
from ..output.writer import write_package
from ..specs.loader import Catalog, load_specs
from ..specs.records import MODELLED, Record, read_records, records_path, write_records
from ..specs.selection import matching_files, select_benchmarks
from ..tuning.judge import WorkloadJudge
from ..tuning.search import Hints, search


def tune(catalog: Catalog, out: Path, name_filter: str, events: bool = False) -> bool:
    """Whether every selected kernel has a correct plan."""
    machine = find_machine(catalog)
    selected = select_benchmarks(catalog, name_filter, machine.target)
    origin = f"measured on {machine.gpu}" if machine.gpu else MODELLED
    print(f"Times are {origin}. If interrupted, the same command resumes.")
    failures = 0
    for number, (kernel, workloads) in enumerate(selected, start=1):
        print(f"{number}/{len(selected)} {kernel.name}", flush=True)
        if machine.gpu is None and _has_measured_record(catalog, kernel):
            print("  kept: its record was measured on a GPU")
            continue
        space = kernel.family.benchmark().search_space(kernel.spec, workloads, kernel.target)
        judge = WorkloadJudge(catalog, workloads, machine, events)
        winner = search(kernel, space, judge, _show, judge.identity)
        if winner is None:
            print("  no candidate is correct; run `verify` on this kernel")
            failures += 1
            continue
        files = matching_files(kernel, name_filter)
        home = next(file for file in files if any(w.benchmark for w in kernel.workloads[file]))
        _store(catalog, kernel, home, Record(winner.hints, origin, round(winner.microseconds, 2)))
        write_package(load_specs(catalog.folder, catalog.families), out)
        _show(winner.hints, f"recorded in {records_path(catalog.folder / home)}")
    return not failures


def _show(hints: Hints, outcome: str) -> None:
    label = " ".join(f"{name}={value}" for name, value in hints.items()) or "defaults"
    print(f"  {label}: {outcome}", flush=True)


def _has_measured_record(catalog: Catalog, kernel: Kernel) -> bool:
    key = (kernel.name, kernel.target.name)
    found = (read_records(catalog.folder / file).get(key) for file in kernel.workloads)
    return any(record and record.is_measured for record in found)


def _store(catalog: Catalog, kernel: Kernel, home: str, record: Record) -> None:
    """A kernel has one record, however many files share it."""
    key = (kernel.name, kernel.target.name)
    for file in sorted(kernel.workloads, key=lambda file: file != home):
        records = read_records(catalog.folder / file)
        if file == home:
            write_records(catalog.folder / file, records | {key: record})
        elif records.pop(key, None):
            write_records(catalog.folder / file, records)
