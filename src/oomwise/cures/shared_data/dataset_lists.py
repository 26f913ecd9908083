"""For `--protect`: finds the large lists in a dataset, and gives its workers packed ones that behave the same."""

import enum
import functools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from oomwise._base.sizes import KIB, MIB
from oomwise.cures.shared_data.packing import PackedRecords, RecordPickler

_SMALLEST_BYTES = 16 * MIB
_FEWEST_RECORDS = 1000
_RECORDS_SAMPLED = 128
# A larger array is mostly one buffer, whose pages a read does not write to, so workers do not copy it.
_LARGEST_ARRAY_BYTES = 16 * KIB
_MOST_PACKED_TO_LIVE_RATIO = 3
_DEEPEST_DATASET, _DEEPEST_RECORD = 4, 8


class DatasetList(NamedTuple):
    owner: object
    name: str
    records: list[Any]
    size_bytes: int

    @property
    def label(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"


def large_lists(owner: object, names: tuple[str, ...] | None = None, depth: int = 0) -> Iterator[DatasetList]:
    """Yields the lists worth sharing among the owner's attributes, or those in `names`, and in nested datasets."""
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if names is not None and name not in names:
            continue
        if type(value) is list and len(value) >= _FEWEST_RECORDS:
            size_bytes = _estimate_bytes(value)
            if size_bytes >= _SMALLEST_BYTES:
                yield DatasetList(owner, name, value, size_bytes)
        elif depth < _DEEPEST_DATASET:
            for inner in value if type(value) is list else [value]:
                if _is_dataset(inner):
                    yield from large_lists(inner, None, depth + 1)


def _is_dataset(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not issubclass(kind, (dict, torch.Tensor))


class _NotPlain(Exception):
    """A packed copy of the record would not behave like the original."""


def _estimate_bytes(records: list[Any]) -> int:
    """Returns the list's size, or 0 if it is not plain data or packing would repeat much that its records share."""
    sample, seen = records[:: max(1, len(records) // _RECORDS_SAMPLED)], set[int]()
    try:
        size_bytes = sum(_size_bytes(record, seen, 0) for record in sample)
    except _NotPlain:
        return 0
    pickler = RecordPickler()
    for record in sample:
        pickler.append(record)
    is_worth_packing = len(pickler.take()) <= _MOST_PACKED_TO_LIVE_RATIO * size_bytes
    return size_bytes * len(records) // len(sample) if is_worth_packing else 0


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, (str, bytes, int, float, enum.Enum))


def _is_private(array: Any) -> bool:
    """Whether the array is in ordinary memory. A packed copy would miss later writes to shared or mapped memory."""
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
        if value.nbytes > _LARGEST_ARRAY_BYTES or not _is_private(value):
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
    if depth > _DEEPEST_RECORD or (kind not in (dict, list, tuple) and "<locals>" in kind.__qualname__):
        raise _NotPlain
    return sys.getsizeof(value) + sum(_size_bytes(part, seen, depth + 1) for part in parts)


class CopyOnWriteList:
    """Takes a list's place in a worker, and reads its records from a pack. A record that is changed stays changed.

    At the first use other than indexing, it falls back to a real list for good.
    """

    def __init__(self, pack: PackedRecords, original: list[Any] | None) -> None:
        self._pack, self._original = pack, original
        self._in_use: dict[int, Any] = {}
        self._changed: dict[int, Any] = {}
        self._pickler = RecordPickler()
        self._has_fallen_back = False

    def __reduce__(self) -> tuple[Any, ...]:
        return CopyOnWriteList, (self._pack, None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    @property
    def is_untouched(self) -> bool:
        return not (self._changed or self._has_fallen_back)

    def __len__(self) -> int:
        return len(self._fall_back()) if self._has_fallen_back else self._pack.count

    def __getitem__(self, index: Any) -> Any:
        count = self._pack.count
        if self._has_fallen_back or not (hasattr(index, "__index__") and -count <= index < count):
            return self._fall_back()[index]
        index = int(index) % count
        if index in self._changed:
            return self._changed[index]
        if index not in self._in_use:
            self._in_use[index] = pickle.loads(self._pack.raw(index))
        return self._in_use[index]

    def release_unchanged(self) -> None:
        """Forgets the records that were read for the last batch, but keeps those that were changed."""
        for index, record in self._in_use.items():
            stored, now = bytes(self._pack.raw(index)), self._pickled(record)
            # Equal records can pickle differently, depending on which of their strings are the same object.
            if now != stored and now != self._pickled(pickle.loads(stored)):
                self._changed[index] = record
        self._in_use.clear()

    def _pickled(self, record: object) -> bytes | None:
        try:
            self._pickler.append(record)
        except Exception:
            self._pickler = RecordPickler()
            return None
        return self._pickler.take()

    def _fall_back(self) -> list[Any]:
        if self._original is None:
            self._original = [pickle.loads(self._pack.raw(index)) for index in range(self._pack.count)]
        for index, record in (self._changed | self._in_use).items():
            self._original[index] = record
        self._changed, self._in_use, self._has_fallen_back = {}, {}, True
        return self._original

    def _call_on_list(self, name: str, *args: Any) -> Any:
        return getattr(self._fall_back(), name)(*args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(list, name):
            raise AttributeError(name)
        return getattr(self._fall_back(), name)


# Python looks special methods up on the class, so `__getattr__` does not see them.
for _name in ("setitem", "delitem", "iter", "reversed", "contains", "add", "iadd", "mul", "imul", "rmul", "eq", "repr"):
    setattr(CopyOnWriteList, f"__{_name}__", functools.partialmethod(CopyOnWriteList._call_on_list, f"__{_name}__"))


class ReleasingCollate:
    """Wraps a loader's `collate_fn`, whose return marks the end of a batch, to release that batch's records."""

    def __init__(self, collate: Callable[[Any], Any], lists: list[CopyOnWriteList]) -> None:
        self._collate, self._lists = collate, lists

    def __call__(self, samples: Any) -> Any:
        batch = self._collate(samples)
        for records in self._lists:
            records.release_unchanged()
        return batch
