import torch


def get_rope(head_size, rotary_dim, max_position, base, is_neox_style=True, *args, **kwargs):
    """Only its tables, unscaled. SGLang hands them to the kernels that rotate."""
    rope = torch.nn.Module()
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
    angles = torch.arange(max_position)[:, None, None, None] / base**exponents
    rope.cos_cache, rope.sin_cache = angles.cos().bfloat16(), angles.sin().bfloat16()
    rope.is_neox_style = is_neox_style
    return rope
