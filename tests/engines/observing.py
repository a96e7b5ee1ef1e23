"""What both engines' scripts record, for the tests to judge."""

import contextlib
import functools
import sys
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves
from wavesmith.codegen.simulator import simulate

calls = []


def simulating(engine):
    """Simulates the kernels of the plugin, which the engine must have loaded by now."""
    router = sys.modules[f"wavesmith.codegen.plugins.for_{engine}"].register()
    return simulate(router.supply.package)


def record(kind, **values):
    copy = {k: v.detach().clone() if isinstance(v, torch.Tensor) else v for k, v in values.items()}
    calls.append({"kind": kind, **copy})


def quantised_linears(model):
    return {name: one for name, one in model.named_modules() if hasattr(one, "weight_scale")}


@contextlib.contextmanager
def recording_layers(model):
    """Of the FP8 checkpoint: its linear layers, the router's among them, and its norms."""

    def hook(name, layer, inputs, out):
        outputs = [one for one in tree_leaves(out) if one is not None]
        if layer.weight.dim() == 1:
            residual = inputs[1] if len(outputs) == 2 else None
            record("norm", name=name, x=inputs[0], residual=residual, out=outputs[0])
        else:
            record("fp8_layer", name=name, x=inputs[0], out=outputs[0])

    with contextlib.ExitStack() as stack:
        for name, layer in model.named_modules():
            if ".layers." in name and isinstance(getattr(layer, "weight", None), torch.Tensor):
                stack.enter_context(layer.register_forward_hook(functools.partial(hook, name)))
        yield


def outcome(call):
    """The message of the stand-in, if the call reaches one of aiter's kernels."""
    try:
        call()
    except NotImplementedError as error:
        return str(error)


def compiled(function, *args):
    """The result through torch.compile, which must see torch as it is."""
    with (
        torch.overrides._pop_mode_temporarily(),
        mock.patch("torch.cuda.is_available", lambda: False),
        mock.patch("torch.accelerator.is_available", lambda: False),
    ):
        return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)(*args)


def save(**results):
    torch.save({"calls": calls, **results}, sys.argv[2])


def fill_caches(latents, index_pages):
    """As if earlier tokens had been there. A page of the indexer ends in its keys' scales."""
    for cache in latents:
        cache.view(torch.float8_e4m3fn).copy_(torch.randn(cache.shape))
    pages = index_pages.view(torch.uint8).flatten(1)
    codes, scales = pages.tensor_split([pages.shape[1] // 132 * 128], dim=1)
    codes.view(torch.float8_e4m3fn).copy_(64 * torch.randn(codes.shape))
    scales.view(torch.float32).uniform_(1 / 128, 1 / 32)
