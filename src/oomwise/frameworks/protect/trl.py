"""TRL gathers counts from all ranks inside its loss, and keeps metrics for each call.

Each gather is made once in a step, in the pass that ends the batch, and carries the sums of the earlier parts. So
that pass computes the whole batch's metrics, and the other ranks see no difference.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from oomwise._base.patching import shadowed
from oomwise.cures.guard import modes
from oomwise.cures.guard.work import BatchWork, Undo


def trainer_names(trainer: object) -> list[str]:
    return [kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]


def why_not_split(trainer: object) -> str | None:
    """Only SFT gathers nothing but sums."""
    names = trainer_names(trainer)
    return f"{names[0]} pairs or groups its rows" if names and "SFTTrainer" not in names else None


class Metrics:
    def __init__(self, trainer: Any, work: BatchWork) -> None:
        self._trainer, self._work = trainer, weakref.proxy(work)
        self._gathered: list[Any] = []
        self._carried: dict[int, Any] = {}
        self._count = 0
        self._start_afresh = self._save_metrics()

    def _save_metrics(self) -> Undo:
        attributes = vars(self._trainer)
        tokens = {name: attributes[name] for name in ("_total_train_tokens",) if name in attributes}
        tables = [table for table in attributes.get("_metrics", {}).values() if isinstance(table, dict)]
        saved = [{name: list(values) for name, values in table.items()} for table in tables]

        def undo() -> None:
            attributes.update(tokens)
            for table, entries in zip(tables, saved, strict=True):
                table.clear()
                table.update({name: list(values) for name, values in entries.items()})

        return undo

    def save_state(self) -> Undo:
        restore_metrics, carried = self._save_metrics(), dict(self._carried)

        def undo() -> None:
            restore_metrics()
            self._carried = dict(carried)

        return undo

    @contextlib.contextmanager
    def one_pass(self, is_last: bool) -> Iterator[None]:
        self._start_afresh()
        self._count, accelerator = 0, self._trainer.accelerator
        with contextlib.ExitStack() as stack:
            for name in ("gather", "gather_for_metrics"):
                gather = functools.partial(self._gather, getattr(accelerator, name), is_last)
                stack.enter_context(shadowed(accelerator, name, gather))
            yield

    def _gather(self, original: Callable[..., Any], is_last: bool, value: Any, *args: Any, **kwargs: Any) -> Any:
        if modes.Alone.is_lifted:  # one calls the other
            return original(value, *args, **kwargs)
        index, self._count = self._count, self._count + 1
        if index < len(self._gathered):
            return self._gathered[index]
        total = self._carried[index] + value if index in self._carried else value
        if not is_last:
            self._carried[index] = total.detach()
            return value
        with modes.with_the_other_ranks():
            for call_the_roll in self._work.roll_calls:
                call_the_roll()
            self._gathered.append(original(total, *args, **kwargs))
        return self._gathered[index]
