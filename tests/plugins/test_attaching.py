"""The entry points, on small imitations of the engines. `make engines` has the real ones."""

import importlib
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch

import generated
from codegen.errors import UserError
from codegen.plugins import for_sglang, for_vllm, hooks
from codegen.plugins.router import StrictError
from codegen.plugins.settings import read_settings

# A later vLLM, which applies weights in another way, and a later aiter, without mla_gluon.
LATER = {
    "vllm/envs.py": "environment_variables = {}\nVLLM_BATCH_INVARIANT = False",
    "vllm/model_executor/kernels/linear.py": """
class AiterMxfp4LinearKernel:
    def apply_weights(self, layer, x, bias=None): ...
def is_aiter_found_and_supported(): return True
def gemm_with_dynamic_quant(x): ...
_POSSIBLE_MXFP4_KERNELS = {"rocm": [AiterMxfp4LinearKernel]}
""",
    "vllm/v1/worker/gpu_worker.py": "class Worker:\n def compile_or_warm_up_model(self): return 7",
    "vllm/model_executor/layers/utils.py": "",
    "vllm/model_executor/layers/fused_moe/router/gate_linear.py": "",
    "vllm/_custom_ops.py": "",
    "aiter/mla.py": "",
    "aiter/fused_moe.py": "def fused_moe(hidden_states, gate_mode=None): return 'theirs'",
}


@pytest.fixture
def later_engine(tmp_path, monkeypatch):
    for name, text in LATER.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    monkeypatch.setattr(hooks._WATCHER, "callbacks", {})
    monkeypatch.setenv("WAVESMITH_PLUGIN", "1")
    monkeypatch.setenv("WAVESMITH_SPECS", str(tmp_path / "specs"))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("vllm", "aiter")]:
        del sys.modules[name]
    for_vllm.register.cache_clear()
    for_sglang.register.cache_clear()


def test_without_the_variable_the_entry_points_import_nothing(request):
    root = request.config.rootpath
    groups = tomllib.loads((root / "pyproject.toml").read_text())["project"]["entry-points"]
    assert set(groups) == {"vllm.general_plugins", "sglang.srt.plugins"}
    targets = [group["wavesmith"].removeprefix("wavesmith.") for group in groups.values()]
    script = f"""import pkgutil, sys
for target in {targets}: pkgutil.resolve_name(target)()
print(*sorted(m for m in sys.modules if m.split(".")[0] not in sys.stdlib_module_names))"""
    environment = {k: v for k, v in os.environ.items() if k != "WAVESMITH_PLUGIN"}
    output = subprocess.check_output([sys.executable, "-Sc", script], cwd=root, env=environment)
    assert output.split() == [b"__main__", b"codegen", b"codegen.plugins"]


def test_an_engine_whose_hooks_differ_keeps_its_kernels(later_engine, caplog):
    for_vllm.register()
    assert "aiter" not in sys.modules
    assert "WAVESMITH_PLUGIN" in sys.modules["vllm.envs"].environment_variables
    registry = importlib.import_module("vllm.model_executor.kernels.linear")
    assert registry._POSSIBLE_MXFP4_KERNELS["rocm"] == [registry.AiterMxfp4LinearKernel]
    importlib.import_module("aiter.mla")
    assert importlib.import_module("aiter.fused_moe").fused_moe(torch.ones(1, 8)) == "theirs"
    worker = importlib.import_module("vllm.v1.worker.gpu_worker").Worker()
    assert worker.compile_or_warm_up_model() == 7
    for words in (
        "leaves linear: its hooks differ from those of vLLM 0.33.0: AiterMxfp4LinearKernel.apply_",
        "there is no module aiter.ops.triton.gluon.mla_gluon",
        "has no attribute 'mla_decode_fwd'",
        "leaves fused_moe: w1 and w2 are not marked",
    ):
        assert words in caplog.messages[-1]


def test_in_strict_mode_such_an_engine_does_not_start(later_engine, monkeypatch):
    monkeypatch.setenv("WAVESMITH_PLUGIN", "strict")
    for_vllm.register()
    with pytest.raises(StrictError, match="hooks differ"):
        importlib.import_module("vllm.model_executor.kernels.linear")
    with pytest.raises(SystemExit, match="hooks differ from those of SGLang"):
        for_sglang.register()


def test_without_aiter_there_is_one_warning(later_engine, tmp_path, caplog):
    shutil.rmtree(tmp_path / "aiter")
    for_vllm.register()
    (warning,) = caplog.messages
    assert "aiter is not installed" in warning and not hooks._WATCHER.callbacks


@pytest.mark.parametrize(("ranks", "mask", "true"), [(1, None, 64), (8, None, 128), (8, [1], 64)])
def test_vllms_doubled_padding_is_halved(later_engine, tmp_path, ranks, mask, true):
    world = f"def get_tensor_model_parallel_world_size(): return {ranks}"
    (tmp_path / "vllm/distributed.py").write_text(world)
    head = "def fused_moe(hidden_states, w1, w2, topk_weight, topk_ids, mask, intermediate_pad)"
    (tmp_path / "aiter/fused_moe.py").write_text(f"{head}: return intermediate_pad")
    for_vllm.register()
    fused_moe = importlib.import_module("aiter.fused_moe").fused_moe
    assert fused_moe(*[torch.ones(1, 8)] * 5, mask, intermediate_pad=128) == true


def test_a_fingerprint_sees_code_and_not_layout(monkeypatch):
    monkeypatch.setattr(hooks.inspect, "getsource", str)
    texts = (
        "def f(x): return x.T",
        "def f(\n  x,\n):  # Hm.\n  return (x.T)",
        "def f(x): return x",
    )
    first, same, other = map(hooks.fingerprint, texts)
    assert first == same != other


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("WAVESMITH_PLUGIN", "strikt", "is 'strikt'; expected 0 or 1 or strict"),
        ("WAVESMITH_ALL_SIZES", "some", "is 'some'; expected 0 or 1"),
        ("WAVESMITH_PACKAGE", "specs", "holds no generated package"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=f"{name} .*{message}"):
        read_settings()


@pytest.mark.parametrize("plugin", [for_vllm, for_sglang])
def test_aiter_compat_has_every_function_that_is_hooked(plugin):
    names = {path.rpartition(".")[2] for path in plugin.AITER_FUNCTIONS}
    assert names <= set(vars(generated.aiter_compat))
