"""What mla_rope_cache must compute, in float64."""

from typing import Any

import torch

from . import mla_write_cache
from .batched_gemm import to_fp8

Tensor = torch.Tensor


def make_inputs(max_position: int, **sizes: Any) -> dict[str, Tensor]:
    """Some positions lie outside the tables."""
    positions = torch.randint(max_position, [sizes["tokens"]])
    positions[3::16], positions[5::16] = -1, max_position
    positions[7::16] += 1 << 32
    angles = torch.rand(max_position, sizes["rope_dim"] // 2) * 2 * torch.pi
    inputs = {"positions": positions, "cos": angles.cos(), "sin": angles.sin()}
    return inputs | {"q_scale": torch.tensor([0.02])} | mla_write_cache.make_inputs(**sizes)


def reference(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    kv: Tensor,
    slots: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    kv_scale: Tensor | None = None,
    kv_block_scales: Tensor | None = None,
    q_scale: Tensor | None = None,
    *,
    kv_dtype: str,
    skip_padding: bool = False,
    keep_k_pe: bool = False,
    neox: bool = False,
    fp8_out: bool = False,
    rope_first: bool = False,
    workgroups: int = 0,
) -> tuple[Tensor | None, ...]:
    known, queries = (positions >= 0) & (positions < len(cos)), len(q_pe)
    turns = torch.complex(cos, sin)[positions * known] * known[:, None]
    q_pe, k_pe = rotate(q_pe, turns[:queries, None], neox), rotate(k_pe, turns, neox)
    out = torch.cat([q_pe, q_nope] if rope_first else [q_nope, q_pe], -1)
    out = to_fp8(out, q_scale) if fp8_out else out
    if skip_padding:
        out[slots[:queries] < 0] = torch.nan
    first, second = (k_pe, kv_c) if rope_first else (kv_c, k_pe)
    cache = mla_write_cache.reference(
        first, second, kv, slots.where(known, -1), kv_scale, kv_block_scales, kv_dtype=kv_dtype
    )
    return out, k_pe if keep_k_pe else None, *cache


def rotate(x: Tensor, turns: Tensor, neox: bool) -> Tensor:
    if neox:
        turned = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag], -1)
    return torch.view_as_real(torch.complex(x[..., 0::2], x[..., 1::2]) * turns).flatten(-2)
