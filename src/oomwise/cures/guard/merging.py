"""Merges the results of a batch's parts into the whole batch's, and finds by which rule each result adds up."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from oomwise._base.errors import OomwiseError
from oomwise._torch import tree
from oomwise.cures.guard.layouts import BatchLayout, Rows
from oomwise.cures.guard.work import CannotRetry, NotSeparable

# The rules by which one leaf of a result may be merged. A loss takes one of the first five.
WEIGHT = "mean over the user's weight"
ROWS = "mean over rows"
LABELS = "mean over labels"
NEXT_LABELS = "mean over shifted labels"
SUM = "sum"
JOINED = "one entry for each row"
SAME = "the same in every part"
ALL_ZERO = "0 on every row checked"  # whole numbers are then summed, and others averaged
Rules = dict[tree.Path, str]
LOSS = (0,)  # its path in a PassResult

_IGNORED_LABEL = -100
# The relative error that rounding alone can give in float32, and one that is enough to tell a mean from a sum.
STRICT_TOLERANCE, LOOSE_TOLERANCE = 3e-5, 5e-2
# One parameter's gradient is noisier than all together, but a weak coupling may show in it alone.
_PARAMETER_FACTOR, _LEAST_PARAMETER_SHARE = 10, 1e-3
_NEAR_ZERO = 1e-4


class PartWeights:
    """The weight of a part's result in the whole's, under each rule that could apply to this batch."""

    def __init__(self, layout: BatchLayout, weight: Callable[[Any], Any] | None) -> None:
        self._layout, self._weight = layout, weight
        self._amounts: dict[tuple[str, tuple[int, ...]], float] = {}
        has_labels = weight is None and _labels_in(layout.view([0])) is not None
        self.for_loss = [WEIGHT] if weight else [ROWS, SUM, *([LABELS, NEXT_LABELS] if has_labels else [])]
        self.for_other_numbers = list(dict.fromkeys([*self.for_loss, ROWS, SUM]))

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
            self._amounts[key] = self._measure(rule, self._layout.view(rows))
        return self._amounts[key]

    def _measure(self, rule: str, part: Any) -> float:
        if self._weight is None:
            labels = _labels_in(part)
            assert labels is not None
            return float((labels[..., int(rule == NEXT_LABELS) :] != _IGNORED_LABEL).sum())
        amount = float(self._weight(part))
        if not 0 <= amount < math.inf:
            raise OomwiseError(f"weight() returned {amount}: have it return the count that the loss is a mean over")
        return amount


def _labels_in(part: Any) -> torch.Tensor | None:
    return next((one for path, one in tree.tensors(part) if path[-1:] == ("labels",) and one.dim() > 1), None)


def _is_numeric(leaf: object) -> bool:
    if type(leaf).__module__ == "numpy":
        return getattr(getattr(leaf, "dtype", None), "kind", "O") in "biuf"
    return isinstance(leaf, (torch.Tensor, int, float)) and not isinstance(leaf, bool)


def _is_count(number: Any) -> bool:
    return not torch.as_tensor(number).is_floating_point()


def _combine(rule: str, values: Sequence[Any], weights: Sequence[float]) -> Any:
    first = values[0]
    if rule == SAME:
        return first
    if rule == JOINED:
        if isinstance(first, torch.Tensor):
            return torch.cat(list(values))
        if not isinstance(first, list):
            return sys.modules["numpy"].concatenate(values)
        return [item for value in values for item in value]
    # A part of weight 0 is left out, since its mean is NaN.
    terms = [value if weight == 1 else value * weight for value, weight in zip(values, weights, strict=True) if weight]
    total = sum(terms[1:], terms[0])
    if isinstance(first, torch.Tensor):
        return total if first.is_floating_point() or not total.is_floating_point() else total.round().to(first.dtype)
    return round(total) if all(isinstance(value, int) for value in values) else total


def merge(results: Sequence[Any], rules: Rules, weights: Callable[[str], list[float]]) -> tuple[Any, list[str]]:
    """Returns the merged result, and the names of the values that were averaged though the check saw only zeros."""
    columns, averaged = [dict(tree.leaves(result, stop=rules)) for result in results], []
    if len({tuple((path, _is_numeric(leaf)) for path, leaf in column.items()) for column in columns}) > 1:
        raise CannotRetry("its parts returned or logged different sets of values")

    def merge_leaf(path: tree.Path, _: object) -> Any:
        rule, values = rules.get(path, SAME), [column[path] for column in columns]
        if rule == ALL_ZERO:
            rule = SUM if all(map(_is_count, values)) else ROWS
            if rule == ROWS and any(torch.as_tensor(value).any() for value in values):
                averaged.append(_name_value(columns[0], path))
        if rule == SAME and _is_numeric(values[0]):
            raise CannotRetry(f"{_name_value(columns[0], path)} appeared only after the split, so it cannot be merged")
        if rule == JOINED and len({tuple(getattr(value, "shape", ()))[1:] for value in values}) > 1:
            raise CannotRetry(f"{_name_value(columns[0], path)} has another shape in each part, so it cannot be merged")
        return _combine(rule, values, [] if rule in (JOINED, SAME) else weights(rule))

    return tree.transform(results[0], merge_leaf, stop=rules), averaged


def _name_value(values: dict[tree.Path, Any], path: tree.Path) -> str:
    """Names a leaf of a result for the user: `recall` for both `log("recall", value)` and `{"recall": value}`."""
    keys = [name for key in path[2:] for name in (key if isinstance(key, tuple) else [key])]
    names = [name for name in (*keys, values.get((*path[:-1], 0))) if isinstance(name, str)]
    return f"the {'logged ' * ('logged' in path)}value `{names[-1]}`" if names else "a value that the step computes"


class CheckResult(NamedTuple):
    """What one pass of the separability check gave, on the host."""

    result: Any
    projections: dict[int, torch.Tensor]
    attribute_shapes: dict[str, object]
    result_shapes: set[tuple[str, tuple[int, ...]]]  # with the name of each operator
    selection_sizes: set[int]  # among how many values each `topk` or `sort` chose


class Inconclusive(NotSeparable):
    """The check was inconclusive, so a later batch may be checked again."""


class Comparison:
    """Compares what some rows gave together with what they gave in parts."""

    def __init__(
        self, whole: CheckResult, parts: Sequence[CheckResult], weights: Callable[[str], list[float]], tolerance: float
    ) -> None:
        self._whole, self._parts, self._weights, self.tolerance = whole, parts, weights, tolerance
        for name, shapes in whole.attribute_shapes.items():
            if any(part.attribute_shapes.get(name) != shapes for part in parts):
                raise NotSeparable(f"the model stores its batch in `{name}`")
        records = set(tree.uneven_lists([check.result for check in (whole, *parts)]))
        self.values = dict(tree.leaves(whole.result, stop=records))
        self._part_values = [dict(tree.leaves(part.result, stop=records)) for part in parts]
        if any(values.keys() != self.values.keys() for values in self._part_values):
            raise NotSeparable("a part of the batch returns or logs other values than the whole")

    @property
    def loss(self) -> torch.Tensor | None:
        return None if self.values[LOSS] is None else _as_tensor(self.values[LOSS])

    @property
    def is_finite(self) -> bool:
        return all(one is None or one.isfinite().all() for one in (self.loss, *self._whole.projections.values()))

    def loss_error(self, rule: str) -> float:
        return max(self.error(LOSS, rule), self._gradient_error(rule))

    def error(self, path: tree.Path, rule: str) -> float:
        whole, parts = self.values[path], [values[path] for values in self._part_values]
        if not all(map(_is_numeric, (whole, *parts))):
            return 0.0 if self._is_equal(whole, parts, rule) else math.inf
        whole, parts = _as_tensor(whole), [_as_tensor(part) for part in parts]
        if rule == JOINED:
            fits = all(part.dim() and part.shape[1:] == whole.shape[1:] for part in parts)
            if not (fits and whole.dim() and sum(map(len, parts)) == len(whole)):
                return math.inf
            return _relative(*_distance(whole, [torch.cat(parts)], [1.0]))
        if rule == ALL_ZERO:
            return math.inf if any(one.any() for one in (whole, *parts)) else 0.0
        if rule == SAME or any(part.shape != whole.shape for part in parts):
            return math.inf
        return _relative(*_distance(whole, parts, self._weights(rule)))

    def _is_equal(self, whole: Any, parts: list[Any], rule: str) -> bool:
        if rule != JOINED:
            return rule == SAME and all(part is whole or (part == whole) is True for part in parts)
        if not all(type(one) is list for one in (whole, *parts)):
            return False
        ours, theirs = (list(tree.leaves(tuple(records))) for records in (whole, _combine(JOINED, parts, [])))
        return len(ours) == len(theirs) and all(map(self._is_alike, ours, theirs))

    def _is_alike(self, one: tuple[tree.Path, Any], other: tuple[tree.Path, Any]) -> bool:
        values = [leaf for _, leaf in (one, other)]
        if not all(_is_numeric(leaf) or (tree.is_column(leaf) and _is_numeric(leaf[0])) for leaf in values):
            return (values[0] == values[1]) is True
        first, second = map(_as_tensor, values)
        # One number can be near 0 by chance, where its own size says nothing about its rounding.
        return first.shape == second.shape and _distance(first, [second], [1.0])[0] <= self.tolerance * (
            1 + first.float().norm()
        )

    def _gradient_error(self, rule: str) -> float:
        distances = []
        for key in {key for check in (self._whole, *self._parts) for key in check.projections}:
            whole, *parts = (check.projections.get(key, torch.zeros(())) for check in (self._whole, *self._parts))
            distances.append(_distance(whole, parts, self._weights(rule)))
        distance, size = (math.hypot(*(entry[index] for entry in distances)) for index in (0, 1))
        notable = (_relative(*entry) for entry in distances if entry[1] >= _LEAST_PARAMETER_SHARE * size)
        return max(_relative(distance, size), max(notable, default=0) / _PARAMETER_FACTOR)


def find_rules(comparisons: list[Comparison], weights: PartWeights) -> Rules:
    """Returns, for each leaf, the first rule that fits in every comparison, or raises NotSeparable."""
    rules: Rules = {}
    values = comparisons[0].values
    if any(one.values.keys() != values.keys() for one in comparisons):
        raise NotSeparable("a part of the batch returns or logs other values than the whole")
    if values[LOSS] is not None:
        rules[LOSS] = _rule_for_loss(comparisons, weights.for_loss)
    # Where several rules fit, a whole number is taken for a count and any other for a mean.
    means = list(dict.fromkeys(rule for rule in (rules.get(LOSS, SUM), *weights.for_other_numbers) if rule != SUM))
    for path, value in values.items():
        if path not in rules:
            choices = [JOINED, SAME]
            if _is_numeric(value):
                choices = [JOINED, ALL_ZERO, *([SUM, *means] if _is_count(value) else [*means, SUM])]
            fitting = (rule for rule in choices if all(one.error(path, rule) <= one.tolerance for one in comparisons))
            if (rule := next(fitting, None)) is None:
                raise NotSeparable(f"{_name_value(values, path)} is neither a mean nor a sum over the rows")
            rules[path] = rule
    return rules


def _rule_for_loss(comparisons: list[Comparison], choices: list[str]) -> str:
    if not all(one.is_finite for one in comparisons):
        raise Inconclusive("the loss or its gradients are not finite on some of the rows")
    if all(one.loss is None or one.loss.abs().max() < _NEAR_ZERO for one in comparisons):
        raise Inconclusive("the loss is too near zero to show whether the rows are independent")
    errors = {rule: max(one.loss_error(rule) for one in comparisons) for rule in choices}
    if errors[rule := min(errors, key=errors.__getitem__)] > comparisons[0].tolerance:
        raise NotSeparable("the losses and gradients of a batch's parts do not add up to the whole's")
    return rule


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, device="cpu")


def _distance(whole: torch.Tensor, parts: list[torch.Tensor], weights: list[float]) -> tuple[float, float]:
    """Returns the weighted sum's distance from the whole, and the norm of the terms, since their sum may cancel."""
    terms = [part.float() * weight for part, weight in zip(parts, weights, strict=True) if weight]
    whole, total = whole.float(), sum(terms[1:], terms[0])
    agree = (whole == total) | (whole.isnan() & total.isnan())  # masked logits are infinite, and must count as equal
    distance = (whole - total).masked_fill(agree, 0).norm()
    sizes = [float(one.nan_to_num(0, 0, 0).double().norm()) for one in (whole, *terms)]
    return float(distance.nan_to_num(math.inf, math.inf)), max(sizes[0], sum(sizes[1:]))


def _relative(distance: float, size: float) -> float:
    return distance / size if size else math.inf if distance else 0.0
