"""The launches of the fused MoE layer, and the scratch memory between them."""

from typing import Any

import torch

from .._device.interface import BLOCK_ELEMS, SCALE_TILE_BLOCKS
from .._runtime import Argument, Backend, Launch
from .._runtime.table import Kernel
from . import down_grid, interface
from .interface import SORT_THREADS
from .kernels import Plan, Tier
from .operands import MOST_BYTES
from .sort import ceil_div, sort_lds_bytes, sorter_spans


class Call:
    """One call on checked arguments, with at least one token. `problem.hpp` has the terms."""

    def __init__(
        self,
        backend: Backend,
        kernel: Kernel[Plan],
        x: torch.Tensor,
        x_scale: torch.Tensor | None,
        ids: torch.Tensor,
        weights: torch.Tensor,
        mask: torch.Tensor | None,
        experts: int,
        local_tokens: torch.Tensor | None,
        limit: float,
    ) -> None:
        self.backend, self.kernel, self.plan, spec = backend, kernel, kernel.plan, kernel.spec
        self.early = False  # The first launch cannot know what ran before it.
        self.tokens = tokens = len(x)
        self.tier_name, self.tier = self.plan.tier(tokens)
        self.down_name, self.down_tier = self.plan.down_tier(tokens)
        self.windows = 1 if self.down_tier.grouped else ceil_div(tokens, self.plan.window_tokens)
        most, may_be_thin = self.plan.window_tokens, self.plan.xcds and self.windows > 1
        thin = may_be_thin and down_grid.is_thin(tokens % most, spec["top_k"], experts)
        self.full_windows = self.windows - 1 if thin else self.windows
        self.window_tokens = most if thin else ceil_div(tokens, self.windows)
        self.x, self.given_scales, self.limit = x, x_scale, limit
        self.x_row_bytes = x.element_size() * (x.stride(0) if tokens > 1 else x.shape[1])
        is_operand = spec["x_dtype"] == spec["a_dtype"] == "bf16"
        self.stores_x = not is_operand or self.plan.row_multiple > 1
        self.hidden, self.intermediate = (  # Without padding, in whole blocks.
            spec[size] - spec[f"{size}_pad"] // BLOCK_ELEMS * BLOCK_ELEMS
            for size in ("hidden", "intermediate")
        )

        self.experts, self.choices = experts, tokens * spec["top_k"]
        self.h, self.h_scales = self._activations(
            self.choices, self.intermediate, spare_bits=16 * self.plan.shares_h_scales
        )
        maps = any(isinstance(tier, Tier) and tier.grouped for tier in self.plan)  # `map_choice`
        self.routes = backend.scratch(
            (self.choices * (1 + maps), interface.ROUTE_WORDS), torch.int32
        )
        window_choices = self.window_tokens * spec["top_k"]
        self.down_lists = self._lists(self.windows, window_choices, self.down_tier.down_rows)
        self.sorting: dict[str, Any] = dict(  # What the first launch takes, whichever it is.
            ids=ids,
            weights=weights,
            mask=mask,
            wide_ids=int(ids.dtype == torch.int64),
            local_tokens=local_tokens,
            x=x,
            x_row_bytes=self.x_row_bytes,
            tokens=tokens,
            experts=experts,
            down_rows=self.down_tier.down_rows,
            down_lists=self.down_lists,
            routes=self.routes,
        )

    def prepare(self) -> None:
        shape, rows = (self.tokens, self.hidden), self.tier.gate_up_rows
        self.x_codes, self.x_scales = self._activations(*shape) if self.stores_x else (self.x, None)
        self.gate_up_list = self._lists(1, self.choices, rows)
        common: dict[str, Any] = self.sorting | dict(
            gate_up_rows=rows,
            gate_up_list=self.gate_up_list,
            given_scales=self.given_scales,
            x_codes=self.x_codes,
            x_scales=self.x_scales,
        )
        octets = self.tokens * self.hidden // 8 * self.stores_x
        quantizers = ceil_div(octets, self.plan.octets * SORT_THREADS)
        if self.tokens <= self.plan.few_tokens:
            workgroups = interface.FEW_LISTS + ceil_div(self.choices, interface.FEW_CHOICES)
            few = interface.PrepareFewArguments(**common)
            return self._run("prepare_few", (workgroups + quantizers, 1, 1), SORT_THREADS, 0, few)
        sorters, span = sorter_spans(self.choices)
        arguments = interface.PrepareArguments(
            **common,
            sorters=sorters,
            span=span,
            windows=self.windows,
            window_tokens=self.window_tokens,
            list_stride=self.down_lists.shape[1],
        )
        entry = "prepare"
        if self.plan.row_multiple > 1:  # sm_90 has a form for many tokens, and one for usual calls.
            if self.tokens > interface.MANY_TOKENS:
                octets = self.x_codes.numel() // 16  # With the rows' padding.
                quantizers = ceil_div(octets, interface.MANY_OCTETS * SORT_THREADS)
            elif not arguments.wide_ids and arguments.local_tokens is None:
                entry = "prepare_plain"
        grid = (sorters + 1 + self.windows + quantizers, 1, 1)
        self._run(entry, grid, SORT_THREADS, sort_lds_bytes(self.backend), arguments)

    def gate_up(self, w1: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None) -> None:
        common: dict[str, Any] = dict(
            list=self.gate_up_list,
            w1=w1,
            w1_scales=scales,
            bias=bias,
            routes=self.routes,
            x=self.x_codes,
            x_scales=self.x_scales,
            tokens=self.tokens,
            h=self.h,
            x_row_bytes=self.x_codes.shape[1] if self.stores_x else self.x_row_bytes,
            h_scales=self.h_scales,
            limit=self.limit,
        )
        if not (count := self.tier.partials):
            return self._run_gate_up(
                interface.GateUpArguments(**common, counters=self._h_counters())
            )
        common |= self._workspace(count, self.tier.gate_up_rows)
        self._run_gate_up(interface.StreamKGateUpArguments(**common))

    def sorting_gate_up(
        self, w1: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None
    ) -> None:
        """Does the work of `prepare` and `gate_up` in one launch."""
        common: dict[str, Any] = self.sorting | dict(
            w1=w1, w1_scales=scales, bias=bias, h=self.h, h_scales=self.h_scales, limit=self.limit
        )
        if not (count := self.tier.partials):
            return self._run_gate_up(
                interface.SortingGateUpArguments(**common, counters=self._h_counters())
            )
        x_codes, x_scales = self._activations(self.tokens, self.hidden)
        common |= dict(given_scales=self.given_scales, x_codes=x_codes, x_scales=x_scales)
        common |= self._workspace(count, self.tier.gate_up_rows, more_counters=1)
        self._run_gate_up(interface.StreamKSortingGateUpArguments(**common))

    def down(
        self, w2: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        if self.down_tier.grouped:
            return self._grouped_down(w2, scales, bias, out)
        common: dict[str, Any] = dict(
            lists=self.down_lists,
            list_stride=self.down_lists.shape[1],
            tokens=self.tokens,
            window_tokens=self.window_tokens,
            w2=w2,
            w2_scales=scales,
            bias=bias,
            routes=self.routes,
            h=self.h,
            h_scales=self.h_scales,
            out=out,
        )
        tier, windows, xcds = self.down_tier, self.windows, self.plan.xcds
        if not xcds:
            grid = (tier.down_workgroups, windows, 1)
            return self._run_down(grid, interface.DownArguments(**common))
        band, splits = down_grid.band_of(tier, self.full_windows), self._down_splits()
        common |= dict(windows=windows, band=band, splits=splits, partials=None, counters=None)
        if splits > 1:
            shape = (self.tokens + windows * down_grid.SPARE_ROWS, splits, out.shape[1])
            common["partials"] = self.backend.scratch(shape, torch.float32)
            panels = windows * out.shape[1] // interface.PANEL_COLUMNS
            waves = tier.down_threads // down_grid.WAVE_LANES
            common["counters"] = self.backend.counters(panels * waves)
        grid = (xcds * band, tier.down_workgroups // xcds * splits, ceil_div(windows, band))
        self._run_down(grid, interface.SplitDownArguments(**common))

    def _grouped_down(
        self, w2: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        products = self.backend.scratch((self.choices, out.shape[1]), torch.float32)
        common: dict[str, Any] = dict(list=self.down_lists, products=products, rows=self.choices)
        own: dict[str, Any] = dict(
            **common, h=self.h, h_scales=self.h_scales, w2=w2, w2_scales=scales, bias=bias
        )
        grid = (self.down_tier.down_workgroups, 1, 1)
        if count := self.down_tier.partials:
            own |= self._workspace(count, self.down_tier.down_rows)
            self._run_down(grid, interface.StreamKDownArguments(**own))
        else:
            self._run_down(grid, interface.GroupedDownArguments(**own))
        sums = interface.CombineArguments(**common, routes=self.routes, out=out)
        grid = (self.tokens * ceil_div(out.shape[1], interface.COMBINE_COLUMNS), 1, 1)
        self._run(f"combine_{self.down_name}", grid, interface.COMBINE_COLUMNS // 4, 0, sums)

    def _workspace(self, partials: int, rows: int, more_counters: int = 0) -> dict[str, Any]:
        """For Stream-K."""
        values = self.backend.scratch((partials, rows, 2 * interface.PANEL_COLUMNS), torch.float32)
        return dict(partials=values, counters=self.backend.counters(partials + more_counters))

    def _down_splits(self) -> int:
        """The best for even routing."""
        spec, tokens = self.kernel.spec, self.window_tokens
        if spec["batch_invariant"]:
            return 1
        choices = tokens * spec["top_k"] * spec["experts"] // self.experts  # That a mask leaves.
        m_tiles = max(min(choices, spec["experts"]), choices // self.down_tier.down_rows)
        k_tile = interface.STEP_ELEMS * (2 if spec["w_dtype"] == "mxfp4" else 1)
        k_tiles = ceil_div(self.intermediate, k_tile)
        units = self.plan.gate_up_workgroups
        windows = self.full_windows
        return down_grid.splits_of(self.down_tier, units, windows, tokens, m_tiles, k_tiles)

    def _run_down(self, grid: tuple[int, int, int], arguments: tuple[Argument, ...]) -> None:
        entry, tier = f"down_{self.down_name}", self.down_tier
        self._run(entry, grid, tier.down_threads, tier.down_lds, arguments)

    def _run_gate_up(self, arguments: tuple[Argument, ...]) -> None:
        entry, grid = f"gate_up_{self.tier_name}", (self.plan.gate_up_workgroups, 1, 1)
        self._run(entry, grid, self.tier.gate_up_threads, self.tier.gate_up_lds, arguments)

    def _run(
        self,
        entry: str,
        grid: tuple[int, int, int],
        threads: int,
        lds_bytes: int,
        arguments: tuple[Argument, ...],
    ) -> None:
        source, symbol = self.kernel.source, f"{self.kernel.name}_{entry}"
        self.backend.run(Launch(source, symbol, grid, threads, lds_bytes, arguments, self.early))
        self.early = True

    def _h_counters(self) -> torch.Tensor | None:
        """One for each group of h in each M tile. A sorting gate_up may halve the M tiles."""
        if not self.plan.shares_h_scales:
            return None
        m_tiles = self._most_m_tiles(self.choices, self.tier.gate_up_rows >> self.tier.sorts)
        return self.backend.counters(m_tiles * self.intermediate // interface.STEP_ELEMS)

    def _activations(
        self, rows: int, width: int, spare_bits: int = 0
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Values and their scales."""
        width += -width % self.plan.row_multiple
        row_bytes = width * (self.plan.operand_bits + spare_bits) // 8
        if rows * row_bytes > MOST_BYTES:
            raise ValueError(
                f"{self.tokens} tokens need {rows * row_bytes} bytes of activations, "
                "past the limit of 2 GiB; split the batch"
            )
        values = self.backend.scratch((rows, row_bytes), torch.uint8)
        if self.plan.operand_bits == 16 and self.kernel.spec["w_dtype"] == "mxfp4":
            return values, None
        k_tiles = ceil_div(width // BLOCK_ELEMS, SCALE_TILE_BLOCKS)
        return values, self.backend.scratch((k_tiles, rows, SCALE_TILE_BLOCKS), torch.uint8)

    def _lists(self, count: int, choices: int, most_rows: int) -> torch.Tensor:
        """Tile lists, each with room for a header and the most M tiles that `choices` can make."""
        entries = 1 + self._most_m_tiles(choices, most_rows)
        return self.backend.scratch((count, entries, interface.ENTRY_WORDS), torch.int32)

    def _most_m_tiles(self, choices: int, most_rows: int) -> int:
        return min(choices, self.experts + choices // most_rows)
