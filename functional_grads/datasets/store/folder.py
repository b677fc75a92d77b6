"""A store's folder: what may be in it, its manifest, who may write to it, and its last step."""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from ... import trees
from . import files, nodes
from .files import Extent, damaged
from .nodes import Node

# One rank's part of a store: a log of its batches, their rows, and its running totals. A batch is
# appended to the log and to the rows, and its totals go into a new file. It counts as finished once
# the progress file has been replaced, so a kill before that leaves the part as it was.

Record = dict[str, Any]


class Part:
    """`state` is what its progress file holds, and is read from there unless it is given."""

    def __init__(self, folder: Path, rank: int, state: Mapping[str, Any] | None = None) -> None:
        self.folder, self.name = folder, f"rank-{rank}"
        self.log, self.progress = folder / f"{self.name}.jsonl", folder / f"{self.name}.json"
        with suppress(FileNotFoundError):
            state = state or files.read_json(self.progress)
        empty: Record = {"batches": 0, "rows": 0, "of": None, "files": {}, "checksums": {}}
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


FORMAT, VERSION = "functional_grads store", 1
MANIFEST = "manifest.json"

Manifest = dict[str, Any]

_NOT_CONTENT = re.compile(
    r"rank-\d+\.lock|manifest\.json\.tmp"  # ours, before there is a manifest
    r"|\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|\.directory|\.ipynb_checkpoints|lost\+found"
    r"|\.gitkeep|\.gitignore",
    re.IGNORECASE,
)


def checked_path(path: Any, name: str) -> Path:
    """`name` is the argument's, with its owner's."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"{name} is a {type(path).__name__}. Pass the path of a folder.")
    text = os.fsdecode(path)
    if not text or re.match(r"\w\w+://", text):
        raise ValueError(f"{name} is {text!r}. Pass the path of a local or mounted folder.")
    return Path(text).expanduser().absolute()


def manifest_of(folder: Path) -> Manifest | None:
    """None where the folder is missing or empty. Its files are checked if it is finished."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file, but a store is a folder. Pass a folder's path.")
    names = sorted(os.listdir(folder)) if folder.exists() else []
    if not (names := [name for name in names if not _NOT_CONTENT.fullmatch(name)]):
        return None
    manifest = files.read_json(folder / MANIFEST) if MANIFEST in names else None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(
            f"{folder} is not a store and is not empty: it holds {', '.join(names[:3])}, and no "
            f"{MANIFEST} of ours. A store needs a folder of its own."
        )
    if manifest.get("version") != VERSION:
        raise ValueError(
            f"The store {folder} has the format version {manifest.get('version')!r}, and this "
            f"release reads version {VERSION}. Upgrade functional_grads."
        )
    for key in ("ranks", *(("batches", "files") if "result" in manifest else ())):
        if key not in manifest:
            raise damaged(folder / MANIFEST, f"has no {key!r}")
    files.require_sizes(folder, manifest.get("files", {}))
    return manifest


def write_manifest(folder: Path, ranks: int, **finished: Any) -> None:
    head = {"format": FORMAT, "version": VERSION, "ranks": ranks}
    files.write_json(folder / MANIFEST, {**head, **finished})


def parts_of(folder: Path, manifest: Manifest) -> list[Part]:
    states = [{"batches": count} for count in manifest.get("batches", ())]
    return [Part(folder, rank, own) for rank, own in enumerate(states or [{}] * manifest["ranks"])]


@contextmanager
def opened(folder: Path, rank: int, ranks: int) -> Iterator[tuple[Part, bool]]:
    """A rank's part, and whether the store is finished. If not, this is its only writer."""

    def look() -> tuple[Part, bool]:
        manifest = manifest_of(folder) or {"ranks": 0}
        parts = parts_of(folder, manifest)
        if len(parts) != ranks and any(part.batches for part in parts):
            raise ValueError(
                f"over_batches: the store {folder} was begun by {len(parts)} rank(s), and now "
                f"there are {ranks}. Run it with as many as before, or pass another `store`."
            )
        return parts[rank] if len(parts) == ranks else Part(folder, rank), "result" in manifest

    if (found := look())[1]:  # nothing will be written, so it may be read-only
        yield found
        return
    from filelock import FileLock, Timeout  # its import takes longer than many calls do

    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path := folder / f"rank-{rank}.lock").acquire(timeout=0)
    except Timeout:
        raise RuntimeError(
            f"over_batches: another writer is running in the store {folder}, and holds its lock. "
            "Wait for it to end, or pass another `store`. Processes that share a job need "
            f"`group=`. If no writer is running, the lock is stale: delete {path}."
        ) from None
    with lock:
        part, finished = look()
        part.verify()
        yield part, finished


