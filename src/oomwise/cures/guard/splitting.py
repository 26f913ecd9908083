"""How a batch is split into parts, on the user's word that its rows are independent."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from oomwise._base.errors import OomwiseError
from oomwise.cures.guard.layouts import CUSTOM, BatchLayout
from oomwise.cures.guard.work import CannotSplit, PassResult
from oomwise.cures.recovery import is_oom


class Split:
    """Its loss is a mean over rows, or over what `weight(part)` counts."""

    rows_in_part: int | None = None  # None if the parts may have any size
    remark = ""  # for the rescue's line

    def __init__(self, layout: BatchLayout, weight: Callable[[Any], Any] | None = None) -> None:
        self.layout, self._weight = layout, weight

    def loss_weight(self, rows: range) -> float:
        total = self._count(range(self.layout.rows))
        return self._count(rows) / total if total else len(rows) / self.layout.rows

    def _count(self, rows: range) -> float:
        amount = float(self._weight(self.layout.view(rows))) if self._weight else len(rows)
        if not 0 <= amount < math.inf:
            raise OomwiseError(f"weight() returned {amount}: have it return the count that the loss is a mean over")
        return amount

    def merge(self, parts: Sequence[range], results: Sequence[PassResult]) -> PassResult:
        return PassResult(weighted_sum([one.loss for one in results], list(map(self.loss_weight, parts))))


def weighted_sum(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """A part of weight 0 is left out, since its mean is NaN."""
    terms = [value if weight == 1 else value * weight for value, weight in zip(values, weights, strict=True) if weight]
    return sum(terms[1:], terms[0])


def usable_layouts(layouts: list[BatchLayout]) -> list[BatchLayout]:
    if usable := [layout for layout in layouts if layout.rows > 1 and _can_be_taken(layout)]:
        return usable
    raise CannotSplit("there is only one row, or the rows cannot be indexed")


def _can_be_taken(layout: BatchLayout) -> bool:
    """Whether a row can be taken out: some kinds of tensor cannot be indexed."""
    try:
        layout.take([0])
    except Exception as error:
        if layout.name == CUSTOM and not is_oom(error):
            raise
        return is_oom(error)
    return True
