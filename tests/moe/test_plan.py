"""What MoE specs may say, and what they add to the generated package."""

import dataclasses
import difflib
import re

import pytest

from codegen.errors import SpecError
from codegen.families.moe.plan import plan
from codegen.families.moe.spec import MoeHints
from codegen.output.render import render
from codegen.specs.loader import load_specs
from codegen.targets import GFX950, SM_90
from tests.moe.support import TASK, spec_text, variant


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (spec_text(variant(intermediate=360)), "intermediate = 360: use a multiple of 32"),
        (
            spec_text(TASK, large_gate_up_rows=128, large_gate_up_waves=16),
            "rows = 128: .* registers",
        ),
        (spec_text(TASK, small_gate_up_depth=8), "small_gate_up_depth = 8: .* depth"),
        (spec_text(TASK, small_down_rows=8), "small_down_rows = 8: use a multiple of 16 on gfx950"),
    ],
    ids=["width", "registers", "depth", "rows"],
)
def test_impossible_specs_are_refused(generate_package, text, message):
    with pytest.raises(SpecError, match=message):
        generate_package(text)


LONGEST = {"scale_rule": "rceil", "activation": "swiglu_clamped", "bias": True, "top_k": 32}
APART = {"medium_down_rows": 112, "large_down_rows": 128, "huge_down_rows": 96}  # No tiers merge.
LAYER = variant(experts=257, top_k=9, hidden=7168)  # It has every tier.


def changed_lines(folder, target, before, after):
    packages = []
    for text in (before, after):
        (folder / "moe.toml").write_text(
            f'targets = ["{target}"]\n' + text.replace("gfx950", target)
        )
        packages.append(render(load_specs(folder)))
    old, new = packages
    diffs = (
        list(difflib.unified_diff(old.get(path, "").splitlines(), text.splitlines(), n=0))[2:]
        for path, text in new.items()
        if text != old.get(path)
    )
    return [line for diff in diffs for line in diff if line[0] in "+-"]


@pytest.mark.parametrize(
    ("target", "spec", "hints"),
    [
        ("gfx950", variant(experts=128, hidden=32768, intermediate=32768, **LONGEST), APART),
        ("gfx950", variant(experts=2048, hidden=32768, intermediate=32768, **LONGEST), APART),
        ("sm_90", variant(experts=768, hidden=32768, intermediate=32768, **LONGEST), {}),
        (
            "sm_90",
            variant(experts=100, hidden=30720, intermediate=30720, **LONGEST),
            {"medium_gate_up_rows": 104, "medium_gate_up_waves": 12}
            | {"large_gate_up_rows": 152, "huge_gate_up_rows": 160},
        ),
    ],
)
def test_a_shape_adds_under_40_lines_of_at_most_100_columns(tmp_path, target, spec, hints):
    others = spec_text(dataclasses.replace(spec, ties="even"), **hints)  # It has the same entries.
    added = spec_text(spec, **hints).partition("\n")[2]
    lines = changed_lines(tmp_path, target, others, others + added)
    assert 35 < len(lines) < 40 and max(len(line[1:]) for line in lines) <= 100


def test_a_retune_changes_only_numbers(tmp_path):
    """With these waves gate_up stops sorting, so even its parameters change."""
    retuned = spec_text(LAYER, small_gate_up_waves=4, large_down_rows=64)
    lines = changed_lines(tmp_path, "gfx950", spec_text(LAYER), retuned)
    removed, added = (" ".join(x[1:] for x in lines if x[0] == sign).split() for sign in "-+")
    assert removed != added
    assert [re.sub(r"\d+", "0", word) for word in removed] == [
        re.sub(r"\d+", "0", word) for word in added
    ]


def test_short_runs_keep_their_window_up_to_its_end_before_down_is_grouped():
    spec = variant(experts=384, top_k=6, hidden=7168, intermediate=768)
    row = plan(spec, MoeHints(), GFX950).row
    assert [row.down_tier(tokens)[1].grouped for tokens in (513, 1024, 1025)] == [0, 0, 1]
    assert plan(spec, MoeHints(large_down_rows=16), GFX950).row.tier(513)[0] == "huge"


def test_on_sm_90_the_large_tier_serves_while_its_m_tiles_hold_a_run():
    spec = variant(experts=257, top_k=9, hidden=7168)
    row = plan(spec, MoeHints(), SM_90).row
    assert [row.tier(tokens)[0] for tokens in (513, 1024, 1025)] == ["large", "large", "huge"]
    assert [row.down_tier(n)[0] for n in (512, 513, 768, 769)] == ["large", "huge", "huge", "large"]
    assert plan(spec, MoeHints(huge_down_depth=3), SM_90).row.tier(513)[0] == "huge"


def test_on_sm_90_the_large_tiers_hints_hold_at_any_size_and_keep_their_window():
    spec = variant(experts=257, top_k=9, hidden=7168, intermediate=2048)
    assert plan(spec, MoeHints(), SM_90).tiers[-1].down.grouped
    tiers = plan(spec, MoeHints(large_down_waves=16, large_down_depth=4), SM_90).tiers
    downs = [tier.down for tier in tiers if tier.name in ("large", "huge")]
    assert {(down.waves, down.depth, down.window_tokens) for down in downs} == {(16, 4, 256)}
    down = plan(spec, MoeHints(huge_down_depth=3), SM_90).tiers[-1].down
    assert down.grouped and down.depth == 3


def test_on_sm_90_hints_that_leave_no_lds_for_the_sort_keep_prepare():
    hints = MoeHints(small_gate_up_rows=16, small_gate_up_waves=16, small_gate_up_depth=6)
    assert plan(LAYER, MoeHints(), SM_90).row.small.sorts
    assert not plan(LAYER, hints, SM_90).row.small.sorts


def test_on_sm_90_huge_hints_that_do_not_fit_are_ignored_as_in_version_0_1():
    spec = variant(experts=33, top_k=9, hidden=7168, intermediate=2048)
    hints = MoeHints(huge_down_rows=112, huge_down_waves=16)
    assert plan(spec, hints, SM_90).row == plan(spec, MoeHints(), SM_90).row


def test_a_layer_whose_tiers_sort_for_themselves_has_no_prepare_few():
    wide = variant(experts=128, top_k=4, hidden=3072, intermediate=3072, a_dtype="bf16")
    narrow = variant(experts=257, top_k=9, hidden=7168, intermediate=256)
    assert [plan(spec, MoeHints(), GFX950).few_tokens for spec in (wide, narrow)] == [0, 512]
