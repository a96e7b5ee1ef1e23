"""Launches aiter's assembly GEMMs, MXFP4 and FP8, in the simulator."""

import math

import torch

from . import aiter_binaries
from .data import poisoned


def gemm(a, a_scale, b, b_scale, tile, log2_k_split=0, **options):
    """The bf16 product a @ b.T, and the simulator's record.

    a is [m, k/2] and b is [n, k/2], packed E2M1; the scales are [rows, k/32], E8M0. All are plain
    and uint8. `tile` is a kernel's (rows, columns). Only 128x512 and 256x256 can split k.
    `options` go to the simulator's `run`.
    """
    out = poisoned(math.ceil(len(a) / 32) * 32, len(b), dtype=torch.bfloat16)  # as aiter pads it
    if log2_k_split:
        out.zero_()
    operands = a, shuffle_scales(a_scale), shuffle_weight(b), shuffle_scales(b_scale)
    return out[: len(a)], launch(out, *operands, tile, log2_k_split, **options)


def launch(out, a, a_scale, b, b_scale, tile, log2_k_split=0, **options):
    """The same, on a weight and scales that are already shuffled. Returns the record."""
    m, n, k = len(a), len(b), 2 * b.shape[1]
    k_per_split = math.ceil((k >> log2_k_split) / 256) * 256
    grid = math.ceil(n / tile[1]), math.ceil(m / tile[0]), math.ceil(k / k_per_split)
    fields = [
        *(out, None, a, b),  # D, C, A, B
        *(1.0, 0.0),  # alpha, beta
        *(0, 0, n, 0, k, 0, k, 0),  # two strides for each of those; the zeros go unread
        *(m, n, k),
        *(a_scale, b_scale, a_scale.stride(0), 0, b_scale.stride(0), 0),
        log2_k_split,
    ]
    name = f"f4gemm_bf16_per1x32Fp4_BpreShuffle_{tile[0]}x{tile[1]}"
    return aiter_binaries.launch("f4gemm", name, grid, fields, **options)


def block_scaled_gemm(a, a_scale, b, b_scale, rows, **options):
    """The bf16 product a @ b.T of FP8 codes, and the record. A workgroup takes `rows` by 256.

    The fp32 scales are [m, k/128] and [n/128, k/128].
    """
    (m, k), n = a.shape, len(b)
    out = poisoned(m, n, dtype=torch.bfloat16)
    fields = [
        *(out, a, shuffle_weight(b), None, a_scale.T.contiguous(), b_scale, None, None, None),
        *(k, n, m, 1),
        *(k, k, out[0].nbytes),  # per row
        *[0] * 7,
    ]
    grid = n // 256, math.ceil(m / rows)
    return out, aiter_binaries.launch("", f"f8_block_scale_mi350_x{rows}", grid, fields, **options)


def shuffle_weight(codes):
    """Makes each block of 16 rows by 16 bytes contiguous."""
    return codes.view(len(codes) // 16, 16, -1, 16).transpose(1, 2).reshape(codes.shape)


def shuffle_scales(scales):
    """Pads to 256 rows and 8 columns, then gives a lane four scales of a 32x8 tile in a dword."""
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 8, 0, -len(scales) % 256))
    tiles = padded.view(len(padded) // 32, 2, 16, -1, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(padded.shape)
