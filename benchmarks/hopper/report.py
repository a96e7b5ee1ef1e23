"""Results as tables and as a plot. A ratio is a peer's time over ours: above 1 we are faster."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from .cases import CUBLAS, HUMMING, OURS


class Result(NamedTuple):
    table: str
    label: str
    times: dict[str, float]  # In microseconds, by entrant.
    errors: dict[str, float]

    def ratios(self) -> dict[str, float]:
        return {name: time / self.times[OURS] for name, time in self.times.items() if name != OURS}


def _by_table(results: Sequence[Result]) -> dict[str, list[Result]]:
    tables = dict.fromkeys(result.table for result in results)
    return {table: [result for result in results if result.table == table] for table in tables}


def tables(results: Sequence[Result]) -> Iterator[str]:
    """The lines of a Markdown table for each kind of work."""
    for table, rows in _by_table(results).items():
        peers = list(rows[0].ratios())
        yield f"\n| {table} | {OURS} |" + "".join(f" {peer} | ratio |" for peer in peers)
        yield "|---" * (2 + 2 * len(peers)) + "|"
        for row in rows:
            cells = "".join(f" {row.times[p]:.1f} | {r:.2f} |" for p, r in row.ratios().items())
            yield f"| {row.label} | {row.times[OURS]:.1f} |{cells}"
        means = (geometric_mean(row.ratios()[peer] for row in rows) for peer in peers)
        yield "| geometric mean | |" + "".join(f" | {mean:.2f} |" for mean in means)
        if {HUMMING, CUBLAS} <= set(peers):
            closest = (min(row.ratios()[peer] for peer in (HUMMING, CUBLAS)) for row in rows)
            yield f"\nBeside the faster of {HUMMING} and {CUBLAS}: {geometric_mean(closest):.2f}"
        worst = (f"{name} {max(row.errors[name] for row in rows):.4f}" for name in rows[0].errors)
        yield f"\nLargest relative L2 error: {', '.join(worst)}"


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """A line of the plot for each table, and a mark for each of its rows and peers."""
    import matplotlib.pyplot as plt

    lines = list(_by_table(results))
    peers = list(dict.fromkeys(peer for result in results for peer in result.ratios()))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "wavesmith"})
    figure, axes = plt.subplots(figsize=(7, 1.5 + 0.35 * len(lines)), layout="constrained")
    for n, peer in enumerate(peers):
        own = [result for result in results if peer in result.times]
        heights = [lines.index(result.table) + 0.2 * (n - (len(peers) - 1) / 2) for result in own]
        axes.plot([result.ratios()[peer] for result in own], heights, "|", label=peer)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(lines)), lines)
    axes.invert_yaxis()
    axes.set(title=title, xlabel="the peer's time over ours; above 1 we are faster")
    figure.legend(loc="outside lower center", ncols=max(len(peers), 1))
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
