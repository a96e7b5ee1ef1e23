"""Finds the kernel for a checked GEMM call, and launches it."""

import bisect
import contextlib
from typing import Any

import torch

from .._device.interface import BLOCK_ELEMS as BLOCK
from .._device.interface import FP8_CHUNK_ELEMS, QUANTIZE_THREADS, QuantizeRowsArguments
from .._device.mxfp4 import FLOAT_DTYPES, launch_mxfp4, row_bytes, shuffled_scales_shape
from .._runtime import Backend, Launch, backend_for, checks
from .._runtime.table import Kernel
from .interface import (
    COUNTER_STRIDE,
    COUNTER_THREADS,
    IN_ORDER,
    ONE_DOWN,
    PREPARE_LDS_BYTES,
    PREPARE_THREADS,
    LinearArguments,
    PrepareArguments,
)
from .kernels import KERNELS, Plan, Tiling
from .operands import GROUP, MOST_SCALE_BYTES, Operand, check_results

_STEP, _PATCH_ROWS = 128, 8  # What one wave prepares.
_MOST_BANDS = 2**16 - 1
_MOST_DOWN = 2**20  # Leaves room in `partition` for those that fill the last round.


def multiply(
    a: Operand,
    b: Operand,
    keys: dict[str, Any],
    *,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    out_dtype: str | None,
    batch_invariant: bool,
    plain_a_scale: bool = False,
) -> torch.Tensor:
    """`keys` are those of the spec that describe the operands."""
    m, n, k = a.data.shape[0], keys["n"], keys["k"]
    out_dtype = check_results(out, bias, out_dtype, a.data, n)
    tensors = {"a": a.data, "b": b.data, "b_scale": b.scales, "a_scale": a.scales}
    backend = backend_for(checks.common_device(**tensors, bias=bias, out=out))
    keys = {"n": n, "k": k, **KERNELS.defaults, **keys, "bias": bias is not None}
    keys |= {"out_dtype": out_dtype, "batch_invariant": bool(batch_invariant)}
    kernel, only_span = _choose(backend.target, keys)

    if out is None:
        out = backend.output((m, n), FLOAT_DTYPES[out_dtype])
    if m == 0:
        return out
    parts = [(a, out)]
    for edge, last in () if only_span or plain_a_scale else kernel.plan.tails:
        if edge < m <= last:
            head = Plan.head(edge)
            parts = [(a.rows(rows), out[rows]) for rows in (slice(head), slice(head, None))]
    for part, results in parts:
        names = list(Plan.ranges(plain_a_scale))
        index = min(bisect.bisect_left(kernel.plan.ends, len(results)), len(names) - 1)
        span = only_span or names[index]
        _launch(backend, kernel, span, part, b, bias, results, batch_invariant, plain_a_scale)
    return out


