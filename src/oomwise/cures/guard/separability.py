"""Checks that a batch's rows are independent before it is split, by running a few of them together and apart."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from oomwise._base.sizes import MIB
from oomwise._torch import private_api, tree
from oomwise.cures.guard.layouts import BY_DIMENSION, CUSTOM, BatchLayout, FailedShapes, Rows, batch_shape, layouts_of
from oomwise.cures.guard.merging import LOSS, Comparison, Inconclusive, PartWeights, Rules
from oomwise.cures.guard.passes import PassRunner
from oomwise.cures.guard.recovery import is_oom, retry_on_oom
from oomwise.cures.guard.work import NotSeparable

# Some couplings, such as mining a triplet, do not show in fewer rows.
_FEWEST_CHECKED_ROWS = 4
_WINDOWS = (4, 16)
_MOST_PAST_CHECKS, _MOST_CLASSES = 64, 4096
_MOST_SPARES, _LARGEST_SPARE_BYTES = 3, MIB


class SplitOptions(NamedTuple):
    """The arguments of `Guard` that describe a batch's rows."""

    weight: Callable[[Any], Any] | None = None
    separable: bool | None = None
    layout_of: Callable[[Any], BatchLayout] | None = None


class Split(NamedTuple):
    layout: BatchLayout
    weights: PartWeights
    rules: Rules


class _PassedCheck(NamedTuple):
    """The rules that a check found, and in what its rows differed: it says nothing about other differences."""

    rules: Rules
    differences: frozenset[object]
    classes: frozenset[object]
    rows_that_fit: int
    windows: int


class _Batch:
    """A batch in one layout, with what the check needs to know about its rows."""

    def __init__(self, layout: BatchLayout, weight: Callable[[Any], Any] | None) -> None:
        self.layout, self.weights, self.check_rows = layout, PartWeights(layout, weight), CheckRows(layout)


