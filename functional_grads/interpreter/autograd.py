"""Rules for a function's own use of autograd and of a tensor's storage.

`vmap` would answer these for its wrapper. They are run on the physical tensors, or take the loop.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private, trees
from ..errors import Unsupported, refusable
from ..ops.registry import Func, functions, name_of, rule, spellings
from . import monkeypatches
from .batch import Batch
from .context import Context

_T: Any = Tensor  # mypy takes its properties for their values
_FACTORIES = "zeros ones full rand randn linspace arange zeros_like ones_like full_like rand_like "
_FACTORIES += "randn_like new_zeros new_ones new_full"


def _physical(batch: Batch, tensor: Tensor) -> tuple[Tensor, int]:
    """The very tensor that autograd records, and its sample axis."""
    physical, axis = torch_private.split_batch_axis(tensor, batch.level)
    if axis is None or torch_private.level_of(physical) != -1:
        raise Unsupported("`fn` uses autograd on a tensor that the samples share")
    return physical, axis


@rule(_T.requires_grad.__get__)
def requires_grad(context: Context, func: Func, tensor: Tensor) -> Any:
    batch = context.own_batch()
    if batch is None or not batch.holds(tensor):
        return NotImplemented
    return torch_private.split_batch_axis(tensor, batch.level)[0].requires_grad


@rule(Tensor.requires_grad_, _T.requires_grad.__set__)
def set_requires_grad(
    context: Context, func: Func, tensor: Tensor, requires_grad: bool = True
) -> Any:
    if isinstance(tensor, nn.Parameter):
        return _switched(context, tensor, requires_grad)
    if requires_grad and not (leaf := torch_private.innermost(tensor)).requires_grad:
        context.new_leaves[id(leaf)] = leaf
    if (batch := context.own_batch()) is None:
        return NotImplemented
    if requires_grad or batch.holds(tensor):
        with torch_private.OneLevelDown():
            _physical(batch, tensor)[0].requires_grad_(requires_grad)
    return tensor


@rule(torch.asarray, torch.tensor, Tensor.new_tensor, *functions(_FACTORIES))
def made_with_requires_grad(context: Context, func: Func, *args: Any, **kwargs: Any) -> Any:
    """`requires_grad=` would be set on `vmap`'s wrapper, and not on the samples' tensor."""
    if (asked := kwargs.pop("requires_grad", None)) is None:
        return NotImplemented
    if func is torch.asarray and not asked:
        args, kwargs = trees.map_operands(Tensor.detach, (args, kwargs))
        return context.run(func, *args, **kwargs)
    if not asked:
        return NotImplemented
    result, batch = context.run(func, *args, **kwargs), context.own_batch()
    if batch is None or batch.holds(result):
        return context.run(Tensor.requires_grad_, result)
    context.new_leaves[id(result)] = result
    with torch_private.OneLevelDown():
        return result.requires_grad_()


def _switched(context: Context, parameter: Tensor, on: bool) -> Tensor:
    """Freeze or thaw a parameter by using a twin of it from now on. Its own flag is the user's."""
    original = context.stand_ins.originals.get(id(parameter), parameter)
    twin = original
    if not on or (type(original) is nn.Parameter and not original.requires_grad):
        twin = nn.Parameter(original) if on else original.detach()
        torch_private.pass_for_parameter(twin)
        context.stand_ins.originals[id(twin)] = original
    context.redirect(parameter, twin)
    return twin


@rule(_T.grad_fn.__get__, _T.is_leaf.__get__)
def is_leaf(context: Context, func: Func, tensor: Tensor) -> Any:
    """A stand-in for a parameter answers as the parameter would."""
    if not isinstance(tensor, nn.Parameter):
        return NotImplemented
    return None if func == _T.grad_fn.__get__ else True


@rule(_T.grad.__get__)
def no_grad_yet(context: Context, func: Func, tensor: Tensor) -> Any:
    """`module.to(...)` asks. Side by side, nothing can have filled it."""
    held = context.batch is not None and context.batch.holds(tensor)
    return None if held and isinstance(tensor, nn.Parameter) else NotImplemented


@rule(Tensor.retain_grad)
def retain_grad(context: Context, func: Func, tensor: Tensor) -> Any:
    """Under `vmap` there is nothing to keep: reading `.grad` takes the loop."""
    return None if context.own_batch() is not None else NotImplemented


@rule(_T.data.__get__)
def data(context: Context, func: Func, tensor: Tensor) -> Any:
    return NotImplemented if torch_private.transform_level() is None else tensor.detach()


@rule(_T.grad_fn.__get__, _T.grad.__get__, _T.grad.__set__, _T.is_leaf.__get__)
@rule(Tensor.numpy, Tensor.__array__, Tensor.register_post_accumulate_grad_hook)
def needs_the_loop(context: Context, func: Func, tensor: Tensor, *_: Any, **__: Any) -> Any:
    """`vmap` would answer these for its wrapper, and not for the sample."""
    batch = context.batch
    if batch is None or context.stand_ins.shared is not None:  # as inside a custom Function
        return NotImplemented
    if batch.holds(tensor) or func in (Tensor.numpy, Tensor.__array__):
        raise Unsupported(f"`fn` uses `{name_of(func)}`")
    return NotImplemented


@rule(Tensor.numpy, Tensor.__array__)
def export(context: Context, func: Func, tensor: Tensor, *_: Any, **__: Any) -> Any:
    if type(tensor) in (Tensor, nn.Parameter):
        context.stand_ins.before_export(tensor)
    return NotImplemented


