"""Walks and rebuilds batches and results: mappings, sequences and dataclasses, nested in any way."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

Path = tuple[Any, ...]
_ATOMS = (str, bytes, int, float)


def is_column(node: object) -> bool:
    """A list of plain values is one leaf, since it can be long."""
    return type(node) is list and bool(node) and isinstance(node[0], _ATOMS) and type(node[-1]) is type(node[0])


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """None for a leaf."""
    if isinstance(node, torch.Tensor) or is_column(node):
        return None
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, (list, tuple)):
        return list(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return None


def rebuild(node: Any, entries: list[tuple[Any, Any]]) -> Any:
    """A new container of the node's type."""
    if isinstance(node, (list, tuple)):
        values = [value for _, value in entries]
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return dict(entries)
    twin = copy.copy(node)
    for key, value in entries:
        if isinstance(twin, MutableMapping):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)  # it may be frozen
    return twin


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    entries = children(node)
    if entries is None:
        yield path, node
    for key, value in entries or ():
        yield from leaves(value, (*path, key))


def tensors(node: Any) -> list[tuple[Path, torch.Tensor]]:
    return [(path, leaf) for path, leaf in leaves(node) if isinstance(leaf, torch.Tensor)]


def transform(node: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    entries = children(node)
    if entries is None:
        return change(path, node)
    return rebuild(node, [(key, transform(value, change, (*path, key))) for key, value in entries])


def in_new_containers(node: Any) -> Any:
    """Losses pop labels from their batch and add features to it, so each pass gets containers of its own."""
    return transform(node, lambda _, leaf: list(leaf) if is_column(leaf) else leaf)


def detached(node: Any) -> Any:
    return transform(node, lambda _, leaf: leaf.detach() if getattr(leaf, "grad_fn", None) else leaf)


def name_of(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)
