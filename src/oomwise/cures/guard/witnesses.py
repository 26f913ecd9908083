"""Chooses the rows on which separability is checked.

Rows that are alike would hide a wrong weight: a mean over tokens equals a mean over rows while every row has as many.
"""

from typing import Any

import torch

from oomwise._torch import tree
from oomwise.cures.guard.layouts import Layout, Rows


class Witnesses:
    def __init__(self, layout: Layout) -> None:
        rows = range(layout.rows)
        described = [_traits(layout.look([row])) for row in rows]
        self._traits = {name: [traits.get(name, 0) for traits in described] for name in described[0]}
        # Listed samples differ in size, and the small ones are the likeliest to fit.
        self._sizes = [sum(count for (_, kind), count in traits.items() if kind == "size") for traits in described]
        self._padding = [sum(count for (_, kind), count in traits.items() if kind == "run") for traits in described]
        order = sorted(rows, key=lambda row: (self._sizes[row], self._padding[row]))
        partner = max(order[1:], key=lambda row: self._contrast(order[0], row))
        extremes = [pick(order, key=counts.__getitem__) for counts in self._traits.values() for pick in (min, max)]
        small = [row for row in extremes if self._sizes[row] <= self._sizes[order[len(order) // 2]]]
        self.order = list(dict.fromkeys([order[0], partner, *small, *order]))

    def _contrast(self, first: int, second: int) -> tuple[int, ...]:
        return len(self.differences([first, second])), -self._sizes[second], self._padding[second]

    def differences(self, rows: Rows) -> frozenset[object]:
        return frozenset(name for name, counts in self._traits.items() if len({counts[row] for row in rows}) > 1)

    def classes(self, rows: Rows) -> frozenset[object]:
        """A rare class can have a weight of its own. Numbers count as classes where they repeat."""
        return frozenset(
            (path, values[row])
            for (path, kind), values in self._traits.items()
            if kind == "class" or (kind == "number" and 2 * len(set(values)) <= len(values))
            for row in rows
        )

    def longest_row(self) -> int | None:
        """The one that the others are padded to."""
        is_padded = len(set(self._sizes)) == 1 and len(set(self._padding)) > 1
        return self._padding.index(min(self._padding)) if is_padded else None


def _traits(row: Any) -> dict[tuple[tree.Path, str], int]:
    """Counts that a loss may be a mean over, and classes that it may weigh."""
    traits = {}
    for path, leaf in tree.leaves(row):
        if tree.is_column(leaf):
            traits[path, "size"] = sum(len(item) if isinstance(item, (str, bytes)) else 1 for item in leaf)
        elif isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested:
            values = leaf.detach().cpu().flatten()
            traits[path, "size"], traits[path, "zeros"] = len(values), int((values == 0).sum())
            if len(values) == 1:
                traits[path, "number" if values.is_floating_point() else "class"] = hash(values.nan_to_num().item())
            elif values.is_floating_point() or values.is_complex():
                traits[path, "missing"] = int(values.isnan().sum())
            elif len(values):
                traits[path, "ignored"] = int((values < 0).sum())
                traits[path, "run"] = _padding_in(values)
    return traits


def _padding_in(values: torch.Tensor) -> int:
    """The zeros of a mask, or else how often the value at either end comes."""
    if 0 <= values.min() <= values.max() <= 1:
        return int((values == 0).sum())
    return max(int((values == end).sum()) for end in (values[0], values[-1]))
