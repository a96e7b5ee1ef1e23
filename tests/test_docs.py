"""Runs the examples in the README and the manual."""

import re
import sys
from pathlib import Path

import pytest
import torch

import generated
from codegen.families.gemm.inputs import make_case
from codegen.families.gemm.spec import GemmSpec
from codegen.families.mla.inputs import make_inputs as mla_inputs
from codegen.families.moe.inputs import make_inputs as moe_inputs
from codegen.families.moe.inputs import route
from codegen.families.moe.spec import MoeSpec
from codegen.output.render import render
from codegen.simulator import compile_kernel, simulate
from codegen.specs.loader import load_specs
from tests.mla.support import FP8
from tests.sparse.support import int32, prepare_call

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Their Python is quoted from the tests that run it, in tests/isa and tests/runtime.
QUOTING_TESTS = {"conformance", "runtime"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def mla_names(generate_package):
    inputs = mla_inputs(FP8, [70, 3], paged=True)
    codes = inputs["kv"].view(torch.uint8)
    codes[codes == 0xFF] = 0  # Some examples leave out the indices, and so read other slots.
    return inputs | {"scale": inputs["kv_scale"], "x": torch.ones(1000), "y": torch.ones(1000)}


def quant_names(generate_package):
    codes = torch.zeros(32, 128, dtype=torch.uint8)
    return {"x": torch.randn(4, 256).bfloat16(), "w": codes, "w_scale": codes[:, :8].clone()}


def gemm_names(generate_package):
    kernel = "[[kernel]]\nn = 32\nk = 256\nlayout = '{}'\na_dtype = '{}'\n"
    kernels = kernel.format("shuffled", "bf16") + kernel.format("plain", "mxfp4")
    inputs = make_case(GemmSpec(n=32, k=256, layout="plain", a_dtype="mxfp4"), 3).on("cpu")
    return {
        "generated": generate_package(f'family = "gemm"\n{kernels}'),
        "a": torch.randn(3, 256).bfloat16(),
        "codes": inputs["a"],
        "scales": inputs["a_scale"],
        "b": inputs["b"],
        "b_scale": inputs["b_scale"],
        "shuffled": generated.shuffle_weight(inputs["b"]),
        "shuffled_scale": generated.shuffle_scales(inputs["b_scale"]),
    }


def moe_names(generate_package):
    keys = {"experts": 4, "top_k": 2, "hidden": 256, "intermediate": 256}
    keys |= {"scale_rule": "rceil", "ties": "even"}
    lines = "".join(f"{key} = {value!r}\n" for key, value in keys.items())
    package = generate_package(f'family = "moe"\n[[kernel]]\nlayout = "shuffled"\n{lines}')
    spec = MoeSpec(layout="plain", **keys)
    return vars(package) | moe_inputs(spec, *route(spec, 3)) | {"generated": package}


def layer_names(generate_package):
    shapes = {"x": [3, 7168], "residual": [3, 7168], "weight": [7168], "q_c": [3, 1536]}
    shapes |= {"q_weight": [1536], "kv_c": [3, 512], "kv_weight": [512], "k_pe": [3, 64]}
    shapes |= {"q_nope": [3, 2, 128], "q_pe": [3, 2, 64], "w_k": [2, 512, 128], "kv": [4, 1, 576]}
    shapes |= {"cos": [3, 32], "sin": [3, 32]}
    names = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    return names | {"slots": torch.arange(3), "positions": torch.arange(3)}


def routing_names(generate_package):
    return {"logits": torch.randn(3, 256), "bias": torch.randn(256)}


def sparse_names(generate_package):
    batch = {"lengths": int32(70, 3), "page_table": int32(0, 1, 2, 3).view(2, 2)}
    return prepare_call(2, heads=32) | batch | {"heads": 32, "max_length": 128}


def readme_names(generate_package):
    return {"generated": generate_package(*blocks(PAGES[0], "toml"))}


# What each page's examples take for granted.
NAMES = {
    "README": readme_names,
    "gemm": gemm_names,
    "layer": layer_names,
    "mla": mla_names,
    "model": mla_names,
    "moe": moe_names,
    "quant": quant_names,
    "routing": routing_names,
    "simulator": mla_names,
    "sparse": sparse_names,
}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.stem not in QUOTING_TESTS],
    ids=lambda page: page.stem,
)
def test_python_examples_run(page, generate_package, monkeypatch, tmp_path):
    names = {"generated": generated} | NAMES.get(page.stem, lambda _: {})(generate_package)
    monkeypatch.setitem(sys.modules, "generated", names["generated"])
    monkeypatch.chdir(tmp_path)
    Path("saxpy.co").write_bytes(compile_kernel(ROOT / "tests/simulator/kernels/saxpy.hip").image)
    with simulate(names["generated"]):
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), names)
    assert "out" not in names or names["out"].isfinite().all()


def test_whole_specs_load(tmp_path):
    specs = [block for page in PAGES for block in blocks(page, "toml") if "family =" in block]
    for number, spec in enumerate(specs):
        (tmp_path / f"{number}.toml").write_text(spec)
    assert len(load_specs(tmp_path).kernels) >= len(specs) >= 3


def test_the_readmes_diff_is_what_its_spec_generates(tmp_path):
    (tmp_path / "mine.toml").write_text(*blocks(PAGES[0], "toml"))
    lines = {line for text in render(load_specs(tmp_path)).values() for line in text.splitlines()}
    (diff,) = blocks(PAGES[0], "diff")
    assert {line[1:] for line in diff.splitlines()} <= lines


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{target}#{anchor}"
