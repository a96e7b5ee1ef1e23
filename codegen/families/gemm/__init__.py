"""Matrix products with MXFP4, FP8 or 16-bit weights."""

from ...family import Family
from . import table
from .plan import plan
from .spec import GemmHints, GemmSpec, GemmWorkload, joint_limits

FAMILY = Family(
    "gemm",
    GemmSpec,
    GemmWorkload,
    GemmHints,
    plan,
    exports=["bf16_gemm", "fp8_gemm", "mxfp4_gemm"],
    records=(table.Tiling, table.Plan),
    joint_limits=joint_limits,
)
