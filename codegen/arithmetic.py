"""Whole-number arithmetic that plans share."""

from .runtime.limits import ceil_div as ceil_div


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
