"""Models MLA with 32 to 256 rows beside aiter's assembly, on an FP8 cache with scattered slots.

    python -m benchmarks.wide_mla [--rows N]... [--q-dtype bf16]

Ours has its default plan. aiter's persistent kernel runs as its scheduler splits the batch, with
our imitation of its reduce kernel. Equal lengths also try even splits with the quicker merge.hip,
and the best counts. Its queries are always FP8, and its metadata is free.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from codegen.families.mla.inputs import make_inputs
from codegen.families.mla.spec import MlaSpec
from codegen.harness.package import import_package
from codegen.model import Recording, estimate
from codegen.output.render import render
from codegen.output.writer import apply_changes, pending_changes
from codegen.specs.loader import load_specs
from codegen.targets import GFX950
from tests.conformance.aiter_mla import TOKENS_PER_TILE, WIDTH
from tests.conformance.data import FP8, randn

from .aiter_mlas import run_mla, run_persistent_mla

# By rows: heads, queries, and aiter's kernel.
KERNELS = {
    32: (16, 2, "mla_a8w8_qh16_qseqlen2_gqaratio16_ps"),
    64: (16, 4, "mla_a8w8_qh16_qseqlen4_gqaratio16_ps"),
    128: (128, 1, "mla_a8w8_qh128_m32x4_n16x2_msk0_ps"),
    256: (128, 2, "mla_a8w8_qh128_m32x4_n16x2_msk0_ps"),
}
BATCHES = [(4, 4096), (32, 4096), (128, 2048)]  # Requests, and their mean length.


def lengths_of(batch: int, kv_len: int, ragged: bool) -> list[int]:
    """Ragged ones are log-normal, as those of the serving grid's --skewed."""
    shares = (
        (torch.randn(batch, generator=torch.Generator().manual_seed(0)) * ragged).double().exp()
    )
    ends = (shares.cumsum(0) / shares.sum() * batch * kv_len).round().int()
    return ends.diff(prepend=ends.new_zeros(1)).tolist()


def aiter_times(rows: int, lengths: list[int]) -> Iterator[float]:
    heads, queries, name = KERNELS[rows]
    q = torch.empty(len(lengths) * queries, heads, WIDTH, dtype=FP8)
    kv = torch.empty(sum(lengths), 1, WIDTH, dtype=FP8)
    # Its kernels take up to 128 rows, so its scheduler lists a request again for each 128 more.
    sweeps = max(rows // 128, 1)
    lists = [own for own in randn(len(kv)).argsort().split(lengths) for _ in range(sweeps)]
    lengths, indices, batch = list(map(len, lists)), torch.cat(lists), len(lists)
    recording = Recording()
    run_persistent_mla(recording, name, q, kv, lengths=lengths, indices=indices)
    yield recording.estimate().microseconds
    if len(set(lengths)) == 1:
        most = min(GFX950.compute_units // batch, lengths[0] // TOKENS_PER_TILE)
        for splits in {max(most // fewer, 1) for fewer in ((1, 2, 4) if batch < 16 else (1, 2))}:
            recording = Recording()
            run_mla(recording, q, kv, splits, batch=batch, indices=indices, name=name)
            yield recording.estimate().microseconds


def our_time(package: ModuleType, spec: MlaSpec, lengths: list[int], queries: int) -> float:
    inputs, slots = make_inputs(spec, [1] * len(lengths), [queries] * len(lengths)), sum(lengths)
    for name in ("kv", "kv_scale") if spec.kv_dtype == "mxfp4" else ("kv",):
        inputs[name] = inputs[name].new_empty(slots, *inputs[name].shape[1:])
    inputs |= {
        "kv_indptr": torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
        "kv_indices": randn(slots).argsort().int(),
        "max_q_len": queries,
    }
    return estimate(package, lambda: package.mla_decode(**inputs)).microseconds


def generate(parent: Path, spec: MlaSpec) -> ModuleType:
    """A package with only this kernel, under its default plan."""
    folder = parent / spec.name
    folder.mkdir()
    (folder / "mla.toml").write_text(
        f'family = "mla"\n[[kernel]]\nheads = {spec.heads}\nmax_q_len = {spec.max_q_len}\n'
        f'q_dtype = "{spec.q_dtype}"\nkv_dtype = "{spec.kv_dtype}"\n'
    )
    files, out = render(load_specs(folder)), folder / "generated"
    apply_changes(out, pending_changes(out, files))
    return import_package(out)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, choices=KERNELS, action="append")
    parser.add_argument("--q-dtype", choices=["fp8_e4m3", "bf16"], default="fp8_e4m3")
    arguments, ratios = parser.parse_args(), []
    print("Microseconds, modelled for an MI355X and not measured.\n")
    print("rows  batch  kv_len  lengths      ours    aiter  / aiter")
    for rows in arguments.rows or KERNELS:
        with tempfile.TemporaryDirectory(prefix="wavesmith-") as folder:
            heads, queries, _ = KERNELS[rows]
            spec = MlaSpec(
                heads=heads, max_q_len=queries, q_dtype=arguments.q_dtype, kv_dtype="fp8_e4m3"
            )
            package = generate(Path(folder), spec)
            for (batch, kv_len), ragged in itertools.product(BATCHES, (False, True)):
                lengths = lengths_of(batch, kv_len, ragged)
                ours = our_time(package, spec, lengths, queries)
                theirs = min(aiter_times(rows, lengths))
                ratios.append(ours / theirs)
                print(
                    f"{rows:>4} {batch:>6} {kv_len:>7}  {'ragged' if ragged else 'equal':<8} "
                    f"{ours:>8.2f} {theirs:>8.2f} {ratios[-1]:>8.2f}",
                    flush=True,
                )
    mean = statistics.geometric_mean(ratios)
    print(f"{mean:.2f} in the geometric mean, {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
