"""Users' own families, through the worked example."""

import codecs
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from codegen.custom.formula import FormulaKind
from codegen.families.quant.reference import mxfp4_quantize_reference
from codegen.harness.package import import_package
from codegen.schema import Invalid
from codegen.simulator import simulate

EXAMPLES = Path(__file__).parents[2] / "examples"
NAME = "rmsnorm_mxfp4"
SPEC = f'family = "{NAME}"\n[[kernel]]\nhidden = 4128\nworkloads = [{{ rows = 3 }}]\n'


@pytest.fixture
def folder(project):
    """A copy of the example, which `project` then uses."""
    templates = project.root / "templates"
    shutil.copytree(EXAMPLES / "templates" / NAME, templates / NAME)
    project.options += ["--templates", str(templates)]
    project.write(SPEC)
    return templates / NAME


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_the_example_is_short_verifies_and_is_reported(project, folder):
    files = [*folder.glob("*.*"), spec := EXAMPLES / f"specs/{NAME}.toml"]
    assert sum(len(path.read_text().splitlines()) for path in files) < 150
    project.write(spec.read_text())
    project.generate()
    assert "All 2 runs are within limits" in project.run("verify").out
    few, many = json.loads(project.run("report", "1536", "--json").out)
    assert many["compulsory_bytes"] == 256 * (2 * 1536 + 768 + 48) + 2 * 1536
    assert few["spills"] == 0 and 0 < few["modelled_us"] < many["modelled_us"]


