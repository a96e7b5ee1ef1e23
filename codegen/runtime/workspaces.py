"""Memory that outlives a call: each stream's counters and scratch, and each graph's counters."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import torch

MOST_SCRATCH_BYTES = 16 << 20  # that is worth keeping for each stream
_MIN_COUNTERS = 4096
_STOCK_COUNTERS = 512 * _MIN_COUNTERS  # 8 MiB, enough for 512 graphs


@dataclass(frozen=True, slots=True)
class _Workspace:
    count: int
    scratch_bytes: int
    tensors: tuple[torch.Tensor, torch.Tensor]  # counters and scratch of those sizes


class Workspaces:
    """Those of one GPU. Kernels on a stream take turns, so they can share counters and scratch."""

    def __init__(
        self,
        device: torch.device,
        allocate: Callable[[tuple[int], torch.dtype], torch.Tensor],
        capture_id: Callable[[int], int],
    ) -> None:
        self._device, self._allocate, self._capture_id = device, allocate, capture_id
        self._eager: dict[int, _Workspace] = {}  # by stream
        self._captured: dict[int, tuple[int, torch.Tensor]] = {}  # stream -> capture id, counters
        self._stock: torch.Tensor | None = None
        self._lock = threading.Lock()

    def get(self, stream: int, count: int, scratch_bytes: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Counters and scratch of at least these sizes, for one launch on the current `stream`."""
        if stream and (capture := self._capture_id(stream)):  # The default one cannot be captured.
            with self._lock:
                counters = self._graph_counters(stream, capture, count)
            return counters, self._allocate((scratch_bytes,), torch.uint8)
        kept = self._eager.get(stream)
        if kept is None or kept.count < count or kept.scratch_bytes < scratch_bytes:
            with self._lock:
                kept = self._outside_pools(lambda: self._grow(stream, count, scratch_bytes))
        return kept.tensors

    def _graph_counters(self, stream: int, capture: int, count: int) -> torch.Tensor:
        """A graph can be replayed on any stream, so it gets its own, zeroed beforehand."""
        owner, counters = self._captured.get(stream, (0, None))
        if counters is not None and owner == capture and len(counters) >= count:
            return counters
        size = max(count, _MIN_COUNTERS)
        if self._stock is None or len(self._stock) < size:
            return self._zeros(count)  # This is the graph's own memory, so it must not be kept.
        counters, self._stock = self._stock[:size], self._stock[size:]
        self._captured[stream] = capture, counters
        return counters

    def _grow(self, stream: int, count: int, scratch_bytes: int) -> _Workspace:
        if self._stock is None:
            self._stock = self._zeros(_STOCK_COUNTERS)
        counters, scratch = self._eager[stream].tensors if stream in self._eager else (None, None)
        if counters is None or len(counters) < count:
            counters = self._zeros(max(count, _MIN_COUNTERS))
        if scratch is None or len(scratch) < scratch_bytes:
            scratch = self._allocate((scratch_bytes,), torch.uint8)
        kept = self._eager[stream] = _Workspace(len(counters), len(scratch), (counters, scratch))
        return kept

    def _zeros(self, count: int) -> torch.Tensor:
        return self._allocate((count,), torch.int32).zero_()

    def _outside_pools(self, make: Callable[[], _Workspace]) -> _Workspace:
        """Calls `make` on this stream, but in another thread.

        This one may be allocating from a pool whose owner will reuse all of it, as it is while
        torch.compile warms a function up for a graph.
        """
        stream = torch.cuda.current_stream(self._device)
        made: Future[_Workspace] = Future()

        def work() -> None:
            try:
                torch.cuda.set_stream(stream)
                made.set_result(make())
            except Exception as error:
                made.set_exception(error)

        threading.Thread(target=work).start()
        return made.result()
