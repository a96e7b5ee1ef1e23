"""Draws each layer's time as a bar of its steps. It needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps, pyplot

from .steps import Timing


def plot(timings: Sequence[Timing], path: Path) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "layer"}
    devices = list(dict.fromkeys(timing.device for timing in timings))
    names = list(dict.fromkeys(step.name for timing in timings for step in timing.steps))
    colours = dict(zip(names, colormaps["tab20"].colors, strict=False))
    figure = pyplot.figure(figsize=(9, 1.4 + 1.6 * len(devices)), layout="constrained")
    panels = figure.subplots(len(devices), squeeze=False)[:, 0]
    bars = {}
    for device, axes in zip(devices, panels, strict=True):
        for timing in (timing for timing in timings if timing.device == device):
            label, start = f"{timing.requests} request{'s' * (timing.requests > 1)}", 0.0
            for step in timing.steps:
                width, colour = step.microseconds, colours[step.name]
                bars[step.name] = axes.barh(label, width, left=start, color=colour)
                start += width
            (mark,) = axes.plot(timing.baseline_us, label, "k|", markersize=22)
        axes.set_title(f"{device}: microseconds", loc="left", fontsize=10)
        axes.invert_yaxis()
    bars["floors (modelled) or a read (measured)"] = mark
    figure.legend(
        bars.values(),
        bars,
        loc="outside lower center",
        ncols=5,
        frameon=False,
        fontsize=8,
        markerscale=0.4,
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})
