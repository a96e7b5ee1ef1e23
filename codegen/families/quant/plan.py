"""Quantisation leaves one choice: how many workgroups loop over an FP8 tensor."""

from dataclasses import dataclass

from ...family import Objection, Unplannable
from ...interface import interface
from ...targets import Target
from . import table
from .spec import QuantHints, QuantSpec


@dataclass(frozen=True)
class QuantPlan:
    workgroups: int
    lds_bytes: int

    @property
    def row(self) -> table.Plan:
        return table.Plan(self.workgroups)


def plan(spec: QuantSpec, hints: QuantHints, target: Target) -> QuantPlan:
    if spec.format != "fp8_e4m3" and hints.workgroups:
        raise Unplannable(
            Objection("workgroups", f"{spec.format} takes one for each tile; remove this hint")
        )
    if spec.format != "fp8_e4m3":
        waves = interface("_device")["quantize_threads"] // target.wave_lanes
        return QuantPlan(workgroups=0, lds_bytes=0 if spec.group_size else 4 * waves)
    waves = interface("quant")["threads"] // target.wave_lanes
    return QuantPlan(hints.workgroups or 2 * target.compute_units, lds_bytes=4 * waves)
