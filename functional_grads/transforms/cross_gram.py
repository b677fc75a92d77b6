"""Inner products between two sets of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..datasets.accumulate import products
from ..engine.call import Call
from ..reduce.pairs import Gram
from .compile import Compiled
from .per_sample_grad import PerSampleGrad
from .pixel_jacobian import PixelJacobian
from .transform import Applied, Transform, require_transform


def cross_gram(
    transform: Transform[..., Any], *, metric: Any = None
) -> Callable[[Sequence[Any], Sequence[Any]], Tensor]:
    """Inner products of two sets of rows, such as training against test gradients:

        flat_rows(*args_a) @ M @ flat_rows(*args_b).T

    The result is `(N_a, N_b)`. It is made from both sides' factors, and is exact: the transform's
    own `reduce` plays no part.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
        >>> train, test = torch.randn(5, 3), torch.randn(2, 3)
        >>> fg.cross_gram(fg.per_sample_grad(f))((params, train), (params, test)).shape
        torch.Size([5, 2])

    Args:
        transform: What `per_sample_grad` or `pixel_jacobian` returned.
        metric: `M`, as in `reduce.norm`. None is the identity.
    """
    require_transform(transform, "cross_gram")
    eager = transform.eager if isinstance(transform, Compiled) else transform

    def bound(paired: Any, args: Sequence[Any], name: str) -> Call:
        if not isinstance(args, (tuple, list)):
            raise TypeError(
                f"cross_gram: `{name}` is a {type(args).__name__}. Pass two tuples of arguments, "
                "as in cross_gram(transform)((params, x_a, y_a), (params, x_b, y_b))."
            )
        if not isinstance(paired, (PerSampleGrad, PixelJacobian)):
            raise TypeError(
                f"cross_gram: `transform` is {transform.__name__}, which makes no rows to pair. "
                "Pass a per_sample_grad or a pixel_jacobian."
            )
        return paired._bind(tuple(args), {})

    def inner(paired: Any, args_a: Sequence[Any], args_b: Sequence[Any]) -> Tensor:
        a, b = bound(paired, args_a, "args_a"), bound(paired, args_b, "args_b")
        b.rng.offset = a.arguments.count or 0
        (gram,) = a.reductions
        assert isinstance(gram, Gram)
        result = products(gram, [a], [b], "cross_gram")
        for call in (a, b) if result.numel() else ():
            call.require_reached()
        a.rng.commit()
        return result

    paired = eager._with(reduce=Gram(metric=metric))
    return Applied("cross_gram", paired, lambda own, a, k: inner(own, *a, **k))
