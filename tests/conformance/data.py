"""Random operands with their exact values, and the comparisons that the cases share."""

import torch

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def randint(low, high, *shape, seed=0, dtype=torch.int32):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def poisoned(*shape, dtype=torch.float32):
    """NaN in a float type, -1 in a signed one."""
    tensor = torch.empty(shape, dtype=dtype)
    tensor.untyped_storage().fill_(0xFF)
    return tensor


def block_scaled(element, rows, k, seed):
    """Codes, E8M0 scales that differ from block to block, and the float64 values of both."""
    if element == "e2m1":
        nibbles = randint(0, 16, rows, k, seed=seed, dtype=torch.uint8)
        codes = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        values = torch.cat([E2M1, -E2M1])[nibbles.long()]
    else:
        values = randn(rows, k, seed=seed).to(FP8)
        codes = values.view(torch.uint8)
    scales = randint(124, 131, rows, k // 32, seed=seed + 100, dtype=torch.uint8)
    factors = torch.exp2(scales.double() - 127).repeat_interleave(32, dim=1)
    return codes, scales, values.double() * factors


def scaled_fp8(rows, k, tile, seed, e8m0=False):
    """FP8 codes, an fp32 or E8M0 scale for each `tile` of them, and the float64 values of both."""
    codes = randn(rows, k, seed=seed).to(FP8)
    scales = (randn(rows // tile[0], k // tile[1], seed=seed + 100) / 2).exp() / 6
    if e8m0:
        scales = scales.to(torch.float8_e8m0fnu)
    factors = scales.double().repeat_interleave(tile[0], dim=0).repeat_interleave(tile[1], dim=1)
    stored = scales.view(torch.uint8) if e8m0 else scales
    return codes.view(torch.uint8), stored, codes.double() * factors


def assert_product(actual, a, b):
    """`actual` is a @ b, but for fp32 accumulation and one rounding to its own type."""
    a, b = a.double(), b.double()
    exact = a @ b
    allowed = 1e-6 * (a.abs() @ b.abs()) + torch.finfo(actual.dtype).eps / 2 * exact.abs()
    wrong = ~((actual.double() - exact).abs() <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.numel()} wrong, first at {wrong.nonzero()[0]}"


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()
