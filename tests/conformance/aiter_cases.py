"""aiter's hand-written assembly, against float64."""

import itertools
from functools import partial

import pytest
import torch

from codegen.simulator import ALL_CHECKS, Fault

from . import aiter_gemm, aiter_mla, aiter_moe
from .case import Cases
from .data import (
    E2M1,
    FP8,
    assert_product,
    block_scaled,
    poisoned,
    randn,
    relative_error,
    scaled_fp8,
)

CASES = Cases()
case = CASES.add

BF16 = torch.bfloat16
FP4_MFMA = "v_mfma_scale_f32_16x16x128_f8f6f4 fp4 fp4"
PLAIN_FP8_MFMA = "v_mfma_f32_16x16x128_f8f6f4 fp8 fp8"
WIDEST_TILE = {32: 1024, 64: 1024, 96: 640, 128: 512, 160: 384, 192: 256, 224: 256, 256: 256}
RACY_TILES = {(160, 256), (192, 256), (224, 256)}


def despite_race(launch, first, second, checks):
    """Requires the known race between two instructions, then runs without the `checks` that see it.

    docs/conformance.md explains these races.
    """
    with pytest.raises(Fault) as caught:
        launch()
    assert caught.value.kind in checks
    assert {site.instruction.mnemonic for site in caught.value.sites} == {first, second}
    return launch(checks=ALL_CHECKS - checks)


def despite(launch, checks):
    """Requires a finding from each of the `checks`, then runs with all the others."""
    for check in checks:
        with pytest.raises(Fault) as caught:
            launch(checks=ALL_CHECKS - checks | {check})
        assert caught.value.kind == check
    return launch(checks=ALL_CHECKS - checks)


def fp4_gemm(tile):
    m, n, k = tile[0] + 17, 2 * tile[1], 1536
    a, a_scale, a_values = block_scaled("e2m1", m, k, seed=0)
    b, b_scale, b_values = block_scaled("e2m1", n, k, seed=1)
    launch = partial(aiter_gemm.gemm, a, a_scale, b, b_scale, tile)
    if tile in RACY_TILES:
        out, record = despite_race(launch, "ds_read_b32", "buffer_load_dword", {"lds_race", "wait"})
    else:
        out, record = launch()
    assert_product(out, a_values, b_values.T)
    return record


for rows, widest in WIDEST_TILE.items():
    for columns in range(128, widest + 1, 128):
        case(FP4_MFMA, "buffer_load_dwordx4 lds", tile=(rows, columns))(fp4_gemm)


@case(FP4_MFMA, tile=(128, 512), log2_k_split=1)
@case(FP4_MFMA, tile=(256, 256), log2_k_split=2)
def split_fp4_gemm(tile, log2_k_split):
    a, a_scale, a_values = block_scaled("e2m1", tile[0], 2048, seed=0)
    b, b_scale, b_values = block_scaled("e2m1", tile[1], 2048, seed=1)
    out, record = aiter_gemm.gemm(a, a_scale, b, b_scale, tile, log2_k_split)
    assert relative_error(out, a_values @ b_values.T) < 2**-8  # the splits add up in bf16
    return record


@case(PLAIN_FP8_MFMA, "dpp row_newbcast", rows=32)
@case(PLAIN_FP8_MFMA, "dpp row_newbcast", rows=64)
@case(PLAIN_FP8_MFMA, "dpp row_newbcast", rows=96)
@case(PLAIN_FP8_MFMA, "dpp row_newbcast", rows=128)
def block_scaled_gemm(rows):
    """Shuffled FP8 weights under 128 x 128 scales, and activations under transposed ones."""
    a, a_scale, a_values = scaled_fp8(rows + 17, 1024, (1, 128), seed=0)
    b, b_scale, b_values = scaled_fp8(512, 1024, (128, 128), seed=1)
    launch = partial(aiter_gemm.block_scaled_gemm, a, a_scale, b, b_scale, rows)
    out, record = despite(launch, {"hazard", "wait", "lds_race"})
    assert_product(out, a_values, b_values.T)
    return record


