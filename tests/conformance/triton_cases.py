"""Triton's machine code for our kernels, against torch and float64."""

import ctypes

import torch
from torch.testing import assert_close

from . import triton_kernels as kernels
from .case import Cases
from .data import (
    FP8,
    assert_product,
    block_scaled,
    poisoned,
    randint,
    randn,
    relative_error,
    scaled_fp8,
)
from .triton_launch import launch

CASES = Cases()
case = CASES.add

BF16, F32, I32, I64 = torch.bfloat16, torch.float32, torch.int32, torch.int64
SCALED_16, SCALED_32 = "v_mfma_scale_f32_16x16x128_f8f6f4", "v_mfma_scale_f32_32x32x64_f8f6f4"


@case("v_mfma_f32_16x16x32_bf16", "ds_read_b64_tr_b16", dtype=BF16, mfma=16, block_k=64)
@case("v_mfma_f32_16x16x32_f16", dtype=torch.float16, mfma=16, block_k=64)
@case("v_mfma_f32_32x32x16_bf16", "buffer_load_dwordx4 lds", dtype=BF16, mfma=32, block_k=64)
@case("v_mfma_f32_32x32x16_f16", dtype=torch.float16, mfma=32, block_k=64)
@case("v_mfma_f32_16x16x32_fp8_fp8", "buffer_load_dword lds", dtype=FP8, mfma=16, block_k=32)
@case("v_mfma_f32_32x32x16_fp8_fp8", "ds_read_b64_tr_b8", dtype=FP8, mfma=32, block_k=32)
@case("v_mfma_f32_16x16x128_f8f6f4", "ds_read_b64_tr_b8", dtype=FP8, mfma=16, block_k=128)
@case("v_mfma_f32_32x32x64_f8f6f4", "ds_read_b64_tr_b8", dtype=FP8, mfma=32, block_k=128)
@case("global_load_lds_dwordx4", dtype=BF16, mfma=16, block_k=64, small_tensors=False)
@case("global_load_lds_dword", dtype=FP8, mfma=16, block_k=32, small_tensors=False)
@case("ds_read_b128", dtype=FP8, mfma=16, block_k=128, b_is_kn=False)
def matmul(dtype, mfma, block_k, small_tensors=True, b_is_kn=True):
    m, n, k = 64, 64, 512
    a, b = randn(2 * m, k).to(dtype), randn(k, n, seed=1).to(dtype)
    c = poisoned(2 * m, n)
    tiles = {"M": m, "N": n, "BLOCK_K": block_k, "B_IS_KN": b_is_kn}
    stored_b = b if b_is_kn else b.T.contiguous()
    record = launch(
        kernels.matmul, 2, a, stored_b, c, k, mfma=mfma, small_tensors=small_tensors, **tiles
    )
    assert_product(c, a, b)
    return record


@case("scratch_store_dword", "scratch_load_dword", "scratch_store_dwordx4", "scratch_load_dwordx4")
def spilling_matmul():
    m, n, k = 256, 128, 64  # the accumulators alone fill the one wave's registers
    a, b, c = randn(m, k).to(BF16), randn(k, n, seed=1).to(BF16), poisoned(m, n)
    record = launch(kernels.matmul, 1, a, b, c, k, waves=1, M=m, N=n, BLOCK_K=32, B_IS_KN=True)
    assert_product(c, a, b)
    return record


@case(f"{SCALED_16} fp8 fp8", a_format="e4m3", b_format="e4m3", mfma=16)
@case(f"{SCALED_16} fp4 fp4", a_format="e2m1", b_format="e2m1", mfma=16)
@case(f"{SCALED_16} fp4 fp8", a_format="e4m3", b_format="e2m1", mfma=16)  # Triton swaps A and B
@case(f"{SCALED_16} fp8 fp4", a_format="e2m1", b_format="e4m3", mfma=16)
@case(f"{SCALED_32} fp8 fp8", a_format="e4m3", b_format="e4m3", mfma=32)
@case(f"{SCALED_32} fp4 fp4", a_format="e2m1", b_format="e2m1", mfma=32)
@case(f"{SCALED_32} fp4 fp8", a_format="e4m3", b_format="e2m1", mfma=32)
@case(f"{SCALED_32} fp8 fp4", a_format="e2m1", b_format="e4m3", mfma=32)
@case("ds_read_b64_tr_b4", a_format="e2m1", b_format="e2m1", mfma=16, b_packed_along_n=True)
@case("ds_read_b64_tr_b4", a_format="e4m3", b_format="e2m1", mfma=32, b_packed_along_n=True)
@case("v_cvt_scalef32_pk_bf16_fp4", a_format="bf16", b_format="e2m1", mfma=16)
@case("v_cvt_scalef32_pk_bf16_fp8", a_format="bf16", b_format="e4m3", mfma=32)
def scaled_matmul(a_format, b_format, mfma, b_packed_along_n=False):
    m, n, k = 64, 64, 1024
    a, a_scale, a_values = block_scaled(a_format, m, k, seed=0)
    b, b_scale, b_values = block_scaled(b_format, n, k, seed=1)
    if a_format == "bf16":
        a = a_values = randn(m, k).to(BF16)
    if b_packed_along_n:
        nibbles = torch.stack([b & 15, b >> 4], dim=-1).view(n, k).T
        b = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous()
    c = poisoned(m, n)
    formats = {"A_FORMAT": a_format, "B_FORMAT": b_format, "B_PACKED_ALONG_N": b_packed_along_n}
    args = a, a_scale, b, b_scale, c, k
    record = launch(kernels.scaled_matmul, 1, *args, mfma=mfma, M=m, N=n, BLOCK_K=256, **formats)
    assert_product(c, a_values, b_values.T)
    return record


