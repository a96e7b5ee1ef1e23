"""The indexer's preparation, cache and logits, and aiter's names for them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import generated
from codegen.harness.accuracy import relative_l2
from codegen.references import indexer_cache
from tests import machines
from tests.machines import running
from tests.sparse.support import call, expected, int32, logits_call, prepare_call, spaced, spec

pytestmark = pytest.mark.usefixtures("machine")

FP8 = torch.float8_e4m3fn
PAGES = [(1, "plain"), (16, "shuffled"), (48, "plain"), (128, "shuffled")]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_prepares(arguments, package=generated):
    true_q, true_weights, true_cache = expected("indexer_prepare", arguments)
    untouched = (arguments["cache"] == true_cache).all(-1)
    q, weights = call("indexer_prepare", arguments, package)
    assert relative_l2(q, true_q) < 1e-3 and relative_l2(weights, true_weights) < 1e-4
    assert torch.equal(arguments["cache"][untouched], true_cache[untouched])
    assert (arguments["cache"] != true_cache).sum() <= 2  # float32 may tip a rounding.


def assert_scores(arguments, package=generated):
    true = expected("indexer_logits", arguments)
    out = spaced(torch.full(true.shape, torch.nan), 1, 2)
    call("indexer_logits", arguments | {"out": out}, package)
    finite = true.isfinite()
    assert_close(out[~finite].double(), true[~finite], equal_nan=True)
    # sm_90's FP8 products keep only about 14 bits of their sums.
    assert relative_l2(out[finite], true[finite]) < (
        1e-6 if machines.current.target == "gfx950" else 3e-4
    )
    return out


@pytest.mark.parametrize("neox", [True, False])
def test_preparing_strided_views_with_bad_slots_and_positions(neox):
    arguments = prepare_call(13, heads=19) | {"neox": neox}
    views = {name: spaced(arguments[name]) for name in ("q", "head_weights", "k", "cache", "cos")}
    assert_prepares(arguments | views)


def test_where_a_key_lies_in_its_page():
    k = torch.zeros(2, 128).bfloat16()
    k[:, 37] = 3.0
    cache = torch.zeros(2, 64, 132, dtype=torch.uint8)
    with running(generated):
        generated.aiter_compat.indexer_k_quant_and_cache(
            k, cache.view(FP8), torch.tensor([64 + 18, -1]), 128, "ue8m0", preshuffle=True
        )
    true = torch.zeros(2, 64 * 132, dtype=torch.uint8)
    true[1].view(FP8)[2048 + 2 * 256 + 2 * 16 + 5] = 384.0
    true[1].view(torch.float32)[64 * 32 + 18] = 2.0**-7
    assert torch.equal(cache.flatten(1), true)


@pytest.mark.parametrize("compute_all", [False, True])
def test_aiter_skips_the_queries_of_padding_unless_told(compute_all):
    a = prepare_call(9, heads=2)
    q, weights, cache = expected("indexer_prepare", a)
    q_out, weights_out = torch.zeros(9, 2, 128, dtype=FP8), torch.zeros(9, 2)
    with running(generated):
        generated.aiter_compat.indexer_qk_rope_quant_and_cache(
            *(a["q"], q_out, a["head_weights"], weights_out, a["k"], a["cache"].view(-1, 64, 132)),
            *(a["slots"], a["norm_weight"], a["norm_bias"], a["positions"], a["cos"], a["sin"]),
            *(1e-6, 128, "ue8m0", a["weight_scale"]),
            preshuffle=True,
            compute_all_q_rope=compute_all,
        )
    if not compute_all:
        q[7] = weights[7] = 0
    assert_close((q_out.double(), weights_out.double(), a["cache"]), (q, weights, cache))


@settings(max_examples=6)
@given(
    st.lists(st.integers(-1, 330), min_size=1, max_size=4),
    st.integers(1, 4),
    st.sampled_from([32, 64]),
)
def test_ragged_drafts(lengths, queries, heads):
    torch.manual_seed(0)
    arguments = logits_call(lengths, queries, heads, width=300)
    assert_scores(arguments | {name: spaced(arguments[name]) for name in ("q", "weights", "cache")})


def test_a_page_that_does_not_exist_scores_minus_infinity():
    arguments = logits_call([400], 1, 32, width=400)
    arguments["page_table"] = int32(0, -1, len(arguments["cache"]), 2**31 - 1, 1)[None]
    out = assert_scores(arguments)
    assert out[0].isinf().tolist() == [False] * 64 + [True] * 192 + [False] * 64 + [True] * 80


def test_stale_keys_in_the_last_page_do_not_matter():
    arguments = logits_call([70], 2, 32, width=128)
    slots = int(arguments["page_table"][0, 1]) * 64 + torch.arange(6, 64)
    arguments["cache"][indexer_cache.places(slots, 64, "shuffled")] = 0xFF
    assert_scores(arguments)


@pytest.mark.slow
def test_workgroups_that_take_many_tiles_or_many_requests():
    assert_scores(logits_call([300_000], 1, 32, width=300_000))
    assert_scores(logits_call(torch.randint(-100, 130, [700]).tolist(), 1, 32, width=130))
    assert_scores(logits_call([*[3] * 600, *[0] * 100, 5], 9, 32, width=8))  # One to a group.


def test_the_work_follows_the_lengths_and_a_draft_shares_its_keys(machine):
    if machine.gpu:
        pytest.skip("only the simulator counts bytes")

    def bytes_read(queries, width):
        with running(generated, checks=()) as session:
            generated.indexer_logits(
                **logits_call([640], queries, 32, width=640) | {"width": width}
            )
        return session.launches[0].bytes_read

    assert bytes_read(1, 640) == bytes_read(1, 1 << 20)
    assert bytes_read(4, 640) - bytes_read(1, 640) <= 10 * 3 * 32 * 132  # Queries, for ten tiles.


@pytest.mark.slow
@pytest.mark.parametrize(("page_size", "layout"), PAGES)
def test_other_pages(generate_package, page_size, layout):
    keys = {"page_size": page_size, "layout": layout}
    writing = keys | {"pow2_scales": False}
    arguments = prepare_call(13, heads=3, page_size=page_size) | writing
    arguments |= {name: arguments[name].float() for name in ("cos", "sin")}
    assert_prepares(
        arguments, generate_package(spec("indexer_prepare", **writing, table_dtype="fp32"))
    )

    write = {name: arguments[name] for name in ("k", "cache", "slots")} | writing
    true = expected("indexer_write", write)
    call("indexer_write", write, generate_package(spec("indexer_write", **writing)))
    assert torch.equal(write["cache"], true)

    heads, queries = {1: (16, 1), 16: (64, 8), 48: (48, 3), 128: (128, 2)}[page_size]
    arguments = logits_call([301, 0, 17], queries, heads, width=333, page_size=page_size)
    arguments["page_table"][0, 1] = -1
    assert_scores(arguments | keys, generate_package(spec("indexer_logits", heads=heads, **keys)))


def test_aiters_logits_on_one_layer_of_a_shared_allocation():
    a = logits_call([100, 3], 2, 32, width=150)
    cache = spaced(a["cache"], 8448, 0).unflatten(1, (64, 1, 132))
    out = torch.full([4, 150], torch.nan)
    with running(generated):
        generated.aiter_compat.deepgemm_fp8_paged_mqa_logits(
            *(a["q"], cache, a["weights"].repeat(2, 1), out, a["lengths"], a["page_table"], 150),
            Preshuffle=True,
            KVBlockSize=64,
        )
    assert_close(
        out, call("indexer_logits", a | {"out": out * torch.nan}), rtol=0, atol=0, equal_nan=True
    )
    assert out.isfinite().sum(1).tolist() == [99, 100, 2, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_size": 1, "cache": torch.zeros(2, 132, dtype=torch.uint8)}, "one plain key"),
        (
            {"q": torch.zeros(1, 17, 32, 128, dtype=FP8), "weights": torch.zeros(17, 32)},
            "fit in LDS",
        ),
        ({"page_size": 16}, "cache has shape"),
        ({"layout": "plain"}, 'family = "indexer_logits"'),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        call("indexer_logits", logits_call([5], 2, 32, width=8) | changes)


def test_the_width_has_no_default():
    arguments = logits_call([800], 1, 32, width=800)
    del arguments["width"]
    with pytest.raises(TypeError, match="width"):
        call("indexer_logits", arguments)
