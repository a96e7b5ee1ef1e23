import contextlib
import logging
from types import SimpleNamespace

import pytest
import torch

from codegen.output.render import render
from codegen.plugins import specialising
from codegen.plugins.router import Router
from codegen.plugins.settings import Settings


class Idle:
    """A backend that notes launches and runs nothing, so these tests compile nothing."""

    target, compute_units = "gfx950", 256

    def __init__(self):
        self.launches = []
        self.run = self.launches.append

    def output(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    scratch = output

    def counters(self, count):
        return torch.zeros(count, dtype=torch.int32)


RENDERED = {}


def render_once(catalog):
    key = repr([*catalog.families, *((one.spec, one.workloads) for one in catalog.kernels)])
    return RENDERED.get(key) or RENDERED.setdefault(key, render(catalog))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(specialising, "cache_root", lambda: tmp_path / "cache")
    monkeypatch.setattr(specialising, "render", render_once)
    return tmp_path / "cache"


@pytest.fixture
def start(tmp_path):
    """Starts a router, whose `backend` is idle."""
    with contextlib.ExitStack() as stack:

        def start(is_invariant=False, **settings):
            settings = Settings(**{"specs": tmp_path / "specs", **settings})
            router = Router("vLLM", settings, lambda: is_invariant)
            router.backend = Idle()
            stack.enter_context(router.supply.package._runtime.use_backend(router.backend))
            return router

        yield start


@pytest.fixture
def capture(monkeypatch):
    """While `capture.on`, torch says that a graph is being captured."""
    state = SimpleNamespace(on=False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: state.on)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.on)
    return state
