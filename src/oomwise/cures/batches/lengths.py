"""Reads and validates the samples' lengths."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from oomwise._base.errors import OomwiseError
from oomwise.cures.batches.costs import Cost


class Lengths(NamedTuple):
    names: list[str]
    table: Any  # samples × columns


def read_lengths(lengths: Any) -> Lengths:
    how = "pass one length for each sample, or a dict of those for several columns"
    try:
        if isinstance(lengths, Mapping):
            table = np.stack([_as_array(column) for column in lengths.values()], axis=1)
        else:
            table = _as_array(lengths)
            table = table[:, None] if table.ndim == 1 else table
    except (ValueError, TypeError) as error:
        raise OomwiseError(f"the lengths are not a table of numbers: {how}") from error
    if not table.size:
        raise OomwiseError(f"there are no lengths: {how}")
    if table.ndim != 2 or table.dtype.kind not in "iuf" or not (table >= 0).all() or (table % 1 != 0).any():
        raise OomwiseError(f"the lengths are not all whole numbers of 0 or more: {how}")
    names = list(map(repr, lengths)) if isinstance(lengths, Mapping) else list(map(str, range(table.shape[1])))
    return Lengths(names, np.maximum(table.astype(np.int64), 1))


def _as_array(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        values = values.cpu()
    return np.asarray(values if hasattr(values, "__len__") else list(values))


def check_each_fits(lengths: Lengths, cost: Cost, budget: float, describe: Callable[[float], str]) -> None:
    """Raises OomwiseError if a sample alone is over the budget, and names the longest length that would fit."""
    table = lengths.table
    costs = cost.at(table.astype(float)).sum(axis=1)
    over = table[costs > budget]
    if not len(over):
        return
    row = int(costs.argmax())
    column = int(table[row].argmax())
    where = f" in column {lengths.names[column]}" if lengths.names != ["0"] else ""

    def is_too_long(cap: int) -> bool:
        return bool(cost.at(np.minimum(over, cap).astype(float)).sum(axis=1).max() > budget)

    cap = bisect.bisect_left(range(1, int(over.max()) + 1), True, key=is_too_long)
    cut = int((table.max(axis=1) > cap).sum())
    share = np.format_float_positional(100 * cut / len(table), precision=3, fractional=False, trim="-")
    way_out = f"set max_seq_length={cap}, which cuts {cut:,} of {len(table):,} samples ({share}%), or " if cap else ""
    raise OomwiseError(
        f"row {row} has {table[row, column]} tokens{where}, and alone takes {describe(costs[row])} of a budget of "
        f"{describe(budget)}: {way_out}raise the budget"
    )
