"""Compares the layer with transformers' own, over several decode steps on the same seeded weights.

    python -m examples.decode_layer.compare [CONFIG] [--ranks 2] [--tp 8] [--layer 3]

On a GPU all the steps replay one graph, unless there are several ranks. Without one, the kernels
run in the simulator.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from codegen.errors import UserError
from codegen.harness.accuracy import Measurement, relative_l2
from codegen.harness.package import import_package
from codegen.runtime import backend_for
from codegen.simulator import simulate

from . import bounds
from .checkpoint import Weight, random_checkpoint
from .layer import Batch, Layer, Selection
from .loading import Weights
from .model import CONFIGS, PAGE_SIZE, Model, generate
from .watching import Watched

STEPS = 4


class Decoded(NamedTuple):
    """What our layer did in one step, with a row for each request."""

    attention: Tensor
    experts: Tensor
    stream: Tensor
    router_input: Tensor
    expert_ids: Tensor
    slots: Tensor | None  # Of sparse attention.


class Requests:
    """Seeded inputs for a prompt and the steps after it, and pages in no order."""

    def __init__(self, model: Model, prompts: Sequence[int], device: torch.device) -> None:
        random, longest = torch.Generator().manual_seed(1), max(prompts) + STEPS
        self.prompts, self.pages = prompts, len(prompts) * -(-longest // PAGE_SIZE)
        order = torch.randperm(self.pages, generator=random)
        self.page_table = order.view(len(prompts), -1).int().to(device)
        shape = (2, len(prompts), longest, model.hidden)  # Hidden and residual.
        self.inputs = (torch.randn(shape, generator=random) * 0.5).to(device, torch.bfloat16)

    def tokens(self, requests: list[int], positions: list[int]) -> list[Tensor]:
        """Hidden, residual, and the fields of a Batch."""
        where = torch.tensor(positions, device=self.inputs.device)
        return [*self.inputs[:, requests, where], *Batch.of(where, self.page_table[requests])]

    def step(self, step: int) -> list[Tensor]:
        return self.tokens([*range(len(self.prompts))], [length + step for length in self.prompts])

    def selection(self, step: int, topk: int) -> Selection:
        """A random one, for a layer that would take it from an earlier one's indexer."""
        random, rows = torch.Generator().manual_seed(step), []
        for request, length in enumerate(self.prompts):
            positions = torch.randperm(length + step + 1, generator=random)[:topk].tolist()
            rows.append(Batch(*self.tokens([request] * len(positions), positions)[2:]).slots.int())
        slots = torch.stack([F.pad(row, (0, topk - len(row)), value=-1) for row in rows])
        return Selection(slots, (slots >= 0).sum(1).int())


def decode(layer: Layer, requests: Requests, in_graph: bool) -> Iterator[Decoded]:
    for request, length in enumerate(requests.prompts):
        hidden, residual, *batch = requests.tokens([request] * length, [*range(length)])
        layer.fill_caches(hidden, residual, Batch(*batch))
    model, calls = layer.model, layer.kernels
    shares = model.index_topk and not model.index_heads

    def inputs_of(step: int) -> list[Tensor]:
        return [
            *requests.step(step),
            *(requests.selection(step, model.index_topk) if shares else ()),
        ]

    def run() -> None:
        results[:] = layer(
            *inputs[:2], Batch(*inputs[2:6]), Selection(*inputs[6:]) if shares else None
        )

    inputs, results = inputs_of(0), []
    step = _captured(run) if in_graph else run
    for number in range(STEPS):
        for buffer, values in zip(inputs, inputs_of(number), strict=True):
            buffer.copy_(values)
        step()
        norm, (experts, residual, selection) = calls.last("rms_norm"), results
        yield Decoded(
            *(norm.function.args[0].clone(), experts.clone(), experts.float() + residual),
            *(norm.result[0].clone(), calls.last("moe_route").result[1][:, :-1].clone()),
            selection.slots.clone() if selection else None,
        )


