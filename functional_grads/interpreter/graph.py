"""One walk over the graph that a function left behind."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import Node

from .. import torch_private

_ONCE = once_differentiable(lambda ctx: None).__code__


@dataclass
class GraphDependencies:
    """What some outputs depend on."""

    reached: set[int] = field(default_factory=set)
    """The ids of the route's own leaves that they reach."""
    closed: list[Tensor] = field(default_factory=list)
    """Other tensors that require grad: weights and values that the function closes over."""
    functions: list[type[torch.autograd.Function]] = field(default_factory=list)
    """The custom `autograd.Function`s on the way."""
    distances: list[Node] = field(default_factory=list)
    """The nodes of `cdist`, however it was called."""
    nodes: set[Node | None] = field(default_factory=set)

    def require_twice_differentiable(self) -> None:
        """Autograd would drop the second derivative of such a function without a word."""
        for function in self.functions:
            backward: object = function.backward
            while backward is not None:
                if getattr(backward, "__code__", None) is _ONCE:
                    raise RuntimeError(
                        f"`{function.__name__}` is marked once_differentiable, so a gradient "
                        "that passes through it cannot be differentiated again. Give it a "
                        "differentiable backward, or detach the transform's result."
                    )
                backward = getattr(backward, "__wrapped__", None)


def survey(
    outputs: Iterable[Tensor],
    own: Iterable[Tensor],
    older: Mapping[tuple[Node, int], Tensor] | None = None,
) -> GraphDependencies:
    """Walk back from `outputs`, stopping at `own` and at the `older` graph's edges."""
    found, mine = GraphDependencies(), {id(tensor): tensor for tensor in own}
    stops = dict(older or {})
    stops.update({(t.grad_fn, t.output_nr): t for t in mine.values() if t.grad_fn is not None})
    ends: dict[int, Tensor] = {}
    edges: list[tuple[Node | None, int]] = []
    for output in outputs:
        if output.grad_fn is not None:
            edges.append((output.grad_fn, output.output_nr))
        elif output.requires_grad:
            ends[id(output)] = output
    seen = found.nodes
    seen.add(None)
    while edges:
        edge = edges.pop()
        node = edge[0]
        if stops and edge in stops:
            ends[id(stops[edge])] = stops[edge]  # type: ignore[index]
        elif node not in seen:
            seen.add(node)
            assert node is not None
            if following := node.next_functions:
                edges += following
                if (function := torch_private.function_of(node)) is not None:
                    found.functions.append(function)
                elif type(node).__name__ == "CdistBackward0":
                    found.distances.append(node)
            elif (leaf := getattr(node, "variable", None)) is not None:
                ends[id(leaf)] = leaf
    found.reached = ends.keys() & mine.keys()
    found.closed = [tensor for key, tensor in ends.items() if key not in mine]
    return found


def private_leaves(leaves: dict[int, Tensor], arguments: Iterable[Tensor]) -> dict[int, Tensor]:
    """Of the leaves that a function made, those whose gradient nobody could read: its `arguments`,
    which are our aliases of the caller's, and any that only the graph still refers to."""
    ours = set(map(id, map(torch_private.innermost, arguments)))
    counts = _references(leaves)
    return {key: leaves[key] for key in leaves if key in ours or counts[key] <= _unreferenced()}


def _references(tensors: dict[int, Tensor]) -> dict[int, int]:
    return dict(zip(tensors, map(sys.getrefcount, tensors.values()), strict=True))


@cache
def _unreferenced() -> int:
    """The count of references of a tensor that only torch holds, here as a view's base."""
    with torch_private.unobserved():
        tensors = {0: torch.empty(1, device="cpu")}
        _view = tensors[0].view(())
        return _references(tensors)[0]


def nodes_behind(roots: Iterable[Any], stops: Iterable[Any] = ()) -> Iterator[Any]:
    """Each autograd node that `roots` reach without passing one of `stops`, once."""
    seen, stack = {None, *stops}, list(roots)
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            stack.extend(following for following, _ in node.next_functions)
            yield node
