"""The sizes at which docs/performance.md shows no safe lead over aiter. The engine keeps those."""

import math
from collections.abc import Mapping
from typing import NamedTuple


class Loss(NamedTuple):
    family: str
    least: Mapping[str, int]  # A call that reaches all of these sizes loses.
    evidence: str
    most: Mapping[str, int] = {}  # Unless it exceeds one of these.

    def __str__(self) -> str:
        sizes = " and ".join(f"{least} {size}" for size, least in self.least.items())
        return f"from {sizes}, {self.evidence}"


LOSSES = (
    Loss("gemm", {"tokens": 1025}, "large layers are modelled only level with aiter's"),
    Loss("bf16_gemm", {"tokens": 65}, "nothing shows a lead over hipBLASLt"),
    Loss("bf16_gemm", {"columns": 513}, "16-bit layers are modelled only level with aiter's"),
    Loss("batched_gemm", {"tokens": 257}, "nothing shows a lead over aiter's Triton kernels"),
    Loss(
        "moe",
        {"tokens": 1025, "channels on MXFP8": 257},
        "aiter's published times beat ours on such narrow experts",
        most={"channels on MXFP8": 767},
    ),
    Loss("moe", {"tokens": 4097, "channels on MXFP8": 768}, "aiter's published times beat ours"),
)


def find_loss(family: str, sizes: Mapping[str, int]) -> Loss | None:
    for loss in (one for one in LOSSES if one.family == family):
        if all(n <= sizes[size] <= loss.most.get(size, math.inf) for size, n in loss.least.items()):
            return loss
    return None
