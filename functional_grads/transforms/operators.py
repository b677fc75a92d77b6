"""A function's Jacobian and curvature as linear operators (`operators/`)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic

from .. import trees
from ..engine.arguments import Argnums, checked_argnums, flattened
from ..engine.options import ChunkSize, Memory, Settings
from ..operators.linearization import Kind, OperatorCall
from ..operators.operator import Operator
from ..operators.products import Products
from .transform import Args, Kwargs, P, entered


def jacobian_operator(
    fn: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
) -> OperatorTransform[P]:
    """A Jacobian that is too large to hold. With `J = jacobian_operator(fn)(x)`,

        J(v) == torch.func.jvp(fn, (x,), (v,))[1]
        J.T(u) == torch.func.vjp(fn, x)[1](u)[0]

    for the Jacobian that reverse mode gives. `J` is an `fg.Operator`, and `J.output` is `fn(x)`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> J = fg.jacobian_operator(lambda x: torch.outer(x, x))(torch.ones(2))
        >>> J.shape, J.T(J.output)
        ((4, 2), tensor([4., 4.]))

    Args:
        fn: Any function that returns a tensor or a tree of them.
        argnums: The positional argument to differentiate, or a tuple of them.
        chunk_size: Vectors at once. None is all of them, and `"auto"` follows `memory`.
        memory: Bytes, or a size like `"2GB"`; None is half of what is free. The graph of `fn` is
            kept if it fits, and is otherwise made again for each product.
    """
    return OperatorTransform("jacobian", fn, argnums, chunk_size, memory)


def hessian_operator(
    fn: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
) -> OperatorTransform[P]:
    """A Hessian that is too large to hold. With `H = hessian_operator(fn)(x)`,

        H(v) == torch.func.jvp(torch.func.grad(fn), (x,), (v,))[1]

    Examples:
        >>> import torch, functional_grads as fg
        >>> H = fg.hessian_operator(lambda x: x.pow(3).sum())(torch.tensor([1.0, 2.0]))
        >>> H @ torch.ones(2)
        tensor([ 6., 12.])

    Args:
        fn: A function that returns a scalar.
        argnums: As in `jacobian_operator`.
        chunk_size: As in `jacobian_operator`.
        memory: As in `jacobian_operator`.
    """
    return OperatorTransform("hessian", fn, argnums, chunk_size, memory)


def gauss_newton_operator(
    fn: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
) -> OperatorTransform[P]:
    """The Gauss-Newton matrix `Jᵀ (∂²loss/∂output²) J`, where `J` is the Jacobian of `output`.

    For a loss that is convex in the output, it has no negative eigenvalue. For cross-entropy on
    logits, it is the Fisher matrix.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 2))
        >>> def loss_and_logits(params, x, y):
        ...     logits = f(params, x)
        ...     return torch.nn.functional.cross_entropy(logits, y), logits
        >>> x, y = torch.randn(5, 3), torch.randint(2, (5,))
        >>> G = fg.gauss_newton_operator(loss_and_logits)(params, x, y)
        >>> G.shape, G.solve(params, damping=0.1)["weight"].shape
        ((8, 8), torch.Size([2, 3]))

    Args:
        fn: A function that returns `(loss, output)`: a scalar, and the tensor or tree that it was
            computed from.
        argnums: As in `jacobian_operator`.
        chunk_size: As in `jacobian_operator`.
        memory: As in `jacobian_operator`.
    """
    return OperatorTransform("gauss_newton", fn, argnums, chunk_size, memory)


class OperatorTransform(Generic[P]):
    """What these functions return. Call it with the arguments of `fn`, for an `Operator`."""

    _entered = staticmethod(entered)
    """How each product runs, as a public call of its own."""

    def __init__(self, kind: Kind, fn: Any, argnums: Any, chunk_size: Any, memory: Any) -> None:
        name = self.__name__ = f"{kind}_operator"
        if not callable(fn):
            raise TypeError(
                f"{name}: `fn` is a {type(fn).__name__}, which cannot be called. Pass the "
                f"function, and then its arguments: {name}(fn)(params, x)."
            )
        self._kind, self._fn = kind, fn
        self._settings = Settings.checked(name, chunk_size, memory, None)
        self._options = {"argnums": checked_argnums(argnums, name)}

    def __repr__(self) -> str:
        return f"{self.__name__}({getattr(self._fn, '__name__', type(self._fn).__name__)})"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Operator:
        return entered(lambda: Products(self, args, kwargs).operator())

    def _over(self, batches: Iterable[Any], group: Any, progress: Any) -> Callable[..., Operator]:
        """What `over_batches` makes of this."""
        if self._kind == "jacobian":
            raise TypeError(
                "over_batches: the batches' Jacobians do not add up. For the sum of JᵀJ, take "
                "gauss_newton_operator with the loss output.square().sum() / 2."
            )
        if isinstance(batches, Iterator):
            raise TypeError(
                f"over_batches: `batches` is a {type(batches).__name__}, an iterator that can be "
                "read only once, and every product reads it. Pass a DataLoader, or list(batches)."
            )

        def summed(*args: Any, **kwargs: Any) -> Operator:
            if not all(0 <= n < len(args) for n in trees.flatten(self._options["argnums"])[0]):
                raise ValueError(
                    "over_batches: `argnums` may pick one of the batch's arguments, whose "
                    f"curvatures do not add up. Pick among the {len(args)} shared ones, from 0."
                )
            products = partial(Products, self, args, kwargs, batches, group, progress)
            return entered(lambda: products().operator())

        return summed

    def _differentiated(self, args: Args) -> Any:
        """The tree that the operator's input vectors are like."""
        arguments = flattened(self.__name__, args, {}, self._options["argnums"])
        if any(map(trees.is_dtensor, arguments.tensors())):
            raise ValueError(
                f"{self.__name__}: the weights are sharded, which operators do not support. Give "
                "each rank the whole model, and share the data with over_batches(..., group=)."
            )
        return arguments.tree(arguments.differentiated)

    def _bind(self, args: Args, kwargs: Kwargs, shared: int | None = None) -> OperatorCall:
        arguments = flattened(self.__name__, args, kwargs, self._options["argnums"])
        return OperatorCall.of(self._fn, arguments, settings=self._settings, kind=self._kind)
