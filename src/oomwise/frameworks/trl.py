"""TRL: keeps a protected trainer's metrics right when its loss runs several times for one batch.

TRL's losses gather counts from all ranks, and append to the metrics at each call. Here each gather is made once a
step, in the pass that ends the batch, with the sums of the earlier parts added. So that pass computes the whole
batch's metrics, and the other ranks see no difference.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from oomwise._base.patching import Patches
from oomwise.cures.guard import distributed
from oomwise.cures.guard.work import BatchWork, Undo


def trainer_names(trainer: object) -> list[str]:
    """Returns the names of the TRL classes that the trainer inherits from, the most specific first."""
    return [kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]


def why_not_split(trainer: object) -> str | None:
    """Returns why this trainer's batches cannot be split. Only SFT's can, since it gathers nothing but sums."""
    names = trainer_names(trainer)
    return f"{names[0]} pairs or groups its samples" if names and "SFTTrainer" not in names else None


class TrlMetrics:
    def __init__(self, trainer: Any, work: BatchWork) -> None:
        self._trainer, self._work = trainer, weakref.proxy(work)
        self._gathered: list[Any] = []
        self._partial_sums: dict[int, Any] = {}
        self._gathers_in_pass = 0
        self._reset_metrics = self._save_metrics()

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

    def save_state(self) -> list[Undo]:
        partial_sums = dict(self._partial_sums)
        return [self._save_metrics(), lambda: setattr(self, "_partial_sums", dict(partial_sums))]

    @contextlib.contextmanager
    def during_pass(self, is_last: bool) -> Iterator[None]:
        self._reset_metrics()
        self._gathers_in_pass, accelerator = 0, self._trainer.accelerator
        with Patches() as patches:
            for name in ("gather", "gather_for_metrics"):
                patches.set(accelerator, name, functools.partial(self._gather, getattr(accelerator, name), is_last))
            yield

    def _gather(self, original: Callable[..., Any], is_last: bool, value: Any, *args: Any, **kwargs: Any) -> Any:
        if distributed.NoCollectives.is_suspended:  # `gather_for_metrics` calls `gather`
            return original(value, *args, **kwargs)
        index, self._gathers_in_pass = self._gathers_in_pass, self._gathers_in_pass + 1
        if index < len(self._gathered):
            return self._gathered[index]
        total = self._partial_sums[index] + value if index in self._partial_sums else value
        if not is_last:
            self._partial_sums[index] = total.detach()
            return value
        with distributed.allow_collectives():
            for check_peers in self._work.peer_checks:
                check_peers()
            self._gathered.append(original(total, *args, **kwargs))
        return self._gathered[index]
