"""The tensors of a call of the fused MoE layer, and their checks."""

from typing import Any, NamedTuple

import torch

from .._device.interface import BLOCK_ELEMS
from .._device.mxfp4 import shuffled_scales_shape
from .._runtime import checks
from .interface import MOST_EXPERTS, STEP_ELEMS
from .sort import check_choices

FP8 = "fp8_e4m3"
FLOATS = {torch.bfloat16: "bf16", torch.float16: "fp16"}
MOST_BYTES = 2**31 - 2**20  # Of activations, which the kernels reach by 31-bit offsets.


class Operands(NamedTuple):
    x: torch.Tensor
    x_scale: torch.Tensor | None
    w1: torch.Tensor
    w1_scale: torch.Tensor
    bias1: torch.Tensor | None
    w2: torch.Tensor
    w2_scale: torch.Tensor
    bias2: torch.Tensor | None
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    expert_mask: torch.Tensor | None
    num_local_tokens: torch.Tensor | None
    out: torch.Tensor | None

    @property
    def ids(self) -> int:
        """How many name an expert."""
        return len(self.w1 if self.expert_mask is None else self.expert_mask)

    def check(self, w_dtype: str, layout: str) -> dict[str, Any]:
        """Checks all but `out`, and returns the keys of the spec that the tensors decide."""
        tokens, top_k = check_choices(self.topk_ids, self.topk_weights)
        x_dtype, hidden = self._check_x(tokens, w_dtype), hidden_size(self.x)
        experts, intermediate = self._check_weights(hidden, w_dtype)
        self._check_scales(x_dtype, w_dtype, layout)
        for name, width in (("bias1", 2 * intermediate), ("bias2", hidden)):
            if (bias := getattr(self, name)) is not None:
                checks.check_tensor(name, bias, torch.float32, experts, width, alignment=16)
        if self.num_local_tokens is not None:
            checks.check_tensor("num_local_tokens", self.num_local_tokens, torch.int32, 1)
        if self.expert_mask is not None:
            checks.check_tensor("expert_mask", self.expert_mask, torch.int32, "global experts")
            if not 1 <= self.ids <= MOST_EXPERTS:
                raise ValueError(
                    f"expert_mask has {self.ids} entries; it may have 1 to {MOST_EXPERTS}"
                )
        sizes = {"experts": experts, "top_k": top_k, "hidden": hidden, "intermediate": intermediate}
        biased = self.bias1 is not None or self.bias2 is not None
        return sizes | {"bias": biased, "x_dtype": x_dtype}

    def _check_x(self, tokens: int, w_dtype: str) -> str:
        """Returns its format."""
        x, fp4 = self.x, () if w_dtype == FP8 else checks.FP4_DTYPES
        checks.check_dtype("x", x, *FLOATS, torch.float8_e4m3fn, *fp4)
        checks.check_shape("x", x, tokens, "hidden")
        checks.check_rows("x", x, alignment=16)
        if (extent := x.element_size() * ((tokens - 1) * x.stride(0) + x.shape[1])) > MOST_BYTES:
            raise ValueError(f"x spans {extent} bytes, past 2 GiB; split the batch")
        return FLOATS.get(
            x.dtype, FP8 if w_dtype == FP8 else "mxfp4" if x.dtype in fp4 else "mxfp8"
        )

    def _check_weights(self, hidden: int, w_dtype: str) -> tuple[int, int]:
        """Returns the number of experts and the intermediate size."""
        w1, w2, is_fp8 = self.w1, self.w2, w_dtype == FP8
        dtypes, per_byte = ((torch.float8_e4m3fn,), 1) if is_fp8 else (checks.FP4_DTYPES, 2)
        checks.check_dtype("w1", w1, *dtypes)
        checks.check_shape("w1", w1, "experts", "2 * intermediate", hidden // per_byte)
        checks.check_contiguous("w1", w1, alignment=16)
        steps = (STEP_ELEMS, STEP_ELEMS) if is_fp8 else (2 * BLOCK_ELEMS, BLOCK_ELEMS)
        if hidden % steps[0] or w1.shape[1] % (2 * steps[1]):
            raise ValueError(
                f"x has shape {list(self.x.shape)} and w1 {list(w1.shape)}; the hidden size must "
                f"be a multiple of {steps[0]}, and the intermediate size of {steps[1]}"
            )
        experts, intermediate = w1.shape[0], w1.shape[1] // 2
        checks.check_dtype("w2", w2, *dtypes)
        checks.check_shape("w2", w2, experts, hidden, intermediate // per_byte)
        checks.check_contiguous("w2", w2, alignment=16)
        return experts, intermediate

    def _check_scales(self, x_dtype: str, w_dtype: str, layout: str) -> None:
        if x_dtype not in FLOATS.values():
            dtypes = (torch.float32,) if w_dtype == FP8 else checks.E8M0_DTYPES
            groups = hidden_size(self.x) // (STEP_ELEMS if w_dtype == FP8 else BLOCK_ELEMS)
            scales = checks.check_dtype("x_scale", self.x_scale, *dtypes)
            checks.check_tensor("x_scale", scales, scales.dtype, len(self.x), groups)
        elif self.x_scale is not None:
            raise TypeError(f"x_scale is given, but x has dtype {self.x.dtype}: no FP4 or FP8")
        for name, weights in (("w1_scale", self.w1), ("w2_scale", self.w2)):
            if w_dtype == FP8:
                blocks = (size // STEP_ELEMS for size in weights.shape[1:])
                checks.check_tensor(name, getattr(self, name), torch.float32, len(weights), *blocks)
            else:
                check_scales(name, getattr(self, name), weights, layout)


def hidden_size(x: torch.Tensor) -> int:
    return x.shape[-1] * (2 if x.dtype in checks.FP4_DTYPES else 1)


def check_scales(name: str, scales: torch.Tensor, weights: torch.Tensor, layout: str) -> None:
    checks.check_dtype(name, scales, *checks.E8M0_DTYPES)
    experts, rows, row_bytes = weights.shape
    columns = 2 * row_bytes // BLOCK_ELEMS
    shapes = [(experts * rows, columns), (experts, rows, columns)]
    if layout == "shuffled":
        padded = shuffled_scales_shape(experts * rows, columns)
        shapes = [padded, (experts * rows, padded[1]), (experts, rows, padded[1])]
    if scales.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        raise ValueError(
            f"{name} has shape {list(scales.shape)}; the {layout} layout needs {expected}"
        )
    checks.check_contiguous(name, scales, alignment=16)
