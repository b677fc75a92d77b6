"""Pictures of gradients. They need matplotlib, which is imported only when one is drawn.

Each function draws on `ax`, or on a new figure, and returns the axes. Tensors may be on any device
and may require grad. A signed scale runs from `-limit`, in blue, to `limit`, in red, and `colorbar`
says whether to draw it. By default a scale covers 99.5% of the non-zero values, so that a few peaks
do not hide the rest.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["fields", "gram", "heatmap", "layer_norms", "signed_map"]


def signed_map(
    values: Tensor,
    image: Tensor | None = None,
    *,
    limit: float | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw one sample's gradient on a signed scale, over its `image` in grey.

    `values` is `(H, W)`, or `(C, H, W)` to be summed over channels; a batch axis of length one may
    come first. `image` is laid out likewise, in any range, and shows where values are near zero.

    >>> import torch, functional_grads as fg
    >>> x = torch.randn(4, 3, 8, 8)
    >>> ax = fg.plot.signed_map(fg.per_sample_grad(lambda x: x.sin().sum())(x)[0], x[0])
    """
    plane, grey = _channels_first(values, "values").sum(0), _grey(image)
    if grey is not None and grey.shape != plane.shape:
        raise ValueError(
            f"`image` is {tuple(grey.shape)} pixels, but `values` is {tuple(plane.shape)}. For a "
            "patch, crop the image to it. For a coarse map, use plot.heatmap(values.abs(), image)."
        )
    limit, ax, opacity = _limit(plane, limit), _axes(ax, "signed_map"), None
    if grey is not None:
        ax.imshow(grey.numpy(), cmap="gray", alpha=0.55)
        opacity = (2 * plane.abs() / limit).clamp(max=1).nan_to_num(0).numpy()
    _draw(ax, plane, -limit, limit, colorbar, opacity)
    ax.set(xticks=[], yticks=[])
    return ax


