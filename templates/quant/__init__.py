"""Quantisation to MXFP4 and FP8, and the shuffled layouts."""

from .groups import fp8_group_quantize
from .quantize import fp8_quantize, mxfp4_quantize
from .shuffle import shuffle_scales, shuffle_weight
from .shuffle import shuffled_scales_shape as shuffled_scales_shape

__all__ = [
    "fp8_group_quantize",
    "fp8_quantize",
    "mxfp4_quantize",
    "shuffle_scales",
    "shuffle_weight",
]
