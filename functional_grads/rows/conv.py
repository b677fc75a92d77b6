"""The gradients of a convolution's weight, held as its input and its output's gradient."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from .dense import Rows, total, unrounded, widened
from .outer import Outer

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
        if self.geometry.groups > 1:
            return self.size + 2 * (self.input[0].numel() + self.grad[0].numel())
        return self.size + self.unfolded_size

    def unfolded(self) -> Outer:
        """The same rows with the input's patches copied out as tokens, if there is one group."""
        kernel, stride, padding, dilation, _ = self.geometry
        patches = _padded(self.input, padding) if any(padding) else self.input
        for axis, (k, s, d) in enumerate(zip(kernel, stride, dilation, strict=True)):
            patches = patches.unfold(3 + axis, d * (k - 1) + 1, s)[..., ::d]
        space, taps = " ".join("xyz"[: len(kernel)]), " ".join("ijk"[: len(kernel)])
        right = rearrange(patches, f"n b c {space} {taps} -> n (c {taps}) (b {space})")
        left = rearrange(self.grad, f"n b o {space} -> n o (b {space})")
        return Outer(left.mT, right.mT, self.shared)

    def _few_tokens(self) -> bool:
        """Whether the unfolded factors are smaller than the dense rows."""
        sides = self.height + (0 if self.shares else self.width)
        return self.geometry.groups == 1 and self.tokens * sides < self.size

    def dense(self) -> Tensor:
        if self.geometry.groups == 1:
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
        grad = widened(grad)
        shape = (grad.shape[1], input.shape[1] // groups, *kernel)
        gradient = _WEIGHT_GRADIENT[len(kernel) - 1]
        return gradient(input.to(grad.dtype), shape, grad, stride, padding, dilation, groups)

    def write(self, out: Tensor) -> None:
        if self.geometry.groups > 1:
            return super().write(out)
        for span, part in self.parts(self.unfolded_size + 1):
            part.unfolded().write(out[span])

    def explicit(self) -> Rows:
        return self.unfolded() if self._few_tokens() else self.densified()

    def squares(self) -> Tensor:
        if not self._few_tokens():
            return super().squares()
        return self.per_row(lambda part: part.unfolded().squares(), self.unfolded_size + 1)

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
        if not unrounded.get():
            return self._weighted_by_kernel(weights)
        # cuDNN rounds to TF32 by default, so the sum is made of the very products that norms are.
        if self.geometry.groups > 1:
            return super().weighted(weights)
        parts = self.parts(2 * self.unfolded_size + self.grad[0].numel())
        return total(part.unfolded().weighted(weights[span]) for span, part in parts)

    def _weighted_by_kernel(self, weights: Tensor) -> Tensor:
        grad, input = widened(self.grad), widened(self.input)
        weights = weights.to(grad).view(-1, *[1] * (grad.dim() - 1))
        if self.shares:
            grad = (grad * weights).sum(0, keepdim=True)
        elif grad.numel() <= input.numel():
            grad = grad * weights
        else:
            input = input * weights
        summed = self._weight_gradient(
            grad.flatten(0, 1), input.flatten(0, 1), self.geometry.groups
        )
        return summed.reshape(self.height, self.width)
