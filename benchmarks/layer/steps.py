"""The calls of one decode step, each with its compulsory bytes and its time."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from codegen.harness.timing import pure_read, time_on_gpu
from codegen.model import MI355X, Recording, floor_us
from examples.decode_layer.layer import Batch, Layer
from examples.decode_layer.loading import Weights
from examples.decode_layer.model import PAGE_SIZE, Model
from examples.decode_layer.watching import Call, Watched

_FIRST = ["norm", "down projection", "latent norms", "up projection", "absorb, RoPE, cache"]
_SPARSE = ["head weights", "indexer's cache", "logits", "top-k"]
_LAST = [
    "attention",
    "values",
    "output projection",
    "norm",
    "router's logits",
    "routing",
    "experts",
]


@dataclass(frozen=True)
class Step:
    name: str
    launches: int
    bytes: int  # Its operands and results; of a cache or the experts, only those that it needs.
    microseconds: float

    @property
    def floor_us(self) -> float:
        """On an MI355X."""
        return floor_us(self.bytes) + (self.launches - 1) * MI355X.launch_ns / 1000


@dataclass(frozen=True)
class Timing:
    device: str
    requests: int
    steps: list[Step]
    microseconds: float
    baseline_us: float  # Modelled: the sum of the floors. Measured: a read of the same bytes.

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Timing":
        return cls(**row | {"steps": [Step(**step) for step in row["steps"]]})

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


class Case:
    """Requests of one length, with random caches and pages in no order."""

    def __init__(
        self, kernels: ModuleType, model: Model, weights: Weights, requests: int, context: int
    ) -> None:
        self.kernels, self.requests, self.context = kernels, requests, context
        device, pages = weights.router.device, requests * -(-context // PAGE_SIZE)
        torch.manual_seed(0)
        self.layer = layer = Layer(kernels, model, weights, pages)
        page = torch.randn(layer.kv.shape[1:], device=device) * 32
        layer.kv[:] = page.to(layer.kv.dtype)
        if layer.kv_block_scales is not None:
            layer.kv_block_scales.fill_(125)
        if model.index_heads and device.type == "cuda":
            keys = torch.randn(pages * PAGE_SIZE, 128, device=device).to(torch.float8_e4m3fn)
            layer.index_cache[:, : PAGE_SIZE * 128] = keys.view(torch.uint8).view(pages, -1)
            layer.index_cache[:, PAGE_SIZE * 128 :].view(torch.float32).fill_(1)
        page_table = torch.randperm(pages, device=device).view(requests, -1).int()
        self.batch = Batch.of(torch.full([requests], context - 1, device=device), page_table)
        self.inputs = torch.randn(2, requests, model.hidden, device=device).bfloat16()

    def modelled(self) -> Timing:
        recording = Recording()

        def record(name: str, function: Callable[[], Any]) -> Any:
            results = []
            recording.call(self.kernels, lambda: results.append(function()))
            if name in ("bf16_gemm", "indexer_logits"):
                results[0].normal_()  # The model's products give zeros, and these steer choices.
            return results[0]

        calls = self._calls(Watched(self.kernels, record))
        launches = [len(self._rehearse(call.function)) for call in calls]
        times = iter(launch.microseconds for launch in recording.estimate().launches)
        steps = self._steps(calls, launches, [sum(next(times) for _ in range(n)) for n in launches])
        total, floors = (
            sum(getattr(s, key) for s in steps) for key in ("microseconds", "floor_us")
        )
        return Timing("MI355X, modelled", self.requests, steps, total, floors)

    def measured(self) -> Timing:
        """A step's time is what it adds to a graph of those before it."""
        device, calls = self.inputs.device, self._calls(Watched(self.kernels))
        ends = [
            time_on_gpu(lambda n=n: self._run_first(n), device) for n in range(1, len(calls) + 1)
        ]
        times = [end - start for start, end in zip([0, *ends], ends, strict=False)]
        steps = self._steps(calls, [len(self._rehearse(call.function)) for call in calls], times)
        read = time_on_gpu(
            pure_read(self.kernels, sum(step.bytes for step in steps), device), device
        )
        name = f"{torch.cuda.get_device_name(device)}, measured"
        return Timing(name, self.requests, steps, ends[-1], read)

    def _run_first(self, count: int) -> None:
        def run(name: str, function: Callable[[], Any]) -> Any:
            is_timed = len(watched.calls) < count
            return (
                function() if is_timed else self.kernels._runtime.recording.Rehearsal().of(function)
            )

        watched = Watched(self.kernels, run)
        self._calls(watched)

    def _calls(self, watched: Watched) -> list[Call]:
        self.layer.kernels = watched
        self.layer(*self.inputs, self.batch)
        return watched.calls

    def _rehearse(self, function: Callable[[], Any]) -> list[object]:
        rehearsal = self.kernels._runtime.recording.Rehearsal()
        rehearsal.of(function)
        return rehearsal.launches

    def _steps(self, calls: list[Call], launches: list[int], times: list[float]) -> list[Step]:
        names = [*_FIRST, *(_SPARSE if self.layer.model.index_heads else []), *_LAST]
        rows = zip(names, launches, map(self._bytes, calls), times, strict=True)
        return [Step(*row) for row in rows]

    def _bytes(self, call: Call) -> int:
        layer, model, weights = self.layer, self.layer.model, self.layer.weights
        attended = min(model.index_topk or self.context, self.context)
        rows = {"mla_decode": attended, "indexer_logits": self.context}.get(call.name, 1)
        caches = [layer.kv, layer.kv_block_scales, layer.index_cache]
        used = [(one, self.requests * rows / (len(layer.kv) * PAGE_SIZE)) for one in caches]
        used += [(table, 1 / len(table)) for table in layer.tables]
        if call.name.endswith("_moe"):
            share = len(call.function.args[-1].unique()) / (model.experts + 1)
            used += [(one, share) for one in (*weights.w1, *weights.w2)]
        shares = {one.data_ptr(): share for one, share in used if one is not None}
        tensors = tree_leaves([call.function.args, call.function.keywords, call.result])
        sizes = (t.nbytes * shares.get(t.data_ptr(), 1) for t in tensors if torch.is_tensor(t))
        return round(sum(sizes))
