"""One gradient for each output element: `jacrev` (`routes/pixels.py`) or `jacfwd`
(`routes/forward/jacfwd.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from .. import trees
from ..cones.coloured import Coloured
from ..cones.pixel_route import PixelCones
from ..cones.probed import ColouredSamples, Probed
from ..engine.binding import Argnums, checked_argnums, flattened
from ..engine.call import Call
from ..engine.options import ChunkSize, Memory, Reduce, Settings, unpack
from ..engine.passes import Pass
from ..engine.recompute import nested
from ..engine.route import Route
from ..forward import Dual, Forward, columns_needed
from ..forward.batched_columns import Together, only_sums
from ..forward.summed import Summed
from ..interpreter import DefaultAutogradMode, innermost
from ..narrow import Narrow
from ..parameter_names import are_parameters
from ..reduce.diagonal import Diagonal, DiagonalEstimate
from ..reduce.reduction import Reduction
from ..reduce.sparse import Sparse
from ..routes.loop import Loop
from ..routes.pixel_choice import Choice
from ..routes.pixels import AcrossPixels, Jacrev, PixelCall
from ..routes.samples import AcrossSamples
from ..rows.layout import PixelLayout
from .per_sample_grad import SamplesPass
from .transform import Args, Kwargs, P, Transform

_NAME = "pixel_jacobian"
_FEW_INPUTS = 64
_SMALL_IMAGE = 2**12


def pixel_jacobian(
    fn: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    pixels: Any = None,
    in_dims: Any = None,
    mode: Literal["auto", "forward", "reverse"] = "auto",
    reduce: Reduce = None,
    has_aux: bool = False,
    chunk_size: ChunkSize = "auto",
    memory: Memory = None,
    progress: bool | None = None,
) -> Transform[P, Any]:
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
            None to skip a leaf. A function of the call's arguments may give it, as for a padding
            mask that changes with the batch.
        in_dims: Declares the samples independent, as in `per_sample_grad`; `fn` then sees
            one-sample batches, and a batched leaf loses its own batch axis in the result.
            `pixels` must leave the batch axis whole, or be a boolean mask.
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
    options = {"pixels": pixels, "in_dims": in_dims, "mode": mode, "reduce": reduce}
    return PixelJacobian(pixel_jacobian, fn, settings, argnums=argnums, **options, has_aux=has_aux)


class PixelJacobian(Transform[P, Any]):
    def _bind(self, args: Args, kwargs: Kwargs, shared: int | None = None) -> Call:
        options = dict(self._options)
        argnums, in_dims = options.pop("argnums"), options.pop("in_dims")
        arguments = flattened(_NAME, args, kwargs, argnums, in_dims, split=in_dims is not None)
        if callable(options["pixels"]):
            options["pixels"] = options["pixels"](*args, **kwargs)
        return Pixels.of(self._fn, arguments, settings=self._settings, **options)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pixels(PixelCall):
    """A row for each chosen element. Whichever pass first evaluates `fn` shows which they are."""

    def side_by_side(self, samples: Sequence[int], **options: Any) -> Pass:
        return SamplesPass(self, samples, **options)

    def reference(self) -> Route:
        return Loop(self)

    def routes(self, reductions: Sequence[Reduction], create_graph: bool) -> Iterator[Route]:
        structural = any(isinstance(reduction, (Diagonal, Sparse)) for reduction in reductions)
        if structural and self.mode != "forward" and self._has_one_image():
            return self._by_structure(reductions, create_graph)
        return self._by_any_means(reductions, create_graph)

    def _has_one_image(self) -> bool:
        """Many samples of a few numbers each are faster side by side, an element at a time."""
        x, *others = self.arguments.differentiated
        few = self.leaves[0].shape.numel() <= min(_FEW_INPUTS, self.arguments.count or 1)
        plain = x.layout == torch.strided and x.is_floating_point() and not (others or few)
        return plain and not are_parameters(self.layout_of([]).template)

    def _by_structure(self, reductions: Sequence[Reduction], create_graph: bool) -> Iterator[Route]:
        warning, together = None, len(self.samples) > 1 and self.arguments.obstacle() is None
        if all(isinstance(reduction, DiagonalEstimate) for reduction in reductions):
            if together:
                yield Probed(self, create_graph, together=True)
                self.findings.aux.forget(self.samples)
            yield (probed := Probed(self, create_graph, together=False))
            if not probed.too_few:
                warning = "takes a backward pass for each element, and not for each probe"
        else:
            small = self.leaves[0].shape.numel() <= _SMALL_IMAGE and self.pixels is None
            if together and small and all(type(r) is Diagonal for r in reductions):
                yield ColouredSamples(self, create_graph, together)
                self.findings.aux.forget(self.samples)
            yield Coloured(self, reductions, create_graph)
            if self.layout.count // len(self.samples) > self.leaves[0].shape.numel():
                yield Forward(self, reductions, create_graph)
            warning = (
                "takes a backward pass for each element, where fg.reduce.diagonal_estimate() "
                "would take a few for the diagonal"
            )
        for route in self._in_reverse(create_graph, taps=False):
            route.warning = warning if self.pixels is None else None
            yield route

    def _by_any_means(self, reductions: Sequence[Reduction], create_graph: bool) -> Iterator[Route]:
        if not create_graph:
            yield from Together.routes_of(self, reductions)
        if only_sums(reductions):
            yield Summed(self, create_graph)
        if self.mode != "reverse":
            columns, direct = columns_needed(reductions, self.leaves)
            one = direct and columns == len(reductions) == 1 and not create_graph
            if one and len(self.samples) == 1 and (Dual, Pixels) not in self.memo:
                yield Dual(self, reductions)
            yield Forward(self, reductions, create_graph)
        if PixelCones.serves(self) and not create_graph:
            yield PixelCones(self, reductions)
        if Narrow.serves(reductions) and not (create_graph or self._is_ragged()):
            yield Narrow(self, reductions)
        yield from self._in_reverse(create_graph, taps=not create_graph)

    def _in_reverse(self, create_graph: bool, taps: bool) -> Iterator[Route]:
        one_chunk = self.settings.chunk_size is None and not self.split
        if one_chunk and (create_graph or not are_parameters(self.layout_of([]).template)):
            yield Jacrev(self, create_graph)
        across: type[AcrossPixels] | type[AcrossSamples] = AcrossPixels
        if self.split and self.arguments.obstacle() is None and not self._is_ragged():
            most = max(shape[1:].numel() for shape in self.layout.shapes)
            across = AcrossSamples if most <= (self.arguments.count or 0) else AcrossPixels
        if taps:
            yield across(self, taps=True)
        yield across(self, taps=False, create_graph=create_graph)
        self.findings.aux.forget([0])
        self.forget_evaluations()
        yield Loop(self, create_graph, warns=not self.findings.warned)

    def _is_ragged(self) -> bool:
        return self.split and self.pixels is not None and self.layout.ragged

    @cached_property
    def layout(self) -> PixelLayout:
        if self.findings.outputs is None:
            with DefaultAutogradMode():
                Pass(self, [0], create_graph=nested())
        choice = self.findings.outputs
        rows = self.layout_of(choice.shapes, choice.by_output)
        common = {own.name: getattr(rows, own.name) for own in fields(rows)}
        picks = list(choice.picks.values())
        return PixelLayout(**common, outputs=choice.outputs, picks=picks, split=self.split)

    def outputs(self, result: Any) -> list[Tensor]:
        if self.findings.outputs is None:
            self.findings.outputs = Choice(self.pixels, result, self.arguments.count)
        context = innermost()
        return self.findings.outputs.of(result, None if context is None else context.sample)

    def signature(self) -> Hashable:
        return super().signature(), _NAME, repr(trees.map_tensors(Tensor.size, self.pixels))
