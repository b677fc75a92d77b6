"""Running a call's function under a mode of our own, and leaving the call as it is."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from ...interpreter import Context
from ..call import Problem


def with_function(call: Problem, fn: Callable[..., Any]) -> Problem:
    """A copy of `call` that evaluates `fn`. The call itself still learns the outputs' layout."""
    twin = copy.copy(call)
    vars(twin).update(fn=fn, outputs=call.outputs)
    return twin


def run_under(
    mode: TorchFunctionMode, context: Context, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`fn(*args, **kwargs)`, inside `Context.call`, from which a wrapper hides `fn`'s module."""
    if isinstance(owner := getattr(fn, "__self__", fn), nn.Module):
        context.meet(owner)
    with mode:
        return fn(*args, **kwargs)
