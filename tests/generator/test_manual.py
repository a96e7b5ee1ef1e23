"""The help and the manual's pages on specs and templates say what the code does."""

import itertools
import re
import shlex
from pathlib import Path

import pytest

from codegen.commands.arguments import PROGRAM, parse_arguments
from codegen.families.gemm.spec import TilingHints
from codegen.family import discover_families
from codegen.schema import Choice, Integer, keys_of
from codegen.specs import files, loader, parser, records

ROOT = Path(__file__).parents[2]
SPECS = (ROOT / "docs" / "specs.md").read_text()
MODULES = sorted((ROOT / "codegen" / "commands").glob("*.py"))
DECLARED = sorted(path.parent.name for path in ROOT.glob("templates/*/family.toml"))
COMMANDS = [path.stem for path in MODULES if f"\ndef {path.stem}(" in path.read_text()]


@pytest.mark.parametrize("name", DECLARED)
def test_a_page_links_to_each_manifest(name):
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert f"(../templates/{name}/family.toml)" in pages


@pytest.mark.parametrize(
    "family",
    [family for name, family in discover_families().items() if name not in DECLARED],
    ids=lambda family: family.name,
)
def test_every_key_is_listed_with_its_values_and_default(family):
    section = SPECS.split(f"### `{family.name}`")[1].split("\n#")[0]
    for name, key in keys_of(family.spec).items():
        (row,) = re.findall(rf"^\| `{name}` \|(.*?)\|(.*?)\|", section, flags=re.MULTILINE)
        if isinstance(key.kind, Choice):
            assert row[0].strip() == ", ".join(f"`{option}`" for option in key.kind.options)
        elif isinstance(key.kind, Integer):
            assert f"{key.kind.minimum} to {key.kind.maximum}" in row[0]
        default = "required" if key.required else str(getattr(family.spec, name)).lower()
        assert row[1].strip(" `") == default
    listed = set(re.findall(r"`(\w+)`", section)) | {"benchmark"}
    if family.name == "moe":
        lists = re.search(r"a\s+tier(.*?)a\s+projection(.*?)a\s+field(.*?)\)", section, re.DOTALL)
        words = (re.findall(r"`(\w+)`", each) for each in lists.groups())
        hints = set(map("_".join, itertools.product(*words)))
        assert hints == set(keys_of(family.hints))
        listed |= hints
    nested = keys_of(TilingHints) if family.name == "gemm" else {}
    assert {*keys_of(family.workload), *keys_of(family.hints), *nested} <= listed


def test_the_limits_and_commands_are_listed():
    assert f"{parser.MAX_KERNELS_PER_TABLE} kernels" in SPECS
    assert f"{loader.MAX_KERNELS} kernels" in SPECS
    assert f"{files.MAX_FILE_BYTES >> 20} MiB" in SPECS
    assert f'"version": {records.VERSION}' in SPECS
    assert all(f"| `{command} " in SPECS for command in COMMANDS)


def test_the_example_spec_and_tuning_record_load(project):
    for language, name in [("toml", "a.toml"), ("json", "a.tuned.json")]:
        project.write(re.search(rf"```{language}\n(.*?)```", SPECS, flags=re.DOTALL)[1], name)
    catalog = loader.load_specs(project.specs)
    assert [kernel.plan.workgroups for kernel in catalog.kernels] == [192, 256]
    assert not catalog.warnings


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_help_has_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([*command.split(), "--help"])
    examples = capsys.readouterr().out.partition("examples:")[2]
    calls = re.findall(rf"^  {PROGRAM}(.*?)  ", examples, flags=re.MULTILINE)
    assert calls
    for call in (call for call in calls if "--help" not in call):
        assert parse_arguments(shlex.split(call)).command == (command or None)
