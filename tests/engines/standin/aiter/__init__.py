"""Stands in for aiter, which needs a GPU to import.

aiter_kernels.py adds what wavesmith replaces. What it leaves is plain torch. The shuffles of
weights are aiter's own, from its wheel.
"""

import functools
import importlib
import itertools
import pkgutil

import torch
from mi355x import missing

__path__ = pkgutil.extend_path(__path__, __name__)
__getattr__ = functools.partial(missing, __name__)
dtypes = importlib.import_module(".utility.dtypes", __name__)
# That wheel is older than the engines, which import more names than they use here.
importlib.import_module(".ops.shuffle", __name__).__getattr__ = __getattr__
for module in ("enum", "gemm_op_a4w4", "gemm_op_a8w8", "moe_op", "quant", "rmsnorm", "topk"):
    members = vars(importlib.import_module(f".ops.{module}", __name__))
    globals().update({name: one for name, one in members.items() if not name.startswith("_")})


def get_mla_metadata_info_v1(*args, **kwargs):
    return [(1, torch.int32)] * 6


def get_mla_metadata_v1(*args, **kwargs):
    pass


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, *args, softmax_scale, **kwargs):
    """Causal, over prompts with nothing cached."""
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, is_causal=True, scale=softmax_scale
    )
    prompts = (slice(*ends) for ends in itertools.pairwise(cu_seqlens_q.tolist()))
    heads = [attend(*(one[rows].transpose(0, 1) for one in (q, k, v))) for rows in prompts]
    return torch.cat(heads, dim=1).transpose(0, 1).contiguous()


def silu_and_mul(out, x, limit=0.0):
    gate, up = x.chunk(2, dim=-1)
    out[:] = torch.nn.functional.silu(gate) * up
