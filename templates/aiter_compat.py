"""aiter's functions, as vLLM and SGLang call them, on this package's kernels.

Scheduling hints are accepted and ignored. An option that would change the result works or raises.
"""

from collections.abc import Callable
from typing import Any

from ._aiter import batched as _batched
from ._aiter.batched import batched_gemm_a16wfp4 as batched_gemm_a16wfp4
from ._aiter.batched import batched_gemm_afp4wfp4_pre_quant as batched_gemm_afp4wfp4_pre_quant
from ._aiter.cache import concat_and_cache_mla as concat_and_cache_mla
from ._aiter.cache import (
    fused_fp4_bmm_rope_cat_and_cache_mla as fused_fp4_bmm_rope_cat_and_cache_mla,
)
from ._aiter.cache import (
    fused_fp8_bmm_rope_cat_and_cache_mla as fused_fp8_bmm_rope_cat_and_cache_mla,
)
from ._aiter.cache import fused_qk_rope_cat_and_cache_mla as fused_qk_rope_cat_and_cache_mla
from ._aiter.cache import fused_qk_rope_concat_and_cache_mla as fused_qk_rope_concat_and_cache_mla
from ._aiter.gemm import gemm_a4w4 as gemm_a4w4
from ._aiter.gemm import gemm_a8w8_blockscale as gemm_a8w8_blockscale
from ._aiter.gemm import gemm_a8w8_blockscale_bpreshuffle as gemm_a8w8_blockscale_bpreshuffle
from ._aiter.gemm import gemm_a8w8_blockscale_preshuffle as gemm_a8w8_blockscale_preshuffle
from ._aiter.gemm import gemm_a16w16 as gemm_a16w16
from ._aiter.gemm import gemm_afp4wfp4 as gemm_afp4wfp4
from ._aiter.gemm import gemm_afp4wfp4_pre_quant as gemm_afp4wfp4_pre_quant
from ._aiter.gemm import gemm_afp4wfp4_preshuffle as gemm_afp4wfp4_preshuffle
from ._aiter.mla import get_mla_metadata_info_v1 as get_mla_metadata_info_v1
from ._aiter.mla import get_mla_metadata_v1 as get_mla_metadata_v1
from ._aiter.mla import mla_decode_fwd as mla_decode_fwd
from ._aiter.mla import mla_gluon as mla_gluon
from ._aiter.mla import sparse_mla_fwd as sparse_mla_fwd
from ._aiter.moe import fused_moe as fused_moe
from ._aiter.norm import _fused_qk_rmsnorm as _fused_qk_rmsnorm
from ._aiter.norm import fused_qk_rmsnorm as fused_qk_rmsnorm
from ._aiter.norm import fused_rms_fp8_group_quant as fused_rms_fp8_group_quant
from ._aiter.norm import fused_rms_mxfp4_quant as fused_rms_mxfp4_quant
from ._aiter.norm import rmsnorm2d_fwd as rmsnorm2d_fwd
from ._aiter.norm import rmsnorm2d_fwd_with_add as rmsnorm2d_fwd_with_add
from ._aiter.options import ActivationType as ActivationType
from ._aiter.options import QuantType as QuantType
from ._aiter.quant import dynamic_mxfp4_quant as dynamic_mxfp4_quant
from ._aiter.quant import fused_flatten_fp8_group_quant as fused_flatten_fp8_group_quant
from ._aiter.quant import fused_flatten_mxfp4_quant as fused_flatten_mxfp4_quant
from ._aiter.quant import get_hip_quant as get_hip_quant
from ._aiter.quant import per_1x32_f4_quant_hip as per_1x32_f4_quant_hip
from ._aiter.quant import per_1x32_mx_quant_hip as per_1x32_mx_quant_hip
from ._aiter.quant import per_group_quant_hip as per_group_quant_hip
from ._aiter.quant import per_token_quant_hip as per_token_quant_hip
from ._aiter.routing import biased_grouped_topk as biased_grouped_topk
from ._aiter.routing import fused_topk as fused_topk
from ._aiter.routing import grouped_topk as grouped_topk
from ._aiter.routing import topk_gating as topk_gating
from ._aiter.routing import topk_softmax as topk_softmax
from ._aiter.sparse import deepgemm_fp8_paged_mqa_logits as deepgemm_fp8_paged_mqa_logits
from ._aiter.sparse import indexer_k_quant_and_cache as indexer_k_quant_and_cache
from ._aiter.sparse import indexer_qk_rope_quant_and_cache as indexer_qk_rope_quant_and_cache
from ._aiter.sparse import top_k_per_row_decode as top_k_per_row_decode
from ._runtime.checks import UnsupportedError as UnsupportedError
from ._runtime.recording import Rehearsal

rms_norm = rmsnorm2d_fwd
batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant = (
    _batched.batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant
)


def supports(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Whether `function`, of this module or package, has a kernel for these arguments."""
    return why_unsupported(function, *args, **kwargs) is None


def why_unsupported(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str | None:
    """The message that the call would raise, or None. No argument is written, nothing compiled."""
    try:
        Rehearsal().of(lambda: function(*args, **kwargs))
    except (TypeError, ValueError) as error:
        return str(error)
    return None
