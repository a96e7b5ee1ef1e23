"""Times our sm_90 kernels beside FlashMLA, Humming and cuBLAS, and checks all against float64.

The first two are optional: pip install --no-deps sgl-flash-mla; pip install humming-kernels
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import re
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import torch

from codegen.harness.accuracy import relative_l2
from codegen.harness.package import import_package
from codegen.harness.prebuilding import prebuilding
from codegen.harness.timing import time_on_gpu
from codegen.review.sources import write_package
from codegen.specs.loader import load_specs

from . import gemm, mla, moe, report
from .cases import FLASHMLA, HUMMING, Case, Group, Row
from .holder import Holder

_PACKAGES = {FLASHMLA: "sgl-flash-mla", HUMMING: "humming-kernels"}


def select(pattern: re.Pattern[str]) -> list[Group]:
    groups = [
        dataclasses.replace(group, rows=[row for row in group.rows if pattern.search(row.name)])
        for family in (mla, gemm, moe)
        for group in family.groups()
    ]
    return [group for group in groups if group.rows]


def generate(groups: Sequence[Group], folder: Path) -> ModuleType:
    """A package of just these kernels, with the planners' default tilings."""
    (folder / "specs").mkdir()
    for group in groups:
        lines = [f'family = "{group.family}"', 'targets = ["sm_90"]', "[[kernel]]"]
        lines += [f"{key} = {json.dumps(value)}" for key, value in vars(group.spec).items()]
        (folder / "specs" / f"{group.spec.name}.toml").write_text("\n".join(lines))
    write_package(load_specs(folder / "specs"), folder / "package")
    return import_package(folder / "package")


def find_peers() -> Iterator[str]:
    for peer, package in _PACKAGES.items():
        try:
            print(f"{peer}: {package} {importlib.metadata.version(package)}")
            yield peer
        except importlib.metadata.PackageNotFoundError:
            print(f"{peer}: left out, since {package} is not installed")


def measure(row: Row, case: Case, failures: list[str]) -> report.Result:
    device = torch.device("cuda", torch.cuda.current_device())
    with device:
        expected = case.reference()
    # All are kept, so that none is written over another's right answer.
    outputs = {name: entrant.call() for name, entrant in case.entrants.items()}
    result = report.Result(row.table, row.label, {}, {})
    for name, entrant in case.entrants.items():
        if (limit := entrant.limit) is not None:
            error = relative_l2(outputs[name].reshape(expected.shape), expected)
            result.errors[name] = error
            if not error <= limit:
                failures.append(f"{row.name}: {name} has an error of {error:.3g}, over {limit}")
        holder = Holder(device, row.held) if row.held else None
        result.times[name] = time_on_gpu(entrant.call, device, beside=holder)
        if holder and holder.timed_out:
            failures.append(f"{row.name}: {name} outlasted the kernel that held multiprocessors")
    return result


def run(
    package: ModuleType, group: Group, peers: Collection[str], failures: list[str]
) -> Iterator[report.Result]:
    torch.manual_seed(0)
    cases = list(group.prepare(package, group.spec, group.rows, peers))
    with ThreadPoolExecutor() as pool:  # Humming compiles each tiling in its first call.
        calls = [e.call for case in cases for name, e in case.entrants.items() if HUMMING in name]
        list(pool.map(lambda call: call(), calls))
    for row, case in zip(group.rows, cases, strict=True):
        result = measure(row, case, failures)
        print(
            row.name, *(f"{n} {t:.1f}" for n, t in result.times.items()), sep=", ", file=sys.stderr
        )
        yield result


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.hopper", description=__doc__)
    example = "a regular expression for the rows' names, such as 'mla/fp8 128x1' or 'gemm|moe'"
    parser.add_argument("filter", nargs="?", default="", help=example)
    parser.add_argument("--list", action="store_true", help="only print the rows' names")
    parser.add_argument("--plot", type=Path, help="draw the ratios here; it needs matplotlib")
    parser.add_argument("--json", type=Path, help="write the times and errors here")
    arguments = parser.parse_args(argv)
    try:
        groups = select(re.compile(arguments.filter))
    except re.error as error:
        parser.error(f"the filter is no regular expression: {error}")
    if not groups:
        parser.error(f"no row matches {arguments.filter!r}; --list prints them all")
    if arguments.list:
        print(*(row.name for group in groups for row in group.rows), sep="\n")
        return
    for path in filter(None, (arguments.plot, arguments.json)):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: there is no folder {path.parent}")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("this needs an sm_90 GPU, such as an H100")

    title = f"Measured on {torch.cuda.get_device_name()}"
    print(f"{title} with torch {torch.__version__}: microseconds, as `bench` takes them.")
    peers, failures = set(find_peers()), []
    with tempfile.TemporaryDirectory() as folder:
        package = generate(groups, Path(folder))
        sources = [Path(folder, "package", g.family, "sm_90", f"{g.spec.name}.hip") for g in groups]
        with prebuilding(package, sources, "sm_90") as builds:
            for build in builds:
                build.result()
        results = [result for group in groups for result in run(package, group, peers, failures)]
    print(*report.tables(results), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps([result._asdict() for result in results], indent=1))
    if arguments.plot:
        report.plot(results, title, arguments.plot)
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
