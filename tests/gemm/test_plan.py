import bisect
import dataclasses
import difflib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codegen.arithmetic import ceil_div
from codegen.errors import SpecError
from codegen.families.gemm.plan import plan
from codegen.families.gemm.spec import GemmHints, GemmSpec, TilingHints
from codegen.families.gemm.table import Plan, Tiling
from codegen.output.render import render
from codegen.planning import fits
from codegen.specs.loader import load_specs
from codegen.targets import GFX950, SM_90
from tests.gemm.support import SHIPPED, spec_text


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "gemm.toml").write_text(text)
        return load_specs(tmp_path)

    return load


def changed_lines(before, after):
    old, new = render(before), render(after)
    diffs = (
        difflib.unified_diff(old.get(path, "").splitlines(), new[path].splitlines(), n=0)
        for path in new
    )
    return [line for diff in diffs for line in list(diff)[2:] if line[0] in "+-"]


@pytest.mark.parametrize(
    ("changes", "tilings", "message"),
    [
        ({"n": 24}, {}, "n = 24: use a multiple of 16"),
        ({"k": 48}, {}, "k = 48: use a multiple of 32"),
        ({"batch_invariant": True}, {"m16": {"splits": 2}}, "m16.*batch_invariant needs"),
        ({"n": 2**20, "k": 2**12}, {}, "n x k may be at most"),
        ({"a_dtype": "mxfp4", "ties": "away"}, {}, "ties.*applies only"),
        ({}, {"m16": {"colls": 16}}, 'did you mean "cols"'),
        ({}, {"m16": {"elastic": True}}, "m16.*past M = 32 can be elastic"),
        ({}, {"m64": {"elastic": True, "rows": 256, "cols": 1024}}, "m64.*registers"),
        ({}, {"m16": {"splits": 3}}, "m16.*splits empty"),
        ({}, {"m16": {"waves": 4, "slices": 3}}, "slices must divide waves"),
        ({"k": 4096}, {"large": {"rows": 256, "steps": 8}}, "large.*bytes of LDS"),
        ({}, {"large": {"rows": 256, "cols": 1024, "slices": 1}}, "registers"),
    ],
)
def test_what_cannot_be_built_is_refused(load, changes, tilings, message):
    with pytest.raises(SpecError, match=message):
        load(spec_text(dataclasses.replace(SHIPPED, **changes), **tilings))


@settings(max_examples=15)
@given(st.integers(1, 2048), st.integers(1, 512), st.sampled_from(["plain", "shuffled"]))
def test_any_shape_decodes_in_one_launch_and_one_pass(tiles, pairs, layout):
    spec = GemmSpec(n=16 * tiles, k=64 * pairs, layout=layout)
    for tiling in plan(spec, GemmHints(), GFX950).tilings[:3]:
        assert tiling.fused and tiling.rows >= tiling.range.most_m


@settings(max_examples=15)
@given(st.integers(1, 2048), st.integers(1, 1024), st.sampled_from(["bf16", "mxfp4"]))
def test_any_shape_can_be_batch_invariant_with_the_key_or_without(tiles, blocks, a_dtype):
    spec = GemmSpec(n=16 * tiles, k=32 * blocks, layout="shuffled", a_dtype=a_dtype)
    for target in (GFX950, SM_90):
        ordinary = plan(spec, GemmHints(), target)
        assert ordinary.row.invariant >= 0
        invariant = plan(dataclasses.replace(spec, batch_invariant=True), GemmHints(), target)
        assert {(t.slices, t.splits, t.stagger) for t in invariant.tilings} == {(1, 1, False)}


@given(
    st.integers(1, 40) | st.integers(1, 9000),
    st.sampled_from([8, 16, 96, 256]),
    st.integers(1, 600),
)
def test_an_elastic_launch_covers_the_rows_in_the_fewest_rounds(m, most_rows, width):
    down, rows = Tiling.partition(m, most_rows, width, 256)
    assert 0 < rows <= most_rows and 0 < m - (down - 1) * rows <= most_rows
    assert ceil_div(down * width, 256) == ceil_div(ceil_div(m, most_rows) * width, 256)


@settings(max_examples=10)
@given(st.integers(1, 2**16), st.integers(1, 2**15), st.sampled_from(["bf16", "mxfp4"]))
def test_each_range_holds_the_m_in_its_name(tiles, blocks, a_dtype):
    k = 32 * min(blocks, 2**22 // tiles)
    planned = plan(
        GemmSpec(n=16 * tiles, k=k, layout="plain", a_dtype=a_dtype), GemmHints(), GFX950
    )
    for index, tiling in enumerate(planned.tilings):
        assert bisect.bisect_left(planned.ends, tiling.range.planned_m) == index
        assert fits(tiling) and tiling.elastic == (tiling.range.planned_m > 32)


@pytest.mark.parametrize(
    "keys",
    [
        dict(n=7168, k=256, layout="shuffled"),
        dict(n=512, k=7168, layout="shuffled", a_dtype="mxfp4"),
        dict(n=8192, k=28672, layout="shuffled", a_dtype="mxfp4"),
        dict(n=7168, k=16384, layout="shuffled", a_dtype="fp8_e4m3", b_dtype="fp8_e4m3"),
        dict(n=256, k=7168, layout="plain", b_dtype="bf16"),
    ],
)
def test_by_the_estimate_one_more_row_never_costs_a_quarter_more(keys):
    planned = plan(GemmSpec(**keys), GemmHints(), GFX950)

    def cost(m):
        heads = [Plan.head(edge) for edge, last in planned.tails if edge < m <= last]
        parts = (heads[0], m - heads[0]) if heads else (m,)
        return sum(planned.tilings[bisect.bisect_left(planned.ends, p)].cost_at(p) for p in parts)

    edges = {*planned.ends, *(last for _, last in planned.tails), *range(32, 16385, 32)}
    assert max(cost(m + 1) / cost(m) for m in edges) < 1.25


def test_a_hinted_range_keeps_its_ends_and_its_rows():
    hinted = plan(SHIPPED, GemmHints(m256=TilingHints(rows=32)), GFX950)
    assert hinted.ends[3:5] == (64, 256)
    assert (hinted.tilings[4].rows, hinted.tilings[4].elastic) == (32, False)


@pytest.mark.parametrize("target", ["gfx950", "sm_90"])
def test_a_shape_adds_under_40_lines_of_at_most_100_columns(load, target):
    widest = GemmSpec(n=131072, k=16384, layout="shuffled", scale_rule="rceil", ties="away")
    widest = dataclasses.replace(widest, bias=True, out_dtype="fp16", batch_invariant=True)
    targets = f'targets = ["{target}"]\n'
    one, two = load(targets + spec_text(SHIPPED)), load(targets + spec_text(SHIPPED, widest))
    lines = changed_lines(one, two)
    assert 0 < len(lines) < 40 and max(len(line[1:]) for line in lines) <= 100


def test_a_retune_changes_only_numbers(load):
    one, retuned = load(spec_text(SHIPPED)), load(
        spec_text(SHIPPED, m64={"rows": 64, "fused": False})
    )
    lines = changed_lines(one, retuned)
    removed, added = ([re.sub(r"\d+", "0", x[1:]) for x in lines if x[0] == sign] for sign in "-+")
    assert len(added) == 4 and removed == added
