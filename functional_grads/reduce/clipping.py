"""The sum of rows that are each scaled to a bounded norm."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import trees
from ..rows import Layout, Rows, root
from ..rows.dense import full_precision
from .reduction import Chunk, Reduction
from .totals import Total

Rule = Literal["clip", "normalize"] | Callable[[Tensor, float], Tensor]

_STABILITY = 0.01
"""What `"normalize"` adds to a norm, so that a tiny row is not blown up."""


class Matches(NamedTuple):
    """Which leaves are clipped together."""

    pattern_of: tuple[int, ...]
    leaves_of: tuple[tuple[int, ...], ...]
    by_layer: bool
    """Whether each pattern's leaves are one layer's, whose rows come at the same moment."""


@dataclass(frozen=True, repr=False, eq=False)
class ClippedSum(Total):
    needs_independent_samples = True
    max_norm: float | dict[str, float]
    rule: Rule
    bounds: tuple[float, ...] = ()
    """Once bound: each pattern's."""
    matches: Matches = Matches((), (), False)  # noqa: RUF009

    def __repr__(self) -> str:
        rule = getattr(self.rule, "__name__", repr(self.rule))
        return f"clipped_sum({self.max_norm}{'' if self.rule == 'clip' else f', rule={rule}'})"

    @property
    def holds(self) -> bool:  # type: ignore[override]
        return not self.matches.by_layer

    def signature(self) -> Hashable:
        return ClippedSum, tuple(self.max_norm) if isinstance(self.max_norm, dict) else None

    def bind(self, layout: Layout) -> Reduction:
        if isinstance(self.max_norm, dict):
            matches = _matches(tuple(self.max_norm), _names(layout))
            return replace(self, bounds=tuple(self.max_norm.values()), matches=matches)
        leaves = tuple(range(len(layout.leaves)))
        matches = Matches((0,) * len(leaves), (leaves,), False)
        return replace(self, bounds=(self.max_norm,), matches=matches)

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.pieces.update(self.shares(chunk, leaf, rows))

    def shares(self, chunk: Chunk, leaf: int, rows: Rows) -> Iterator[tuple[int, Any]]:
        """A pattern's rows wait for its last leaf, and each then goes as its sum is made."""
        pattern = self.matches.pattern_of[leaf]
        waiting, squares = chunk.pieces.setdefault(("pattern", pattern), ({}, []))
        with full_precision():
            waiting[leaf] = rows.compact()
            squares.append(waiting[leaf].squares())
        if len(waiting) < len(leaves := self.matches.leaves_of[pattern]):
            return
        device = chunk.layout.device
        norms = root(
            torch.stack([s if s.device == device else s.to(device) for s in squares]).sum(0)
        )
        scales = self._scales(norms, self.bounds[pattern])
        for leaf in leaves:
            with full_precision():
                share = waiting.pop(leaf).weighted(scales)
            yield leaf, share

    def _scales(self, norms: Tensor, bound: float) -> Tensor:
        # A hair under the bound, so that rounding in the norm cannot carry a row over it.
        limit = bound * (1 - 8 * torch.finfo(norms.dtype).eps)
        if callable(self.rule):
            scales = _checked_scales(self.rule(norms.clone(), bound), norms)
        elif self.rule == "normalize":
            scales = limit / (norms + _STABILITY)
        else:
            scales = torch.where(norms > limit, limit / norms.clamp_min(limit), 1)
        return torch.where(norms.isfinite(), scales, torch.nan)  # 1/inf would drop the row


def _checked_scales(scales: Any, norms: Tensor) -> Tensor:
    if not isinstance(scales, Tensor) or scales.shape != norms.shape:
        arrived = tuple(scales.shape) if isinstance(scales, Tensor) else repr(scales)
        raise ValueError(
            f"clipped_sum: `rule` returned {arrived} for norms of the shape {tuple(norms.shape)}. "
            "Return a tensor with one scale for each norm, which depends on that norm alone."
        )
    return scales.to(norms)


def _names(layout: Layout) -> tuple[str, ...]:
    """Each leaf's keys, joined by dots: for `params`, its name."""
    leaves, spec = trees.flatten(layout.template)
    places = zip(spec.paths(), leaves, strict=True)
    return tuple(".".join(map(str, path)) for path, leaf in places if leaf is not None)


