"""Recording a function's operations without running them, for as long as that is exact.

An operation with a footprint becomes a node. Any other gets real tensors, from `real_values.py`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..interpreter import innermost
from ..ops import FOOTPRINTS, Step, functions, name_of, writes
from ..ops.footprints.windows import Window
from .cones import Windows, reach_of
from .graph import Node
from .real_values import RealValues
from .traced import Memory, Traced

_ABOUT_AUTOGRAD = frozenset(
    [
        *functions("register_hook retain_grad backward detach_ requires_grad_ is_leaf grad"),
        Tensor.data.__set__,  # type: ignore[attr-defined]
        torch.autograd.grad,
        torch.autograd.backward,
    ]
)
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
DECLINED = (TypeError, IndexError, ValueError, RuntimeError)
"""How a rule meets a call that it does not know: a spelling that its signature lacks, an axis that
is not there, an option that it rejects, or torch's refusal of a stand-in."""


class Trace(RealValues):
    """`with Trace(x) as trace: out = fn(trace.input())`.

    Args:
        x: The tensor whose uses are recorded.
        weights: The constants that are differentiated.
        live: Whether `x` is.
    """

    def __init__(self, x: Tensor, weights: Collection[Tensor] = (), live: bool = True) -> None:
        super().__init__(x)
        self.root = Node.of(x.detach(), live)
        self.weights = {id(weight): weight for weight in weights}
        self.open, self.recording = True, True
        self._level = torch_private.transform_level()
        self._autocast_kind = "cpu" if x.device.type == "meta" else x.device.type

    def __enter__(self) -> Any:
        if (context := innermost()) is not None:
            context.trace = self
        return self

    def __exit__(self, *_: object) -> None:
        self.open = False
        if (context := innermost()) is not None:
            context.trace = None

    def input(self) -> Tensor:
        return self._new(self.root, Memory())

    def reach(self, window: Window) -> Windows:
        """For each node, the window outside which no gradient gets to `window` of the input."""
        found = {self.root: window}
        for node in self.nodes:
            if (reached := reach_of(node, found)) is not None:
                found[node] = reached
        return found

    # What a subclass may decide

    def bypassed(self, func: Any, args: Any) -> Any:
        self.give_up(f"`{func}` is called from outside Python, by a script, a hook or a transform")

    def check_context(self, func: Callable[..., Any]) -> None:
        if torch.is_autocast_enabled(self._autocast_kind):
            self.give_up("the function runs under autocast")
        if torch_private.packs_saved_tensors():
            self.give_up("the function runs under `saved_tensors_hooks`")
        if func in _ABOUT_AUTOGRAD or torch_private.transform_level() != self._level:
            self.give_up(f"the function uses autograd itself, through `{name_of(func)}`")

    def step_for(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        rule = FOOTPRINTS.get(func) if self.recording else None
        try:
            return None if rule is None else rule(func, *args, **kwargs)
        except DECLINED:  # the real operation will raise the real error, if there is one
            return None
        except (KeyError, ArithmeticError):
            self.run_real(func, args, kwargs)  # If torch takes these arguments, the bug is ours.
            raise

    def unknown_step(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Step | None:
        return None

    def tracks_gradients(self) -> bool:
        return torch.is_grad_enabled()

    def carries_gradients(self, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point

    def accepts(self, node: Node) -> bool:
        return True

    # Operations

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        asks_for_grad = func is Tensor.requires_grad_ and all([*args[1:], *kwargs.values()])
        if asks_for_grad and args[0].requires_grad:
            return args[0]
        traced = [tensor for tensor in tensors if type(tensor) is Traced]
        if any(tensor.owner is not self for tensor in traced):
            self.give_up("the function takes patch gradients itself")
        current = None not in [self.node_of(tensor) for tensor in traced]
        self.check_context(func)
        if func == _DATA:
            traced[0].memory.raw = True
        step = self.step_for(func, args, kwargs)
        if isinstance(step, Step):
            if current and (result := self.record(step, func, args, kwargs, tensors)) is not None:
                return result
        elif step is not None:
            return step
        written = set(map(id, writes(func, args, kwargs)))
        fixed = [t for t in traced if not t.requires_grad and id(t) not in written]
        if func in FOOTPRINTS and self.recording and 0 < len(fixed) < len(traced):
            # Statistics or weights that the function detached from its input are just constants.
            real = {id(tensor): self.real(tensor, name_of(func)) for tensor in fixed}
            args, kwargs = trees.map_operands(lambda t: real.get(id(t), t), (args, kwargs), Traced)
            return func(*args, **kwargs)
        step = self.unknown_step(func, args, kwargs) if current else None
        result = None if step is None else self.record(step, func, args, kwargs, tensors)
        return self.run_real(func, args, kwargs) if result is None else result

    def record(
        self, step: Step, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Tensor | None:
        operands, step.operands = step.operands, ()
        traced = [operand for operand in operands if type(operand) is Traced]
        constants = [tensor for tensor in tensors if type(tensor) is not Traced]
        if len(traced) + len(constants) != len(tensors) or not all(
            map(self.is_constant, constants)
        ):
            return None
        if step.dtype.is_complex or not step.shape.numel():
            return None
        inputs = [
            t.node if type(t) is Traced else Node.of(t, id(t) in self.weights) for t in operands
        ]
        fed = any([node.live for node in inputs] + [id(t) in self.weights for t in constants])
        tracked, first = self.tracks_gradients(), operands[0]
        in_place = bool(writes(func, args, kwargs))
        live = fed and tracked and self.carries_gradients(step.dtype) and not step.detaches
        keeps_history = in_place or (step.view and not step.detaches and step.shape == first.shape)
        if keeps_history and inputs[0].live and not tracked:
            return None
        if in_place and not (
            type(first) is Traced
            and first is args[0]
            and not first.memory.exposed
            and (first.shape, first.dtype) == (step.shape, step.dtype)
        ):
            return None
        made = (func, *trees.map_operands(lambda tensor: tensor.node, (args, kwargs), Traced))
        node = Node(
            step.shape, step.dtype, self.root.device, live, None, step, inputs, made, in_place
        )
        if not self.accepts(node):
            return None
        self.nodes.append(node)
        for tensor in constants:
            self.constants.add(tensor)
        if not in_place:
            return self._new(node, traced[0].memory if step.view else Memory())
        target = traced[0]
        target.memory.writes += 1
        target.memory.copies.clear()
        target.node, target.writes, target.copy = node, target.memory.writes, None
        return target

    def is_constant(self, tensor: Tensor) -> bool:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            return False
        return tensor.grad_fn is None or not self.crossings([tensor])

    def _new(self, node: Node, memory: Memory) -> Traced:
        tensor = Traced(self, node, memory)
        self._made.append(weakref.ref(tensor))
        return tensor
