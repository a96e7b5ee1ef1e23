def get_hip_quant(kind):
    """For groups of 128."""
    return lambda *args, **kwargs: globals()["per_group_quant_hip"](*args, **kwargs)