def _captured(run: Callable[[], None]) -> Callable[[], None]:
    run()  # Compiles.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def measure(
    model: Model, checkpoint: dict[str, Weight], requests: Requests, ours: list[Decoded], ranks: int
) -> Iterator[Measurement]:
    """Each branch is judged alone, since the residual would hide much of an error in it."""
    from .reference import Reference  # Only one rank needs transformers, which is slow to import.

    reference = Reference(model, checkpoint, requests.inputs.device)
    streams, theirs, missed, chosen = requests.inputs.float().sum(0), [], 0, 0
    caches = [reference.prefill(streams[i, :length]) for i, length in enumerate(requests.prompts)]
    for number, step in enumerate(ours):
        for i, length in enumerate(requests.prompts):
            selection = None if step.slots is None else _positions(step.slots[i], requests, i)
            stream = streams[i, length + number]
            theirs.append(reference.decode(stream, caches[i], step.expert_ids[i], selection))
            if model.index_heads:
                missed += int((~torch.isin(theirs[-1].selection, selection)).sum())
                chosen += len(theirs[-1].selection)

    def both(name: str) -> tuple[Tensor, Tensor]:
        return (
            torch.cat([getattr(step, name) for step in ours]),
            torch.stack([getattr(step, name) for step in theirs]),
        )

    attention, experts, stream = (both(name)[1] for name in ("attention", "experts", "stream"))
    share = float(attention.norm() / (stream - experts).norm())
    errors = [bounds.attention_error(model, ranks), bounds.experts_error(model, ranks, share)]
    whole = torch.hypot(errors[0] * attention.norm(), errors[1] * experts.norm()) / stream.norm()
    for name, error in zip(
        ("attention", "experts", "stream"), [*errors, float(whole)], strict=True
    ):
        yield Measurement(f"{name}, relative L2", relative_l2(*both(name)), bounds.MARGIN * error)
    ids = torch.cat([step.expert_ids for step in ours]).sort().values
    wanted = reference.route(torch.cat([step.router_input for step in ours])).sort().values
    yield Measurement("experts that its router would change", int((ids != wanted).sum()), 0)
    if chosen:
        limit = bounds.MARGIN * bounds.missed_share(model)
        yield Measurement("share of its top-k that ours misses", missed / chosen, limit)


def _positions(slots: Tensor, requests: Requests, request: int) -> Tensor:
    slots = slots[slots >= 0]
    is_page = slots[:, None] // PAGE_SIZE == requests.page_table[request]
    assert is_page.any(1).all() and len(slots.unique()) == len(slots)
    return is_page.int().argmax(1) * PAGE_SIZE + slots % PAGE_SIZE


def run_rank(
    kernels: ModuleType, model: Model, prompts: Sequence[int], rank: int = 0, ranks: int = 1
) -> list[Measurement]:
    """The errors, on the first rank."""
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    checkpoint, requests = random_checkpoint(model, device), Requests(model, prompts, device)
    with torch.cuda.device(device) if gpus else simulate(kernels):
        weights = Weights(kernels, model.share(ranks), checkpoint, rank, ranks)
        all_reduce = dist.all_reduce if ranks > 1 else lambda partial: None
        layer = Layer(Watched(kernels), model.share(ranks), weights, requests.pages, all_reduce)
        ours = list(decode(layer, requests, in_graph=gpus > 0 and ranks == 1))
    return list(measure(model, checkpoint, requests, ours, ranks)) if rank == 0 else []


def _process(rank: int, ranks: int, model: Model, prompts: Sequence[int], folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        if ranks > 1:  # nccl is RCCL on ROCm, and wants a GPU for each rank.
            backend = "nccl" if torch.cuda.device_count() >= ranks else "gloo"
            dist.init_process_group(
                backend, (folder / "store").as_uri(), rank=rank, world_size=ranks
            )
            stack.callback(dist.destroy_process_group)
        results = run_rank(import_package(folder / "kernels"), model, prompts, rank, ranks)
    for one in results:
        verdict = "ok" if one.passed else "FAILED"
        print(f"{one.metric:<40} {one.error:<8.3g} limit {one.limit:<8.3g} {verdict}")
    if not all(one.passed for one in results):
        sys.exit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", nargs="?", type=Path, default=CONFIGS / "small.json")
    parser.add_argument("--ranks", type=int, default=1, help="processes that divide the layer")
    parser.add_argument("--tp", type=int, default=1, help="take one rank's share as the model")
    parser.add_argument("--kv-dtype", choices=["bf16", "fp8_e4m3", "mxfp4"], default="fp8_e4m3")
    parser.add_argument("--layer", type=int, default=0, help="of a model that shares selections")
    parser.add_argument("--prompts", type=int, nargs="+", default=[62, 3, 90], help="their lengths")
    options = parser.parse_args(arguments)
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    target = backend_for(torch.device("cuda")).target if gpu else "gfx950"
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = Model.read(options.config, options.kv_dtype, options.layer).share(options.tp)
            generate(model.share(options.ranks), target, Path(folder))
        except UserError as error:
            parser.error(str(error))
        print(
            f"{options.config.name}, ranks: {options.ranks}, on {gpu or 'the simulator'}",
            flush=True,
        )
        job = (options.ranks, model, options.prompts, Path(folder))
        if options.ranks == 1:
            _process(0, *job)
        else:
            torch.multiprocessing.spawn(_process, job, nprocs=options.ranks)


if __name__ == "__main__":
    main()
