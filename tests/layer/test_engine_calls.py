"""aiter's functions on the views that vLLM and SGLang pass, against formulas written out here."""

import pytest
import torch

import generated
from codegen.families.quant.reference import mxfp4_quantize_reference
from codegen.harness import fp8, mxfp4
from codegen.harness.accuracy import relative_l2
from generated import aiter_compat as aiter
from tests import machines
from tests.ops.support import assert_same_bits, on

TOKENS, HEADS = 4, 2
# A slice, as of a batch's later tokens. The second is padding, and the last is past the cache.
SLOTS = torch.tensor([3, 5, -1, 0, 8])[1:]
BF16, FP8 = 2**-8, 2**-4  # The most that one rounding loses.
fp8_bmm = aiter.batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant


@pytest.fixture
def session(machine):
    torch.manual_seed(0)
    with machines.running(generated) as session:
        yield session


def normal(*shape):
    return torch.randn(shape).bfloat16()


def norm(x, weight, eps):
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), eps)


def in_fp4(x):
    return mxfp4.dequantize(*mxfp4_quantize_reference(x))


def rotated(x, angles):
    a, b, cos, sin = x[..., 0::2].double(), x[..., 1::2].double(), angles.cos(), angles.sin()
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


class Attention:
    """Slices of two projections, and aiter's tables."""

    def __init__(self, nope_dim, tokens=TOKENS):
        self.q_nope, self.q_pe = normal(tokens, HEADS, nope_dim + 64).split([nope_dim, 64], -1)
        _, self.kv_c, self.k_pe = normal(tokens, 1, 2112).split([1536, 512, 64], -1)
        self.positions, angles = (
            torch.arange(-2, 2 * tokens, 2)[1:],
            torch.rand(2 * tokens, 1, 1, 32) * 6,
        )
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        self.angles = angles[self.positions, 0].double()
        self.slots = SLOTS if tokens == TOKENS else torch.arange(tokens) - 1
        self.cache, self.scale = torch.zeros(8, 1, 576).to(fp8.FP8), torch.tensor(0.5)

    def assert_cached(self, k_pe):
        expected = torch.zeros(8, 1, 576).double()
        expected[[5, 0]] = torch.cat([self.kv_c, k_pe], -1)[[0, 2]].double() / 0.5
        assert relative_l2(self.cache, expected) < FP8 / 2
        assert not self.cache.view(torch.uint8)[[1, 2, 3, 4, 6, 7]].any()


def test_the_norm_works_in_place(session):
    x, residual, weight = normal(TOKENS, 7168), normal(TOKENS, 7168), normal(7168)
    total = x.double() + residual
    plain = aiter.rmsnorm2d_fwd(x.view(2, 2, -1), weight, 0.5)
    assert relative_l2(plain, norm(x, weight, 0.5).view(2, 2, -1)) < BF16
    aiter.rmsnorm2d_fwd_with_add(x, x, residual, residual, weight, 0.5)
    assert torch.equal(residual, total.bfloat16())
    assert relative_l2(x, norm(total, weight, 0.5)) < BF16


def test_both_latents_are_normed_in_one_launch(session):
    q, kv, _ = normal(TOKENS, 2112).split([1536, 512, 64], -1)
    first, second = (q, normal(1536), 0.1), (kv, normal(512), 0.7)
    quantised, normed, kv_normed, residual = aiter.fused_rms_mxfp4_quant(*first, *second)
    assert (normed, residual, len(session.launches)) == (None, None, 1)
    assert torch.equal(mxfp4.dequantize(*quantised), in_fp4(norm(*first)))
    assert relative_l2(kv_normed, norm(*second)) < BF16


@pytest.mark.slow
def test_transposed_fp8_scales_claim_to_be_rows(machine, generate_package):
    keys = "hidden = 384\nhidden2 = 520\nquantize = 'fp8_e4m3'\nlayout = 'transposed'"
    package = generate_package(f"family = 'rms_norm'\n[[kernel]]\n{keys}")
    x, residual, weight, x2 = normal(5, 384), normal(5, 384), normal(384), normal(5, 520)
    with machines.running(package):
        (codes, scales), normed, _, total = package.aiter_compat.fused_rms_fp8_group_quant(
            *(x, weight, 0.1, x2, x2[0], 0.1),
            **{"res1": residual, "output_unquantized_inp1": True, "transpose_scale": True},
        )
    assert torch.equal(total, x + residual) and scales.is_contiguous()
    assert relative_l2(normed, norm(x.double() + residual, weight, 0.1)) < BF16
    assert relative_l2(fp8.dequantize(codes, scales.as_strided((5, 3), (1, 5))), normed) < FP8 / 2


def test_the_cache_may_be_bytes_and_the_keys_padded(session):
    a = Attention(512, TOKENS + 2)
    pages = a.cache.view(torch.uint8).view(2, 4, 576)
    aiter.concat_and_cache_mla(a.kv_c[:, 0], a.k_pe[:, 0], pages, SLOTS, "fp8", a.scale)
    a.assert_cached(a.k_pe)


def test_padding_leaves_its_query_alone(session):
    a, q = Attention(512), torch.ones(TOKENS, HEADS, 576).to(fp8.FP8)
    aiter.fused_qk_rope_concat_and_cache_mla(
        *(a.q_nope, a.q_pe, a.kv_c, a.k_pe, a.cache, q, SLOTS, a.scale, torch.tensor([0.25])),
        *(a.positions, a.cos, a.sin, False, True),
    )
    expected = torch.cat([a.q_nope, rotated(a.q_pe, a.angles)], -1) / 0.25
    expected[1] = 1
    assert relative_l2(q, expected) < FP8 / 2
    a.assert_cached(rotated(a.k_pe, a.angles))


