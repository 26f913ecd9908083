"""Sorts samples into buckets of similar length, called cells, and cuts each cell into even batches.

The seed decides which samples meet in a batch. It does not change the cells, so every epoch has as many batches.
"""

import heapq
from typing import Any, NamedTuple

import numpy as np

from oomwise._base.errors import OomwiseError
from oomwise.cures.batches.costs import Cost

# The ratios to try between a cell's longest and shortest sample. Wider cells shuffle better, but need more padding.
_WIDTHS = (8.0, 3.0, 2.0, 1.5, 1.3, 1.2, 1.14, 1.1, 1.07, 1.04)
_MOST_PADDING = 0.04
# A cell is cut in two if that saves this many batches of padding: each cell leaves half a batch empty, on average.
_WORTH_A_CUT = 0.5
_MOST_SAMPLES_TRIED = 100_000
_DENSE_KEYS = 1 << 24


class Cells(NamedTuple):
    of_sample: Any
    sizes: Any
    most_rows: Any
    padding: float

    def batch_counts(self) -> Any:
        return np.ceil(self.sizes / self.most_rows).astype(np.int64)


def find_cells(table: Any, cost: Cost, budget: float, max_rows: int | None) -> Cells:
    if table.shape[1] > 1:
        fine = _grid(table, _WIDTHS[-3], cost, budget)
        groups = _join(_longest_in_cells(table, fine), np.bincount(fine), cost, budget)
        return _cells(table, groups[fine], cost, budget, max_rows)
    tried = table
    if len(table) > _MOST_SAMPLES_TRIED:
        tried = table[np.random.default_rng(0).integers(len(table), size=_MOST_SAMPLES_TRIED)]
    for width in _WIDTHS:
        if _cells(tried, _grid(tried, width, cost, budget), cost, budget, max_rows).padding <= _MOST_PADDING:
            break
    return _cells(table, _grid(table, width, cost, budget), cost, budget, max_rows)


def _join(longest: Any, sizes: Any, cost: Cost, budget: float) -> Any:
    """Returns a group for each cell. With several columns cells are tiny, so they stay apart only to save batches."""
    groups, pending, count = np.zeros(len(longest), np.int64), [np.arange(len(longest))], 0

    def running_costs(order: Any) -> Any:
        return np.cumsum(sizes[order]) * cost.at(np.maximum.accumulate(longest[order])).sum(axis=1)

    while pending:
        members, cuts = pending.pop(), []
        for column in longest.T if len(members) > 1 else ():
            order = members[np.argsort(column[members], kind="stable")]
            totals = running_costs(order)[:-1] + running_costs(order[::-1])[-2::-1]
            cuts.append((totals.min(), np.split(order, [totals.argmin() + 1])))
        row_cost, (total, halves) = (
            cost.at(longest[members].max(axis=0)).sum(),
            min(cuts, key=lambda cut: cut[0], default=(np.inf, [])),
        )
        if row_cost > budget or row_cost * sizes[members].sum() - total > _WORTH_A_CUT * budget:
            pending += halves
        else:
            groups[members], count = count, count + 1
    return groups


def _grid(table: Any, width: float, cost: Cost, budget: float) -> Any:
    """Returns each sample's cell, in a grid whose lengths grow by the factor `width`."""
    of_sample = np.zeros(len(table), np.int64)
    for column in table.T:
        buckets = (np.log(column) / np.log(width)).astype(np.int64)
        of_sample = _numbered(of_sample * (int(buckets.max()) + 1) + buckets)
    longest = _longest_in_cells(table, of_sample)
    # Where the longest of each column do not fit together, each set of lengths gets a cell of its own.
    is_too_wide = (cost.at(longest).sum(axis=1) > budget)[of_sample]
    if is_too_wide.any():
        of_sample[is_too_wide] = len(longest) + np.unique(table[is_too_wide], axis=0, return_inverse=True)[1].ravel()
    return _numbered(of_sample)


def _cells(table: Any, of_sample: Any, cost: Cost, budget: float, max_rows: int | None) -> Cells:
    longest = _longest_in_cells(table, of_sample)
    sizes = np.bincount(of_sample)
    most_rows = np.minimum(budget // cost.at(longest).sum(axis=1), max_rows or len(table)).astype(np.int64)
    padding = 1 - table.sum() / (longest.sum(axis=1) * sizes).sum()
    return Cells(of_sample.astype(np.min_scalar_type(len(sizes))), sizes, most_rows, float(padding))


def _numbered(keys: Any) -> Any:
    """Renumbers the keys from 0, with no gaps."""
    if keys.max() >= _DENSE_KEYS:
        return np.unique(keys, return_inverse=True)[1]
    return (np.cumsum(np.bincount(keys) > 0) - 1)[keys]


def _longest_in_cells(table: Any, of_sample: Any) -> Any:
    longest = np.zeros((table.shape[1], int(of_sample.max()) + 1), np.int64)
    for top, column in zip(longest, table.T, strict=True):
        np.maximum.at(top, of_sample, column)
    return longest.T.astype(float)


def batch_bounds(cells: Cells, ranks: int) -> Any:
    """Returns the batches' boundaries among the samples sorted by cell. Their number is a multiple of `ranks`."""
    counts, sizes = cells.batch_counts(), cells.sizes
    fullest = [(-size / count, cell) for cell, (size, count) in enumerate(zip(sizes, counts, strict=True))]
    heapq.heapify(fullest)
    for _ in range(-int(counts.sum()) % ranks):
        cell = fullest[0][1]
        if counts[cell] == sizes[cell]:
            raise OomwiseError(
                f"{sizes.sum():,} samples, one to a batch, cannot be divided evenly among {ranks} ranks: "
                "raise the budget, or leave a few samples out"
            )
        counts[cell] += 1
        heapq.heapreplace(fullest, (-sizes[cell] / counts[cell], cell))
    place_in_cell = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    offsets = place_in_cell * np.repeat(sizes, counts) // np.repeat(counts, counts)
    return np.append(np.repeat(np.cumsum(sizes) - sizes, counts) + offsets, sizes.sum())
