"""What a problem hands to the report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..transforms.transform import Transform


@dataclass(frozen=True)
class Question:
    """A transform, its arguments, and a way to the same numbers that uses none of this package."""

    wanted: str
    transform: Transform
    args: tuple[Any, ...]
    loop: Callable[[], Any]
    """Plain autograd. Its result has the structure of the transform's."""
    sample: Tensor | None = None
    """Places in the flattened result, where the loop is too slow to make more than those."""
    forward: Callable[[], Any] | None = None
    """With `sample`: the part of the loop that it does once, however many rows it makes."""
