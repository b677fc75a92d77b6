"""Files that survive a kill: whole ones that are replaced, and `.npy` files that grow."""

from __future__ import annotations

import io
import json
import math
import mmap
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_LARGE = 2**30
_BLOCK = 2**22
PATIENCE = 70
"""In seconds. NFS may remember for a minute that a file was missing."""
T = TypeVar("T")


class Extent(NamedTuple):
    """The start of a file: its size, and the CRC-32 of what follows any `.npy` header."""

    size: int = 0
    checksum: int = 0


def listed(extents: Mapping[str, Extent]) -> dict[str, dict[str, int]]:
    """As a manifest or a progress file has them."""
    sizes = {name: own.size for name, own in extents.items()}
    return {"files": sizes, "checksums": {name: own.checksum for name, own in extents.items()}}


def damaged(path: Path, problem: str) -> ValueError:
    return ValueError(
        f"The store {path.parent} is damaged: {path.name} {problem}. Copy the folder again from "
        "its source, or delete it to start over."
    )


def require_sizes(folder: Path, sizes: Mapping[str, int]) -> None:
    """A file may be longer than recorded: a kill can leave the start of one more batch."""
    for name, size in sizes.items():
        if not (path := inside(folder, name)).is_file():
            raise damaged(path, "is missing")
        if (found := path.stat().st_size) < size:
            raise damaged(path, f"is truncated, with {found:,} of its {size:,} bytes")


def verified(
    folder: Path, sizes: Mapping[str, int], checksums: Mapping[str, int]
) -> dict[str, int]:
    """Each file's checksum, which must be the recorded one if there is one."""
    require_sizes(folder, sizes)
    found = dict.fromkeys(sizes, 0)
    for name, size in sizes.items():
        for block in data_of(folder / name, size):
            found[name] = zlib.crc32(block, found[name])
        if checksums.get(name, found[name]) != found[name]:
            raise damaged(folder / name, "does not match its checksum")
    return found


def patiently(read: Callable[[], T], seconds: float) -> T:
    """`read()` of what another rank has written. A network file system may be slow to show it."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError):
            return read()
        time.sleep(0.2)
    return read()


def inside(folder: Path, name: str) -> Path:
    if Path(name).name != name:
        raise damaged(folder / "manifest.json", f"names {name!r}, which is outside the folder")
    return folder / name


# Writing


@contextmanager
def _durable(path: Path, mode: str) -> Iterator[IO[bytes]]:
    try:
        with open(path, mode) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        remedy = "Its finished batches are kept. Once it can be written, run the same call again"
        message = f"{error.strerror}: the store cannot be written. {remedy}"
        raise OSError(error.errno, message, str(path)) from None


def write_json(path: Path, value: Any) -> None:
    """The file is at all times the old one or the new one, and follows those written before it."""
    temporary = path.with_name(f"{path.name}.tmp")
    with _durable(temporary, "wb") as file:
        file.write(json.dumps(value).encode() + b"\n")
    os.replace(temporary, path)
    with suppress(OSError):  # Windows and some mounts cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def append(path: Path, start: Extent, blocks: Iterable[Any], header: bytes = b"") -> Extent:
    """Write after the file's `start`, in place of the rest. An empty file first gets `header`."""
    size, checksum = start
    with _durable(path, "r+b" if size else "wb") as file:
        file.truncate(file.seek(size))
        file.write(b"" if size else header)
        for block in blocks:
            file.write(block)
            checksum = zlib.crc32(block, checksum)
        return Extent(file.tell(), checksum)


def append_tensors(path: Path, start: Extent, tensors: Sequence[Tensor]) -> Extent:
    """The same for an `.npy` file, which shows no rows until it gets its last `write_header`."""
    header = _header(tensors[0].dtype, (0, *tensors[0].shape[1:]))
    return append(path, start, (bytes_of(tensor).data for tensor in tensors), header)


