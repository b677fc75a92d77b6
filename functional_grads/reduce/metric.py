"""The `metric=` option: a diagonal for each leaf, or a `Kronecker` product or its inverse."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from numbers import Real
from typing import Any, NamedTuple, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_private, trees
from ..rows import Layout, Leaf, Metric, Rows, moved, needs_graph
from ..rows.whitening import Change
from .reduction import Reduction

_ROUNDING = 1e-4
"""Asymmetry and negative eigenvalues below this share of a factor's size are rounding."""
_spectra = WeakIdKeyDictionary()
"""For a matrix factor: its version, a copy of it, and that copy's spectrum."""
_warm: WeakSet[Measured] = WeakSet()
"""The reductions whose metric has been checked once. They do not wait for a GPU to check again."""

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
        metrics = metrics_of(self.metric, layout, waits=self not in _warm)
        _warm.add(self)
        return replace(self, metrics=tuple(metrics))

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
        relative: For each of `dampings`, whether it is relative.
    """

    factors: Any
    dampings: tuple[Any, ...] = field(default=(), kw_only=True)
    relative: tuple[bool, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        for path, pair, _ in self._pairs():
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
        spelled = f"Kronecker(<{len(list(self._pairs()))} leaves>)"
        for damping, relative in self._inverses():
            shown = "..." if trees.children(damping) else damping
            spelled += f".inverse({shown}{', relative=True' * relative})"
        return spelled

    def inverse(self, damping: Any, *, relative: bool = False) -> Kronecker:
        """The metric `(M + damping·I)⁻¹`, exactly, from each factor's eigenvectors.

        Args:
            damping: A number, or a tree with one for each leaf. It may be zero only where no
                factor is singular.
            relative: Whether to multiply each leaf's damping by that leaf's mean eigenvalue. A
                leaf whose block is all zero takes the damping as it is.
        """
        if not isinstance(relative, bool):
            raise TypeError(f"Kronecker.inverse: `relative` is {relative!r}. Pass True or False.")
        by_leaf = trees.children(damping) is not None
        for path, pair, own in self._pairs(damping):
            _require_damping(own, f"Kronecker.inverse: `damping{path * by_leaf}`", waits=True)
            sides = _sides(pair, f"Kronecker.inverse: `factors{path}`", waits=True)
            if own == 0 and not self.dampings and any(side.singular for side in sides):
                raise ValueError(
                    f"Kronecker.inverse: `factors{path}` is singular. Pass a `damping` above zero."
                )
        last = float(damping) if _is_number(damping) else damping, relative
        dampings, relatives = zip(*self._inverses(), last, strict=True)
        return replace(self, dampings=dampings, relative=relatives)

    def _inverses(self) -> Iterator[tuple[Any, bool]]:
        return zip_longest(self.dampings, self.relative, fillvalue=False)

    def _pairs(self, damping: Any = None) -> Iterator[tuple[str, Any, Any]]:
        """Each leaf's path, its factors, and its part of `damping`."""
        pairs, spec = trees.flatten(self.factors, _is_pair)
        dampings = trees.mirror(damping, spec.unflatten([0] * len(pairs)), "damping")
        for path, pair, own in zip(spec.paths(), pairs, dampings, strict=True):
            if pair is not None:
                yield "".join(f"[{key!r}]" for key in path), pair, own


