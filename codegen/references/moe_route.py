"""What moe_route must compute. Its float tensors arrive on the CPU, as float64."""

import torch


def make_inputs(tokens: int, experts: int, scoring: str, **_: object) -> dict[str, object]:
    """Values on a coarse grid, so that ties are common and near ties are not."""
    logits = (8 * torch.randn(tokens, experts)).round() / 4
    logits[1::8, ::3] = torch.nan
    logits[2::8, 1::5] = -torch.inf
    logits[3::8, 2::50] = torch.inf if scoring != "sqrtsoftplus" else 100
    logits[4::16] = 0.5
    logits[12::16] = torch.nan
    bias = 0.1 * torch.randn(experts) * (torch.rand(experts) < 0.3)
    return {"logits": logits, "bias": bias, "scale": 2.5, "shared_weight": 0.4}


def reference(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    shared_logits: torch.Tensor | None,
    scale: float,
    shared_weight: float,
    topk: int,
    groups: int,
    kept_groups: int,
    scoring: str,
    renormalize: bool,
    shared_experts: int,
    shared_ids: bool,
    **_: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, experts = logits.shape
    absent, logits = logits.isnan(), without_nan(logits)
    scores = score(logits, scoring).masked_fill(logits == -torch.inf, 0)
    merits = logits if bias is None else without_nan(scores + bias).masked_fill(absent, -torch.inf)

    by_group = merits.reshape(tokens, groups, experts // groups).sort(-1, descending=True).values
    kept = best_first(without_nan(by_group[..., : 1 if bias is None else 2].sum(-1)))[
        :, :kept_groups
    ]
    members = kept.sort(-1).values[..., None] * (experts // groups) + torch.arange(
        experts // groups
    )
    members = members.flatten(1)
    ids = members.gather(1, best_first(merits.gather(1, members))[:, :topk])

    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    shared = weights.new_full([tokens, shared_experts], shared_weight)
    if shared_logits is not None:
        shared = without_nan(shared_logits).sigmoid()
    more_ids = experts + torch.arange(shared_experts * shared_ids).expand(tokens, -1)
    return torch.cat([weights * scale, shared], 1), torch.cat([ids, more_ids], 1)


def score(logits: torch.Tensor, scoring: str) -> torch.Tensor:
    logits = logits.clamp(max=torch.finfo(torch.float32).max)
    if scoring == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if scoring == "sigmoid" else logits.logaddexp(torch.zeros(())).sqrt()


def without_nan(values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(values.isnan(), -torch.inf)


def best_first(values: torch.Tensor) -> torch.Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)
