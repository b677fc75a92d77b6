"""A store's folder: what may be in it, its manifest, and who may write to it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import files, nodes
from .files import damaged
from .part import Part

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
    counts = manifest.get("batches") or [None] * manifest["ranks"]
    return [Part(folder, rank, count) for rank, count in enumerate(counts)]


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
        lock = FileLock(folder / f"rank-{rank}.lock").acquire(timeout=0)
    except Timeout:
        raise RuntimeError(
            f"over_batches: another writer is running in the store {folder}, and holds its lock. "
            "Wait for it to end, or pass another `store`. Processes that share a job need `group=`."
        ) from None
    with lock:
        part, finished = look()
        files.require_sizes(folder, part.state["files"])
        yield part, finished


def result_of(folder: Path) -> Any:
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
    return nodes.decode(manifest["result"], lambda node: tensor_of(folder, node))


def tensor_of(folder: Path, node: nodes.Node) -> Any:
    return files.mapped(files.inside(folder, node["file"]), *nodes.described(node))
