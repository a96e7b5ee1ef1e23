"""How a checkpoint stores each layer's weights, from its `quantization_config`."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..errors import as_toml
from .config import Config
from .layers import Experts, Linear


@dataclass(frozen=True)
class Mxfp4:
    method: str  # The `quant_method`, by which an engine pads and shuffles.
    activations: str = ""  # "mxfp4", another of Quark's dtypes, or "" if they are not quantised.


@dataclass(frozen=True)
class Fp8Blocks:
    """FP8 weights with a scale for each 128 x 128, and activations quantised as they come."""


@dataclass(frozen=True)
class Unquantized:
    pass


@dataclass(frozen=True)
class NotOurs:
    reason: str


Format = Mxfp4 | Fp8Blocks | Unquantized | NotOurs
FormatOf = Callable[[int, Linear | Experts], Format]  # Of a layer's index, and one of its parts.

# Checkpoints and engines put the layers of one model under any of these.
_ROOTS = ("model.layers", "layers")
_NESTED_ROOTS = (
    "language_model.model.layers",
    "model.language_model.layers",
    "language_model.layers",
    "model.layers",
)
_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
_SGLANG_NAMES = {"fused_qkv_a_proj": "fused_qkv_a_proj_with_mqa"}


def quantization_of(whole: Config, text: Config) -> Config:
    """`text` is the language model's part of `whole`, or all of it."""
    return (whole if whole.get("quantization_config", dict) else text).child("quantization_config")


def read_formats(config: Config, text: Config) -> FormatOf:
    """`config` is the `quantization_config`."""
    method = config.get("quant_method", str).lower()
    roots = _NESTED_ROOTS if text.prefix else _ROOTS
    if "global_quant_config" in config.values and method != "quark":
        raise config.error("quant_method", 'the keys beside it are Quark\'s, so use "quark"')
    if method == "quark":
        return _quark(config, roots).format_of
    if method == "fp8":
        by_name = _Fp8(config, roots).format_of
        if text.get("expert_dtype", str) != "fp4":
            return by_name
        return lambda index, x: Mxfp4(method) if isinstance(x, Experts) else by_name(index, x)
    if method == "mxfp4":
        return lambda index, layer: Mxfp4(method) if isinstance(layer, Experts) else Unquantized()
    other = NotOurs(f"the quant_method is {as_toml(method)}, and we read fp8, mxfp4 and quark")
    return lambda index, layer: other if config.values else Unquantized()


class _Patterns:
    """Names of modules: whole ones, globs, and `re:` expressions that match from the left.

    Lists hold tens of thousands of whole names, so those are looked up and not tried in turn.
    """

    def __init__(self, config: Config, key: str, patterns: Iterable[str]) -> None:
        self._places: dict[str, int] = {}
        self._expressions: list[tuple[int, re.Pattern[str]]] = []
        for place, pattern in enumerate(patterns):
            if pattern.startswith("re:") or "*" in pattern:
                source = pattern[3:] if pattern.startswith("re:") else fnmatch.translate(pattern)
                try:
                    self._expressions.append((place, re.compile(source)))
                except re.error as error:
                    raise config.error(key, f"{as_toml(pattern)} is invalid: {error}") from None
            else:  # The experts are one module to an engine, so naming one names them all.
                self._places.setdefault(re.sub(r"(?<=\.experts)\..*", "", pattern), place)

    def first(self, names: Sequence[str]) -> int | None:
        """The place in the list of the first that matches any of `names`."""
        places = [self._places[name] for name in names if name in self._places]
        places += [place for place, one in self._expressions if any(map(one.match, names))]
        return min(places, default=None)


