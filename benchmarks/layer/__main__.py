"""Times one rank's decode layer, step by step: on this machine's GPU, or else in the model.

python -m benchmarks.layer --save h100.json                        # on a GPU
python -m benchmarks.layer --beside h100.json --plot docs/layer.svg
"""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path

import torch

from codegen.errors import UserError
from codegen.runtime import backend_for
from codegen.simulator import simulate
from examples.decode_layer.checkpoint import random_checkpoint
from examples.decode_layer.loading import Weights
from examples.decode_layer.model import CONFIGS, Model, generate

from .steps import Case, Timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", nargs="?", type=Path, default=CONFIGS / "deepseek_r1_mxfp4.json")
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--context", type=int, default=8192, help="the tokens of each request")
    parser.add_argument("--kv-dtype", choices=["bf16", "fp8_e4m3", "mxfp4"], default="fp8_e4m3")
    parser.add_argument("--save", type=Path, help="write the times to this JSON file")
    parser.add_argument("--plot", type=Path, help="draw them to this image; needs matplotlib")
    parser.add_argument("--beside", type=Path, help="saved times to draw too")
    options = parser.parse_args()
    try:
        timings = _time(Model.read(options.config, options.kv_dtype).share(options.tp), options)
    except UserError as error:
        parser.error(str(error))
    if options.save:
        options.save.write_text(json.dumps([timing.to_json() for timing in timings]))
    if options.plot:
        from .plot import plot

        saved = json.loads(options.beside.read_text()) if options.beside else []
        plot([*timings, *map(Timing.from_json, saved)], options.plot)


def _time(model: Model, options: argparse.Namespace) -> list[Timing]:
    on_gpu, timings = torch.cuda.is_available(), []
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    with tempfile.TemporaryDirectory() as folder:
        kernels = generate(model, backend_for(device).target if on_gpu else "gfx950", Path(folder))
        with contextlib.nullcontext() if on_gpu else simulate(kernels):
            weights = Weights(kernels, model, random_checkpoint(model, device), 0, 1)
            for requests in options.requests:
                case = Case(kernels, model, weights, requests, options.context)
                timings.append(case.measured() if on_gpu else case.modelled())
                _print(timings[-1], on_gpu)
    return timings


def _print(timing: Timing, on_gpu: bool) -> None:
    launches = sum(step.launches for step in timing.steps)
    baseline = "a read of the same bytes" if on_gpu else "the sum of their floors"
    print(
        f"\n{timing.device}, requests: {timing.requests}. {launches} launches take "
        f"{timing.microseconds:.1f} us, {timing.microseconds / timing.baseline_us:.2f} times "
        f"{baseline} ({timing.baseline_us:.1f})"
    )
    print(f"{'step':<22}{'MB':>8}{'us':>8}" + f"{'floor':>8}" * (not on_gpu))
    for step in timing.steps:
        row = f"{step.name:<22}{step.bytes / 1e6:8.2f}{step.microseconds:8.1f}"
        print(row + f"{step.floor_us:8.1f}" * (not on_gpu), flush=True)


if __name__ == "__main__":
    main()
