"""moe_route, and aiter's routers on it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import generated
from codegen.references.moe_route import make_inputs
from tests.machines import running
from tests.sparse.support import call, expected, spaced, spec

pytestmark = pytest.mark.usefixtures("machine")

DEEPSEEK = {"topk": 8, "groups": 8, "kept_groups": 4}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_routes(arguments, package=generated):
    weights, ids = call("moe_route", arguments, package)
    true_weights, true_ids = expected("moe_route", arguments)
    assert ids.tolist() == true_ids.tolist()
    assert_close(weights.double(), true_weights, rtol=5e-6, atol=1e-12)
    return weights, ids


def test_deepseeks_rule_as_the_model_states_it():
    logits, bias = 2 * torch.randn(16, 256), 0.1 * torch.randn(256) - 1  # Merits are negative.
    weights, ids = call(
        "moe_route", {"logits": logits, "bias": bias, "scale": 2.5, "shared_experts": 1, **DEEPSEEK}
    )
    merits = (logits.sigmoid() + bias).view(16, 8, 32)
    losers = merits.topk(2).values.sum(-1).topk(4, largest=False).indices
    merits[torch.arange(16)[:, None], losers] = -torch.inf
    chosen = merits.flatten(1).topk(8).indices
    scores = logits.sigmoid().gather(1, chosen)
    assert ids.tolist() == [[*row, 256] for row in chosen.tolist()]
    assert_close(weights[:, :8], 2.5 * scores / scores.sum(-1, keepdim=True))
    assert (weights[:, 8] == 1).all()


@settings(max_examples=20)
@given(
    st.lists(
        st.sampled_from([torch.nan, -torch.inf, -0.0, 0.0, 1.0, 30.0, torch.inf]),
        min_size=1,
        max_size=4,
    )
)
def test_ties_and_values_that_are_not_finite(values):
    torch.manual_seed(len(values))
    logits = torch.tensor(values)[torch.randint(len(values), [4, 256])]
    weights, ids = assert_routes({"logits": logits, "shared_experts": 1, **DEEPSEEK})
    assert weights.isfinite().all() and all(len(set(row)) == 9 for row in ids.tolist())
    assert_routes({"logits": logits[:, :128].bfloat16(), "topk": 8, "scoring": "softmax"})


def test_sorted_logits_bring_the_most_candidates():
    ramp = torch.linspace(-4, 4, 256)
    assert_routes({"logits": torch.stack([ramp, -ramp]), "shared_experts": 1, **DEEPSEEK})


def test_equal_logits_choose_the_first_experts():
    _, ids = call("moe_route", {"logits": torch.zeros(1, 256), "shared_experts": 1, **DEEPSEEK})
    assert ids.tolist() == [[*range(8), 256]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {
            "experts": 160,
            "topk": 6,
            "groups": 8,
            "kept_groups": 3,
            "scoring": "softmax",
            "renormalize": False,
            "dtype": "fp16",
        },
        {"experts": 384, "topk": 6, "scoring": "sqrtsoftplus", "dtype": "bf16"},
        {"experts": 896, "topk": 16, "shared_experts": 2, "dtype": "fp32"},
        {"experts": 5, "topk": 5, "scoring": "softmax", "dtype": "bf16"},
        {"experts": 60, "topk": 3, "groups": 20, "kept_groups": 1, "dtype": "fp32"},
        {"experts": 64, "topk": 18, "groups": 2, "kept_groups": 1, "dtype": "fp32"},
    ],
    ids=lambda keys: f"{keys['topk']} of {keys['experts']}",
)
def test_other_models(generate_package, keys):
    package, options = generate_package(spec("moe_route", **keys)), dict(keys)
    experts, dtype = options.pop("experts"), DTYPES[options.pop("dtype")]
    inputs = make_inputs(32, experts, keys.get("scoring", "sigmoid"))
    arguments = inputs | options | {"logits": spaced(inputs["logits"].to(dtype), 1, 2)}
    assert_routes(arguments, package)
    assert_routes(arguments | {"bias": None}, package)


def test_aiters_grouped_routers_fill_column_slices():
    logits, bias = torch.randn(5, 256).bfloat16(), (0.1 * torch.randn(256)).bfloat16()
    weights, ids = torch.full([5, 10], 7.0), torch.full([5, 10], 7, dtype=torch.int32)
    with running(generated):
        generated.aiter_compat.biased_grouped_topk(
            logits, torch.nn.Parameter(bias), weights[:, :8], ids[:, :8], 8, 4, True, 2.5
        )
    true = expected("moe_route", {"logits": logits, "bias": bias, "scale": 2.5, **DEEPSEEK})
    assert_close((weights[:, :8].double(), ids[:, :8].long()), true, rtol=1e-6, atol=0)
    assert (weights[:, 8:] == 7).all() and (ids[:, 8:] == 7).all()


@pytest.mark.parametrize("name", ["topk_softmax", "grouped_topk", "topk_gating", "fused_topk"])
def test_aiters_softmax_routers(name):
    logits = torch.randn(5, 128).bfloat16()
    weights, ids = torch.empty(5, 8), torch.empty(5, 8, dtype=torch.int32)
    arguments = {
        "topk_softmax": (weights, ids, ids.clone(), logits, True),
        "grouped_topk": (logits, weights, ids, 1, 1, True),
        "topk_gating": (weights, ids, logits, None, True, 1.0, "softmax"),
        "fused_topk": (logits, logits, 8, True, ids, weights),
    }
    with running(generated):
        getattr(generated.aiter_compat, name)(*arguments[name])
    values, indices = logits.float().sort(descending=True, stable=True)
    assert_close((weights, ids.long()), (values[:, :8].softmax(-1), indices[:, :8]))


def test_trailing_logits_gate_shared_experts_whose_ids_stay(generate_package):
    keys = {"scoring": "softmax", "shared_experts": 1, "shared_ids": False, "dtype": "bf16"}
    package = generate_package(spec("moe_route", experts=60, topk=4, **keys))
    logits = torch.randn(3, 61).bfloat16()
    weights, ids = torch.zeros(3, 6), torch.full([3, 6], 60, dtype=torch.int32)
    with running(package):
        package.aiter_compat.topk_softmax(weights, ids[:, :4], ids, logits, True, 1, "sigmoid")
    values, indices = logits[:, :60].float().sort(descending=True, stable=True)
    true = [values[:, :4].softmax(-1), logits[:, 60:].float().sigmoid(), torch.zeros(3, 1)]
    assert_close(weights, torch.cat(true, 1))
    assert ids.tolist() == [[*row, 60, 60] for row in indices[:, :4].tolist()]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 7}, "groups must be of one size"),
        ({"groups": 32, "kept_groups": 1, "topk": 9}, "must hold enough experts"),
        ({"bias": torch.zeros(255)}, "bias has shape"),
        ({"topk": 7}, 'family = "moe_route"'),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        call("moe_route", {"logits": torch.zeros(2, 256), **DEEPSEEK} | changes)
