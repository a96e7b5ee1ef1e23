"""What `report`, `bench` and `tune` run for an MoE kernel."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from ...harness import fp8
from ...harness.benchmark import Benchmark, Call
from ...harness.machine import on_device
from ...harness.mxfp4 import BLOCK
from ...targets import Target
from .inputs import layer, make_inputs, route
from .plan import PROJECTIONS, TILINGS, tier_of
from .spec import FP8, MoeSpec, MoeWorkload
from .tiling import TIERS


def prepare(
    package: ModuleType, spec: MoeSpec, workload: MoeWorkload, device: torch.device
) -> Benchmark:
    ids, weights = route(spec, workload.tokens)
    inputs = on_device(make_inputs(spec, ids, weights), device)
    aiter_agrees = (spec.layout, spec.activation, spec.a_dtype) == ("shuffled", "silu", "mxfp4")
    aiter_agrees &= not spec.bias and not spec.options
    return Benchmark(
        call=functools.partial(layer(package, spec), **inputs),
        compulsory_bytes=compulsory_bytes(spec, ids),
        peer=functools.partial(_aiter_call, inputs) if aiter_agrees else None,
    )


def compulsory_bytes(spec: MoeSpec, topk_ids: torch.Tensor) -> int:
    """The chosen experts' parameters, the routing, x and the output."""
    hidden, intermediate = spec.live("hidden"), spec.live("intermediate")
    elements, biases = 3 * hidden * intermediate, 4 * (2 * intermediate + hidden) * spec.bias
    expert_bytes = elements // 2 + elements // BLOCK + biases
    if spec.w_dtype == FP8:
        expert_bytes = elements + 4 * elements // fp8.BLOCK**2 + biases
    x_bytes = hidden * spec.operand_bits // 8 + hidden // BLOCK if spec.takes_codes else 2 * hidden
    token_bytes = 8 * spec.top_k + x_bytes + 2 * spec.hidden
    return len(topk_ids[topk_ids >= 0].unique()) * expert_bytes + len(topk_ids) * token_bytes


def _aiter_call(inputs: Mapping[str, Any], aiter: ModuleType) -> Call:
    w1, w2 = (inputs[name].view(torch.float4_e2m1fn_x2) for name in ("w1", "w2"))
    w1.is_shuffled = w2.is_shuffled = True  # aiter picks its kernels by this attribute.
    return functools.partial(
        importlib.import_module(f"{aiter.__name__}.fused_moe").fused_moe,
        *(inputs["x"], w1, w2, inputs["topk_weights"], inputs["topk_ids"]),
        activation=aiter.ActivationType.Silu,
        quant_type=aiter.QuantType.per_1x32,
        **{name: inputs[name].view(torch.float8_e8m0fnu) for name in ("w1_scale", "w2_scale")},
    )


def search_space(
    spec: MoeSpec, workloads: Sequence[MoeWorkload], target: Target
) -> Mapping[str, Sequence[int]]:
    """Only the tiers that some workload reaches."""
    reached = {tier_of(workload.tokens, target) for workload in workloads}
    kind = TILINGS[target.name]
    space: dict[str, Sequence[int]] = {}
    for tier in filter(reached.__contains__, TIERS):
        for projection in PROJECTIONS:
            heights = (n * kind.tile_rows for n in (1, 2, 3, 4, 5, 9))
            rows = [height for height in heights if height <= TIERS[tier][-1]]
            options = {"rows": rows, **kind.tried}
            if (target.name, projection) == ("gfx950", "down"):
                del options["depth"]  # It always has two K tiles in flight.
            space |= {f"{tier}_{projection}_{key}": values for key, values in options.items()}
    return space
