"""Trees as JSON. The caller says what becomes of the tensors."""

from __future__ import annotations

import sys
import warnings
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import trees
from ...reduce.metric import Kronecker
from ...trees import is_dense

Node = Any

_PLAIN = (type(None), bool, int, float, str)


def encode(
    tree: Any, put: Callable[[Any], Node], is_leaf: Callable[[Any], bool] = lambda _: False
) -> Node:
    """`put` gives the node of each dense tensor, and of whatever `is_leaf` picks."""

    def node(value: Any) -> Node:
        if is_leaf(value) or is_dense(value):
            return put(value)
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Tensor) and value.layout == torch.sparse_csr:
            parts = value.crow_indices(), value.col_indices(), value.values()
            return {"csr": list(map(put, parts)), "shape": list(value.shape)}
        if isinstance(value, Kronecker) and not value.dampings:
            return {"kronecker": node(value.factors)}
        kind = type(value)
        named = {"class": f"{kind.__module__}:{kind.__qualname__}"}
        if isinstance(value, (list, tuple)):
            fields = {**named, "fields": list(value._fields)} if hasattr(value, "_fields") else {}
            return {"list" if isinstance(value, list) else "tuple": [*map(node, value)], **fields}
        if (children := trees.children(value)) is None:
            what = f"{value.layout} tensor" if isinstance(value, Tensor) else kind.__name__
            raise TypeError(
                f"over_batches: `store` cannot hold a {what}. Keep results, aux values and their "
                "keys to tensors, numbers, strings and None, or containers of them."
            )
        pairs = [[encode(key, put), node(child)] for key, child in children]
        return {"dict": pairs, **({} if kind is dict else named)}

    return node(tree)


def decode(node: Node, get: Callable[[Node], Any]) -> Any:
    """`get` undoes `put`, and is called in the same order."""
    if not isinstance(node, dict):
        return node
    if "dict" in node:
        entries = {decode(key, get): decode(child, get) for key, child in node["dict"]}
        return _keyed(_imported(node), entries)
    if "list" in node:
        return [decode(child, get) for child in node["list"]]
    if "tuple" in node:
        return _tuple(node, [decode(child, get) for child in node["tuple"]])
    if "kronecker" in node:
        return Kronecker(decode(node["kronecker"], get))
    if "csr" in node:
        crow, columns, values = map(get, node["csr"])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            shape = list(map(int, node["shape"]))
            return torch.sparse_csr_tensor(
                crow, columns, values, shape, device="cpu", check_invariants=True
            )
    if "ragged" in node:
        shapes = get(node["shapes"])
        parts = get(node["ragged"]).split(shapes.prod(1).tolist())
        return [part.view(shape) for part, shape in zip(parts, shapes.tolist(), strict=True)]
    return get(node)


def ragged(value: Any, put: Callable[[Tensor], Node]) -> Node:
    """`encode`, with two tensors for a list of any number that differ only in their sizes."""
    kinds = {is_dense(v) and (v.dtype, v.ndim) for v in value} if isinstance(value, list) else ()
    if len(kinds) != 1 or False in kinds:
        return encode(value, put)
    shapes = torch.tensor([tensor.shape for tensor in value], dtype=torch.long, device="cpu")
    return {"ragged": put(torch.cat([t.flatten() for t in value])), "shapes": put(shapes)}


def description(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def described(node: Node) -> tuple[torch.dtype, list[int]]:
    if not isinstance(dtype := vars(torch).get(node["dtype"]), torch.dtype):
        raise ValueError(f"The store holds {node['dtype']!r} tensors, which this torch lacks.")
    return dtype, list(map(int, node["shape"]))


def _imported(node: Node) -> Any:
    """A container's class, if the program has it already. A file never makes us import one."""
    module, _, name = node.get("class", "").partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if isinstance(found, type) else None


def _tuple(node: Node, parts: list[Any]) -> tuple[Any, ...]:
    if "fields" not in node:
        return tuple(parts)
    kind = _imported(node)
    if list(getattr(kind, "_fields", ())) == node["fields"] and issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    return namedtuple("Stored", node["fields"], rename=True)(*parts)


def _keyed(kind: Any, entries: dict[Any, Any]) -> Any:
    """As `trees` rebuilds a container: not through its `__init__`."""
    if kind is not None and issubclass(kind, dict):
        container, put = kind.__new__(kind), kind.__setitem__
    elif hasattr(kind, "__dataclass_fields__") and not hasattr(kind, "to_tensordict"):
        container, put = object.__new__(kind), object.__setattr__
    else:
        return entries
    for key, value in entries.items():
        put(container, key, value)
    return container