@pytest.mark.parametrize("hidden, waves, rule", [(32, 16, "floor"), (4128, 1, "even")])
def test_the_example_agrees_with_the_built_in_reference(project, folder, hidden, waves, rule):
    keys = f'{hidden}\nscale_rule = "{rule}"\ntuning.gfx950.waves = {waves}'
    project.write(SPEC.replace("4128", keys))
    project.generate()
    package, random = import_package(project.out), torch.Generator().manual_seed(1)
    x = (torch.randn(4, hidden, generator=random) ** 3).bfloat16() * torch.arange(4)[:, None]
    weight = torch.rand(hidden, generator=random).bfloat16()
    normed = torch.nn.functional.rms_norm(x.double(), [hidden], weight.double(), eps=2)
    with simulate(package) as session:
        actual = package.rmsnorm_mxfp4(x, weight, eps=2, scale_rule=rule)
        assert package.rmsnorm_mxfp4(x[:0], weight, scale_rule=rule)[1].shape == (0, hidden // 32)
    assert [launch.block for launch in session.launches] == [64 * waves]
    assert all(map(torch.equal, actual, mxfp4_quantize_reference(normed.bfloat16(), rule)))


def test_the_function_is_traced_as_one_op(project, folder):
    project.generate()
    package, x = import_package(project.out), torch.randn(3, 4128).bfloat16()
    with simulate(package):
        expected = package.rmsnorm_mxfp4(x, x[0])
        graph = make_fx(lambda a, b: package.rmsnorm_mxfp4(a, b), tracing_mode="fake")(x, x[0])
        assert all(map(torch.equal, graph(x, x[0]), expected))
    (op,) = (node for node in graph.graph.nodes if NAME in str(node.target))
    assert [each.shape for each in op.meta["val"]] == [each.shape for each in expected]


def test_the_dispatcher_names_what_is_wrong_with_a_call(project, folder):
    project.generate()
    package, x = import_package(project.out), torch.ones(2, 8256, dtype=torch.bfloat16)
    good, weight = x[:, :4128].contiguous(), x[0, :4128]
    for arguments, options, message in [
        ((good.float(), weight), {}, "x has dtype torch.float32"),
        ((good[0], weight), {}, r"expected \[rows, hidden\]"),
        ((good, x[0]), {}, r"weight has shape \[8256\]; expected \[4128\]"),
        ((x[:, :4128], weight), {}, "x has strides"),
        ((good, x[0, 1:4129]), {}, "weight is misaligned"),
        ((x[:1, :40], x[0, :40]), {}, "hidden is 40; expected a multiple of 32"),
        ((good, weight), {"scale_rule": "odd"}, "scale_rule is 'odd'"),
        ((x, x[0]), {}, rf'(?s)family = "{NAME}".*hidden = 8256\nscale_rule = "even"'),
    ]:
        with simulate(package), pytest.raises((TypeError, ValueError), match=message):
            package.rmsnorm_mxfp4(*arguments, **options)


def test_a_family_with_keywords_headers_and_one_float_output(project):
    project.options += ["--templates", str(Path(__file__).parent / "templates" / "gather")]
    project.write('family = "gather"\n[[kernel]]\nnegate = [false, true]\n')
    project.generate()
    result = project.run("verify")
    assert result.status == 0 and result.out.count("out, relative L2") == 2, result.out + result.err
    project.write('family = "gather"\n[[kernel]]\ntuning.gfx950.waves = 17\n')
    assert re.search(r"waves = 17: .* launch.threads .* is 1088, .* up to 1024", project.run().err)
    project.write('family = "gather"\n[[kernel]]\ntuning.gfx950.waves = 16\n')
    assert re.search(r"waves = 16: .* launch.lds_bytes .* at most 163840", project.run().err)


def test_a_wrong_kernel_fails_verification(project, folder):
    edit(folder / "kernel.hip.j2", " + eps", "")
    project.generate()
    result = project.run("verify")
    assert result.status == 1 and "FAILED" in result.out


def test_tune_records_a_hint_and_forgets_its_verdicts_when_the_kernel_changes(project, folder):
    edit(folder / "family.toml", "[1, 2, 4, 8, 16], default = 8", "[1, 8], default = 1")
    project.generate()
    assert project.run("tune").status == 0 and project.run("--check").status == 0
    assert '"waves": 8' in (project.specs / "a.tuned.json").read_text()
    edit(folder / "kernel.hip.j2", " + eps", "")
    project.generate()
    assert "no candidate is correct" in project.run("tune").out


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("version = 1", "version = 2", "version = 2: .*upgrade"),
        ("version = 1", "", "version: missing"),
        ("[sizes]", "[size]", 'size = .*did you mean "sizes"'),
        ("[sizes]", "[sizes", r"not valid TOML: .*line \d"),
        ('summary = "', 'summary = "\\"', "summary = .*without double quotes"),
        ("max = 16384", "max = 8", "parameters.hidden: no number fits"),
        ('default = "even"', 'default = "odd"', 'scale_rule.default = "odd": use one of'),
        ('"floor"]', '"a-b"]', "scale_rule.choices = "),
        ("rows = { default = 37 }", "rows = 37", "sizes.rows = 37: use a table"),
        ("rows = { default = 37 }", "rows = {}", "sizes.rows.default: missing"),
        ("eps = ", "x = ", r"scalars.x: \[inputs\] has this name too"),
        ("eps = ", "out = ", "scalars.out: only an output"),
        ("eps = ", "lambda = ", "scalars.lambda: this name is reserved"),
        ("eps = ", '"e ps" = ', "scalars.e ps: use a name of letters"),
        ('"bf16"', '"bf17"', 'inputs.x.dtype = "bf17"'),
        ("hidden // 2", "hidden / 2", "codes.shape = .* // "),
        ("hidden // 2", "hiden // 2", "hiden is not a number known here; use hidden, rows"),
        ("waves * wave_lanes", "rows", 'launch.threads = "rows": rows is not a number known'),
        ("waves * wave_lanes", "waves // 0", "divides by zero"),
        ("hidden // 2", "2 - hidden", "hidden = 4128: .* codes.shape .* is -4126"),
        ('grid = ["rows"]', "", "launch.grid: missing"),
    ],
)
def test_a_mistake_in_the_manifest_is_named(project, folder, old, new, message):
    edit(folder / "family.toml", old, new)
    result = project.run()
    assert result.status == 2 and str(folder / "family.toml") in result.err
    assert re.search(message, result.err), result.err
    assert not project.out.exists()


@pytest.mark.parametrize(
    "line, message",
    [
        ("{{ spec.hiden }}", "hiden"),
        ("{% fi %}", "unknown tag 'fi'"),
        ("{{ threads // 0 }}", "ZeroDivisionError"),
        ('{% include "absent.j2" %}', "absent.j2"),
    ],
)
def test_a_template_error_names_its_file_and_line(project, folder, line, message):
    edit(folder / "kernel.hip.j2", "\n", f"\n{line}\n")
    assert re.search(rf"{folder}/kernel\.hip\.j2:2: .*{message}", project.run().err)


