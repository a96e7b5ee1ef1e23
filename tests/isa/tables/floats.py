"""Floating-point VALU instructions (ISA 12.7 to 12.11), with denormals kept as clang has it."""

import math
from fractions import Fraction

import numpy as np

from ..row import Row
from .bits import ORDERS, clamp

UNARY, BINARY, TERNARY = "f32 = f32", "f32 = f32 f32", "f32 = f32 f32 f32"
PAIRS = "f32x2 = f32x2 f32x2"
SMALLEST_NORMAL = 2.0**-126
TESTS = {**ORDERS, "lg": lambda a, b: a < b or a > b}


def signed_order(value):
    return value, math.copysign(1, value)  # -0 is below +0


def minimum(*values):
    return min((v for v in values if not math.isnan(v)), key=signed_order, default=math.nan)


def maximum(*values):
    return max((v for v in values if not math.isnan(v)), key=signed_order, default=math.nan)


def median(a, b, c):
    if any(map(math.isnan, (a, b, c))):
        return minimum(a, b, c)
    top = maximum(a, b, c)
    return maximum(b, c) if top == a else maximum(a, c) if top == b else maximum(a, b)


def propagating(function):
    return lambda *values: math.nan if any(map(math.isnan, values)) else function(*values)


def fma(a, b, c):
    """a * b is exact in float64. Rounding the sum to odd leaves only the rounding to float32."""
    total = a * b + c
    if not math.isfinite(total):
        return total
    lost = Fraction(a * b) + Fraction(c) - Fraction(total)
    is_even = math.frexp(total)[0] * 2**53 % 2 == 0
    return math.nextafter(total, math.copysign(math.inf, lost)) if lost and is_even else total


def unit_clamp(value):
    return 0.0 if math.isnan(value) or value <= 0 else min(value, 1.0)


def transcendental(name, function):
    """These are good to 1 ULP and flush denormals."""

    def flush(value):
        return math.copysign(0, value) if abs(value) < SMALLEST_NORMAL else value

    return Row(f"v_{name}_f32", UNARY, lambda a: flush(function(np.float64(flush(a)))), ulps=1)


def is_of_class(value, classes):
    if math.isnan(value):
        return classes >> 1 & 1  # the samples' NaNs are quiet
    size = abs(value)
    rank = (size > 0) + (size >= SMALLEST_NORMAL) + (size == math.inf)
    return classes >> (5 - rank if math.copysign(1, value) < 0 else 6 + rank) & 1


def comparisons():
    for name, test in TESTS.items():
        yield Row(f"v_cmp_{name}_f32", "vcc = f32 f32", test)
        yield Row(f"v_cmp_n{name}_f32", "mask = f32 f32", lambda a, b, f=test: not f(a, b))
    yield Row("v_cmp_u_f32", "vcc = f32 f32", lambda a, b: math.isnan(a) or math.isnan(b))
    yield Row("v_cmp_o_f32", "vcc = f32 f32", lambda a, b: not (math.isnan(a) or math.isnan(b)))
    yield Row("v_cmp_gt_f32", "mask = |f32| -f32", lambda a, b: abs(a) > -b)
    yield Row("v_cmp_class_f32", "mask = f32 u32", is_of_class)


def mixed(source, high):
    """One source is a half: op_sel_hi says which, and op_sel takes it from the upper 16 bits."""
    flags = "[{},{},{}]".format(*(int(n == source) for n in range(3)))
    signature = "f32 = " + " ".join("f16x2" if n == source else "f32" for n in range(3))

    def function(*values):
        return fma(*(value[high] if n == source else value for n, value in enumerate(values)))

    return Row(
        "v_fma_mix_f32", signature, function, f"op_sel:{flags} " * high + f"op_sel_hi:{flags}"
    )


def packed(name, function, arity):
    signature = "f32x2 =" + " f32x2" * arity
    yield Row(f"v_pk_{name}_f32", signature, lambda *pairs: list(map(function, *pairs)))
    rest = ",0" * (arity - 1)
    yield Row(
        f"v_pk_{name}_f32",
        signature,
        lambda a, *others: [function(x, *(pair[0] for pair in others)) for x in (a[1], -a[0])],
        f"op_sel:[1{rest}] op_sel_hi:[0{rest}] neg_hi:[1{rest}]",
    )


ROWS = [
    *comparisons(),
    *packed("add", lambda a, b: a + b, 2),
    *packed("mul", lambda a, b: a * b, 2),
    *packed("fma", fma, 3),
    Row("v_pk_mul_f32", "f32x2 = f32x2 #0.5", lambda a: [a[0] / 2, a[1] / 2], "op_sel_hi:[1,0]"),
    Row("v_pk_add_f32", PAIRS, lambda a, b: [a[0] - b[0], a[1] + b[1]], "neg_lo:[0,1]"),
    Row("v_add_f32", BINARY, lambda a, b: a + b),
    Row("v_add_f32", "f32 = -|f32| -f32", lambda a, b: -abs(a) - b),
    Row("v_add_f32", BINARY, lambda a, b: unit_clamp(a + b), "clamp"),
    Row("v_sub_f32", BINARY, lambda a, b: a - b),
    Row("v_subrev_f32", BINARY, lambda a, b: b - a),
    Row("v_mul_f32", BINARY, lambda a, b: a * b),
    Row("v_mul_f32", BINARY, lambda a, b: unit_clamp(a * b), "clamp"),
    Row("v_fma_f32", TERNARY, fma),
    Row("v_fma_f32", TERNARY, lambda a, b, c: unit_clamp(fma(a, b, c)), "clamp"),
    Row("v_fmac_f32", "+f32 = f32 f32", lambda d, a, b: fma(a, b, d)),
    *(mixed(source, high) for source in range(3) for high in (0, 1)),
    Row("v_fmamk_f32", "f32 = f32 #0x40e00000 f32", lambda a, c: fma(a, 7.0, c)),
    Row("v_fmaak_f32", "f32 = f32 f32 #0x40e00000", lambda a, b: fma(a, b, 7.0)),
    Row("v_cndmask_b32", "f32 = -f32 |f32| mask", lambda a, b, c: abs(b) if c else -a),
    Row("v_min_f32", BINARY, minimum),
    Row("v_max_f32", BINARY, maximum),
    Row("v_min3_f32", TERNARY, minimum),
    Row("v_max3_f32", TERNARY, maximum),
    Row("v_med3_f32", TERNARY, median),
    Row("v_minimum3_f32", TERNARY, propagating(minimum)),
    Row("v_maximum3_f32", TERNARY, propagating(maximum)),
    Row("v_trunc_f32", UNARY, np.trunc),
    Row("v_floor_f32", UNARY, np.floor),
    Row("v_ceil_f32", UNARY, np.ceil),
    Row("v_rndne_f32", UNARY, np.rint),
    Row("v_ldexp_f32", "f32 = f32 i32", lambda a, b: math.ldexp(a, clamp(b, -400, 400))),
    Row("v_frexp_mant_f32", UNARY, lambda a: math.frexp(a)[0]),
    Row("v_frexp_exp_i32_f32", "i32 = f32", lambda a: math.frexp(a)[1]),
    transcendental("exp", np.exp2),
    transcendental("log", np.log2),
    transcendental("rcp", np.reciprocal),
    transcendental("rcp_iflag", np.reciprocal),
    transcendental("sqrt", np.sqrt),
    transcendental("rsq", lambda a: 1 / np.sqrt(a)),
]
