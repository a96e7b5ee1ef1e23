"""The spec and the call for a row. Only addresses matter, so large operands are never written."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch

from codegen.families.gemm.benchmark import compulsory_bytes as gemm_bytes
from codegen.families.gemm.inputs import empty_arguments
from codegen.families.mla.inputs import make_inputs as mla_inputs
from codegen.families.moe.benchmark import compulsory_bytes
from codegen.families.moe.inputs import layer, route
from codegen.families.moe.inputs import make_inputs as moe_inputs
from codegen.model import MI355X, floor_us
from codegen.targets import GFX950

from .grid import Shape

# A spec's keys, by the formats of activations and weights. Beside MXFP4 weights, "fp8" is MXFP8.
_FP8 = "fp8_e4m3"
_FORMATS: dict[str, dict[tuple[str, str], dict[str, str]]] = {
    "gemm": {
        ("mxfp4", "mxfp4"): {"a_dtype": "mxfp4"},
        ("bf16", "mxfp4"): {"a_dtype": "bf16"},
        ("fp8", "mxfp4"): {"a_dtype": "mxfp8"},
        ("fp8", "fp8"): {"a_dtype": _FP8, "b_dtype": _FP8},
        ("bf16", "fp8"): {"a_dtype": "bf16", "b_dtype": _FP8},
        ("bf16", "bf16"): {"a_dtype": "bf16", "b_dtype": "bf16", "layout": "plain"},
    },
    "moe": {
        ("mxfp4", "mxfp4"): {"a_dtype": "mxfp4"},
        ("bf16", "mxfp4"): {"a_dtype": "bf16"},
        ("fp8", "mxfp4"): {"a_dtype": "mxfp8"},
        ("fp8", "fp8"): {"a_dtype": _FP8, "w_dtype": _FP8, "scale_rule": "reciprocal"},
    },
}
_PRODUCTS_PER_CYCLE = {"mxfp4": 2048, "fp8": 1024, "bf16": 512}  # Of one SIMD's matrix core.


@dataclass(frozen=True)
class Call:
    run: Callable[[], object]
    compulsory_bytes: int
    products: int  # Multiply-adds, without padding.
    operands: str  # Their format.

    def floor(self) -> tuple[float, str]:
        """One launch, then memory or the matrix cores at their peak, whichever takes longer."""
        simds = GFX950.compute_units * GFX950.simds
        per_us = simds * _PRODUCTS_PER_CYCLE[self.operands] * MI355X.clock_ghz * 1000
        memory = floor_us(self.compulsory_bytes), "memory"
        return max(memory, (floor_us(0) + self.products / per_us, "matrix cores"))


def is_covered(shape: Shape) -> bool:
    if shape.family == "mla":
        return shape.activations in ("fp8", "bf16")
    return (shape.activations, shape.weights) in _FORMATS[shape.family]


def spec_keys(shape: Shape) -> dict[str, Any]:
    sizes = dict(shape.sizes)
    if shape.family == "mla":
        dtype = "fp8_e4m3" if shape.activations == "fp8" else "bf16"
        return {"heads": sizes["heads"], "q_dtype": dtype, "kv_dtype": dtype}
    keys = sizes | {"layout": "shuffled"}
    if shape.family == "moe":
        keys |= {"scale_rule": "rceil", "ties": "even"}
        if shape.model.startswith("gptoss"):
            keys |= {"activation": "swiglu_clamped", "bias": True}
    return keys | _FORMATS[shape.family][shape.activations, shape.weights]


def prepare(package: ModuleType, spec: Any, shape: Shape, tokens: int, skewed: bool) -> Call:
    if shape.family == "gemm":
        return _gemm(package, spec, tokens)
    if shape.family == "moe":
        return _moe(package, spec, tokens, skewed)
    return _mla(package, spec, tokens, dict(shape.sizes)["kv_len"], skewed)


def _gemm(package: ModuleType, spec: Any, m: int) -> Call:
    run = partial(getattr(package, spec.function), **empty_arguments(spec, m))
    operands = {4: "mxfp4", 8: "fp8", 16: "bf16"}[spec.a_format.bits]
    return Call(run, gemm_bytes(spec, m), m * spec.n * spec.k, operands)


def _moe(package: ModuleType, spec: Any, tokens: int, skewed: bool) -> Call:
    """Skewed, an expert's popularity is inverse to its rank, as in Zipf's law."""
    ids, weights = route(spec, tokens)
    if skewed:
        random = torch.Generator().manual_seed(0)
        shared = spec.experts % 2 if spec.top_k > 1 else 0  # As `route` has it.
        popularity = 1 / (1 + torch.randperm(spec.experts - shared, generator=random))
        chosen = min(spec.top_k, spec.experts) - shared
        ids[:, :chosen] = popularity.expand(tokens, -1).multinomial(chosen, generator=random)
    # It writes the weights of only those experts that it sees chosen.
    inputs = moe_inputs(spec, torch.full_like(ids, -1), weights) | {"topk_ids": ids}
    products = int((ids >= 0).sum()) * 3 * spec.hidden * spec.intermediate
    run = partial(layer(package, spec), **inputs)
    return Call(
        run,
        compulsory_bytes(spec, ids),
        products,
        "fp8" if spec.operand_bits == 8 else spec.a_dtype,
    )


def _mla(package: ModuleType, spec: Any, batch: int, kv_len: int, skewed: bool) -> Call:
    """Slots are scattered. Skewed, the lengths are log-normal about the same mean."""
    random = torch.Generator().manual_seed(0)
    shares = (torch.randn(batch, generator=random) * skewed).double().exp()
    ends = (shares.cumsum(0) / shares.sum() * batch * kv_len).round()
    inputs = mla_inputs(spec, [1] * batch)
    inputs |= {
        "kv": inputs["kv"].new_empty(batch * kv_len, *inputs["kv"].shape[1:]),
        "kv_indptr": torch.cat([ends.new_zeros(1), ends]).int(),
        "kv_indices": torch.randperm(batch * kv_len, generator=random).int(),
    }
    out_bytes = 2 * batch * spec.heads * spec.kv_lora_rank
    size = out_bytes + sum(inputs[name].nbytes for name in ("q", "kv", "kv_indices"))
    products = batch * kv_len * spec.heads * (spec.width + spec.kv_lora_rank)
    operands = "bf16" if spec.kv_dtype == "bf16" else "fp8"
    return Call(partial(package.mla_decode, **inputs), size, products, operands)
