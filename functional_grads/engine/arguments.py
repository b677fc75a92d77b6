"""A call's arguments, split into samples; and the samples' aux values, joined again."""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..interpreter import DefaultAutogradMode
from ..rows import Leaf

Axis = int | str | None
"""Where a leaf has its samples: on an axis, as the `"items"` of a list, or nowhere."""


class Arguments:
    """`(args, kwargs)`, flattened. A list of items is one leaf."""

    doubt: str | None = None
    """An error to raise if `fn` cannot take a batch of another length: its first argument may be
    a batch, though it is taken to be shared."""

    def __init__(
        self,
        values: list[Any],
        specs: list[trees.Spec],
        keywords: list[str],
        axes: list[Axis],
        chosen: list[int | None],
        chosen_spec: trees.Spec,
        count: int | None,
    ) -> None:
        self.values, self.specs, self.keywords, self.axes = values, specs, keywords, axes
        self.count = count
        """The number of samples, or None if the call is not split."""
        self.wrt = [place for place in chosen if place is not None]
        """The places, among `values`, of the differentiated leaves."""
        self._chosen, self._chosen_spec = chosen, chosen_spec

    @property
    def differentiated(self) -> list[Tensor]:
        return [self.values[place] for place in self.wrt]

    def tree(self, leaves: Sequence[Any]) -> Any:
        """One value for each differentiated leaf, in the tree of the differentiated arguments."""
        own = iter(leaves)
        return self._chosen_spec.unflatten([None if p is None else next(own) for p in self._chosen])

    def leaves(self) -> list[Leaf]:
        """A row's leaves: a batched one has lost its batch axis."""
        found = []
        for place in self.wrt:
            tensor, axis = self.values[place], self.axes[place]
            shape = tensor.shape
            if isinstance(axis, int):
                shape = shape[:axis] + shape[axis + 1 :]
            found.append(Leaf(shape, tensor.dtype, tensor.device))
        return found

    def unflatten(self, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        start, parts = 0, []
        for spec in self.specs:
            parts.append(spec.unflatten(values[start : start + spec.num_leaves]))
            start += spec.num_leaves
        positional = len(parts) - len(self.keywords)
        return parts[:positional], dict(zip(self.keywords, parts[positional:], strict=True))

    def tensors(self) -> list[Tensor]:
        if "items" in self.axes:
            return trees.tensors(self.values)
        return [value for value in self.values if isinstance(value, Tensor)]

    def with_tensors(self, tensors: Sequence[Tensor]) -> Arguments:
        twin, own = copy.copy(self), iter(tensors)
        twin.values = trees.map_tensors(lambda _: next(own), self.values)
        return twin

    def saveable(self) -> Arguments:
        """With copies of the tensors made in inference mode, which autograd may not save."""
        tensors = self.tensors()
        if not any(map(_is_inference, tensors)):
            return self
        with DefaultAutogradMode():
            return self.with_tensors([t.clone() if _is_inference(t) else t for t in tensors])

    def obstacle(self) -> str | None:
        """Why the samples cannot go under `vmap`, if they cannot."""
        for value, axis in zip(self.values, self.axes, strict=True):
            if axis == "items":
                return 'an argument is a list of "items"'
            if axis is not None and not isinstance(value, Tensor):
                return "an argument is a NumPy array"
            if axis is not None and (value.layout != torch.strided or value.is_nested):
                return "a batched argument is sparse or nested"
        return None

    def of_samples(
        self, samples: Sequence[int], detach: bool, unseen: Collection[int] = ()
    ) -> list[Any]:
        """The leaves, each batched one cut to these samples. The function may mark or fill in a
        detached leaf without touching the caller's. It never gets those at `unseen` places."""
        pairs = enumerate(zip(self.values, self.axes, strict=True))
        values = [value if axis is None else self.take(n, samples) for n, (value, axis) in pairs]
        if not detach:
            return values
        plain = {place for place in unseen if not values[place].requires_grad}
        return [value if n in plain else _detached(value) for n, value in enumerate(values)]

    def stacked(self, values: Sequence[Any]) -> dict[int, Tensor]:
        """The batched ones among `values`, by place, as stacks of one-sample batches for `vmap`."""
        return {
            place: (values[place].movedim(axis, 0) if axis else values[place]).unsqueeze(axis + 1)
            for place, axis in enumerate(self.axes)
            if isinstance(axis, int)
        }

    def take(self, place: int, samples: Sequence[int]) -> Any:
        """A batched leaf's entries for these samples, in its own form."""
        value, axis = self.values[place], self.axes[place]
        if not isinstance(axis, int):
            return type(value)(value[sample] for sample in samples)
        if not isinstance(value, Tensor):
            return value.take(list(samples), axis)
        if value.is_nested:
            return _nested(value, samples)
        if not self.count:  # a blank sample, to show the shapes of an empty result
            return value.new_zeros(*value.shape[:axis], 1, *value.shape[axis + 1 :])
        run = range(samples[0], samples[0] + len(samples))
        if value.layout == torch.strided and (samples == run or samples == list(run)):
            return value.narrow(axis, samples[0], len(samples))
        if value.layout in (torch.strided, torch.sparse_coo):
            return value.index_select(axis, torch.tensor(samples, device=value.device))
        return _compressed(value, axis, samples)


def is_array(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)


def _nested(value: Tensor, samples: Sequence[int]) -> Tensor:
    parts = [value[sample] for sample in samples]
    if value.layout == torch.strided:
        return torch.nested.as_nested_tensor(parts)
    ragged = next(axis for axis, size in enumerate(value.shape) if not isinstance(size, int))
    ends = accumulate((part.shape[ragged - 1] for part in parts), initial=0)
    offsets = torch.tensor(list(ends), device=value.device)
    values = torch.cat(parts, ragged - 1)
    return torch.nested.nested_tensor_from_jagged(values, offsets, jagged_dim=ragged)


def _compressed(value: Tensor, axis: int, samples: Sequence[int]) -> Tensor:
    """CSR and its relatives cannot be indexed, so a few samples go through their dense form."""
    dense = torch.stack([torch.select_copy(value, axis, n).to_dense() for n in samples], axis)
    first, block = value.ndim - value.dense_dim() - 2, None
    if value.layout in (torch.sparse_bsr, torch.sparse_bsc):
        sides = value.values().shape[first + 1 : first + 3]
        block = [1 if first + n == axis else side for n, side in enumerate(sides)]
    return dense.to_sparse(layout=value.layout, blocksize=block, dense_dim=value.dense_dim())


def _is_inference(tensor: Tensor) -> bool:
    return torch_private.level_of(tensor) == -1 and tensor.is_inference()


def _detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach()
    return trees.map_tensors(Tensor.detach, value) if isinstance(value, (list, tuple)) else value


class Aux:
    """Each evaluation's aux leaves. Where the call is split, a tensor's axis 0 is the samples."""

    def __init__(self, split: bool) -> None:
        self.split = split
        self.spec: trees.Spec | None = None
        self.differentiable: set[int] = set()
        """The leaves that had a graph."""
        self._pieces: list[list[Any]] = []
        self._places: dict[int, tuple[int, int]] = {}

    def missing(self, samples: Sequence[int]) -> list[int]:
        return [sample for sample in samples if sample not in self._places]

    def record(
        self, samples: Sequence[int], leaves: list[Any], spec: trees.Spec, create_graph: bool
    ) -> None:
        if self.spec is not None and spec != self.spec:
            raise ValueError(
                f"`fn` returned aux values of different structures: {self.spec} and {spec}. "
                "Return the same structure for every sample."
            )
        self.spec = spec
        if self.missing(samples):
            for place, sample in enumerate(samples):
                self._places.setdefault(sample, (len(self._pieces), place))
            pairs = [(n, leaf) for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
            self.differentiable |= {n for n, leaf in pairs if leaf.requires_grad}
            self._pieces.append(
                leaves if create_graph else trees.map_tensors(Tensor.detach, leaves)
            )

    def forget(self, samples: Sequence[int]) -> None:
        for sample in samples:
            self._places.pop(sample, None)
        for piece in set(range(len(self._pieces))) - {p for p, _ in self._places.values()}:
            self._pieces[piece] = []

    def leaves(self, samples: Sequence[int]) -> list[Any]:
        """The aux of these samples together."""
        places = [self._places[sample] for sample in samples]
        if not self.split:
            return self._pieces[places[0][0]]
        count = len(self._pieces[places[0][0]])
        if places == [(places[0][0], n) for n in range(len(places))]:
            piece = self._pieces[places[0][0]]
            if all(isinstance(leaf, Tensor) for leaf in piece):
                return [_joined(leaf[: len(places)]) for leaf in piece]
        return [
            _together([_of_place(self._pieces[piece][leaf], place) for piece, place in places])
            for leaf in range(count)
        ]


def _of_place(leaf: Any, place: int) -> Any:
    return leaf[place] if isinstance(leaf, Tensor) else leaf


def _joined(stacked: Tensor) -> Tensor:
    """A sample's leading axis of length one is its batch axis."""
    return stacked.squeeze(1) if stacked.dim() > 1 else stacked


def _together(values: list[Any]) -> Any:
    first = values[0]
    if all(isinstance(value, Tensor) for value in values):
        same = all(value.shape == first.shape for value in values)
        return _joined(torch.stack(values)) if same else values
    if all(isinstance(value, (bool, int, float)) for value in values):
        dtype = torch.float64 if any(isinstance(value, float) for value in values) else None
        return torch.tensor(values, dtype=dtype, device="cpu")
    return None if all(value is None for value in values) else values
