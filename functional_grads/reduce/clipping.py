"""The sum of rows that are each scaled to a bounded norm."""

from __future__ import annotations

import re
import sys
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import torch_private, trees
from ..rows import Dense, Layout, Rows, moved, root
from ..rows.dense import full_precision, total
from .reduction import Chunk, Reduction
from .totals import Total

Rule = Literal["clip", "normalize"] | Callable[[Tensor, float], Tensor]

_STABILITY = 0.01
"""What `"normalize"` adds to a norm, so that a tiny row is not blown up."""
_ROUNDING = 256
"""A sum from factors is taken to be off by so many rounding units of a row's terms."""


class Matches(NamedTuple):
    """Which leaves are clipped together."""

    pattern_of: tuple[int, ...]
    leaves_of: tuple[tuple[int, ...], ...]
    by_layer: bool
    """Whether each pattern's leaves are one layer's, whose rows come at the same moment."""


@dataclass(frozen=True, repr=False, eq=False)
class ClippedSum(Total):
    needs_independent_samples = True
    max_norm: Any
    """As the user gave it, since a tensor or a dict may be changed between calls."""
    rule: Rule
    bounds: tuple[float | Tensor, ...] = ()
    """Once bound: each pattern's."""
    matches: Matches = Matches((), (), False)  # noqa: RUF009

    def __repr__(self) -> str:
        rule = getattr(self.rule, "__name__", repr(self.rule))
        if isinstance(self.max_norm, Mapping):
            shown: Any = {pattern: float(bound) for pattern, bound in self.max_norm.items()}
        else:
            shown = float(self.max_norm)
        return f"clipped_sum({shown}{'' if self.rule == 'clip' else f', rule={rule}'})"

    @property
    def holds(self) -> bool:  # type: ignore[override]
        return not self.matches.by_layer

    def tensors(self) -> list[Tensor]:
        return trees.tensors(self.max_norm)

    def signature(self) -> Hashable:
        return ClippedSum, tuple(self.max_norm) if isinstance(self.max_norm, Mapping) else None

    def bind(self, layout: Layout) -> Reduction:
        bounds = _checked_bounds(self.max_norm, waits=False)
        if isinstance(self.max_norm, Mapping):
            matches = _matches(tuple(self.max_norm), _names(layout))
        else:
            leaves = tuple(range(len(layout.leaves)))
            matches = Matches((0,) * len(leaves), (leaves,), False)
        return replace(self, bounds=bounds, matches=matches)

    def step(self, chunk: Chunk, leaf: int, rows: Rows) -> None:
        chunk.pieces.update(self.shares(chunk, leaf, rows))

    def shares(self, chunk: Chunk, leaf: int, rows: Rows) -> Iterator[tuple[int, Any]]:
        """A pattern's rows wait for its last leaf, and each then goes as its sum is made."""
        pattern = self.matches.pattern_of[leaf]
        waiting = chunk.pieces.setdefault(("rows", pattern), {})
        with full_precision():
            waiting[leaf] = rows = rows.compact()
            chunk.accumulate(("squares", pattern), rows.squares())
            if (terms := rows.terms()) is not None:
                chunk.accumulate(("terms", pattern), terms.detach())
            if len(waiting) < len(leaves := self.matches.leaves_of[pattern]):
                return
            norms, apart = _norms(chunk, pattern)
        scales = together = self._scales(norms, self.bounds[pattern])
        if apart:
            together = scales.index_fill(0, torch.tensor(apart, device="cpu"), 0)
        for leaf in leaves:
            with full_precision():
                share = (rows := waiting.pop(leaf)).weighted(together)
                for row in apart:
                    share = share + scales[row] * rows[row : row + 1].dense()[0]
            yield leaf, share

    def _scales(self, norms: Tensor, bound: Any) -> Tensor:
        if isinstance(bound, Tensor):
            bound = moved(bound, norms.device, norms.dtype).reshape(())
            bound = torch.where(bound > 0, bound, torch.nan)  # on a GPU, nothing has looked
        # A hair under the bound, so that rounding in the norm cannot carry a row over it.
        limit = bound * (1 - 8 * torch.finfo(norms.dtype).eps)
        if callable(self.rule):
            scales = _checked_scales(self.rule(norms.clone(), bound), norms)
        elif self.rule == "normalize":
            scales = limit / (norms + _STABILITY)
        else:
            scales = torch.where(norms <= limit, 1, limit / norms.clamp_min(limit))
        # An infinite norm gives 0, and a NaN stays. A row with an infinite element gives NaN too.
        return torch.where(norms.isfinite(), scales, norms.reciprocal())


