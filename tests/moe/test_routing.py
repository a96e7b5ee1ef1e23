"""mxfp4_moe under every kind of routing that a server can send."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from codegen.targets import GFX950
from tests.moe.support import NARROW, TASK, assert_accurate, routed, run, spec_text, with_ids

pytestmark = pytest.mark.usefixtures("machine")


@settings(max_examples=15)
@given(
    tokens=st.sampled_from([1, 2, 16, 17, 32, 33, 128, 129, 171, 342, 513]),
    popular=st.integers(1, 12),
    masked=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_routing(package, tokens, popular, masked, seed):
    """Ids repeat within tokens, crowd onto a few experts, and stray out of range."""
    random = torch.Generator().manual_seed(seed)
    ids = 14 if masked else NARROW.experts
    pool = torch.randint(-1, ids + 1, (popular,), generator=random)
    chosen = pool[torch.randint(popular, (tokens, NARROW.top_k), generator=random)]
    mask = (torch.randperm(ids, generator=random) < NARROW.experts).int() if masked else None
    assert_accurate(package, with_ids(NARROW, chosen, expert_mask=mask, seed=seed), order=seed)


def test_ids_far_out_of_range_add_nothing(package):
    ids = [[-1, 2**31 - 1, 9], [-(2**31), 2048, 3], [2048 + 3, -2, 65536]]
    out, _ = assert_accurate(package, with_ids(NARROW, ids))
    assert out.any(dim=1).tolist() == [False, True, False]


def test_no_token_is_routed_here(package):
    assert not run(package, with_ids(NARROW, [[-1] * 3] * 40))[0].any()


def test_all_tokens_on_one_expert(package):
    assert_accurate(package, with_ids(NARROW, [[-1, 8, -1]] * 700))


def test_more_tokens_than_fit_one_window(generate_package, package, machine):
    if machine.target == "sm_90":  # Without a hint, it would have no windows.
        package = generate_package(spec_text(NARROW, large_down_rows=48))
    _, launches = assert_accurate(package, routed(NARROW, 2051))
    x, y, z = launches[2].grid
    windows = x // GFX950.xcds * z if machine.target == "gfx950" else y
    assert len(launches) == 3 and windows >= 3


@pytest.mark.parametrize("tokens", [24, 200, 520])
def test_the_order_of_workgroups_changes_no_bit(package, tokens):
    inputs = routed(NARROW, tokens)
    first, *others = (run(package, inputs, order=order)[0] for order in (None, 1, 2))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("mask", [[-1, -1, 0, 1], [0, 1, 2, 3], [1, 1, 1, 1, 1]])
def test_a_mask_that_cannot_be_right_gives_nan(package, mask):
    inputs = with_ids(TASK, [[0, 1, 2, 3], [4, 3, 2, 1]])
    out, _ = run(package, inputs | {"expert_mask": torch.tensor(mask, dtype=torch.int32)})
    assert out.isnan().all()
