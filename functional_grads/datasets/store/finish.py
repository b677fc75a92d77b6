"""From the ranks' parts to a finished store. After a kill, all of this can be done again."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from . import files, nodes
from .folder import tensor_of, write_manifest
from .nodes import Node
from .part import Part

_WORKING_FILE = re.compile(r"rank-\d+\.(json|json\.tmp|(rows|totals|gram)-.+\.npy)|result-\d+\.npy")
_BLOCK = 2**24


class Finishing:
    def __init__(self, folder: Path, ranks: int) -> None:
        self.folder, self.parts = folder, [Part(folder, rank) for rank in range(ranks)]
        self._logs = {
            part: [(record["tree"], record["columns"]) for record in part.records()]
            for part in self.parts
            if part.batches
        }
        self._tree, *others = (log[0][0] for log in self._logs.values())
        if any(other != self._tree for other in others):
            raise ValueError("over_batches: the ranks gave results of different structures.")
        self._written: dict[int, tuple[Any, Node]] = {}
        """By id, the values that are on disk already, with their nodes."""
        self._files = 0

    def joined(self, place: int, join: Callable[[list[Any]], Any]) -> Any:
        """One entry of the batches' `rows`, joined on axis 0.

        `join` is for a column that is more than its batches' bytes, one after another.
        """

        def column(leaf: Node) -> Any:
            number = leaf["column"]
            pieces = {part: [own[number] for _, own in log] for part, log in self._logs.items()}
            if (node := _in_place(number, pieces)) is None:
                values = [v for part, own in pieces.items() for v in part.values(number, own)]
                node = nodes.ragged(join(values), self._put)
            return self._mapped(node)

        return nodes.decode(self._tree["list"][place], column)

    def reordered(self, rows: Tensor, order: Tensor) -> Tensor:
        """`rows[order]`, a block at a time."""
        size = max(1, _BLOCK // max(1, rows[0].nbytes))
        return self._mapped(self._put(rows, (rows[own] for own in order.split(size))))

    def write(self, result: Any) -> None:
        """Make `result` what `load` gives."""
        node = nodes.encode(result, self._put, lambda value: id(value) in self._written)
        names = [*(part.log.name for part in self._logs), *_files_in(node)]
        sizes = {name: (self.folder / name).stat().st_size for name in names}
        sizes.update({part.log.name: part.state["files"][part.log.name] for part in self._logs})
        batches = [part.batches for part in self.parts]
        write_manifest(self.folder, len(self.parts), batches=batches, files=sizes, result=node)
        self._written.clear()
        for path in self.folder.iterdir():
            if _WORKING_FILE.fullmatch(path.name) and path.name not in sizes:
                with suppress(PermissionError):  # on Windows, while it is mapped
                    path.unlink()

    def _put(self, value: Any, blocks: Iterable[Tensor] | None = None) -> Node:
        if blocks is None and id(value) in self._written:
            return self._written[id(value)][1]
        name, self._files = f"result-{self._files}.npy", self._files + 1
        files.write_tensor(self.folder / name, value, blocks or [value])
        return {"file": name, **nodes.description(value)}

    def _mapped(self, node: Node) -> Any:
        value = nodes.decode(node, partial(tensor_of, self.folder))
        self._written[id(value)] = value, node
        return value


def _files_in(node: Node) -> list[str]:
    if isinstance(node, dict):
        return [node["file"]] if "file" in node else _files_in(list(node.values()))
    return [name for child in node for name in _files_in(child)] if isinstance(node, list) else []


def _in_place(number: int, pieces: dict[Part, list[Node]]) -> Node | None:
    """Make the first rank's file the whole column, if its pieces differ only along axis 0."""
    every = list(chain(*pieces.values()))
    if not all(isinstance(piece, dict) and "dtype" in piece for piece in every):
        return None
    if len({(piece["dtype"], *piece["shape"][1:]) for piece in every}) > 1:
        return None
    (path, size), *others = (
        (part.folder / part.column(number), part.state["files"][part.column(number)])
        for part in pieces
    )
    files.append(path, size, chain(*(files.data_of(*own) for own in others)))
    length = sum((piece["shape"] or [1])[0] for piece in every)
    node = {"file": path.name, **every[0], "shape": [length, *every[0]["shape"][1:]]}
    files.write_header(path, *nodes.described(node))
    return node