@pytest.mark.parametrize(
    "file, old, new, message",
    [
        ("reference.py", "import torch", "import torch)", r"reference.py:3: SyntaxError"),
        ("reference.py", ".rsqrt()", ".rsqt()", r"reference.py:18: AttributeError"),
        ("reference.py", "def reference", "def expected", "must define the function `reference`"),
        ("reference.py", "eps: float, ", "", "reference.py: TypeError: .*'eps'"),
        ("reference.py", ", power[..., 0] + 127", "", "gave 1 results; return codes, scales"),
        ("reference.py", "power[..., 0]", "power", r"scales is \[37, 129, 1\], but"),
        ("reference.py", '{"x"', '{"y"', "make_inputs gave y"),
        ("kernel.hip.j2", "+ eps", "+ epsilon", r"kernel\.hip\.j2:\d+:\d+: error: .*'epsilon'"),
        ("kernel.hip.j2", "block.hpp", "blocks.hpp", "blocks.hpp"),
        ("kernel.hip.j2", "{{ signature }}", "void mine()", r"kernel.hip.j2: .*{{ signature }}"),
    ],
)
def test_a_mistake_that_shows_only_when_run_is_named(project, folder, file, old, new, message):
    edit(folder / file, old, new)
    generated, verified = project.run(), project.run("verify")
    assert verified.status == 2 and re.search(message, generated.err + verified.err), verified.err


@pytest.mark.parametrize("name", ["mla", "mla_decode", "targets", "my-norm", "Norm", "import"])
def test_a_family_cannot_take_a_name_that_is_used_or_unusable(project, folder, name):
    folder.rename(folder.with_name(name))
    assert f"{folder.with_name(name)}: a family is named after its folder" in project.run().err


def test_mistakes_in_the_folder_and_in_specs_are_named(project, folder):
    project.write(project.SPEC)
    assert f'has family = "{NAME}"' in project.run().err
    project.write(SPEC.replace("4128", "100"))
    assert "a.toml: kernel[0].hidden = 100: use a multiple of 32" in project.run().err
    (folder / "reference.py").unlink()
    (folder / "kernel.hip.j2").write_bytes(b"\n\xe9")
    errors = project.run().err
    assert "reference.py: missing" in errors and "kernel.hip.j2: line 2 is not UTF-8" in errors
    shutil.rmtree(folder)
    assert "holds no family" in project.run().err
    project.options.clear()
    assert "--templates" in project.run().err


def test_specs_may_lie_beside_their_family(project, folder):
    expected = project.generate()
    shutil.copy(project.specs / "a.toml", folder)
    project.options += ["--specs", str(folder)]
    assert project.generate() == expected


def test_a_bom_and_crlf_change_nothing(project, folder):
    clean = project.generate()
    for path in folder.glob("*.*"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert project.generate() == clean


@given(st.lists(st.sampled_from([*"a2+-*%()., '[]", "//", "**", "min(", "abs(", "if"]), max_size=7))
def test_a_formula_is_arithmetic_or_is_refused(words):
    try:
        formula = FormulaKind().parse("".join(words))
    except Invalid:
        return
    assert re.fullmatch(r"(\w+|min\(|[ ,()]| [-+*%] | // )+", formula.text)
    assert "abs(" not in formula.text


@pytest.mark.parametrize(
    "before, body, takes",
    [
        ("", "", False),
        ("", "// rows", False),
        ("", "struct { int n; } s{.rows = 1};", False),
        ("", 'asm("// %0" :: "s"(rows));', True),
        ("#define LAST (rows - 1)\n", "", True),
        ("", '#include "more.hpp"', True),
        ('#include "../../other/gfx950/macros.hpp"\n', "", True),
    ],
)
def test_a_kernel_takes_only_the_arguments_that_it_can_name(project, folder, before, body, takes):
    edit(folder / "kernel.hip.j2", "{{ signature }} {", f"{before}{{{{ signature }}}} {{\n{body}")
    files = project.generate()
    source = files[f"{NAME}/gfx950/{NAME}_hidden4128_scale_rule_even.hip"].decode()
    assert ("int rows" in source, "float eps" in source) == (takes, True)
    assert (b'omits=("rows",)' not in files[f"{NAME}/kernels.py"]) == takes
