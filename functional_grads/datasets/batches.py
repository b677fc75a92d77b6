"""The calls that a transform makes on one batch after another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from .. import torch_private, trees
from ..engine.call import Call
from ..engine.options import unpack
from ..interpreter import RNGState
from ..parameter_names import are_parameters
from ..routes.groups import Seen
from ..sharding.ranks import Ranks
from ..transforms.transform import Args, Kwargs, Transform

_SAMPLES_PER_RANK = 2**24
"""Ranks number their samples this far apart, so that their random draws differ."""


class Batches:
    """A transform, the arguments that all batches share, and how far the batches have got."""

    def __init__(
        self, transform: Transform[..., Any], shared: Args, kwargs: Kwargs, group: Any = None
    ) -> None:
        self.transform, self.shared, self.kwargs = transform, shared, kwargs
        self.reductions = unpack(transform._options.get("reduce"), "over_batches")
        fn = transform._fn
        weights = list(fn.parameters()) if isinstance(fn, nn.Module) else []
        self.device = next((t.device for t in [*trees.tensors(shared), *weights]), None)
        self.ranks = None if group is None else Ranks.of(group, self.device)
        self.rows, self.samples = 0, self.ranks.rank * _SAMPLES_PER_RANK if self.ranks else 0
        self.origin: bytes | None = None
        """The random state that the samples' draws follow from."""
        self.ids: list[Tensor] = []
        """With `groups`, those of each batch's rows."""
        self._seen = Seen()
        self._drawn: RNGState | None = None
        self._measured: set[Any] = set()

    def parameters(self) -> dict[str, Tensor]:
        """The shared tensors that are differentiated or are a module's, by name."""
        fn, argnums = self.transform._fn, self.transform._options["argnums"]
        picked = argnums if isinstance(argnums, tuple) else (argnums,)
        found: dict[str, Any] = dict(fn.named_parameters() if isinstance(fn, nn.Module) else ())
        for number, tree in enumerate(self.shared):
            if number in picked or are_parameters(tree):
                names = [f"argument {number}{path}" for path in trees.paths(tree)]
                found.update(zip(names, trees.flatten(tree)[0], strict=True))
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}

    def call_on(self, batch: Any, offset: int | None = None) -> Call:
        if self.device is not None:
            batch = trees.map_tensors(lambda tensor: tensor.to(self.device), batch)
        args = (*self.shared, *batch) if isinstance(batch, (tuple, list)) else (*self.shared, batch)
        call = self.transform._bind(args, self.kwargs, len(self.shared))
        settings = replace(call.settings, progress=False)
        return replace(call, settings=settings, offset=offset, measured=self._measured)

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
        """The next batch's call. A sample draws what it would in one call on all of them."""
        if any(reduction.kind == "pairs" for reduction in self.reductions):
            batch = trees.map_tensors(_safe_to_keep, batch)
        call = self.call_on(batch, self.rows)
        if call.split:
            self.origin = self.origin or call.rng.origin()
            call.rng.follow(self.origin, self.samples)
        return batch, call

    def note_ids(self, ids: Tensor | None) -> None:
        if ids is not None:
            self._seen.add(ids, "a later batch")
            self.ids.append(ids)

    def move_on(self, rng: RNGState, rows: int, samples: int | None) -> None:
        """Past a batch. `samples` is None if its call was not split."""
        if samples is None:
            rng.commit()
        elif rng.used:
            self._drawn = self._drawn or rng
        self.rows, self.samples = self.rows + rows, self.samples + (samples or 0)


def _safe_to_keep(tensor: Tensor) -> Tensor:
    """A loader may fill an array again, and we would not know."""
    return tensor.clone() if torch_private.is_lent(tensor) else tensor
