"""The command line's options, their help and their defaults."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import HOME, INSTALLED
from ..schema import Dtype, Invalid
from ..targets import DEFAULT_TARGET, TARGETS

PROGRAM = "wavesmith" if INSTALLED else "python generate.py"

_EXAMPLES = {
    "": {
        "": "render specs/ into generated/",
        "--check": "fail, with a diff, if generated/ is out of date",
        "--specs mine --out kernels": "render your own specs",
        "--templates mine": "add the kernel families in mine/",
        "verify --help": "each command has examples of its own",
    },
    "specs": {
        "DeepSeek-R1-MXFP4 --engine vllm --tp 8 --specs mine": "from a checkpoint's folder",
        "config.json --engine sglang --tp 8 --ep --specs mine": "with expert parallelism",
    },
    "build": {
        "": "every kernel, into $WAVESMITH_CACHE or ~/.cache/wavesmith",
        "deepseek_r1": "only what one model's specs ask for",
        "--target sm_90": "for an H100, with nvcc",
    },
    "verify": {
        "": "every entry point of every kernel, at small sizes",
        "mla": "only the MLA kernels",
        "leaderboard --full": "also the specs' workloads, at their real sizes",
    },
    "report": {
        "mla/leaderboard": "a row for each workload of one spec file",
        "mla --json": "every figure, for a script",
        "n2880_k512 --profile": "where one kernel spends its time",
    },
    "show": {
        "mla_h16_q1_bf16_fp8_d512r64_p1": "the kernel and all that it includes",
        "n2880_k512 --asm": "its machine code, with each instruction's line",
    },
    "compare": {
        "HEAD": "what your uncommitted edits do, as a table for a review",
        "main gemm --json": "only the GEMM kernels, for a script",
        "main --target gfx950 --no-model": "the quickest check that nothing changed",
    },
    "bench": {"": "every workload", "gemm/leaderboard": "those of one spec file"},
    "tune": {"mla/deepseek_r1": "write specs/mla/deepseek_r1.tuned.json, and regenerate"},
    "export": {"amd-mixed-mla": "write submission.py", "amd-mxfp4-mm -o mm.py": "write mm.py"},
}
_EXIT_CODES = "\n\nexit codes: 0 success, 1 a failed check, 2 bad input or a missing tool"


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_args(argv, argparse.Namespace(specs=None, out=None, templates=None))
    if arguments.check and arguments.command:
        parser.error("--check takes no command")
    if arguments.command == "specs" and not arguments.specs:
        parser.error("specs needs --specs DIR, the folder to write into")
    specs, out = _default_folders(arguments)
    arguments.specs, arguments.out = arguments.specs or specs, arguments.out or out
    if INSTALLED and arguments.command == "tune" and arguments.specs == HOME / "specs":
        parser.error(f"tune writes beside the specs, so first copy {HOME / 'specs'} to ./specs")
    return arguments


def _default_folders(arguments: argparse.Namespace) -> tuple[Path, Path]:
    """Installed, they are in the working directory; the shipped ones are only ever read."""
    specs, out = Path("specs"), Path("generated")
    if not INSTALLED:
        home = HOME.relative_to(Path.cwd()) if HOME.is_relative_to(Path.cwd()) else HOME
        return home / specs, home / out
    if arguments.specs or specs.is_dir():
        return specs, out
    only_reads = arguments.command and not arguments.templates and not out.exists()
    return HOME / specs, HOME / out if only_reads else out


def _parser() -> argparse.ArgumentParser:
    folders = _folder_options()
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description="Render TOML specs into HIP kernels and Python dispatchers.",
        epilog=_examples("") + _EXIT_CODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        parents=[folders],
    )
    parser.add_argument(
        "--check", action="store_true", help="write nothing; print the diff and exit 1 if stale"
    )
    commands = parser.add_subparsers(title="commands", dest="command", metavar="[COMMAND]")

    def add_command(name: str, summary: str, filtered: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_examples(name),
            formatter_class=parser.formatter_class,
            parents=[folders],
        )
        if filtered:
            _add_filter(command)
        return command

    _add_specs_command(add_command)
    _add_commands(add_command)
    _add_review_commands(add_command)
    return parser


def _add_filter(command: argparse.ArgumentParser) -> None:
    meaning = "part of the name of a spec file or a kernel"
    command.add_argument("name_filter", metavar="FILTER", nargs="?", default="", help=meaning)


def _add_specs_command(add: Callable[..., argparse.ArgumentParser]) -> None:
    specs = add("specs", "write the specs that vLLM or SGLang needs for a model", False)
    option = specs.add_argument
    option("config", type=Path, metavar="CONFIG", help="a Hugging Face config.json, or its folder")
    option("--engine", type=str.lower, choices=("vllm", "sglang"), required=True)
    option("--tp", type=_at_least(1), required=True, metavar="N", help="tensor-parallel ranks")
    option("--ep", action="store_true", help="divide the experts among those ranks")
    meaning = "of the cache: bf16, fp16, fp8, or auto for the model's (default)"
    option("--kv-dtype", type=_kv_dtype, default="auto", metavar="D", help=meaning)
    meaning = "speculative tokens verified in a step, beside the request's own"
    option("--draft-tokens", type=_at_least(0), default=0, metavar="N", help=meaning)
    meaning = "whether they join the routed experts (default: as the engine does unasked)"
    option("--shared-experts", choices=("auto", "fused", "separate"), default="auto", help=meaning)
    meaning = "leave out the linear layers that are not quantised"
    option("--quantized-only", action="store_true", help=meaning)


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r}: use a whole number, {least} or more")
        return int(text)

    return parse


def _kv_dtype(text: str) -> str:
    try:
        return str(Dtype("auto", "bf16", "fp16", "fp8_e4m3").parse(text))
    except Invalid as invalid:
        raise argparse.ArgumentTypeError(f"{text!r}: {invalid}") from None


def _add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    build = add("build", "compile ahead of time into the cache; needs no GPU")
    build.add_argument(
        "--target", choices=TARGETS, default=DEFAULT_TARGET.name, help="default: %(default)s"
    )
    verify = add("verify", "run against float64, on the GPU if there is one, else simulated")
    verify.add_argument("--full", action="store_true", help="also run the specs' workloads")
    report = add("report", "registers, LDS, occupancy, counted traffic and modelled time")
    style = report.add_mutually_exclusive_group()
    style.add_argument("--json", action="store_true", dest="as_json", help="print rows as JSON")
    style.add_argument(
        "--profile", action="store_true", help="show where each launch's critical wave spends time"
    )
    bench = add("bench", "time on a GPU, beside a pure read and beside aiter")
    tune = add("tune", "search plans, by GPU time or else by the model, and record the winners")
    for command in (bench, tune):
        command.add_argument(
            "--events", action="store_true", help="time eager calls between events, with no graph"
        )
    export = add("export", "write one self-contained file for a GPU MODE leaderboard", False)
    export.add_argument(
        "leaderboard", metavar="LEADERBOARD", help="amd-mixed-mla, amd-mxfp4-mm or amd-moe-mxfp4"
    )
    export.add_argument(
        *("-o", "--output"),
        type=Path,
        default=Path("submission.py"),
        metavar="FILE",
        help="the file to write (default: %(default)s)",
    )
    export.add_argument(
        "--check",
        action="store_true",
        dest="run",
        help="first run its smallest shape against float64",
    )


def _add_review_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    show = add("show", "print one kernel in reading order, or its machine code", False)
    show.add_argument("kernel", metavar="KERNEL", help="its name, or a part that only it has")
    show.add_argument(
        "--target", choices=TARGETS, default=DEFAULT_TARGET.name, help="default: %(default)s"
    )
    show.add_argument("--asm", action="store_true", help="disassemble, naming each source line")
    compare = add("compare", "say what the working tree does to a revision's machine code", False)
    compare.add_argument("revision", metavar="REV", help="a git commit, branch or tag")
    _add_filter(compare)
    compare.add_argument("--target", choices=TARGETS, help="default: each that has a compiler")
    compare.add_argument("--json", action="store_true", dest="as_json", help="print rows as JSON")
    compare.add_argument(
        "--no-model", action="store_false", dest="modelled", help="leave out the modelled times"
    )


def _folder_options() -> argparse.ArgumentParser:
    # Suppressed defaults let these options stand before or after a command.
    folders = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    for option, meaning in {
        "--specs": f"the specs (default: specs/{', or else the shipped ones' * INSTALLED})",
        "--out": "the generated package (default: generated/)",
        "--templates": "your own kernel families, one folder each",
    }.items():
        folders.add_argument(option, type=Path, metavar="DIR", help=meaning)
    return folders


def _examples(command: str) -> str:
    rows = {" ".join(f"{PROGRAM} {command} {k}".split()): v for k, v in _EXAMPLES[command].items()}
    width = max(map(len, rows))
    return "\n".join(["examples:", *(f"  {call:{width}}  {job}" for call, job in rows.items())])
