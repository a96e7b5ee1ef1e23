"""An option that would change the result raises, and `supports` says so beforehand."""

from types import SimpleNamespace

import pytest
import torch

from tests.mla.support import variant
from tests.serving import support

ONE = torch.ones(1)


def gemm(layout):
    x, weight, scales = support.linear()
    codes = x.view(torch.uint8)[:, :128]
    if layout == "plain":
        return {"x": codes, "w": weight, "x_scales": scales[:5], "w_scales": scales}
    return {"A": codes, "B": weight, "A_scale": scales, "B_scale": scales}


def preshuffle():
    x, w, x_scales, w_scales = gemm("plain").values()
    return dict(x_fp4=x, w_preshuf=w.view(6, -1), x_scales=x_scales, w_scales=w_scales.view(3, -1))


ARGUMENTS = {
    "mla_decode_fwd": lambda: support.mla(variant(max_q_len=4))[0],
    "mla_gluon": lambda: support.gluon()[0],
    "sparse_mla_fwd": lambda: support.sparse()[0],
    "dynamic_mxfp4_quant": lambda: {"x": support.linear()[0]},
    "per_1x32_f4_quant_hip": lambda: {"x": support.linear()[0]},
    "gemm_a4w4": lambda: gemm("shuffled"),
    "gemm_afp4wfp4": lambda: gemm("plain"),
    "gemm_afp4wfp4_preshuffle": preshuffle,
    "gemm_afp4wfp4_pre_quant": lambda: dict(
        zip(("x", "w", "w_scales"), support.linear(), strict=True), dtype=torch.float32
    ),
    "fused_flatten_mxfp4_quant": lambda: {"x": support.linear()[0].view(5, 2, 128)},
    "fused_moe": lambda: support.moe()[0],
}
REFUSED = {
    "mla_decode_fwd": {
        **{"logit_cap": 30.0, "nhead_kv": 2, "page_size": 16, "return_logits": True},
        **{"cp_world_size": 2, "kv_buffer": torch.zeros(9, 1, 1, 288).byte()},
    },
    "mla_gluon": {
        **{"k_pe": ONE, "kv_pe_offset": 0, "kv_scale": 2.0, "q_pe": None},
        **{"q_nope": torch.zeros(3, 2, 8, 512).bfloat16().transpose(0, 1), "kv_c": ONE.byte()},
    },
    "sparse_mla_fwd": {
        **{"extra_kv": ONE, "extra_indices": ONE, "qk_rope_head_dim": 64},
        **{"kv_buffer": torch.zeros(9, 64, 656).byte()},
    },
    "dynamic_mxfp4_quant": {"scaling_mode": "floor"},
    "per_1x32_f4_quant_hip": {"scale": ONE, "quant_dtype": torch.float8_e4m3fn},
    "gemm_a4w4": {
        **{"bias": ONE, "dtype": torch.float64, "alpha": 2.0, "beta": 1.0, "bpreshuffle": False},
        **{"apreshuffle": True, "global_A_scale": ONE, "global_B_scale": ONE},
    },
    "gemm_afp4wfp4": {"dtype": torch.float64, "skip_reduce": True},
    "gemm_afp4wfp4_preshuffle": {
        **{"skip_reduce": True, "w_preshuf": torch.zeros(96, 128).byte()},
        **{"w_scales": torch.zeros(256, 3).byte().T},
    },
    "gemm_afp4wfp4_pre_quant": {"dtype": None},
    "fused_flatten_mxfp4_quant": {"x": torch.zeros(2, 32).bfloat16()},
    "fused_moe": {
        **{"activation": 1, "quant_type": 0, "doweight_stage1": True, "dtype": torch.float32},
        **{"a1_scale": ONE, "a2_scale": ONE, "w1_scale": None, "swiglu_limit": -7.0, "beta": 4.0},
        **{"gate_mode": "rows", "shared_expert_id": 4, "no_combine": True, "shared_w1": ONE},
        **{"stage2_scatter": ONE, "quant_dtype_a": torch.int8, "hidden_pad": -32},
        **{"intermediate_pad": 256, "hidden_states": torch.zeros(3, 256).to(torch.float8_e4m3fn)},
    },
}


@pytest.mark.parametrize(("name", "option"), [(n, o) for n in REFUSED for o in REFUSED[n]])
def test_the_option_is_named(aiter, name, option):
    function, arguments = getattr(aiter, name), ARGUMENTS[name]() | {option: REFUSED[name][option]}
    with pytest.raises((TypeError, ValueError), match=option) as error:
        function(**arguments)
    assert not aiter.supports(function, **arguments)
    assert aiter.why_unsupported(function, **arguments) == str(error.value)


@pytest.mark.parametrize(
    ("name", "weight", "tag"),
    [("fused_moe", "w2", False), ("gemm_a4w4", "B", False), ("gemm_afp4wfp4", "w", True)],
)
def test_weights_tagged_with_the_other_layout_are_refused(aiter, name, weight, tag):
    function, arguments = getattr(aiter, name), ARGUMENTS[name]()
    arguments[weight].is_shuffled = not tag
    assert aiter.supports(function, **arguments)
    arguments[weight].is_shuffled = tag
    assert f"is_shuffled = {tag}" in aiter.why_unsupported(function, **arguments)


def test_a_stated_page_size_must_be_the_caches(aiter):
    arguments, _ = support.mla(variant(page_size=16))
    for stated in ({}, {"page_size": 16}):  # These get as far as the specs, which have no pages.
        assert "page_size = 16" in aiter.why_unsupported(
            aiter.mla_decode_fwd, **arguments, **stated
        )
    with pytest.raises(ValueError, match="page_size is 1, but only 16"):
        aiter.mla_decode_fwd(**arguments, page_size=1)


def test_o_may_not_lie_in_q(aiter):
    arguments = ARGUMENTS["mla_decode_fwd"]()
    q, o = arguments["q"], arguments["o"]
    with pytest.raises(ValueError, match="overlaps q"):
        aiter.mla_decode_fwd(**arguments | {"o": q.flatten()[: o.numel()].view(o.shape)})


@pytest.mark.parametrize("name", ARGUMENTS)
def test_asking_launches_nothing(aiter, session, name):
    assert aiter.supports(getattr(aiter, name), **ARGUMENTS[name]())
    assert not session.launches


def test_a_shape_without_a_spec_gives_the_lines_to_add(aiter):
    arguments, _ = support.mla(variant(heads=32))
    assert "heads = 32" in aiter.why_unsupported(aiter.mla_decode_fwd, **arguments)


def test_another_device_or_architecture_is_unsupported(package):
    aiter, x = package.aiter_compat, support.linear()[0]
    assert not aiter.supports(aiter.dynamic_mxfp4_quant, x)
    with package._runtime.use_backend(SimpleNamespace(target="gfx942", compute_units=304)):
        assert "gfx942" in aiter.why_unsupported(aiter.dynamic_mxfp4_quant, x)
