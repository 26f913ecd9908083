"""Tells whether what the parts of a sub-batch gave adds up to what it gave whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from oomwise._torch import tree
from oomwise.cures.guard.modes import TF32
from oomwise.cures.guard.shares import JOINED, SAME, SUM, UNSEEN, Rules, combine, is_count, is_figure

# Relative errors that rounding alone can give, by the least precise type that a pass computed in.
_TOLERANCES: dict[object, float] = {torch.bfloat16: 3e-2, torch.float16: 5e-3, TF32: 2e-3}
_FULL_TOLERANCE = 3e-5
# One parameter's gradient is noisier than all together, but a weak coupling may show in it alone.
_PARAMETER_FACTOR, _LEAST_PARAMETER_SHARE = 10, 1e-3
_NEAR_ZERO = 1e-4
LOSS = (0,)


class Trial(NamedTuple):
    """On the host. A sketch is a gradient times a fixed random vector: small, and it adds up as gradients do."""

    outcome: Any
    sketches: dict[int, torch.Tensor]
    precisions: set[object]
    attribute_shapes: dict[str, object]


class NotSeparable(Exception):
    """The message says why, as a clause."""


class Unproven(NotSeparable):
    """Nothing speaks against splitting, and too little for it."""


class Comparison:
    def __init__(self, whole: Trial, parts: Sequence[Trial], shares: Callable[[str], list[float]]) -> None:
        self._whole, self._parts, self._shares = whole, parts, shares
        self._tolerance = max((_TOLERANCES.get(one, _FULL_TOLERANCE) for one in whole.precisions), default=0)
        for name, shapes in whole.attribute_shapes.items():
            if any(part.attribute_shapes.get(name) != shapes for part in parts):
                raise NotSeparable(f"each pass leaves its rows in {name}")
        records = set(tree.uneven_lists([trial.outcome for trial in (whole, *parts)]))
        self._values = dict(tree.leaves(whole.outcome, stop=records))
        self._part_values = [dict(tree.leaves(part.outcome, stop=records)) for part in parts]
        if any(values.keys() != self._values.keys() for values in self._part_values):
            raise NotSeparable("a part of the batch gives results of another kind than the whole")

    def find_rules(self, for_loss: list[str], for_figures: list[str], share_of_batch: float) -> Rules:
        rules: Rules = {}
        if self._values[LOSS] is not None:
            rules[LOSS] = self._rule_for_loss(for_loss, share_of_batch)
        # Where the sub-batch cannot tell them apart, a whole number is a count and any other figure is a mean.
        means = list(dict.fromkeys(rule for rule in (rules.get(LOSS, SUM), *for_figures) if rule != SUM))
        for path, value in self._values.items():
            if path not in rules:
                choices = [JOINED, SAME]
                if is_figure(value):
                    choices = [JOINED, UNSEEN, *([SUM, *means] if is_count(value) else [*means, SUM])]
                rule = next((rule for rule in choices if self._error(path, rule) <= self._tolerance), None)
                if rule is None:
                    raise NotSeparable(f"its result {'/'.join(map(str, path[1:]))} does not add up over the rows")
                rules[path] = rule
        return rules

    def _rule_for_loss(self, choices: list[str], share_of_batch: float) -> str:
        loss = _as_tensor(self._values[LOSS])
        if not all(one.isfinite().all() for one in (loss, *self._whole.sketches.values())):
            raise Unproven("its loss or gradients are not finite on the rows that were checked")
        errors = {rule: max(self._error(LOSS, rule), self._gradient_error(rule)) for rule in choices}
        rule = min(errors, key=errors.__getitem__)
        scale = 1 / share_of_batch if rule == SUM else 1
        if float(loss.abs().max()) * scale < _NEAR_ZERO:
            raise Unproven("its loss is too near zero to show whether the rows are independent")
        if errors[rule] > self._tolerance:
            raise NotSeparable("the losses and gradients of its parts do not add up to the whole's")
        return rule

    def adds_up(self, rules: Rules) -> bool:
        """For the loss alone, with its gradients."""
        rule = rules.get(LOSS, SAME)
        return rule == SAME or max(self._error(LOSS, rule), self._gradient_error(rule)) <= self._tolerance

    def confirms(self, rules: Rules) -> bool:
        return rules.keys() == self._values.keys() and all(
            self._error(path, rule) <= self._tolerance for path, rule in rules.items()
        )

    def _error(self, path: tree.Path, rule: str) -> float:
        whole, parts = self._values[path], [values[path] for values in self._part_values]
        if not all(map(is_figure, (whole, *parts))):
            return 0.0 if self._is_equal(whole, parts, rule) else math.inf
        whole, parts = _as_tensor(whole), [_as_tensor(part) for part in parts]
        if rule == JOINED:
            fits = all(part.dim() and part.shape[1:] == whole.shape[1:] for part in parts)
            if not (fits and whole.dim() and sum(map(len, parts)) == len(whole)):
                return math.inf
            return _relative(*_gap(whole, [torch.cat(parts)], [1.0]))
        if rule == UNSEEN:
            return math.inf if any(one.any() for one in (whole, *parts)) else 0.0
        if rule == SAME or any(part.shape != whole.shape for part in parts):
            return math.inf
        return _relative(*_gap(whole, parts, self._shares(rule)))

    def _is_equal(self, whole: Any, parts: list[Any], rule: str) -> bool:
        if rule != JOINED:
            return rule == SAME and all(part is whole or (part == whole) is True for part in parts)
        if not all(type(one) is list for one in (whole, *parts)):
            return False
        ours, theirs = (list(tree.leaves(tuple(records))) for records in (whole, combine(JOINED, parts, [])))
        return len(ours) == len(theirs) and all(map(self._is_alike, ours, theirs))

    def _is_alike(self, one: tuple[tree.Path, Any], other: tuple[tree.Path, Any]) -> bool:
        values = [leaf for _, leaf in (one, other)]
        if not all(is_figure(leaf) or (tree.is_column(leaf) and is_figure(leaf[0])) for leaf in values):
            return (values[0] == values[1]) is True
        first, second = map(_as_tensor, values)
        # One number can be near 0 by chance, where its own size says nothing about its rounding.
        return first.shape == second.shape and _gap(first, [second], [1.0])[0] <= self._tolerance * (
            1 + first.float().norm()
        )

    def _gradient_error(self, rule: str) -> float:
        gaps = []
        for key in {key for trial in (self._whole, *self._parts) for key in trial.sketches}:
            whole, *parts = (trial.sketches.get(key, torch.zeros(())) for trial in (self._whole, *self._parts))
            gaps.append(_gap(whole, parts, self._shares(rule)))
        gap, size = (math.hypot(*(entry[index] for entry in gaps)) for index in (0, 1))
        notable = (_relative(*entry) for entry in gaps if entry[1] >= _LEAST_PARAMETER_SHARE * size)
        return max(_relative(gap, size), max(notable, default=0) / _PARAMETER_FACTOR)


def _as_tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, device="cpu")


def _gap(whole: torch.Tensor, parts: list[torch.Tensor], shares: list[float]) -> tuple[float, float]:
    """The distance, and the size to compare it with: that of the terms, since their sum may cancel."""
    terms = [part.float() * share for part, share in zip(parts, shares, strict=True) if share]
    whole, total = whole.float(), sum(terms[1:], terms[0])
    agree = (whole == total) | (whole.isnan() & total.isnan())  # masked logits are infinite
    gap = (whole - total).masked_fill(agree, 0).norm()
    sizes = [float(one.nan_to_num(0, 0, 0).double().norm()) for one in (whole, *terms)]
    return float(gap.nan_to_num(math.inf, math.inf)), max(sizes[0], sum(sizes[1:]))


def _relative(gap: float, size: float) -> float:
    return gap / size if size else math.inf if gap else 0.0
