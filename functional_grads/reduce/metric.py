"""The `metric=` option, which changes the coordinates of rows before a reduction sees them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import trees
from ..rows import Layout, Leaf, Metric, Rows
from .kronecker_metric import Kronecker, is_number, metric_of, require_non_negative
from .reduction import Reduction

M = TypeVar("M", bound="Measured")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Measured(Reduction):
    """A reduction that takes a metric."""

    metric: Any = None
    metrics: tuple[Metric, ...] = field(default=())
    """Once bound: each leaf's, if there is one."""

    def spelled(self, name: str, *options: str) -> str:
        """The call that made it."""
        metric = "" if self.metric is None else "metric=..."
        return f"{name}({', '.join(filter(None, [*options, metric]))})"

    def tensors(self) -> list[Tensor]:
        return trees.tensors(self.metric)

    def signature(self) -> Hashable:
        return (
            type(self).__name__,
            type(self.metric).__name__,
            len(getattr(self.metric, "dampings", ())),
        )

    def bind(self: M, layout: Layout) -> M:
        if self.metric is None:
            return self
        return replace(self, metrics=tuple(metrics_of(self.metric, layout)))

    def whitened(self, leaf: int, rows: Rows) -> Rows:
        """Rows whose plain inner products are those of `rows` under the metric."""
        return self.metrics[leaf].whitener()(rows) if self.metrics else rows

    def measured(
        self, leaf: int, rows: Rows, measure: Callable[[Rows], Tensor], symmetric: bool = False
    ) -> Tensor:
        """`measure` of the whitened rows, a few at a time."""
        if not self.metrics:
            return measure(rows)
        metric = self.metrics[leaf]
        whiten, each = metric.whitener(symmetric), metric.scratch(rows)
        each = max(each, 3 * rows.size) if symmetric else each
        return rows.per_row(lambda part: measure(whiten(part)), each)

    def squares(self, leaf: int, rows: Rows) -> Tensor:
        if not self.metrics:
            return rows.squares()
        return self.measured(leaf, rows, lambda part: part.squares())


def metrics_of(metric: Any, layout: Layout) -> list[Metric]:
    if not torch.is_grad_enabled():
        metric = trees.map_tensors(lambda t: t.detach() if t.requires_grad else t, metric)
    factored = isinstance(metric, Kronecker)
    tree = metric.factors if factored else metric
    if isinstance(tree, Mapping) and isinstance(layout.template, Mapping):
        _require_same_keys(tree, layout.template)
    named = [(f"reduce: `metric{path}`", value) for path, value in layout.by_leaf(tree, "metric")]
    return [
        metric_of(value, metric.dampings, leaf, name) if factored else _diagonal(value, leaf, name)
        for leaf, (name, value) in zip(layout.leaves, named, strict=True)
    ]


def _require_same_keys(metric: Mapping[Any, Any], leaves: Mapping[Any, Any]) -> None:
    if missing := [key for key in leaves if key not in metric]:
        raise ValueError(
            f"reduce: `metric` has no entry for {_some(missing)}. Give one for each differentiated "
            "leaf, or differentiate fewer with make_pure's `select=`."
        )
    if extra := [key for key in metric if key not in leaves]:
        raise ValueError(
            f"reduce: `metric` has an entry for {_some(extra)}, which is not differentiated. "
            "Keep only the entries of the differentiated leaves."
        )


def _some(keys: list[Any]) -> str:
    return ", ".join(map(repr, keys[:4])) + (f" and {len(keys) - 4} more" if keys[4:] else "")


def _diagonal(value: Any, leaf: Leaf, name: str) -> Metric:
    if is_number(value) or hasattr(value, "__array_interface__"):
        value = torch.tensor(value, dtype=leaf.wide, device=leaf.device)
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is a {type(value).__name__}. Pass a number or a tensor for each leaf; pairs "
            "of factors go in fg.Kronecker(factors)."
        )
    sizes = zip(reversed(value.shape), reversed(leaf.shape), strict=False)
    if value.dim() > len(leaf.shape) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"{name} has the shape {tuple(value.shape)}, which does not broadcast to the leaf's, "
            f"{tuple(leaf.shape)}. Pass a tree like the differentiated argument."
        )
    require_non_negative(value, name)
    value = value.reshape((1,) * (max(len(leaf.shape), 1) - value.dim()) + value.shape)

    def diagonal() -> list[Tensor]:
        own = value.to(leaf.device, leaf.wide)
        if own.shape[1:].numel() == 1:
            return [own.reshape(len(own), 1)]
        own = own.expand(-1, *leaf.shape[1:]).flatten(1)
        return [own.repeat_interleave(2, 1) if leaf.dtype.is_complex else own]

    return Metric(diagonal)
