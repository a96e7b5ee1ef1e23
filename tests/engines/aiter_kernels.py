"""Completes the stand-in for aiter with the functions that wavesmith replaces.

Each has aiter's module and signature, and only raises. One with a schema is among those that aiter
makes torch ops.
"""

import shutil
from pathlib import Path

from codegen.plugins.operations import FP8_PRODUCTS

_BF16, _TRITON_GEMM = "dtype=torch.bfloat16", "dtype=torch.bfloat16, y=None, config=None"
_CHOICES = "topk_weights, topk_ids, num_expert_group, topk_group, need_renorm"
_SCALED = "Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale, ScalarType dtype=15"
SIGNATURES = {
    "mla.mla_decode_fwd": """q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens,
        max_seqlen_q, page_size=1, nhead_kv=1, sm_scale=None, logit_cap=0.0, num_kv_splits=None,
        num_kv_splits_indptr=None, work_meta_data=None, work_indptr=None, work_info_set=None,
        reduce_indptr=None, reduce_final_map=None, reduce_partial_map=None, q_scale=None,
        kv_scale=None, intra_batch_mode=False, return_logits=False, return_lse=False,
        g_kv_indptr=None, cp_world_size=1, cp_rank=0, causal=True""",
    "fused_moe.fused_moe": """hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None,
        activation=0, quant_type=0, doweight_stage1=False, w1_scale=None, w2_scale=None,
        a1_scale=None, a2_scale=None, block_size_M=None, num_local_tokens=None,
        moe_sorting_dispatch_policy=0, dtype=None, hidden_pad=0, intermediate_pad=0, bias1=None,
        bias2=None, splitk=0, swiglu_limit=None, beta=None, linear_beta=None, gate_mode="separated",
        shared_w1=None, shared_w2=None, shared_w1_scale=None, shared_w2_scale=None,
        shared_expert_id=-1, stage2_scatter=None""",
    "fused_moe.fused_topk": """hidden_states, gating_output, topk, renormalize, topk_ids=None,
        topk_weights=None""",
    "tuned_gemm.gemm_a16w16": """Tensor A, Tensor B, Tensor? bias=None, ScalarType? otype=None,
        Tensor? scale_a=None, Tensor? scale_b=None, Tensor? scale_c=None""",
    "ops.cache.fused_qk_rope_concat_and_cache_mla": """Tensor q_nope, Tensor q_pe, Tensor kv_c,
        Tensor k_pe, Tensor kv_cache, Tensor q_out, Tensor slot_mapping, Tensor k_scale,
        Tensor q_scale, Tensor positions, Tensor cos_cache, Tensor sin_cache, bool is_neox,
        bool is_nope_first, bool compute_all_q_rope=False""",
    "ops.cache.indexer_k_quant_and_cache": """Tensor k, Tensor kv_cache, Tensor slot_mapping,
        SymInt quant_block_size, str scale_fmt, bool preshuffle=False""",
    "ops.cache.indexer_qk_rope_quant_and_cache": """Tensor q, Tensor q_out, Tensor weights,
        Tensor weights_out, Tensor k, Tensor kv_cache, Tensor slot_mapping, Tensor norm_weight,
        Tensor norm_bias, Tensor positions, Tensor cos_cache, Tensor sin_cache, float epsilon,
        SymInt quant_block_size, str scale_fmt, float weights_scale, bool preshuffle=False,
        bool is_neox=True, bool compute_all_q_rope=False""",
    "ops.fused_qk_norm_rope_cache_quant._fused_qk_rmsnorm": """q_out, q, q_weight, q_eps, k_out, k,
        k_weight, k_eps""",
    "ops.fused_qk_rmsnorm_group_quant.fused_qk_rmsnorm": """q_out_quantized=None, q_out_scale=None,
        q=None, q_weight=None, q_epsilon=1e-6, q_out_unquantized=None, k_out=None, q_res_out=None,
        k=None, k_weight=None, k_epsilon=None, q_residual=None, gemma_norm=False, quant_type=0,
        group_size=None, transpose_scale=False""",
    "ops.gemm_op_a4w4.gemm_a4w4": """Tensor A, Tensor B, Tensor A_scale, Tensor B_scale,
        Tensor? bias=None, ScalarType dtype=15, bool? bpreshuffle=True""",
    "ops.gemm_op_a8w8.gemm_a8w8_blockscale": f"{_SCALED}, bool isBpreshuffled=False",
    "ops.gemm_op_a8w8.gemm_a8w8_blockscale_bpreshuffle": f"{_SCALED}, Tensor? out=None",
    "ops.moe_op.topk_softmax": """topk_weights, topk_indices, token_expert_indices, gating_output,
        need_renorm, num_shared_experts=0, shared_expert_scoring_func=''""",
    "ops.quant.per_group_quant_hip": """Tensor x, Tensor? scale=None, ScalarType quant_dtype=1,
        SymInt group_size=128, bool transpose_scale=False, Tensor? num_rows=None,
        SymInt num_rows_factor=1, ScalarType scale_type=6""",
    "ops.rmsnorm.rms_norm": """Tensor input, Tensor weight, float epsilon,
        SymInt use_model_sensitive_rmsnorm=0""",
    "ops.rmsnorm.rmsnorm2d_fwd": """Tensor input, Tensor weight, float epsilon,
        SymInt use_model_sensitive_rmsnorm=0""",
    "ops.rmsnorm.rmsnorm2d_fwd_with_add": """Tensor out, Tensor input, Tensor residual_in,
        Tensor residual_out, Tensor weight, float epsilon, bool gemma_norm=False,
        SymInt use_model_sensitive_rmsnorm=0""",
    "ops.topk.biased_grouped_topk": f"""gating_output, correction_bias, {_CHOICES},
        routed_scaling_factor=1.0""",
    "ops.topk.grouped_topk": f"""gating_output, {_CHOICES}, is_softmax=True,
        routed_scaling_factor=1.0""",
    "ops.topk.topk_gating": """topk_weights, topk_indices, gating_output, correction_bias=None,
        need_renorm=True, routed_scaling_factor=1.0, score_func="sqrtsoftplus",
        num_shared_experts=0""",
    "ops.topk.top_k_per_row_decode": """logits, next_n, seqLens, indices, numRows, stride0, stride1,
        k=2048, stable=False""",
}
_TRITON = {
    "attention.pa_mqa_logits.deepgemm_fp8_paged_mqa_logits": """q_fp8, kv_cache, weights,
        out_logits, context_lens, kv_indices, max_model_len, Preshuffle=False, KVBlockSize=1,
        ChunkK=256, TotalCuCount=None, WavePerEU=2, VarCtxSchedule=None""",
    "fusions.fused_bmm_rope_kv_cache.fused_fp8_bmm_rope_cat_and_cache_mla": """q_nope, w_k,
        w_k_scale, q_pe, k_nope, k_rope, kv_cache, slot_mapping, positions, cos, sin,
        group_size=128, transpose_bm=True, config=None, k_scale=None, is_neox=False,
        q_out_dtype=torch.bfloat16, num_decode_toks_for_zeros=0""",
    "fusions.fused_kv_cache.fused_qk_rope_cat_and_cache_mla": """Tensor q_nope, Tensor q_pe,
        Tensor k_nope, Tensor k_pe, Tensor kv_cache, Tensor slot_mapping, Tensor pos, Tensor cos,
        Tensor sin, Tensor k_scale, bool is_neox, SymInt num_decode_toks_for_zeros=0,
        bool apply_scale=True, Tensor? q_out=None, Tensor? decode_q_pe_out=None,
        Tensor? k_pe_out=None, ScalarType? q_out_dtype=None, bool shuffled_kv_cache=False,
        bool upcast_operand=False""",
    "gemm.basic.gemm_a16w16.gemm_a16w16": f"""x, w, bias=None, {_TRITON_GEMM}, activation=None,
        skip_reduce=False, kernel_type="bandwidth_bound", backend=None""",
    "gemm.basic.gemm_a8w8_blockscale.gemm_a8w8_blockscale": f"""x, w, x_scale, w_scale,
        {_TRITON_GEMM}, skip_reduce=False, kernel_type="bandwidth_bound", backend=None""",
    "gemm.basic.gemm_afp4wfp4.gemm_afp4wfp4": f"""x, w, x_scales, w_scales, {_TRITON_GEMM},
        skip_reduce=False""",
    "gemm.basic.gemm_afp4wfp4_pre_quant_atomic.gemm_afp4wfp4_pre_quant": f"""x, w, w_scales,
        {_TRITON_GEMM}""",
    "gemm.batched.batched_gemm_a16wfp4.batched_gemm_a16wfp4": f"""x, w, w_scales, {_TRITON_GEMM},
        transpose_bm=False, prequant=True, y_scale=None""",
    "gemm.batched.batched_gemm_afp4wfp4_pre_quant.batched_gemm_afp4wfp4_pre_quant": f"""x, w,
        w_scales, {_TRITON_GEMM}""",
    f"gemm.batched.{FP8_PRODUCTS}.{FP8_PRODUCTS}": f"""X, WQ, w_scale, group_size=128, bias=None,
        {_BF16}, splitK=None, YQ=None, transpose_bm=False, transpose_bm_in=False, config=None""",
    "gluon.mla_gluon.mla_gluon": """q_nope, q_pe, kv_c, o, page_table, seq_info, sm_scale,
        k_pe=None, kv_pe_offset=512, use_2d_view=True, kv_scale=1.0, min_kv_seq_len=1,
        return_lse=False, has_pe=True, attn_sink=None""",
    "quant.fused_fp8_quant.fused_flatten_fp8_group_quant": """x, group_size,
        dtype_quant=torch.float8_e4m3fn, transpose_scale=False""",
    "quant.fused_fp8_quant.fused_rms_fp8_group_quant": """inp1, inp1_weight, inp1_epsilon,
        inp2=None, inp2_weight=None, inp2_epsilon=None, group_size=128,
        dtype_quant=torch.float8_e4m3fn, res1=None, output_unquantized_inp1=False,
        transpose_scale=False, is_x_scale_strided=False""",
    "quant.fused_mxfp4_quant.fused_flatten_mxfp4_quant": "x",
    "quant.fused_mxfp4_quant.fused_rms_mxfp4_quant": """x1, x1_weight, x1_epsilon, x2=None,
        x2_weight=None, x2_epsilon=0.0, res1=None, shuffle=False, scale_shuffle_padding=False,
        output_unquantized_inp1=False, inargs='auto'""",
}
SIGNATURES |= {f"ops.triton.{path}": signature for path, signature in _TRITON.items()}

_HEAD = """
import functools, torch
from aiter.guard import guarded
from mi355x import missing
__getattr__ = functools.partial(missing, __name__)
"""


def write_standin(folder):
    shutil.copytree(Path(__file__).with_name("standin"), folder)
    for path, signature in SIGNATURES.items():
        *modules, name = path.split(".")
        text = f'def {name}({signature}):\n    raise NotImplementedError("aiter\'s {name}")'
        if "Tensor " in signature:
            text = f"{name} = guarded({f'{name}({signature})'!r})"
        file = folder.joinpath("aiter", *modules).with_suffix(".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as module:
            module.write(f"{_HEAD}{text}\n")
    return folder
