"""Measures whether each result of a trainer's step is a mean, a sum or one entry for each row, in order to merge it.

Each part runs alone, and together with one other part. This does not show that the rows are independent: the user has
promised that.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from oomwise._torch import private_api, tree
from oomwise.cures.gradient_backup import host_copy
from oomwise.cures.guard.layouts import layouts_of
from oomwise.cures.guard.passes import SPILLING, PassRunner
from oomwise.cures.guard.rollback import RollbackPoint
from oomwise.cures.guard.splitting import usable_layouts, weighted_sum
from oomwise.cures.guard.work import CannotRetry, CannotSplit
from oomwise.cures.recovery import release_caches, retry_on_oom
from oomwise.frameworks.common import merging
from oomwise.frameworks.common.merging import ALL_ZERO, JOINED, LOSS, SAME, SUM, MeasuredSplit, is_numeric, on_host

# The first is enough to tell a mean from a sum. To tell one from a ratio takes the others, in 32 and in 16 bits.
_LOOSE_TOLERANCE, _TOLERANCE, _16_BIT_TOLERANCE = 5e-2, 3e-4, 1e-2
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")
_RECOMPUTED_WINDOWS = 8


class _NoDropout(private_api.CompilerFriendlyMode):
    """`eval()` would miss functional dropout, and change what the step computes."""

    has_16_bits = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name, rates = _dropout_of(op)
        if name == "aten::bernoulli_" and args[0].numel() > 1:
            return args[0].fill_(1)
        for index, argument in rates:
            if index < len(args):
                args = (*args[:index], 0.0, *args[index + 1 :])
            elif argument in kwargs:
                kwargs[argument] = 0.0
        result = op(*args, **kwargs)
        self.has_16_bits |= getattr(result, "dtype", None) in (torch.float16, torch.bfloat16)
        return result


@functools.cache
def _dropout_of(op: Any) -> tuple[str, list[tuple[int, str]]]:
    """Returns the operator's name, and the positions and names of its dropout rates."""
    name, arguments = private_api.signature_of(op)
    names = ("p",) if name.endswith("dropout") else _DROPOUT_ARGUMENTS
    return name, [(index, argument) for index, argument in enumerate(arguments) if argument in names]