def _launch(
    backend: Backend,
    kernel: Kernel[Plan],
    span: str,
    a: Operand,
    b: Operand,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    batch_invariant: bool,
    plain_a_scale: bool,
) -> None:
    """The tiling of one range of M, after any launch that it needs to convert `a`."""
    (m, n), k = out.shape, kernel.spec["k"]
    tiling: Tiling = getattr(kernel.plan, span)
    index = Plan._fields.index(span)
    if is_prepared := kernel.plan.prepared[index] > 0:
        grid, down, partition = _prepared_grid(backend, kernel.plan, index, m, n, k)
        a = _prepared(backend, kernel, a)
    elif kernel.plan.elastic[index]:
        grid, down, rows = _elastic_grid(backend, kernel.plan, tiling, m, n, k)
        partition = down * ONE_DOWN + bool(batch_invariant) * IN_ORDER + rows
    else:
        grid, down, partition = _fixed_grid(kernel.plan, tiling, m, n, k), -(-m // tiling.rows), 0
    partials = counters = None
    if tiling.splits > 1 and not kernel.plan.clusters:
        partials, counters = _split_k_workspace(backend, tiling, down, n)
    if _quantizes(kernel) and not (tiling.fused or is_prepared):
        a = quantized(backend, kernel, a.data)
    arguments = LinearArguments(
        a=a.data,
        a_scale=a.scales,
        b=b.data,
        b_scale=b.scales,
        out=out,
        m=m,
        a_stride=row_bytes("a", a.data),
        out_stride=row_bytes("out", out),
        partition=partition,
        a_scale_row_stride=a.scale_strides[0],
        a_scale_block_stride=a.scale_strides[1],
        b_scale_row_stride=b.scale_strides[0],
        b_scale_block_stride=b.scale_strides[1],
        bias=bias,
        partials=partials,
        counters=counters,
    )
    symbol = f"{kernel.name}_{span}{'_plain' * plain_a_scale}"
    sizes = grid, tiling.threads, tiling.lds_bytes
    backend.run(Launch(kernel.source, symbol, *sizes, arguments, starts_early=is_prepared))


def _quantizes(kernel: Kernel[Plan]) -> bool:
    spec = kernel.spec
    are_floats = spec["a_dtype"] in FLOAT_DTYPES, spec["b_dtype"] in FLOAT_DTYPES
    return are_floats == (True, False) and spec["quantize_to"] != "none"


def quantized(backend: Backend, kernel: Kernel[Plan], a: torch.Tensor) -> Operand:
    """By the kernel's own quantiser. MX scales are shuffled, and others transposed."""
    spec, symbol, (m, k) = kernel.spec, f"{kernel.name}_quantize", a.shape
    if spec["b_dtype"] == "mxfp4" and spec["quantize_to"] == "mxfp4":
        return Operand(*launch_mxfp4(backend, kernel.source, symbol, a, "shuffled"))
    codes, strides = backend.output((m, k), torch.uint8), (0, 0)
    if spec["b_dtype"] == "mxfp4":
        scales = backend.output(shuffled_scales_shape(m, k // BLOCK), torch.uint8)
    else:
        dtype = torch.float32 if spec["scale_dtype"] == "fp32" else torch.uint8
        scales = backend.output((k // GROUP, m), dtype)
        strides = dtype.itemsize, dtype.itemsize * m
    arguments = QuantizeRowsArguments(
        x=a, x_stride=row_bytes("a", a), rows=m, blocks=k // BLOCK, codes=codes, scales=scales
    )
    grid = -(-m * k // (FP8_CHUNK_ELEMS * QUANTIZE_THREADS)), 1, 1
    backend.run(Launch(kernel.source, symbol, grid, QUANTIZE_THREADS, 0, arguments))
    return Operand(codes, scales, strides)


def _prepared(backend: Backend, kernel: Kernel[Plan], a: Operand) -> Operand:
    """The activations as `_device/matmul/sm_90/prepare.hpp` lays them out."""
    m, steps = a.data.shape[0], 2 * -(-kernel.spec["k"] // (2 * _STEP))
    down = -(-m // _PATCH_ROWS)
    step_bytes = _STEP + 4 if kernel.spec["b_dtype"] == "fp8_e4m3" else 2 * _STEP
    prepared = backend.scratch((steps * down, _PATCH_ROWS * step_bytes), torch.uint8)
    arguments = PrepareArguments(
        a=a.data,
        a_scale=a.scales,
        prepared=prepared,
        m=m,
        a_stride=row_bytes("a", a.data),
        a_scale_row_stride=a.scale_strides[0],
        a_scale_block_stride=a.scale_strides[1],
    )
    sizes = (down * -(-steps * 32 // PREPARE_THREADS), 1, 1), PREPARE_THREADS, PREPARE_LDS_BYTES
    backend.run(Launch(kernel.source, f"{kernel.name}_prepare", *sizes, arguments))
    return Operand(prepared)


def _choose(target: str, keys: dict[str, Any]) -> tuple[Kernel[Plan], str | None]:
    """The kernel, and the range whose tiling must run whatever M is, if there is one."""
    kernel = KERNELS.find(target, keys, ignoring=["batch_invariant"])
    with contextlib.suppress(checks.UnsupportedError):  # Where both kinds exist, the one asked for.
        kernel = KERNELS.find(target, keys)
    if keys["batch_invariant"] and not kernel.spec["batch_invariant"]:
        # Its tilings add up K in different orders, so one of them has to take every M.
        if kernel.plan.invariant < 0:
            stated = {key: one for key, one in keys.items() if KERNELS.defaults.get(key) != one}
            checks.no_spec(KERNELS.family, target, stated)
        return kernel, Plan._fields[kernel.plan.invariant]
    return kernel, None


def _fixed_grid(plan: Plan, tiling: Tiling, m: int, n: int, k: int) -> tuple[int, int, int]:
    """The workgroups of a band along x, padded to whole rounds of the XCDs, and bands along y."""
    _check_rows(m, k, _MOST_BANDS * tiling.band * tiling.rows)
    per_band = tiling.band * -(-n // tiling.cols) * tiling.splits
    return per_band + -per_band % plan.xcds, -(-m // (tiling.rows * tiling.band)), 1


def _elastic_grid(
    backend: Backend, plan: Plan, tiling: Tiling, m: int, n: int, k: int
) -> tuple[tuple[int, int, int], int, int]:
    """A flat grid, the workgroups down, and the rows of each."""
    width = -(-n // tiling.cols) * tiling.splits
    _check_rows(m, k, min(_MOST_DOWN, 2**30 // tiling.threads // width) * tiling.rows)
    down, rows = Tiling.partition(m, tiling.rows, width, backend.compute_units)
    return (down * width + -down * width % plan.xcds, 1, 1), down, rows


def _prepared_grid(
    backend: Backend, plan: Plan, index: int, m: int, n: int, k: int
) -> tuple[tuple[int, int, int], int, int]:
    """A flat grid, the output tiles down, and the rows of each."""
    tiling: Tiling = getattr(plan, Plan._fields[index])
    short_rows, is_persistent = plan.prepared[index], plan.persistent[index]
    width = -(-n // tiling.cols) * tiling.splits
    _check_rows(m, k, 2**30 // width * short_rows)
    # Clusters leave some units idle, so those go by the round that was planned.
    at_once = backend.compute_units if tiling.splits == 1 else tiling.band * width

    def time(rows: int) -> int:
        """Widening a tile's weights takes as long as multiplying them by about 32 more rows."""
        groups = -(-m // rows) * width
        return -(-groups // at_once) * (rows + 32)

    rows = min(tiling.rows, short_rows, key=time)
    down = -(-m // rows)
    return (min(down * width, at_once) if is_persistent else down * width, 1, 1), down, rows


def _check_rows(m: int, k: int, most_for_grid: int) -> None:
    most_m = min(most_for_grid, MOST_SCALE_BYTES * BLOCK // max(k, 256))
    if m > most_m:
        raise ValueError(f"a has {m} rows; the limit for this shape is {most_m}")


def _split_k_workspace(
    backend: Backend, tiling: Tiling, down: int, n: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Every split's fp32 output tile, and a counter for each wave of each tile."""
    tiles = down * -(-n // tiling.cols)
    counters = backend.counters(tiles * tiling.threads // COUNTER_THREADS * COUNTER_STRIDE)
    return (
        backend.scratch((tiles, tiling.splits, tiling.rows, tiling.cols), torch.float32),
        counters,
    )
