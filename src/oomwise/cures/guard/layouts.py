"""The ways in which a batch may be made of rows. Which one is right is for the separability check to show."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from oomwise._base.wording import describe_shape
from oomwise._torch import tree

Rows = Sequence[int]
BY_DIMENSION, OWN = "dimension", "the user's own"
# A shorter list of like tensors is more often (inputs, targets, weights) than a list of samples.
_FEWEST_LISTED_SAMPLES = 4


class Layout(NamedTuple):
    name: str
    rows: int
    take: Callable[[Rows], Any]

    def look(self, rows: Rows) -> Any:
        """For reading only: neighbouring rows come as views, which need no memory."""
        return self.take(_Viewed(rows[0], rows[-1] + 1) if list(rows) == list(range(rows[0], rows[-1] + 1)) else rows)


class _Viewed(list[int]):
    def __init__(self, start: int, stop: int) -> None:
        super().__init__(range(start, stop))


def layouts_of(batch: Any) -> list[Layout]:
    """The likelier one first."""
    leading = _leading_sizes(batch)
    by_dimension = [Layout(BY_DIMENSION, size, functools.partial(_take, batch, size, False)) for size in leading[:1]]
    lengths = sorted(set(_sample_list_lengths(batch)), reverse=True)
    by_list = [Layout(f"list of {size}", size, functools.partial(_take, batch, size, True)) for size in lengths]
    is_list_likelier = max(lengths, default=0) >= _FEWEST_LISTED_SAMPLES or len(set(leading) - {1}) != 1
    return by_list + by_dimension if is_list_likelier else by_dimension + by_list


def _length(leaf: Any) -> int | None:
    shape = shape_of(leaf)
    return shape[0] if shape else None


def _leading_sizes(batch: Any) -> list[int]:
    """The commonest first; of equally common ones, that of the leaf with the most dimensions."""
    sized = [leaf for _, leaf in tree.leaves(batch) if _length(leaf) is not None]
    sized.sort(key=lambda leaf: -len(getattr(leaf, "shape", ())))
    return [size for size, _ in collections.Counter(_length(leaf) or 0 for leaf in sized).most_common()]


def _is_sample_list(node: Any) -> bool:
    if not isinstance(node, (list, tuple)) or hasattr(node, "_fields") or len(node) < 2:
        return False
    return len({_kind(item) for item in node}) == 1


def _kind(sample: Any) -> object:
    parts = tree.leaves(sample)
    return tuple((path, type(leaf), getattr(leaf, "dtype", None), getattr(leaf, "ndim", None)) for path, leaf in parts)


def _sample_list_lengths(node: Any, depth: int = 0) -> Iterator[int]:
    """A list of samples may be one of a pair of such lists, but what lies deeper in it is a sample's own."""
    entries = tree.children(node)
    if entries is not None and _is_sample_list(node):
        yield len(entries)
        entries, depth = entries[:1], depth + 1
    for _, value in entries if entries and depth < 2 else ():
        yield from _sample_list_lengths(value, depth)


def _take(node: Any, count: int, by_list: bool, rows: Rows) -> Any:
    """What does not have one entry for each row is shared by all rows."""
    entries = tree.children(node)
    if entries is None:
        if _length(node) != count:
            return node
        if tree.is_column(node):
            return [node[row] for row in rows]
        if getattr(node, "is_sparse", False):
            return node.index_select(0, torch.tensor(list(rows), device=node.device))
        return node[rows[0] : rows[-1] + 1] if isinstance(rows, _Viewed) else node[list(rows)]
    if len(entries) == count and _is_sample_list(node):
        holds_rows = any(_length(leaf) == count for _, leaf in tree.leaves(node))
        if by_list or not holds_rows:
            return tree.rebuild(node, [(row, tree.in_new_containers(node[row])) for row in rows])
    return tree.rebuild(node, [(key, _take(value, count, by_list, rows)) for key, value in entries])


def shape_of(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, torch.Tensor) and leaf.is_nested:
        return leaf.size(0), leaf.numel()
    return (len(leaf),) if tree.is_column(leaf) else tuple(getattr(leaf, "shape", ()))


def describe(batch: Any) -> str:
    """Its largest tensor, as in `batch['input_ids'] of 16 × 512`."""
    sized = [entry for entry in tree.tensors(batch) if entry[1].dim()]
    if not sized:
        return "a batch with no tensors"
    path, largest = max(sized, key=lambda entry: entry[1].numel())
    return f"{tree.name_of(path)} of {describe_shape(list(shape_of(largest)))}"
