"""`over_batches` with a store: each batch goes to disk, and a later call goes on from there."""

from __future__ import annotations

import json
import pickle
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .. import trees
from ..engine import driver
from ..engine.call import Call, nested
from ..interpreter import AutogradState, RNGState
from ..reduce.measures import norm
from ..reduce.pairs import Gram
from .accumulate import Gathering, PerSample, join, picked, products
from .batches import Batches
from .store import files, folder, job, nodes
from .store.digest import digest
from .store.folder import Finishing, Part, Record

_END: Any = object()
_SECONDS_TO_BEGIN = 5
"""How long a rank waits to see a new store. More likely, it has been given another folder."""


class Storing(Gathering):
    """`length` is the number of this rank's batches, if that is known."""

    part: Part

    def __init__(self, batches: Batches, path: Path, length: int | None) -> None:
        super().__init__(batches)
        self.path, self.length = path, length
        self.rank, self.size = self.ranks.rank, self.ranks.size
        self.is_finished = False
        self.described: Record | None = None
        """The job, as the log has it."""

    def resume(
        self, source: Iterator[Any], stack: ExitStack, passed: Callable[[int], None]
    ) -> None:
        """Open the store until `stack` closes, and take its finished batches out of `source`.

        No rank writes until every rank has found its part to be of this job.
        """
        self.together(self._describe)
        opening = folder.opened(self.path, self.rank, self.size)
        self.part, self.is_finished = self.together(lambda: stack.enter_context(opening))
        if len(set(self.ranks.gathered(self.is_finished))) > 1:
            raise ValueError(
                f"over_batches: only some ranks see that the store {self.path} is finished. Give "
                "every rank the same `store`, or wait for the file system to show it to all."
            )
        if self.is_finished:
            self._on_rank(0, partial(folder.result_of, self.path, verify=True))
        self.together(lambda: self._skip(source, passed))
        if not self.is_finished:
            self._on_rank(0, partial(folder.write_manifest, self.path, self.size))
            self.together(partial(files.patiently, self._require_shared, _SECONDS_TO_BEGIN))

    def _on_rank(self, rank: int, work: Callable[[], Any]) -> None:
        self.together(work if self.rank == rank else lambda: None)

    def _describe(self) -> None:
        if nested():
            raise RuntimeError(
                "over_batches: a stored result has no derivatives, so it cannot be made inside "
                "another transform. Leave out `store`."
            )
        batches, transform = self.batches, self.batches.transform
        options = {key: value for key, value in transform._options.items() if key != "mode"}
        nodes.encode(options.get("reduce"), str, lambda value: value in batches.reductions)
        options.update(transform=transform.__name__, autocast=AutogradState().autocast)
        self.job = job.Job(options, batches.shared, batches.kwargs)

    def _require_shared(self) -> None:
        if folder.manifest_of(self.path) is None:
            raise ValueError(
                f"over_batches: rank {self.rank} does not see rank 0's store at {self.path}. Give "
                "every rank the same `store`, on a file system that they share."
            )

    def _refuse(self, cause: str, remedy: str = "Run the call that began it") -> NoReturn:
        raise ValueError(
            f"over_batches: the store {self.path} holds another job. This call has {cause}. "
            f"{remedy}, or pass another `store`. Nothing was written."
        )

    # Finished batches

    def _skip(self, source: Iterator[Any], passed: Callable[[int], None]) -> None:
        count, order = self.part.batches, "Give the same batches in the same order (shuffle=False)"
        filled = [
            (n, own.get("watched")) for n, own in enumerate(self.part.records()) if own["rows"]
        ]
        watched = [number for number, was_watched in filled if was_watched]
        checked = {*watched[-2:], *(number for number, _ in filled[:1] + filled[-1:])}
        for number, record in enumerate(self.part.records()):
            self.described = record["job"]
            if not number and (difference := self.job.difference(record["job"])):
                self._refuse(difference)
            if (batch := next(source, _END)) is _END:
                self._refuse(f"only {number} batches, and {count} are stored", order)
            if _digest_of(batch) != record["batch"]:
                self._refuse(f"other batches: batch {number} differs from the stored one", order)
            check = (
                partial(self._check, number, number == filled[0][0]) if number in checked else None
            )
            self._pass_over(batch, record, bool(self.paired) or number == count - 1, check)
            passed(record["rows"] if record["samples"] is None else record["samples"])
        if self.is_finished and next(source, _END) is not _END:
            self._refuse(f"more batches than the {count} that it was finished with", order)
        if count and not self.is_finished:
            for total, values in zip(self.totals, self.part.totals(), strict=True):
                total.add(values, self.rows)

    def _pass_over(self, batch: Any, record: Record, needs_call: bool, check: Any) -> None:
        """Leave everything as the batch's evaluation did."""
        batches, split = self.batches, record["samples"] is not None
        rng = restored(record["random"], batches.device)
        if split and record["random"] is not None:
            batches.origin = rng.origin()

        def bound() -> tuple[Any, Call]:
            kept, call = batches.following(batch)
            call.rng.follow(rng.origin(), call.rng.offset)
            call.autograd_state.grad = False
            return kept, call

        if check is not None:
            check(record, bound()[1])
        if needs_call and not self.is_finished:
            kept, self.last = bound()
            self.last.rng.after, rng = rng.after, self.last.rng  # so that it commits only once
            if self.paired:
                self.pairs.add(kept, self.last)
        if record["ids"] is not None:
            batches.note_ids(torch.tensor(record["ids"], dtype=torch.int64, device="cpu"))
        batches.move_on(rng, record["rows"], record["samples"])
        self.rows, self.reached = batches.rows, record["reached"]

    def _check(self, number: int, is_first: bool, record: Record, call: Call) -> None:
        """Evaluate a finished batch again, and refuse a function that now does something else."""
        (_, _, values), seen = self.job.watched(self.batches.transform, call, self._sampled)
        cause = self.job.other_weights(record["job"], call.autograd_state.modules())
        operations = record.get("operations")
        if record.get("watched") and operations is not None:
            cause = cause or job.other_operations(operations, seen.operations)
        if cause is not None:
            self._refuse(cause)
        stored = record["values"]
        if "watched" not in record and not is_first:  # its writer sampled only the first batch
            stored = list(values)
            for place in range(len(self.parts) - self.has_aux):
                with suppress(FileNotFoundError):
                    stored[place] = job.sample_of(self.part.rows_of(number, place))
        same = partial(job.agree, eps=seen.eps, strictly=operations is None or not seen.is_all)
        if len(stored) != len(values) or not all(map(same, stored, values)):
            self._refuse(f"another function, which gives other values for batch {number}")

    def _sampled(self, call: Call) -> tuple[list[Any], list[Any], list[Any]]:
        """`evaluate`, and some numbers that stand for its values."""
        parts, shares = self.evaluate(call)
        values = [*parts, *shares]
        if self.paired:  # which has no value for one batch
            values.append(driver.Run.of(call, [norm()]).differentiable_values()[1])
        return parts, shares, list(map(job.sample_of, values))

    # New batches

    def add(self, batch: Any, call: Call) -> None:
        """Operations are noted for ever fewer batches, since that takes time, and for the last."""
        call.autograd_state.grad = False
        number, checksum = self.part.batches, _digest_of(batch)
        noted: Record = {"watched": False}
        if not self.rows or number.bit_count() == 1 or number + 1 == self.length:
            (parts, shares, values), seen = self.job.watched(
                self.batches.transform, call, self._sampled
            )
            noted = {"watched": True, "operations": seen.operations if seen.is_steady else None}
        else:
            parts, shares, values = self._sampled(call)
        self.described = self.described or self.job.record(call.autograd_state.modules())
        self.keep(batch, call, shares)
        ids = getattr(call, "ids", None)
        record = {
            "batch": checksum,
            "rows": call.layout.count,
            "samples": call.arguments.count,
            "ids": None if ids is None else ids.tolist(),
            "reached": self.reached,
            "random": saved(call.rng) if call.rng.used or self.paired else None,
            "job": self.described,
            "values": values,
            **noted,
        }
        self.part.append(record, parts, [total.values for total in self.totals], self.length)

    def result(self) -> Any:
        if not self.is_finished:
            working, grams = self.merge()
            states = list(self.ranks.gathered(self.part.state))
            self._on_rank(working.index(True), partial(self._finish, states, grams))
        load = partial(folder.result_of, self.path, verify=False)
        return self.together(partial(files.patiently, load, files.PATIENCE * (self.size > 1)))

    def gram(self, number: int) -> Any:
        multiply = partial(in_strips, self.part, f"gram-{number}")
        return self.pairs.result(self.paired[number], multiply)

    def _finish(self, states: list[Record], grams: list[Any]) -> None:
        writer = Finishing(self.path, states, self.rank)

        def joined(is_aux: bool, column: list[Any]) -> Any:
            return join([PerSample(own) if type(own) is list else own for own in column], is_aux)

        def reorder(rows: Tensor, order: Tensor) -> Tensor:
            return (writer.reordered if trees.is_dense(rows) else picked)(rows, order)

        rows = [writer.joined(n, partial(joined, self.is_aux(n))) for n in range(len(self.parts))]
        writer.write(self.finished(rows, grams, reorder))


