import torch


def make_inputs(rows, width, **others):
    return {"x": torch.randint(9, [rows, width])}


def reference(x, bias, unit, keep_sums, biased):
    sums = x.sum(1, keepdim=True) * (1 if unit is None else unit)
    return sums.sum(0) + (bias if biased else 0), sums if keep_sums else None
