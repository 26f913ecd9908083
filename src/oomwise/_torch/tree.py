"""Walks and rebuilds batches and results: mappings, sequences and dataclasses, nested in any way."""

import copy
import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from typing import Any

import torch

Path = tuple[Any, ...]
_HEAP_TYPE = 1 << 9
_ATOMS = (str, bytes, int, float)


def is_column(node: object) -> bool:
    """Whether this is a list of plain values. Such a list counts as one leaf, since it can be long."""
    return type(node) is list and bool(node) and isinstance(node[0], _ATOMS) and type(node[-1]) is type(node[0])


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """Returns a container's keys and values, or None for a leaf."""
    if isinstance(node, torch.Tensor) or is_column(node):
        return None
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, (list, tuple)):
        return list(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return None


def is_opaque(leaf: object) -> bool:
    """Whether this leaf is an object with attributes of its own, such as a graph with its features."""
    return type(getattr(leaf, "__dict__", None)) is dict and not (isinstance(leaf, torch.Tensor) or callable(leaf))


def rebuild(node: Any, entries: list[tuple[Any, Any]]) -> Any:
    """Returns a new container of the node's type, with these entries."""
    new: Any
    if isinstance(node, tuple):
        values = [value for _, value in entries]
        # A subclass's constructor may take anything. Those that are written in C take the values.
        is_python_class = type(node).__flags__ & _HEAP_TYPE and not hasattr(node, "n_fields")
        new = tuple.__new__(type(node), values) if is_python_class else type(node)(values)
        getattr(new, "__dict__", {}).update(getattr(node, "__dict__", {}))
        return new
    if isinstance(node, list):
        new = [] if type(node) is list else copy.copy(node)
        new[:] = [value for _, value in entries]
        return new
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return dict(entries)
    new = copy.copy(node)
    if isinstance(new, MutableMapping):  # its entries may be in a dict that the copy shares
        attributes = getattr(new, "__dict__", {})
        attributes.update({name: copy.copy(one) for name, one in attributes.items() if isinstance(one, dict)})
    for key, value in entries:
        if isinstance(new, MutableMapping):
            new[key] = value
        else:
            object.__setattr__(new, key, value)  # it may be frozen
    return new


def leaves(node: Any, path: Path = (), stop: Container[Path] = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each leaf with its path. Whatever is at a path in `stop` counts as a leaf."""
    entries = None if path in stop else children(node)
    if entries is None:
        yield path, node
    for key, value in entries or ():
        yield from leaves(value, (*path, key), stop)


def tensors(node: Any) -> list[tuple[Path, torch.Tensor]]:
    return [(path, leaf) for path, leaf in leaves(node) if isinstance(leaf, torch.Tensor)]


def transform(node: Any, change: Callable[[Path, Any], Any], path: Path = (), stop: Container[Path] = ()) -> Any:
    """Returns a copy with `change(path, leaf)` in place of each leaf."""
    entries = None if path in stop else children(node)
    if entries is None:
        return change(path, node)
    return rebuild(node, [(key, transform(value, change, (*path, key), stop)) for key, value in entries])


def uneven_lists(nodes: list[Any], path: Path = ()) -> Iterator[Path]:
    """Yields the paths at which these trees have lists of different lengths, such as one record for each row."""
    if all(type(node) is list for node in nodes) and len(set(map(len, nodes))) > 1:
        yield path
        return
    tables = [dict(children(node) or ()) for node in nodes]
    for key in tables[0]:
        if all(key in table for table in tables):
            yield from uneven_lists([table[key] for table in tables], (*path, key))


def in_new_containers(node: Any) -> Any:
    """Returns the same leaves in new containers, since losses pop labels from their batch and add features to it."""
    return transform(node, lambda _, leaf: list(leaf) if is_column(leaf) else leaf)


def detached(node: Any) -> Any:
    return transform(node, lambda _, leaf: leaf.detach() if getattr(leaf, "grad_fn", None) else leaf)


def name_of(path: Path) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)