def mla_decode(name, heads, queries, lengths, splits, run):
    """Ragged, paged sequences, whose last tokens are the queries. `run` makes the launch."""
    q_dtype, kv_dtype = (FP8 if f"{operand}8" in name else BF16 for operand in ("_a", "w"))
    q_scale, kv_scale = 1.5 if q_dtype == FP8 else 1.0, 2.0 if kv_dtype == FP8 else 1.0
    slots, sm_scale = sum(lengths) + 50, 576**-0.5
    q = randn(len(lengths) * queries, heads, 576).to(q_dtype)
    kv = randn(slots, 1, 576, seed=1).to(kv_dtype)
    kv_indptr = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    kv_indices = randn(slots, seed=2).argsort()[: sum(lengths)].int()
    options = {"q_scale": torch.tensor([q_scale]), "kv_scale": torch.tensor([kv_scale])}
    options |= {"sm_scale": sm_scale, "splits": splits, "name": name}
    out, record = run(partial(aiter_mla.mla_decode, q, kv, kv_indptr, kv_indices, **options))
    requests = q.double().split(queries), out.split(queries), kv_indices.split(lengths)
    for rows, actual, indices in zip(*requests, strict=True):
        keys = kv_scale * kv.double()[indices, 0]
        is_future = torch.ones(queries, len(keys)).triu(len(keys) - queries + 1).bool()
        scores = (sm_scale * q_scale * rows @ keys.T).masked_fill(is_future[:, None], -torch.inf)
        # The kernel rounds its weights as q is rounded: to FP8 by typically 2^-5.5 of each.
        limit = 2**-5 if q_dtype == FP8 else 2**-8
        assert relative_error(actual, scores.softmax(dim=-1) @ keys[:, :512]) < limit
    return record


@case("v_cvt_pk_fp8_f32", "dpp row_newbcast", lengths=(1, 40, 17, 63), splits=1)
@case("v_mfma_f32_16x16x32_fp8_fp8", lengths=(1, 128, 300, 77), splits=1)
@case("v_mfma_f32_16x16x32_fp8_fp8", lengths=(1024, 700, 130), splits=4)
def fp8_mla_decode(lengths, splits):
    def run(launch):
        if max(lengths) < aiter_mla.TOKENS_PER_TILE:  # the race is in the loop over whole tiles
            return launch()
        return despite_race(launch, "ds_read_b64", "ds_write_b32", {"lds_race"})

    return mla_decode(aiter_mla.FP8_16_ROWS, 16, 1, lengths, splits, run)


def wide_mla_decode(name, splits):
    heads, queries, _, checks = WIDE_MLA[name]
    run = partial(despite, checks=set(checks.split()))
    return mla_decode(f"mla_{name}", heads, queries, (150, 555), splits, run)


FP8_MFMA, BF16_MFMA = "v_mfma_f32_16x16x32_fp8_fp8", "v_mfma_f32_16x16x16_bf16"
# Heads, queries, the MFMA, and the checks that find something.
WIDE_MLA = {
    "a8w8_qh16_qseqlen2_gqaratio16": (16, 2, FP8_MFMA, "lds_race"),
    "a8w8_qh16_qseqlen2_gqaratio16_ps": (16, 2, FP8_MFMA, "lds_race"),
    "a8w8_qh16_qseqlen4_gqaratio16": (16, 4, "v_mfma_f32_16x16x128_f8f6f4", "lds_race wait hazard"),
    "a8w8_qh128_m32x4_n16x2_msk1": (128, 1, FP8_MFMA, "lds_race wait"),
    "a8w8_qh128_m32x4_n16x2_msk0_ps": (128, 1, FP8_MFMA, "lds_race wait hazard"),
    "a16w8_qh16_m16x4_n16x1_coex0_mask1_ps": (16, 4, BF16_MFMA, "lds_race wait hazard"),
    "a16w16_qh16_m16x4_n16x1_coex0_mask1": (16, 4, BF16_MFMA, "wait hazard"),
    "a16w16_qh16_m16x4_n16x1_coex0_mask1_ps": (16, 4, BF16_MFMA, "wait hazard"),
    "a16w16_qh16_m32x4_n16x1_coex0_mask1": (16, 8, BF16_MFMA, "wait hazard"),
    "dec_stage1_bf16_a16w16_subQ128_mqa128": (128, 1, BF16_MFMA, "wait hazard"),
}
for name, (_, _, mfma, _) in WIDE_MLA.items():
    can_split = name != "a8w8_qh16_qseqlen4_gqaratio16"  # docs/conformance.md says why
    for splits in (1, 2) if can_split else (1,):
        case(mfma, name=name, splits=splits)(wide_mla_decode)


