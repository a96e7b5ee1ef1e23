"""Triton kernels. Triton picks their instructions and layouts, which real cards have validated."""

import triton
import triton.language as tl


@triton.jit
def tile(ROWS: tl.constexpr, COLS: tl.constexpr, row_stride, col_stride=1):
    return tl.arange(0, ROWS)[:, None] * row_stride + tl.arange(0, COLS)[None, :] * col_stride


@triton.jit
def matmul(
    a, b, c, k, M: tl.constexpr, N: tl.constexpr, BLOCK_K: tl.constexpr, B_IS_KN: tl.constexpr
):
    """c = a @ b, M rows to a workgroup. b is stored as [k, N] or as [N, k]."""
    a += tl.program_id(0) * M * k + tile(M, BLOCK_K, k)
    b += tile(BLOCK_K, N, N) if B_IS_KN else tile(BLOCK_K, N, 1, k)
    total = tl.zeros((M, N), tl.float32)
    for _ in range(k // BLOCK_K):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a += BLOCK_K
        b += BLOCK_K * N if B_IS_KN else BLOCK_K
    tl.store(c + tl.program_id(0) * M * N + tile(M, N, N), total)


@triton.jit
def scaled_matmul(
    a,
    a_scale,
    b,
    b_scale,
    c,
    k,
    M: tl.constexpr,
    N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    A_FORMAT: tl.constexpr,
    B_FORMAT: tl.constexpr,
    B_PACKED_ALONG_N: tl.constexpr,
):
    """c = a @ b.T, with an E8M0 scale for each 32 values along k. A bf16 `a` has no scales."""
    A_PACK: tl.constexpr = 2 if A_FORMAT == "e2m1" else 1
    B_PACK: tl.constexpr = 2 if B_FORMAT == "e2m1" else 1
    a += tile(M, BLOCK_K // A_PACK, k // A_PACK)
    if B_PACKED_ALONG_N:  # stored as [k, N / 2]
        b += tile(BLOCK_K, N // 2, N // 2)
    else:
        b += tile(BLOCK_K // B_PACK, N, 1, k // B_PACK)
    a_scale += tile(M, BLOCK_K // 32, k // 32)
    b_scale += tile(N, BLOCK_K // 32, k // 32)
    total = tl.zeros((M, N), tl.float32)
    for _ in range(k // BLOCK_K):
        total = tl.dot_scaled(
            tl.load(a),
            None if A_FORMAT == "bf16" else tl.load(a_scale),
            A_FORMAT,
            tl.load(b),
            tl.load(b_scale),
            B_FORMAT,
            total,
            rhs_k_pack=not B_PACKED_ALONG_N,
        )
        a += BLOCK_K // A_PACK
        b += BLOCK_K * N // 2 if B_PACKED_ALONG_N else BLOCK_K // B_PACK
        a_scale += BLOCK_K // 32
        b_scale += BLOCK_K // 32
    tl.store(c + tile(M, N, N), total)


@triton.jit
def block_scaled_matmul(a, a_scale, b, b_scale, c, k, M: tl.constexpr, E8M0: tl.constexpr):
    """c = a @ b.T in FP8, with a scale for each 128 values of a and each 128 x 128 of b.

    E8M0 scales are the MFMA's operands. fp32 ones multiply each step's product.
    """
    a += tile(M, 128, k)
    b += tile(128, 128, 1, k)
    total = tl.zeros((M, 128), tl.float32)
    for step in range(k // 128):
        rows, columns = tl.load(a + 128 * step), tl.load(b + 128 * step)
        if E8M0:
            by_row = tl.load(a_scale + step + tile(M, 4, k // 128, 0))
            by_column = tl.load(b_scale + step + tile(128, 4, 0, 0))
            total = tl.dot_scaled(rows, by_row, "e4m3", columns, by_column, "e4m3", total)
        else:
            factors = tl.load(a_scale + step + tile(M, 1, k // 128)) * tl.load(b_scale + step)
            total += tl.dot(rows, columns) * factors
    tl.store(c + tile(M, 128, 128), total)


@triton.jit
def attention(q, k, v, out, lse, length, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    """Online-softmax attention of M queries over `length` keys, N at a time."""
    queries = tl.load(q + tile(M, D, D))
    peak = tl.full((M,), float("-inf"), tl.float32)
    mass = tl.zeros((M,), tl.float32)
    total = tl.zeros((M, D), tl.float32)
    for start in range(0, length, N):
        live = start + tl.arange(0, N) < length
        keys = tl.load(k + start * D + tile(N, D, D), live[:, None], 0.0)
        values = tl.load(v + start * D + tile(N, D, D), live[:, None], 0.0)
        scores = tl.where(live[None, :], tl.dot(queries, keys.T), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
        peak = new_peak
    tl.store(out + tile(M, D, D), total / mass[:, None])
    tl.store(lse + tl.arange(0, M), peak + tl.log(mass))


@triton.jit
def row_statistics(x, maxima, minima, sums, ROWS: tl.constexpr, COLS: tl.constexpr):
    values = tl.load(x + tile(ROWS, COLS, COLS))
    tl.store(maxima + tl.arange(0, ROWS), tl.max(values, 1))
    tl.store(minima + tl.arange(0, ROWS), tl.min(values, 1))
    tl.store(sums + tl.arange(0, ROWS), tl.sum(values, 1))


@triton.jit
def reorder(x, index, gathered, running_sum, ordered, N: tl.constexpr):
    i = tl.arange(0, N)
    values = tl.load(x + i)
    tl.store(gathered + i, tl.gather(values, tl.load(index + i), 0))
    tl.store(running_sum + i, tl.cumsum(values, 0))
    tl.store(ordered + i, tl.sort(values))


@triton.jit
def convert(x, y, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(y + i, tl.load(x + i).to(y.dtype.element_ty))


@triton.jit
def float_function(x, y, out, FUNCTION: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    a, b = tl.load(x + i), tl.load(y + i)
    if FUNCTION == "exp":
        result = tl.exp(a)
    elif FUNCTION == "log":
        result = tl.log(tl.abs(a))
    elif FUNCTION == "sqrt":
        result = tl.sqrt(tl.abs(a))
    elif FUNCTION == "rsqrt":
        result = tl.rsqrt(tl.abs(a))
    elif FUNCTION == "divide":
        result = tl.div_rn(a, b)
    elif FUNCTION == "clamp":
        result = tl.clamp(a, -2.0, 3.0)
    elif FUNCTION == "floor":
        result = tl.floor(a)
    else:
        tl.static_assert(FUNCTION == "fma")
        result = tl.fma(a, b, a)
    tl.store(out + i, result)


@triton.jit
def integer_arithmetic(x, y, out, p, q, N: tl.constexpr):
    """Rows of `out`: six functions of x and y, then the same of the uniform p and q."""
    i = tl.arange(0, N)
    store_integer_functions(out + i, tl.load(x + i), tl.load(y + i), N)
    store_integer_functions(out + 6 * N + i, p, q, N)


@triton.jit
def store_integer_functions(out, a, b, N: tl.constexpr):
    tl.store(out, a // b)
    tl.store(out + N, a % b)
    tl.store(out + 2 * N, a * b - a)
    tl.store(out + 3 * N, (a >> (b & 15)) ^ (b << 3))
    tl.store(out + 4 * N, tl.minimum(a, b) + tl.abs(a))
    tl.store(out + 5 * N, tl.where(a > b, a | b, a & ~b))


@triton.jit
def accumulate(x, total, N: tl.constexpr):
    """Each workgroup adds its row of x to `total`."""
    i = tl.arange(0, N)
    tl.atomic_add(total + i, tl.load(x + tl.program_id(0) * N + i), sem="relaxed")


@triton.jit
def take_tickets(queue, counters, tickets, N: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(tickets + i, tl.atomic_add(counters + tl.load(queue + i), 1, sem="relaxed"))


@triton.jit
def last_arrival_sums(x, partials, counter, total, PARTS: tl.constexpr, N: tl.constexpr):
    """Each workgroup doubles a row of x; the last to finish sums what all of them stored."""
    i = tl.arange(0, N)
    row = tl.program_id(0) * N
    tl.store(partials + row + i, 2 * tl.load(x + row + i))
    if tl.atomic_add(counter, 1, sem="acq_rel") == PARTS - 1:
        tl.store(total + i, tl.sum(tl.load(partials + tile(PARTS, N, N)), 0))
