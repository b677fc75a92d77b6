"""Operations in which each element depends on the same element of the operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private, trees
from .registry import (
    Context,
    Func,
    footprint,
    functions,
    in_place_forms,
    rule,
    rule_for_weights,
    writes,
)
from .steps import Cut, Step, Tensors, aligned, broadcast, lifted
from .taps import Function, WithBackward, known_weight, shares_forward

_LINEAR = "add sub subtract rsub __rsub__ __radd__ neg negative"
_SCALING = "mul multiply __rmul__ div divide true_divide __truediv__"
_PRODUCTS = frozenset(functions("mul multiply __rmul__"))
_OTHERS = """
    abs absolute acos acosh addcdiv addcmul asin asinh atan atan2 atanh ceil celu clamp clamp_max
    clamp_min clip copysign cos cosh elu erf erfc erfinv exp exp2 expit expm1 floor floor_divide
    fmax fmin fmod frac gelu hardshrink hardsigmoid hardswish hardtanh hypot leaky_relu lerp log
    log10 log1p log2 logaddexp logit logsigmoid masked_fill maximum minimum mish nan_to_num pow
    reciprocal relu6 remainder round rsqrt selu sgn sigmoid sign silu sin sinc sinh softplus
    softshrink softsign sqrt square tan tanh tanhshrink threshold trunc where xlogy
    angle complex polar __pow__ __rpow__ __rdiv__ __rtruediv__ __floordiv__ __mod__
    eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ isfinite isinf isnan
    logical_and logical_not logical_or logical_xor __and__ __or__ __xor__ __invert__
