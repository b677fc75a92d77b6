"""One gradient for each output element."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import trees
from ..engine import Settings, nested
from ..engine.budget import ChunkSize, Memory
from ..engine.job import Route
from ..indexing import positions
from ..interpreter import Neutral
from ..reduce.base import Reduction, unpack
from ..reduce.totals import Sum
from ..routes.arguments import Arguments
from ..routes.cone_pixels import PixelCones
from ..routes.forward import Dual, Forward, columns_needed
from ..routes.loop import Loop
from ..routes.narrow import Narrow
from ..routes.passes import Pass
from ..routes.pixels import AcrossPixels, PixelProblem
from ..routes.samples import AcrossSamples
from ..routes.summed import Summed
from ..rows import Layout
from .base import Transform
from .binding import Argnums, bind, checked_argnums
from .pixel_call import PixelCall

_NAME = "pixel_jacobian"


def pixel_jacobian(
    fn: Callable[..., Any],
    argnums: Argnums = 0,
    *,
    pixels: Any = None,
    in_dims: Any = None,
    mode: Literal["auto", "forward", "reverse"] = "auto",
    reduce: Reduction | Mapping[Any, Any] | None = None,
    has_aux: bool = False,
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
    progress: bool | None = None,
) -> Transform:
    """Each output element's gradient. `pixel_jacobian(fn, pixels=index)(x)` is the loop

        [torch.autograd.grad(pixel, x, retain_graph=True) for pixel in fn(x)[index].flatten()]

    with the shapes of `torch.func.jacrev`: `(*fn(x)[index].shape, *leaf.shape)` for each leaf.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Conv2d(3, 2, 3, padding=1))
        >>> x = torch.randn(1, 3, 8, 8)
        >>> fg.pixel_jacobian(f, pixels=fg.at[:, :, 3, 7])(params, x)["weight"].shape
        torch.Size([1, 2, 2, 3, 3, 3])
        >>> fg.pixel_jacobian(f, reduce=fg.reduce.norm())(params, x).shape
        torch.Size([1, 2, 8, 8])

    Args:
        fn: Any function that returns a tensor or a tree of them.
        argnums: The positional argument to differentiate, or a tuple of them.
        pixels: Any index into the output; None is all of it. For a tree it mirrors the tree, with
            None to skip a leaf.
        in_dims: Declares the samples independent, as in `per_sample_grad`; `fn` then sees
            one-sample batches, and a batched leaf loses its own batch axis in the result.
            `pixels` must leave the batch axis whole.
        mode: `"forward"`, `"reverse"`, or `"auto"` for the cheaper one that is known to be right.
        reduce: What to keep of the rows: one of `fg.reduce`, or a dict of them.
        has_aux: Whether `fn` returns `(output, aux)`. The transform then gives `(result, aux)`.
        chunk_size: Rows at once, or columns in forward mode. None is all of them, and `"auto"`
            follows `memory`.
        memory: The budget for `"auto"`, above inputs and result: bytes, or a size like `"2GB"`.
            None takes half of what is free.
        progress: Whether to show a bar. None shows one once the work runs long.
    """
    settings = Settings.checked(_NAME, chunk_size, memory, progress)
    if mode not in ("auto", "forward", "reverse"):
        raise ValueError(f'{_NAME}: `mode` is {mode!r}. Pass "auto", "forward" or "reverse".')
    unpack(reduce, _NAME)
    argnums = checked_argnums(argnums, _NAME)
    return PixelJacobian(fn, settings, argnums, pixels, in_dims, mode, reduce, has_aux)


class PixelJacobian(Transform):
    def __init__(
        self,
        fn: Callable[..., Any],
        settings: Settings,
        argnums: Argnums,
        pixels: Any,
        in_dims: Any,
        mode: str,
        reduce: Any,
        has_aux: bool,
    ) -> None:
        super().__init__(
            fn,
            settings,
            argnums=argnums or None,
            pixels=pixels,
            in_dims=in_dims,
            mode=None if mode == "auto" else mode,
            reduce=reduce,
            has_aux=has_aux,
        )
        self.argnums, self.pixels, self.in_dims = argnums, pixels, in_dims
        self.mode, self.reduce, self.has_aux = mode, reduce, has_aux

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> PixelCall:
        split = self.in_dims is not None
        arguments = bind(_NAME, args, kwargs, self.argnums, self.in_dims, split)
        return PixelCall(Pixels(self, arguments), self.reduce)


class Pixels(PixelProblem):
    """The layout is found by whichever pass first evaluates `fn`."""

    def __init__(self, transform: PixelJacobian, arguments: Arguments) -> None:
        settings, memo = transform.settings, transform.memo
        super().__init__(transform.fn, arguments, settings, memo, transform.has_aux, "different")
        self.pixels, self.mode = transform.pixels, transform.mode
        self._layout: Layout | None = None

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            with Neutral():
                Pass(self, [0], create_graph=nested(), differentiates=False)
        assert self._layout is not None
        return self._layout

    def routes(self, reductions: Sequence[Reduction], create_graph: bool) -> Iterator[Route]:
        if reductions and all(isinstance(reduction, Sum) for reduction in reductions):
            yield Summed(self, create_graph)
        if self.mode != "reverse":
            columns, direct = columns_needed(reductions, self.leaves)
            one = direct and columns == len(reductions) == 1
            if one and not (create_graph or self.split or Dual in self.memo):
                yield Dual(self, reductions)
            yield Forward(self, reductions, create_graph)
        if PixelCones.serves(self, reductions) and not create_graph:
            yield PixelCones(self, reductions, lambda: self._picks)
        if Narrow.serves(reductions) and not create_graph:
            yield Narrow(self, reductions)
        across: type[AcrossPixels] | type[AcrossSamples] = AcrossPixels
        if self.split and self.arguments.obstacle() is None:
            most = max(shape[1:].numel() for shape in self.layout.shapes)
            across = AcrossSamples if most <= (self.arguments.count or 0) else AcrossPixels
        if not create_graph:
            yield across(self, taps=True)
        yield across(self, taps=False, create_graph=create_graph)
        self.aux.forget(self.samples[:1])
        self.spare, loop = None, Loop(self, create_graph)
        if self.warned:
            loop.warning = None  # type: ignore[assignment]
        yield loop

    def signature(self) -> Hashable:
        return super().signature(), _NAME, repr(self.pixels)

    def outputs(self, result: Any) -> list[Tensor]:
        leaves, spec = trees.flatten(result)
        shapes = [leaf.shape if isinstance(leaf, Tensor) else None for leaf in leaves]
        if self._layout is None:
            self._choose(result, leaves, spec)
            self._shapes = shapes
        if len(shapes) != len(self._shapes) or any(
            shapes[p] != self._shapes[p] for p in self._picks
        ):
            raise ValueError(
                f"{_NAME}: `fn` returned the shapes {self._shapes} once and {shapes} another "
                "time, so its rows do not stack. Pad its outputs to one shape."
            )
        return [
            leaves[place].reshape(-1) if picked is None else leaves[place].reshape(-1)[picked]
            for place, picked in self._picks.items()
        ]

    def _choose(self, result: Any, leaves: list[Any], spec: trees.Spec) -> None:
        """Which elements of which leaves have rows."""
        everything = self.pixels is None
        try:
            indices = [...] * len(leaves) if everything else _mirrored(self.pixels, result)
        except ValueError as error:
            raise ValueError(f"{_NAME}: {error}") from None
        self._picks: dict[int, Tensor | None] = {}
        shapes = []
        for place, (leaf, index) in enumerate(zip(leaves, indices, strict=True)):
            if isinstance(leaf, Tensor) and leaf.is_complex() and index is not None:
                problem = "`fn` returned a complex tensor. Return torch.view_as_real of it."
                raise TypeError(f"{_NAME}: {problem}")
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and index is not None:
                shape, picked = self._pick(leaf.shape, index)
                self._picks[place] = None if picked is None else picked.to(leaf.device)
                shapes.append(shape)
        if not shapes:
            problem = f"`fn` returned a {type(result).__name__} with no floating-point tensor"
            raise TypeError(f"{_NAME}: {problem} that `pixels` picks, so it has no rows.")
        places = list(self._picks)

        def by_output(parts: list[Any]) -> Any:
            return spec.unflatten(
                map(dict(zip(places, parts, strict=True)).get, range(spec.num_leaves))
            )

        self._layout = self.layout_of(shapes, by_output)

    def _pick(self, shape: torch.Size, index: Any) -> tuple[torch.Size, Tensor | None]:
        """The rows' shape, and their places in one evaluation's flattened output."""
        count = self.arguments.count
        if count is not None:
            if shape and shape[0] != 1:
                raise ValueError(
                    f"{_NAME}: with `in_dims`, `fn` sees one-sample batches, but it returned "
                    f"the shape {tuple(shape)}. Keep a batch axis of length one in front."
                )
            shape = torch.Size([count, *shape[1:]])
        if index is ...:
            return shape, None
        picked = positions(index, shape, "pixels")
        if count is None:
            return picked.shape, picked.flatten()
        starts = torch.arange(count, device="cpu").view(-1, 1) * shape[1:].numel()
        own = (
            picked.reshape(count, picked.shape[1:].numel()) - starts
            if picked.shape[:1] == (count,)
            else None
        )
        if own is None or not (own == own[:1]).all():
            raise ValueError(
                f"{_NAME}: with `in_dims`, `pixels` must leave the batch axis whole and first, "
                "as fg.at[:, 3, 7] does. To choose samples, index the inputs."
            )
        return picked.shape, own[0] if count else own.new_zeros(own.shape[1])


def _mirrored(pixels: Any, result: Any) -> list[Any]:
    """An index for each leaf. A tuple mirrors a tuple of outputs, and is an index into a tensor."""
    if isinstance(result, Tensor):
        return [pixels]
    branches = trees.children(result) or []

    def is_index(option: Any) -> bool:
        keyed = isinstance(result, Mapping) and isinstance(option, (tuple, list))
        return keyed or (isinstance(option, (tuple, list)) and len(option) != len(branches))

    if pixels is None or is_index(pixels) or trees.children(pixels) is None:
        return [pixels] * len(trees.flatten(result)[0])
    own = trees.mirror(pixels, trees.one_level(result), "pixels")
    return [
        i for index, (_, child) in zip(own, branches, strict=True) for i in _mirrored(index, child)
    ]