def result_of(folder: Path, verify: bool) -> Any:
    manifest = manifest_of(folder)
    if manifest is None:
        state = "is empty: no batch has been stored" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"load: {folder} {state}. Pass what over_batches had as `store`.")
    if "result" not in manifest:
        states = [part.state for part in parts_of(folder, manifest)]
        batches, rows = (sum(state[key] for state in states) for key in ("batches", "rows"))
        known = all(state["of"] is not None for state in states)
        of = f" of {sum(state['of'] for state in states)}" if known else ""
        raise ValueError(
            f"load: the store {folder} is unfinished: it holds {batches}{of} batches, with {rows} "
            "rows. Run the same over_batches call again to resume it."
        )
    result = nodes.decode(manifest["result"], lambda node: tensor_of(folder, node))
    if verify and (checksums := manifest.get("checksums")) is not None:
        if checksums.get(MANIFEST) != _checksum_of(manifest["result"]):
            raise damaged(folder / MANIFEST, "does not match its checksum")
        files.verified(folder, manifest["files"], checksums)
    return result


def _checksum_of(node: Node) -> int:
    """It does not depend on how a program that saves the manifest lays it out."""
    return zlib.crc32(
        json.dumps(json.loads(json.dumps(node), parse_int=float), sort_keys=True).encode()
    )


def tensor_of(folder: Path, node: nodes.Node) -> Any:
    return files.mapped(files.inside(folder, node["file"]), *nodes.described(node))


_WORKING_FILE = re.compile(r"rank-\d+\.(json|json\.tmp|(rows|totals|gram)-.+\.npy)|result-\d+\.npy")
_BLOCK = 2**24


class Finishing:
    """Joins the ranks' parts into a finished store. After a kill, all of it can be done again."""

    def __init__(self, folder: Path, states: list[Record], rank: int) -> None:
        """`rank` is this one. The others have sent their `states`, which no file system delays."""
        self.folder, self.parts = folder, [Part(folder, *own) for own in enumerate(states)]
        for part in self.parts[:rank] + self.parts[rank + 1 :]:
            files.patiently(part.verify, files.PATIENCE)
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
        self._extents = {part.log.name: part.extent(part.log.name) for part in self._logs}

    def joined(self, place: int, join: Callable[[list[Any]], Any]) -> Any:
        """One entry of the batches' `rows`, joined on axis 0.

        `join` is for a column that is more than its batches' bytes, one after another.
        """

        def column(leaf: Node) -> Any:
            number = leaf["column"]
            pieces = {part: [own[number] for _, own in log] for part, log in self._logs.items()}
            if (node := self._in_place(number, pieces)) is None:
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
        listed = files.listed({name: self._extents[name] for name in names})
        listed["checksums"][MANIFEST] = _checksum_of(node)
        batches = [part.batches for part in self.parts]
        write_manifest(self.folder, len(self.parts), batches=batches, **listed, result=node)
        self._written.clear()
        for path in self.folder.iterdir():
            if _WORKING_FILE.fullmatch(path.name) and path.name not in names:
                with suppress(PermissionError):  # on Windows, while it is mapped
                    path.unlink()

    def _in_place(self, number: int, pieces: dict[Part, list[Node]]) -> Node | None:
        """Make the first rank's file the whole column, if its pieces differ only along axis 0."""
        every = list(chain(*pieces.values()))
        if not all(isinstance(piece, dict) and "dtype" in piece for piece in every):
            return None
        if len({(piece["dtype"], *piece["shape"][1:]) for piece in every}) > 1:
            return None
        (path, start), *others = (
            (self.folder / part.column(number), part.extent(part.column(number))) for part in pieces
        )
        rest = chain(*(files.data_of(other, extent.size) for other, extent in others))
        self._extents[path.name] = files.append(path, start, rest)
        length = sum((piece["shape"] or [1])[0] for piece in every)
        node = {"file": path.name, **every[0], "shape": [length, *every[0]["shape"][1:]]}
        files.write_header(path, *nodes.described(node))
        return node

    def _put(self, value: Any, blocks: Iterable[Tensor] | None = None) -> Node:
        if blocks is None and id(value) in self._written:
            return self._written[id(value)][1]
        name, self._files = f"result-{self._files}.npy", self._files + 1
        self._extents[name] = files.write_tensor(self.folder / name, value, blocks or [value])
        return {"file": name, **nodes.description(value)}

    def _mapped(self, node: Node) -> Any:
        value = nodes.decode(node, partial(tensor_of, self.folder))
        self._written[id(value)] = value, node
        return value


def _files_in(node: Node) -> list[str]:
    if isinstance(node, dict):
        return [node["file"]] if "file" in node else _files_in(list(node.values()))
    return [name for child in node for name in _files_in(child)] if isinstance(node, list) else []
