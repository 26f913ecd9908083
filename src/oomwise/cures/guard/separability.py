"""Checks that a batch's parts add up to the whole, before it is split without the user's word for that.

Each of the very parts that will run is run alone, and together with one other. So every row is checked, in every batch.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from oomwise._torch import private_api
from oomwise.cures.guard import merging
from oomwise.cures.guard.check_conditions import GRADIENT_HOOK
from oomwise.cures.guard.gradients import PartialGradients
from oomwise.cures.guard.layouts import CUSTOM, BatchLayout, FailedShapes, batch_shape, layouts_of
from oomwise.cures.guard.merging import LOSS, CheckResult, Comparison, Inconclusive, PartWeights, Rules, find_rules
from oomwise.cures.guard.passes import SPILLING, PassRunner
from oomwise.cures.guard.recovery import is_oom, release_caches, retry_on_oom
from oomwise.cures.guard.work import NotSeparable, Unproven

_WINDOWS = (SPILLING, 8)
_MOST_OBJECTIONS = 64


class SplitOptions(NamedTuple):
    """The arguments of `Guard` that describe a batch's rows."""

    weight: Callable[[Any], Any] | None = None
    separable: bool | None = None
    layout_of: Callable[[Any], BatchLayout] | None = None


class Split(NamedTuple):
    """`rows_in_part` is None if the parts may have any size."""

    layout: BatchLayout
    weights: PartWeights
    rules: Rules
    rows_in_part: int | None = None


class SeparabilityCheck:
    def __init__(self, options: SplitOptions, failed_shapes: FailedShapes) -> None:
        self._options, self._failed_shapes = options, failed_shapes
        self._objections: dict[Hashable, str] = {}
        self.is_vouched_for = bool(options.separable)

    def forget_objections(self) -> None:
        self._objections.clear()

    def layouts(self, batch: Any) -> list[BatchLayout]:
        found = [self._options.layout_of(batch)] if self._options.layout_of else layouts_of(batch)
        return [layout for layout in found if layout.rows > 1 and _can_be_taken(layout)]

    def find_split(self, passes: PassRunner, batch: Any) -> Split:
        """Returns how the batch can be split, or raises NotSeparable."""
        layouts = self.layouts(batch)
        if self._options.separable is False:
            raise NotSeparable("you passed separable=False")
        if not layouts:
            raise NotSeparable("there is only one row, or the rows cannot be indexed")
        if objection := passes.work.why_not_split:
            raise NotSeparable(objection)
        if not self.is_vouched_for and (objection := _why_unchecked(passes)):
            raise Unproven(objection)
        objections = []
        for layout in layouts:
            weights = retry_on_oom(functools.partial(PartWeights, layout, self._options.weight))
            if self.is_vouched_for and passes.work.is_known_mean:
                return Split(layout, weights, {LOSS: weights.for_loss[0]})
            key = (
                batch_shape(passes.work.identity, batch).kind,
                layout.name,
                tuple(one.training for one in passes.modules),
            )
            try:
                if key not in self._objections:
                    return self._check(passes, layout, weights)
                objections.append(self._objections[key])
            except NotSeparable as error:
                objections.append(str(error))
                if not isinstance(error, Inconclusive) and len(self._objections) < _MOST_OBJECTIONS:
                    self._objections[key] = str(error)
        raise (NotSeparable if self.is_vouched_for else Unproven)(objections[0])

    def _check(self, passes: PassRunner, layout: BatchLayout, weights: PartWeights) -> Split:
        for size, windows in _sizes_and_windows(layout.rows, passes.can_recompute):
            shape = batch_shape(passes.work.identity, retry_on_oom(functools.partial(layout.view, range(2 * size))))
            may_fit = not self._failed_shapes.will_fail(shape, windows)
            if may_fit and (comparisons := _compare(passes, layout, weights, size, windows, not self.is_vouched_for)):
                return Split(layout, weights, retry_on_oom(functools.partial(find_rules, comparisons, weights)), size)
        raise Inconclusive("no two rows fit in memory together, to check how their results add up")


