"""Where an input Jacobian may be non-zero, and which of its rows can share a backward pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import Unsupported
from ..ops.footprints.links import Link, Table
from ..ops.footprints.windows import Window
from .geometry import follow, links_of
from .graph import Node, last_uses


class Reads(NamedTuple):
    """Position `i` along `axis` of the output reads `sizes[i]` inputs from `starts[i]` on.

    The run may wrap around the input's end, as it does in a periodic simulation. Where `axis` is
    None there is one run, for every output.
    """

    axis: int | None
    starts: Tensor
    sizes: Tensor


class Pattern:
    """What each element of `output` reads of `root`: a run along each of the input's axes.

    Raises:
        Unsupported: An axis other than the channels is global.
    """

    def __init__(self, nodes: Sequence[Node], root: Node, output: Node) -> None:
        self.inputs, self.outputs = root.shape, output.shape
        found = [_reads(nodes, root, output, axis) for axis in range(len(root.shape))]
        _require_local(found, root.shape)
        self.reads = [
            Reads(None, _range(1), _range(1) + extent) if isinstance(own, str) else own
            for own, extent in zip(found, root.shape, strict=True)
        ]
        self.width = math.prod(int(own.sizes.max()) for own in self.reads)
        """The most entries that a row has."""

    def colours(self, elements: Tensor, diagonal: bool) -> Tensor:
        """For some elements of the flattened output. Those of one colour read no input in common,
        or if only the `diagonal` is wanted, do not read each other's place."""
        along = [_range(extent) for extent in self.outputs]
        front = len(self.outputs) - len(self.inputs)
        for axis, (own, extent) in enumerate(zip(self.reads, self.inputs, strict=True)):
            if own.axis is not None and not diagonal:
                along[own.axis] = _disjoint(own, extent)
            elif own.axis == axis + front:
                along[axis + front] = _unseen(own, extent)
        found = torch.zeros_like(elements)
        for colours, places in zip(along, unravelled(elements, self.outputs), strict=True):
            found = found * (int(colours.max()) + 1) + colours[places]
        return found

    def entries(self, elements: Tensor, window: Window, diagonal: bool) -> tuple[Tensor, Tensor]:
        """For each element, the columns that it reads, in rising order, and their places in a
        flattened `window` of the input. A place is negative where there is no entry."""
        runs: list[tuple[Tensor, Tensor | bool]]
        if diagonal:
            runs = [(own[:, None], True) for own in unravelled(elements, self.inputs)]
        else:
            places = unravelled(elements, self.outputs)
            runs = [
                _run(own, _range(1) if own.axis is None else places[own.axis], extent)
                for own, extent in zip(self.reads, self.inputs, strict=True)
            ]
        columns = local = elements.new_zeros(len(elements), 1)
        beyond = -math.prod(span.size for span in window)  # so that no later axis makes up for it
        for (run, read), ((start,), size), extent in zip(runs, window, self.inputs, strict=True):
            inside = torch.where((run >= start) & (run < start + size) & read, run - start, beyond)
            columns = (columns[:, :, None] * extent + run[:, None]).flatten(1)
            local = (local[:, :, None] * size + inside[:, None]).flatten(1).clamp_(min=-1)
        return columns, local


