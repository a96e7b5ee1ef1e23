import enum

ActivationType = enum.IntEnum("ActivationType", "No Silu Gelu Swiglu", start=-1)
_KINDS = "No per_Tensor per_Token per_1x32 per_1x128 per_128x128"
QuantType = enum.IntEnum("QuantType", _KINDS, start=0)
