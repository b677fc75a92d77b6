"""A stored result, with no model."""

from __future__ import annotations

import os
from typing import Any

from ..datasets.store import folder


def load(path: str | os.PathLike[str], *, verify: bool = True) -> Any:
    """What `over_batches(..., store=path)` returned.

    Its tensors are on the CPU and mapped from disk, so they may be larger than memory. Writing to
    them does not change the store. Nothing is unpickled. An unfinished store is refused, with the
    number of batches that it holds.

    Examples:
        >>> import tempfile, torch, functional_grads as fg
        >>> f, params = fg.make_pure(torch.nn.Linear(3, 1))
        >>> features = fg.per_sample_grad(f, reduce=fg.reduce.project(2))
        >>> with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as path:
        ...     _ = fg.over_batches(features, torch.randn(10, 3).split(4), store=path)(params)
        ...     fg.load(path).shape
        torch.Size([10, 2])

    Args:
        path: The store's folder. It may have been moved or copied, and may be read-only.
        verify: Whether to read every file once, and compare it with its checksum.
    """
    if not isinstance(verify, bool):
        raise TypeError(f"load: `verify` is {verify!r}. Pass True or False.")
    return folder.result_of(folder.checked_path(path, "load: `path`"), verify)
