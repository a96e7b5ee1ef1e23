"""Which calls are served, which go back to the engine, and what the log says of it."""

import inspect
import weakref
from pathlib import Path

import pytest
import torch

import generated
from codegen.plugins.operations import LINEAR
from codegen.plugins.router import StrictError
from tests.plugins.support import THEIRS, is_served, linear, linear_arguments
from tests.serving import support


@pytest.fixture(scope="module")
def committed(generate_package):
    mla = "[[kernel]]\nheads = 16\nq_dtype = 'bf16'\nkv_dtype = 'fp8_e4m3'\n"
    return Path(generate_package(f"family = 'mla'\n{mla}").__file__).parent


def aiters(name, *, without=(), reverse=False, **extra):
    """A function of aiter's, with our signature or a changed one."""
    ours = inspect.signature(getattr(generated.aiter_compat, name)).parameters
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    kept = [one for key, one in ours.items() if key not in without and one.kind == kind]
    required = [one for one in kept if one.default is one.empty]
    added = [inspect.Parameter(key, kind, default=value) for key, value in extra.items()]

    def function(*args, **kwargs):
        return THEIRS

    order = [*required[:: -1 if reverse else 1], *kept[len(required) :], *added]
    function.__signature__ = inspect.Signature(order)
    return function


def moe(tokens=3, is_shuffled=True):
    call = support.moe(ids=support.IDS[:1] * tokens)[0]
    call["w1"].is_shuffled = call["w2"].is_shuffled = is_shuffled
    return call


def test_losing_sizes_go_to_the_engine_and_make_no_kernel(start, tmp_path):
    router = start()
    assert not is_served(linear(router, m=1025))
    narrow = {"w1": torch.zeros(4, 2 * 384, 128, dtype=torch.uint8), "gate_mode": "interleave"}
    assert not is_served(router.around("fused_moe")(aiters("fused_moe"), **moe(1025) | narrow))
    assert "from 1025 tokens and 257 channels on MXFP8" in str(router.summary.left)
    wide = narrow | {"w1": torch.zeros(4, 2 * 768, 128, dtype=torch.uint8)}
    assert not is_served(router.around("fused_moe")(aiters("fused_moe"), **moe(4097) | wide))
    assert "from 4097 tokens and 768 channels on MXFP8" in str(router.summary.left)
    assert not (tmp_path / "specs").exists()
    assert is_served(linear(router, m=1024))
    assert is_served(router.around("fused_moe")(aiters("fused_moe"), **moe(1025)))
    assert is_served(linear(start(all_sizes=True), m=1025))


def test_under_batch_invariance_no_size_chooses_the_kernel(start):
    router = start(is_invariant=True)
    assert all(is_served(linear(router, m=m, batch_invariant=True)) for m in (1, 1025))
    assert not is_served(router.around("fused_moe")(aiters("fused_moe"), **moe()))


@pytest.mark.parametrize(
    ("change", "given", "reason"),
    [
        ({"window": -1}, {}, None),
        ({"window": -1}, {"window": -1}, None),
        ({"window": -1}, {"window": 128}, "given window, an argument that wavesmith lacks"),
        ({"without": ["logit_cap"], "logit_cap": 30.0}, {}, "logit_cap is 30.0"),
        ({}, {"logit_cap": 30.0}, "logit_cap is 30.0"),
    ],
)
def test_another_aiter_cannot_change_a_result_unseen(start, committed, change, given, reason):
    router, call = start(package=committed), support.mla()[0] | given
    result = router.around("mla_decode_fwd")(aiters("mla_decode_fwd", **change), **call)
    assert is_served(result) == (reason is None)
    assert all(reason in said for said in router.summary.left.values())


def test_arguments_go_by_aiters_names(start, committed):
    router, call = start(package=committed), support.mla()[0]
    theirs, hook = aiters("mla_decode_fwd", reverse=True), router.around("mla_decode_fwd")
    args = [call.pop(name) for name in list(theirs.__signature__.parameters)[:8]]
    assert hook(theirs, *args, **call)[0] is args[-3]
    assert not is_served(hook(lambda *args, **kwargs: THEIRS, *args, **call))


def test_a_function_behind_a_torch_op_gets_its_names_and_defaults_from_the_schema(start):
    def hidden(*args, **kwargs):
        return THEIRS

    hook = start().around("gemm_a8w8_blockscale")
    codes = [torch.zeros(rows, 128, dtype=torch.float8_e4m3fn) for rows in (3, 32)]
    with torch.library._scoped_library("aiter", "FRAGMENT") as library:
        tensors = "Tensor WQ, Tensor XQ, Tensor x_scale, Tensor w_scale"
        library.define(f"gemm_a8w8_blockscale({tensors}, ScalarType dtype=5) -> Tensor")
        y = hook(hidden, *codes[::-1], torch.ones(3, 1), torch.ones(1, 1))
    assert (y.shape, y.dtype) == ((3, 32), torch.float16)