def metrics_of(metric: Any, layout: Layout, waits: bool = True) -> list[Metric]:
    """Each leaf's part of a `metric=`. Values on a GPU are checked only if it `waits`."""
    factored = isinstance(metric, Kronecker)
    tree = metric.factors if factored else metric
    if isinstance(tree, Mapping) and isinstance(layout.template, Mapping):
        _require_same_keys(tree, layout.template)
    named = [(f"reduce: `metric{path}`", value) for path, value in layout.by_leaf(tree, "metric")]
    places = zip(layout.leaves, named, strict=True)
    if not factored:
        return [_diagonal(value, leaf, name, waits) for leaf, (name, value) in places]
    inverses = [(layout.by_leaf(own, "damping"), relative) for own, relative in metric._inverses()]
    return [
        _kronecker(pair, [(own[n][1], relative) for own, relative in inverses], leaf, name, waits)
        for n, (leaf, (name, pair)) in enumerate(places)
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


def _diagonal(value: Any, leaf: Leaf, name: str, waits: bool) -> Metric:
    if _is_number(value):
        _require_non_negative(torch.tensor(value, dtype=leaf.wide, device="cpu"), name)
        return Metric(lambda: [torch.full((1, 1), value, dtype=leaf.wide, device=leaf.device)])
    if hasattr(value, "__array_interface__"):
        value = torch.tensor(value, dtype=leaf.wide, device="cpu")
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
    _require_non_negative(value, name, waits)
    value = _followed(value).reshape((1,) * (max(len(leaf.shape), 1) - value.dim()) + value.shape)

    def diagonal() -> list[Tensor]:
        own = moved(value, leaf.device, leaf.wide)
        if own.shape[1:].numel() == 1:
            return [own.reshape(len(own), 1)]
        own = own.expand(-1, *leaf.shape[1:]).flatten(1)
        return [own.repeat_interleave(2, 1) if leaf.dtype.is_complex else own]

    return Metric(diagonal)


def _kronecker(
    pair: Any, inverses: list[tuple[Any, bool]], leaf: Leaf, name: str, waits: bool
) -> Metric:
    """One leaf's part of a `Kronecker`. `name` starts a message about it."""
    lengths = tuple(map(len, pair)) if _is_pair(pair) else type(pair).__name__
    if lengths != (leaf.height, leaf.width):
        raise ValueError(
            f"{name} has factors of the sides {lengths}, but the leaf has the shape "
            f"{tuple(leaf.shape)}. Pass (left, right) of the sides {(leaf.height, leaf.width)}."
        )
    for damping, _ in inverses:
        _require_damping(damping, f"{name}'s damping", waits)
    inverses = [(_followed(damping), relative) for damping, relative in inverses]
    left, right = (side.like(leaf) for side in _sides(pair, name, waits))
    down, across = left.values.unsqueeze(1), right.values.unsqueeze(0)

    def eigenvalues() -> list[Tensor]:
        """Those of `left ⊗ right`, and then those after each inverse."""
        found = [down * across]
        for damping, relative in inverses:
            if relative:
                damping = damping * torch.where((mean := found[-1].mean()) == 0, 1, mean)
            found.append((found[-1] + damping).reciprocal())
        return found

    def change(order: int) -> Change:
        """The metric's change in its eigenbasis, with right derivatives up to `order`."""
        if not inverses and (left.singular or right.singular):  # its root has no second one
            order = 1
        of_left, of_right = left.change_up_to(order), right.change_up_to(order)

        def of_product(x: Tensor) -> Tensor:  # (Λ + E) x (Γ + F) − Λ x Γ
            first = torch.zeros_like(x) if of_left is None else of_left @ x
            return first * across + (0 if of_right is None else (down * x + first) @ of_right)

        def of_inverse(inner: Change, w: Tensor, x: Tensor) -> Tensor:  # by Neumann's series
            first = w * inner(w * x)
            return w * inner(first) - first if order > 1 else -first

        found: Change = of_product
        for values in eigenvalues()[1:]:
            found = partial(of_inverse, found, values)
        return found

    return Metric(
        lambda: eigenvalues()[-1:] if inverses else [down, across],
        left.vectors,
        right.vectors,
        None if left.change is None and right.change is None else change,
    )


def _require_damping(damping: Any, name: str, waits: bool) -> None:
    if not _is_number(damping) and not (isinstance(damping, Tensor) and not damping.dim()):
        raise TypeError(f"{name} is {damping!r}. Pass one number, or one for each leaf.")
    if (waits or getattr(damping, "is_cpu", True)) and not 0 <= damping < math.inf:
        raise ValueError(f"{name} is {damping}. Pass a finite number, at least zero.")


def _followed(value: Any) -> Any:
    """A tensor of the metric, detached if the metric is bound with no graph."""
    idle = isinstance(value, Tensor) and value.requires_grad and not torch.is_grad_enabled()
    return value.detach() if idle else value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _require_non_negative(values: Tensor, name: str, waits: bool = True) -> None:
    if values.is_complex():
        raise TypeError(f"{name} is complex. Pass real numbers.")
    if not values.numel() or not (waits or values.is_cpu):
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
    """A factor's eigenvalues and eigenvectors. A vector is its own eigenvalues."""

    values: Tensor
    vectors: Tensor | None = None
    change: Tensor | None = None
    """Zeros that carry the derivatives of the factor's off-diagonal part in that basis. The
    eigenvectors are constants, since they have no derivative where an eigenvalue repeats."""

    def like(self, leaf: Leaf) -> _Spectrum:
        parts: list[Any] = [None if t is None else moved(t, leaf.device, leaf.wide) for t in self]
        return _Spectrum(*parts)

    def change_up_to(self, order: int) -> Tensor | None:
        """`change`, whose later derivatives are NaN. A series that stops there has them wrong."""
        return None if self.change is None else self.change + self.change ** (order + 0.5)

    @property
    def singular(self) -> bool:
        if not len(self.values):
            return False
        rounding = 0 if self.vectors is None else 4 * torch.finfo(self.values.dtype).eps
        return bool(self.values.min() <= rounding * self.values.max())


def _sides(pair: Any, name: str, waits: bool) -> list[_Spectrum]:
    return [
        _spectrum(factor, f"{name}, in its {side} factor,", waits)
        for factor, side in zip(pair, ("left", "right"), strict=True)
    ]


def _spectrum(factor: Tensor, name: str, waits: bool) -> _Spectrum:
    if factor.dim() == 1 or len(factor) < 2 or factor.is_complex():
        _require_non_negative(factor, name, waits)
        return _Spectrum(_followed(factor).flatten())
    if torch_private.transform_level() is None:
        values, vectors = _remembered(factor, name, waits)
    else:
        values, vectors = _decomposed(factor.detach(), name)
    if not needs_graph(_followed(factor)):
        return _Spectrum(values, vectors)
    zeros = (factor - factor.detach()).to(vectors)
    change = vectors.T @ (zeros + zeros.T) @ vectors / 2
    return _Spectrum(values + change.diagonal(), vectors, change - change.diagonal().diag())


def _remembered(factor: Tensor, name: str, waits: bool) -> tuple[Tensor, Tensor]:
    """`_decomposed`, once for as long as the factor keeps its values."""
    version = None if factor.is_inference() else torch_private.version_of(factor)
    if factor in _spectra:
        seen, copy, (values, vectors) = _spectra[factor]
        if (copy.shape, copy.dtype, copy.device) == (factor.shape, factor.dtype, factor.device):
            if not (waits or factor.is_cpu or version is None) and seen == version:
                # A write through `.data` leaves the version as it is. It must not pass unseen.
                return torch.where((copy == factor).all(), values, torch.nan), vectors
            if torch.equal(copy, factor):
                _spectra[factor] = version, copy, (values, vectors)
                return values, vectors
    with torch.inference_mode(False), torch.no_grad():
        _spectra[factor] = version, factor.clone(), _decomposed(factor, name)
    return _spectra[factor][2]


def _decomposed(factor: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of a factor that is checked to be a metric."""
    matrix = (factor.cpu() if factor.is_mps else factor).double()
    _require_non_negative(matrix.abs(), name)
    dtype = factor.dtype if factor.is_floating_point() else torch.float64
    slack = max(_ROUNDING, 4 * torch.finfo(dtype).eps)
    if (matrix - matrix.T).abs().max() > slack * matrix.abs().max():
        raise ValueError(f"{name} is not symmetric. Pass the factor itself, not a root of it.")
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    if values[0] < -slack * values[-1].abs():
        raise ValueError(
            f"{name} has the negative eigenvalue {float(values[0]):.3g}. Pass a positive "
            "semi-definite matrix."
        )
    wide = torch.promote_types(dtype, torch.float32)
    return values.clamp(min=0).to(factor.device, wide), vectors.to(factor.device, wide)
