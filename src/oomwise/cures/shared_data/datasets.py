"""Finds the lists in a dataset that its workers would copy, and that can be shared without anyone noticing."""

import enum
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from oomwise._base.sizes import KIB, MIB
from oomwise.cures.shared_data.packing import Encoder

_SMALLEST_BYTES = 16 * MIB
_FEWEST_RECORDS = 1000
_SAMPLES = 128
# A larger record is mostly one buffer, whose pages a read does not dirty.
_LARGEST_LEAF_BYTES = 16 * KIB
_MOST_BLOW_UP = 3
_DEEPEST = 8


class Found(NamedTuple):
    owner: object
    name: str
    records: list[Any]
    size_bytes: int

    @property
    def label(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"


def large_lists(owner: object, names: tuple[str, ...] | None = None, depth: int = 0) -> Iterator[Found]:
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if names is not None and name not in names:
            continue
        if type(value) is list and len(value) >= _FEWEST_RECORDS:
            size_bytes = _estimate_bytes(value)
            if size_bytes >= _SMALLEST_BYTES:
                yield Found(owner, name, value, size_bytes)
        elif depth < _DEEPEST // 2:
            for inner in value if type(value) is list else [value]:
                if _is_dataset(inner):
                    yield from large_lists(inner, None, depth + 1)


def _is_dataset(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not issubclass(kind, (dict, torch.Tensor))


class _NotPlain(Exception):
    pass


def _estimate_bytes(records: list[Any]) -> int:
    """0 unless the records are plain data, and have little in common that packing would repeat for each."""
    sample, seen = records[:: max(1, len(records) // _SAMPLES)], set[int]()
    try:
        size_bytes = sum(_size_bytes(record, seen, 0) for record in sample)
    except _NotPlain:
        return 0
    encoder = Encoder()
    for record in sample:
        encoder.append(record)
    return 0 if len(encoder.take()) > _MOST_BLOW_UP * size_bytes else size_bytes * len(records) // len(sample)


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, (str, bytes, int, float, enum.Enum))


def _is_private(array: Any) -> bool:
    """Another process can write to shared or mapped memory, and a packed copy would not follow."""
    while getattr(array, "base", None) is not None:
        array = array.base
    if isinstance(array, torch.Tensor):
        return array.is_cpu and not array.is_shared()
    return type(array).__module__ == "numpy"


def _size_bytes(value: Any, seen: set[int], depth: int) -> int:
    if isinstance(value, enum.Enum):
        return 0
    if id(value) in seen:
        if not _is_immutable(value):  # each record would get a copy of its own
            raise _NotPlain
        return 0
    seen.add(id(value))
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind is torch.Tensor or (numpy and isinstance(value, (numpy.ndarray, numpy.generic))):
        if value.nbytes > _LARGEST_LEAF_BYTES or not _is_private(value):
            raise _NotPlain
        return int(sys.getsizeof(value) + value.nbytes)
    if value is None or kind in (str, bytes, int, float, bool):
        return sys.getsizeof(value)
    if kind is dict:
        parts = [*value, *value.values()]
    elif kind is list or issubclass(kind, tuple):
        parts = value
    elif hasattr(value, "__dict__") and not hasattr(value, "__setstate__") and not callable(value):
        parts = [vars(value)]
    else:
        raise _NotPlain  # a set, for one, may come back in another order
    if depth > _DEEPEST or (kind not in (dict, list, tuple) and "<locals>" in kind.__qualname__):
        raise _NotPlain
    return sys.getsizeof(value) + sum(_size_bytes(part, seen, depth + 1) for part in parts)
