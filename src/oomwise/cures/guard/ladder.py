"""Gets one batch through by the cheapest way that is still right: as it is, again, in parts, or recomputed."""

import functools
from collections import deque
from typing import Any, NamedTuple

from oomwise._torch import tree
from oomwise.cures.guard import layouts, recovery
from oomwise.cures.guard.comparison import LOSS, NotSeparable
from oomwise.cures.guard.known_shapes import KnownShapes, Size, size_of
from oomwise.cures.guard.ledger import Additions
from oomwise.cures.guard.passes import Failed, Passes
from oomwise.cures.guard.separability import Separability, Split
from oomwise.cures.guard.shares import SAME, merge
from oomwise.cures.guard.witnesses import Witnesses
from oomwise.cures.guard.work import PassKind, PassResult, Unrepeatable

_WINDOWS = (3, 8, 24, 72)
# More windows do nothing for a forward pass, which keeps no activations under any of them.
_MOST_FORWARD_FAILURES = 2


class _Piece(NamedTuple):
    """`rows` is None for the whole batch."""

    rows: range | None
    left_out: Additions = frozenset()


class Ladder:
    def __init__(self, passes: Passes, separability: Separability, known: KnownShapes, batch: Any) -> None:
        self._passes, self._separability, self._known = passes, separability, known
        self._untouched: list[Any] = [batch]
        self.batch = tree.in_new_containers(batch)
        self._pending = deque([_Piece(None)])
        self._done: list[tuple[range | None, PassResult]] = []
        self._has_skipped = self._has_retried = False
        self._forward_failures = 0
        self.split: Split | None = None
        self.why_not_split: str | None = None
        self.windows = self.windows_tried = 0
        self.guessed: list[tree.Path] = []

    @property
    def parts(self) -> int:
        return len(self._done)

    def climb(self) -> PassResult:
        """Raises Unrepeatable when no way is left."""
        while self._pending:
            if self._as_it_is() or self._halve() or self._recompute():
                continue
            if not self._has_skipped:
                raise Unrepeatable(self._describe_what_does_not_fit())
            # What failed at an earlier step may fit now, and only a failure of this step may end it.
            self._known.forget()
            self._separability.forget()
            self._has_skipped, self.why_not_split = False, None
        return self._done[0][1] if self.split is None else recovery.retry_on_oom(self._merged)

    def _as_it_is(self) -> bool:
        if self._is_known_to_fail(0):
            return False
        if self._attempt(0):
            return True
        if not self._has_retried:
            self._has_retried = True
            recovery.release_caches(thoroughly=False)
            if self._attempt(0):
                return True
            if recovery.release_caches() and self._attempt(0):
                return True
        self._known.note_failure(self._size(), 0)
        return False

    def _halve(self) -> bool:
        if self.split is None and self.why_not_split is None:
            try:
                self.split = self._separability.find_split(self._passes, self.batch)
                self._passes.work.rules = self.split.rules
            except NotSeparable as objection:
                self.why_not_split = str(objection)
        if self.split is None:
            return False
        piece = self._pending[0]
        rows = range(self.split.layout.rows) if piece.rows is None else piece.rows
        if len(rows) == 1:
            return False
        middle = -(-len(rows) // 2)
        self._pending[0] = piece._replace(rows=rows[middle:])
        self._pending.appendleft(piece._replace(rows=rows[:middle]))
        return True

    def _recompute(self) -> bool:
        self._forward_failures = 0
        for windows in _WINDOWS if self._passes.work.trains else ():
            if self._forward_failures < _MOST_FORWARD_FAILURES and not self._is_known_to_fail(windows):
                self.windows_tried = max(self.windows_tried, windows)
                if self._attempt(windows):
                    self.windows = max(self.windows, windows)
                    return True
                self._known.note_failure(self._size(), windows)
        return False

    def _is_known_to_fail(self, windows: int) -> bool:
        if not (self._known and self._known.will_fail(self._size(), windows)):
            return False
        self._has_skipped = self._passes.work.is_rescuing = True
        self._untouched.clear()
        return True

    def _size(self) -> Size:
        return recovery.retry_on_oom(lambda: size_of(self._passes.work.identity, self._look(self._pending[0].rows)))

    def _look(self, rows: range | None) -> Any:
        return self.batch if rows is None or self.split is None else self.split.layout.look(rows)

    def _take(self, rows: range | None) -> Any:
        return (
            tree.in_new_containers(self.batch) if rows is None or self.split is None else self.split.layout.take(rows)
        )

    def _attempt(self, windows: int) -> bool:
        rows, left_out = self._pending[0]
        # The first pass gets the caller's own object, as it would without us.
        take = self._untouched.pop if self._untouched else functools.partial(self._take, rows)
        rule = self.split.rules.get(LOSS, SAME) if self.split else SAME
        share = 1.0 if rows is None else recovery.retry_on_oom(lambda: self._share(rule, rows))
        role = PassKind.WHOLE if rows is None else PassKind.LAST_PART if len(self._pending) == 1 else PassKind.PART
        result = self._passes.run(take, role, share, windows, left_out)
        self._untouched.clear()
        if isinstance(result, Failed):
            self._pending[0] = _Piece(rows, left_out | result.additions)
            self._forward_failures += not result.reached_backward
            return False
        self._done.append((self._pending.popleft().rows, result))
        return True

    def _share(self, rule: str, rows: range | None) -> float:
        assert self.split is not None and rows is not None
        return 1.0 if rule == SAME else self.split.shares.of(rule, rows, range(self.split.layout.rows))

    def _merged(self) -> PassResult:
        assert self.split is not None
        outcomes, parts = [outcome for _, outcome in self._done], [rows for rows, _ in self._done]
        merged, self.guessed = merge(outcomes, self.split.rules, lambda rule: [self._share(rule, one) for one in parts])
        return PassResult(*merged)

    def _describe_what_does_not_fit(self) -> str:
        rows = self._pending[0].rows
        what = layouts.describe(recovery.retry_on_oom(lambda: self._look(rows)))
        layout = self.split.layout if self.split else next(iter(self._separability.layouts(self.batch)), None)
        longest = recovery.retry_on_oom(lambda: Witnesses(layout).longest_row()) if layout else None
        if rows is not None:
            padded = f"; it is padded to the length of sample {longest}" if longest not in (None, rows[0]) else ""
            return f"sample {rows[0]} of the batch, counting from 0, does not fit alone ({what}){padded}"
        culprit = "" if longest is None else f"; its longest sample is number {longest}, counting from 0"
        return f"the batch does not fit ({what}){culprit}"
