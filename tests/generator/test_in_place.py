"""Mutable, optional and strided inputs and dtypes by parameter, through the RoPE example."""

import inspect
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from codegen.cli import main
from codegen.custom import loader
from codegen.custom.reading import alignments
from codegen.errors import SpecError
from codegen.family import discover_families
from codegen.harness.accuracy import relative_l2
from codegen.harness.package import import_package
from codegen.runtime.flags import NVCC_FLAGS
from codegen.simulator import simulate
from tests.ops.support import OpLog, assert_same_bits
from tests.runtime.standin import Rocm
from tests.test_docs import blocks

EXAMPLE = Path(__file__).parents[2] / "examples/templates/rope_cache"
SPEC = """family = "rope_cache"
targets = ["gfx950", "sm_90"]
[[kernel]]
heads = 3
kv_lora_rank = 32
rope_dim = 16
kv_dtype = ["bf16", "fp8_e4m3"]
workloads = [{ tokens = 4, max_position = 1 }]
"""
FP8 = torch.float8_e4m3fn


@pytest.fixture
def folder(project):
    """A copy of the example, which `project` then uses."""
    copy = shutil.copytree(EXAMPLE, project.root / "templates" / EXAMPLE.name)
    project.options += ["--templates", str(copy.parent)]
    project.write(SPEC)
    return copy


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    root = tmp_path_factory.mktemp("rope")
    (root / "a.toml").write_text(SPEC)
    assert main(["--templates", str(EXAMPLE), "--specs", str(root), "--out", f"{root}/out"]) == 0
    return import_package(root / "out")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def engines_call(tokens=5, dtype=torch.bfloat16):
    """One projection's output, whose columns the arguments are, and a quarter turn a position."""
    rows = torch.randn(tokens, 192, generator=torch.Generator().manual_seed(tokens)).bfloat16()
    angles = (torch.arange(16.0) * torch.pi / 2)[:, None].expand(-1, 8)
    return {
        "q": rows[:, :144].unflatten(1, (3, 48))[..., 32:],
        "latent": rows[:, 144:176],
        "k": rows[:, 176:],
        "cache": torch.zeros(32, 48).to(dtype),
        "slot_mapping": (2 * torch.arange(tokens + 1))[1:],
        "positions": torch.arange(tokens + 1)[1:],
        "cos_sin": torch.cat([angles.cos(), angles.sin()], 1).round(),
    }


def quarter_turns(x, counts):
    turned = x.clone()
    for row, count in zip(turned, counts, strict=True):
        for _ in range(count):
            row[..., 0::2], row[..., 1::2] = -row[..., 1::2], row[..., 0::2].clone()
    return turned


def test_the_example_verifies_and_is_charged_for_what_it_touches(project, folder):
    files = project.generate()
    own = [files[path] for path in files if "rope_cache" in path and path.endswith((".py", ".hip"))]
    assert max(len(line) for text in own for line in text.splitlines()) <= 100
    result = project.run("verify")
    assert result.status == 0 and result.out.count("cache, relative L2, no kv_scale") == 2
    bf16, fp8 = (row["compulsory_bytes"] for row in json.loads(project.run("report", "--json").out))
    q, latent_and_k, indices, one_angle_row_and_scale = 2 * 4 * 3 * 32, 4 * 96, 2 * 4 * 8, 64 + 4
    assert fp8 == q + latent_and_k + 4 * 48 + indices + one_angle_row_and_scale == bf16 - 4 * 48


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, None), (FP8, 0.25)])
def test_views_of_one_buffer_are_rotated_and_cached(package, dtype, scale):
    call, before = engines_call(dtype=dtype), engines_call()
    with simulate(package):
        assert package.rope_cache(**call, kv_scale=scale and torch.tensor([scale])) is None
    before["q"].copy_(quarter_turns(before["q"], before["positions"]))
    assert torch.equal(call["q"]._base, before["q"]._base)
    rows = torch.cat([before["latent"], quarter_turns(before["k"], before["positions"])], 1)
    expected = before["cache"].index_copy(0, before["slot_mapping"], rows / (scale or 1))
    assert relative_l2(call["cache"], expected.to(dtype)) == 0


def test_the_op_declares_what_it_writes(package):
    with simulate(package):
        with OpLog() as log:
            package.rope_cache(**engines_call())
        ((op, args),) = log.calls
        assert [one.name for one in op._schema.arguments if one.is_write] == ["q", "cache"]
        # The schema test would take a write to `q` for one to the other views of its storage.
        torch.library.opcheck(op, [one.clone() if torch.is_tensor(one) else one for one in args])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_function_sees_the_writes(package, backend):
    def layer(rows, cache, others):
        rows = rows * 2
        q = rows[:, :144].unflatten(1, (3, 48))[..., 32:]
        package.rope_cache(q, rows[:, 144:176], rows[:, 176:], cache, **others)
        return rows + 1, cache[2].float()

    def run(function, tokens):
        call = engines_call(tokens, FP8)
        rows, cache = call.pop("q")._base, call.pop("cache")
        return function(rows, cache, {key: call[key].clone() for key in [*call][2:]}), cache

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    with simulate(package):
        for tokens in (5, 9):
            assert_same_bits(run(compiled, tokens), run(layer, tokens))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="its Inductor miscompiles this for any op")
