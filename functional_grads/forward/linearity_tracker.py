"""Watch one backward pass, show that it is linear in its cotangent, and keep its transpose.

Each tensor that derives from the cotangent has a *shadow*: the same memory, in an autograd graph
of its own in which everything else is a constant. The shadows are made below autograd, so
`once_differentiable`, `no_grad` and `detach` inside a custom `backward` cannot cut them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import trees
from ..ops import writes
from ..torch_private import DispatchMode, autograd_below_dispatch, named_arguments
from .adjoints import RULES, WithTranspose
from .costs import record_cost
from .linearity import SHAPE_ONLY, aten_name, linear_group
from .weak import WeakById

_ESCAPES = frozenset(
    {"numpy", "tolist", "data_ptr", "storage", "untyped_storage", "__array__", "__dlpack__"}
)


class NotLinear(NotImplementedError):
    """Forward mode is not known to equal reverse mode; the message names the operation."""


@dataclass
class _Memory:
    """What is known of a storage that holds something derived from the cotangent."""

    fault: str | None = None  # why its content is not linear: harmless until it reaches a result
    root: Tensor | None = None  # the shadow of all of it, for a buffer filled in place


def memory_of(tensor: Tensor) -> object:
    """An object that the tensor shares with its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _nonzero(value: Any) -> bool:
    if isinstance(value, Tensor):
        return bool(value.ne(0).any())
    return bool(value)


class CotangentTracker(DispatchMode):
    """Follows the cotangent through a backward pass.

    `lenient` differentiates operations that are not linear where they stand, instead of
    holding them against the result.
    """

    def __init__(self, lenient: bool = False) -> None:
        super().__init__()
        self.lenient = lenient
        self.place: str | None = None  # the custom Function whose backward is running
        self.busy = False
        self.escaped = False  # in lenient mode: the cotangent has left torch in this backward
        self._memories = WeakById()
        self._shadows = WeakById()

    def follow(self, tensor: Tensor, shadow: Tensor) -> None:
        """Take `tensor` to be linear in the cotangent, as `shadow`'s graph describes."""
        if (memory := memory_of(tensor)) not in self._memories:
            self._memories[memory] = _Memory()
        self._shadows[tensor] = shadow

    def follows(self, tensor: Tensor) -> bool:
        return memory_of(tensor) in self._memories

    def shadow(self, tensor: Tensor) -> Tensor | None:
        """The shadow of a gradient, or `None` if it is zero for every cotangent."""
        memory = self._memories.get(memory_of(tensor))
        if memory is None:
            if _nonzero(tensor):
                raise NotLinear(self.blame("computes a gradient outside torch's operations"))
            return None
        if memory.fault:
            raise NotLinear(memory.fault)
        if tensor in self._shadows:
            return self._shadows[tensor]
        if memory.root is None or memory.root.dtype != tensor.dtype:
            raise NotLinear(self.blame("reads the memory of its gradient directly"))
        with torch.enable_grad():
            return memory.root.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def blame(self, deed: str) -> str:
        return f"{self.place or 'a gradient hook or backward formula'} {deed}"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        busy, self.busy = self.busy, True
        try:
            return self._dispatch(op, args, kwargs or {})
        finally:
            self.busy = busy

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = aten_name(op)
        followed = [t for t in trees.operands((args, kwargs)) if self.follows(t)]
        if not followed or name in SHAPE_ONLY:
            result = op(*args, **kwargs)
            # A buffer that is filled piece by piece must be seen to start from zero.
            return result.zero_() if "empty" in name and result.layout == torch.strided else result
        arguments = named_arguments(op, args, kwargs)
        written = writes(op, args, kwargs)
        faults = (self._memories[memory_of(t)].fault for t in followed)
        fault = next(filter(None, faults), None) or self._fault(op, arguments, written)
        if fault is None or self.lenient:
            return self._shadowed(op, args, kwargs, written)
        result = op(*args, **kwargs)
        if not trees.operands(result) or torch.Tag.dynamic_output_shape in op.tags:
            raise NotLinear(fault)  # a number or a shape can steer anything that follows
        for tensor in trees.operands(result) + written:
            self._memories[memory_of(tensor)] = _Memory(fault)
        return result

    def _fault(self, op: Any, arguments: dict[str, Any], written: list[Tensor]) -> str | None:
        """Why this call is not linear in the cotangent, if it is not."""
        varying = {
            k for k, value in arguments.items() if any(map(self.follows, trees.operands(value)))
        }
        group = linear_group(op, arguments, varying)
        dtype = arguments.get("dtype") or (written[0].dtype if written else torch.float32)
        through_out = written and written[0] is not next(iter(arguments.values()))
        if group is None or through_out or not (dtype.is_floating_point or dtype.is_complex):
            return self.blame(f"applies `{aten_name(op)}` to its gradient, not known to be linear")
        addends: list[Any] = [_whole(t) for t in written if not self.follows(t) and not _fills(t)]
        for key in group:
            value = arguments.get(key)
            addends += value if isinstance(value, (list, tuple)) else [value]
        if any(_nonzero(a) for a in addends if not (isinstance(a, Tensor) and self.follows(a))):
            return self.blame(f"mixes a constant into its gradient with `{aten_name(op)}`")
        return None

    def _shadowed(self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        def swap(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [swap(item) for item in value]
            if not isinstance(value, Tensor):
                return value
            return self.shadow(value) if self.follows(value) else value.detach()

        with autograd_below_dispatch():
            for buffer in written:
                if not self.follows(buffer):
                    root = buffer.detach() if _fills(buffer) else _whole(buffer)
                    self._memories[memory_of(buffer)] = _Memory(root=root)
                    if _fills(buffer):
                        self._shadows[buffer] = root
            result = _differentiably(op, swap(args), {k: swap(v) for k, v in kwargs.items()})
            record_cost(op, args, result)
        if written:
            if torch.Tag.inplace_view in op.tags:
                op(*args, **kwargs)
            return written[0]
        if isinstance(result, (list, tuple)):
            return type(result)(map(self._released, result))
        return self._released(result)

    def _released(self, shadow: Any) -> Any:
        if not isinstance(shadow, Tensor):
            return shadow
        tensor = shadow.detach()
        if shadow.requires_grad:
            self.follow(tensor, shadow)
        return tensor


def _fills(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()


def _whole(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _differentiably(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = aten_name(op)
    if name == "detach":
        return args[0] if writes(op, args, kwargs) else torch.ops.aten.alias(args[0])
    if name in RULES:
        at = next(i for i, arg in enumerate(args) if isinstance(arg, Tensor) and arg.requires_grad)
        before, cotangent, after = args[:at], args[at], args[at + 1 :]
        outline = cotangent.new_empty(()).expand(cotangent.shape)  # a rule must not hold the graph
        push = RULES[name](op, named_arguments(op, [*before, outline, *after], kwargs))
        if push is not None:
            return WithTranspose.apply(lambda g: op(*before, g, *after, **kwargs), push, cotangent)
    return op(*args, **kwargs)


class Escapes(TorchFunctionMode):
    """Catches the cotangent leaving torch, which no ATen operation would show."""

    def __init__(self, tracker: CotangentTracker) -> None:
        super().__init__()
        self.tracker = tracker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracker, name = self.tracker, getattr(func, "__name__", "")
        if name in _ESCAPES and not tracker.busy and tracker.follows(args[0]):
            if not (tracker.lenient and tracker.place):
                raise NotLinear(tracker.blame(f"takes its gradient out of torch with `.{name}()`"))
            tracker.escaped = True
        return func(*args, **(kwargs or {}))