def unravelled(elements: Tensor, shape: torch.Size) -> list[Tensor]:
    return [elements // shape[axis + 1 :].numel() % extent for axis, extent in enumerate(shape)]


def _range(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _run(reads: Reads, places: Tensor, extent: int) -> tuple[Tensor, Tensor]:
    """`(places, longest)`: the inputs from each run's start on, sorted, and which it has."""
    steps = _range(max(int(reads.sizes.max()), 1))
    run, order = ((reads.starts[places, None] + steps) % extent).sort()
    return run, order < reads.sizes[places, None]


def _require_local(found: list[Reads | str], shape: torch.Size) -> None:
    """The channels may be global. They are axis 1, or else the first or the last."""
    causes = {axis: own for axis, own in enumerate(found) if isinstance(own, str)}
    channels = next((axis for axis in (1, len(shape) - 1, 0) if axis in causes), None)
    if any(extent > 1 and axis not in causes for axis, extent in enumerate(shape)):
        causes.pop(channels, None)  # type: ignore[arg-type]
    if causes := {axis: cause for axis, cause in causes.items() if shape[axis] > 1}:
        raise Unsupported(f"`{causes[max(causes)]}` is not a local operation")


# Colours along one axis


def _disjoint(reads: Reads, extent: int) -> Tensor:
    order = reads.sizes.nonzero()[:, 0]
    order = order[reads.starts[order].argsort(stable=True)]
    starts, colours = reads.starts[order], torch.zeros_like(reads.starts)
    if len(order):
        ends = starts + reads.sizes[order]
        met = torch.searchsorted(torch.cat([starts, starts + extent]), ends) - _range(len(order))
        colours[order] = _in_turn(len(order), int(met.max()), bool(ends.max() > extent))
    return colours


def _unseen(reads: Reads, extent: int) -> Tensor:
    wraps, first = bool((reads.starts + reads.sizes).max() > extent), reads.starts - _range(extent)
    if wraps:
        first = first - (first + reads.sizes // 2 + extent // 2) // extent * extent
    farthest = torch.maximum(-first, first + reads.sizes - 1) * (reads.sizes > 0)
    return _in_turn(extent, int(farthest.max()) + 1, wraps)


def _in_turn(count: int, gap: int, wraps: bool) -> Tensor:
    """Colours that repeat no sooner than after `gap`, even around the end if it `wraps`."""
    if not wraps:
        return _range(count) % gap
    turns = max(count // gap, 1)
    return _range(count) - (_range(count) * turns // count * count + turns - 1) // turns


# Runs along one axis, as `(2, positions)`: starts and sizes


def _reads(nodes: Sequence[Node], root: Node, output: Node, axis: int) -> Reads | str:
    """Along one of the input's axes; or the operation that makes it global."""
    axes, extent = follow(nodes, root, axis, in_runs=True), root.shape[axis]
    if isinstance(end := axes[output], str):
        return end
    runs = {root: torch.stack([_range(extent), torch.ones_like(_range(extent))])}
    last = last_uses(nodes)
    for node in nodes:
        if extent > 1 and isinstance(axes.get(node), int):
            for operand, link in links_of(node, axes):
                assert link is not None
                own = _through(link, runs[operand], node.shape[link.axis], extent)
                runs[node] = _joined(runs[node], own, extent) if node in runs else own
        for operand in node.inputs:
            if last[operand] is node and operand is not output:
                runs.pop(operand, None)
    if extent == 1:
        return Reads(None, _range(1), _range(1) + 1)
    starts, sizes = runs[output]
    return Reads(end, torch.where(sizes < extent, starts % extent, 0), sizes.clamp(max=extent))


def _through(link: Link, runs: Tensor, count: int, extent: int) -> Tensor:
    """The runs of an operation's `count` outputs, from those of its operand."""
    if type(link) is Link:
        return runs
    if isinstance(link, Table):
        first, *others = torch.tensor(link.taps, device="cpu").T
        found = runs[:, first]
        for taps in others:
            found = _joined(found, runs[:, taps], extent)
        return found
    needed = link.need(_range(count), _range(count) + 1)  # type: ignore[arg-type]
    low, high = map(torch.as_tensor, needed)
    before, least = max(-int(low[0]), 0), int((high - low).min())
    runs, width = F.pad(runs, (before, max(int(high[-1]) - runs.shape[1], 0))), 1
    while width < least:  # each position takes in the next `width`
        step = min(width, least - width)
        runs, width = _joined(runs[:, :-step], runs[:, step:], extent), width + step
    return _joined(runs[:, low + before], runs[:, high + before - least], extent)


def _joined(a: Tensor, b: Tensor, extent: int) -> Tensor:
    """Runs that hold both, by the shorter way around. A size of zero is padding."""
    apart = 2 * (b[0] - a[0]) + b[1] - a[1]
    start = b[0] - (apart + extent) // (2 * extent) * extent
    low, high = torch.minimum(a[0], start), torch.maximum(a[0] + a[1], start + b[1])
    return torch.where(a[1] == 0, b, torch.where(b[1] == 0, a, torch.stack([low, high - low])))
