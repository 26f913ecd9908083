"""Finds a list or dict that a comprehension is still filling. It is on the interpreter's stack, and has no name yet."""

import gc
import itertools
import sys
from collections.abc import Callable
from typing import Any

from oomwise.probe.holders.garbage import objects_but_tuples
from oomwise.probe.inputs import tensor_bytes
from oomwise.probe.tensors import is_tensor

_CANDIDATES = 3
_SHORTEST = 2
_MOST_FIELDS = 8


def _item_bytes(item: Any) -> int:
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    fields = item if type(item) in (tuple, list) else item.values() if type(item) is dict else [item]
    parts = list(itertools.islice(fields, _MOST_FIELDS))
    array_bytes: int = sum(ndarray.nbytes.__get__(part) for part in parts if type(part) is ndarray)
    return array_bytes + sum(map(tensor_bytes, filter(is_tensor, parts)))


def _estimate(collection: Any) -> int:
    last = collection[-1] if type(collection) is list else next(reversed(collection.values()))
    return len(collection) * _item_bytes(last)


def unfinished_collections(has_seen: Callable[[object], bool]) -> list[Any]:
    """Returns the largest collections of tensors or arrays to which no object refers."""
    objects = list(objects_but_tuples())
    is_collection = map({id(list), id(dict)}.__contains__, map(id, map(type, objects)))
    sized = [
        (size, index, one)
        for index, one in enumerate(itertools.compress(objects, is_collection))
        if one is not objects and len(one) >= _SHORTEST and not has_seen(one) and (size := _estimate(one))
    ]
    objects.clear()
    largest = [one for _, _, one in sorted(sized, reverse=True)[:_CANDIDATES]]
    sized.clear()
    return [one for one in largest if all(owner is largest for owner in gc.get_referrers(one))]
