"""One rank's part of a store: a log of its batches, their rows, and its running totals.

A batch is appended to the log and to the rows, and its totals go into a new file. It counts as
finished once the progress file has been replaced, so a kill before that leaves the part as it was.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ... import trees
from . import files, nodes
from .files import damaged
from .nodes import Node

Record = dict[str, Any]


class Part:
    """`finished` is its number of batches, once the store is finished and only the log is left."""

    def __init__(self, folder: Path, rank: int, finished: int | None = None) -> None:
        self.folder, self.name = folder, f"rank-{rank}"
        self.log, self.progress = folder / f"{self.name}.jsonl", folder / f"{self.name}.json"
        self.state: dict[str, Any] = {"batches": finished or 0, "rows": 0, "of": None, "files": {}}
        if finished is None and self.progress.exists():
            self.state = files.read_json(self.progress)
        self._last: Record = {}
        self._logged = 0

    @property
    def batches(self) -> int:
        return self.state["batches"]

    def records(self) -> Iterator[Record]:
        """Each finished batch's. A line of the log leaves out what is as in the line before."""
        self._last = {}
        if not self.batches:
            return
        with open(self.log, "rb") as log:
            for number in range(self.batches):
                try:
                    self._last = {**self._last, **json.loads(log.readline())}
                except ValueError:
                    raise damaged(self.log, f"is truncated at line {number + 1}") from None
                self._logged = log.tell()
                yield self._last

    def append(self, record: Record, rows: Any, totals: Any, of: int | None) -> None:
        """Finish one more batch, after `records` has run out. Each leaf of `rows` is a column."""
        leaves: list[Any] = []
        tree = nodes.encode(rows, lambda leaf: {"column": _placed(leaves, leaf)}, _is_leaf)
        if tree != self._last.get("tree", tree):
            raise ValueError("over_batches: the batches gave results of different structures.")
        columns = list(map(_pieces, leaves))
        record = {**record, "tree": tree, "columns": [node for node, _ in columns]}
        new = {k: v for k, v in record.items() if k not in self._last or v != self._last[k]}

        before, count = self.state["files"], self.batches + 1
        sizes = {name: size for name, size in before.items() if name != self._totals(count - 1)}
        node, sums = _pieces(totals)
        named = [(self.column(number), tensors) for number, (_, tensors) in enumerate(columns)]
        for name, tensors in [*named, (self._totals(count), sums)]:
            if tensors:
                sizes[name] = files.append_tensors(self.folder / name, sizes.get(name, 0), tensors)
        line = json.dumps(new).encode() + b"\n"
        sizes[self.log.name] = files.append(self.log, self._logged, [line])
        done = {"batches": count, "rows": self.state["rows"] + record["rows"], "of": of}
        files.write_json(self.progress, state := {**done, "files": sizes, "totals": node})
        self.state, self._last, self._logged = state, record, sizes[self.log.name]
        (self.folder / self._totals(count - 1)).unlink(missing_ok=True)

    def totals(self) -> Any:
        """Copies, which outlive their file."""
        (totals,) = self._read(self._totals(self.batches), [self.state["totals"]])
        return trees.map_tensors(Tensor.clone, totals)

    def kept(self, name: str, make: Callable[[], Tensor]) -> Tensor:
        """`make()`, unless an earlier run has finished it. It is for work after the last batch."""
        file = f"{self.name}.{name}.npy"
        if (node := self.state.get("kept", {}).get(name)) is None:
            node = nodes.description(tensor := make())
            files.write_tensor(self.folder / file, tensor, [tensor])
            sizes = {**self.state["files"], file: (self.folder / file).stat().st_size}
            state = {
                **self.state,
                "files": sizes,
                "kept": {**self.state.get("kept", {}), name: node},
            }
            files.write_json(self.progress, state)
            self.state = state
        return files.mapped(self.folder / file, *nodes.described(node))

    def column(self, number: int) -> str:
        return f"{self.name}.rows-{number}.npy"

    def values(self, number: int, pieces: list[Node]) -> list[Any]:
        """A column's value in each batch, from its node in each record."""
        return self._read(self.column(number), pieces)

    def _totals(self, batches: int) -> str:
        """Two files take turns."""
        return f"{self.name}.totals-{batches % 2}.npy"

    def _read(self, name: str, pieces: list[Node]) -> list[Any]:
        take: Any = name in self.state["files"] and files.reader(self.folder / name)
        return [nodes.decode(piece, lambda node: take(*nodes.described(node))) for piece in pieces]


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
