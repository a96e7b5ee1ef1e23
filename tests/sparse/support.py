"""Runs the router and the indexer on the current machine, beside their references."""

import importlib
import inspect

import torch

import generated
from codegen.references import indexer_cache, indexer_prepare
from tests.machines import running


def call(name, arguments, package=generated, **simulator_options):
    with running(package, **simulator_options):
        return getattr(package, name)(**arguments)


def expected(name, arguments):
    """What the reference gives, with the function's own defaults."""
    bound = inspect.signature(getattr(generated, name)).bind(**arguments)
    bound.apply_defaults()
    copies = {
        key: (
            (one.double() if one.is_floating_point() else one.clone())
            if torch.is_tensor(one)
            else one
        )
        for key, one in bound.arguments.items()
    }
    return importlib.import_module(f"codegen.references.{name}").reference(**copies)


def spec(family, **keys):
    lines = (
        f"{key} = {str(value).lower() if isinstance(value, bool) else repr(value)}"
        for key, value in keys.items()
    )
    return f'family = "{family}"\n[[kernel]]\n' + "\n".join(lines)


def spaced(tensor, before=0, after=16):
    """The same values, as a column slice of a buffer of 0xFF bytes."""
    width = tensor.shape[-1]
    wide = tensor.new_empty([*tensor.shape[:-1], before + width + after])
    wide.untyped_storage().fill_(0xFF)
    return wide[..., before : before + width].copy_(tensor)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def prepare_call(tokens, heads, page_size=64):
    inputs = indexer_prepare.make_inputs(tokens, heads, 20, page_size, 50)
    inputs["head_weights"] = torch.randn(tokens, heads)
    narrow = {name: inputs[name].bfloat16() for name in ("q", "head_weights", "k", "cos", "sin")}
    return inputs | narrow | {"norm_weight": torch.randn(128), "norm_bias": torch.randn(128)}


def logits_call(lengths, queries, heads, width, page_size=64, pages=9):
    requests, columns = len(lengths), -(-width // page_size)
    return {
        "q": (100 * torch.randn(requests, queries, heads, 128))
        .clamp(-448, 448)
        .to(torch.float8_e4m3fn),
        "cache": indexer_cache.random_cache(pages, page_size),
        "weights": torch.randn(requests * queries, heads),
        "lengths": int32(*lengths),
        "page_table": torch.randint(pages, [requests, columns], dtype=torch.int32),
        "width": width,
    }