def test_a_namesake_with_other_parameters_is_served_and_has_the_same_limit(start):
    def tuned(A, B, bias=None, otype=None, scale_a=None):
        return THEIRS

    hook, w = start().around("gemm_a16w16"), torch.ones(32, 128, dtype=torch.float16)
    assert hook(tuned, w.new_ones(2, 3, 128), w).dtype == torch.float16
    assert not is_served(hook(tuned, w.new_ones(2, 300, 128), w))
    assert not is_served(hook(tuned, w, w.new_ones(1024, 128)))
    assert not is_served(hook(tuned, w, w, scale_a=torch.ones(1)))


def test_vllms_cache_write_ignores_tokens_without_a_slot(start):
    def theirs(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale, skip_scale=False):
        return THEIRS

    router, rows = start(), torch.ones(8, 576, dtype=torch.bfloat16)
    arguments = rows[:, :512], rows[:, 512:], rows.new_ones(2, 16, 576), torch.arange(5)
    hook = router.around("concat_and_cache_mla")
    assert is_served(hook(theirs, *arguments, "auto", torch.ones(()), skip_scale=True))


def test_arguments_of_an_unforeseen_kind_stay_with_the_engine(start):
    router, x = start(), torch.ones(2, 64, dtype=torch.bfloat16)
    hook, theirs = router.around("fused_flatten_fp8_group_quant"), lambda x, group_size: THEIRS
    assert not is_served(hook(theirs, x.tolist(), 32))
    assert "not as we expect" in str(router.summary.left)


def test_a_skipped_operation_stays_with_the_engine_and_a_misspelt_one_is_named(start, caplog):
    router = start(skipped=frozenset({"linear", "liner"}), strict=True)
    router.summary.hooked.append("linear")
    assert not is_served(linear(router))
    router.log_summary("SWITCH")
    assert "WAVESMITH_SKIP names no hook with liner" in caplog.messages[0]


def test_experts_of_an_unknown_layout_stay_with_the_engine(start, committed):
    router = start(package=committed)
    router.around("fused_moe")(aiters("fused_moe"), **moe(is_shuffled=False))
    router.around("fused_moe")(aiters("fused_moe", without=["gate_mode"]), **moe())
    first, second = router.summary.left.values()
    assert "not marked is_shuffled" in first and "no gate_mode" in second


def test_a_misaligned_call_falls_back_after_aligned_ones_were_served(start):
    router, x = start(), torch.ones(1025, dtype=torch.bfloat16)
    served = [is_served(linear(router, x=x[at:][:1024].view(4, 256))) for at in (0, 1, 0)]
    assert served == [True, False, True]


def test_no_tensor_is_kept(start):
    router, call = start(), linear_arguments()
    router.backend.run = lambda launch: None
    router.call(LINEAR, call, pytest.fail)
    weight = weakref.ref(call.pop("weight"))
    assert weight() is None


def test_dynamo_traces_the_original_and_the_log_says_so(start, committed):
    router = start(package=committed)
    hook = router.around("fused_moe")
    traced = torch.compile(lambda x: hook(torch.neg, x), backend="eager", fullgraph=True)
    assert traced(torch.ones(1)) == -1
    assert "inside torch.compile" in str(router.summary.left)


@pytest.mark.parametrize(("call", "reason"), [({"m": 2000}, "ALL_SIZES"), ({"n": 8}, "N = 8")])
def test_strict_mode_raises(start, committed, call, reason):
    with pytest.raises(StrictError, match=f"linear would stay with vLLM: .*{reason}"):
        linear(start(package=committed, strict=True), **call)


def test_the_log_has_one_summary_and_then_only_news(start, caplog, monkeypatch):
    monkeypatch.setenv("SWITCH", "1")
    router = start()
    router.around("fused_moe")
    for m in (1, 2, 2000, 3000):
        linear(router, m=m)
    assert not caplog.records
    router.log_summary("SWITCH")
    router.log_summary("SWITCH")
    for m in (3, 4, 4000):
        linear(router, m=m)
        linear(router, x=torch.ones(m % 7, 2, 256, dtype=torch.bfloat16))
    summary, news = caplog.messages
    assert [line.split(":")[0] for line in summary.splitlines()[1:]] == [
        *("  serves linear", "  leaves linear", "  not called yet", "  specs")
    ]
    assert news.startswith("wavesmith leaves linear to the engine: a has shape [3, 2, 256]")


def test_only_the_first_rank_logs_the_summary(start, committed, caplog, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    for rank in range(2):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        start(package=committed).log_summary("SWITCH")
    (summary,) = caplog.messages
    assert "SWITCH=1 is not set" in summary
