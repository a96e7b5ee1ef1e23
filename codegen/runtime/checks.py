"""Argument checks for dispatchers. They read a tensor's metadata, never its values."""

import importlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import NoReturn

import torch

# Packed FP4 and E8M0 are taken as plain bytes and as torch's own dtypes.
FP4_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)

_FNUZ_REMEDY = ". fnuz is gfx942's FP8, whose bytes mean other values; quantise to OCP's e4m3fn"


class UnsupportedError(ValueError):
    """The call is well formed, but this package has no kernel for it."""


def check_dtype(name: str, tensor: object, *dtypes: torch.dtype) -> torch.Tensor:
    """Returns `tensor`, now known to be one."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"{name} must be a tensor of {_either(dtypes)}, not {type(tensor).__name__}"
        )
    if tensor.dtype not in dtypes:
        remedy = _FNUZ_REMEDY if tensor.dtype == torch.float8_e4m3fnuz else ""
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {_either(dtypes)}{remedy}")
    return tensor


def dtype_choice(name: str, tensor: object, dtypes: Mapping[str, torch.dtype]) -> str:
    """Which of `dtypes` it has."""
    dtype = check_dtype(name, tensor, *dtypes.values()).dtype
    return next(word for word, one in dtypes.items() if one == dtype)


def check_shape(name: str, tensor: torch.Tensor, *shape: int | str) -> None:
    """A string in `shape` names a dimension that may have any size."""
    if tensor.dim() != len(shape) or any(
        isinstance(wanted, int) and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{expected}]")


def check_contiguous(name: str, tensor: torch.Tensor, alignment: int = 1) -> None:
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {tensor.stride()}; it must be contiguous")
    _check_address(name, tensor, alignment)


def check_rows(name: str, tensor: torch.Tensor, alignment: int = 1) -> None:
    """Each row must be dense and start at a multiple of `alignment` bytes."""
    if tensor.numel() == 0:
        return
    *outer, (width, step) = zip(tensor.shape, tensor.stride(), strict=True)
    if width > 1 and step != 1:
        raise ValueError(f"{name} has strides {tensor.stride()}; its last stride must be 1")
    if any(size > 1 and stride * tensor.element_size() % alignment for size, stride in outer):
        raise ValueError(
            f"{name} has strides {tensor.stride()}; "
            f"each row needs {alignment}-byte alignment, so pad the stride"
        )
    _check_address(name, tensor, alignment)


def check_strided(name: str, tensor: torch.Tensor, alignment: int = 1) -> None:
    """Each row must be dense, and as aligned as it would be in a contiguous tensor."""
    if tensor.dim() > 0:
        check_rows(name, tensor, math.gcd(alignment, tensor.shape[-1] * tensor.element_size()))
    _check_address(name, tensor, alignment)


def check_tensor(
    name: str, tensor: object, dtype: torch.dtype, *shape: int | str, alignment: int = 1
) -> None:
    """The usual case: one dtype, one shape, contiguous."""
    tensor = check_dtype(name, tensor, dtype)
    check_shape(name, tensor, *shape)
    check_contiguous(name, tensor, alignment)


def check_scalar(name: str, tensor: object, dtype: torch.dtype = torch.float32) -> None:
    """One number in device memory, of any rank."""
    tensor = check_dtype(name, tensor, dtype)
    if tensor.numel() != 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected one element")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(str, choices))}")


def check_range(name: str, value: int, least: int, most: int, step: int = 1) -> None:
    if not isinstance(value, int) or not least <= value <= most or value % step:
        noun = "a whole number" if step == 1 else f"a multiple of {step}"
        raise ValueError(f"{name} is {value!r}; expected {noun} from {least} to {most}")


def common_device(**tensors: torch.Tensor | None) -> torch.device:
    """The device of the first tensor, which all the others must share."""
    (first, device), *others = ((n, t.device) for n, t in tensors.items() if t is not None)
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on device {other}, but {first} is on {device}")
    return device


def check_target(target: str, supported: Sequence[str]) -> None:
    if target not in supported:
        raise UnsupportedError(
            f"this device's architecture is {target}, but the kernels are for {_either(supported)}"
        )


def no_spec(family: str, target: str, keys: Mapping[str, str | int | bool]) -> NoReturn:
    """Raises the error for a call without a spec: the lines to add, or the limit in the way."""
    limits = importlib.import_module(".._limits", __package__).LIMITS[family]
    values: dict[str, object] = dict(keys)
    for limit in limits:
        if breach := limit.breach(values, target):
            raise UnsupportedError(f"this call is past a limit of the {family} kernels: {breach}")
        if limit.formula in values and limit.target is None and not limit.where:
            # A call may give 1 for true, or an enum for its word.
            values[limit.formula] = limit.allowed[limit.allowed.index(values[limit.formula])]
    lines = [f'family = "{family}"', f'targets = ["{target}"]', "", "[[kernel]]"]
    lines += [f"{key} = {json.dumps(value)}" for key, value in values.items()]
    raise UnsupportedError(
        f"no {family} spec covers this call. Save these lines as a .toml file under "
        f"specs/{family}/ and run `python generate.py` (installed: `wavesmith`):\n\n"
        + "\n".join(lines)
    )


def _check_address(name: str, tensor: torch.Tensor, alignment: int) -> None:
    if excess := tensor.data_ptr() % alignment:
        raise ValueError(
            f"{name} is misaligned: it needs {alignment}-byte alignment, but with strides "
            f"{tensor.stride()} and offset {tensor.storage_offset()} it starts {excess} bytes past"
        )


def _either(options: Sequence[object]) -> str:
    return " or ".join(map(str, options))
