"""Mixture of experts."""

from .fused import fp8_moe, mxfp4_moe
from .sort import moe_sort, moe_sort_scales

__all__ = ["fp8_moe", "moe_sort", "moe_sort_scales", "mxfp4_moe"]
