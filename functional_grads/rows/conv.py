"""The gradients of a convolution's weight, held as its input and its output's gradient."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from . import onednn
from .dense import Rows, keeps_bfloat16, total, unrounded, widened
from .outer import Outer, cost_of_gram, gram, squares_by_gram

_CONVOLVE = (F.conv1d, F.conv2d, F.conv3d)
_WEIGHT_GRADIENT = (conv1d_weight, conv2d_weight, conv3d_weight)


class Geometry(NamedTuple):
    """A convolution's options, with an entry for each axis of space."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def _padded(input: Tensor, padding: tuple[int, ...]) -> Tensor:
    return F.pad(input, [side for p in reversed(padding) for side in (p, p)])


def _tokens(images: Tensor) -> Tensor:
    return rearrange(images, "n b c ... -> n c (b ...)").mT


class Convolved(Rows):
    """Rows from `grad`, `(count, batch, out, *space)`, and `input`, `(count or 1, batch, in,
    *space)`. They equal `Outer` rows with a token for each output position."""

    def __init__(
        self,
        grad: Tensor,
        input: Tensor,
        geometry: Geometry,
        shared: dict[str, Tensor] | None = None,
    ) -> None:
        self.grad, self.input, self.geometry = grad, input, geometry
        self.count, self.height = len(grad), grad.shape[2]
        self.width = input.shape[2] // geometry.groups * math.prod(geometry.kernel)
        self.tokens = grad.shape[1] * math.prod(grad.shape[3:])
        self.shares = len(input) < self.count
        self.shared = shared if self.shares and shared is not None else {}

    def __getitem__(self, rows: slice | Tensor) -> Convolved:
        input = self.input if self.shares else self.input[rows]
        return Convolved(self.grad[rows], input, self.geometry, self.shared)

    def tensors(self) -> list[Tensor]:
        return [self.input, self.grad]

    @property
    def unfolded_size(self) -> int:
        return 0 if self.shares else self.tokens * self.width * self.geometry.groups

    @property
    def scratch(self) -> int:
        if self._by_kernel():
            return self.size + 2 * (self.input[0].numel() + self.grad[0].numel())
        return self.size + self.unfolded_size

    def _patches(self) -> Tensor:
        """A view of the padded input, `(count or 1, batch, in, *output's space, *kernel)`."""
        kernel, stride, padding, dilation, _ = self.geometry
        patches = _padded(self.input, padding) if any(padding) else self.input
        for axis, (k, s, d) in enumerate(zip(kernel, stride, dilation, strict=True)):
            patches = patches.unfold(3 + axis, d * (k - 1) + 1, s)[..., ::d]
        return patches

    def unfolded(self) -> Outer:
        """The same rows with the input's patches copied out as tokens, if there is one group."""
        space, taps = (" ".join(names[: self.grad.dim() - 3]) for names in ("xyz", "ijk"))
        right = rearrange(self._patches(), f"n b c {space} {taps} -> n (c {taps}) (b {space})")
        return Outer(_tokens(self.grad), right.mT, self.shared)

    def _by_kernel(self) -> bool:
        """Whether dense rows come from an ordinary backward pass's kernel, with no unfolding."""
        large = self.tokens >= 256 and self.input.shape[2] >= 32 and max(self.geometry.kernel) > 1
        fast = large and not self.shares and onednn.takes(self.grad, self.input)
        return fast or self.geometry.groups > 1

    def _few_tokens(self) -> bool:
        """Whether the unfolded factors are smaller than the dense rows."""
        sides = self.height + (0 if self.shares else self.width)
        return self.geometry.groups == 1 and self.tokens * sides < self.size

    def dense(self) -> Tensor:
        if not self._by_kernel():
            return self.unfolded().dense()
        # Each row's channels become groups of their own.
        input = self.input.expand(self.count, *self.input.shape[1:])
        grad, input = (rearrange(t, "n b c ... -> b (n c) ...") for t in (self.grad, input))
        if self._is_wide_depthwise():
            return self._correlated(widened(grad), widened(input))
        rows = self._weight_gradient(grad, input, self.count * self.geometry.groups)
        return rows.reshape(self.count, self.height, self.width)

    def _is_wide_depthwise(self) -> bool:
        """oneDNN has a fast weight gradient only for depthwise kernels up to 3×3."""
        kernel, *_, groups = self.geometry
        depthwise = groups == self.height == self.input.shape[2] and self.grad.shape[1] == 1
        return depthwise and self.grad.is_cpu and len(kernel) < 3 and max(kernel) > 3

    def _correlated(self, grad: Tensor, input: Tensor) -> Tensor:
        """A depthwise row is its input's convolution with the gradient, whose stride and dilation
        swap places."""
        kernel, stride, padding, dilation, _ = self.geometry
        if any(p >= n for p, n in zip(padding, grad.shape[2:], strict=True)):  # a slow path else
            input, padding = _padded(input, padding), (0,) * len(kernel)
        convolve, channels = _CONVOLVE[len(kernel) - 1], grad.shape[1]
        rows = convolve(input, grad.transpose(0, 1), None, dilation, padding, stride, channels)
        return rows[0][(slice(None), *map(slice, kernel))].reshape(self.count, self.height, -1)

    def _weight_gradient(self, grad: Tensor, input: Tensor, groups: int) -> Tensor:
        kernel, stride, padding, dilation, _ = self.geometry
        grad = grad if keeps_bfloat16(grad, input) else widened(grad)
        shape = (grad.shape[1], input.shape[1] // groups, *kernel)
        gradient = _WEIGHT_GRADIENT[len(kernel) - 1]
        found = gradient(input.to(grad.dtype), shape, grad, stride, padding, dilation, groups)
        return widened(found)

    def write(self, out: Tensor) -> None:
        if self._by_kernel():
            return super().write(out)
        for span, part in self.parts(self.unfolded_size + 1):
            part.unfolded().write(out[span])

    def explicit(self) -> Rows:
        return self.unfolded() if self._few_tokens() else self.densified()

    def squares(self) -> Tensor:
        if (pairs := self._pairs_of_pixels()) is not None:
            return self.per_row(Convolved._squares_by_pixels, 4 * pairs + 2 * self.input[0].numel())
        if not self._few_tokens():
            return super().squares()
        return self.per_row(lambda part: part.unfolded().squares(), self.unfolded_size + 1)

    def _pairs_of_pixels(self) -> int | None:
        """The padded input's pairs of pixels, if norms cost least from their inner products."""
        kernel, _, padding, _, groups = self.geometry
        batch, channels, *space = self.input.shape[1:]
        pixels = batch * math.prod(space)
        pairs = (batch * math.prod(n + 2 * p for n, p in zip(space, padding, strict=True))) ** 2
        # Multiply-adds for one row. A copied element costs as much as some 32 of them.
        by_gram = cost_of_gram(self.grad, self.tokens) * self.tokens
        by_pixels = cost_of_gram(self.input, pixels) * pixels * channels + 24 * pairs * max(kernel)
        by_patches = min(by_gram * self.width, self.tokens * self.size - by_gram * self.height)
        cheaper = by_pixels < by_patches + 32 * self.tokens * self.width
        return pairs if cheaper and groups == 1 and not self.shares else None

    def _squares_by_pixels(self) -> Tensor:
        """Two patches' inner product is the sum of their pixels' in the same places."""
        kernel, stride, padding, dilation, _ = self.geometry
        places = self.input.shape[1], *self.input.shape[3:]
        products = gram(_tokens(self.input)).view(self.count, *places, *places)
        products = _padded(products, (*padding, 0, *padding))
        for axis, (k, s, d) in enumerate(zip(kernel, stride, dilation, strict=True), 2):
            index, terms = [slice(None)] * products.dim(), []
            for start in range(0, k * d, d):
                stop = start + (self.grad.shape[axis + 1] - 1) * s + 1
                index[axis] = index[axis + len(places)] = slice(start, stop, s)
                terms.append(products[tuple(index)])
            products = sum(terms[1:], terms[0])
        of_patches = products.reshape(self.count, self.tokens, self.tokens)
        patches = self._patches().movedim(2, 1 + len(places))
        return squares_by_gram(_tokens(self.grad), patches, of_patches)

    def dots(self, matrices: Tensor) -> Tensor:
        if len(matrices) != 1:  # a dense row is made once for all the queries
            return super().dots(matrices)
        kernel, stride, padding, dilation, groups = self.geometry
        input = widened(self.input)
        weight = matrices.to(input.dtype).reshape(self.height, -1, *kernel)
        convolve = _CONVOLVE[len(kernel) - 1]
        moved = convolve(input.flatten(0, 1), weight, None, stride, padding, dilation, groups)
        return (self.grad * moved.unflatten(0, input.shape[:2])).flatten(1).sum(1, keepdim=True)

    def terms(self) -> Tensor:
        kernel, stride, padding, dilation, groups = self.geometry
        grad, input = (
            widened(t).flatten(0, 1).unflatten(1, (groups, -1)).square().sum(2)
            for t in (self.grad, self.input)
        )
        ones, convolve = input.new_ones(groups, 1, *kernel), _CONVOLVE[len(kernel) - 1]
        patches = convolve(input, ones, None, stride, padding, dilation, groups)
        return (grad.view(self.count, -1) * patches.reshape(len(self.input), -1)).sum(1)

    def weighted(self, weights: Tensor) -> Tensor:
        if not unrounded.get() or onednn.convolves_exactly(self.grad):
            return self._weighted_by_kernel(weights)
        # cuDNN rounds to TF32 by default, so the sum is made of the very products that norms are.
        if self.geometry.groups > 1:
            return super().weighted(weights)
        parts = self.parts(2 * self.unfolded_size + self.grad[0].numel())
        return total(part.unfolded().weighted(weights[span]) for span, part in parts)

    def _weighted_by_kernel(self, weights: Tensor) -> Tensor:
        grad, input = self.grad, self.input
        weights = weights.to(widened(grad[:0])).view(-1, *[1] * (grad.dim() - 1))
        if self.shares:
            grad = (grad * weights).sum(0, keepdim=True)
        elif grad.numel() <= input.numel():
            grad = grad * weights
        else:
            input = input * weights
        if keeps_bfloat16(self.grad, self.input):
            grad, input = grad.bfloat16(), input.bfloat16()
        summed = self._weight_gradient(
            grad.flatten(0, 1), input.flatten(0, 1), self.geometry.groups
        )
        return summed.reshape(self.height, self.width)