class _GradientSamples(contextlib.ExitStack):
    """Keeps a few evenly spaced elements of each gradient. Parts with like losses show their weights only in these."""

    def __init__(self) -> None:
        super().__init__()
        self._samples: dict[int, tuple[weakref.ref[torch.Tensor], Any]] = {}

    def follow(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in (one for one in leaves if id(one) not in self._samples):
            self._samples[id(leaf)] = weakref.ref(leaf), 0
            self.enter_context(leaf.register_post_accumulate_grad_hook(self._take_sample))

    def _take_sample(self, leaf: torch.Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None:
            flat, (reference, earlier) = gradient.detach().to_dense().flatten(), self._samples[id(leaf)]
            self._samples[id(leaf)] = reference, earlier + flat[:: math.isqrt(len(flat)) // 4 * 2 + 1].cpu().float()

    def result(self) -> dict[int, Any]:
        """Leaves out the leaves that the pass made for itself."""
        return {key: sample for key, (leaf, sample) in self._samples.items() if leaf() is not None}


class _Trial(NamedTuple):
    result: Any
    gradients: dict[int, Any]
    has_16_bits: bool


class _Pair(NamedTuple):
    """What two parts gave together, and each alone."""

    together: merging.Values
    alone: Sequence[merging.Values]
    weights: Callable[[str], list[float]]

    def error(self, path: tree.Path, rule: str) -> float:
        whole, parts = self.together[path], [values[path] for values in self.alone]
        if not all(map(is_numeric, (whole, *parts))):
            return 0.0 if _are_equal(whole, parts, rule) else math.inf
        whole, parts = on_host(whole), list(map(on_host, parts))
        if rule == JOINED:
            fits = all(part.dim() and part.shape[1:] == whole.shape[1:] for part in parts)
            is_joined = fits and whole.dim() and sum(map(len, parts)) == len(whole)
            return _error(whole, [torch.cat(parts)], [1.0]) if is_joined else math.inf
        if rule == ALL_ZERO:
            return math.inf if any(one.any() for one in (whole, *parts)) else 0.0
        if rule == SAME or any(part.shape != whole.shape for part in parts):
            return math.inf
        return _error(whole, parts, self.weights(rule))


def _are_equal(whole: Any, parts: list[Any], rule: str) -> bool:
    if rule != JOINED:
        return rule == SAME and all(part is whole or (part == whole) is True for part in parts)
    return all(type(one) is list for one in (whole, *parts)) and len(whole) == sum(map(len, parts))


def _error(whole: torch.Tensor, parts: list[torch.Tensor], weights: list[float]) -> float:
    """Returns the weighted sum's distance from the whole, relative to the terms, since their sum may cancel."""
    total = weighted_sum(parts, weights)
    agree = (whole == total) | (whole.isnan() & total.isnan())  # masked logits are infinite, and must count as equal
    distance = float((whole - total).masked_fill(agree, 0).norm().nan_to_num(math.inf, math.inf))
    sizes = [float(one.nan_to_num(0, 0, 0).norm(dtype=torch.float64)) for one in (whole, *parts)]
    return distance / max(sizes[0], weighted_sum(sizes[1:], weights), 1e-300)


class _DoesNotFit(Exception):
    pass


class _Measurement:
    def __init__(self, passes: PassRunner, split: MeasuredSplit, size: int, windows: int) -> None:
        self._passes, self._split, self._windows = passes, split, windows
        rows = range(split.layout.rows)
        self._parts = [rows[start : start + size] for start in rows[::size]]
        self._trials: dict[tuple[int, ...], _Trial] = {}
        # Lists with one record for each row count as one value.
        self._records = set(tree.uneven_lists([self._trial(*parts).result for parts in ((0, 1), (0,), (1,))]))
        self._alone = [self._values(index) for index in range(len(self._parts))]
        # A part with no labels would add up with any other, whatever the loss is a mean over.
        has_loss = [one[LOSS] is not None and bool(on_host(one[LOSS]).nan_to_num().any()) for one in self._alone]
        self._first = has_loss.index(max(has_loss))
        self._pairs = [(self._first, index) for index in range(len(self._parts)) if index != self._first]

    def _trial(self, *indices: int) -> _Trial:
        take = functools.partial(self._split.layout.take, [row for index in indices for row in self._parts[index]])

        def run(point: RollbackPoint) -> _Trial:
            with _GradientSamples() as samples, _NoDropout() as mode:  # type: ignore[no-untyped-call]
                result = self._passes.trial_pass(take, self._windows, point, samples.follow)
            result = tree.transform(result, lambda _, leaf: host_copy(leaf) if torch.is_tensor(leaf) else leaf)
            return _Trial(result, samples.result(), mode.has_16_bits)

        for is_retry in (False, True):  # a failure may be down to what the last pass left in the allocator's cache
            if is_retry and indices not in self._trials:
                release_caches(thoroughly=False)
            if trial := self._trials.get(indices) or self._passes.run_trial(run, self._windows):
                return self._trials.setdefault(indices, trial)
        raise _DoesNotFit

    def _values(self, *indices: int) -> merging.Values:
        values = dict(tree.leaves(self._trial(*indices).result, stop=self._records))
        if values.keys() != dict(tree.leaves(self._trial(0).result, stop=self._records)).keys():
            raise CannotSplit("a part of the batch returns or logs other values than the whole")
        return values

    def _pair(self, indices: tuple[int, int]) -> _Pair:
        parts = [self._parts[index] for index in indices]
        both = [row for part in parts for row in part]
        return _Pair(
            self._values(*indices),
            [self._alone[index] for index in indices],
            lambda rule: [self._split.weight(rule, part, both) for part in parts],
        )

    def find_rules(self) -> None:
        split, pairs = self._split, list(map(self._pair, self._pairs))
        split.trial_values, split.rules = self._alone, {}
        if self._alone[0][LOSS] is not None:
            errors = {
                rule: max(map(self._loss_error, self._pairs, pairs, [rule] * len(pairs))) for rule in split.loss_rules
            }
            split.rules[LOSS] = min(errors, key=errors.__getitem__)
            if errors[split.rules[LOSS]] > _LOOSE_TOLERANCE:
                raise CannotSplit("its loss is neither a sum nor a mean over its rows or its labels")
        for path in self._alone[0].keys() - split.rules.keys():
            split.rules[path] = self._rule_for(path, pairs)

    def _loss_error(self, indices: tuple[int, int], pair: _Pair, rule: str) -> float:
        trials = [self._trial(*indices), *map(self._trial, indices)]
        sizes = {key: len(one) for trial in trials for key, one in trial.gradients.items() if torch.is_tensor(one)}
        whole, *parts = (
            torch.cat([torch.zeros(1), *(torch.zeros(size) + one.gradients.get(key, 0) for key, size in sizes.items())])
            for one in trials
        )
        return max(pair.error(LOSS, rule), _error(whole, parts, pair.weights(rule)))

    def _rule_for(self, path: tree.Path, pairs: list[_Pair]) -> str:
        value, choices = self._alone[0][path], [JOINED, SAME]
        if is_numeric(value):
            # Where several rules fit, a whole number is taken for a count and any other for a mean.
            rules = dict.fromkeys([self._split.rules.get(LOSS, SUM), *self._split.loss_rules])
            means = [rule for rule in rules if rule in merging.MEANS]
            choices = [JOINED, ALL_ZERO, *([SUM, *means] if merging.is_count(value) else [*means, SUM])]
        exact = _16_BIT_TOLERANCE if self._trial(0).has_16_bits else _TOLERANCE
        for rule in choices:
            tolerance = _LOOSE_TOLERANCE if rule == JOINED else exact
            all_pairs = (pairs, self._pairs_for_ties(path) if rule in merging.MEANS else ())
            if all(pair.error(path, rule) <= tolerance for some in all_pairs for pair in some):
                return rule
        if self._passes.work.trains and merging.is_logged(path) and is_numeric(value):
            return merging.UNKNOWN
        raise CannotSplit(f"{merging.name_value(self._alone[0], path)} is neither a mean nor a sum over the rows")

    def _pairs_for_ties(self, path: tree.Path) -> Iterator[_Pair]:
        """Two equal ratios look like a mean, whatever they divide by. So each also meets one that differs."""
        first = on_host(self._alone[self._first][path])
        is_tied = [torch.equal(on_host(values[path]), first) for values in self._alone]
        for index in range(len(is_tied)) if not all(is_tied) else ():
            if is_tied[index] and index != self._first:
                yield self._pair((is_tied.index(False), index))


def _sizes_and_windows(rows: int, can_recompute: bool) -> Iterator[tuple[int, int]]:
    """Yields the rows of a part, from the most to the fewest. Two parts are always less than the batch."""
    size = -(-rows // 2)
    while size > 1:
        size = -(-size // 2)
        yield size, SPILLING
    if can_recompute and rows > 2:
        yield size, _RECOMPUTED_WINDOWS


def measure_split(passes: PassRunner, batch: Any) -> MeasuredSplit:
    """Returns the first layout in which the results add up, with the largest parts that fit. Or raises CannotSplit."""
    objections = []
    for layout in usable_layouts(layouts_of(batch)):
        try:
            for size, windows in _sizes_and_windows(layout.rows, passes.can_recompute):
                split = retry_on_oom(functools.partial(MeasuredSplit, layout, size))
                with contextlib.suppress(_DoesNotFit):
                    retry_on_oom(_Measurement(passes, split, size, windows).find_rules)
                    return split
            objections.append("no two rows fit in memory together, to see how their results add up")
        except (CannotSplit, CannotRetry) as objection:
            objections.append(str(objection))
        except Exception as error:
            objections.append(f"the step raises {type(error).__name__} on a part of the batch")
    raise CannotSplit(objections[0])