def _sizes_and_windows(rows: int, can_recompute: bool) -> Iterator[tuple[int, int]]:
    """Yields the rows of a part, from the most to the fewest. Two parts are always less than the batch."""
    size = -(-rows // 2)
    while size > 1:
        size = -(-size // 2)
        yield size, _WINDOWS[0]
    if can_recompute and rows > 2:
        yield size, _WINDOWS[1]


def _compare(
    passes: PassRunner, layout: BatchLayout, weights: PartWeights, size: int, windows: int, is_strict: bool
) -> list[Comparison]:
    """Compares each part and a first one, run together, with the two alone. Returns nothing if a pass does not fit."""

    def run(*parts: range) -> CheckResult | None:
        take = functools.partial(layout.take, [row for part in parts for row in part])
        # A failure may be down to what the last pass left in the allocator's cache.
        if (result := passes.run_check(take, windows, is_strict)) is None:
            release_caches(thoroughly=False)
        return result or passes.run_check(take, windows, is_strict)

    parts = [range(layout.rows)[start : start + size] for start in range(0, layout.rows, size)]
    if (first_two := run(*parts[:2])) is None:
        return []
    alone = {}
    for part in parts:
        if (result := run(part)) is None:
            return []
        alone[part] = result
    # A part with no labels would add up with any other, whatever the loss is a mean over.
    first = max(parts, key=lambda part: _has_loss(alone[part]))
    comparisons, tolerance = [], merging.STRICT_TOLERANCE if is_strict else merging.LOOSE_TOLERANCE
    for part in (one for one in parts if one != first):
        if (together := first_two if [first, part] == parts[:2] else run(first, part)) is None:
            return []
        if is_strict and _pairs_rows(together, len(first) + len(part), alone[first], len(first)):
            raise NotSeparable("the step compares each row with every other")
        # Two parts may have fewer than the k values that it keeps.
        if is_strict and together.selection_sizes - alone[first].selection_sizes - alone[part].selection_sizes:
            raise NotSeparable("the step ranks values across its rows")
        shares = functools.partial(_shares, weights, first, part)
        comparisons.append(Comparison(together, [alone[first], alone[part]], shares, tolerance))
    return comparisons


def _pairs_rows(together: CheckResult, rows: int, alone: CheckResult, rows_alone: int) -> bool:
    """Whether two dimensions of a result follow the rows. A few rows may have no triplet to mine, and so add up."""

    def follows(name: str, shape: tuple[int, ...], *axes: int) -> bool:
        return (name, tuple(rows_alone if at in axes else size for at, size in enumerate(shape))) in alone.result_shapes

    for name, shape in together.result_shapes - alone.result_shapes:
        axes = [axis for axis, size in enumerate(shape) if size == rows]
        is_one_axis = any(follows(name, shape, axis) for axis in axes)  # there may be as many heads as rows
        if not is_one_axis and any(follows(name, shape, *pair) for pair in itertools.combinations(axes, 2)):
            return True
    return False


def _has_loss(check: CheckResult) -> bool:
    return check.result.loss is not None and bool(check.result.loss.nan_to_num().any())


def _shares(weights: PartWeights, first: range, second: range, rule: str) -> list[float]:
    return [weights.of(rule, part, [*first, *second]) for part in (first, second)]


def _why_unchecked(passes: PassRunner) -> str | None:
    """Returns what a check would show at once, or could not see."""
    if passes.is_threaded:
        return "DataParallel runs the model in threads that no check can follow"
    for module in passes.modules:
        if module.training and isinstance(module, private_api.BatchNorm):
            return f"{type(module).__name__} in training mode makes the rows depend on each other"
    for weight in private_api.own_parameters(*passes.modules):
        if weight.dtype in (torch.float16, torch.bfloat16):
            return "the rounding of 16-bit weights could hide that rows depend on each other"
    if any(private_api.has_gradient_hooks(leaf, PartialGradients) for leaf in passes.leaves()):
        return GRADIENT_HOOK
    return None


def _can_be_taken(layout: BatchLayout) -> bool:
    """Whether a row can be taken out: some kinds of tensor cannot be indexed."""
    try:
        layout.take([0])
    except Exception as error:
        if layout.name == CUSTOM and not is_oom(error):
            raise
        return is_oom(error)
    return True
