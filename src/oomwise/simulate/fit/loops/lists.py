"""A list that each iteration adds to is a counter too. A skip lengthens it, by repeating its latest items."""

import builtins
import itertools
import sys
from typing import Any

from oomwise._base.sizes import GIB
from oomwise.simulate.fit.loops.counters import Slopes, counter, slopes_of

_MOST_ITEMS = 200_000
# Arrays on the host have values, so to join them would take that much RAM.
_MOST_ARRAY_BYTES = GIB
_slopes_by_id: dict[int, Slopes] = {}


def followed_length(value: Any, /) -> int:
    """Stands in for `len` in the user's files, so that a limit on a buffer is foreseen."""
    slopes = _slopes_by_id.get(id(value))
    return counter(builtins.len(value), slopes) if slopes else builtins.len(value)


def repeat_latest(items: Any, count: int, latest: int) -> None:
    repeated = list(itertools.islice(reversed(items), latest))[::-1]
    array_bytes = sum(one.nbytes for one in repeated if type(one).__module__ == "numpy")
    if repeated and count <= _MOST_ITEMS and array_bytes * count <= _MOST_ARRAY_BYTES * latest:
        items.extend(itertools.islice(itertools.cycle(repeated), count))


def set_length(items: Any, length: int, slope: int, namespaces: list[dict[str, Any]]) -> int:
    _slopes_by_id[id(items)] = slopes_of(length)
    if slope > 0:
        repeat_latest(items, int(length) - len(items), slope)
        for namespace in (
            namespaces if "torch._inductor.graph" not in sys.modules else ()
        ):  # a compiler knows only its own
            namespace.setdefault("len", followed_length)
    return len(items)