def _digest_of(batch: Any) -> str:
    leaves = trees.flatten(batch)[0]
    return digest(dict(zip(trees.paths(batch), leaves, strict=True)))


# A Gram matrix in strips of rows, each of which is stored once it is finished.


_ROWS = 512
"""In a strip. The other rows are made again for each, which is then a small share of the work."""


def in_strips(
    part: Part,
    name: str,
    gram: Gram,
    left: Sequence[Call],
    right: Sequence[Call] | None,
    owner: str,
) -> Tensor:
    """`products`. With no `right`, a strip begins at the diagonal, and the rest is its mirror."""

    def strip(start: int, stop: int) -> Tensor:
        if right is not None:
            return products(gram, left[start:stop], right, owner)
        sides = [None, left[stop:]] if left[stop:] else [None]
        return torch.cat([products(gram, left[start:stop], own, owner) for own in sides], -1)

    def stored(start: int, stop: int) -> Tensor:
        found = part.kept(f"{name}-{start}-of-{len(right or left)}", partial(strip, start, stop))
        left[start].findings.reached |= bool(found.any())
        return found

    strips = [stored(*bounds) for bounds in _bands(left)]
    if right is not None:
        return torch.cat(strips, -2)
    count = strips[0].shape[-1]
    out = strips[0].new_empty(*strips[0].shape[:-2], count, count)
    for own in strips:
        first = count - own.shape[-1]
        rows = slice(first, first + own.shape[-2])
        out[..., first:, rows], out[..., rows, first:] = own.mT, own
    return out


