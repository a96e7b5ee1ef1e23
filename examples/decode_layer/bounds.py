"""How far the layer may be from float32 arithmetic on the same weights, derived from its formats.

Rounding a vector of normal values adds noise with a relative size that the format fixes. Roundings
are independent, so their variances add along a path, and a random matrix passes them on unchanged.
"""

import math

from .model import Model

# Relative variances: 0.18 x 4^-p with p significant bits. MXFP4's is for blocks of normal values.
_VARIANCES = {"none": 0, "bf16": 0.0017**2, "fp8_e4m3": 0.027**2, "mxfp4": 0.115**2}
_BF16 = _VARIANCES["bf16"]
_SWIGLU = 2.1  # silu(g) u passes on the variance of both of its factors.

MARGIN = 1.3  # Of a limit over the expected error, for a sample of a few tokens.


def attention_error(m: Model, ranks: int) -> float:
    """The expected relative L2 error of what attention adds to the stream."""
    widened = _BF16 * (m.weights == "fp8_e4m3")  # kv_b_proj's values are then not exact in bf16.
    cached = _projection(m) + _BF16 + _VARIANCES[m.kv_dtype]
    query = 2 * _projection(m) + _BF16 + widened
    # An error in a score is a relative one in its probability, and scores spread this much.
    score_variance = m.sm_scale**2 * (m.nope_dim + m.rope_dim)
    values = cached + 2 * _BF16 + widened + _projection(m) + _BF16 * (ranks - 1)
    return math.sqrt(score_variance * (query + cached) + values)


def experts_error(m: Model, ranks: int, attention_share: float) -> float:
    """The same for the experts. Attention is `attention_share` of their input's norm."""
    operand = _BF16 + _VARIANCES[m.activations]
    x = _BF16 + (attention_share * attention_error(m, ranks)) ** 2 + operand
    return math.sqrt(_SWIGLU * x + operand + _BF16 * ranks)


def missed_share(m: Model) -> float:
    """The most of the reference's top-k that the indexer should miss, if it keeps at least 1 in 5.

    Noise of s times the logits' spread exchanges under 0.6 s of them. It comes from the FP8
    queries and keys and from their projections, and the ReLU leaves 1.5 times its variance.
    """
    return 0.6 * math.sqrt(1.5 * (3 * _projection(m) + 2 * _VARIANCES["fp8_e4m3"]))


def _projection(m: Model) -> float:
    """Its input is rounded, and its result."""
    return max(_VARIANCES[m.activations], _BF16) + _BF16
