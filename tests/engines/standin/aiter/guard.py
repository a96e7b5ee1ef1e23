import torch

_LIBRARY = torch.library.Library("aiter", "FRAGMENT")


def guarded(schema):
    """As aiter does, defines a torch op, and returns a function that names no parameter."""
    if not hasattr(torch.ops.aiter, name := schema.partition("(")[0]):
        _LIBRARY.define(f"{schema} -> ()")

    def wrapper_custom(*args, **kwargs):
        raise NotImplementedError(f"aiter's {name}")

    return wrapper_custom
