"""What MXFP4 bytes mean, in float64. The references of all families decode with this."""

import torch

BLOCK = 32

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
_CODES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
# A byte's low and high nibble as one element, which torch looks up faster than a row of two.
_PAIRS = torch.complex(_CODES.repeat(16), _CODES.repeat_interleave(16))
_SCALES = torch.tensor([2.0 ** (s - 127) for s in range(255)] + [torch.nan], dtype=torch.float64)


def dequantize(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Values [..., K] of packed `codes` [..., K / 2] under plain E8M0 `scales` [..., K / 32]."""
    pairs = _PAIRS.to(codes.device).index_select(0, codes.view(torch.uint8).flatten().int())
    factors = _SCALES.to(scales.device)[scales.view(torch.uint8).int()]
    return torch.view_as_real(pairs).view(*scales.shape, BLOCK).mul_(factors[..., None]).flatten(-2)