def write_header(path: Path, dtype: torch.dtype, shape: Sequence[int]) -> None:
    """NumPy leaves room in a header for axis 0 to grow, so this one is as long as the first."""
    with _durable(path, "r+b") as file:
        file.write(_header(dtype, shape))


def write_tensor(path: Path, like: Tensor, blocks: Iterable[Tensor]) -> Extent:
    data = (bytes_of(block).data for block in blocks)
    return append(path, Extent(), data, _header(like.dtype, like.shape))


def bytes_of(tensor: Tensor) -> np.ndarray:
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    # Not through .numpy(), after which a storage can never be resized.
    return np.from_dlpack(flat.as_strided(flat.shape, (1,)).view(torch.uint8))


def _header(dtype: torch.dtype, shape: Sequence[int]) -> bytes:
    fields = {"descr": _numpy(dtype).str, "fortran_order": False, "shape": tuple(shape)}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()


def _numpy(dtype: torch.dtype) -> np.dtype[Any]:
    """A dtype that NumPy lacks, such as bfloat16, is written as unsigned integers."""
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        return np.dtype(f"u{dtype.itemsize}")


# Reading


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path, f"is truncated, or is not JSON ({error})") from None


def data_of(path: Path, size: int) -> Iterator[bytes]:
    """A file's first `size` bytes, less the header of an `.npy` file."""
    start = _read_header(path)[0] if path.suffix == ".npy" else 0
    with open(path, "rb") as file:
        file.seek(start)
        yield from (file.read(min(_BLOCK, size - at)) for at in range(start, size, _BLOCK))


def mapped(path: Path, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """A finished `.npy` file. Writing to the tensor does not change it."""
    found, expected = _read_header(path)[1:], (tuple(shape), False, _numpy(dtype))
    if found != expected:
        raise damaged(path, f"holds {found[2]} {found[0]}, in place of {dtype} {expected[0]}")
    return reader(path)(dtype, shape)


def reader(path: Path) -> Callable[[torch.dtype, Sequence[int]], Tensor]:
    """A function that gives the tensors of `append_tensors`, one after another."""
    at, data = _read_header(path)[0], _mapping(path)

    def take(dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        nonlocal at
        start, at = at, at + math.prod(shape) * dtype.itemsize
        if at > len(data):
            raise damaged(path, f"is truncated, with {len(data):,} of at least {at:,} bytes")
        own = data[start:at].clone() if start % dtype.itemsize else data[start:at]
        return own.view(dtype).view(tuple(shape))

    return take


def _read_header(path: Path) -> tuple[int, tuple[int, ...], bool, np.dtype[Any]]:
    """Where the data starts, its shape, whether it is in Fortran's order, and its dtype."""
    with open(path, "rb") as file:
        try:
            np.lib.format.read_magic(file)
            fields = np.lib.format.read_array_header_1_0(file)
        except (ValueError, SyntaxError, TokenError) as error:
            raise damaged(path, f"is truncated, or is not an .npy file ({error})") from None
        return file.tell(), *fields


def _mapping(path: Path) -> Tensor:
    """A copy-on-write map. torch's holds no file open, but takes only names in UTF-8, and Linux
    refuses it where it is larger than memory."""
    size, name = path.stat().st_size, str(path)
    if size < _LARGE and name == name.encode(errors="replace").decode():
        return torch.from_file(name, False, size, dtype=torch.uint8, device="cpu")
    linux = sys.platform == "linux"
    how: Any = (
        {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE} if linux else {"access": mmap.ACCESS_COPY}
    )
    with open(path, "rb") as file:
        try:
            return torch.frombuffer(mmap.mmap(file.fileno(), 0, **how), dtype=torch.uint8)
        except OSError as error:
            raise OSError(
                f"{path} cannot be mapped ({error}). On Windows, its {size:,} bytes must fit in "
                "memory and the page file together. The rows are safe: enlarge the page file, or "
                "open this file with numpy.load(file, mmap_mode='r')."
            ) from None
