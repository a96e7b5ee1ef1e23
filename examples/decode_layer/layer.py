"""One rank's decode layer of DeepSeek-V3, V3.2 or GLM-5. In it, torch only makes views."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checkpoint import Weight
from .loading import Weights
from .model import INDEX_DIM, PAGE_SIZE, Model

_CACHE_DTYPES = {"bf16": torch.bfloat16, "fp8_e4m3": torch.float8_e4m3fn, "mxfp4": torch.uint8}


class Batch(NamedTuple):
    """What an engine's scheduler knows of each token."""

    positions: Tensor  # int64
    slots: Tensor  # int64
    lengths: Tensor  # int32: of its sequence, itself included.
    page_table: Tensor  # int32 [tokens, pages]

    @classmethod
    def of(cls, positions: Tensor, page_table: Tensor) -> "Batch":
        pages = page_table.gather(1, positions[:, None] // PAGE_SIZE)[:, 0].long()
        slots = pages * PAGE_SIZE + positions % PAGE_SIZE
        return cls(positions, slots, (positions + 1).int(), page_table)


class Selection(NamedTuple):
    """The cached tokens that each query attends to. Layers share a page table, and so these."""

    slots: Tensor  # int32 [tokens, index_topk]
    counts: Tensor  # int32


class Layer:
    def __init__(
        self,
        kernels: ModuleType,
        model: Model,
        weights: Weights,
        pages: int,
        all_reduce: Callable[[Tensor], object] = lambda partial: None,
    ) -> None:
        self.kernels, self.model, self.weights = kernels, model, weights
        self.all_reduce = all_reduce
        device, width = weights.router.device, model.kv_rank + model.rope_dim
        positions = min(pages * PAGE_SIZE, model.config["max_position_embeddings"])
        self.tables = [table.to(device) for table in model.rope_tables(positions)]
        self.eps = model.config["rms_norm_eps"]

        def zeros(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.kv_scale = self.kv_block_scales = None
        if model.kv_dtype == "mxfp4":
            self.kv_block_scales, width = zeros(pages * PAGE_SIZE, width // 32), width // 2
        else:
            self.kv_scale = torch.tensor([1 / 32], device=device)  # A latent has a variance of 1.
        self.kv = zeros(pages, PAGE_SIZE, width, dtype=_CACHE_DTYPES[model.kv_dtype])
        self.index_cache = zeros(pages if model.index_heads else 0, PAGE_SIZE * (INDEX_DIM + 4))

    def __call__(
        self, hidden: Tensor, residual: Tensor, batch: Batch, selection: Selection | None = None
    ) -> tuple[Tensor, Tensor, Selection | None]:
        """As in vLLM, the stream is hidden + residual, both on the way in and on the way out.

        A sparse layer without an indexer takes the selection that the layer before returned.
        """
        if self.model.index_topk and not self.model.index_heads and selection is None:
            raise ValueError("this layer has no indexer, and needs an earlier layer's selection")
        (q, *index_queries), residual = self.fill_caches(hidden, residual, batch)
        if index_queries:
            selection = self.select(*index_queries, batch)
        hidden = self.attend(q, batch, selection)
        self.all_reduce(hidden)
        x, residual = self.kernels.rms_norm(
            hidden, self.weights.experts_norm, residual, eps=self.eps
        )
        hidden = self.experts(x)
        self.all_reduce(hidden)
        return hidden, residual, selection

    def fill_caches(
        self, hidden: Tensor, residual: Tensor, batch: Batch
    ) -> tuple[list[Tensor], Tensor]:
        """Returns attention's queries and then the indexer's, and the new residual."""
        k, m, w = self.kernels, self.model, self.weights
        has_indexer = m.index_heads > 0
        *x, residual = self._norm(hidden, w.input_norm, residual, keep_normed=has_indexer)
        normed = x.pop() if has_indexer else None
        q_c, index_k, kv_c, k_pe = self._linear(x, w.down).split(m.down_widths, 1)
        *q_c, kv_c = self._norm(q_c, w.q_norm, None, kv_c, w.kv_norm)
        q, index_q = self._linear(q_c, w.up).split(m.up_widths, 1)
        q_nope, q_pe = q.unflatten(1, (m.heads, -1)).split([m.nope_dim, m.rope_dim], 2)
        q = k.mla_absorb_cache(
            *(q_nope, q_pe, w.keys, kv_c, k_pe, self.kv),
            *(batch.slots, batch.positions, *self.tables),
            kv_scale=self.kv_scale,
            kv_block_scales=self.kv_block_scales,
            neox=m.neox,
        )
        if not has_indexer:
            return [q], residual
        head_weights = k.bf16_gemm(normed, w.index_weights, layout="shuffled")
        index_queries = k.indexer_prepare(
            *(index_q.unflatten(1, (-1, INDEX_DIM)), head_weights, index_k, self.index_cache),
            *(batch.slots, batch.positions, *w.index_norm, *self.tables),
            neox=m.index_neox,
            weight_scale=(INDEX_DIM * m.index_heads) ** -0.5,
        )
        return [q, *index_queries], residual

    def select(self, q: Tensor, head_weights: Tensor, batch: Batch) -> Selection:
        k, keys = self.kernels, (batch.lengths, batch.page_table)
        width = batch.page_table.shape[1] * PAGE_SIZE
        logits = k.indexer_logits(q[:, None], self.index_cache, head_weights, *keys, width=width)
        return Selection(
            *k.indexer_topk(logits, *keys, k=self.model.index_topk, page_size=PAGE_SIZE)
        )

    def attend(self, q: Tensor, batch: Batch, selection: Selection | None) -> Tensor:
        k, m = self.kernels, self.model
        kv, table, lengths = self.kv.unsqueeze(2), batch.page_table, batch.lengths
        if selection:  # Its slots are a table of pages that hold one token each.
            kv, (table, lengths) = kv.flatten(0, 1), selection
        latents = k.mla_decode(
            *(q, kv, None, None, table),
            kv_lens=lengths,
            sm_scale=m.sm_scale,
            kv_scale=self.kv_block_scales if self.kv_scale is None else self.kv_scale,
            kv_lora_rank=m.kv_rank,
        )
        heads = k.batched_gemm(latents, self.weights.values)
        return self._linear([heads.flatten(1)], self.weights.out)

    def experts(self, x: Tensor) -> Tensor:
        k, m, w = self.kernels, self.model, self.weights
        logits = k.bf16_gemm(x, w.router, layout="shuffled", out_dtype="fp32")
        scale = m.config["routed_scaling_factor"]
        choices = k.moe_route(logits, w.router_bias, scale=scale, **m.routing)
        operands = (x, w.w1.data, w.w2.data, w.w1.scales, w.w2.scales, *choices)
        if m.weights == "fp8_e4m3":
            return k.fp8_moe(*operands, layout="shuffled")
        return k.mxfp4_moe(*operands, layout="shuffled", **m.expert_formats)

    def _norm(self, *tensors: Tensor | None, **options: Any) -> tuple[Tensor, ...]:
        """Its first result is ready for `_linear`: one tensor, or codes and scales."""
        quantize = self.model.activations
        layout = "shuffled" if quantize == "mxfp4" else "plain"
        return self.kernels.rms_norm(
            *tensors, eps=self.eps, eps2=self.eps, quantize=quantize, layout=layout, **options
        )

    def _linear(self, x: Sequence[Tensor], weight: Weight) -> Tensor:
        k, m = self.kernels, self.model
        options = {"layout": "shuffled", "a_scale": x[1] if len(x) == 2 else None}
        if m.weights == "fp8_e4m3":
            return k.fp8_gemm(x[0], *weight, **options)
        return k.mxfp4_gemm(x[0], *weight, quantize_to=m.activations, **options)