class _ByName:
    """A format for most modules, with exceptions by their names."""

    def __init__(self, config: Config, roots: Sequence[str], default: Format, exclude: str) -> None:
        self._config, self._roots, self._default = config, roots, default
        self._excluded = _Patterns(config, exclude, config.items(exclude, str))
        overrides = config.child("layer_quant_config")
        self._overridden = _Patterns(config, "layer_quant_config", overrides.values)
        self._overrides = [_scheme(overrides.child(name)) for name in overrides.values]
        self._keys = exclude + " and layer_quant_config" * bool(self._overrides)

    def format_of(self, index: int, layer: Linear | Experts) -> Format:
        """A pattern may name the engine's fused module, or else each of the checkpoint's parts."""
        parent, _, own = f"{index}.{layer.name}".rpartition(".")
        fused = (f"{parent}.{own}", f"{parent}.{_SGLANG_NAMES.get(own, own)}")
        parts = (
            [f"{own}.0.{x}" for x in _EXPERT_PARTS] if isinstance(layer, Experts) else layer.parts
        )
        if self._excluded.first(self._names(*fused)) is not None:
            return self._named(*fused) or self._default
        found = {self._named(f"{parent}.{part}") for part in parts}
        if found <= {None}:
            return self._named(*fused) or self._default
        formats = {one or self._default for one in found}
        if len(formats) > 1:
            remedy = (
                f"{', '.join(parts)} in layers.{parent} differ in format, but engines fuse them"
            )
            raise self._config.error(self._keys, remedy)
        return formats.pop()

    def _named(self, *modules: str) -> Format | None:
        names = self._names(*modules)
        if self._excluded.first(names) is not None:
            return Unquantized()
        place = self._overridden.first(names)
        return None if place is None else self._overrides[place]

    def _names(self, *modules: str) -> list[str]:
        return [f"{root}.{module}" for root in self._roots for module in modules]


class _Fp8(_ByName):
    def __init__(self, config: Config, roots: Sequence[str]) -> None:
        default: Format = Fp8Blocks()
        if (block := config.items("weight_block_size", int)) != [128, 128]:
            scales = f"blocks of {block}" if block else "one scale for a tensor or a channel"
            default = NotOurs(f"its FP8 has {scales}, and our products take blocks of [128, 128]")
        elif config.get("activation_scheme", str).lower() == "static":
            default = NotOurs("its activations have static scales, and ours are dynamic")
        if (name := config.get("fmt", str).lower() or "e4m3").removesuffix("fn") != "e4m3":
            why = "fnuz is gfx942's FP8" if name.endswith("fnuz") else "no engine serves this FP8"
            raise config.error("fmt", f'{why}; gfx950 takes "e4m3"')
        key = "ignored_layers" if config.get("ignored_layers", list) else "modules_to_not_convert"
        super().__init__(config, roots, default, key)

    def _names(self, *modules: str) -> list[str]:
        """Any run of a name's parts stands for it, such as `self_attn` or `layers.0.mlp`."""
        paths = [name.split(".") for name in super()._names(*modules)]
        ends = (itertools.combinations(range(len(path) + 1), 2) for path in paths)
        return [".".join(x[a:b]) for x, pairs in zip(paths, ends, strict=True) for a, b in pairs]


def _quark(config: Config, roots: Sequence[str]) -> _ByName:
    if not config.get("global_quant_config", dict):
        raise config.error("global_quant_config", "missing, and a Quark checkpoint needs it")
    return _ByName(config, roots, _scheme(config.child("global_quant_config")), "exclude")


def _scheme(config: Config) -> Format:
    weights, activations = _dtype(config, "weight"), _dtype(config, "input_tensors")
    if weights == "mxfp4":
        return Mxfp4("quark", activations)
    if not weights:
        return Unquantized()
    return NotOurs(f"Quark stores it as {weights}, and of Quark's formats we read MXFP4")


def _dtype(config: Config, key: str) -> str:
    """Of a quantised tensor. Quark gives a list where it quantises in stages, as for NVFP4."""
    stages = config.values.get(key)
    if isinstance(stages, list) and stages:
        config = Config(config.file, {key: stages[0]}, config.prefix)
    tensor = config.child(key)
    if not tensor.values:
        return ""
    dtype, group = tensor.get("dtype", str), tensor.values.get("group_size")
    if dtype != "fp4":
        return as_toml(dtype)
    is_mx = group == 32 and tensor.values.get("scale_format", "e8m0") == "e8m0"
    return "mxfp4" if is_mx else '"fp4" under other scales'
