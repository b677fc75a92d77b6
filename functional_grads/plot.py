"""Pictures of gradients. They need matplotlib, which is imported only when one is drawn.

Each function draws on `ax`, or on a new figure, and returns the axes. Tensors may be on any device
and may require grad.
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

_SATURATED = 0.005
"""The share of the non-zero values that may lie beyond the default scale."""
_MOST_LINES = 200


def signed_map(
    values: Tensor,
    image: Tensor | None = None,
    *,
    limit: float | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw a gradient on a scale centred on zero: red is positive, and blue is negative.

    `values` is `(H, W)`, or `(C, H, W)` to be summed over channels; a batch axis of length one may
    come first. Over an image, which is drawn in grey, values fade out as they approach zero.

    Examples:
        >>> import torch, functional_grads as fg
        >>> x = torch.randn(4, 3, 8, 8)
        >>> grads = fg.per_sample_grad(lambda x: x.sin().sum())(x)
        >>> ax = fg.plot.signed_map(grads[0], x[0])

    Args:
        values: One sample's map.
        image: What lies under it: channels first, of the same height and width, in any range.
        limit: The scale runs from `-limit` to `limit`. By default it covers 99.5% of the non-zero
            values, so that a few peaks do not hide the rest.
        colorbar: Whether to draw the scale.
        ax: Where to draw. None makes a new figure.
    """
    owner = "plot.signed_map"
    plane = _channels_first(values, "values", owner).sum(0)
    grey = _grey(image, owner)
    if grey is not None and grey.shape != plane.shape:
        raise ValueError(
            f"{owner}: `image` is {tuple(grey.shape)} pixels, but `values` is "
            f"{tuple(plane.shape)}. For a patch, crop the image to it. For a coarse map of the "
            "whole image, resize it first, or use plot.heatmap(values.abs(), image)."
        )
    limit, ax = _limit(plane, limit, owner), _axes(ax, owner)
    if grey is None:
        _draw(ax, plane, limit, colorbar)
    else:
        ax.imshow(grey.numpy(), cmap="gray", alpha=0.55)
        _draw(ax, plane, limit, colorbar, (2 * plane.abs() / limit).clamp(max=1).nan_to_num(0))
    ax.set(xticks=[], yticks=[])
    return ax


