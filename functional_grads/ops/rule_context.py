"""All that a rule sees of the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor


class Batch(Protocol):
    """The samples under one `vmap`. A *physical* tensor has them on its axis 0."""

    level: int
    count: int

    def holds(self, tensor: Any) -> bool:
        """Whether a tensor has a value for each sample."""

    def wrap(self, physical: Tensor) -> Tensor: ...

    def unwrap(self, tensor: Tensor) -> Tensor:
        """`(samples, *tensor.shape)`. A tensor that the samples share is expanded."""

    def spread(self, tensor: Tensor) -> Tensor:
        """A copy in which each sample can write its own values."""

    def each(self, name: str, work: Callable[[int, Any], Any], arguments: Any) -> Any:
        """Loop over the samples for one operation: `work(place, arguments of that sample)`."""


class Context(Protocol):
    """One evaluation of the user's function."""

    @property
    def vmap_safe(self) -> bool:
        """Whether operations must take forms that a `vmap` of either pass can run."""

    @property
    def create_graph(self) -> bool:
        """Whether the gradients will be differentiated again."""

    @property
    def differentiates(self) -> bool:
        """Whether the function takes gradients itself, whose use of a weight no tap would see."""

    @property
    def one_sample(self) -> bool:
        """Whether the function sees one-sample batches."""

    @property
    def batch(self) -> Batch | None:
        """The samples, if they run side by side."""

    @property
    def tape(self) -> Any:
        """The `Tape` that takes the weights' factors, or None."""

    def own_batch(self) -> Batch | None:
        """`batch`, unless the function has opened a transform of its own above it."""

    def at_own_level(self) -> bool:
        """Whether the innermost transform is ours. One that the function has opened above it would
        use a weight again, unseen."""

    def run(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """One operation, with the rules that apply to it."""

    def watching(self) -> AbstractContextManager[Any]:
        """While a rule runs, operations go unseen. In this block they are seen again."""

    def before_write(self, target: Tensor) -> None:
        """Announce a write that the operation's name does not show."""

    def freeze(self, tensors: Iterable[Tensor], what: str) -> None:
        """Give this route up if any of these is written to."""

    def redirect(self, old: Tensor, new: Tensor) -> None:
        """From now on, operations get `new` wherever they would have got `old`."""

    def random(
        self,
        like: Tensor,
        shape: Sequence[int],
        bits: torch.dtype,
        shaped: Callable[[Tensor], Tensor],
    ) -> Tensor | None:
        """The pointwise function `shaped` of uniform int32 or int64 `bits`, from each sample's own
        stream, on the device of `like`. None where the function is to get torch's own draws."""

    def batch_statistics(
        self, input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, affine: bool
    ) -> tuple[Tensor, Tensor] | None:
        """For a `batch_norm` in training mode, the constant mean and variance to use in place of
        its input's. None leaves it as it is. `affine` says that it has Parameters of its own."""

    def require_plain_double_backward(self, operation: str) -> None:
        """Only plain autograd differentiates this operation's gradient rightly."""


def at_own_level(context: Context) -> bool:
    return context.at_own_level()
