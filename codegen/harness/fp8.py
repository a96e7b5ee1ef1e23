"""FP8 under group and block scales, for the references of all families.

Scales and codes are float32 arithmetic by definition, so they match the kernels' bit for bit.
"""

import torch

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
BLOCK = 128  # The rows and columns of weights under one scale.

# The least amax that each rule takes. That of the MX rules gives E8M0's smallest scale.
_FLOORS = {
    **dict.fromkeys(("reciprocal", "division", "pow2"), 1e-10),
    **dict.fromkeys(("cache", "cache_pow2"), 1e-4),
    **dict.fromkeys(("mx", "mx_half"), 2.0**-119),
}
RULES = tuple(_FLOORS)


def scale_for(amax: torch.Tensor, rule: str) -> torch.Tensor:
    """The float32 scales of groups with these largest magnitudes; NaN where one is not finite."""
    amax = amax.float().clamp(min=_FLOORS[rule])
    if rule == "reciprocal":
        scales = amax * amax.new_tensor(1 / LARGEST)
    elif rule in ("division", "cache"):
        scales = amax / amax.new_tensor([LARGEST])  # By a scalar, a GPU would multiply instead.
    else:
        half_mantissa, exponent = torch.frexp(amax.double())
        steps_up = half_mantissa >= 1.5 / 2 if rule == "mx_half" else half_mantissa > 1.75 / 2
        scales = _powers_of_two(exponent - 1 - 8 + steps_up.int()).float()  # 448 is 1.75 * 2^8.
    return torch.where(amax.isfinite(), scales, torch.nan).view(amax.shape)


def quantize(
    x: torch.Tensor, group: int, rule: str = "reciprocal"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes like `x` [..., K], and float32 scales [..., K / group]."""
    groups = x.float().unflatten(-1, (x.shape[-1] // group, group))
    scales = scale_for(groups.abs().amax(-1), rule)
    return _encode(groups, scales[..., None]).flatten(-2), scales


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """float64 values of `codes` [..., K] under float32 or E8M0 `scales` [..., groups]."""
    groups = codes.view(FP8).double().unflatten(-1, (scales.shape[-1], -1))
    return groups.mul_(_factors(scales)[..., None]).flatten(-2)


def quantize_blocks(w: torch.Tensor, rule: str = "division") -> tuple[torch.Tensor, torch.Tensor]:
    """Codes like `w` [..., N, K], and float32 scales [..., ceil(N / 128), K / 128]."""
    rows = w.shape[-2]
    groups = w.float().unflatten(-1, (-1, BLOCK))
    by_row = torch.nn.functional.pad(groups.abs().amax(-1), (0, 0, 0, -rows % BLOCK))
    scales = scale_for(by_row.unflatten(-2, (-1, BLOCK)).amax(-2), rule)
    return _encode(groups, _by_row(scales, rows)[..., None]).flatten(-2), scales


def dequantize_blocks(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """float64 values of what `quantize_blocks` returns. The scales may be E8M0."""
    return dequantize(codes, _by_row(_factors(scales), codes.shape[-2]))


def to_e8m0(scales: torch.Tensor) -> torch.Tensor:
    """The bytes of float32 powers of two; 255 for NaN."""
    return (scales.contiguous().view(torch.int32) >> 23 & 0xFF).to(torch.uint8)


def _encode(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (values * scales.reciprocal()).clamp(-LARGEST, LARGEST).to(FP8)


def _factors(scales: torch.Tensor) -> torch.Tensor:
    if scales.element_size() > 1:
        return scales.double()
    exponents = scales.view(torch.uint8).int()
    return torch.where(exponents == 255, torch.nan, _powers_of_two(exponents - 127))


def _powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents.long() + 1023 << 52).view(torch.float64)


def _by_row(scales: torch.Tensor, rows: int) -> torch.Tensor:
    return scales.repeat_interleave(BLOCK, dim=-2)[..., :rows, :]
