"""Which stand-in each sharded weight of a call gets, and with which others it is gathered."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from ..errors import warn
from ..interpreter import sharded
from ..interpreter.sharded import Named
from .gathered import Blocks
from .rounds import Rounds


class ShardedWeights:
    """The DTensors among the arguments, and their models' own, such as the frozen ones.

    Args:
        given: Sets of weights, each with the model that it is for, if that is known.
        differentiated: Those that have rows.
    """

    def __init__(
        self, given: list[tuple[nn.Module | None, Named]], differentiated: list[Any], owner: str
    ) -> None:
        own: dict[nn.Module, Named] = {}
        for model in dict.fromkeys(model for model, _ in given if model is not None):
            sharded.reshard(model)
            own[model] = [(n, p) for n, p in model.named_parameters() if sharded.is_dtensor(p)]
        every = [weight for _, named in (*own.items(), *given) for _, weight in named]
        self.shapes = [tuple(weight.shape) for weight in every]
        self.blocks = Blocks(Rounds(every[0].device_mesh, owner))
        self._stand_ins: dict[int, Tensor] = {}
        self._warned = False

        for owning, named in given:
            self._add(owning, named)
        picked = set(map(id, differentiated))
        for model, named in own.items():
            replaced = {
                n for m, theirs in given if m is model for n, t in theirs if id(t) in picked
            }
            self._add(model, [pair for pair in named if pair[0] not in replaced])
            self._add(model, [pair for pair in named if pair[0] in replaced], self._warn)
        self.of_models = [(p, self.stand_in(p)) for named in own.values() for _, p in named]

    def stand_in(self, tensor: Tensor) -> Tensor:
        if sharded.is_dtensor(tensor) and id(tensor) not in self._stand_ins:
            (self._stand_ins[id(tensor)],) = self.blocks.add([tensor])
        return self._stand_ins.get(id(tensor), tensor)

    def _add(
        self, model: nn.Module | None, named: Named, on_use: Callable[[str], None] | None = None
    ) -> None:
        blocks = {} if model is None else sharded.blocks_of(model)
        by_block: dict[str, Named] = defaultdict(list)
        for name, weight in named:
            prefix = max(filter(name.startswith, blocks), key=len, default=None)
            if prefix is not None and id(weight) not in self._stand_ins:
                by_block[prefix].append((name, weight))
        for prefix, members in by_block.items():
            names, weights = map(list, zip(*members, strict=True))
            dtype = torch_private.precision_policy(blocks[prefix]).param_dtype
            found = self.blocks.add(weights, prefix, dtype, on_use and partial(on_use, names[0]))
            self._stand_ins.update(zip(map(id, weights), found, strict=True))

    def _warn(self, name: str) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"`fn` uses the module's own weights in the block of `{name}` outside `f`, where "
                "they are constants, so the rows miss that part of the gradient. Use `params`; if "
                "constants are meant, detach those."
            )