def heatmap(values: Tensor, image: Tensor | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw non-negative values, such as norms or uncertainties, from dark to bright.

    `values` is `(H, W)`, or `(C, H, W)` to be summed over channels; a batch axis of length one may
    come first. The scale covers 99.5% of the non-zero values. It starts at zero, unless that would
    leave over a quarter of it unused.

    Examples:
        >>> import torch, functional_grads as fg
        >>> ax = fg.plot.heatmap(torch.rand(14, 14), torch.randn(3, 224, 224))

    Args:
        values: One sample's map. If it is coarser than the image, it is resized to it.
        image: What lies under it, in grey: channels first, in any range.
        ax: Where to draw. None makes a new figure.
    """
    owner = "plot.heatmap"
    channels, grey = _channels_first(values, "values", owner), _grey(image, owner)
    plane = channels.sum(0)
    high = _limit(plane, None, owner)
    if (channels < -1e-4 * high).any():  # a variance may round to just below zero
        raise ValueError(
            f"{owner}: `values` has negative entries. Pass its .abs(), or use plot.signed_map."
        )
    low = plane.nan_to_num(math.inf).min().item()
    low = low if high / 4 < low < high else 0
    if grey is not None and grey.shape != plane.shape:
        if any(ours > theirs for ours, theirs in zip(plane.shape, grey.shape, strict=True)):
            raise ValueError(
                f"{owner}: `values` is {tuple(plane.shape)}, which is larger than the "
                f"{tuple(grey.shape)} of `image`. Pass the map first, then its image."
            )
        plane = F.interpolate(plane[None, None], grey.shape, mode="bilinear")[0, 0]
    ax = _axes(ax, owner)
    if grey is not None:
        ax.imshow(grey.numpy(), cmap="gray")
    alpha = None if grey is None else 0.65
    drawn = ax.imshow(plane.numpy(), cmap="inferno", vmin=low, vmax=high, alpha=alpha)
    beyond = "max" if (plane > high).any() else "neither"
    ax.figure.colorbar(drawn, ax=ax, extend=beyond, shrink=0.8)
    ax.set(xticks=[], yticks=[])
    return ax


def fields(
    values: Tensor | tuple[Tensor, Tensor],
    *,
    limit: float | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw receptive fields as a grid: a tile for each output position, on one signed scale.

    `values` is `(H', W', C, rf_h, rf_w)`, summed over `C`; a batch axis of length one may come
    first. A large grid is thinned to 8 evenly spaced positions a side, or as few as 4 if the fields
    are large, and the ticks name them. To choose others, pass a slice: `values[0, 20:24, 20:24]`.

    Examples:
        >>> import torch, functional_grads as fg
        >>> model = torch.nn.Conv2d(3, 4, 5, stride=4)
        >>> result = fg.receptive_field_grad(model)(torch.randn(1, 3, 17, 17))
        >>> ax = fg.plot.fields(result)

    Args:
        values: What `receptive_field_grad` returned for one image, or part of its `.values`.
        limit: The scale runs from `-limit` to `limit`. By default it covers 99.5% of the non-zero
            values.
        colorbar: Whether to draw the scale.
        ax: Where to draw. None makes a new figure.
    """
    owner = "plot.fields"
    given = _on_cpu(values[0] if hasattr(values, "origins") else values, "values", owner)
    tiles = given[0] if given.ndim == 6 and len(given) == 1 else given
    if tiles.ndim != 5:
        raise ValueError(
            f"{owner}: `values` has the shape {tuple(given.shape)}, not (H', W', C, rf_h, rf_w). "
            "Pass the fields of one image, as in result.values[0]."
        )
    most = min(8, max(4, 200 // max(tiles.shape[3:])))  # about 200 pixels a side can be read
    rows, columns = (_spread(count, most) for count in tiles.shape[:2])
    tiles = tiles[rows][:, columns].sum(2)
    limit, ax = _limit(tiles, limit, owner), _axes(ax, owner)
    gap = 1 + max(tiles.shape[2:]) // 24
    spaced = F.pad(tiles, (0, gap, 0, gap), value=math.nan)
    _draw(ax, rearrange(spaced, "i j h w -> (i h) (j w)")[:-gap, :-gap], limit, colorbar)
    for axis, chosen, size in zip(
        (ax.yaxis, ax.xaxis), (rows, columns), tiles.shape[2:], strict=True
    ):
        axis.set_ticks([n * (size + gap) + (size - 1) / 2 for n in range(len(chosen))], chosen)
    ax.set(facecolor="0.75")
    return ax


def layer_norms(
    norms: Mapping[str, Tensor],
    *,
    depth: int | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw gradient norms by layer, on a log scale: faint lines for rows, and their median.

    `norms` is `{name: (B,)}`, or has any other shape of rows. A layer's parameters are merged as
    the root of their sum of squares. Of more than 200 rows, 200 evenly spaced ones get a line, and
    the median is of all. Draw twice on the same axes to compare two groups.

    Examples:
        >>> import torch, functional_grads as fg
        >>> from torch import nn
        >>> f, params = fg.make_pure(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
        >>> by_leaf = fg.per_sample_grad(f, reduce=fg.reduce.norm(per_leaf=True))
        >>> ax = fg.plot.layer_norms(by_leaf(params, torch.randn(16, 3)))
        >>> [tick.get_text() for tick in ax.get_xticklabels()]
        ['0', '2']

    Args:
        norms: The result of `reduce.norm(per_leaf=True)`.
        depth: Merge the layers whose dotted names share this many parts: 1 makes `layer1` of
            `layer1.0.conv1` and `layer1.1.bn2`. None keeps every layer.
        label: This group's name in the legend.
        ax: Where to draw. None makes a new figure.
    """
    owner = "plot.layer_norms"
    if depth is not None and (not isinstance(depth, int) or depth < 1):
        raise ValueError(f"{owner}: `depth` is {depth!r}. Pass a whole number from 1 up, or None.")
    squares: dict[str, Tensor] = {}
    for name, leaf in _leaf_norms(norms, owner).items():
        layer = ".".join((name.split(".")[:-1] or [name])[:depth])
        squares[layer] = squares.get(layer, 0) + leaf.flatten().double().square()
    table = torch.stack(list(squares.values())).sqrt()  # (layers, rows)

    ax = _axes(ax, owner)
    (median,) = ax.plot(table.nanquantile(0.5, dim=1).numpy(), "o-", ms=4, zorder=3, label=label)
    shown = table[:, _spread(table.shape[1], _MOST_LINES)]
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
    """Draw inner products of gradients on a scale centred on zero.

    `matrix` is `(N, N)` from `reduce.gram()`, or `(N_a, N_b)` from `cross_gram`. `labels` and
    `cosine` are for the first kind.

    Examples:
        >>> import torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
        >>> matrix = fg.per_sample_grad(f, reduce=fg.reduce.gram())(params, torch.randn(4, 3))
        >>> ax = fg.plot.gram(matrix, ["cat", "dog", "dog", "cat"], cosine=True)

    Args:
        matrix: The inner products.
        labels: A class for each row. Rows and columns are sorted by it, and the blocks are named.
        cosine: Whether to divide by the rows' norms, the roots of the diagonal.
        limit: The scale runs from `-limit` to `limit`. By default it covers 99.5% of the non-zero
            values, or is 1 for cosines.
        colorbar: Whether to draw the scale.
        ax: Where to draw. None makes a new figure.
    """
    owner = "plot.gram"
    matrix = _on_cpu(matrix, "matrix", owner)
    if matrix.ndim != 2:
        problem = f"`matrix` has the shape {tuple(matrix.shape)}, not (N, N) or (N_a, N_b)"
        raise ValueError(f"{owner}: {problem}. Pass the result of reduce.gram() or cross_gram.")
    square = matrix.shape[0] == matrix.shape[1]
    if not square and (cosine or labels is not None):
        raise ValueError(
            f"{owner}: `matrix` has the shape {tuple(matrix.shape)}, but `labels` and `cosine` "
            "need the same rows on both sides. Leave them out, or pass the result of reduce.gram()."
        )
    if cosine:
        lengths = matrix.diagonal().sqrt()
        matrix = (matrix / lengths[:, None] / lengths).clamp(-1, 1)
        limit = 1 if limit is None else limit
    blocks = {} if labels is None else _blocks(labels, len(matrix), owner)
    if blocks:
        order = [row for rows in blocks.values() for row in rows]
        matrix = matrix[order][:, order]

    limit, ax = _limit(matrix, limit, owner), _axes(ax, owner)
    _draw(ax, matrix, limit, colorbar)
    ax.set_aspect("equal" if square else "auto")
    ax.locator_params(integer=True)
    if blocks:
        sizes = torch.tensor([len(rows) for rows in blocks.values()])
        ends = sizes.cumsum(0) - 0.5
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_ticks((ends - sizes / 2).tolist(), [str(name) for name in blocks])
        for end in ends[:-1].tolist():
            ax.axhline(end, color="0.4", lw=0.4)
            ax.axvline(end, color="0.4", lw=0.4)
    return ax


def _axes(ax: Axes | None, owner: str) -> Axes:
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise ImportError(
            f"{owner}: pictures need matplotlib, which is optional. Run: pip install matplotlib"
        ) from error
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        problem = f"`ax` is a {type(ax).__name__}. Pass one matplotlib Axes, such as axes[0]."
        raise TypeError(f"{owner}: {problem}")
    return ax


def _draw(
    ax: Axes, plane: Tensor, limit: float, colorbar: bool, opacity: Tensor | None = None
) -> None:
    alpha = None if opacity is None else opacity.numpy()
    drawn = ax.imshow(plane.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit, alpha=alpha)
    if colorbar:
        beyond = "both" if (plane.abs() > limit).any() else "neither"
        ax.figure.colorbar(drawn, ax=ax, extend=beyond, shrink=0.8)


def _limit(values: Tensor, limit: float | None, owner: str) -> float:
    if limit is None:
        sizes = values[values.isfinite() & (values != 0)].abs()
        rank = math.ceil(len(sizes) * (1 - _SATURATED))
        return sizes.kthvalue(rank).values.item() if rank else 1.0
    number = limit.item() if isinstance(limit, Tensor) and limit.numel() == 1 else limit
    if not isinstance(number, Real) or not 0 < float(number) < math.inf:
        raise ValueError(f"{owner}: `limit` is {limit!r}. Pass a positive number, or None.")
    return float(number)


def _spread(count: int, most: int) -> list[int]:
    """At most `most` of `count` indices: the middles of equal parts, which avoids the borders."""
    parts = min(count, most)
    return [(2 * n + 1) * count // (2 * parts) for n in range(parts)]


def _grey(image: Any, owner: str) -> Tensor | None:
    return None if image is None else _channels_first(image, "image", owner)[:3].mean(0)


def _on_cpu(value: Any, name: str, owner: str) -> Tensor:
    if not isinstance(value, Tensor):
        if not hasattr(value, "__array__"):
            raise TypeError(f"{owner}: `{name}` is a {type(value).__name__}. Pass one tensor.")
        value = torch.from_numpy(value.__array__().copy())
    if value.is_complex():
        raise TypeError(f"{owner}: `{name}` is complex. Pass its .real, .imag or .abs().")
    if not value.numel():
        problem = f"`{name}` has the shape {tuple(value.shape)}, so there is nothing to draw"
        raise ValueError(f"{owner}: {problem}. Pass at least one value.")
    return value.detach().cpu().to(torch.promote_types(value.dtype, torch.float32))


def _channels_first(value: Any, name: str, owner: str) -> Tensor:
    """One sample as `(C, H, W)`."""
    tensor = _on_cpu(value, name, owner)
    problem = f"{owner}: `{name}` has the shape {tuple(tensor.shape)}"
    if tensor.ndim < 2 or tensor.shape[:-3].numel() > 1:
        raise ValueError(f"{problem}, not (H, W) or (C, H, W). Pass one sample, as in {name}[0].")
    if tensor.ndim > 2 and tensor.shape[-1] in (1, 3, 4) and min(tensor.shape[-3:-1]) > 4:
        raise ValueError(
            f"{problem}, which looks like (H, W, C). Put its channels first with .movedim(-1, -3), "
            "or sum them yourself."
        )
    return tensor.reshape(-1, *tensor.shape[-2:])


def _leaf_norms(norms: Any, owner: str) -> dict[str, Tensor]:
    remedy = "Pass the result of reduce=fg.reduce.norm(per_leaf=True)."
    if not isinstance(norms, Mapping) or not norms:
        kind = "empty" if isinstance(norms, Mapping) else f"a {type(norms).__name__}"
        raise TypeError(f"{owner}: `norms` is {kind}, not norms by parameter name. {remedy}")
    leaves = {str(key): _on_cpu(leaf, f"norms[{key!r}]", owner) for key, leaf in norms.items()}
    first = next(iter(leaves.values())).shape
    for name, leaf in leaves.items():
        if leaf.shape != first:
            problem = f"has the shape {tuple(leaf.shape)}, but the first entry has {tuple(first)}"
            raise ValueError(f"{owner}: `norms[{name!r}]` {problem}. {remedy}")
        if (leaf < 0).any():
            raise ValueError(f"{owner}: `norms[{name!r}]` has negative values. {remedy}")
    return leaves


def _blocks(labels: Any, count: int, owner: str) -> dict[Any, list[int]]:
    """The rows of each label, in the labels' sorted order."""
    names = labels.tolist() if hasattr(labels, "tolist") else labels
    flat = isinstance(names, Sequence) and not any(isinstance(name, list) for name in names)
    if not flat or len(names) != count:
        raise ValueError(
            f"{owner}: `labels` is not a flat sequence of {count} labels. Pass one class for each "
            "row of `matrix`."
        )
    blocks: dict[Any, list[int]] = {name: [] for name in sorted(set(names))}
    for row, name in enumerate(names):
        blocks[name].append(row)
    return blocks
