"""indexer_topk: exact and in order, whatever the values."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import generated
from tests.machines import running
from tests.sparse.support import call, expected, int32, spaced, spec

pytestmark = pytest.mark.usefixtures("machine")


def ramp(size):
    return torch.arange(size).float()


def specials(size):
    values = torch.tensor([torch.nan, -torch.inf, -0.0, 0.0, 1e-42, torch.inf])
    return values[torch.multinomial(torch.tensor([40.0, 40, 9, 9, 1, 1]), size, True)]


def comb(period, height=20):
    """The best all fall to a few splits, or to a few tiles, so that guessed cuts are wrong."""
    return lambda size: torch.randn(size) + height * (torch.arange(size) % period < 32)


VALUES = {
    "normal": torch.randn,
    "equal": torch.ones,
    "few values": lambda size: torch.randn(size).round(),
    "cluster with outliers": lambda size: (1 + 1e-6 * torch.randn(size)) * 1e9 ** (ramp(size) == 7),
    "masked": lambda size: torch.randn(size).masked_fill(torch.rand(size) > 0.03, -torch.inf),
    "not finite": specials,
    "mostly zero": lambda size: (torch.randn(size) - 1).relu() * torch.randn(size),
    "rising": ramp,
    "falling": lambda size: -ramp(size),
    "comb of splits": comb(256),
    "comb of tiles": comb(64),
    "comb that overflows the pool": comb(64, -20),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_selects(package=generated, order=None, **arguments):
    out, counts = call("indexer_topk", arguments, package, order=order)
    true_out, true_counts = expected("indexer_topk", arguments)
    assert torch.equal(out.long(), true_out) and counts.tolist() == true_counts.tolist()
    return out


@pytest.mark.parametrize("kind", VALUES)
def test_rows_of_one_tile_of_several_and_of_several_splits(kind):
    lengths = int32(5000, 16000, 30001)
    assert_selects(logits=torch.stack([VALUES[kind](30001) for _ in lengths]), lengths=lengths)


def test_only_a_wrong_guess_reads_the_row_twice(machine):
    if machine.gpu:
        pytest.skip("only the simulator counts bytes")

    def passes(kind):
        with running(generated, checks=()) as session:
            generated.indexer_topk(VALUES[kind](32768)[None], int32(32768))
        return session.launches[0].bytes_read // (4 * 32768)

    assert {kind for kind in VALUES if passes(kind) > 1} == {"comb of splits"}


def test_short_rows_are_whole_and_padded():
    lengths = int32(-(2**31), 0, 1, 2047, 2048, 2049, 2**31 - 1)
    out = assert_selects(logits=torch.randn(7, 2051), lengths=lengths)
    assert out[2].tolist() == [0] + [-1] * 2047 and out[4].tolist() == list(range(2048))


@settings(max_examples=6)
@given(st.integers(0, 12000), st.integers(1, 3), st.sampled_from([1, 48, 64]))
def test_drafts_on_strided_views_give_slots(length, queries, page_size):
    torch.manual_seed(length)
    table = torch.randint(10**5, [2, 12000 // page_size], dtype=torch.int32)
    assert_selects(
        logits=spaced(torch.randn(2 * queries, 12000), 1, 2),
        lengths=int32(length, 2049),
        page_table=spaced(table, 1, 0),
        page_size=page_size,
        queries=queries,
        out=spaced(torch.zeros(2 * queries, 2048, dtype=torch.int32), 3, 0),
    )


def test_a_position_without_a_page_gives_no_slot():
    table = int32(5, -1, 2**30, 3)[None]
    out = assert_selects(
        logits=torch.randn(1, 300), lengths=int32(300), page_table=table, page_size=64
    )
    assert out[0, :300].tolist() == [*range(320, 384), *[-1] * 128, *range(192, 256), *[-1] * 44]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["normal", "equal", "rising", "comb of splits"])
def test_long_rows_whichever_workgroup_comes_last(kind):
    assert_selects(logits=VALUES[kind](300_007)[None], lengths=int32(300_007), order=1)


@pytest.mark.slow
def test_more_rows_than_can_be_split():
    lengths = torch.zeros(300, dtype=torch.int32)
    lengths[[0, 150, 299]] = int32(40000, 2500, 33000)
    assert_selects(logits=torch.randn(40000).expand(300, -1), lengths=lengths)


@pytest.mark.slow
@pytest.mark.parametrize("k", [1, 700, 4096])
def test_other_k(generate_package, k):
    package, lengths = generate_package(spec("indexer_topk", k=k)), int32(k + 1, 9000, 50000)
    for kind in ("normal", "few values"):
        logits = torch.stack([VALUES[kind](50000) for _ in lengths])
        assert_selects(package, logits=logits, lengths=lengths, k=k)


def test_aiters_name():
    logits, buffer = torch.randn(4, 3000), torch.full([6, 2100], 7, dtype=torch.int32)
    with running(generated):
        generated.aiter_compat.top_k_per_row_decode(
            logits, 2, int32(3000, 10), buffer[:, :2048], 4, 3000, 1
        )
    assert buffer[0, :2048].tolist() == sorted(logits[0, :2999].topk(2048).indices.tolist())
    assert buffer[3, :11].tolist() == [*range(10), -1]
    assert (buffer[4:] == 7).all() and (buffer[:, 2048:] == 7).all()


def test_rows_must_divide_among_requests():
    with pytest.raises(ValueError, match="same number of rows"):
        call("indexer_topk", {"logits": torch.zeros(3, 8), "lengths": int32(8), "queries": 2})


def test_a_page_table_needs_its_page_size():
    arguments = {"logits": torch.zeros(1, 8), "lengths": int32(8), "page_table": int32(3)[None]}
    with pytest.raises(TypeError, match="page_size must be given with page_table"):
        call("indexer_topk", arguments)
