"""The functions of `aiter_compat`, with a module for each kind of operation."""