@lru_cache(maxsize=16)
def _matches(patterns: tuple[str, ...], names: tuple[str, ...]) -> Matches:
    found = [[n for n, p in enumerate(patterns) if fnmatchcase(name, p)] for name in names]
    leaves_of = tuple(
        tuple(leaf for leaf, own in enumerate(found) if n in own) for n in range(len(patterns))
    )
    for pattern, leaves in zip(patterns, leaves_of, strict=True):
        if not leaves:
            raise ValueError(
                f"clipped_sum: the pattern {pattern!r} of `max_norm` matches no leaf. The names "
                f"look like {list(names[:3])}; patterns match whole names, as in '*.weight', and "
                "a tied weight has only its first name."
            )
    for name, own in zip(names, found, strict=True):
        if not own:
            raise ValueError(
                f"clipped_sum: no pattern of `max_norm` matches the leaf {name!r}, so nothing "
                "would bound it. Add a pattern, or leave the leaf out with make_pure's `select`."
            )
        if len(own) > 1:
            raise ValueError(
                f"clipped_sum: the leaf {name!r} matches the patterns "
                f"{[patterns[n] for n in own]} of `max_norm`. Narrow them, so that it matches one."
            )
    layers = ({names[leaf].rpartition(".")[0] for leaf in own} for own in leaves_of)
    by_layer = len(patterns) > 1 and all(len(own) == 1 for own in layers)
    return Matches(tuple(own[0] for own in found), leaves_of, by_layer)


def _checked_bound(value: Any, name: str) -> float:
    constant = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
    if isinstance(value, bool) or not (isinstance(value, Real) or constant):
        raise TypeError(
            f"clipped_sum: `{name}` is {value!r}. Pass one plain number, or a dict from patterns "
            "of leaf names to numbers."
        )
    if not value > 0:
        raise ValueError(f"clipped_sum: `{name}` is {value}. Pass a number above zero.")
    return float(value)


def clipped_sum(max_norm: float | Mapping[str, float], *, rule: Rule = "clip") -> Reduction:
    """`sum(row * min(1, max_norm / row.norm()) for row in rows)`: the heart of DP-SGD.

    The result is a tree shaped like one row. A row that is not finite makes it NaN.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 0.5]])
        >>> fg.per_sample_grad(lambda x: x.square().sum() / 2, reduce=fg.reduce.clipped_sum(1.0))(x)
        tensor([0.6000, 1.3000])
        >>> f, params = fg.make_pure(torch.nn.Linear(2, 1))
        >>> apart = fg.reduce.clipped_sum({"weight": 1.0, "bias": 0.1})
        >>> fg.per_sample_grad(f, reduce=apart)(params, x)
        {'weight': tensor([[0.6000, 1.3000]]), 'bias': tensor([0.2000])}

    Args:
        max_norm: The largest norm, over all leaves together, that a row may add. Or a dict from
            glob patterns of leaf names to such bounds: each pattern's leaves are clipped
            together, and every leaf must match exactly one pattern.
        rule: `"clip"` scales a row by `min(1, C / norm)`, and `"normalize"` by
            `C / (norm + 0.01)`. A callable takes `(norms, C)` for a few rows, and gives each its
            scale from its own norm alone.
    """
    if not callable(rule) and not (isinstance(rule, str) and rule in ("clip", "normalize")):
        raise (ValueError if isinstance(rule, str) else TypeError)(
            f'clipped_sum: `rule` is {rule!r}. Pass "clip", "normalize", or a function of '
            "(norms, max_norm) that gives the scales."
        )
    if not isinstance(max_norm, Mapping):
        return ClippedSum(_checked_bound(max_norm, "max_norm"), rule)
    if not max_norm or not all(isinstance(pattern, str) for pattern in max_norm):
        raise (TypeError if max_norm else ValueError)(
            f"clipped_sum: `max_norm` has the keys {list(max_norm)[:3]}. Pass patterns of leaf "
            "names, as in {'body.*': 1.0, 'head.*': 0.5}."
        )
    return ClippedSum({p: _checked_bound(c, f"max_norm[{p!r}]") for p, c in max_norm.items()}, rule)