def heatmap(values: Tensor, image: Tensor | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw non-negative values, such as norms or uncertainties, from dark to bright.

    `values` and `image` are laid out as for `signed_map`, and a coarser map is resized to the
    image. The scale starts at zero, unless that would leave over a quarter of it unused.

    >>> import torch, functional_grads as fg
    >>> ax = fg.plot.heatmap(torch.rand(14, 14), torch.randn(3, 224, 224))
    """
    channels, grey = _channels_first(values, "values"), _grey(image)
    plane = channels.sum(0)
    low, high = plane.nan_to_num(math.inf).min().item(), _limit(plane, None)
    if (channels < -1e-4 * high).any():  # a variance may round to just below zero
        raise ValueError("`values` has negative entries. Pass its .abs(), or use plot.signed_map.")
    if grey is not None and grey.shape != plane.shape:
        if plane.numel() > grey.numel():
            raise ValueError("`values` has more pixels than `image`. Pass the map first.")
        plane = F.interpolate(plane[None, None], grey.shape, mode="bilinear")[0, 0]
    ax = _axes(ax, "heatmap")
    if grey is not None:
        ax.imshow(grey.numpy(), cmap="gray")
    _draw(ax, plane, low if high / 4 < low < high else 0, high, True, 1 if grey is None else 0.65)
    ax.set(xticks=[], yticks=[])
    return ax


def fields(
    values: Tensor | tuple[Tensor, Tensor],
    *,
    limit: float | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw one image's receptive fields on a signed scale, with a tile for each output position.

    `values` is what `receptive_field_grad` returned, or a slice `(H', W', C, rf_h, rf_w)` of its
    `.values`, to be summed over `C`. A large grid is thinned to 8 evenly spaced positions a side,
    or as few as 4 if the fields are large, and the ticks name them.

    >>> import torch, functional_grads as fg
    >>> result = fg.receptive_field_grad(torch.nn.Conv2d(3, 4, 5))(torch.randn(1, 3, 17, 17))
    >>> ax = fg.plot.fields(result)
    """
    tiles = _on_cpu(values[0] if hasattr(values, "origins") else values, "values")
    tiles = tiles[0] if tiles.ndim == 6 and len(tiles) == 1 else tiles
    if tiles.ndim != 5:
        raise _shape_error(tiles, "values", "not (H', W', C, rf_h, rf_w). Pass one image's fields")
    height, width = tiles.shape[3:]
    most = min(8, max(4, 200 // max(height, width)))  # about 200 pixels a side can be read
    rows, columns = (_spread(count, most) for count in tiles.shape[:2])
    gap = 1 + max(height, width) // 24
    tiles = F.pad(tiles[rows][:, columns].sum(2), (0, gap, 0, gap), value=math.nan)
    limit, ax = _limit(tiles, limit), _axes(ax, "fields")
    _draw(ax, rearrange(tiles, "i j h w -> (i h) (j w)")[:-gap, :-gap], -limit, limit, colorbar)
    for axis, chosen, size in (ax.yaxis, rows, height), (ax.xaxis, columns, width):
        middles = [n * (size + gap) + (size - 1) / 2 for n in range(len(chosen))]
        axis.set_ticks(middles, map(str, chosen))
    ax.set_facecolor("0.75")
    return ax


def layer_norms(
    norms: Mapping[str, Tensor],
    *,
    depth: int | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw `reduce.norm(per_leaf=True)` by layer: faint lines for up to 200 rows, and the median.

    A layer's parameters are merged as the root of their sum of squares, and so are layers whose
    dotted names share `depth` parts. To compare groups, draw each on the same axes with a `label`.

    >>> import torch, functional_grads as fg
    >>> f, params = fg.make_pure(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)))
    >>> by_leaf = fg.per_sample_grad(f, reduce=fg.reduce.norm(per_leaf=True))
    >>> ax = fg.plot.layer_norms(by_leaf(params, torch.randn(16, 3)))
    """
    remedy = "Pass the result of reduce=fg.reduce.norm(per_leaf=True)"
    if not isinstance(norms, Mapping) or not norms:
        raise TypeError(f"`norms` is not a dict of norms by parameter name. {remedy}.")
    if depth is not None and (not isinstance(depth, int) or depth < 1):
        raise ValueError(f"`depth` is {depth!r}. Pass a whole number from 1 up, or None.")
    squares: dict[str, Tensor] = {}
    for name, given in norms.items():
        leaf = _on_cpu(given, f"norms[{name!r}]")
        if leaf.shape != next(iter(norms.values())).shape:
            raise _shape_error(leaf, f"norms[{name!r}]", f"unlike the first entry. {remedy}")
        if (leaf < 0).any():
            raise ValueError(f"`norms[{name!r}]` has negative values. {remedy}.")
        layer = ".".join(str(name).rsplit(".", 1)[0].split(".")[:depth])
        squares[layer] = squares.get(layer, 0) + leaf.flatten().double().square()
    table = torch.stack(list(squares.values())).sqrt()  # (layers, rows)

    ax = _axes(ax, "layer_norms")
    (median,) = ax.plot(table.nanquantile(0.5, dim=1).numpy(), "o-", ms=4, zorder=3, label=label)
    shown = table[:, _spread(table.shape[1], 200)]
    faint = min(0.5, 1.2 / math.sqrt(shown.shape[1]))
    ax.plot(shown.numpy(), ".-", color=median.get_color(), alpha=faint, lw=0.6, ms=2)
    ax.set_xticks(range(len(squares)), list(squares), rotation=45, ha="right")
    positive = (table.isfinite() & (table > 0)).any()
    ax.set(ylabel="gradient norm", yscale="log" if positive else "linear")
    if label is not None:
        ax.legend()
    return ax


def gram(
    matrix: Tensor,
    labels: Tensor | Sequence[Any] | None = None,
    *,
    cosine: bool = False,
    limit: float | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw the inner products of `reduce.gram()` or `cross_gram` on a signed scale.

    For a square matrix, `labels` gives each row a class to sort and name its block by, and `cosine`
    divides by the rows' norms, the roots of the diagonal.

    >>> import torch, functional_grads as fg
    >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
    >>> matrix = fg.per_sample_grad(f, reduce=fg.reduce.gram())(params, torch.randn(4, 3))
    >>> ax = fg.plot.gram(matrix, ["cat", "dog", "dog", "cat"], cosine=True)
    """
    matrix = _on_cpu(matrix, "matrix")
    if matrix.ndim != 2:
        raise _shape_error(matrix, "matrix", "not (N, N) or (N_a, N_b). Pass one Gram matrix")
    square = matrix.shape[0] == matrix.shape[1]
    if not square and (cosine or labels is not None):
        problem = "but `labels` and `cosine` need the same rows on both sides. Leave them out"
        raise _shape_error(matrix, "matrix", problem)
    if cosine:
        lengths = matrix.diagonal().sqrt()
        matrix = (matrix / lengths[:, None] / lengths).clamp(-1, 1)
        limit = 1 if limit is None else limit
    names: Any = labels.tolist() if isinstance(labels, Tensor) else labels
    if names is not None:
        if len(names) != len(matrix) or getattr(labels, "ndim", 1) != 1:
            raise ValueError(f"`labels` is not {len(matrix)} labels. Pass one class for each row.")
        order, names = sorted(range(len(names)), key=list(names).__getitem__), sorted(names)
        matrix = matrix[order][:, order]

    limit, ax = _limit(matrix, limit), _axes(ax, "gram")
    _draw(ax, matrix, -limit, limit, colorbar)
    ax.set_aspect("equal" if square else "auto")
    ax.locator_params(integer=True)
    if names is not None:
        starts = {name: names.index(name) for name in dict.fromkeys(names)}
        middles = [start + (names.count(name) - 1) / 2 for name, start in starts.items()]
        for axis, line in (ax.xaxis, ax.axvline), (ax.yaxis, ax.axhline):
            axis.set_ticks(middles, map(str, starts))
            for start in list(starts.values())[1:]:
                line(start - 0.5, color="0.4", lw=0.4)
    return ax


def _axes(ax: Axes | None, picture: str) -> Axes:
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise ImportError(f"plot.{picture} needs matplotlib: pip install matplotlib") from error
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"`ax` is a {type(ax).__name__}. Pass one matplotlib Axes, as in axes[0].")
    return ax


def _draw(ax: Axes, plane: Tensor, low: float, high: float, bar: bool, alpha: Any = None) -> None:
    """Draw `plane` on the scale from `low` to `high`, a signed one if `low` is negative."""
    colours, ends = ("RdBu_r", "both") if low < 0 else ("inferno", "max")
    drawn = ax.imshow(plane.numpy(), cmap=colours, vmin=low, vmax=high, alpha=alpha)
    if bar:
        beyond = (plane.abs() > high).any()
        ax.figure.colorbar(drawn, ax=ax, extend=ends if beyond else "neither", shrink=0.8)


def _limit(values: Tensor, limit: float | None) -> float:
    if limit is None:
        sizes = values[values.isfinite() & (values != 0)].abs()
        return sizes.kthvalue(math.ceil(0.995 * len(sizes))).values.item() if len(sizes) else 1.0
    number = limit.item() if isinstance(limit, Tensor) and limit.numel() == 1 else limit
    if not isinstance(number, Real) or not 0 < float(number) < math.inf:
        raise ValueError(f"`limit` is {limit!r}. Pass a positive number, or None.")
    return float(number)


def _spread(count: int, most: int) -> list[int]:
    """At most `most` of `count` indices: the middles of equal parts, which avoids the borders."""
    parts = min(count, most)
    return [(2 * n + 1) * count // (2 * parts) for n in range(parts)]


def _shape_error(tensor: Tensor, name: str, problem: str) -> ValueError:
    return ValueError(f"`{name}` has the shape {tuple(tensor.shape)}, {problem}.")


def _on_cpu(value: Any, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        if not hasattr(value, "__array__"):
            raise TypeError(f"`{name}` is a {type(value).__name__}. Pass one tensor.")
        value = torch.from_numpy(value.__array__().copy())
    if value.is_complex():
        raise TypeError(f"`{name}` is complex. Pass its .real, .imag or .abs().")
    if not value.numel():
        raise _shape_error(value, name, "so there is nothing to draw. Pass at least one value")
    return value.detach().cpu().to(torch.promote_types(value.dtype, torch.float32))


def _channels_first(value: Any, name: str) -> Tensor:
    """One sample as `(C, H, W)`."""
    tensor = _on_cpu(value, name)
    if tensor.ndim < 2 or tensor.shape[:-3].numel() > 1:
        raise _shape_error(tensor, name, f"not (H, W) or (C, H, W). Pass one sample: {name}[0]")
    if tensor.ndim > 2 and tensor.shape[-1] in (1, 3, 4) and min(tensor.shape[-3:-1]) > 4:
        raise _shape_error(tensor, name, "like (H, W, C). Put channels first with .movedim(-1, -3)")
    return tensor.reshape(-1, *tensor.shape[-2:])


def _grey(image: Any) -> Tensor | None:
    return None if image is None else _channels_first(image, "image")[:3].mean(0)
