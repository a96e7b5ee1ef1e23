"""Calls on two streams, beside other work, give the bits that they give alone."""

import functools
import json
import random
from contextlib import contextmanager, nullcontext

import pytest
import torch

from benchmarks.hopper.holder import Holder
from codegen.families.gemm.inputs import make_case
from codegen.families.gemm.spec import GemmSpec
from codegen.families.mla import inputs as mla
from codegen.families.moe import inputs as moe
from codegen.families.moe.spec import MoeSpec
from codegen.harness.machine import on_device
from tests.mla.support import FP8, variant

pytestmark = pytest.mark.gpu

ROUNDS = 12
MLA = [FP8, variant(kv_dtype="bf16"), variant(heads=128), variant(heads=128, kv_dtype="bf16")]
GEMM = GemmSpec(n=512, k=7168, layout="shuffled")  # It splits K.
MOE = MoeSpec(
    experts=9,
    top_k=3,
    hidden=1024,
    intermediate=256,
    layout="plain",
    scale_rule="even",
    ties="even",
)


@pytest.fixture(scope="module")
def calls(gpu, generate_package):
    def bound(family, function, spec, inputs):
        keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in vars(spec).items())
        text = f'targets = ["{gpu.target}"]\nfamily = "{family}"\n[[kernel]]\n{keys}'
        call = getattr(generate_package(text), function)
        return functools.partial(call, **on_device(inputs, gpu.device))

    draw = random.Random(0)
    batches = [[32768], [20000, 0, 9000]]
    batches += [[draw.choice([0, 1, 70, 900, 3000]) for _ in range(size)] for size in (5, 40)]
    return [
        *(
            bound("mla", "mla_decode", spec, mla.make_inputs(spec, lengths, paged=True))
            for spec in MLA
            for lengths in batches
        ),
        *(bound("gemm", "mxfp4_gemm", GEMM, make_case(GEMM, m).arguments) for m in (1, 16, 200)),
        *(
            bound("moe", "mxfp4_moe", MOE, moe.make_inputs(MOE, *moe.route(MOE, n)))
            for n in (3, 32, 300)
        ),
    ]


@contextmanager
def matrix_products(device):
    with torch.cuda.stream(torch.cuda.Stream()):
        matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
        for _ in range(20):
            matrix @ matrix
    yield


def held(multiprocessors, device):
    if torch.version.cuda is None:
        pytest.skip("the kernel that holds multiprocessors is CUDA")
    # A cluster may find no room until the holder ends, so it must not wait to be released.
    return Holder(device, multiprocessors, limit_ms=500)


NEIGHBOURS = {
    "nothing": nullcontext,
    "matrix products": matrix_products,
    "20 held": functools.partial(held, 20),
    "100 held": functools.partial(held, 100),
}


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_two_streams_give_the_bits_of_a_lone_run(gpu, calls, neighbour):
    streams, jobs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for call in calls:
        alone = call()
        torch.cuda.synchronize()
        for stream in streams:
            out, graph = torch.empty_like(alone), torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                call(out=out)
            with torch.cuda.graph(graph, stream=stream):
                call(out=out)
            wrong = torch.zeros((), dtype=torch.int64, device=gpu.device)
            for run in (functools.partial(call, out=out), graph.replay):
                jobs.append((stream, run, out, alone, wrong))

    def run_all():
        for stream, run, out, alone, wrong in jobs:
            with torch.cuda.stream(stream):
                out.fill_(torch.nan)
                run()
                wrong += (out != alone).sum()

    torch.cuda.synchronize()
    run_all()  # Loading a kernel later would wait for the neighbour to end.
    order = random.Random(1)
    for _ in range(ROUNDS):
        order.shuffle(jobs)
        with NEIGHBOURS[neighbour](gpu.device):
            run_all()
            for stream in streams:
                stream.synchronize()
        torch.cuda.synchronize()
    assert [int(wrong) for *_, wrong in jobs] == [0] * len(jobs)
