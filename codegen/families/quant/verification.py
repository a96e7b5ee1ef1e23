"""What `verify` runs for a quantisation kernel. Every byte must equal the reference's."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ...harness.accuracy import Measurement, wrong_bytes
from ...harness.mxfp4 import BLOCK
from .inputs import make_values
from .reference import (
    fp8_group_quantize_reference,
    fp8_quantize_reference,
    mxfp4_quantize_reference,
    shuffle_scales_reference,
)
from .spec import QuantSpec, QuantWorkload


def small_workload(spec: QuantSpec) -> QuantWorkload:
    return QuantWorkload(rows=70, cols=640 if spec.format == "fp8_groups" else 576)


def check(
    package: ModuleType, spec: QuantSpec, workload: QuantWorkload, device: torch.device
) -> Iterator[Measurement]:
    x = make_values(workload.rows, workload.cols, dtype=spec.x_dtype)
    if spec.format == "mxfp4":
        codes, scales = mxfp4_quantize_reference(x, spec.scale_rule, spec.ties)
        if spec.layout == "shuffled":
            scales = shuffle_scales_reference(scales)
        actual = package.mxfp4_quantize(x.to(device), **spec.options)
        yield _compare("wrong bytes", actual, (codes, scales))
        by_block = x.to(device).unflatten(1, (-1, BLOCK)).transpose(0, 1).contiguous()
        actual = package.mxfp4_quantize(by_block.transpose(0, 1), **spec.options, flatten=True)
        yield _compare("wrong bytes, flattened", actual, (codes, scales))
    elif spec.format == "fp8_groups":
        for options in _scale_options(spec):
            actual = package.fp8_group_quantize(x.to(device), **spec.options, **options)
            expected = fp8_group_quantize_reference(x, **spec.options, **options)
            yield _compare(", ".join(["wrong bytes", *options.values()]), actual, expected)
    else:
        yield _compare(
            "wrong bytes, dynamic", package.fp8_quantize(x.to(device)), fp8_quantize_reference(x)
        )
        scale = torch.tensor([0.03])  # Small enough that some values saturate.
        actual = package.fp8_quantize(x.to(device), scale.to(device))
        yield _compare("wrong bytes, static", actual, fp8_quantize_reference(x, scale))


def _scale_options(spec: QuantSpec) -> Iterator[dict[str, Any]]:
    yield {}
    yield {"layout": "transposed"}
    if spec.scale_rule not in ("reciprocal", "division", "cache"):
        yield {"scale_dtype": "e8m0", "layout": "shuffled" if spec.group_size == 32 else "plain"}


def _compare(
    metric: str, actual: tuple[torch.Tensor, ...], expected: tuple[torch.Tensor, ...]
) -> Measurement:
    return Measurement(metric, wrong_bytes(actual, expected), 0)