def test_inductor_writes_to_two_views_of_one_buffer(package):
    def run(function):
        call = {key: tensor.clone() for key, tensor in engines_call().items()}
        both = torch.cat([call["q"].flatten(1), call["cache"]])
        function(**call | {"q": both[:5].unflatten(1, (3, 16)), "cache": both[5:]})
        return both

    with simulate(package):
        compiled = torch.compile(package.rope_cache, fullgraph=True, dynamic=True)
        assert torch.equal(run(compiled), run(package.rope_cache))


def test_a_replay_writes_in_place_and_refuses_an_overlap(package, tmp_path):
    expected, calls = engines_call(), [engines_call(), engines_call()]

    def scenario(gpu):
        with gpu.serving(package._runtime):
            assert [package.rope_cache(**call) for call in calls] == [None, None]
            with pytest.raises(ValueError, match="q is written, but it overlaps latent"):
                package.rope_cache(**calls[0] | {"latent": calls[0]["q"]._base[:, 16:48]})
        return [calls[1][key] for key in ("q", "cache")]

    replayed = Rocm(tmp_path).run(scenario)
    with simulate(package):
        package.rope_cache(**expected)
    assert all(map(torch.equal, replayed, (expected["q"], expected["cache"])))


def test_the_dispatcher_names_what_is_wrong_with_a_call(package):
    call, wide = engines_call(), torch.zeros(5, 68).bfloat16()
    for change, message in [
        ({"cache": call["cache"].half()}, "cache has dtype torch.float16; expected .* or "),
        ({"q": call["q"][:1].expand(5, -1, -1)}, "q is written, but .* its rows overlap"),
        ({"k": call["q"][:, 0]}, "q is written, but it overlaps k"),
        ({"k": wide[:, :32:2]}, "k has strides .* last stride must be 1"),
        ({"k": wide[:, :16]}, "k has strides .* 16-byte alignment"),
        ({"k": call["k"]._base[:, 161:177]}, "k is misaligned"),
        ({"k": None}, "k must be a tensor"),
        ({"kv_scale": torch.ones(2)}, r"kv_scale has shape \[2\]"),
        ({"positions": torch.arange(10)[::2]}, "positions has strides"),
    ]:
        with simulate(package), pytest.raises((TypeError, ValueError), match=message):
            package.rope_cache(**call | change)


def test_the_example_compiles_for_sm_90(package, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    (source,) = Path(package.__file__).parent.glob("rope_cache/sm_90/*fp8*.hip")
    flags = [*NVCC_FLAGS, "-x", "cu", "-arch=sm_90a", "-cubin", "-o", tmp_path / "rope.cubin"]
    subprocess.run(["nvcc", *flags, source], check=True)


@pytest.mark.parametrize(
    ("old", "new", "failure"),
    [
        ("token * q_stride0", "token * kHeads * q_stride1", "q, "),
        ("token * k_stride0", "token * latent_stride0", "cache, relative L2|bounds"),
        ("kv_scale ? 1 / kv_scale[0] : 1", "1 / kv_scale[0]", "bounds fault"),
        ("kv_scale[0] : 1", "kv_scale[0] : 2", "cache, relative L2, no kv_scale"),
        ("  // From the last", "  if (token == 0) cache[0] = 1;\n  //", "cache, stray writes"),
        ("  // From the last", "  if (token == 0) q[kRope] = 1;\n  //", "q, stray writes"),
        ("  // From the last", "  const_cast<bf16*>(k)[token * k_stride0] = 1;\n  //", "fault"),
    ],
)
def test_verify_fails_a_kernel_that_is_wrong(project, folder, old, new, failure):
    project.write(SPEC.replace('["bf16", "fp8_e4m3"]', '"bf16"'))
    edit(folder / "kernel.hip.j2", old, new)
    project.generate()
    result = project.run("verify")
    assert result.status == 1 and re.search(f"({failure}).*FAILED", result.out), result.out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"kv_dtype", shape',
            '"kv_type", shape',
            'cache.dtype = "kv_type": .* name of a parameter',
        ),
        (
            '"kv_dtype", shape',
            '"heads", shape',
            "parameters.heads: inputs.cache.dtype .* `choices`",
        ),
        ('"fp8_e4m3"]', '"bfloat16"]', "parameters.kv_dtype: .* each a different dtype"),
        ('"fp8_e4m3"]', '"fp6"]', 'parameters.kv_dtype: .* use one of "bf16"'),
        ("optional = true", 'optional = "yes"', "kv_scale.optional = .* true or false"),
        ("optional = true", "tolerance = 1", "kv_scale.tolerance = .* only what is written"),
        ("optional = true", "alignment = 3", "kv_scale.alignment = 3: use one of 1, 2, 4"),
        ("[hints]", "[hints]\nk_stride0 = { default = 1 }", "k_stride0: a stride of k has this"),
        (", mutable = true", "", "outputs: missing; .* `mutable`"),
        ("Rotates ", r"Rotates\u0007", r"remove the control character U\+0007"),
    ],
)
def test_a_mistake_in_the_manifest_is_named(project, folder, old, new, message):
    path = folder / "family.toml"
    path.write_text(path.read_text().replace(old, new))
    assert re.search(message, errors := project.run().err), errors