@case("v_mfma_f32_16x16x128_f8f6f4 fp8 fp8", e8m0=False, mfma=16)
@case("v_mfma_f32_32x32x64_f8f6f4 fp8 fp8", e8m0=False, mfma=32)
@case(f"{SCALED_16} fp8 fp8", e8m0=True, mfma=16)
@case(f"{SCALED_32} fp8 fp8", e8m0=True, mfma=32)
def block_scaled_matmul(e8m0, mfma):
    m, k = 64, 1024
    a, a_scale, a_values = scaled_fp8(m, k, (1, 128), seed=0, e8m0=e8m0)
    b, b_scale, b_values = scaled_fp8(128, k, (128, 128), seed=1, e8m0=e8m0)
    c = poisoned(m, 128)
    args = a.view(FP8), a_scale, b.view(FP8), b_scale, c, k
    record = launch(kernels.block_scaled_matmul, 1, *args, mfma=mfma, M=m, E8M0=e8m0)
    assert_product(c, a_values, b_values.T)
    return record


@case("v_permlane16_swap_b32", "v_permlane32_swap_b32", "ds_bpermute_b32", mfma=16)
@case("v_permlane32_swap_b32", "v_cvt_pk_bf16_f32", mfma=32)
def attention(mfma):
    m, d, length = 64, 64, 201  # the last tile is masked
    q, k, v = (randn(rows, d, seed=i).to(BF16) for i, rows in enumerate([m, length, length]))
    q /= 2
    out, lse = poisoned(m, d), poisoned(m)
    record = launch(kernels.attention, 1, q, k, v, out, lse, length, mfma=mfma, M=m, N=64, D=d)
    scores = q.double() @ k.double().T
    assert relative_error(out, scores.softmax(1) @ v.double()) < 2**-9  # the weights are bf16
    assert_close(lse, scores.logsumexp(1).float())
    return record


@case("dpp row_shr", "dpp row_bcast", "v_readlane_b32", rows=4, cols=256)
@case("dpp quad_perm", rows=64, cols=16)
@case("v_permlane16_swap_b32", rows=8, cols=128)
@case("ds_write_b32", "s_barrier", rows=1, cols=1024)
def row_statistics(rows, cols):
    x = randn(rows, cols)
    maxima, minima, sums = (poisoned(rows) for _ in range(3))
    record = launch(kernels.row_statistics, 1, x, maxima, minima, sums, ROWS=rows, COLS=cols)
    assert torch.equal(maxima, x.amax(1))
    assert torch.equal(minima, x.amin(1))
    assert_product(sums[:, None], x, torch.ones(cols, 1))
    return record


@case("ds_bpermute_b32", "v_permlane16_swap_b32", "v_permlane32_swap_b32", n=64, waves=1)
@case("ds_bpermute_b32", "dpp quad_perm", n=1024, waves=4)
def reorder(n, waves):
    x, index = randint(-(2**20), 2**20, n), randint(0, n, n, seed=1)
    gathered, running_sum, ordered = (poisoned(n, dtype=I32) for _ in range(3))
    record = launch(kernels.reorder, 1, x, index, gathered, running_sum, ordered, waves=waves, N=n)
    assert torch.equal(gathered, x[index])
    assert torch.equal(running_sum, x.cumsum(0, dtype=I32))
    assert torch.equal(ordered, x.sort().values)
    return record


