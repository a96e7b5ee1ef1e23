"""The calibration's copy of aiter's MLA benchmark does the work that aiter does."""

import itertools

import pytest
import torch

from benchmarks.aiter_mlas import schedule


@pytest.mark.parametrize(("batch", "kv_len"), [(1, 21), (5, 8192), (128, 23333), (700, 100)])
def test_the_schedule_covers_every_token_once(batch, kv_len):
    pieces = list(itertools.chain(*schedule([kv_len] * batch)))
    slots = torch.cat([torch.arange(start, stop) for *_, start, stop in pieces])
    assert slots.equal(torch.arange(batch * kv_len))
    for request, split, start, stop in pieces:
        assert start // kv_len == request == (stop - 1) // kv_len
        assert (split is None) == (stop - start == kv_len)


def test_a_share_includes_the_charge_for_starting():
    # 512 blocks and a charge of 16, over 32 shares, are 17 blocks each.
    lengths = [stop - start for *_, start, stop in itertools.chain(*schedule([8192]))]
    assert lengths == [272] * 30 + [32]
