"""A matrix that is known by its products, and the spaces that its vectors live in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from .. import trees
from ..engine.call import nested
from ..engine.chunks import Progress
from ..engine.memory import Budget
from ..engine.options import Settings
from ..engine.recompute import has_derivatives
from ..errors import warn
from ..interpreter import DefaultAutogradMode
from ..reduce import norm
from ..reduce.reduction import require_count
from ..rows import Layout, Leaf

# Preconditioned conjugate gradients, for many right-hand sides at once.

Product = Callable[[Tensor], Tensor]
"""A matrix's products with the rows of a `(k, columns)` tensor, as `(k, rows)`."""

_NAME = "Operator.solve"


def solve(
    product: Product, b: Tensor, damping: Any, precondition: Product, tol: float, steps: int | None
) -> Tensor:
    """`(A + damping·I)⁻¹` of each row of `b`, differentiable if `b`, `A` or `damping` is."""
    for name, value in ("damping", damping), ("tol", tol):
        is_number = isinstance(value, Real) or (isinstance(value, Tensor) and not value.ndim)
        if not (is_number and 0 <= value < math.inf):
            raise (ValueError if is_number else TypeError)(
                f"{_NAME}: `{name}` is {value!r}. Pass one finite number, at least zero."
            )
    steps = min(10 * b.shape[1] + 10, 10_000) if steps is None else steps
    steps = require_count(steps, "max_steps", _NAME)

    def damped(x: Tensor) -> Tensor:
        return product(x).to(x) + damping * x

    solved = partial(_solved, damped, precondition, tol, steps)
    if nested():  # the enclosing transform follows the iterations
        return solved(b)[0]
    x, residual = solved(b)
    return _Implicit.apply(residual, x, solved) if residual.requires_grad else x


class _Implicit(torch.autograd.Function):
    """The solution `x`, with its derivative `dx = A⁻¹ d(b - A x)`, in which `x` is a constant."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor, solved: Any) -> Tensor:
        ctx.solved = solved
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{_NAME}: its result can be differentiated only once. Leave out create_graph=True."
            )
        return ctx.solved(grad)[0], None, None


def _solved(A: Product, M: Product, tol: float, steps: int, b: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and `b - A x`. Where rounding leaves that above `tol`, the iterations start anew."""
    scale = vector_norm(b.detach(), dim=1, keepdim=True)
    scale = torch.where(scale == 0, 1, scale)
    x, residual, error, left = torch.zeros_like(b), b, math.inf, steps
    with Progress(_NAME, None, None, unit="step") as progress:
        while True:
            with DefaultAutogradMode(nested() and torch.is_grad_enabled()):
                step, bent = _iterated(A, M, residual / scale, tol, left, progress)
                x, left = x + scale * step, steps - progress.done
            residual, before = b - A(x), error
            errors = vector_norm(residual.detach() / scale, dim=1)
            error = float(errors.max()) if len(b) else 0.0
            if bent or not (left and tol < error < before / 2):
                break
    if bent:
        cause = "it has met negative curvature, so the matrix is not positive definite"
        remedy = "Raise `damping`, or take gauss_newton_operator in place of a Hessian"
    elif not math.isfinite(error):
        cause, remedy = "`b` or a product is not finite", "Look for a NaN in `b` and in `fn`"
    elif left:
        cause, remedy = "rounding keeps it from converging", "Raise `tol` or `damping`"
    else:
        cause = "it did not converge"
        remedy = "Raise `max_steps` or `damping`, or pass a `preconditioner`; A must be symmetric"
    if bent or not error <= tol:
        warn(
            f"{_NAME}: {cause}. After {steps - left} steps the relative residual is {error:.3g}, "
            f"and `tol` is {tol:.3g}. {remedy}."
        )
    return x, residual


