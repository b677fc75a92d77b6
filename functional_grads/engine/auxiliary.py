"""Gathering the samples' aux values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import trees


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