@rule(Tensor.register_hook)
def register_hook(
    context: Context, func: Func, tensor: Tensor, hook: Callable[[Tensor], Tensor | None]
) -> Any:
    context.hooks.append("register_hook")
    if context.tape is not None and context.tape.weight(tensor) is not None:
        context.flags.require("differentiates")  # a tapped use would pass the hook by
    if context.tape is not None and context.tape.small:
        context.flags.require("hooks_tensors")
    if (batch := context.own_batch()) is None:
        return NotImplemented
    physical, axis = _physical(batch, tensor)

    def on_each(grads: Tensor) -> Tensor:
        own = [grad.clone() for grad in grads.unbind(axis)]
        return torch.stack([grad if (new := hook(grad)) is None else new for grad in own], axis)

    return physical.register_hook(on_each)


@rule(Tensor.backward, torch.autograd.backward)
def backward(context: Context, func: Func, *_: Any, **__: Any) -> Any:
    if context.batch is not None or context.tape is not None:
        raise Unsupported("`fn` calls `backward`")
    context.modules.protect_gradients()
    return NotImplemented


@rule(torch.autograd.grad)
def grad(
    context: Context,
    func: Func,
    outputs: tuple[Tensor, ...],
    inputs: tuple[Tensor, ...],
    grad_outputs: Any = None,
    **options: Any,
) -> Any:
    batch = context.own_batch()
    own_levels = (-1, batch.level if batch else -1)
    wrapped = any(
        isinstance(t, Tensor) and torch_private.level_of(t) not in own_levels for t in inputs
    )
    if wrapped or (batch is None and torch_private.transform_level() is not None):
        return NotImplemented  # a `torch.func` transform at work, on wrappers of its own
    if context.vmap_safe:
        context.flags.require("differentiates")
    if batch is None:
        return NotImplemented
    if options.get("is_grads_batched"):
        raise Unsupported("`fn` calls `torch.autograd.grad` with `is_grads_batched`")
    if grad_outputs is None or isinstance(grad_outputs, Tensor):
        grad_outputs = [grad_outputs] * len(outputs)
    seeds = [
        batch.unwrap(output.new_ones(()).view_as(output) if seed is None else seed)
        for output, seed in zip(outputs, grad_outputs, strict=True)
    ]
    physical, axes = zip(*(_physical(batch, tensor) for tensor in inputs), strict=True)
    with torch_private.OneLevelDown(), refusable():
        found = func(tuple(map(batch.unwrap, outputs)), physical, seeds, **options)
    return tuple(
        None if tensor is None else torch_private.add_batch_axis(tensor, axis, batch.level)
        for tensor, axis in zip(found, axes, strict=True)
    )


@rule(torch_private.custom_function_call)
def aliased_function(context: Context, func: Func, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Under a transform, we see a Function even through an alias such as `gelu = Gelu.apply`."""
    if getattr(function, "is_ours", False) or monkeypatches.is_applying(function):
        return NotImplemented
    context.flags.require("patches")
    with context.watching():
        return monkeypatches.apply_function(function, *args, **kwargs)


# Storage


@rule(Tensor.stride)
def stride(context: Context, func: Func, *_: Any, **__: Any) -> Any:
    context.reads_strides = True
    return NotImplemented


@rule(*spellings("as_strided as_strided_ as_strided_copy"))
def as_strided(context: Context, func: Func, input: Tensor, *_: Any, **__: Any) -> Any:
    """`as_strided` goes by storage, so each sample needs its own stretch. Batching and taps may
    also change a layout, which only a function that asks for the strides will notice."""
    if (batch := context.batch) is None:
        if context.tape is not None and not (context.reads_strides or input.is_contiguous()):
            raise Unsupported(f"`fn` gives `{name_of(func)}` fixed strides")
        return NotImplemented
    if batch.count > 1 and 0 in torch_private.innermost(input).stride():
        raise Unsupported(f"`fn` calls `{name_of(func)}` on a weight")
    if batch.holds(input):
        physical = batch.unwrap(input).detach()
        pairs = zip(physical.shape[1:], physical.stride()[1:], strict=True)
        if batch.count > 1 and physical.stride(0) <= sum((n - 1) * step for n, step in pairs):
            raise Unsupported(f"`fn` calls `{name_of(func)}` where samples are interleaved")
        if not (context.reads_strides or physical[0].is_contiguous()):
            raise Unsupported(f"`fn` gives `{name_of(func)}` fixed strides")
    return NotImplemented


@rule(Tensor.detach_, torch.detach_)
def detach_(context: Context, func: Func, tensor: Tensor) -> Any:
    batch = context.own_batch()
    if torch_private.level_of(tensor) > 1:
        # In place, only the innermost transform would stop.
        context.redirect(tensor, tensor.detach())
    if batch is None or not batch.holds(tensor):
        return NotImplemented
    physical, _ = torch_private.split_batch_axis(tensor, batch.level)
    with torch_private.OneLevelDown():
        physical.detach_()
    return tensor


@rule(_T.data.__set__)
def set_data(context: Context, func: Func, tensor: Tensor, value: Tensor) -> Any:
    batch = context.batch
    if batch is None or not (batch.holds(tensor) or batch.holds(value)):
        return NotImplemented
    alike = tensor.shape == value.shape and tensor.dtype == value.dtype
    if batch is not context.own_batch() or not alike:
        raise Unsupported("`fn` gives `Tensor.data` another shape or dtype")
    if not batch.holds(tensor):
        context.stand_ins.spread(tensor, "Tensor.data")
    physical, axis = torch_private.split_batch_axis(tensor, batch.level)
    assert axis is not None
    values = batch.unwrap(value.detach()).movedim(0, axis)
    with torch_private.OneLevelDown():
        if torch_private.transform_level() is not None:
            raise Unsupported("`fn` sets `Tensor.data` inside another transform")
        if not values.is_set_to(physical):  # as after `tensor.data *= mask`
            physical.data = torch.empty_like(physical).copy_(values)
    return None
