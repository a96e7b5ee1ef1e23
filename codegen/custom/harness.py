"""What `verify`, `report`, `bench` and `tune` run for a family with a `reference.py`."""

import dataclasses
import functools
import importlib
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..errors import UserError, located
from ..family import Kernel, Workload
from ..harness.accuracy import Measurement
from ..harness.benchmark import Benchmark
from ..harness.guard import writable
from ..harness.machine import on_device
from ..harness.package import import_file
from ..simulator import Fault, ToolchainError, simulate
from ..targets import Target
from .comparison import compare, compare_mutated, poisoned, spread_out, writes_around
from .entries import Tensor
from .family import CustomSpec, make_family
from .manifest import Manifest


def small_workload(spec: CustomSpec) -> Workload:
    return make_family(spec.manifest, ()).workload()


def covering_workloads(kernel: Kernel, like: Sequence[Workload] = ()) -> list[Workload]:
    """The sizes' defaults, and those that each variant names."""
    variants = kernel.spec.manifest.variants.values()
    named = [kernel.family.workload(**one.verify) for one in variants if one.verify]
    return [small_workload(kernel.spec), *named]


def check(
    package: ModuleType, spec: CustomSpec, workload: Workload, device: torch.device
) -> Iterator[Measurement]:
    """With every input, without each optional one, without them all, and with each flag turned."""
    manifest, arguments = spec.manifest, _arguments(spec, workload)
    parameters = manifest.parameters.items()
    givers = {one.given_by for name, one in parameters if vars(spec)[name] != one.default}
    present = _applicable(spec, arguments)
    optional = tuple(
        name
        for name, tensor in manifest.inputs.items()
        if tensor.optional and name not in givers and present[name] is not None
    )
    cases: dict[str, dict[str, Any]] = {
        f", no {' or '.join(absent)}" if absent else "": dict.fromkeys(absent)
        for absent in [(), *((name,) for name in optional), optional]
    }
    for flag in manifest.flags:
        cases[f", {'not ' * arguments[flag]}{flag}"] = {flag: not arguments[flag]}
    for case, changes in cases.items():
        call = _applicable(spec, arguments | changes)
        values = vars(spec) | vars(workload) | _options(manifest, call)
        if not changes or all(formula.value(values) for formula in manifest.requires):
            for each in _check_call(package, spec, values, call, device, lends_outputs=not changes):
                yield dataclasses.replace(each, metric=each.metric + case)


def prepare(
    package: ModuleType, spec: CustomSpec, workload: Workload, device: torch.device
) -> Benchmark:
    function = getattr(package, spec.manifest.name)
    arguments = _applicable(spec, _arguments(spec, workload))
    compulsory_bytes = _touched_bytes(package, spec, workload, arguments)
    return Benchmark(functools.partial(function, **on_device(arguments, device)), compulsory_bytes)


def search_space(
    spec: CustomSpec, workloads: Sequence[Workload], target: Target
) -> Mapping[str, Sequence[object]]:
    return {name: hint.options for name, hint in spec.manifest.hints.items()}


def _options(manifest: Manifest, arguments: Mapping[str, Any]) -> dict[str, bool]:
    """What a condition may name, besides the variables."""
    given = {name: arguments[name] is not None for name in manifest.inputs}
    return given | {name: arguments[name] for name in manifest.flags}


