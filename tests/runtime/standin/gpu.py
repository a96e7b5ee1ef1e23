"""Two pretend GPUs, which record what reaches the HIP runtime and can run it in the simulator."""

import ctypes
import functools
import importlib
import io
import struct
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import msgpack
import torch
from elftools.elf.elffile import ELFFile

from codegen import simulator

_DIM3 = ctypes.POINTER(ctypes.c_uint32 * 3)
_ON_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    ctypes.c_char_p,
    _DIM3,
    _DIM3,
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.c_size_t,
    ctypes.c_size_t,
    ctypes.c_int,
)


@dataclass(frozen=True)
class ReceivedLaunch:
    """A call of hipLaunchKernel. `arguments` is the block that the kernel would read."""

    architectures: tuple[str, ...]
    symbol: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    lds_bytes: int
    arguments: bytes
    stream: int
    device: int
    code_object: bytes = field(repr=False)


class Gpu:
    """Patches torch for good, so it belongs in a child process."""

    def __init__(self, hip):
        self.hip = hip
        self.launches = []
        self.allocated = []  # outputs and scratch, kept so that no address is used twice
        self.quick_allocations = []  # the device and the bytes of each
        self.streams = [0, 0]  # the current stream of each device
        self.architecture = "gfx950:sramecc+:xnack-"
        self.compute_units = 256
        self._tensors = None  # while serving, the memory that the current launch may touch
        self._failure = None
        self._callback = _ON_LAUNCH(self._on_launch)
        slot = ctypes.c_void_p.in_dll(hip, "standin_on_launch")
        slot.value = ctypes.cast(self._callback, ctypes.c_void_p).value
        torch._C._cuda_getCurrentRawStream = self.streams.__getitem__
        torch.cuda.current_stream = lambda device: self.streams[device.index]
        torch.cuda.set_stream = lambda stream: None  # Here all threads share the current streams.
        torch.cuda.current_device = torch._C._cuda_getDevice = lambda: self.current_device
        torch._C._dynamo.guards._empty_strided_cuda = self._empty_strided
        torch.cuda.get_device_properties = lambda _: SimpleNamespace(
            gcnArchName=self.architecture, multi_processor_count=self.compute_units
        )

    @property
    def current_device(self):
        device = ctypes.c_int()
        self.hip.hipGetDevice(ctypes.byref(device))
        return device.value

    @contextmanager
    def capturing(self, stream, capture_id):
        self.hip.standin_begin_capture(ctypes.c_size_t(stream), ctypes.c_uint64(capture_id))
        yield
        self.hip.standin_end_capture(ctypes.c_size_t(stream))

    @contextmanager
    def simulating(self, arguments):
        """Has the simulator run the launches that arrive, on the tensors among `arguments`."""
        self._tensors = [one for one in arguments if isinstance(one, torch.Tensor)]
        try:
            yield
        except RuntimeError as error:
            raise self._failure or error from None
        finally:
            self._tensors = self._failure = None

    @contextmanager
    def serving(self, runtime, device=0):
        """Sends calls on CPU tensors through the GPU backend of `runtime`, and yields it.

        The simulator then runs whatever arrives at the HIP runtime.
        """
        gpu = self

        class HostMemoryBackend(importlib.import_module(".gpu", runtime.__name__).GpuBackend):
            def output(self, shape, dtype):
                return gpu.hand_out(super().output(shape, dtype))

            scratch = output

            @functools.cached_property
            def launcher(self):
                real = super().launcher

                def launch(request, stream, tensors):
                    with gpu.simulating(tensors):
                        real.launch(request, stream, tensors)

                return SimpleNamespace(**vars(real) | {"launch": launch})

        backend = HostMemoryBackend(torch.device("cpu", device))
        with runtime.use_backend(backend):
            yield backend

    def hand_out(self, tensor):
        tensor.untyped_storage().fill_(0xFF)  # NaN in every float type
        self.allocated.append(tensor)
        return tensor

    def _empty_strided(self, shape, strides, dtype):
        tensor = torch.empty_strided(shape, strides, dtype=dtype)
        self.quick_allocations.append((self.current_device, tensor.nbytes))
        return self.hand_out(tensor)

    def _on_launch(self, *call):
        try:
            self._receive(*call)
        except Exception as failure:  # it cannot cross the C frames
            self._failure = failure
            return 1
        return 0

    def _receive(self, bundle, symbol, grid, block, pointers, lds_bytes, stream, device):
        images = _read_bundle(bundle)
        image, symbol, grid, block = images["gfx950"], symbol.decode(), (*grid[0],), (*block[0],)
        arguments = b""
        for index, (offset, size) in enumerate(_parameters(image, symbol)):
            arguments = arguments.ljust(offset, b"\0") + ctypes.string_at(pointers[index], size)
        call = symbol, grid, block, lds_bytes, arguments, stream, device
        self.launches.append(ReceivedLaunch(tuple(images), *call, image))
        if self._tensors is not None:
            simulator.run(
                image, symbol, grid, block, arguments, lds_bytes=lds_bytes, tensors=self._tensors
            )


@functools.cache
def _read_bundle(address):
    """The code object for each architecture in the clang offload bundle at `address`."""
    magic, count = struct.unpack("<24sQ", ctypes.string_at(address, 32))
    assert magic == b"__CLANG_OFFLOAD_BUNDLE__"
    images, entry = {}, address + 32
    for _ in range(count):
        offset, size, length = struct.unpack("<3Q", ctypes.string_at(entry, 24))
        triple = ctypes.string_at(entry + 24, length).decode()
        if not triple.startswith("host"):
            images[triple.rpartition("--")[2]] = ctypes.string_at(address + offset, size)
        entry += 24 + length
    return images


@functools.cache
def _parameters(image, symbol):
    """The offset and size of each of a kernel's parameters, from the metadata as HIP reads it."""
    (note,) = ELFFile(io.BytesIO(image)).get_section_by_name(".note").iter_notes()
    kernels = msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]
    (kernel,) = (kernel for kernel in kernels if kernel[".name"] == symbol)
    return [
        (parameter[".offset"], parameter[".size"])
        for parameter in kernel[".args"]
        if not parameter[".value_kind"].startswith("hidden")
    ]
