"""Sets our default plans, modelled for an MI355X, beside aiter's best published times.

    python -m benchmarks.serving [WORD]... [--plot docs/serving.svg]
    python -m benchmarks.serving moe kimi --tokens 64,16384 --skewed
    python -m benchmarks.serving gemm n=7168 --cliffs --activations bf16
    python -m benchmarks.serving gemm x-fp8 --aiter ~/aiter

The table is serving_grid.csv, in the folder that WAVESMITH_TEST_DATA names. `--aiter` adds rows
for FP8 and bf16 weights and for MoE's long prefills, with the times in that checkout's tuning
tables. Results are cached by the machine code and the model, so a run resumes where one stopped.
"""

import argparse
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from codegen.commands.table import Table, number_column, text_column
from codegen.errors import UserError
from codegen.model.profile import describe
from codegen.output.origins import Origins

from . import grid
from .calls import is_covered
from .grid import Row
from .modelling import Modeller, Result, modeller
from .tuning_tables import LONG_PREFILL, read_tables

_LEGEND = """\
Our times are modelled for an MI355X from cold caches, not measured; aiter's are published. All are
in us. The floor is one launch, then memory or the matrix cores at their peak, whichever binds.
"""
_MOST_DECODE_TOKENS = 256
_CLIFF_TOKENS = [2**power for power in range(13)]


def _modellers(rows: Sequence[Row]) -> Iterator[tuple[Row, Modeller]]:
    for shape in dict.fromkeys(row.shape for row in rows):
        with modeller(shape) as each:
            yield from ((row, each) for row in rows if row.shape == shape)


def _table(rows: Sequence[Row], *numbers: str) -> Table:
    shapes = text_column("shape", (row.shape for row in rows))
    columns = (number_column(heading, 7) for heading in ("tokens", *numbers))
    return Table(shapes, *columns, text_column("floor set by"), text_column("bound by"))


def _cells(result: Result) -> tuple[str, ...]:
    over_floor = result.microseconds / result.floor_us
    return f"{result.floor_us:.2f}", f"{over_floor:.2f}", result.floor_bound, result.bound


def compare(rows: Sequence[Row], **how: bool) -> dict[Row, float]:
    """Returns our time over aiter's, where it has one."""
    table, ratios = _table(rows, "ours", "aiter", "/ aiter", "floor", "/ floor"), {}
    for row, each in _modellers(rows):
        result, theirs = each.result(row.tokens, **how), ("", "")
        if row.aiter_us:
            ratios[row] = result.microseconds / row.aiter_us
            theirs = f"{row.aiter_us:.2f}", f"{ratios[row]:.2f}"
        table.row(row.shape, row.tokens, f"{result.microseconds:.2f}", *theirs, *_cells(result))
    groups: dict[str, list[float]] = {}
    for row, ratio in ratios.items():
        kind = f"{row.shape.family} {row.shape.formats}"
        part = "up to" if row.tokens <= _MOST_DECODE_TOKENS else "beyond"
        names = [kind, f"{kind}, {part} {_MOST_DECODE_TOKENS} tokens"]
        if row.shape.family == "moe" and row.tokens >= LONG_PREFILL:
            names = [f"{kind}, long prefills apart"]
        for name in names:
            groups.setdefault(name, []).append(ratio)
    for name, own in sorted(groups.items()):
        print(
            f"{name}: {len(own)} rows, {statistics.geometric_mean(own):.3f} of aiter's time in "
            f"the geometric mean, {min(own):.2f} to {max(own):.2f}"
        )
    return ratios


def sweep(rows: Sequence[Row], **how: bool) -> None:
    """What one more token costs, beside what it adds to the floor."""
    table, steps = _table(rows, "ours", "one more", "step", "floor's step", "floor", "/ floor"), {}
    for row, each in _modellers(rows):
        before, after = (each.result(row.tokens + more, **how) for more in (0, 1))
        steps[row] = after.microseconds / before.microseconds
        numbers = before.microseconds, after.microseconds, steps[row]
        texts = (f"{number:.2f}" for number in (*numbers, after.floor_us / before.floor_us))
        table.row(row.shape, row.tokens, *texts, *_cells(after))
    worst = max(steps, key=steps.__getitem__)
    print(f"The steepest step is {steps[worst]:.2f}, past {worst.tokens} tokens of {worst.shape}")


def profile(rows: Sequence[Row], **how: bool) -> None:
    for row, each in _modellers(rows):
        _, estimate = each.estimate(row.tokens, profile=True, **how)
        print(f"{row.shape}, {row.tokens} tokens: {estimate.microseconds:.2f} us modelled")
        for launch in estimate.launches:
            lines = describe(launch, Origins(each.catalog).locate)
            print(*(f"  {line}" for line in lines), sep="\n", end="\n\n", flush=True)


def _counts(text: str) -> list[int]:
    if not all(part.strip().isdecimal() and int(part) for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of counts, such as 1,64,4096")
    return [int(part) for part in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.serving",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    table = Path(os.environ.get("WAVESMITH_TEST_DATA", "."), "serving_grid.csv")
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="only shapes whose text has all of these")
    add("--grid", type=Path, default=table, metavar="CSV", help="another table")
    add("--aiter", type=Path, metavar="DIR", help="a checkout of aiter, for further rows")
    add("--tokens", type=_counts, metavar="N,N", help="in place of the table's counts")
    add("--activations", metavar="FORMAT", help="in place of the table's format")
    add("--skewed", action="store_true", help="MoE's routing by Zipf's law; MLA's lengths ragged")
    add("--sampled", action="store_true", help="model only one XCD of a large GEMM or MoE")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--cliffs", action="store_true", help="the cost of one more token, past powers of two")
    add("--profile", action="store_true", help="as `generate.py report --profile`")
    add("--plot", type=Path, metavar="FILE", help="time over aiter's against tokens")
    return parser


def _run(options: argparse.Namespace) -> None:
    if not options.grid.is_file():
        raise UserError(f"there is no {options.grid}; set WAVESMITH_TEST_DATA to its folder")
    rows = grid.read_grid(options.grid)
    rows += read_tables(options.aiter, rows) if options.aiter else []
    rows = grid.matching(rows, options.words)
    if not rows:
        raise UserError(f"no row of {options.grid} matches {' '.join(options.words)!r}")
    if options.activations:
        rows = grid.with_activations(rows, options.activations)
    if options.tokens or options.cliffs:
        rows = grid.at_tokens(rows, options.tokens or _CLIFF_TOKENS)
    print(_LEGEND)
    for shape in dict.fromkeys(row.shape for row in rows if not is_covered(row.shape)):
        print(f"Not covered, as we lack its format: {shape}")
    if not (rows := [row for row in rows if is_covered(row.shape)]):
        return
    command = sweep if options.cliffs else profile if options.profile else compare
    ratios = command(rows, skewed=options.skewed, sampled=options.sampled)
    if options.plot:
        if not ratios:
            raise UserError("none of these rows has a time of aiter's, so there is nothing to plot")
        from .plot import plot

        plot(ratios, options.plot)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    try:
        _run(parser.parse_args(arguments))
    except UserError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
