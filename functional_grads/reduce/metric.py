"""The `metric=` option: a diagonal for each leaf, or a `Kronecker` product or its inverse."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_private, trees
from ..rows import Layout, Leaf, Metric, Rows, needs_graph
from .reduction import Reduction

_ROUNDING = 1e-4
"""Asymmetry and negative eigenvalues below this share of a factor's size are rounding."""
_spectra = WeakIdKeyDictionary()
M = TypeVar("M", bound="Measured")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Measured(Reduction):
    """The base of the reductions that take a metric, which whitens rows before they see them."""

    metric: Any = None
    metrics: tuple[Metric, ...] = field(default=())
    """Once bound: each leaf's, if there is one."""

    def spelled(self, name: str, *options: str) -> str:
        """The call that made this reduction, for its `repr`."""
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
        return replace(self, metrics=tuple(_metrics_of(self.metric, layout)))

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


@dataclass(frozen=True, eq=False, repr=False)
class Kronecker:
    """A metric with one block for each leaf, `left ⊗ right`. For rows seen as matrices `G` of
    shape `(shape[0], rest)`, it is the inner product

        sum(trace(G_i[k].T @ left @ G_j[k] @ right) for k, (left, right) in factors.items())

    `reduce.kronecker()` makes one, and the factors of any KFAC library fit.

    Examples:
        >>> import torch, functional_grads as fg
        >>> metric = fg.Kronecker({"w": (torch.eye(2), torch.tensor([1.0, 3.0]))})
        >>> norm = fg.reduce.norm(metric=metric.inverse(damping=1.0))
        >>> fg.pixel_jacobian(lambda p: p["w"][0, 1], reduce=norm)({"w": torch.ones(2, 2)})
        tensor(0.5000)

    Attributes:
        factors: A `(left, right)` pair for each leaf. Each is a symmetric matrix with no negative
            eigenvalue, or a vector for a diagonal one.
        dampings: Empty, unless `inverse` made this metric. An inverse is no Kronecker product, so
            it keeps the `factors` that it is the inverse of.
    """

    factors: Any
    dampings: tuple[Any, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        for path, pair in self._pairs():
            if not _is_pair(pair):
                raise TypeError(
                    f"Kronecker: `factors{path}` is a {type(pair).__name__}. Pass a pair of "
                    "tensors for each leaf, as in {name: (left, right)}."
                )
            if any(f.shape not in (f.shape[:1], 2 * f.shape[:1]) or not f.dim() for f in pair):
                shapes = " and ".join(str(tuple(factor.shape)) for factor in pair)
                raise ValueError(
                    f"Kronecker: `factors{path}` has the shapes {shapes}. Pass square matrices, "
                    "or vectors for diagonal ones."
                )

    def __repr__(self) -> str:
        inverses = "".join(f".inverse({damping})" for damping in self.dampings)
        return f"Kronecker(<{len(list(self._pairs()))} leaves>){inverses}"

    def inverse(self, damping: float | Tensor) -> Kronecker:
        """The metric `(M + damping·I)⁻¹`, exactly, from each factor's eigenvectors.

        Args:
            damping: A number. It may be zero only if no factor is singular.
        """
        if not _is_number(damping) and not (isinstance(damping, Tensor) and not damping.dim()):
            raise TypeError(f"Kronecker.inverse: `damping` is {damping!r}. Pass one number.")
        if not 0 <= damping < math.inf:
            raise ValueError(
                f"Kronecker.inverse: `damping` is {damping}. Pass a finite number, at least zero."
            )
        for path, pair in self._pairs():
            sides = _sides(pair, f"Kronecker.inverse: `factors{path}`")
            if damping == 0 and not self.dampings and any(side.singular for side in sides):
                raise ValueError(
                    f"Kronecker.inverse: `factors{path}` is singular. Pass a `damping` above zero."
                )
        damping = damping if isinstance(damping, Tensor) else float(damping)
        return replace(self, dampings=(*self.dampings, damping))

    def _pairs(self) -> Iterator[tuple[str, Any]]:
        pairs, spec = trees.flatten(self.factors, _is_pair)
        for path, pair in zip(spec.paths(), pairs, strict=True):
            if pair is not None:
                yield "".join(f"[{key!r}]" for key in path), pair


def _metrics_of(metric: Any, layout: Layout) -> list[Metric]:
    if not torch.is_grad_enabled():
        metric = trees.map_tensors(lambda t: t.detach() if t.requires_grad else t, metric)
    factored = isinstance(metric, Kronecker)
    tree = metric.factors if factored else metric
    if isinstance(tree, Mapping) and isinstance(layout.template, Mapping):
        _require_same_keys(tree, layout.template)
    named = [(f"reduce: `metric{path}`", value) for path, value in layout.by_leaf(tree, "metric")]
    return [
        _kronecker(value, metric.dampings, leaf, name) if factored else _diagonal(value, leaf, name)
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
    if _is_number(value) or hasattr(value, "__array_interface__"):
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
    _require_non_negative(value, name)
    value = value.reshape((1,) * (max(len(leaf.shape), 1) - value.dim()) + value.shape)

    def diagonal() -> list[Tensor]:
        own = value.to(leaf.device, leaf.wide)
        if own.shape[1:].numel() == 1:
            return [own.reshape(len(own), 1)]
        own = own.expand(-1, *leaf.shape[1:]).flatten(1)
        return [own.repeat_interleave(2, 1) if leaf.dtype.is_complex else own]

    return Metric(diagonal)


def _kronecker(pair: Any, dampings: tuple[Any, ...], leaf: Leaf, name: str) -> Metric:
    """One leaf's part of a `Kronecker`. `name` starts a message about it."""
    lengths = tuple(map(len, pair)) if _is_pair(pair) else type(pair).__name__
    if lengths != (leaf.height, leaf.width):
        raise ValueError(
            f"{name} has factors of the sides {lengths}, but the leaf has the shape "
            f"{tuple(leaf.shape)}. Pass (left, right) of the sides {(leaf.height, leaf.width)}."
        )
    sides = _sides(pair, name)
    down, across = (side.values.to(leaf.device, leaf.wide) for side in sides)

    def diagonal() -> list[Tensor]:
        if not dampings:
            return [down.unsqueeze(1), across.unsqueeze(0)]
        values = torch.outer(down, across)
        for damping in dampings:
            values = (values + damping).reciprocal()
        return [values]

    vectors = (None if s.vectors is None else s.vectors.to(leaf.device, leaf.wide) for s in sides)
    return Metric(diagonal, *vectors)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _require_non_negative(values: Tensor, name: str) -> None:
    if values.is_complex():
        raise TypeError(f"{name} is complex. Pass real numbers.")
    if not values.numel():
        return
    low, high = (float(bound) for bound in values.detach().aminmax())
    if not 0 <= low <= high < math.inf:
        found = "a NaN" if math.isnan(low) else f"the entry {low if low < 0 else high:.3g}"
        raise ValueError(
            f"{name} has {found}. A metric's entries are finite and not negative; add damping "
            "before you invert a curvature."
        )


def _is_pair(value: Any) -> bool:
    pair = isinstance(value, (tuple, list)) and len(value) == 2
    return pair and all(isinstance(factor, Tensor) for factor in value)


class _Spectrum(NamedTuple):
    values: Tensor
    vectors: Tensor | None

    @property
    def singular(self) -> bool:
        if not len(self.values):
            return False
        rounding = 0 if self.vectors is None else 4 * torch.finfo(self.values.dtype).eps
        return bool(self.values.min() <= rounding * self.values.max())


def _sides(pair: Any, name: str) -> list[_Spectrum]:
    return [
        _spectrum(factor, f"{name}, in its {side} factor,")
        for factor, side in zip(pair, ("left", "right"), strict=True)
    ]


def _spectrum(factor: Tensor, name: str) -> _Spectrum:
    """A factor is decomposed once, for all dampings and calls, unless it is changed in place."""
    if factor.dim() == 1 or len(factor) < 2 or factor.is_complex():
        _require_non_negative(factor, name)
        return _Spectrum(factor.flatten(), None)
    if needs_graph(factor):
        return _decomposed(factor, name)
    version = None if factor.is_inference() else torch_private.version_of(factor)
    if factor not in _spectra or _spectra[factor][0] != version:
        with torch.inference_mode(False):
            _spectra[factor] = version, _decomposed(factor, name)
    return _spectra[factor][1]


def _decomposed(factor: Tensor, name: str) -> _Spectrum:
    matrix = (factor.cpu() if factor.is_mps else factor).double()
    _require_non_negative(matrix.abs(), name)
    dtype = factor.dtype if factor.is_floating_point() else torch.float64
    slack = max(_ROUNDING, 4 * torch.finfo(dtype).eps)
    if (matrix - matrix.T).abs().max() > slack * matrix.abs().max():
        raise ValueError(f"{name} is not symmetric. Pass the factor itself, not a root of it.")
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    if values[0] < -slack * values[-1].abs():
        raise ValueError(
            f"{name} has the negative eigenvalue {float(values[0].detach()):.3g}. Pass a positive "
            "semi-definite matrix."
        )
    wide = torch.promote_types(dtype, torch.float32)
    return _Spectrum(*(t.to(factor.device, wide) for t in (values.clamp(min=0), vectors)))