def moe(name, operand, round_activation, checks):
    """Three experts, two for each token, with two slices of the intermediate size.

    `operand(rows, k, seed)` gives codes, scales and values. `round_activation` is the kernel's
    rounding between the stages.
    """
    tokens, hidden, experts, top_k = 53, 1024, 3, 2
    block, columns = aiter_moe.tile_of(name)
    topk_ids = randn(tokens, experts).argsort()[:, :top_k]
    topk_weights = randn(tokens, top_k, seed=1).softmax(dim=1)
    routing = aiter_moe.sort(topk_ids, topk_weights, block)
    shapes = (tokens, hidden), (experts * 4 * columns, hidden), (experts * hidden, 2 * columns)
    codes, scales, values = zip(*(operand(*s, seed) for seed, s in enumerate(shapes)), strict=True)
    if "MXfp4" in name:  # x's scales come in the sorted order
        by_row = scales[0][(routing[0] & 0xFFFFFF).clamp(max=tokens - 1)]
        scales = [aiter_gemm.shuffle_scales(each) for each in (by_row, *scales[1:])]
    else:
        scales = [scales[0].T.contiguous(), *scales[1:]]
    scales[1:] = [each.view(experts, -1) for each in scales[1:]]
    w1, w2 = (aiter_gemm.shuffle_weight(w).unflatten(0, (experts, -1)) for w in codes[1:])

    def launch(**options):
        out = torch.zeros(tokens, hidden, dtype=BF16)
        inputs = codes[0], w1, w2, scales, routing, top_k
        return out, aiter_moe.launch(f"fmoe_bf16_{name}", out, *inputs, **options)

    out, record = despite(launch, set(checks.split()))
    gate, up = (values[0] @ values[1].view(experts, -1, hidden).mT).chunk(2, dim=-1)
    activation = round_activation(torch.nn.functional.silu(gate) * up)
    weights = torch.zeros(tokens, experts).scatter(1, topk_ids, topk_weights).T[..., None]
    exact = (weights * (activation @ values[2].view(experts, hidden, -1).mT)).sum(dim=0)
    assert relative_error(out, exact) < 2**-8  # the experts and slices add up in bf16
    return record


@case(FP4_MFMA, "global_atomic_pk_add_bf16", name="pertokenMXfp4_g1u1_vs_silu_2tg_32x256")
@case(FP4_MFMA, "v_cvt_scalef32_pk_fp4_f32", name="pertokenMXfp4_g1u1_novs_silu_1tg_ps_32x512")
def fp4_moe(name):
    def operand(rows, k, seed):
        codes, scales, values = block_scaled("e2m1", rows, k, seed)
        return codes, scales - 5, values / 32  # which keeps the gate in the bend of SiLU

    def round_activation(x):
        blocks = x.unflatten(-1, (-1, 32))
        scales = (blocks.abs().amax(dim=-1, keepdim=True) / 6).log2().ceil().exp2()
        nearest = ((blocks / scales).abs()[..., None] - E2M1).abs().argmin(dim=-1)
        return (E2M1[nearest] * blocks.sign() * scales).flatten(-2)

    return moe(name, operand, round_activation, "lds_race wait")


@case("v_cvt_pk_fp8_f32", name="blockscaleFp8_g1u1_novs_silu_1tg_32x256", checks="lds_race wait")
@case("s_setvskip", name="blockscaleFp8_g1u1_vs_silu_1tg_ps_32x256", checks="lds_race wait")
@case("v_cvt_pk_fp8_f32", name="pertokenFp8_g1u1_vs_silu_1tg_32x192", checks="wait")
@case("v_cvt_pk_fp8_f32", name="pertokenFp8_g1u1_vs_silu_1tg_ps_32x384", checks="")
def fp8_moe(name, checks):
    """A scale covers 128 x 128 weights and 128 activations, or else a row."""
    in_blocks = "blockscale" in name

    def operand(rows, k, seed):
        tile = (128 if seed else 1, 128) if in_blocks else (1, k)  # seed 0 is x
        return scaled_fp8(rows, k, tile, seed)

    def round_activation(x):
        width, largest = (128, 240) if in_blocks else (aiter_moe.tile_of(name)[1], 448)
        blocks = x.unflatten(-1, (-1, width))
        scales = blocks.abs().amax(dim=-1, keepdim=True) / largest
        return ((blocks / scales).to(FP8).double() * scales).flatten(-2)

    return moe(name, operand, round_activation, checks)


@case("v_exp_f32", name="32x64_4tg_pf3", checks="hazard wait lds_race")
@case("v_exp_f32", name="128x128_pf3", checks="hazard wait lds_race")
def fp8_moe_first_stage(name, checks):
    tokens, hidden, intermediate, experts, top_k = 53, 1024, 256, 3, 2
    name = f"fmoe_stage1_bf16_pertokenFp8_g1u1_{name}"
    topk_ids = randn(tokens, experts).argsort()[:, :top_k]
    routing = aiter_moe.sort(topk_ids, torch.ones(tokens, top_k), aiter_moe.tile_of(name)[0])
    x, x_scale, x_values = scaled_fp8(tokens, hidden, (1, hidden), seed=0)
    w, w_scale, w_values = scaled_fp8(experts * 2 * intermediate, hidden, (1, hidden), seed=1)
    w = aiter_gemm.shuffle_weight(w).view(experts, -1, hidden)
    out = poisoned(tokens, top_k, intermediate, dtype=BF16)
    inputs = x, w, (x_scale, w_scale.view(experts, -1)), routing
    record = despite(partial(aiter_moe.launch_first_stage, name, out, *inputs), set(checks.split()))
    gate, up = (x_values @ w_values.view(experts, -1, hidden).mT).chunk(2, dim=-1)
    exact = (torch.nn.functional.silu(gate) * up)[topk_ids, torch.arange(tokens)[:, None]]
    assert relative_error(out, exact) < 2**-8
    return record