def _bands(calls: Sequence[Call]) -> Iterator[tuple[int, int]]:
    start = rows = 0
    for stop, call in enumerate(calls, 1):
        rows += call.layout.count
        if rows >= _ROWS or stop == len(calls):
            yield start, stop
            start, rows = stop, 0


# The states of the random generators as JSON, so that a resumed run draws what it would have.


def saved(rng: RNGState) -> dict[str, Any]:
    """Where a call's draws began, and where they left the generators."""
    start = {name: rng.start[name] for name in sorted({"torch", *rng.drawn})}
    after = None if rng.after is None else _encoded(rng.after)
    return {"randomness": rng.randomness, "start": _encoded(start), "after": after}


def restored(states: dict[str, Any] | None, device: torch.device | None) -> RNGState:
    """The `RNGState` of that call, as it was at its end. None is of a call that drew nothing."""
    rng = RNGState([device] if device else [], states["randomness"] if states else "same")
    if states is None:
        return rng
    if states["after"] is not None:
        rng.after = _decoded(states["after"], rng)
    rng.start = {**rng.start, **_decoded(states["start"], rng)}
    return rng


def _encoded(states: dict[str, Any]) -> dict[str, Any]:
    own = {**states}
    if "torch" in own:
        own["torch"] = [b64encode(state).decode() for state in own["torch"]]
    if "numpy" in own:  # this process has pickled it, so that states can be compared
        own["numpy"] = pickle.loads(own["numpy"])
    return json.loads(json.dumps(own, default=np.ndarray.tolist))


def _decoded(states: dict[str, Any], rng: RNGState) -> dict[str, Any]:
    own, present = {**states}, rng.start["torch"]
    if "torch" in own:  # one for each device, of which there may now be more or fewer
        given = tuple(map(b64decode, own["torch"]))
        own["torch"] = given[: len(present)] + present[len(given) :]
    if "python" in own:
        version, words, gauss = own["python"]
        own["python"] = version, tuple(words), gauss
    if "numpy" in own:
        own["numpy"] = pickle.dumps(own["numpy"])
    return own
