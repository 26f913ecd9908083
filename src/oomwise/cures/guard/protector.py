"""Takes a model's batches through their passes. `Guard` and each framework's protection are built on it."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch.nn.parallel import DistributedDataParallel

from oomwise._base.errors import OomwiseError
from oomwise._torch import tree
from oomwise.cures.guard import modes, recovery, refusals
from oomwise.cures.guard.account import Account
from oomwise.cures.guard.known_shapes import KnownShapes
from oomwise.cures.guard.ladder import Ladder
from oomwise.cures.guard.passes import Habits, Passes
from oomwise.cures.guard.ranks import Ranks
from oomwise.cures.guard.separability import Options, Separability
from oomwise.cures.guard.work import BatchWork, PassResult, Unrepeatable
from oomwise.probe import events
from oomwise.probe.models import modules_under
from oomwise.probe.tracker import Tracker


class Protector:
    steps_in_progress: ClassVar[int] = 0

    def __init__(self, options: Options | None = None) -> None:
        self._habits, self._known, self._account = Habits(), KnownShapes(), Account()
        self._separability = Separability(options or Options(), self._known)
        self._refusals: weakref.WeakKeyDictionary[torch.nn.Module, str | None] = weakref.WeakKeyDictionary()
        weakref.finalize(self, self._habits.ledger.unhook)

    def refusal(self, model: torch.nn.Module) -> str | None:
        if model not in self._refusals:
            name = refusals.find_unsupported(model.modules())
            self._refusals[model] = name and refusals.describe_refusal(name)
        return self._refusals[model]

    def run(self, roots: list[torch.nn.Module], work: BatchWork, batch: Any) -> PassResult:
        """Returns the whole batch's outcome, detached."""
        modules = modules_under(*roots)
        self._account.batches += 1
        with contextlib.ExitStack() as stack:
            for module in modules if modes.has_process_group() else ():
                if isinstance(module, DistributedDataParallel):
                    if name := refusals.find_unsupported([module]):
                        raise OomwiseError(f"{refusals.describe_refusal(name)}: call backward() yourself")
                    ranks = Ranks(module)
                    stack.enter_context(ranks.apart(work.trains))
                    work.roll_calls = [*work.roll_calls, ranks.call_the_roll] if work.trains else []
            stack.enter_context(self._in_progress())
            with _cut_from_upstream(batch) as own_batch:
                return self._run_alone(Passes(self._habits, work, modules, own_batch), own_batch)

    @contextlib.contextmanager
    def _in_progress(self) -> Iterator[None]:
        Protector.steps_in_progress += 1
        try:
            yield
        finally:
            Protector.steps_in_progress -= 1
            self._habits.ledger.close()

    def _run_alone(self, passes: Passes, batch: Any) -> PassResult:
        ladder, leaves = Ladder(passes, self._separability, self._known, batch), passes.leaves()
        empty = [leaf for leaf in leaves if leaf.grad is None]
        try:
            outcome = ladder.climb()
        except Unrepeatable as objection:
            reason = str(objection)
        except Exception as error:
            if not passes.is_noted_as_oom(error):
                raise
            reason = "there is no memory even to take the batch apart"
        else:
            if passes.work.is_rescuing:
                self._account.rescued(passes, ladder)
            elif self._account.batches.bit_count() == 1:  # ever more rarely, so that it costs nothing
                recovery.retry_on_oom(lambda: self._separability.keep_spare(passes.work.identity, ladder.batch))
            return outcome
        finally:
            if passes.failures:
                events.notify(Tracker.rescue_ended)
        for leaf in empty:
            leaf.grad = None
        original = self._account.give_up(passes, ladder, reason, len(empty) < len(leaves))
        raise original or torch.cuda.OutOfMemoryError(
            f"a batch of this size has run out of memory before, and {reason}"
        )


@contextlib.contextmanager
def _cut_from_upstream(batch: Any) -> Iterator[Any]:
    """The graph behind a batch can be walked back only once, so it waits for the whole batch's gradient."""
    cuts = {path: (one, one.detach().requires_grad_()) for path, one in tree.tensors(batch) if one.grad_fn is not None}
    yield tree.transform(batch, lambda path, leaf: cuts[path][1] if path in cuts else leaf) if cuts else batch
    if reached := [(upstream, cut.grad) for upstream, cut in cuts.values() if cut.grad is not None]:
        torch.autograd.backward([upstream for upstream, _ in reached], [gradient for _, gradient in reached])