class SeparabilityCheck:
    def __init__(self, options: SplitOptions, failed_shapes: FailedShapes) -> None:
        self._options, self._failed_shapes = options, failed_shapes
        self._past_checks: dict[Hashable, _PassedCheck | str] = {}
        self._spares: deque[tuple[Hashable, Any]] = deque(maxlen=_MOST_SPARES)

    def keep_spare(self, identity: Hashable, batch: Any) -> None:
        """Keeps a copy of a small batch, for the check to use when no two rows of a long one fit together."""
        tensors = [tensor for _, tensor in tree.tensors(batch)]
        is_plain = all(one.layout is torch.strided and not one.is_nested for one in tensors)
        is_needed = self._options.separable is None and self._options.layout_of is None
        if is_needed and is_plain and sum(one.nbytes for one in tensors) <= _LARGEST_SPARE_BYTES:
            self._spares.append((batch_shape(identity, batch).kind, tree.transform(batch, _copy)))

    def forget_objections(self) -> None:
        self._past_checks = {key: past for key, past in self._past_checks.items() if not isinstance(past, str)}

    def layouts(self, batch: Any) -> list[BatchLayout]:
        found = [self._options.layout_of(batch)] if self._options.layout_of else layouts_of(batch)
        return [layout for layout in found if layout.rows > 1 and _can_be_taken(layout)]

    def find_split(self, passes: PassRunner, batch: Any) -> Split:
        """Returns how the batch can be split, or raises NotSeparable."""
        layouts = self.layouts(batch)
        if objection := self._objection(passes, layouts):
            raise NotSeparable(objection)
        if self._options.separable:
            weights = retry_on_oom(lambda: PartWeights(layouts[0], self._options.weight))
            return Split(layouts[0], weights, {LOSS: weights.for_loss[0]})
        objections = []
        for layout in layouts:
            try:
                return self._check_layout(passes, batch_shape(passes.work.identity, batch).kind, layout)
            except NotSeparable as error:
                objections.append(str(error))
        raise NotSeparable(objections[0])

    def _objection(self, passes: PassRunner, layouts: list[BatchLayout]) -> str | None:
        if self._options.separable is False:
            return "you passed separable=False"
        if not layouts:
            return "there is only one row, or the rows cannot be indexed"
        if self._options.separable is None:
            for module in passes.modules:
                if module.training and isinstance(module, private_api.BatchNorm):
                    return f"{type(module).__name__} in training mode makes the rows depend on each other"
        return passes.work.why_not_split

    def _check_layout(self, passes: PassRunner, kind: Hashable, layout: BatchLayout) -> Split:
        key = kind, layout.name, hash(tuple(module.training for module in passes.modules))
        earlier = self._past_checks.get(key)
        if isinstance(earlier, str):
            raise NotSeparable(earlier)
        batch = retry_on_oom(lambda: _Batch(layout, self._options.weight))
        try:
            if earlier is None or not self._still_holds(passes, batch, earlier):
                earlier = self._check_in_full(passes, kind, batch)
            earlier = self._past_checks[key] = self._extend_to_new_classes(passes, batch, earlier)
        except NotSeparable as error:
            if not isinstance(error, Inconclusive):
                self._past_checks[key] = str(error)
            raise
        finally:
            if len(self._past_checks) > _MOST_PAST_CHECKS:
                del self._past_checks[next(iter(self._past_checks))]
        return Split(layout, batch.weights, earlier.rules)

    def _still_holds(self, passes: PassRunner, batch: _Batch, passed: _PassedCheck) -> bool:
        """Checks two rows again, cheaply and without gradients, since the same code may compute another loss by now."""
        pair = batch.check_rows.order[:2]
        if not batch.check_rows.differences(pair) <= passed.differences:
            return False
        try:
            comparison = self._compare(passes, batch, pair, with_gradients=False, windows=0)
        except NotSeparable:  # a loss that takes gradients itself cannot run without them
            return False
        return comparison is None or retry_on_oom(lambda: comparison.confirms(passed.rules))

    def _check_in_full(self, passes: PassRunner, kind: Hashable, batch: _Batch) -> _PassedCheck:
        for candidate, rows, windows in self._candidates(kind, batch, passes.work.trains):
            if comparison := self._compare(passes, candidate, rows, passes.work.trains, windows):
                rules, check_rows = _rules(comparison, candidate, rows), candidate.check_rows
                fitting = len(rows) if candidate is batch else 2
                return _PassedCheck(rules, check_rows.differences(rows), check_rows.classes(rows), fitting, windows)
        raise Inconclusive("no two rows fit in memory together to check that they are independent")

    def _extend_to_new_classes(self, passes: PassRunner, batch: _Batch, passed: _PassedCheck) -> _PassedCheck:
        """Checks one row of each label class that no check has seen, since the loss may weigh classes differently."""
        (anchor, *others), known, rows = batch.check_rows.order, set(passed.classes), list[int]()
        for row in others:
            if not (classes := batch.check_rows.classes([anchor, row])) <= known:
                known |= classes
                rows.append(row)
        for start in range(0, len(rows), passed.rows_that_fit - 1):
            group = [anchor, *rows[start : start + passed.rows_that_fit - 1]]
            comparison = self._compare(passes, batch, group, passes.work.trains, passed.windows)
            if comparison is None:
                return passed
            if not retry_on_oom(functools.partial(comparison.loss_adds_up, passed.rules)):
                raise NotSeparable(
                    "the loss weighs some classes more than others (pass a weight= that sums a part's class weights)"
                )
        return passed._replace(classes=frozenset(known)) if len(known) <= _MOST_CLASSES else passed

    def _candidates(self, kind: Hashable, batch: _Batch, trains: bool) -> Iterator[tuple[_Batch, Rows, int]]:
        """Yields the rows to check and the recomputation windows to use, from the most rows to the fewest."""
        order, count = batch.check_rows.order, batch.layout.rows
        while count > _FEWEST_CHECKED_ROWS:
            count = max(-(-count // 2), _FEWEST_CHECKED_ROWS)
            yield batch, order[:count], 0
        if trains:
            yield batch, order[:count], _WINDOWS[0]
        for windows in (0, *_WINDOWS) if trains else (0,):
            yield batch, order[:2], windows
        needed = batch.check_rows.differences(order[:2])
        if batch.check_rows.differences(order[-2:]) >= needed and len(order) > 2:
            yield batch, order[-2:], 0
        for spare in self._spares_like(kind, batch.layout.name):
            if spare.check_rows.differences(spare.check_rows.order) >= needed:
                yield spare, spare.check_rows.order, 0

    def _spares_like(self, kind: Hashable, layout_name: str) -> Iterator[_Batch]:
        for spare_kind, spare in list(self._spares):
            for layout in self.layouts(spare):
                if spare_kind == kind and layout.name == layout_name:
                    yield retry_on_oom(functools.partial(_Batch, layout, self._options.weight))

    def _compare(
        self, passes: PassRunner, batch: _Batch, rows: Rows, with_gradients: bool, windows: int
    ) -> Comparison | None:
        """Runs the rows together, then as one and the rest, which breaks any pairing. None if they do not fit."""
        take = batch.layout.take
        # The first rows have the shape of any others, and need no copy. Listed samples are never copied.
        like = range(len(rows)) if batch.layout.name == BY_DIMENSION else rows
        shape = retry_on_oom(lambda: batch_shape(passes.work.identity, batch.layout.view(like)))
        if with_gradients == passes.work.trains and self._failed_shapes.will_fail(shape, windows):
            return None
        parts, results = (rows[:1], rows[1:]), []
        for some in (rows, *parts):
            result = passes.run_check(functools.partial(take, some), with_gradients, windows)
            if result is None:
                return None
            results.append(result)
        return Comparison(results[0], results[1:], lambda rule: [batch.weights.of(rule, part, rows) for part in parts])


def _rules(comparison: Comparison, batch: _Batch, rows: Rows) -> Rules:
    weights, fraction_of_batch = batch.weights, len(rows) / batch.layout.rows
    return retry_on_oom(lambda: comparison.find_rules(weights.for_loss, weights.for_other_numbers, fraction_of_batch))


def _can_be_taken(layout: BatchLayout) -> bool:
    """Whether a row can be taken out: some kinds of tensor cannot be indexed."""
    try:
        layout.take([0])
    except Exception as error:
        if layout.name == CUSTOM and not is_oom(error):
            raise
        return is_oom(error)
    return True


def _copy(_: tree.Path, leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


class CheckRows:
    """Orders a batch's rows so that the first ones are small and differ in as many ways as possible.

    Rows that are alike would hide a wrong weight: a mean over tokens is one over rows while every row has as many.
    """

    def __init__(self, layout: BatchLayout) -> None:
        rows = range(layout.rows)
        described = [_traits(layout.view([row])) for row in rows]
        self._traits = {name: [traits.get(name, 0) for traits in described] for name in described[0]}
        # Listed samples differ in size, and the small ones are the likeliest to fit.
        self._sizes = [sum(count for (_, kind), count in traits.items() if kind == "size") for traits in described]
        self._padding = [sum(count for (_, kind), count in traits.items() if kind == "padding") for traits in described]
        order = sorted(rows, key=lambda row: (self._sizes[row], self._padding[row]))
        partner = max(order[1:], key=lambda row: self._contrast(order[0], row))
        extremes = [pick(order, key=counts.__getitem__) for counts in self._traits.values() for pick in (min, max)]
        small = [row for row in extremes if self._sizes[row] <= self._sizes[order[len(order) // 2]]]
        self.order = list(dict.fromkeys([order[0], partner, *small, *order]))

    def _contrast(self, first: int, second: int) -> tuple[int, ...]:
        return len(self.differences([first, second])), -self._sizes[second], self._padding[second]

    def differences(self, rows: Rows) -> frozenset[object]:
        """Returns the traits in which these rows differ."""
        return frozenset(name for name, counts in self._traits.items() if len({counts[row] for row in rows}) > 1)

    def classes(self, rows: Rows) -> frozenset[object]:
        """Returns the label classes in these rows. Floats count as classes where they repeat."""
        return frozenset(
            (path, values[row])
            for (path, kind), values in self._traits.items()
            if kind == "class" or (kind == "number" and 2 * len(set(values)) <= len(values))
            for row in rows
        )

    def longest_row(self) -> int | None:
        """Returns the row that the others are padded to, if they are padded."""
        is_padded = len(set(self._sizes)) == 1 and len(set(self._padding)) > 1
        return self._padding.index(min(self._padding)) if is_padded else None


def _traits(row: Any) -> dict[tuple[tree.Path, str], int]:
    """Returns the row's counts that a loss may be a mean over, and its classes, which a loss may weigh."""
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
                traits[path, "padding"] = _padding_in(values)
    return traits


def _padding_in(values: torch.Tensor) -> int:
    """Estimates a row's padding: the zeros of a mask, or else how often the value at either end occurs."""
    if 0 <= values.min() <= values.max() <= 1:
        return int((values == 0).sum())
    return max(int((values == end).sum()) for end in (values[0], values[-1]))
