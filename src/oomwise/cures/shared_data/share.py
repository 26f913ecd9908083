"""`oomwise.share`, and the read-only list and dict that it returns."""

import array
import numbers
import operator
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pickle import loads
from typing import Any, NoReturn, TypeVar, overload

from oomwise._base.errors import OomwiseError
from oomwise._base.sizes import format_size
from oomwise.cures.shared_data.packing import PackedRecords, pack

K = TypeVar("K")
V = TypeVar("V")
_MUTATING_METHODS = frozenset("append clear extend insert pop popitem remove reverse setdefault sort update".split())  # noqa: SIM905
# Fibonacci hashing spreads keys that are close together over the table.
_GOLDEN_RATIO, _WORD_MASK = 0x9E3779B97F4A7C15, 2**64 - 1


class ReadOnlyError(OomwiseError, TypeError):
    """Shared records were written to. This is a TypeError too, as it is for a tuple."""


class _Shared:
    def __init__(self, packed: PackedRecords) -> None:
        self._pack, self._data, self._starts = packed, packed.data, packed.starts

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._pack,)

    def __deepcopy__(self, _: object) -> Any:
        return self

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ReadOnlyError("shared records are read-only: change them before oomwise.share(), or share them again")

    __setitem__ = __delitem__ = __iadd__ = __ior__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name in _MUTATING_METHODS:
            return self._refuse
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in {format_size(len(self._data))}>"


class SharedList(_Shared, Sequence[V]):
    def __len__(self) -> int:
        return self._pack.count

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int:
            if isinstance(index, slice):
                return [self[one] for one in range(len(self))[index]]
            index = operator.index(index)
        count, starts = self._pack.count, self._starts
        if not 0 <= index < count:
            if not -count <= index < 0:
                raise IndexError(f"record {index:,} is out of range: there are {count:,}")
            index += count
        return loads(self._data[starts[index] : starts[index + 1]])

    def __iter__(self) -> Iterator[V]:
        return map(self.__getitem__, range(len(self)))


class SharedDict(_Shared, Mapping[K, V]):
    """Keys and values alternate as records. The hash table holds entry numbers from 1, and 0 in an empty slot."""

    def __len__(self) -> int:
        return self._pack.count // 2

    def __iter__(self) -> Iterator[K]:
        return (loads(self._pack.raw(2 * entry)) for entry in range(len(self)))

    def __getitem__(self, key: K) -> V:
        table, data, starts = self._pack.table, self._data, self._starts
        slot = _stable_hash(key) % len(table)
        while entry := 2 * table[slot]:
            if loads(data[starts[entry - 2] : starts[entry - 1]]) == key:
                value: V = loads(data[starts[entry - 1] : starts[entry]])
                return value
            slot = (slot + 1) % len(table)
        raise KeyError(key)


def _stable_hash(key: Any) -> int:
    """Returns a hash that is the same in every process, which Python's hash of a string is not."""
    key = key.item() if type(key).__module__ == "numpy" else key
    if isinstance(key, str):
        number = zlib.crc32(key.encode(errors="surrogatepass"))
    elif isinstance(key, numbers.Number):
        number = hash(key)
    elif isinstance(key, tuple):
        number = hash(tuple(map(_stable_hash, key)))
    elif isinstance(key, frozenset):
        number = sum(map(_stable_hash, key))
    else:
        number = zlib.crc32(key if isinstance(key, bytes) else ascii(key).encode())
    return (number * _GOLDEN_RATIO & _WORD_MASK) >> 24


def _pack_mapping(records: Mapping[Any, Any]) -> PackedRecords:
    def make_table() -> "array.array[int]":
        table = array.array("Q", [0]) * (2 * len(records) + 1)
        for entry, key in enumerate(records, 1):
            if type(key) not in (str, int) and " at 0x" in ascii(key) and not isinstance(key, (str, bytes, tuple)):
                raise OomwiseError(f"{type(key).__name__} keys cannot be shared: use strings, numbers or tuples")
            slot = _stable_hash(key) % len(table)
            while table[slot]:
                slot = (slot + 1) % len(table)
            table[slot] = entry
        return table

    return pack((part for item in records.items() for part in item), make_table)


@overload
def share(records: Mapping[K, V]) -> Mapping[K, V]: ...  # type: ignore[overload-overlap]
@overload
def share(records: Iterable[V]) -> Sequence[V]: ...
def share(records: Any) -> Any:
    """Turn a list, dict or generator of records into a read-only one that DataLoader workers do not copy.

    Each read returns a new copy of the record, so changing that copy changes nothing else.
    """
    if isinstance(records, _Shared):
        return records
    if isinstance(records, Mapping):
        return SharedDict(_pack_mapping(records))
    if hasattr(records, "columns") and hasattr(records, "shape"):
        raise OomwiseError("share() got a DataFrame, which iterates over its columns: pass df.to_dict('records')")
    if isinstance(records, (str, bytes)) or not (isinstance(records, Iterable) or hasattr(records, "__getitem__")):
        raise OomwiseError(f"share() got one {type(records).__name__}: pass a list, a dict or a generator of records")
    is_dataset = not isinstance(records, Iterable) and hasattr(records, "__len__")
    return SharedList(pack(map(records.__getitem__, range(len(records))) if is_dataset else records))