def _applicable(spec: CustomSpec, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments`, with None for each input that this spec or this call has no place for."""
    manifest, kept = spec.manifest, dict(arguments)
    for name, parameter in manifest.parameters.items():
        is_dtype = parameter.type_name == "str"  # Then a given input may show the default too.
        if parameter.given_by and not is_dtype and vars(spec)[name] == parameter.default:
            kept[parameter.given_by] = None
    for name, tensor in manifest.inputs.items():
        if tensor.when and not tensor.when.value(vars(spec) | _options(manifest, kept)):
            kept[name] = None
    return kept


def _check_call(
    package: ModuleType,
    spec: CustomSpec,
    values: Mapping[str, Any],
    arguments: Mapping[str, Any],
    device: torch.device,
    lends_outputs: bool,
) -> Iterator[Measurement]:
    manifest, expected = spec.manifest, _expected(spec, arguments)
    outputs = {k: v for k, v in manifest.outputs.items() if not v.when or v.when.value(values)}
    lent = {
        name: poisoned(_shape(output, values), _dtype(output, values))
        for name, output in outputs.items()
        if lends_outputs and output.strided
    }
    placed = {**arguments, **lent}
    for number, (name, tensor) in enumerate(manifest.operands.items(), start=1):
        if placed.get(name) is not None:
            placed[name] = spread_out(placed[name], tensor, number, device)
            if name in lent or name in manifest.mutable:
                writable(placed[name])
    actual = _as_tuple(getattr(package, manifest.name)(**placed))
    for (name, output), ours in zip(outputs.items(), actual, strict=True):
        _require_shape(f"{manifest.reference}: reference's {name}", expected[name], ours.shape)
        yield compare(name, output, output.canonical_dtype(values), ours.cpu(), expected[name])
        if name in lent:
            yield Measurement(f"{name}, stray writes", writes_around(placed[name]), 0)
    for name, mutable in manifest.mutable.items():
        if (before := arguments[name]) is not None:
            _require_shape(
                f"{manifest.reference}: reference's {name}", expected[name], before.shape
            )
            dtype = mutable.canonical_dtype(values)
            yield from compare_mutated(name, mutable, dtype, before, placed[name], expected[name])


def _expected(spec: CustomSpec, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What the reference makes of the outputs and the mutable inputs."""
    manifest, path = spec.manifest, spec.manifest.reference
    widened = {name: _widen(value) for name, value in arguments.items()}
    with _users_code(path):
        reference = _import_reference(path).reference
        wanted = inspect.signature(reference).parameters
        parameters = {name: value for name, value in vars(spec).items() if name in wanted}
        results = reference(**widened | parameters)
    results = tuple(results) if isinstance(results, tuple | list) else (results,)
    names = [*manifest.outputs, *manifest.mutable]
    if len(results) != len(names):
        raise UserError(f"{path}: reference gave {len(results)} results; return {', '.join(names)}")
    return dict(zip(names, results, strict=True))


def _touched_bytes(
    package: ModuleType, spec: CustomSpec, workload: Workload, arguments: Mapping[str, Any]
) -> int:
    """Indices and writes in place may reach only part of a tensor, which takes a run to tell."""
    manifest, values = spec.manifest, vars(spec) | vars(workload)
    indexes = any(_dtype(t, values) in (torch.int32, torch.int64) for t in manifest.inputs.values())
    if indexes or manifest.mutable:
        # A GPU's machine may lack clang, and its specs gfx950. `report` has its own say on a fault.
        with suppress(ToolchainError, ValueError, Fault):
            with simulate(package, checks=(), distinct=True) as session:
                getattr(package, manifest.name)(**arguments)
            return sum(launch.distinct_bytes or 0 for launch in session.launches)
    values |= _options(manifest, arguments)
    tensors: list[Tensor] = [one for name, one in manifest.inputs.items() if values[name]]
    tensors += [one for one in manifest.outputs.values() if not one.when or one.when.value(values)]
    return sum(math.prod(_shape(t, values)) * _dtype(t, values).itemsize for t in tensors)


def _arguments(spec: CustomSpec, workload: Workload) -> dict[str, Any]:
    """Those of one call, on the CPU: what `make_inputs` gives, and normal noise for the rest."""
    manifest, path = spec.manifest, spec.manifest.reference
    values = {name: (vars(spec) | vars(workload))[name] for name in manifest.variables}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with _users_code(path):
            given = dict(getattr(_import_reference(path), "make_inputs", lambda **_: {})(**values))
        tensors: dict[str, torch.Tensor | None] = {}
        applicable = _applicable(spec, dict.fromkeys([*manifest.inputs, *manifest.flags], True))
        for name, tensor in manifest.inputs.items():
            dtype, shape = _dtype(tensor, values), _shape(tensor, values)
            if name not in given and applicable[name] is None:
                tensors[name] = None
                continue
            if name not in given and not dtype.is_floating_point:
                raise UserError(f"{path}: {name} holds integers, so make_inputs must return it")
            value = given.pop(name) if name in given else torch.randn(shape)
            _require_shape(f"{path}: make_inputs' {name}", value, shape)
            tensors[name] = value.to(dtype).clone(memory_format=torch.contiguous_format)
    scalars = {name: given.pop(name, scalar.default) for name, scalar in manifest.scalars.items()}
    if given:
        raise UserError(f"{path}: make_inputs gave {next(iter(given))}, which is not an input")
    return tensors | scalars | {name: values[name] for name in manifest.keywords}


@functools.cache
def _import_reference(path: Path) -> ModuleType:
    """A user's becomes a package, so that it can import its neighbours relatively."""
    if path.name != "reference.py":
        return importlib.import_module(f"..references.{path.stem}", __package__)
    module = import_file(path.parent.resolve() / path.name)
    if not hasattr(module, "reference"):
        raise UserError(f"{path} must define the function `reference`")
    return module


@contextmanager
def _users_code(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        folder = path.parent.resolve()
        raise located(error, lambda file: Path(file).is_relative_to(folder), path) from None


def _require_shape(subject: str, value: object, shape: Sequence[int]) -> None:
    if not isinstance(value, torch.Tensor) or list(value.shape) != list(shape):
        found = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
        raise UserError(f"{subject} is {found}, but family.toml declares a tensor {list(shape)}")


def _shape(tensor: Tensor, values: Mapping[str, object]) -> list[int]:
    return [size.evaluate(values) for size in tensor.shape]


def _dtype(tensor: Tensor, values: Mapping[str, object]) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, tensor.element(values).torch)
    return dtype


def _widen(value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return value.double() if value.is_floating_point() else value.clone()


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return () if result is None else result if isinstance(result, tuple) else (result,)
