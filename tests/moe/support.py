"""Runs MoE kernels in the simulator and compares them with float64."""

import dataclasses
import json

import torch

from codegen.families.moe.inputs import make_inputs, route
from codegen.families.moe.reference import mxfp4_moe_reference
from codegen.families.moe.spec import MoeSpec
from codegen.families.moe.verification import L2_LIMIT, mismatches
from codegen.harness.accuracy import relative_l2
from tests import machines

TASK = MoeSpec(
    experts=4,
    top_k=4,
    hidden=256,
    intermediate=256,
    layout="shuffled",
    scale_rule="even",
    ties="away",
)


def variant(**changes):
    return dataclasses.replace(TASK, **changes)


RCEIL = variant(layout="plain", scale_rule="rceil", ties="even")
GPT_OSS = variant(activation="swiglu_clamped", bias=True, a_dtype="bf16")
NARROW = variant(experts=9, top_k=3, hidden=64, intermediate=64)


def name(value):
    return value.name if isinstance(value, MoeSpec) else None


def spec_text(*specs, **hints):
    tuning = {f"tuning.{machines.current.target}.{key}": value for key, value in hints.items()}
    tables = ([f"{k} = {json.dumps(v)}" for k, v in (vars(s) | tuning).items()] for s in specs)
    return 'family = "moe"\n' + "".join("\n".join(["[[kernel]]", *t, ""]) for t in tables)


def routed(spec, tokens, seed=0):
    return make_inputs(spec, *route(spec, tokens, seed), seed=seed)


def with_ids(spec, ids, **options):
    ids = torch.as_tensor(ids, dtype=torch.int32)
    weights = torch.rand(ids.shape, generator=torch.Generator().manual_seed(1))
    return make_inputs(spec, ids, weights, **options)


def run(package, inputs, **options):
    """Returns the output and the launches' records."""
    with machines.running(package, **options) as session:
        layer = package.mxfp4_moe if "a_dtype" in inputs else package.fp8_moe
        return layer(**inputs), session.launches


def assert_accurate(package, inputs, **options):
    """Every token must be within the limit by itself. Returns what `run` does."""
    out, launches = run(package, inputs, **options)
    expected = mxfp4_moe_reference(**inputs)
    for token in range(len(out)):
        assert relative_l2(out[token], expected[token]) <= L2_LIMIT, f"token {token}"
    assert mismatches(out, expected) == 0
    return out, launches
