"""Plots our time over aiter's against tokens. It needs matplotlib."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import pyplot, ticker

from codegen.arithmetic import ceil_div

from .grid import Row, Shape

_TITLES = {"gemm": "GEMM", "moe": "MoE", "mla": "MLA"}
_MOST_ACROSS = 3


def _title(shape: Shape) -> str:
    formats = shape.activations + f" x {shape.weights}" * (shape.family != "mla")
    return f"{_TITLES[shape.family]}, {formats}"


def plot(ratios: Mapping[Row, float], path: Path) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "serving"}
    titles = sorted({_title(row.shape) for row in ratios})
    across = min(len(titles), _MOST_ACROSS)
    down = ceil_div(len(titles), across)
    figure = pyplot.figure(figsize=(4 * across, 4.2 * down), layout="constrained")
    for index, title in enumerate(titles):
        axes = figure.add_subplot(down, across, index + 1)
        for shape in dict.fromkeys(row.shape for row in ratios if _title(row.shape) == title):
            points = sorted((row.tokens, r) for row, r in ratios.items() if row.shape == shape)
            label = f"{shape.model}: {', '.join(str(size) for _, size in shape.sizes)}"
            axes.plot(*zip(*points, strict=True), "o-", markersize=3, label=label)
        axes.axhline(1, color="0.5", linewidth=0.8)
        axes.set(
            title=title, xscale="log", xlabel="tokens", ylim=(0, 1.1 * max(1, *ratios.values()))
        )
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axes.legend(frameon=False, fontsize=7, loc="upper center", bbox_to_anchor=(0.5, -0.18))
    figure.supylabel("our time, modelled, over aiter's, published", fontsize="medium")
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})