def test_a_no_break_space_in_the_summary_is_a_space(project, folder):
    clean = project.generate()
    edit(folder / "family.toml", "in place", "in\u00a0place")
    assert project.generate() == clean


@pytest.mark.parametrize(
    ("code", "alignment"),
    [
        ("y = k[i] + v.k; // load<u32x4>(k)", 1),
        ("if (k) y = load_invariant(k + i); z = k != nullptr && k[0] && !k;", 1),
        ("y = k ? 1 / *k : 1;", 1),
        ("y = reinterpret_cast<const u32x4&>(*k);", 16),
        ("y = *(const u32x4*)k;", 16),
        ("y = k[i]; load<u32x4>(k + i);", 16),
        ("y = *(const u32x4*)&k[i];", 16),
        ("y = reinterpret_cast<const u32x4&>(k[i]);", 16),
        ("Buffer(is_key ? k : other, 64)", 16),
    ],
)
def test_alignment_follows_the_kernels_use_of_a_pointer(code, alignment):
    manifest = loader.load_families(EXAMPLE, {})["rope_cache"].manifest
    assert alignments(manifest, code)["k"] == alignment


def test_the_manuals_family_verifies(project):
    page, folder = EXAMPLE.parents[2] / "docs/templates.md", project.root / "scatter"
    folder.mkdir()
    files = {"toml": "family.toml", "jinja": "kernel.hip.j2", "python": "reference.py"}
    for language, name in files.items():
        (folder / name).write_text(*blocks(page, language))
    project.options += ["--templates", str(folder)]
    project.write('family = "scatter"\n[[kernel]]\nwidth = 20\ncache_dtype = ["bf16", "fp8"]\n')
    project.generate()
    assert (result := project.run("verify")).status == 0, result.out + result.err


def test_outputs_may_stand_beside_optional_mutable_inputs(project):
    project.options += ["--templates", str(Path(__file__).parent / "templates" / "accumulate")]
    project.write('family = "accumulate"\n[[kernel]]\nitem = ["int32", "float32"]\n')
    project.generate()
    assert (result := project.run("verify")).status == 0, result.out + result.err
    package = import_package(project.out)
    compiled = torch.compile(package.accumulate, backend="aot_eager", fullgraph=True)
    x, totals = torch.arange(12).int().view(3, 4), torch.ones(4, 5).int()
    with simulate(package):
        assert_same_bits(compiled(totals[1:, 1:], x), x + 1)
        assert torch.equal(totals[1:, 1:], x + 1) and totals.sum() == x.sum() + 20
        assert_same_bits(compiled(None, x, x[0, 1:]), x + 3)
        with pytest.raises(ValueError, match="x is misaligned: it needs 32-byte"):
            package.accumulate(None, x[1:])


def test_a_built_in_manifest_loads_as_a_users_does_and_is_shadowed(project, folder, monkeypatch):
    as_users = project.generate()
    ours = shutil.copytree(folder.parent, project.root / "built_in")
    for manifest in loader.TEMPLATES.glob("*/family.toml"):
        shutil.copytree(manifest.parent, ours / manifest.parent.name)
    monkeypatch.setattr(loader, "TEMPLATES", ours)
    assert "rope_cache" in discover_families()
    edit(folder / "family.toml", "Rotates", "Turns")
    assert b'"""Turns' in project.generate()["rope_cache/dispatcher.py"]
    project.options.clear()
    assert project.generate() == as_users


def test_a_users_family_shadows_a_new_function_of_a_built_in(project, folder, monkeypatch):
    exports = discover_families()["quant"].exports
    monkeypatch.setitem(vars(discover_families()["quant"]), "exports", [*exports, "rope_cache"])
    project.generate()
    package = import_package(project.out)
    assert "cos_sin" in inspect.signature(package.rope_cache).parameters
    assert package.__all__.count("rope_cache") == 1


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ('extra = { default = 1, required = "nothing" }', "name an input that may be None"),
        ("extra = { default = 1, required = 1 }", "sizes.extra.required"),
    ],
)
def test_a_size_is_required_always_or_with_an_input(folder, size, message):
    edit(folder / "family.toml", "[sizes]\n", f"[sizes]\n{size}\n")
    with pytest.raises(SpecError, match=message):
        loader.load_families(folder, {})
