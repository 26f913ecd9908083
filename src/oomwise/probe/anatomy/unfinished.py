"""Finds a list or dict that a comprehension is still filling. It is on the interpreter's stack, and has no name yet."""

import gc
import itertools
import sys
from collections.abc import Callable
from typing import Any

from oomwise.probe.holders.garbage import objects_but_tuples
from oomwise.probe.inputs import output_tensors, tensor_bytes

_CANDIDATES = 3
_SHORTEST = 2


def _item_bytes(item: Any) -> int:
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    parts = [item, *(item[:4] if type(item) in (tuple, list) else dict.values(item) if type(item) is dict else ())]
    arrays = sum(ndarray.nbytes.__get__(part) for part in parts[:8] if type(part) is ndarray)
    return int(arrays) + sum(
        tensor_bytes(one) for part in parts[:8] if type(part).__name__ == "Tensor" for one in output_tensors(part)
    )


def _estimate(collection: Any) -> int:
    last = collection[-1] if type(collection) is list else next(reversed(collection.values()))
    return len(collection) * _item_bytes(last)


def unfinished_collections(has_seen: Callable[[object], bool]) -> list[Any]:
    """Returns the largest collections of tensors or arrays to which no object refers."""
    objects = list(objects_but_tuples())
    is_collection = map((list, dict).__contains__, map(type, objects))
    sized = [
        (size, index, one)
        for index, one in enumerate(itertools.compress(objects, is_collection))
        if one is not objects and len(one) >= _SHORTEST and not has_seen(one) and (size := _estimate(one))
    ]
    objects.clear()
    largest = [one for _, _, one in sorted(sized, reverse=True)[:_CANDIDATES]]
    sized.clear()
    return [one for one in largest if all(owner is largest for owner in gc.get_referrers(one))]
