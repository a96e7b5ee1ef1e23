"""The keys of an MoE spec."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from ...arithmetic import round_up
from ...family import Hints, Objection, Spec, Workload
from ...runtime.limits import Limit
from ...schema import Choice, Dtype, Flag, Integer
from ..quant.spec import LAYOUT, SCALE_RULE, TIES

_WIDEST, _BLOCK, _FP8_BLOCK = 32768, 32, 128
FP8 = "fp8_e4m3"
_QUANTIZED = ("mxfp4", "mxfp8", FP8)

# What one key's value demands of the others.
_NEEDS: Mapping[tuple[str, str], Mapping[str, range | tuple[object, ...]]] = {
    ("w_dtype", FP8): {
        **dict.fromkeys(("hidden", "intermediate"), range(_FP8_BLOCK, _WIDEST + 1, _FP8_BLOCK)),
        **dict.fromkeys(("hidden_pad", "intermediate_pad"), (0,)),
        **{"a_dtype": (FP8,), "gate_mode": ("separated",)},
    },
    ("a_dtype", FP8): {"w_dtype": (FP8,), "scale_rule": ("reciprocal",), "ties": ("even",)},
    ("a_dtype", "mxfp8"): {"scale_rule": ("rceil",), "ties": ("even",)},
    ("scale_rule", "reciprocal"): {"a_dtype": (FP8,)},
    **{("x_dtype", dtype): {"a_dtype": (dtype,)} for dtype in _QUANTIZED},
}


@dataclass(frozen=True, kw_only=True)
class MoeSpec(Spec):
    experts: Annotated[int, Integer(1, 2048)]  # Those held on this device.
    top_k: Annotated[int, Integer(1, 32)]
    hidden: Annotated[int, Integer(64, _WIDEST, multiple_of=64)]
    intermediate: Annotated[int, Integer(_BLOCK, _WIDEST, multiple_of=_BLOCK)]
    layout: Annotated[str, LAYOUT]
    scale_rule: Annotated[str, Choice(*SCALE_RULE.options, "reciprocal")]
    ties: Annotated[str, TIES]
    activation: Annotated[str, Choice("silu", "swiglu_clamped")] = "silu"
    bias: Annotated[bool, Flag()] = False
    a_dtype: Annotated[str, Dtype("mxfp4", "bf16", "mxfp8", FP8)] = "mxfp4"
    gate_mode: Annotated[str, Choice("separated", "interleave")] = "separated"
    clamp: Annotated[bool, Flag()] = False  # Whether a call may give `swiglu_limit`.
    hidden_pad: Annotated[int, Integer(0, _WIDEST, multiple_of=_BLOCK)] = 0
    intermediate_pad: Annotated[int, Integer(0, _WIDEST)] = 0
    x_dtype: Annotated[str, Dtype("bf16", "fp16", *_QUANTIZED)] = "bf16"
    out_dtype: Annotated[str, Dtype("bf16", "fp16")] = "bf16"
    batch_invariant: Annotated[bool, Flag()] = False
    w_dtype: Annotated[str, Dtype("mxfp4", FP8)] = "mxfp4"  # FP8 has a scale for each 128 x 128.

    rare = (
        *("gate_mode", "clamp", "hidden_pad", "intermediate_pad"),
        *("x_dtype", "out_dtype", "batch_invariant", "w_dtype"),
    )

    @property
    def name(self) -> str:
        shape = f"e{self.experts}_k{self.top_k}_d{self.hidden}_i{self.intermediate}"
        inputs = f"{self.a_dtype}_{self.scale_rule}_{self.ties}"
        if self.operand_bits == 8:  # These have only one way to round.
            inputs = self.a_dtype
        name = f"moe_{shape}_{self.layout}_{inputs}_{self.activation}" + "_bias" * self.bias
        if not self.options:
            return name
        # Shorter words make room for the options within a generated line.
        name = name.replace("_shuffled", "").replace("_clamped", "")
        pad = f"_pad{self.hidden_pad}x{self.intermediate_pad}"
        suffixes = {"gate_mode": "_{}", "hidden_pad": pad, "intermediate_pad": pad}
        suffixes |= {"x_dtype": "_from_{}", "out_dtype": "_to_{}"}
        suffixes |= {"clamp": "_clamp", "batch_invariant": "_invariant", "w_dtype": ""}
        parts = (suffixes[key].format(one) for key, one in self.options.items())
        return name + "".join(dict.fromkeys(parts))

    @property
    def options(self) -> dict[str, Any]:
        """The rare keys that are set."""
        return {key: one for key, one in self.stated.items() if key in self.rare}

    @property
    def operand_bits(self) -> int:
        """Of an activation as it is multiplied."""
        return {"mxfp4": 4, "bf16": 16}.get(self.a_dtype, 8)

    @property
    def takes_codes(self) -> bool:
        """Whether x arrives quantised."""
        return self.x_dtype in _QUANTIZED

    @property
    def function(self) -> str:
        """The dispatcher's name."""
        return "fp8_moe" if self.w_dtype == FP8 else "mxfp4_moe"

    def live(self, size: str) -> int:
        """`hidden` or `intermediate` without its padding, in whole blocks."""
        return round_up(getattr(self, size) - getattr(self, f"{size}_pad"), _BLOCK)

    def objections(self) -> Iterator[Objection]:
        for size in ("hidden", "intermediate"):
            if self.live(size) <= 0:
                yield Objection(f"{size}_pad", f"use less than {size}, which includes it")
        for (key, value), needs in _NEEDS.items():
            for other, allowed in needs.items():
                if getattr(self, key) == value and getattr(self, other) not in allowed:
                    yield Objection(key, f"this needs {other} {_wanted(allowed)}")


