"""The layers that one rank holds, and the blocks of them that architectures are made of.

Names are the checkpoint's, below `model.layers.N`. Projections are fused as both engines fuse them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .config import Config


@dataclass(frozen=True)
class Linear:
    name: str
    n: int
    k: int
    parts: tuple[str, ...] = ()  # The checkpoint's projections, if it fuses several.
    divided_k: str = ""  # The key whose size the ranks divide into `k`, if they do.
    shared_expert: bool = False
    bias: bool = False
    never_quantized: bool = False


@dataclass(frozen=True)
class Experts:
    name: str
    count: int
    top_k: int
    hidden: int
    intermediate: int
    divided_k: str  # The key whose size the ranks divide into `intermediate`.
    swiglu: bool = False  # GPT-OSS's activation, with its biases. Otherwise SiLU.
    limit: float = 0  # Where gate and up are clamped, if they are.
    weights_input: bool = False  # Whether the router's weight multiplies x, and not the result.
    shared: int = 0  # How many shared experts have been fused into these.


@dataclass(frozen=True)
class Mla:
    name: str
    heads: int
    kv_lora_rank: int
    rope_dim: int
    sparse: bool = False


@dataclass(frozen=True)
class Norm:
    """An RMSNorm, with or without a residual. It has the format of the layer that it feeds."""

    name: str
    width: int
    linear: Linear | None = None  # That layer, if an engine may quantise for it here.
    second_width: int = 0  # Of MLA's KV latent, beside the query's.
    sparse: bool = False


@dataclass(frozen=True)
class Latents:
    """The steps around MLA: two absorbed products, RoPE and the write to the cache."""

    name: str
    linear: Linear  # Whose weights are absorbed.
    attention: Mla
    nope_dim: int
    value_dim: int
    neox: bool


@dataclass(frozen=True)
class Indexer:
    """What chooses the tokens for sparse attention."""

    name: str
    heads: int
    head_dim: int
    top_k: int
    neox: bool


@dataclass(frozen=True)
class Router:
    name: str
    experts: int
    top_k: int
    renormalize: bool
    scoring: str = "softmax"
    biased: bool = False
    groups: int = 0  # 0 if the architecture has no such thing.
    kept_groups: int = 0


@dataclass(frozen=True)
class Other:
    """An operation for which we have no family."""

    name: str
    what: str


Layer = Linear | Experts | Mla | Norm | Latents | Indexer | Router | Other


@dataclass(frozen=True)
class Rank:
    """A model's sizes, as one of `tp` ranks sees them."""

    config: Config
    tp: int
    ep: bool

    @property
    def hidden(self) -> int:
        return self.config.size("hidden_size")

    def share(self, key: str, times: int = 1) -> int:
        size = self.config.size(key) * times
        if size % self.tp:
            raise self.config.error(key, f"--tp {self.tp} does not divide it")
        return size // self.tp

    def kv_heads(self) -> int:
        """Ranks that outnumber the KV heads each copy one."""
        key = "num_key_value_heads"
        if self.config.values.get(key, 0) is None:
            return self.share("num_attention_heads")
        return 1 if self.tp % self.config.size(key) == 0 else self.share(key)

    def head_dim(self) -> int:
        if self.config.values.get("head_dim", 0) is None:
            return self.hidden // self.config.size("num_attention_heads")
        return self.config.size("head_dim")


Block = Callable[[Rank], Iterator[Layer]]


def gqa(rank: Rank) -> Iterator[Layer]:
    queries = rank.share("num_attention_heads") * rank.head_dim()
    gates = queries * rank.config.get("attn_output_gate", bool)
    width = queries + gates + 2 * rank.kv_heads() * rank.head_dim()
    parts, biased = ("q_proj", "k_proj", "v_proj"), rank.config.get("attention_bias", bool)
    yield Linear("self_attn.qkv_proj", width, rank.hidden, parts, bias=biased)
    yield Other("self_attn", "grouped-query attention")
    biased = rank.config.get("o_proj_bias", bool)
    yield Linear("self_attn.o_proj", rank.hidden, queries, (), "num_attention_heads", bias=biased)


def mla(rank: Rank) -> Iterator[Layer]:
    config, hidden, heads = rank.config, rank.hidden, rank.share("num_attention_heads")
    latent, rope = config.size("kv_lora_rank"), config.count("qk_rope_head_dim")
    nope, values = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    sparse = config.values.get("index_topk") is not None
    if q_rank := config.count("q_lora_rank"):
        parts = ("q_a_proj", "kv_a_proj_with_mqa")
        yield Linear("self_attn.fused_qkv_a_proj", q_rank + latent + rope, hidden, parts)
        queries = Linear("self_attn.q_b_proj", heads * (nope + rope), q_rank)
        yield Norm("self_attn.q_a_layernorm and kv_a_layernorm", q_rank, queries, latent, sparse)
        yield queries
    else:
        yield Linear("self_attn.kv_a_proj_with_mqa", latent + rope, hidden)
        yield Norm("self_attn.kv_a_layernorm", latent)
        yield Linear("self_attn.q_proj", heads * (nope + rope), hidden)
    yield (expansion := Linear("self_attn.kv_b_proj", heads * (nope + values), latent))
    if sparse:
        yield from _indexer(rank)
    attention = Mla("self_attn", heads, latent, rope, sparse)
    neox = config.values.get("rope_interleave") is False
    yield Latents("self_attn's latents", expansion, attention, nope, values, neox)
    yield attention
    yield Linear("self_attn.o_proj", hidden, heads * values, divided_k="num_attention_heads")


