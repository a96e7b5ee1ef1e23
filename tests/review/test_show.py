import re
import subprocess
from pathlib import Path

import pytest

from codegen.output.amalgamation import HEADING, amalgamate
from codegen.simulator.compiler import compile_text


def test_a_kernel_is_one_text_that_compiles_and_needs_no_generating(repository):
    text = repository.run("show", "scale_terms2").out
    assert compile_text(text).symbols == ["scale_terms2"]
    headings = [line.removeprefix(HEADING) for line in text.splitlines() if HEADING in line]
    assert headings[0].startswith("templates/targets/")
    assert headings[-2:] == [str(repository.family / n) for n in ("term.hpp", "kernel.hip.j2")]
    assert not (repository.root / "kernels").exists()
    assert "targets/sm_90" in repository.run("show", "scale", "--target", "sm_90").out


def test_it_survives_a_reader_that_leaves(repository):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(repository.command("show", "scale"), **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_bad_name_gets_the_nearest(repository):
    (repository.root / "specs/more.toml").write_text('family = "scale"\n[[kernel]]\nterms = 3\n')
    repository.run()
    for arguments, message in {
        ("show", "scale_trems3"): "the nearest are scale_terms3",
        ("show", "scale"): "2 kernels match 'scale'; name one of them:\n  scale_terms2\n",
        ("show", "scale_terms3", "--target=sm_90"): "use --target gfx950",
        ("build", "scale_terms3", "--target=sm_90"): "scale_terms3 is not generated for sm_90",
        ("verify", "mroe"): "try more.toml",
    }.items():
        result = repository.run(*arguments)
        assert result.status == 2 and message in result.err


@pytest.mark.parametrize("family", ["gemm", "moe"])
def test_shared_entry_points_read_as_if_they_stood_in_the_kernels_file(family):
    source = min(Path(__file__).parents[2].glob(f"generated/{family}/gfx950/{family}_*.hip"))
    text = amalgamate([source])
    own = text[text.index(f"{HEADING}templates/{family}/kernel.hip.j2") :]
    templates = {line.rpartition("/")[2] for line in own.splitlines() if HEADING in line}
    assert templates == {"kernel.hip.j2", "entries.hpp.j2"}
    assert own.count("\nnamespace ") == 1 and own.count(f"\n{source.stem}_") >= 7
    assert not re.search("WS_NAME|WS_ENTRY|#if", own)
