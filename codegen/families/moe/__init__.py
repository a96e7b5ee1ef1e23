"""A fused mixture-of-experts layer over MXFP4 or FP8 weights, and its sorting steps."""

from ...family import Family
from . import table
from .plan import TILINGS, plan
from .spec import MoeHints, MoeSpec, MoeWorkload, joint_limits
from .tiling import sort_lds_bytes


class MoeFamily(Family):
    """With what the templates need that are rendered for a target, and not for a plan."""

    tilings = TILINGS
    sort_lds_bytes = staticmethod(sort_lds_bytes)


FAMILY = MoeFamily(
    "moe",
    MoeSpec,
    MoeWorkload,
    MoeHints,
    plan,
    exports=["fp8_moe", "moe_sort", "moe_sort_scales", "mxfp4_moe"],
    records=(table.Tier, table.Plan),
    joint_limits=joint_limits,
)
