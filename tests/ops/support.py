"""A call of every operation, and checks of how it traces, for the simulator and for a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import generated
from codegen.families.gemm.inputs import make_case
from codegen.families.gemm.spec import GemmSpec
from codegen.families.mla.inputs import make_inputs as mla_inputs
from codegen.families.moe.inputs import make_inputs as moe_inputs
from codegen.families.moe.inputs import route
from codegen.families.moe.spec import MoeSpec
from codegen.families.quant.inputs import make_values
from tests.mla.support import int32, variant

OPCHECKS = (
    "test_schema",
    "test_autograd_registration",
    "test_faketensor",
    "test_aot_dispatch_dynamic",
)
MOE = MoeSpec(
    experts=8,
    top_k=3,
    hidden=512,
    intermediate=256,
    layout="shuffled",
    scale_rule="even",
    ties="away",
)


def gemm(rows):
    arguments = make_case(GemmSpec(n=4096, k=512, layout="shuffled"), rows).arguments
    b, b_scale = arguments["b"], arguments["b_scale"]
    typed = {"b": b.view(torch.float4_e2m1fn_x2), "b_scale": b_scale.view(torch.float8_e8m0fnu)}
    return arguments | typed


def mla(rows, kv_dtype="bf16"):
    return mla_inputs(variant(kv_dtype=kv_dtype), range(20, 20 + rows), paged=True)


def moe(rows):
    return moe_inputs(MOE, *route(MOE, rows))


def choices(rows):
    """Every expert is chosen once per token, so no entry of the sort's results is undefined."""
    ids = torch.arange(3, dtype=torch.int32).repeat(rows, 1)
    return {"topk_ids": ids, "topk_weights": ids / 4, "num_experts": 3, "block_size": 1}


def sorted_scales(rows):
    scales = torch.arange(rows * 10).byte().view(rows, 10).view(torch.float8_e8m0fnu)
    order = {"sorted_ids": torch.arange(rows).flip(0).int(), "num_valid_ids": int32(rows, rows)}
    return {"scales": scales, **order, "tokens": rows, "block_size": 1}


def values(rows):
    return {"x": make_values(rows, 96)}


def having(make, **extra):
    return lambda rows: make(rows) | extra


def writing(make, *width):
    return lambda rows: make(rows) | {"out": torch.full((rows, *width), torch.nan).bfloat16()}


# Each call is an operation's name, and a function from a number of rows to its arguments.
CALLS = {
    "gemm": ("mxfp4_gemm", gemm),
    "gemm into out": ("mxfp4_gemm", writing(gemm, 4096)),
    "mla": ("mla_decode", mla),
    "mla on fp8": ("mla_decode", lambda rows: mla(rows, "fp8_e4m3")),
    "mla with lse into out": ("mla_decode", writing(having(mla, return_lse=True), 16, 512)),
    "fp8": ("fp8_quantize", values),
    "fp8 with a scale": ("fp8_quantize", having(values, scale=torch.tensor([0.25]))),
    "fp8 groups": ("fp8_group_quantize", having(values, group_size=32, layout="transposed")),
    "mxfp4": ("mxfp4_quantize", values),
    "mxfp4 shuffled": ("mxfp4_quantize", having(values, layout="shuffled")),
    "moe": ("mxfp4_moe", moe),
    "moe into out": ("mxfp4_moe", writing(moe, 512)),
    "sort": ("moe_sort", choices),
    "sort scales": ("moe_sort_scales", sorted_scales),
}

every_call = pytest.mark.parametrize(("name", "make"), CALLS.values(), ids=CALLS)


def on(device, arguments):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments)


class OpLog(TorchDispatchMode):
    """Records the calls of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace.startswith("wavesmith"):
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def assert_same_bits(actual, expected):
    assert type(actual) is type(expected)
    for one, other in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        assert torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def assert_passes_opcheck(name, arguments):
    with OpLog() as log:
        getattr(generated, name)(**arguments)
    ((op, args),) = log.calls
    assert op._schema.is_mutable == ("out" in arguments)
    # The schema test compares inputs with allclose, which torch lacks for FP8.
    has_fp8 = any(getattr(arg, "dtype", None) == torch.float8_e4m3fn for arg in args)
    torch.library.opcheck(op, args, test_utils=OPCHECKS[has_fp8:])


@torch._dynamo.config.patch(error_on_recompile=True)
def assert_compiles_once(name, make, backend, device="cpu", sizes=(5, 9)):
    """One graph must serve every size, and give the bits of an eager call."""
    function = getattr(generated, name)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda arguments: function(**arguments), backend=backend, fullgraph=True, dynamic=True
    )
    for rows in sizes:
        arguments = on(device, make(rows))
        result, expected = compiled(arguments), function(**on(device, make(rows)))
        assert_same_bits(result, expected)
        if "out" in arguments:
            assert_same_bits(arguments["out"], tree_leaves(expected)[0])
