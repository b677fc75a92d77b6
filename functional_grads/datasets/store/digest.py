"""Checksums of values, which agree between processes and devices."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterator, Mapping, Set
from enum import Enum
from types import BuiltinFunctionType, EllipsisType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...reduce.metric import Kronecker
from .files import bytes_of
from .nodes import description

PLAIN = (NoneType, EllipsisType, int, float, complex, str, bytes, slice, range, Enum, torch.dtype)

_CODE = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, torch.nn.Module)
_LONGEST = 48


def digest(value: Any) -> str:
    """A short text that differs when the value does. Code counts only by being code."""
    return shortened(" ".join(_words(value, ())))


def shortened(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    return "#" + hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def _words(value: Any, above: tuple[int, ...]) -> Iterator[str]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, PLAIN):
        yield repr(value)
    elif isinstance(value, Tensor):
        yield "{dtype}{shape}".format(**description(value)) if not value.is_nested else "nested"
        yield from (_checksum(bytes_of(part).data) for part in _dense_parts(value))
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype}{list(value.shape)} {_checksum(memoryview(value.tobytes()))}"
    elif isinstance(value, _CODE) or id(value) in above:
        yield "<code>"
    else:
        yield "("
        for part in _parts(value):
            yield from _words(part, (*above, id(value)))
        yield ")"


def _checksum(data: memoryview) -> str:
    return f"#{zlib.crc32(data):08x}"


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping) or hasattr(value, "to_tensordict"):
        return sorted(value.items(), key=lambda entry: repr(entry[0]))
    if isinstance(value, (list, tuple)):
        return list(value)
    if isinstance(value, Set):
        return sorted(map(digest, value))
    try:  # what `copy` would take of it
        _, *state = value.__reduce_ex__(4)
    except (TypeError, RuntimeError):  # a handle, such as an open file
        state = []
    if isinstance(value, Kronecker) and not any(value.relative):  # as stores have always had it
        state[1] = {name: own for name, own in vars(value).items() if name != "relative"}
    return [type(value).__name__, *(list(s) if isinstance(s, Iterator) else s for s in state)]


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_nested:
        return list(tensor.unbind())
    if hasattr(tensor, "__tensor_flatten__"):  # as a DTensor or a quantised weight
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for own in inner if isinstance(own, Tensor) for part in _dense_parts(own)]
    if tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    return [] if tensor.is_meta else [tensor.dequantize() if tensor.is_quantized else tensor]