"""
_ADDITIONS = frozenset(functions("add __radd__"))
_ALWAYS_LINEAR = frozenset(functions(_LINEAR))
_LINEAR_IN_ONE = frozenset(functions(_SCALING))

OUT_OF_PLACE = in_place_forms(f"{_LINEAR} {_SCALING} {_OTHERS} relu")
OUT_OF_PLACE |= {Tensor.__ipow__: Tensor.pow, Tensor.__itruediv__: Tensor.div}
"""The in-place operations that we know, each with the one that returns a new tensor."""


@footprint(f"{_LINEAR} {_SCALING} {_OTHERS}", *OUT_OF_PLACE)
def pointwise(func: Func, *args: Any, **kwargs: Any) -> Step | None:
    if "out" in kwargs or (func is torch.where and len(args) + len(kwargs) == 1):
        return None
    func = OUT_OF_PLACE.get(func, func)
    if func in _ADDITIONS and len(args) == 2 and not kwargs and _alike(*args):
        return _Sum(args, args[0].shape, [aligned(args[0].ndim)] * 2, torch.add, linear=True)
    if kwargs.get("inplace"):
        kwargs["inplace"] = False
    values, names = [*args, *kwargs.values()], list(kwargs)
    # Beside others, a tensor with no axes promotes dtypes as a number does, so it stays one.
    places = [i for i, value in enumerate(values) if isinstance(value, Tensor)]
    places = [i for i in places if values[i].ndim] or places
    operands = [values[place] for place in places]
    if not operands:
        return None
    for place in places:
        values[place] = None
    positional, ndim = len(args), max(operand.ndim for operand in operands)

    def run(*crops: Tensor) -> Tensor:
        given = list(values)
        for place, crop in zip(places, crops, strict=True):
            given[place] = lifted(crop, ndim)
        return func(*given[:positional], **dict(zip(names, given[positional:], strict=True)))

    if any(isinstance(value, Tensor) and not is_plain(value) for value in values):
        return None
    shapes = [operand.shape for operand in operands]
    shape = broadcast_shape(shapes)
    with torch.no_grad():
        dtype = run(*[probe(operand, ndim) for operand in operands]).dtype
    uniform = all(o.dtype == dtype and s == shape for o, s in zip(operands, shapes, strict=True))
    linear = uniform and (
        func in _ALWAYS_LINEAR or (func in _LINEAR_IN_ONE and places == [0] and not names)
    )
    links = [broadcast(own, shape) for own in shapes]
    step = Step(operands, shape, links, run, dtype=dtype, linear=linear)
    if func in _PRODUCTS or func in _ALWAYS_LINEAR:
        step.linear_in = range(len(places))
    elif func in _LINEAR_IN_ONE and places[0] == 0 and not names:
        step.linear_in = (0,)
    return step


def _alike(a: Any, b: Any) -> bool:
    both = isinstance(a, Tensor) and isinstance(b, Tensor)
    return both and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def probe(tensor: Tensor, ndim: int) -> Tensor:
    return torch.empty((0,) + (1,) * ndim, dtype=tensor.dtype, device=tensor.device)


def broadcast_shape(shapes: Sequence[Any]) -> torch.Size:
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    scalar = torch.empty((), device="cpu")
    return torch.broadcast_tensors(*[scalar.expand(shape) for shape in shapes])[0].shape


class _Sum(Step):
    mixes, takes_complex = (), True

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        return [grad] * len(wanted)


class _ReLU(Step):
    mixes, fresh = (), True

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        return [torch.ops.aten.threshold_backward.default(grad, crops[0], 0)]

    def overwrite(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        if len(grad) < len(crops[0]):
            return self.backward(grad, crops, cut, wanted)
        return [torch.ops.aten.threshold_backward.grad_input(grad, crops[0], 0, grad_input=grad)]


@footprint("relu relu_")
def relu(func: Any, input: Tensor, inplace: bool = False) -> Step:
    return _ReLU([input], input.shape, [aligned(input.ndim)], torch.relu)


def identity(input: Tensor, *, view: bool) -> Step:
    return _Sum([input], input.shape, [aligned(input.ndim)], _same, linear=True, view=view, work=0)


def _same(crop: Tensor) -> Tensor:
    return crop


@footprint("positive")
def itself(func: Any, input: Tensor) -> Tensor:
    return input


@footprint("prelu")
def prelu(func: Any, input: Tensor, weight: Tensor) -> Tensor:
    slope = weight.view(-1, *[1] * (input.ndim - 2))
    return torch.where(input > 0, input, slope * input)


@footprint("glu")
def glu(func: Any, input: Tensor, dim: int = -1) -> Tensor | None:
    if input.shape[dim] % 2:
        return None
    value, gate = input.chunk(2, dim)
    return value * gate.sigmoid()


@rule(F.gelu, F.silu, F.mish, F.softplus)
def activation(context: Context, func: Func, *args: Any, **options: Any) -> Any:
    """For many cotangents: the slope is worked out once."""
    if len(args) != 1 or not shares_forward(context, *args) or writes(func, args, options):
        return NotImplemented
    context.freeze(args, "an activation's input")  # through `.data`, that would change the slope
    with torch_private.outside_transforms():
        x = torch_private.innermost(args[0]).detach().requires_grad_()
        out = func(x, **options)
        (slope,) = torch.autograd.grad(out, x, torch.ones_like(out))
    return WithBackward.apply([out], lambda grads: [grads * slope], *args)


# Copies, casts and constants. A cast of a weight is still that weight.


@rule_for_weights(*functions("to contiguous float half bfloat16 double"))
def cast_of_weight(context: Context, func: Func, *args: Any, **kwargs: Any) -> Any:
    weight = known_weight(context, args, kwargs)
    if weight is None:
        return NotImplemented
    value = func(weight.value, *args[1:], **kwargs)
    if value is weight.value:
        return args[0]
    if value.device != weight.value.device or not value.is_floating_point():
        return NotImplemented
    # A view of the copy, for each sample: copying the expanded weight would cost a row each.
    result = _Copied.of(context, args[0], value)
    context.tape.track(result, weight._replace(value=value))
    context.freeze([value], "a cast of a weight")
    return result


class _Copied(Function):
    """`value`, which is a copy of `source`, standing for it in the graph."""

    @staticmethod
    def of(context: Context, source: Tensor, value: Tensor) -> Tensor:
        if (batch := context.batch) is None:
            return _Copied.apply(source, [value])
        physical = batch.unwrap(source)
        with torch_private.OneLevelDown():
            return batch.wrap(_Copied.apply(physical, [value.expand(physical.shape)]))

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: list[Tensor]) -> Tensor:
        ctx.dtype = source.dtype
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return grad.to(ctx.dtype), None


@footprint("clone contiguous")
def copy(func: Any, input: Tensor, memory_format: Any = None) -> Step:
    return identity(input, view=func is Tensor.contiguous)


@footprint("detach data")
def detach(func: Any, input: Tensor) -> Step:
    step = identity(input, view=True)
    step.detaches = True
    return step


class _Cast(Step):
    source: torch.dtype

    def backward(self, grad: Tensor, crops: Tensors, cut: Cut, wanted: list[int]) -> Tensors:
        return [grad.to(self.source)]


@footprint("to type type_as float double half bfloat16 bool int long cpu cuda")
def cast(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    others = [probe(arg, 0) if isinstance(arg, Tensor) else arg for arg in args]
    if is_plain(input):  # only its dtype and device come from the traced tensor
        return func(input, *others, **kwargs)
    empty = probe(input, input.ndim - 1)
    result = func(empty, *others, **kwargs)
    if not isinstance(result, Tensor):  # `x.type()` names the type
        return result
    if result.device != empty.device or any(isinstance(arg, Tensor) for arg in kwargs.values()):
        return None
    if any(isinstance(arg, Tensor) for arg in args):
        return input.to(result.dtype, copy=result is not empty)
    if result is empty and "memory_format" not in kwargs:
        return input
    dtype, links = result.dtype, [aligned(input.ndim)]
    step = _Cast([input], input.shape, links, lambda crop: crop.to(dtype), dtype=dtype, linear=True)
    step.source, step.view = input.dtype, dtype == input.dtype
    return step


@footprint("new_zeros new_ones new_full new_empty new_tensor zeros_like ones_like full_like")
def constant(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if "memory_format" in kwargs:  # the caller cares for the layout, which only a real run has
        return None
    blank = torch.empty((), dtype=input.dtype, device=input.device).expand(input.shape)
    return None if is_plain(input) else func(blank, *args, **kwargs)


def as_autocast(arguments: Any, dtype: torch.dtype) -> Any:
    """An operation's arguments as autocast hands them to a kernel that it runs in `dtype`."""
    kept = lambda t: not t.is_floating_point() or t.dtype == torch.float64  # noqa: E731
    return trees.map_operands(lambda t: t if kept(t) else t.to(dtype), arguments)


def autocasts(tensor: Tensor) -> bool:
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
