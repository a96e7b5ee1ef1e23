"""What the router must know of each operation: how to run it, how large it is, when to refuse."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

Arguments = Mapping[str, Any]
Sizes = Callable[[Arguments], Mapping[str, int]]

_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


class Refusal(ValueError):
    """Why a call stays with the engine."""


@dataclass(frozen=True)
class Operation:
    name: str
    run: Callable[[ModuleType, Arguments], Any]  # It may run twice, first as a rehearsal.
    family: str = ""  # Whose losses apply, to these sizes:
    sizes: Sizes = lambda arguments: {}


def _gemm_options(call: Arguments) -> dict[str, Any]:
    return {
        "layout": "shuffled" if call["shuffled"] else "plain",
        "out_dtype": _DTYPES.get(call["out_dtype"], str(call["out_dtype"])),
        "batch_invariant": call["batch_invariant"],
    }


def _run_linear(package: ModuleType, call: Arguments) -> torch.Tensor:
    """Rounds as the quantiser that the engines pair with each layout: Triton's, or HIP's."""
    options = _gemm_options(call) | {"scale_rule": "rceil" if call["shuffled"] else "even"}
    return package.mxfp4_gemm(call["x"], call["weight"], call["scale"], **options)


def _run_fp8_linear(package: ModuleType, call: Arguments) -> torch.Tensor:
    """From the subpackage, as a user's family may have the name in the package."""
    return _member(package.gemm, "fp8_gemm")(
        call["x"], call["weight"], call["scale"], **_gemm_options(call)
    )


def _run_bf16_linear(package: ModuleType, call: Arguments) -> torch.Tensor:
    x, options = call["x"], _gemm_options({**call, "shuffled": False})
    rows = x.reshape(-1, x.shape[-1])
    y = _member(package.gemm, "bf16_gemm")(rows, call["weight"], bias=call["bias"], **options)
    return y.view(*x.shape[:-1], y.shape[1])


def _member(module: ModuleType, name: str) -> Any:
    if not hasattr(module, name):
        raise Refusal(f"the package has no {name}; generate it again")
    return getattr(module, name)


def _tokens(name: str) -> Sizes:
    return lambda call: {"tokens": call[name].shape[:-1].numel()}


def _gemm_sizes(weight: str) -> Sizes:
    return lambda call: {**_tokens("x")(call), "columns": len(call[weight])}


def _tokens_of_heads(name: str, heads_are_second: str = "") -> Sizes:
    """Of a [heads, tokens, K], unless that flag says that it is transposed."""
    return lambda call: {"tokens": call[name].shape[0 if call.get(heads_are_second) else 1]}


def _moe_sizes(call: Arguments) -> Mapping[str, int]:
    """For large batches, aiter chooses MXFP8 where gate and up are interleaved."""
    mode = call.get("gate_mode")
    is_mxfp8 = getattr(mode, "value", mode) == "interleave"
    channels = call["w1"].shape[1] // 2 if is_mxfp8 else 0
    return {"tokens": len(call["hidden_states"]), "channels on MXFP8": channels}


def _check_expert_layout(call: dict[str, Any]) -> None:
    """`aiter_compat` takes the layout on trust, so ask for the marks by which aiter reads it."""
    if "gate_mode" not in call:
        raise Refusal("this aiter has no gate_mode, so nothing tells the order of gate and up")
    if not all(getattr(call.get(name), "is_shuffled", False) for name in ("w1", "w2")):
        raise Refusal("w1 and w2 are not marked is_shuffled")


def _fill_dtype(call: dict[str, Any]) -> None:
    """`tuned_gemm`'s result has the dtype of x by default, where Triton's is bf16."""
    call.setdefault("dtype", call["x"].dtype)


def _drop_padding_tokens(call: dict[str, Any]) -> None:
    """vLLM's operator takes as many tokens as it has slots. It skips only a scale that is 1."""
    tokens = len(call["slot_mapping"])
    call.update(kv_c=call["kv_c"][:tokens], k_pe=call["k_pe"][:tokens])
    call.pop("skip_scale", None)


LINEAR = Operation("linear", _run_linear, "gemm", _tokens("x"))
FP8_LINEAR = Operation("fp8_linear", _run_fp8_linear)
BF16_LINEAR = Operation("bf16_linear", _run_bf16_linear, "bf16_gemm", _gemm_sizes("weight"))

FP8_PRODUCTS = "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant"

# A function of aiter's needs an entry only if it has sizes at which it loses, a namesake with other
# names for its parameters, or something to check or mend.
_SIZES = {
    "batched_gemm_a16wfp4": ("batched_gemm", _tokens_of_heads("x")),
    "batched_gemm_afp4wfp4_pre_quant": ("batched_gemm", _tokens_of_heads("x")),
    FP8_PRODUCTS: ("batched_gemm", _tokens_of_heads("X", "transpose_bm_in")),
    "fused_fp8_bmm_rope_cat_and_cache_mla": ("batched_gemm", _tokens_of_heads("q_nope")),
    "fused_moe": ("moe", _moe_sizes),
    "gemm_a16w16": ("bf16_gemm", _gemm_sizes("w")),
    "gemm_a4w4": ("gemm", _tokens("A")),
    "gemm_afp4wfp4": ("gemm", _tokens("x")),
    "gemm_afp4wfp4_pre_quant": ("gemm", _tokens("x")),
}
_OUR_NAMES = {
    "gemm_a16w16": {"A": "x", "B": "w"},
    "gemm_a8w8_blockscale": {"x": "XQ", "w": "WQ"},
}
_PREPARATIONS = {
    "concat_and_cache_mla": _drop_padding_tokens,
    "fused_moe": _check_expert_layout,
    "gemm_a16w16": _fill_dtype,
}


def aiter_operation(name: str, defaults: Arguments) -> Operation:
    """The function of `aiter_compat` that stands for aiter's, which has these defaults.

    Arguments go by name and with aiter's defaults, so another aiter cannot shift their meaning.
    """
    family, sizes = _SIZES.get(name, ("", Operation.sizes))

    def renamed(given: Arguments) -> dict[str, Any]:
        ours = _OUR_NAMES.get(name, {})
        return {ours.get(key, key): value for key, value in {**defaults, **given}.items()}

    def run(package: ModuleType, given: Arguments) -> Any:
        function, call = _member(package.aiter_compat, name), renamed(given)
        if name in _PREPARATIONS:
            _PREPARATIONS[name](call)
        for key in call.keys() - _parameter_names(function):
            value = call.pop(key)
            if key not in defaults or _differ(value, defaults[key]):
                raise Refusal(f"it is given {key}, an argument that wavesmith lacks")
        return function(**call)

    return Operation(name, run, family, lambda given: sizes(renamed(given)))


@functools.cache
def _parameter_names(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _differ(value: object, default: object) -> bool:
    return isinstance(value, torch.Tensor) or value != default
