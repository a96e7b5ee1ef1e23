"""Hugging Face transformers' own layer, in float32, on a checkpoint's exact values.

Two choices are discrete, and the least error flips a close one: the experts, and the tokens of
sparse attention. So the reference is made to follow ours, and says separately how it would choose.
"""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from .checkpoint import Weight
from .model import Model


class Step(NamedTuple):
    """One token's."""

    attention: Tensor
    experts: Tensor
    stream: Tensor  # The layer's result.
    selection: Tensor | None  # Positions.


class Reference:
    def __init__(self, model: Model, checkpoint: dict[str, Weight], device: torch.device) -> None:
        values = {k: v for k, v in model.config.items() if k != "quantization_config"}
        values |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "vocab_size": 8}
        values |= {"num_key_value_heads": model.heads, "mlp_layer_types": ["sparse"]}
        values |= {"indexer_types": ["full" if model.index_heads else "shared"]}
        values.pop("layer_types", None)
        config = transformers.AutoConfig.for_model(**values)
        with device:
            self._model = transformers.AutoModel.from_config(
                config,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            ).requires_grad_(False)
        (self._layer,) = self._model.eval().layers
        state = self._layer.state_dict()
        assert state.keys() == checkpoint.keys(), state.keys() ^ checkpoint.keys()
        for name, weight in checkpoint.items():
            state[name].copy_(weight.values(torch.float32))

        self._seen: dict[str, Any] = {}
        self._experts = self._selection = None
        watched = {
            "attention": self._layer.self_attn,
            "experts": self._layer.mlp,
            "stream": self._layer,
        }
        for name, module in watched.items():
            module.register_forward_hook(
                lambda _, __, out, name=name: self._seen.update({name: out})
            )
        self._layer.mlp.gate.register_forward_hook(self._follow_experts)
        if model.index_heads:
            self._layer.self_attn.indexer.register_forward_hook(self._follow_selection)
        elif model.index_topk:
            self._layer.register_forward_pre_hook(self._share_selection, with_kwargs=True)

    def prefill(self, stream: Tensor) -> transformers.Cache:
        """The cache of a new request, after these tokens."""
        self._experts = self._selection = None
        return self._model(inputs_embeds=stream[None], use_cache=True).past_key_values

    def decode(
        self, stream: Tensor, cache: transformers.Cache, experts: Tensor, selection: Tensor | None
    ) -> Step:
        self._experts, self._selection = experts, selection
        self._model(inputs_embeds=stream[None, None], past_key_values=cache, use_cache=True)
        seen = {k: (v[0] if isinstance(v, tuple) else v).flatten() for k, v in self._seen.items()}
        return Step(**{"selection": None} | seen)

    def route(self, x: Tensor) -> Tensor:
        """The experts that transformers' router chooses for these rows."""
        return self._layer.mlp.gate.forward(x.float())[2]

    def _follow_experts(self, gate: Any, _: object, results: tuple[Tensor, ...]) -> Any:
        if self._experts is None:
            return None
        logits, ids = results[0], self._experts[None].long()
        if torch.equal(ids.sort().values, results[2].sort().values):
            return None
        weights = logits.sigmoid().gather(1, ids)
        weights = weights / weights.sum() if gate.norm_topk_prob else weights
        return logits, weights * gate.routed_scaling_factor, ids

    def _follow_selection(self, _: object, __: object, own: Tensor) -> Tensor:
        self._seen["selection"] = own
        return own if self._selection is None else self._selection[None, None].int()

    def _share_selection(self, _: object, args: tuple[Tensor, ...], options: dict[str, Any]) -> Any:
        """Of a prefill only the cache counts, so there any selection will do."""
        first = args[0].new_zeros(*args[0].shape[:2], 1)
        selection = first if self._selection is None else self._selection[None, None]
        return args, options | {"prev_topk_indices": selection.int()}