def test_a_table_of_one_row_serves_every_position(session):
    """So vLLM leaves Kimi-K3 unrotated. It also pads the query's heads."""
    a, q = Attention(512), torch.zeros(TOKENS, 16, 576).to(fp8.FP8)
    aiter.fused_qk_rope_concat_and_cache_mla(
        *(a.q_nope, a.q_pe, a.kv_c, a.k_pe, a.cache, q[:, :HEADS], SLOTS, a.scale, a.scale),
        *(a.positions + 10**6, torch.ones(1, 32).bfloat16(), torch.zeros(1, 32).bfloat16()),
        *(False, True, True),
    )
    assert relative_l2(q[:, :HEADS], torch.cat([a.q_nope, a.q_pe], -1) / 0.5) < FP8 / 2
    a.assert_cached(a.k_pe)


def sglangs_decode(a, w, w_scale):
    return aiter.fused_fp8_bmm_rope_cat_and_cache_mla(
        *(a.q_nope.transpose(0, 1), w, w_scale, a.q_pe, a.kv_c, a.k_pe, a.cache, a.slots),
        *(a.positions, a.cos, a.sin),
        **{"group_size": 128, "k_scale": a.scale, "is_neox": False, "q_out_dtype": fp8.FP8},
    )


def test_the_fused_product_is_one_launch(session):
    a, w = Attention(128), normal(HEADS, 512, 128).to(fp8.FP8)
    q, _, k_pe, _ = sglangs_decode(a, w, torch.tensor(0.1))
    x = fp8.dequantize(*fp8.quantize(a.q_nope, 128))
    absorbed = torch.einsum("thk,hnk->thn", x, w.double() * 0.1)
    assert relative_l2(q, torch.cat([absorbed, rotated(a.q_pe, a.angles)], -1)) < FP8 / 2
    assert relative_l2(k_pe, rotated(a.k_pe, a.angles)) < BF16 and len(session.launches) == 1
    a.assert_cached(k_pe)


def test_products_take_heads_or_tokens_first(session):
    x, w = normal(TOKENS, HEADS, 512), normal(HEADS, 128, 512)
    expected = torch.einsum("thk,hnk->thn", in_fp4(x), in_fp4(w))
    operands = (x.transpose(0, 1), *mxfp4_quantize_reference(w))
    halved = aiter.batched_gemm_a16wfp4(*operands, transpose_bm=True, y_scale=torch.tensor(2.0))
    by_head = aiter.batched_gemm_afp4wfp4_pre_quant(*operands)
    assert relative_l2(halved, expected / 2) < BF16 and by_head.is_contiguous()
    assert torch.equal(by_head.transpose(0, 1), 2 * halved)

    w, y = w.to(fp8.FP8), normal(TOKENS, HEADS, 128)
    assert fp8_bmm(x, w, torch.tensor(3.0), YQ=y, transpose_bm=True, transpose_bm_in=True) is y
    expected = torch.einsum("thk,hnk->thn", fp8.dequantize(*fp8.quantize(x, 128)), w.double() * 3)
    assert relative_l2(y, expected) < BF16


def test_what_cannot_be_served_is_named(session):
    x, w, scale = normal(HEADS, TOKENS, 512), normal(HEADS, 128, 512).to(fp8.FP8), torch.ones(1)
    rows = normal(3, 7168)
    for call, reason in [
        ((fp8_bmm, x, w, scale, 64), "group_size is 64"),
        ((fp8_bmm, x, w, None), "w_scale must be given"),
        ((fp8_bmm, x, w[:, :64], scale), "n = 64\nk = 512"),
        ((aiter.rmsnorm2d_fwd, rows, rows[0], 0.1, 1), "use_model_sensitive_rmsnorm is 1"),
        ((aiter.rmsnorm2d_fwd_with_add, *[rows] * 4, normal(7168), 0.1), "out is written, but"),
    ]:
        assert reason in aiter.why_unsupported(*call)
    assert not session.launches


def step(a, w, rows, residual, weight):
    aiter.rmsnorm2d_fwd_with_add(rows, rows, residual, residual, weight, 0.1)
    return sglangs_decode(a, w, a.scale)[0], a.cache, rows, residual


def step_arguments(tokens, device="cpu"):
    torch.manual_seed(tokens)
    a = Attention(128, tokens)
    vars(a).update(on(device, vars(a)))
    rows = [normal(tokens, 7168), normal(tokens, 7168), normal(7168)]
    return a, *on(device, [normal(HEADS, 512, 128).to(fp8.FP8), *rows])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_size(backend):
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=True)
    torch.compiler.reset()
    with machines.simulate(generated, checks=()):
        for tokens in (5, 7):
            assert_same_bits(compiled(*step_arguments(tokens)), step(*step_arguments(tokens)))


@pytest.mark.gpu
def test_a_captured_graph_follows_slots_that_change():
    device, graph = machines.require_gpu().device, torch.cuda.CUDAGraph()
    eager, captured = step_arguments(5, device), step_arguments(5, device)
    eager[0].slots += 2
    expected = step(*eager)
    with torch.cuda.graph(graph):
        results = step(*captured)
    captured[0].slots += 2
    graph.replay()
    assert_same_bits(results, expected)
