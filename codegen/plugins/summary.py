"""Tells the engine's log what is served and what is left: once after warm-up, then only news."""

import logging
import re
import textwrap
from collections.abc import Iterable

import torch

_SHAPE = re.compile(r"[\[(][\d, ]+[\])]")  # Reasons that differ only in these are one reason.


class Summary:
    def __init__(self, logger: logging.Logger) -> None:
        self.logger = logger
        self.hooked: list[str] = []
        self.served: dict[str, set[str]] = {}  # Kernels, by operation.
        self.left: dict[tuple[str, str], str] = {}
        self._is_logged = False

    def serve(self, operation: str, kernels: Iterable[str]) -> None:
        known = self.served.setdefault(operation, set())
        for kernel in sorted(set(kernels) - known):
            known.add(kernel)
            if self._is_logged:
                self._log(f"wavesmith now serves {operation}: {kernel}")

    def leave(self, operation: str, reason: str, *, is_fault: bool = False) -> None:
        """A fault, such as a failed build, is a warning at once and on every rank."""
        key = operation, _SHAPE.sub("", reason)
        if key in self.left:
            return
        self.left[key] = reason
        if is_fault:
            self.logger.warning("wavesmith leaves %s to the engine: %s", operation, reason)
        elif self._is_logged:
            self._log(f"wavesmith leaves {operation} to the engine: {reason}")

    def log(self, *notes: str) -> None:
        if self._is_logged:
            return
        self._is_logged = True
        lines = [f"serves {name}: {k}" for name, ks in self.served.items() for k in sorted(ks)]
        lines += [f"leaves {name}: {reason}" for (name, _), reason in self.left.items()]
        seen = {*self.served, *(name for name, _ in self.left)}
        if idle := [name for name in dict.fromkeys(self.hooked) if name not in seen]:
            lines.append(f"not called yet: {', '.join(idle)}")
        items = (textwrap.indent(line, "      ")[4:] for line in (*lines, *notes))
        self._log("\n".join(["wavesmith, after warm-up:", *items]))

    def _log(self, text: str) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_first = not distributed or torch.distributed.get_rank() == 0
        self.logger.log(logging.INFO if is_first else logging.DEBUG, "%s", text)
