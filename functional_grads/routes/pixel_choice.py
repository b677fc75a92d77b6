"""The `pixels=` option: which elements of a function's result have rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import torch_private, trees
from ..indexing import positions
from ..rows.layout import Picks

_NAME = "pixel_jacobian"


class Choice:
    """The elements that `pixels` chooses, from the shapes of a first result.

    `count` is the number of samples, if they are split.

    Attributes:
        picks: For each leaf that has rows, by its place: the chosen elements of one evaluation's
            flattened leaf.
        shapes: Those leaves' rows' shapes.
        outputs: Their own shapes, in one evaluation.
    """

    def __init__(self, pixels: Any, result: Any, count: int | None) -> None:
        leaves, self._spec = trees.flatten(result)
        self._seen, self._count = _shapes(leaves), count
        self.picks: dict[int, Picks] = {}
        self.shapes: list[torch.Size] = []
        self.outputs: list[torch.Size] = []
        try:
            indices = [...] * len(leaves) if pixels is None else _mirrored(pixels, result)
        except ValueError as error:
            raise ValueError(f"{_NAME}: {error}") from None
        for place, (leaf, index) in enumerate(zip(leaves, indices, strict=True)):
            if isinstance(leaf, Tensor) and leaf.is_complex() and index is not None:
                problem = "`fn` returned a complex tensor. Return torch.view_as_real of it."
                raise TypeError(f"{_NAME}: {problem}")
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and index is not None:
                with torch_private.outside_transforms():  # the picks outlive this evaluation
                    shape, self.picks[place] = self._pick(leaf.shape, index, leaf.device)
                self.shapes.append(shape)
                self.outputs.append(leaf.shape)
        if not self.shapes:
            problem = f"`fn` returned a {type(result).__name__} with no floating-point tensor"
            raise TypeError(f"{_NAME}: {problem} that `pixels` picks, so it has no rows.")

    def of(self, result: Any, sample: int | None) -> list[Tensor]:
        """A vector of the chosen elements for each leaf that has rows.

        Where samples have picks of their own and no one `sample` is meant, it has all elements.
        """
        leaves = trees.flatten(result)[0]
        shapes, seen = _shapes(leaves), self._seen
        if len(shapes) != len(seen) or any(shapes[place] != seen[place] for place in self.picks):
            raise ValueError(
                f"{_NAME}: `fn` returned the shapes {seen} once and {shapes} another time, so its "
                "rows do not stack. Pad its outputs to one shape."
            )
        found = []
        for place, picks in self.picks.items():
            if isinstance(picks, list):
                picks = None if sample is None else picks[sample]
            found.append(
                leaves[place].reshape(-1) if picks is None else leaves[place].reshape(-1)[picks]
            )
        return found

    def by_output(self, parts: list[Any]) -> Any:
        """One value for each leaf that has rows, in the result's tree."""
        by_place = dict(zip(self.picks, parts, strict=True))
        return self._spec.unflatten(map(by_place.get, range(self._spec.num_leaves)))

    def _pick(
        self, shape: torch.Size, index: Any, device: torch.device
    ) -> tuple[torch.Size, Picks]:
        count = self._count
        if count is not None:
            if shape and shape[0] != 1:
                raise ValueError(
                    f"{_NAME}: with `in_dims`, `fn` sees one-sample batches, but it returned the "
                    f"shape {tuple(shape)}. Keep a batch axis of length one in front."
                )
            shape = torch.Size([count, *shape[1:]])
        if index is ...:
            return shape, None
        picked = positions(index, shape, "pixels")
        if count is None:
            return picked.shape, picked.flatten().to(device)
        each = shape[1:].numel()
        samples, own = picked.flatten() // max(each, 1), (picked % max(each, 1)).to(device)
        counts = samples.bincount(minlength=count)
        whole = picked.shape[:1] == (count,) and (counts == counts[:1]).all()
        if (whole or _starts_with_a_mask(index)) and (samples.diff() >= 0).all():
            if whole and (own == own[:1]).all():
                return picked.shape, own[0].flatten() if count else own.new_zeros(
                    own.shape[1:].numel()
                )
            return picked.shape, list(own.flatten().split(counts.tolist())) or own.flatten()
        raise ValueError(
            f"{_NAME}: with `in_dims`, `pixels` must leave the batch axis whole and first, as "
            "fg.at[:, 3, 7] does, or be a boolean mask, such as attention_mask.bool(). To choose "
            "samples, index the inputs."
        )


def _starts_with_a_mask(index: Any) -> bool:
    first = index[0] if isinstance(index, tuple) and index else index
    while isinstance(first, list) and first:
        first = first[0]
    return isinstance(first, bool) or str(getattr(first, "dtype", "")).endswith("bool")


def _shapes(leaves: list[Any]) -> list[torch.Size | None]:
    return [leaf.shape if isinstance(leaf, Tensor) else None for leaf in leaves]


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
