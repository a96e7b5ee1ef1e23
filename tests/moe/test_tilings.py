"""Each form of the gfx950 projections, on runs of every number of row tiles."""

import math
from pathlib import Path

import pytest
import torch

from codegen.families.moe.inputs import route
from codegen.families.moe.plan import plan
from codegen.families.moe.spec import MoeHints
from codegen.harness.accuracy import relative_l2
from codegen.simulator import compile_kernel, simulate
from codegen.targets import GFX950
from tests.moe.support import assert_accurate, name, routed, run, spec_text, variant, with_ids

FEW = variant(experts=12, top_k=3, hidden=576, intermediate=512)
DEEP = variant(experts=13, top_k=3, hidden=256, intermediate=1024)
MANY = variant(experts=70, top_k=3, hidden=512, intermediate=256)
WIDENED = variant(experts=12, top_k=3, hidden=320, intermediate=576, a_dtype="bf16", bias=True)
WIDE = variant(experts=128, top_k=3, hidden=128, intermediate=768)
CASES = [
    (FEW, 31, "sorting"),
    (FEW, 128, "sorting"),
    (FEW, 300, "staged"),
    (FEW, 520, "staged"),
    (DEEP, 500, "staged"),
    (MANY, 100, "direct"),
    (MANY, 300, "direct"),
    (WIDENED, 31, "sorting"),
    (WIDENED, 200, "staged"),
    (WIDE, 500, "sorting"),
]


def awkward_ids(spec, tokens):
    """Runs grow by a tile from one row, one has every token, and some ids repeat or stray."""
    runs = torch.arange(spec.experts - 2).repeat_interleave(1 + 16 * torch.arange(spec.experts - 2))
    ids = torch.full((3 * tokens,), -1)
    ids[:tokens] = spec.experts - 1
    ids[tokens : 3 * tokens - 4] = runs.repeat(2)[: 2 * tokens - 4]
    ids[-3:] = torch.tensor([spec.experts - 1, spec.experts, 0])
    return ids.view(3, tokens).T[torch.randperm(tokens, generator=torch.Generator().manual_seed(0))]


def form(tiling):
    return "sorting" if tiling.sorted_tokens else "staged" if tiling.producers else "direct"


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "tokens", "expected"), CASES, ids=name)
def test_every_form(generate_package, spec, tokens, expected):
    tier = [t for t in plan(spec, MoeHints(), GFX950).tiers if t.least_tokens <= tokens][-1]
    assert form(tier.gate_up) == expected
    package = generate_package(spec_text(spec))
    _, launches = assert_accurate(package, with_ids(spec, awkward_ids(spec, tokens).contiguous()))
    # An array that clang cannot keep in registers does not count as a spill.
    assert not any(launch.kernel.spills or launch.kernel.scratch_bytes for launch in launches)
    planned = [tiling.footprint.lds_bytes for tiling in (tier.gate_up, tier.down)]
    assert [launch.kernel.descriptor.lds_bytes for launch in launches[-2:]] == planned


@pytest.mark.parametrize(
    ("spec", "tokens", "splits"),
    [(MANY, 3, 4), (MANY, 301, 2), (FEW, 520, 3), (WIDENED, 31, 2), (DEEP, 1030, 2)],
    ids=name,
)
def test_splits_of_the_down_projection(generate_package, monkeypatch, spec, tokens, splits):
    """Whichever split finishes last, the bits are the same. Some splits have no M tile."""
    package = generate_package(spec_text(spec))
    monkeypatch.setattr(package.moe.down_grid, "splits_of", lambda *_: splits)
    inputs = routed(spec, tokens, seed=1)
    if tokens < splits:
        inputs["topk_ids"][1:] = -1
    out, launches = assert_accurate(package, inputs)
    assert launches[-1].grid[1] == splits * math.ceil(spec.hidden / 32 / GFX950.xcds)
    assert torch.equal(run(package, inputs, order=1)[0], out)


@pytest.mark.parametrize(("tokens", "window_tokens"), [(1035, 1024), (1036, 518)])
def test_a_few_tokens_past_a_window_have_one_of_their_own(generate_package, tokens, window_tokens):
    ids = torch.full((tokens, MANY.top_k), -1)
    ids[1000:] = route(MANY, tokens - 1000)[0]
    package, inputs = generate_package(spec_text(MANY)), with_ids(MANY, ids)
    assert_accurate(package, inputs)
    with simulate(package) as session:
        session.run = (launches := []).append
        package.mxfp4_moe(**inputs)
    assert (launches[-1].args.windows, launches[-1].args.window_tokens) == (2, window_tokens)


def test_a_band_of_windows_that_is_not_full(generate_package):
    ids = torch.full((4200, MANY.top_k), -1)
    ids[::42] = route(MANY, 100)[0]
    _, launches = assert_accurate(generate_package(spec_text(MANY)), with_ids(MANY, ids))
    assert launches[-1].grid[::2] == (3 * GFX950.xcds, 2)  # For five windows.


def test_the_quick_sort_and_the_general_one_agree(generate_package):
    """One more token, which chooses nothing, takes the batch past the quick sort's limit."""
    package = generate_package(spec_text(FEW))
    ids = route(FEW, 513)[0]
    ids[-1] = -1
    inputs = with_ids(FEW, ids)
    fewer = inputs | {key: inputs[key][:-1] for key in ("x", "topk_ids", "topk_weights")}
    (general, (first, *_)), (quick, (other, *_)) = run(package, inputs), run(package, fewer)
    assert first.symbol.endswith("prepare") and other.symbol.endswith("prepare_few")
    assert relative_l2(quick, general[:-1]) <= 1e-3


def closest_rounds(kernel):
    """The fewest wait states from an MFMA to one whose C might overlap its result.

    A result's registers are free once an MFMA has accumulated onto it. From then on clang may
    give half of them to another result, which a further MFMA then reads as C.
    """
    clock, latest_freed, results, closest = 0, -math.inf, {}, math.inf
    for instruction in kernel.instructions:
        operands = instruction.text.partition(" ")[2].split(", ")
        if instruction.mnemonic.startswith("v_mfma"):
            if earlier := results.pop(operands[3].split()[0], None):
                written, freed_by_then = earlier
                closest = min(closest, clock - freed_by_then)
                latest_freed = max(latest_freed, written)
            results[operands[0]] = (clock + 1, latest_freed)
        clock += int(operands[0]) + 1 if instruction.mnemonic == "s_nop" else 1
    return closest


@pytest.mark.parametrize("spec", [FEW, WIDENED], ids=name)
def test_no_choice_of_registers_could_leave_an_mfma_short_of_wait_states(generate_package, spec):
    folder = Path(generate_package(spec_text(spec)).__path__[0])
    code = compile_kernel(folder / "moe" / "gfx950" / f"{spec.name}.hip")
    for symbol in filter(lambda symbol: "gate_up" in symbol or "down" in symbol, code.symbols):
        assert 6 <= closest_rounds(code.kernel(symbol)) < math.inf, symbol


def test_accumulators_that_clang_moves_between_mfmas(generate_package):
    """This tiling is so short of registers that clang 22 shifts accumulators by two."""
    spec = variant(experts=7, top_k=1, hidden=64, intermediate=64, a_dtype="bf16")
    package = generate_package(spec_text(spec, medium_down_rows=112))
    assert_accurate(package, with_ids(spec, torch.arange(128)[:, None] % 5))
