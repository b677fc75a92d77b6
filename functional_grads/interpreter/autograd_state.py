"""The caller's switches: the function runs under them, and our own arithmetic does not."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from .. import torch_private


class AutogradState:
    """Autocast, grad mode and the modules' train/eval modes, as they were when a call began."""

    def __init__(self) -> None:
        self.grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        self.autocast = {
            kind: torch.get_autocast_dtype(kind) for kind in torch_private.autocasting()
        }
        # Filled as modules are met. A pass that comes later, for a stream or for the backward
        # pass of a result, then runs the same function whatever has been switched since.
        self.training: dict[tuple[int, ...], tuple[nn.Module, bool]] = {}

    def modules(self) -> list[nn.Module]:
        """Those that the call has met."""
        return list({id(module): module for module, _ in self.training.values()}.values())

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The caller's autocast. Its cache would keep each chunk's weights alive."""
        with ExitStack() as stack:
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            yield


class DefaultAutogradMode:
    """Autocast and inference mode off, and grad mode on unless `grad` is False."""

    def __init__(self, grad: bool = True) -> None:
        self.grad = grad

    def __enter__(self) -> None:
        self.stack = None
        inference, autocast = torch.is_inference_mode_enabled(), torch_private.autocasting()
        if inference or autocast or torch.is_grad_enabled() != self.grad:
            self.stack = ExitStack()
            if inference:
                self.stack.enter_context(torch.inference_mode(False))
            self.stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind in autocast:
                self.stack.enter_context(torch.autocast(kind, enabled=False))

    def __exit__(self, *_: object) -> None:
        if self.stack is not None:
            self.stack.close()
