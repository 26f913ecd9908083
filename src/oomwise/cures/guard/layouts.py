"""Reads a batch: the ways in which it may be made of rows, and whether one of its shape has failed before."""

import collections
import functools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from oomwise._base.wording import describe_shape
from oomwise._torch import tree

Rows = Sequence[int]
BY_DIMENSION, CUSTOM = "dimension", "custom"
# A shorter list of like tensors is more often (inputs, targets, weights) than a list of samples.
_FEWEST_LISTED_SAMPLES = 4
_MOST_FAILED_SHAPES = 128
# A failure is forgotten after this, since memory can come back, as when another process leaves the device.
_REMEMBERED_S = 600.0


class BatchLayout(NamedTuple):
    name: str
    rows: int
    take: Callable[[Rows], Any]

    def view(self, rows: Rows) -> Any:
        """Returns these rows for reading only. Neighbouring rows come as views, which need no memory."""
        return self.take(_ViewRows(rows) if list(rows) == list(range(rows[0], rows[-1] + 1)) else rows)


class _ViewRows(list[int]):
    """Consecutive rows that may be taken as a slice, without a copy."""


def layouts_of(batch: Any) -> list[BatchLayout]:
    """Returns the possible layouts, the likeliest first."""
    leading = _leading_sizes(batch)
    by_dimension = [
        BatchLayout(BY_DIMENSION, size, functools.partial(_take, batch, size, False)) for size in leading[:1]
    ]
    lengths = sorted(set(_sample_list_lengths(batch)), reverse=True)
    by_list = [BatchLayout(f"list of {size}", size, functools.partial(_take, batch, size, True)) for size in lengths]
    is_list_likelier = max(lengths, default=0) >= _FEWEST_LISTED_SAMPLES or len(set(leading) - {1}) != 1
    return by_list + by_dimension if is_list_likelier else by_dimension + by_list


def _length(leaf: Any) -> int | None:
    shape = shape_of(leaf)
    return shape[0] if shape else None


def _leading_sizes(batch: Any) -> list[int]:
    """Returns the leaves' first dimensions, the commonest first. Ties go to the leaf with the most dimensions."""
    sized = [leaf for _, leaf in tree.leaves(batch) if _length(leaf) is not None]
    sized.sort(key=lambda leaf: -len(getattr(leaf, "shape", ())))
    return [size for size, _ in collections.Counter(_length(leaf) or 0 for leaf in sized).most_common()]


def _is_sample_list(node: Any) -> bool:
    if not isinstance(node, (list, tuple)) or hasattr(node, "_fields") or len(node) < 2:
        return False
    return len({_structure(item) for item in node}) == 1


def _structure(sample: Any) -> object:
    parts = tree.leaves(sample)
    return tuple((path, type(leaf), getattr(leaf, "dtype", None), getattr(leaf, "ndim", None)) for path, leaf in parts)


def _sample_list_lengths(node: Any, depth: int = 0) -> Iterator[int]:
    """Yields the length of each list that may be a list of samples, at most two such lists deep."""
    entries = tree.children(node)
    if entries is not None and _is_sample_list(node):
        yield len(entries)
        entries, depth = entries[:1], depth + 1
    for _, value in entries if entries and depth < 2 else ():
        yield from _sample_list_lengths(value, depth)


def _take(node: Any, count: int, by_list: bool, rows: Rows) -> Any:
    """Returns these rows of a batch of `count`. What does not have one entry for each row is passed on whole."""
    entries = tree.children(node)
    if entries is None:
        if _length(node) != count:
            return node
        if tree.is_column(node):
            return [node[row] for row in rows]
        if getattr(node, "is_sparse", False):
            return node.index_select(0, torch.tensor(list(rows), device=node.device))
        return node[rows[0] : rows[-1] + 1] if isinstance(rows, _ViewRows) else node[list(rows)]
    if len(entries) == count and _is_sample_list(node):
        holds_rows = any(_length(leaf) == count for _, leaf in tree.leaves(node))
        if by_list or not holds_rows:
            return tree.rebuild(node, [(row, tree.in_new_containers(node[row])) for row in rows])
    return tree.rebuild(node, [(key, _take(value, count, by_list, rows)) for key, value in entries])


def shape_of(leaf: Any) -> tuple[int, ...]:
    if isinstance(leaf, torch.Tensor) and leaf.is_nested:
        return leaf.size(0), leaf.numel()
    return (len(leaf),) if tree.is_column(leaf) else tuple(getattr(leaf, "shape", ()))


def describe_batch(batch: Any) -> str:
    """Describes the batch by its largest tensor, as in `batch['input_ids'] of 16 × 512`."""
    sized = [entry for entry in tree.tensors(batch) if entry[1].dim()]
    if not sized:
        return "a batch with no tensors"
    path, largest = max(sized, key=lambda entry: entry[1].numel())
    return f"{tree.name_of(path)} of {describe_shape(list(shape_of(largest)))}"


def longest_row(layout: BatchLayout) -> int | None:
    """Returns the largest row, or the one that the others are padded to, if the rows differ."""
    rows = [[one for _, one in tree.tensors(layout.view([row]))] for row in range(layout.rows)]
    padding = [
        sum(_padding_in(one) for one in row if one.layout is torch.strided and not one.is_nested) for row in rows
    ]
    lengths = [sum(one.numel() for one in row) - unused for row, unused in zip(rows, padding, strict=True)]
    return lengths.index(max(lengths)) if len(set(lengths)) > 1 else None


def _padding_in(row: torch.Tensor) -> int:
    """Estimates a row's padding: the zeros of a mask, or else how often the value at either end occurs."""
    if row.is_floating_point() or row.is_complex() or row.numel() < 2:
        return 0
    values = row.detach().cpu().flatten()
    if 0 <= values.min() <= values.max() <= 1:
        return int((values == 0).sum())
    return max(int((values == end).sum()) for end in (values[0], values[-1]))


class BatchShape(NamedTuple):
    kind: Hashable
    dimensions: tuple[int, ...]


def batch_shape(identity: Hashable, batch: Any) -> BatchShape:
    """Returns the batch's structure and sizes. A string at its top level is part of the structure: it names a task."""
    leaves = [(path, leaf, shape_of(leaf)) for path, leaf in tree.leaves(batch)]
    structure = tuple(
        (path, leaf if len(path) == 1 and isinstance(leaf, str) else len(shape)) for path, leaf, shape in leaves
    )
    return BatchShape((identity, structure), tuple(size for _, _, shape in leaves for size in shape))


class FailedShapes:
    """The shapes that did not fit, so that a batch at least as large is not even tried."""

    def __init__(self) -> None:
        self._failures: collections.deque[tuple[BatchShape, int, float]] = collections.deque(maxlen=_MOST_FAILED_SHAPES)

    def __bool__(self) -> bool:
        return bool(self._failures)

    def add(self, shape: BatchShape, windows: int) -> None:
        if shape.dimensions:
            self._failures.append((shape, windows, time.monotonic()))

    def will_fail(self, shape: BatchShape, windows: int) -> bool:
        while self._failures and time.monotonic() - self._failures[0][2] > _REMEMBERED_S:
            self._failures.popleft()
        return any(
            windows <= tried and failed.kind == shape.kind and all(map(int.__ge__, shape.dimensions, failed.dimensions))
            for failed, tried, _ in self._failures
        )

    def forget(self) -> None:
        self._failures.clear()
