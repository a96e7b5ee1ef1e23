"""Seeded weights in a model's format, under the names of transformers' layer."""

import math
from typing import NamedTuple

import torch

from codegen.harness import fp8, mxfp4

from .model import INDEX_DIM, Model

_FP8_MASK = 0xBF  # Leaves random codes below 2, and so never a NaN.


class Weight(NamedTuple):
    """[..., N, K] in MXFP4, in FP8 under 128 x 128 scales, or else without scales."""

    data: torch.Tensor
    scales: torch.Tensor | None = None

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        if self.scales is None:
            return self.data.to(dtype)
        if self.data.dim() == 3:  # One by one, since they pass through float64.
            return torch.stack(
                [Weight(*expert).values(dtype) for expert in zip(*self, strict=True)]
            )
        decode = fp8.dequantize_blocks if self.data.dtype == fp8.FP8 else mxfp4.dequantize
        return decode(*self).to(dtype)

    def chunk(self, count: int, axis: int) -> list["Weight"]:
        return [
            Weight(*part) for part in zip(*(one.chunk(count, axis) for one in self), strict=True)
        ]

    @staticmethod
    def cat(weights: list["Weight"], axis: int) -> "Weight":
        return Weight(*(torch.cat(parts, axis) for parts in zip(*weights, strict=True)))


def random_checkpoint(m: Model, device: torch.device) -> dict[str, Weight]:
    """Every matrix keeps its input's variance, and every norm's gains differ."""
    random = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, mean: float = 0, deviation: float = 1) -> Weight:
        values = torch.randn(shape, generator=random, device=device) * deviation + mean
        return Weight(values.bfloat16())

    matrices = {
        "self_attn.q_a_proj.weight": (m.q_rank, m.hidden),
        "self_attn.q_b_proj.weight": (m.up_widths[0], m.q_rank),
        "self_attn.kv_a_proj_with_mqa.weight": (m.kv_rank + m.rope_dim, m.hidden),
        "self_attn.kv_b_proj.weight": (m.heads * (m.nope_dim + m.v_dim), m.kv_rank),
        "self_attn.o_proj.weight": (m.hidden, m.heads * m.v_dim),
        "mlp.experts.gate_up_proj": (m.experts, 2 * m.intermediate, m.hidden),
        "mlp.experts.down_proj": (m.experts, m.hidden, m.intermediate),
        "mlp.shared_experts.gate_proj.weight": (m.intermediate, m.hidden),
        "mlp.shared_experts.up_proj.weight": (m.intermediate, m.hidden),
        "mlp.shared_experts.down_proj.weight": (m.hidden, m.intermediate),
    }
    gains = {
        "input_layernorm.weight": m.hidden,
        "post_attention_layernorm.weight": m.hidden,
        "self_attn.q_a_layernorm.weight": m.q_rank,
        "self_attn.kv_a_layernorm.weight": m.kv_rank,
    }
    others = {
        "mlp.gate.weight": normal(m.experts, m.hidden, deviation=m.hidden**-0.5),
        "mlp.gate.e_score_correction_bias": normal(m.experts, deviation=0.01),
    }
    if m.index_heads:
        matrices["self_attn.indexer.wq_b.weight"] = (m.up_widths[1], m.q_rank)
        matrices["self_attn.indexer.wk.weight"] = (INDEX_DIM, m.hidden)
        gains["self_attn.indexer.k_norm.weight"] = INDEX_DIM
        others["self_attn.indexer.k_norm.bias"] = normal(INDEX_DIM, deviation=0.1)
        others["self_attn.indexer.weights_proj.weight"] = normal(
            m.index_heads, m.hidden, deviation=m.hidden**-0.5
        )
    make = _random_mxfp4 if m.weights == "mxfp4" else _random_fp8
    others |= {name: normal(size, mean=1, deviation=0.2) for name, size in gains.items()}
    return others | {name: make(shape, random) for name, shape in matrices.items()}


def _random_mxfp4(shape: tuple[int, ...], random: torch.Generator) -> Weight:
    """Any codes, under a mixture of two scales that gives the values a variance of 1 / K."""
    *rows, k = shape
    every_code = torch.arange(256, dtype=torch.uint8)
    unit = torch.full([16], 127, dtype=torch.uint8)
    wanted = 1 / k / float(mxfp4.dequantize(every_code, unit).square().mean())
    power = math.floor(math.log(wanted, 4))
    is_larger = _random_bytes((*rows, k // mxfp4.BLOCK), random) < 256 * (wanted / 4**power - 1) / 3
    return Weight(_random_bytes((*rows, k // 2), random), is_larger.byte() + (127 + power))


def _random_fp8(shape: tuple[int, ...], random: torch.Generator) -> Weight:
    *experts, n, k = shape
    every_code = (torch.arange(256, dtype=torch.uint8) & _FP8_MASK).view(fp8.FP8)
    scale = (k * float(every_code.double().square().mean())) ** -0.5
    factors = 0.7 + _random_bytes((*experts, -(-n // fp8.BLOCK), k // fp8.BLOCK), random) / 450
    return Weight(
        _random_bytes(shape, random).bitwise_and_(_FP8_MASK).view(fp8.FP8), scale * factors
    )


def _random_bytes(shape: tuple[int, ...], random: torch.Generator) -> torch.Tensor:
    count = math.prod(shape)
    words = torch.empty(-(-count // 8), dtype=torch.int64, device=random.device)
    return words.random_(-(2**63), None, generator=random).view(torch.uint8)[:count].view(shape)