def _indexer(rank: Rank) -> Iterator[Layer]:
    """Every rank has all of it."""
    config, name = rank.config, "self_attn.indexer"
    heads, width = config.size("index_n_heads"), config.size("index_head_dim")
    yield Linear(f"{name}.wq_b", heads * width, config.size("q_lora_rank"))
    yield Linear(f"{name}.wk", width, rank.hidden)
    yield Linear(f"{name}.weights_proj", heads, rank.hidden, never_quantized=True)
    neox = not config.get("indexer_rope_interleave", bool)
    yield Indexer(name, heads, width, config.size("index_topk"), neox)


def compressed_attention(rank: Rank) -> Iterator[Layer]:
    """DeepSeek-V4's."""
    config, hidden = rank.config, rank.hidden
    q_rank, width = config.size("q_lora_rank"), config.size("head_dim")
    index_width = config.size("index_n_heads") * config.size("index_head_dim")
    yield Linear("attn.fused_wqa_wkv", q_rank + width, hidden, ("wq_a", "wkv"))
    yield Linear("attn.wq_b", rank.share("num_attention_heads") * width, q_rank)
    yield Linear("attn.indexer.wq_b", index_width, q_rank)
    yield Other("attn", "compressed sparse attention")
    yield Other("attn.wo_a", "batched products")
    outputs = rank.share("o_groups") * config.size("o_lora_rank")
    yield Linear("attn.wo_b", hidden, outputs, divided_k="o_groups")


def gated_delta_net(rank: Rank) -> Iterator[Layer]:
    """The linear attention of Qwen3-Next and Qwen3.5."""
    hidden, heads = rank.hidden, rank.share("linear_num_value_heads")
    keys = rank.share("linear_num_key_heads") * rank.config.size("linear_key_head_dim")
    values = heads * rank.config.size("linear_value_head_dim")
    parts = ("in_proj_qkv", "in_proj_z")
    yield Linear("linear_attn.in_proj_qkvz", 2 * (keys + values), hidden, parts)
    yield Linear("linear_attn.in_proj_ba", 2 * heads, hidden, ("in_proj_b", "in_proj_a"))
    yield Other("linear_attn", "linear attention")
    yield Linear("linear_attn.out_proj", hidden, values, divided_k="linear_num_value_heads")


@dataclass(frozen=True)
class Mlp:
    """A gated MLP. `width` and `times` are keys, and its width is their product."""

    name: str = "mlp"
    width: str = "intermediate_size"
    times: str = ""
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    shared_expert: bool = False

    def __call__(self, rank: Rank) -> Iterator[Layer]:
        times = rank.config.count(self.times) if self.times else 1
        if self.shared_expert and not (times and rank.config.count(self.width)):
            return
        width, hidden = rank.share(self.width, times), rank.hidden
        gate, up, down = self.projections
        shared = self.shared_expert
        yield Linear(f"{self.name}.gate_up_proj", 2 * width, hidden, (gate, up), "", shared)
        yield Linear(f"{self.name}.{down}", hidden, width, (), self.width, shared)


Gate = Callable[[Rank, str, int, int], Iterator[Layer]]  # Of its name, the experts and top-k.


def softmax_gate(rank: Rank, name: str, experts: int, top_k: int) -> Iterator[Layer]:
    biased = rank.config.get("router_bias", bool)
    yield Linear(name, experts, rank.hidden, bias=biased, never_quantized=True)
    yield Router(f"{name}'s top-k", experts, top_k, rank.config.get("norm_topk_prob", bool))


def grouped_gate(rank: Rank, name: str, experts: int, top_k: int) -> Iterator[Layer]:
    """DeepSeek's."""
    config = rank.config
    yield Linear(name, experts, rank.hidden, never_quantized=True)
    biased = config.get("topk_method", str) == "noaux_tc"
    scoring = "sigmoid" if biased else config.get("scoring_func", str) or "softmax"
    groups = config.count("n_group") or 1, config.count("topk_group") or 1
    renormalize = config.get("norm_topk_prob", bool)
    yield Router(f"{name}'s top-k", experts, top_k, renormalize, scoring, biased, *groups)


def own_gate(rank: Rank, name: str, experts: int, top_k: int) -> Iterator[Layer]:
    yield Other(name, "this model's way of routing")


@dataclass(frozen=True)
class Moe:
    """Routed experts. `count` and `width` are keys."""

    count: str
    width: str = "moe_intermediate_size"
    name: str = "mlp.experts"
    shared: Mlp | None = None
    swiglu: bool = False
    weights_input: bool = False
    gate: Gate = softmax_gate
    gate_name: str = "gate"

    def __call__(self, rank: Rank) -> Iterator[Layer]:
        config, total = rank.config, rank.config.size(self.count)
        # Expert parallelism divides the experts, and tensor parallelism each one's width.
        count = rank.share(self.count) if rank.ep else total
        width = config.size(self.width) if rank.ep else rank.share(self.width)
        top_k = config.size("num_experts_per_tok", most=total)
        yield from self.gate(rank, self.name.replace("experts", self.gate_name), total, top_k)
        options = (self.swiglu, config.number("swiglu_limit"), self.weights_input)
        yield Experts(self.name, count, top_k, rank.hidden, width, self.width, *options)
        if self.shared:
            yield from self.shared(rank)
