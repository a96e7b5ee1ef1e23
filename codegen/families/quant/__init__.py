"""Quantisation to MXFP4 and FP8."""

from ...family import Family
from . import table
from .plan import plan
from .spec import QuantHints, QuantSpec, QuantWorkload, joint_limits

EXPORTS = [
    "fp8_group_quantize",
    "fp8_quantize",
    "mxfp4_quantize",
    "shuffle_scales",
    "shuffle_weight",
]
FAMILY = Family(
    "quant",
    QuantSpec,
    QuantWorkload,
    QuantHints,
    plan,
    EXPORTS,
    records=[table.Plan],
    joint_limits=joint_limits,
)