def _iterated(
    A: Product, M: Product, r: Tensor, tol: float, steps: int, progress: Progress
) -> tuple[Tensor, bool]:
    """`A⁻¹ r`, and whether any direction had no positive curvature. A row that is done rests."""
    x, p, bent = torch.zeros_like(r), M(r), torch.zeros_like(r[:, 0], dtype=torch.bool)
    rz = vecdot(r, p)
    for _ in range(steps):
        live = ((vector_norm(r, dim=1) > tol) & (rz > 0) & ~bent).nonzero()[:, 0]
        if not len(live):
            break
        Ap = torch.zeros_like(p).index_copy(0, live, A(p[live])) if len(live) < len(p) else A(p)
        curvature = vecdot(p, Ap)
        bent = bent.index_copy(0, live, curvature[live] <= 0)
        alpha = _ratio(rz, curvature)
        x, r = x.addcmul(alpha, p), r.addcmul(alpha, Ap, value=-1)
        z, before = M(r), rz
        rz = vecdot(r, z)
        p = z.addcmul(_ratio(rz, before), p)
        progress.advance(1)
    return x, bool(bent.any())


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    """A column of quotients, with zero where `below` is not positive."""
    stops = below <= 0
    return (above / below.masked_fill(stops, 1)).masked_fill(stops, 0)[:, None]


