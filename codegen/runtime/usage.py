"""How an operation uses its tensors, and the checks that follow from that for every operation.

They run once for each kind of call, so `describe` in launcher.cpp must cover all that they read.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .overlap import coincide, overlap, overlaps_itself


@dataclass(frozen=True)
class Usage:
    """The checks take a call's arguments by name."""

    written: tuple[str, ...] = ()
    # For each that takes a result, the input that it may replace, element for element.
    may_be: Mapping[str, str | None] = field(default_factory=dict)
    laid_out: tuple[str, ...] = ()  # Those that are as the argument `layout` says.

    def check(self, arguments: Mapping[str, Any]) -> None:
        self.check_marks(arguments)
        tensors = tensors_among(arguments)
        for name in self.written:
            if name in tensors:
                self._check_written(name, tensors)

    def check_marks(self, arguments: Mapping[str, Any]) -> None:
        """Refuses a tensor that says that its bytes mean something else. Dynamo can follow it."""
        has_layout = self.laid_out and arguments.get("layout") in ("plain", "shuffled")
        for name, tensor in tensors_among(arguments).items():
            if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Negative):
                raise ValueError(
                    f"{name} is a lazily negated view, whose memory holds the opposite sign; "
                    f"pass {name}.resolve_neg()"
                )
            # aiter and the engines tag weights. Copies lose the tag, so none is required.
            if has_layout and (tag := getattr(tensor, "is_shuffled", None)) is not None:
                layout = arguments["layout"] if name in self.laid_out else "plain"
                if bool(tag) != (layout == "shuffled"):
                    raise ValueError(
                        f"{name} has is_shuffled = {tag}, but this call reads it as {layout}"
                    )

    def _check_written(self, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        written = tensors[name]
        if overlaps_itself(written):
            parts = "rows" if written.stride(-1) == 1 else "elements"
            raise ValueError(
                f"{name} is written, but with shape {list(written.shape)} and strides "
                f"{written.stride()} its {parts} overlap"
            )
        for other, tensor in tensors.items():
            if other == name or not overlap(written, tensor):
                continue
            may_be = self.may_be.get(name) == other
            if not (may_be and coincide(written, tensor)):
                remedy = "give it memory of its own" + f", or pass {other} itself" * may_be
                raise ValueError(f"{name} is written, but it overlaps {other}; {remedy}")


def tensors_among(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: one for name, one in arguments.items() if isinstance(one, torch.Tensor)}
