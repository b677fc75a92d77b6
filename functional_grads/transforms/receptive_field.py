"""The geometry of a function's receptive field."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..cones.field_route import trace_fields
from ..cones.geometry import AxisField, Cause, ReceptiveField
from ..engine.options import Settings
from ..errors import warn
from ..interpreter import DefaultAutogradMode, restoring
from .receptive_field_grad import bind_image, require_one_argnum
from .transform import P

_NAME = "receptive_field"


def receptive_field(fn: Callable[P, object], argnums: int = 0) -> Callable[P, ReceptiveField]:
    """Which window of its input each of a function's output positions depends on.

    Along each spatial axis, the gradient of output `i` is zero outside

        start = offset + floor(i * stride)
        x[..., start : start + size]

    The input is `(B, C, *extents)`. `.size`, `.stride` and `.offset` have an entry for each spatial
    axis, and so has `.made_global_by`: None, or the operation that made that axis global. Where
    an axis meets an operation with no footprint, `.unknown` names that instead, with a warning.
    `fn` runs on shapes alone, unless it asks for values.

    Examples:
        >>> import torch, functional_grads as fg
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Conv2d(3, 4, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        >>> field = fg.receptive_field(model)(torch.empty(1, 3, 224, 224))
        >>> field.size, field.stride, field.offset
        ((11, 11), (4, 4), (-5, -5))

    Args:
        fn: A function or a module that returns one tensor.
        argnums: Which positional argument is the input.
    """
    require_one_argnum(_NAME, argnums)
    if not callable(fn):
        raise TypeError(f"{_NAME}: `fn` is a {type(fn).__name__}. Call {_NAME}(model)(image).")

    def geometry(*args: P.args, **kwargs: P.kwargs) -> ReceptiveField:
        call = bind_image(fn, Settings(_NAME), argnums, args, kwargs)
        with restoring(), DefaultAutogradMode():
            fields = trace_fields(call).fields
        axes = map(_reported, fields[2:], call.arguments.differentiated[0].shape[2:])
        found = ReceptiveField(*zip(*axes, strict=True))
        if operation := next(filter(None, found.unknown), None):
            warn(
                f"{_NAME}: `{operation}` has no footprint, so the field is unknown, and its size "
                "is only bounded by the input's. To see one position's field, pass a one-hot "
                "`cotangent` to input_patch_grad."
            )
        return found

    return geometry


def _reported(field: AxisField | Cause, extent: int) -> tuple[Any, ...]:
    """One axis's entry in each field of a `ReceptiveField`."""
    if isinstance(field, Cause):
        names = field.operation, None
        return extent, 0, 0, *(names if field.known else reversed(names))
    stride = int(field.stride) if field.stride.denominator == 1 else float(field.stride)
    return field.size, stride, field.offset, None, None
