"""A model as it will be served: what one rank holds of each layer, and in which format."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..arithmetic import round_up
from ..schema import Dtype, Invalid
from .architectures import ARCHITECTURES, Architecture, identify
from .config import Config, read_config
from .formats import Format, FormatOf, Unquantized, quantization_of, read_formats
from .layers import Experts, Latents, Layer, Linear, Norm, Rank

_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Options:
    """How the engine is started, and which of its calls are wanted."""

    engine: str
    tp: int = 1
    ep: bool = False
    kv_dtype: str = "auto"
    draft_tokens: int = 0
    shared_experts: str = "auto"
    quantized_only: bool = False

    def changed(self) -> dict[str, object]:
        """The optional ones that are set."""
        optional = list(vars(self).items())[2:]
        return {key: value for key, value in optional if value != getattr(Options, key)}

    def __str__(self) -> str:
        given = {"engine": self.engine, "tp": self.tp, **self.changed()}
        flags = (f"--{key.replace('_', '-')} {value}" for key, value in given.items())
        return " ".join(flag.removesuffix(" True") for flag in flags)


@dataclass(frozen=True)
class Part:
    layer: Layer
    format: Format | None  # Of its weights, or of those of its `linear`. Else None.


@dataclass(frozen=True)
class Model:
    name: str  # Of its architecture.
    architecture: Architecture
    config: Config  # Of the language model.
    options: Options
    dtype: str
    method: str  # The checkpoint's `quant_method`.
    depth: int
    layers: tuple[tuple[Part, ...], ...]  # With those that draft tokens, if any do; then the head.

    @property
    def kv_dtype(self) -> str:
        return self.dtype if self.options.kv_dtype == "auto" else self.options.kv_dtype

    @property
    def ep(self) -> bool:
        return self.options.ep and self.options.tp > 1

    @property
    def sizes(self) -> dict[str, int]:
        """Enough to tell it from the others of its architecture."""
        keys = {"channels": "hidden_size", "heads": "num_attention_heads"}
        if moe := self.architecture.moe:
            keys["experts"] = moe.count
        return {noun: self.config.size(key) for noun, key in keys.items()}

    def __str__(self) -> str:
        return f"{self.name} with {', '.join(f'{n} {noun}' for noun, n in self.sizes.items())}"


def read_model(path: Path, options: Options) -> Model:
    whole = read_config(path)
    config = whole.child("text_config") if whole.get("text_config", dict) else whole
    name = identify(config)
    architecture = ARCHITECTURES[name]
    config = config.with_defaults(architecture.defaults)
    if config.get("hidden_act", str) not in ("", "silu") and architecture.moe:
        raise config.error("hidden_act", 'the experts of this architecture take only "silu"')
    depth = config.size("num_hidden_layers", most=_MOST_LAYERS)
    drafts = options.draft_tokens and config.number("num_nextn_predict_layers")
    quantization = quantization_of(whole, config)
    rank, format_of = Rank(config, options.tp, options.ep), read_formats(quantization, config)
    layers = tuple(
        tuple(_parts(architecture, rank, index, format_of))
        for index in range(depth + min(int(drafts), _MOST_LAYERS))
    )
    layers += (tuple(_head(rank)),)
    method = quantization.get("quant_method", str).lower()
    return Model(name, architecture, config, options, _dtype(config, whole), method, depth, layers)


def _parts(
    architecture: Architecture, rank: Rank, index: int, format_of: FormatOf
) -> Iterator[Part]:
    for layer in architecture.layers(rank, index):
        owner = layer.linear if isinstance(layer, Norm | Latents) else layer
        if isinstance(owner, Linear) and owner.never_quantized:
            yield Part(layer, Unquantized())
        elif isinstance(owner, Linear | Experts):
            yield Part(layer, format_of(index, owner))
        else:
            yield Part(layer, None)


def _head(rank: Rank) -> Iterator[Part]:
    """Both engines pad the vocabulary to a multiple of 64."""
    if rank.config.values.get("vocab_size") is not None:
        rows = round_up(rank.config.size("vocab_size"), 64) // rank.tp
        yield Part(Linear("lm_head", rows, rank.hidden), Unquantized())


def _dtype(*configs: Config) -> str:
    """Engines serve float32, and a checkpoint that names no dtype, in 16 bits: we take bf16."""
    for config in configs:
        for key in ("dtype", "torch_dtype"):
            if name := config.get(key, str):
                try:
                    return "fp16" if Dtype("bf16", "fp16", "fp32").parse(name) == "fp16" else "bf16"
                except Invalid:
                    raise config.error(key, 'use "bfloat16", "float16" or "float32"') from None
    return "bf16"
