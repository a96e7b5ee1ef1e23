"""The keys of a quantisation spec."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from ...family import Hints, Objection, Spec, Workload
from ...runtime.limits import Limit
from ...schema import Choice, Dtype, Integer

SCALE_RULE = Choice("even", "floor", "rceil", "ceil", "half")
FP8_RULE = Choice("reciprocal", "division", "pow2", "cache", "cache_pow2", "mx", "mx_half")
TIES = Choice("even", "away")
FLOAT_DTYPE = Dtype("bf16", "fp16", "fp32")
LAYOUT = Choice("plain", "shuffled")

_OPTIONS = {
    "mxfp4": ("scale_rule", "ties", "layout"),
    "fp8_e4m3": (),
    "fp8_groups": ("group_size", "scale_rule"),
}


@dataclass(frozen=True, kw_only=True)
class QuantSpec(Spec):
    format: Annotated[str, Dtype("mxfp4", "fp8_e4m3", "fp8_groups")]
    group_size: Annotated[int, Choice(0, 32, 64, 128)] = 128  # 0 is the whole row.
    scale_rule: Annotated[str, Choice(*SCALE_RULE.options, *FP8_RULE.options)] = "even"
    ties: Annotated[str, TIES] = "even"
    layout: Annotated[str, LAYOUT] = "plain"
    x_dtype: Annotated[str, FLOAT_DTYPE] = "bf16"

    rare = ("group_size",)

    @property
    def name(self) -> str:
        source = "" if self.x_dtype == "bf16" else f"_from_{self.x_dtype}"
        if self.format == "mxfp4":
            return f"quant_mxfp4_{self.scale_rule}_{self.ties}_{self.layout}{source}"
        if self.format == "fp8_groups":
            group = f"g{self.group_size}" if self.group_size else "rows"
            return f"quant_fp8_{group}_{self.scale_rule}{source}"
        return f"quant_fp8{source}"

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of the format's function."""
        return {key: getattr(self, key) for key in _OPTIONS[self.format]}

    def objections(self) -> Iterator[Objection]:
        for key in ("group_size", "scale_rule", "ties", "layout"):
            if key not in self.options and getattr(self, key) != getattr(QuantSpec, key):
                formats = " or ".join(f'"{one}"' for one, keys in _OPTIONS.items() if key in keys)
                yield Objection(key, f"this applies only to format = {formats}; remove it")
        rules = SCALE_RULE if self.format == "mxfp4" else FP8_RULE
        if "scale_rule" in self.options and self.scale_rule not in rules.options:
            yield Objection("scale_rule", f'with format = "{self.format}", use {rules.expected}')


def joint_limits() -> Iterator[Limit]:
    yield Limit("scale_rule", SCALE_RULE.options, where={"format": "mxfp4"})
    yield Limit("scale_rule", FP8_RULE.options, where={"format": "fp8_groups"})


@dataclass(frozen=True, kw_only=True)
class QuantWorkload(Workload):
    rows: Annotated[int, Integer(0, 2**24)]
    cols: Annotated[int, Integer(1, 2**21)]

    def objections(self, spec: QuantSpec) -> Iterator[Objection]:
        if spec.format == "mxfp4" and self.cols % 32:
            yield Objection("cols", "use a multiple of 32, the size of an MXFP4 block")
        if spec.format == "fp8_groups" and self.cols % (unit := spec.group_size or 16):
            yield Objection("cols", f"use a multiple of {unit}")


@dataclass(frozen=True, kw_only=True)
class QuantHints(Hints):
    workgroups: Annotated[int | None, Integer(1, 1024)] = None  # A thread reads each one's peak.
