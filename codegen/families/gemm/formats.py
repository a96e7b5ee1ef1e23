"""The formats in which operands are multiplied. `_device/matmul/tiling.hpp` has their names."""

from dataclasses import dataclass, field


@dataclass
class Format:
    name: str
    bits: int
    scale_elems: int = 0  # Along K, under one scale; 0 if there are none.
    scale_bytes: int = 0

    bytes: float = field(init=False)  # For each element, with its share of a row's scales.
    chunks: int = field(init=False)  # That a gfx950 lane holds of one K step.
    is_mx: bool = field(init=False)

    def __post_init__(self) -> None:
        self.bytes = self.bits / 8 + self.scale_bytes / (self.scale_elems or 1)
        self.chunks = self.bits // 4
        self.is_mx = self.scale_elems == 32


MXFP4 = Format("mxfp4", 4, 32, 1)
MXFP8 = Format("mxfp8", 8, 32, 1)
FP8 = Format("fp8", 8, 128, 4)
FP8_E8M0 = Format("fp8_e8m0", 8, 128, 1)
BF16 = Format("bf16", 16)
FP16 = Format("fp16", 16)

BY_NAME = {each.name: each for each in (MXFP4, MXFP8, FP8, FP8_E8M0, BF16, FP16)}
