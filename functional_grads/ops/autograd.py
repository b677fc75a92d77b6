"""A function's own use of autograd. Under `vmap` that happens on the physical tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import private
from ..signals import Again, Unsupported
from .registry import name_of, rule

if TYPE_CHECKING:
    from ..sandbox import Lanes, Sandbox

_T: Any = Tensor  # mypy takes its properties for their values


def _physical(lanes: Lanes, tensor: Tensor) -> tuple[Tensor, int]:
    """The very tensor that autograd records, and its sample axis."""
    physical, axis = private.split_batch_axis(tensor, lanes.level)
    if axis is None or private.level_of(physical) != -1:
        raise Unsupported("`fn` uses autograd on a tensor that the samples share")
    return physical, axis


@rule(_T.requires_grad.__get__)
def requires_grad(box: Sandbox, func: Callable[..., Any], tensor: Tensor) -> Any:
    lanes = box.own_lanes()
    if lanes is None or not lanes.holds(tensor):
        return NotImplemented
    return private.split_batch_axis(tensor, lanes.level)[0].requires_grad


@rule(Tensor.requires_grad_, _T.requires_grad.__set__)
def set_requires_grad(
    box: Sandbox, func: Callable[..., Any], tensor: Tensor, requires_grad: bool = True
) -> Any:
    if isinstance(tensor, nn.Parameter):
        return _switched(box, tensor, requires_grad)
    if (lanes := box.own_lanes()) is None:
        return NotImplemented
    if requires_grad or lanes.holds(tensor):
        with private.OneLevelDown():
            _physical(lanes, tensor)[0].requires_grad_(requires_grad)
    return tensor


def _switched(box: Sandbox, parameter: Tensor, on: bool) -> Tensor:
    """Freeze or thaw a parameter by using a twin of it from now on. Its own flag is the user's."""
    original = box.originals.get(id(parameter), parameter)
    twin = original
    if not on or (type(original) is nn.Parameter and not original.requires_grad):
        twin = nn.Parameter(original) if on else original.detach()
        private.pass_for_parameter(twin)
        box.originals[id(twin)] = original
    box.redirect(parameter, twin)
    return twin


@rule(_T.grad_fn.__get__, _T.is_leaf.__get__)
def is_leaf(box: Sandbox, func: Callable[..., Any], tensor: Tensor) -> Any:
    """A stand-in for a parameter answers as the parameter would."""
    if not isinstance(tensor, nn.Parameter):
        return NotImplemented
    return None if func == _T.grad_fn.__get__ else True


@rule(_T.grad.__get__)
def no_grad_yet(box: Sandbox, func: Callable[..., Any], tensor: Tensor) -> Any:
    """`module.to(...)` asks. Side by side, nothing can have filled it."""
    held = box.lanes is not None and box.lanes.holds(tensor)
    return None if held and isinstance(tensor, nn.Parameter) else NotImplemented


@rule(Tensor.retain_grad)
def retain_grad(box: Sandbox, func: Callable[..., Any], tensor: Tensor) -> Any:
    """Under `vmap` there is nothing to keep: reading `.grad` takes the loop."""
    return None if box.own_lanes() is not None else NotImplemented


@rule(_T.data.__get__)
def data(box: Sandbox, func: Callable[..., Any], tensor: Tensor) -> Any:
    return NotImplemented if private.transform_level() is None else tensor.detach()


@rule(_T.grad_fn.__get__, _T.grad.__get__, _T.grad.__set__, _T.is_leaf.__get__)
@rule(Tensor.numpy, Tensor.__array__, Tensor.register_post_accumulate_grad_hook)
def needs_the_loop(
    box: Sandbox, func: Callable[..., Any], tensor: Tensor, *_: Any, **__: Any
) -> Any:
    """`vmap` would answer these for its wrapper, and not for the sample."""
    lanes = box.lanes
    if lanes is None or box.shared is not None:  # a custom Function runs on plain tensors
        return NotImplemented
    if lanes.holds(tensor) or func in (Tensor.numpy, Tensor.__array__):
        raise Unsupported(f"`fn` uses `{name_of(func)}`")
    return NotImplemented


@rule(Tensor.numpy, Tensor.__array__)
def export(box: Sandbox, func: Callable[..., Any], tensor: Tensor, *_: Any, **__: Any) -> Any:
    if type(tensor) in (Tensor, nn.Parameter):
        box.before_export(tensor)
    return NotImplemented


@rule(Tensor.register_hook)
def register_hook(
    box: Sandbox, func: Callable[..., Any], tensor: Tensor, hook: Callable[[Tensor], Tensor | None]
) -> Any:
    box.hooks.append("register_hook")
    if box.tape is not None and box.tape.weight(tensor) is not None:
        _without_taps(box)  # a tapped use would pass the hook by
    if (lanes := box.own_lanes()) is None:
        return NotImplemented
    physical, axis = _physical(lanes, tensor)

    def on_each(grads: Tensor) -> Tensor:
        own = [grad.clone() for grad in grads.unbind(axis)]
        return torch.stack([grad if (new := hook(grad)) is None else new for grad in own], axis)

    return physical.register_hook(on_each)


@rule(Tensor.backward, torch.autograd.backward)
def backward(box: Sandbox, func: Callable[..., Any], *_: Any, **__: Any) -> Any:
    if box.lanes is not None or box.tape is not None:
        raise Unsupported("`fn` calls `backward`")
    box.guard_gradients()
    return NotImplemented


@rule(torch.autograd.grad)
def grad(
    box: Sandbox,
    func: Callable[..., Any],
    outputs: tuple[Tensor, ...],
    inputs: tuple[Tensor, ...],
    grad_outputs: Any = None,
    **options: Any,
) -> Any:
    lanes = box.own_lanes()
    own_levels = (-1, lanes.level if lanes else -1)
    wrapped = any(isinstance(t, Tensor) and private.level_of(t) not in own_levels for t in inputs)
    if wrapped or (lanes is None and private.transform_level() is not None):
        return NotImplemented  # a `torch.func` transform at work, on wrappers of its own
    if box.rewrite:
        _without_taps(box)
    if lanes is None:
        return NotImplemented
    if options.get("is_grads_batched"):
        raise Unsupported("`fn` calls `torch.autograd.grad` with `is_grads_batched`")
    if grad_outputs is None or isinstance(grad_outputs, Tensor):
        grad_outputs = [grad_outputs] * len(outputs)
    seeds = [
        lanes.unwrap(output.new_ones(()).view_as(output) if seed is None else seed)
        for output, seed in zip(outputs, grad_outputs, strict=True)
    ]
    physical, axes = zip(*(_physical(lanes, tensor) for tensor in inputs), strict=True)
    with private.OneLevelDown():
        found = func(tuple(map(lanes.unwrap, outputs)), physical, seeds, **options)
    return tuple(
        None if tensor is None else private.add_batch_axis(tensor, axis, lanes.level)
        for tensor, axis in zip(found, axes, strict=True)
    )


def _without_taps(box: Sandbox) -> None:
    if not box.habits.differentiates:
        box.habits.differentiates = True
        raise Again
