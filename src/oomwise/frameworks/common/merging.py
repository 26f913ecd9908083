"""Merges the results of a batch's parts into the whole batch's, each by its rule."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from oomwise._torch import tree
from oomwise.cures.guard.layouts import BatchLayout, Rows
from oomwise.cures.guard.splitting import Split, weighted_sum
from oomwise.cures.guard.work import CannotRetry, PassResult

# The rules by which one leaf of a result may be merged. A loss takes one of the first four.
ROWS = "mean over rows"
LABELS = "mean over labels"
NEXT_LABELS = "mean over shifted labels"
SUM = "sum"
JOINED = "one entry for each row"
SAME = "the same in every part"
ALL_ZERO = "0 in every trial"  # whole numbers are then summed
UNKNOWN = "none of these"
MEANS = (ROWS, LABELS, NEXT_LABELS)
LOSS = (0,)  # its path in a PassResult
LEFT_OUT: Any = object()  # in place of a logged value that cannot be merged

Rules = dict[tree.Path, str]
Values = dict[tree.Path, Any]
_IGNORED_LABEL = -100


def is_numeric(leaf: object) -> bool:
    if type(leaf).__module__ == "numpy":
        return getattr(getattr(leaf, "dtype", None), "kind", "O") in "biuf"
    return isinstance(leaf, (torch.Tensor, int, float)) and not isinstance(leaf, bool)


def is_count(number: Any) -> bool:
    return not torch.as_tensor(number).is_floating_point()


def is_logged(path: tree.Path) -> bool:
    return path[1:2] in (("logged",), ("metrics",))


def on_host(value: Any) -> torch.Tensor:
    return torch.as_tensor(value).detach().cpu().float()


def name_value(values: Values, path: tree.Path) -> str:
    """Names a leaf of a result for the user: `recall` for both `log("recall", value)` and `{"recall": value}`."""
    keys = [name for key in path[2:] for name in (key if isinstance(key, tuple) else [key])]
    names = [name for name in (*keys, values.get((*path[:-1], 0))) if isinstance(name, str)]
    return f"`{names[-1]}`" if names else "a value that the step computes"


def join(values: Sequence[Any]) -> Any:
    if isinstance(values[0], torch.Tensor):
        return torch.cat(list(values))
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    return sys.modules["numpy"].concatenate(values)


def _add_up(values: Sequence[Any], weights: Sequence[float]) -> Any:
    first, total = values[0], weighted_sum(values, weights)
    if isinstance(first, torch.Tensor):
        return total if first.is_floating_point() or not total.is_floating_point() else total.round().to(first.dtype)
    return round(total) if all(isinstance(value, int) for value in values) else total


def _labels_in(part: Any) -> torch.Tensor | None:
    return next((one for path, one in tree.tensors(part) if path[-1:] == ("labels",) and one.dim() > 1), None)


class MeasuredSplit(Split):
    """A framework's split. `rules` and `trial_values`, which has each part's results, are found by trial passes."""

    def __init__(self, layout: BatchLayout, rows_in_part: int) -> None:
        super().__init__(layout)
        self.rows_in_part = rows_in_part
        self.loss_rules = [ROWS, SUM, *([] if _labels_in(layout.view([0])) is None else [LABELS, NEXT_LABELS])]
        self.rules: Rules = {}
        self.trial_values: list[Values] = []
        self._counts: dict[tuple[str, tuple[int, ...]], float] = {}

    def weight(self, rule: str, part: Rows, whole: Rows) -> float:
        if rule == SUM:
            return 1.0
        total = self._count_by(rule, whole)
        return self._count_by(rule, part) / total if total else len(part) / len(whole)

    def _count_by(self, rule: str, rows: Rows) -> float:
        key = rule, tuple(rows)
        if rule != ROWS and key not in self._counts:
            labels = _labels_in(self.layout.view(rows))
            assert labels is not None
            self._counts[key] = float((labels[..., int(rule == NEXT_LABELS) :] != _IGNORED_LABEL).sum())
        return self._counts.get(key, len(rows))

    def loss_weight(self, rows: range) -> float:
        rule = self.rules[LOSS]
        return 1.0 if rule == SAME else self.weight(rule, rows, range(self.layout.rows))  # it may have no loss

    def merge(self, parts: Sequence[range], results: Sequence[PassResult]) -> PassResult:
        columns, left_out = [dict(tree.leaves(result, stop=self.rules)) for result in results], []
        if len({tuple((path, is_numeric(leaf)) for path, leaf in column.items()) for column in columns}) > 1:
            raise CannotRetry("its parts returned or logged different sets of values")

        def merge_leaf(path: tree.Path, _: object) -> Any:
            rule, values = self.rules.get(path, SAME), [column[path] for column in columns]
            if is_logged(path) and is_numeric(values[0]) and not self._is_as_measured(rule, path, columns):
                left_out.append(name_value(columns[0], path))
                return LEFT_OUT
            if rule == SAME and is_numeric(values[0]):
                raise CannotRetry(
                    f"{name_value(columns[0], path)} appeared only after the split, so it cannot be merged"
                )
            if rule == JOINED and len({tuple(getattr(value, "shape", ()))[1:] for value in values}) > 1:
                raise CannotRetry(f"{name_value(columns[0], path)} has another shape in each part")
            if rule in (SAME, JOINED):
                return values[0] if rule == SAME else join(values)
            if rule == ALL_ZERO and any(not is_count(value) and on_host(value).any() for value in values):
                return values[0] * math.nan
            rule = SUM if rule == ALL_ZERO else rule
            return _add_up(values, [self.weight(rule, rows, range(self.layout.rows)) for rows in parts])

        merged: PassResult = tree.transform(results[0], merge_leaf, stop=self.rules)
        if names := " and ".join(dict.fromkeys(left_out)):
            self.remark = f"; did not log {names} for this batch, since a ratio cannot be averaged over parts"
        return merged

    def _is_as_measured(self, rule: str, path: tree.Path, columns: list[Values]) -> bool:
        """Whether the rule that the trials found holds for the real parts too.

        Dropout may have changed what a ratio such as precision divides by. That cannot be so for a value that is as it
        was in the trials, or is a fixed multiple of the loss.
        """
        if rule in (SUM, JOINED) or (rule == ALL_ZERO and is_count(columns[0][path])):
            return True
        if rule in (SAME, UNKNOWN):
            return False
        pairs = list(zip(columns, self.trial_values, strict=True))
        if all(_is_close(on_host(real[path]), on_host(trial[path])) for real, trial in pairs):
            return True
        return columns[0][LOSS] is not None and all(
            _is_close(on_host(real[path]) * on_host(trial[LOSS]), on_host(trial[path]) * on_host(real[LOSS]))
            for real, trial in pairs
        )


def _is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-5, atol=0, equal_nan=True)