def _norms(chunk: Chunk, pattern: int) -> tuple[Tensor, list[int]]:
    """The norms to clip by, and the rows that must be made and added apart from the others.

    Where a row's terms are huge and cancel, their rounding can move a sum by more than the row
    does, so it counts towards the norm. Where that matters, or a square overflows, a CPU takes the
    dense row in its place. A GPU would have to wait to look, and a recording cannot look.
    """
    leaves = chunk.pieces["rows", pattern]
    eps = max(torch.finfo(wide).eps for wide in {chunk.layout.leaves[n].wide for n in leaves})
    padded = squares = chunk.pieces["squares", pattern]
    if ("terms", pattern) in chunk.pieces:
        terms = chunk.pieces["terms", pattern].nan_to_num(torch.inf, torch.inf)
        padded = squares.add(terms, alpha=(_ROUNDING * eps) ** 2)
    norms = root(padded)
    watched = torch_private.dispatch_mode_active() or torch_private.transform_level() is not None
    if watched or not norms.is_cpu:
        return norms, []
    apart = (~(padded - squares <= 128 * eps * squares)).nonzero().squeeze(1)
    for row in apart.tolist():
        dense = (Dense(rows[row : row + 1].dense().double()) for rows in leaves.values())
        exact = root(total(rows.squares() for rows in dense))[0]
        exact = torch.where(exact.isfinite(), exact, torch.nan)
        norms = norms.index_put((torch.tensor(row, device="cpu"),), exact.to(norms))
    return norms, apart.tolist()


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
    order = sorted(range(len(names)), key=names.__getitem__)
    found: list[list[int]] = [[] for _ in names]
    leaves_of = []
    for number, pattern in enumerate(patterns):
        start = re.split(r"[*?[]", pattern)[0]  # only names that start so can match
        low = bisect_left(order, start, key=names.__getitem__)
        high = bisect_left(order, start + chr(sys.maxunicode), key=names.__getitem__)
        matches = pattern.__eq__ if start == pattern else partial(fnmatchcase, pat=pattern)
        leaves_of.append(tuple(sorted(leaf for leaf in order[low:high] if matches(names[leaf]))))
        for leaf in leaves_of[-1]:
            found[leaf].append(number)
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
    return Matches(tuple(own[0] for own in found), tuple(leaves_of), by_layer)


def _checked_bounds(max_norm: Any, waits: bool) -> tuple[float | Tensor, ...]:
    """Each pattern's bound. A tensor on a GPU is looked at only if it `waits`."""
    if not isinstance(max_norm, Mapping):
        return (_checked_bound(max_norm, "max_norm", waits),)
    if not max_norm or not all(isinstance(pattern, str) for pattern in max_norm):
        raise (TypeError if max_norm else ValueError)(
            f"clipped_sum: `max_norm` has the keys {list(max_norm)[:3]}. Pass patterns of leaf "
            "names, as in {'body.*': 1.0, 'head.*': 0.5}."
        )
    return tuple(_checked_bound(c, f"max_norm[{p!r}]", waits) for p, c in max_norm.items())


def _checked_bound(value: Any, name: str, waits: bool) -> float | Tensor:
    constant = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
    if isinstance(value, bool) or not (isinstance(value, Real) or constant):
        raise TypeError(
            f"clipped_sum: `{name}` is {value!r}. Pass one plain number, or a dict from patterns "
            "of leaf names to numbers."
        )
    if (waits or getattr(value, "is_cpu", True)) and not value > 0:
        raise ValueError(f"clipped_sum: `{name}` is {value}. Pass a number above zero.")
    return value if constant else float(value)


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
            together, and every leaf must match exactly one pattern. A bound may be a tensor of one
            element, which is read at each call.
        rule: `"clip"` scales a row by `min(1, C / norm)`, and `"normalize"` by
            `C / (norm + 0.01)`. A callable takes `(norms, C)` for a few rows, and gives each its
            scale from its own norm alone.
    """
    if not callable(rule) and not (isinstance(rule, str) and rule in ("clip", "normalize")):
        raise (ValueError if isinstance(rule, str) else TypeError)(
            f'clipped_sum: `rule` is {rule!r}. Pass "clip", "normalize", or a function of '
            "(norms, max_norm) that gives the scales."
        )
    _checked_bounds(max_norm, waits=True)
    return ClippedSum(max_norm, rule)
