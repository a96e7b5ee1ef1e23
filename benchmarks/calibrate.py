"""Compares the timing model with times that others have measured on an MI355X.

    python -m benchmarks.calibrate [FAMILY]... [--fit] [--plot docs/calibration.svg]
    python -m benchmarks.calibrate --check a4w4_blockscale_tuned_gemm.csv [--every 10]

The tables are calibration.csv and calibration_more.csv, in the folder that WAVESMITH_TEST_DATA
names. Each family's first, third, fifth... rows may be fitted on. The others are held out.
"""

import argparse
import dataclasses
import math
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from codegen.model import MI355X, Hardware

from .published import Published, read_families, read_table

Comparison = list[tuple[float, float]]  # published, modelled

_FITTED_STEPS = {"hbm_tail_ns": 5, "throttle_onset": 0.05, "throttle_end": 0.05}
_SMALLEST_GAIN = 0.002  # Chasing less turns the clock's ramp into a cliff.


def compare(rows: Sequence[Published], hardware: Hardware, title: str) -> Comparison:
    print(f"\n{title:<48} {'published':>10} {'modelled':>9}")
    pairs = []
    for row in rows:
        modelled = row.problem.microseconds(row.problem.record(), hardware)
        pairs.append((row.microseconds, modelled))
        times = f"{row.microseconds:>10.2f} {modelled:>9.2f}"
        print(f"{row.problem!s:<48} {times} {modelled / row.microseconds - 1:>+5.0%}", flush=True)
    return pairs


def summarise(pairs: Comparison) -> str:
    signed = [modelled / published - 1 for published, modelled in pairs]
    errors = [abs(error) for error in signed]
    return (
        f"{len(pairs)} rows, median error {statistics.median(errors):.1%}, "
        f"median signed error {statistics.median(signed):+.1%}, worst {max(signed, key=abs):+.0%}"
    )


def fit(families: Sequence[Sequence[Published]]) -> Hardware:
    """Steps each fitted constant for as long as the families' mean error falls.

    A family's error is the root mean square of its log errors, so a small family counts in full.
    """
    recordings = {row: row.problem.record() for rows in families for row in rows}
    losses: dict[Hardware, float] = {}

    def error(rows: Sequence[Published], hardware: Hardware) -> float:
        logs = [
            math.log(row.problem.microseconds(recordings[row], hardware) / row.microseconds)
            for row in rows
        ]
        return math.hypot(*logs) / math.sqrt(len(logs))

    def loss(hardware: Hardware) -> float:
        if hardware not in losses:
            losses[hardware] = statistics.fmean(error(rows, hardware) for rows in families)
            values = ", ".join(f"{name} = {getattr(hardware, name):g}" for name in _FITTED_STEPS)
            print(f"{values}: {losses[hardware]:.4f}", flush=True)
        return losses[hardware]

    best, previous = MI355X, None
    while best != previous:
        previous = best
        for name, step in _FITTED_STEPS.items():
            values = (round(getattr(best, name) + change, 6) for change in (-step, step))
            trial = min((dataclasses.replace(best, **{name: value}) for value in values), key=loss)
            if loss(trial) < loss(best) - _SMALLEST_GAIN:
                best = trial
    return best


def plot(groups: Mapping[str, Comparison], path: Path) -> None:
    from matplotlib import pyplot, ticker  # only plotting needs it

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "calibration"}
    figure, axes = pyplot.subplots(figsize=(5.6, 5.2), layout="constrained")
    times = [time for pairs in groups.values() for pair in pairs for time in pair]
    ends = [min(times) / 1.5, max(times) * 1.5]
    band = [[factor * end for end in ends] for factor in (0.7, 1.3)]
    axes.fill_between(ends, *band, color="0.9", linewidth=0, label="within 30%")
    axes.plot(ends, ends, color="0.5", linewidth=0.8)
    for index, (label, pairs) in enumerate(groups.items()):  # each family has two groups
        style = f"{'ox'[index % 2]}C{index // 2}"
        axes.plot(*zip(*pairs, strict=True), style, fillstyle="none", markersize=5, label=label)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    axes.set(xlabel="published, measured on MI355X by others (µs)", ylabel="modelled (µs)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axis.set_minor_locator(ticker.NullLocator())
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="gemm, moe, mla or exchange")
    parser.add_argument("--fit", action="store_true", help="first search the fitted constants")
    parser.add_argument("--check", type=Path, metavar="CSV", help="use this table's other rows")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="check every Nth row")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    try:
        families = read_families(Path(os.environ.get("WAVESMITH_TEST_DATA", ".")))
    except FileNotFoundError as error:
        if options.fit or not options.check:
            parser.error(f"there is no {error.filename}; set WAVESMITH_TEST_DATA to its folder")
        families = {"gemm": []}
    if unknown := set(options.families) - set(families):
        parser.error(f"there is no family {unknown.pop()!r}; choose from {', '.join(families)}")

    chosen = {name: families[name] for name in options.families or families}
    hardware = fit([rows[::2] for rows in chosen.values()]) if options.fit else MI355X
    groups = {
        f"{name}, {use}": rows[first::2]
        for name, rows in chosen.items()
        for first, use in enumerate(("fitted on", "held out"))
    }
    if options.check:
        known = {row.problem for rows in families.values() for row in rows}
        others = [row for row in read_table(options.check) if row.problem not in known]
        if not others:
            parser.error(f"{options.check} has no other row that names an assembly kernel")
        groups = {"other rows": others[:: options.every]}
    results = {title: compare(group, hardware, title) for title, group in groups.items()}
    print("", *(f"{title}: {summarise(pairs)}" for title, pairs in results.items()), sep="\n")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
