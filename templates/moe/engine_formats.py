"""`mxfp4_moe` in the format that aiter chooses for its activations, where a spec has it."""

import os
from typing import Any

import torch

from .fused import mxfp4_moe, out_dtype_of, own_limit
from .kernels import KERNELS
from .operands import FLOATS

_KEYS = (
    *("experts", "top_k", "hidden", "intermediate", "activation", "gate_mode", "bias"),
    *("hidden_pad", "intermediate_pad", "x_dtype", "out_dtype"),
)
_STATED = [  # The specs that an engine's call can reach.
    (
        target,
        tuple(spec[key] for key in _KEYS),
        spec["a_dtype"],
        spec["clamp"],
        spec["batch_invariant"],
    )
    for target, kernels in KERNELS.by_target.items()
    for spec in (kernel.spec for kernel in kernels)
    if spec["layout"] == "shuffled"
    and (spec["a_dtype"] == "bf16" or (spec["scale_rule"], spec["ties"]) == ("rceil", "even"))
]


def usual_format(tokens: int, is_swiglu: bool, interleaves: bool, batch_invariant: bool) -> str:
    """aiter's choice, except that a batch-invariant call never changes format with its batch."""
    if not is_swiglu and not interleaves:
        return "mxfp4"
    setting = "AITER_BF16_FP8_MOE_BOUND" if interleaves else "GPTOSS_SWIGLU_MXFP4_BF16_BOUND"
    bound = int(os.environ.get(setting, "256"))
    if bound > 1 and (batch_invariant or tokens < bound):
        return "bf16"
    return "mxfp8" if interleaves else "mxfp4"


def covered_moe(*, or_bf16: bool, **arguments: Any) -> torch.Tensor:
    """With `or_bf16`, activations stay bf16 if only that has a spec. It is the more accurate."""
    if or_bf16 and arguments["a_dtype"] != "bf16":
        wanted = _targets(arguments, arguments["a_dtype"])
        if [target for target in _targets(arguments, "bf16") if target not in wanted]:
            arguments["a_dtype"] = "bf16"
    return mxfp4_moe(**arguments)


def _targets(arguments: dict[str, Any], a_dtype: str) -> list[str]:
    """Those with a spec for this call. Dynamo can follow this, but not the table's own lookup."""
    x, w1, w2, activation = (arguments[key] for key in ("x", "w1", "w2", "activation"))
    keys = (
        *(w1.shape[0], arguments["topk_ids"].shape[-1], 2 * w1.shape[-1], 2 * w2.shape[-1]),
        *(activation, arguments["gate_mode"]),
        arguments["bias1"] is not None or arguments["bias2"] is not None,
        *(arguments.get("hidden_pad", 0), arguments.get("intermediate_pad", 0)),
        *(FLOATS[x.dtype], out_dtype_of(x, arguments["out_dtype"])),
    )
    clamps = 0 < arguments["swiglu_limit"] != own_limit(activation)
    return [
        target
        for target, stated, dtype, clamp, invariant in _STATED
        if dtype == a_dtype
        and (clamp or not clamps)
        and (invariant or not arguments["batch_invariant"])
        and stated == keys
    ]