@case("v_cvt_pk_bf16_f32", source=F32, result=BF16)
@case("v_cvt_scalef32_pk_fp8_f32", source=F32, result=FP8)
@case("v_cvt_scalef32_pk_fp8_bf16", source=BF16, result=FP8)
@case("v_cvt_scalef32_pk_f32_fp8", source=FP8, result=F32)
@case("v_cvt_scalef32_pk_bf16_fp8", source=FP8, result=BF16)
@case("v_cvt_i32_f32", "global_load_dwordx4", source=F32, result=I32, small_tensors=False)
@case("v_cvt_f32_i32", source=I32, result=F32)
@case("v_cvt_f32_ubyte0", "v_cvt_f32_ubyte3", source=torch.uint8, result=F32)
def convert(source, result, small_tensors=True):
    n = 4096
    if source == FP8:
        x = torch.arange(n).to(torch.uint8).view(FP8)
    elif source.is_floating_point:  # from FP8's denormals to past its range, with many ties
        x = (randint(-1024, 1024, n) * torch.exp2(randint(-20, 2, n, seed=1))).to(source)
    else:
        x = randint(-(2**31), 2**31, n, dtype=source)
    y = poisoned(n, dtype=result)
    record = launch(kernels.convert, n // 1024, x, y, small_tensors=small_tensors, N=1024)
    expected = (x.clamp(-448, 448) if result == FP8 else x).to(result)  # Triton saturates
    assert_close(y.double(), expected.double(), rtol=0, atol=0, equal_nan=True)
    return record


@case("v_exp_f32", name="exp", ulps=16)  # rounding x * log2(e) costs up to |x| ulps
@case("v_log_f32", name="log", ulps=2)
@case("v_sqrt_f32", name="sqrt", ulps=1)
@case("v_rsq_f32", name="rsqrt", ulps=1)
@case("v_rcp_f32", "v_div_scale_f32", "v_div_fmas_f32", "v_div_fixup_f32", name="divide", ulps=0)
@case("v_med3_f32", name="clamp", ulps=0)
@case("v_floor_f32", name="floor", ulps=0)
@case("v_pk_fma_f32", name="fma", ulps=0)
def float_function(name, ulps):
    n = 1024
    x, y, out = 3 * randn(n), randn(n, seed=1), poisoned(n)
    if name == "divide":  # reach the scaled paths: denormals, overflow, zeros and infinities
        x, y = (v * torch.exp2(randint(-150, 129, n, seed=i)) for i, v in enumerate([x, y], 2))
    record = launch(kernels.float_function, 1, x, y, out, FUNCTION=name, N=n)
    a, b = x.double(), y.double()
    expected = {
        "exp": a.exp(),
        "log": a.abs().log(),
        "sqrt": a.abs().sqrt(),
        "rsqrt": a.abs().rsqrt(),
        "divide": a / b,
        "clamp": a.clamp(-2, 3),
        "floor": a.floor(),
        "fma": a * b + a,
    }[name]
    assert_close(out, expected.float(), rtol=ulps * 2**-23, atol=0, equal_nan=True)
    return record


@case("v_mul_hi_u32", "s_mul_hi_u32", dtype=I32, p=-1_234_567_891, q=1009)
@case("v_mad_u64_u32", "s_subb_u32", dtype=I64, p=-(3**38), q=5**15)
@case("v_rcp_iflag_f32", dtype=I64, p=2**31 + 5, q=77)  # takes the 32-bit shortcut
def integer_arithmetic(dtype, p, q):
    n, limit = 256, torch.iinfo(dtype).max
    x = randint(-limit, limit, n, dtype=dtype)
    y = randint(-limit, limit, n, seed=1, dtype=dtype) >> randint(0, 30, n, seed=2) | 1
    out = poisoned(12, n, dtype=dtype)
    scalars = map(ctypes.c_int64 if dtype == I64 else int, (p, q))
    record = launch(kernels.integer_arithmetic, 1, x, y, out, *scalars, N=n)
    for rows, a, b in (out[:6], x, y), (out[6:], torch.full_like(x, p), torch.full_like(x, q)):
        expected = [
            a.div(b, rounding_mode="trunc"),
            a.fmod(b),
            a * b - a,
            (a >> (b & 15)) ^ (b << 3),
            a.minimum(b) + a.abs(),
            torch.where(a > b, a | b, a & ~b),
        ]
        assert_close(rows, torch.stack(expected))
    return record


@case("buffer_atomic_add_f32", dtype=F32)
@case("buffer_atomic_pk_add_bf16", dtype=BF16)
@case("buffer_atomic_add", dtype=I32)
def accumulate(dtype):
    x = randint(-8, 9, 16, 512, dtype=dtype)  # small enough to add exactly in any order
    total = torch.ones(512, dtype=dtype)
    record = launch(kernels.accumulate, len(x), x, total, N=512)
    assert torch.equal(total, 1 + x.sum(0, dtype=dtype))
    return record


@case("global_atomic_add")
def take_tickets():
    queue = randint(0, 5, 1024)
    counters, tickets = torch.zeros(5, dtype=I32), poisoned(1024, dtype=I32)
    record = launch(kernels.take_tickets, 4, queue, counters, tickets, small_tensors=False, N=256)
    for number, count in enumerate(counters.tolist()):
        assert sorted(tickets[queue == number].tolist()) == list(range(count))
    return record


@case("buffer_wbl2", "buffer_inv")
def last_arrival_sums():
    x = randint(-99, 99, 16, 64, dtype=F32)
    partials, counter, total = poisoned(16, 64), torch.zeros(1, dtype=I32), poisoned(64)
    args = x, partials, counter, total
    record = launch(kernels.last_arrival_sums, 16, *args, waves=1, PARTS=16, N=64)
    assert torch.equal(total, 2 * x.sum(0))
    return record