class Space:
    """The vectors that are shaped like the floating-point tensors of a tree.

    A flat vector has the leaves in their order, and a complex number as two real ones.
    """

    def __init__(self, tree: Any) -> None:
        leaves, self._spec = trees.flatten(tree)
        self._has_entries = list(map(has_derivatives, leaves))
        self.leaves = [Leaf(t.shape, t.dtype, t.device) for t in filter(has_derivatives, leaves)]
        self.layout = Layout(self.leaves, self.tree(self.leaves), self.tree, [])
        self.sizes = [leaf.height * leaf.width for leaf in self.leaves]
        self.size, self.dtype, self.device = sum(self.sizes), self.layout.wide, self.layout.device

    def tree(self, leaves: Sequence[Any]) -> Any:
        own = iter(leaves)
        return self._spec.unflatten([next(own) if has else None for has in self._has_entries])

    def matrices(self, flat: Tensor) -> list[Tensor]:
        """`(k, size)` as `(k, height, width)` for each leaf."""
        pairs = zip(self.leaves, flat.split(self.sizes, 1), strict=True)
        return [own.unflatten(1, (leaf.height, leaf.width)).to(leaf.device) for leaf, own in pairs]

    def split(self, flat: Tensor) -> list[Tensor]:
        """`(k, size)` as `(k, *shape)` for each leaf, in its dtype."""
        pairs = zip(self.leaves, self.matrices(flat), strict=True)
        owned = ((leaf, own.clone() if leaf.dtype.is_complex else own) for leaf, own in pairs)
        return [leaf.restore(own).to(leaf.dtype) for leaf, own in owned]

    def joined(self, stacks: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        pairs = zip(self.leaves, stacks, strict=True)
        parts = [leaf.matrices(own).flatten(1).to(self.device, self.dtype) for leaf, own in pairs]
        return torch.cat(parts, 1)

    def flat(self, tree: Any, name: str) -> Tensor:
        """A tree that the user has given, checked, as `(1, size)`."""
        if isinstance(tree, Tensor) and len(self.leaves) > 1:
            raise ValueError(
                f"Operator: `{name}` is one tensor, where a tree of {len(self.leaves)} is needed. "
                "Pass such a tree, or multiply by a flat vector with `A @ v`."
            )
        given = self.layout.by_leaf(tree, name)
        for leaf, (path, value) in zip(self.leaves, given, strict=True):
            if not isinstance(value, Tensor) or value.shape != leaf.shape:
                found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(
                    f"Operator: `{name}{path}` must be a tensor of the shape {tuple(leaf.shape)}, "
                    f"but is {found}. Pass a tree like the operator's input."
                )
        return self.joined([value[None] for _, value in given])

    def rows(self, columns: Any, name: str) -> Tensor:
        """Flat vectors that the user has given, `(size,)` or `(size, k)`, as `(k, size)`."""
        columns = columns if isinstance(columns, Tensor) else torch.tensor(columns)
        if columns.ndim not in (1, 2) or len(columns) != self.size or columns.is_complex():
            raise ValueError(
                f"Operator: `{name}` is {columns.dtype} of the shape {tuple(columns.shape)}, but "
                f"the operator has {self.size} columns. Pass real numbers of the shape "
                f"({self.size},) or ({self.size}, k)."
            )
        rows = columns[None] if columns.ndim == 1 else columns.T
        return rows.to(self.device, self.dtype).contiguous()

    def require_like(self, other: Space, combination: str) -> None:
        if self.size != other.size:
            raise ValueError(
                f"Operator: in `{combination}`, sides of {self.size} and {other.size} meet. "
                "Look at each operator's `.shape`; `.T` transposes one."
            )
        ours, theirs = (trees.paths(space.layout.template) for space in (self, other))
        if ours != theirs and sorted(ours) == sorted(theirs):
            raise ValueError(
                f"Operator: in `{combination}`, the two dicts have the same keys in different "
                "orders. Put them in one order, as in {name: other[name] for name in params}."
            )


class Operator:
    """A matrix that is never held: what `jacobian_operator` and the like give.

    `A(tree)` takes a tree like the input to one like the output. `A @ v` takes flat vectors,
    `(columns,)` or `(columns, k)`. `A.T`, `A @ B`, `A + B`, `A - B` and `c * A` are operators too.
    The class is for annotations and `isinstance`, and not for deriving from.

    Examples:
        >>> import torch, functional_grads as fg
        >>> J = fg.jacobian_operator(lambda x: x.cumsum(0))(torch.zeros(3))
        >>> (J.T @ J).dense()
        tensor([[3., 2., 1.],
                [2., 2., 1.],
                [1., 1., 1.]])

    Attributes:
        shape: `(rows, columns)`, of the flattened leaves in their order.
        output: For what `jacobian_operator` gives, the function's result. Otherwise None.
    """

    __array_ufunc__ = None  # so that NumPy leaves `c * A` to us

    def __init__(
        self, codomain: Space, domain: Space, product: Product, transposed: Product
    ) -> None:
        self._codomain, self._domain = codomain, domain
        self._product, self._transposed = product, transposed
        self.shape = codomain.size, domain.size
        self.output: Any = None

    def __repr__(self) -> str:
        return f"<Operator of the shape {self.shape}, {self._domain.dtype}>"

    def __call__(self, tree: Any) -> Any:
        """The product with a tree like the input, as a tree like the output."""
        return _as_tree(self._codomain, self._product(self._domain.flat(tree, "tree")))

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, Operator):
            self._domain.require_like(other._codomain, "A @ B")
            return Operator(
                self._codomain,
                other._domain,
                lambda v: self._product(other._product(v)),
                lambda u: other._transposed(self._transposed(u)),
            )
        if not hasattr(other, "ndim"):
            raise TypeError(
                f"Operator: in `A @ v`, `v` is a {type(other).__name__}. Pass a flat tensor, or "
                "multiply by a tree with `A(tree)`."
            )
        found = self._product(self._domain.rows(other, "v"))
        return found[0] if other.ndim == 1 else found.T

    def __add__(self, other: Operator) -> Operator:
        if not isinstance(other, Operator):
            return NotImplemented
        self._domain.require_like(other._domain, "A + B")
        self._codomain.require_like(other._codomain, "A + B")

        def added(first: Product, second: Product) -> Product:
            return lambda v: (own := first(v)) + second(v).to(own)

        products = added(self._product, other._product), added(self._transposed, other._transposed)
        return Operator(self._codomain, self._domain, *products)

    def __mul__(self, factor: float | Tensor) -> Operator:
        if not (isinstance(factor, Real) or (isinstance(factor, Tensor) and not factor.ndim)):
            raise TypeError(
                f"Operator: in `c * A`, `c` is a {type(factor).__name__}, and not one number. For "
                "a matrix product, write `A @ v`."
            )
        products = (lambda v: factor * self._product(v)), (lambda u: factor * self._transposed(u))
        return Operator(self._codomain, self._domain, *products)

    __rmul__ = __mul__

    def __sub__(self, other: Operator) -> Operator:
        return self + -1 * other

    @property
    def T(self) -> Operator:
        """The transpose."""
        return Operator(self._domain, self._codomain, self._transposed, self._product)

    def dense(self) -> Tensor:
        """The matrix, from a product for each row or each column, whichever are fewer."""
        (rows, columns), space = self.shape, self._domain
        budget = Budget(Settings("Operator.dense"), space.device)
        budget.require_result(rows * columns * space.dtype.itemsize)
        eye = torch.eye(min(rows, columns), dtype=space.dtype, device=space.device)
        return self._transposed(eye) if rows <= columns else self._product(eye).T

    def solve(
        self,
        b: Any,
        damping: float | Tensor = 0.0,
        *,
        preconditioner: Any = None,
        tol: float = 1e-5,
        max_steps: int | None = None,
    ) -> Any:
        """`(A + damping·I)⁻¹ b` for a symmetric `A`, by conjugate gradients.

        If it does not converge, or meets negative curvature, it warns with its residual and gives
        the last iterate.

        Args:
            b: A tree like the input, or flat: `(columns,)` or `(columns, k)`. The result has the
                same form.
            damping: A number that is added to the diagonal.
            preconditioner: An approximate inverse, in any form that `metric=` takes.
            tol: The residual to reach, relative to the norm of `b`, for each right-hand side.
            max_steps: The most steps, each one product. None is ten times `columns`, up to 10,000.
        """
        space = self._domain
        if self.shape[0] != self.shape[1]:
            raise ValueError(
                f"Operator.solve: the operator has the shape {self.shape}, but it must be "
                "symmetric. For least squares, take (J.T @ J).solve(J.T(b))."
            )
        is_flat = hasattr(b, "ndim") and [b.shape] != [leaf.shape for leaf in space.leaves]
        rows = space.rows(b, "b") if is_flat else space.flat(b, "b")
        precondition = _metric_product(space, preconditioner)
        x = solve(self._product, rows, damping, precondition, tol, max_steps)
        return _as_tree(space, x) if not is_flat else x[0] if b.ndim == 1 else x.T

    def to_scipy(self) -> Any:
        """A `scipy.sparse.linalg.LinearOperator`, for `eigsh`, `svds`, `lsqr` and the rest."""
        from scipy.sparse.linalg import LinearOperator  # type: ignore[import-untyped]

        def on_arrays(operator: Operator) -> Callable[[Any], Any]:
            return torch.no_grad()(lambda v: (operator @ v.copy()).cpu().numpy())

        forward, backward = on_arrays(self), on_arrays(self.T)
        dtype = str(self._domain.dtype).removeprefix("torch.")
        return LinearOperator(self.shape, forward, backward, forward, dtype, backward)


def _as_tree(space: Space, flat: Tensor) -> Any:
    return space.tree([stack[0] for stack in space.split(flat)])


def _metric_product(space: Space, metric: Any) -> Product:
    """The product with anything that `metric=` takes, where None is the identity."""
    if metric is None:
        return lambda flat: flat
    with torch.no_grad():
        metrics = norm(metric=metric).bind(space.layout).metrics  # type: ignore[attr-defined]

    def product(flat: Tensor) -> Tensor:
        pairs = zip(metrics, space.matrices(flat), strict=True)
        return torch.cat([own.times(part).flatten(1).to(flat) for own, part in pairs], 1)

    return product
