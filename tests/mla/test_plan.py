"""Hints that the planner must refuse, and the cause that it gives."""

import pytest

from codegen.families.mla.plan import plan
from codegen.families.mla.spec import MlaHints
from codegen.family import Unplannable
from codegen.targets import GFX950
from tests.mla.support import variant


@pytest.mark.parametrize(
    "kv_dtype, hints, cause",
    [
        ("fp8_e4m3", {"waves": 12}, "registers"),
        ("fp8_e4m3", {"waves": 8, "stages": 2}, "at least 3 stages"),
        ("bf16", {"waves": 8}, "at least 3 stages"),
        ("mxfp4", {"waves": 12, "row_groups": 2}, "only one row group"),
    ],
)
def test_a_refusal_names_the_cause(kv_dtype, hints, cause):
    with pytest.raises(Unplannable, match=cause):
        plan(variant(kv_dtype=kv_dtype), MlaHints(**hints), GFX950)
