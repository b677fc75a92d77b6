"""One rank's part of a store: a log of its batches, their rows, and its running totals.

A batch is appended to the log and to the rows, and its totals go into a new file. It counts as
finished once the progress file has been replaced, so a kill before that leaves the part as it was.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from ... import trees
from . import files, nodes
from .files import Extent, damaged
from .nodes import Node

Record = dict[str, Any]


class Part:
    """`state` is what its progress file holds, and is read from there unless it is given."""

    def __init__(self, folder: Path, rank: int, state: Mapping[str, Any] | None = None) -> None:
        self.folder, self.name = folder, f"rank-{rank}"
        self.log, self.progress = folder / f"{self.name}.jsonl", folder / f"{self.name}.json"
        with suppress(FileNotFoundError):
            state = state or files.read_json(self.progress)
        empty = {"batches": 0, "rows": 0, "of": None, "files": {}, "checksums": {}}
        self.state: dict[str, Any] = {**empty, **(state or {})}
        self._last: Record = {}

    @property
    def batches(self) -> int:
        return self.state["batches"]

    def verify(self) -> None:
        state = self.state
        state["checksums"] = files.verified(self.folder, state["files"], state["checksums"])

    def extent(self, name: str) -> Extent:
        """What counts of one of its files."""
        return Extent(self.state["files"].get(name, 0), self.state["checksums"].get(name, 0))

    def records(self) -> Iterator[Record]:
        """Each finished batch's. A line of the log leaves out what is as in the line before."""
        record: Record = {}
        if not self.batches:
            return
        with open(self.log, "rb") as log:
            for number in range(self.batches):
                try:
                    record = {**record, **json.loads(log.readline())}
                except ValueError:
                    raise damaged(self.log, f"is truncated at line {number + 1}") from None
                yield record
        self._last = record

    def append(self, record: Record, rows: Any, totals: Any, of: int | None) -> None:
        """Finish one more batch, after `records` has run out. Each leaf of `rows` is a column."""
        leaves: list[Any] = []
        tree = nodes.encode(rows, lambda leaf: {"column": _placed(leaves, leaf)}, _is_leaf)
        if tree != self._last.get("tree", tree):
            raise ValueError("over_batches: the batches gave results of different structures.")
        columns = list(map(_pieces, leaves))
        record = {**record, "tree": tree, "columns": [node for node, _ in columns]}
        new = {k: v for k, v in record.items() if k not in self._last or v != self._last[k]}

        count, (node, sums) = self.batches + 1, _pieces(totals)
        named = [(self.column(number), tensors) for number, (_, tensors) in enumerate(columns)]
        written = {
            name: files.append_tensors(self.folder / name, self.extent(name), tensors)
            for name, tensors in [*named, (self._totals(count), sums)]
            if tensors
        }
        line = json.dumps(new).encode() + b"\n"
        written[self.log.name] = files.append(self.log, self.extent(self.log.name), [line])
        rows, old = self.state["rows"] + record["rows"], self._totals(count - 1)
        self._commit(written, old, batches=count, rows=rows, of=of, totals=node, kept={})
        self._last = {**self._last, **record}
        (self.folder / old).unlink(missing_ok=True)

    def _commit(self, written: dict[str, Extent], without: str = "", **changes: Any) -> None:
        extents = {name: self.extent(name) for name in self.state["files"] if name != without}
        state = {**self.state, **changes, **files.listed({**extents, **written})}
        files.write_json(self.progress, state)
        self.state = state

    def totals(self) -> Any:
        """Copies, which outlive their file."""
        (totals,) = self._read(self._totals(self.batches), [self.state["totals"]])
        return trees.map_tensors(Tensor.clone, totals)

    def kept(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        """`make()`, unless an earlier run has finished it. It is for work after the last batch."""
        file = f"{self.name}.{name}.npy"
        if (node := self.state.get("kept", {}).get(name)) is None:
            node = nodes.description(tensor := make())
            written = {file: files.write_tensor(self.folder / file, tensor, [tensor])}
            self._commit(written, kept={**self.state.get("kept", {}), name: node})
        return files.mapped(self.folder / file, *nodes.described(node))

    def column(self, number: int) -> str:
        return f"{self.name}.rows-{number}.npy"

    def values(self, number: int, pieces: list[Node]) -> list[Any]:
        """A column's value in each batch, from its node in each record."""
        return self._read(self.column(number), pieces)

    def rows_of(self, batch: int, place: int) -> Any:
        """One entry of one batch's `rows`. A finished store may lack the files."""
        log = [(record["tree"], record["columns"]) for record in self.records()][: batch + 1]

        def column(leaf: Node) -> Any:
            return self.values(leaf["column"], [own[leaf["column"]] for _, own in log])[-1]

        return nodes.decode(log[0][0]["list"][place], column)

    def _totals(self, batches: int) -> str:
        """Two files take turns."""
        return f"{self.name}.totals-{batches % 2}.npy"

    def _read(self, name: str, pieces: list[Node]) -> list[Any]:
        reader = cache(lambda: files.reader(self.folder / name))  # with no tensor, there is no file
        return [nodes.decode(own, lambda node: reader()(*nodes.described(node))) for own in pieces]


def _is_leaf(value: Any) -> bool:
    return trees.flatten(value)[1].is_leaf()


def _placed(found: list[Any], value: Any) -> int:
    found.append(value)
    return len(found) - 1


def _pieces(value: Any) -> tuple[Node, list[Tensor]]:
    tensors: list[Tensor] = []

    def put(tensor: Tensor) -> Node:
        tensors.append(tensor)
        return nodes.description(tensor)

    return nodes.encode(value, put), tensors
