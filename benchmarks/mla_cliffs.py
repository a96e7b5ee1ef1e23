"""Models what one more query or request costs MLA, where a default plan's schedule changes.

    python -m benchmarks.mla_cliffs [--kv-dtype DTYPE]...

Slots are scattered, and lengths equal. Queries are FP8 beside an FP8 cache, and otherwise bf16.
"""

import argparse
import functools
import tempfile
from pathlib import Path

from codegen.families.mla.spec import MlaSpec

from .wide_mla import generate, our_time

_DTYPES = ("fp8_e4m3", "bf16", "mxfp4")
# Heads, queries, requests and their length, and what there is one more of.
_STEPS = [
    *((16, queries, 32, 4096, "query") for queries in (1, 2, 3, 4, 6, 8, 12, 16)),
    *((16, 1, requests, 1024, "request") for requests in (16, 32, 64, 128, 256)),
    (16, 1, 256, 256, "request"),
    *((128, 1, requests, 1024, "request") for requests in (16, 32, 64, 128, 256)),
]


def sweep(folder: Path, kv_dtype: str) -> None:
    q_dtype = kv_dtype if kv_dtype == "fp8_e4m3" else "bf16"
    package = functools.cache(functools.partial(generate, folder))

    @functools.cache
    def time(heads: int, queries: int, requests: int, kv_len: int) -> float:
        most = queries if queries <= 2 else 4 if queries <= 4 else 32  # Those share a tiling.
        spec = MlaSpec(heads=heads, max_q_len=most, q_dtype=q_dtype, kv_dtype=kv_dtype)
        return our_time(package(spec), spec, [kv_len] * requests, queries)

    for heads, queries, requests, kv_len, more in _STEPS:
        before = time(heads, queries, requests, kv_len)
        after = time(heads, queries + (more == "query"), requests + (more == "request"), kv_len)
        print(
            f"{kv_dtype:<8} {heads * queries:>5} {requests:>6} {kv_len:>7}  {more:<8} "
            f"{before:>8.2f} {after:>8.2f} {after / before:>6.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kv-dtype", choices=_DTYPES, action="append")
    dtypes = parser.parse_args().kv_dtype or _DTYPES
    print("Microseconds, modelled for an MI355X and not measured.\n")
    print("cache     rows  batch  kv_len  one more   before    after   step")
    with tempfile.TemporaryDirectory(prefix="wavesmith-") as folder:
        for kv_dtype in dtypes:
            sweep(Path(folder), kv_dtype)


if __name__ == "__main__":
    main()
