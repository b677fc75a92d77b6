"""One call of an operation, in a form that runs on any window of its output."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ...rows import Rows
from .links import Links, Spread
from .windows import Block, Selection, Span, Window, count, move, sizes, solid, spanning

PRODUCTS_PER_ELEMENT = 50
"""Multiply-adds of a dense kernel that take as long as one element of a pointwise operation."""


class Cut(NamedTuple):
    """A step on one window: the windows that it reads, and the larger one that it then fills."""

    window: Window
    needs: tuple[Window, ...]
    cover: Window


class Step:
    """An operation's footprint, and how to run it on crops.

    Args:
        operands: The tensors that are cut to windows. The trace takes them over.
        shape: The whole output's.
        links: For each operand, how its axes line up with the output's.
        run: The operation on crops, each with a leading axis `P`, that already hold any padding.
        linear: Whether the gradient is the same whatever the operands' values are.
        view: Whether the output may share the first operand's memory.
        fill: What the operation reads past an operand's edges.
        work: The cost of one output element, where a pointwise operation costs 1.
    """

    detaches = False
    linear_in: Container[int] = ()
    """The operands whose gradient does not depend on their own values, as a factor's does not."""
    fresh = False
    """Whether `backward` gives new tensors, which may be written to."""
    unfolds = 0
    """The size of the kernel's own buffer, over that of its output."""
    mixes: tuple[int, ...] | None = None
    """Set where operands and output line up axis for axis: the axes that are read whole."""

    def __init__(
        self,
        operands: Sequence[Tensor],
        shape: Iterable[int],
        links: Sequence[Links],
        run: Callable[..., Tensor] | None = None,
        *,
        dtype: torch.dtype | None = None,
        linear: bool = False,
        view: bool = False,
        fill: float = 0.0,
        work: float = 1.0,
    ) -> None:
        self.operands, self.shape, self.links = operands, torch.Size(shape), links
        self.dtype = operands[0].dtype if dtype is None else dtype
        self.run, self.linear, self.view, self.fill, self.work = run, linear, view, fill, work

    def reach(self, operand: int, window: Window) -> Window:
        """The outputs that read something in a window of an operand."""
        if self._keeps(window):
            return window
        spans = [Span((0,), extent) for extent in self.shape]
        for link, span in zip(self.links[operand], window, strict=True):
            if link is not None:
                spans[link.axis] = link.reached(span, self.shape[link.axis])
        return tuple(spans)

    def cut(self, window: Window, shapes: Sequence[Sequence[int]]) -> Cut:
        """Plan a window of the output, given the operands' whole shapes."""
        if self._keeps(window):
            return Cut(window, (window,) * len(shapes), window)
        cover = [Span((0,), extent) for extent in self.shape]
        needs = []
        for links, shape in zip(self.links, shapes, strict=True):
            need = []
            for link, extent in zip(links, shape, strict=True):
                if link is None:
                    need.append(Span((0,), extent))
                    continue
                span = cover[link.axis] = window[link.axis]
                if type(span) is Selection and not link.keeps_gaps:
                    span = cover[link.axis] = solid(span, self.shape[link.axis])
                span = link.needed(span)
                if type(link) is Spread:
                    cover[link.axis] = spanning([link.reach(*part) for part in span.intervals()])
                need.append(span)
            needs.append(tuple(need))
        return Cut(window, tuple(needs), tuple(cover))

    def reads(self, wanted: Sequence[int]) -> Sequence[int]:
        """The operands whose values the gradients of the `wanted` ones depend on."""
        if self.linear or not wanted:
            return ()
        alone = len(wanted) == 1 and wanted[0] in self.linear_in
        return [place for place in range(len(self.links)) if not (alone and place in wanted)]

    @property
    def takes_complex(self) -> bool:
        """A `backward` that is written out is for real numbers, unless it only moves them."""
        return type(self).backward is Step.backward or (self.linear and self.work == 0)

    def trimmed(self, cut: Cut, window: Window) -> Cut:
        """The cut for a backward pass that wants only `window` of the first operand."""
        return cut

    def _keeps(self, window: Window) -> bool:
        """A short cut for most steps of most networks, which need just the window they make."""
        for axis in self.mixes or ():
            if window[axis].size != self.shape[axis]:
                return False
        return self.mixes is not None

    def forward(self, crops: Sequence[Tensor], cut: Cut) -> Tensor:
        """The output on `cut.cover`, from the operands on `cut.needs`."""
        assert self.run is not None
        return self.run(*crops)

    def backward(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        """The `wanted` operands' gradients on `cut.needs`. A linear step gets no `crops`."""
        if self.linear:
            crops = [grad.new_zeros(()).expand(1, *sizes(need)) for need in cut.needs]
        boxes = max(len(grad), count(cut.window), *map(len, crops))
        crops = [each(crop, boxes) for crop in crops]

        def forward(*operands: Tensor) -> Tensor:
            given = dict(zip(wanted, operands, strict=True))
            return self.forward([given.get(place, crop) for place, crop in enumerate(crops)], cut)

        pull = torch.func.vjp(forward, *[crops[place] for place in wanted])[1]
        return pull(each(grad, boxes), retain_graph=False)

    def overwrite(
        self, grad: Tensor, crops: Sequence[Tensor], cut: Cut, wanted: Sequence[int]
    ) -> Sequence[Tensor]:
        """`backward`, where `grad` may be written to. Fresh pages cost more than arithmetic."""
        return self.backward(grad, crops, cut, wanted)

    def weights(self) -> Sequence[Tensor | None]:
        """The tensors besides the operands that `weight_rows` knows the gradients of."""
        return ()

    def weight_rows(self, place: int, grad: Tensor, crop: Tensor) -> Rows | Tensor:
        """Each box's gradient of `weights()[place]`, as factors or as `(P, *weight.shape)`.

        `grad` has a row for each box; `crop` may be one that they share.
        """
        raise NotImplementedError

    def crops(self, blocks: Sequence[Block], cut: Cut) -> list[Tensor]:
        return [move(block, need, self.fill) for block, need in zip(blocks, cut.needs, strict=True)]


def one_step(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Make a function of ours one operation to a trace, so that it can have a footprint."""

    @wraps(operation)
    def dispatched(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if has_torch_function([input]):
            return handle_torch_function(dispatched, [input], input, *args, **kwargs)
        return operation(input, *args, **kwargs)

    return dispatched


def lifted(crop: Tensor, ndim: int) -> Tensor:
    """A crop with `ndim` axes behind that of the boxes: broadcasting aligns from the right."""
    return crop[(slice(None), *[None] * (ndim + 1 - crop.ndim))] if crop.ndim <= ndim else crop


def each(data: Tensor, boxes: int) -> Tensor:
    """A block's data with a row for each box, shared or not."""
    return data if len(data) == boxes else data.expand(boxes, *data.shape[1:])


def folded(run: Callable[[Tensor], Tensor], data: Tensor, ndim: int) -> Tensor:
    """Run a batched operation on `ndim`-dimensional tensors, with the boxes among its samples."""
    lead = data.ndim - ndim + 1
    if lead == 2 and data.shape[0] == 1:
        return run(data[0]).unsqueeze(0)
    output = run(data.flatten(0, lead - 1))
    return output.unflatten(0, data.shape[:lead])


def per_channel(data: Tensor, axis: int) -> Tensor:
    """`(P, channels)`: the sum over every other axis."""
    return data.sum([other for other in range(1, data.ndim) if other != axis % data.ndim])


def channels_last(images: Tensor) -> Tensor:
    """On a CPU, small windows are pooled and gathered many times faster in this layout."""
    if not images.is_cpu or images.ndim < 4 or images.stride(1) == 1:
        return images
    if images.ndim == 4 and images.shape[1] > 1:  # one operation in place of three
        return images.clone(memory_format=torch.channels_last)
    return images.movedim(1, -1).contiguous().movedim(-1, 1)


def stand_in(tensor: Tensor) -> Tensor:
    """A tensor of the same shape and dtype that takes no memory, to ask torch about shapes."""
    return torch.empty((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def axes_of(dims: int | Sequence[int], ndim: int) -> tuple[int, ...]:
    """Dimensions as given to torch, counted from the front."""
    axes = range(ndim)
    return (axes[dims],) if isinstance(dims, int) else tuple(axes[dim] for dim in dims)


def per_axis(value: int | Sequence[int], axes: int) -> tuple[int, ...]:
    """An option that torch takes once or for each axis."""
    values = tuple(map(int, value)) if isinstance(value, (tuple, list)) else (int(value),)  # type: ignore[arg-type]
    if len(values) not in (1, axes):
        raise ValueError(f"expected 1 or {axes} values")
    return values * (axes // len(values))
