"""aiter's hand-written gfx950 kernels, read out of its wheel. Nothing in the wheel is imported."""

import functools
import posixpath
import struct
import zipfile

import torch

from codegen.runtime.cache import cached_build
from codegen.simulator import CodeObject, run
from codegen.simulator.wheels import download_wheel

WHEEL = "amd-aiter==0.1.7.post2.dev18"
SHA256 = "fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31"


def launch(folder, name, grid, fields, runner=run, tensors=(), **options):
    """Runs the kernel `name` and returns the record. Each argument field takes 16 bytes.

    `tensors` are those that it reaches through others. `options` go to the `runner`.
    """
    code = _code_object(folder, name)
    (symbol,) = code.symbols
    block = b"".join(_encode(field).ljust(16, b"\0") for field in fields)
    tensors = [*(field for field in fields if isinstance(field, torch.Tensor)), *tensors]
    return runner(code, symbol, grid, 256, block, tensors=tensors, **options)


def _encode(field):
    if isinstance(field, torch.Tensor):
        return struct.pack("<Q", field.data_ptr())
    return struct.pack("<f" if isinstance(field, float) else "<I", field or 0)


@functools.cache
def _code_object(folder, name):
    download = functools.partial(download_wheel, WHEEL, SHA256)
    with zipfile.ZipFile(cached_build("aiter", [WHEEL, SHA256], "pip download", download)) as wheel:
        return CodeObject.load(
            wheel.read(posixpath.join("aiter_meta/hsa/gfx950", folder, f"{name}.co"))
        )
