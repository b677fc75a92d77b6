"""One gradient for each sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from ..engine import Settings
from ..engine.budget import ChunkSize, Memory
from ..engine.job import Route
from ..engine.runner import Runner
from ..reduce.base import Reduction, unpack
from ..reduce.whole import Whole
from ..routes.call import Problem
from ..routes.loop import Loop
from ..routes.passes import own_values
from ..routes.samples import AcrossSamples
from ..rows import Layout
from .base import Transform
from .binding import Argnums, bind, checked_argnums
from .reports import relative_error
from .row_call import RowCall

_NAME = "per_sample_grad"


def per_sample_grad(
    fn: Callable[..., Any],
    argnums: Argnums = 0,
    *,
    in_dims: Any = ...,
    reduce: Reduction | Mapping[Any, Any] | None = None,
    has_aux: bool = False,
    randomness: Literal["different", "same", "error"] = "different",
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
    progress: bool | None = None,
) -> Transform:
    """Each sample's gradient. `per_sample_grad(fn)(params, x, y)` is the loop

        [grad(fn)(params, x[i : i + 1], y[i : i + 1]) for i in range(len(x))]

    with the rows stacked. A shared leaf's rows are `(B, *leaf.shape)`, and a batched one's are
    `(B, *sample.shape)`: for axis 0, the input's own shape.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 2))
        >>> def loss(params, x, y):
        ...     return torch.nn.functional.cross_entropy(f(params, x), y)
        >>> x, y = torch.randn(5, 3), torch.randint(2, (5,))
        >>> fg.per_sample_grad(loss)(params, x, y)["weight"].shape
        torch.Size([5, 2, 3])
        >>> fg.per_sample_grad(loss, reduce=fg.reduce.norm())(params, x, y).shape
        torch.Size([5])

    Args:
        fn: Ordinary batched code that returns one element for a one-sample batch.
        argnums: The positional argument to differentiate, or a tuple of them.
        in_dims: As in `vmap`, plus `"items"` for a list with one entry for each sample. Left out,
            a lone argument is batched; otherwise the first is shared and every other tensor is
            batched on axis 0. Keyword tensors are always batched on axis 0.
        reduce: What to keep of the rows: one of `fg.reduce`, or a dict of them.
        has_aux: Whether `fn` returns `(loss, aux)`. The transform then gives `(result, aux)`,
            with the samples' aux joined on a leading axis of length one, and otherwise stacked.
        randomness: Whether samples get `"different"` random draws, the `"same"`, or an `"error"`.
        chunk_size: Samples at once. None is all of them, and `"auto"` follows `memory`.
        memory: The budget for `"auto"`, above inputs and result: bytes, or a size like `"2GB"`.
            None takes half of what is free.
        progress: Whether to show a bar. None shows one once the work runs long.
    """
    settings = Settings.checked(_NAME, chunk_size, memory, progress)
    if randomness not in ("different", "same", "error"):
        raise ValueError(
            f'{_NAME}: `randomness` is {randomness!r}. Pass "different", "same" or "error".'
        )
    unpack(reduce, _NAME)
    return PerSampleGrad(
        fn, settings, checked_argnums(argnums, _NAME), in_dims, reduce, has_aux, randomness
    )


class PerSampleGrad(Transform):
    def __init__(
        self,
        fn: Callable[..., Any],
        settings: Settings,
        argnums: Argnums,
        in_dims: Any,
        reduce: Any,
        has_aux: bool,
        randomness: str,
    ) -> None:
        super().__init__(
            fn,
            settings,
            argnums=argnums or None,
            in_dims=None if in_dims is ... else in_dims,
            reduce=reduce,
            has_aux=has_aux,
            randomness=None if randomness == "different" else randomness,
        )
        self.argnums, self.in_dims, self.reduce = argnums, in_dims, reduce
        self.has_aux, self.randomness = has_aux, randomness

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> RowCall:
        return self.bind_batch(args, kwargs, None)

    def bind_batch(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], shared: int | None
    ) -> RowCall:
        arguments = bind(_NAME, args, kwargs, self.argnums, self.in_dims, True, shared)
        problem = Losses(
            self.fn, arguments, self.settings, self.memo, self.has_aux, self.randomness
        )
        return LossCall(problem, self.reduce)


class Losses(Problem):
    @cached_property
    def layout(self) -> Layout:
        return self.layout_of([torch.Size([self.arguments.count or 0])])

    def routes(self, reductions: Sequence[Reduction], create_graph: bool) -> Iterator[Route]:
        obstacle = self.arguments.obstacle()
        if obstacle is None:
            if not create_graph:
                yield AcrossSamples(self, taps=True)
            yield AcrossSamples(self, taps=False, create_graph=create_graph)
        yield Loop(self, create_graph, obstacle)

    def outputs(self, result: Any) -> list[Tensor]:
        if not isinstance(result, Tensor):
            pair = isinstance(result, (tuple, list)) and len(result) == 2 and not self.has_aux
            remedy = "For (loss, aux), pass has_aux=True." if pair else "Return the loss alone."
            if isinstance(result, float):
                remedy = "Drop the .item() or float(), which cuts the graph."
            problem = f"`fn` returned a {type(result).__name__}, not a tensor. {remedy}"
            raise TypeError(f"{_NAME}: {problem}")
        if result.numel() != 1:
            raise ValueError(
                f"{_NAME}: `fn` returned the shape {tuple(result.shape)} for a one-sample "
                "batch, but a gradient needs one element. Sum or average it; for a gradient of "
                "each element, use pixel_jacobian with `in_dims`."
            )
        if not result.is_floating_point():
            problem = (
                f"`fn` returned a tensor of {result.dtype}. Return a real floating-point loss."
            )
            raise TypeError(f"{_NAME}: {problem}")
        return [result]


class LossCall(RowCall):
    def adds_up(self, tolerance: float) -> bool | None:
        """Whether the first few rows add up to the gradient of `fn` on those samples together."""
        problem, arguments = self.problem, self.problem.arguments
        count = min(arguments.count or 0, 4)
        if count < 2 or problem.rng.used:
            return None
        runner = Runner(problem, [Whole()])
        with runner.working(), problem.context() as context:
            values = own_values(problem, range(count), batch=False, create_graph=False)
            leaves = [values[place].requires_grad_() for place in arguments.wrt]
            try:
                total = problem.evaluate(context, values)[0].sum()
            except (RuntimeError, ValueError, TypeError, IndexError):  # `fn` takes one sample only
                return None
            whole = torch.autograd.grad(total, leaves, materialize_grads=True)
        with runner.working():
            (rows,) = runner.values_of(slice(0, count))
        axes = [arguments.axes[place] for place in arguments.wrt]
        sums = [
            own.movedim(0, axis) if isinstance(axis, int) else own.sum(0)
            for own, axis in zip(rows, axes, strict=True)
        ]
        means = [own / count for own in sums]
        return min(relative_error(sums, whole), relative_error(means, whole)) <= tolerance
