"""The keys of a GEMM spec."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from ...family import Hints, Objection, Spec, Workload
from ...runtime.limits import Limit
from ...schema import Choice, Dtype, Flag, Integer, Invalid, keys_of, unknown_key_remedy
from ..quant.spec import FLOAT_DTYPE, LAYOUT, SCALE_RULE, TIES
from .formats import BY_NAME, FP8, FP8_E8M0, MXFP4, Format

_MOST_WEIGHT_BITS = 2**33  # 1 GiB, so that offsets past the edges still fit in 31 bits.
_BITS = {"mxfp4": 4, "fp8_e4m3": 8, "bf16": 16, "fp16": 16}
# What `a` may be, by b_dtype.
_A_DTYPES = {
    "mxfp4": ("bf16", "fp16", "mxfp4", "mxfp8"),
    "fp8_e4m3": ("bf16", "fp16", "fp8_e4m3"),
    "bf16": ("bf16",),
    "fp16": ("fp16",),
}


@dataclass(frozen=True, kw_only=True)
class GemmSpec(Spec):
    rare = ("b_dtype", "quantize_to", "scale_dtype")

    n: Annotated[int, Integer(16, 2**20, multiple_of=16)]
    k: Annotated[int, Integer(32, 2**20, multiple_of=32)]
    layout: Annotated[str, LAYOUT]
    a_dtype: Annotated[str, Dtype("bf16", "fp16", "mxfp4", "mxfp8", "fp8_e4m3")] = "bf16"
    scale_rule: Annotated[str, SCALE_RULE] = "even"
    ties: Annotated[str, TIES] = "even"
    bias: Annotated[bool, Flag()] = False
    out_dtype: Annotated[str, FLOAT_DTYPE] = "bf16"
    batch_invariant: Annotated[bool, Flag()] = False
    b_dtype: Annotated[str, Dtype(*_BITS)] = "mxfp4"
    quantize_to: Annotated[str, Dtype("mxfp4", "mxfp8", "none")] = "mxfp4"
    scale_dtype: Annotated[str, Dtype("fp32", "e8m0")] = "fp32"

    @property
    def name(self) -> str:
        name = f"gemm_n{self.n}_k{self.k}_{self.layout}_{self.a_dtype.removesuffix('_e4m3')}"
        if self.a_format is MXFP4:
            name += f"_{self.scale_rule}_{self.ties}" * self.quantizes
        else:
            name += "_as_mxfp8" * (self.quantize_to == "mxfp8") + f"_x_{self.b_format.name}"
        name += "_bias" * self.bias + f"_to_{self.out_dtype}" * (self.out_dtype != "bf16")
        return name + "_invariant" * self.batch_invariant

    @property
    def b_format(self) -> Format:
        if self.b_dtype == "fp8_e4m3":
            return FP8 if self.scale_dtype == "fp32" else FP8_E8M0
        return BY_NAME[self.b_dtype]

    @property
    def a_format(self) -> Format:
        """That in which `a` is multiplied."""
        if self.b_dtype != "mxfp4":
            return self.b_format
        is_converted = self.has_float_a and self.quantize_to != "none"
        return BY_NAME[self.quantize_to if is_converted else self.a_dtype]

    @property
    def has_float_a(self) -> bool:
        return self.a_dtype in ("bf16", "fp16")

    @property
    def quantizes(self) -> bool:
        return self.has_float_a and self.a_format.bits < 16

    @property
    def product(self) -> str:
        """The header that the main loop needs for these formats, unless both are MXFP4."""
        return {"fp8_e8m0": "fp8", "fp16": "bf16"}.get(self.a_format.name, self.a_format.name)

    @property
    def function(self) -> str:
        """The dispatcher's."""
        return {"mxfp4": "mxfp4_gemm", "fp8_e4m3": "fp8_gemm"}.get(self.b_dtype, "bf16_gemm")

    @property
    def mixes_layouts(self) -> bool:
        """Whether it also takes a plain `a_scale`, beside shuffled weights."""
        return self.layout == "shuffled" and self.a_dtype in ("mxfp4", "mxfp8")

    def objections(self) -> Iterator[Objection]:
        if self.n * self.k > (most := _MOST_WEIGHT_BITS // _BITS[self.b_dtype]):
            yield Objection("n", f"n x k may be at most {most}; divide the weights by rows")
        if self.b_dtype == "fp8_e4m3" and self.k % FP8.scale_elems:
            yield Objection("k", f"FP8 weights need a multiple of {FP8.scale_elems}")
        if self.a_dtype not in (allowed := _A_DTYPES[self.b_dtype]):
            remedy = f'with b_dtype = "{self.b_dtype}", use {Choice(*allowed).expected}'
            yield Objection("a_dtype", remedy)
        if (self.a_dtype, self.quantize_to) == ("fp16", "none"):
            yield Objection("a_dtype", 'float16 lacks the range of MXFP4 weights; use "bf16"')
        for key, case in self.idle_keys().items():
            if getattr(self, key) != getattr(GemmSpec, key):
                yield Objection(key, f"this applies only to {case}; remove it")

    def idle_keys(self) -> dict[str, str]:
        """Those that mean nothing beside the others, and where each would."""
        idle: dict[str, str] = {}
        if not (self.quantizes and self.a_format is MXFP4):
            case = 'a_dtype "bf16" and "fp16", quantised to MXFP4'
            idle |= {"scale_rule": case, "ties": case}
        if not (self.has_float_a and self.b_dtype == "mxfp4"):
            idle["quantize_to"] = 'a_dtype "bf16" and "fp16" with MXFP4 weights'
        if self.b_dtype != "fp8_e4m3":
            idle["scale_dtype"] = "FP8 weights"
        return idle


def joint_limits() -> Iterator[Limit]:
    for dtype, bits in _BITS.items():
        where = {} if dtype == GemmSpec.b_dtype else {"b_dtype": dtype}
        yield Limit("n * k", range(_MOST_WEIGHT_BITS // bits + 1), where=where)
    whole_groups = range(FP8.scale_elems, 2**20 + 1, FP8.scale_elems)
    yield Limit("k", whole_groups, where={"b_dtype": "fp8_e4m3"})
    yield Limit("a_dtype", ("bf16",), where={"quantize_to": "none"})


@dataclass(frozen=True, kw_only=True)
class GemmWorkload(Workload):
    m: Annotated[int, Integer(0, 2**24)]


@dataclass(frozen=True, kw_only=True)
class TilingHints:
    """Any of the fields of one tiling. The planner chooses the others."""

    rows: Annotated[int | None, Choice(4, 8, 16, 32, 64, 96, 128, 160, 176, 192, 224, 256)] = None
    cols: Annotated[int | None, Integer(16, 1024, multiple_of=16)] = None
    waves: Annotated[int | None, Integer(1, 16)] = None
    slices: Annotated[int | None, Integer(1, 16)] = None
    steps: Annotated[int | None, Choice(1, 2, 4, 8)] = None
    stages: Annotated[int | None, Integer(1, 8)] = None
    splits: Annotated[int | None, Integer(1, 32)] = None
    band: Annotated[int | None, Integer(1, 64)] = None
    stagger: Annotated[bool | None, Flag()] = None
    fused: Annotated[bool | None, Flag()] = None
    elastic: Annotated[bool | None, Flag()] = None
    prepared: Annotated[bool | None, Flag()] = None

    def __str__(self) -> str:
        given = (f"{key} = {value}" for key, value in vars(self).items() if value is not None)
        return ", ".join(given).lower()


class _TilingTable:
    expected = "a table such as { rows = 16, cols = 64 }"

    def parse(self, value: object) -> TilingHints:
        if not isinstance(value, dict):
            raise Invalid(f"use {self.expected}")
        keys, fields = keys_of(TilingHints), {}
        for name, item in value.items():
            try:
                if name not in keys:
                    raise Invalid(unknown_key_remedy(name, keys))
                fields[name] = keys[name].kind.parse(item)
            except Invalid as invalid:
                raise Invalid(f"{name}: {invalid}") from None
        return TilingHints(**fields)  # type: ignore[arg-type]


_Tiling = Annotated[TilingHints | None, _TilingTable()]


@dataclass(frozen=True, kw_only=True)
class GemmHints(Hints):
    """One table for each range of M, which is named after its end."""

    m4: _Tiling = None
    m16: _Tiling = None
    m32: _Tiling = None
    m64: _Tiling = None
    m256: _Tiling = None
    m1024: _Tiling = None
    large: _Tiling = None
