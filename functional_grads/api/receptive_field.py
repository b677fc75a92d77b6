"""The geometry of a function's receptive field."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..engine import Settings, memo_for
from ..interpreter import Neutral
from ..locality.geometry import AxisField, ReceptiveField
from ..routes.cone_fields import look
from ..routes.cone_function import LocalFunction, kind_of
from .binding import bind
from .input_patch_grad import refuse_parameters

_NAME = "receptive_field"


def receptive_field(fn: Callable[..., Any], argnums: int = 0) -> Callable[..., ReceptiveField]:
    """Which window of its input each of a function's output positions depends on.

    Along each spatial axis, the gradient of output `i` is zero outside

        start = offset + floor(i * stride)
        x[..., start : start + size]

    The input is `(B, C, *extents)`. `.size`, `.stride` and `.offset` have an entry for each spatial
    axis, and so has `.made_global_by`: None, or the operation that made that axis global. `fn`
    runs on shapes alone, unless it asks for values.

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
    require_one(_NAME, argnums)
    if not callable(fn):
        raise TypeError(f"{_NAME}: `fn` is a {kind_of(fn)}. Call {_NAME}(model)(image).")

    def geometry(*args: Any, **kwargs: Any) -> ReceptiveField:
        function = of_an_image(fn, Settings(_NAME), argnums, args, kwargs)
        with Neutral():
            fields = look(function).fields
        axes = map(_reported, fields[2:], function.images[0].shape[2:])
        return ReceptiveField(*zip(*axes, strict=True))

    return geometry


def _reported(field: AxisField | str, extent: int) -> tuple[int, float, int, str | None]:
    if isinstance(field, str):
        return extent, 0, 0, field
    stride = int(field.stride) if field.stride.denominator == 1 else float(field.stride)
    return field.size, stride, field.offset, None


def require_one(owner: str, argnums: Any) -> None:
    if not isinstance(argnums, int) or isinstance(argnums, bool):
        raise TypeError(
            f"{owner}: `argnums` is a {type(argnums).__name__}. Pass one int, since a field is of "
            f"one input; the input goes in a second call, as in {owner}(fn)(x)."
        )


def of_an_image(
    fn: Callable[..., Any],
    settings: Settings,
    argnums: int,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> LocalFunction:
    """`fn` on these arguments, one of which is a batch of signals, images or volumes."""
    owner = settings.owner
    arguments = bind(owner, args, kwargs, argnums)
    refuse_parameters(owner, args, argnums)
    x = args[argnums]
    if not isinstance(x, Tensor) or x.is_complex():
        problem = (
            f"argument {argnums} is a {'complex tensor' if isinstance(x, Tensor) else kind_of(x)}"
        )
        raise TypeError(f"{owner}: {problem}. Point `argnums` at one real tensor.")
    if x.ndim < 3 or 0 in x.shape[1:]:
        raise ValueError(
            f"{owner}: the input has the shape {tuple(x.shape)}. Pass a channels-first batch: "
            "(B, C, L), (B, C, H, W) or (B, C, D, H, W)."
        )
    if not len(x):  # a blank sample shows the shapes of an empty result
        arguments.values[arguments.wrt[0]] = x.new_zeros(1, *x.shape[1:])
    return LocalFunction(fn, arguments, settings, memo_for(fn))
