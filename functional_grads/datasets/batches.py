"""The calls that a transform makes on one batch after another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn

from .. import torch_private, trees
from ..engine.call import Call
from ..engine.options import unpack
from ..interpreter import RNGState
from ..parameter_names import are_parameters
from ..routes.groups import Seen
from .ranks import Ranks
from .store.digest import digest

_SAMPLES_PER_RANK = 2**24
"""Ranks number their samples this far apart, so that their random draws differ."""


class Batches:
    """A transform, the arguments that all batches share, and how far the batches have got."""

    def __init__(
        self, transform: Any, shared: tuple[Any, ...], kwargs: Mapping[str, Any], group: Any = None
    ) -> None:
        self.transform, self.shared, self.kwargs = transform, shared, kwargs
        self.reductions = unpack(transform._options.get("reduce"), "over_batches")
        fn = transform._fn
        self._weights = dict(fn.named_parameters()) if isinstance(fn, nn.Module) else {}
        self.device = next((t.device for t in trees.tensors((shared, self._weights))), None)
        self.ranks = Ranks.of(group, self.device)
        self.rows, self.samples = 0, self.ranks.rank * _SAMPLES_PER_RANK
        self.origin: bytes | None = None
        """The random state that the samples' draws follow from."""
        self.ids: list[Tensor] = []
        """With `groups`, the ids of each batch's rows."""
        self._seen = Seen()
        self._drawn: RNGState | None = None
        self._measured: dict[Any, Any] = {}

    def calls(self, batches: Iterable[Any]) -> Iterator[tuple[Any, Call]]:
        """Each batch and its call."""
        for given in batches:
            batch, call = self.following(given)
            self.note_ids(getattr(call, "ids", None))
            yield batch, call
            self.move_on(call.rng, call.layout.count, call.arguments.count)
        if self._drawn is not None:
            self._drawn.commit()

    def following(self, batch: Any) -> tuple[Any, Call]:
        """The next batch and its call. A sample draws what it would in one call on all of them."""
        if any(reduction.kind == "pairs" for reduction in self.reductions):
            # The batch is kept, and a loader may fill a NumPy array again without our knowing.
            batch = trees.map_tensors(lambda t: t.clone() if torch_private.is_lent(t) else t, batch)
        call = self.call_on(batch, self.rows)
        if call.split:
            self.origin = self.origin or call.rng.origin()
            call.rng.follow(self.origin, self.samples)
        return batch, call

    def call_on(self, batch: Any, offset: int | None = None) -> Call:
        """The transform's call on one batch, whose rows come after `offset` others."""
        if self.device is not None:
            batch = trees.map_tensors(lambda tensor: tensor.to(self.device), batch)
        args = (*self.shared, *batch) if isinstance(batch, (tuple, list)) else (*self.shared, batch)
        call = self.transform._bind(args, self.kwargs, len(self.shared))
        settings = replace(call.settings, progress=False)
        return replace(call, settings=settings, offset=offset, measured=self._measured)

    def note_ids(self, ids: Tensor | None) -> None:
        """Keep the ids of a batch's groups, and refuse any that an earlier batch had."""
        if ids is not None:
            self._seen.add(ids, "a later batch")
            self.ids.append(ids)

    def move_on(self, rng: RNGState, rows: int, samples: int | None) -> None:
        """Count a finished batch's rows and draws. `samples` is None if its call was not split."""
        if samples is None:
            rng.commit()
        elif rng.used:
            self._drawn = self._drawn or rng
        self.rows, self.samples = self.rows + rows, self.samples + (samples or 0)

    def require_same_parameters(self) -> None:
        """Refuse ranks that have different models, whose rows do not belong in one result."""
        if self.ranks.size == 1:
            return
        argnums, named = self.transform._options["argnums"], dict[str, Any](self._weights)
        for number, tree in enumerate(self.shared):
            if number in trees.flatten(argnums)[0] or are_parameters(tree):
                names = [f"argument {number}{path}" for path in trees.paths(tree)]
                named.update(zip(names, trees.flatten(tree)[0], strict=True))
        own = [(name, _checksum(t)) for name, t in named.items() if isinstance(t, Tensor)]
        self.ranks.wait()
        first, *others = self.ranks.everyones(own)
        for rank, theirs in enumerate(others, 1):
            for a, b in zip_longest(first, theirs):
                if a != b:
                    raise ValueError(
                        f"over_batches: ranks 0 and {rank} have different parameters, first at "
                        f"{(a or b)[0]}. Give every rank the same: load one checkpoint, or send "
                        "rank 0's with torch.distributed.broadcast."
                    )


def _checksum(tensor: Tensor) -> Any:
    """A sharded weight, or its stand-in, has other values on each rank."""
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return digest(tensor) if plain else tensor.shape
