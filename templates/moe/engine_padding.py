"""`mxfp4_moe` under the padding that an engine declares, which is not always the true one."""

import warnings
from typing import Any

import torch

from .._device.interface import BLOCK_ELEMS, SCALE_TILE_BLOCKS
from .._runtime.checks import UnsupportedError
from .engine_formats import covered_moe
from .interface import PANEL_COLUMNS, SWIGLU_LIMIT
from .kernels import KERNELS
from .operands import check_scales

_LAYER = ("experts", "top_k", "hidden", "intermediate", "activation", "gate_mode")
_STATED = [  # Each layer with the padding that a spec gives it.
    tuple(kernel.spec[key] for key in (*_LAYER, "hidden_pad", "intermediate_pad"))
    for kernels in KERNELS.by_target.values()
    for kernel in kernels
    if kernel.spec["w_dtype"] == "mxfp4"
]
_VLLM_MULTIPLE = 128  # Of its hidden_pad, and of an intermediate_pad that it has doubled.
_ENGINE_STEP = 256  # Engines round sizes up to this at most, so their true padding is less.


def padded_moe(
    arguments: dict[str, Any], hidden_pad: int, intermediate_pad: int, *, may_be_doubled: bool
) -> torch.Tensor:
    """`arguments` are the others of `covered_moe`, for shuffled weights."""
    x, w1, w2, topk_ids = (arguments[key] for key in ("x", "w1", "w2", "topk_ids"))
    hidden, intermediate = 2 * w1.shape[-1], 2 * w2.shape[-1]
    layer = (w1.shape[0], topk_ids.shape[-1], hidden, intermediate)
    options = (arguments["activation"], arguments["gate_mode"])
    for name, pad in (("hidden_pad", hidden_pad), ("intermediate_pad", intermediate_pad)):
        if pad < 0:
            raise ValueError(f"{name} is {pad}; it must be positive, or 0")

    def has_spec(*pads: int) -> bool:
        return (*layer, *options, *pads) in _STATED

    # Without tensor parallelism vLLM doubles intermediate_pad, and nothing in its call says so.
    # So the spec decides. If that leaves it open, the likelier reading counts.
    doubt = ""
    if may_be_doubled and hidden_pad % _VLLM_MULTIPLE == intermediate_pad % _VLLM_MULTIPLE == 0:
        whole, half = intermediate_pad, intermediate_pad // 2
        likely, other = (half, whole) if whole >= _ENGINE_STEP else (whole, half)
        is_other = has_spec(hidden_pad, other) and not has_spec(hidden_pad, likely)
        intermediate_pad = other if is_other else likely
        if whole > 0 and not torch.compiler.is_compiling():
            doubt = (
                f"\n# intermediate_pad is {half} under vLLM without tensor parallelism, "
                f"which doubles it, and else {whole}."
            )
    # SGLang counts from an even share of the channels, but gives each rank whole blocks.
    hidden_pad -= hidden_pad % BLOCK_ELEMS
    intermediate_pad -= intermediate_pad % BLOCK_ELEMS

    own_limit = SWIGLU_LIMIT if arguments["activation"] == "swiglu_clamped" else 0
    if (
        not has_spec(hidden_pad, intermediate_pad)
        and has_spec(0, 0)
        and (x.dtype, arguments["gate_mode"]) == (torch.bfloat16, "separated")
        and arguments["swiglu_limit"] in (0, own_limit)
        and x.shape[1:] == (hidden,)
        and hidden_pad < hidden
        and intermediate_pad < intermediate
    ):
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"this MoE layer's spec lacks hidden_pad = {hidden_pad} and intermediate_pad = "
                f"{intermediate_pad}. Until it has them, every call copies the weights' scales"
                f"{doubt}",
                stacklevel=3,
            )
        live = hidden - hidden_pad, intermediate - intermediate_pad
        return _with_blank_padding(dict(arguments), *live)
    try:
        return covered_moe(**arguments, hidden_pad=hidden_pad, intermediate_pad=intermediate_pad)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}{doubt}") from None


def _with_blank_padding(arguments: dict[str, Any], hidden: int, intermediate: int) -> torch.Tensor:
    """Runs a kernel that reads the padding, on copies in which its scales are the least there is.

    The sizes are those without padding.
    """
    x, w1, bias = arguments["x"], arguments["w1"], arguments["bias1"]
    arguments["x"] = torch.nn.functional.pad(x[:, :hidden], (0, x.shape[1] - hidden))
    arguments["w2_scale"] = _blank_columns("w2_scale", arguments, arguments["w2"], intermediate)
    arguments["w1_scale"] = scales = _blank_columns("w1_scale", arguments, w1, hidden)
    panels = scales.view(2 * len(w1), -1, PANEL_COLUMNS * scales.shape[1])
    panels[:, intermediate // PANEL_COLUMNS :] = 0
    if bias is not None:
        arguments["bias1"] = bias = bias.clone()
        bias.unflatten(-1, (2, -1))[..., intermediate:] = 0
    out = covered_moe(**arguments)
    out[:, hidden:] = 0
    return out


def _blank_columns(
    name: str, arguments: dict[str, Any], weights: torch.Tensor, live: int
) -> torch.Tensor:
    """A copy of shuffled scales, with zeros for all but the first `live` elements of each row."""
    check_scales(name, arguments[name], weights, "shuffled")
    scales = arguments[name].view(torch.uint8).flatten(0, -2)[: len(weights) * weights.shape[1]]
    starts = torch.arange(0, scales.shape[1] * BLOCK_ELEMS, BLOCK_ELEMS, device=scales.device)
    # A tile of scales lies as [block % 4][row % 16][block / 4][row / 16].
    kept = (starts < live).view(-1, 2, 1, 4, 1).transpose(1, 3)
    tiles = scales.view(-1, scales.shape[1] // SCALE_TILE_BLOCKS, 4, 16, 2, 2)
    return (tiles * kept).reshape(scales.shape)