def _wanted(allowed: range | tuple[object, ...]) -> str:
    if isinstance(allowed, range):
        return f"to be a multiple of {allowed.step}"
    return f"= {json.dumps(allowed[0])}"


def joint_limits() -> Iterator[Limit]:
    for size in ("hidden", "intermediate"):
        yield Limit(f"{size} - {size}_pad", range(1, _WIDEST + 1))
    for (key, value), needs in _NEEDS.items():
        yield from (Limit(other, allowed, where={key: value}) for other, allowed in needs.items())


@dataclass(frozen=True, kw_only=True)
class MoeWorkload(Workload):
    tokens: Annotated[int, Integer(1, 2**16)]


_Rows = Annotated[int | None, Integer(8, 160, multiple_of=8)]
_Waves = Annotated[int | None, Integer(1, 16)]
_Depth = Annotated[int | None, Integer(1, 8)]


@dataclass(frozen=True, kw_only=True)
class MoeHints(Hints):
    """A `Tiling` for each tier and projection, a key at a time."""

    small_gate_up_rows: _Rows = None
    small_gate_up_waves: _Waves = None
    small_gate_up_depth: _Depth = None
    small_down_rows: _Rows = None
    small_down_waves: _Waves = None
    small_down_depth: _Depth = None

    medium_gate_up_rows: _Rows = None
    medium_gate_up_waves: _Waves = None
    medium_gate_up_depth: _Depth = None
    medium_down_rows: _Rows = None
    medium_down_waves: _Waves = None
    medium_down_depth: _Depth = None

    large_gate_up_rows: _Rows = None
    large_gate_up_waves: _Waves = None
    large_gate_up_depth: _Depth = None
    large_down_rows: _Rows = None
    large_down_waves: _Waves = None
    large_down_depth: _Depth = None

    huge_gate_up_rows: _Rows = None
    huge_gate_up_waves: _Waves = None
    huge_gate_up_depth: _Depth = None
    huge_down_rows: _Rows = None
    huge_down_waves: _Waves = None
    huge_down_depth: _Depth = None
