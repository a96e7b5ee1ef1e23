"""aiter's routers. They fill the caller's weights and ids, which may be column slices."""

import torch

from .._runtime.checks import check_dtype, check_shape
from .built_in import moe_route
from .options import require


def biased_grouped_topk(
    gating_output: torch.Tensor,
    correction_bias: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    routed_scaling_factor: float = 1.0,
) -> None:
    """DeepSeek-V3's router. The bias may have another dtype than the logits."""
    moe_route(
        gating_output,
        correction_bias,
        topk=_topk("topk_ids", topk_ids),
        groups=num_expert_group,
        kept_groups=topk_group,
        renormalize=bool(need_renorm),
        scale=routed_scaling_factor,
        weights=topk_weights,
        ids=topk_ids,
    )


def grouped_topk(
    gating_output: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    num_expert_group: int,
    topk_group: int,
    need_renorm: bool,
    is_softmax: bool = True,
    routed_scaling_factor: float = 1.0,
) -> None:
    """DeepSeek-V2's router: a group counts by its best expert."""
    moe_route(
        gating_output,
        topk=_topk("topk_ids", topk_ids),
        groups=num_expert_group,
        kept_groups=topk_group,
        scoring="softmax" if is_softmax else "sigmoid",
        renormalize=bool(need_renorm),
        scale=routed_scaling_factor,
        weights=topk_weights,
        ids=topk_ids,
    )


def topk_softmax(
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    token_expert_indices: torch.Tensor,
    gating_output: torch.Tensor,
    need_renorm: bool,
    num_shared_experts: int = 0,
    shared_expert_scoring_func: str = "",
) -> None:
    """The last logits gate the shared experts. `token_expert_indices` is left unwritten."""
    if num_shared_experts:
        require("shared_expert_scoring_func", shared_expert_scoring_func, "sigmoid")
    topk_gating(
        topk_weights,
        topk_indices,
        gating_output,
        None,
        need_renorm,
        1.0,
        "softmax",
        num_shared_experts,
    )


def topk_gating(
    topk_weights: torch.Tensor,
    topk_indices: torch.Tensor,
    gating_output: torch.Tensor,
    correction_bias: torch.Tensor | None = None,
    need_renorm: bool = True,
    routed_scaling_factor: float = 1.0,
    score_func: str = "sqrtsoftplus",
    num_shared_experts: int = 0,
) -> None:
    """A router without groups. The last logits gate the shared experts, which get no ids."""
    topk, logits, gates = _topk("topk_indices", topk_indices), gating_output, None
    if num_shared_experts:
        logits, gates = logits[..., :-num_shared_experts], logits[..., -num_shared_experts:]
    moe_route(
        logits,
        correction_bias,
        gates,
        topk=topk,
        scoring=score_func,
        renormalize=bool(need_renorm),
        shared_experts=num_shared_experts,
        shared_ids=not num_shared_experts,
        scale=routed_scaling_factor,
        weights=topk_weights[..., : topk + num_shared_experts],  # vLLM's may have a spare column.
        ids=topk_indices,
    )


def fused_topk(
    hidden_states: torch.Tensor,
    gating_output: torch.Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The softmax router, which returns its weights and ids. Given ones may have spare rows."""
    tokens = len(gating_output)
    return moe_route(
        gating_output,
        topk=topk,
        scoring="softmax",
        renormalize=bool(renormalize),
        weights=None if topk_weights is None else topk_weights[:tokens],
        ids=None if topk_ids is None else topk_ids[:tokens],
    )


def _topk(name: str, ids: torch.Tensor) -> int:
    check_shape(name, check_dtype(name, ids, torch.int32), "tokens", "topk")
    return ids.shape[1]
