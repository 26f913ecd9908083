"""How the results of a batch's parts may add up to the whole's, and the merging itself."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oomwise._base.errors import OomwiseError
from oomwise._torch import tree
from oomwise.cures.guard.layouts import Layout, Rows
from oomwise.cures.guard.work import Unrepeatable

# Each is a rule for one leaf of a result. The first five are also what a loss may be a mean over.
WEIGHT, ROWS, SUM, LABELS, NEXT_LABELS, JOINED, SAME = (
    "weight",
    "rows",
    "sum",
    "labels",
    "next labels",
    "joined",
    "same",
)
# A figure that was 0 on every row checked. Whole numbers are taken for counts, and others for means.
UNSEEN = "unseen"
_IGNORED_LABEL = -100

Rules = dict[tree.Path, str]


class Shares:
    """A part's share of a whole, under each rule that could apply to this batch."""

    def __init__(self, layout: Layout, weight: Callable[[Any], Any] | None) -> None:
        self._layout, self._weight = layout, weight
        self._amounts: dict[tuple[str, tuple[int, ...]], float] = {}
        has_labels = weight is None and _labels_in(layout.look([0])) is not None
        self.for_loss = [WEIGHT] if weight else [ROWS, SUM, *([LABELS, NEXT_LABELS] if has_labels else [])]
        self.for_figures = list(dict.fromkeys([*self.for_loss, ROWS, SUM]))

    def of(self, rule: str, part: Rows, whole: Rows) -> float:
        if rule == SUM:
            return 1.0
        total = self._amount(rule, whole)
        return self._amount(rule, part) / total if total else len(part) / len(whole)

    def _amount(self, rule: str, rows: Rows) -> float:
        if rule == ROWS:
            return len(rows)
        key = rule, tuple(rows)
        if key not in self._amounts:
            self._amounts[key] = self._measure(rule, self._layout.look(rows))
        return self._amounts[key]

    def _measure(self, rule: str, part: Any) -> float:
        if self._weight is None:
            labels = _labels_in(part)
            assert labels is not None
            return float((labels[..., int(rule == NEXT_LABELS) :] != _IGNORED_LABEL).sum())
        amount = float(self._weight(part))
        if not 0 <= amount < math.inf:
            raise OomwiseError(f"weight() gave {amount}: have it return the count that the loss is a mean over")
        return amount


def _labels_in(part: Any) -> torch.Tensor | None:
    return next((one for path, one in tree.tensors(part) if path[-1:] == ("labels",) and one.dim() > 1), None)


def is_figure(leaf: object) -> bool:
    if type(leaf).__module__ == "numpy":
        return getattr(getattr(leaf, "dtype", None), "kind", "O") in "biuf"
    return isinstance(leaf, (torch.Tensor, int, float)) and not isinstance(leaf, bool)


def is_count(figure: Any) -> bool:
    return not torch.as_tensor(figure).is_floating_point()


def combine(rule: str, values: Sequence[Any], shares: Sequence[float]) -> Any:
    first = values[0]
    if rule == SAME:
        return first
    if rule == JOINED:
        if isinstance(first, torch.Tensor):
            return torch.cat(list(values))
        if not isinstance(first, list):
            return sys.modules["numpy"].concatenate(values)
        return [item for value in values for item in value]
    # A mean over nothing is NaN.
    terms = [value if share == 1 else value * share for value, share in zip(values, shares, strict=True) if share]
    total = sum(terms[1:], terms[0])
    if isinstance(first, torch.Tensor):
        return total if first.is_floating_point() or not total.is_floating_point() else total.round().to(first.dtype)
    return round(total) if all(isinstance(value, int) for value in values) else total


def merge(results: Sequence[Any], rules: Rules, shares: Callable[[str], list[float]]) -> tuple[Any, list[tree.Path]]:
    """Also returns where a figure had to be taken for a mean, with nothing to show that it is one."""
    columns, guessed = [dict(tree.leaves(result, stop=rules)) for result in results], []
    if len({tuple((path, is_figure(leaf)) for path, leaf in column.items()) for column in columns}) > 1:
        raise Unrepeatable("its parts gave results of different kinds")

    def merge_leaf(path: tree.Path, _: object) -> Any:
        rule, values = rules.get(path, SAME), [column[path] for column in columns]
        if rule == UNSEEN:
            rule = SUM if all(map(is_count, values)) else ROWS
            if rule == ROWS and any(torch.as_tensor(value).any() for value in values):
                guessed.append(path)
        if rule == SAME and is_figure(values[0]):
            raise Unrepeatable("its parts gave a result that the check of its rows did not see")
        if rule == JOINED and len({tuple(getattr(value, "shape", ()))[1:] for value in values}) > 1:
            raise Unrepeatable("its parts gave results of different shapes")
        return combine(rule, values, [] if rule in (JOINED, SAME) else shares(rule))

    return tree.transform(results[0], merge_leaf, stop=rules), guessed
