"""Allows a batch to be split only where its rows are shown to be independent."""

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from oomwise._base.sizes import MIB
from oomwise._torch import private_api, tree
from oomwise.cures.guard import recovery
from oomwise.cures.guard.comparison import LOSS, Comparison, NotSeparable, Unproven
from oomwise.cures.guard.known_shapes import KnownShapes, size_of
from oomwise.cures.guard.layouts import BY_DIMENSION, OWN, Layout, Rows, layouts_of
from oomwise.cures.guard.passes import Passes
from oomwise.cures.guard.shares import Rules, Shares
from oomwise.cures.guard.witnesses import Witnesses

# Some couplings, such as mining a triplet, do not show in fewer rows.
_FEWEST_TELLING_ROWS = 4
_WINDOWS = (4, 16)
_MOST_VERDICTS, _MOST_CLASSES = 64, 4096
_MOST_SPARES, _LARGEST_SPARE_BYTES = 3, MIB


@dataclass(frozen=True)
class Options:
    """What the user has said about the rows."""

    weight: Callable[[Any], Any] | None = None
    separable: bool | None = None
    layout_of: Callable[[Any], Layout] | None = None


class Split(NamedTuple):
    layout: Layout
    shares: Shares
    rules: Rules


class _Proof(NamedTuple):
    rules: Rules
    differences: frozenset[object]
    classes: frozenset[object]
    rows_that_fit: int
    windows: int


class _Sample:
    """A batch, read in one layout."""

    def __init__(self, layout: Layout, weight: Callable[[Any], Any] | None) -> None:
        self.layout, self.shares, self.witnesses = layout, Shares(layout, weight), Witnesses(layout)


