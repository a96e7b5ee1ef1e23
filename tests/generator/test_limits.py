"""An error prints a spec only if it generates, and names a limit only if it would not."""

import enum
import shutil
import tempfile
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import generated
from codegen.custom.loader import load_families
from codegen.errors import SpecError
from codegen.family import Unplannable, discover_families
from codegen.harness.package import import_package
from codegen.output.render import render
from codegen.output.writer import apply_changes, pending_changes
from codegen.schema import keys_of, values_of
from codegen.simulator import simulate
from codegen.specs.loader import Catalog, load_specs
from codegen.targets import TARGETS
from tests.mla.support import variant
from tests.ops.support import mla, mla_inputs

# Each formula can be broken by some parameters, and some differently on each target.
MANIFEST = """version = 1
sizes.rows = { default = 5 }
hints.waves = { default = 2 }
inputs.x = { dtype = "fp32", shape = ["rows", "D - 3", "100 // (D - 7) + 100"] }
outputs.y = { dtype = "fp32", shape = ["rows"] }

[parameters]
D = { max = 12 }
target = { multiple_of = 16, max = 1024 }
mode = { choices = ["a", "b"] }
wide = { default = false }

[launch]
grid = ["ceil_div(compute_units, D) - 16 * wide"]
threads = "waves * target"
lds_bytes = "D * 20000"
"""


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    """All the families, with a user's among them, and the function that refuses their calls."""
    root = tmp_path_factory.mktemp("limits")
    shutil.copytree(Path(__file__).parent / "templates/gather", root / "mine")
    (root / "mine/family.toml").write_text(MANIFEST)
    families = load_families(root / "mine", discover_families())
    out, files = root / "out", render(Catalog(root, families, (), ()))
    apply_changes(out, pending_changes(out, files))
    return families, import_package(out)._runtime.checks.no_spec


def generates(text, families):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.toml").write_text(text)
        try:
            return len(load_specs(Path(folder), families).kernels) == 1
        except SpecError:
            return False


def message(no_spec, *call):
    with pytest.raises(ValueError) as error:
        no_spec(*call)
    return str(error.value)


def draw_keys(random, family):
    """Mostly valid ones, of all magnitudes, as a dispatcher would give them."""
    keys = {}
    for name, key in keys_of(family.spec).items():
        values = values_of(key.kind)
        keys[name] = random.choice(
            [random.choice(values), values[random.randrange(8) % len(values)]]
        )
        if isinstance(values, range) and random.random() < 0.08:
            keys[name] = random.choice([keys[name] + 1, values[-1] + values.step, -1])
    if family.name == "gemm":
        if any(each.key == "a_dtype" for each in family.spec(**keys).objections()):
            keys["a_dtype"] = keys["b_dtype"]
        keys |= {key: getattr(family.spec, key) for key in family.spec(**keys).idle_keys()}
    if keys.get("format") == "fp8_e4m3":
        return {name: keys[name] for name in ("format", "x_dtype")}
    if keys.get("format") == "fp8_groups":
        return keys | {"ties": "even", "layout": "plain"}
    return keys | {"group_size": 128} if family.name == "quant" else keys


@pytest.mark.parametrize("name", [*discover_families(), "mine"])
def test_a_printed_spec_generates_and_a_refusal_is_true(users, name):
    families, no_spec = users
    printed = set()

    @given(st.randoms(use_true_random=True), st.sampled_from(list(TARGETS)))
    @settings(max_examples=20 if name == "gemm" else 150)  # GEMMs are slow to plan.
    def check(random, target):
        keys = draw_keys(random, families[name])
        _, start, rest = (text := message(no_spec, name, target, keys)).partition("family = ")
        printed.add(bool(start))
        if start:
            assert generates(start + rest, families), text
        else:
            lines = [
                f"{key} = {str(v).lower() if type(v) is bool else repr(v)}"
                for key, v in keys.items()
            ]
            spec = "\n".join([f'family = "{name}"', f'targets = "{target}"', "[[kernel]]", *lines])
            assert "past a limit" in text and not generates(spec, families), text

    check()
    assert printed == {True, False} or name == "quant"


def test_mlas_limits_are_its_planners_for_every_width():
    family = discover_families()["mla"]
    limits, axes = family.limits(), {k: values_of(v.kind) for k, v in keys_of(family.spec).items()}
    axes |= {"heads": [1, 128], "page_size": [1], "max_q_len": [1], "out_dtype": ["bf16"]}
    axes |= {flag: [True] for flag in family.spec.FLAGS}
    for target, *values in product(TARGETS.values(), *axes.values()):
        spec = family.spec(**dict(zip(axes, values, strict=True)))
        try:
            fits = not any(spec.objections()) and bool(family.plan(spec, family.hints(), target))
        except Unplannable:
            fits = False
        assert fits != any(limit.breach(vars(spec), target.name) for limit in limits), spec


def test_values_are_spelt_as_a_spec_needs_them(users):
    _, no_spec = users
    mode = enum.Enum("Mode", {"B": "b"}, type=str).B
    text = message(no_spec, "mine", "gfx950", {"D": 4, "target": 32, "mode": mode, "wide": 1})
    assert text.endswith('D = 4\ntarget = 32\nmode = "b"\nwide = true')


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        (lambda: mla(2) | {"max_q_len": 33}, "max_q_len is 33, but must be from 1 to 32$"),
        (
            lambda: mla_inputs(variant(kv_dtype="bf16", rope_dim=128), [3]),
            r"kv_lora_rank \+ rope_dim is 640, .* to 608 on gfx950 with kv_dtype = bf16$",
        ),
    ],
)
def test_a_call_past_a_limit_names_it(arguments, limit):
    with (
        simulate(generated),
        pytest.raises(generated._runtime.checks.UnsupportedError, match=limit),
    ):
        generated.mla_decode(**arguments())
