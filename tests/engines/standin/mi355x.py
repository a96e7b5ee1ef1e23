"""Makes CPU torch claim to be ROCm's on an MI355X, so that an engine takes the paths for one.

Import it before the engine. Every "cuda" tensor is then on the CPU, and Triton interprets.
"""

import contextlib
import ipaddress
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

# Without these the engines look for their own address, and report usage, beyond this machine.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    TRITON_INTERPRET="1",
)

import torch
import torch._dynamo  # These two must see torch as it is.
import torch._inductor.compile_fx
import torch.distributed as dist
import triton
from triton.backends.compiler import GPUTarget

# Packages that need a GPU to import. Whatever this folder lacks of them raises when it is called.
ABSENT = ["aiter"]
# The engines' functions that must take a tensor's word that it is on a GPU.
BELIEVERS = set()
MEMORY = 1 << 30
PROPERTIES = SimpleNamespace(
    **{"name": "AMD Instinct MI355X", "gcnArchName": "gfx950:sramecc+:xnack-", "uuid": "0"},
    **{"major": 9, "minor": 5, "multi_processor_count": 256, "total_memory": MEMORY},
    warp_size=64,
    is_integrated=False,
)


class _Missing(type):
    """A class or function that may be named, and called only while a module is imported."""

    def __iter__(cls):
        return iter(())

    def __getattr__(cls, name):
        return missing(cls.__name__, name)

    def __call__(cls, *args, **kwargs):
        if sys._getframe(1).f_code.co_name == "<module>":
            return cls
        raise NotImplementedError(f"the stand-in has no {cls.__name__}")


def missing(module, name):
    """A module's `__getattr__`."""
    if name.startswith("_"):
        raise AttributeError(name)
    return _Missing(f"{module}.{name}", (), {})


class _Absent:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ABSENT:
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = lambda name: missing(module.__name__, name)


class _Idle(contextlib.nullcontext):
    """A stream or an event. All work is done by the time that it is enqueued."""

    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        super().__init__()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: _Idle()


class _OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if function is torch.device and _is_cuda(args[0] if args else kwargs["type"]):
            return torch.device("cpu")
        if function is torch.Tensor.to:
            args = ["cpu" if _is_cuda(one) else one for one in args]
        if _is_cuda(kwargs.get("device")) or type(kwargs.get("device")) is int:
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


def _is_cuda(device):
    return isinstance(device, (str, torch.device)) and str(device).startswith("cuda")


def _stay_on_loopback(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo" and arguments[0]:
        host = arguments[0]
    else:
        return
    with contextlib.suppress(ValueError):
        if host == "localhost" or ipaddress.ip_address(host).is_loopback:
            return
    raise SystemExit(f"the engine would reach {host}, which is not loopback")


def _answer(module, **answers):
    for name, answer in answers.items():
        setattr(module, name, lambda *args, answer=answer, **kwargs: answer)


def _pretend():
    torch.version.hip = "7.2.0"
    nothing = dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats", "set_stream"))
    common = dict(nothing, is_available=True, device_count=1, current_stream=_Idle())
    common |= dict(memory_reserved=0, memory_allocated=0, max_memory_allocated=0, memory_stats={})
    _answer(torch.accelerator, **common, current_device_index=0, set_device_index=None)
    _answer(torch.accelerator, get_memory_info=(MEMORY, MEMORY), empty_host_cache=None)
    _answer(torch.cuda, **common, current_device=0, set_device=None, default_stream=_Idle())
    _answer(torch.cuda, get_device_properties=PROPERTIES, get_device_capability=(9, 5))
    _answer(torch.cuda, get_device_name=PROPERTIES.name, mem_get_info=(MEMORY, MEMORY))
    _answer(torch.cuda, is_current_stream_capturing=False, stream=_Idle())
    _answer(torch.cuda.memory, get_allocator_backend="none")
    triton.runtime.driver.set_active(driver := _Idle())
    _answer(driver, get_current_target=GPUTarget("hip", "gfx950", 64), get_current_device=0)
    torch.Tensor.is_cuda = property(lambda _: sys._getframe(1).f_code.co_name in BELIEVERS)
    torch.cuda.Stream = torch.cuda.Event = torch.Event = _Idle

    implement = torch.library.Library.impl
    torch.library.Library.impl = lambda self, name, function, dispatch_key="", **options: implement(
        self, name, function, dispatch_key.replace("CUDA", "CPU"), **options
    )
    start, new_group = dist.init_process_group, dist.new_group
    gloo = {"backend": "gloo", "pg_options": None, "device_id": None}
    dist.init_process_group = lambda **options: start(**options | gloo)
    dist.new_group = lambda *args, **options: new_group(*args, **options | gloo)
    _OnCpu().__enter__()


sys.addaudithook(_stay_on_loopback)
sys.meta_path.append(_Absent())
_pretend()
