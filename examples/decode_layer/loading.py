"""Cuts one rank's share from a checkpoint, and lays it out for the kernels. This runs once."""

from types import ModuleType

import torch

from .checkpoint import Weight
from .model import Model


class Weights:
    """`m` is the rank's share of the model."""

    def __init__(
        self, kernels: ModuleType, m: Model, checkpoint: dict[str, Weight], rank: int, ranks: int
    ) -> None:
        def whole(name: str) -> Weight:
            return checkpoint[f"{name}.weight"]

        def share(weight: Weight, axis: int) -> Weight:
            return weight.chunk(ranks, axis)[rank]

        def shuffled(weight: Weight) -> Weight:
            data, scales = weight
            if scales is None:  # Only bytes move.
                return Weight(kernels.shuffle_weight(data.view(torch.uint8)).view(data.dtype))
            scales = kernels.shuffle_scales(scales) if m.weights == "mxfp4" else scales.contiguous()
            return Weight(kernels.shuffle_weight(data.contiguous()), scales)

        def with_shared(routed: Weight, name: str, axis: int) -> Weight:
            shared = Weight(*(one[None] for one in whole(f"mlp.shared_experts.{name}")))
            return Weight.cat([share(routed, axis), share(shared, axis)], 0)

        self.input_norm = whole("input_layernorm").data
        self.q_norm = whole("self_attn.q_a_layernorm").data
        self.kv_norm = whole("self_attn.kv_a_layernorm").data
        self.experts_norm = whole("post_attention_layernorm").data

        # Projections of one input are one matrix. FP8's scales need the ragged one last.
        down = [whole("self_attn.q_a_proj"), whole("self_attn.kv_a_proj_with_mqa")]
        up = [share(whole("self_attn.q_b_proj"), 0)]
        if m.index_heads:
            down.insert(1, whole("self_attn.indexer.wk"))
            up.append(whole("self_attn.indexer.wq_b"))
            self.index_weights = shuffled(whole("self_attn.indexer.weights_proj")).data
            self.index_norm = [
                checkpoint[f"self_attn.indexer.k_norm.{part}"].data.float()
                for part in ("weight", "bias")
            ]
        self.down, self.up = shuffled(Weight.cat(down, 0)), shuffled(Weight.cat(up, 0))
        self.out = shuffled(share(whole("self_attn.o_proj"), 1))

        # The keys' half is used transposed, across its scales' blocks, so both halves are widened.
        kv_b = share(whole("self_attn.kv_b_proj"), 0).values(torch.bfloat16)
        keys, self.values = kv_b.unflatten(0, (m.heads, -1)).split([m.nope_dim, m.v_dim], 1)
        self.keys = keys.transpose(1, 2).contiguous()

        self.router = shuffled(whole("mlp.gate")).data
        self.router_bias = checkpoint["mlp.gate.e_score_correction_bias"].data.float()
        gates, ups = checkpoint["mlp.experts.gate_up_proj"].chunk(2, 1)
        halves = [with_shared(gates, "gate_proj", 1), with_shared(ups, "up_proj", 1)]
        self.w1 = shuffled(Weight.cat(halves, 1))
        self.w2 = shuffled(with_shared(checkpoint["mlp.experts.down_proj"], "down_proj", 2))
