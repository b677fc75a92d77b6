"""Metrics of every kind for some parameters, each beside its dense matrix."""

import torch

import functional_grads as fg

KINDS = ("diagonal", "broadcast", "kronecker", "inverse", "inverse of diagonals")


def _factor(side, whole):
    if not whole:
        return torch.rand(side, dtype=torch.float64)
    root = torch.randn(side, side + 1, dtype=torch.float64)
    return root @ root.T / side


def _broadcast(shape, turn):
    """In turn a number, a value for each entry of the first axis, and one for the last's."""
    if turn % 3 == 0 or not shape:
        return 0.5 + turn
    sizes = (shape[0], *[1] * (len(shape) - 1)) if turn % 3 == 1 else shape[-1:]
    return torch.rand(sizes, dtype=torch.float64)


def as_matrix(factor):
    return factor.diag() if factor.dim() == 1 else factor.contiguous()


def metric_and_matrix(kind, params):
    """What to pass as `metric=`, and the `(n_params, n_params)` matrix that it stands for."""
    shapes = {name: p.shape for name, p in params.items()}
    if kind is None:
        return None, torch.eye(sum(map(torch.Size.numel, shapes.values())), dtype=torch.float64)
    if kind in ("diagonal", "broadcast"):
        metric = {
            name: _broadcast(shape, turn)
            if kind == "broadcast"
            else torch.randn(shape, dtype=torch.float64).add(1).relu()  # with some zeros
            for turn, (name, shape) in enumerate(shapes.items())
        }
        whole = [torch.ones(shapes[name], dtype=torch.float64) * metric[name] for name in shapes]
        return metric, torch.cat([own.flatten() for own in whole]).diag()
    factors = {
        name: (
            _factor(shape[:1].numel(), kind != "inverse of diagonals" and turn % 5 != 3),
            _factor(shape[1:].numel(), kind != "inverse of diagonals" and turn % 5 != 4),
        )
        for turn, (name, shape) in enumerate(shapes.items())
    }
    blocks = [torch.kron(*map(as_matrix, pair)) for pair in factors.values()]
    if kind == "kronecker":
        return fg.Kronecker(factors), torch.block_diag(*blocks)
    inverses = [torch.linalg.inv(block + 0.3 * torch.eye(len(block)).double()) for block in blocks]
    return fg.Kronecker(factors).inverse(0.3), torch.block_diag(*inverses)


def square_root(matrix):
    if torch.equal(matrix, matrix.diag().diag()):
        return matrix.sqrt()
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=0).sqrt() @ vectors.T


def projected(flat, params, dim):
    """The plain projection of flat rows: that of a linear function's gradients."""

    def linear(params, row):
        return torch.cat([p.flatten() for p in params.values()]) @ row[0]

    return fg.per_sample_grad(linear, reduce=fg.reduce.project(dim))(params, flat)


def kronecker_factors(rows, max_side=4096):
    """From `{name: (N, *shape)}`."""
    factors = {}
    for name, own in rows.items():
        g = own.reshape(len(own), own.shape[1:2].numel(), -1)
        left, right = (g @ g.mT).mean(0), (g.mT @ g).mean(0)
        right = right / left.trace() if left.trace() else right
        factors[name] = tuple(f if len(f) <= max_side else f.diag() for f in (left, right))
    return factors


def dense_gram(rows, matrix=None, block=None, trace=None):
    """`gram`'s definition, from `(*R, n_params)` rows."""
    axes = "abcdef"[: rows.dim() - 1]
    moved = rows if matrix is None else rows @ matrix
    summed = "" if trace is None else axes[trace]
    if block is None:
        first, second = (axes.replace(summed, ""), axes.replace(summed, "").upper())
        other = axes.upper().replace(summed.upper(), summed)
        pairs = torch.einsum(f"{axes}p,{other}p->{first}{second}", moved, rows)
        return pairs.reshape(pairs.shape[: len(first)].numel(), -1)
    own = axes[block]
    rest = axes.replace(own, "").replace(summed, "")
    return torch.einsum(f"{axes}p,{axes.replace(own, 'z')}p->{rest}{own}z", moved, rows)


def every_reduction(rows, axes, params, kind):
    """By name, `(reduce, its result)` for a dict of rows whose shape has that many axes."""
    shape = next(iter(rows.values())).shape[:axes]
    rows = {name: own.reshape(shape.numel(), *own.shape[axes:]) for name, own in rows.items()}
    flat = torch.cat([own.reshape(len(own), -1) for own in rows.values()], 1)
    shaped, (metric, matrix) = flat.view(*shape, -1), metric_and_matrix(kind, params)
    queries = {name: own[:3] for name, own in rows.items()}
    norms, blocks = ((shaped @ matrix) * shaped).sum(-1).sqrt(), dense_gram(shaped, matrix, block=1)
    together = {
        "flat": (fg.reduce.flat(), shaped),
        "norm": (fg.reduce.norm(metric=metric), norms),
        "dots": (fg.reduce.dot(queries, stacked=True, metric=metric), shaped @ matrix @ flat[:3].T),
        "project": (
            fg.reduce.project(8, metric=metric),
            projected(flat @ square_root(matrix), params, 8).view(*shape, 8),
        ),
        "moments": (
            fg.reduce.moments(),
            [
                {name: of(own) for name, own in rows.items()}
                for of in (_mean, lambda g: _mean(g**2), lambda g: g.var(0, correction=0))
            ],
        ),
        "gram": (fg.reduce.gram(metric=metric), dense_gram(shaped, matrix)),
        "trace": (fg.reduce.gram(trace=1), dense_gram(shaped, trace=1)),
        "blocks": (fg.reduce.gram(metric=metric, block=1), blocks),
    }
    return {
        "norm": together["norm"],
        "blocks": together["blocks"],
        "kronecker": (fg.reduce.kronecker(), kronecker_factors(rows)),
        "together": tuple({name: pair[n] for name, pair in together.items()} for n in (0, 1)),
    }


def _mean(rows):
    return rows.mean(0)