class Separability:
    def __init__(self, options: Options, known: KnownShapes) -> None:
        self._options, self._known = options, known
        self._verdicts: dict[Hashable, _Proof | str] = {}
        self._spares: deque[tuple[Hashable, Any]] = deque(maxlen=_MOST_SPARES)

    def keep_spare(self, identity: Hashable, batch: Any) -> None:
        """A small batch that fitted serves for the check when no two rows of a long one fit together."""
        tensors = [tensor for _, tensor in tree.tensors(batch)]
        is_plain = all(one.layout is torch.strided and not one.is_nested for one in tensors)
        is_needed = self._options.separable is None and self._options.layout_of is None
        if is_needed and is_plain and sum(one.nbytes for one in tensors) <= _LARGEST_SPARE_BYTES:
            self._spares.append((size_of(identity, batch).kind, tree.transform(batch, _copy)))

    def forget(self) -> None:
        self._verdicts = {key: verdict for key, verdict in self._verdicts.items() if not isinstance(verdict, str)}

    def layouts(self, batch: Any) -> list[Layout]:
        found = [self._options.layout_of(batch)] if self._options.layout_of else layouts_of(batch)
        return [layout for layout in found if layout.rows > 1 and _can_be_taken(layout)]

    def find_split(self, passes: Passes, batch: Any) -> Split:
        """Raises NotSeparable."""
        layouts = self.layouts(batch)
        if objection := self._objection(passes, layouts):
            raise NotSeparable(objection)
        if self._options.separable:
            shares = recovery.retry_on_oom(lambda: Shares(layouts[0], self._options.weight))
            return Split(layouts[0], shares, {LOSS: shares.for_loss[0]})
        objections = []
        for layout in layouts:
            try:
                return self._check(passes, size_of(passes.work.identity, batch).kind, layout)
            except NotSeparable as error:
                objections.append(str(error))
        raise NotSeparable(objections[0])

    def _objection(self, passes: Passes, layouts: list[Layout]) -> str | None:
        if self._options.separable is False:
            return "separable=False"
        if not layouts:
            return "it has only one row, or none that can be taken out"
        if self._options.separable is None:
            for module in passes.modules:
                if module.training and isinstance(module, private_api.BatchNorm):
                    return f"{type(module).__name__} in training mode couples its rows"
        return passes.work.why_not_split

    def _check(self, passes: Passes, kind: Hashable, layout: Layout) -> Split:
        key = kind, layout.name, hash(tuple(module.training for module in passes.modules))
        earlier = self._verdicts.get(key)
        if isinstance(earlier, str):
            raise NotSeparable(earlier)
        sample = recovery.retry_on_oom(lambda: _Sample(layout, self._options.weight))
        try:
            if earlier is None or not self._still_holds(passes, sample, earlier):
                earlier = self._prove(passes, kind, sample)
            earlier = self._verdicts[key] = self._extend_to_new_classes(passes, sample, earlier)
        except NotSeparable as error:
            if not isinstance(error, Unproven):
                self._verdicts[key] = str(error)
            raise
        finally:
            if len(self._verdicts) > _MOST_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
        return Split(layout, sample.shares, earlier.rules)

    def _still_holds(self, passes: Passes, sample: _Sample, proof: _Proof) -> bool:
        """The same code may compute another loss by now. Two rows without gradients show that at little cost."""
        pair = sample.witnesses.order[:2]
        if not sample.witnesses.differences(pair) <= proof.differences:
            return False
        try:
            comparison = self._compare(passes, sample, pair, with_gradients=False, windows=0)
        except NotSeparable:  # a loss that takes gradients itself cannot run without them
            return False
        return comparison is None or recovery.retry_on_oom(lambda: comparison.confirms(proof.rules))

    def _prove(self, passes: Passes, kind: Hashable, sample: _Sample) -> _Proof:
        for candidate, rows, windows in self._candidates(kind, sample, passes.work.trains):
            if comparison := self._compare(passes, candidate, rows, passes.work.trains, windows):
                rules, witnesses = _rules(comparison, candidate, rows), candidate.witnesses
                fitting = len(rows) if candidate is sample else 2
                return _Proof(rules, witnesses.differences(rows), witnesses.classes(rows), fitting, windows)
        raise Unproven("no two of its rows fit together, so their independence could not be checked")

    def _extend_to_new_classes(self, passes: Passes, sample: _Sample, proof: _Proof) -> _Proof:
        """One row of each class that no check has seen goes beside a row that one has."""
        (anchor, *others), known, rows = sample.witnesses.order, set(proof.classes), list[int]()
        for row in others:
            if not sample.witnesses.classes([row]) <= known or (
                not rows and not sample.witnesses.classes([anchor]) <= known
            ):
                known |= sample.witnesses.classes([anchor, row])
                rows.append(row)
        for start in range(0, len(rows), proof.rows_that_fit - 1):
            group = [anchor, *rows[start : start + proof.rows_that_fit - 1]]
            comparison = self._compare(passes, sample, group, passes.work.trains, proof.windows)
            if comparison is None:
                return proof
            if not recovery.retry_on_oom(functools.partial(comparison.adds_up, proof.rules)):
                raise NotSeparable("its loss weighs some classes more than others: pass that as weight=")
        return proof._replace(classes=frozenset(known)) if len(known) <= _MOST_CLASSES else proof

    def _candidates(self, kind: Hashable, sample: _Sample, trains: bool) -> Iterator[tuple[_Sample, Rows, int]]:
        """The largest first."""
        order, count = sample.witnesses.order, sample.layout.rows
        while count > _FEWEST_TELLING_ROWS:
            count = max(-(-count // 2), _FEWEST_TELLING_ROWS)
            yield sample, order[:count], 0
        if trains:
            yield sample, order[:count], _WINDOWS[0]
        for windows in (0, *_WINDOWS) if trains else (0,):
            yield sample, order[:2], windows
        needed = sample.witnesses.differences(order[:2])
        if sample.witnesses.differences(order[-2:]) >= needed and len(order) > 2:
            yield sample, order[-2:], 0
        for spare in self._spares_like(kind, sample.layout.name):
            if spare.witnesses.differences(spare.witnesses.order) >= needed:
                yield spare, spare.witnesses.order, 0

    def _spares_like(self, kind: Hashable, layout_name: str) -> Iterator[_Sample]:
        for spare_kind, batch in list(self._spares):
            for layout in self.layouts(batch):
                if spare_kind == kind and layout.name == layout_name:
                    yield recovery.retry_on_oom(functools.partial(_Sample, layout, self._options.weight))

    def _compare(
        self, passes: Passes, sample: _Sample, rows: Rows, with_gradients: bool, windows: int
    ) -> Comparison | None:
        """One row against the rest, which no layout of pairs or groups survives. None if they do not fit."""
        take = sample.layout.take
        # The first rows have the shape of any others, and need no copy. Listed samples are never copied.
        like = range(len(rows)) if sample.layout.name == BY_DIMENSION else rows
        size = recovery.retry_on_oom(lambda: size_of(passes.work.identity, sample.layout.look(like)))
        if with_gradients == passes.work.trains and self._known.will_fail(size, windows):
            return None
        parts, trials = (rows[:1], rows[1:]), []
        for some in (rows, *parts):
            trial = passes.try_out(functools.partial(take, some), with_gradients, windows)
            if trial is None:
                return None
            trials.append(trial)
        return Comparison(trials[0], trials[1:], lambda rule: [sample.shares.of(rule, part, rows) for part in parts])


def _rules(comparison: Comparison, sample: _Sample, rows: Rows) -> Rules:
    shares, share_of_batch = sample.shares, len(rows) / sample.layout.rows
    return recovery.retry_on_oom(lambda: comparison.find_rules(shares.for_loss, shares.for_figures, share_of_batch))


def _can_be_taken(layout: Layout) -> bool:
    """Some kinds of tensor cannot be indexed."""
    try:
        layout.take([0])
    except Exception as error:
        if layout.name == OWN and not recovery.is_oom(error):
            raise
        return recovery.is_oom(error)
    return True


def _copy(_: tree.Path, leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf
